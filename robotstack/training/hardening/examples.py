"""The segmenter learns from the demonstrations' foreground, laid on other tables among other things."""

from collections.abc import Sequence
from dataclasses import dataclass

import torch
from torch import Tensor

from robotstack.training.hardening import randomisation
from robotstack.vision.images import dilate
from robotstack.vision.textures import uniform

_CLUTTER_WEIGHT = 6  # against plain background, where the foreground often is
_PARALLAX = 2  # pixels by which registration may leave the foreground off its place


@dataclass(frozen=True)
class Examples:
    """These are crops, each batch x channels x height x width."""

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
class LabelledFrames:
    """These frames share a background model. All have the working size."""

    images: Tensor
    masks: Tensor
    scene: Tensor
    occupancy: Tensor


class ExampleGenerator:
    def __init__(self, groups: Sequence[tuple[LabelledFrames, float]], photographs: Tensor) -> None:
        """Each group comes with its share of the examples."""
        images = torch.cat([group.images for group, _ in groups])
        self._size = (min(randomisation.CROP, images.shape[2]), min(randomisation.CROP, images.shape[3]))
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
        colours = images.flatten(2)[self._frames, :, self._centres]
        self._scenery = randomisation.RandomScenery(self._size, photographs, colours)

    def draw(self, count: int) -> Examples:
        picks = torch.randint(len(self._frames), (count,))
        corners = self._corners(self._centres[picks])
        parallax = torch.randint(-_PARALLAX, _PARALLAX + 1, (count, 2))
        layers = randomisation.crops(self._layers, self._frames[picks], corners + parallax, self._size)
        foreground, masks, weights = layers.split([3, 1, 1], 1)
        groups = self._group[self._frames[picks]]
        scene, occupancy = randomisation.crops(self._scenes, groups, corners, self._size).split([3, 1], 1)
        originals = foreground + (1 - masks) * scene
        slip = torch.randint(-1, 2, (count, 2))
        slipped = randomisation.crops(self._scenes[:, :3], groups, corners + slip, self._size)
        background = self._surfaces(torch.lerp(scene, slipped, randomisation.sometimes(0.4, count) * 0.6))
        things, hidden = self._scenery.clutter(count)
        background = things + (1 - hidden) * background
        lit = torch.lerp(foreground, randomisation.reshaded(foreground), randomisation.sometimes(0.3, count))
        images = randomisation.relit(lit) + (1 - masks) * background
        # What is darker than the table, and of its colour, may be a shadow, which would fall on the new one.
        ratio = (originals + 0.02) / (scene + 0.02)
        shadow = (ratio.amax(1, keepdim=True) < 0.95) & (ratio.amin(1, keepdim=True) > 0.3)
        shadow &= ratio.amax(1, keepdim=True) - ratio.amin(1, keepdim=True) < 0.12
        images = torch.lerp(images, background * ratio, shadow * randomisation.sometimes(0.5, count))
        weights = weights.maximum(_CLUTTER_WEIGHT * hidden * occupancy)
        return Examples(randomisation.with_sensor_noise(images), scene, occupancy, masks, originals, weights)

    def _corners(self, centres: Tensor) -> Tensor:
        """Most crops hold a chosen pixel of the foreground, and the rest lie anywhere."""
        count, size = len(centres), torch.tensor(self._size)
        whole = torch.tensor(self._layers.shape[2:])
        pixels = torch.stack([centres // whole[1], centres % whole[1]], 1)
        pixels = torch.where(torch.rand(count, 1) < 0.8, pixels, torch.rand(count, 2) * whole)
        return (pixels - uniform(0.15, 0.85, count, 2) * size).long().clamp(min=0).minimum(whole - size)

    def _surfaces(self, scene: Tensor) -> Tensor:
        """Lay a new texture everywhere, on the parts of one colour, or nowhere."""
        count = len(scene)
        key = scene.flatten(2)[:, :, torch.randint(scene[0, 0].numel(), ())][..., None, None]
        alike = ((scene - key).abs().amax(1, keepdim=True) < uniform(0.05, 0.3, count, 1, 1, 1)).float()
        replaced = alike.maximum(randomisation.sometimes(0.5, count)) * randomisation.sometimes(0.75, count)
        return torch.lerp(randomisation.relit(scene), self._scenery.textures(count), replaced)
