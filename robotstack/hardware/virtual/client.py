"""This module asks a virtual rig for what a person does at a real one."""

import json
import socket
from pathlib import Path
from typing import Any

from robotstack.core.messages import RobotstackError
from robotstack.hardware.config import RigConfig, read_rig

_TIMEOUT = 120.0  # real seconds


def is_running(path: str) -> bool:
    """Return whether a virtual rig listens on this socket. One that was killed leaves the file behind."""
    with socket.socket(socket.AF_UNIX) as connection:
        connection.settimeout(_TIMEOUT)
        return connection.connect_ex(path) == 0


def ask_scene(path: str, **request: Any) -> dict[str, Any]:
    try:
        with socket.socket(socket.AF_UNIX) as connection:
            connection.settimeout(_TIMEOUT)
            connection.connect(path)
            connection.sendall(json.dumps(request, default=int).encode() + b"\n")
            with connection.makefile() as answers:
                answer = json.loads(answers.readline())
    except (OSError, ValueError) as error:
        raise RobotstackError(
            f"The virtual rig does not answer on {path}. Start it again with `robotstack rig virtual`."
        ) from error
    if "error" in answer:
        raise RobotstackError(f"The virtual rig refused to {request['command']}: {answer['error']}")
    return answer


def read_live_rig(path: str | Path) -> RigConfig:
    """Read the file of a rig that is about to be used, and refuse a virtual one that has stopped."""
    config = read_rig(path)
    if config.scene and not is_running(config.scene):
        raise RobotstackError(
            f"{path} describes a virtual rig that has stopped, and each start of `robotstack rig virtual` "
            "has new ports. Use the file that a running one has written, such as virtual.toml. Or delete "
            f"{path}, and run `robotstack rig init --kit KIT --like virtual.toml --out {path}`."
        )
    return config
