"""Small episodes in our own format, made without a simulator."""

import dataclasses

import numpy as np

from robotstack.core.aloha import joint_names
from robotstack.core.loop import Transition
from robotstack.core.robot import Observation, RobotSpec, Step, SuccessRule
from robotstack.data.dataset import episode_path
from robotstack.data.episode import EpisodeInfo
from robotstack.data.writer import EpisodeWriter
from tests.data.aloha_files import SIZE, picture, trajectory

SPEC = RobotSpec(
    name="test/reach",
    rate_hz=50.0,
    joint_names=joint_names(),
    action_names=joint_names(),
    action_low=(-3.0,) * 14,
    action_high=(3.0,) * 14,
    absolute_actions=True,
    cameras={"top": SIZE, "side": SIZE},
    default_cameras=("top",),
    episode_steps=400,
    success_rule=SuccessRule(),
    has_reward=True,
)


def transitions(rows=12, *, seed=0, spec=SPEC, cameras=("top",), every=1, times=None, draw=picture):
    """Frames come from `draw(row, size)`, on every `every`-th row."""
    qpos = trajectory(rows + 1, len(spec.joint_names), seed)
    actions = trajectory(rows + 1, len(spec.action_names), seed)[1:]
    times = np.arange(rows + 1) / spec.rate_hz if times is None else times
    seen = [
        Observation(
            qpos=qpos[row],
            images={camera: draw(row, spec.cameras[camera]) for camera in cameras if row % every == 0},
            time=times[row],
            image_times={camera: times[row] - 0.004 for camera in cameras if row % every == 0},
            qvel=qpos[row] / 3,
            snapshot=np.array([row, np.pi]),
        )
        for row in range(rows + 1)
    ]
    return [
        Transition(row, seen[row], action, Step(action.clip(max=0.2), row / 7, row > 8), seen[row + 1])
        for row, action in enumerate(actions)
    ]


def observing(transition, **changes):
    return dataclasses.replace(transition, observation=dataclasses.replace(transition.observation, **changes))


def save(path, steps, *, spec=SPEC, info=None, **options):
    with EpisodeWriter(path, spec, **options) as writer:
        for transition in steps:
            writer.add(transition)
        return writer.save(info or EpisodeInfo())


def write_dataset(folder, episodes=3, *, spec=SPEC, **options):
    for number in range(episodes):
        save(episode_path(folder, number), transitions(seed=number, spec=spec, **options), spec=spec)
    return folder
