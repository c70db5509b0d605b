"""Loads dm_control's environments without its renderer, which fights ours over EGL at exit."""

import logging
import os
from contextlib import AbstractContextManager, nullcontext
from typing import Any

import numpy as np

from robotstack.sim.opengl import keeping_backend


class _Repairs:
    """Overrides for the package's Physics classes."""

    model: Any
    contexts = None  # quadruped_escape asks for its rendering contexts at every reset, which creates them

    def check_invalid_state(self) -> AbstractContextManager[None]:
        """The package's raises an error when the physics blows up. The robot marks the step instead."""
        return nullcontext()

    def _get_sensor_names(self, *types: int) -> list[str]:
        """The quadruped's own calls `np.in1d`, which NumPy 2.4 removed."""
        return [
            self.model.sensor(index).name for index in np.flatnonzero(np.isin(self.model.sensor_type, types))
        ]


def make_environment(domain: str, task: str) -> Any:
    # The import picks an OpenGL backend from MUJOCO_GL, and sets up the root logger unless it has a handler.
    logging.root.addHandler(placeholder := logging.NullHandler())
    try:
        with keeping_backend():
            os.environ["MUJOCO_GL"] = "off"
            from dm_control import suite
    finally:
        logging.root.removeHandler(placeholder)

    environment = suite.load(domain, task, task_kwargs={"random": 0})
    environment.physics.__class__ = type("Physics", (_Repairs, type(environment.physics)), {})
    return environment
