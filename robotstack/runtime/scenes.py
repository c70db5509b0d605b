"""A simulated robot as plain data, which a worker can be sent and can make."""

import dataclasses
from collections.abc import Mapping
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any, Self

from robotstack.core.config import from_plain, to_plain
from robotstack.core.errors import RobotstackError
from robotstack.policies.info import PolicyInfo
from robotstack.robots import is_rig_file
from robotstack.sim.catalogue import find_task, make_simulated, resolve_options
from robotstack.sim.options import SimOptions
from robotstack.sim.shifts import Shift

if TYPE_CHECKING:
    from robotstack.sim.robot import SimRobot

_ROBOTS_KEPT = 2  # the one that a policy sees, and the small one that a video shows


@dataclass(frozen=True)
class Scene:
    task: str
    options: SimOptions

    @classmethod
    def of(cls, task: str, **options: Any) -> Self:
        """A scene with its names checked. Options are those of `SimOptions`; None leaves the default."""
        if is_rig_file(task):
            raise RobotstackError(
                f"{task} is a rig file, and this needs a simulated task. On a rig, use `robotstack trial`."
            )
        given = {name: value for name, value in options.items() if value is not None}
        return cls(task, resolve_options(find_task(task), from_plain(SimOptions, given, task)))

    @property
    def protocols(self) -> tuple[str, ...]:
        return find_task(self.task).protocols

    @property
    def shifts(self) -> Mapping[str, Shift]:
        return find_task(self.task).shifts

    @property
    def has_expert(self) -> bool:
        return find_task(self.task).has_expert

    @property
    def packages(self) -> tuple[str, ...]:
        """Those whose versions decide what the scene looks like."""
        return "mujoco", find_task(self.task).package

    def replace(self, **changes: Any) -> Self:
        return self.of(self.task, **dataclasses.asdict(self.options) | changes)

    def stored_options(self) -> dict[str, Any]:
        """As episodes and checkpoints keep them: the keywords with which `make_robot` shows this scene."""
        return {name: value for name, value in to_plain(self.options).items() if name != "state"}


def scene_for(info: PolicyInfo, task: str | None = None, **options: Any) -> Scene:
    """The unshifted scene in which a policy runs: that of its data, but for what is given."""
    simulated = info.spec if info.spec and info.spec.simulated else None
    task = task or (simulated.name if simulated else None)
    if task is None:
        raise RobotstackError(
            "The policy's data does not name a simulated task. Give one, such as --robot aloha/transfer_cube."
        )
    own: dict[str, Any] = {
        "image_size": next(iter(info.cameras.values()), None),
        # Other tools render a scene as it was shipped.
        "quality": simulated.quality if simulated else "full",
        "state": bool(info.state_size),
    }
    if simulated and simulated.protocol in Scene.of(task).protocols:
        own["protocol"] = simulated.protocol
    return Scene.of(task, **own | {name: value for name, value in options.items() if value is not None})


class Robots:
    """Keeps the robots of the last few scenes, since compiling one takes longer than an episode."""

    def __init__(self) -> None:
        self._open: dict[Scene, SimRobot] = {}

    def __getitem__(self, scene: Scene) -> "SimRobot":
        if scene not in self._open and len(self._open) == _ROBOTS_KEPT:
            self._open.pop(next(iter(self._open))).close()
        robot = self._open.pop(scene) if scene in self._open else make_simulated(scene.task, scene.options)
        self._open[scene] = robot  # the last used is the last in the dict
        return robot

    def close(self) -> None:
        while self._open:
            self._open.popitem()[1].close()
