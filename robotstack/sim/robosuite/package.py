"""Builds a robosuite environment around a scene that we compile, and contains its global effects."""

import logging
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from typing import Any

import mujoco
import numpy as np

from robotstack.core.environment import variables
from robotstack.sim.opengl import keeping_backend

Environment = Any
"""One of robosuite's environments, which have no type annotations."""

CONTROL_HZ = 20


@contextmanager
def contained(seed: int) -> Iterator[None]:
    """robosuite draws from numpy's global generator: seed that for a while, and hide its log meanwhile."""
    generator, silenced = np.random.get_state(), logging.root.manager.disable  # noqa: NPY002
    np.random.seed(seed)  # noqa: NPY002
    logging.disable(max(silenced, logging.WARNING))
    try:
        yield
    finally:
        np.random.set_state(generator)  # noqa: NPY002
        logging.disable(silenced)


def make_environment(
    name: str, robots: Sequence[str], compile_scene: Callable[[mujoco.MjSpec], mujoco.MjModel]
) -> Environment:
    """The environment with Hu's settings and no renderer. Its model lasts through every reset."""
    with contained(0):
        # It takes EGL's number of a GPU for CUDA's, and fails an assertion if that one is not visible.
        with keeping_backend(), variables({"MUJOCO_EGL_DEVICE_ID": None}):
            import robosuite
        from robosuite.utils.binding_utils import MjSim

        class Recompiled(robosuite.environments.base.REGISTERED_ENVS[name]):
            def _initialize_sim(self, xml_string: None = None) -> None:
                self.sim = MjSim(compile_scene(mujoco.MjSpec.from_string(self.model.get_xml())))
                self.sim.forward()
                self.initialize_time(self.control_freq)

        del robosuite.environments.base.REGISTERED_ENVS[Recompiled.__name__]  # defining it listed it
        return Recompiled(
            robots=list(robots),
            env_configuration="opposed" if len(robots) == 2 else "default",
            control_freq=CONTROL_HZ,
            reward_shaping=True,
            hard_reset=False,
            has_offscreen_renderer=False,
            use_camera_obs=False,
            renderer="mujoco",
        )
