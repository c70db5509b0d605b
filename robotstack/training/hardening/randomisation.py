"""This module does domain randomisation on real frames: surfaces, clutter, light and sensor noise."""

from collections.abc import Callable, Sequence

import torch
from torch import Tensor
from torch.nn import functional

from robotstack.core.robot import ImageSize
from robotstack.training.hardening.objects import TaskObject, has_colour
from robotstack.vision.images import box_blur, enlarge, working_size
from robotstack.vision.registration import warp
from robotstack.vision.textures import random_colours, random_shapes, random_textures, uniform

CROP = 48
"""The side of a training example, in pixels of the working size."""
_BANK = 768  # textures that are drawn once, and then recoloured and combined
_CLUTTER = 4  # things in a crop, at most
LARGEST_OBJECT = 8  # pixels of radius; a crop cannot tell a larger object from a yet larger look-alike
_NEARLY_BLACK = 0.08
_LARGEST_NUDGE = torch.tensor([0.08, 0.08, 0.04, 0.04, 0.02, 0.02])  # slides, zoom, roll, pan and tilt


class RandomScenery:
    """This draws surfaces and clutter of one size."""

    def __init__(self, size: ImageSize, photographs: Tensor, objects: Sequence[TaskObject] = ()) -> None:
        """Some clutter has the colours of the `objects`, so that colour alone cannot decide."""
        self._size, self._objects = size, [each for each in objects if each.radius < LARGEST_OBJECT]
        area = max(1, size[0] * size[1] / CROP**2)
        count = max(4, int(_BANK / area))
        self._textures = torch.cat([random_textures(count, size), *_patches(photographs, size, count)])
        self._clutter = torch.cat([self._draw_clutter(count // 4) for _ in range(8)])

    def textures(self, count: int) -> Tensor:
        recoloured = _any_of(self._textures, count).index_select(1, torch.randperm(3))
        return recoloured * uniform(0.6, 1.2, count, 1, 1, 1)

    def clutter(self, count: int) -> tuple[Tensor, ...]:
        """Return things on black, their mask, and that of their parts with an object's colour."""
        return _any_of(self._clutter, count).split([3, 1, 1], 1)

    def _draw_clutter(self, count: int) -> Tensor:
        layer = torch.zeros(count, 4, *self._size)
        grains = [max(1, side // 2) for side in self._size]
        for number in range(_CLUTTER if max(self._size) <= CROP else 2 * _CLUTTER):
            plain, ink = random_colours(count), self.textures(count)
            shapes, alike = random_shapes(count, self._size, 1.5, 18), torch.zeros(count, 1, 1, 1)
            if self._objects:
                # It is clearly larger, or the object itself, seen anew, would be taken for it.
                thing = self._objects[int(torch.randint(len(self._objects), ()))]
                borrowed = (thing.colour[:, None, None] + uniform(-0.2, 0.2, count, 3, 1, 1)).clamp(0, 1)
                alike, printed_alike = sometimes(0.4, count), sometimes(0.3, count)
                larger = random_shapes(count, self._size, 1.5 * thing.radius, 4.5 * thing.radius)
                plain = torch.lerp(plain, borrowed, alike * (1 - printed_alike))
                ink = torch.lerp(ink, borrowed, alike * printed_alike)
                shapes = torch.lerp(shapes, larger, alike)
            texture, plainness = self.textures(count), uniform(-1, 2, count, 1, 1, 1).clamp(0, 1)
            paint = torch.lerp(texture, plain, plainness.maximum(alike))
            grain = functional.interpolate(torch.randn(count, 1, *grains), self._size, mode="bilinear")
            printed = (3 * (grain - uniform(0, 2.5, count, 1, 1, 1))).clamp(0, 1)
            paint = torch.lerp(paint, ink, printed) * _shading(count, self._size)
            if number == 0:
                reaching = sometimes(0.35, count)
                paint = torch.lerp(
                    paint, _skin(count) * _shading(count, self._size), reaching * sometimes(0.6, count)
                )
                shapes = torch.lerp(shapes, random_shapes(count, self._size, 2, 9, length=60), reaching)
            shapes *= sometimes(0.6, count)
            layer = torch.lerp(layer, torch.cat([paint, torch.ones_like(shapes)], 1), shapes)
        colours = torch.stack([torch.zeros(3), *(each.colour for each in self._objects)])
        return torch.cat([layer, has_colour(layer[:, :3], colours).any(1, keepdim=True)], 1)


def _skin(count: int) -> Tensor:
    """Return count x 3 x 1 x 1, from dark to pale."""
    red, warmth = uniform(0.25, 1, count, 1, 1, 1), uniform(0.1, 0.45, count, 1, 1, 1)
    return red * (1 - warmth * torch.tensor([0, 0.9, 1.4])[:, None, None])


def _shading(count: int, size: ImageSize) -> Tensor:
    """Return the smooth changes of brightness that a rounded thing has."""
    waves = enlarge(torch.randn(count, 1, *(1 + side // 6 for side in size)), size)
    return (1 + uniform(-0.1, 0.25, count, 1, 1, 1).clamp(min=0) * waves).clamp(0.3, 1.3)


def sometimes(chance: float, count: int) -> Tensor:
    """Return, for each image, a blending weight of 1 with this chance, and otherwise 0."""
    return torch.bernoulli(torch.full((count, 1, 1, 1), float(chance)))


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
    def __init__(self, size: ImageSize, foreground: Callable[[Tensor], Tensor], photographs: Tensor) -> None:
        """`foreground` masks the robot and the objects in a batch of images."""
        self._foreground, self._size = foreground, size
        self._scenery = RandomScenery(working_size(size), photographs)

    def __call__(self, images: Tensor, *, in_place: bool = False) -> Tensor:
        """Return frames as the camera might see them on another day. Most have one or two kinds of change.

        With `in_place`, the camera stays where it is, and nothing covers the foreground.
        """
        count = len(images)
        changed = self._rearranged(images, 0 if in_place else 0.15)
        pools = enlarge(uniform(0.85, 1.15, count, 1, 3, 3), self._size)  # of light
        changed = torch.lerp(changed, relit(reshaded(changed)) * pools, sometimes(0.35, count))
        for index in sometimes(0 if in_place else 0.3, count).flatten().nonzero()[:, 0]:
            right, down, zoom, roll, pan, tilt = _LARGEST_NUDGE * uniform(-1, 1, 6)
            nudge = torch.stack([right, down, zoom, -roll, roll, zoom, pan, tilt])
            changed[index] = warp(changed[index], nudge)
        return with_sensor_noise(changed, 0.3)

    def _rearranged(self, images: Tensor, covering: float) -> Tensor:
        """Give the images another surface, or clutter, or both."""
        count, background = len(images), 1 - self._foreground(images)
        surface, shade = _like_a_surface(images, background)
        # A shadow differs from the empty scene, and yet lies on the table.
        shadows = (shade < 0.9) * sometimes(2 * covering, count)
        surface = surface * background.maximum(shadows) * sometimes(0.6, count)
        changed = torch.lerp(images, enlarge(self._scenery.textures(count), self._size) * shade, surface)
        things, hidden, _ = (enlarge(layer, self._size) for layer in self._scenery.clutter(count))
        shown = background.maximum(sometimes(covering, count)) * sometimes(0.5, count)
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
