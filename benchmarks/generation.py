"""What do five untidy demonstrations give through `data generate`, alone, and replayed with noise?

python benchmarks/generation.py OUT --parts cube insertion cube_baselines insertion_baselines real both

Everything is kept, so a second call only prints. The last two are on a virtual rig, which needs an idle
machine: its ten demonstrations alone, and with episodes that are generated for its matched camera.
"""

import os
import subprocess
import sys
from pathlib import Path
from typing import Literal

import numpy as np
import tyro
from scipy.ndimage import gaussian_filter1d

import robotstack as rs
from robotstack.core.loop import Replay, every, judge
from robotstack.core.seeds import EVALUATION_SEED
from robotstack.data.dataset import episode_files, episode_path
from robotstack.data.writer import EpisodeWriter
from robotstack.hardware.virtual.launch import virtual_rig
from robotstack.hardware.virtual.options import VirtualOptions
from robotstack.runtime.demonstrations import describe_episode
from robotstack.runtime.environments import EnvConfig

Part = Literal["cube", "insertion", "cube_baselines", "insertion_baselines", "real", "both"]
TASKS = {"cube": "aloha/transfer_cube", "insertion": "aloha/insertion"}
EPISODES = {"cube": 150, "insertion": 120}  # that are generated
UNTIDY = ["--protocol", "untidy", "--operator", "untidy", "--image-size", 240, 320, "--frame-every", 10]
REPLAYS, REPLAY_NOISE = 30, 0.01  # episodes, and radians
# The twin is the untidy lab, with a pale wooden table, shadows and a busy floor. This rig has none of them.
# Its camera is 4 cm and 3 degrees off, its cube is three times as heavy, and its motors are emulated servos.
RIG_TASK = """
base = "aloha/transfer_cube"
table_colour = [0.25, 0.35, 0.3]
brightness = 1.2

[objects.box]
x = [-0.05, 0.25]
y = [0.35, 0.65]
mass = 0.15
friction = 0.8
colour = [0.85, 0.15, 0.1]

[cameras.top]
position = [0.02, 0.58, 0.83]
look_at = [0.02, 0.59, 0]
roll = 3
"""


def robotstack(*arguments):
    """Run a command, and print the minutes of CPU time that it took."""
    before = sum(os.times()[2:4])
    subprocess.run([sys.executable, "-m", "robotstack", *map(str, arguments)], input="", check=True)
    minutes = (sum(os.times()[2:4]) - before) / 60
    print(f"{minutes:.1f} core-minutes: robotstack", *arguments, flush=True)


def trained(run, *data, flags=()):
    robotstack("train", "act", "--data", *data, "--out", run, *flags)
    return run


def replay_with_noise(sources, out):
    """Each source is played from its own start, with smooth noise in its joints. Successes are kept."""
    sources, random = rs.open_dataset(sources), np.random.default_rng(0)
    scene = EnvConfig.of(sources.spec.name, **sources.scene)
    with scene.open() as robot:
        while (count := len(episode_files(out))) < REPLAYS:
            source = sources[random.integers(len(sources))]
            noise = gaussian_filter1d(random.standard_normal(source.action.shape), 10, axis=0)
            replay, seed = Replay(source.action + REPLAY_NOISE * noise / noise.std()), source.info.seed
            outcome = judge(robot.spec, [each.step for each in rs.run_episode(robot, replay, seed=seed)])
            if outcome.strict_success:
                with EpisodeWriter(episode_path(out, count), robot.spec) as writer:
                    for each in rs.run_episode(robot, replay, seed=seed, cameras=[every(40, ["top"])]):
                        writer.add(each)
                    writer.save(describe_episode(scene, "replay", seed, outcome))
    return out


def main(
    out: Path,
    /,
    parts: tuple[Part, ...] = ("cube", "insertion"),
    rollouts: int = 50,
    seed: int = EVALUATION_SEED,
    workers: int = 1,
    operator: Literal["untidy", "expert"] = "untidy",
):
    """The baselines and the rig get two fifths as many `rollouts`. The `operator` is the rig's."""
    few = rollouts * 2 // 5

    def sources(name):
        if not (folder := out / name / "sources").exists():
            robotstack("record", "--robot", TASKS[name], "--episodes", 5, "--out", folder, *UNTIDY)
        return folder

    def score(run, count, *flags):
        flags = "--episodes", count, "--seed", seed, "--videos", 0, "--workers", workers, *flags
        robotstack("eval", run, "--out", f"{run}_eval", *flags)

    for name in (name for name in TASKS if name in parts):
        wide, data = ["--wider", 0.07, "--turn", 45] * (name == "cube"), out / name / "generated"
        flags = "--episodes", EPISODES[name], "--workers", workers, *wide
        robotstack("data", "generate", sources(name), "--out", data, *flags)
        shifts = ["none", *["outside_5_turned_45"] * bool(wide)]
        score(trained(out / name / "run", data), rollouts, "--shifts", *shifts)

    for name in (name for name in TASKS if f"{name}_baselines" in parts):
        score(trained(out / name / "alone", sources(name)), few)
        score(trained(out / name / "noisy", replay_with_noise(sources(name), out / name / "replays")), few)

    if {"real", "both"}.isdisjoint(parts):
        return
    (folder := out / f"rig_{operator}").mkdir(parents=True, exist_ok=True)
    (task := folder / "task.toml").write_text(RIG_TASK)
    options = VirtualOptions(
        ("top",), fps=5, speed=1, task=str(task), shifts=("sensor_noise",), operator=operator, lockstep=True
    )
    generated, real, twin = folder / "generated", folder / "real", folder / "twin.toml"
    if len(episode_files(real)) < 10:
        with virtual_rig(folder / "rig.toml", options) as rig:
            robotstack("record", "--robot", rig.path, "--episodes", 10, "--out", real, "--yes")
    if "both" in parts:
        if not twin.exists():
            robotstack("data", "match-camera", real, "--robot", TASKS["cube"], "--out", twin)
        flags = "--robot", twin, "--episodes", EPISODES["cube"], "--wider", 0.07, "--shifts", "varied"
        robotstack("data", "generate", sources("cube"), "--out", generated, "--workers", workers, *flags)
    unthinned = "--max-frames", 10_000  # so that every run takes the same frames from the cache
    for name, data in {"real": [real], "both": [generated, real]}.items():
        if name not in parts:
            continue
        run, played = trained(folder / f"{name}_run", *data, flags=unthinned), folder / f"{name}_played"
        if len(episode_files(played)) < few:
            with virtual_rig(folder / f"{name}.toml", options) as rig:
                flags = "--episodes", few, "--seed", seed, "--steps", 500, "--out", played, "--yes"
                robotstack("deploy", run, "--robot", rig.path, *flags)
        # `deploy` stores only the published success. In a strict one, the left fingers end apart by the cube.
        ends = [each.qpos[-1] for each in rs.open_dataset(played) if each.info.success]
        strict = sum(end[6] > 0.3 and end[13] > 0.9 for end in ends)
        print(f"{name}: {len(ends)} of {few} on the rig, {strict} strictly")


if __name__ == "__main__":
    tyro.cli(main)
