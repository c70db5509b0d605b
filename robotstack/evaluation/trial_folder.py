"""This module reads a trial's folder, and finds where each of its runs failed."""

from collections.abc import Mapping
from contextlib import suppress
from functools import cached_property
from pathlib import Path
from typing import Any

import numpy as np

from robotstack.core import files
from robotstack.core.config import from_plain
from robotstack.core.loop import Monitored
from robotstack.core.messages import RobotstackError
from robotstack.data.episode import Episode
from robotstack.evaluation.episodes import EpisodeResult
from robotstack.evaluation.overlay import read_photo
from robotstack.evaluation.starts import SeenStarts
from robotstack.evaluation.trial_plan import Design, next_turn
from robotstack.policies.runs import Checkpoint, find_checkpoint

FORMAT_VERSION = 1
PLAN_FILE, ROLLOUTS_FILE, EPISODES_FOLDER = "trial.json", "rollouts.jsonl", "episodes"


def read_plan(folder: Path) -> dict[str, Any]:
    return files.read_json(folder / PLAN_FILE, "trial", FORMAT_VERSION)


def photo_path(folder: Path, placement: int) -> Path:
    return folder / "placements" / f"{placement + 1}.jpg"


def video_path(folder: Path, rollout: int, suffix: str = "") -> Path:
    """`rollout` is its row in rollouts.jsonl, from 0."""
    return folder / "videos" / f"{rollout + 1}{suffix}.mp4"


def outcome_of(row: Mapping[str, Any], stage: str | None = None) -> EpisodeResult:
    """Return how a row of rollouts.jsonl went at one stage or, by default, at all of them and strictly."""
    reached = row["stages"] if stage is None else {stage: row["stages"][stage]}
    missed = next((name for name, passed in reached.items() if not passed), None)
    return EpisodeResult(
        0,
        missed is None,
        None if stage else row.get("strict_success"),
        alarms=tuple(row["alarms"]) if "alarms" in row else None,
        alarm_step=row.get("alarm_step"),
        monitor=from_plain(Monitored, row["monitor"], "A rollout") if "monitor" in row else None,
        failed_stage=row.get("failed_stage") if [*reached] == [*Design.stages] else missed,
    )


class FinishedTrial:
    def __init__(self, folder: Path) -> None:
        if not (folder / PLAN_FILE).exists():
            raise RobotstackError(f"{folder} holds no trial. Give the folder that `robotstack trial` wrote.")
        self.folder, self.plan = folder, read_plan(folder)
        self.design = from_plain(Design, self.plan["design"], folder / PLAN_FILE)
        self.rollouts = files.read_jsonl(folder / ROLLOUTS_FILE)
        if next_turn(self.design, self.plan["order"], self.rollouts):
            raise RobotstackError(
                f"{folder} has rollouts left, and shows no result before then. Run its `trial` again."
            )
        self.camera: str | None = self.plan.get("camera")

    def scored(self, run: int) -> dict[int, Mapping[str, Any]]:
        """Return a run's rows that count, by their number in rollouts.jsonl."""
        rows = enumerate(self.rollouts)
        return {number: row for number, row in rows if row["run"] == run and row.get("scored", True)}

    def position(self, checkpoint: Checkpoint) -> int:
        if (fingerprint := checkpoint.fingerprint()) not in self.plan["policies"]:
            raise RobotstackError(
                f"{checkpoint.run} did not play in {self.folder}. Give a trial of that run."
            )
        return self.plan["policies"].index(fingerprint)

    def checkpoint(self, run: int) -> Checkpoint | None:
        """Return it if it is still as it played. A server has none, and an earlier release stored none."""
        for path in filter(None, self.plan.get("checkpoints", [])[run : run + 1]):
            with suppress(RobotstackError):
                if (found := find_checkpoint(path)).fingerprint() == self.plan["policies"][run]:
                    return found
        return None

    def starts(self, demonstrations: Mapping[str, Episode]) -> SeenStarts:
        """Where no object stands out, a person's placements are taken to lie as they were asked for."""
        seen = SeenStarts(self.photos, demonstrations, self.camera)
        if (
            not seen.coverage.in_pixels
            and self.plan.get("judge") == "operator"
            and not self.plan.get("simulated")
        ):
            offsets = map(self.design.offset, range(self.design.placements))
            seen.places = {at: (float(x), float(y)) for at, (x, y, _) in enumerate(offsets)}
        return seen

    @cached_property
    def photos(self) -> dict[int, np.ndarray]:
        """These are the placements as they were first set up."""
        paths = {at: photo_path(self.folder, at) for at in range(self.design.placements)}
        return {at: read_photo(path) for at, path in paths.items() if path.exists()}
