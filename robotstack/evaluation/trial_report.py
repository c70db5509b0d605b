"""This module reports a finished trial: each run's rates, paired tests, and where each run failed."""

from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, field, replace
from itertools import combinations
from pathlib import Path
from typing import Any

from robotstack.core.config import to_plain
from robotstack.core.files import exclusive_folder, read_json, write_bytes, write_json, write_text
from robotstack.core.messages import RobotstackError
from robotstack.data.dataset import open_episode
from robotstack.evaluation.advice import is_weak, more_demonstrations
from robotstack.evaluation.failures import Case, by_stage, first_alarm, start_map, timed_alarm
from robotstack.evaluation.results import SUMMARY_FILE, Advice
from robotstack.evaluation.sequential import ERROR_RATE
from robotstack.evaluation.starts import Coverage, demonstrations_of
from robotstack.evaluation.statistics import Score, paired_interval, score
from robotstack.evaluation.summary import score_cell
from robotstack.evaluation.trial_folder import FORMAT_VERSION, FinishedTrial, outcome_of, video_path
from robotstack.evaluation.trial_plan import Design, Rollouts, beaten_runs
from robotstack.evaluation.videos import first_step, recorded_video
from robotstack.reporting.pages import REPORT_FILE, data_uri, write_page
from robotstack.reporting.tables import Cell, require_names, spreadsheet, write_tables
from robotstack.runtime.policy_runner import describe_latency

TABLE_FILE = "rollouts.csv"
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
    placements: int = 0
    """Those on which both were scored."""

    def cell(self, measure: tuple[str, ...]) -> Cell:
        """Return the second run's lead. Stopping early would flatter its interval too."""
        ahead, behind, count = self.only_second, self.only_first, self.placements
        pairs = [1.0] * ahead + [-1.0] * behind + [0.0] * (count - ahead - behind)
        interval = paired_interval(pairs) if count and self.p_value is not None else None
        lead = (ahead - behind) / count if count else None
        return Cell(self.second, measure, lead, interval, count, against=self.first, p_value=self.p_value)

    def __str__(self) -> str:
        (fewer, worse), (more, better) = sorted(
            [(self.only_second, self.second), (self.only_first, self.first)], key=lambda each: each[0]
        )
        if not more:
            return (
                f"{self.first} and {self.second} did alike throughout, so this trial cannot tell them apart."
            )
        text = f"{better} succeeded on {more} placement{'s' * (more > 1)} where {worse} failed"
        text += f", and failed on {fewer or 'none'} where it succeeded"
        if self.p_value is None:
            return f"{text}."
        if self.p_value >= 0.05:
            return (
                f"{text}. That may be chance (p = {self.p_value:.3f}), so this trial cannot tell them apart."
            )
        return f"{better} is better than {worse} (p = {self.p_value:.2g}). {text}."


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
class TaskComparison:
    """This compares the runs at the first stage, on one task's placements."""

    runs: dict[str, Score]
    comparisons: list[McNemarTest]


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
    advice: Advice | None = None
    """For the run that did best, if that still fails."""
    by_task: dict[str, TaskComparison] = field(default_factory=dict)
    """By sentence, if there were several."""

    def cells(self, first_stage: str) -> Iterator[Cell]:
        for run, scores in self.runs.items():
            yield from (score_cell(run, (stage,), found) for stage, found in scores.items())
        yield from (test.cell((first_stage,)) for test in self.comparisons)
        for task, own in self.by_task.items():
            yield from (score_cell(run, (task, first_stage), found) for run, found in own.runs.items())
            yield from (test.cell((task, first_stage)) for test in own.comparisons)

    def task_table(self) -> list[list[str]]:
        """Return the heads, and then a row for each task. Its p-values are of one run against the first."""
        first, rows = next(iter(self.runs)), []
        for task, own in self.by_task.items():
            tests = {test.second: test.p_value for test in own.comparisons if test.first == first}
            cells = {run: f"{found.successes} of {found.episodes}" for run, found in own.runs.items()}
            cells |= {run: f"{cells.get(run, '')} (p = {p:.2g})" for run, p in tests.items() if p is not None}
            rows.append([task, *(cells.get(run, "") for run in self.runs)])
        return [["Task", *self.runs], *rows]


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
        comparisons.append(
            McNemarTest(first, second, ahead, behind, None if verdict else p_value, len(paired))
        )
    scores = {
        name: {stage: score([outcome_of(row, stage) for row in rows]) for stage in stages if rows}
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
    by_task, tasks = {}, dict.fromkeys(row["task"] for row in rollouts if "task" in row)
    for task in tasks if len(tasks) > 1 else ():
        part = summarise(robot, names, stages, [row for row in rollouts if row.get("task") == task])
        tests = [replace(test, p_value=None) if verdict else test for test in part.comparisons]
        by_task[task] = TaskComparison({run: own[stages[0]] for run, own in part.runs.items() if own}, tests)
    return TrialSummary(robot, scores, comparisons, judges, late, held, verdict, by_task=by_task)


def write_trial_report(out: str | Path, names: Sequence[str] = ()) -> TrialSummary:
    """Write a trial's page and tables again, from what its folder holds."""
    with exclusive_folder(folder := Path(out).expanduser()):
        trial = FinishedTrial(folder)
        if not (folder / SUMMARY_FILE).exists():
            raise RobotstackError(f"{folder} was stopped before its first report. Run its `trial` again.")
        runs = list(read_json(folder / SUMMARY_FILE, "trial", FORMAT_VERSION)["runs"])
        require_names(names, len(runs))
        return write_report(trial, runs, names)


def write_report(trial: FinishedTrial, names: Sequence[str], chosen: Sequence[str] = ()) -> TrialSummary:
    """`names` are the runs as they were typed, and `chosen` what the tables are to call them."""
    folder, design, source = trial.folder, trial.design, _Sources(trial.folder)
    summary = summarise(trial.plan["robot"], names, design.stages, trial.rollouts, design)
    panels = {name: _cases(trial, run, source) for run, name in enumerate(names)}
    rates = [own[design.stages[0]].value if own else -1 for own in summary.runs.values()]
    best = rates.index(max(rates))
    cases, coverage = panels[names[best]]
    if is_weak(cases):
        flags = ["--robot", trial.plan.get("opened_as")]
        if not trial.plan.get("simulated"):
            flags += [
                "--trial",
                folder.resolve(),
                *(["--rollout-steps", design.steps] if design.steps else []),
            ]
        advice = more_demonstrations(cases, coverage, trial.checkpoint(best), flags)
        summary = replace(summary, advice=replace(advice, reason=f"{names[best]}: {advice.reason}"))
    write_json(folder / SUMMARY_FILE, "trial", FORMAT_VERSION, to_plain(summary))
    write_text(folder / TABLE_FILE, spreadsheet(_table(trial, names)))
    videos: dict[int, list[tuple[Mapping[str, Any], str]]] = {}  # by placement
    for number, row in enumerate(trial.rollouts):
        if (path := video_path(folder, number)).exists():
            videos.setdefault(row["placement"], []).append((row, source(path)))
    mapped = {name: own for name, own in panels.items() if own[1].in_pixels == coverage.in_pixels}
    write_page(
        folder / REPORT_FILE,
        "trial.html",
        summary=summary,
        names=names,
        videos=videos,
        start_map=start_map(mapped, next(iter(trial.photos.values())) if coverage.in_pixels else None),
        in_pixels=coverage.in_pixels,
        failures={name: (by_stage(cases), coverage) for name, (cases, coverage) in panels.items()},
    )
    write_tables(folder, list(summary.cells(design.stages[0])), dict(zip(names, chosen, strict=False)))
    return summary


class _Sources:
    """This gives what a page plays for each video, and puts the first of them inside the page."""

    def __init__(self, folder: Path) -> None:
        self._folder, self._bytes = folder, 0

    def __call__(self, path: Path) -> str:
        self._bytes += path.stat().st_size
        embedded = self._bytes <= _EMBEDDED_BYTES
        return data_uri(path.read_bytes(), "video/mp4") if embedded else str(path.relative_to(self._folder))


def _cases(trial: FinishedTrial, run: int, source: _Sources) -> tuple[list[Case], Coverage]:
    """Return a run's rollouts, with a video of each failure whose episode is there, and its coverage."""
    checkpoint, cases = trial.checkpoint(run), []
    demonstrations = demonstrations_of(checkpoint) if checkpoint else {}
    starts = trial.starts(demonstrations)
    for number, row in trial.scored(run).items():
        outcome, placement = outcome_of(row), row["placement"]
        alarm = timed_alarm(outcome, trial.plan.get("rate_hz"))
        place, task = starts.places.get(placement), row.get("task")
        cases.append(Case(f"Placement {placement + 1}", outcome.stage, place, alarm, task))
        if not (outcome.stage and trial.camera and (file := trial.folder / row.get("episode", "")).is_file()):
            continue
        if trial.camera in (episode := open_episode(file)).cameras:
            path, beside = video_path(trial.folder, number, "_failure"), starts.nearest(placement, task)
            first = first_step(outcome, episode.rate_hz)
            write_bytes(path, recorded_video(episode, trial.camera, first, demonstrations.get(beside or "")))
            cases[-1] = replace(cases[-1], video=source(path), beside=beside)
    return cases, starts.coverage


def _table(trial: FinishedTrial, names: Sequence[str]) -> Iterator[list[object]]:
    stages = trial.design.stages
    yield ["rollout", "placement", "run", *stages, "scored", "failed_stage", "alarm_step", "alarm", "episode"]
    for number, row in enumerate(trial.rollouts):
        outcome, reached = outcome_of(row), [int(row["stages"][stage]) for stage in stages]
        judged = [
            *reached,
            int(row.get("scored", True)),
            outcome.stage,
            *(first_alarm(outcome) or [None] * 2),
        ]
        yield [number + 1, row["placement"] + 1, names[row["run"]], *judged, row.get("episode")]
