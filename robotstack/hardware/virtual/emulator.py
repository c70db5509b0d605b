"""This module is the virtual rig's event loop: it answers the buses, and steps the bodies."""

import json
import math
import os
import select
import time
from pathlib import Path
from typing import Any

import numpy as np

from robotstack.core.clock import SystemClock
from robotstack.core.messages import RobotstackError
from robotstack.hardware.clock import LockstepClock
from robotstack.hardware.virtual import camera
from robotstack.hardware.virtual.arm import Arm, ArmMonitor
from robotstack.hardware.virtual.bus import Instruction, Port
from robotstack.hardware.virtual.options import VirtualOptions
from robotstack.hardware.virtual.scene import open_scene
from robotstack.hardware.virtual.teleoperator import Leader, ScriptedTeleoperator
from robotstack.hardware.virtual.world import World

# Seconds on the rig's clock. Real motors answer while they move, but here physics keeps the buses waiting.
# So the bodies move just after a tick's goals, when the buses are quiet, and otherwise at the longest period.
_BODY_PERIOD, _SHORTEST_PERIOD, _AFTER_GOALS = 0.025, 0.01, 0.001
_WATCH_PERIOD = 0.04
# In lockstep: how far the clock may run ahead of this loop, and past a frame that is due. Both are well
# inside the driver's timeouts.
_AHEAD_OF_LOOP, _AHEAD_OF_CAMERA = 0.018, 0.05
_CAMERA_DEAD_AFTER = 10.0  # real seconds
_OTHER_WORK = 0.6  # cores that buses, physics, control and recording take in real time
_BUSY_SHARE = 0.6  # of the cores, to leave the cameras room at their low priority


class Emulator:
    def __init__(self, folder: Path, options: VirtualOptions, clock: SystemClock) -> None:
        if not options.sides:
            raise RobotstackError("The virtual rig needs an arm. Give --sides left, right or both.")
        self.clock, now = clock, clock.now()
        roles = (True, False) if options.leaders else (True,)
        sides, harsh = sorted({*options.sides}), options.quirks == "harsh"
        arms = [Arm(side, role, harsh, options.kit) for role in roles for side in sides]
        self.arms = {arm.name: arm for arm in arms}
        self.world = World([arm for arm in arms if arm.follower], options, now)
        self.leaders = {arm.name: Leader(arm, now) for arm in arms if not arm.follower}
        self.ports = {arm.name: Port(folder / f"ttyDXL_{arm.name}", arm.bus, clock) for arm in arms}
        self.monitors = {arm.name: ArmMonitor(arm) for arm in arms}
        self.shared = np.memmap(folder / camera.POSE_FILE, camera.SHARED, "w+", shape=1)[0]
        rendering = {"rendered": options.rendered, "shifts": options.shifts, "kit": options.kit}
        self.views = rendering["views"] = options.views
        rendering["task"], self.shared["began"] = options.task, math.inf
        (folder / camera.RENDERING_FILE).write_text(json.dumps(rendering))
        self.teleoperator = ScriptedTeleoperator(list(self.leaders.values()), self.world)
        self._moved_at = self._bodies_due = self._watch_due = self._ticked_at = now

    def run_until(self, others: list[Any]) -> list[Any]:
        """Run until one of these can be read, and return those that can."""
        while True:
            ports = [port for port in self.ports.values() if port.plugged]
            ready = select.select([*ports, *others], [], [], self._longest_wait(ports))[0]
            for name in (name for name, port in self.ports.items() if port in ready):
                port, arrival = self.ports[name], time.monotonic()
                if name in self.leaders:  # moving one is cheap, so its readings can be of this very moment
                    self.leaders[name].advance(self.clock.now())
                    self.monitors[name].record_motion()
                for request in port.requests():
                    port.answer(request, arrival)
                    if request.instruction in (Instruction.WRITE, Instruction.SYNC_WRITE, Instruction.REBOOT):
                        self.apply_settings(name)
                        soon = max(self.clock.now() + _AFTER_GOALS, self._moved_at + _SHORTEST_PERIOD)
                        self._bodies_due = min(self._bodies_due, soon)
            if found := [item for item in others if item in ready]:
                return found
            # Replies come first, unless the bodies are a whole period late.
            replying = ready or any(port.replies for port in ports)
            if self.clock.now() >= self._bodies_due + (_BODY_PERIOD if replying else 0):
                self._move_bodies()

    def apply_settings(self, *names: str) -> None:
        """Call this whenever these arms' motors, or any, may have changed."""
        for name in names or self.arms:
            self.arms[name].find_drivers()
            if name not in self.leaders:
                self.world.set_servos(self.arms[name])
            self.monitors[name].record_motors(self.clock.now())
        self.teleoperator.react(self.clock.now())
        self._record_support()

    def share_pose(self) -> None:
        self.shared["qpos"][: self.world.model.nq] = self.world.data.qpos

    def _record_support(self) -> None:
        for name, leader in self.leaders.items():
            self.monitors[name].unsupported |= leader.unsupported(self.clock.now())

    def _longest_wait(self, ports: list[Port]) -> float:
        """Deliver due replies, and return the real seconds until the next one, or the bodies, are due."""
        reply_due = min((port.deliver() for port in ports), default=math.inf)
        if reply_due < math.inf:
            wait = reply_due - time.monotonic()
        else:
            wait = (self._bodies_due - self.clock.now()) / self.clock.speed
        if isinstance(self.clock, LockstepClock):
            running = self.shared["seen_at"] > time.monotonic() - _CAMERA_DEAD_AFTER
            frame_due = self.shared["due"].min(where=running, initial=math.inf)
            self.clock.allow(_AHEAD_OF_LOOP, frame_due + _AHEAD_OF_CAMERA)
            wait = min(wait, _AHEAD_OF_LOOP / 2 / self.clock.speed)
        return max(wait, 0.0)

    def _move_bodies(self) -> None:
        now = self.clock.now()
        self._moved_at, self._bodies_due = now, now + _BODY_PERIOD
        self.world.advance(now)
        for leader in self.leaders.values():
            leader.advance(now)
        goals = next(iter(self.monitors.values())).goals  # a follower's
        if goals and goals[-1][0] > self._ticked_at:
            self._ticked_at = goals[-1][0]
            self.teleoperator.tick(now)
        for monitor in self.monitors.values():
            monitor.record_motion()
        self._record_support()
        self.share_pose()
        if now >= self._watch_due:
            self._watch_due = now + _WATCH_PERIOD
            self.world.score_task(now - self.shared["began"])
            for port in self.ports.values():
                port.end_abandoned_exclusion()
            # A leader has no physics, and its operator can hold it against its motors for any time.
            arms = self.arms.values()
            tripped = [motor.supervise(now, arm.follower) for arm in arms for motor in arm.motors]
            if any(tripped):
                self.apply_settings()


def affordable_speed(options: VirtualOptions) -> float:
    if not (options.rendered and options.cameras):
        return 1.0
    with open_scene(options.shifts, options.image_size, options.kit, options.task) as scene:
        scene.draw(options.cameras[0])
        started = time.process_time()
        for view in options.cameras * 3:
            scene.develop(scene.draw(view), view, 0.0)
        cores = (time.process_time() - started) / 3 * options.fps + _OTHER_WORK
    return round(min(max(len(os.sched_getaffinity(0)) * _BUSY_SHARE / cores, 0.01), 1.0), 2)
