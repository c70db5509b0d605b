"""`robotstack report`."""

from pathlib import Path

from robotstack.cli.parsing import command
from robotstack.cli.printing import print_study


@command
def main(folder: Path, /) -> None:
    """Write a study's report.html, numbers.csv and numbers.json, from the jobs that have finished.

    Args:
        folder: The study's --out.
    """
    from robotstack.studies.report import write_study_report

    print_study(write_study_report(folder), folder)
