"""A method's entry in the registry: what it needs and offers. Making one imports nothing heavy."""

import pkgutil
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from functools import cached_property
from typing import TYPE_CHECKING, Any, Literal

if TYPE_CHECKING:
    from robotstack.policies.base import Policy
    from robotstack.training.config import RunConfig
    from robotstack.training.rl.learner import RlLearner

ChoosePreset = Callable[[Mapping[str, Any]], str]


@dataclass(frozen=True)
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

        defaults = self._imported(self.defaults)
        presets = defaults if isinstance(defaults, Mapping) and defaults else {"default": defaults}
        return presets

    @cached_property
    def policy_class(self) -> "type[Policy]":
        policy = self._imported(self.policy)
        return policy

    @cached_property
    def learner_class(self) -> "type[RlLearner]":
        """The update rule of a reinforcement-learning method."""

        learner = self._imported(self.learner)
        return learner

    def default_preset(self, settings: Mapping[str, Any]) -> str:
        if self.choose_preset is None:
            return next(iter(self.presets))
        return self._imported(self.choose_preset)(settings)

    @property
    def needs_demonstrations(self) -> bool:
        """If so, its config takes `data` and `demos`. If not, it takes `image_size` and `quality`."""
        return "demonstrations" in self._config.NEEDS

    @property
    def needs_every_frame(self) -> bool:
        """Whether its demonstrations must have a frame on every row."""
        return "every frame" in self._config.NEEDS

    @property
    def needs_simulator(self) -> bool:
        return "simulator" in self._config.NEEDS

    @property
    def needs_reward(self) -> bool:
        return "reward" in self._config.NEEDS

    @property
    def selects_checkpoints(self) -> bool:
        """Whether it can keep its best checkpoint. A config's `selects_best` says whether a run does."""
        return hasattr(self._config, "select_episodes")

    @property
    def _config(self) -> "RunConfig":
        return next(iter(self.presets.values()))

    def _imported(self, part: Any) -> Any:
        return pkgutil.resolve_name(part) if isinstance(part, str) else part
