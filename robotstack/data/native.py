"""This module reads robotstack's own episode files."""

import json
from pathlib import Path
from typing import Any

import h5py
import numpy as np

from robotstack.core.config import from_plain
from robotstack.core.files import check_version
from robotstack.core.robot import Observation
from robotstack.data import images
from robotstack.data.episode import COLUMNS, NO_FRAME, OBSERVED, SCALARS, Episode, EpisodeInfo, column_path
from robotstack.data.formats.hdf5 import StoredArray
from robotstack.data.formats.raw import MAX_WIDTH, damage_reported, require_finite, require_limits

FORMAT = "robotstack.episode"
FORMAT_VERSION = 1


class _Frames:
    """One camera's encoded frames lie end to end, and these tables find them."""

    def __init__(self, file: h5py.File, camera: str, rows: int) -> None:
        group = f"frames/{camera}"
        self.data = StoredArray(file, f"{group}/data")
        self.times = StoredArray(file, f"{group}/time")
        self.offsets = StoredArray(file, f"{group}/offsets").read().astype(np.int64, casting="safe")
        self.index = StoredArray(file, f"{group}/index").read().astype(np.int64, casting="safe")
        self.index.flags.writeable = False
        attributes = file[group].attrs
        self.encoding = str(attributes["encoding"])
        self.size = images.check_size((int(attributes["height"]), int(attributes["width"])))
        self.final = int(attributes["final"])
        numbers = np.append(self.index, self.final)
        if not (
            self.encoding in ("jpeg", "png")
            and self.data.dtype == np.uint8
            and self.index.shape == (rows,)
            and self.offsets.shape == (len(self.times) + 1,)
            and (self.offsets[0], self.offsets[-1:].item()) == (0, *self.data.shape)
            and (np.diff(self.offsets) > 0).all()
            and NO_FRAME <= numbers.min() <= numbers.max() < len(self.times)
        ):
            raise ValueError(f"the frames of {camera} do not match their index")


class NativeEpisode(Episode):
    def __init__(self, path: Path, file: h5py.File) -> None:
        version = file.attrs.get("format_version")
        check_version(path, version.item() if isinstance(version, np.integer) else version, FORMAT_VERSION)
        self.path, self.info = path, from_plain(EpisodeInfo, json.loads(file.attrs["info"]), path)
        spec, cameras = self.info.spec, json.loads(file.attrs["cameras"])
        if spec is None or not 0 < spec.rate_hz < np.inf:
            raise ValueError("it lacks its robot's spec, or a rate above 0")
        self.joint_names, self.action_names, self.rate_hz = spec.joint_names, spec.action_names, spec.rate_hz
        stored = [name for name in COLUMNS if name in ("action", "qpos") or column_path(name) in file]
        self._columns = {name: StoredArray(file, column_path(name)) for name in stored}
        require_limits(len(self), len(cameras))
        self._require_columns()
        self._frames = {camera: _Frames(file, camera, len(self)) for camera in cameras}
        self.image_sizes = {camera: frames.size for camera, frames in self._frames.items()}
        observed = [name for name in OBSERVED if f"final/{name}" in file]
        self._final = {name: StoredArray(file, f"final/{name}") for name in observed}
        for name, array in self._final.items():
            if "qpos" not in self._final or array.shape != (1, *self._columns[name].shape[1:]):
                raise ValueError("the final observation does not match the rows")
            if name != "snapshot":
                require_finite(f"/{array.name}", array.read())
        self._fingerprint = str(file.attrs["fingerprint"])

    def _require_columns(self) -> None:
        """Raise ValueError for columns that do not fit each other, or the spec's names."""
        names = {"qpos": self.joint_names, "action": self.action_names}
        for name, values in self._columns.items():
            if len(values) != len(self):
                raise ValueError(f"/{values.name} has {len(values)} rows, and /action has {len(self)}")
            if len(values.shape) != (1 if name in SCALARS else 2) or sum(values.shape[1:]) > MAX_WIDTH:
                raise ValueError(f"/{values.name} cannot have the shape {values.shape}")
            if name in names and values.shape[1] != len(names[name]):
                raise ValueError(f"{name} has {values.shape[1]} values for {len(names[name])} names")
            if name != "snapshot":  # whose numbers mean something only to the simulator
                require_finite(f"/{values.name}", values.read())

    def __len__(self) -> int:
        return len(self._columns["action"])

    def column(self, name: str) -> np.ndarray | None:
        array = self._columns.get(name)
        return None if array is None else array.read().astype(np.float64, copy=False)

    def fingerprint(self) -> str:
        return self._fingerprint

    def verify(self) -> None:
        with damage_reported(self.path):
            if super().fingerprint() != self._fingerprint:
                raise ValueError("its content has changed since it was recorded")

    def frame_index(self, camera: str) -> np.ndarray:
        self.image_size(camera)
        return self._frames[camera].index

    def stored_frame(self, camera: str, number: int) -> bytes:
        frames = self._frames[camera]
        return frames.data.read(int(frames.offsets[number]), int(frames.offsets[number + 1])).tobytes()

    def frame(self, camera: str, number: int) -> np.ndarray:
        with damage_reported(self.path, f"frame {number} of {camera}: "):
            return images.decode(self.stored_frame(camera, number), self.image_sizes[camera])

    def compression(self, camera: str) -> images.Jpeg | None:
        self.image_size(camera)
        own, earlier = (
            images.Jpeg() if self._frames[camera].encoding == "jpeg" else None,
            super().compression(camera),
        )
        return min(filter(None, (earlier, own)), key=lambda jpeg: jpeg.quality, default=None)

    def frame_times(self, camera: str) -> np.ndarray:
        index = self.frame_index(camera)
        return np.append(self._frames[camera].times.read(), np.nan)[index]  # NO_FRAME picks the NaN

    @property
    def final(self) -> Observation | None:
        if not self._final:
            return None
        values: dict[str, Any] = {name: array.read()[0] for name, array in self._final.items()}
        seen = {camera: frames for camera, frames in self._frames.items() if frames.final != NO_FRAME}
        return Observation(
            **values,
            images={camera: self.frame(camera, frames.final) for camera, frames in seen.items()},
            image_times={camera: float(frames.times.read()[frames.final]) for camera, frames in seen.items()},
        )
