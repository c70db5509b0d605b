"""This module says what an improvement's folder holds, and writes its JSON file and its page."""

import os
from collections.abc import Sequence
from contextlib import suppress
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Any, Self

import numpy as np

from robotstack.core.config import from_plain, to_plain
from robotstack.core.files import read_json, write_json
from robotstack.core.paths import absolute_paths, relative_paths
from robotstack.data.episode import Episode
from robotstack.evaluation.statistics import Score
from robotstack.reporting.pages import REPORT_FILE, figure_uri, new_figure, write_page
from robotstack.training.improvement.requests import Requests

FILE, KIND, FORMAT_VERSION = "improvement.json", "improvement", 1
BEST = "best"
"""The link to the run that has done best."""


@dataclass(frozen=True)
class Effort:
    """This counts what a round asked of the operator."""

    rollouts: int
    unaided: int
    """Rollouts that succeeded or, with corrections, in which nobody took over."""
    takeovers: int
    operator_steps: int
    steps: int
    """The steps of all the rollouts and demonstrations, for which an operator at a real robot is there."""

    @classmethod
    def of_demonstrations(cls, requests: Requests, episodes: Sequence[Episode]) -> Self:
        driven, unaided = sum(map(len, episodes)), requests.rollouts - requests.failures
        return cls(requests.rollouts, unaided, 0, driven, requests.steps + driven)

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
class BeforeAndAfter:
    """This compares a round's run with the one that it started from, on the same initial states."""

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
    comparison: BeforeAndAfter
    start: int | None = None
    """The round whose run it started from, where 0 is the first run. None is the round before."""
    demonstrations: int = 0
    """How many the operator gave. A round of corrections has none."""

    @property
    def taught(self) -> str:
        effort = self.effort
        if not self.demonstrations:
            return f"{effort.takeovers} take-overs in {effort.rollouts} rollouts"
        failed = f"{effort.rollouts - effort.unaided} of {effort.rollouts} rollouts failed"
        return f"{failed}, and the operator demonstrated from {self.demonstrations} of those starts"

    @property
    def started_from(self) -> int:
        return self.number - 1 if self.start is None else self.start


@dataclass(frozen=True)
class Improvement:
    """This is the content of improvement.json."""

    identity: dict[str, Any]
    """What must be the same for two calls to share a folder."""
    run: str
    """The run that it began with."""
    robot: str
    rate_hz: float
    simulated: bool
    rounds: tuple[Round, ...] = ()
    """The rounds that are finished."""
    stamps: dict[str, str] = field(default_factory=dict)

    @property
    def best(self) -> int:
        """Return the round whose run has done best, where 0 is the first run. The later wins a tie.

        A real scene drifts from day to day, so there only the two scores of one round are compared.
        """
        best, scores = 0, [score for _, score in self.curve]
        for each in self.rounds:
            rival = scores[best] if self.simulated else each.comparison.before
            worse = _value(each.comparison.after) < _value(rival)
            best = each.number if not worse else best if self.simulated else each.started_from
        return best

    def minutes(self, steps: int) -> float:
        return steps / self.rate_hz / 60

    @property
    def curve(self) -> list[tuple[float, Score | None]]:
        """These are the operator's minutes so far and the score, for the first run and each round's."""
        steps = np.cumsum([0, *(each.effort.operator_steps for each in self.rounds)]).tolist()
        scores = [each.comparison.before for each in self.rounds[:1]]
        scores += [each.comparison.after for each in self.rounds]
        return list(zip(map(self.minutes, steps), scores, strict=False))

    def describe(self, finished: Round) -> str:
        effort, compared = finished.effort, finished.comparison
        before, after = (score or "no scored rollout" for score in (compared.before, compared.after))
        test = "" if compared.p_value is None else f" (p = {compared.p_value:.3f})"
        return (
            f"Round {finished.number}: {finished.taught}, with "
            f"{self.minutes(effort.operator_steps):.2f} minutes in the operator's hands.\n"
            f"  Before: {before}\n  After:  {after}{test}"
        )


def _value(score: Score | None) -> float:
    return score.value if score and score.episodes else -np.inf


def round_folder(folder: Path, number: int) -> Path:
    return folder / f"round_{number}"


def read_improvement(folder: Path) -> Improvement | None:
    path = folder / FILE
    if not path.exists():
        return None
    return from_plain(Improvement, absolute_paths(read_json(path, KIND, FORMAT_VERSION), folder), path)


def write_improvement(folder: Path, improvement: Improvement) -> None:
    write_json(folder / FILE, KIND, FORMAT_VERSION, relative_paths(to_plain(improvement), folder))
    if not improvement.rounds:
        return
    link, best = folder / BEST, improvement.best
    improvement = replace(improvement, run=os.path.relpath(improvement.run, folder.resolve()))
    target = round_folder(Path(), best) / "run" if best else Path(improvement.run)
    with suppress(OSError):  # some file systems have no links, and the page names the run too
        if not (link.is_symlink() and link.readlink() == target):
            link.unlink(missing_ok=True)
            link.symlink_to(target)
    curve = enumerate(improvement.curve)
    points = [(number, spent, score) for number, (spent, score) in curve if score and score.rate is not None]
    content = {"improvement": improvement, "points": points, "plot": _plot(points)}
    write_page(folder / REPORT_FILE, "improvement.html", **content)


def _plot(points: list[tuple[int, float, Any]]) -> str:
    """Plot success against the operator's time. A point is a round's number, minutes and score."""
    figure = new_figure(height=3.6)
    axes = figure.subplots()
    minutes, rates = [point[1] for point in points], [100 * point[2].rate for point in points]
    axes.plot(minutes, rates, "o-", color="#2f6db5", clip_on=False)
    for (number, spent, score), rate in zip(points, rates, strict=True):
        axes.vlines(spent, *(100 * bound for bound in score.ci95), color="#2f6db5", alpha=0.4, linewidth=3)
        label = f"round {number}" if number else "start"
        offset = 7, -13 if rate > 10 else 6
        axes.annotate(label, (spent, rate), offset, textcoords="offset points", color="#586274")
    axes.set(xlabel="Minutes in the operator's hands", ylabel="Success, with no help (%)", ylim=(0, 100))
    axes.margins(x=0.09)
    axes.grid(axis="y", color="#e2e6ec")
    return figure_uri(figure)
