"""A lab's own simulator, with no MuJoCo: a dot that is steered to the middle of its picture."""

import numpy as np

import robotstack as rs
from robotstack.core.robot import SuccessRule


class Dot(rs.Robot):
    spec = rs.RobotSpec(
        name="lab/dot",
        rate_hz=10.0,
        joint_names=("x", "y"),
        action_names=("dx", "dy"),
        action_low=(-0.1, -0.1),
        action_high=(0.1, 0.1),
        absolute_actions=False,
        cameras={"top": (32, 32)},
        default_cameras=("top",),
        episode_steps=12,
        success_rule=SuccessRule("last"),
        simulated=True,
    )

    def reset(self, seed=None):
        self.place, self.time = np.random.default_rng(seed).uniform(0, 1, 2), 0.0

    def observe(self, cameras=()):
        self.spec.check_cameras(cameras)
        image, (x, y) = np.full((32, 32, 3), 90, np.uint8), (self.place * 26).astype(int)
        image[y : y + 6, x : x + 6] = (255, 40, 40)
        images = dict.fromkeys(cameras, image)
        return rs.Observation(self.place.copy(), images, self.time, dict.fromkeys(images, self.time))

    def act(self, action):
        applied = self.spec.checked_action(action).clip(-0.1, 0.1)
        self.place, self.time = (self.place + applied).clip(0, 1), self.time + 0.1
        return rs.Step(applied, success=bool(np.abs(self.place - 0.5).max() < 0.1))

    def close(self):
        pass

    def expert(self):
        return ToTheMiddle()


class ToTheMiddle(rs.Controller):
    def act(self, observation, step):
        return 0.3 * (0.5 - observation.qpos)


rs.register_robot("lab/dot", Dot)
