"""A profile is the few numbers by which an episode is compared with others, so that no rows are kept."""

from dataclasses import dataclass
from functools import cached_property

import numpy as np

from robotstack.data.episode import Episode
from robotstack.data.motion import Motion, gripper_columns
from robotstack.data.tracking import Tracking, tracking

_JOINT = np.dtype([("gripper", bool), *((name, float) for name in ("start", "mean", "travel", "size"))])
"""The first three numbers are in the episode's own units, of which `size` make about a radian."""


@dataclass(frozen=True, slots=True)
class Profile:
    tracking: Tracking
    joints: np.ndarray
    """A record for each joint, with the fields of `_JOINT`."""
    wait: float
    """The seconds before the first motion. This and the speed are NaN where a policy drove."""
    speed: float
    """That of its quicker motions, in radians a second."""

    @classmethod
    def of(cls, episode: Episode) -> "Profile":
        motion, qpos = Motion.of(episode), episode.qpos
        joints, moving = np.empty(qpos.shape[1], _JOINT), motion.moving_rows()
        joints["gripper"], joints["size"] = (
            gripper_columns(qpos, episode.joint_names),
            motion.sizes[: len(joints)],
        )
        joints["start"], joints["mean"], joints["travel"] = qpos[0], qpos.mean(0), np.ptp(qpos, axis=0)
        if len(moving) < 2 or episode.intervention is not None:
            return cls(tracking(episode), joints, np.nan, np.nan)
        arm = motion.pose[moving.start : moving.stop, : len(joints)][:, ~joints["gripper"]]
        speed = np.percentile(np.linalg.norm(np.diff(arm, axis=0), axis=1), 90) * episode.rate_hz
        return cls(tracking(episode), joints, moving.start / episode.rate_hz, float(speed) or np.nan)


@dataclass(frozen=True)
class Survey:
    """A survey holds the profiles of episodes that agree. Its arrays have a row for each."""

    first: Episode
    """Any of them, for the names and the rate that they share."""
    profiles: dict[str, Profile]

    @cached_property
    def actions(self) -> np.ndarray:
        return np.stack([profile.tracking.actions for profile in self.profiles.values()])

    @cached_property
    def joints(self) -> np.ndarray:
        return np.stack([profile.joints for profile in self.profiles.values()])

    @cached_property
    def leads(self) -> np.ndarray:
        """Return the seconds by which the actions come before the joints."""
        return np.array([profile.tracking.lead for profile in self.profiles.values()]) / self.first.rate_hz

    @cached_property
    def misfits(self) -> np.ndarray:
        return np.array([profile.tracking.misfit for profile in self.profiles.values()])

    def names(self, chosen: np.ndarray) -> tuple[str, ...]:
        return tuple(name for name, own in zip(self.profiles, chosen, strict=True) if own)
