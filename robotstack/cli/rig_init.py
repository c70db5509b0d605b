"""`robotstack rig init`."""

from pathlib import Path

from robotstack.cli.parsing import command
from robotstack.core.errors import RobotstackError
from robotstack.hardware.discovery import adapters, describe_like, describe_rig, find_cameras
from robotstack.hardware.kits import Kit


@command
def main(
    out: Path,
    kit: Kit,
    ports: tuple[Path, ...] = (),
    left: tuple[Path, ...] = (),
    right: tuple[Path, ...] = (),
    cameras: bool = True,
    like: Path | None = None,
) -> None:
    """Find the arms and the cameras that are plugged in, and write a cautious rig file. Nothing moves.

    Args:
        out: The rig file to write.
        kit: Whose models, gripper ranges and layout to start from. trossen is the same as aloha2.
        ports: The arms' serial ports. By default, every U2D2 adapter's.
        left: The ports of the arms on the operator's left. By default their names say so, or you are asked.
        right: The ports of the arms on the operator's right.
        cameras: Look for cameras too.
        like: A rig file, such as a virtual rig's, whose ports, cameras and settings to take without a search.
    """
    from robotstack.core.terminal import Terminal
    from robotstack.hardware.config import Side, write_rig
    from robotstack.hardware.opening import read_live_rig

    out = out.expanduser()
    if out.exists():
        raise RobotstackError(f"{out} exists already. Choose another name, or delete it.")
    if like and (ports or left or right or not cameras):
        raise RobotstackError(
            "--like gives the ports, the sides and the cameras. Leave out --ports, --left, --right and "
            "--no-cameras."
        )
    if both := {*map(_device, left)} & {*map(_device, right)}:
        raise RobotstackError(f"{both.pop()} is under both --left and --right. Name it once.")
    if like:
        rig = describe_like(kit, read_live_rig(like))
    else:
        sides: dict[Path, Side] = {**dict.fromkeys(left, "left"), **dict.fromkeys(right, "right")}
        # Of two names for one device the search's is kept, since it outlasts a reboot.
        named = {_device(port): port for port in [*sides, *(ports or adapters())]}
        with Terminal() as terminal:
            rig = describe_rig(kit, [*named.values()], find_cameras() if cameras else {}, sides, terminal)
    write_rig(out, rig)
    limits = rig.limits
    print(f"{out}: {', '.join([*rig.arms, *rig.cameras])}.")
    print(
        f"Its [limits] are for a first run: {limits.speed:g} rad/s, and {100 * limits.table_clearance:g} cm "
        "above the table. The checklist in docs/safety.md says when to raise them."
    )
    print("Measure the followers' bases and the table's height, which the guard relies on, and enter them.")
    print(f"Then run: robotstack rig calibrate --robot {out}")


def _device(port: Path) -> Path:
    return port.expanduser().resolve()
