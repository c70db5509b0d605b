"""A preset, a recipe file over it and settings over both become the config of a training."""

import pkgutil
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import TYPE_CHECKING, Any

from robotstack.core.config import override, read_toml
from robotstack.core.errors import RobotstackError, unknown_name
from robotstack.encoders.catalogue import CONVNET
from robotstack.training.config import ACT_PRESETS, BC_PRESETS, STATE, ImitationConfig, RunConfig
from robotstack.training.rl.config import DRQ_PRESETS, ROT_PRESETS

if TYPE_CHECKING:
    from robotstack.policies.base import ImitationPolicy


@dataclass(frozen=True)
class Method:
    presets: Mapping[str, RunConfig]
    """The first is the default."""
    loop: str
    """`module:function`, which takes the config and trains. It is imported late, since it needs torch."""


METHODS = {
    "act": Method(ACT_PRESETS, "robotstack.training.imitation:imitate"),
    "bc": Method(BC_PRESETS, "robotstack.training.imitation:imitate"),
    "drqv2": Method(DRQ_PRESETS, "robotstack.training.rl.loop:reinforce"),
    "rot": Method(ROT_PRESETS, "robotstack.training.rl.loop:reinforce"),
}


def register_method(policy: "type[ImitationPolicy]", defaults: ImitationConfig) -> None:
    """Let this process train and load a policy of your own, under its `method`'s name."""
    from robotstack.policies import checkpoint

    if policy.method in METHODS or policy.method != defaults.method:
        raise RobotstackError(f"The method {policy.method!r} is taken, or is not its config's. Rename it.")
    checkpoint.METHODS[policy.method] = f"{policy.__module__}:{policy.__qualname__}"
    METHODS[policy.method] = Method({"default": defaults}, METHODS["act"].loop)


def make_config(
    method: str, *, preset: str | None = None, config: str | Path | None = None, **settings: Any
) -> RunConfig:
    """`config` is a TOML file of settings, which may name its `method` and its `preset`."""
    return override(base_config(method, preset, config, settings), _listed(settings), "The settings")


def base_config(
    method: str, preset: str | None, file: str | Path | None, hints: Mapping[str, Any]
) -> RunConfig:
    """The preset with the file's settings over it. `hints` are settings that bear on the default preset."""
    if method not in METHODS:
        raise unknown_name("method", method, METHODS)
    values = read_toml(Path(file).expanduser()) if file else {}
    if (named := values.pop("method", method)) != method:
        raise RobotstackError(f"{file} is a recipe for {named}. Run `robotstack train {named}` with it.")
    in_file = values.pop("preset", None)
    name = preset or in_file or default_preset(method, _listed({**values, **hints}))
    presets = METHODS[method].presets
    if not isinstance(name, str) or name not in presets:
        raise unknown_name(f"{method} preset", str(name), presets)
    return override(presets[name], _listed(values), file)


def train(config: RunConfig) -> Path:
    """Train, or continue training, and return the run's folder."""
    if config.out is None:
        raise RobotstackError("The run needs a folder. Give one with --out.")
    pkgutil.resolve_name(METHODS[config.method].loop)(config)
    return config.out.expanduser()


def _listed(settings: Mapping[str, Any]) -> dict[str, Any]:
    """One folder of data, or one camera, need not be written as a list."""
    single = [key for key in ("data", "cameras") if isinstance(settings.get(key), str | Path)]
    return {**settings, **{key: [settings[key]] for key in single}}


def default_preset(method: str, settings: Mapping[str, Any]) -> str:
    task, protocol = settings.get("robot"), settings.get("protocol")
    if method == "bc" and isinstance(data := settings.get("data"), Sequence) and data:
        from robotstack.data.dataset import open_episode, require_episode_files

        files = require_episode_files(Path(str(data[0])).expanduser())
        if spec := open_episode(next(iter(files.values()))).info.spec:
            task, protocol = task or spec.name, protocol or spec.protocol
    if method == "bc" and protocol == "burns":
        return "burns"
    if method == "drqv2" and settings.get("encoder") in (STATE, CONVNET):
        return "state" if settings["encoder"] == STATE else "original"
    if method in ("bc", "drqv2") and str(task).startswith("kitchen/"):
        return "hu_kitchen"
    return next(iter(METHODS[method].presets))
