"""A user can act on these errors. The command prints one as a single message, and exits with status 2."""

import difflib
import math
from collections.abc import Iterable
from importlib.util import find_spec

EXTRAS = {
    "sim": ("mujoco", "dm_control", "gym_aloha", "gymnasium", "gymnasium_robotics", "metaworld", "robosuite"),
    "hardware": ("dynamixel_sdk", "cv2", "pyrealsense2"),
    "hf": ("transformers",),
    "view": ("rerun",),
    "lerobot": ("pyarrow",),
    "cluster": ("ray",),
    "serve": ("msgpack", "websockets"),
    "onnx": ("onnx", "onnxruntime", "onnxscript"),
    **{tracker: (tracker,) for tracker in ("tensorboard", "wandb", "trackio")},
}
"""The modules that each optional part of the install brings."""


class RobotstackError(Exception):
    """Something is wrong with the input or the set-up; the message names the cause and the fix."""


def unknown_name(kind: str, name: str, choices: Iterable[str]) -> RobotstackError:
    """Return the error for a mistyped name, with the nearest valid one and the list of them all."""
    valid = list(choices)
    nearest = difflib.get_close_matches(name, valid, n=1)
    hint = f" Did you mean {nearest[0]!r}?" if nearest else ""
    return RobotstackError(f"Unknown {kind} {name!r}.{hint} Choose from: {', '.join(valid) or '(none)'}.")


def require_extra(module: str, extra: str) -> None:
    """Refuse, with the install command, unless an optional top-level module is installed."""
    if find_spec(module) is None:
        raise RobotstackError(
            f"This needs {module}, which is not installed. "
            f'In the robotstack checkout, run: pip install -c constraints.txt ".[{extra}]"'
        )


def require_at_least(minimum: float, **settings: float | None) -> None:
    require_between(minimum, math.inf, **settings)


def require_between(low: float, high: float, **settings: float | None) -> None:
    """Refuse any named setting that is outside these limits, or not finite. None means unset, and passes."""
    for name, value in settings.items():
        if value is not None and not (low <= value <= high and value < math.inf):
            allowed = f"of at least {low}" if high == math.inf else f"from {low:,} to {high:,}"
            raise RobotstackError(f"{name} is {value}; give a number {allowed}.")
