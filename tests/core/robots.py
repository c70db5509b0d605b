"""A robot simple enough that what the core does with it can be worked out by hand."""

import numpy as np

from robotstack.core.robot import Observation, Robot, RobotSpec, Step, SuccessRule

SPEC = RobotSpec(
    name="test/slider",
    rate_hz=10.0,
    joint_names=("x",),
    action_names=("x",),
    action_low=(-1e6,),
    action_high=(1e6,),
    absolute_actions=True,
    cameras={"near": (1, 1), "far": (1, 1)},
    default_cameras=("near",),
    episode_steps=6,
    success_rule=SuccessRule(),
    has_reward=True,
)


class Slider(Robot):
    """Starts at its seed, goes where it is told within its bounds, and succeeds at 2."""

    def __init__(self, spec=SPEC):
        self.spec = spec

    def reset(self, seed=None):
        self.qpos, self.steps, self.rendered = np.array([float(seed or 0)]), 0, []

    def observe(self, cameras=()):
        self.rendered += [(self.steps, camera) for camera in cameras]
        images = {camera: np.zeros((1, 1, 3), np.uint8) for camera in cameras}
        return Observation(self.qpos, images, time=self.steps)

    def act(self, action):
        self.qpos = self.spec.checked_action(action).clip(self.spec.action_low, self.spec.action_high)
        self.steps += 1
        return Step(self.qpos, reward=self.qpos[0], success=self.qpos[0] == 2)

    def close(self):
        pass
