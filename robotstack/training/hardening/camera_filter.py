"""One fixed camera's filter: register the frame, find the foreground, and lay it over the empty scene."""

from dataclasses import dataclass
from enum import Enum
from functools import cached_property

import numpy as np
import torch
from torch import Tensor, nn

from robotstack.core.robot import ImageSize
from robotstack.training.hardening.backdrop import Backdrop
from robotstack.training.hardening.segmenter import Segmentation, Segmenter
from robotstack.vision.images import shrink, to_frame, to_image, working_size
from robotstack.vision.registration import MAX_DISTANCE, MIN_MATCH, Registration, warp


class Doubt(Enum):
    """Why a frame was not filtered. Each value continues "The camera NAME ..."."""

    MOVED = (
        "has moved too far from where it stood in the demonstrations, or is covered. "
        "Put it back, so that it shows the view on the run's hardening.html"
    )
    LOST = (
        "shows no object that the scene filter knows. "
        "Check that the task's object is in its usual area, and looks as it did in the demonstrations"
    )


@dataclass(frozen=True)
class Filtered:
    frame: np.ndarray
    """What the policy is shown."""
    doubt: Doubt | None = None


class CameraFilter(nn.Module):
    """Its buffers are what `harden` learned from the demonstrations. It keeps nothing between frames."""

    edges: Tensor
    """The mean edge field of the reference view."""
    start_pose: Tensor
    """2 x joints: the least and the most that each joint reads when an episode starts."""

    def __init__(self, size: ImageSize, joints: int) -> None:
        super().__init__()
        self.segmenter = Segmenter().eval()
        self.empty = Backdrop(size)
        self.at_start = Backdrop(size)
        """The empty scene with the robot in its start pose. A policy reads most from an episode's first
        frame, and is most easily misled there, so it gets the robot exactly as it knows it."""
        self.register_buffer("edges", torch.zeros(2, *working_size(size)))
        self.register_buffer("start_pose", torch.zeros(2, joints))

    @cached_property
    def registration(self) -> Registration:
        return Registration(self.edges)

    def in_start_pose(self, qpos: Tensor) -> Tensor:
        """For joints, or for each of a batch of them. Never, for a policy that is given none."""
        low, high = self.start_pose
        return ((low <= qpos) & (qpos <= high)).all(-1) & (len(low) > 0)

    @torch.no_grad()
    def forward(self, frame: np.ndarray, qpos: np.ndarray) -> Filtered:
        """In doubt it invents nothing, and the policy sees what the camera saw."""
        image = to_image(frame)
        small = shrink(image)
        alignment = self.registration.align(small)
        if alignment.match < MIN_MATCH or alignment.distance > MAX_DISTANCE:
            return Filtered(frame, Doubt.MOVED)
        backdrop = self.at_start if self.in_start_pose(torch.tensor(qpos)) else self.empty
        motion = alignment.motion
        if motion is not None:
            warped, covered = warp(small, motion)
            small = torch.where(covered, warped, backdrop.small_scene)
        found = backdrop.likeliest_objects(self.segment(small[None], backdrop))
        if backdrop.foreground(found) < backdrop.least_foreground:
            return Filtered(frame if motion is None else to_frame(warp(image, motion)[0]).numpy(), Doubt.LOST)
        if motion is None and backdrop.change(small[None], found) <= backdrop.familiar_change:
            return Filtered(frame)
        if motion is None and (cleaned := backdrop.without_clutter(frame, small, found)) is not None:
            return Filtered(cleaned)
        mask = found.mask[0] if motion is None else torch.where(covered, found.mask[0], 0)
        return Filtered(backdrop.behind(image, motion, mask, torch.cat([found.gain, found.offset], 1)[0]))

    def segment(self, images: Tensor, backdrop: Backdrop) -> Segmentation:
        """For a batch of the working size, in the reference view."""
        return self.segmenter(
            images, backdrop.small_scene, backdrop.occupancy.expand(len(images), -1, -1, -1)
        )
