"""Records demonstrations on any robot: in workers where time can wait, and otherwise in a session."""

import dataclasses
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from robotstack.core.capabilities import SavesState, offered
from robotstack.core.errors import RobotstackError, require_at_least, require_between
from robotstack.core.loop import Transition, judge, run_episode
from robotstack.core.registry import TASKS
from robotstack.core.robot import ImageSize, Observation, Quality, Robot
from robotstack.core.seeds import DEMONSTRATION_SEED, check_seed
from robotstack.data.dataset import episode_files
from robotstack.data.writer import EpisodeWriter
from robotstack.policies.runs import find_checkpoint
from robotstack.runtime.demonstrations import (
    MAX_EPISODES,
    MAX_FAILURES,
    EpisodeFolder,
    FrameOptions,
    Recording,
    checked_task,
    describe_episode,
    failed,
)
from robotstack.runtime.deployment import policy_info
from robotstack.runtime.environments import EnvCache
from robotstack.runtime.jobs import FirstFrames, ReadSpec, Rollout
from robotstack.runtime.live_recording import LiveRecording
from robotstack.runtime.policy_runner import EXPERT, load_runner, require_local
from robotstack.runtime.pool import Pool, Request
from robotstack.runtime.session import KEYBOARD, LEADER, Session
from robotstack.serving.client import find_server


def record(
    robot: str | Path,
    out: str | Path,
    episodes: int,
    *,
    operator: str | Path | None = EXPERT,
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
    steps: int | None = None,
    view: str | None = None,
    task: str | None = None,
    sound: bool = True,
    yes: bool = False,
) -> Recording:
    """Fill the folder `out` up to this many episodes. The arguments are those of `robotstack record`.

    With `operator=None`, it is the robot's leaders if it has any, and otherwise its expert.
    """
    require_between(1, MAX_EPISODES, episodes=episodes)
    require_at_least(1, max_failures=max_failures, steps=steps)
    check_seed(seed)
    task = checked_task(task)
    require_local([operator or EXPERT], device)
    folder, frames = Path(out).expanduser(), FrameOptions(cameras, frame_every, lossless)
    options: dict[str, Any] = {"protocol": protocol, "image_size": image_size, "quality": quality}
    options |= {"distractors": distractors, "shifts": [shifts] if isinstance(shifts, str) else shifts}
    watched = operator in (LEADER, KEYBOARD) or view
    # Only its spec tells whether a robot that is no task runs in real time, so it is opened here first.
    if watched or robot not in TASKS:
        like = None
        if operator and operator not in (EXPERT, LEADER, KEYBOARD):
            like = policy_info(find_server(operator) or find_checkpoint(operator))
        with Session(robot, like=like, view=view, sound=sound, yes=yes, **options) as session:
            spec = session.robot.spec
            if watched or spec.real_time:
                if workers is not None:
                    raise RobotstackError("These episodes are recorded one at a time. Leave out --workers.")
                if keep_failed and spec.success_rule is None:
                    raise RobotstackError(
                        f"{spec.name} cannot tell failure, so your keys decide what is kept. "
                        "Leave out --keep-failed."
                    )
                recording = LiveRecording(session, folder, frames, task=task)
                operator = str(operator or session.default_operator())
                rules: dict[str, Any] = {"keep_failed": keep_failed, "max_failures": max_failures}
                return recording.fill(
                    session.controller(operator, device), operator, episodes, seed, steps, **rules
                )
        if session.quit:
            return Recording(folder, len(episode_files(folder)), 0, 0)

    operator = str(operator or EXPERT)
    actor = load_runner(operator, device=device)
    scene = actor.scene(str(robot), **options).replace(state=True)
    actor = actor.on(scene)
    with Pool(workers) as pool:
        spec = pool.call(ReadSpec(scene))
        actor.require_fit(spec)
        frames = frames.on(spec)
        with EpisodeFolder(folder, spec, frames.cameras_at(0), scene) as destination:
            pool.call(FirstFrames(scene, seed, tuple(frames.cameras_at(0))))  # finds a missing OpenGL at once

            def attempts(seeds: range) -> Iterator[Path | None]:
                rollouts = (Rollout(scene, check_seed(seed), actor.interface) for seed in seeds)
                jobs = (
                    Attempt(rollout, steps, folder, frames, operator, keep_failed, task)
                    for rollout in rollouts
                )
                return actor.run(pool, jobs)

            try:
                return destination.fill(episodes, seed, attempts, max_failures)
            finally:
                pool.close()  # while the folder is still ours, so that no worker writes to it afterwards


@dataclass(frozen=True)
class Attempt:
    """One episode in a worker. Where the robot can go back in time, only one that is kept is rendered."""

    rollout: Rollout
    steps: int | None
    folder: Path
    frames: FrameOptions
    operator: str
    keep_failed: bool
    task: str | None = None

    def __call__(self, robots: EnvCache, request: Request) -> Path | None:
        scene, seed = self.rollout.scene, self.rollout.seed
        robot = robots[scene]
        restorable = offered(robot, SavesState) if scene.options.state else None
        first_pass = dataclasses.replace(self.frames, cameras=()) if restorable else self.frames
        controller = self.rollout.controller(robot, request)
        played = run_episode(robot, controller, seed=seed, cameras=[first_pass.cameras_at], steps=self.steps)
        transitions = [first_pass.stored(transition) for transition in played]
        outcome = judge(robot.spec, [transition.step for transition in transitions], controller.held_steps)
        if failed(outcome) and not self.keep_failed:
            return None
        with EpisodeWriter(
            self.folder / f"seed_{seed}.hdf5", robot.spec, lossless=self.frames.lossless
        ) as writer:
            for transition in self._rendered(transitions, robot, restorable) if restorable else transitions:
                writer.add(transition)
            return writer.finish(describe_episode(scene, self.operator, seed, outcome, self.task))

    def _rendered(
        self, transitions: list[Transition], robot: Robot, state: SavesState
    ) -> Iterator[Transition]:
        def with_frames(observation: Observation, cameras: Sequence[str]) -> Observation:
            if not cameras:
                return observation
            assert observation.snapshot is not None
            state.restore(observation.snapshot)
            images = robot.observe(cameras).images
            times = dict.fromkeys(images, observation.time)
            return dataclasses.replace(observation, images=images, image_times=times)

        for transition in transitions:
            seen = with_frames(transition.observation, self.frames.cameras_at(transition.index))
            following = transition.next_observation
            if transition is transitions[-1]:
                following = with_frames(following, self.frames.cameras_at(0))
            yield dataclasses.replace(transition, observation=seen, next_observation=following)
