"""This module presents any simulated robot as a Gymnasium environment, for algorithms of your own."""

from collections.abc import Sequence
from typing import Any

import gymnasium
import numpy as np
from gymnasium import spaces

from robotstack.core.loop import judge
from robotstack.core.messages import RobotstackError
from robotstack.core.robot import Step
from robotstack.core.seeds import MAX_SEED
from robotstack.sim.robot import SimRobot


class GymnasiumView(gymnasium.Env):
    """An observation is a dict: `qpos` and `state` where the robot gives them, and an image by camera.

    An episode is truncated at the protocol's length, and never terminates. `info["success"]` is the step's
    flag; the last step's info also has `is_success`, the episode's success under the protocol's rule.
    """

    def __init__(self, robot: SimRobot, cameras: Sequence[str] | None = None) -> None:
        spec = robot.spec
        self.robot = robot
        self.metadata = {"render_modes": ["rgb_array"], "render_fps": spec.rate_hz}
        self.render_mode = "rgb_array"
        self._cameras = spec.default_cameras if cameras is None else tuple(cameras)
        self._steps: list[Step] = []
        robot.reset(0)
        self.action_space = spaces.Box(
            np.array(spec.action_low), np.array(spec.action_high), dtype=np.float64
        )
        parts: dict[str, gymnasium.Space] = {
            name: spaces.Box(0, 255, value.shape, np.uint8)
            if name in self._cameras
            else spaces.Box(-np.inf, np.inf, value.shape, np.float64)
            for name, value in self._observe().items()
        }
        if not parts:
            raise RobotstackError(f"{spec.name} would show nothing. Give a camera, or state=True.")
        self.observation_space = spaces.Dict(parts)

    def reset(self, *, seed: int | None = None, options: dict[str, Any] | None = None) -> tuple[Any, dict]:
        super().reset(seed=seed)
        self.robot.reset(int(self.np_random.integers(MAX_SEED)) if seed is None else seed)
        self._steps = []
        return self._observe(), {}

    def step(self, action: np.ndarray) -> tuple[Any, float, bool, bool, dict[str, Any]]:
        self._steps.append(step := self.robot.act(action))
        truncated = len(self._steps) >= self.robot.spec.episode_steps
        info = {} if step.success is None else {"success": step.success}
        if truncated and info:
            info["is_success"] = bool(judge(self.robot.spec, self._steps).success)
        return self._observe(), step.reward or 0.0, False, truncated, info

    def render(self) -> Any:
        camera = (self._cameras or self.robot.spec.default_cameras)[0]
        return self.robot.observe([camera]).images[camera]

    def close(self) -> None:
        self.robot.close()

    def _observe(self) -> dict[str, np.ndarray]:
        seen = self.robot.observe(self._cameras)
        vectors = {"qpos": seen.qpos, "state": seen.state}
        return {
            name: value for name, value in vectors.items() if value is not None and value.size
        } | seen.images
