"""This module makes a trained run or a server the controller of any robot that it fits."""

from dataclasses import replace
from functools import partial
from pathlib import Path

import numpy as np

from robotstack.calibration.views import view_warnings
from robotstack.core.capabilities import Guarded, HasStartPose, SharesFrames, offered
from robotstack.core.chunks import Chunk, Execution
from robotstack.core.cues import notify_soon
from robotstack.core.messages import RobotstackError, warn
from robotstack.core.robot import Observation, Robot, RobotSpec
from robotstack.hardware.gripper import HasGrippers
from robotstack.monitor.executor import MonitoredExecutor, usable_monitor
from robotstack.policies.info import UNSURE, PolicyInfo, WarmUpObservation
from robotstack.policies.runs import Checkpoint, find_checkpoint
from robotstack.runtime.pool import is_watched
from robotstack.runtime.predictor import ProcessPredictor, load_predict
from robotstack.runtime.supervisor import Quit, Supervisor
from robotstack.serving import protocol
from robotstack.serving.client import Server, ServerError, find_server

_GRIPPER_TOLERANCE = 0.1  # radians of the horn


def find_policy(run: str | Path) -> Checkpoint | Server:
    return find_server(run) or find_checkpoint(run)


class PolicyController(MonitoredExecutor):
    """Making one checks the policy against the robot and warms it up, and moves nothing."""

    def __init__(
        self,
        found: Checkpoint | Server,
        robot: Robot,
        execution: Execution,
        device: str,
        supervisor: Supervisor,
    ) -> None:
        spec = robot.spec
        if isinstance(found, Server):
            posed, geared = offered(robot, HasStartPose), offered(robot, HasGrippers)
            found = found.on(spec, posed.start_action if posed else None, geared.grippers if geared else ())
        source = found if isinstance(found, Server) else found.folder
        load = partial(load_predict, source, device, spec.real_time)
        info = found.info
        info.require_fit(spec)
        monitor = usable_monitor(found.monitor(), spec, execution)
        self._robot, self._supervisor, self._policy_cameras = robot, supervisor, tuple(info.cameras)
        self._references = found.reference_frames() if spec.real_time else {}
        if not spec.real_time:
            robot.reset(0)
        seen, self._info = robot.observe(self._policy_cameras), info
        self._warm_up_observation = replace(seen, task=info.tasks[0].sentence) if info.tasks else seen
        self._robot_draws = bool(seen.task or spec.success_rule)  # or it may, at its first reset
        self._has_default = isinstance(found, Server) and protocol.DEFAULT_PROMPT in found.metadata
        self._task: str | None = None
        self._heard: dict[str | None, list[str]] = {}  # each sentence, with the doubts that a person waived
        self.outage: ServerError | None = None
        """Why a real-time robot's server has failed, until `reconnect` succeeds. The robot then holds."""
        if not isinstance(found, Server) or found.card:  # openpi's grippers are converted
            check_calibration(info, spec, supervisor)
        self._sharing = offered(robot, SharesFrames)
        rings = self._sharing.shared_frames(self._policy_cameras) if self._sharing else None
        self._guarded = offered(robot, Guarded)
        clock = self._guarded.clock if self._guarded else None
        self._process = ProcessPredictor(load, len(info.action_names), clock, rings)
        self.latencies = self._process.latencies
        """Seconds that each of this episode's predictions took to arrive."""
        try:
            execution.require_within(self._process.warm_up(self._warm_up_observation))
        except BaseException:
            self.close()
            raise
        self.raises_alarms = self._process.watcher is not None
        """Whether the policy can raise any. A server of an earlier release does not say."""
        if spec.real_time and isinstance(found, Server) and found.cannot_watch:
            warn(f"{found.address} checks for alarms only when it predicts. Upgrade its robotstack.")
        watcher = self._process.watcher if is_watched(robot, execution) else None
        cameras = () if self._sharing else self._policy_cameras
        execution, spec = execution.for_policy(info.horizon), spec.lasting(info.episode_steps)
        super().__init__(self._process, cameras, spec, execution, watcher, monitor)
        self.episode_steps = execution.episode_steps(spec)

    def tell(self, task: str | None) -> None:
        """Take the next episodes' sentence, before anything moves. None leaves it to the robot."""
        self._task = task
        if task or not self._robot_draws:
            self._check_sentence(task)

    def _check_sentence(self, sentence: str | None) -> None:
        """Have the policy read it, which may take seconds, and ask before a real robot acts on a guess."""
        if not self._info.tasks or sentence in self._heard:
            return
        if sentence is None and not self._has_default:
            raise self._info.no_sentence()
        answer = self._process.ask(
            WarmUpObservation(**vars(replace(self._warm_up_observation, task=sentence)))
        )
        doubts = [alarm for alarm in answer.alarms if alarm.startswith(UNSURE) and self._spec.real_time]
        _accept([f"{doubt} {self._info.task_list}" for doubt in doubts], self._supervisor)
        self._heard[sentence] = doubts

    def _note_alarms(self, answer: Chunk, step: int) -> None:
        waived = [doubt for doubts in self._heard.values() for doubt in doubts]
        alarms = tuple(alarm for alarm in answer.alarms if alarm not in waived)
        super()._note_alarms(replace(answer, alarms=alarms), step)

    def reset(self) -> None:
        if self._info.tasks and not self._task:
            self._check_sentence(self._robot.observe().task)
        self.check_views()
        super().reset()
        if self._guarded and self._spec.absolute_actions:
            # A measured pose has sagged from its goal, and a gripper's is not in its action's units.
            self.note_applied(self._guarded.hold())
        self.latencies.clear()
        if self._sharing:  # the policy's process would not notice a stale frame
            self._sharing.watch_cameras(self._policy_cameras)

    def act(self, observation: Observation, step: int) -> np.ndarray | None:
        before = self.monitored
        try:
            return super().act(observation, step)
        except ServerError as error:
            if not self._spec.real_time:
                raise
            self.outage = error
            self.start_afresh()
            self.held_steps += 1
            return self._hold(observation)
        finally:
            if before and (now := self.monitored) and now is not before:
                again = " Backing off to try again." * (now.retries > before.retries)
                notify_soon(
                    "Done." if now.done_step is not None else f"Alarm: {now.alarms[-1].reason}{again}"
                )

    def reconnect(self) -> None:
        """Wait for the server to answer again, which ends the outage, or to fail again."""
        try:
            self._process.warm_up(self._warm_up_observation)
            self.outage = None
        except ServerError as error:
            self.outage = error

    def close(self) -> None:
        self._process.close()

    def check_views(self) -> None:
        """Compare the cameras with their references, once: a wrist camera matches only at the start pose."""
        references, self._references = self._references, {}
        if references:
            views = self._robot.observe(self._policy_cameras).images
            mismatches = view_warnings(views, references, "in the policy's demonstrations")
            _accept(list(mismatches), self._supervisor)


def check_calibration(info: PolicyInfo, spec: RobotSpec, supervisor: Supervisor) -> None:
    """Ask before playing actions that were recorded elsewhere, and may mean something else on this robot."""
    if spec.calibration is None:
        return
    if info.spec is None or info.spec.calibration is None:
        warn("The demonstrations have no calibration, so the grippers may open differently on this rig.")
        if supervisor.terminal.interactive:  # nothing is known to differ, so a script may go on
            _ask_to_go_on(supervisor)
        return
    if spec.gripper_action and not info.spec.gripper_action:
        warn(
            "The demonstrations do not say what a gripper's action means. This rig has gripper_action = "
            f'"{spec.gripper_action}"; check that it had that when they were recorded.'
        )
    mismatches = []
    for name, then in info.spec.calibration.grippers.items():
        now = spec.calibration.grippers.get(name, then)
        if max(abs(now.closed - then.closed), abs(now.open - then.open)) > _GRIPPER_TOLERANCE:
            mismatches.append(
                f"{name}'s gripper is calibrated from {now.closed:.2f} to {now.open:.2f} rad, and was from "
                f"{then.closed:.2f} to {then.open:.2f} in the demonstrations."
            )
    _accept(mismatches, supervisor)


def _accept(mismatches: list[str], supervisor: Supervisor) -> None:
    """Refuse these mismatches, unless a person reads and waives them."""
    if not mismatches:
        return
    if not supervisor.terminal.interactive:
        raise RobotstackError(
            f"{' '.join(mismatches)} Put that right, or run this in a terminal to be asked."
        )
    for mismatch in mismatches:
        warn(mismatch)
    _ask_to_go_on(supervisor)


def _ask_to_go_on(supervisor: Supervisor) -> None:
    if not supervisor.choose("Go on all the same? y or n.", {"y": True, "n": False}):
        raise Quit
