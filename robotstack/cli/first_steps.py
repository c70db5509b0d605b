"""This module holds the commands `demo` and `doctor`."""

from pathlib import Path

from robotstack.cli.parsing import CommandLine, command
from robotstack.cli.printing import print_evaluation, print_findings, print_table


def demo_command(line: CommandLine) -> None:
    from robotstack.demo import EVALUATION, PLAIN_EVALUATION, run_demo
    from robotstack.evaluation.results import read_summary
    from robotstack.reporting.pages import REPORT_FILE

    values = line.parse(run_demo)
    summary, folder = run_demo(**values), Path(values["out"]).expanduser()
    print_evaluation(summary, folder / EVALUATION)
    if (folder / PLAIN_EVALUATION).exists():
        plain = read_summary(folder / PLAIN_EVALUATION).by_kind
        print("\nOn the same starts:")
        rows = [[kind, plain[kind], summary.by_kind[kind]] for kind in plain]
        print_table([["", "plain", "hardened"], *rows])
        print(f"The gain: {(folder / REPORT_FILE).resolve()}")


@command
def doctor_command(device: str = "auto") -> None:
    """Report what this machine will use, try an update on it, and print the fix for each failure.

    Args:
        device: auto (a GPU where there is one), cpu, cuda or cuda:N.
    """
    from robotstack.doctor import check_machine

    print_findings(check_machine(device))
    print("This machine is ready.")
