"""Virtual rigs for tests, and how to judge what their arms went through."""

import dataclasses
from contextlib import contextmanager

import numpy as np

from robotstack.hardware.config import Limits, write_rig
from robotstack.hardware.virtual.launch import virtual_rig
from robotstack.hardware.virtual.options import VirtualOptions

SPEED_LIMIT = Limits().speed
TICK = 2 * np.pi / 4096


@contextmanager
def quick_rig(folder, **options):
    """With cheap frames, short episodes and brisk resets. Its clock stops while it waits for the CPU."""
    defaults = {
        "rendered": False,
        "cameras": ("top",),
        "image_size": (48, 64),
        "speed": 1.0,
        "lockstep": True,
    }
    with virtual_rig(folder / "rig.toml", VirtualOptions(**defaults | options)) as rig:
        write_rig(rig.path, dataclasses.replace(rig.config, episode_steps=25, limits=Limits(slow_speed=2.4)))
        yield rig


def assert_safe(rig, *, limp=()):
    """No follower's joint lost its torque, fell or jumped. `limp` are the arms whose power the fault took."""
    for name, arm in rig.ask("report").items():
        if name.startswith("follower") and name not in limp:
            assert all(arm["torque"]) and not any(arm["torque_cuts"][:6]), name
            assert max(arm["fall"][:6]) < 0.05, name
            assert max(arm["jump"]) <= SPEED_LIMIT / 50 + 2 * TICK, name


def assert_at_rest_and_untouched(rig):
    for name, arm in rig.ask("report").items():
        assert not any(arm["torque"]) and max(arm["speed"]) == 0 and max(arm["drift"][:3]) < 0.01, name
