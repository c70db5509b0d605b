"""This module writes ALOHA's episode files, as the loaders of ACT and Mobile ALOHA expect them."""

from collections.abc import Iterator
from dataclasses import replace
from pathlib import Path

import h5py
import numpy as np

from robotstack.core.files import atomic_path
from robotstack.data.dataset import episode_path
from robotstack.data.episode import Episode, column_path, spec_of
from robotstack.data.formats.hdf5 import write_hdf5
from robotstack.data.formats.presets import ALOHA_RATE_HZ, EXPORT_MARK
from robotstack.data.images import STORED_QUALITY, encode_jpeg
from robotstack.data.writer import encode_info

_NO_PLACE = {"time": "times", "reward": "rewards", "success": "success flags", "state": "privileged state"}


class AlohaWriter:
    def __init__(self, folder: Path, jpeg: bool = False) -> None:
        self._folder, self._jpeg = folder, jpeg
        self._lengths: set[int] = set()

    def losses(self, episode: Episode) -> Iterator[str]:
        lost = [words for name, words in _NO_PLACE.items() if episode.column(name) is not None]
        if episode.column("applied_action") is not None:
            lost.append("actions as they were before clamping")
        if lost:
            yield f"ALOHA's files hold float32, and have no place for {', '.join(lost)}."
        if episode.rate_hz != ALOHA_RATE_HZ:
            yield f"The files state {episode.rate_hz:g} Hz, but ALOHA's own code takes {ALOHA_RATE_HZ:g}."
        if episode.qvel is None:
            yield "The source has no qvel, which ALOHA's loaders read. It is worked out from qpos."
        if len(self._lengths) > 1:
            yield "The episodes differ in length. ACT's own loader needs one length; Mobile ALOHA's does not."

    def write(self, number: int, episode: Episode) -> None:
        self._lengths.add(len(episode))
        if (path := episode_path(self._folder, number)).exists():
            return
        columns = {name: episode.column(name) for name in ("qpos", "qvel", "effort", "base_action")}
        if columns["qvel"] is None:
            columns["qvel"] = np.diff(episode.qpos, axis=0, prepend=episode.qpos[:1]) * episode.rate_hz
        spec = episode.info.spec
        with atomic_path(path) as partial, write_hdf5(partial) as file:
            file.attrs["sim"] = bool(episode.info.notes.get("sim") or (spec and not spec.real_time))
            # ALOHA's loaders pass over these, and ours reads them back.
            extras = {"rate_hz": episode.rate_hz, "task": episode.info.task}
            extras["gripper_action"] = spec.gripper_action if spec else None
            own = replace(spec_of(episode), device_units=None)  # the numbers stay in our units
            extras[EXPORT_MARK] = encode_info(replace(episode.info, spec=own))
            file.attrs.update({name: value for name, value in extras.items() if value})
            for name, values in (columns | {"action": episode.applied_action}).items():
                if values is not None:
                    file[column_path(name)] = values.astype(np.float32)
            if episode.intervention is not None:
                file["intervention"] = episode.intervention.astype(np.uint8)
            images = file.create_group("observations/images")
            (_store_jpeg if self._jpeg and episode.cameras else _store_raw)(images, episode)


def _frames(episode: Episode, camera: str) -> Iterator[np.ndarray]:
    return (episode.frame(camera, int(number)) for number in episode.frame_index(camera))


def _store_raw(images: h5py.Group, episode: Episode) -> None:
    for camera, size in episode.image_sizes.items():
        stored = images.create_dataset(camera, (len(episode), *size, 3), np.uint8, chunks=(1, *size, 3))
        for row, frame in enumerate(_frames(episode, camera)):
            stored[row] = frame


def _store_jpeg(images: h5py.Group, episode: Episode) -> None:
    """Swap red and blue, so that OpenCV's decoder gives RGB, and pad each frame to the longest."""
    encoded = {
        camera: [encode_jpeg(frame[..., ::-1], STORED_QUALITY) for frame in _frames(episode, camera)]
        for camera in sorted(episode.cameras)
    }
    lengths = np.array([list(map(len, frames)) for frames in encoded.values()])
    images.file.attrs["compress"] = True
    images.file["compress_len"] = lengths.astype(np.float32)
    width = lengths.max()
    for camera, frames in encoded.items():
        stored = images.create_dataset(camera, (len(frames), width), np.uint8, chunks=(1, width))
        for row, data in enumerate(frames):
            stored[row] = np.frombuffer(data.ljust(width, b"\0"), np.uint8)
