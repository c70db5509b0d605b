"""This module holds the commands `eval` and `trial`."""

from dataclasses import dataclass
from pathlib import Path
from typing import Any

from tyro.conf import Positional

from robotstack.cli.operation import LiveExecution
from robotstack.cli.parsing import CommandLine
from robotstack.cli.printing import (
    print_alarm_reasons,
    print_evaluation,
    print_offline_evaluation,
    print_report_path,
    print_table,
    print_trial,
)
from robotstack.core.chunks import Execution
from robotstack.core.messages import RobotstackError
from robotstack.data.episode import Flaw
from robotstack.evaluation.evaluate import evaluate
from robotstack.evaluation.trial import run_trial
from robotstack.evaluation.trial_plan import DesignOptions
from robotstack.offline.results import SAMPLES

_EVAL = """Roll a policy out in simulation or, with --data, score it on recorded episodes, and write a report.

In simulation, a second call continues the first, and more episodes or shifts add to the folder.
"""
_OFFLINE_FLAGS = (
    "--data",
    "--out",
    "--names",
    "--samples",
    "--include",
    "--horizon",
    "--checkpoint",
    "--device",
    "--eager",
    "--no-eager",
)


@dataclass(frozen=True)
class _Evaluated:
    runs: Positional[tuple[str, ...]] = ()
    """A run's folder, a server's ws://HOST:PORT, or `expert` for the task's scripted expert. Several are
    compared on the same initial states, each against the first."""
    data: tuple[Path, ...] = ()
    """Folders of episodes on which to score the runs, with no simulator. Only --samples, --include, --names,
    --horizon (the steps of a chunk to score), --checkpoint, --device and --eager go with it."""
    samples: int = SAMPLES
    """With --data, the most rows to predict from."""
    include: tuple[Flaw, ...] = ()
    """With --data, also score on episodes that failed, were cut short, or `deploy` recorded with no mark."""


def eval_command(line: CommandLine) -> None:
    options = line.parse(
        evaluate,
        omit=("run", "skip_seeds", "rival"),
        description=_EVAL,
        evaluated=_Evaluated(),
        execution=Execution(),
    )
    evaluated = options.pop("evaluated")
    if not (runs := evaluated.runs):
        raise RobotstackError(
            "There is nothing to evaluate. Give a run's folder, or expert, before the flags."
        )
    flags = [word.partition("=")[0].replace("_", "-") for word in line.arguments if word.startswith("--")]
    if "--data" in flags:
        _eval_offline(evaluated, flags, options)
        return
    for flag in (flag for flag in ("--samples", "--include") if flag in flags):
        raise RobotstackError(f"{flag} has an effect only with --data. In simulation, give --episodes.")
    if len(runs) == 1:
        print_evaluation(evaluate(runs[0], **options), options["out"])
        return
    from robotstack.evaluation.comparison import compare  # scipy.stats is slow to load

    comparison = compare(runs, **options)
    rows = []
    for kind, scores in comparison.scores.items():
        for name, score, test in zip(comparison.folders, scores, comparison.tests[kind], strict=True):
            against = f"{test.difference:+.2f} against the first, p = {test.p_value:.2g}" if test else ""
            rows.append((kind, name, score, against))
    print(f"{comparison.task}, {len(comparison.runs)} runs on the same starts")
    print_table(rows)
    print_alarm_reasons((f"{kind}, {name}", score) for kind, name, score, _ in rows)
    print_report_path(options["out"])


def _eval_offline(evaluated: _Evaluated, flags: list[str], options: dict[str, Any]) -> None:
    if not evaluated.data:
        raise RobotstackError("--data names no folder. Give that of the episodes to score on.")
    if unused := [flag for flag in flags if flag not in _OFFLINE_FLAGS]:
        fix = (
            "--samples limits the rows that are scored"
            if unused[0] == "--episodes"
            else "Leave out one of them"
        )
        raise RobotstackError(
            f"{unused[0]} is for rollouts in a simulator, and with --data there are none. {fix}."
        )
    from robotstack.offline.evaluate import evaluate_offline  # this loads torch, which help must not

    given = {name: options[name] for name in ("out", "names", "checkpoint", "device", "eager")}
    summary = evaluate_offline(
        evaluated.runs,
        evaluated.data,
        samples=evaluated.samples,
        include=evaluated.include,
        horizon=options["execution"].horizon,
        **given,
    )
    print_offline_evaluation(summary, options["out"])


def trial_command(line: CommandLine) -> None:
    options = line.parse(run_trial, positional=("runs",), design=DesignOptions(), execution=LiveExecution())
    summary = run_trial(design=options.pop("design").design(), **options)
    if summary is None:
        print("Rollouts are left, so no result is shown yet. The same command continues the trial.")
        return
    print_trial(summary, options["out"])
