"""This package opens a Robot from a task's name, a registered robot's name or a rig file."""

from collections.abc import Sequence
from contextlib import suppress
from importlib import import_module
from importlib.util import find_spec
from pathlib import Path
from typing import TYPE_CHECKING, Any, cast

from robotstack.core.config import from_plain, read_toml
from robotstack.core.errors import RobotstackError, require_extra, unknown_name
from robotstack.core.registry import ROBOTS, TASKS
from robotstack.core.robot import ImageSize, Quality, Robot
from robotstack.robots.catalogue import ALOHA_DRIVERS, DEFAULT_DRIVER, declared_real_time, open_registered
from robotstack.sim.catalogue import find_task, make_simulated
from robotstack.sim.options import SimOptions

if TYPE_CHECKING:
    from robotstack.sim.gymnasium_view import GymnasiumView
    from robotstack.sim.robot import SimRobot


def is_rig_file(robot: str | Path) -> bool:
    if str(robot) in TASKS or str(robot) in ROBOTS:
        return False
    return Path(robot).suffix.lower() == ".toml" or Path(robot).expanduser().is_file()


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
    """Open a simulated task such as `aloha/transfer_cube`, a registered robot, or the rig of a TOML file.

    The options are those of `SimOptions`. A robot that would ignore one refuses it.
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
    if is_rig_file(robot):
        if given:
            raise RobotstackError(
                f"{robot} is a rig, and only a simulator takes {', '.join(given)}. Leave that out."
            )
        path = Path(robot).expanduser()
        return open_registered(_driver(path), SimOptions(), path)
    load_triton_first()
    return open_named(str(robot), from_plain(SimOptions, given, robot))


def open_named(name: str, options: SimOptions) -> Robot:
    check_name(name)
    return open_registered(name, options) if name in ROBOTS else make_simulated(name, options)


def opening_may_move(robot: str | Path, presumed_real: bool = False) -> bool:
    """Return whether it is a real robot whose driver, unlike ALOHA's, may move or release it as it connects.

    A robot that has no spec until it is open is taken to be real if a file names it, or if `presumed_real`.
    """
    from_file = is_rig_file(robot)
    name = _driver(Path(robot).expanduser()) if from_file else str(robot)
    if name in ALOHA_DRIVERS or name not in ROBOTS:
        return False
    declared = declared_real_time(name)
    return from_file or presumed_real if declared is None else declared


def load_triton_first() -> None:
    """Call this before rendering in a process that may import torch later.

    Mesa exports its LLVM to the whole process. Triton, which torchvision imports, has one of its own, and
    crashes if it is loaded after the first frame.
    """
    if find_spec("triton"):
        import_module("triton")


def check_name(name: str) -> None:
    if name not in ROBOTS and name not in TASKS:
        names = [*TASKS, *ROBOTS]
        suite = [known for known in names if known.split("/")[0] == name.split("/")[0]]
        raise unknown_name("task or robot", name, suite or names)


def make_gym_env(task: str, *, cameras: Sequence[str] | None = None, **options: Any) -> "GymnasiumView":
    """Open a simulated task as a Gymnasium environment. The options are those of `make_robot`."""
    find_task(task)
    require_extra("gymnasium", "sim")
    robot = make_robot(task, **options)
    from robotstack.sim.gymnasium_view import GymnasiumView

    return GymnasiumView(cast("SimRobot", robot), cameras)


def _driver(path: Path) -> str:
    driver: object = DEFAULT_DRIVER
    with suppress(RobotstackError):  # the default driver's reader explains a broken file best
        driver = read_toml(path).get("driver", DEFAULT_DRIVER)
    if not isinstance(driver, str) or driver not in ROBOTS:
        raise RobotstackError(f"{path}: {unknown_name('driver', str(driver), ROBOTS)}")
    return driver
