"""This module holds the commands `improve` and `import-act`."""

from pathlib import Path
from typing import Literal

from robotstack.cli.parsing import CommandLine, command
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


@command
def import_act_command(
    source: Path,
    /,
    cameras: tuple[str, ...],
    image_size: tuple[int, int],
    out: Path,
    heads: int | None = None,
    stats: Path | None = None,
    rate: float | None = None,
    decoder_output: Literal["first", "last"] | None = None,
    drop_base: bool = False,
    ignore: tuple[str, ...] = (),
    units: Literal["radians", "degrees", "normalised", "other"] | None = None,
    joint_names: tuple[str, ...] = (),
    gripper_range: tuple[float, float] | None = None,
    gripper_action: Literal["horn", "opening", "trossen"] | None = None,
) -> None:
    """Turn a checkpoint of ACT, ACT++ or LeRobot's ACT into a run that predicts the same actions.

    Args:
        source: The checkpoint's folder or file. FILE#PREFIX picks one of several policies in a file.
        cameras: In the order of the original's camera_names.
        image_size: The height and width of the frames that it was trained on.
        out: The run's folder.
        heads: The number of attention heads. By default that of a config file beside the weights, or 8.
        stats: The file of means and standard deviations. By default the one beside the weights.
        rate: The episodes' rate in Hz. By default ALOHA's 50, or LeRobot's 30 for an SO-101 and its like.
        decoder_output: The decoder layer that gives the actions. By default the first, or LeRobot's last.
        drop_base: Leave out Mobile ALOHA's last two actions, which drive its base.
        ignore: Parts that a fork added and that only its training uses, such as an extra head.
        units: Of the joints. `normalised` is LeRobot's -100 to 100; `other` leaves the numbers as they are.
        joint_names: As the robot has them. By default ALOHA's, or an SO-101's for LeRobot's 6 or 12 joints.
        gripper_range: The readings that become a gripper's 0 and 1. By default 0 and 100 on an SO-101.
        gripper_action: What an ALOHA gripper's action was a share of. By default horn, as in ALOHA's code.
    """
    from robotstack.methods.act.importing import import_act

    folder = import_act(
        source,
        out,
        cameras,
        image_size,
        heads,
        stats=stats,
        rate=rate,
        decoder_output=decoder_output,
        drop_base=drop_base,
        ignore=ignore,
        units=units,
        joint_names=joint_names,
        gripper_range=gripper_range,
        gripper_action=gripper_action,
    )
    print(f"Run: {folder.resolve()}")
