"""`robotstack report`."""

from pathlib import Path
from typing import Annotated

import tyro

from robotstack.cli.parsing import command
from robotstack.cli.printing import print_evaluation, print_study, print_table
from robotstack.core.errors import RobotstackError


@command
def main(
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
