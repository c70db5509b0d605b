"""Does `improve` gain more than the same operator's time spent on demonstrations from random starts?

python benchmarks/improvement.py runs/improvement

The default ACT learns from a few random demonstrations, and gets one round of `improve`. Its rival gets
random demonstrations with at least as many of the operator's steps, and is trained as that round's run is.
"""

import math
from pathlib import Path
from typing import Literal

import tyro

import robotstack as rs
from robotstack.evaluation.evaluate import evaluate
from robotstack.runtime.record import record
from robotstack.training.improvement.rounds import improve
from robotstack.training.recipes import make_config, train

FRAMES = {"image_size": (240, 320), "frame_every": 10}


def main(
    out: Path,
    /,
    task: str = "aloha/transfer_cube",
    seeds: tuple[int, ...] = (0, 1, 2),
    demos: int = 8,
    steps: int = 1500,
    teach: Literal["demonstrations", "corrections"] = "demonstrations",
    episodes: int | None = None,
    workers: int | None = None,
):
    """The same command continues it.

    Args:
        out: The folder for all data and runs.
        seeds: Each has its own demonstrations and training.
        demos: That the weak policy learns from.
        steps: Updates in every training.
        episodes: As for `improve`.
    """
    print(
        "| Seed | At first | `improve` | Random demonstrations | The operator's steps |\n" + "|---" * 5 + "|"
    )
    for seed in seeds:
        folder, settings = out / f"seed_{seed}", {"seed": seed, "steps": steps, "workers": workers}
        record(task, folder / "data", demos, seed=1000 * seed, workers=workers, **FRAMES)
        run = train(make_config("act", data=folder / "data", out=folder / "run", **settings))
        (done,) = improve(
            run, folder / teach, teach=teach, episodes=episodes, videos=0, workers=workers
        ).rounds

        count = math.ceil(done.effort.operator_steps / len(rs.open_dataset(folder / "data")[0]))
        fresh = folder / f"random_{count}"
        record(task, fresh / "data", count, seed=1000 * seed + demos, workers=workers, **FRAMES)
        data = [folder / "data", fresh / "data"]
        rival = train(make_config("act", data=data, out=fresh / "run", validation=0.0, **settings))
        random = evaluate(rival, fresh / "eval", videos=0, workers=workers).conditions["none"]

        scores = done.comparison.before, done.comparison.after, random
        cells = " | ".join(f"{each.successes} ({each.strict_successes} strictly)" for each in scores)
        print(f"| {seed} | {cells} | {done.effort.operator_steps} |", flush=True)


if __name__ == "__main__":
    tyro.cli(main)
