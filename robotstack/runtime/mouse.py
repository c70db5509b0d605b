"""This module lets a person drag a simulated ALOHA's grippers in a browser."""

import time
from collections.abc import Callable
from itertools import count
from typing import Any

import numpy as np
from scipy.spatial.transform import Rotation

from robotstack.core.clock import SystemClock
from robotstack.core.robot import Observation, Robot
from robotstack.hardware.config import SIDES
from robotstack.runtime.by_hand import ByHand
from robotstack.runtime.supervisor import Supervisor
from robotstack.sim.aloha.expert import CLOSED, OPEN, STEEP
from robotstack.sim.aloha.robot import ARM_POSITIONS
from robotstack.sim.aloha.steering import SteeredArm

PAUSE = 0.2
"""Seconds of a pause that an episode keeps. After them, time stands still until something is asked for."""
_STILL_ACTION, _STILL_SCENE = 0.02, 0.03  # radians or metres a second
_LONGEST_SETTLING = 2.0  # seconds, since an object may tremble between the fingers for ever
_ARROWS, _RINGS = 0.08, (0.15, 0.18, 0.21)  # viser's scales, in metres
_HELP = "Drag an arrow or a square to move a gripper, and an arc to turn it."


class Mouse(ByHand):
    """The page's buttons act as the terminal's keys. A drag moves a handle, which the arm follows."""

    def __init__(self, robot: Robot, supervisor: Supervisor, recording: bool = True) -> None:
        super().__init__(robot, supervisor, SystemClock(), recording)
        self._handles = [Handle(self._viewer.scene, self._viewer.gui, side) for side in SIDES]
        self._running = False
        self._start = self._button("Start", self._begin, "green")
        self._keep = self._button("Keep", lambda: self._end("\n"), "green")
        self._discard = self._button("Discard", lambda: self._end("d"), "orange")
        self._button("Quit", lambda: supervisor.press("q"), "red").visible = True

    def reset(self) -> None:
        super().reset()
        robot = self._robot
        self._action = robot.observe().qpos
        poses = zip(SIDES, self._action.reshape(2, 7), strict=True)
        self._arms = [SteeredArm(robot.model, side, pose, robot.spec.rate_hz) for side, pose in poses]
        self._running, self._start.visible = not self._recording, self._recording
        self._say("Press Start.")
        while not self._running:
            self._wait()
        for handle, arm in zip(self._handles, self._arms, strict=True):
            handle.show(*arm.tips(arm.pose), arm.pose[6])
        self._start.visible, self._keep.disabled = False, True
        self._keep.visible = self._discard.visible = self._recording
        self._still = self._unasked = np.inf  # seconds, of the scene and of the actions

    def finish(self) -> None:
        self._running = self._keep.visible = self._discard.visible = False
        for handle in self._handles:
            handle.hide()
        super().finish()

    def _decide(self, observation: Observation, step: int) -> np.ndarray:
        period, data = self._ticker.period, self._robot.data
        if self._keep.disabled is self._goal_met:
            self._keep.disabled = not self._goal_met
        self._say("The goal is met." if self._goal_met else _HELP)
        speeds = np.abs([*np.asarray(observation.qvel), *data.qvel[ARM_POSITIONS:]])
        self._still = self._still + period if speeds.max() < _STILL_SCENE or not step else 0.0
        while True:
            seen = [handle.state() for handle in self._handles]  # first, so that no click is slept through
            pairs = zip(self._arms, self._handles, strict=True)
            action = np.concatenate([arm.step(*handle.goal()) for arm, handle in pairs])
            asked = np.abs(action - self._action).max() > _STILL_ACTION * period
            self._unasked = 0.0 if asked else self._unasked + period
            if self._unasked <= PAUSE or (not self._still and self._unasked <= _LONGEST_SETTLING):
                self._action = action
                return action
            self._viewer.update()
            while seen == [handle.state() for handle in self._handles]:
                self._wait()
            self._ticker.restart()

    def _wait(self) -> None:
        time.sleep(self._ticker.period)
        self._supervisor.poll()

    def _begin(self) -> None:
        self._running = self._running or self._start.visible

    def _end(self, key: str) -> None:
        """The second half of a double click must not end the next episode."""
        if self._running and self._keep.visible:
            self._running = False
            self._supervisor.press(key)

    def _button(self, label: str, act: Callable[[], None], colour: str) -> Any:
        return _button(self._viewer.gui, label, act, color=colour)


class Handle:
    """This is a gripper's goal in the page: arrows along the table, which carry a gimbal of three arcs."""

    def __init__(self, scene: Any, gui: Any, side: str) -> None:
        self._scene, self._side, self._numbers = scene, side, count()
        self._parts: list[Any] = []
        self._grip = CLOSED
        self._buttons = [
            _button(gui, f"Open {side}", lambda: self._set_grip(OPEN)),
            _button(gui, f"Close {side}", lambda: self._set_grip(CLOSED)),
            _button(gui, f"Point {side} down", self._point_down),
        ]

    def show(self, position: np.ndarray, rotation: Rotation, grip: float) -> None:
        # The name is new, so that a drag which began in the last episode moves nothing in this one.
        name, add = f"/{self._side}_{next(self._numbers)}", self._scene.add_transform_controls
        parts = [add(name, _ARROWS, disable_rotations=True, depth_test=False, position=position)]
        # It shows what the finger tips are above.
        self._scene.add_line_segments(f"{name}/plumb", np.array([[(0, 0, 0), (0, 0, -0.4)]]), (255, 200, 0))
        for axis, angle, scale in zip("zyx", rotation.as_euler("ZYX"), _RINGS, strict=True):
            name, others = f"{name}/{axis}", tuple(other != axis for other in "xyz")
            only_arc = {"active_axes": others, "disable_axes": True, "disable_sliders": True}
            parts.append(add(name, scale, depth_test=False, wxyz=_turn(axis, angle), **only_arc))
        self._parts, self._grip = parts, grip
        for button in self._buttons:
            button.visible = True

    def hide(self) -> None:
        for button in self._buttons:
            button.visible = False
        parts, self._parts = self._parts, []
        for part in reversed(parts):
            part.remove()

    def state(self) -> list[float]:
        """Return the position, the three arcs' quaternions, and the grip."""
        arrows, *arcs = self._parts
        return np.nan_to_num([*arrows.position, *(x for arc in arcs for x in arc.wxyz), self._grip]).tolist()

    def goal(self) -> tuple[np.ndarray, Rotation, float]:
        state = np.array(self.state())
        yaw, pitch, roll = Rotation.from_quat(state[3:-1].reshape(3, 4), scalar_first=True)
        return state[:3], yaw * pitch * roll, state[-1]

    def _set_grip(self, grip: float) -> None:
        self._grip = grip

    def _point_down(self) -> None:
        for pitch in self._parts[2:3]:
            pitch.wxyz = _turn("y", np.radians(STEEP))


def _turn(axis: str, angle: float) -> np.ndarray:
    return Rotation.from_euler(axis, angle).as_quat(scalar_first=True)


def _button(gui: Any, label: str, act: Callable[[], None], **looks: Any) -> Any:
    async def clicked(event: object) -> None:  # viser keeps the order of those that are async
        act()

    button = gui.add_button(label, visible=False, **looks)
    button.on_click(clicked)
    return button
