"""Times a few steps of a simulator, and of a policy with arbitrary weights. Workers import this: no torch.

On a CPU the clock is the process's own, so that other work on the machine matters little.
"""

import time
from collections.abc import Callable
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any

import numpy as np

from robotstack.encoders.catalogue import catalogue
from robotstack.policies.info import PolicyInfo
from robotstack.runtime.environments import EnvCache, EnvConfig
from robotstack.runtime.pool import Request
from robotstack.training.config import ImitationConfig, RunConfig
from robotstack.training.recipes import find_method

if TYPE_CHECKING:
    from robotstack.encoders.base import Encoder

_ENOUGH = 0.1  # seconds of one kind of work
_FRAMES = 4  # in a timed batch


@dataclass(frozen=True)
class SceneTimes:
    """Seconds."""

    start_up: float = 0.0
    """Of a new worker, until it has drawn a frame."""
    open: float = 0.0
    """Another scene, in that worker."""
    step: float = 0.0
    render: float = 0.0
    """All the cameras."""


@dataclass(frozen=True)
class PolicyTimes:
    """Seconds, but for `chunk`."""

    load: float
    predict: float
    encode: float
    """One row's frames, in a batch."""
    update: float
    chunk: int


def _timed(
    work: Callable[[], object], clock: Callable[[], float] = time.process_time, warm_ups: int = 1
) -> float:
    for _ in range(warm_ups):
        work()
    started, calls = clock(), 0
    while not calls or (clock() - started < _ENOUGH and calls < 100):
        work()
        calls += 1
    return (clock() - started) / calls


@dataclass(frozen=True)
class TimeScene:
    scene: EnvConfig
    cameras: tuple[str, ...]

    def __call__(self, robots: EnvCache, request: Request) -> SceneTimes:
        def open_again() -> None:
            robots.close()
            robots[self.scene].reset(0)
            robots[self.scene].observe(self.cameras)

        open_again()
        start_up, opening = time.process_time(), _timed(open_again, warm_ups=0)
        robot = robots[self.scene]
        spec = robot.spec
        holds = spec.absolute_actions and len(spec.joint_names) == len(spec.action_names)
        still = robot.observe().qpos if holds else np.zeros(len(spec.action_names))
        render = _timed(lambda: robot.observe(self.cameras))
        robot.act(still)
        steps = min(10, spec.episode_steps - 1)
        moving = _timed(lambda: [robot.reset(0), *(robot.act(still) for _ in range(steps))], warm_ups=0)
        return SceneTimes(start_up, opening, moving / max(1, steps), render)


class TimePolicies:
    """Encoders of one architecture are timed once."""

    def __init__(self, on_gpu: bool) -> None:
        self._on_gpu = on_gpu
        self._known: dict[str, PolicyTimes] = {}

    def of(self, config: RunConfig, info: PolicyInfo) -> PolicyTimes:
        import torch

        from robotstack.encoders.cpu_kernels import cpu_threads

        row = catalogue().get(config.encoder)
        learning = (config.batch_size, config.caches) if isinstance(config, ImitationConfig) else None
        network = row.architecture if row else config.encoder, config.method, config.model, config.finetune  # type: ignore[attr-defined]
        key = repr((network, learning, config.input_size, config.token_stride, list(info.cameras.values())))
        if key not in self._known:
            with cpu_threads(1), torch.random.fork_rng([]):
                self._known[key] = self._measure(config, info)
        return self._known[key]

    def _measure(self, config: RunConfig, info: PolicyInfo) -> PolicyTimes:
        import torch

        from robotstack.policies.acceleration import Accelerator
        from robotstack.training.start import fitted_encoder

        accelerator = Accelerator("cuda" if self._on_gpu else "cpu", config.eager)
        clock = time.perf_counter if self._on_gpu else time.process_time
        warm_ups = 5 if self._on_gpu else 1  # a GPU first records its graph
        started = clock()
        encoder = fitted_encoder(config, info, _arbitrary_encoder) if info.cameras else None
        policy: Any = find_method(config.method).policy_class(config.model, info, encoder)  # type: ignore[attr-defined]
        if encoder:
            encoder.set_trainable(config.finetune, policy.feature)
        policy.run_on(accelerator)
        load, seen = clock() - started, info.blank_observation()
        predict = _timed(lambda: policy.predict(seen), clock, warm_ups)
        frames = [np.zeros((_FRAMES, *size, 3), np.uint8) for size in info.cameras.values()]
        started = clock()
        features = [policy.encode(own) for own in frames]
        encode = (clock() - started) / _FRAMES
        if not isinstance(config, ImitationConfig):
            return PolicyTimes(load, predict, encode, 0.0, policy.chunk)

        # A CPU's time grows with the batch, so where that holds frames or tokens, a part of it is enough.
        small = not self._on_gpu and info.cameras and not (config.caches and policy.feature == "pooled")
        rows = min(config.batch_size, _FRAMES) if small else config.batch_size
        batch = {name: value.expand(rows, *value.shape[1:]) for name, value in policy.collate([seen]).items()}
        for index, own in enumerate(features if config.caches else ()):
            del batch[f"frames.{index}"]
            batch[f"features.{index}"] = torch.randn(rows, *own.shape[1:])
        batch["actions"] = torch.randn(rows, policy.chunk, len(info.action_names))
        batch["padded"] = torch.zeros(rows, policy.chunk, dtype=torch.bool)
        optimiser = accelerator.adam([([own for own in policy.parameters() if own.requires_grad], config.lr)])

        def learn(batch: dict[str, torch.Tensor]) -> dict[str, torch.Tensor]:
            optimiser.zero_grad()
            with policy.training_kernels():
                with accelerator.autocast():
                    loss = policy.losses(batch)["loss"]
                loss.backward()
            optimiser.step()
            return {"loss": loss.detach()}

        policy.train()
        step = accelerator.graphed(learn)
        update = _timed(lambda: step(batch)["loss"].item(), clock, warm_ups)
        return PolicyTimes(load, predict, encode, update * config.batch_size / rows, policy.chunk)


def _arbitrary_encoder(name: str, weights: str | None, protocol: str | None) -> "Encoder":
    """With no download, unless only its repository knows the architecture."""
    from robotstack.encoders.factory import build_encoder, make_encoder, named_config

    if name.startswith("hf:"):
        return make_encoder(name, weights=weights, protocol=protocol)
    return build_encoder(named_config(name, protocol))
