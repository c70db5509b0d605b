"""One policy for Hu's eight Meta-World tasks, and what a sentence does to a run of aloha/tabletop.

python benchmarks/sentences.py metaworld runs/metaworld
python benchmarks/sentences.py robots runs/tabletop
python benchmarks/sentences.py latency runs/tabletop
"""

import time
from dataclasses import replace
from pathlib import Path
from tempfile import TemporaryDirectory

import numpy as np
import tyro

import robotstack as rs
from robotstack.evaluation.evaluate import evaluate
from robotstack.hardware.virtual.launch import virtual_rig
from robotstack.hardware.virtual.options import VirtualOptions
from robotstack.runtime.commands import deploy
from robotstack.runtime.record import record
from robotstack.serving.server import serving
from robotstack.sim.metaworld.tasks import HU_TASKS
from robotstack.training.recipes import make_config, train

SENTENCES = "put the red block in the tray", "move the blue cube to the tray"


def metaworld(out: Path, /, episodes: int = 50, workers: int | None = None):
    """As `learning.py --methods bc --side 112 --quality draft`, with one policy and one camera for all."""
    view = {"cameras": ["corner"], "image_size": (112, 112), "quality": "draft", "workers": workers}
    folders = [record(f"metaworld/{name}", out / name, 25, seed=0, **view).folder for name in HU_TASKS]
    run = train(make_config("bc", data=folders, out=out / "run", workers=workers))
    options = {"videos": 0, "end_early": True, "other_sentences": False, "workers": workers}
    summary = evaluate(run, out / "eval", episodes=episodes * len(HU_TASKS), **options)
    for row in summary.tasks.score_table():
        print(*row, sep="  ")
    print(summary.conditions["none"])


def robots(run: Path, /, seed: int = 100_000):
    """Play one start with two sentences, through the server and on the virtual rig."""

    def play(where, policy, robot):
        for sentence in SENTENCES:
            (played,) = deploy(policy, robot, task=sentence, seed=seed, steps=400, yes=True, sound=False)
            print(f"{where}, told {sentence!r}: {played}", flush=True)

    with serving(run, port=0) as address:
        play("Through the server", address, "aloha/tabletop")
    options = VirtualOptions(("top",), fps=5, task="aloha/tabletop", leaders=False, lockstep=True)
    with TemporaryDirectory() as folder, virtual_rig(Path(folder) / "rig.toml", options) as rig:
        play("On the virtual rig", run, rig.path)


def latency(run: Path, /, repeats: int = 1000):
    """Time a prediction with and without its sentence, on this thread's own clock."""
    policy = rs.load_policy(run, device="cpu")
    seen = replace(policy.info.blank_observation(), task=SENTENCES[1])

    def milliseconds(work, count):
        times = []
        for _ in range(count):
            started = time.thread_time()
            work()
            times.append(time.thread_time() - started)
        return 1e3 * np.median(times)

    print(f"Loading the text encoder: {milliseconds(policy.reader.load_encoder, 1):.0f} ms")
    print(f"Reading a new sentence: {milliseconds(lambda: policy.reader.read(seen.task), 1):.1f} ms")
    print(f"A whole prediction: {milliseconds(lambda: policy.predict(seen), 30):.1f} ms")
    # The same network without tasks, on features, so that the image encoder's jitter does not hide the rest.
    plain = type(policy)(policy.config, replace(policy.info, tasks=()), policy.encoder).eval()
    features = {"encoded.top": policy.see(policy.collate([seen]))[0]}
    told, untold = (
        milliseconds(lambda each=each: each(each.collate([seen], live=False) | features), repeats)
        for each in (policy.requires_grad_(False), plain.requires_grad_(False))
    )
    print(f"Without the image encoder: {told:.2f} ms with the sentence, and {untold:.2f} ms with none")


if __name__ == "__main__":
    tyro.extras.subcommand_cli_from_dict({each.__name__: each for each in (metaworld, robots, latency)})
