"""This module holds the commands `study` and `report`."""

from pathlib import Path
from typing import Annotated

import tyro

from robotstack.cli.parsing import command
from robotstack.cli.printing import print_evaluation, print_study, print_table
from robotstack.core.errors import RobotstackError


@command
def study_command(
    file: Path,
    /,
    out: Path | None = None,
    dry_run: bool = False,
    shard: str | None = None,
    ray: str | None = None,
    workers: int | None = None,
    cpus: int | None = None,
    gpus: float | None = None,
    race: bool = False,
) -> None:
    """Run a grid of encoders, tasks, methods and seeds, and write its report.

    The same command continues where it stopped, and a widened grid runs only what is new.

    Args:
        file: A study file, such as sim/quick.toml.
        out: Receives the data, runs, results and report.html.
        dry_run: Only check the file. List the jobs, their disk, and the smallest difference that they can
            detect. Once some have finished in --out, estimate the time that is left.
        shard: I/N, from 0/N: run one of N parts, as in a job array.
        ray: `local` starts Ray on this machine. An address, or `auto`, joins a cluster.
        workers: Jobs at once on this machine. By default, as many as its cores and GPUs allow.
        cpus: Cores for each job. Overrides the file.
        gpus: GPUs for each job, which may be a fraction. Overrides the file.
        race: Evaluate in rounds, and only those encoders that may still come first.
    """
    from robotstack.studies.study import preview_study, run_study

    if dry_run:
        if ray:
            raise RobotstackError("A dry run starts no job, and estimates for this machine. Leave out --ray.")
        preview = preview_study(file, out, shard=shard, workers=workers, cpus=cpus, gpus=gpus, race=race)
        print_table(
            [(job.kind, "done" if job.id in preview.done else "to do", job.label) for job in preview.jobs]
        )
        print(preview)
        return
    if out is None:
        raise RobotstackError("The study needs a folder. Give one with --out.")
    result = run_study(file, out, shard=shard, ray=ray, workers=workers, cpus=cpus, gpus=gpus, race=race)
    print_study(result.answers, out)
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
) -> None:
    """Write the page of a run, a study or an evaluation again, or compare several runs on one page.

    A study also gets its numbers.csv and numbers.json, from the jobs that have finished.

    Args:
        folder: The --out of `train`, `study` or `eval`. RUN@best or RUN@STEP ends a run's curves there.
        others: More runs, to compare with the first.
        out: The page of runs to write. By default, a run's own report.html, or comparison.html beside
            the first of several.
    """
    from robotstack.reporting.run_history import is_run

    if others or is_run(folder):
        _report_runs([folder, *others], out)
        return
    if out:
        raise RobotstackError(f"--out is for the page of runs, and {folder} is not a run. Leave it out.")
    from robotstack.evaluation.evaluate import write_evaluation_report
    from robotstack.evaluation.results import PLAN_FILE

    if (folder.expanduser() / PLAN_FILE).exists():
        print_evaluation(write_evaluation_report(folder), folder)
        return
    from robotstack.studies.report import write_study_report

    print_study(write_study_report(folder), folder)


def _report_runs(addresses: list[Path], out: Path | None) -> None:
    from robotstack.reporting.run_page import headline_figures, report_runs, run_names, setting_rows

    page, histories = report_runs(addresses, out)
    rows = headline_figures(histories) | (setting_rows(histories) if histories[1:] else {})
    print_table([["", *run_names(histories)], *([name, *values] for name, values in rows.items())])
    print(f"Report: {page.resolve()}")
