"""A camera's filter lines a frame up with the demonstrations' view, and paints over what is foreign in it.

It keeps nothing between frames, and is written in tensor operations alone, so that it can be exported.
"""

from collections.abc import Callable
from enum import IntEnum
from functools import cached_property
from typing import NamedTuple

import torch
from torch import Tensor, nn

from robotstack.core.robot import ImageSize
from robotstack.training.hardening.alarms import Doubt, LimbDetector
from robotstack.training.hardening.object_rules import Layers, ObjectRules
from robotstack.training.hardening.objects import MAX_OBJECTS, purity
from robotstack.training.hardening.reading import Reading
from robotstack.training.hardening.segmenter import Segmentation, Segmenter
from robotstack.vision.empty_scene import evenly_exposed, exposure
from robotstack.vision.images import (
    box_sum,
    dilate,
    enlarge,
    known_true,
    shrink,
    to_frame,
    to_image,
    working_size,
)
from robotstack.vision.registration import Registration, inverse, warp

_MOSTLY = 0.75  # of the background must be as it was, for the rest to count as clutter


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
        self.table: Tensor = nn.Buffer(torch.ones(1, *small, dtype=torch.bool))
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
        self.furniture: Tensor = nn.Buffer(torch.zeros(1, *small, dtype=torch.bool))
        """No object is looked for here."""
        self.swept: Tensor = nn.Buffer(torch.zeros(1, *small, dtype=torch.bool))
        """Wherever the arms or the objects have been."""

    @cached_property
    def registration(self) -> Registration:
        return Registration(self.edges, self.table)

    @cached_property
    def _rules(self) -> ObjectRules:
        """The radii are plain numbers, on which an export can branch."""
        return ObjectRules(self.colours, self.radii[self.radii > 0].tolist(), bool(self.sole_object))

    @cached_property
    def _fused_segmenter(self) -> Callable[[Tensor, Tensor, Tensor], Segmentation]:
        return self.segmenter.fused().forward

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
        occupancy = self.occupancy[background]
        found = Segmentation(*(each[0] for each in self._fused_segmenter(image[None], scene, occupancy)))
        # Light has little colour of its own. A plain table of another colour must not pass for it.
        change, most = exposure(image, scene).log(), self.most_exposure
        gain = (change.mean().clamp(-most, most) + (change - change.mean()).clamp(-most / 3, most / 3)).exp()
        difference = (evenly_exposed(image, scene, gain) - scene).abs().amax(0, keepdim=True)
        kept = found.foreground > 0
        agrees = (difference <= tolerance) & ~kept
        residual = (difference * agrees).sum() / (agrees.sum() + 1)
        count = len(self._rules.radii)
        pure = purity(image, self.colours[:count]) * ~self.furniture if count else torch.ones_like(difference)
        differs = ~agrees & ~kept
        return Reading(
            alignment,
            background,
            image,
            scene,
            found,
            gain,
            differs,
            residual,
            pure,
            occupancy[0],
            self.furniture,
        )

    @torch.no_grad()
    def forward(self, frame: Tensor, qpos: Tensor) -> Filtered:
        """If the camera or an object is out of place it invents nothing, and gives the frame as it came."""
        image = to_image(frame)
        seen = self.read(shrink(image), qpos)
        behind, failed = seen.found.foreground <= 0, seen.alignment.failed
        same_view = seen.alignment.distance <= self.usual_distance
        same_light = seen.exposure.log().abs().max() <= self.usual_exposure
        mostly_same = seen.unexplained.sum() < (1 - _MOSTLY) * behind.sum()
        same_surface = same_view & mostly_same & (seen.residual <= self.usual_residual)
        # A dark arm over a dark table hardly differs from it, so the segmenter's word alone counts too.
        clutter = torch.zeros_like(behind) if known_true(~same_surface) else seen.clutter & same_surface
        things = clutter | ((seen.found.thing > 0) & behind & same_surface)
        if not known_true(same_surface):
            things = things | (seen.things_on_new_surface() & ~same_surface)
        layers = self._rules.apply(seen, clutter, things, self.areas[seen.background][0, :1], same_surface)
        lost = self._lost(seen, layers) & ~failed
        # From another view or in other light, a long box that the arms pass over would seem to reach in.
        intruded = self.limbs(things, self.swept & ~self.furniture) & ~failed
        doubts = {Doubt.MOVED: failed, Doubt.LOST: lost, Doubt.INTRUDER: intruded}

        # Another lamp shades the robot otherwise than the table. At the start, the scene has it as it was.
        repaints = ~same_surface | (~same_light & seen.at_start)
        tidy = (layers.clutter.sum() <= self.usual_clutter[seen.background][0]) & (layers.stand_in.max() == 0)
        untouched = failed | lost | (self.painting <= repaints.long()) | (tidy & same_light & same_surface)
        if known_true(untouched):
            return Filtered(frame, doubts)
        painted = to_frame(self._painted(image, seen, layers, repaints, same_view, same_light))
        return Filtered(painted if known_true(~untouched) else torch.where(untouched, frame, painted), doubts)

    def _lost(self, seen: Reading, layers: Layers) -> Tensor:
        objects = (seen.coloured & (layers.foreground > 0.5)) | (layers.stand_in > 0.5)
        inside = (objects & self.areas[seen.background][0, : len(objects)]).sum((1, 2))
        least = self.least_pixels[seen.background][0, : len(objects)]
        mostly_outside = self.sole_object & seen.at_start & (least > 0) & (2 * inside < objects.sum((1, 2)))
        return ((inside < least) | mostly_outside).any()

    def _painted(
        self,
        image: Tensor,
        seen: Reading,
        layers: Layers,
        repaints: Tensor,
        same_view: Tensor,
        same_light: Tensor,
    ) -> Tensor:
        """Paint over the clutter, with its rims. If it `repaints`, paint over all that is no foreground."""
        foreground, clutter, stand_in, sole = layers
        shown, offset = foreground * seen.found.gain, foreground * seen.found.offset
        if not known_true(~repaints | (sole.sum() == 0)):  # the segmenter restores a colour only roughly
            restored = torch.lerp(seen.scene, seen.image, shown) + offset
            mean = (restored * sole).sum((1, 2), keepdim=True) / sole.sum().clamp(min=1)
            offset = offset + (self.colours[0][:, None, None] - mean) * sole
        if not known_true(repaints):
            unlike_scene = (seen.differs | (seen.found.foreground > 0)) & (foreground < 0.5)
            clutter = clutter | (unlike_scene & (box_sum(clutter.float(), 3) > 0))
            paint = dilate(clutter.float(), 2) * (1 - foreground)
            shown, offset = (
                torch.where(repaints, shown, 1 - paint),
                torch.where(repaints, offset, paint * seen.shade()),
            )
        if not known_true(stand_in.max() == 0):
            shown = shown * (1 - stand_in)
            offset = torch.lerp(offset, self.colours[0][:, None, None] - seen.scene, stand_in)
        # A view or an exposure that the demonstrations had is kept, and the scene is fitted to it.
        to_own, to_usual = inverse(seen.alignment.motion * same_view), seen.alignment.motion * ~same_view
        shown, offset = enlarge(warp(torch.cat([shown, offset]), to_own)[None], self.size)[0].split([1, 3])
        gain = torch.where(repaints, 1, seen.exposure)
        scene = self.scenes[0] if known_true(~seen.at_start) else self.scenes[seen.background][0]
        scene, image = warp(scene, to_own), warp(image, to_usual)
        if not known_true(repaints):
            scene, image = scene * torch.where(same_light, gain, 1), image / torch.where(same_light, 1, gain)
        return torch.lerp(scene, image, shown).add_(offset)
