"""What a user says about a dataset whose files leave it open: colour order, units, rate and robot."""

import dataclasses
from dataclasses import dataclass
from typing import Literal

import numpy as np

from robotstack.core.errors import RobotstackError, require_between
from robotstack.core.robot import RobotSpec
from robotstack.data.formats.foreign import Camera, ForeignEpisode, Source

Colours = Literal["rgb", "bgr"]
Units = Literal["radians", "degrees", "other"]
_FLAGS = {
    "colours": "--colours rgb or bgr",
    "units": "--units radians, degrees or other",
    "rate": "--rate in Hz, or --robot",
}


@dataclass(frozen=True)
class Answers:
    colours: Colours | None = None
    units: Units | None = None
    rate: float | None = None
    robot: RobotSpec | None = None
    """The simulated task that the episodes are of."""
    camera: str | None = None
    """The name of the source's only camera."""

    def __post_init__(self) -> None:
        require_between(0.01, 10_000, rate=self.rate)

    def require_complete(self, source: Source, path: object) -> None:
        given = {"colours": self.colours, "units": self.units, "rate": self.rate or self.robot}
        if missing := [question for question in source.unsettled if not given[question]]:
            raise RobotstackError(
                f"{path} ({source.format}) does not state its {' or '.join(missing)}. "
                f"Give {'; '.join(_FLAGS[name] for name in missing)}. --preview FILE.png helps to choose."
            )

    def apply(self, episode: ForeignEpisode, rate_is_known: bool) -> ForeignEpisode:
        spec, columns, views = episode.info.spec, dict(episode.columns), dict(episode.views)
        assert spec
        if self.colours == "bgr":
            views = {name: _swapped(view) for name, view in views.items()}
        if self.units == "degrees":
            joints, actions = _radians_a_unit(spec.joint_names), _radians_a_unit(spec.action_names)
            scales = {"qpos": joints, "qvel": joints, "action": actions, "applied_action": actions}
            columns |= {name: columns[name] * scale for name, scale in scales.items() if name in columns}
            low, high = (tuple((actions * bound).tolist()) for bound in (spec.action_low, spec.action_high))
            spec = dataclasses.replace(spec, action_low=low, action_high=high)
        if len(views) == 1 and (
            self.camera or (self.robot and not views.keys() <= self.robot.cameras.keys())
        ):
            views = {self.camera or self._only_camera(): next(iter(views.values()))}
        elif self.camera:
            raise RobotstackError(f"--camera names a source's only camera, and this one has {len(views)}.")
        spec = dataclasses.replace(
            spec, rate_hz=self.rate or spec.rate_hz, cameras={}, default_cameras=tuple(views)
        )
        if self.robot:
            _require_fit(spec, self.robot, rate_is_known or bool(self.rate))
            self.robot.check_cameras(views)
            columns.pop("state", None)  # it is laid out otherwise than ours
            columns["qpos"] = columns["qpos"][:, : len(self.robot.joint_names)]
            spec = dataclasses.replace(self.robot, quality="full")  # as other tools render
        return dataclasses.replace(
            episode, info=dataclasses.replace(episode.info, spec=spec), columns=columns, views=views
        )

    def _only_camera(self) -> str:
        assert self.robot
        if self.robot.protocol == "burns":  # which uses two
            raise RobotstackError("Say which camera the frames are from: --camera left_cap2 or right_cap2.")
        return self.robot.default_cameras[0]


def _swapped(view: Camera) -> Camera:
    return Camera(view.size, lambda row: view.read(row)[..., ::-1])


def _radians_a_unit(names: tuple[str, ...]) -> np.ndarray:
    """Grippers are seldom in degrees, and keep their range."""
    return np.array([1.0 if "gripper" in name else np.pi / 180 for name in names])


def _require_fit(found: RobotSpec, robot: RobotSpec, compare_rates: bool) -> None:
    problems = {
        "D4RL's actions have a scale of their own": found.name.startswith("d4rl/"),
        f"it has {len(found.action_names)} actions, not {len(robot.action_names)}": (
            len(found.action_names) != len(robot.action_names)
        ),
        f"it lacks the protocol's {len(robot.joint_names)} joints": len(found.joint_names)
        < len(robot.joint_names),
        f"it runs at {found.rate_hz:g} Hz, not {robot.rate_hz:g}": (
            compare_rates and abs(found.rate_hz - robot.rate_hz) > 1e-3
        ),
    }
    for problem in filter(problems.get, problems):
        raise RobotstackError(
            f"The data does not fit {robot.name}: {problem}. Check --protocol, or leave out --robot."
        )
