"""This module defines an episode, from any tool. Row t pairs an action with the observation before it."""

import hashlib
from abc import ABC, abstractmethod
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, Literal

import numpy as np

from robotstack.core.config import from_plain
from robotstack.core.features import ActionSpace, Signature, observed_features
from robotstack.core.messages import RobotstackError, unknown_name
from robotstack.core.robot import ImageSize, Observation, RobotSpec
from robotstack.data.images import Jpeg

OBSERVED = ("qpos", "qvel", "effort", "time", "state", "snapshot")
"""The columns that are fields of an Observation."""
FLAGS = ("success", "intervention")
SCALARS = ("time", "reward", *FLAGS)
COLUMNS = ("action", "applied_action", "base_action", *OBSERVED, "reward", *FLAGS)
"""Every array that an episode can have, with one entry a row. Fingerprints depend on this order."""

NO_FRAME = -1
UNKNOWN_ROBOT = "unknown"
"""The name in the spec of imported episodes whose source does not say."""
FIRST_ROW_NOTE = "trimmed_from_row"
"""The note that gives the row of the recording at which a trimmed episode begins, unless that is row 0."""
ROLLOUT_NOTE = "rollout"
"""The note of an episode that a policy played as a test, and not to demonstrate the task."""
MONITOR_NOTE = "monitor"
"""The note that gives the alarms, the retries and the `done_step` that a run's monitor had in a rollout."""
JPEG_NOTE = "source_jpeg"
"""The note that gives, by camera, the `Jpeg` of another tool's frames. Its artefacts stay in every copy."""
SCENE_CAMERAS_NOTE = "scene_cameras"
"""The note that gives the simulator's name for each camera that has been renamed."""
SOURCE_NOTE = "generated_from"
"""The note that gives the `episode_key` of the demonstration from which an episode was generated."""

Flaw = Literal["failed", "incomplete", "unjudged"]


@dataclass(frozen=True)
class EpisodeInfo:
    """This record holds what is known about an episode as a whole. None stands for unknown."""

    spec: RobotSpec | None = None
    seed: int | None = None
    scene: dict[str, Any] | None = None
    """Plain keyword options that make the same simulated robot again."""
    operator: str | None = None
    success: bool | None = None
    strict_success: bool | None = None
    versions: dict[str, str] = field(default_factory=dict)
    notes: dict[str, Any] = field(default_factory=dict)
    """Plain data, such as how often a command was clamped."""
    task: str | None = None
    """The task in words, such as "Close the drawer"."""
    wordings: tuple[str, ...] = ()
    """Every way to say that task, if `data label` has given several. The first names it in reports."""

    @property
    def incomplete(self) -> bool:
        """Return whether it was cut short as it was recorded, which makes it no demonstration."""
        return bool(self.notes.get("incomplete"))

    def __post_init__(self) -> None:
        if not self.task and (text := self.notes.get("task")):  # where the first release's files have it
            object.__setattr__(self, "task", str(text))


def _column(name: str) -> Any:
    """Return a property that reads one of `COLUMNS`, with flags as Booleans."""

    def read(episode: "Episode") -> np.ndarray | None:
        values = episode.column(name)
        return values.astype(bool) if values is not None and name in FLAGS else values

    return property(read)


class Episode(ABC):
    """An episode holds no open file and no array: each is read when asked for, so keep what you loop over.

    It can be pickled, and read from several threads or forked processes at once.
    """

    path: Path
    info: EpisodeInfo
    joint_names: tuple[str, ...]
    action_names: tuple[str, ...]
    rate_hz: float
    """The nominal rate; see `measured_rate_hz`."""
    image_sizes: dict[str, ImageSize]
    """Each camera's size, in recorded order."""
    flags: tuple[str, ...] = ()
    """The flags with which a command reads it in the same way."""

    qpos: np.ndarray = _column("qpos")
    """Rows x joints. There may be no joints."""
    action: np.ndarray = _column("action")
    """Rows x actions, as the controller asked for them."""
    base_action: np.ndarray | None = _column("base_action")
    """A mobile base's linear (m/s) and angular (rad/s) speeds, which are no part of `action`."""
    qvel: np.ndarray | None = _column("qvel")
    effort: np.ndarray | None = _column("effort")
    times: np.ndarray | None = _column("time")
    """When each row's `qpos` was read, in seconds on the robot's clock."""
    reward: np.ndarray | None = _column("reward")
    step_success: np.ndarray | None = _column("success")
    intervention: np.ndarray | None = _column("intervention")
    """True where an operator acted, and False where a policy did. A demonstration has None."""
    state: np.ndarray | None = _column("state")
    snapshots: np.ndarray | None = _column("snapshot")
    """For each row, what the simulated robot's `restore` takes to go back to it."""

    @abstractmethod
    def __len__(self) -> int: ...

    @abstractmethod
    def column(self, name: str) -> np.ndarray | None:
        """Return one of `COLUMNS` as float64, or None if it is absent. `action` and `qpos` always exist."""

    @abstractmethod
    def frame(self, camera: str, number: int) -> np.ndarray:
        """Return a frame by its number in `frame_index`, as uint8 RGB."""

    def frame_index(self, camera: str) -> np.ndarray:
        """Return, for each row, the number of its frame among the camera's, or NO_FRAME."""
        self.image_size(camera)
        return np.arange(len(self))

    def stored_frame(self, camera: str, number: int) -> bytes:
        """Return the bytes that the file holds for a frame, in whatever encoding."""
        return self.frame(camera, number).tobytes()

    def compression(self, camera: str) -> Jpeg | None:
        """Return the coarsest JPEG compression that the camera's frames have been through, if any."""
        stored = self.info.notes.get(JPEG_NOTE, {}).get(camera)
        return from_plain(Jpeg, stored, self.path) if stored else None

    def frame_times(self, camera: str) -> np.ndarray | None:
        """Return when each row's frame was captured (NaN if it has none), if that was measured."""
        self.image_size(camera)
        return None

    @property
    def name(self) -> str:
        """Return what tells it from the other episodes of its dataset."""
        return self.path.name

    @property
    def source(self) -> Path:
        """Return the folder or file that `open_dataset` takes to find it."""
        return self.path.parent

    @property
    def flaw(self) -> Flaw | None:
        """Return why it is no demonstration. A failed or retried rollout counts if a person corrected it."""
        info = self.info
        if info.incomplete:
            return "incomplete"
        if info.notes.get("unstable"):
            return "failed"
        if info.success is False or info.notes.get(MONITOR_NOTE, {}).get("retries"):
            return None if (operator := self.intervention) is not None and operator.any() else "failed"
        return "unjudged" if info.notes.get(ROLLOUT_NOTE) and info.success is None else None

    @property
    def absolute_actions(self) -> bool:
        return self.info.spec is None or self.info.spec.absolute_actions

    @property
    def gripper_action(self) -> str | None:
        """Return the spec's. ALOHA's own recorder stores none, and is known by its `sim` attribute."""
        stated = self.info.spec.gripper_action if self.info.spec else None
        return stated or ("horn" if self.info.notes.get("sim") is False else None)

    @property
    def signature(self) -> Signature:
        """Return what the file states. Privileged state is left out, since episodes may differ in it."""
        spec = self.info.spec
        named = spec if spec and spec.name != UNKNOWN_ROBOT else None
        actions = ActionSpace(
            self.action_names,
            "absolute" if self.absolute_actions else "relative",
            self.rate_hz,
            self.gripper_action,
            spec.device_units if spec else None,
        )
        return Signature(
            str(self.path.parent / self.name),
            observed_features(self.joint_names, self.image_sizes),
            actions,
            named.name if named else None,
            (named.protocol or "none") if named else None,
            source=self.source,
            flags=self.flags,
        )

    @property
    def final(self) -> Observation | None:
        """Return the observation after the last action, where it was recorded."""
        return None

    def all_columns(self) -> dict[str, np.ndarray]:
        return {name: values for name in COLUMNS if (values := self.column(name)) is not None}

    def fingerprint(self) -> str:
        """Return a hash of the rows and their frames, which copying or renaming the file does not change."""
        digest = hashlib.sha256()
        for name, values in self.all_columns().items():
            digest.update(f"{name}{values.shape}".encode() + values.astype("<f8").tobytes())
        for camera in sorted(self.cameras):
            index = self.frame_index(camera)
            digest.update(camera.encode() + index.astype("<i8").tobytes())
            for number in np.unique(index[index != NO_FRAME]):
                digest.update(self.stored_frame(camera, int(number)))
        return digest.hexdigest()

    def verify(self) -> None:  # noqa: B027 (most formats keep no checksum)
        """Raise if the content is not what was written, where the format can tell."""

    @property
    def applied_action(self) -> np.ndarray:
        """Return the actions after any clamping, or `action` where the file does not tell them apart."""
        applied = self.column("applied_action")
        return self.action if applied is None else applied

    @property
    def measured_rate_hz(self) -> float | None:
        times = self.times
        if times is None or times[-1] <= times[0]:
            return None
        return float((len(times) - 1) / (times[-1] - times[0]))

    @property
    def worst_gap(self) -> float | None:
        """Return the longest time between two rows, in seconds."""
        times = self.times
        return None if times is None or len(times) < 2 else float(np.diff(times).max())

    @property
    def cameras(self) -> tuple[str, ...]:
        return tuple(self.image_sizes)

    @property
    def frame_rows(self) -> np.ndarray:
        """Return the rows at which every camera has a frame."""
        return seen_rows(self, self.cameras)

    def image_size(self, camera: str) -> ImageSize:
        if camera not in self.image_sizes:
            raise RobotstackError(f"{self.path}: {unknown_name('camera', camera, self.cameras)}")
        return self.image_sizes[camera]

    def image(self, camera: str, row: int) -> np.ndarray:
        """Return upright uint8 RGB, height x width x 3. A negative row counts from the end."""
        return self.frame(camera, self._frame_number(camera, row))

    def observations(self, period: int = 1, start: int = 0) -> Iterator[Observation]:
        """Yield each row's joints, time and frames. Only every `period`th row has its frames read."""
        qpos, times = self.qpos, self.times
        indices = {camera: self.frame_index(camera) for camera in self.cameras}
        for row in range(start, len(self)):
            numbers = {camera: int(index[row]) for camera, index in indices.items() if row % period == 0}
            frames = {camera: self.frame(camera, n) for camera, n in numbers.items() if n != NO_FRAME}
            yield Observation(qpos[row], frames, np.nan if times is None else times[row])

    def _frame_number(self, camera: str, row: int) -> int:
        self.image_size(camera)
        if not -len(self) <= row < len(self):
            raise RobotstackError(f"{self.path} has no row {row}. Give one from 0 to {len(self) - 1}.")
        number = int(self.frame_index(camera)[row])
        if number == NO_FRAME:
            raise RobotstackError(
                f"{self.path} has no frame from {camera} at row {row}. Use one of its `frame_rows`."
            )
        return number

    def __repr__(self) -> str:
        return f"<Episode {self.path}: {len(self)} rows, cameras {list(self.cameras)}>"


def episode_key(episode: Episode) -> str:
    """Hash the motion alone, so that the key survives renaming, merging, converting and rendering again."""
    return hashlib.sha256(motion(episode).tobytes()).hexdigest()[:16]


def motion(episode: Episode) -> np.ndarray:
    """Return each row's action and joints, in the precision that every format keeps."""
    return np.hstack([episode.applied_action, episode.qpos]).astype("<f4")


def seen_rows(episode: Episode, cameras: Sequence[str]) -> np.ndarray:
    """Return the rows at which each of these cameras has a frame."""
    indices = np.array([episode.frame_index(camera) for camera in cameras]).reshape(-1, len(episode))
    return np.flatnonzero((indices != NO_FRAME).all(axis=0))


def column_path(name: str) -> str:
    """Return where an HDF5 file keeps a column, which is the same in ours as in ALOHA's."""
    return f"observations/{name}" if name in OBSERVED else name


def inferred_spec(episode: Episode, name: str, absolute: bool) -> RobotSpec:
    """Describe a robot by its data alone. The bounds are those of the actions that were seen."""
    actions = episode.action
    return RobotSpec(
        name=name,
        rate_hz=episode.rate_hz,
        joint_names=episode.joint_names,
        action_names=episode.action_names,
        action_low=tuple(actions.min(0).tolist()),
        action_high=tuple(actions.max(0).tolist()),
        absolute_actions=absolute,
        cameras=dict(episode.image_sizes),
        default_cameras=episode.cameras,
        episode_steps=len(actions),
        has_reward=episode.reward is not None,
    )


def spec_of(episode: Episode) -> RobotSpec:
    """Return its spec, or one from its rows if it is another tool's file that names no robot."""
    return episode.info.spec or inferred_spec(episode, UNKNOWN_ROBOT, True)


def task_text(episode: Episode) -> str:
    return episode.info.task or (episode.info.spec.name if episode.info.spec else UNKNOWN_ROBOT)
