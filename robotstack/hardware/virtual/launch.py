"""This module starts a virtual rig in a process of its own, and writes its rig file."""

import json
import math
import socket
import tempfile
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager, suppress
from dataclasses import dataclass, replace
from multiprocessing.connection import Connection
from pathlib import Path
from typing import Any

from robotstack.core.clock import SystemClock
from robotstack.core.messages import RobotstackError
from robotstack.core.process import Child
from robotstack.core.robot import Calibration
from robotstack.hardware.clock import FILE_BYTES, LockstepClock
from robotstack.hardware.config import CameraConfig, RigConfig, read_rig, write_rig
from robotstack.hardware.virtual.client import ask_scene, is_running
from robotstack.hardware.virtual.options import VirtualOptions
from robotstack.sim.opengl import load_mujoco


@dataclass(frozen=True)
class VirtualRig:
    path: Path
    config: RigConfig
    process: Child

    def ask(self, command: str, **arguments: Any) -> dict[str, Any]:
        """Make one of the requests in requests.py, such as `ask("silence", arm="follower_left", motor=4)`."""
        return ask_scene(str(self.config.scene), command=command, **arguments)


@contextmanager
def virtual_rig(path: str | Path, options: VirtualOptions | None = None) -> Iterator[VirtualRig]:
    """Run a virtual rig. Its rig file exists for as long as it runs."""
    path, options = Path(path).expanduser(), options or VirtualOptions()
    if path.exists() and ((scene := read_rig(path).scene) is None or is_running(scene)):
        raise RobotstackError(f"{path} is the file of a real rig, or of one that is running. Choose another.")
    path.unlink(missing_ok=True)
    with ExitStack() as stack:
        folder = Path(stack.enter_context(tempfile.TemporaryDirectory(prefix="robotstack-rig-")))
        child = stack.enter_context(Child("virtual rig", _serve, folder, options, plugins=False))
        config = child.receive()
        write_rig(path, config)
        stack.callback(path.unlink, missing_ok=True)
        yield VirtualRig(path, config, child)


def _serve(parent: Connection, folder: Path, options: VirtualOptions) -> None:
    """Send the parent the rig's config once it is ready, and answer requests until the parent hangs up."""
    load_mujoco()
    from robotstack.hardware.virtual.emulator import Emulator, affordable_speed
    from robotstack.hardware.virtual.requests import Requests

    with ExitStack() as stack:
        listener = stack.enter_context(socket.socket(socket.AF_UNIX))
        listener.bind(scene := str(folder / "scene"))
        listener.listen()
        clock, clock_file = SystemClock(options.speed or affordable_speed(options)), None
        if options.lockstep:
            clock_file = str(folder / "clock")
            Path(clock_file).write_bytes(bytes(FILE_BYTES))
            clock = LockstepClock(clock.speed, clock_file)
            clock.allow(0)
            stack.callback(clock.allow, math.inf)
        rig = Emulator(folder, options, clock)
        for port in rig.ports.values():
            stack.callback(port.unplug)
        camera = CameraConfig("virtual", device=str(folder), size=options.image_size, fps=options.fps)
        config = RigConfig(
            {name: arm.config(str(rig.ports[name].link)) for name, arm in rig.arms.items()},
            Calibration({name: arm.gripper for name, arm in rig.arms.items()}),
            {view: replace(camera, serial=view) for view in options.cameras},
            name="virtual_aloha",
            episode_steps=rig.world.twin.episode_steps,
            clock_speed=clock.speed,
            scene=scene,
            clock_file=clock_file,
        )
        parent.send(config)
        requests = Requests(rig)
        while parent not in rig.run_until([parent, listener]):
            with suppress(OSError), listener.accept()[0] as client, client.makefile("rw") as stream:
                client.settimeout(1)
                stream.write(json.dumps(requests.answer(stream.readline())) + "\n")
            rig.apply_settings()
