"""Starts a virtual rig in a process of its own, and writes its rig file."""

import tempfile
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass
from multiprocessing.connection import Connection
from pathlib import Path
from typing import Any

from robotstack.core.errors import RobotstackError
from robotstack.core.process import Child
from robotstack.hardware.config import RigConfig, read_rig, write_rig
from robotstack.hardware.virtual.client import ask_scene, is_running
from robotstack.hardware.virtual.options import VirtualOptions
from robotstack.sim.opengl import load_mujoco


@dataclass(frozen=True)
class VirtualRig:
    path: Path
    config: RigConfig
    process: Child

    def ask(self, command: str, **arguments: Any) -> dict[str, Any]:
        """One of the requests in requests.py, such as `ask("silence", arm="follower_left", motor=4)`."""
        return ask_scene(str(self.config.scene), command=command, **arguments)


@contextmanager
def virtual_rig(path: str | Path, options: VirtualOptions | None = None) -> Iterator[VirtualRig]:
    """The file exists for as long as the rig runs."""
    path = Path(path).expanduser()
    if path.exists() and ((scene := read_rig(path).scene) is None or is_running(scene)):
        raise RobotstackError(f"{path} is the file of a real rig, or of one that is running. Choose another.")
    path.unlink(missing_ok=True)
    with ExitStack() as stack:
        folder = Path(stack.enter_context(tempfile.TemporaryDirectory(prefix="robotstack-rig-")))
        child = stack.enter_context(
            Child("virtual rig", _serve, folder, options or VirtualOptions(), plugins=False)
        )
        config = child.receive()
        write_rig(path, config)
        stack.callback(path.unlink, missing_ok=True)
        yield VirtualRig(path, config, child)


def _serve(parent: Connection, folder: Path, options: VirtualOptions) -> None:
    load_mujoco()
    from robotstack.hardware.virtual.server import serve

    serve(parent, folder, options)
