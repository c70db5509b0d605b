"""This module reads image files, and masks from PASCAL VOC or a simulator. Workers load it: no torch."""

from collections.abc import Iterator
from functools import partial
from pathlib import Path

import numpy as np
from PIL import Image

from robotstack.core.files import visible_entries
from robotstack.core.loop import Replay, run_episode
from robotstack.core.messages import RobotstackError
from robotstack.core.seeds import EVALUATION_SEED
from robotstack.probes.config import JaccardProbe
from robotstack.runtime.environments import EnvCache, EnvConfig
from robotstack.runtime.pool import Pool, Request
from robotstack.sim.catalogue import find_task

SIDE = 224
_SUFFIXES = (".jpg", ".jpeg", ".png", ".bmp", ".webp")

MaskedFrame = tuple[np.ndarray, np.ndarray]
"""A frame, and its classes as uint8, height x width. 0 is the background."""
VOID = 255
_SCENE_IMAGES, _PER_EPISODE = 24, 6
_VOC_LIST = "ImageSets/Segmentation/val.txt"


def image_files(folder: Path) -> list[Path]:
    return [path for path in visible_entries(folder) if path.suffix.lower() in _SUFFIXES]


def _read(path: Path) -> Image.Image:
    try:
        with Image.open(path) as image:
            return image.copy()
    except (OSError, SyntaxError, Image.DecompressionBombError) as error:
        raise RobotstackError(f"Cannot read the image {path} ({error}). Restore or remove it.") from error


def load_resized(path: Path) -> np.ndarray:
    return np.array(_read(path).convert("RGB").resize((SIDE, SIDE), Image.Resampling.BILINEAR))


def load_centre_crop(path: Path) -> np.ndarray:
    """Return ImageNet's usual view: the shorter side at 256 pixels, and the middle 224."""
    image = _read(path).convert("RGB")
    half, (x, y) = min(image.size) * SIDE / 256 / 2, np.divide(image.size, 2)
    box = (x - half, y - half, x + half, y + half)
    return np.array(image.resize((SIDE, SIDE), Image.Resampling.BICUBIC, box))


def masked_frames(config: JaccardProbe) -> Iterator[MaskedFrame]:
    return _rendered(config, config.robot) if config.robot else _voc(config)


def _voc(config: JaccardProbe) -> Iterator[MaskedFrame]:
    folder = config.folder("JPEGImages", "SegmentationClass", _VOC_LIST)
    for name in (folder / _VOC_LIST).read_text("utf-8-sig", "replace").split()[: config.images]:
        mask = _read(path := folder / "SegmentationClass" / f"{name}.png")
        if mask.mode not in ("P", "L"):
            raise RobotstackError(f"{path} holds colours, not class numbers. Use VOC's own palette files.")
        classes = np.array(mask.resize((SIDE, SIDE), Image.Resampling.NEAREST))
        yield load_resized(folder / "JPEGImages" / f"{name}.jpg"), classes


def _rendered(config: JaccardProbe, task: str) -> Iterator[MaskedFrame]:
    env_config = EnvConfig.of(task, protocol=config.protocol, image_size=(SIDE, SIDE))
    count = config.images or _SCENE_IMAGES
    with Pool(1) as pool:
        for seed, first in enumerate(range(0, count, _PER_EPISODE), EVALUATION_SEED):
            yield from pool.call(partial(_render, env_config, seed, config, min(_PER_EPISODE, count - first)))


def _render(
    env_config: EnvConfig, seed: int, config: JaccardProbe, count: int, robots: EnvCache, _: Request
) -> list[MaskedFrame]:
    """Render evenly spaced timesteps of one episode, through the cameras in turn. A worker runs it."""
    robot = robots[env_config]
    spec, found = robot.spec, list[MaskedFrame]()
    cameras = config.cameras or spec.default_cameras
    shape = (spec.episode_steps, len(spec.action_names))
    actions = np.random.default_rng(seed).uniform(spec.action_low, spec.action_high, shape)
    controller = robot.expert() if find_task(env_config.task).has_expert else Replay(actions)
    for transition in run_episode(robot, controller, seed=seed):
        if transition.index >= len(found) * spec.episode_steps / count:
            camera = cameras[(seed + len(found)) % len(cameras)]
            found.append((robot.observe([camera]).images[camera], robot.segment(camera)))
    return found
