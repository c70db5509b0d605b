"""This module writes one episode as it happens. Only a whole, synced file ever gets an episode's name."""

import dataclasses
import json
import tempfile
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import Any, Self

import h5py
import numpy as np
from numpy.typing import ArrayLike, DTypeLike

from robotstack.core import files
from robotstack.core.loop import Transition
from robotstack.core.messages import RobotstackError
from robotstack.core.robot import ImageSize, Observation, RobotSpec
from robotstack.data.episode import FLAGS, NO_FRAME, OBSERVED, Episode, EpisodeInfo, column_path
from robotstack.data.formats.hdf5 import open_hdf5, write_hdf5
from robotstack.data.formats.raw import MAX_ROWS, failed_write_reported
from robotstack.data.images import STORED_QUALITY, encode_jpeg, encode_png
from robotstack.data.native import FORMAT, FORMAT_VERSION, NativeEpisode

_IN_MEMORY_BYTES, _COPY_BYTES = 32 << 10, 1 << 20
_RECENT_FRAMES = 256
_Reference = int | float
"""A row's pointer to a frame: an int is the frame's number, a float the time of one that may yet come."""


class EpisodeWriter:
    """Call `add` for each transition, then `save`. As a context manager, it discards an unfinished episode.

    Rows and frames go to disk as they come. Use a writer from one thread.
    """

    def __init__(self, path: Path | str, spec: RobotSpec, *, lossless: bool = False) -> None:
        self.path = Path(path).expanduser()
        self._spec = spec
        self._lossless = lossless
        self._partial = files.partial_path(self.path)
        self._rows = 0
        self._columns: dict[str, ArraySpool] = {}
        self._references: dict[str, ArraySpool] = {}  # by camera: a row, its reference, and if that is a time
        self._spools: dict[str, FrameSpool] = {}
        self._final: Observation | None = None
        self._open = True
        self._require_new()
        with self._writing():
            self.path.parent.mkdir(parents=True, exist_ok=True)
            self._partial.touch()

    def __len__(self) -> int:
        return self._rows

    def add(self, transition: Transition) -> None:
        """Store a row. A camera with a time but no image refers to `add_frame`'s frame of that time."""
        step, seen = transition.step, transition.observation
        outcome = {"applied_action": step.action, "reward": step.reward, "success": step.success}
        decision = {"action": transition.action, "intervention": transition.intervention}
        self._add_row(_observed(seen) | decision | outcome, seen)
        self._final = transition.next_observation

    def add_episode(self, episode: Episode, rows: range | None = None) -> None:
        """Store another episode's rows, and encode its frames anew. The next row is the final observation."""
        columns, rows = episode.all_columns(), rows or range(len(episode))
        observations = episode.observations(start=rows.start)
        for row in rows:
            self._add_row({name: column[row] for name, column in columns.items()}, next(observations))
        if rows.stop < len(episode):
            seen = {name: columns[name][rows.stop] for name in OBSERVED if name in columns}
            self._final = Observation(**seen, images=next(observations).images)
        else:
            self._final = episode.final

    def _add_row(self, values: dict[str, Any], seen: Observation) -> None:
        self._require_open()
        row = self._checked(values)
        shapes = {name: value.shape for name, value in row.items()}
        if not len(self):
            self._columns = {name: ArraySpool(self.path.parent, shape) for name, shape in shapes.items()}
        if changed := shapes.items() ^ {(name, column.shape) for name, column in self._columns.items()}:
            raise self._refusal(f"{min(changed)[0]} is missing or has another shape than in the first row")
        if len(self) == MAX_ROWS:
            raise self._refusal(f"an episode holds at most {MAX_ROWS:,} rows")
        references = self._refer(seen)
        with self._writing():
            for name, value in row.items():
                self._columns[name].extend(value[np.newaxis])
            for camera, reference in references.items():
                if camera not in self._references:
                    self._references[camera] = ArraySpool(self.path.parent, (3,))
                self._references[camera].extend([(self._rows, reference, isinstance(reference, float))])
        self._rows += 1

    def add_frame(self, camera: str, image: np.ndarray, time: float) -> None:
        """Store a frame, before or after the rows that refer to it. One that is here already is skipped."""
        if camera not in self._spools or not self._spools[camera].has(float(time)):
            self._append(camera, image, float(time))

    def finish(self, info: EpisodeInfo) -> Path:
        """Complete the file and return its hidden, temporary path, for `core.files.publish`."""
        with self._writing():
            if not len(self):
                raise RobotstackError(f"{self.path} was not saved: the episode has no steps.")
            with write_hdf5(self._partial) as file:
                self._store(file, dataclasses.replace(info, spec=info.spec or self._spec))
            store_fingerprint(self._partial)
        self._close()
        return self._partial

    def save(self, info: EpisodeInfo) -> Path:
        """Finish the episode and give it its name."""
        partial = self.finish(info)
        try:
            self._require_new()
            files.publish(partial, self.path)
        finally:
            self.discard()
        return self.path

    def discard(self) -> None:
        """Delete what has been written, unless it has been published."""
        self._close()
        if self._partial.exists():
            self._partial.unlink()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *exception: object) -> None:
        if self._open:
            self.discard()

    def _close(self) -> None:
        self._open = False
        for spools in (self._spools, self._columns, self._references):
            for spool in spools.values():
                spool.close()

    @contextmanager
    def _writing(self) -> Iterator[None]:
        """After a failed write nothing is left, so that a damaged episode cannot be saved."""
        self._require_open()
        advice = "or choose another folder. Episodes that were saved before are intact"
        try:
            with failed_write_reported(self.path, advice):
                yield
        except BaseException:
            self.discard()
            raise

    def _require_open(self) -> None:
        if not self._open:
            raise RobotstackError(f"The writer of {self.path} is closed. Start a new one.")

    def _require_new(self) -> None:
        if self.path.exists():
            raise RobotstackError(f"{self.path} exists already. Choose another number or folder.")

    def _refusal(self, problem: str) -> RobotstackError:
        return RobotstackError(f"Cannot store row {len(self)} of {self.path}: {problem}.")

    def _checked(self, values: dict[str, Any]) -> dict[str, np.ndarray]:
        """Return float64 copies of the values that are given."""
        row = {name: np.array(value, np.float64) for name, value in values.items() if value is not None}
        actions = self._spec.action_names
        widths = {"qpos": self._spec.joint_names, "action": actions, "applied_action": actions}
        for name, value in row.items():
            if name in widths and value.shape != (len(widths[name]),):
                raise self._refusal(f"{name} has shape {value.shape}, not ({len(widths[name])},)")
            if name != "snapshot" and not np.isfinite(value).all():
                raise self._refusal(f"{name} holds NaN or infinity")
        return row

    def _refer(self, observation: Observation) -> dict[str, _Reference]:
        references: dict[str, _Reference] = {}
        for camera, image in observation.images.items():
            if camera in observation.image_times:
                self.add_frame(camera, image, observation.image_times[camera])
            else:  # with no capture time, nothing says that this frame was seen before
                references[camera] = self._append(camera, image, float(observation.time))
        return references | {camera: float(time) for camera, time in observation.image_times.items()}

    def _append(self, camera: str, image: np.ndarray, time: float) -> int:
        self._spec.check_cameras([camera])
        size = self._spec.cameras[camera]
        if "/" in camera or camera in ("", "."):
            raise self._refusal(f"{camera!r} cannot name a camera in an HDF5 file; rename it")
        if image.dtype != np.uint8 or image.shape != (*size, 3):
            raise self._refusal(f"{camera}'s frame is {image.dtype} {image.shape}, not uint8 {(*size, 3)}")
        data = encode_png(image) if self._lossless else encode_jpeg(image, STORED_QUALITY)
        with self._writing():
            if camera not in self._spools:
                self._spools[camera] = FrameSpool(self.path.parent, "png" if self._lossless else "jpeg", size)
            return self._spools[camera].append(data, time)

    def _index(self, camera: str) -> np.ndarray:
        rows, references, by_time = self._references[camera].read().T
        numbers = np.ma.masked_array(references, by_time, copy=True)
        if camera in self._spools:
            numbers[by_time > 0] = self._spools[camera].numbers_at(references[by_time > 0])
        if len(missing := rows[np.ma.getmaskarray(numbers)]):
            raise RobotstackError(
                f"{self.path} was not saved: {len(missing)} rows, from row {missing[0]:.0f}, "
                f"refer to frames of {camera} that never arrived. "
                "Lower the cameras' size or rate, and record it again."
            )
        index = np.full(len(self), NO_FRAME)
        index[rows.astype(int)] = numbers.data
        return index

    def _store(self, file: h5py.File, info: EpisodeInfo) -> None:
        for name, column in self._columns.items():
            column.store(file, column_path(name), np.uint8 if name in FLAGS else None)
        last = {}
        if self._final is not None:
            last = self._refer(self._final)
            for name, value in self._checked(_observed(self._final)).items():
                if name in self._columns:
                    file[f"final/{name}"] = value[np.newaxis]
        cameras = list(self._references)
        for camera in cameras:
            index, final = self._index(camera), last.get(camera, NO_FRAME)
            if isinstance(final, float):
                final = self._spools[camera].numbers_at(np.array([final])).tolist()[0]
            if final is None:  # no row depends on it, so the episode is still whole
                info = dataclasses.replace(info, notes=info.notes | {"final_frames_missing": True})
            group = file.create_group(f"frames/{camera}")
            self._spools[camera].store(group, index, NO_FRAME if final is None else final)
        file.attrs.update(format=FORMAT, format_version=FORMAT_VERSION, fingerprint="")
        file.attrs.update(info=encode_info(info), cameras=json.dumps(cameras))


def _observed(observation: Observation) -> dict[str, Any]:
    return {name: getattr(observation, name) for name in OBSERVED}


def encode_info(info: EpisodeInfo) -> str:
    def plain(value: Any) -> Any:
        return value.tolist() if isinstance(value, np.ndarray | np.generic) else str(value)

    return json.dumps(dataclasses.asdict(info), default=plain)


def store_fingerprint(path: Path) -> None:
    """Hash what a reader finds, which also proves that the file reads back."""
    with open_hdf5(path) as file:
        episode = NativeEpisode(path, file)
    fingerprint = Episode.fingerprint(episode)
    with write_hdf5(path, "r+") as file:
        file.attrs.modify("fingerprint", fingerprint)


class ArraySpool:
    """A spool is an array that grows in a file with no name, which takes no memory and outlives no crash."""

    def __init__(self, folder: Path, row_shape: tuple[int, ...] = (), dtype: DTypeLike = np.float64) -> None:
        self._file = tempfile.SpooledTemporaryFile(_IN_MEMORY_BYTES, dir=str(folder))  # noqa: SIM115 (see `close`)
        self._dtype, self.shape, self._rows = np.dtype(dtype), row_shape, 0

    def __len__(self) -> int:
        return self._rows

    def extend(self, rows: ArrayLike) -> None:
        values = np.asarray(rows, self._dtype)
        self._file.write(values.tobytes())
        self._rows += len(values)

    def read(self) -> np.ndarray:
        self._file.seek(0)
        return np.frombuffer(self._file.read(), self._dtype).reshape(len(self), *self.shape)

    def store(self, group: h5py.Group, name: str, dtype: DTypeLike | None = None) -> None:
        """Copy it into one contiguous dataset, in which any row is a single read."""
        dataset = group.create_dataset(name, (len(self), *self.shape), dtype or self._dtype)
        if not (row_bytes := self._dtype.itemsize * int(np.prod(self.shape))):
            return
        self._file.seek(0)
        for start in range(0, len(self), rows := max(_COPY_BYTES // row_bytes, 1)):
            block = np.frombuffer(self._file.read(rows * row_bytes), self._dtype).reshape(-1, *self.shape)
            dataset[start : start + len(block)] = block.astype(dataset.dtype, copy=False)

    def close(self) -> None:
        with suppress(OSError):  # it flushes, which fails again on a full disk
            self._file.close()


class FrameSpool:
    """This spool holds one camera's encoded frames, numbered from 0."""

    def __init__(self, folder: Path, encoding: str, size: ImageSize) -> None:
        self._attributes = {"encoding": encoding, "height": size[0], "width": size[1]}
        self._data = ArraySpool(folder, dtype=np.uint8)
        self._offsets, self._times = ArraySpool(folder, dtype=np.int64), ArraySpool(folder)
        self._offsets.extend([0])
        self._recent: dict[float, int] = {}  # numbers by capture time, oldest first
        self._forgotten_until = -np.inf  # the latest time that has left them

    def append(self, data: bytes, time: float) -> int:
        number = len(self._times)
        self._data.extend(np.frombuffer(data, np.uint8))
        self._offsets.extend([len(self._data)])
        self._times.extend([time])
        self._recent[time] = number
        if len(self._recent) > _RECENT_FRAMES:
            del self._recent[oldest := next(iter(self._recent))]
            self._forgotten_until = max(self._forgotten_until, oldest)
        return number

    def has(self, time: float) -> bool:
        return time in self._recent or (time <= self._forgotten_until and time in self._times.read())

    def numbers_at(self, times: np.ndarray) -> np.ma.MaskedArray:
        """Return the latest frame with each of these capture times, masked where there is none."""
        captured = self._times.read()
        order = captured.argsort(kind="stable")
        numbers = order[np.searchsorted(captured[order], times, side="right") - 1]
        return np.ma.masked_array(numbers, captured[numbers] != times)

    def store(self, group: h5py.Group, index: ArrayLike, final: int) -> None:
        group.attrs.update(self._attributes | {"final": final})
        group["index"] = np.array(index, np.int64)
        self._offsets.store(group, "offsets")
        self._times.store(group, "time")
        self._data.store(group, "data")

    def close(self) -> None:
        for spool in (self._data, self._offsets, self._times):
            spool.close()
