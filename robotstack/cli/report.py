"""`robotstack report`."""

from pathlib import Path

from robotstack.cli.parsing import command
from robotstack.cli.printing import print_evaluation, print_study


@command
def main(folder: Path, /) -> None:
    """Write a study's report.html, numbers.csv and numbers.json, from the jobs that have finished.

    Given an evaluation's folder, such as one of a study's evaluations/, it writes that page.

    Args:
        folder: The --out of `study` or `eval`.
    """
    from robotstack.evaluation.evaluate import write_evaluation_report
    from robotstack.evaluation.results import PLAN_FILE

    if (folder.expanduser() / PLAN_FILE).exists():
        print_evaluation(write_evaluation_report(folder), folder)
        return
    from robotstack.studies.report import write_study_report

    print_study(write_study_report(folder), folder)
