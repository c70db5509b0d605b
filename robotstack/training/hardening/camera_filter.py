"""A camera's filter registers a frame, finds the foreground, and lays it over the empty scene."""

from dataclasses import dataclass
from enum import Enum
from functools import cached_property
from typing import NamedTuple

import numpy as np
import torch
from scipy import ndimage
from torch import Tensor, nn
from torch.nn import functional

from robotstack.core.robot import ImageSize
from robotstack.vision.images import enlarge, shrink, to_frame, to_image, working_size
from robotstack.vision.registration import Registration, moved, pixel_centres, sample, warp

_MOSTLY = 0.8  # of the background must be as it was, for the rest to count as clutter
_FAINT = 0.1  # of the tolerance; a larger mean difference there is other light, or noise


class Segmentation(NamedTuple):
    """Each is batch x channels x height x width."""

    logits: Tensor
    """Positive where the demonstrations would show something other than the empty scene."""
    gain: Tensor
    offset: Tensor
    """With `gain`, this restores the foreground to how the demonstrations' light would show it."""

    @property
    def mask(self) -> Tensor:
        """Return 0 to 1, and exactly 0 wherever foreground is unlikely, so the background stays clean."""
        return (0.5 + self.logits / 3).clamp(0, 1)


class Segmenter(nn.Module):
    def __init__(self) -> None:
        super().__init__()
        self.fine = nn.Sequential(_layer(7, 16, stride=2), _layer(16, 16))
        self.coarse = nn.Sequential(
            _layer(16, 32, stride=2), _layer(32, 32), _layer(32, 32), nn.Conv2d(32, 16, 1)
        )
        # Each position predicts its 2 x 2 pixels.
        self.head = nn.Sequential(_layer(16, 24), nn.Conv2d(24, 5 * 4, 1), nn.PixelShuffle(2))
        self.to(memory_format=torch.channels_last)

    def forward(self, images: Tensor, empty_scene: Tensor, occupancy: Tensor) -> Segmentation:
        """`occupancy` says how often the demonstrations had foreground near each pixel, from 0 to 1."""
        height, width = images.shape[2:]
        inputs = torch.cat([2 * images - 1, 2 * (images - empty_scene).abs(), occupancy], 1)
        if width % 4 or height % 4:
            inputs = functional.pad(inputs, (0, -width % 4, 0, -height % 4), mode="replicate")
        fine = self.fine(inputs.contiguous(memory_format=torch.channels_last))
        outputs = self.head(fine + functional.interpolate(self.coarse(fine), scale_factor=2.0))
        logits, gain, offset = outputs[..., :height, :width].contiguous().split([1, 1, 3], 1)
        return Segmentation(3 * logits, 2 * gain.sigmoid(), 0.25 * offset)


def _layer(inputs: int, outputs: int, stride: int = 1) -> nn.Module:
    convolution = nn.Conv2d(inputs, outputs, 3, stride, padding=1, bias=False)
    return nn.Sequential(convolution, nn.BatchNorm2d(outputs), nn.ReLU(inplace=True))


def connected_components(logits: Tensor) -> tuple[np.ndarray, int]:
    """Return a number from 1 for each patch of foreground with its rim, and how many there are."""
    return ndimage.label(ndimage.maximum_filter((logits > 0).numpy(), 3), np.ones((3, 3)))


class BackgroundModel(nn.Module):
    def __init__(self, size: ImageSize) -> None:
        super().__init__()
        self.size = size
        self.scene: Tensor = nn.Buffer(torch.zeros(3, *size))
        self.occupancy: Tensor = nn.Buffer(torch.zeros(1, *working_size(size)))
        self.beyond_rest: Tensor = nn.Buffer(torch.zeros(1, *working_size(size)))
        """1 wherever the robot is not when an episode starts."""
        self.least_foreground: Tensor = nn.Buffer(torch.zeros(()))
        """In pixels beyond the robot at rest. With less, the object counts as lost."""
        self.tolerance: Tensor = nn.Buffer(torch.zeros(()))
        """The largest difference from the scene that the camera's own noise explains."""
        self.familiar_change: Tensor = nn.Buffer(torch.zeros(()))
        """How many pixels of the background may differ in a scene that is as it was."""
        self.most_objects: Tensor = nn.Buffer(torch.zeros(()))
        """How many separate things the demonstrations showed in front of it, at most; 0 for any number."""

    @cached_property
    def small_scene(self) -> Tensor:
        return shrink(self.scene)

    @cached_property
    def frame(self) -> np.ndarray:
        return to_frame(self.scene).numpy()

    def likeliest_objects(self, found: Segmentation) -> Segmentation:
        """Drop one image's surplus things, which are clutter that looks like an object."""
        limit = int(self.most_objects)
        if not limit:
            return found
        labels, count = connected_components(found.logits[0, 0])
        peaks = [found.logits[0, 0].numpy()[labels == label].max() for label in range(1, count + 1)]
        kept = torch.from_numpy(np.isin(labels, 1 + np.argsort(peaks)[-limit:]))
        return found._replace(logits=torch.where(kept, found.logits, -10))

    def foreground(self, found: Segmentation) -> Tensor:
        """Count each image's pixels that are kept beyond the robot at rest: at first, the objects' alone."""
        return torch.where(found.logits > 0, self.beyond_rest, 0).sum((1, 2, 3))

    def change(self, images: Tensor, found: Segmentation) -> Tensor:
        """Count each working-size image's pixels that are not kept and yet differ from the scene."""
        differs = (images - self.small_scene).abs().amax(1, keepdim=True) > self.tolerance
        return (differs & (found.logits < 0)).sum((1, 2, 3))

    def without_clutter(self, frame: np.ndarray, small: Tensor, found: Segmentation) -> np.ndarray | None:
        """Return the frame with only its strange things painted over, or None if more has changed.

        The camera's own pixels are truer than a composite, and some policies notice the difference.
        """
        difference = (small - self.small_scene).abs().amax(0).numpy()
        background, differs = (found.logits[0, 0] < 0).numpy(), difference > float(self.tolerance)
        rest = difference[background & ~differs]
        if rest.size < _MOSTLY * background.sum() or rest.sum() >= _FAINT * float(self.tolerance) * rest.size:
            return None
        things = ndimage.maximum_filter(ndimage.minimum_filter(differs & background, 2), 7) & background
        painted = enlarge(torch.from_numpy(things).float()[None, None], self.size)[0, 0].numpy() > 0.5
        cleaned = frame.copy()
        cleaned[painted] = self.frame[painted]
        return cleaned

    def behind(self, image: Tensor, motion: Tensor | None, mask: Tensor, colours: Tensor) -> np.ndarray:
        """Return the frame with this scene behind it. `colours` are the segmenter's gain and offset.

        Only the foreground, a small share of the pixels, is computed at the image's own size.
        """
        kept = np.flatnonzero(enlarge(mask[None], self.size).numpy() > 0)
        points = pixel_centres(self.size).flatten(0, 1).index_select(0, torch.from_numpy(kept))[None]
        gain, offset = sample(mask * colours, points).split([1, 3])
        seen = sample(image, points if motion is None else moved(points, motion))
        pixels = self.frame.reshape(-1, 3).copy()
        pixels[kept] = to_frame(torch.lerp(to_image(pixels[kept][None]), seen, gain) + offset)[0].numpy()
        return pixels.reshape(*self.size, 3)


class FallbackReason(Enum):
    """This says why a frame was not filtered. Each value continues "The camera NAME ..."."""

    MOVED = (
        "has moved too far from where it stood in the demonstrations, or is covered. "
        "Put it back, so that it shows the view on the run's hardening.html"
    )
    LOST = (
        "shows no object that the scene filter knows. "
        "Check that the task's object is in its usual area, and looks as it did in the demonstrations"
    )


@dataclass(frozen=True)
class Filtered:
    frame: np.ndarray
    """What the policy is shown."""
    doubt: FallbackReason | None = None


class CameraFilter(nn.Module):
    """Its buffers are what `harden` learned from the demonstrations. It keeps nothing between frames."""

    def __init__(self, size: ImageSize, joints: int) -> None:
        super().__init__()
        self.segmenter = Segmenter().eval()
        self.empty = BackgroundModel(size)
        self.at_start = BackgroundModel(size)
        """The empty scene with the robot in its start pose. A policy reads most from an episode's first
        frame, and is most easily misled there, so it gets the robot exactly as it knows it."""
        self.edges: Tensor = nn.Buffer(torch.zeros(2, *working_size(size)))
        """The mean edge field of the reference view."""
        self.start_pose: Tensor = nn.Buffer(torch.zeros(2, joints))
        """2 x joints: the least and the most that each joint reads when an episode starts."""

    @cached_property
    def registration(self) -> Registration:
        return Registration(self.edges)

    def in_start_pose(self, qpos: Tensor) -> Tensor:
        """Tell whether joints, or each of a batch, are in the start pose. With no joints, they never are."""
        low, high = self.start_pose
        return ((low <= qpos) & (qpos <= high)).all(-1) & (len(low) > 0)

    @torch.no_grad()
    def forward(self, frame: np.ndarray, qpos: np.ndarray) -> Filtered:
        """In doubt it invents nothing, and the policy sees what the camera saw."""
        image = to_image(frame)
        small = shrink(image)
        alignment = self.registration.align(small)
        if alignment.failed:
            return Filtered(frame, FallbackReason.MOVED)
        background = self.at_start if self.in_start_pose(torch.tensor(qpos)) else self.empty
        motion = alignment.motion
        if motion is not None:
            warped, covered = warp(small, motion)
            small = torch.where(covered, warped, background.small_scene)
        found = background.likeliest_objects(self.segment(small[None], background))
        if background.foreground(found) < background.least_foreground:
            aligned = frame if motion is None else to_frame(warp(image, motion)[0]).numpy()
            return Filtered(aligned, FallbackReason.LOST)
        if motion is None and background.change(small[None], found) <= background.familiar_change:
            return Filtered(frame)
        if motion is None and (cleaned := background.without_clutter(frame, small, found)) is not None:
            return Filtered(cleaned)
        mask = found.mask[0] if motion is None else torch.where(covered, found.mask[0], 0)
        return Filtered(background.behind(image, motion, mask, torch.cat([found.gain, found.offset], 1)[0]))

    def segment(self, images: Tensor, background: BackgroundModel) -> Segmentation:
        """Segment a batch of the working size, in the reference view."""
        occupancy = background.occupancy.expand(len(images), -1, -1, -1)
        return self.segmenter(images, background.small_scene, occupancy)
