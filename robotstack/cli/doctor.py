"""`robotstack doctor`."""

from robotstack.cli.parsing import command
from robotstack.cli.printing import print_findings


@command
def main(device: str = "auto") -> None:
    """Report what this machine will use, try an update on it, and print the fix for each failure.

    Args:
        device: auto (a GPU where there is one), cpu, cuda or cuda:N.
    """
    from robotstack.studies.doctor import check_machine

    print_findings(check_machine(device))
    print("This machine is ready.")
