"""This module turns an evaluation's episodes into its scores, videos, page and tables."""

import math
from collections import Counter, defaultdict
from collections.abc import Mapping, Sequence
from dataclasses import replace
from itertools import zip_longest
from pathlib import Path

import numpy as np

from robotstack.core.files import versions
from robotstack.core.registry import METHODS
from robotstack.core.robot import RobotSpec
from robotstack.evaluation import results
from robotstack.evaluation.episodes import EpisodeResult
from robotstack.evaluation.failures import Case, by_stage, start_map, timed_alarm
from robotstack.evaluation.results import Outcomes, PolicyRecord, Summary, Video
from robotstack.evaluation.starts import Coverage
from robotstack.evaluation.statistics import Score, pooled_score, score
from robotstack.policies.runs import Checkpoint
from robotstack.reporting.measurements import IN_DOMAIN
from robotstack.reporting.pages import REPORT_FILE, data_uri, write_page
from robotstack.reporting.run_page import learning_curves
from robotstack.reporting.tables import Cell, write_tables
from robotstack.runtime.environments import EnvConfig
from robotstack.runtime.policy_runner import EXPERT, PolicyRunner, describe_latency
from robotstack.sim.shifts import UNSHIFTED


def summarise(
    runner: PolicyRunner, env: EnvConfig, spec: RobotSpec, kinds: Mapping[str, str], outcomes: Outcomes
) -> Summary:
    """Score the episodes, and leave out videos and advice. `kinds` has each shifted condition's kind."""
    by_condition: dict[str, list[EpisodeResult]] = defaultdict(list)
    by_kind: dict[str, dict[int, list[EpisodeResult]]] = defaultdict(lambda: defaultdict(list))
    stages: dict[str, Counter[str]] = defaultdict(Counter)
    for (condition, seed), outcome in outcomes.items():
        kind = kinds.get(condition, UNSHIFTED)
        by_condition[condition].append(outcome)
        by_kind[kind][seed].append(outcome)
        if outcome.failed_stage and outcome.stage:
            stages[kind][outcome.stage] += 1
    scores = {name: score(own) for name, own in by_condition.items()}
    values = {name: found.value for name, found in scores.items() if found.episodes}
    warnings = []
    if unstable := sum(found.unstable for found in scores.values()):
        warnings.append(
            f"The physics went unstable in {unstable} of {len(outcomes)} episodes. "
            "No score counts them. Wild actions cause that: check the units of the policy's data."
        )
    if runner.checkpoint and _picked_by_what_it_may_not_see(runner.checkpoint):
        warnings.append(
            "This method learns without the task's success, but that success picked this checkpoint. "
            f"Report {runner.checkpoint.run.name}@last beside it."
        )
    # A server has no latencies if every episode had been played before.
    if runner.remote and (latencies := runner.remote.latencies):
        steps = math.ceil(np.median(latencies) * spec.rate_hz)
        warnings.append(
            f"The simulator waited for the server, with a {describe_latency(latencies)}. "
            f"A robot would not wait: --latency {steps} simulates that."
        )
    return Summary(
        task=env.task,
        protocol=spec.protocol,
        quality=spec.quality,
        success_rule=str(spec.success_rule) if spec.success_rule else None,
        policy=_policy_record(runner),
        execution=runner.interface.execution if runner.interface else runner.execution,
        first_seed=min(seed for _, seed in outcomes),
        distractors=env.options.distractors,
        conditions=scores,
        kinds=dict(kinds),
        videos=(),
        warnings=tuple(warnings),
        versions=versions(*env.packages, "torch") if runner.policy else versions(*env.packages),
        by_kind={kind: pooled_score(list(own.values())) for kind, own in by_kind.items()},
        failed_stages={kind: dict(counts.most_common()) for kind, counts in stages.items()},
        worst_condition=min(values, key=values.__getitem__) if len(set(values.values())) > 1 else None,
        rate_hz=spec.rate_hz,
    )


def _picked_by_what_it_may_not_see(checkpoint: Checkpoint) -> bool:
    needs = METHODS[checkpoint.description.method].needs
    is_last = checkpoint.description.progress.finished
    return "simulator" in needs and "reward" not in needs and checkpoint.label == "best" and not is_last


def choose_videos(summary: Summary, outcomes: Outcomes, rival: Sequence[Video] = ()) -> list[Video]:
    """Order the episodes by what their videos would show.

    A failure at each stage comes first, be it unshifted or else in the worst condition, and then a success.
    After those the unshifted failures, and then all others, take turns by stage. `rival` is as in `evaluate`.
    """
    episodes = {
        Video(*key, outcome.success): outcome for key, outcome in outcomes.items() if not outcome.unstable
    }
    queues: dict[tuple[bool, str | None], list[Video]] = defaultdict(list)
    for video in sorted(episodes, key=lambda video: summary.conditions[video.condition].value):
        queues[video.condition != UNSHIFTED, episodes[video].stage].append(video)

    def in_turn(shifted: bool, failed: bool) -> list[Video]:
        own = [videos for key, videos in queues.items() if (key[0], key[1] is not None) == (shifted, failed)]
        return [video for turn in zip_longest(*own) for video in turn if video]

    plain, shifted = in_turn(False, True), in_turn(True, True)
    successes = in_turn(False, False) + in_turn(True, False)
    firsts = {episodes[video].stage: video for video in reversed(plain + shifted)}
    flipped = (Video(video.condition, video.seed, not video.success) for video in rival[::-1])
    contrast = sorted(filter(episodes.__contains__, flipped), key=lambda video: bool(video.success))[-1:]
    ordered = [*contrast, *(video for video in plain + shifted if video in firsts.values()), *shifted[:1]]
    return list(dict.fromkeys([*ordered, *([] if contrast else successes[:1]), *plain, *shifted, *successes]))


def cases_of(summary: Summary, outcomes: Outcomes, folder: Path | None = None) -> dict[tuple[str, int], Case]:
    """Return the scored episodes as a report shows them. With the evaluation's folder, they have videos."""
    cases = {
        (condition, seed): Case(
            f"{'Unshifted' if condition == UNSHIFTED else condition}, seed {seed}",
            outcome.stage,
            outcome.start,
            timed_alarm(outcome, summary.rate_hz),
            outcome.task,
        )
        for (condition, seed), outcome in outcomes.items()
        if not outcome.unstable
    }
    if folder is None:
        return cases
    for video in summary.videos:
        key, source = (video.condition, video.seed), data_uri(video.path(folder).read_bytes(), "video/mp4")
        cases[key] = replace(cases[key], video=source, beside=video.beside)
    return cases


def _policy_record(runner: PolicyRunner) -> PolicyRecord | None:
    if runner.remote:
        address, card = runner.remote.server.address, runner.remote.server.card
        if card is None:
            return PolicyRecord(address, "openpi", "(unknown encoder)", False, "served", 0)
        return PolicyRecord(address, card.method, card.encoder, card.finetuned, card.checkpoint, card.step)
    if (checkpoint := runner.checkpoint) is None:
        return None
    run, about = str(checkpoint.run.resolve()), checkpoint.description
    encoder = about.encoder.name if about.encoder else None
    return PolicyRecord(run, about.method, encoder, about.finetuned, checkpoint.label, about.progress.step)


def score_cell(name: str, measure: tuple[str, ...], found: Score) -> Cell:
    """Return the success rate or, in a task without one, the mean return."""
    if found.rate is None and found.mean_return is not None:
        return Cell(name, (*measure, "return"), found.mean_return, found.return_ci95, found.episodes, False)
    return Cell(name, measure, found.rate, found.ci95, found.episodes)


def kind_label(kind: str) -> tuple[str]:
    return (IN_DOMAIN if kind == UNSHIFTED else f"{kind} shifts",)


def _condition_label(condition: str) -> str:
    return IN_DOMAIN if condition == UNSHIFTED else condition


def table_cells(name: str, summary: Summary) -> list[Cell]:
    """Return a cell for each condition, for each kind of shift that has several, and for each task."""
    cells, counts = [], Counter(summary.kinds.values())
    for condition, found in summary.conditions.items():
        cells.append(score_cell(name, (_condition_label(condition),), found))
    cells += [
        score_cell(name, kind_label(kind), own) for kind, own in summary.by_kind.items() if counts[kind] > 1
    ]
    for told, scores in summary.tasks.by_task.items() if summary.tasks else ():
        cells += [score_cell(name, (task, _condition_label(told)), found) for task, found in scores.items()]
    return cells


def write_report(folder: Path, summary: Summary, names: Sequence[str] = ()) -> None:
    cases, coverage = cases_of(summary, results.read_outcomes(folder), folder), summary.coverage
    panels: dict[str, tuple[list[Case], Coverage]] = {}
    for (condition, _), case in cases.items():
        title = "Unshifted" if condition == UNSHIFTED else "Under shifts"
        panels.setdefault(title, ([], coverage))[0].append(case)
    write_page(
        folder / REPORT_FILE,
        "evaluation.html",
        summary=summary,
        method_titles={name: method.title for name, method in METHODS.items()},
        start_map=start_map(panels),
        failures=by_stage(list(cases.values())),
        coverage=coverage,
        frames={
            name: data_uri(path.read_bytes(), "image/jpeg")
            for name in summary.conditions
            if (path := results.frame_path(folder, name)).exists()
        },
        videos=[case for case in cases.values() if case.video and not case.stage],
        curves=learning_curves(Path(summary.policy.run)) if summary.policy else [],
    )
    run = summary.policy.run if summary.policy else EXPERT
    name = Path(run).name if Path(run).is_absolute() else run
    write_tables(folder, table_cells(name, summary), dict(zip([name], names, strict=False)))
