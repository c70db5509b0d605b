"""The package's environment, on a scene that we compile, with a reset that depends on its seed alone."""

import sys
from collections.abc import Callable
from typing import Any

import mujoco
import numpy as np
from metaworld.env_dict import ALL_V3_ENVIRONMENTS

_PLACED_BY_RESET = ("body_pos", "site_pos")


def make_environment(task: str, compile_file: Callable[[str], mujoco.MjModel]) -> Any:
    """`compile_file` turns the path of the task's scene into its model."""
    stock: Any = ALL_V3_ENVIRONMENTS[f"{task}-v3"]

    class Environment(stock):
        max_path_length = sys.maxsize  # the protocol ends an episode
        settling = True

        def _initialize_simulation(self) -> tuple[mujoco.MjModel, mujoco.MjData]:
            model = compile_file(self.fullpath)
            return model, mujoco.MjData(model)

        def _reset_hand(self, steps: int = 50) -> None:
            super()._reset_hand(steps if self.settling else 0)

    environment = Environment()
    environment._partially_observable = False
    del environment.sawyer_observation_space  # cached with the goal's bounds at zero, to hide it
    environment._set_task_called = environment.seeded_rand_vec = True
    return environment


class SeededReset:
    """The package's reset ignores its seed, and in some tasks starts from what the last one left."""

    def __init__(self, environment: Any) -> None:
        self._environment = environment
        self._attributes = _copied(vars(environment))
        self._fields = {name: getattr(environment.model, name).copy() for name in _PLACED_BY_RESET}

    def __call__(self, seed: int) -> np.ndarray:
        """Start an episode, and return its first observation."""
        environment = self._environment
        vars(environment).update(_copied(self._attributes))
        for name, values in self._fields.items():
            setattr(environment.model, name, values)
        mujoco.mj_resetData(environment.model, environment.data)
        mujoco.mj_forward(environment.model, environment.data)
        environment.np_random = np.random.default_rng(seed)

        # As in the package, one pass moves the furniture and a second starts from there. Only the
        # second needs the 250 physics steps that bring the hand to its start.
        environment._freeze_rand_vec = environment.settling = False
        environment.reset_model()
        mujoco.mj_resetData(environment.model, environment.data)
        environment._freeze_rand_vec = environment.settling = True
        observation = environment.reset_model()

        environment._prev_obs = observation[:18].copy()
        observation[18:36] = observation[:18]
        return observation


def _copied(attributes: dict[str, Any]) -> dict[str, Any]:
    """Views stay views: the package's rewards read the simulator through some of them."""
    return {
        name: value.copy() if isinstance(value, np.ndarray) and value.flags.owndata else value
        for name, value in attributes.items()
    }
