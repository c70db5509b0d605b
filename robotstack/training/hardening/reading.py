"""A reading is what a filter makes of one frame, before it decides what to show."""

from dataclasses import dataclass
from functools import cached_property

import torch
from torch import Tensor

from robotstack.training.hardening.objects import tint
from robotstack.training.hardening.segmenter import Segmentation
from robotstack.vision.empty_scene import only_light_differs
from robotstack.vision.images import box_sum, chroma, dilate, erode
from robotstack.vision.registration import Alignment

_SPECK = 5  # pixels of 3 x 3; with fewer, a foreign pixel is noise
_NEVER, _OFTEN = 0.05, 0.4  # occupancies; one sighting in 500 frames gives more than the first
_TINTS, _RARE = 24, 0.2  # levels of a tint, and the share of a new surface below which one is not its own


@dataclass(frozen=True)
class Reading:
    """Its images and masks have the working size, and are in the demonstrations' view."""

    alignment: Alignment
    background: Tensor
    """Its index: 1 in the start pose, and otherwise 0."""
    image: Tensor
    scene: Tensor
    found: Segmentation
    """With no batch axis."""
    exposure: Tensor
    differs: Tensor
    """The pixels that are no foreground, and yet differ from the scene."""
    residual: Tensor
    """The mean difference of the other pixels from the scene, which noise and uneven light raise."""
    purity: Tensor
    """For each of the task's objects, how purely each pixel has its colour, from 0 to 1."""
    occupancy: Tensor
    furniture: Tensor

    @cached_property
    def coloured(self) -> Tensor:
        return self.purity > 0

    @property
    def objects(self) -> Tensor:
        return self.coloured & (self.found.foreground > 0)

    @property
    def at_start(self) -> Tensor:
        return self.background[0] == 1

    @property
    def unexplained(self) -> Tensor:
        """Return the pixels that differ, but for glare and shadows where the demonstrations had them too."""
        return self.differs & ((self.found.foreign > 0) | (self.occupancy < _OFTEN))

    @property
    def clutter(self) -> Tensor:
        """Return the pixels that differ from the scene, and that the segmenter also finds foreign.

        It takes a dull thing for a shadow, so it is not asked where the demonstrations never had either.
        Where they did, a shadow on a coloured table is none, and nor is furniture that they showed moved.
        """
        shaded = only_light_differs((self.image / self.exposure)[None], self.scene, 0)[0]
        usual = shaded | (self.furniture & (self.occupancy > _OFTEN))
        foreign = self.differs & (((self.found.foreign > 0) & ~usual) | (self.occupancy < _NEVER))
        return foreign & (box_sum(foreign.float(), 1) >= _SPECK)

    def things_on_new_surface(self) -> Tensor:
        """Return those with a colour of their own, since a grain, stripes and a robot's arm are long too."""
        red, _, blue = (tint(self.image) * _TINTS).long().clamp(max=_TINTS - 1)
        bins = (red * _TINTS + blue).flatten()
        counts = torch.zeros(_TINTS**2).scatter_add(0, bins, self.differs.flatten().float())
        alike = box_sum(counts.view(_TINTS, _TINTS), 1).flatten()[bins].view(red.shape)
        rare = (alike < _RARE * counts.sum()) & (chroma(self.image) > 0.08)
        things = self.differs & (self.found.thing > 0) & rare
        return things & (dilate(erode(things.float(), 1), 2) > 0)  # the surface's rim has a mixed colour

    def shade(self) -> Tensor:
        """Return how the light around each pixel differs from the scene's, so that paint leaves no patch."""
        agrees = (~self.differs & (self.found.foreground <= 0)).float()
        sums = box_sum(torch.cat([(self.image / self.exposure - self.scene) * agrees, agrees]), 8)
        return sums[:3] / (sums[3:] + 10)
