"""An improvement's folder: what is stored there, and how it is read back."""

from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any, Self

import numpy as np

from robotstack.core.config import from_plain, to_plain
from robotstack.core.files import read_json, write_json
from robotstack.data.episode import Episode
from robotstack.evaluation.statistics import Score
from robotstack.reporting.improvement_page import write_improvement_page
from robotstack.reporting.pages import REPORT_FILE

IMPROVEMENT_FILE, KIND, FORMAT_VERSION = "improvement.json", "improvement", 1


@dataclass(frozen=True)
class Effort:
    """What a round asked of the operator."""

    rollouts: int
    unaided: int
    """Rollouts in which nobody took over."""
    takeovers: int
    operator_steps: int
    steps: int
    """Of all the rollouts, which the operator had to watch."""

    @classmethod
    def of(cls, episodes: Sequence[Episode]) -> Self:
        flags = [np.zeros(len(e), bool) if e.intervention is None else e.intervention for e in episodes]
        return cls(
            rollouts=len(flags),
            unaided=sum(not own.any() for own in flags),
            takeovers=sum(int((np.diff(own.astype(int), prepend=0) == 1).sum()) for own in flags),
            operator_steps=sum(int(own.sum()) for own in flags),
            steps=sum(map(len, flags)),
        )


@dataclass(frozen=True)
class Comparison:
    """A round's run against the one before it, on the same starts."""

    before: Score | None
    after: Score | None
    """Each is None if no rollout of its run could be scored."""
    p_value: float | None
    """McNemar's exact test."""
    report: str
    """The page with the details, from the improvement's folder."""


@dataclass(frozen=True)
class Round:
    number: int
    effort: Effort
    updates: int
    comparison: Comparison


@dataclass(frozen=True)
class Improvement:
    """The content of improvement.json."""

    identity: dict[str, Any]
    """What must be the same for two calls to share a folder."""
    run: str
    """The one that it began with."""
    robot: str
    rate_hz: float
    simulated: bool
    rounds: tuple[Round, ...] = ()
    """Those that are finished."""

    def minutes(self, steps: int) -> float:
        return steps / self.rate_hz / 60

    @property
    def curve(self) -> list[tuple[float, Score | None]]:
        """For the first run and then each round's: the operator's minutes so far, and the score."""
        steps = np.cumsum([0, *(each.effort.operator_steps for each in self.rounds)]).tolist()
        scores = [each.comparison.before for each in self.rounds[:1]]
        scores += [each.comparison.after for each in self.rounds]
        return list(zip(map(self.minutes, steps), scores, strict=False))

    def describe(self, finished: Round) -> str:
        effort, compared = finished.effort, finished.comparison
        before, after = (score or "no scored rollout" for score in (compared.before, compared.after))
        test = "" if compared.p_value is None else f" (p = {compared.p_value:.3f})"
        return (
            f"Round {finished.number}: {effort.takeovers} take-overs in {effort.rollouts} rollouts, with "
            f"{self.minutes(effort.operator_steps):.2f} minutes in the operator's hands.\n"
            f"  Before: {before}\n  After:  {after}{test}"
        )


def round_folder(folder: Path, number: int) -> Path:
    return folder / f"round_{number}"


def read_improvement(folder: Path) -> Improvement:
    path = folder / IMPROVEMENT_FILE
    return from_plain(Improvement, read_json(path, KIND, FORMAT_VERSION), path)


def write_improvement(folder: Path, improvement: Improvement) -> None:
    write_json(folder / IMPROVEMENT_FILE, KIND, FORMAT_VERSION, to_plain(improvement))
    if improvement.rounds:
        write_improvement_page(folder / REPORT_FILE, improvement)
