"""This module stores where a generated episode's frames show its objects, which teaches keypoints."""

import zlib
from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np

from robotstack.data.episode import Episode
from robotstack.data.images import STORED_QUALITY, encode_jpeg

SIGHTINGS_NOTE = "sightings"


def camera_note(first_frame: np.ndarray, places: Sequence[Mapping[str, np.ndarray]]) -> dict[str, Any]:
    """`places` has, for each frame, each object's row and column as shares of the frame's sides."""
    objects = {name: np.round([each[name] for each in places], 4).tolist() for name in places[0]}
    return {"first_frame": zlib.crc32(encode_jpeg(first_frame, STORED_QUALITY)), "objects": objects}


def sightings(episode: Episode, camera: str) -> dict[str, np.ndarray]:
    """Return frames x 2 for each object, or none if the frames have since been cut or rendered again."""
    note = episode.info.notes.get(SIGHTINGS_NOTE, {}).get(camera)
    if not note or note["first_frame"] != zlib.crc32(episode.stored_frame(camera, 0)):
        return {}
    return {name: np.array(places, float) for name, places in note["objects"].items()}
