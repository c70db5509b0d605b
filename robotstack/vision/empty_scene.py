"""This module finds the scene without the robot and the objects. Frames are uint8, channels last."""

import numpy as np
import torch
from scipy import ndimage
from torch import Tensor
from torch.nn import functional

from robotstack.vision.images import box_blur, box_sum, chroma, dilate, enlarge, to_image

LEVELS = 16
_VARIED_FRAMES = 80
_LEAST_TOLERANCE = 0.06  # above JPEG's ringing
_CLEARLY = 3  # times as common as the median colour, which is otherwise the safer guess
_UNSTEADY_WEIGHT = 0.1  # in those counts, since such a pixel may be a parked arm
_SURFACE = 0.15  # of the frame; a colour that fills more is no arm, even if arms cross all of it
_SMALL_THING = 0.02  # of the frame
_CLIPPED = 0.96
_SHADE = 0.9  # the logarithm of the most by which a shadow dims a surface
_TINT_STEP = 0.05  # of the logarithm of the ratio between two channels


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
    furniture, surface = find_furniture(median), has_surface_tint(median, median)
    rows, columns = (~steady).nonzero().T
    seen, usual = images[:, :, rows, columns], median[None, :, rows, columns]  # frames x 3 x pixels
    squares = rows // cell, columns // cell
    common, usually = density[*squares, colour_numbers(seen)], density[*squares, colour_numbers(usual)]
    # A colour must show in a few frames, so that one odd frame decides nothing.
    few = 1 + len(seen) // 20
    # An arm that hardly leaves its place makes its own colour common there.
    bare = has_surface_tint(seen.transpose(0, 1), median)[:, None]
    uncovered = torch.zeros_like(steady)
    uncovered[rows, columns] = bare.sum(0)[0] > few
    common = torch.where(uncovered[rows, columns], bare * density.max(), common)
    best = common.topk(few, 0).values[-1]
    chosen = torch.where(common >= 0.7 * best, seen, torch.nan).nanmedian(0).values
    corrected = torch.zeros_like(steady)
    differs = ((chosen - usual[0]).abs() > tolerance).any(0)
    corrected[rows, columns] = ((best > _CLEARLY * usually[0]) & differs)[0]
    corrected = ((corrected & (_colour_shares(median) < _SURFACE)) | uncovered) & ~furniture & ~surface
    # Pixels were judged one by one, which leaves specks.
    corrected = torch.from_numpy(ndimage.binary_opening(corrected.numpy(), np.ones((2, 2))))
    median[:, corrected] = chosen[:, corrected[rows, columns]]
    smoothed = torch.from_numpy(ndimage.median_filter(median.numpy(), (1, 5, 5)))
    scene = torch.where((dilate(corrected[None].float(), 1) > 0) & ~steady, smoothed, median)
    return _without_coloured_things(scene, steady, furniture | has_surface_tint(scene, scene))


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


def find_table(scene: Tensor, worked: Tensor) -> Tensor:
    """Mark the surface that much of the mask `worked` lies on, or everything if there is no such surface."""
    bare = bare_table(scene, worked)
    # The robot's bases and whatever else stands on it leave holes and bays.
    spans = [(bare.cumsum(axis) > 0) & (bare.flip(axis).cumsum(axis).flip(axis) > 0) for axis in (1, 2)]
    table = spans[0] | spans[1]
    return table | (3 * (table & worked).sum() < worked.sum())


def bare_table(scene: Tensor, worked: Tensor) -> Tensor:
    """Mark the region of about one colour that overlaps the mask `worked` most."""
    if not worked.any():
        return ~worked
    logarithms, regions = (scene + 0.05).log(), []
    for colour in logarithms[:, worked[0]].T[:: 1 + int(worked.sum()) // 30]:
        gaps = logarithms - colour[:, None, None]
        alike = ((gaps - gaps.mean(0)).abs().amax(0) < _TINT_STEP) & (gaps.mean(0).abs() < 0.7 * _SHADE)
        labels, _ = ndimage.label(ndimage.binary_opening(alike.numpy(), np.ones((5, 5))))
        overlaps = np.bincount(labels[worked[0].numpy()], minlength=2)[1:]
        regions.append((overlaps.max(), labels == overlaps.argmax() + 1))
    return torch.from_numpy(max(regions, key=lambda region: region[0])[1])[None]


def has_surface_tint(pixels: Tensor, scene: Tensor) -> Tensor:
    """Mark those of a coloured surface, such as a wooden table, whatever its grain and the shadows on it.

    The channels are the first axis of both.
    """

    def tints(colours: Tensor) -> tuple[Tensor, ...]:
        red, green, blue = (colours + 0.05).log()
        return tuple(((each - green) / _TINT_STEP).round().long().clamp(-40, 40) + 40 for each in (red, blue))

    coloured = (chroma(scene) > _LEAST_TOLERANCE).float()
    counts = torch.zeros(81, 81).index_put_(tints(scene), coloured, accumulate=True)
    common = box_sum(counts, 1) >= _SURFACE * coloured.numel()
    return common[tints(pixels)] & (chroma(pixels) > _LEAST_TOLERANCE)


def _without_coloured_things(scene: Tensor, steady: Tensor, lasting: Tensor) -> Tensor:
    """Paint out the ghosts of objects that barely move, whose middles no frame may ever uncover.

    A ghost is small, more colourful than the surface around it, and unsteady in part. What is
    `lasting` is none.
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
    likely &= np.bincount(labels.ravel(), lasting.numpy().ravel()) < areas / 3
    ghosts = likely[labels] & (labels > 0) & ~lasting.numpy()
    known = ~ndimage.binary_dilation(ghosts, iterations=1 + max(size) // 160)
    blurred = ndimage.gaussian_filter(
        np.vstack([scene.numpy() * known, known[None]]), max(size) / 40, axes=(1, 2)
    )
    return torch.where(torch.from_numpy(known), scene, torch.from_numpy(blurred[:3] / (blurred[3] + 1e-12)))


def add_resting_robot(scene: Tensor, starts: Tensor, objects: Tensor) -> Tensor:
    """Return the scene, with whatever nearly all of these first frames agree on, but for `objects`."""
    images = at_exposure_of(scene, to_image(starts[:_VARIED_FRAMES]))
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


def evenly_exposed(image: Tensor, scene: Tensor, gain: Tensor) -> Tensor:
    """Undo an exposure. A pixel that it clipped may have been as bright as the scene's."""
    even = image / gain
    return torch.where(image > _CLIPPED, even.maximum(scene), even)


def at_exposure_of(scene: Tensor, images: Tensor) -> Tensor:
    return torch.stack([evenly_exposed(image, scene, exposure(image, scene)) for image in images])


def noise_tolerance(images: Tensor, scene: Tensor) -> float:
    """Return the difference from the scene that noise seldom exceeds, in any channel."""
    differences = (images[:: max(1, len(images) // 16)] - scene).abs().amax(1).median(0).values
    return max(_LEAST_TOLERANCE, 3 * float(differences.flatten()[::3].quantile(0.6)))


def foreground_masks(images: Tensor, scene: Tensor, tolerance: float) -> Tensor:
    """Return batch x 1 x height x width: 1 where an image differs from the scene, less specks and holes."""
    differs = (images - scene).abs().amax(1, keepdim=True) > tolerance
    # A grey arm may be as bright as a wooden table.
    differs = (differs | (_tint_gap(images, scene) > _tint_tolerance(tolerance))).float()
    padded = functional.pad(differs, (1, 1, 1, 1), mode="replicate")
    rows = padded[..., :-2, :] + padded[..., 1:-1, :] + padded[..., 2:, :]
    neighbours = rows[..., :-2] + rows[..., 1:-1] + rows[..., 2:] - differs
    return (neighbours + 3 * differs >= 6).float()


def only_light_differs(images: Tensor, scene: Tensor, tolerance: float) -> Tensor:
    """Mark what may be a shadow or glare on a coloured surface. On a grey one, an arm looks the same."""
    ratio = (images.mean(1, keepdim=True) + 0.02) / (scene.mean(-3, keepdim=True) + 0.02)
    same_tint = _tint_gap(images, scene) < ratio.clamp(max=1) * _tint_tolerance(tolerance)
    return same_tint & (ratio.log().abs() < _SHADE) & (chroma(scene) > _LEAST_TOLERANCE).unsqueeze(-3)


def _tint_gap(images: Tensor, scene: Tensor) -> Tensor:
    """Return the difference that no change of brightness explains, or 0 where the scene is grey."""
    brighter = images.sum(1, keepdim=True) / (scene.sum(-3, keepdim=True) + 1e-3)
    gap = (images - brighter * scene).abs().amax(1, keepdim=True)
    return gap * (chroma(scene) > _LEAST_TOLERANCE).unsqueeze(-3)


def _tint_tolerance(tolerance: float) -> float:
    """Noise and misalignment change a pixel's brightness far more than its tint."""
    return max(0.04, tolerance / 4)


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
