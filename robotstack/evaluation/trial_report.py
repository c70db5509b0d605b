"""What a finished trial shows: each run's rate at each stage, and paired tests between runs."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from itertools import combinations
from pathlib import Path
from typing import Any

from robotstack.core.config import to_plain
from robotstack.core.files import write_json
from robotstack.core.loop import Outcome
from robotstack.evaluation.results import SUMMARY_FILE
from robotstack.evaluation.statistics import Score, score
from robotstack.reporting.pages import REPORT_FILE, write_page

FORMAT_VERSION = 1


@dataclass(frozen=True)
class Comparison:
    """Of two runs, at the first stage."""

    first: str
    second: str
    only_first: int
    """Placements on which the first succeeded and the second did not."""
    only_second: int
    p_value: float
    """McNemar's exact test, two-sided, and not corrected for the number of pairs."""

    def __str__(self) -> str:
        return (
            f"Only {self.first} succeeded on {self.only_first} placements, and only {self.second} on "
            f"{self.only_second}: p = {self.p_value:.3f}"
            + (", so this trial cannot tell them apart." if self.p_value >= 0.05 else ".")
        )


@dataclass(frozen=True)
class TrialSummary:
    robot: str
    runs: dict[str, dict[str, Score]]
    """By run, then by stage."""
    comparisons: list[Comparison]
    judges: list[str]
    late_rollouts: int


def summarise(
    robot: str, names: Sequence[str], stages: Sequence[str], rollouts: Sequence[Mapping[str, Any]]
) -> TrialSummary:
    from scipy.stats import binomtest

    reached = {
        name: {row["placement"]: row["stages"] for row in rollouts if row["run"] == run}
        for run, name in enumerate(names)
    }
    wins = {name: {at for at, row in rows.items() if row[stages[0]]} for name, rows in reached.items()}
    comparisons = []
    for first, second in combinations(names, 2):
        ahead, behind = len(wins[first] - wins[second]), len(wins[second] - wins[first])
        p_value = float(binomtest(ahead, ahead + behind).pvalue) if ahead + behind else 1.0
        comparisons.append(Comparison(first, second, ahead, behind, p_value))
    scores = {
        name: {stage: score([Outcome(0, row[stage]) for row in rows.values()]) for stage in stages}
        for name, rows in reached.items()
    }
    judges = sorted({row["judge"] for row in rollouts})
    return TrialSummary(robot, scores, comparisons, judges, sum(row["late"] for row in rollouts))


def write_trial_report(folder: Path, summary: TrialSummary) -> None:
    write_json(folder / SUMMARY_FILE, "trial", FORMAT_VERSION, to_plain(summary))
    write_page(folder / REPORT_FILE, "trial.html", summary=summary)
