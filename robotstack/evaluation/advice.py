"""This module suggests the next command from what rollouts have shown, by rules of thumb."""

import shlex
from collections.abc import Sequence
from dataclasses import replace
from pathlib import Path

from robotstack.core.chunks import Execution
from robotstack.core.files import unused_path
from robotstack.core.registry import METHODS
from robotstack.evaluation.failures import Case, diagnose
from robotstack.evaluation.results import Advice, Outcomes, Summary
from robotstack.evaluation.starts import Coverage
from robotstack.evaluation.summary import cases_of
from robotstack.policies.runs import Checkpoint, data_folders, find_checkpoint
from robotstack.runtime.environments import EnvConfig
from robotstack.sim.disturbances import DropObject, MoveObject, PushArm, RemoveObject
from robotstack.sim.field_shifts import CameraCover
from robotstack.sim.forearm import Forearm
from robotstack.sim.shifts import UNSHIFTED

_COMPETENT = 0.6  # below this unshifted success rate, robustness is not yet the problem
_LOSS = 0.15  # of success rate, from which a shift, or the run's own weakness, counts as harmful
_MOSTLY_HELD = 0.5


def advise(
    summary: Summary, outcomes: Outcomes, checkpoint: Checkpoint, env: EnvConfig, folder: Path
) -> Advice | None:
    """Advise after an evaluation, whose folder this is."""
    if summary.success_rule is None:
        return None
    info, scores, run, data = (
        checkpoint.info,
        summary.conditions.values(),
        _address(checkpoint),
        _data(checkpoint),
    )
    if sum(score.unstable for score in scores) > sum(score.episodes for score in scores):
        reason = "Most episodes were unstable, which suggests actions in the wrong units."
        return Advice(reason, _command("data", "check", data[0]) if data else None)
    if max(score.held_share for score in scores) > _MOSTLY_HELD:
        reason = "The robot mostly held, waiting for predictions. Lower --latency, or train a longer chunk."
        return Advice(reason)
    rates = {kind: score.rate for kind, score in summary.by_kind.items() if score.rate is not None}
    # A robot should hold in these, and not learn to go on.
    for kind in CameraCover.kind, Forearm.kind, RemoveObject.kind:
        rates.pop(kind, None)
    unshifted = rates.pop(UNSHIFTED, 1.0)
    worst = min(rates, key=rates.__getitem__, default=None)
    if worst and unshifted >= _COMPETENT and rates[worst] < unshifted - _LOSS:
        reason = f"It loses most under {worst} shifts, where it succeeds in {rates[worst]:.0%} of episodes."
        if worst in (MoveObject.kind, DropObject.kind, PushArm.kind):
            if summary.execution.retries or not any(score.monitor for score in scores):
                return Advice(reason)
            flags = [*_scene_flags(env), *_execution_flags(replace(summary.execution, retries=2))]
            flags += ["--shifts", *(name for name, kind in summary.kinds.items() if kind == worst)]
            again = _command("eval", run, *flags, "--out", _unused(folder, "retries"))
            return Advice(f"{reason} Let it back off and try again after an alarm.", again)
        if worst == "placement" or checkpoint.description.derivation or not info.cameras:
            return Advice(f"{reason} Record demonstrations in such scenes, and train on them too.")
        if not data:
            return Advice(f"{reason} `harden` may help, if you give it the run's demonstrations with --data.")
        harden = _command("harden", run, "--out", _unused(checkpoint.run.resolve(), "hardened"))
        return Advice(f"{reason} Hardening needs no new demonstrations.", harden)
    cases = [case for (condition, _), case in cases_of(summary, outcomes).items() if condition == UNSHIFTED]
    failed = any(case.stage for case in cases)
    if is_weak(cases):
        own_task = env.has_expert and info.spec and info.spec.simulated and info.spec.name == env.task
        flags = _execution_flags(Execution(summary.execution.horizon, summary.execution.ensemble))
        return more_demonstrations(cases, summary.coverage, checkpoint, flags if own_task else None)
    finding = diagnose(cases, Coverage({}))[0] if failed else "No unshifted episode failed." if cases else ""
    if rates:
        finding = f"{finding} No kind of shift that was played costs it more than {_LOSS * 100:.0f} points."
    if info.cameras and env.shifts and "combined" not in rates:
        flags = [*_scene_flags(env), *_execution_flags(summary.execution)]
        again = _command("eval", run, *flags, "--shifts", "field", "--out", _unused(folder, "field"))
        return Advice(f"{finding} Try the shifts that labs meet.".strip(), again)
    return Advice(finding.strip()) if finding else None


def is_weak(cases: Sequence[Case]) -> bool:
    return sum(case.stage is not None for case in cases) > _LOSS * len(cases)


def more_demonstrations(
    cases: Sequence[Case], coverage: Coverage, checkpoint: Checkpoint | None, flags: Sequence[object] | None
) -> Advice:
    """Advise a run that failed in some of these rollouts. With None for its `flags`, `improve` cannot run."""
    finding, farther = diagnose(cases, coverage)
    if flags is None or not checkpoint or METHODS[checkpoint.description.method].needs != {"demonstrations"}:
        return Advice(f"{finding} Train for longer, or on more demonstrations.")
    if not _data(checkpoint):
        return Advice(f"{finding} `improve` may help, if you give it the run's demonstrations with --data.")
    remedy = "Demonstrate at the starts from which it fails, and learn from those too."
    if farther is False:
        remedy += " If that gains little, look in the videos for what its cameras cannot see."
    out = _unused(checkpoint.run.resolve(), "improved")
    return Advice(f"{finding} {remedy}", _command("improve", _address(checkpoint), *flags, "--out", out))


def _address(checkpoint: Checkpoint) -> str:
    path = checkpoint.run.resolve()
    usual = find_checkpoint(path).folder == checkpoint.folder.resolve()
    return str(path) if usual else f"{path}@{checkpoint.description.progress.step}"


def _data(checkpoint: Checkpoint) -> list[Path]:
    folders = data_folders(checkpoint)
    return folders if all(map(Path.exists, folders)) else []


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
        "--retries": execution.retries,
    }
    flags = [word for flag, value in values.items() if value is not None for word in (flag, value)]
    return [*flags, *([] if execution.rtc else ["--no-rtc"]), *(["--watch"] if execution.watch else [])]


def _unused(path: Path, suffix: str) -> Path:
    return unused_path(path.parent, f"{path.name}_{suffix}")


def _command(*words: object) -> str:
    return shlex.join(["robotstack", *map(str, words)])
