"""A plug-in with an operator: a point slides to a goal, which in the first three scenes lies to its right."""

import numpy as np

import robotstack as rs
from robotstack.core.robot import SuccessRule
from robotstack.sim.operator import SimulatedOperator


class Slider(rs.Robot):
    spec = rs.RobotSpec(
        name="test/slider",
        rate_hz=10.0,
        joint_names=("x",),
        action_names=("move",),
        action_low=(-1.0,),
        action_high=(1.0,),
        absolute_actions=False,
        cameras={"top": (48, 64)},
        default_cameras=("top",),
        episode_steps=12,
        success_rule=SuccessRule("last"),
        simulated=True,
    )

    def reset(self, seed=None):
        side = 1 if seed < 3 or seed % 2 else -1
        self.x, self.goal = 0.0, side * np.random.default_rng(seed).uniform(0.5, 1)

    def observe(self, cameras=()):
        image = np.full((48, 64, 3), 90, np.uint8)
        for row, (at, colour) in enumerate([(self.x, (255, 0, 0)), (self.goal, (0, 0, 255))]):
            column = int(28 + 24 * np.clip(at, -1, 1))
            image[10 + 16 * row : 18 + 16 * row, column : column + 8] = colour
        state = np.array([self.x, self.goal])
        return rs.Observation(state[:1], dict.fromkeys(cameras, image), state=state)

    def act(self, action):
        action = np.clip(action, -1, 1)
        self.x += 0.2 * action[0]
        return rs.Step(action, success=self.arrived())

    def arrived(self):
        return bool(abs(self.goal - self.x) < 0.25)

    def close(self):
        pass

    def expert(self):
        return Expert(self)

    def operator(self):
        return Operator(self)


class Expert(rs.Controller):
    def __init__(self, robot):
        self._robot = robot

    def act(self, observation, step):
        return np.clip([2 * (self._robot.goal - self._robot.x)], -1, 1)


class Operator(SimulatedOperator):
    def __init__(self, robot):
        super().__init__(robot.spec.rate_hz)
        self._robot = robot

    def _solved(self):
        return self._robot.arrived()

    def _gone_wrong(self, step):
        return not self._solved() and (step > 8 or self._robot.x * self._robot.goal < 0)

    def _recovered(self, step):
        return self._solved_steps > 4

    def _correct(self, observation, step):
        return Expert(self._robot).act(observation, step)


class Unattended(Slider):
    operator = property()  # which makes the attribute absent


rs.register_robot("test/slider", Slider)
rs.register_robot("test/unattended", Unattended)
