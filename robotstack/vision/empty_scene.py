"""This module finds the scene without the robot and the objects. Frames are uint8, channels last."""

import numpy as np
import torch
from scipy import ndimage
from torch import Tensor
from torch.nn import functional

from robotstack.vision.images import box_blur, chroma, dilate, enlarge, to_image

LEVELS = 16
_VARIED_FRAMES = 80
_LEAST_TOLERANCE = 0.06  # above JPEG's ringing
_CLEARLY = 3  # times as common as the median colour, which is otherwise the safer guess
_UNSTEADY_WEIGHT = 0.1  # in those counts, since such a pixel may be a parked arm
_SURFACE = 0.15  # of the frame; a colour that fills more is no arm, even if arms cross all of it
_SMALL_THING = 0.02  # of the frame


def estimate_empty_scene(frames: Tensor) -> Tensor:
    """Return the median over time, except where something stood for most of it.

    An arm that hovers, or an object that lies in about the same place, covers some pixels in most frames. Of
    the colours seen at such a pixel, the table's is the one that is common in the scene around it.
    """
    images = to_image(frames[_most_varied(frames, _VARIED_FRAMES)])
    median = images[::2].median(0).values
    for image in images:
        image /= exposure(image, median)
    median = images.median(0).values
    tolerance = noise_tolerance(images, median)
    agreeing = torch.stack([(image - median).abs().amax(0) < tolerance for image in images])
    steady = agreeing.sum(0) > 0.95 * len(images)
    cell = max(1, max(steady.shape) // 16)  # the side of the squares in which colours are counted, in pixels
    density = _colour_density(median, steady, cell)
    furniture = find_furniture(median)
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
    corrected &= (_colour_shares(median) < _SURFACE) & ~furniture
    # Pixels were judged one by one, which leaves specks.
    corrected = torch.from_numpy(ndimage.binary_opening(corrected.numpy(), np.ones((2, 2))))
    median[:, corrected] = chosen[:, corrected[rows, columns]]
    smoothed = torch.from_numpy(ndimage.median_filter(median.numpy(), (1, 5, 5)))
    scene = torch.where((dilate(corrected[None].float(), 1) > 0) & ~steady, smoothed, median)
    return _without_coloured_things(scene, steady, furniture)


def find_furniture(image: Tensor) -> Tensor:
    """Mark the groups of vivid things that reach the frame's edge, but for a vivid table.

    Daylight, parallax and passers-by change them between episodes, so they would pass for a task's objects.
    """
    vivid = (chroma(image) > (0.4 * image.amax(0)).clamp(min=0.12)).numpy()
    labels, _ = ndimage.label(ndimage.maximum_filter(vivid, 3 + 2 * (max(image.shape) // 100)))
    found = np.zeros(labels.max() + 1, bool)
    found[labels[[0, -1]]] = found[labels[:, [0, -1]]] = True
    found &= np.bincount(labels.ravel(), vivid.ravel()) < _SURFACE * labels.size
    return torch.from_numpy(found[labels] & (labels > 0))


def _without_coloured_things(scene: Tensor, steady: Tensor, furniture: Tensor) -> Tensor:
    """Paint out the ghosts of objects that barely move, whose middles no frame may ever uncover.

    A ghost is small, more colourful than the surface around it, and unsteady in part.
    """
    size = (scene.shape[1], scene.shape[2])
    cells = functional.adaptive_avg_pool2d(
        chroma(scene)[None], (max(1, size[0] * 40 // max(size)), max(1, size[1] * 40 // max(size)))
    )
    around = torch.from_numpy(ndimage.median_filter(cells.numpy(), (1, 9, 9), mode="nearest"))
    tint = (chroma(scene) - enlarge(around[None], size)[0, 0]).numpy()
    labels, _ = ndimage.label(tint > _LEAST_TOLERANCE)
    areas, unsteady, clear = (
        np.bincount(labels.ravel(), np.ravel(weights))
        for weights in (labels > 0, ~steady.numpy(), tint > 1.5 * _LEAST_TOLERANCE)
    )
    likely = (areas < _SMALL_THING * labels.size) & (unsteady > areas / 4) & (clear > 0)
    ghosts = likely[labels] & (labels > 0) & ~furniture.numpy()
    known = ~ndimage.binary_dilation(ghosts, iterations=1 + max(size) // 160)
    blurred = ndimage.gaussian_filter(
        np.vstack([scene.numpy() * known, known[None]]), max(size) / 40, axes=(1, 2)
    )
    return torch.where(torch.from_numpy(known), scene, torch.from_numpy(blurred[:3] / (blurred[3] + 1e-12)))


def add_resting_robot(scene: Tensor, starts: Tensor, objects: Tensor) -> Tensor:
    """Return the scene, with whatever nearly all of these first frames agree on, but for `objects`."""
    images = torch.stack([image / exposure(image, scene) for image in to_image(starts[:_VARIED_FRAMES])])
    median = images.median(0).values
    agreeing = (images - median).abs().amax(1) < 2 * noise_tolerance(images, median)
    ghosts = dilate((objects & (chroma(median) > chroma(scene) + _LEAST_TOLERANCE)).float(), 2) > 0
    return torch.where((agreeing.float().mean(0) > 0.85) & ~ghosts, median, scene)


def colour_numbers(images: Tensor) -> Tensor:
    """Return each pixel's place in a table of LEVELS ** 3 colours. The second axis holds the channels."""
    red, green, blue = (images * LEVELS).int().clamp(0, LEVELS - 1).split(1, 1)
    return (red * LEVELS + green) * LEVELS + blue


def exposure(image: Tensor, scene: Tensor) -> Tensor:
    """Return 3 x 1 x 1: how much brighter than the scene's automatic exposure has left each channel."""
    step = max(1, max(image.shape) // 32)
    ours, theirs = image[:, ::step, ::step].flatten(1), scene[:, ::step, ::step].flatten(1)
    ratios, order = (ours / theirs.clamp(min=0.1)).sort(1)
    # This is the median over the pixels that are neither black nor clipped, in operations that export.
    counted = ((theirs > 0.1) & (theirs < 0.95)).float().gather(1, order).cumsum(1)
    middle = (counted < counted[:, -1:] / 2).sum(1, keepdim=True)
    return torch.where(counted[:, -1:] > 0, ratios.gather(1, middle), 1).clamp(0.4, 2.5)[..., None]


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


def _colour_shares(scene: Tensor) -> Tensor:
    """Return, for each pixel, the share of the scene that has about its colour."""
    numbers = colour_numbers(scene[None])[0, 0]
    shares = (numbers.flatten().bincount(minlength=LEVELS**3) / numbers.numel()).view(*[LEVELS] * 3)
    return torch.from_numpy(ndimage.convolve(shares.numpy(), np.ones((3, 3, 3)), mode="constant")).flatten()[
        numbers
    ]


def _colour_density(scene: Tensor, steady: Tensor, cell: int) -> Tensor:
    """Return rows x columns x colours: how many pixels near each square have about that colour."""
    counts = np.zeros((*(side // cell + 1 for side in steady.shape), LEVELS**3), np.float32)
    rows, columns = np.indices(steady.shape) // cell
    weights = np.where(steady.numpy(), 1, _UNSTEADY_WEIGHT)
    np.add.at(counts, (rows, columns, colour_numbers(scene[None])[0, 0].numpy()), weights)
    by_channel = counts.reshape(*counts.shape[:2], *[LEVELS] * 3)
    alike = ndimage.gaussian_filter(by_channel, (0.7, 0.7, 0.5, 0.5, 0.5))
    return torch.from_numpy(alike + ndimage.gaussian_filter(alike, (2, 2, 0, 0, 0))).flatten(2)
