"""This module finds how a camera has moved, from the edges of the scene.

Brightness would not do, since the table and the light may have changed too. The outlines of the table and of
fixtures stay where they are, so each edge counts by its direction, and hardly by its contrast or its sign.

A motion is 8 numbers: a homography, to first order. It says where each point of the reference view lies in a
frame. Points are measured from the image's centre, in halves of its longer side.
"""

import math
from dataclasses import dataclass
from functools import lru_cache
from itertools import product

import numpy as np
import torch
from torch import Tensor
from torch.nn import functional

from robotstack.core.robot import ImageSize

MAX_DISTANCE = 0.15
"""The farthest that a view is moved back, as a share of its longer side. Past it, parallax misleads."""
MIN_MATCH = 0.33
"""The share of the reference view's edges that must be found again."""

_FAINT_EDGE = 0.05  # the change of brightness a pixel at which an edge counts half
_CELL = 3  # pixels; each square of this side gives at most one landmark
_MAX_LANDMARKS = 400
_MIN_LANDMARKS = 20
_GUESSES = [*product((0, -3, 3), (1.0, 0.96, 1.04)), (-6, 1.0), (6, 1.0)]  # degrees of roll, and zoom
_SEARCH_RADII = (4, 2, 2)  # pixels to each side of a landmark, in successive rounds
# This holds what no edge decides.
_STIFFNESS = np.diag(np.array([0.01, 0.01, 0.1, 0.1, 0.1, 0.1, 0.2, 0.2], np.float32))
_CLEAR_GAIN = 1.08  # how much better than no motion a motion must fit


@dataclass(frozen=True)
class Alignment:
    motion: Tensor | None
    """None if the camera is where it was."""
    match: float
    """How well the edges then agree: about 1 in the reference view, and 0 in an unrelated one."""
    distance: float = 0.0
    """How far the view has moved on average, as a share of the image's longer side."""

    @property
    def failed(self) -> bool:
        return self.match < MIN_MATCH or self.distance > MAX_DISTANCE


def edge_field(images: Tensor) -> Tensor:
    """Return batch x 2 x height x width: each pixel's edge as a vector shorter than 1, at twice its angle.

    Doubling the angle makes an edge from dark to light equal one from light to dark.
    """
    padded = functional.pad(images, (1, 1, 1, 1), mode="replicate")
    across, down = padded[..., 2:] - padded[..., :-2], padded[..., 2:, :] - padded[..., :-2, :]
    dx = (across[..., :-2, :] + 2 * across[..., 1:-1, :] + across[..., 2:, :]) / 8
    dy = (down[..., :-2] + 2 * down[..., 1:-1] + down[..., 2:]) / 8
    cosine, sine = (dx * dx - dy * dy).mean(1), (2 * dx * dy).mean(1)
    contrast = (cosine * cosine + sine * sine + 1e-12).sqrt().sqrt()
    return torch.stack([cosine, sine], 1) / (contrast * (contrast + _FAINT_EDGE))[:, None]


def sample(image: Tensor, points: Tensor) -> Tensor:
    """Return channels x A x B: the image at points of A x B x 2. Beyond its edge, the edge goes on."""
    height, width = image.shape[1:]
    grid = points * torch.tensor([max(height, width) / width, max(height, width) / height])
    return functional.grid_sample(image[None], grid[None], padding_mode="border", align_corners=False)[0]


def moved(points: Tensor, motion: Tensor) -> Tensor:
    """Return where the reference view's points lie in a frame."""
    x, y = points.unbind(-1)
    right, down, xx, xy, yx, yy, pan, tilt = motion.tolist()
    stretch = 1 + pan * x + tilt * y
    return torch.stack([(stretch + xx) * x + xy * y + right, (stretch + yy) * y + yx * x + down], -1)


@lru_cache(16)
def pixel_centres(size: ImageSize) -> Tensor:
    """Return height x width x 2, as x and y."""
    rows, columns = ((2 * torch.arange(side) + 1 - side) / max(size) for side in size)
    return torch.stack(torch.meshgrid(columns, rows, indexing="xy"), -1)


def warp(image: Tensor, motion: Tensor) -> tuple[Tensor, Tensor]:
    """Return the image as the reference view would show it, and which of those pixels it covers."""
    height, width = size = (image.shape[1], image.shape[2])
    points = moved(pixel_centres(size), motion)
    covered = (points[..., 0].abs() <= width / max(size)) & (points[..., 1].abs() <= height / max(size))
    return sample(image, points), covered


class Registration:
    """`edges` is the reference view's edge field. In a mean over many frames, whatever moves fades out."""

    def __init__(self, edges: Tensor) -> None:
        self._size = (edges.shape[1], edges.shape[2])
        self._pixel = 2 / max(self._size)
        self._points, self._directions, self._weights = _landmarks(edges)
        angles = torch.atan2(self._directions[:, 1], self._directions[:, 0]) / 2
        self._normals = torch.stack([angles.cos(), angles.sin()], 1)
        if len(self._points) < _MIN_LANDMARKS:
            return
        offsets, _ = self._nearest_edges(edges, self._points, 1)
        self._points = self._points + offsets[:, None] * self._normals
        # How far each number of a motion carries each landmark across its edge.
        steps = [moved(self._points, unit) - self._points for unit in torch.eye(8)]
        self._jacobian = (torch.stack(steps, 2) * self._normals[..., None]).sum(1).numpy()
        self._best_fit = self._fit(edges, torch.zeros(8))
        self._guesses = torch.stack([_similarity(math.radians(roll), zoom) for roll, zoom in _GUESSES])
        # Padding keeps the correlation from wrapping round, and a multiple of 16 keeps the FFT quick.
        self._padded = [16 * math.ceil(side * 0.6 / 16) for side in self._size]
        sharpened = edges * edges.norm(dim=0)
        views = torch.stack([warp(sharpened, -guess)[0] for guess in self._guesses])
        self._spectra = self._spectrum(views).conj().resolve_conj()

    def align(self, image: Tensor) -> Alignment:
        """`image` has the working size. A view with no edges to go by is taken to be where it was."""
        if len(self._points) < _MIN_LANDMARKS:
            return Alignment(None, 1.0)
        edges = edge_field(image[None])[0]
        unmoved = self._fit(edges, torch.zeros(8)) / self._best_fit
        if _CLEAR_GAIN * unmoved > 1:  # no motion could fit clearly better
            return Alignment(None, unmoved)
        motion = self._refine(edges, self._search(edges))
        match = self._fit(edges, motion) / self._best_fit
        if match < _CLEAR_GAIN * unmoved:
            return Alignment(None, unmoved)
        distance = (moved(self._points, motion) - self._points).norm(dim=1).mean() / 2
        return Alignment(motion, match, float(distance))

    def _spectrum(self, fields: Tensor) -> Tensor:
        halved = functional.avg_pool2d(fields, 2)
        return torch.fft.fft2(torch.complex(halved[:, 0], halved[:, 1]), self._padded)

    def _search(self, edges: Tensor) -> Tensor:
        """Return the best of a few rolls and zooms, at the best of all translations, to within two pixels."""
        scores = torch.fft.ifft2(self._spectrum(edges[None]) * self._spectra).real
        rows, columns = self._padded
        guess, place = divmod(int(scores.numpy().argmax()), rows * columns)
        row, column = divmod(place, columns)
        shift = [(column + columns // 2) % columns - columns // 2, (row + rows // 2) % rows - rows // 2]
        motion = self._guesses[guess].clone()
        motion[:2] = torch.tensor(shift) * 2 * self._pixel
        return motion

    def _refine(self, edges: Tensor, start: Tensor) -> Tensor:
        """Refine a motion by robust least squares on each landmark's distance from its nearest edge."""
        change = np.zeros(8, np.float32)  # NumPy, whose small operations cost far less than torch's
        for radius in _SEARCH_RADII:
            points = moved(self._points, start + torch.from_numpy(change))
            offsets, strengths = self._nearest_edges(edges, points, radius)
            wanted, weights = offsets.numpy() + self._jacobian @ change, (self._weights * strengths).numpy()
            for _ in range(3):
                misses = (wanted - self._jacobian @ change) / (self._pixel * radius / 4)
                weighted = self._jacobian.T * (weights / (1 + misses**2))
                change = np.linalg.solve(weighted @ self._jacobian + _STIFFNESS, weighted @ wanted)
        return start + torch.from_numpy(change)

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

    def _fit(self, edges: Tensor, motion: Tensor) -> float:
        return float(self._agreement(edges, moved(self._points, motion)[:, None])[:, 0] @ self._weights)


def _landmarks(edges: Tensor) -> tuple[Tensor, Tensor, Tensor]:
    """Return points spread along the clearest edges, with their doubled directions and their weights."""
    strength = edges.norm(dim=0)
    ridges = torch.where(strength > 0.85 * functional.max_pool2d(strength[None], 3, 1, 1)[0], strength, 0)
    best, places = functional.max_pool2d(ridges[None], _CELL, ceil_mode=True, return_indices=True)
    best, order = best.flatten().sort(descending=True, stable=True)
    places = places.flatten()[order[best > 0.25][:_MAX_LANDMARKS]]
    vectors = edges.flatten(1).T[places]
    points = pixel_centres((edges.shape[1], edges.shape[2])).flatten(0, 1)[places]
    return points, functional.normalize(vectors), vectors.square().sum(1)


def _similarity(roll: float, zoom: float) -> Tensor:
    along, across = zoom * math.cos(roll) - 1, zoom * math.sin(roll)
    return torch.tensor([0, 0, along, -across, across, along, 0, 0])
