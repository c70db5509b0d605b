"""The virtual rig's event loop: it answers the buses, and steps the bodies."""

import json
import math
import select
import time
from pathlib import Path
from typing import Any

import numpy as np

from robotstack.core.clock import SystemClock
from robotstack.hardware.virtual import camera
from robotstack.hardware.virtual.arm import Arm
from robotstack.hardware.virtual.leader import Leader
from robotstack.hardware.virtual.monitor import ArmMonitor
from robotstack.hardware.virtual.options import VirtualOptions
from robotstack.hardware.virtual.port import Port
from robotstack.hardware.virtual.quirks import QUIRKS
from robotstack.hardware.virtual.teleoperator import ScriptedTeleoperator
from robotstack.hardware.virtual.world import World

# Seconds on the rig's clock. Real motors answer while they move, but here physics keeps the buses waiting.
# So the bodies move just after a tick's goals, when the buses are quiet, and otherwise at the longest period.
_BODY_PERIOD, _SHORTEST_PERIOD, _AFTER_GOALS = 0.025, 0.01, 0.001
_WATCH_PERIOD = 0.04


class Emulator:
    def __init__(self, folder: Path, options: VirtualOptions, clock: SystemClock) -> None:
        self.clock, now = clock, clock.now()
        roles = (True, False) if options.leaders else (True,)
        arms = [
            Arm(side, role, QUIRKS[options.quirks]) for role in roles for side in sorted({*options.sides})
        ]
        self.arms = {arm.name: arm for arm in arms}
        self.world = World([arm for arm in arms if arm.follower], options.shifts, now)
        self.leaders = {arm.name: Leader(arm, now) for arm in arms if not arm.follower}
        self.ports = {arm.name: Port(folder / f"ttyDXL_{arm.name}", arm.bus, clock) for arm in arms}
        self.monitors = {arm.name: ArmMonitor(arm) for arm in arms}
        self.shared = np.memmap(folder / camera.POSE_FILE, camera.SHARED, "w+", shape=1)[0]
        (folder / camera.RENDERING_FILE).write_text(
            json.dumps({"rendered": options.rendered, "shifts": options.shifts})
        )
        self._teleoperator = ScriptedTeleoperator(list(self.leaders.values()), self.world.plan)
        self._moved_at = self._bodies_due = self._watch_due = now

    def run_until(self, others: list[Any]) -> list[Any]:
        """Until one of these can be read."""
        while True:
            ports = [port for port in self.ports.values() if port.plugged]
            wake = min((port.deliver() for port in ports), default=math.inf)
            wake = self._bodies_due / self.clock.speed if wake == math.inf else wake
            ready = select.select([*ports, *others], [], [], max(0, wake - time.monotonic()))[0]
            for port in (port for port in ports if port in ready):
                arrival = time.monotonic()
                for request in port.requests():
                    port.answer(request, arrival)
                    if request.changes_a_motor:
                        self.apply_settings(port.link.name.removeprefix("ttyDXL_"))
                        soon = max(self.clock.now() + _AFTER_GOALS, self._moved_at + _SHORTEST_PERIOD)
                        self._bodies_due = min(self._bodies_due, soon)
            if found := [item for item in others if item in ready]:
                return found
            # Replies come first, unless the bodies are a whole period late.
            due = self._bodies_due
            if ready or any(port.replying for port in ports):
                due += _BODY_PERIOD
            if self.clock.now() >= due:
                self._move_bodies()

    def apply_settings(self, *names: str) -> None:
        """Call whenever these arms' motors, or any, may have changed."""
        for name in names or self.arms:
            self.leaders.get(name, self.world).apply_settings()
            self.monitors[name].record_motors(self.clock.now())
        self._teleoperator.react(self.clock.now())

    def _move_bodies(self) -> None:
        now = self.clock.now()
        self._moved_at, self._bodies_due = now, now + _BODY_PERIOD
        self.world.advance(now)
        for leader in self.leaders.values():
            leader.advance(now)
        for monitor in self.monitors.values():
            monitor.record_motion()
        self.shared["qpos"] = self.world.data.qpos
        if now >= self._watch_due:
            self._watch_due = now + _WATCH_PERIOD
            self.world.score_task()
            if sum(motor.supervise(now) for arm in self.arms.values() for motor in arm.motors):
                self.apply_settings()
