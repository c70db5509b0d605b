"""What a policy sees and does, and the robot that it learned on. None stands for unknown."""

from dataclasses import dataclass, field
from typing import Any

from robotstack.core.errors import RobotstackError, require_at_least
from robotstack.core.robot import ImageSize, RobotSpec
from robotstack.data.images import MAX_SIDE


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

    def __post_init__(self) -> None:
        require_at_least(0, state_size=self.state_size)
        for camera, size in self.cameras.items():
            if not 1 <= min(size) <= max(size) <= MAX_SIDE:
                raise RobotstackError(f"The size of {camera} is {size}; give sides of 1 to {MAX_SIDE}.")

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
        recorded = self.spec.gripper_action if self.spec else None
        if recorded and spec.gripper_action and recorded != spec.gripper_action:
            return f'its gripper_action is "{recorded}", and the robot\'s is "{spec.gripper_action}"'
        if self.state_size and not spec.simulated:
            return "it needs privileged state, which only a simulator has"
        return None


def _names_differ(kind: str, ours: tuple[str, ...], theirs: tuple[str, ...]) -> str:
    if len(ours) != len(theirs):
        return f"it has {len(ours)} {kind}s, and the robot has {len(theirs)}"
    one, other = next(pair for pair in zip(ours, theirs, strict=True) if pair[0] != pair[1])
    return f"it has the {kind} {one} where the robot has {other}"
