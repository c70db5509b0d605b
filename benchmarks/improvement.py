"""Does `improve` gain more than the same operator's time spent on demonstrations from random starts?

python benchmarks/improvement.py runs/few
python benchmarks/improvement.py runs/huddled --demos 16 --within 0.03 --seeds 4 5 6 --rounds 2

The default ACT learns from a few demonstrations, and gets rounds of `improve`. Its rival gets
random demonstrations with at least as many of the operator's steps, and is trained as a round's run is.
"""

import math
from pathlib import Path
from typing import Literal

import numpy as np
import tyro

import robotstack as rs
from robotstack.data.dataset import episode_files, open_episode
from robotstack.evaluation.episodes import object_start
from robotstack.evaluation.evaluate import evaluate
from robotstack.runtime.demonstrations import FrameOptions
from robotstack.runtime.environments import EnvConfig
from robotstack.runtime.record import record, record_starts
from robotstack.training.improvement.rounds import improve
from robotstack.training.recipes import make_config, train

FRAMES = {"image_size": (240, 320), "frame_every": 10}


def huddled(task, first, count, within):
    """Return seeds whose object lies this near the middle of its area, along both axes."""
    starts = []
    with rs.make_robot(task) as robot:
        for seed in range(first, first + 500):
            robot.reset(seed)
            starts.append(object_start(robot))
    near = np.abs(starts - np.median(starts, 0)).max(1) < within
    return (first + np.flatnonzero(near)[:count]).tolist()


def main(
    out: Path,
    /,
    task: str = "aloha/transfer_cube",
    seeds: tuple[int, ...] = (0, 1, 2),
    demos: int = 8,
    within: float | None = None,
    steps: int = 1500,
    teach: Literal["demonstrations", "corrections"] = "demonstrations",
    episodes: int | None = None,
    rounds: int = 1,
    workers: int | None = None,
):
    """The same command continues it.

    Args:
        out: The folder for all data and runs.
        seeds: Each has its own demonstrations and training.
        demos: That the weak policy learns from.
        within: Metres. They then all begin so near the middle, as those of a person in a hurry do.
        steps: Updates in every training.
        episodes: As for `improve`.
    """
    print(
        "| Seed | At first | `improve` | Random demonstrations | The operator's steps |\n" + "|---" * 5 + "|"
    )
    for seed in seeds:
        folder, settings = out / f"seed_{seed}", {"seed": seed, "steps": steps, "workers": workers}
        starts = (
            huddled(task, 1000 * seed, demos, within) if within else range(1000 * seed, 1000 * seed + demos)
        )
        recorded = {open_episode(path).info.seed for path in episode_files(folder / "data").values()}
        if missing := [each for each in starts if each not in recorded]:
            scene = EnvConfig.of(task, image_size=FRAMES["image_size"])
            frames = FrameOptions(None, FRAMES["frame_every"])
            record_starts(scene, folder / "data", missing, operator="expert", frames=frames, workers=workers)
        run = train(make_config("act", data=folder / "data", out=folder / "run", **settings))
        options = {"teach": teach, "episodes": episodes, "rounds": rounds, "videos": 0, "workers": workers}
        done = improve(run, folder / teach, **options).rounds[:rounds]
        driven = sum(each.effort.operator_steps for each in done)

        count = math.ceil(driven / len(rs.open_dataset(folder / "data")[0]))
        fresh = folder / f"random_{count}"
        record(task, fresh / "data", count, seed=starts[-1] + 1, workers=workers, **FRAMES)
        data = [folder / "data", fresh / "data"]
        rival = train(make_config("act", data=data, out=fresh / "run", validation=0.0, **settings))
        random = evaluate(rival, fresh / "eval", videos=0, workers=workers).conditions["none"]

        scores = done[0].comparison.before, done[-1].comparison.after, random
        cells = " | ".join(f"{each.successes} ({each.strict_successes} strictly)" for each in scores)
        print(f"| {seed} | {cells} | {driven} |", flush=True)


if __name__ == "__main__":
    tyro.cli(main)
