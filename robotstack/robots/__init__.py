"""A task's name, or a rig file, becomes a Robot."""

from collections.abc import Sequence
from importlib import import_module
from importlib.util import find_spec
from pathlib import Path
from typing import TYPE_CHECKING, Any, cast

from robotstack.core.config import from_plain
from robotstack.core.errors import RobotstackError, require_extra
from robotstack.core.robot import ImageSize, Quality, Robot
from robotstack.sim.catalogue import all_tasks, find_task, make_simulated
from robotstack.sim.options import SimOptions

if TYPE_CHECKING:
    from robotstack.sim.gymnasium_view import GymnasiumView
    from robotstack.sim.robot import SimRobot


def is_rig_file(robot: str | Path) -> bool:
    return str(robot) not in all_tasks() and (Path(robot).suffix.lower() == ".toml" or Path(robot).is_file())


def make_robot(
    robot: str | Path,
    *,
    protocol: str | None = None,
    image_size: ImageSize | None = None,
    quality: Quality | None = None,
    shifts: str | Sequence[str] = (),
    distractors: str | Path | None = None,
    state: bool = False,
) -> Robot:
    """Open a simulated task, such as `aloha/transfer_cube`, or the rig that a TOML file describes.

    The options are those of `SimOptions`, and apply to simulated robots only.
    """
    options = {
        "protocol": protocol,
        "image_size": image_size,
        "quality": quality,
        "shifts": (shifts,) if isinstance(shifts, str) else shifts,
        "distractors": distractors and str(distractors),
        "state": state,
    }
    given = {name: value for name, value in options.items() if value}
    if not is_rig_file(robot):
        # Mesa exports its LLVM to the whole process. Triton, which torchvision imports, has one of its
        # own, and crashes if it is loaded after the first frame.
        if find_spec("triton"):
            import_module("triton")
        return make_simulated(str(robot), from_plain(SimOptions, given, robot))
    if given:
        raise RobotstackError(
            f"{robot} is a rig, and only a simulator takes {', '.join(given)}. Leave that out."
        )
    from robotstack.hardware.opening import open_rig

    return open_rig(Path(robot))


def make_gym_env(task: str, *, cameras: Sequence[str] | None = None, **options: Any) -> "GymnasiumView":
    """A simulated task as a Gymnasium environment. The options are those of `make_robot`."""
    find_task(task)
    require_extra("gymnasium", "sim")
    robot = make_robot(task, **options)
    from robotstack.sim.gymnasium_view import GymnasiumView

    return GymnasiumView(cast("SimRobot", robot), cameras)
