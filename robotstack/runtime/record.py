"""This module records demonstrations: in workers where time can wait, and otherwise in a session."""

from collections.abc import Iterator, Sequence
from contextlib import contextmanager, nullcontext
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

from robotstack.core.capabilities import HasOperator, HasUntidyExpert, SavesState, offered, require
from robotstack.core.chunks import Execution
from robotstack.core.config import Count, bounded
from robotstack.core.loop import Transition, judge, run_episode
from robotstack.core.messages import RobotstackError, notify, progress, warn
from robotstack.core.robot import ImageSize, Observation, Quality, Robot
from robotstack.core.seeds import DEMONSTRATION_SEED, check_seed
from robotstack.core.sentences import checked_tasks, told
from robotstack.core.takeover import TAKEOVER_LENGTH, TakeOver
from robotstack.data.dataset import episode_files
from robotstack.data.writer import EpisodeWriter
from robotstack.runtime import demonstrations
from robotstack.runtime.deployment import find_policy
from robotstack.runtime.environments import EnvCache, EnvConfig
from robotstack.runtime.live_recording import LiveRecording
from robotstack.runtime.policy_runner import EXPERT, PolicyRunner, load_runner, require_local
from robotstack.runtime.pool import FirstFrames, Pool, ReadSpec, Request, Rollout
from robotstack.runtime.rerendering import frames_due, render_due
from robotstack.runtime.session import KEYBOARD, LEADER, MOUSE, UNTIDY, Session, is_person
from robotstack.sim.catalogue import is_task


@bounded
def record(
    robot: str | Path,
    out: str | Path,
    episodes: demonstrations.EpisodeCount,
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
    max_failures: Count = demonstrations.MAX_FAILURES,
    workers: int | None = None,
    device: str = "auto",
    steps: Count | None = None,
    view: str | None = None,
    task: str | None = None,
    tasks: Sequence[str] = (),
    sound: bool = True,
    yes: bool = False,
) -> demonstrations.Recording:
    """Record demonstrations. Failed attempts are left out and counted; running it again fills the folder.

    Args:
        robot: A rig file, or a name from `robotstack list tasks` or `list robots`.
        out: The folder of episodes.
        episodes: How many episodes the folder should hold in the end.
        operator: expert, untidy (the expert with a person's pace, waits and wander), leader, keyboard, a
            run's folder or ws://HOST:PORT. A simulated ALOHA also takes mouse, in a browser, and a rig
            file, for its leaders. None is the robot's leaders if it has any, or else its expert.
        seed: The seed of the first attempt's scene.
        protocol: A simulated task's protocol. By default, its first. ALOHA's `untidy` is a lab's scene.
        cameras: The cameras to store. By default, the task's own. Give none for state alone.
        image_size: Height and width. By default, the protocol's.
        quality: fast (the default) leaves out shadows, reflections and multisampling. draft also
            simplifies the meshes.
        shifts: Visual shifts to record under, all together.
        distractors: `generated` shapes, `ycb` to download the real meshes, or a folder that holds them.
        frame_every: Store frames on only every so many rows.
        lossless: Store frames as PNG, not JPEG.
        keep_failed: Save failed attempts too, marked as such.
        max_failures: Stop after this many failed attempts in a row.
        workers: Simulator processes. By default, one for each core. Episodes do not depend on it.
        device: Where a trained operator runs: auto, cpu, cuda or cuda:N.
        steps: The most steps in an episode. By default, the robot's episode length.
        view: Record one episode at a time, and show it in Rerun: `window`, or an .rrd file to write.
        task: The task in words, which each episode stores. By default, any that the robot draws.
        tasks: Several such sentences, each in quotes. Episodes take them in turn.
        sound: Sound the cues that a person at the robot gets, as well as showing them.
        yes: Let a real robot move though there is no terminal to ask in. It waives no mismatch.
    """
    check_seed(seed)
    tasks = checked_tasks(task, tasks)
    require_local([operator or EXPERT], device)
    folder, frames = Path(out).expanduser(), demonstrations.FrameOptions(cameras, frame_every, lossless)
    options: dict[str, Any] = {"protocol": protocol, "image_size": image_size, "quality": quality}
    options |= {"distractors": distractors, "shifts": [shifts] if isinstance(shifts, str) else shifts}
    watched = is_person(operator) or view
    by_hand = is_person(operator) and operator not in (LEADER, KEYBOARD)
    render_due(folder, workers)  # those of a call that was stopped
    # Only its spec tells whether a robot that is no task runs in real time, so it is opened here first.
    if watched or not is_task(robot):
        named = operator in (EXPERT, UNTIDY) or is_person(operator)
        like = None if not operator or named else find_policy(operator).info
        summary = None
        with (
            _rendering_afterwards(folder, workers) if by_hand else nullcontext(),
            Session(robot, like=like, view=view, sound=sound, yes=yes, **options) as session,
        ):
            spec = session.robot.spec
            if watched or spec.real_time:
                if workers is not None and not by_hand:
                    raise RobotstackError("These episodes are recorded one at a time. Leave out --workers.")
                if keep_failed and spec.success_rule is None:
                    raise RobotstackError(
                        f"{spec.name} cannot tell failure, so your keys decide what is kept. "
                        "Leave out --keep-failed."
                    )
                if spec.real_time and frame_every > 1:
                    warn("With --frame-every, an export of these episodes must --resample to fewer rows.")
                recording = LiveRecording(session, folder, frames, tasks=tasks)
                operator = str(operator or session.default_operator())
                controller = session.controller(operator, device)
                name = LEADER if by_hand and operator != MOUSE else operator
                summary = recording.fill(controller, name, episodes, seed, steps, keep_failed, max_failures)
        if summary or session.quit:
            return summary or demonstrations.Recording(folder, len(episode_files(folder)))

    operator = str(operator or EXPERT)
    runner = load_runner(EXPERT if operator == UNTIDY else operator, device=device)
    env_config = runner.scene(str(robot), **options).replace(state=True)
    runner = runner.on(env_config)
    rollout = Rollout(env_config, seed, runner.interface)
    first = Attempt(rollout, folder, frames, operator, tasks, keep_failed, steps)
    return _fill_in_workers(first, runner, episodes, workers, max_failures)


@contextmanager
def _rendering_afterwards(folder: Path, workers: int | None) -> Iterator[None]:
    try:
        yield
        render_due(folder, workers)
    except BaseException:
        if due := frames_due(folder):
            notify(
                f"{len(due)} episodes are saved, but have no frames yet. Repeat the command to render them."
            )
        raise


def record_corrections(
    run: Path,
    env_config: EnvConfig,
    out: Path,
    episodes: int,
    *,
    seed: int,
    frames: demonstrations.FrameOptions,
    task: str | None = None,
    execution: Execution | None = None,
    workers: int | None = None,
    device: str = "auto",
) -> demonstrations.Recording:
    """Fill `out` with a policy's simulated rollouts, while the task's expert stands by to take over.

    Those that fail are kept, since their corrections are sound.
    """
    runner = load_runner(run, execution, device=device)
    rollout = Rollout(env_config, check_seed(seed), runner.interface)
    first = Attempt(rollout, out, frames, str(run), checked_tasks(task), keep_failed=True, takeover=True)
    return _fill_in_workers(first, runner, episodes, workers, demonstrations.MAX_FAILURES)


def record_starts(
    env_config: EnvConfig,
    out: Path,
    seeds: Sequence[int],
    *,
    operator: str,
    frames: demonstrations.FrameOptions,
    task: str | None = None,
    workers: int | None = None,
) -> demonstrations.Recording:
    """Add a scripted expert's demonstration from each of these starts at which it succeeds."""
    first = Attempt(Rollout(env_config, seeds[0], None), out, frames, operator, checked_tasks(task), False)
    return _fill_in_workers(first, PolicyRunner(), seeds, workers, demonstrations.MAX_FAILURES)


def _fill_in_workers(
    first: "Attempt",
    runner: PolicyRunner,
    episodes: int | Sequence[int],
    workers: int | None,
    max_failures: int,
) -> demonstrations.Recording:
    """Repeat this attempt until its folder holds this many episodes, or once for each of these seeds."""
    env_config, seed = first.rollout.scene, first.rollout.seed
    with Pool(workers) as pool:
        spec = pool.call(ReadSpec(env_config))
        runner.require_fit(spec)
        frames = first.frames.on(spec)

        def attempts(seeds: Sequence[int]) -> Iterator[bool]:
            rollouts = (replace(first.rollout, seed=check_seed(seed)) for seed in seeds)
            jobs = (replace(first, rollout=rollout, frames=frames) for rollout in rollouts)
            for partial in runner.run(pool, jobs):
                if partial:
                    folder.add(partial)
                else:
                    folder.count_dropped()
                yield partial is not None

        with demonstrations.EpisodeFolder(first.folder, spec, frames, env_config) as folder:
            folder.count_like(first.tasks, first.keep_failed, None if runner.info else first.operator)
            pool.call(FirstFrames(env_config, seed, tuple(frames.cameras_at(0))))  # finds a missing OpenGL
            try:
                if isinstance(episodes, int):
                    return folder.fill(episodes, seed, attempts, max_failures)
                with progress("Recording", len(episodes)) as advance:
                    for _ in attempts(episodes):
                        advance()
                return folder.summary
            finally:
                pool.close()  # while the folder is still ours, so that no worker writes to it afterwards


@dataclass(frozen=True)
class Attempt:
    """This job records one episode. Where the robot can go back in time, only a kept one is rendered."""

    rollout: Rollout
    folder: Path
    frames: demonstrations.FrameOptions
    operator: str
    tasks: Sequence[str]
    keep_failed: bool
    steps: int | None = None
    takeover: bool = False

    def __call__(self, robots: EnvCache, request: Request) -> Path | None:
        env_config, seed, steps = self.rollout.scene, self.rollout.seed, self.steps
        robot = robots[env_config]
        restorable = offered(robot, SavesState) if env_config.options.state else None
        first_pass = replace(self.frames, cameras=()) if restorable else self.frames
        if self.operator == UNTIDY and not self.rollout.interface:
            controller = require(robot, HasUntidyExpert).untidy_expert()
        else:
            controller = self.rollout.controller(robot, request)
        if self.takeover:
            controller = TakeOver(controller, require(robot, HasOperator).operator())
            steps = steps or TAKEOVER_LENGTH * self.rollout.steps(robot.spec)
        steps = steps or self.rollout.steps(robot.spec)
        asked = told(robot, self.tasks[seed % len(self.tasks)] if self.tasks else None, strict=True)
        played = run_episode(asked, controller, seed=seed, cameras=[first_pass.cameras_at], steps=steps)
        transitions = [first_pass.stored(transition) for transition in played]
        outcome = judge(robot.spec, [transition.step for transition in transitions], controller.held_steps)
        if outcome.failed and not self.keep_failed:
            return None
        path = self.folder / f"seed_{seed}.hdf5"
        with EpisodeWriter(path, robot.spec, lossless=self.frames.lossless) as writer:
            for transition in self._rendered(transitions, robot, restorable) if restorable else transitions:
                writer.add(transition)
            task = transitions[0].observation.task if transitions else None
            return writer.finish(
                demonstrations.describe_episode(env_config, self.operator, seed, outcome, task)
            )

    def _rendered(
        self, transitions: list[Transition], robot: Robot, state: SavesState
    ) -> Iterator[Transition]:
        def with_frames(observation: Observation, cameras: Sequence[str]) -> Observation:
            if not cameras:
                return observation
            assert observation.snapshot is not None
            state.restore(observation.snapshot)
            images = robot.observe(cameras).images
            return replace(observation, images=images, image_times=dict.fromkeys(images, observation.time))

        for transition in transitions:
            seen = with_frames(transition.observation, self.frames.cameras_at(transition.index))
            following = transition.next_observation
            if transition is transitions[-1]:
                following = with_frames(following, self.frames.cameras_at(0))
            yield replace(transition, observation=seen, next_observation=following)
