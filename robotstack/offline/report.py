"""This module puts an offline evaluation into words, tables and a page, from its summary alone."""

from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import NamedTuple

import numpy as np

from robotstack.core import files
from robotstack.core.config import from_plain
from robotstack.core.messages import RobotstackError
from robotstack.evaluation.action_error import RADIANS, Group, beats, describe_verdict
from robotstack.evaluation.results import SUMMARY_FILE
from robotstack.offline.results import FORMAT_VERSION, KIND, Errors, OfflineSummary, RunResult
from robotstack.reporting.charts import COLOURS, GREY, Chart, Line, line_chart
from robotstack.reporting.pages import REPORT_FILE, write_page
from robotstack.reporting.tables import Cell, require_names, write_tables

STAND_IN = (
    "An offline error is only a stand-in for success. A policy can match the recordings and drift once it "
    "acts, or differ from them and succeed in another way. Only rollouts tell."
)
HOLDING_STILL = "holding still"
_VISIBLE = 0.02  # radians: about a degree, or a centimetre at the end of an arm
_NEGLIGIBLE = 0.02  # of a run's own error
_HEEDED = 0.1  # of a run's own error, which another task's sentence must add
_FEW_EPISODES = 5


class Finding(NamedTuple):
    text: str
    warns: bool = True


def write_offline_report(out: str | Path, names: Sequence[str] = ()) -> OfflineSummary:
    """Write an offline evaluation's page and tables from what its folder holds."""
    folder = Path(out).expanduser()
    with files.exclusive_folder(folder):
        if not (path := folder / SUMMARY_FILE).exists():
            raise RobotstackError(f"{folder} holds no finished evaluation. Run its `eval` again.")
        summary = from_plain(OfflineSummary, files.read_json(path, KIND, FORMAT_VERSION), path)
        require_names(names, len(summary.runs))
        write_page_of(folder, summary, names)
    return summary


def write_page_of(folder: Path, summary: OfflineSummary, names: Sequence[str] = ()) -> None:
    write_page(
        folder / REPORT_FILE,
        "offline.html",
        summary=summary,
        scope=scope(summary),
        stand_in=STAND_IN,
        findings=findings(summary),
        notes=notes(summary),
        columns=_columns(summary),
        errors=error_table(summary),
        cameras=camera_table(summary),
        tasks=task_table(summary),
        charts=[chart for group in summary.groups if (chart := _by_time(summary, group))],
    )
    write_tables(
        folder, list(_cells(summary)), dict(zip((run.name for run in summary.runs), names, strict=False))
    )


def _cells(summary: OfflineSummary) -> Iterator[Cell]:
    titles, episodes = {group.name: _title(group) for group in summary.groups}, len(summary.scored)
    for name, _, errors in _columns(summary):
        for group, title in titles.items():
            error = errors.by_group[group].error
            yield Cell(name, (title,), error.mean, error.ci95, episodes, is_rate=False)
        for task, error in errors.by_task.items():
            yield Cell(name, (task, _title(summary.groups[0])), error.mean, error.ci95, is_rate=False)
    for run in summary.runs:
        for group, more in run.against_first.items():
            yield Cell(
                run.name, (titles[group],), more.mean, more.ci95, episodes, False, summary.runs[0].name
            )


def scope(summary: OfflineSummary) -> str:
    return (
        f"{_counted(summary.samples, 'row')} of {_counted(len(summary.scored), 'episode')}, each predicted "
        f"{_counted(summary.steps_ahead, 'step')} ({summary.steps_ahead / summary.rate_hz:.3g} s) ahead."
    )


def findings(summary: OfflineSummary) -> list[Finding]:
    return [finding for number in range(len(summary.runs)) for finding in _findings_on(summary, number)]


def notes(summary: OfflineSummary) -> list[str]:
    found = list(summary.notes)
    if len(summary.scored) < _FEW_EPISODES:
        intervals = "there is no interval" if len(summary.scored) == 1 else "the intervals are wide"
        found.append(f"With {_counted(len(summary.scored), 'episode')}, {intervals}. Record more to test on.")
    if len({run.chunk for run in summary.runs}) > 1:
        found.append("The runs' chunks differ in length, and all are scored over the same steps.")
    return found


def error_table(summary: OfflineSummary) -> list[list[str]]:
    """Return the heads, and then a row for each group and run."""
    several = len(summary.runs) > 1
    table = [["Actions", "Run", "Error (95% interval)", "Jump", "Worst jump", "Error less the first run's"]]
    differences = [{}, *(run.against_first for run in summary.runs)]
    for group in summary.groups:
        for (name, _, errors), against in zip(_columns(summary), differences, strict=True):
            own, title = errors.by_group[group.name], _title(group) if errors is summary.holding_still else ""
            jumps = f"{own.jump.mean:.4f}", f"{own.worst_jump:.4f}"
            table.append([title, name, str(own.error), *jumps, str(against.get(group.name, ""))])
    return table if several else [row[:-1] for row in table]


def camera_table(summary: OfflineSummary) -> list[list[str]]:
    """Return the heads, and then a row for each run and swap, or nothing if no frame was swapped."""
    groups = [group for group in summary.groups if group.name in summary.runs[0].verdicts]
    rows = [
        [run.name, "all cameras" if swap.cameras[1:] else swap.cameras[0]]
        + [str(swap.added_error[group.name]) for group in groups]
        for run in summary.runs
        for swap in run.swaps
    ]
    heads = ["Run", "From another episode", *(f"Error added: {_title(group)}" for group in groups)]
    return [heads, *rows] if rows else []


def task_table(summary: OfflineSummary) -> list[list[str]]:
    """Return the heads, and then a row for each task and run, or nothing if the data has one task."""
    rows = [
        [task if errors is summary.holding_still else "", name, str(errors.by_task[task])]
        for task in summary.holding_still.by_task
        for name, _, errors in _columns(summary)
    ]
    return [["Task", "Run", f"Error: {_title(summary.groups[0])}"], *rows] if rows else []


def _on_sentences(summary: OfflineSummary, run: RunResult) -> Iterator[Finding]:
    if (effect := run.sentence) is None:
        if len(summary.holding_still.by_task) > 1:
            yield Finding(f"{run.name} reads no sentence, and these episodes are of several tasks.")
        return
    group = summary.groups[0]
    own, added = run.errors.by_group[group.name].error.mean, effect.added_error.mean
    figures = (
        f"told another task, its {group.name} change by {group.amount(effect.change.mean)}, "
        f"and its error goes from {group.amount(own)} to {group.amount(own + added)}"
    )
    if added > _HEEDED * own:
        yield Finding(f"{run.name} listens to the sentence: {figures}.", warns=False)
    else:
        yield Finding(f"{run.name} ignores the sentence: {figures}. Record the tasks in the same scenes.")


def _findings_on(summary: OfflineSummary, number: int) -> Iterator[Finding]:
    run, still = summary.runs[number], summary.holding_still
    for group in summary.groups:
        own, held = (each.by_group[group.name].error.mean for each in (run.errors, still))
        if verdict := run.verdicts.get(group.name):
            if group is summary.groups[0]:
                yield Finding(
                    f"{run.name} {describe_verdict(verdict, group, own, held)}.", verdict != "better"
                )
                if verdict != "no better":
                    yield from _weak_spots(summary, run, group)
            elif verdict == "no better":
                amounts = f"{group.amount(own)}, against {group.amount(held)}"
                yield Finding(f"{run.name} does not beat holding still on the {group.name}: {amounts}.")
        elif own > 2 * held + _VISIBLE:
            yield Finding(f"{run.name} moves the {group.name}, by {group.amount(own)} on average.")
    yield from _jump(summary, run)
    yield from _on_sentences(summary, run)
    exposure = [episode.exposure[number] for episode in summary.scored]
    if trained := exposure.count("trained"):
        yield Finding(
            f"{run.name} was trained on {trained} of the {len(exposure)} scored episodes, which flatters it. "
            "Give episodes that no run was trained on."
        )
    elif "unknown" in exposure:
        yield Finding(
            f"{run.name} does not say which episodes it was trained on. Any among these flatter it."
        )
    main = summary.groups[0].name
    if run.swaps and all(
        added.mean <= _NEGLIGIBLE * run.errors.by_group[name].error.mean
        for swap in run.swaps
        for name, added in swap.added_error.items()
    ):
        yield Finding(
            f"{run.name} does as well with another episode's frames. Either it ignores its cameras, or these "
            "episodes look alike."
        )
    if run.alarmed_samples:
        yield Finding(
            f"{run.name} raised an alarm on {run.alarmed_samples} of {summary.samples} rows, where a real "
            f"robot would have stopped. The commonest: {next(iter(run.alarms))}"
        )
    if run.monitor:
        alarms = [(name, own.alarms[0]) for name, own in run.monitor.items() if own.alarms]
        watched = _counted(len(run.monitor), "episode")
        text = f"{run.name}'s monitor raises an alarm in {len(alarms)} of {watched}."
        for name, alarm in alarms[:1]:
            text += f" The first is at row {alarm.step} of {name}: {alarm.reason}"
        yield Finding(text, warns=bool(alarms))
    if against := run.against_first.get(main):
        relation = {-1: "lower than", 0: "not clearly different from", 1: "higher than"}[against.sign]
        first = summary.runs[0].name
        yield Finding(f"{run.name}'s error on the {main} is {relation} that of {first}.", warns=False)


def _weak_spots(summary: OfflineSummary, run: RunResult, group: Group) -> Iterator[Finding]:
    """Yield what a good mean can hide."""
    own, still = run.errors, summary.holding_still
    names = [list(own.by_joint)[column] for column in group.columns]
    if weak := [name for name in names if not beats(own.by_joint[name], still.by_joint[name])]:
        yield Finding(f"{run.name} does not beat holding still on {', '.join(weak)}.")
    # Holding still starts with next to no error, so only a long lead of it is worth a sentence.
    ahead = list(map(beats, own.by_group[group.name].by_time, still.by_group[group.name].by_time))
    if True in ahead and ahead.index(True) > len(ahead) / 4:
        yield Finding(
            f"{run.name} beats holding still only from {ahead.index(True) / summary.rate_hz:.2g} s ahead."
        )


def _jump(summary: OfflineSummary, run: RunResult) -> Iterator[Finding]:
    group = summary.groups[0]
    own, held = (each.by_group[group.name] for each in (run.errors, summary.holding_still))
    if group.unit == RADIANS and own.jump.mean > max(_VISIBLE, 2 * held.jump.mean):
        yield Finding(
            f"{run.name} would lurch: a chunk's first command is {group.amount(own.jump.mean)} from the "
            f"demonstrated one, against {group.amount(held.jump.mean)} for holding still."
        )


def _columns(summary: OfflineSummary) -> list[tuple[str, str, Errors]]:
    """Return the name, the colour and the errors of holding still, and then of each run."""
    runs = [(run.name, colour, run.errors) for run, colour in zip(summary.runs, COLOURS, strict=False)]
    return [(HOLDING_STILL, GREY, summary.holding_still), *runs]


def _by_time(summary: OfflineSummary, group: Group) -> Chart | None:
    lines = []
    for name, colour, errors in _columns(summary):
        by_time = errors.by_group[group.name].by_time
        lines.append(Line(name, 1000 * np.arange(len(by_time)) / summary.rate_hz, by_time, colour))
    return line_chart(_title(group), lines, size=(480, 230)) if summary.steps_ahead > 1 else None


def _title(group: Group) -> str:
    return f"{group.name}, in {group.unit}" if group.unit else group.name


def _counted(count: int, noun: str) -> str:
    return f"{count:,} {noun}{'' if count == 1 else 's'}"
