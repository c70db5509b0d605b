"""This module checks what `harden` is given against the run, before any long work."""

from dataclasses import replace
from pathlib import Path

import numpy as np
from PIL import Image
from torch import Tensor

from robotstack.core.errors import RobotstackError, unknown_name
from robotstack.core.robot import ImageSize
from robotstack.data.agreement import require_data_fits
from robotstack.data.dataset import Dataset
from robotstack.data.episode import seen_rows
from robotstack.policies.runs import Checkpoint
from robotstack.vision.images import to_image
from robotstack.vision.photographs import open_picture

MIN_FRAMES = 20
MIN_SIDE = 16
MAX_PIXELS = 1080 * 1920


def require_hardenable(source: Checkpoint) -> None:
    cameras = source.description.info.cameras
    if not cameras:
        raise RobotstackError(
            f"{source.run} sees no images, only the simulator's state, so a changed scene cannot mislead it. "
            "Harden a run that has a vision encoder."
        )
    if derivation := source.description.derivation:
        raise RobotstackError(f"{source.run} is hardened already. Give its plain run, {derivation.source}.")
    for camera, (height, width) in cameras.items():
        if min(height, width) < MIN_SIDE or height * width > MAX_PIXELS:
            raise RobotstackError(
                f"{source.run} sees {camera} at {height} x {width}. Hardening takes frames from "
                f"{MIN_SIDE} x {MIN_SIDE} to 1080 x 1920, so train at a size in between."
            )


def require_own_data(source: Checkpoint, dataset: Dataset) -> None:
    require_data_fits(
        source.description.info.signature,
        replace(dataset.signature, source=None),  # a conversion would not make other data the run's
        f"{dataset.path} is not the data of {source.run}",
        "Give the demonstrations that it was trained on.",
    )
    cameras = tuple(source.description.info.cameras)
    counts = [len(seen_rows(episode, cameras)) for episode in dataset]
    if 0 in counts:
        raise RobotstackError(
            f"{dataset[counts.index(0)].path} has no row with a frame from every camera. Move it away."
        )
    if sum(counts) < MIN_FRAMES:
        raise RobotstackError(
            f"{dataset.path} has too few frames: {sum(counts)}, where hardening needs at least {MIN_FRAMES}. "
            "Record more episodes."
        )


def read_empty_scenes(words: tuple[str, ...], cameras: dict[str, ImageSize]) -> dict[str, Tensor]:
    """Read words such as `top=empty.png`. For a policy with one camera, the file alone will do."""
    scenes = {}
    for word in words:
        camera, _, file = word.partition("=")
        if not file or Path(word).expanduser().is_file():
            if len(cameras) > 1:
                raise RobotstackError(
                    f"--empty-scene {word} names no camera. Write CAMERA=FILE, for {' or '.join(cameras)}."
                )
            camera, file = next(iter(cameras)), word
        if camera not in cameras:
            raise unknown_name("camera", camera, cameras)
        if camera in scenes:
            raise RobotstackError(f"--empty-scene has two pictures for {camera}. Give one.")
        picture, (height, width) = open_picture(Path(file).expanduser()), cameras[camera]
        if abs(picture.width / picture.height - width / height) > 0.02:
            raise RobotstackError(
                f"{file} is {picture.height} x {picture.width}, which is not the shape of {camera}'s frames, "
                f"{height} x {width}. Take the picture of the empty scene with that camera."
            )
        scenes[camera] = to_image(np.asarray(picture.resize((width, height), Image.Resampling.BOX)))
    return scenes
