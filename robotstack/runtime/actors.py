"""Who acts in a pool's rollouts: the task's scripted expert, or a policy that runs in this process."""

from collections.abc import Iterable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, field
from pathlib import Path
from typing import TYPE_CHECKING, Any

import numpy as np

from robotstack.core.capabilities import HasExpert, lacks
from robotstack.core.chunks import Execution
from robotstack.core.errors import RobotstackError
from robotstack.core.robot import Observation, RobotSpec
from robotstack.policies.runs import Checkpoint, Which, find_checkpoint
from robotstack.runtime.jobs import PolicyInterface
from robotstack.runtime.pool import Job, Pool, Result, core_count
from robotstack.runtime.scenes import Scene, scene_for

if TYPE_CHECKING:
    from robotstack.policies.base import Policy

EXPERT = "expert"


@dataclass(frozen=True)
class Actor:
    policy: "Policy | None" = None
    """None for the scripted expert."""
    execution: Execution = field(default_factory=Execution)
    checkpoint: Checkpoint | None = None
    """Where the policy was loaded from."""

    def __post_init__(self) -> None:
        if self.policy:
            self.execution.require_within(self.policy.chunk)
        elif self.execution != Execution():
            raise RobotstackError("The expert plays no chunks. Leave out horizon, ensemble and latency.")

    @property
    def interface(self) -> PolicyInterface | None:
        return PolicyInterface(tuple(self.policy.info.cameras), self.execution) if self.policy else None

    def scene(self, task: str | None, **options: Any) -> Scene:
        """Where it acts. A policy supplies the task and the options that are not given."""
        if self.policy:
            return scene_for(self.policy.info, task, **options)
        if task is None:
            raise RobotstackError("The expert needs a task. Give one, such as --robot aloha/transfer_cube.")
        scene = Scene.of(task, **options)
        if not scene.has_expert:
            raise lacks(task, HasExpert)
        return scene

    def require_fit(self, spec: RobotSpec) -> None:
        if self.policy:
            self.policy.info.require_fit(spec)

    def run(self, pool: Pool, jobs: Iterable[Job[Result]]) -> Iterator[Result]:
        """The jobs' results in order, with this actor answering their observations."""
        if self.policy is None:
            yield from pool.run(jobs)
            return
        with sharing_cores():
            yield from pool.run(jobs, self._predict, batched=self.policy.accelerator.on_gpu)

    def _predict(self, requests: Sequence[tuple[Observation, int]]) -> list[np.ndarray]:
        assert self.policy
        observations, seeds = zip(*requests, strict=True)
        return self.policy.predict_batch(observations, seeds=seeds)


def load_actor(
    name: str | Path,
    execution: Execution | None = None,
    *,
    checkpoint: Which = "auto",
    device: str = "auto",
    eager: bool = False,
) -> Actor:
    """`name` is `expert`, or the folder of a run."""
    if name == EXPERT:
        return Actor(None, execution or Execution())
    found = find_checkpoint(name, checkpoint)
    from robotstack.policies.checkpoint import load_policy

    return Actor(load_policy(found.folder, device=device, eager=eager), execution or Execution(), found)


@contextmanager
def sharing_cores() -> Iterator[None]:
    """Leave the simulators half the cores, however many workers there are: rounding depends on threads."""
    import torch

    threads = torch.get_num_threads()
    torch.set_num_threads(max(1, min(threads, core_count() // 2)))
    try:
        yield
    finally:
        torch.set_num_threads(threads)
