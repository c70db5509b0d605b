"""The episode files of ACT's simulator, ALOHA 1, Mobile ALOHA and Trossen's kits, read in place."""

from pathlib import Path

import h5py
import numpy as np

from robotstack.core.aloha import vector_names
from robotstack.core.robot import ImageSize
from robotstack.data import images
from robotstack.data.episode import EpisodeInfo
from robotstack.data.hdf5 import StoredArray, damage_reported
from robotstack.data.hdf5_episode import Hdf5Episode, require_few_cameras

RATE_HZ = 50.0
"""Nominal: these files hold no rate and no times."""


class AlohaEpisode(Hdf5Episode):
    rate_hz = RATE_HZ

    def __init__(self, path: Path, file: h5py.File) -> None:
        super().__init__(path, file, ("action", "qpos", "qvel", "effort", "base_action"))
        self.info = EpisodeInfo(notes={"sim": bool(file.attrs["sim"])} if "sim" in file.attrs else {})
        self.joint_names = vector_names(self._columns["qpos"].shape[1], "joint")
        self.action_names = vector_names(self._columns["action"].shape[1], "action")
        cameras = file.get("observations/images", ())
        require_few_cameras(len(cameras))
        self._frames = {name: StoredArray(file, f"observations/images/{name}") for name in sorted(cameras)}
        self.image_sizes = {name: self._measure(frames) for name, frames in self._frames.items()}
        self._fingerprint: str | None = None

    def _measure(self, frames: StoredArray) -> ImageSize:
        self._require_rows(frames)
        match frames.shape if frames.dtype == np.uint8 else None:
            case (_, height, width, 3):
                return images.check_size((height, width))
            case (_, _):
                with damage_reported(self.path, f"the first frame of /{frames.name}: "):
                    return images.jpeg_size(frames.read(0, 1).tobytes())
        raise ValueError(f"/{frames.name} is {frames.dtype} of shape {frames.shape}, neither RGB nor JPEG")

    def frame_index(self, camera: str) -> np.ndarray:
        self.image_size(camera)
        return np.arange(len(self))

    def stored_frame(self, camera: str, number: int) -> bytes:
        return self._frames[camera].read(number, number + 1).tobytes()

    def frame(self, camera: str, number: int) -> np.ndarray:
        stored = self._frames[camera].read(number, number + 1)[0]
        if stored.ndim == 3:
            return stored
        # ALOHA hands RGB to OpenCV's encoder, which expects BGR. The zeros that pad a row do no harm, so
        # /compress_len is not needed; the order of its cameras is not stored anyway.
        with damage_reported(self.path, f"frame {number} of {camera}: "):
            return images.decode_jpeg(stored.tobytes(), self.image_sizes[camera], swapped=True)

    def fingerprint(self) -> str:
        self._fingerprint = self._fingerprint or super().fingerprint()
        return self._fingerprint
