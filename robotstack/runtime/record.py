"""Records simulated demonstrations by a scripted expert or a trained policy, in worker processes."""

import dataclasses
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from pathlib import Path

from robotstack.core.errors import RobotstackError, require_at_least, require_between
from robotstack.core.files import exclusive_folder, publish, versions
from robotstack.core.loop import judge
from robotstack.core.progress import progress
from robotstack.core.robot import ImageSize, Observation, Quality
from robotstack.core.seeds import DEMONSTRATION_SEED, check_seed
from robotstack.data.dataset import episode_files, episode_path
from robotstack.data.episode import EpisodeInfo
from robotstack.data.writer import EpisodeWriter
from robotstack.runtime.actors import EXPERT, Actor, load_actor
from robotstack.runtime.demonstrations import MAX_EPISODES, Recording, saved_episodes
from robotstack.runtime.jobs import FirstFrames, ReadSpec, Rollout
from robotstack.runtime.pool import Pool, Request
from robotstack.runtime.scenes import Robots
from robotstack.sim.catalogue import find_task

MAX_FAILURES = 100


@dataclass(frozen=True)
class _Attempt:
    """Plays one episode without frames, and renders and stores it only if it is to be kept."""

    rollout: Rollout
    folder: Path
    cameras: tuple[str, ...]
    frame_every: int
    lossless: bool
    keep_failed: bool
    info: EpisodeInfo

    def __call__(self, robots: Robots, request: Request) -> Path | None:
        """The finished file under a temporary name, or None for an attempt that failed."""
        robot, seed = robots[self.rollout.scene], self.rollout.seed
        transitions = [
            dataclasses.replace(
                step, observation=_blind(step.observation), next_observation=_blind(step.next_observation)
            )
            for step in self.rollout.play(robots, request)
        ]
        outcome = judge(robot.spec, [transition.step for transition in transitions])
        if outcome.success is False and not self.keep_failed:
            return None

        def seen(observation: Observation) -> Observation:
            assert observation.snapshot is not None
            robot.restore(observation.snapshot)
            images = robot.observe(self.cameras).images
            return dataclasses.replace(
                observation, images=images, image_times=dict.fromkeys(images, observation.time)
            )

        with EpisodeWriter(self.folder / f"seed_{seed}.hdf5", robot.spec, lossless=self.lossless) as writer:
            for transition in transitions:
                if transition.index % self.frame_every == 0:
                    transition = dataclasses.replace(transition, observation=seen(transition.observation))
                if transition.index == len(transitions) - 1:
                    transition = dataclasses.replace(
                        transition, next_observation=seen(transition.next_observation)
                    )
                writer.add(transition)
            return writer.finish(
                dataclasses.replace(
                    self.info, seed=seed, success=outcome.success, strict_success=outcome.strict_success
                )
            )


def record(
    robot: str,
    out: str | Path,
    episodes: int,
    *,
    operator: str | Path = EXPERT,
    seed: int = DEMONSTRATION_SEED,
    protocol: str | None = None,
    cameras: Sequence[str] | None = None,
    image_size: ImageSize | None = None,
    quality: Quality | None = None,
    shifts: Sequence[str] = (),
    distractors: str | None = None,
    frame_every: int = 1,
    lossless: bool = False,
    keep_failed: bool = False,
    max_failures: int = MAX_FAILURES,
    workers: int | None = None,
    device: str = "auto",
) -> Recording:
    """Fill the folder `out` up to this many episodes. The arguments are those of `robotstack record`."""
    require_between(1, MAX_EPISODES, episodes=episodes)
    require_at_least(1, frame_every=frame_every, max_failures=max_failures)
    check_seed(seed)
    folder = Path(out).expanduser()
    actor = load_actor(operator, device=device)
    options = {"protocol": protocol, "image_size": image_size, "quality": quality, "distractors": distractors}
    scene = actor.scene(robot, **options, shifts=[shifts] if isinstance(shifts, str) else shifts, state=True)
    with Pool(workers) as pool:
        spec = pool.call(ReadSpec(scene))
        actor.require_fit(spec)
        names = spec.default_cameras if cameras is None else tuple(dict.fromkeys(cameras))
        pool.call(FirstFrames(scene, seed, names))
        saved_episodes(folder, spec, names, scene.stored_options())
        with exclusive_folder(folder):
            saved = saved_episodes(folder, spec, names, scene.stored_options())
            used = [episode.info.seed for episode in saved if episode.info.seed is not None]
            first = max([seed, *(number + 1 for number in used)])
            info = EpisodeInfo(
                scene=scene.stored_options(),
                operator=str(operator),
                versions=versions("mujoco", find_task(robot).package),
            )
            attempt = _Attempt(
                Rollout(scene, first, actor.interface),
                folder,
                names,
                frame_every,
                lossless,
                keep_failed,
                info,
            )
            failed = _fill(attempt, len(saved), episodes, max_failures, actor, pool)
    return Recording(folder, max(episodes, len(saved)), max(0, episodes - len(saved)), failed)


def _fill(first: _Attempt, saved: int, episodes: int, max_failures: int, actor: Actor, pool: Pool) -> int:
    """Try seed after seed, and give the files their names in that order. Returns how many attempts failed."""
    folder, seed = first.folder, first.rollout.seed
    number = max(episode_files(folder), default=-1) + 1
    failed = in_a_row = 0
    with progress("Recording", episodes, min(saved, episodes)) as advance:
        while saved < episodes:
            # No more attempts than could be needed, so that none is rendered in vain.
            seeds = range(seed, seed + episodes - saved)
            seed = seeds.stop
            for partial in actor.run(pool, _attempts(first, seeds)):
                if partial:
                    publish(partial, episode_path(folder, number))
                    number, saved, in_a_row = number + 1, saved + 1, 0
                else:
                    failed, in_a_row = failed + 1, in_a_row + 1
                if in_a_row == max_failures:
                    raise RobotstackError(
                        f"Recording stopped after {max_failures} failed attempts in a row. "
                        f"The {saved} episodes in {folder} are intact. "
                        "Try another --operator or --seed, or raise --max-failures."
                    )
                advance(bool(partial), f"{failed} failed")
    return failed


def _attempts(first: _Attempt, seeds: range) -> Iterator[_Attempt]:
    for seed in seeds:
        yield dataclasses.replace(first, rollout=dataclasses.replace(first.rollout, seed=check_seed(seed)))


def _blind(observation: Observation) -> Observation:
    """Without the frames that a policy asked for, which need not be the ones to store."""
    return dataclasses.replace(observation, images={}, image_times={})
