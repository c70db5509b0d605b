"""A scene that the policy knows, over which a frame's foreground is laid."""

from functools import cached_property

import numpy as np
import torch
from scipy import ndimage
from torch import Tensor, nn

from robotstack.core.robot import ImageSize
from robotstack.training.hardening.segmenter import Segmentation
from robotstack.vision.images import enlarge, shrink, to_frame, to_image, working_size
from robotstack.vision.registration import moved, pixel_centres, sample

_MOSTLY = 0.8  # of the background must be as it was, for the rest to count as clutter
_FAINT = 0.1  # of the tolerance; a larger mean difference there is other light, or noise


def separate_things(logits: Tensor) -> tuple[np.ndarray, int]:
    """A number from 1 for each patch of foreground with its rim, and how many there are."""
    return ndimage.label(ndimage.maximum_filter((logits > 0).numpy(), 3), np.ones((3, 3)))


class Backdrop(nn.Module):
    scene: Tensor
    occupancy: Tensor
    beyond_rest: Tensor
    """1 wherever the robot is not when an episode starts."""
    least_foreground: Tensor
    """In pixels beyond the robot at rest. With less, the object counts as lost."""
    tolerance: Tensor
    """The largest difference from the scene that the camera's own noise explains."""
    familiar_change: Tensor
    """How many pixels of the background may differ in a scene that is as it was."""
    most_objects: Tensor
    """How many separate things the demonstrations showed in front of it, at most; 0 for any number."""

    def __init__(self, size: ImageSize) -> None:
        super().__init__()
        self.size = size
        self.register_buffer("scene", torch.zeros(3, *size))
        for name in ("occupancy", "beyond_rest"):
            self.register_buffer(name, torch.zeros(1, *working_size(size)))
        for name in ("least_foreground", "tolerance", "familiar_change", "most_objects"):
            self.register_buffer(name, torch.zeros(()))

    @cached_property
    def small_scene(self) -> Tensor:
        return shrink(self.scene)

    @cached_property
    def frame(self) -> np.ndarray:
        return to_frame(self.scene).numpy()

    def likeliest_objects(self, found: Segmentation) -> Segmentation:
        """For one image: without any surplus things, which are clutter that looks like an object."""
        limit = int(self.most_objects)
        if not limit:
            return found
        labels, count = separate_things(found.logits[0, 0])
        peaks = [found.logits[0, 0].numpy()[labels == label].max() for label in range(1, count + 1)]
        kept = torch.from_numpy(np.isin(labels, 1 + np.argsort(peaks)[-limit:]))
        return found._replace(logits=torch.where(kept, found.logits, -10))

    def foreground(self, found: Segmentation) -> Tensor:
        """For each image, the pixels kept beyond the robot at rest: at first, those of the objects alone."""
        return torch.where(found.logits > 0, self.beyond_rest, 0).sum((1, 2, 3))

    def change(self, images: Tensor, found: Segmentation) -> Tensor:
        """For each image of the working size, the pixels that are not kept and yet differ from the scene."""
        differs = (images - self.small_scene).abs().amax(1, keepdim=True) > self.tolerance
        return (differs & (found.logits < 0)).sum((1, 2, 3))

    def without_clutter(self, frame: np.ndarray, small: Tensor, found: Segmentation) -> np.ndarray | None:
        """The frame with only its strange things painted over; None if more than that has changed.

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
        """The frame with this scene as its background. `colours` are the segmenter's gain and offset.

        Only the foreground, a small share of the pixels, is computed at the image's own size.
        """
        kept = np.flatnonzero(enlarge(mask[None], self.size).numpy() > 0)
        points = pixel_centres(self.size).flatten(0, 1).index_select(0, torch.from_numpy(kept))[None]
        gain, offset = sample(mask * colours, points).split([1, 3])
        seen = sample(image, points if motion is None else moved(points, motion))
        pixels = self.frame.reshape(-1, 3).copy()
        pixels[kept] = to_frame(torch.lerp(to_image(pixels[kept][None]), seen, gain) + offset)[0].numpy()
        return pixels.reshape(*self.size, 3)
