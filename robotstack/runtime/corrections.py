"""Records a policy's rollouts in simulators' workers, while the task's expert stands by to take over."""

from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path

from robotstack.core.capabilities import HasOperator, require
from robotstack.core.chunks import Execution
from robotstack.core.controller import Controller
from robotstack.core.robot import Robot
from robotstack.core.seeds import check_seed
from robotstack.core.takeover import TakeOver
from robotstack.runtime.commands import TAKEOVER_LENGTH
from robotstack.runtime.demonstrations import MAX_FAILURES, EpisodeFolder, FrameOptions, Recording
from robotstack.runtime.environments import EnvConfig
from robotstack.runtime.jobs import ReadSpec, Rollout
from robotstack.runtime.policy_runner import load_runner
from robotstack.runtime.pool import Pool, Request
from robotstack.runtime.record import Attempt


@dataclass(frozen=True)
class CorrectedRollout(Rollout):
    def controller(self, robot: Robot, request: Request) -> Controller:
        return TakeOver(super().controller(robot, request), require(robot, HasOperator).operator())


def record_corrections(
    run: Path,
    scene: EnvConfig,
    out: Path,
    episodes: int,
    *,
    seed: int,
    frames: FrameOptions,
    task: str | None = None,
    execution: Execution | None = None,
    workers: int | None = None,
    device: str = "auto",
) -> Recording:
    """Fill `out` up to this many rollouts. Those that fail are kept, since their corrections are sound."""
    actor = load_runner(run, execution, device=device)
    with Pool(workers) as pool:
        spec = pool.call(ReadSpec(scene))
        actor.require_fit(spec)
        frames, steps = frames.on(spec), TAKEOVER_LENGTH * spec.episode_steps

        def attempts(seeds: range) -> Iterator[Path | None]:
            rollouts = (CorrectedRollout(scene, check_seed(seed), actor.interface) for seed in seeds)
            return actor.run(
                pool, (Attempt(each, steps, out, frames, str(run), True, task) for each in rollouts)
            )

        with EpisodeFolder(out, spec, frames.cameras_at(0), scene) as destination:
            try:
                return destination.fill(episodes, seed, attempts, MAX_FAILURES)
            finally:
                pool.close()  # while the folder is still ours, so that no worker writes to it afterwards
