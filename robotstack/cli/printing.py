"""This module prints the results that several commands share."""

import json
from collections.abc import Iterable, Mapping, Sequence
from pathlib import Path
from typing import TYPE_CHECKING, Any

from robotstack.core.messages import RobotstackError
from robotstack.reporting.pages import REPORT_FILE

if TYPE_CHECKING:
    from robotstack.calibration.checkup import Finding
    from robotstack.evaluation.listening import TaskResults
    from robotstack.evaluation.results import Advice, Summary
    from robotstack.evaluation.statistics import Score
    from robotstack.evaluation.trial_report import TrialSummary
    from robotstack.offline.results import OfflineSummary


def print_table(rows: Sequence[Sequence[object]]) -> None:
    cells = [[str(cell) for cell in row] for row in rows]
    widths = [max(map(len, column)) for column in zip(*cells, strict=True)]
    for row in cells:
        print("  ".join(cell.ljust(width) for cell, width in zip(row, widths, strict=True)).rstrip())


def print_listing(items: Sequence[Mapping[str, Any]], columns: Sequence[str], as_json: bool) -> None:
    """JSON has every key of the items; the table, only these columns."""
    if as_json:
        print(json.dumps(items, indent=2))
    else:
        rows = [[_cell(item[name]) for name in columns] for item in items]
        print_table([[name.upper() for name in columns], *rows])


def print_findings(findings: "Iterable[Finding]") -> None:
    """Print each finding as it comes, and then raise the first failure, if there is one."""
    failures = []
    for finding in findings:
        print(f"{'ok  ' if finding.ok else 'FAIL'}  {finding.message}", flush=True)
        if not finding.ok:
            failures.append(finding.message)
    if failures:
        more = f" ({len(failures) - 1} more failures are above.)" if len(failures) > 1 else ""
        raise RobotstackError(failures[0] + more)


def print_evaluation(summary: "Summary", folder: str | Path) -> None:
    who = f"the {summary.policy.checkpoint} checkpoint" if summary.policy else "the expert"
    protocol = summary.protocol and f"protocol {summary.protocol}"
    quality = summary.quality and f"{summary.quality} quality"
    print(*filter(None, [summary.task, protocol, quality, who]), sep=", ")
    print_table(list(summary.conditions.items()))
    if 0 < len(summary.by_kind) < len(summary.conditions):
        print("\nBy kind of shift:")
        print_table(list(summary.by_kind.items()))
    if summary.tasks:
        _print_tasks(summary.tasks)
    print_alarm_reasons(summary.conditions.items())
    _print_advice(summary.advice)
    print_report_path(folder)


def print_trial(summary: "TrialSummary", folder: str | Path) -> None:
    print_table([(run, *item) for run, scores in summary.runs.items() for item in scores.items()])
    # Every stage of a run counts the same rollouts, so its first stands for all.
    print_alarm_reasons((run, next(iter(own.values()))) for run, own in summary.runs.items() if own)
    if summary.by_task:
        print_table(summary.task_table())
    for run, held in summary.held.items():
        print(f"{run}: {held}.")
    for comparison in summary.comparisons:
        print(comparison)
    if summary.verdict:
        print(summary.verdict)
    _print_advice(summary.advice)
    print_report_path(folder)


def _print_advice(advice: "Advice | None") -> None:
    if advice:
        print(f"\n{advice.reason}")
        if advice.command:
            print(f"  {advice.command}")


def _print_tasks(tasks: "TaskResults") -> None:
    print("\nSuccesses on each goal, with:" if tasks.listening else "\nSuccesses on each goal:")
    print_table(tasks.score_table(shifts=False))
    for told in tasks.deeds if tasks.listening else ():
        print(f"\nWith {told}:")
        print_table(tasks.deed_table(told))
    if tasks.verdict:
        print(f"\n{tasks.verdict}")


def print_offline_evaluation(summary: "OfflineSummary", folder: str | Path) -> None:
    from robotstack.offline import report

    print(report.scope(summary), *report.notes(summary), sep="\n")
    for table in filter(
        None, (report.error_table(summary), report.task_table(summary), report.camera_table(summary))
    ):
        print()
        print_table(table)
    print("", *(finding.text for finding in report.findings(summary)), report.STAND_IN, sep="\n")
    print_report_path(folder)


def print_alarm_reasons(scores: "Iterable[tuple[str, Score]]") -> None:
    scores = list(scores)
    if watched := [(name, score.monitor) for name, score in scores if score.monitor]:
        print("\nThe monitor:")
        print_table(watched)
    counted = [(name, score.alarms.reasons) for name, score in scores if score.alarms]
    if rows := [(name, count, reason) for name, reasons in counted for reason, count in reasons.items()]:
        print("\nEpisodes with an alarm, by reason:")
        print_table(rows)


def print_study(answers: Sequence[str], folder: Path) -> None:
    print(*answers, sep="\n")
    print_report_path(folder)


def print_report_path(folder: str | Path) -> None:
    print(f"Report: {(Path(folder).expanduser() / REPORT_FILE).resolve()}")


def _cell(value: object) -> object:
    if isinstance(value, bool):
        return "yes" if value else "no"
    return ", ".join(value) or "-" if isinstance(value, list | tuple) else value
