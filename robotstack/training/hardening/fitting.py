"""This module learns a fixed camera's filter. The labels are free: what differs from the empty scene."""

from concurrent.futures import ThreadPoolExecutor
from dataclasses import replace

import torch
from torch import Tensor
from torch.nn import functional

from robotstack.core.messages import progress
from robotstack.encoders.cpu_kernels import cpu_threads
from robotstack.training.hardening.camera_filter import (
    BackgroundModel,
    CameraFilter,
    Segmenter,
    connected_components,
)
from robotstack.training.hardening.examples import ExampleGenerator, Examples, LabelledFrames
from robotstack.vision import empty_scene
from robotstack.vision.frame_sample import FrameSample
from robotstack.vision.images import dilate, shrink, to_image
from robotstack.vision.registration import edge_field

_BATCH = 14
_RATE = 1e-2
_STARTS = 5  # episodes
_POSE_MARGIN = 0.015  # of the widest range that any joint covers
_SMALLEST_OBJECT = 4  # pixels of the working size


def fit_filter(
    camera: str, sample: FrameSample, scene: Tensor, photographs: Tensor, steps: int
) -> CameraFilter:
    """`scene` is the empty one, at the frames' size."""
    frames, starts = sample.frames, sample.starts
    fitted = CameraFilter((frames.shape[1], frames.shape[2]), sample.qpos.shape[1])
    fitted.start_pose.copy_(_start_pose(sample))
    everything = _describe(fitted.empty, scene, frames, starts)
    if not sample.rearranged:  # a filter with no edges lines nothing up
        edges = torch.stack([edge_field(part).sum(0) for part in everything.images.split(32)])
        fitted.edges.copy_(edges.sum(0) / len(frames))
    first = replace(everything, images=everything.images[starts], masks=everything.masks[starts])
    groups, backgrounds = [(everything, 0.6), (first, 0.15)], [(fitted.empty, everything)]
    if (resting := fitted.in_start_pose(sample.qpos)).any():
        with_robot = empty_scene.add_resting_robot(scene, frames[starts])
        at_start = _describe(fitted.at_start, with_robot, frames[resting], starts[resting])
        if at_start.masks.mean() < 0.01:  # only small objects are counted: a large one may be found in pieces
            counts = [connected_components(mask[0] - 0.5)[1] for mask in at_start.masks]
            fitted.at_start.most_objects.fill_(torch.tensor(counts).float().quantile(0.9).ceil())
        groups.append((at_start, 0.3))
        backgrounds.append((fitted.at_start, at_start))
    _train(fitted.segmenter, ExampleGenerator(groups, photographs), steps, camera)
    for background, labelled in backgrounds:
        _set_limits(fitted, background, labelled.images)
    return fitted


def _start_pose(sample: FrameSample) -> Tensor:
    """Return each joint's range, which is empty with too few episodes to tell the robot from the objects."""
    poses = sample.qpos[sample.starts]
    if len(poses) < _STARTS or not poses.numel():
        return torch.tensor([[1.0], [-1.0]]).expand(-1, poses.shape[1])
    margin = _POSE_MARGIN * (sample.qpos.amax(0) - sample.qpos.amin(0)).max()
    return torch.stack([poses.amin(0) - margin, poses.amax(0) + margin])


def _describe(background: BackgroundModel, scene: Tensor, frames: Tensor, starts: Tensor) -> LabelledFrames:
    """Fill in what the frames say about a background, and label them against it."""
    images, masks = _labelled(frames, scene)
    background.scene.copy_(scene)
    background.occupancy.copy_(empty_scene.occupancy(masks))
    background.beyond_rest.copy_(1 - dilate((masks[starts].mean(0) > 0.6).float(), 3))
    background.tolerance.fill_(empty_scene.noise_tolerance(images, background.small_scene))
    return LabelledFrames(images, masks, background.small_scene, background.occupancy)


def _labelled(frames: Tensor, scene: Tensor) -> tuple[Tensor, Tensor]:
    """Return the frames at the scene's exposure, and their foreground, both at the working size."""

    def evenly_exposed(part: Tensor) -> Tensor:
        return torch.stack([image / empty_scene.exposure(image, scene) for image in to_image(part)])

    tolerance = empty_scene.noise_tolerance(evenly_exposed(frames[:: max(1, len(frames) // 16)]), scene)
    images, masks = [], []
    for part in map(evenly_exposed, frames.split(4)):
        images.append(shrink(part))
        masks.append(shrink(empty_scene.foreground_masks(part, scene, tolerance)))
    return torch.cat(images), torch.cat(masks)


def _train(segmenter: Segmenter, scenes: ExampleGenerator, steps: int, camera: str) -> None:
    title = f"Learning what to keep in {camera}"
    segmenter.train()
    optimiser = torch.optim.AdamW(segmenter.parameters(), _RATE, fused=True)
    schedule = torch.optim.lr_scheduler.OneCycleLR(optimiser, _RATE, steps + 1, pct_start=0.15)
    # These operations are too small to share among threads. Only the second thread draws random numbers.
    with cpu_threads(1), ThreadPoolExecutor(1) as ahead, progress(title, steps) as advance:
        drawn = ahead.submit(scenes.draw, _BATCH)
        for _ in range(steps):
            examples, drawn = drawn.result(), ahead.submit(scenes.draw, _BATCH)
            loss = _loss(segmenter, examples)
            optimiser.zero_grad()
            loss.backward()
            optimiser.step()
            schedule.step()
            advance(status=f"loss {loss.item():.3f}")
    segmenter.eval()


def _loss(segmenter: Segmenter, examples: Examples) -> Tensor:
    found = segmenter(examples.images, examples.empty_scene, examples.occupancy)
    wanted = (2 * examples.masks).clamp(max=1)
    mask_loss = functional.binary_cross_entropy_with_logits(found.logits, wanted, examples.weights)
    # The colours count wherever they should be shown, and wherever they would be.
    shown = wanted.maximum(found.mask.detach())
    restored = examples.empty_scene + found.gain * (examples.images - examples.empty_scene) + found.offset
    errors = (restored - examples.originals).abs()
    return mask_loss + 10 * (errors * (shown * examples.weights)).mean()


@torch.no_grad()
def _set_limits(fitted: CameraFilter, background: BackgroundModel, images: Tensor) -> None:
    """Set the limits from the demonstrations themselves, so that those pass unchanged and raise no doubt."""
    kept, changed = [], []
    for part in images.split(8):
        found = fitted.segment(part, background)
        kept.append(background.foreground(found))
        changed.append(background.change(part, found))
    least = torch.cat(kept).quantile(0.005)
    # Where episodes all start alike, no object can be told from the scene, and none can be missed.
    background.least_foreground.fill_(0.3 * least if least >= _SMALLEST_OBJECT else 0)
    background.familiar_change.fill_(1.5 * torch.cat(changed).float().quantile(0.98) + _SMALLEST_OBJECT)
