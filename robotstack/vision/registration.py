"""This module finds how a camera has moved, from the edges of the scene.

Brightness would not do, since the table and the light may have changed too. The outlines of the table and of
fixtures stay where they are, so each edge counts by its direction, and hardly by its contrast or its sign.

A motion is 8 numbers: a homography, to first order. It says where each point of the reference view lies in a
frame. Points are measured from the image's centre, in halves of its longer side.
"""

import math
from collections.abc import Callable
from itertools import product
from typing import NamedTuple

import torch
from torch import Tensor
from torch.nn import functional

from robotstack.core.robot import ImageSize
from robotstack.vision.images import box_blur, known_true

MAX_DISTANCE = 0.15
"""The farthest that a view is moved back, as a share of its longer side. Past it, parallax misleads."""
MIN_MATCH = 0.33
"""The share of the reference view's edges that must be found again."""

_FAINT_EDGE = 0.05  # the change of brightness a pixel at which an edge counts half
_CELL = 3  # pixels; each square of this side gives at most one landmark
_MAX_LANDMARKS = 400
_MIN_LANDMARKS = 20
_GUESSES = [
    *product((0, -3, 3), (1.0, 0.94, 1.06, 0.88, 1.13)),
    (-6, 1.0),
    (6, 1.0),
]  # degrees of roll, and zoom
_SEARCH_RADII = (4, 2)  # pixels to each side of a landmark, in successive rounds
_TOLERATED = (0.6, 0.25)  # of that radius: the miss at which a landmark counts half, in each round's fits
_STIFFNESS = (0.01, 0.01, 0.1, 0.1, 0.1, 0.1, 0.2, 0.2)  # this holds what no edge decides
_TABLE_SAY = 50  # how much more a landmark on the table's outline counts than another
_CLEAR_GAIN = 1.08  # how much better than no motion a motion must fit

_Complex = tuple[Tensor, Tensor]
"""These are the real and the imaginary part, since ONNX has no complex numbers."""


class Alignment(NamedTuple):
    motion: Tensor
    """All zero if the camera is where it was."""
    match: Tensor
    """How well the edges then agree: about 1 in the reference view, and 0 in an unrelated one."""
    distance: Tensor
    """How far the view has moved on average, as a share of the image's longer side."""

    @property
    def failed(self) -> Tensor:
        return (self.match < MIN_MATCH) | (self.distance > MAX_DISTANCE)


def edge_field(images: Tensor) -> Tensor:
    """Return batch x 2 x height x width: each pixel's edge as a vector shorter than 1, at twice its angle.

    Doubling the angle makes an edge from dark to light equal one from light to dark.
    """
    padded = functional.pad(images, (1, 1, 1, 1), mode="replicate")
    across, down = padded[..., 2:] - padded[..., :-2], padded[..., 2:, :] - padded[..., :-2, :]
    dx = (across[..., :-2, :] + 2 * across[..., 1:-1, :] + across[..., 2:, :]) / 8
    dy = (down[..., :-2] + 2 * down[..., 1:-1] + down[..., 2:]) / 8
    cosine, sine = (dx * dx - dy * dy).mean(1), (2 * dx * dy).mean(1)
    contrast = (cosine * cosine + sine * sine).clamp(min=1e-12).sqrt().sqrt()
    return torch.stack([cosine, sine], 1) / (contrast * (contrast + _FAINT_EDGE))[:, None]


def sample(image: Tensor, points: Tensor) -> Tensor:
    """Return channels x A x B: the image at points of A x B x 2. Beyond its edge, the edge goes on."""
    grid = points * _to_grid((image.shape[1], image.shape[2]))
    return functional.grid_sample(image[None], grid[None], padding_mode="border", align_corners=False)[0]


def moved(points: Tensor, motion: Tensor) -> Tensor:
    """Return where the reference view's points lie in a frame."""
    x, y = points.unbind(-1)
    right, down, xx, xy, yx, yy, pan, tilt = motion.unbind()
    stretch = 1 + pan * x + tilt * y
    return torch.stack([(stretch + xx) * x + xy * y + right, (stretch + yy) * y + yx * x + down], -1)


def inverse(motion: Tensor) -> Tensor:
    """Return the motion that undoes this one, exactly but for its pan and tilt."""
    right, down, xx, xy, yx, yy, pan, tilt = motion.unbind()
    linear = torch.stack([1 + yy, -xy, -yx, 1 + xx]).view(2, 2) / ((1 + xx) * (1 + yy) - xy * yx)
    slide = -(linear @ torch.stack([right, down])[:, None])
    return torch.cat([slide.flatten(), (linear - torch.eye(2)).flatten(), -torch.stack([pan, tilt])])


def pixel_centres(size: ImageSize) -> tuple[Tensor, Tensor]:
    """Return each column's x, and each row's y."""
    y, x = ((2 * torch.arange(side) + 1 - side) / max(size) for side in size)
    return x, y


def warp(image: Tensor, motion: Tensor, beyond: Tensor | None = None) -> Tensor:
    """Return the image as the reference view would show it. `beyond` fills in what the image lacks."""
    if known_true((motion == 0).all()):
        return image
    size = (image.shape[1], image.shape[2])
    x, y = pixel_centres(size)
    # Along a column a motion is quadratic in y, so one small product moves every pixel.
    top, middle, bottom = (moved(torch.stack([x, 0 * x + row], 1), motion) for row in (-1, 0, 1))
    terms = torch.stack([middle, (bottom - top) / 2, (bottom + top) / 2 - middle]) * _to_grid(size)
    grid = (torch.stack([1 + 0 * y, y, y * y], 1) @ terms.flatten(1)).view(1, *size, 2)
    warped = functional.grid_sample(image[None], grid, padding_mode="border", align_corners=False)[0]
    if beyond is None:
        return warped
    return torch.where(grid[..., 0].abs().maximum(grid[..., 1].abs()) <= 1, warped, beyond)


def _to_grid(size: ImageSize) -> Tensor:
    """Return the factors from points to the coordinates that `grid_sample` takes."""
    return torch.tensor([max(size) / size[1], max(size) / size[0]])


class Registration:
    """`edges` is the reference view's edge field. In a mean over many frames, whatever moves fades out."""

    def __init__(self, edges: Tensor, table: Tensor | None = None) -> None:
        """`table` is a mask. A motion fits one plane alone, and the objects lie on that one."""
        self._size = (edges.shape[1], edges.shape[2])
        self._pixel = 2 / max(self._size)
        table = torch.ones(1, *self._size) if table is None else table.float()
        along = (edge_field(box_blur(table[None], 1))[0] * functional.normalize(edges, dim=0)).sum(0, True)
        outline = (along > 0.5).float()  # edges that only meet the table's are left out
        self._points, self._directions, self._weights = _landmarks(edges, outline)
        angles = torch.atan2(self._directions[:, 1], self._directions[:, 0]) / 2
        self._normals = torch.stack([angles.cos(), angles.sin()], 1)
        if len(self._points) < _MIN_LANDMARKS:
            return
        self._say = 1 + _TABLE_SAY * sample(outline, self._points[None])[0, 0]
        offsets, _ = self._nearest_edges(edges, self._points, 1)
        self._points = self._points + offsets[:, None] * self._normals
        # How far each number of a motion carries each landmark across its edge.
        steps = [moved(self._points, unit) - self._points for unit in torch.eye(8)]
        self._jacobian = (torch.stack(steps, 2) * self._normals[..., None]).sum(1)
        self._stiffness = torch.tensor(_STIFFNESS).diag()
        self._best_fit = self._fit(edges, torch.zeros(8))
        self._guesses = torch.stack([_similarity(math.radians(roll), zoom) for roll, zoom in _GUESSES])
        # In pixels of half the working size. Padding by as many keeps the correlation from wrapping round.
        reach = math.ceil(1.25 * MAX_DISTANCE * max(self._size) / 2)
        self._slides = torch.arange(-reach, reach + 1.0)
        sides = [side // 2 for side in self._size]
        self._forward = [_fourier_matrix(-torch.arange(side), side + reach) for side in sides]
        self._backward = [_fourier_matrix(self._slides, side + reach) for side in sides]
        sharpened = edges * edges.norm(dim=0)
        views = torch.stack([warp(sharpened, inverse(guess), torch.zeros(())) for guess in self._guesses])
        real, imaginary = self._spectrum(views / views.flatten(1).norm(dim=1)[:, None, None, None])
        self._spectra = real, -imaginary

    def align(self, image: Tensor) -> Alignment:
        """`image` has the working size. A view with no edges to go by is taken to be where it was."""
        return self.align_edges(edge_field(image[None])[0])

    def align_edges(self, edges: Tensor) -> Alignment:
        still, zero = torch.zeros(8), torch.zeros(())
        if len(self._points) < _MIN_LANDMARKS:
            return Alignment(still, zero + 1, zero)
        unmoved = self._fit(edges, still) / self._best_fit
        if known_true(_CLEAR_GAIN * unmoved > 1):  # no motion could fit clearly better
            return Alignment(still, unmoved, zero)
        motion = self._refine(edges, self._search(edges))
        match = self._fit(edges, motion) / self._best_fit
        stays = _CLEAR_GAIN * unmoved > match.clamp(max=1)
        motion = torch.where(stays, still, motion)
        distance = (moved(self._points, motion) - self._points).square().sum(1).sqrt().mean() / 2
        return Alignment(motion, torch.where(stays, unmoved, match), distance)

    def _spectrum(self, fields: Tensor) -> _Complex:
        halved, (rows, columns) = functional.avg_pool2d(fields, 2), self._forward
        across = _times(torch.matmul, (halved[:, 0], halved[:, 1]), columns)
        return _times(torch.matmul, (rows[0].T, rows[1].T), across)

    def _search(self, edges: Tensor) -> Tensor:
        """Return the best of a few rolls and zooms, at the best of all translations, to within two pixels."""
        rows, columns = self._backward
        product = _times(torch.mul, self._spectrum(edges[None]), self._spectra)
        across = _times(torch.matmul, product, (columns[0].T, columns[1].T))
        scores = rows[0] @ across[0] - rows[1] @ across[1]  # guesses x slides down x slides to the right
        best, count = scores.flatten().argmax()[None], len(self._slides)
        slide = self._slides[torch.cat([best % count, best // count % count])] * 2 * self._pixel
        return self._guesses[best // count**2][0] + functional.pad(slide, (0, 6))

    def _refine(self, edges: Tensor, start: Tensor) -> Tensor:
        """Refine a motion by robust least squares on each landmark's distance from its nearest edge."""
        change = torch.zeros(8, 1)
        for radius in _SEARCH_RADII:
            offsets, strengths = self._nearest_edges(edges, moved(self._points, start + change[:, 0]), radius)
            wanted = offsets[:, None] + self._jacobian @ change
            weights = (self._weights * self._say * strengths)[:, None]
            for share in _TOLERATED:
                misses = (wanted - self._jacobian @ change) / (self._pixel * radius * share)
                weighted = (self._jacobian * (weights / (1 + misses * misses))).T
                change = _solve(weighted @ self._jacobian + self._stiffness, weighted @ wanted)
        return start + change[:, 0]

    def _nearest_edges(self, edges: Tensor, points: Tensor, radius: int) -> tuple[Tensor, Tensor]:
        """Return how far along its normal each landmark's edge lies, in sub-pixels, and its strength."""
        steps = torch.arange(-radius - 1.0, radius + 2)
        along_normals = points[:, None] + self._normals[:, None] * steps[:, None] * self._pixel
        found = self._agreement(edges, along_normals)
        nearness = 1 - 0.3 * (steps[1:-1] / radius).square()
        best = (found[:, 1:-1] * nearness).argmax(1, keepdim=True)
        before, peak, after = found.gather(1, best + torch.arange(3)).unbind(1)
        fraction = ((after - before) / (2 * (2 * peak - before - after).clamp(min=1e-3))).clamp(-0.5, 0.5)
        return (best[:, 0] - radius + fraction) * self._pixel, peak.clamp(min=0)

    def _agreement(self, edges: Tensor, points: Tensor) -> Tensor:
        """Return how strong an edge of its landmark's direction is at points of landmarks x samples x 2."""
        return (sample(edges, points) * self._directions.T[..., None]).sum(0)

    def _fit(self, edges: Tensor, motion: Tensor) -> Tensor:
        return (self._agreement(edges, moved(self._points, motion)[:, None])[:, 0] * self._weights).sum()


def _fourier_matrix(places: Tensor, period: int) -> _Complex:
    """Return places x frequencies. At this size a product is as quick as an FFT, and it can be exported."""
    angles = places[:, None] * torch.arange(period) * (2 * math.pi / period)
    return angles.cos(), angles.sin()


def _times(multiply: Callable[[Tensor, Tensor], Tensor], one: _Complex, other: _Complex) -> _Complex:
    (a, b), (c, d) = one, other
    return multiply(a, c) - multiply(b, d), multiply(a, d) + multiply(b, c)


def _solve(matrix: Tensor, column: Tensor) -> Tensor:
    """Solve a positive definite system. ONNX has no solver, so an export spells out the elimination."""
    if not torch.compiler.is_exporting():
        return torch.linalg.solve(matrix, column)
    system = torch.cat([matrix, column], 1)
    for row, unit in enumerate(torch.eye(len(matrix))):
        system = system - (system[:, row] - unit)[:, None] * (system[row] / system[row, row])
    return system[:, -1:]


def _landmarks(edges: Tensor, favoured: Tensor) -> tuple[Tensor, Tensor, Tensor]:
    """Return points spread along the clearest edges, with their doubled directions and their weights."""
    strength = edges.norm(dim=0)
    ridges = torch.where(strength > 0.85 * functional.max_pool2d(strength[None], 3, 1, 1)[0], strength, 0)
    best, places = functional.max_pool2d(ridges[None], _CELL, ceil_mode=True, return_indices=True)
    best, places = best[best > 0.25], places[best > 0.25]
    order = (best + favoured.flatten()[places]).argsort(descending=True, stable=True)
    places = places[order[:_MAX_LANDMARKS]]
    vectors = edges.flatten(1).T[places]
    x, y = pixel_centres((edges.shape[1], edges.shape[2]))
    points = torch.stack([x[places % len(x)], y[places // len(x)]], 1)
    return points, functional.normalize(vectors), vectors.square().sum(1)


def _similarity(roll: float, zoom: float) -> Tensor:
    along, across = zoom * math.cos(roll) - 1, zoom * math.sin(roll)
    return torch.tensor([0, 0, along, -across, across, along, 0, 0])
