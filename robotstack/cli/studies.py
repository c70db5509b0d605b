"""This module holds the commands `study` and `report`."""

from dataclasses import dataclass
from pathlib import Path
from typing import Annotated

import tyro

from robotstack.cli.parsing import CommandLine, command
from robotstack.cli.printing import (
    print_evaluation,
    print_offline_evaluation,
    print_study,
    print_table,
    print_trial,
)
from robotstack.core.messages import RobotstackError


@dataclass(frozen=True)
class _StudyMode:
    out: Path | None = None
    """The folder for the data, runs, results and report.html."""
    dry_run: bool = False
    """Only check the file. List the jobs, their disk space, and the smallest difference that they can detect.
    Once some have finished in --out, estimate the time that is left."""


def study_command(line: CommandLine) -> None:
    from robotstack.studies.plan import read_plan
    from robotstack.studies.preview import preview
    from robotstack.studies.study import run_study

    flags = line.parse(run_study, positional=("file",), omit=("out",), mode=_StudyMode())
    mode = flags.pop("mode")
    if mode.dry_run:
        if flags["ray"]:
            raise RobotstackError("A dry run starts no job, and estimates for this machine. Leave out --ray.")
        plan = read_plan(flags["file"], flags["race"], mode.out, cpus=flags["cpus"], gpus=flags["gpus"])
        jobs, summary = preview(plan, mode.out, flags["shard"], flags["workers"])
        print_table(jobs)
        print(*summary, sep="\n")
        return
    if mode.out is None:
        raise RobotstackError("The study needs a folder. Give one with --out.")
    result = run_study(out=mode.out, **flags)
    print_study(result.answers, mode.out)
    if result.failures:
        label, reason = result.failures[0]
        raise RobotstackError(
            f"Failed jobs: {len(result.failures)}. The report lists them, and the same command tries "
            f"them again. The first was {label}: {reason}"
        )


@command
def report_command(
    folder: Path,
    others: Annotated[tuple[Path, ...], tyro.conf.arg(metavar="[RUN ...]")] = (),
    /,
    out: Path | None = None,
    names: tuple[str, ...] = (),
) -> None:
    """Write the page of a run, study, evaluation or trial again, or compare several runs on one page.

    All but a run also get their tables, in CSV and LaTeX. A study's are of the jobs that have finished.

    Args:
        folder: The --out of `train`, `study`, `eval` or `trial`. RUN@best or RUN@STEP ends curves there.
        others: More runs, to compare with the first.
        out: The page of runs to write. By default, a run's own report.html, or comparison.html beside
            the first of several.
        names: What the tables call each run, or each of a study's encoders, from now on.
    """
    from robotstack.evaluation import comparison, trial_folder
    from robotstack.evaluation.evaluate import write_evaluation_report
    from robotstack.evaluation.results import PLAN_FILE
    from robotstack.evaluation.trial_report import write_trial_report
    from robotstack.offline import results as offline
    from robotstack.offline.report import write_offline_report
    from robotstack.reporting.run_history import is_run
    from robotstack.reporting.run_page import headline_figures, report_runs, run_names, setting_rows

    if others or is_run(folder):
        if names:
            raise RobotstackError("--names is for the tables of `eval`, `trial` and `study`. Leave it out.")
        page, histories = report_runs([folder, *others], out)
        rows = headline_figures(histories) | (setting_rows(histories) if histories[1:] else {})
        print_table([["", *run_names(histories)], *([name, *values] for name, values in rows.items())])
        print(f"Report: {page.resolve()}")
    elif out:
        raise RobotstackError(f"--out is for the page of runs, and {folder} is not a run. Leave it out.")
    elif (folder.expanduser() / PLAN_FILE).exists():
        print_evaluation(write_evaluation_report(folder, names), folder)
    elif (folder.expanduser() / comparison.COMPARISON_FILE).exists():
        print_study(comparison.write_comparison_report(folder, names).verdicts(), folder)
    elif (folder.expanduser() / offline.PLAN_FILE).exists():
        print_offline_evaluation(write_offline_report(folder, names), folder)
    elif (folder.expanduser() / trial_folder.PLAN_FILE).exists():
        print_trial(write_trial_report(folder, names), folder)
    else:
        from robotstack.studies.report import write_study_report  # its plots and statistics load slowly

        print_study(write_study_report(folder, names), folder)
