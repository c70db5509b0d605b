"""This module learns one camera's filter, and checks on held-out episodes that it does no harm."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, field, replace

import numpy as np
import torch
from scipy import ndimage
from torch import Tensor

from robotstack.core.messages import RobotstackError, notify, warn
from robotstack.data.dataset import Dataset
from robotstack.policies.base import Policy
from robotstack.reporting.hardening_page import Survival
from robotstack.training.hardening.alarms import Doubt, contrast
from robotstack.training.hardening.camera_filter import CameraFilter, Painting
from robotstack.training.hardening.config import HardenConfig
from robotstack.training.hardening.fitting import calibrate, fit_filter
from robotstack.training.hardening.objects import SMALLEST_OBJECT, is_vivid
from robotstack.training.hardening.randomisation import FrameRandomiser
from robotstack.vision.empty_scene import (
    at_exposure_of,
    bare_table,
    estimate_empty_scene,
    exposure,
    foreground_masks,
    only_light_differs,
)
from robotstack.vision.frame_sample import CommonColours, FixedView, FrameSample, KnownScene
from robotstack.vision.images import enlarge, shrink, to_frame, to_image
from robotstack.vision.registration import Registration, warp

_CHECKED_FRAMES = 48
_MOST_LOST = 0.05  # of the sightings
_MOST_BLENDED_IN = 0.15  # of dull things on other tables, some of which have the very colour of an arm
_KINDS = ("vivid objects", "arms and dull objects")
_MOST_FALSE_ALARMS = 0.03  # of the frames
_OTHER_VIEW = 0.03  # of the longer side, beyond the farthest of the demonstrations' views


@dataclass
class Camera:
    """This is what hardening knows of one camera. One that moves has no view, no scene and no filter."""

    name: str
    sample: FrameSample
    photographs: Tensor
    view: FixedView | None = None
    scene: Tensor | None = None
    filter: CameraFilter | None = None
    held_out: FrameSample | None = None
    """These frames are lined up with the view."""
    survival: list[Survival] = field(default_factory=list)
    notes: list[str] = field(default_factory=list)

    @property
    def least_contrast(self) -> Tensor:
        return 0.3 * torch.stack([contrast(frame) for frame in self.sample.frames]).min()

    def randomiser(self) -> FrameRandomiser:
        frames = self.sample.frames
        if self.view is None or self.scene is None:
            foreground: CommonColours | KnownScene = CommonColours(frames)
        else:
            foreground = KnownScene(self.scene, self.sample.lined_up(self.view).frames, self.view.edges)
        return FrameRandomiser((frames.shape[1], frames.shape[2]), foreground, self.photographs)

    def learn_filter(self, held_out: Sequence[int], steps: int) -> None:
        """Learn it without these episodes, and then let it do only what harms none of them."""
        if self.view is None or self.scene is None:
            return
        lined_up, episodes = self.sample.lined_up(self.view), self.sample.episodes.unique().tolist()
        checked = [position for position in episodes if position in held_out] or episodes[-1:]
        learned = lined_up.of_episodes([position for position in episodes if position not in checked])
        self.filter = fitted = fit_filter(
            self.name, learned, self.view.edges, self.scene, self.photographs, steps
        )
        calibrate(fitted, self.sample)
        self.held_out = lined_up.of_episodes(checked).thinned(_CHECKED_FRAMES)
        self._check_alarms(fitted, self.sample.of_episodes(checked).thinned(_CHECKED_FRAMES))
        if self.filter:
            self._check_survival(fitted, self.held_out)

    def _check_alarms(self, fitted: CameraFilter, sample: FrameSample) -> None:
        doubts = [fitted(frame, qpos).doubts for frame, qpos in zip(sample.frames, sample.qpos, strict=True)]
        moved, intruded = (
            np.mean([each[doubt] for each in doubts]) for doubt in (Doubt.MOVED, Doubt.INTRUDER)
        )
        if moved > _MOST_FALSE_ALARMS:
            self._note(
                f"cannot be filtered: {moved:.0%} of the held-out frames cannot be lined up with its view"
            )
            self.filter = None
        elif intruded > _MOST_FALSE_ALARMS:
            self._note(f"will not notice a person: it saw one in {intruded:.0%} of the held-out frames")
            fitted.swept.zero_()

    def _check_survival(self, fitted: CameraFilter, sample: FrameSample) -> None:
        change = FrameRandomiser(fitted.size, _whole_foreground(fitted, sample.frames), self.photographs)
        # A few frames are changed several times each, so that one unlucky change decides nothing.
        again = sample.at(torch.arange(2 * _CHECKED_FRAMES) % len(sample.frames))
        changed = [to_frame(change(to_image(part), in_place=True)) for part in again.frames.split(8)]
        cases = {"Unchanged": (sample, sample.frames), "Changed": (again, torch.cat(changed))}
        for painting, harm in ((Painting.SURFACES, "on another table"), (Painting.CLUTTER, "at all")):
            fitted.painting.fill_(painting)
            self.survival, too_many = [], []
            for name, case in cases.items():
                for kind, (lost, sightings) in zip(_KINDS, _lost(fitted, *case), strict=True):
                    self.survival.append(Survival(f"{name}: {kind}", lost, sightings))
                    hard = painting == Painting.SURFACES and (name, kind) == ("Changed", _KINDS[1])
                    if lost > (_MOST_BLENDED_IN if hard else _MOST_LOST) * sightings:
                        too_many.append(f"{kind} were lost in {lost} of {sightings} sightings")
            if not too_many:
                return
            self._note(f"cannot be filtered {harm}: {too_many[0]}")
        fitted.painting.fill_(Painting.NOTHING)

    def _note(self, words: str) -> None:
        self.notes.append(f"The camera {self.name} {words}.")
        warn(self.notes[-1])


def _whole_foreground(fitted: CameraFilter, frames: Tensor) -> Callable[[Tensor], Tensor]:
    """The empty scene has the parts of the robot that seldom move. Another table would not cover those."""
    known = KnownScene(fitted.scenes[0], frames, torch.zeros_like(fitted.edges))
    robot = fitted.swept & ~bare_table(shrink(fitted.scenes[0]), fitted.swept)
    lasting = enlarge(robot[None].float(), fitted.size)
    return lambda images: known(images).maximum(lasting)


def _lost(fitted: CameraFilter, recorded: FrameSample, frames: Tensor) -> list[list[int]]:
    """Filter `frames`, the recorded ones' changed copies. Return each kind's lost things and sightings.

    A thing is a patch that differs from the empty scene, and is neither a shadow nor furniture. Vivid patches
    count apart from the rest, so that an object in a gripper is no mere part of the arm. It is lost if most
    of its clearly differing pixels end up within a third of their distance from the scene, unless the change
    itself took them there.
    """
    scene, tolerance, counts = shrink(fitted.scenes[0]), float(fitted.tolerance[0]), np.zeros((2, 2), int)
    for original, frame, qpos in zip(recorded.frames, frames, recorded.qpos, strict=True):
        before, given, shown = (
            shrink(to_image(each)) for each in (original, frame, fitted(frame, qpos).frame)
        )
        was, came, left = ((each - scene).abs().amax(0) for each in (before, given, shown))
        even = at_exposure_of(scene, before[None])
        differs = (foreground_masks(even, scene, tolerance) > 0) & ~only_light_differs(even, scene, tolerance)
        differs = (differs & ~fitted.furniture)[0, 0]
        clear = (even[0] - scene).abs().amax(0) > 2 * tolerance
        vanished = ((left < was / 3) & (came >= was / 3)).numpy().ravel()
        for kind, part in enumerate((differs & is_vivid(before), differs & ~is_vivid(before))):
            patches, solid = (ndimage.binary_opening(each, np.ones((2, 2))) for each in (part, part & clear))
            labels = (
                ndimage.label(ndimage.maximum_filter(patches, 5))[0] * solid
            ).ravel()  # joining fragments
            areas, gone = np.bincount(labels)[1:], np.bincount(labels, vanished)[1:]
            counted = areas >= 2 * SMALLEST_OBJECT
            counts[kind] += (gone > areas / 2)[counted].sum(), counted.sum()
    return counts.tolist()


def look_at_camera(
    name: str,
    policy: Policy,
    dataset: Dataset,
    config: HardenConfig,
    picture: Tensor | None,
    photographs: Tensor,
) -> Camera:
    """Work out whether it is fixed, and its empty scene. `picture` is the user's own of that."""
    sample = FrameSample.read(dataset, name)
    # The filter is given the policy's joints, and some policies have none.
    sample = replace(sample, qpos=sample.qpos[:, : len(policy.info.joint_names)])
    view = None if name in config.moving else sample.view
    if view is None and name in config.fixed:
        view = sample.as_if_fixed()
    if view is None:
        if picture is not None:
            raise RobotstackError(
                f"{name} moves, so it has no empty scene. Leave its picture out, or give --fixed."
            )
        note = f"The camera {name} moves, or most of what it sees does, so it cannot be filtered."
        notify(note)
        return Camera(name, sample, photographs, notes=[note])
    apart = float(view.distances.max()) * max(policy.info.cameras[name])
    views = f", with views up to {apart:.0f} pixels from its usual one" if apart >= 1 else ""
    notify(f"The camera {name} is fixed{views}.")
    registration = Registration(view.edges)
    if (reference := policy.reference_frames.get(name)) is not None:
        found = registration.align(shrink(to_image(reference)))
        if found.failed or found.distance > view.distances.max() + _OTHER_VIEW:
            raise RobotstackError(
                f"{name} shows another view in {dataset.path} than the run learned from, so a filter would "
                "mislead it. Give the run's own demonstrations."
            )
    frames = sample.lined_up(view).frames
    if picture is None:
        return Camera(name, sample, photographs, view, estimate_empty_scene(frames))
    picture = warp(picture, registration.align(shrink(picture)).motion)
    return Camera(name, sample, photographs, view, _checked_scene(picture, frames, name))


def _checked_scene(scene: Tensor, frames: Tensor, camera: str) -> Tensor:
    """Return the user's picture, at the frames' exposure."""
    typical = to_image(frames[:: max(1, len(frames) // 15)].median(0).values)
    scene = (scene / exposure(scene, typical)).clamp(0, 1)
    differing = ((shrink(scene) - shrink(typical)).abs().amax(0) > 0.08).float().mean()
    if differing > 0.25:
        raise RobotstackError(
            f"The picture of {camera}'s empty scene differs from the demonstrations in {differing:.0%} of "
            "its pixels. Take it with that camera, in the same place and light, or leave it out."
        )
    return scene
