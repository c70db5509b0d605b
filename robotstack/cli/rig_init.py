"""`robotstack rig init`."""

from pathlib import Path

from robotstack.cli.parsing import command
from robotstack.core.errors import RobotstackError
from robotstack.hardware.discovery import Kit, adapters, describe_rig, find_cameras


@command
def main(out: Path, kit: Kit = "aloha1", ports: tuple[Path, ...] = (), cameras: bool = True) -> None:
    """Find the arms and the cameras that are plugged in, and write a rig file. Nothing moves.

    Args:
        out: The rig file to write.
        kit: Whose models, gripper ranges and layout to start from.
        ports: The arms' serial ports. By default, every U2D2 adapter's.
        cameras: Look for cameras too.
    """
    from robotstack.hardware.config import write_rig

    if out.exists():
        raise RobotstackError(f"{out} exists already. Choose another name, or delete it.")
    rig = describe_rig(kit, ports or adapters(), find_cameras() if cameras else {})
    write_rig(out, rig)
    print(f"{out}: {', '.join([*rig.arms, *rig.cameras])}.")
    print("Measure the followers' bases and the table's height, which the guard relies on, and enter them.")
    print(f"Then run: robotstack rig calibrate --robot {out}")
