"""The arrays of rows in our episode files, which have the same names as in ALOHA's."""

from pathlib import Path

import h5py
import numpy as np

from robotstack.data.episode import COLUMNS, Episode, UnreadableEpisode
from robotstack.data.hdf5 import StoredArray

MAX_ROWS = 1_000_000
MAX_WIDTH = 100_000
MAX_CAMERAS = 64
OBSERVED = ("qpos", "qvel", "effort", "time", "state", "snapshot")
"""The columns that are fields of an Observation."""
FLAGS = ("success", "intervention")
SCALARS = ("time", "reward", *FLAGS)


def column_path(name: str) -> str:
    return f"observations/{name}" if name in OBSERVED else name


class Hdf5Episode(Episode):
    def __init__(self, path: Path, file: h5py.File) -> None:
        self.path = path
        self._columns = {
            name: StoredArray(file, column_path(name))
            for name in COLUMNS
            if name in ("action", "qpos") or column_path(name) in file
        }
        if not 1 <= len(self) <= MAX_ROWS:
            raise ValueError(f"it claims {len(self):,} rows, and an episode has 1 to {MAX_ROWS:,}")
        for name, array in self._columns.items():
            self._require_rows(array)
            if len(array.shape) != (1 if name in SCALARS else 2) or sum(array.shape[1:]) > MAX_WIDTH:
                raise ValueError(f"/{array.name} cannot have the shape {array.shape}")
            if name != "snapshot":  # whose numbers mean something only to the simulator
                self._require_finite(array)

    def __len__(self) -> int:
        return len(self._columns["action"])

    def column(self, name: str) -> np.ndarray | None:
        array = self._columns.get(name)
        return None if array is None else array.read().astype(np.float64, copy=False)

    def _require_rows(self, array: StoredArray) -> None:
        if len(array) != len(self):
            raise ValueError(f"/{array.name} has {len(array)} rows, and /action has {len(self)}")

    def _require_finite(self, array: StoredArray) -> None:
        finite = np.isfinite(array.read()).reshape(len(array), -1).all(axis=1)
        if not finite.all():
            raise UnreadableEpisode(
                f"{self.path} has NaN or infinity in /{array.name}, first at row {finite.argmin()}. "
                "Move it out of the folder, or record it again."
            )


def require_few_cameras(count: int) -> None:
    if count > MAX_CAMERAS:
        raise ValueError(f"it claims {count} cameras, and the limit is {MAX_CAMERAS}")
