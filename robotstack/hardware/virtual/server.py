"""The virtual rig's process: it answers the buses, steps the bodies, and takes requests on a socket."""

import json
import math
import os
import select
import socket
import time
from contextlib import ExitStack, suppress
from multiprocessing.connection import Connection
from pathlib import Path
from typing import Any

import numpy as np

from robotstack.core.calibration import Calibration
from robotstack.core.clock import SystemClock
from robotstack.core.errors import RobotstackError
from robotstack.hardware.config import ArmConfig, CameraConfig, RigConfig
from robotstack.hardware.virtual import camera
from robotstack.hardware.virtual.arm import Arm
from robotstack.hardware.virtual.leader import Leader
from robotstack.hardware.virtual.monitor import ArmMonitor
from robotstack.hardware.virtual.operator import ScriptedOperator
from robotstack.hardware.virtual.options import VirtualOptions
from robotstack.hardware.virtual.port import Port
from robotstack.hardware.virtual.quirks import QUIRKS
from robotstack.hardware.virtual.requests import Requests
from robotstack.hardware.virtual.world import BASES, World, open_scene

# Seconds on the rig's clock. Real motors answer while they move, but here physics keeps the buses waiting.
# So the bodies move just after a tick's goals, when the buses are quiet, and otherwise at the longest period.
_BODY_PERIOD, _SHORTEST_PERIOD, _AFTER_GOALS = 0.025, 0.01, 0.001
_WATCH_PERIOD = 0.04
_OTHER_WORK = 0.6  # cores that buses, physics, control and recording take in real time
_BUSY_SHARE = 0.6  # of the cores, to leave the cameras room at their low priority


def serve(parent: Connection, folder: Path, options: VirtualOptions) -> None:
    """Sends the parent the rig's config once it is ready, and runs until the parent hangs up."""
    with ExitStack() as stack:
        listener = stack.enter_context(socket.socket(socket.AF_UNIX))
        listener.bind(str(folder / "scene"))
        listener.listen()
        rig = Emulator(folder, options, SystemClock(options.speed or _affordable_speed(options)))
        for port in rig.ports.values():
            stack.callback(port.unplug)
        parent.send(_config(folder, options, rig))
        requests = Requests(rig)
        while parent not in (ready := rig.run_until([parent, listener])):
            assert ready == [listener]
            with suppress(OSError), listener.accept()[0] as client, client.makefile("rw") as stream:
                client.settimeout(1)
                stream.write(json.dumps(requests.answer(stream.readline())) + "\n")
            rig.apply_settings()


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
        self._operator = ScriptedOperator(list(self.leaders.values()), self.world.plan)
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
            busy = bool(ready) or any(port.replying for port in ports)
            if self.clock.now() >= self._bodies_due + busy * _BODY_PERIOD:
                self._move_bodies()

    def apply_settings(self, *names: str) -> None:
        """Call whenever these arms' motors, or any, may have changed."""
        for name in names or self.arms:
            self.leaders.get(name, self.world).apply_settings()
            self.monitors[name].record_motors(self.clock.now())
        self._operator.react(self.clock.now())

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


def _affordable_speed(options: VirtualOptions) -> float:
    if not (options.rendered and options.cameras):
        return 1.0
    with open_scene(options.shifts, options.image_size) as scene:
        scene.observe(options.cameras)
        started = time.process_time()
        for _ in range(3):
            scene.observe(options.cameras)
        cores = (time.process_time() - started) / 3 * options.fps + _OTHER_WORK
    return round(min(max(len(os.sched_getaffinity(0)) * _BUSY_SHARE / cores, 0.01), 1.0), 2)


def _config(folder: Path, options: VirtualOptions, rig: Emulator) -> RigConfig:
    if not rig.arms:
        raise RobotstackError("The virtual rig needs an arm. Give --sides left, right or both.")
    arms = {}
    for name, arm in rig.arms.items():
        port, side = str(rig.ports[name].link), "left" if arm.side == "left" else "right"
        if arm.follower:
            arms[name] = ArmConfig("follower", side, "vx300s", port, *BASES[side])  # type: ignore[arg-type]
        else:
            arms[name] = ArmConfig("leader", side, "wx250s", port)  # type: ignore[arg-type]
    return RigConfig(
        arms,
        Calibration({name: arm.gripper for name, arm in rig.arms.items()}),
        {
            view: CameraConfig("virtual", view, str(folder), options.image_size, options.fps)
            for view in options.cameras
        },
        name="virtual_aloha",
        episode_steps=rig.world.scene.episode_steps,
        clock_speed=rig.clock.speed,
        scene=str(folder / "scene"),
    )
