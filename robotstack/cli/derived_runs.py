"""This module holds the commands `improve` and `import-act`."""

from robotstack.cli.parsing import CommandLine
from robotstack.cli.printing import print_report_path
from robotstack.methods.act.import_config import ImportConfig
from robotstack.policies.runs import find_checkpoint
from robotstack.training.improvement.results import round_folder
from robotstack.training.improvement.rounds import ImproveConfig, improve, output_folder


def improve_command(line: CommandLine) -> None:
    options = line.parse(improve, positional=("run",), settings=ImproveConfig())
    improvement, folder = improve(**options), output_folder(find_checkpoint(options["run"]), options["out"])
    for number, (minutes, score) in enumerate(improvement.curve):
        name = round_folder(folder, number) / "run" if number else improvement.run
        print(f"{name}, after {minutes:.2f} minutes of corrections: {score or 'no scored rollout'}")
    if improvement.rounds:
        print_report_path(folder)


def import_act_command(line: CommandLine) -> None:
    config = line.call(ImportConfig, positional=("source",))
    from robotstack.methods.act.importing import import_act  # this loads torch, which help must not

    print(f"Run: {import_act(config).resolve()}")
