"""A trained run as a controller of any robot, once it is known to fit."""

from collections.abc import Callable, Collection, Iterator

import numpy as np

from robotstack.calibration.views import view_warnings
from robotstack.core.chunks import ChunkExecutor, Execution
from robotstack.core.controller import Controller
from robotstack.core.progress import warn
from robotstack.core.robot import Observation, Robot, RobotSpec
from robotstack.core.terminal import Terminal
from robotstack.hardware.rig import Rig
from robotstack.policies.info import PolicyInfo
from robotstack.policies.runs import Checkpoint
from robotstack.runtime.operators import Quit
from robotstack.runtime.predictor import Predict, ProcessPredictor, WithLatestFrames

_GRIPPER_TOLERANCE = 0.1  # radians of the horn
_AT_THE_START = 0.1  # radians


class Deployed(Controller):
    """Making one checks the policy against the robot and warms it up, and moves nothing."""

    def __init__(
        self,
        checkpoint: Checkpoint,
        load: Callable[[], Predict],
        robot: Robot,
        execution: Execution,
        terminal: Terminal,
    ) -> None:
        info = checkpoint.description.info
        info.require_fit(robot.spec)
        self._robot, self._terminal, self._cameras = robot, terminal, tuple(info.cameras)
        self._references = checkpoint.reference_frames() if isinstance(robot, Rig) else {}
        if robot.spec.simulated:
            robot.reset(0)
        seen = robot.observe(self._cameras)
        self._confirm(list(calibration_warnings(info, robot.spec)))
        # A wrist camera shows the reference view only from the start pose.
        if isinstance(robot, Rig) and np.abs(seen.qpos - robot.start_action).max() < _AT_THE_START:
            self.check_views()
        clock, sent = None, self._cameras
        if isinstance(robot, Rig):
            clock, sent = robot.clock, ()
            load = WithLatestFrames(load, {name: robot.cameras.rings[name] for name in self._cameras})
        self._predictor = ProcessPredictor(load, len(info.action_names), clock)
        try:
            execution.require_within(self._predictor.warm_up(seen))
        except BaseException:
            self.close()
            raise
        self.executor = ChunkExecutor(self._predictor, sent, robot.spec, execution)

    def reset(self) -> None:
        self.check_views()
        self.executor.reset()
        if isinstance(self._robot, Rig):
            self._robot.cameras.watch(self._cameras)  # the policy's process would not notice a stale frame

    def cameras(self, step: int) -> Collection[str]:
        return self.executor.cameras(step)

    def act(self, observation: Observation, step: int) -> np.ndarray:
        return self.executor.act(observation, step)

    def close(self) -> None:
        self._predictor.close()

    def check_views(self) -> None:
        """Once, with the arms in the start pose."""
        references, self._references = self._references, {}
        if references:
            views = self._robot.observe(self._cameras).images
            self._confirm(list(view_warnings(views, references, "in the policy's demonstrations")))

    def _confirm(self, warnings: list[str]) -> None:
        for warning in warnings:
            warn(warning)
        asks = warnings and self._terminal.interactive
        if asks and not self._terminal.choose("Go on all the same? y or n.", {"y": True, "n": False}):
            raise Quit


def calibration_warnings(info: PolicyInfo, spec: RobotSpec) -> Iterator[str]:
    if spec.calibration is None:
        return
    if info.spec is None or info.spec.calibration is None:
        yield "The policy's data has no calibration, so its grippers may open differently on this rig."
        return
    for name, then in info.spec.calibration.grippers.items():
        now = spec.calibration.grippers.get(name, then)
        if max(abs(now.closed - then.closed), abs(now.open - then.open)) > _GRIPPER_TOLERANCE:
            yield (
                f"{name}'s gripper is calibrated from {now.closed:.2f} to {now.open:.2f} rad, and was from "
                f"{then.closed:.2f} to {then.open:.2f} in the policy's demonstrations."
            )
