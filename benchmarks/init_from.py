"""The updates that a new run and one from RUN need to reach the new run's lowest held-out error on DATA.

python benchmarks/init_from.py RUN DATA OUT
"""

import sys
from dataclasses import replace
from pathlib import Path
from statistics import fmean

from robotstack.core.files import read_jsonl
from robotstack.policies.runs import METRICS_FILE, read_run
from robotstack.training.config import RunConfig
from robotstack.training.recipes import make_config, train

FRESH_STEPS, STARTED_STEPS = 1200, 400


def configs(run: str, data: str, out: str) -> tuple[RunConfig, RunConfig]:
    """They differ only in where they start, and in the length of their schedules."""
    settings = {"data": data, "validation": 0.2, "validate_every": 100, "steps": STARTED_STEPS}
    started = make_config("act", init_from=run, out=Path(out) / "started", **settings)
    return replace(started, init_from=None, out=Path(out) / "fresh", steps=FRESH_STEPS), started


def held_out_errors(run: Path) -> dict[int, float]:
    """By step. In the robot's units, since the two runs normalise differently."""
    rows = [row for row in read_jsonl(run / METRICS_FILE) if "validation_by_joint" in row]
    return {row["step"]: fmean(row["validation_by_joint"].values()) for row in rows}


def main(run: str, data: str, out: str) -> None:
    folders = [train(config) for config in configs(run, data, out)]
    fresh, started = (read_run(folder)["split"]["held_out"] for folder in folders)
    if fresh != started:
        sys.exit(f"The runs hold out different episodes. Give data that {run} has not seen.")
    curves = [held_out_errors(folder) for folder in folders]
    target = min(curves[0].values())
    for folder, errors in zip(folders, curves, strict=True):
        reached = next((f"after {step}" for step in errors if errors[step] <= target), "in none of its")
        print(f"{folder.name}: reached {target:.4f} {reached} updates; lowest {min(errors.values()):.4f}")


if __name__ == "__main__":
    main(*sys.argv[1:])
