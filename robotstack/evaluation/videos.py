"""This module films a rollout from just before its alarm, beside a demonstration. It needs no torch."""

import math
from collections.abc import Iterable, Iterator, Sequence

import numpy as np
from PIL import Image

from robotstack.core.capabilities import SavesState, offered
from robotstack.core.loop import Outcome, Replay, run_episode
from robotstack.data.episode import Episode, seen_rows
from robotstack.data.video import encode_video
from robotstack.evaluation.failures import first_alarm
from robotstack.evaluation.starts import scene_of
from robotstack.runtime.environments import EnvCache
from robotstack.runtime.pool import Request, Rollout
from robotstack.sim.options import MIN_IMAGE_SIDE

_LEAD = 1.5  # seconds before the alarm, which is about how long a fault takes to raise one
_HEIGHT = 240
_SIMULATED_FRAMES = 50  # in a whole episode, so that its video costs about as much as playing it did
RECORDED_HZ = 10
"""Frames a second that a trial keeps."""
_PACE = 0.3  # radians of difference in pose that a second's difference in time counts as


def first_step(outcome: Outcome, rate_hz: float) -> int:
    """Return the step at which a failure's video begins."""
    return max(0, alarm[0] - round(_LEAD * rate_hz)) if (alarm := first_alarm(outcome)) else 0


def simulated_video(
    rollout: Rollout, camera: str, first: int, beside: Episode | None, robots: EnvCache, request: Request
) -> bytes:
    """Play a rollout again, and return it from step `first` on as an MP4: small, and at its real speed."""
    robot = rollout.robot(robots)
    controller = rollout.controller(robot, request)
    played = list(run_episode(robot, controller, seed=rollout.seed, steps=rollout.steps(robot.spec)))
    actions, first = np.array([each.action for each in played]), min(first, len(played) - 1)
    small = rollout.scene.replace(image_size=_video_size(*robot.spec.cameras[camera]), quality="fast")
    steps = range(first, len(actions), math.ceil(robot.spec.episode_steps / _SIMULATED_FRAMES))
    wanted = [lambda step: [camera] if step in steps else []]
    replay = run_episode(
        rollout.robot(robots, small), Replay(actions), seed=rollout.seed, cameras=wanted, steps=len(actions)
    )
    frames = [each.observation.images[camera] for each in replay if each.observation.images]
    rate_hz = robot.spec.rate_hz / steps.step
    if beside is None:
        return encode_video(frames, rate_hz)
    rows = _matching_rows(beside, steps, played[first].observation.qpos, robot.spec.rate_hz)
    shown: Iterable[np.ndarray] = _stored_frames(beside, camera, rows)
    # Simulated demonstrations may keep only a frame a second, but they keep every row's state.
    scene, snapshots = scene_of(beside, small), beside.snapshots
    if scene and snapshots is not None and (restorable := offered(robots[scene], SavesState)):
        robots[scene].reset(beside.info.seed)
        shown = []
        for row in rows:
            restorable.restore(snapshots[row])
            shown.append(robots[scene].observe([camera]).images[camera])
    return encode_video(_side_by_side(frames, shown), rate_hz)


def recorded_video(episode: Episode, camera: str, first: int, beside: Episode | None) -> bytes:
    """Return a recorded rollout from row `first` on, as an MP4."""
    steps = range(min(first, len(episode) - 1), len(episode), math.ceil(episode.rate_hz / RECORDED_HZ))
    size = _video_size(*episode.image_size(camera))
    frames: Iterable[np.ndarray] = (_resized(each, size) for each in _stored_frames(episode, camera, steps))
    if beside is not None:
        rows = _matching_rows(beside, steps, episode.qpos[steps.start], episode.rate_hz)
        frames = _side_by_side(frames, _stored_frames(beside, camera, rows))
    return encode_video(frames, episode.rate_hz / steps.step)


def _matching_rows(demonstration: Episode, steps: range, qpos: np.ndarray, rate_hz: float) -> list[int]:
    """Return its rows for these steps, from where it had this pose. A person has a pace of their own."""
    costs, poses = _PACE * np.abs(np.arange(len(demonstration)) - steps.start) / rate_hz, demonstration.qpos
    if poses.shape[1:] == qpos.shape:
        costs += np.abs(poses - qpos).sum(1)
    return (np.array(steps) - steps.start + costs.argmin()).clip(max=len(poses) - 1).tolist()


def _stored_frames(episode: Episode, camera: str, rows: Sequence[int]) -> Iterator[np.ndarray]:
    """Yield the latest frame at each row."""
    seen, numbers = seen_rows(episode, [camera]), episode.frame_index(camera)
    for latest in seen[(np.searchsorted(seen, rows, "right") - 1).clip(0)]:
        yield episode.frame(camera, int(numbers[latest]))


def _video_size(height: int, width: int) -> tuple[int, int]:
    return _HEIGHT, min(max(MIN_IMAGE_SIDE, width * _HEIGHT // height), 4 * _HEIGHT)


def _resized(frame: np.ndarray, size: Sequence[int]) -> np.ndarray:
    return np.asarray(Image.fromarray(frame).resize((size[1], size[0]), Image.Resampling.BILINEAR))


def _side_by_side(left: Iterable[np.ndarray], right: Iterable[np.ndarray]) -> Iterator[np.ndarray]:
    for one, other in zip(left, right, strict=True):
        yield np.hstack([one, np.full((len(one), 4, 3), 255, np.uint8), _resized(other, one.shape)])
