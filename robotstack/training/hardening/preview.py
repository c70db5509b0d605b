"""This module shows held-out frames under made-up changes, beside what the policy will see of them."""

import torch
from torch import Tensor

from robotstack.reporting.hardening_page import Comparison
from robotstack.training.hardening.camera_filter import CameraFilter
from robotstack.vision.frame_sample import FrameSample, KnownScene
from robotstack.vision.images import to_frame, to_image
from robotstack.vision.registration import warp
from robotstack.vision.textures import random_shapes, random_textures

_NUDGE = torch.tensor([0.05, -0.04, 0, -0.03, 0.03, 0, 0, 0])  # a slide, and a roll of 2 degrees


def comparisons(camera_filter: CameraFilter, sample: FrameSample) -> list[Comparison]:
    """`sample` is lined up with the filter's view."""
    scene, size = camera_filter.scenes[0], camera_filter.size
    moments = _two_moments(sample)
    images, poses = to_image(sample.frames[moments]), sample.qpos[moments]
    masks = KnownScene(scene, sample.frames)(images)
    table = torch.lerp(scene, random_textures(2, size), _largest_surface(scene))
    on_table = torch.lerp(table, images, masks)
    clutter, shapes = scene, random_shapes(8, size, max(size) / 50, max(size) / 14)
    for shape, paint in zip(shapes, random_textures(8, size), strict=True):
        clutter = torch.lerp(clutter, paint, shape)
    moved = torch.stack([warp(image, _NUDGE) for image in on_table])
    changes = {
        "As recorded": images,
        "Another table": on_table,
        "Clutter": torch.lerp(clutter, images, masks),
        "Another table, a moved camera, less light and noise": 0.75 * moved + 0.02 * torch.randn_like(moved),
    }
    shown = []
    for change, changed in changes.items():
        for frame, qpos in zip(to_frame(changed), poses, strict=True):
            filtered = camera_filter(frame, qpos)
            doubt = next((doubt.value for doubt, holds in filtered.doubts.items() if holds), None)
            shown.append(Comparison(change, frame.numpy(), filtered.frame.numpy(), doubt))
    return shown


def _two_moments(sample: FrameSample) -> list[int]:
    """Return the first episode's start, and the middle of the last."""
    last_start = int(sample.starts.nonzero()[-1])
    return [0, (last_start + len(sample.frames)) // 2]


def _largest_surface(scene: Tensor) -> Tensor:
    """Return 1 on whatever has the commonest colour of the middle of the view, which is mostly the table."""
    _, height, width = scene.shape
    colour = scene[:, height // 4 : -height // 4, width // 4 : -width // 4].flatten(1).median(1).values
    return ((scene - colour[:, None, None]).abs().amax(0) < 0.15).float()
