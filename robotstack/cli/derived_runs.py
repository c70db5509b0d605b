"""This module holds the commands `improve` and `import-act`."""

from pathlib import Path

from robotstack.cli.parsing import CommandLine
from robotstack.training.improvement.config import ImproveConfig


def improve_command(line: CommandLine) -> None:
    line.call(_improve, settings=ImproveConfig())


def _improve(run: str, /, settings: ImproveConfig, out: Path | None = None) -> None:
    """Roll a run out while an operator corrects it, learn from that, and compare the new run with the old.

    On a rig you take over at the leaders, and in simulation the expert does. The same command continues.

    Args:
        run: The trained run. It is never changed.
        out: Receives each round's corrections, run and comparison, and report.html. By default, RUN_improved.
    """
    from robotstack.policies.runs import find_checkpoint
    from robotstack.reporting.pages import REPORT_FILE
    from robotstack.training.improvement.results import round_folder
    from robotstack.training.improvement.rounds import improve, output_folder

    improvement, folder = improve(run, out, **vars(settings)), output_folder(find_checkpoint(run), out)
    for number, (minutes, score) in enumerate(improvement.curve):
        name = round_folder(folder, number) / "run" if number else improvement.run
        print(f"{name}, after {minutes:.2f} minutes of corrections: {score or 'no scored rollout'}")
    if improvement.rounds:
        print(f"Report: {folder / REPORT_FILE}")


def import_act_command(line: CommandLine) -> None:
    from robotstack.methods.act.import_config import ImportConfig

    config = line.call(ImportConfig, positional=("source",))
    from robotstack.methods.act.importing import import_act  # this loads torch, which help must not

    print(f"Run: {import_act(config).resolve()}")
