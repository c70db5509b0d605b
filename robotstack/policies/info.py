"""What a policy sees and does, and the robot that it learned on. None stands for unknown."""

from dataclasses import dataclass, field
from typing import Any, Self

import numpy as np

from robotstack.core.errors import RobotstackError, require_at_least
from robotstack.core.robot import ImageSize, RobotSpec
from robotstack.data.episode import Episode
from robotstack.data.formats.units import DEGREES, POSITION, Readings, by_name
from robotstack.data.images import MAX_SIDE

_WHERE = "when the data is converted or the checkpoint imported"


@dataclass(frozen=True)
class PolicyInfo:
    cameras: dict[str, ImageSize]
    """In the order in which the policy takes them."""
    joint_names: tuple[str, ...]
    """Empty if the policy uses no proprioception."""
    action_names: tuple[str, ...]
    rate_hz: float | None = None
    state_size: int = 0
    """The length of the privileged state that it takes in place of images."""
    spec: RobotSpec | None = None
    """The robot's task, protocol, render quality and calibration."""
    scene: dict[str, Any] | None = None
    """The options of `make_robot` with which a simulated robot's data was made."""
    reference_seed: int | None = None
    """The seed of the scene that the reference frames show."""
    training_seeds: tuple[int, ...] = ()
    """The seeds of the demonstrations."""
    through_jpeg: bool = False
    """Whether frames are compressed before it sees them, as those of its demonstrations were."""
    versions: dict[str, str] = field(default_factory=dict)
    precision: dict[str, str] = field(default_factory=dict)
    """That of its `updates`, and of its `predictions`, where it was last trained."""
    gripper_action: str | None = None
    device_units: tuple[Readings, ...] | None = None
    """These two are as in a spec, which imported policies and ALOHA's own files lack."""
    action_span: tuple[tuple[float, float], ...] = field(default=(), compare=False)
    """For each action, a low and a high value that are usual for it."""

    def __post_init__(self) -> None:
        require_at_least(0, state_size=self.state_size)
        for camera, size in self.cameras.items():
            if not 1 <= min(size) <= max(size) <= MAX_SIDE:
                raise RobotstackError(f"The size of {camera} is {size}; give sides of 1 to {MAX_SIDE}.")

    @classmethod
    def of_episode(cls, episode: Episode) -> Self:
        """For playing its actions again."""
        actions = episode.applied_action
        span = tuple(zip(actions.min(0).tolist(), actions.max(0).tolist(), strict=True))
        return cls(
            {},
            (),
            episode.action_names,
            episode.rate_hz,
            spec=episode.info.spec,
            gripper_action=episode.gripper_action,
            action_span=span,
        )

    def require_fit(self, spec: RobotSpec, subject: str = "The policy") -> None:
        """Refuse a robot that lacks what the policy sees, or that would misread its actions."""
        if problem := self._misfit(spec):
            raise RobotstackError(
                f"{subject} does not fit {spec.name}: {problem}. "
                "Choose the robot and protocol that it came from, or record on this robot."
            )

    def _misfit(self, spec: RobotSpec) -> str | None:
        for camera, size in self.cameras.items():
            if camera not in spec.cameras:
                return f"it needs the camera {camera}, and the robot has {', '.join(spec.cameras) or 'none'}"
            if size != spec.cameras[camera]:
                return f"it needs {camera} at {size}, and the robot gives {spec.cameras[camera]}"
        if self.joint_names and self.joint_names != spec.joint_names:
            return _names_differ("joint", self.joint_names, spec.joint_names)
        if self.action_names != spec.action_names:
            return _names_differ("action", self.action_names, spec.action_names)
        if self.rate_hz is not None and abs(self.rate_hz - spec.rate_hz) > 1e-3:
            return f"it acts at {self.rate_hz:g} Hz, and the robot at {spec.rate_hz:g} Hz"
        if self.spec and self.spec.absolute_actions != spec.absolute_actions:
            return "one of them takes actions as positions, and the other as displacements"
        recorded = self.gripper_action or (self.spec.gripper_action if self.spec else None)
        if recorded and spec.gripper_action and recorded != spec.gripper_action:
            return f'its gripper_action is "{recorded}", and the robot\'s is "{spec.gripper_action}"'
        if self.state_size and not spec.simulated:
            return "it needs privileged state, which only a simulator has"
        return self._other_units(spec) if spec.real_time and spec.absolute_actions else None

    def _other_units(self, spec: RobotSpec) -> str | None:
        """The guard would clamp such actions, and so drive each joint to an end of its travel."""
        ours = by_name(self.action_names, self.spec.device_units if self.spec else self.device_units)
        theirs = by_name(spec.action_names, spec.device_units)
        for number, name in enumerate(spec.action_names):
            low, high = spec.action_low[number], spec.action_high[number]
            if name in ours and name in theirs and not np.allclose(ours[name], theirs[name]):
                return (
                    f"its {name} is {_unit(ours[name])}, and the robot's is {_unit(theirs[name])} "
                    "(use_degrees, `unit` and `ends` in the robot's file)"
                )
            if name in ours and ((low, high) == (0, 1) if ours[name] == DEGREES else low < 0 or high > 1):
                return f"its {name} is {_unit(ours[name])}, and the robot's runs from {low:.3g} to {high:.3g}"
            least, most = self.action_span[number] if number < len(self.action_span) else (low, high)
            if least < low - (high - low) or most > high + (high - low):
                return (
                    f"its {name} ranges from {least:.3g} to {most:.3g}, far outside the robot's {low:.3g} to "
                    f"{high:.3g}, so it is in other units (--units and --gripper-range, {_WHERE})"
                )
        return None


def _unit(readings: Readings) -> str:
    return "an angle" if readings == DEGREES else f"a share of the range {readings[0]:g} to {readings[1]:g}"


def _names_differ(kind: str, ours: tuple[str, ...], theirs: tuple[str, ...]) -> str:
    if len(ours) != len(theirs):
        return f"it has {len(ours)} {kind}s, and the robot has {len(theirs)}"
    one, other = next(pair for pair in zip(ours, theirs, strict=True) if pair[0] != pair[1])
    unconverted = one == other + POSITION or one.startswith(f"{kind}_")
    hint = f" ({'--units' if one.endswith(POSITION) else '--joint-names and --units'}, {_WHERE})"
    return f"it has the {kind} {one} where the robot has {other}{hint if unconverted else ''}"
