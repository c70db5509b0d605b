"""Record demonstrations, train a policy on any vision encoder, test it under shifts, and deploy it."""

from importlib import import_module
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from robotstack.core.loop import Controller as Controller
    from robotstack.core.loop import run_episode as run_episode
    from robotstack.core.messages import RobotstackError as RobotstackError
    from robotstack.core.robot import Observation as Observation
    from robotstack.core.robot import Robot as Robot
    from robotstack.core.robot import RobotSpec as RobotSpec
    from robotstack.core.robot import Step as Step
    from robotstack.data.dataset import open_dataset as open_dataset
    from robotstack.data.episode import EpisodeInfo as EpisodeInfo
    from robotstack.data.writer import EpisodeWriter as EpisodeWriter
    from robotstack.encoders.base import Encoder as Encoder
    from robotstack.encoders.catalogue import register_encoder as register_encoder
    from robotstack.encoders.factory import make_encoder as make_encoder
    from robotstack.encoders.text import register_text_encoder as register_text_encoder
    from robotstack.policies.checkpoint import load_policy as load_policy
    from robotstack.policies.transform_catalogue import register_transform as register_transform
    from robotstack.policies.transforms import Transform as Transform
    from robotstack.robots import make_gym_env as make_gym_env
    from robotstack.robots import make_robot as make_robot
    from robotstack.robots import register_robot as register_robot
    from robotstack.sim.catalogue import register_shift as register_shift
    from robotstack.sim.catalogue import register_task as register_task
    from robotstack.training.recipes import register_method as register_method

# Each name loads on first use, so that `import robotstack` costs neither torch nor MuJoCo.
_EXPORTS = {
    "core.loop": ["Controller", "run_episode"],
    "core.messages": ["RobotstackError"],
    "core.robot": ["Observation", "Robot", "RobotSpec", "Step"],
    "data.dataset": ["open_dataset"],
    "data.episode": ["EpisodeInfo"],
    "data.writer": ["EpisodeWriter"],
    "encoders.base": ["Encoder"],
    "encoders.catalogue": ["register_encoder"],
    "encoders.factory": ["make_encoder"],
    "encoders.text": ["register_text_encoder"],
    "policies.checkpoint": ["load_policy"],
    "policies.transform_catalogue": ["register_transform"],
    "policies.transforms": ["Transform"],
    "robots": ["make_gym_env", "make_robot", "register_robot"],
    "sim.catalogue": ["register_shift", "register_task"],
    "training.recipes": ["register_method"],
}
_HOMES = {name: module for module, names in _EXPORTS.items() for name in names}
__all__ = sorted(_HOMES)


def __getattr__(name: str) -> Any:
    if name not in _HOMES:
        raise AttributeError(f"module 'robotstack' has no attribute {name!r}")
    return getattr(import_module(f"robotstack.{_HOMES[name]}"), name)


def __dir__() -> list[str]:
    return __all__
