"""This module runs what acts in a pool's rollouts: the task's expert, a local policy, or a server's."""

from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import closing, contextmanager, nullcontext
from dataclasses import dataclass, field, replace
from functools import cached_property
from pathlib import Path
from typing import TYPE_CHECKING, Any

import numpy as np

from robotstack.core.capabilities import HasExpert, lacks
from robotstack.core.chunks import Execution, Prediction
from robotstack.core.messages import RobotstackError, notify, warn
from robotstack.core.robot import Observation, RobotSpec
from robotstack.core.stamps import Stamps
from robotstack.monitor.executor import usable_monitor
from robotstack.monitor.model import Monitor
from robotstack.policies.info import PolicyInfo
from robotstack.policies.runs import Checkpoint, Which, find_checkpoint
from robotstack.runtime.environments import EnvConfig, env_for, envs_for
from robotstack.runtime.pool import Job, PolicyInterface, Pool, ReadSpec, Result, core_count
from robotstack.serving.client import RemotePolicy, find_server, is_address

if TYPE_CHECKING:
    from robotstack.policies.base import Policy

EXPERT = "expert"


@dataclass(frozen=True)
class PolicyRunner:
    """A runner has a local policy, a server's, or neither, which stands for the scripted expert."""

    policy: "Policy | None" = None
    execution: Execution = field(default_factory=Execution)
    checkpoint: Checkpoint | None = None
    """Where the local policy was loaded from."""
    remote: RemotePolicy | None = None
    """A simulator waits for each of its answers, so the network's timing changes no result."""

    def __post_init__(self) -> None:
        if self.policy:
            self.execution.require_within(self.policy.chunk)
        elif not self.remote and self.execution != Execution():
            raise RobotstackError(
                "The expert plays no chunks. Leave out horizon, ensemble, latency, watch and retries."
            )

    @property
    def info(self) -> PolicyInfo | None:
        return policy.info if (policy := self.policy or self.remote) else None

    @property
    def interface(self) -> PolicyInterface | None:
        if self.info is None:
            return None
        execution = self.execution.for_policy(self.info.horizon)
        cameras, watches = tuple(self.info.cameras), self._watcher is not None
        return PolicyInterface(cameras, execution, watches, self.monitor, self.info.episode_steps)

    @property
    def monitor(self) -> Monitor | None:
        """A policy in training has no use for its own."""
        policy = self.policy if self.checkpoint else self.remote
        return policy.monitor if policy else None

    @cached_property
    def _watcher(self) -> Callable[[Observation], tuple[str, ...]] | None:
        return policy.watcher() if (policy := self.policy or self.remote) else None

    def fingerprint(self) -> str:
        source = self.remote.server if self.remote else self.checkpoint
        return source.fingerprint() if source else EXPERT

    def stamps(self) -> Stamps:
        """A server tells only its weights' fingerprint, and the expert is a part of its task."""
        return self.checkpoint.stamps() if self.checkpoint else {}

    def on(self, env_config: EnvConfig) -> "PolicyRunner":
        """Return a runner that is ready to act in this environment."""
        if self.remote is None:
            return self
        with Pool(1) as pool:
            remote = RemotePolicy(self.remote.server.on(pool.call(ReadSpec(env_config))))
        with closing(remote):  # only an answer tells how long a server's chunks are
            self.execution.require_within(len(remote.predict(remote.info.blank_observation())))
        return replace(self, remote=remote)

    def scene(self, task: str | None, **options: Any) -> EnvConfig:
        """Return the environment to act in. A policy supplies the task and the options that are not given."""
        if self.info:
            return env_for(self.info, task, **options)
        if task is None:
            raise RobotstackError("The expert needs a task. Give one, such as --robot aloha/transfer_cube.")
        env_config = EnvConfig.of(task, **options)
        if not env_config.has_expert:
            raise lacks(task, HasExpert)
        return env_config

    def scenes(self, task: str | None, sentence: str | None, **options: Any) -> list[EnvConfig]:
        """Return `scene` for each simulated task that a policy learned, or the one that is asked for."""
        if self.info is None:
            return [self.scene(task, **options)]
        if sentence and not self.info.tasks and not (self.remote and self.remote.server.card is None):
            warn("This policy learned one task and reads no sentence, so --task only sets the robot's goal.")
        envs, number = envs_for(self.info, task, **options), self.info.task_number(sentence)
        if sentence is None or len(envs) == 1:
            return envs
        if number is None:
            raise RobotstackError(
                f"Give the scene in which to try that, as --robot: {', '.join(env.task for env in envs)}."
            )
        return [self.scene(self.info.tasks[number].robot, **options)]

    def require_fit(self, spec: RobotSpec) -> None:
        if self.info:
            self.info.require_fit(spec)
            usable_monitor(self.monitor, spec, self.execution)
            if (steps := self.info.episode_steps or 0) > spec.episode_steps:
                notify(f"Its demonstrations were slow, so it gets {steps} steps, not {spec.episode_steps}.")

    def run(self, pool: Pool, jobs: Iterable[Job[Result]]) -> Iterator[Result]:
        """Yield the jobs' results in order, while the policy answers their observations."""
        if self.policy:
            with sharing_cores():
                yield from pool.run(jobs, self._answer, batched=self.policy.accelerator.on_gpu)
        else:
            with closing(self.remote) if self.remote else nullcontext():
                yield from pool.run(jobs, self._answer)

    def _answer(self, requests: Sequence[tuple[Observation, int | None]]) -> list[Prediction]:
        predictions = iter(self._predict([(seen, seed) for seen, seed in requests if seed is not None]))
        watch = self._watcher
        return [
            Prediction.of_watcher(watch(seen)) if watch and seed is None else next(predictions)
            for seen, seed in requests
        ]

    def _predict(self, requests: Sequence[tuple[Observation, int]]) -> list[Prediction]:
        if remote := self.remote:
            return [Prediction(remote.predict(seen, seed=seed), remote.alarms) for seen, seed in requests]
        assert self.policy
        chunks = self.policy.predict_batch(
            [seen for seen, _ in requests], seeds=[seed for _, seed in requests]
        )
        # A plug-in's own `predict_batch` may note none.
        return list(map(Prediction, chunks, self.policy.batch_alarms or [()] * len(chunks)))


def require_local(
    runs: Sequence[str | Path], device: str, checkpoint: Which = "auto", eager: bool = False
) -> None:
    """Refuse the flags that say how to load a run, where every run is on a server."""
    if runs and all(map(is_address, runs)) and (device != "auto" or checkpoint != "auto" or eager):
        raise RobotstackError(
            "The server loads the policy. Give --device, --checkpoint or --eager to it instead."
        )


def describe_latency(seconds: Sequence[float]) -> str:
    return f"latency {np.median(seconds) * 1e3:.0f} ms at the median and {max(seconds) * 1e3:.0f} ms at worst"


def load_runner(
    name: str | Path,
    execution: Execution | None = None,
    *,
    checkpoint: Which = "auto",
    device: str = "auto",
    eager: bool = False,
) -> PolicyRunner:
    """Load `expert`, the folder of a run, or the address of a server, whose runner needs `on` next."""
    execution = execution or Execution()
    if name == EXPERT:
        return PolicyRunner(None, execution)
    require_local([name], device, checkpoint, eager)
    if server := find_server(name):
        return PolicyRunner(execution=execution, remote=RemotePolicy(server))
    found = find_checkpoint(name, checkpoint)
    from robotstack.policies.checkpoint import load_policy

    return PolicyRunner(load_policy(found.folder, device=device, eager=eager), execution, found)


@contextmanager
def sharing_cores() -> Iterator[None]:
    """Leave the simulators half the cores, however many workers there are: rounding depends on threads."""
    import torch

    from robotstack.encoders.cpu_kernels import cpu_threads

    with cpu_threads(max(1, min(torch.get_num_threads(), core_count() // 2))):
        yield
