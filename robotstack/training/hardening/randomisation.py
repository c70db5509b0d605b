"""This module does domain randomisation on real frames: surfaces, clutter, light and sensor noise."""

import torch
from torch import Tensor
from torch.nn import functional

from robotstack.core.robot import ImageSize
from robotstack.vision.frame_sample import KnownScene
from robotstack.vision.images import box_blur, enlarge, working_size
from robotstack.vision.registration import warp
from robotstack.vision.textures import random_colours, random_shapes, random_textures, uniform

CROP = 48
"""The side of a training example, in pixels of the working size."""
_BANK = 768  # textures that are drawn once, and then recoloured and combined
_CLUTTER = 4  # things in a crop, at most
_NEARLY_BLACK = 0.08
_LARGEST_NUDGE = torch.tensor([0.08, 0.08, 0.04, 0.04, 0.02, 0.02])  # slides, zoom, roll, pan and tilt


class RandomScenery:
    """This draws surfaces and clutter of one size."""

    def __init__(self, size: ImageSize, photographs: Tensor, colours: Tensor | None = None) -> None:
        """Given the foreground's `colours`, count x 3, some clutter has them, so colour cannot decide."""
        self._size, self._colours = size, colours
        area = max(1, size[0] * size[1] / CROP**2)
        count = max(4, int(_BANK / area))
        self._textures = torch.cat([random_textures(count, size), *_patches(photographs, size, count)])
        self._clutter = torch.cat([self._draw_clutter(count // 4) for _ in range(8)])

    def textures(self, count: int) -> Tensor:
        recoloured = _any_of(self._textures, count).index_select(1, torch.randperm(3))
        return recoloured * uniform(0.6, 1.2, count, 1, 1, 1)

    def clutter(self, count: int) -> tuple[Tensor, Tensor]:
        """Return things on black, and their mask."""
        layers = _any_of(self._clutter, count)
        return layers[:, :3], layers[:, 3:]

    def _draw_clutter(self, count: int) -> Tensor:
        layer = torch.zeros(count, 4, *self._size)
        grains = [max(1, side // 2) for side in self._size]
        for _ in range(_CLUTTER if max(self._size) <= CROP else 2 * _CLUTTER):
            plain, alike = random_colours(count), torch.zeros(count, 1, 1, 1)
            if self._colours is not None:
                borrowed = _any_of(self._colours, count)[..., None, None] + uniform(-0.2, 0.2, count, 3, 1, 1)
                alike = sometimes(0.4, count)
                plain = torch.lerp(plain, borrowed.clamp(0, 1), alike)
            texture, plainness = self.textures(count), uniform(-1, 2, count, 1, 1, 1).clamp(0, 1)
            paint = torch.lerp(texture, plain, plainness.maximum(alike))
            grain = functional.interpolate(torch.randn(count, 1, *grains), self._size, mode="bilinear")
            printed = (3 * (grain - uniform(0, 2, count, 1, 1, 1))).clamp(0, 1)
            paint = torch.lerp(paint, self.textures(count), printed)
            any_size = random_shapes(count, self._size, 1.5, 16)
            object_size = random_shapes(count, self._size, 3, 9)
            shapes = torch.lerp(any_size, object_size, alike) * sometimes(0.6, count)
            layer = torch.lerp(layer, torch.cat([paint, torch.ones_like(shapes)], 1), shapes)
        return layer


def sometimes(chance: float, count: int) -> Tensor:
    """Return, for each image, a blending weight of 1 with this chance, and otherwise 0."""
    return torch.bernoulli(torch.full((count, 1, 1, 1), chance))


def relit(images: Tensor) -> Tensor:
    count = len(images)
    gain = 2 ** (uniform(-0.7, 0.5, count, 1, 1, 1) + uniform(-0.15, 0.15, count, 3, 1, 1))
    return images * gain ** sometimes(0.6, count)


def reshaded(images: Tensor) -> Tensor:
    """Mimic light from another side: faces that differ in brightness change by different fractions."""
    count = len(images)
    phases = images.mean(1, keepdim=True) * uniform(3, 14, count, 1, 1, 1) + uniform(0, 7, count, 1, 1, 1)
    return images * (1 + uniform(0, 0.25, count, 1, 1, 1) * phases.sin())


def with_sensor_noise(images: Tensor, chance: float = 0.5) -> Tensor:
    """Apply, with this chance each, another exposure, a little blur, and a sensor's noise."""
    count = len(images)
    changed = sometimes(chance, count)
    gain = 2 ** (changed * (uniform(-0.6, 0.5, count, 1, 1, 1) + uniform(-0.1, 0.1, count, 3, 1, 1)))
    images = images.clamp(0, 1)
    images = torch.lerp(images, images * images, changed * uniform(-0.5, 0.5, count, 1, 1, 1)) * gain
    blur = uniform(0, 0.3, count, 1, 1, 1) * sometimes(chance, count)
    for axis in (2, 3):
        images = torch.lerp(images, images.roll(1, axis) + images.roll(-1, axis) - images, blur / 2)
    noise = (torch.rand_like(images) - 0.5) * uniform(0, 0.12, count, 1, 1, 1) * sometimes(chance, count)
    return (images + noise).clamp(0, 1)


def crops(images: Tensor, which: Tensor, corners: Tensor, size: ImageSize) -> Tensor:
    """Cut a window from each of the chosen images. One that would reach past the edge is moved inside."""
    corners = corners.clamp(min=0).minimum(torch.tensor(images.shape[2:]) - torch.tensor(size))
    places = zip(which.tolist(), corners.tolist(), strict=True)
    windows = [images[n, :, top : top + size[0], left : left + size[1]] for n, (top, left) in places]
    return torch.stack(windows)


def _any_of(items: Tensor, count: int) -> Tensor:
    return items.index_select(0, torch.randint(len(items), (count,)))


def _patches(photographs: Tensor, size: ImageSize, count: int) -> list[Tensor]:
    """Return about so many pieces of the photographs, at three scales."""
    patches = []
    for scale in (1, 2, 4) if len(photographs) else ():
        for photograph in _any_of(photographs, max(1, count // 3)):
            height, width = (side // scale for side in photograph.shape[1:])
            top, left = (int(torch.randint(side - side // scale + 1, ())) for side in photograph.shape[1:])
            piece = photograph[None, :, top : top + height, left : left + width]
            patches.append(functional.interpolate(piece, size, mode="bilinear", antialias=True))
    return patches


class FrameRandomiser:
    def __init__(self, known: KnownScene, photographs: Tensor) -> None:
        self._foreground, self._size = known, (known.scene.shape[1], known.scene.shape[2])
        self._scenery = RandomScenery(working_size(self._size), photographs)

    def __call__(self, images: Tensor) -> Tensor:
        """Return frames as the camera might see them on another day. Most have one or two kinds of change."""
        count = len(images)
        changed = self._rearranged(images)
        pools = enlarge(uniform(0.85, 1.15, count, 1, 3, 3), self._size)  # of light
        changed = torch.lerp(changed, relit(reshaded(changed)) * pools, sometimes(0.35, count))
        for index in sometimes(0.3, count).flatten().nonzero()[:, 0]:
            right, down, zoom, roll, pan, tilt = _LARGEST_NUDGE * uniform(-1, 1, 6)
            nudge = torch.stack([right, down, zoom, -roll, roll, zoom, pan, tilt])
            changed[index] = warp(changed[index], nudge)[0]
        return with_sensor_noise(changed, 0.3)

    def _rearranged(self, images: Tensor) -> Tensor:
        """Give the images another surface, or clutter, or both."""
        count, background = len(images), 1 - self._foreground(images)
        surface, shade = _like_a_surface(images, background)
        # A shadow differs from the empty scene, and yet lies on the table.
        surface = surface * background.maximum((shade < 0.9) * sometimes(0.3, count)) * sometimes(0.6, count)
        changed = torch.lerp(images, enlarge(self._scenery.textures(count), self._size) * shade, surface)
        things, hidden = (enlarge(layer, self._size) for layer in self._scenery.clutter(count))
        shown = background.maximum(sometimes(0.15, count)) * sometimes(0.5, count)
        return (things * shown + (1 - hidden * shown) * changed).clamp(0, 1)


def _like_a_surface(images: Tensor, background: Tensor) -> tuple[Tensor, Tensor]:
    """Return what has about the colour of a random background pixel, and its brightness beside that one's.

    Brightness may differ far more than tint, since a surface has shadows and a grain.
    """
    count = len(images)
    logarithms = (images + _NEARLY_BLACK).log()
    brightness = logarithms.mean(1, keepdim=True)
    # Black or white is mostly the void behind a scene, which is seldom what changes.
    void = (images.amax(1, keepdim=True) < 1.5 * _NEARLY_BLACK) | (images.amin(1, keepdim=True) > 0.97)
    chances = (background + 1e-4) * torch.where(void, 0.1, 1)
    totals = chances.flatten(1).cumsum(1)
    pixels = torch.searchsorted(totals, totals[:, -1:] * torch.rand(count, 1))[:, 0]
    key = logarithms.flatten(2)[torch.arange(count), :, pixels][..., None, None]
    # The mean of all that is near that pixel's colour, which noise may have put off its surface's.
    near = ((logarithms - key).abs().amax(1, keepdim=True) < 0.2).float()
    key = (near * logarithms).sum((2, 3), keepdim=True) / near.sum((2, 3), keepdim=True)
    lighter = brightness - key.mean(1, keepdim=True)
    tint = (logarithms - key - lighter).abs().amax(1, keepdim=True)
    alike = (tint < uniform(0.07, 0.17, count, 1, 1, 1)) & (lighter.abs() < uniform(0.4, 1.2, count, 1, 1, 1))
    return (box_blur(alike.float(), 1) > 0.5).float(), (lighter * uniform(0, 1.2, count, 1, 1, 1)).exp()
