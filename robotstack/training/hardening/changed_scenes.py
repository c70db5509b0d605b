"""Training examples for the segmenter: the demonstrations' foreground on other tables, among other things."""

from collections.abc import Sequence
from dataclasses import dataclass

import torch
from torch import Tensor
from torch.nn import functional

from robotstack.core.robot import ImageSize
from robotstack.policies.scene_filter.images import dilate
from robotstack.policies.textures import random_colours, random_shapes, random_textures, uniform

CROP = 48
_BANK = 768  # textures and shapes that are drawn once, and then recoloured and combined
_CLUTTER = 4  # things in a crop, at most
_CLUTTER_WEIGHT = 6  # against plain background, where the foreground often is
_PARALLAX = 2  # pixels by which registration may leave the foreground off its place


@dataclass(frozen=True)
class Examples:
    """Crops, each batch x channels x height x width."""

    images: Tensor
    empty_scene: Tensor
    occupancy: Tensor
    masks: Tensor
    """The share of each pixel that is foreground."""
    originals: Tensor
    """What the demonstrations showed."""
    weights: Tensor
    """High on foreground that is seldom in one place, as a small object is."""


@dataclass(frozen=True)
class Labelled:
    """Frames that share a backdrop. All have the working size."""

    images: Tensor
    masks: Tensor
    scene: Tensor
    occupancy: Tensor


class ChangedScenes:
    def __init__(self, groups: Sequence[tuple[Labelled, float]], photographs: Tensor) -> None:
        """Each group comes with its share of the examples."""
        images = torch.cat([group.images for group, _ in groups])
        self._size = (min(CROP, images.shape[2]), min(CROP, images.shape[3]))
        sizes = torch.tensor([len(group.images) for group, _ in groups])
        self._group = torch.arange(len(groups)).repeat_interleave(sizes)
        self._scenes = torch.stack([torch.cat([group.scene, group.occupancy]) for group, _ in groups])
        masks = torch.cat([group.masks for group, _ in groups])
        rarity = torch.cat([group.masks / (group.masks.mean(0) + 0.03) for group, _ in groups])
        # Spread, so that a halo around an object costs as much as a hole in it.
        weights = dilate(rarity / 3, 2).clamp(min=1)
        self._layers = torch.cat([images - (1 - masks) * self._scenes[self._group, :3], masks, weights], 1)
        shares = (torch.tensor([share for _, share in groups]) / sizes)[self._group]
        interest = rarity.flatten(1) + 1e-6
        self._frames = torch.multinomial(shares, 20_000, replacement=True)
        centres = torch.multinomial(interest, 64, replacement=True)
        self._centres = centres[self._frames, torch.randint(64, (len(self._frames),))]
        self._colours = images.flatten(2)[self._frames, :, self._centres]
        self._textures = torch.cat([random_textures(_BANK, self._size), *_patches(photographs, self._size)])
        self._clutter = torch.cat([self._draw_clutter(_BANK // 4) for _ in range(8)])

    def draw(self, count: int) -> Examples:
        picks = torch.randint(len(self._frames), (count,))
        corners = self._corners(self._centres[picks])
        parallax = torch.randint(-_PARALLAX, _PARALLAX + 1, (count, 2))
        layers = _crops(self._layers, self._frames[picks], corners + parallax, self._size)
        foreground, masks, weights = layers.split([3, 1, 1], 1)
        groups = self._group[self._frames[picks]]
        scene, occupancy = _crops(self._scenes, groups, corners, self._size).split([3, 1], 1)
        originals = foreground + (1 - masks) * scene
        slip = torch.randint(-1, 2, (count, 2))
        slipped = _crops(self._scenes[:, :3], groups, corners + slip, self._size)
        background = self._surfaces(torch.lerp(scene, slipped, _sometimes(0.4, count) * 0.6))
        things, hidden = _any_of(self._clutter, count).split([3, 1], 1)
        background = things + (1 - hidden) * background
        images = _relit(foreground) + (1 - masks) * background
        # What is darker than the table, and of its colour, may be a shadow, which would fall on the new one.
        ratio = (originals + 0.02) / (scene + 0.02)
        shadow = (ratio.amax(1, keepdim=True) < 0.95) & (ratio.amin(1, keepdim=True) > 0.3)
        shadow &= ratio.amax(1, keepdim=True) - ratio.amin(1, keepdim=True) < 0.12
        images = torch.lerp(images, background * ratio, shadow * _sometimes(0.5, count))
        weights = weights.maximum(_CLUTTER_WEIGHT * hidden * occupancy)
        return Examples(_photographed(images), scene, occupancy, masks, originals, weights)

    def _corners(self, centres: Tensor) -> Tensor:
        """Most crops hold a chosen pixel of the foreground, and the rest lie anywhere."""
        count, size = len(centres), torch.tensor(self._size)
        whole = torch.tensor(self._layers.shape[2:])
        pixels = torch.stack([centres // whole[1], centres % whole[1]], 1)
        pixels = torch.where(torch.rand(count, 1) < 0.8, pixels, torch.rand(count, 2) * whole)
        return (pixels - uniform(0.15, 0.85, count, 2) * size).long().clamp(min=0).minimum(whole - size)

    def _texture(self, count: int) -> Tensor:
        return _any_of(self._textures, count).index_select(1, torch.randperm(3)) * uniform(
            0.6, 1.2, count, 1, 1, 1
        )

    def _surfaces(self, scene: Tensor) -> Tensor:
        """A new texture everywhere, on the parts of one colour, or nowhere."""
        count = len(scene)
        key = scene.flatten(2)[:, :, torch.randint(scene[0, 0].numel(), ())][..., None, None]
        alike = ((scene - key).abs().amax(1, keepdim=True) < uniform(0.05, 0.3, count, 1, 1, 1)).float()
        replaced = alike.maximum(_sometimes(0.5, count)) * _sometimes(0.75, count)
        return torch.lerp(_relit(scene), self._texture(count), replaced)

    def _draw_clutter(self, count: int) -> Tensor:
        """Things on black, with their mask as a fourth channel."""
        layer = torch.zeros(count, 4, *self._size)
        for _ in range(_CLUTTER):
            # Some things have the foreground's own colours, so that colour alone cannot decide.
            borrowed = self._colours[torch.randint(len(self._colours), (count,))][..., None, None]
            borrowed = (borrowed + uniform(-0.2, 0.2, count, 3, 1, 1)).clamp(0, 1)
            alike = _sometimes(0.4, count)
            plain = torch.lerp(random_colours(count), borrowed, alike)
            paint = torch.lerp(
                self._texture(count), plain, uniform(-1, 2, count, 1, 1, 1).clamp(0, 1).maximum(alike)
            )
            grain = functional.interpolate(torch.randn(count, 1, 24, 24), self._size, mode="bilinear")
            printed = (3 * (grain - uniform(0, 2, count, 1, 1, 1))).clamp(0, 1)
            paint = torch.lerp(paint, self._texture(count), printed)
            shapes = torch.lerp(
                random_shapes(count, self._size, 1.5, 16), random_shapes(count, self._size, 3, 9), alike
            )
            shapes = shapes * _sometimes(0.6, count)
            layer = torch.lerp(layer, torch.cat([paint, torch.ones_like(shapes)], 1), shapes)
        return layer


def _any_of(images: Tensor, count: int) -> Tensor:
    return images.index_select(0, torch.randint(len(images), (count,)))


def _sometimes(chance: float, count: int) -> Tensor:
    """For each image, a blending weight of 1 with this chance, and otherwise 0."""
    return torch.bernoulli(torch.full((count, 1, 1, 1), chance))


def _relit(images: Tensor) -> Tensor:
    count = len(images)
    gain = 2 ** (uniform(-0.7, 0.5, count, 1, 1, 1) + uniform(-0.15, 0.15, count, 3, 1, 1))
    return images * gain ** _sometimes(0.6, count)


def _photographed(images: Tensor) -> Tensor:
    """With another exposure, a little blur, and a sensor's noise."""
    count = len(images)
    changed = _sometimes(0.5, count)
    gain = 2 ** (changed * (uniform(-0.6, 0.5, count, 1, 1, 1) + uniform(-0.1, 0.1, count, 3, 1, 1)))
    images = images.clamp(0, 1)
    images = torch.lerp(images, images * images, changed * uniform(-0.5, 0.5, count, 1, 1, 1)) * gain
    blur = uniform(-0.3, 0.3, count, 1, 1, 1).clamp(min=0)
    for axis in (2, 3):
        images = torch.lerp(images, images.roll(1, axis) + images.roll(-1, axis) - images, blur / 2)
    noise = (torch.rand_like(images) - 0.5) * uniform(-0.06, 0.12, count, 1, 1, 1).clamp(min=0)
    return (images + noise).clamp(0, 1)


def _crops(images: Tensor, which: Tensor, corners: Tensor, size: ImageSize) -> Tensor:
    corners = corners.clamp(min=0).minimum(torch.tensor(images.shape[2:]) - torch.tensor(size))
    places = zip(which.tolist(), corners.tolist(), strict=True)
    return torch.stack(
        [images[n, :, top : top + size[0], left : left + size[1]] for n, (top, left) in places]
    )


def _patches(photographs: Tensor, size: ImageSize) -> list[Tensor]:
    """As many pieces of the photographs as there are generated textures, at three scales."""
    patches = []
    for side in (CROP, 2 * CROP, 4 * CROP) if len(photographs) else ():
        scaled = functional.adaptive_avg_pool2d(photographs, side)
        which, corners = (
            torch.randint(len(scaled), (_BANK // 3,)),
            torch.randint(side - CROP + 1, (_BANK // 3, 2)),
        )
        patches.append(_crops(scaled, which, corners, size))
    return patches
