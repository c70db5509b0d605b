"""This module registers methods, and makes a training's config from a preset, a file and settings.

`robotstack --help` lists the methods through this module, so it imports what is slow only where it is used.
"""

import dataclasses
import inspect
import pkgutil
from collections.abc import Callable, Mapping
from contextlib import suppress
from functools import cached_property
from pathlib import Path
from typing import TYPE_CHECKING, Any, Literal

from robotstack.core.messages import RobotstackError, unknown_name
from robotstack.core.registry import METHODS
from robotstack.policies.errors import broken_method, release_device_memory

if TYPE_CHECKING:
    from robotstack.policies.base import Policy
    from robotstack.training.config import RunConfig
    from robotstack.training.rl.learner import RlLearner

RECOMMENDED = "recommended"
"""The preset that learns best for the compute. In a method without one of this name, it is the default."""
SEVERAL_TASKS = "several_tasks"
"""The preset that takes its place, in a method that has both, for data whose sentences differ."""
GENERATED = "generated"
"""The one that takes its place for a single task's data, if `data generate` made any of it."""

ChoosePreset = Callable[[Mapping[str, Any]], str]


@dataclasses.dataclass(frozen=True, eq=False)
class Method:
    """`register_method` explains the fields. A part given as `module:name` is imported on first use."""

    name: str
    title: str
    summary: str
    feature: Literal["tokens", "pooled"]
    stackable_heads: bool
    policy: "type[Policy] | str"
    defaults: "RunConfig | Mapping[str, RunConfig] | str"
    choose_preset: ChoosePreset | str | None
    learner: "type[RlLearner] | str | None"

    @cached_property
    def presets(self) -> "Mapping[str, RunConfig]":
        from robotstack.training.config import RunConfig

        defaults = self._imported(self.defaults)
        presets = defaults if isinstance(defaults, Mapping) and defaults else {"default": defaults}
        for config in presets.values():
            if not isinstance(config, RunConfig) or not hasattr(config, "LOOP"):
                raise broken_method(
                    self.name,
                    f"its defaults are {config!r:.60}, not an instance of "
                    "ImitationConfig, TaskRewardConfig or DemonstrationRewardConfig",
                )
            if getattr(config, "method", None) != self.name:
                raise broken_method(self.name, f'{type(config).__name__} needs `method = "{self.name}"`')
        return presets

    @cached_property
    def policy_class(self) -> "type[Policy]":
        policy = self._imported(self.policy)
        if problem := self._policy_problem(policy):
            raise broken_method(self.name, problem)
        return policy

    @cached_property
    def learner_class(self) -> "type[RlLearner]":
        """Return the update rule of a reinforcement-learning method."""
        from robotstack.training.rl.learner import RlLearner

        learner = self._imported(self.learner)
        if problem := _subclass_problem(learner, RlLearner):
            raise broken_method(self.name, f"it needs a learner, and {problem}")
        return learner

    def default_preset(self, settings: Mapping[str, Any]) -> str:
        if self.choose_preset is None:
            return next(iter(self.presets))
        return self._imported(self.choose_preset)(settings)

    @property
    def needs(self) -> frozenset[str]:
        return next(iter(self.presets.values())).NEEDS

    @property
    def needs_demonstrations(self) -> bool:
        """A method that does takes `data` and `demos`. Any other takes `image_size` and `quality`."""
        return "demonstrations" in self.needs

    @property
    def needs_every_frame(self) -> bool:
        """Tell whether its demonstrations must have a frame on every row."""
        return "every frame" in self.needs

    def _imported(self, part: Any) -> Any:
        try:
            return pkgutil.resolve_name(part) if isinstance(part, str) else part
        except (ImportError, AttributeError, ValueError) as error:
            raise broken_method(self.name, f"{part} cannot be imported ({error})") from error

    def _policy_problem(self, policy: Any) -> str | None:
        from robotstack.policies.base import ImitationPolicy, Policy
        from robotstack.training.config import ImitationConfig

        imitates = any(isinstance(config, ImitationConfig) for config in self.presets.values())
        if problem := _subclass_problem(policy, ImitationPolicy if imitates else Policy):
            return problem
        name, config_type = policy.__name__, getattr(policy, "config_type", None)
        if getattr(policy, "method", None) != self.name:
            return f'{name} needs `method = "{self.name}"`'
        if policy.feature != self.feature or self.feature not in ("tokens", "pooled"):
            return f'{name}.feature is {policy.feature!r}, and must be "tokens" or "pooled", as registered'
        if not (isinstance(config_type, type) and dataclasses.is_dataclass(config_type)):
            return f"{name}.config_type must be the dataclass of its settings"
        for config in self.presets.values():
            fields = {field.name: getattr(config, field.name) for field in dataclasses.fields(config)}
            if not isinstance(fields.get("model"), config_type):
                return f"the dataclass {type(config).__name__} needs a field `model: {config_type.__name__}`"
        try:
            inspect.signature(policy).bind("config", "info", "encoder")
        except TypeError:
            return f"{name}.__init__ must take (config, info, encoder)"
        return None


def _subclass_problem(given: Any, base: type) -> str | None:
    if not (isinstance(given, type) and issubclass(given, base)):
        return f"{given!r:.60} is not a subclass of {base.__name__}"
    if missing := sorted(getattr(given, "__abstractmethods__", ())):
        return f"{given.__name__} does not define {' or '.join(missing)}"
    return None


def register_method(
    policy: "type[Policy] | str",
    defaults: "RunConfig | Mapping[str, RunConfig] | str",
    *,
    name: str | None = None,
    title: str | None = None,
    summary: str | None = None,
    feature: Literal["tokens", "pooled"] | None = None,
    choose_preset: ChoosePreset | str | None = None,
    learner: "type[RlLearner] | str | None" = None,
    stackable_heads: bool = False,
) -> None:
    """Add a method to every command. A class, config or function may be given as the text `module:name`.

    Args:
        policy: The policy's class.
        defaults: Its training config, or a dict of named presets. The config's base class decides which
            loop trains it, and whether it needs demonstrations, a simulator or rewards.
        name: The word that follows `robotstack train`. By default, the class's `method`.
        title: Its name in reports.
        summary: Its line in `robotstack --help`.
        feature: The class's `feature`, for a class that is given as text and takes tokens.
        choose_preset: Names the preset for the user's settings, if they name none. By default, the first.
        learner: The update rule of a reinforcement-learning method.
        stackable_heads: Whether `losses` runs under torch.vmap, so that a study can train many as one model.
    """
    name = name or getattr(policy, "method", None)
    if name is None:
        raise RobotstackError(
            f'The method of {policy!r:.80} has no name. Give its class `method = "NAME"`, or pass name=.'
        )
    title, feature = title or name, feature or getattr(policy, "feature", "pooled")
    summary = summary or f"Train {title}"
    method = Method(name, title, summary, feature, stackable_heads, policy, defaults, choose_preset, learner)
    if not isinstance(policy, str):
        _ = method.policy_class  # checks the interface now, since that takes no further import
    METHODS.add(name, method)


def find_method(name: str) -> Method:
    """Return the method of this name, in small letters or capitals."""
    if name not in METHODS:
        name = next((known for known in METHODS if known.lower() == str(name).lower()), str(name))
    return METHODS.find(name)


def make_config(
    method: str, *, preset: str | None = None, config: str | Path | None = None, **settings: Any
) -> "RunConfig":
    """`config` is a TOML file of settings, which may name its `method` and its `preset`."""
    from robotstack.core.config import override

    return override(base_config(method, preset, config, settings), _listed(settings), "The settings")


def base_config(
    method: str, preset: str | None, file: str | Path | None, hints: Mapping[str, Any]
) -> "RunConfig":
    """Return the preset with the file's settings over it. `hints` are settings that bear on the defaults.

    The settings of a run to start from come between the two. A preset that is named yields only its network.
    """
    from robotstack.core.config import merged, override, with_defaults
    from robotstack.training.config import ImitationConfig
    from robotstack.training.former_defaults import began_before, former_preset
    from robotstack.training.run_recipe import HARDEN, read_recipe, split_recipe

    entry = find_method(method)
    values, record = split_recipe(read_recipe(Path(file).expanduser()), file) if file else ({}, None)
    if values.get("method") == HARDEN:
        raise RobotstackError(
            f"{file} is the recipe of a hardened run. Give its folder to `robotstack repeat`."
        )
    if (named := str(values.pop("method", entry.name))).lower() != entry.name.lower():
        raise RobotstackError(f"{file} is a recipe for {named}. Run `robotstack train {named}` with it.")
    in_file = values.pop("preset", None)
    name, given = preset or in_file, merged(values, hints)
    if began_before(given.get("out")):
        name = former_preset(entry.name, name, _listed(given))
    if not name or (name == RECOMMENDED and name not in entry.presets):
        name = entry.default_preset(_listed(given))
        if name == RECOMMENDED and not entry.presets.keys().isdisjoint((SEVERAL_TASKS, GENERATED)):
            name = next((each for each in _suit_the_data(_listed(given)) if each in entry.presets), name)
    if not isinstance(name, str) or name not in entry.presets:
        raise unknown_name(f"{entry.name} preset", str(name), entry.presets)
    base = entry.presets[name]
    if record:  # a run's own recipe lacks only the settings that came after it
        values = with_defaults(type(base), values)
    if given.get("init_from") and isinstance(base, ImitationConfig):
        from robotstack.training.pretrained import inherited_settings

        inherited = inherited_settings(base, given["init_from"], given.get("out"), not (preset or in_file))
        base = override(base, inherited, given["init_from"])
    return override(base, _listed(values), file)


def train(config: "RunConfig") -> Path:
    """Train, or continue training, and return the run's folder."""
    if config.out is None:
        raise RobotstackError("The run needs a folder. Give one with --out.")
    pkgutil.resolve_name(config.LOOP)(config)
    release_device_memory()
    return config.out.expanduser()


def _suit_the_data(settings: Mapping[str, Any]) -> list[str]:
    """Return the names of the presets that suit the data better than `recommended`, the best first."""
    from robotstack.data.episode import SOURCE_NOTE
    from robotstack.data.labels import tasks_of
    from robotstack.data.source import open_source
    from robotstack.policies.runs import read_run

    begun = read_run(Path(out).expanduser()).get("config") if (out := settings.get("out")) else None
    if begun and "text_encoder" not in begun:  # it began before there were such presets
        return []
    with suppress(RobotstackError, TypeError):  # which the training, or the config, then explains
        sources = map(open_source, settings.get("data") or ())
        episodes = [opener() for each in sources for opener in each.openers.values()]
        suits = {
            SEVERAL_TASKS: not settings.get("mix_tasks") and len(tasks_of(episodes)) > 1,
            GENERATED: any(SOURCE_NOTE in each.info.notes for each in episodes),
        }
        return [name for name in suits if suits[name]]
    return []


def _listed(settings: Mapping[str, Any]) -> dict[str, Any]:
    """One folder of data, or one camera, need not be written as a list."""
    single = [key for key in ("data", "cameras") if isinstance(settings.get(key), str | Path)]
    return {**settings, **{key: [settings[key]] for key in single}}
