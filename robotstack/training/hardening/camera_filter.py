"""A camera's filter lines a frame up with the demonstrations' view, and paints over what is foreign in it.

It keeps nothing between frames, and is written in tensor operations alone, so that it can be exported.
"""

from enum import IntEnum
from functools import cached_property
from typing import NamedTuple

import torch
from torch import Tensor, nn

from robotstack.core.robot import ImageSize
from robotstack.training.hardening.alarms import Doubt, LimbDetector
from robotstack.training.hardening.objects import (
    MAX_OBJECTS,
    SMALLEST_OBJECT,
    find_stand_in,
    has_colour,
    lone_objects,
    surplus,
    tint,
)
from robotstack.training.hardening.segmenter import Segmentation, Segmenter
from robotstack.vision.empty_scene import exposure
from robotstack.vision.images import (
    box_sum,
    chroma,
    dilate,
    enlarge,
    known_true,
    shrink,
    to_frame,
    to_image,
    working_size,
)
from robotstack.vision.registration import Alignment, Registration, inverse, warp

_MOSTLY = 0.75  # of the background must be as it was, for the rest to count as clutter
_SPECK = 5  # pixels of 3 x 3; with fewer, a foreign pixel is noise
_CLEAR_CHROMA = 0.12
_TINTS, _RARE = 24, 0.2  # levels of a tint, and the share of a new surface below which one is not its own
_FAINTEST_OBJECT = 1.5  # pixels; with fewer of its colour in view, one of another colour may stand in


class Painting(IntEnum):
    """This is how much a filter may paint over. `harden` lowers it where its check finds harm."""

    NOTHING = 0
    CLUTTER = 1
    SURFACES = 2


class Filtered(NamedTuple):
    frame: Tensor
    """What the policy is shown."""
    doubts: dict[Doubt, Tensor]
    """Whether each holds. One that is left out does not."""


class Reading(NamedTuple):
    """This is what a filter makes of a frame, at the working size and in the demonstrations' view."""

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
    coloured: Tensor
    """For each of the task's objects, the pixels that have its colour."""

    @property
    def objects(self) -> Tensor:
        return self.coloured & (self.found.foreground > 0)


class CameraFilter(nn.Module):
    """Its buffers are what `harden` learned from the demonstrations.

    Those with a first axis of 2 are for two backgrounds: the empty scene, and that with the robot in its
    start pose. A policy reads most from an episode's first frame, and is most easily misled there.
    """

    def __init__(self, size: ImageSize, joints: int) -> None:
        super().__init__()
        small = working_size(size)
        self.size = size
        self.segmenter = Segmenter().eval()
        self.limbs = LimbDetector(small)
        self.painting: Tensor = nn.Buffer(torch.tensor(Painting.SURFACES.value))
        self.edges: Tensor = nn.Buffer(torch.zeros(2, *small))
        """The mean edge field of the demonstrations' view."""
        self.start_pose: Tensor = nn.Buffer(torch.zeros(2, joints))
        """The least and the most that each joint reads when an episode starts."""
        self.scenes: Tensor = nn.Buffer(torch.zeros(2, 3, *size))
        self.occupancy: Tensor = nn.Buffer(torch.zeros(2, 1, *small))
        self.tolerance: Tensor = nn.Buffer(torch.zeros(2))
        """The largest difference from the scene that the camera's own noise explains."""
        self.usual_clutter: Tensor = nn.Buffer(torch.zeros(2))
        """How many pixels may seem foreign in a scene that is as it was."""
        self.usual_distance: Tensor = nn.Buffer(torch.zeros(()))
        self.usual_exposure: Tensor = nn.Buffer(torch.zeros(()))
        self.usual_residual: Tensor = nn.Buffer(torch.ones(()))
        """These three bound what the demonstrations had. The exposure's is a logarithm."""
        self.most_exposure: Tensor = nn.Buffer(torch.zeros(()))
        """The logarithm of the largest change of exposure that is allowed for."""
        self.colours: Tensor = nn.Buffer(torch.zeros(MAX_OBJECTS, 3))
        """Those of the task's vivid objects. If it has none, the first object is of any colour."""
        self.areas: Tensor = nn.Buffer(torch.zeros(2, MAX_OBJECTS, *small, dtype=torch.bool))
        self.least_pixels: Tensor = nn.Buffer(torch.zeros(2, MAX_OBJECTS))
        """With fewer of an object's pixels in its area, it counts as lost."""
        self.radii: Tensor = nn.Buffer(torch.zeros(MAX_OBJECTS))
        self.sole_object: Tensor = nn.Buffer(torch.tensor(False))
        """Whether each episode began with exactly one object."""
        self.swept: Tensor = nn.Buffer(torch.zeros(1, *small, dtype=torch.bool))
        """Wherever the arms or the objects have been."""

    @cached_property
    def registration(self) -> Registration:
        return Registration(self.edges)

    @cached_property
    def _known(self) -> tuple[list[float], bool]:
        """Return the vivid objects' radii, and `sole_object`, as values that an export can branch on."""
        return self.radii[self.radii > 0].tolist(), bool(self.sole_object)

    @cached_property
    def _small_scenes(self) -> Tensor:
        return shrink(self.scenes)

    def in_start_pose(self, qpos: Tensor) -> Tensor:
        """Tell whether joints, or each of a batch, are in the start pose. With no joints, they never are."""
        if not self.start_pose.shape[1]:
            return torch.zeros(qpos.shape[:-1], dtype=torch.bool)
        return ((self.start_pose[0] <= qpos) & (qpos <= self.start_pose[1])).all(-1)

    @torch.no_grad()
    def read(self, small: Tensor, qpos: Tensor) -> Reading:
        """`small` is an image of the working size."""
        alignment, background = self.registration.align(small), self.in_start_pose(qpos).long()[None]
        scene, tolerance = self._small_scenes[background][0], self.tolerance[background]
        image = warp(small, alignment.motion, beyond=scene)
        found = Segmentation(
            *(each[0] for each in self.segmenter(image[None], scene, self.occupancy[background]))
        )
        # Light has little colour of its own. A plain table of another colour must not pass for it.
        change, most = exposure(image, scene).log(), self.most_exposure
        gain = (change.mean().clamp(-most, most) + (change - change.mean()).clamp(-most / 3, most / 3)).exp()
        difference, kept = (image / gain - scene).abs().amax(0, keepdim=True), found.foreground > 0
        agrees = (difference <= tolerance) & ~kept
        residual = (difference * agrees).sum() / (agrees.sum() + 1)
        count = len(self._known[0])
        coloured = has_colour(image, self.colours[:count]) if count else torch.ones_like(kept)
        return Reading(alignment, background, image, scene, found, gain, ~agrees & ~kept, residual, coloured)

    @torch.no_grad()
    def forward(self, frame: Tensor, qpos: Tensor) -> Filtered:
        """If the camera or an object is out of place it invents nothing, and gives the frame as it came."""
        image = to_image(frame)
        seen = self.read(shrink(image), qpos)
        alignment, found, background = seen.alignment, seen.found, seen.background
        same_view = alignment.distance <= self.usual_distance
        same_light = seen.exposure.log().abs().max() <= self.usual_exposure
        mostly_same = seen.differs.sum() < (1 - _MOSTLY) * (found.foreground <= 0).sum()
        repaints = ~(same_view & mostly_same & (seen.residual <= self.usual_residual))
        clutter = seen.differs & (found.foreign > 0)
        clutter = clutter & (box_sum(clutter.float(), 1) >= _SPECK)
        # A dark arm over a dark table hardly differs from it, so the segmenter's word counts too.
        things = (clutter | ((found.thing > 0) & (found.foreground <= 0))) & ~repaints
        if not known_true(~repaints):
            things = things | (_on_new_surface(seen) & repaints)
        foreground, clutter, stand_in = self._settle_objects(seen, clutter, things, repaints)
        objects = (seen.coloured & (foreground > 0.5)) | (stand_in > 0.5)
        pixels = (objects & self.areas[background][0, : len(objects)]).sum((1, 2))
        lost = (pixels < self.least_pixels[background][0, : len(objects)]).any() & ~alignment.failed
        intruded = self.limbs(things, self.swept) & ~alignment.failed
        doubts = {Doubt.MOVED: alignment.failed, Doubt.LOST: lost, Doubt.INTRUDER: intruded}

        tidy = (clutter.sum() <= self.usual_clutter[background][0]) & (stand_in.max() == 0)
        allowed = self.painting > repaints.long()
        untouched = alignment.failed | lost | ~allowed | (tidy & same_light & ~repaints)
        if known_true(untouched):
            return Filtered(frame, doubts)

        # Only foreign pixels go, with their rims. On another surface, all go that are no foreground.
        painted = dilate(clutter.float(), 2) * (1 - foreground)
        shown = torch.where(repaints, foreground * found.gain, 1 - painted) * (1 - stand_in)
        offset = torch.where(repaints, foreground * found.offset, painted * _shade(seen)) * (1 - stand_in)
        layers = torch.cat([shown, offset + stand_in * (self.colours[0][:, None, None] - seen.scene)])
        # A view that the demonstrations had is kept, with its own pixels, and the rest is moved to it.
        to_own, to_usual = inverse(alignment.motion * same_view), alignment.motion * ~same_view
        shown, offset = enlarge(warp(layers, to_own)[None], self.size)[0].split([1, 3])
        # So is an exposure that they had.
        scene = warp(self.scenes[background][0], to_own) * torch.where(
            same_light & ~repaints, seen.exposure, 1
        )
        image = warp(image, to_usual) / torch.where(same_light | repaints, 1, seen.exposure)
        result = to_frame(torch.lerp(scene, image, shown).add_(offset))
        return Filtered(result if known_true(~untouched) else torch.where(untouched, frame, result), doubts)

    def _settle_objects(
        self, seen: Reading, clutter: Tensor, things: Tensor, repaints: Tensor
    ) -> tuple[Tensor, Tensor, Tensor]:
        """Overrule the segmenter by the objects' colour, size and number, which it can only estimate.

        Return each pixel's share of foreground, the clutter, and its share of an object in another colour.
        """
        foreground, (radii, sole) = (0.5 + seen.found.foreground / 3).clamp(0, 1), self._known
        stand_in, at_start = torch.zeros_like(foreground), seen.background[0] == 1
        if sole and not known_true(seen.coloured.sum() >= _FAINTEST_OBJECT):
            difference = (seen.image / seen.exposure - seen.scene).abs().amax(0, keepdim=True)
            # At the start the robot is part of the scene. Later, only colour tells the object from an arm.
            strange = (foreground > 0.5) | (seen.differs & ~repaints)
            coloured = chroma(seen.image) - chroma(seen.scene) > _CLEAR_CHROMA
            candidates = (things | strange) & (at_start | coloured)
            weights = difference * (at_start | coloured)
            share = find_stand_in(candidates, weights, self.areas[seen.background][0, :1], radii[0])
            share = share * (seen.coloured.sum() < _FAINTEST_OBJECT)
            # Beside other coloured things it may be a glimpse of one, while an arm hides the object itself.
            sure = at_start | ((candidates & (dilate(share, 1) == 0)).sum() < SMALLEST_OBJECT)
            stand_in, foreground = share * sure, foreground.maximum(dilate(share, 1) * ~sure)
        if radii and not known_true(repaints | (clutter.sum() == 0)):
            foreground = foreground.maximum(lone_objects(seen.coloured, clutter, radii) * ~repaints)
        if sole and not known_true(~at_start):
            extra = surplus(seen.coloured & (foreground > 0), seen.found.foreground, radii[0]) & at_start
            foreground, clutter = foreground * ~extra, clutter | extra
        return foreground, clutter & (foreground < 1), stand_in


def _on_new_surface(seen: Reading) -> Tensor:
    """Return the things that have a colour of their own: a grain, stripes and a robot's arm are long too."""
    red, _, blue = (tint(seen.image) * _TINTS).long().clamp(max=_TINTS - 1)
    bins = (red * _TINTS + blue).flatten()
    counts = torch.zeros(_TINTS**2).scatter_add(0, bins, seen.differs.flatten().float())
    alike = box_sum(counts.view(_TINTS, _TINTS), 1).flatten()[bins].view(red.shape)
    rare = (alike < _RARE * counts.sum()) & (chroma(seen.image) > 0.08)
    return seen.differs & (seen.found.thing > 0) & rare


def _shade(seen: Reading) -> Tensor:
    """Return how the light around each pixel differs from the scene's, so that paint leaves no patch."""
    agrees = (~seen.differs & (seen.found.foreground <= 0)).float()
    sums = box_sum(torch.cat([(seen.image / seen.exposure - seen.scene) * agrees, agrees]), 8)
    return sums[:3] / (sums[3:] + 10)
