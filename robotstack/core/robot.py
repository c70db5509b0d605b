"""This is the one interface to every robot, simulated or real. Units are radians, metres and seconds."""

from abc import ABC, abstractmethod
from collections.abc import Collection, Sequence
from dataclasses import dataclass, field, replace
from typing import Any, Literal, Self

import numpy as np
from numpy.typing import ArrayLike

from robotstack.core.features import IMAGES, QPOS, STATE, TASK, ActionSpace, Signature, observed_features
from robotstack.core.messages import RobotstackError, unknown_name
from robotstack.core.registry import DEFINITIONS

ImageSize = tuple[int, int]
"""Height, then width, in pixels."""

Quality = Literal["draft", "fast", "full"]
"""`full` renders a scene as shipped; `fast` leaves out shadows, reflections and multisampling; and
`draft` simplifies the meshes too."""


@dataclass(frozen=True)
class GripperRange:
    """These are the motor horn's angles, in radians, at the two ends of a gripper's travel."""

    closed: float
    open: float


@dataclass(frozen=True)
class Calibration:
    grippers: dict[str, GripperRange]
    """The range of each arm's gripper, by the arm's name."""


@dataclass(frozen=True)
class SuccessRule:
    """A rule turns the success flags of an episode's steps into the episode's success."""

    steps: Literal["any", "last"] = "any"
    """Which steps count."""
    more_than: int = 0
    """The flag must be set on more than this many of them, consecutive or not."""

    def judge(self, flags: Sequence[bool]) -> bool:
        return sum(flags[-1:] if self.steps == "last" else flags) > self.more_than

    def settled(self, flags: Sequence[bool], steps_left: int) -> bool:
        """Tell whether no flags that may follow these can change the episode's success."""
        return self.judge([*flags, *[False] * steps_left]) == self.judge([*flags, *[True] * steps_left])

    def __str__(self) -> str:
        if self.steps == "last":
            return "the goal is met at the last step"
        when = f"on more than {self.more_than} steps" if self.more_than else "at any step"
        return f"the goal is met {when}"


@dataclass(frozen=True)
class RobotSpec:
    """A spec says what a robot senses and accepts. Datasets and checkpoints keep a copy."""

    name: str
    """The task, such as `aloha/transfer_cube`, or the kind of rig."""
    rate_hz: float
    """Decisions a second."""
    joint_names: tuple[str, ...]
    """One for each value of `qpos`; empty where the protocol allows no proprioception."""
    action_names: tuple[str, ...]
    action_low: tuple[float, ...]
    action_high: tuple[float, ...]
    absolute_actions: bool
    """True if an action is a target for `qpos`, False if it is a displacement or a force."""
    cameras: dict[str, ImageSize]
    """Every camera that can be observed."""
    default_cameras: tuple[str, ...]
    """The task's own cameras, which are recorded unless others are named."""
    episode_steps: int
    """Decisions in a whole episode."""
    success_rule: SuccessRule | None = None
    """None where the robot cannot tell success: a rig, or a task scored by its return."""
    has_reward: bool = False
    simulated: bool = False
    protocol: str | None = None
    action_repeat: int = 1
    """Simulator steps in one decision."""
    quality: Quality | None = None
    calibration: Calibration | None = None
    gripper_action: str | None = None
    """What a gripper's action is a fraction of, where a robot offers a choice. None if unknown."""
    max_speed: tuple[float, ...] | None = None
    """For each action of a real-time robot, the most that it may change in a second. By default, 3."""
    device_units: tuple[tuple[float, float], ...] | None = None
    """For each action, what LeRobot's driver reads where we read 0 and 1, such as (0, 100) for a gripper."""
    definition: str | None = field(default=None, repr=False, compare=False)
    """The content of a task file, as JSON, so that whatever keeps this spec can do without that file."""

    def __post_init__(self) -> None:
        if self.definition:  # the name of a task that has been read from an episode or a run now opens it
            DEFINITIONS.setdefault(self.name, self.definition)

    @property
    def real_time(self) -> bool:
        """Tell whether the world goes on while a controller thinks. Such a robot is guarded."""
        return not self.simulated

    @property
    def signature(self) -> Signature:
        guarded = self.real_time and self.absolute_actions
        actions = ActionSpace(
            self.action_names,
            "absolute" if self.absolute_actions else "relative",
            self.rate_hz,
            self.gripper_action,
            self.device_units,
            limits=tuple(zip(self.action_low, self.action_high, strict=True)) if guarded else (),
        )
        features = observed_features(self.joint_names, self.cameras, None if self.simulated else 0)
        return Signature("the robot", features, actions, self.name, self.protocol or "none", is_robot=True)

    def lasting(self, steps: int | None) -> Self:
        """Return this spec with an episode of at least so many steps."""
        return replace(self, episode_steps=max(self.episode_steps, steps or 0))

    def check_cameras(self, cameras: Collection[str]) -> None:
        for camera in cameras:
            if camera not in self.cameras:
                raise unknown_name(f"{self.name} camera", camera, self.cameras)

    def check_observation(self, seen: "Observation", cameras: Collection[str]) -> None:
        """Refuse an observation that does not agree with this spec, from a robot that is not our own."""
        if not isinstance(seen, Observation):
            raise RobotstackError(f"{self.name}'s observe must return a robotstack.Observation.")
        if np.shape(seen.qpos) != (len(self.joint_names),) or not np.isfinite(seen.qpos).all():
            raise RobotstackError(
                f"{self.name} gave the qpos {seen.qpos!s:.80}, not {len(self.joint_names)} finite numbers."
            )
        for camera in cameras:
            image, shape = np.asarray(seen.images.get(camera)), (*self.cameras[camera], 3)
            if image.shape != shape or image.dtype != np.uint8:
                raise RobotstackError(f"{self.name} gave no uint8 image of shape {shape} for {camera}.")

    def checked_action(self, action: ArrayLike) -> np.ndarray:
        """Return a float64 copy of the action, which must have the right shape and be finite."""
        values = np.array(action, dtype=np.float64)
        if values.shape != (len(self.action_names),):
            raise RobotstackError(
                f"{self.name} takes {len(self.action_names)} numbers as an action, not shape {values.shape}."
            )
        if not np.isfinite(values).all():
            names = [name for name, v in zip(self.action_names, values, strict=True) if not np.isfinite(v)]
            raise RobotstackError(f"The action for {', '.join(names)} is not a finite number.")
        return values


@dataclass(frozen=True)
class Observation:
    qpos: np.ndarray
    """The proprioception that the protocol allows, in the order of `spec.joint_names`."""
    images: dict[str, np.ndarray] = field(default_factory=dict)
    """Upright uint8 RGB, height x width x 3, for the cameras that were asked for."""
    time: float = 0.0
    """When `qpos` was read, on the robot's clock."""
    image_times: dict[str, float] = field(default_factory=dict)
    """When each image was captured. A frame that is seen twice has the same time."""
    qvel: np.ndarray | None = None
    effort: np.ndarray | None = None
    """Motor currents in mA, on a rig."""
    state: np.ndarray | None = None
    """Privileged state, from a simulated robot made with `state=True`."""
    snapshot: np.ndarray | None = None
    """What `restore` takes to return to this moment, from a simulated robot made with `state=True`."""
    task: str | None = None
    """The sentence that says what to do. A robot that draws a goal at each reset gives it here."""

    def feature(self, name: str) -> Any:
        """Return the value of `qpos`, `state`, `task` or `images.CAMERA`, or None if it was not observed."""
        named = {QPOS: self.qpos, STATE: self.state, TASK: self.task}
        return named[name] if name in named else self.images.get(name.removeprefix(IMAGES))


@dataclass(frozen=True)
class Step:
    action: np.ndarray
    """The action really applied, after any clamping."""
    reward: float | None = None
    success: bool | None = None
    """This step's flag; `spec.success_rule` turns the flags into the episode's success."""
    strict_success: bool | None = None
    """A harder test than the published one, where the task has one. It is judged at the last step."""
    unstable: bool = False
    """Whether the simulator's physics blew up in this step, which makes the episode meaningless."""
    clamped_by: dict[str, str] = field(default_factory=dict)
    """For each action that a guard changed, by its name: the limit that did, such as `speed`."""


class Robot(ABC):
    spec: RobotSpec

    @abstractmethod
    def reset(self, seed: int | None = None) -> None:
        """Start an episode: a new scene in simulation, a slow move to the start pose on a rig."""

    @abstractmethod
    def observe(self, cameras: Collection[str] = ()) -> Observation:
        """Return the joint state, and images from only these cameras."""

    @abstractmethod
    def act(self, action: ArrayLike) -> Step:
        """Carry out one decision, and return when the next is due."""

    @abstractmethod
    def close(self) -> None:
        """Leave the robot safe and free its resources. Closing twice is harmless."""

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *exception: object) -> None:
        self.close()
