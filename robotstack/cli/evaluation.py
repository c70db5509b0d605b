"""This module holds the commands `eval` and `trial`."""

from dataclasses import dataclass

from tyro.conf import Positional

from robotstack.cli.operation import LiveExecution
from robotstack.cli.parsing import CommandLine
from robotstack.cli.printing import print_evaluation, print_report_path, print_table
from robotstack.core.chunks import Execution
from robotstack.core.messages import RobotstackError
from robotstack.evaluation.evaluate import evaluate
from robotstack.evaluation.trial import run_trial
from robotstack.evaluation.trial_plan import DesignOptions


@dataclass(frozen=True)
class _Evaluated:
    runs: Positional[tuple[str, ...]] = ()
    """A run's folder, a server's ws://HOST:PORT, or `expert` for the task's scripted expert. Several are
    compared on the same initial states, each against the first."""


def eval_command(line: CommandLine) -> None:
    options = line.parse(evaluate, omit=("run", "skip_seeds"), evaluated=_Evaluated(), execution=Execution())
    if not (runs := options.pop("evaluated").runs):
        raise RobotstackError("There is nothing to evaluate. Give a run's folder, or expert.")
    if len(runs) == 1:
        print_evaluation(evaluate(runs[0], **options), options["out"])
        return
    from robotstack.evaluation.comparison import compare  # scipy.stats is slow to load

    comparison = compare(runs, **options)
    rows = []
    for kind, scores in comparison.scores.items():
        for name, score, test in zip(comparison.folders, scores, comparison.tests[kind], strict=True):
            against = f"{test.difference:+.2f} against the first, p = {test.p_value:.2g}" if test else ""
            rows.append([kind, name, score, against])
    print(f"{comparison.task}, {len(comparison.runs)} runs on the same starts")
    print_table(rows)
    print_report_path(options["out"])


def trial_command(line: CommandLine) -> None:
    options = line.parse(run_trial, positional=("runs",), design=DesignOptions(), execution=LiveExecution())
    summary = run_trial(design=options.pop("design").design(), **options)
    if summary is None:
        print("Rollouts are left, so no result is shown yet. The same command continues the trial.")
        return
    print_table([(run, *item) for run, scores in summary.runs.items() for item in scores.items()])
    for run, held in summary.held.items():
        print(f"{run}: {held}.")
    for comparison in summary.comparisons:
        print(comparison)
    if summary.verdict:
        print(summary.verdict)
    print_report_path(options["out"])
