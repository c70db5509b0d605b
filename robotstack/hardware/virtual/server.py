"""The virtual rig's process: it runs the emulator, and takes requests on a socket."""

import json
import math
import os
import socket
import time
from contextlib import ExitStack, suppress
from multiprocessing.connection import Connection
from pathlib import Path
from typing import Literal

from robotstack.core.calibration import Calibration
from robotstack.core.clock import SystemClock
from robotstack.core.errors import RobotstackError
from robotstack.hardware.clock import FILE_BYTES, LockstepClock
from robotstack.hardware.config import ArmConfig, CameraConfig, RigConfig
from robotstack.hardware.virtual.emulator import Emulator
from robotstack.hardware.virtual.kits import KITS
from robotstack.hardware.virtual.options import VirtualOptions
from robotstack.hardware.virtual.requests import Requests
from robotstack.hardware.virtual.scene import open_scene
from robotstack.hardware.virtual.world import BASES

_OTHER_WORK = 0.6  # cores that buses, physics, control and recording take in real time
_BUSY_SHARE = 0.6  # of the cores, to leave the cameras room at their low priority


def serve(parent: Connection, folder: Path, options: VirtualOptions) -> None:
    """Sends the parent the rig's config once it is ready, and runs until the parent hangs up."""
    with ExitStack() as stack:
        listener = stack.enter_context(socket.socket(socket.AF_UNIX))
        listener.bind(str(folder / "scene"))
        listener.listen()
        clock = SystemClock(options.speed or _affordable_speed(options))
        if options.lockstep:
            (folder / "clock").write_bytes(bytes(FILE_BYTES))
            clock = LockstepClock(clock.speed, str(folder / "clock"))
            clock.allow(0)
            stack.callback(clock.allow, math.inf)
        rig = Emulator(folder, options, clock)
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


def _affordable_speed(options: VirtualOptions) -> float:
    if not (options.rendered and options.cameras):
        return 1.0
    with open_scene(options.shifts, options.image_size, options.kit) as scene:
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
        side: Literal["left", "right"] = "left" if arm.side == "left" else "right"
        port = str(rig.ports[name].link)
        if arm.follower:
            (x, y, _), yaw = BASES[side]
            arms[name] = ArmConfig(
                "follower", side, arm.model, port, (x, y, KITS[options.kit].base_height), yaw
            )
        else:
            arms[name] = ArmConfig("leader", side, arm.model, port)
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
        clock_file=str(folder / "clock") if options.lockstep else None,
    )
