"""A method's entry in the registry: what it needs and offers. Making one imports nothing heavy."""

import pkgutil
from collections.abc import Callable, Mapping
from functools import cached_property
from types import SimpleNamespace
from typing import TYPE_CHECKING, Any, Literal

from robotstack.policies.errors import broken_method

if TYPE_CHECKING:
    from robotstack.policies.base import Policy
    from robotstack.training.config import RunConfig
    from robotstack.training.rl.learner import RlLearner

ChoosePreset = Callable[[Mapping[str, Any]], str]


class Method(SimpleNamespace):  # not a dataclass, since importing that module slows `--help`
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
        """The update rule of a reinforcement-learning method."""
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
        return self._config.NEEDS

    @property
    def needs_demonstrations(self) -> bool:
        """If so, its config takes `data` and `demos`. If not, it takes `image_size` and `quality`."""
        return "demonstrations" in self.needs

    @property
    def needs_every_frame(self) -> bool:
        """Whether its demonstrations must have a frame on every row."""
        return "every frame" in self.needs

    @property
    def needs_simulator(self) -> bool:
        return "simulator" in self.needs

    @property
    def needs_reward(self) -> bool:
        return "reward" in self.needs

    @property
    def selects_checkpoints(self) -> bool:
        """Whether it can keep its best checkpoint. A config's `selects_best` says whether a run does."""
        return hasattr(self._config, "select_episodes")

    @property
    def _config(self) -> "RunConfig":
        return next(iter(self.presets.values()))

    def _imported(self, part: Any) -> Any:
        try:
            return pkgutil.resolve_name(part) if isinstance(part, str) else part
        except (ImportError, AttributeError, ValueError) as error:
            raise broken_method(self.name, f"{part} cannot be imported ({error})") from error

    def _policy_problem(self, policy: Any) -> str | None:
        import dataclasses
        import inspect

        from robotstack.policies.base import ImitationPolicy, Policy
        from robotstack.training.config import ImitationConfig

        base = ImitationPolicy if isinstance(self._config, ImitationConfig) else Policy
        if problem := _subclass_problem(policy, base):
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
