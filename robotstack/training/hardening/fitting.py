"""This module learns a fixed camera's filter from its demonstrations."""

from concurrent.futures import ThreadPoolExecutor

import torch
from torch import Tensor
from torch.nn import functional

from robotstack.core.messages import progress
from robotstack.encoders.cpu_kernels import cpu_threads
from robotstack.training.hardening.camera_filter import CameraFilter
from robotstack.training.hardening.examples import ExampleGenerator, Examples
from robotstack.training.hardening.labels import LabelledFrames, furniture_of, label, objects_at_start
from robotstack.training.hardening.objects import (
    SMALLEST_OBJECT,
    area_around,
    is_sole,
)
from robotstack.training.hardening.segmenter import Segmenter
from robotstack.vision import empty_scene
from robotstack.vision.frame_sample import FrameSample
from robotstack.vision.images import box_sum, dilate, enlarge, erode, shrink, to_image

_BATCH = 14
_RATE = 1e-2
_MARGIN = 6  # pixels around wherever the arms and the objects have been
_STARTS = 4  # episodes
_MOST_SPECKS = 20  # pixels; more than these are painted over, even if the demonstrations had as many
_NEVER_HIDDEN = 20  # episodes; fewer cannot show that an object stays in sight throughout
_POSE_MARGIN = 0.015  # of the widest range that any joint covers
_CALIBRATION_FRAMES = 100
_LOSS_WEIGHTS = (1.0, 0.1, 0.15)  # of the foreground, of what is foreign, and of things


def fit_filter(
    camera: str, sample: FrameSample, edges: Tensor, scene: Tensor, photographs: Tensor, steps: int
) -> CameraFilter:
    """`sample` is lined up with the view of `edges`. `scene` is the empty one, at the frames' size."""
    frames, starts = sample.frames, sample.starts
    fitted = CameraFilter((frames.shape[1], frames.shape[2]), sample.qpos.shape[1])
    fitted.start_pose.copy_(_start_pose(sample))
    fitted.edges.copy_(edges)
    fitted.furniture.copy_(furniture_of(sample, scene))
    objects = objects_at_start(sample, scene, fitted.furniture)
    everything = label(sample, scene, fitted.furniture, objects)
    fitted.table.copy_(empty_scene.find_table(everything.scene, everything.swept > 0))
    workspace = fitted.table | (dilate(everything.swept.maximum(everything.objects.mean(0)), _MARGIN) > 0.1)
    fitted.furniture |= ~workspace
    everything = everything.within(workspace)
    reached = everything.swept.maximum(erode(everything.objects.amax(0), 1))
    fitted.swept.copy_(dilate(reached, _MARGIN) > 0.5)
    first = everything.at(starts)
    groups, backgrounds = [(everything, 0.6), (first, 0.15)], [(scene, everything, starts)] * 2
    if (resting := fitted.in_start_pose(sample.qpos)).any():
        near_objects = enlarge(dilate(first.objects.amax(0), 2)[None], fitted.size)[0] > 0
        with_robot = empty_scene.add_resting_robot(scene, frames[starts], near_objects)
        at_start = label(sample.at(resting), with_robot, fitted.furniture, objects).within(workspace)
        groups.append((at_start, 0.3))
        backgrounds[1] = with_robot, at_start, starts[resting]
    for index, background in enumerate(backgrounds):
        _describe(fitted, index, *background)
    for number, thing in enumerate(objects):
        fitted.colours[number], fitted.radii[number] = thing
    fitted.sole_object.fill_(is_sole(first.objects, objects))
    fitted.most_exposure.fill_(0.5)
    _train(fitted.segmenter, ExampleGenerator(groups, objects, photographs), steps, camera)
    return fitted


def _start_pose(sample: FrameSample) -> Tensor:
    """Return each joint's range, which is empty with too few episodes to tell the robot from the objects."""
    poses = sample.qpos[sample.starts]
    if len(poses) < _STARTS or not poses.numel():
        return torch.tensor([[1.0], [-1.0]]).expand(-1, poses.shape[1])
    margin = _POSE_MARGIN * (sample.qpos.amax(0) - sample.qpos.amin(0)).max()
    return torch.stack([poses.amin(0) - margin, poses.amax(0) + margin])


def _describe(
    fitted: CameraFilter, index: int, scene: Tensor, labelled: LabelledFrames, starts: Tensor
) -> None:
    """Fill in what the frames say about one of the filter's two backgrounds."""
    fitted.scenes[index], fitted.occupancy[index] = scene, labelled.occupancy
    fitted.tolerance[index] = empty_scene.noise_tolerance(labelled.images, labelled.scene)
    # Without a colour to know it by, an object is whatever lies where the resting robot does not.
    fitted.areas[index, 0] = dilate((labelled.masks[starts].mean(0) > 0.6).float(), 3)[0] == 0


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
    # With instructions for it, bf16 saves a third of the time.
    with torch.autocast("cpu", enabled=bool(torch.cpu.get_capabilities().get("avx512_bf16"))):
        found = segmenter(examples.images, examples.empty_scene, examples.occupancy)
    wanted = (2 * examples.masks).clamp(max=1)
    logits = torch.cat([found.foreground, found.foreign, found.thing], 1)
    labels = torch.cat([wanted, examples.foreign, examples.things], 1).clamp(max=1)
    weights = examples.weights * torch.tensor(_LOSS_WEIGHTS)[:, None, None]
    mask_loss = 3 * functional.binary_cross_entropy_with_logits(logits, labels, weights)
    # The colours count wherever they should be shown, and wherever they would be.
    shown = wanted.maximum((0.5 + found.foreground.detach() / 3).clamp(0, 1))
    restored = examples.empty_scene + found.gain * (examples.images - examples.empty_scene) + found.offset
    errors = (restored - examples.originals).abs()
    return mask_loss + 10 * (errors * (shown * examples.weights)).mean()


def calibrate(fitted: CameraFilter, sample: FrameSample) -> None:
    """Set the limits from recorded frames, so that those pass unchanged and raise no doubt."""
    chosen = sample.starts.clone()
    chosen[:: 1 + len(chosen) // _CALIBRATION_FRAMES] = chosen[sample.starts.roll(-1).nonzero()[::4]] = True
    rows, clutter = [], []
    for frame, qpos in zip(sample.frames[chosen], sample.qpos[chosen], strict=True):
        seen = fitted.read(shrink(to_image(frame)), qpos)
        light = seen.exposure.log().abs().max()
        rows.append((seen.background[0], seen.alignment.distance, light, seen.residual, seen.objects))
        clutter.append(seen.clutter.sum())
    backgrounds, distances, lights, residuals, objects = map(torch.stack, zip(*rows, strict=True))
    fitted.usual_distance.fill_(1.25 * distances.quantile(0.95))
    fitted.usual_exposure.fill_(lights.quantile(0.99) + 0.05)
    fitted.usual_residual.fill_((1.5 * residuals.quantile(0.98)).maximum(0.1 * fitted.tolerance[0]))
    fitted.usual_clutter.fill_(
        torch.stack(clutter).float().quantile(0.99).clamp(SMALLEST_OBJECT, _MOST_SPECKS)
    )
    for index in backgrounds.unique():
        for number in fitted.colours.any(1).nonzero()[:, 0]:
            places = (box_sum(objects[backgrounds == index, number].float(), 1) >= SMALLEST_OBJECT).any(0)
            fitted.areas[index, number] = (
                area_around(places, int(sample.starts.sum())) if places.any() else True
            )
    # An object is looked for in the start pose, if there is one, since later an arm may hide it.
    index, count = backgrounds.max(), objects.shape[1]
    if index == 0 and sample.starts.sum() < _NEVER_HIDDEN:
        return
    least = (
        (objects[backgrounds == index] & fitted.areas[index, :count]).sum((2, 3)).float().quantile(0.005, 0)
    )
    fitted.least_pixels[index, :count] = torch.where(least >= SMALLEST_OBJECT, 0.3 * least, 0)
