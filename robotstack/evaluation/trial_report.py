"""This module reports a finished trial: each run's rate at each stage, and paired tests between runs."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from itertools import combinations
from pathlib import Path
from typing import Any

from robotstack.core.config import from_plain, to_plain
from robotstack.core.files import write_json
from robotstack.core.loop import Monitored, Outcome
from robotstack.evaluation.results import SUMMARY_FILE
from robotstack.evaluation.sequential import ERROR_RATE
from robotstack.evaluation.statistics import Score, score
from robotstack.evaluation.trial_plan import Design, Rollouts, beaten_runs
from robotstack.reporting.pages import REPORT_FILE, data_uri, write_page
from robotstack.runtime.policy_runner import describe_latency

FORMAT_VERSION = 1
_EMBEDDED_BYTES = 40e6  # of video in the page. Further ones are played from the folder


@dataclass(frozen=True)
class McNemarTest:
    """This compares two runs at the first stage."""

    first: str
    second: str
    only_first: int
    """Placements on which the first succeeded and the second did not."""
    only_second: int
    p_value: float | None
    """Exact, two-sided, and not corrected for the number of pairs. None in a sequential trial, whose
    stopping would flatter it."""

    def __str__(self) -> str:
        text = f"Only {self.first} succeeded on {self.only_first} placements"
        text += f", and only {self.second} on {self.only_second}"
        if self.p_value is None:
            return f"{text}."
        unclear = ", so this trial cannot tell them apart" if self.p_value >= 0.05 else ""
        return f"{text}: p = {self.p_value:.3f}{unclear}."


@dataclass(frozen=True)
class SequentialVerdict:
    left: list[str]
    """The runs that no other has beaten."""
    beaten: dict[str, tuple[str, int]]
    """For each of the rest, by which run, and after how many placements."""
    rollouts: int
    most_rollouts: int

    def __str__(self) -> str:
        used = f"{self.rollouts} of at most {self.most_rollouts} rollouts"
        if len(self.left) == 1:
            text = f"{self.left[0]} is the best run, decided in {used}."
        else:
            text = f"After {used}, this trial cannot tell {' from '.join(self.left)}."
        for run, (by, placements) in self.beaten.items():
            text += f" {by} beat {run} after {placements} placements."
        if self.beaten:
            text += f" Such verdicts are false in at most {ERROR_RATE:.0%} of trials."
        return text


@dataclass(frozen=True)
class HeldSteps:
    """This counts the steps at which a run had no action ready."""

    held_steps: int
    steps: int
    unscored_rollouts: int
    """Rollouts that were mostly held, or whose physics blew up. They are in no score and no comparison."""
    latency: str | None
    """How long its predictions took to arrive, in words."""

    def __str__(self) -> str:
        text = f"{self.held_steps} of {self.steps} steps held"
        if self.latency:
            text += f", {self.latency}"
        if self.unscored_rollouts:
            text += f"; {self.unscored_rollouts} rollouts were mostly held or unstable, and are not scored"
        return text


@dataclass(frozen=True)
class TrialSummary:
    robot: str
    runs: dict[str, dict[str, Score]]
    """The scores, by run and then by stage. A run with no scored rollout has no stages."""
    comparisons: list[McNemarTest]
    judges: list[str]
    late_rollouts: int
    held: dict[str, HeldSteps]
    verdict: SequentialVerdict | None


def summarise(
    robot: str, names: Sequence[str], stages: Sequence[str], rollouts: Rollouts, design: Design | None = None
) -> TrialSummary:
    """A trial whose `design` is sequential gets a verdict in place of p-values."""
    from scipy.stats import binomtest

    by_run = {name: [row for row in rollouts if row["run"] == run] for run, name in enumerate(names)}
    scored = {name: [row for row in rows if row.get("scored", True)] for name, rows in by_run.items()}
    reached = {name: {row["placement"]: row["stages"] for row in rows} for name, rows in scored.items()}
    wins = {name: {at for at, row in rows.items() if row[stages[0]]} for name, rows in reached.items()}
    verdict = None
    if design and design.sequential:
        beaten = beaten_runs(design, len(names), rollouts)
        losses = {names[run]: (names[loss.by], loss.looks) for run, loss in beaten.items()}
        left = [name for name in names if name not in losses]
        verdict = SequentialVerdict(left, losses, len(rollouts), design.placements * len(names))
    comparisons = []
    for first, second in combinations(names, 2):
        paired = reached[first].keys() & reached[second].keys()
        ahead, behind = len(paired & (wins[first] - wins[second])), len(paired & (wins[second] - wins[first]))
        p_value = float(binomtest(ahead, ahead + behind).pvalue) if ahead + behind else 1.0
        comparisons.append(McNemarTest(first, second, ahead, behind, None if verdict else p_value))
    scores = {
        name: {stage: score([_outcome(row, stage) for row in rows]) for stage in stages if rows}
        for name, rows in scored.items()
    }
    held = {}
    for name, own in by_run.items():
        if timed := [row for row in own if "steps" in row]:  # old rollouts have no steps
            held_steps, steps = (sum(row.get(key, 0) for row in timed) for key in ("held_steps", "steps"))
            seconds = [value for row in timed for value in row.get("latencies", ())]
            latency = describe_latency(seconds) if seconds else None
            held[name] = HeldSteps(held_steps, steps, len(own) - len(reached[name]), latency)
    judges, late = sorted({row["judge"] for row in rollouts}), sum(row["late"] for row in rollouts)
    return TrialSummary(robot, scores, comparisons, judges, late, held, verdict)


def _outcome(rollout: Mapping[str, Any], stage: str) -> Outcome:
    alarms = tuple(rollout["alarms"]) if "alarms" in rollout else None
    monitor = from_plain(Monitored, rollout["monitor"], "A rollout") if "monitor" in rollout else None
    return Outcome(0, rollout["stages"][stage], alarms=alarms, monitor=monitor)


def video_path(folder: Path, rollout: int) -> Path:
    """`rollout` is its row in rollouts.jsonl, from 0."""
    return folder / "videos" / f"{rollout + 1}.mp4"


def write_report(folder: Path, summary: TrialSummary, rollouts: Rollouts) -> None:
    write_json(folder / SUMMARY_FILE, "trial", FORMAT_VERSION, to_plain(summary))
    videos: dict[int, list[tuple[Mapping[str, Any], str]]] = {}  # by placement
    size = 0
    for number, row in enumerate(rollouts):
        if (path := video_path(folder, number)).exists():
            size += path.stat().st_size
            embedded = size <= _EMBEDDED_BYTES
            source = data_uri(path.read_bytes(), "video/mp4") if embedded else str(path.relative_to(folder))
            videos.setdefault(row["placement"], []).append((row, source))
    write_page(folder / REPORT_FILE, "trial.html", summary=summary, names=list(summary.runs), videos=videos)
