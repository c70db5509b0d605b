"""A fixed camera's whole frames under made-up changes, as the correctors meet them."""

import torch
from torch import Tensor

from robotstack.training.hardening.scenery import Scenery, photographed, relit, reshaded, sometimes
from robotstack.vision.foreground import KnownScene
from robotstack.vision.images import box_blur, enlarge, working_size
from robotstack.vision.registration import warp
from robotstack.vision.textures import uniform

_NEARLY_BLACK = 0.08
_LARGEST_NUDGE = torch.tensor([0.08, 0.08, 0.04, 0.04, 0.02, 0.02])  # slides, zoom, roll, pan and tilt


class ChangedFrames:
    def __init__(self, known: KnownScene, photographs: Tensor) -> None:
        self._foreground, self._size = known, (known.scene.shape[1], known.scene.shape[2])
        self._scenery = Scenery(working_size(self._size), photographs)

    def __call__(self, images: Tensor) -> Tensor:
        """As the camera might see them on another day. Most have one or two kinds of change."""
        count = len(images)
        changed = self._rearranged(images)
        pools = enlarge(uniform(0.85, 1.15, count, 1, 3, 3), self._size)  # of light
        changed = torch.lerp(changed, relit(reshaded(changed)) * pools, sometimes(0.35, count))
        for index in sometimes(0.3, count).flatten().nonzero()[:, 0]:
            changed[index] = warp(changed[index], _nudge())[0]
        return photographed(changed, 0.3)

    def _rearranged(self, images: Tensor) -> Tensor:
        """With another surface, or clutter, or both."""
        count, background = len(images), 1 - self._foreground(images)
        surface, shade = _like_a_surface(images, background)
        # A shadow differs from the empty scene, and yet lies on the table.
        surface = surface * background.maximum((shade < 0.9) * sometimes(0.3, count)) * sometimes(0.6, count)
        changed = torch.lerp(images, enlarge(self._scenery.textures(count), self._size) * shade, surface)
        things, hidden = (enlarge(layer, self._size) for layer in self._scenery.clutter(count))
        shown = background.maximum(sometimes(0.15, count)) * sometimes(0.5, count)
        return (things * shown + (1 - hidden * shown) * changed).clamp(0, 1)


def _like_a_surface(images: Tensor, background: Tensor) -> tuple[Tensor, Tensor]:
    """What has about the colour of a random pixel of the background, and its brightness beside that pixel's.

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


def _nudge() -> Tensor:
    right, down, zoom, roll, pan, tilt = _LARGEST_NUDGE * uniform(-1, 1, 6)
    return torch.stack([right, down, zoom, -roll, roll, zoom, pan, tilt])
