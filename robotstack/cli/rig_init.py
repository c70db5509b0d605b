"""`robotstack rig init`."""

from pathlib import Path

from robotstack.cli.parsing import command
from robotstack.core.errors import RobotstackError
from robotstack.hardware.discovery import adapters, describe_like, describe_rig, find_cameras
from robotstack.hardware.kits import Kit


@command
def main(
    out: Path,
    kit: Kit = "aloha1",
    ports: tuple[Path, ...] = (),
    cameras: bool = True,
    like: Path | None = None,
) -> None:
    """Find the arms and the cameras that are plugged in, and write a rig file. Nothing moves.

    Args:
        out: The rig file to write.
        kit: Whose models, gripper ranges and layout to start from. trossen is the same as aloha2.
        ports: The arms' serial ports. By default, every U2D2 adapter's.
        cameras: Look for cameras too.
        like: A rig file, such as a virtual rig's, whose ports, cameras and settings to take without a search.
    """
    from robotstack.hardware.config import read_rig, write_rig

    out = out.expanduser()
    if out.exists():
        raise RobotstackError(f"{out} exists already. Choose another name, or delete it.")
    if like and (ports or not cameras):
        raise RobotstackError("--like gives the ports and the cameras. Leave out --ports and --no-cameras.")
    if like:
        rig = describe_like(kit, read_rig(like))
    else:
        rig = describe_rig(kit, ports or adapters(), find_cameras() if cameras else {})
    write_rig(out, rig)
    print(f"{out}: {', '.join([*rig.arms, *rig.cameras])}.")
    print("Measure the followers' bases and the table's height, which the guard relies on, and enter them.")
    print(f"Then run: robotstack rig calibrate --robot {out}")
