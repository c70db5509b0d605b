"""The segmenter learns from the demonstrations' foreground, laid on other tables among other things."""

from collections.abc import Sequence
from dataclasses import dataclass

import torch
from torch import Tensor

from robotstack.training.hardening import randomisation
from robotstack.training.hardening.labels import LabelledFrames
from robotstack.training.hardening.objects import TaskObject
from robotstack.vision.empty_scene import has_surface_tint
from robotstack.vision.images import dilate, erode
from robotstack.vision.textures import uniform

_CLUTTER_WEIGHT = 6  # against plain background, where the foreground often is
_OBJECT_ODDS = 1.0  # that a crop is drawn around an object, and not around other foreground
_PARALLAX = 2  # pixels by which registration may leave the foreground off its place
_ELSEWHERE = 12  # pixels by which some examples move it, since an object may lie somewhere new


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
    foreign: Tensor
    things: Tensor
    """These two are shares of each pixel, and exact, since those parts were drawn here."""


class ExampleGenerator:
    def __init__(
        self,
        groups: Sequence[tuple[LabelledFrames, float]],
        objects: Sequence[TaskObject],
        photographs: Tensor,
    ) -> None:
        """Each group comes with its share of the examples."""
        images, masks, vivid = (
            torch.cat([getattr(group, name) for group, _ in groups])
            for name in ("images", "masks", "objects")
        )
        self._size = (min(randomisation.CROP, images.shape[2]), min(randomisation.CROP, images.shape[3]))
        sizes = torch.tensor([len(group.images) for group, _ in groups])
        self._group = torch.arange(len(groups)).repeat_interleave(sizes)
        self._scenes = torch.stack(
            [torch.cat([group.scene, group.occupancy, _surface(group.scene)]) for group, _ in groups]
        )
        scenes = self._scenes[self._group, :3]
        rarity = torch.cat([group.masks / (group.masks.mean(0) + 0.03) for group, _ in groups])
        # Glare and shadows are faint, and an object counts even if it always lies in one place.
        rarity = rarity * (4 * (images - scenes).abs().amax(1, keepdim=True)).clamp(max=1)
        rarity = rarity * dilate(groups[0][0].swept, 8)
        # In a busy room, so much else changes that a small object would seldom be drawn.
        chances = rarity + _OBJECT_ODDS * rarity.sum() * vivid / vivid.sum().clamp(min=1)
        rarity = rarity.maximum(30 * vivid)
        # Spread, so that a halo around an object costs as much as a hole in it.
        weights = dilate(rarity / 3, 2).clamp(min=1)
        self._layers = torch.cat([(images - (1 - masks) * scenes) * (masks > 0), masks, weights], 1)
        self._backgrounds = torch.where(masks > 0, scenes, images)
        shares = (torch.tensor([share for _, share in groups]) / sizes)[self._group]
        self._frames = torch.multinomial(shares, 20_000, replacement=True)
        centres = torch.multinomial(chances.flatten(1) + 1e-6, 64, replacement=True)
        self._centres = centres[self._frames, torch.randint(64, (len(self._frames),))]
        self._scenery = randomisation.RandomScenery(self._size, photographs, objects)

    def draw(self, count: int) -> Examples:
        picks = torch.randint(len(self._frames), (count,))
        corners = self._corners(self._centres[picks])
        reach = torch.where(torch.rand(count, 1) < 0.25, _ELSEWHERE, _PARALLAX)
        moves = (reach * uniform(-1, 1, count, 2)).round().long()
        layers = randomisation.crops(self._layers, self._frames[picks], corners + moves, self._size)
        foreground, masks, weights = layers.split([3, 1, 1], 1)
        groups = self._group[self._frames[picks]]
        known = randomisation.crops(self._scenes, groups, corners, self._size)
        scene, occupancy, surface = known.split([3, 1, 1], 1)
        originals = foreground + (1 - masks) * scene
        recorded, slipped = (
            randomisation.crops(self._backgrounds, self._frames[picks], corners + slip, self._size)
            for slip in (0, torch.randint(-1, 2, (count, 2)))
        )
        background, replaced = self._surfaces(
            torch.lerp(recorded, slipped, randomisation.sometimes(0.4, count) * 0.6), scene, surface
        )
        things, hidden, alike = self._scenery.clutter(count)
        background = things + (1 - hidden) * background
        lit = torch.lerp(foreground, randomisation.reshaded(foreground), randomisation.sometimes(0.3, count))
        images = randomisation.relit(lit) + (1 - masks) * background
        # What is darker than the table, and of its colour, may be a shadow, which would fall on the new one.
        ratio = (originals + 0.02) / (scene + 0.02)
        most, least = ratio.amax(1, keepdim=True), ratio.amin(1, keepdim=True)
        shadow = (most < 0.95) & (least > 0.3) & (most - least < 0.12)
        images = torch.lerp(images, background * ratio, shadow * randomisation.sometimes(0.5, count))
        return Examples(
            randomisation.with_sensor_noise(images),
            scene,
            occupancy,
            masks,
            originals,
            weights.maximum(_CLUTTER_WEIGHT * (hidden * occupancy + alike)),
            foreign=(1 - masks) * hidden.maximum(replaced),
            things=(1 - masks) * hidden,
        )

    def _corners(self, centres: Tensor) -> Tensor:
        """Most crops hold a chosen pixel of the foreground, and the rest lie anywhere."""
        count, size = len(centres), torch.tensor(self._size)
        whole = torch.tensor(self._layers.shape[2:])
        pixels = torch.stack([centres // whole[1], centres % whole[1]], 1)
        pixels = torch.where(torch.rand(count, 1) < 0.8, pixels, torch.rand(count, 2) * whole)
        return (pixels - uniform(0.15, 0.85, count, 2) * size).long().clamp(min=0).minimum(whole - size)

    def _surfaces(self, recorded: Tensor, scene: Tensor, surface: Tensor) -> tuple[Tensor, Tensor]:
        """Lay a texture everywhere, on the table or parts of one colour, or nowhere. Return where, too."""
        count = len(scene)
        key = scene.flatten(2)[:, :, torch.randint(scene[0, 0].numel(), ())][..., None, None]
        alike = ((scene - key).abs().amax(1, keepdim=True) < uniform(0.05, 0.3, count, 1, 1, 1)).float()
        alike = torch.where(surface.mean((2, 3), keepdim=True) > 0.2, surface, alike)
        replaced = alike.maximum(randomisation.sometimes(0.5, count)) * randomisation.sometimes(0.6, count)
        shade = (recorded.mean(1, keepdim=True) + 0.05) / (scene.mean(1, keepdim=True) + 0.05)
        laid = self._scenery.textures(count) * shade.clamp(0.4, 1.3)
        return torch.lerp(randomisation.relit(recorded), laid, replaced), replaced


def _surface(scene: Tensor) -> Tensor:
    return erode(dilate(has_surface_tint(scene, scene)[None].float(), 1), 1)
