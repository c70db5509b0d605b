"""This module finds the scene without the robot and the objects. Frames are uint8, channels last."""

import numpy as np
import torch
from scipy import ndimage
from torch import Tensor
from torch.nn import functional

from robotstack.vision.images import box_blur, dilate, to_image

LEVELS = 16
_CLEARLY = 3  # times as common as the median colour, which is otherwise the safer guess
_VARIED_FRAMES = 80
_LEAST_TOLERANCE = 0.06  # above JPEG's ringing


def estimate_empty_scene(frames: Tensor) -> Tensor:
    """Return the median over time, except where something stood for most of it.

    An arm that hovers, or an object that lies in about the same place, covers some pixels in most frames. Of
    the colours seen at such a pixel, the table's is the one that is common among the steady pixels around it.
    """
    images = to_image(frames[_most_varied(frames, _VARIED_FRAMES)])
    median = images[::2].median(0).values
    for image in images:
        image /= exposure(image, median)
    median = images.median(0).values
    tolerance = noise_tolerance(images, median)
    agreeing = torch.stack([(image - median).abs().amax(0) < tolerance for image in images])
    steady = _without_islands(agreeing.sum(0) > 0.95 * len(images))
    cell = max(1, max(steady.shape) // 16)  # the side of the squares in which colours are counted, in pixels
    density = _colour_density(median, steady, cell)
    rows, columns = (~steady).nonzero().T
    seen, usual = images[:, :, rows, columns], median[None, :, rows, columns]  # frames x 3 x pixels
    squares = rows // cell, columns // cell
    common, usually = density[*squares, colour_numbers(seen)], density[*squares, colour_numbers(usual)]
    # A colour must show in a few frames, so that one odd frame decides nothing.
    best = common.topk(1 + len(seen) // 20, 0).values[-1]
    chosen = torch.where(common >= 0.7 * best, seen, torch.nan).nanmedian(0).values
    corrected = torch.zeros_like(steady)
    differs = ((chosen - usual[0]).abs() > tolerance).any(0)
    corrected[rows, columns] = ((best > _CLEARLY * usually[0]) & differs)[0]
    median[:, corrected] = chosen[:, corrected[rows, columns]]
    # Pixels were judged one by one, which leaves specks.
    smoothed = torch.from_numpy(ndimage.median_filter(median.numpy(), (1, 5, 5)))
    return torch.where((dilate(corrected[None].float(), 1) > 0) & ~steady, smoothed, median)


def add_resting_robot(scene: Tensor, starts: Tensor) -> Tensor:
    """Return the scene, with whatever nearly all of these first frames agree on."""
    images = torch.stack([image / exposure(image, scene) for image in to_image(starts[:_VARIED_FRAMES])])
    median = images.median(0).values
    agreeing = (images - median).abs().amax(1) < 2 * noise_tolerance(images, median)
    return torch.where(agreeing.float().mean(0) > 0.85, median, scene)


def colour_numbers(images: Tensor) -> Tensor:
    """Return each pixel's place in a table of LEVELS ** 3 colours. The second axis holds the channels."""
    red, green, blue = (images * LEVELS).int().clamp(0, LEVELS - 1).split(1, 1)
    return (red * LEVELS + green) * LEVELS + blue


def exposure(image: Tensor, scene: Tensor) -> Tensor:
    """Return 3 x 1 x 1: how much brighter than the scene's automatic exposure has left each channel."""
    ours, theirs = image[:, ::4, ::4].flatten(1), scene[:, ::4, ::4].flatten(1)
    ratios = torch.where((theirs > 0.1) & (theirs < 0.95), ours / theirs, torch.nan)
    return ratios.nanmedian(1).values.nan_to_num(1.0).clamp(0.5, 2)[:, None, None]


def noise_tolerance(images: Tensor, scene: Tensor) -> float:
    """Return the difference from the scene that noise seldom exceeds, in any channel."""
    differences = (images[:: max(1, len(images) // 16)] - scene).abs().amax(1).median(0).values
    return max(_LEAST_TOLERANCE, 3 * float(differences.flatten()[::3].quantile(0.6)))


def foreground_masks(images: Tensor, scene: Tensor, tolerance: float) -> Tensor:
    """Return batch x 1 x height x width: 1 where an image differs from the scene, less specks and holes."""
    differs = ((images - scene).abs().amax(1, keepdim=True) > tolerance).float()
    padded = functional.pad(differs, (1, 1, 1, 1), mode="replicate")
    rows = padded[..., :-2, :] + padded[..., 1:-1, :] + padded[..., 2:, :]
    neighbours = rows[..., :-2] + rows[..., 1:-1] + rows[..., 2:] - differs
    return (neighbours + 3 * differs >= 6).float()


def occupancy(masks: Tensor) -> Tensor:
    """Return how often there is foreground near each pixel, on a scale that tells seldom from never."""
    often = box_blur(dilate(masks.mean(0), 3), 3)
    return torch.log1p(200 * often) / np.log(201)


def _most_varied(frames: Tensor, count: int) -> list[int]:
    """Each next frame is the least like those before it, so that a pose held for long counts once."""
    step = max(1, frames.shape[1] // 40)
    thumbnails = frames[:, ::step, ::step].flatten(1).float()
    chosen, distances = [0], torch.full((len(frames),), torch.inf)
    while len(chosen) < min(count, len(frames)):
        distances = distances.minimum(torch.cdist(thumbnails, thumbnails[chosen[-1]][None])[:, 0])
        distances[chosen[-1]] = -1
        chosen.append(int(distances.argmax()))
    return chosen


def _without_islands(steady: Tensor) -> Tensor:
    """A small steady patch amid change is the middle of an arm or an object, and no part of the table."""
    labels, _ = ndimage.label(ndimage.binary_opening(steady.numpy(), np.ones((3, 3)), border_value=1))
    large = np.bincount(labels.ravel()) > 0.08 * labels.size
    return torch.from_numpy(large[labels] & (labels > 0))


def _colour_density(scene: Tensor, steady: Tensor, cell: int) -> Tensor:
    """Return rows x columns x colours: how many steady pixels near each square have about that colour."""
    counts = np.zeros((*(side // cell + 1 for side in steady.shape), LEVELS**3), np.float32)
    rows, columns = steady.nonzero().T.numpy()
    np.add.at(counts, (rows // cell, columns // cell, colour_numbers(scene[None])[0, 0][steady].numpy()), 1)
    by_channel = counts.reshape(*counts.shape[:2], *[LEVELS] * 3)
    alike = ndimage.gaussian_filter(by_channel, (0.7, 0.7, 0.5, 0.5, 0.5))
    return torch.from_numpy(alike + 0.2 * ndimage.gaussian_filter(alike, (2, 2, 0, 0, 0))).flatten(2)
