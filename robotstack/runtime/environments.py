"""This module describes a task or a registered robot as plain data, from which a worker can make it."""

import dataclasses
from collections.abc import Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Any, Self

from robotstack import robots
from robotstack.core.config import from_plain, read_toml, to_plain
from robotstack.core.messages import RobotstackError
from robotstack.core.robot import Robot
from robotstack.policies.info import PolicyInfo
from robotstack.sim.catalogue import find_task, is_task, resolve_options
from robotstack.sim.options import SimOptions
from robotstack.sim.shifts import UNSHIFTED, Shift

_ROBOTS_KEPT = 2  # the one that a policy sees, and the small one that a video shows


@dataclass(frozen=True)
class EnvConfig:
    task: str
    options: SimOptions

    @classmethod
    def of(cls, task: str, **options: Any) -> Self:
        """Check the task and its options, which are those of `SimOptions`. None leaves a default."""
        if robots.is_rig_file(task):
            read_toml(Path(task).expanduser())  # it may be a task file that is missing
            raise RobotstackError(
                f"{task} is a rig file, and this needs a simulated task. On a rig, use `robotstack trial`."
            )
        robots.check_name(task)
        given = _given(options)
        if "state" not in robots.accepted_options(task):  # asked for on the robot's behalf, never by a user
            given.pop("state", None)
        chosen = from_plain(SimOptions, given, task)
        if is_task(task):
            found = find_task(task)  # a task file gets the name of its content
            return cls(found.name, resolve_options(found, chosen))
        shifts = tuple(name for name in chosen.shifts if name != UNSHIFTED)
        chosen = dataclasses.replace(chosen, shifts=shifts)
        robots.factory_options(task, chosen)
        return cls(task, chosen)

    @property
    def shifts(self) -> Mapping[str, Shift]:
        return find_task(self.task).shifts if is_task(self.task) else {}

    @property
    def has_expert(self) -> bool:
        """A registered robot tells only once it is open, so until then it is taken to have one."""
        return not is_task(self.task) or find_task(self.task).has_expert

    @property
    def packages(self) -> tuple[str, ...]:
        """Return the packages whose versions decide what the scene looks like."""
        return ("mujoco", find_task(self.task).package) if is_task(self.task) else ()

    def open(self) -> Robot:
        return robots.open_named(self.task, self.options)

    def replace(self, **changes: Any) -> Self:
        """Return a copy with those of these changes that the robot takes."""
        return self.of(self.task, **dataclasses.asdict(self.options) | _accepted(self.task, changes))

    def stored_options(self) -> dict[str, Any]:
        """Return the keywords of `make_robot` that show this scene, as episodes and checkpoints keep them."""
        return {name: value for name, value in to_plain(self.options).items() if name != "state"}


def env_for(info: PolicyInfo, task: str | None = None, **options: Any) -> EnvConfig:
    """Return the unshifted environment of a policy's data, changed by the task and options that are given."""
    simulated = info.spec if info.spec and info.spec.simulated else None
    task = task or (simulated.name if simulated else None)
    if task is None:
        raise RobotstackError(
            "The policy's data does not name a simulated task. Give one, such as --robot "
            "aloha/transfer_cube. To score it on recorded episodes, give `eval` their folder with --data."
        )
    own: dict[str, Any] = {
        "image_size": next(iter(info.cameras.values()), None),
        # Other tools render a scene as it was shipped.
        "quality": simulated.quality if simulated else "full",
        "state": bool(info.state_size),
    }
    if simulated and is_task(task) and simulated.protocol in find_task(task).protocols:
        own["protocol"] = simulated.protocol
    return EnvConfig.of(task, **_accepted(task, own) | _given(options))


def envs_for(info: PolicyInfo, task: str | None = None, **options: Any) -> list[EnvConfig]:
    """Return what `env_for` does, for each simulated task that the policy learned, unless one is given."""
    learned = dict.fromkeys(each.robot for each in info.tasks if each.robot and not task)
    return [env_for(info, name, **options) for name in learned or [task]]


def _given(options: dict[str, Any]) -> dict[str, Any]:
    return {name: value for name, value in options.items() if value is not None}


def _accepted(task: str, options: dict[str, Any]) -> dict[str, Any]:
    return {name: value for name, value in options.items() if name in robots.accepted_options(task)}


class EnvCache:
    """This keeps the last few robots open, since compiling a scene takes longer than an episode."""

    def __init__(self) -> None:
        self._open: dict[EnvConfig, Robot] = {}

    def __getitem__(self, env_config: EnvConfig) -> Any:
        if env_config not in self._open and len(self._open) == _ROBOTS_KEPT:
            self._open.pop(next(iter(self._open))).close()
        robot = self._open.pop(env_config) if env_config in self._open else _open_simulator(env_config)
        self._open[env_config] = robot  # the last used is the last in the dict
        return robot

    def close(self) -> None:
        while self._open:
            self._open.popitem()[1].close()


def _open_simulator(env_config: EnvConfig) -> Robot:
    """Nobody is beside a worker to consent to a real robot, and workers would share its one device."""
    if not robots.opening_may_move(env_config.task):
        if not (robot := env_config.open()).spec.real_time:
            return robot
        robot.close()
    raise RobotstackError(
        f"{env_config.task} runs in real time, and this needs a simulator. Use `robotstack trial` or "
        "`deploy`; or, if it is a simulator, set simulated=True in its spec."
    )
