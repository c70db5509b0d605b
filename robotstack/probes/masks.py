"""Frames with a class for each pixel, from PASCAL VOC or from a simulator. Workers load this, so no torch."""

from collections.abc import Iterator
from dataclasses import dataclass

import numpy as np
from PIL import Image

from robotstack.core.controller import Replay
from robotstack.core.errors import RobotstackError
from robotstack.core.loop import run_episode
from robotstack.core.seeds import EVALUATION_SEED
from robotstack.probes.config import JaccardProbe
from robotstack.probes.images import SIDE, load_resized, open_image
from robotstack.runtime.environments import EnvCache, EnvConfig
from robotstack.runtime.pool import Pool, Request
from robotstack.sim.catalogue import find_task

MaskedFrame = tuple[np.ndarray, np.ndarray]
"""A frame, and its classes as uint8, height x width. 0 is the background."""
VOID = 255
_SCENE_IMAGES, _PER_EPISODE = 24, 6
_VOC_LIST = "ImageSets/Segmentation/val.txt"


def masked_frames(config: JaccardProbe) -> Iterator[MaskedFrame]:
    return _rendered(config, config.robot) if config.robot else _voc(config)


def _voc(config: JaccardProbe) -> Iterator[MaskedFrame]:
    folder = config.folder("JPEGImages", "SegmentationClass", _VOC_LIST)
    for name in (folder / _VOC_LIST).read_text("utf-8-sig", "replace").split()[: config.images]:
        with open_image(path := folder / "SegmentationClass" / f"{name}.png") as mask:
            if mask.mode not in ("P", "L"):
                raise RobotstackError(
                    f"{path} holds colours, not class numbers. Use VOC's own palette files."
                )
            classes = np.array(mask.resize((SIDE, SIDE), Image.Resampling.NEAREST))
        yield load_resized(folder / "JPEGImages" / f"{name}.jpg"), classes


def _rendered(config: JaccardProbe, task: str) -> Iterator[MaskedFrame]:
    scene = EnvConfig.of(task, protocol=config.protocol, image_size=(SIDE, SIDE))
    count = config.images or _SCENE_IMAGES
    with Pool(1) as pool:
        for seed, first in enumerate(range(0, count, _PER_EPISODE), EVALUATION_SEED):
            yield from pool.call(_RenderMasks(scene, seed, config.cameras, min(_PER_EPISODE, count - first)))


@dataclass(frozen=True)
class _RenderMasks:
    """Evenly spaced timesteps of one episode, through the cameras in turn."""

    scene: EnvConfig
    seed: int
    cameras: tuple[str, ...] | None
    count: int

    def __call__(self, robots: EnvCache, request: Request) -> list[MaskedFrame]:
        robot = robots[self.scene]
        spec, found = robot.spec, list[MaskedFrame]()
        cameras = self.cameras or spec.default_cameras
        shape = (spec.episode_steps, len(spec.action_names))
        actions = np.random.default_rng(self.seed).uniform(spec.action_low, spec.action_high, shape)
        controller = robot.expert() if find_task(self.scene.task).has_expert else Replay(actions)
        for transition in run_episode(robot, controller, seed=self.seed):
            if transition.index >= len(found) * spec.episode_steps / self.count:
                camera = cameras[(self.seed + len(found)) % len(cameras)]
                found.append((robot.observe([camera]).images[camera], robot.segment(camera)))
        return found
