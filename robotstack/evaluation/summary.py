"""This module turns an evaluation's episodes into its scores, videos, advice and page."""

import math
import shlex
from collections import Counter, defaultdict
from collections.abc import Mapping
from contextlib import suppress
from pathlib import Path
from statistics import fmean

import numpy as np

from robotstack.core.chunks import Execution
from robotstack.core.files import unused_path, versions
from robotstack.core.messages import RobotstackError
from robotstack.core.registry import METHODS
from robotstack.core.robot import RobotSpec
from robotstack.core.seeds import SELECTION_SEED
from robotstack.data.source import open_source
from robotstack.evaluation import results
from robotstack.evaluation.episodes import EpisodeResult
from robotstack.evaluation.results import Advice, Outcomes, PolicyRecord, Summary, Video
from robotstack.evaluation.statistics import pooled_score, score
from robotstack.policies.runs import Checkpoint, data_folders, find_checkpoint
from robotstack.reporting.pages import REPORT_FILE, data_uri, figure_uri, new_figure, write_page
from robotstack.reporting.run_page import learning_curves
from robotstack.runtime.environments import EnvConfig, env_for
from robotstack.runtime.policy_runner import PolicyRunner, describe_latency
from robotstack.sim.field_shifts import CameraCover
from robotstack.sim.forearm import Forearm
from robotstack.sim.shifts import UNSHIFTED

_COMPETENT = 0.6  # below this unshifted success rate, robustness is not yet the problem
_LOSS = 0.15  # of success rate, from which a shift counts as harmful
_MOSTLY_HELD = 0.5
_LEAST_SPREAD = 0.01  # metres, within which a task has only one initial state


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
        if outcome.failed_stage:
            stages[kind][outcome.failed_stage] += 1
    scores = {name: score(own) for name, own in by_condition.items()}
    values = {name: found.value for name, found in scores.items() if found.episodes}
    warnings = []
    if unstable := sum(found.unstable for found in scores.values()):
        warnings.append(
            f"The physics went unstable in {unstable} of {len(outcomes)} episodes. "
            "No score counts them. Wild actions cause that: check the units of the policy's data."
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
    )


def choose_videos(summary: Summary, outcomes: Outcomes) -> list[Video]:
    """Return a failure in the worst condition, each kind's first episode, then one that ended otherwise."""
    episodes = [Video(*key, outcome.success) for key, outcome in outcomes.items() if not outcome.unstable]
    worst = [video for video in episodes if video.condition == summary.worst_condition and not video.success]
    firsts: dict[str, Video] = {}
    contrasts: dict[str, Video] = {}
    for video in episodes:
        kind = summary.kinds.get(video.condition, UNSHIFTED)
        if firsts.setdefault(kind, video).success != video.success:
            contrasts.setdefault(kind, video)
    return list(dict.fromkeys([*worst[:1], *firsts.values(), *contrasts.values()]))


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


def advise(summary: Summary, checkpoint: Checkpoint, env: EnvConfig, folder: Path) -> Advice | None:
    """Suggest the next command, by rules of thumb. `folder` is the evaluation's."""
    if summary.success_rule is None:
        return None
    info, scores, path = checkpoint.info, summary.conditions.values(), checkpoint.run.resolve()
    usual = find_checkpoint(path).folder == checkpoint.folder.resolve()
    run = path if usual else f"{path}@{checkpoint.description.progress.step}"
    data = data_folders(checkpoint)
    data = data if all(map(Path.exists, data)) else []
    if sum(score.unstable for score in scores) > sum(score.episodes for score in scores):
        reason = "Most episodes were unstable, which suggests actions in the wrong units."
        return Advice(reason, _command("data", "check", data[0]) if data else None)
    if max(score.held_share for score in scores) > _MOSTLY_HELD:
        reason = "The robot mostly held, waiting for predictions. Lower --latency, or train a longer chunk."
        return Advice(reason)
    rates = {kind: score.rate for kind, score in summary.by_kind.items() if score.rate is not None}
    for kind in CameraCover.kind, Forearm.kind:  # a robot should hold in these, and not learn to go on
        rates.pop(kind, None)
    unshifted = rates.pop(UNSHIFTED, None)
    if unshifted is not None and unshifted < _COMPETENT:
        return _more_demonstrations(f"It succeeds in {unshifted:.0%} of unshifted episodes.", checkpoint, env)
    worst = min(rates, key=rates.__getitem__, default=None)
    if worst and rates[worst] < (1.0 if unshifted is None else unshifted) - _LOSS:
        reason = f"It loses most under {worst} shifts, where it succeeds in {rates[worst]:.0%} of episodes."
        if worst == "placement" or checkpoint.description.derivation or not info.cameras:
            return Advice(f"{reason} Record demonstrations in such scenes, and train on them too.")
        if not data:
            return Advice(f"{reason} `harden` may help, if you give it the run's demonstrations with --data.")
        harden = _command("harden", run, "--out", _unused(path, "hardened"))
        return Advice(f"{reason} Hardening needs no new demonstrations.", harden)
    if info.cameras and env.shifts and "combined" not in rates:
        flags = [*_scene_flags(env), *_execution_flags(summary.execution)]
        again = _command("eval", run, *flags, "--shifts", "field", "--out", _unused(folder, "field"))
        return Advice("Nothing that was played troubles it. Try the shifts that labs meet.", again)
    return Advice(f"No kind of shift that was played costs it more than {_LOSS * 100:.0f} points.")


def _more_demonstrations(finding: str, checkpoint: Checkpoint, env: EnvConfig) -> Advice:
    info = checkpoint.info
    if not (info.training_seeds and env.has_expert and info.spec and info.spec.name == env.task):
        return Advice(f"{finding} Train for longer, or on more demonstrations, before you look at shifts.")
    # They must be like the run's own, whatever scene it was evaluated in.
    flags, count = _scene_flags(env_for(info)), len(info.training_seeds)
    seed = max((seed + 1 for seed in info.training_seeds if seed < SELECTION_SEED), default=0)
    flags += ["--episodes", count, "--seed", seed]
    out, cameras = _unused(checkpoint.run.resolve(), "more_data"), tuple(info.cameras)
    for folder in reversed(data_folders(checkpoint)):
        with suppress(RobotstackError):  # it may be gone
            first = open_source(folder).first()
            if first.signature.task == env.task:  # the policy may see fewer cameras than its data has
                out, cameras = _unused(folder, "more"), first.cameras
    return Advice(
        f"{finding} Raise that before you look at shifts: record {count} more demonstrations, and train for "
        "longer on both folders.",
        _command("record", *flags, "--cameras", *cameras, "--out", out),
    )


def _scene_flags(env: EnvConfig) -> list[object]:
    options = env.options
    flags: list[object] = ["--robot", env.task]
    if options.protocol:
        flags += ["--protocol", options.protocol, "--quality", options.quality]
    return [*flags, "--image-size", *options.image_size] if options.image_size else flags


def _execution_flags(execution: Execution) -> list[object]:
    values = {
        "--horizon": execution.horizon,
        "--ensemble": execution.ensemble,
        "--latency": execution.latency or None,
    }
    flags = [word for flag, value in values.items() if value is not None for word in (flag, value)]
    return [*flags, *([] if execution.rtc else ["--no-rtc"]), *(["--watch"] if execution.watch else [])]


def _unused(path: Path, suffix: str) -> Path:
    return unused_path(path.parent, f"{path.name}_{suffix}")


def _command(*words: object) -> str:
    return shlex.join(["robotstack", *map(str, words)])


def write_report(folder: Path, summary: Summary) -> None:
    write_page(
        folder / REPORT_FILE,
        "evaluation.html",
        summary=summary,
        method_titles={name: method.title for name, method in METHODS.items()},
        start_map=_start_map(results.read_outcomes(folder)),
        frames={
            name: data_uri(path.read_bytes(), "image/jpeg")
            for name in summary.conditions
            if (path := results.frame_path(folder, name)).exists()
        },
        videos=[(video, data_uri(video.path(folder).read_bytes(), "video/mp4")) for video in summary.videos],
        curves=learning_curves(Path(summary.policy.run)) if summary.policy else [],
    )


def _start_map(outcomes: Outcomes) -> str | None:
    """Draw how often each initial position failed. Return None with no failure, or only one position."""
    episodes = [
        (condition, outcome.start, not outcome.success)
        for (condition, _), outcome in outcomes.items()
        if outcome.start and outcome.success is not None and not outcome.unstable
    ]
    starts = [start for _, start, _ in episodes]
    if not any(failed for *_, failed in episodes) or np.ptp(starts, 0).max() < _LEAST_SPREAD:
        return None
    panels: dict[str, dict[tuple[float, float], list[bool]]] = {}
    for condition, start, failed in episodes:
        title = "Unshifted" if condition == UNSHIFTED else "Under shifts"
        panels.setdefault(title, {}).setdefault(start, []).append(failed)
    figure = new_figure(1.2 + 3.4 * len(panels), 3.3)
    grid = figure.subplots(1, len(panels), squeeze=False, sharex=True, sharey=True)[0]
    for axes, (title, failures) in zip(grid, panels.items(), strict=True):
        percentages = [100 * fmean(own) for own in failures.values()]
        x, y = 100 * np.array(list(failures)).T
        dots = axes.scatter(x, y, 60, percentages, cmap="Reds", vmin=0, vmax=100, edgecolors="0.3")
        axes.set(title=title, xlabel="x, cm", ylabel="y, cm", aspect="equal")
    figure.colorbar(dots, label="episodes that failed, %")
    return figure_uri(figure)
