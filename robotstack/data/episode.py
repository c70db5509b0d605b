"""One recorded episode, whichever tool wrote it. Row t pairs an action with the observation before it."""

import hashlib
from abc import ABC, abstractmethod
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, cast

import numpy as np

from robotstack.core.errors import RobotstackError, unknown_name
from robotstack.core.features import ActionSpace, Signature, observed_features
from robotstack.core.robot import ImageSize, Observation, RobotSpec

COLUMNS = (
    "action",
    "applied_action",
    "base_action",
    "qpos",
    "qvel",
    "effort",
    "time",
    "state",
    "snapshot",
    "reward",
    "success",
    "intervention",
)
"""Every array that an episode can have, with one entry a row."""

NO_FRAME = -1
UNKNOWN_ROBOT = "unknown"
"""The name in the spec of imported episodes whose source does not say."""


class UnreadableEpisode(RobotstackError):
    """The fault lies in one episode, so the others of its dataset may be sound."""


@dataclass(frozen=True)
class EpisodeInfo:
    """What is known about an episode as a whole. None stands for unknown."""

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

    @property
    def incomplete(self) -> bool:
        """Whether it was cut short as it was recorded, which makes it no demonstration."""
        return bool(self.notes.get("incomplete"))

    def __post_init__(self) -> None:
        # Files and programs from before this field keep the text among the notes, so both places hold it.
        if text := self.task or self.notes.get("task"):
            object.__setattr__(self, "task", str(text))
            object.__setattr__(self, "notes", self.notes | {"task": str(text)})


class Episode(ABC):
    """Holds no open file and no array of its rows: each is read when asked for, so keep what you loop over.

    An episode can be pickled, and read from several threads or forked processes at once.
    """

    path: Path
    info: EpisodeInfo
    joint_names: tuple[str, ...]
    action_names: tuple[str, ...]
    rate_hz: float
    """The nominal rate; see `measured_rate_hz`."""
    image_sizes: dict[str, ImageSize]
    """By camera, in recorded order."""

    @abstractmethod
    def __len__(self) -> int: ...

    @abstractmethod
    def column(self, name: str) -> np.ndarray | None:
        """One of `COLUMNS` as float64, or None if the episode lacks it. `action` and `qpos` always exist."""

    @abstractmethod
    def frame_index(self, camera: str) -> np.ndarray:
        """For each row, the number of its frame among the camera's, or NO_FRAME."""

    @abstractmethod
    def frame(self, camera: str, number: int) -> np.ndarray:
        """A frame by its number in `frame_index`, as uint8 RGB."""

    def stored_frame(self, camera: str, number: int) -> bytes:
        """The bytes that the file holds for a frame, in whatever encoding."""
        return self.frame(camera, number).tobytes()

    def encoded_image(self, camera: str, row: int) -> bytes | None:
        """The row's frame as a true-colour JPEG, or None if the file does not hold one."""
        self._frame_number(camera, row)
        return None

    def frame_times(self, camera: str) -> np.ndarray | None:
        """For each row, when its frame was captured (NaN if it has none); None if that was not measured."""
        self.image_size(camera)
        return None

    @property
    def name(self) -> str:
        """Tells it from the other episodes of its dataset."""
        return self.path.name

    @property
    def source(self) -> Path:
        """The folder or file that `open_dataset` takes to find it."""
        return self.path.parent

    @property
    def absolute_actions(self) -> bool:
        return self.info.spec is None or self.info.spec.absolute_actions

    @property
    def gripper_action(self) -> str | None:
        """As in a spec. ALOHA's own recorder does not store it, and is known by its `sim` attribute."""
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
            spec.gripper_action if spec else None,
            spec.device_units if spec else None,
        )
        return Signature(
            str(self.path.parent / self.name),
            observed_features(self.joint_names, self.image_sizes),
            actions,
            named.name if named else None,
            (named.protocol or "none") if named else None,
            source=self.source,
        )

    @property
    def final(self) -> Observation | None:
        """The observation after the last action, where it was recorded."""
        return None

    def all_columns(self) -> dict[str, np.ndarray]:
        return {name: values for name in COLUMNS if (values := self.column(name)) is not None}

    def fingerprint(self) -> str:
        """A hash of the rows and their frames, which copying or renaming the file does not change."""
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
    def qpos(self) -> np.ndarray:
        """Rows x joints. There may be no joints."""
        return cast(np.ndarray, self.column("qpos"))

    @property
    def action(self) -> np.ndarray:
        """Rows x actions, as the controller asked for them."""
        return cast(np.ndarray, self.column("action"))

    @property
    def applied_action(self) -> np.ndarray:
        """The actions after any clamping, or `action` where the file does not tell them apart."""
        applied = self.column("applied_action")
        return self.action if applied is None else applied

    @property
    def base_action(self) -> np.ndarray | None:
        """Rows x 2: a mobile base's linear (m/s) and angular (rad/s) speed. It is no part of `action`."""
        return self.column("base_action")

    @property
    def qvel(self) -> np.ndarray | None:
        return self.column("qvel")

    @property
    def effort(self) -> np.ndarray | None:
        return self.column("effort")

    @property
    def times(self) -> np.ndarray | None:
        """When each row's `qpos` was read, in seconds on the robot's clock."""
        return self.column("time")

    @property
    def reward(self) -> np.ndarray | None:
        return self.column("reward")

    @property
    def step_success(self) -> np.ndarray | None:
        flags = self.column("success")
        return None if flags is None else flags.astype(bool)

    @property
    def intervention(self) -> np.ndarray | None:
        """True at the rows where an operator acted, and False where a policy did. None in a demonstration."""
        flags = self.column("intervention")
        return None if flags is None else flags.astype(bool)

    @property
    def state(self) -> np.ndarray | None:
        return self.column("state")

    @property
    def snapshots(self) -> np.ndarray | None:
        """For each row, what the simulated robot's `restore` takes to return to it."""
        return self.column("snapshot")

    @property
    def measured_rate_hz(self) -> float | None:
        times = self.times
        if times is None or times[-1] <= times[0]:
            return None
        return float((len(times) - 1) / (times[-1] - times[0]))

    @property
    def worst_gap(self) -> float | None:
        """The longest time between two rows, in seconds."""
        times = self.times
        return None if times is None or len(times) < 2 else float(np.diff(times).max())

    @property
    def cameras(self) -> tuple[str, ...]:
        return tuple(self.image_sizes)

    @property
    def frame_rows(self) -> np.ndarray:
        """The rows at which every camera has a frame."""
        complete = np.ones(len(self), dtype=bool)
        for camera in self.cameras:
            complete &= self.frame_index(camera) != NO_FRAME
        return np.flatnonzero(complete)

    def image_size(self, camera: str) -> ImageSize:
        if camera not in self.image_sizes:
            raise RobotstackError(f"{self.path}: {unknown_name('camera', camera, self.cameras)}")
        return self.image_sizes[camera]

    def image(self, camera: str, row: int) -> np.ndarray:
        """Upright uint8 RGB, height x width x 3. A negative row counts from the end."""
        return self.frame(camera, self._frame_number(camera, row))

    def observations(self, period: int = 1) -> Iterator[Observation]:
        """Each row's joints, time and frames. Only every `period`th row has its frames read."""
        times = self.times
        for row, (qpos, frames) in enumerate(zip(self.qpos, self.images_by_row(period), strict=True)):
            yield Observation(qpos, frames, np.nan if times is None else times[row])

    def images_by_row(self, period: int = 1) -> Iterator[dict[str, np.ndarray]]:
        """For each row, the frames that it has. All but every `period`th row are left empty."""
        indices = {camera: self.frame_index(camera) for camera in self.cameras}
        for row in range(len(self)):
            numbers = {camera: int(index[row]) for camera, index in indices.items() if row % period == 0}
            yield {camera: self.frame(camera, n) for camera, n in numbers.items() if n != NO_FRAME}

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


def seen_rows(episode: Episode, cameras: Sequence[str]) -> np.ndarray:
    """Return the rows at which each of these cameras has a frame."""
    indices = np.array([episode.frame_index(camera) for camera in cameras]).reshape(-1, len(episode))
    return np.flatnonzero((indices != NO_FRAME).all(axis=0))
