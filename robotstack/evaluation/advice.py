"""What to do after an evaluation: rules of thumb that turn its scores into one command."""

import shlex
from pathlib import Path

from robotstack.evaluation.results import Advice, Summary
from robotstack.policies.info import PolicyInfo
from robotstack.runtime.environments import EnvConfig
from robotstack.sim.shifts import UNSHIFTED

_COMPETENT = 0.6  # below this success rate at home, robustness is not yet the problem
_LOSS = 0.15  # of success rate, from which a shift counts as harmful
_MOSTLY_HELD = 0.5
_DATA = "DIR is the folder of the run's demonstrations."


def advise(
    summary: Summary, info: PolicyInfo, scene: EnvConfig, folder: Path, hardened: bool = False
) -> Advice | None:
    """None for a task with no success rule. `folder` is the evaluation's."""
    if summary.policy is None or summary.success_rule is None:
        return None
    run, scores = summary.policy.run, summary.conditions.values()
    if sum(score.unstable for score in scores) > sum(score.episodes for score in scores):
        reason = f"Most episodes were unstable, which suggests actions in the wrong units. {_DATA}"
        return Advice(reason, "robotstack data check DIR")
    if max(score.held_share for score in scores) > _MOSTLY_HELD:
        return Advice(
            "The robot mostly held, waiting for predictions. Lower --latency, or train a longer chunk."
        )
    rates = {kind: score.rate for kind, score in summary.by_kind.items() if score.rate is not None}
    home = rates.pop(UNSHIFTED, None)
    if home is not None and home < _COMPETENT:
        return _more_demonstrations(f"It succeeds in {home:.0%} of unshifted episodes.", info, scene)
    worst = min(rates, key=rates.__getitem__, default=None)
    if worst and rates[worst] < (1.0 if home is None else home) - _LOSS:
        reason = f"It loses most under {worst} shifts, where it succeeds in {rates[worst]:.0%} of episodes."
        if worst == "placement" or hardened or not info.cameras:
            return Advice(f"{reason} Record demonstrations in such scenes, and train on them too.")
        return Advice(
            f"{reason} Hardening needs no new demonstrations. {_DATA}",
            _command("harden", run, "--data", "DIR", "--out", f"{run}_hardened"),
        )
    if info.cameras and scene.shifts and "combined" not in rates:
        again = _command("eval", run, "--robot", scene.task, "--shifts", "field", "--out", f"{folder}_field")
        return Advice("Nothing that was played troubles it. Try the shifts that labs meet.", again)
    return Advice(f"No kind of shift that was played costs it more than {_LOSS * 100:.0f} points.")


def _more_demonstrations(finding: str, info: PolicyInfo, scene: EnvConfig) -> Advice:
    if not (info.training_seeds and scene.has_expert):
        return Advice(f"{finding} Train for longer, or on more demonstrations, before you look at shifts.")
    count, options = len(info.training_seeds), scene.options
    flags: list[object] = ["--robot", scene.task, "--episodes", count, "--seed", max(info.training_seeds) + 1]
    if options.protocol:
        flags += ["--protocol", options.protocol, "--quality", options.quality]
    if options.image_size:
        flags += ["--image-size", *options.image_size]
    return Advice(
        f"{finding} Raise that before you look at shifts: record {count} more demonstrations, and train for "
        "longer on both folders.",
        _command("record", *flags, "--cameras", *info.cameras, "--out", "data/more"),
    )


def _command(*words: object) -> str:
    return shlex.join(["robotstack", *map(str, words)])
