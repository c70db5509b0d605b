"""These contract suites check what every robot, simulator, policy and encoder promises. They need pytest.

Subclass one in a test file of your own, and give it the fixture that its docstring names.
"""

from importlib import import_module
from typing import Any

import pytest

# Each loads on first use, so that testing a robot costs neither torch nor MuJoCo.
_HOMES = {
    "EncoderContract": "encoder",
    "PolicyContract": "policy",
    "RobotContract": "robot",
    "SimulationContract": "simulation",
    "untrained_policy": "policy",
}
__all__ = list(_HOMES)
pytest.register_assert_rewrite(*{f"{__name__}.{home}" for home in _HOMES.values()})


def __getattr__(name: str) -> Any:
    if name not in _HOMES:
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
    return getattr(import_module(f"{__name__}.{_HOMES[name]}"), name)
