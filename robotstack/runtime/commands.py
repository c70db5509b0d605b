"""This module runs `teleop`, `replay` and `deploy` on any robot. Their `options` are those of `Session`."""

import sys
from collections.abc import Callable
from contextlib import nullcontext
from pathlib import Path
from typing import Any

import numpy as np

from robotstack.core.capabilities import Guarded, JudgesOutcome, offered
from robotstack.core.chunks import Execution
from robotstack.core.config import Count, bounded
from robotstack.core.cues import Cue
from robotstack.core.loop import Controller, Replay
from robotstack.core.messages import RobotstackError, notify, require_between
from robotstack.core.seeds import EVALUATION_SEED, unseen_seeds
from robotstack.core.sentences import SetsGoal, checked_sentence
from robotstack.core.takeover import TAKEOVER_LENGTH, TakeOver
from robotstack.data.dataset import Dataset, open_dataset, open_episode
from robotstack.policies.info import PolicyInfo
from robotstack.runtime.demonstrations import EpisodeCount, FrameOptions
from robotstack.runtime.deployment import check_calibration, find_policy
from robotstack.runtime.episode_report import EpisodeReport
from robotstack.runtime.live_recording import LiveRecording
from robotstack.runtime.policy_runner import require_local
from robotstack.runtime.session import Session
from robotstack.runtime.supervisor import Verdict
from robotstack.serving.client import Server
from robotstack.sim.catalogue import find_task, is_task


@bounded
def teleop(
    robot: str | Path,
    *,
    operator: str | Path | None = None,
    steps: Count | None = None,
    **options: Any,
) -> EpisodeReport | None:
    """Drive a robot, and record nothing.

    Args:
        robot: A rig file, a simulated task or a plug-in's robot.
        operator: leader or keyboard; for a simulated ALOHA also mouse, or a rig file for its leaders. By
            default a rig's leaders, and a simulator's keyboard.
        steps: Stop after this many steps. By default, q stops.
    """
    with Session(robot, **options) as session:
        notify("q stops, and the robot then holds.")
        return session.play(
            session.person(operator, recording=False), None, steps or sys.maxsize, resume=True
        )
    return None  # the operator quit before it began


def replay(
    source: str | Path, robot: str | Path | None = None, *, episode: int = 0, **options: Any
) -> EpisodeReport | None:
    """Play an episode's actions on a robot.

    Args:
        source: An episode's file, or a folder of them.
        robot: A rig file, a simulated task or a plug-in's robot. By default, the episode's task.
        episode: In a folder, the position of the one to play.
    """
    path = Path(source).expanduser()
    episodes = [open_episode(path)] if path.is_file() else open_dataset(path)
    require_between(0, len(episodes) - 1, episode=episode)
    shown = episodes[episode]
    Dataset(path, [shown]).require_settled()
    spec = shown.info.spec
    if robot is None and (spec is None or spec.real_time):
        raise RobotstackError(f"{shown.path} names no simulated task. Give a robot with --robot.")
    robot = robot or (spec.name if spec else "")
    if spec and spec.name == (find_task(robot).name if is_task(robot) else robot):
        options = {"protocol": spec.protocol} | {name: value for name, value in options.items() if value}
    with Session(robot, **options) as session:
        recorded = PolicyInfo.of_episode(shown)
        recorded.require_fit(session.robot.spec, str(shown.path), "the episode")
        check_calibration(recorded, session.robot.spec, session.supervisor)
        controller = _ApproachAndReplay(shown.applied_action, offered(session.robot, Guarded))
        task = shown.info.task if offered(session.robot, SetsGoal) else None
        return session.play(controller, shown.info.seed, len(shown), task=task)
    return None


@bounded
def deploy(
    run: str | Path,
    robot: str | Path,
    *,
    episodes: EpisodeCount = 1,
    steps: Count | None = None,
    seed: int = EVALUATION_SEED,
    execution: Execution | None = None,
    out: str | Path | None = None,
    device: str = "auto",
    report: Callable[[EpisodeReport], None] = lambda played: None,
    takeover: bool = False,
    task: str | None = None,
    frames: FrameOptions | None = None,
    on_quit: Callable[[], None] = lambda: None,
    sound: bool = True,
    **options: Any,
) -> list[EpisodeReport]:
    """Run a trained policy on a robot. It is checked against the robot, and warmed up, before anything moves.

    Args:
        run: A run's folder, or a server's ws://HOST:PORT.
        robot: A rig file, a simulated task or a plug-in's robot.
        episodes: The number of rollouts.
        steps: The most steps in a rollout. By default, the robot's episode length.
        seed: The first scene's seed, in a simulator or on the virtual rig.
        out: A folder in which to record the rollouts. The keys d and r leave one out.
        device: auto (a GPU where there is one), cpu, cuda or cuda:N.
        report: It is called after each rollout.
        takeover: The leaders follow, and the space bar passes control to you and back. In a simulator, the
            expert takes over. A rollout may then be twice as long.
        task: What the robot is to do, in words, which each recorded episode stores. With a policy of
            several tasks, another can be typed between rollouts.
        frames: The frames to record. By default, those of the robot's own cameras and of the policy's.
        on_quit: It is called once the robot is closed, if the operator has pressed q.
        sound: Sound each cue, as well as showing it.
    """
    require_local([run], device)
    task = None if task is None else checked_sentence(task)
    found = find_policy(run)
    info = found.info
    listens = bool(info.tasks or (task and isinstance(found, Server) and not found.card))
    if task and not (out or listens):
        raise RobotstackError(
            "This policy learned one task, so --task is only stored with its episodes. Give --out too."
        )
    results: list[EpisodeReport] = []
    seeds = unseen_seeds(seed, episodes, info.training_seeds)
    with Session(robot, like=info, sound=sound, **options) as session:
        operator = session.operator() if takeover else None
        spec = session.robot.spec
        seen = [camera for camera in info.cameras if camera in spec.cameras]
        frames = frames or FrameOptions([*spec.default_cameras, *seen])
        recording = LiveRecording(session, Path(out).expanduser(), frames) if out else None
        session.resumes_after_outage = out is None  # a recording must have no gap
        policy = session.policy(found, execution, device)
        controller: Controller = policy
        if operator:
            controller = TakeOver(controller, operator, session.supervisor.switch_pressed)
            steps = steps or TAKEOVER_LENGTH * policy.episode_steps
            session.supervisor.explain_keys()
        if recording:
            session.stack.callback(lambda: notify(str(recording.summary)))
        while len(results) < episodes:
            scene_seed = seeds[len(results)]
            with recording.keeping_incomplete(scene_seed, str(run)) if recording else nullcontext():
                played = (recording or session).play(controller, scene_seed, steps, task=task)
                report(played)
                if recording and played.verdict in (Verdict.DISCARD, Verdict.REDO):
                    recording.drop(played.verdict)
                elif recording and played.outcome.steps:
                    recording.keep(played, scene_seed, str(run), _success(session, played), not takeover)
                    if not played.cut_short:
                        session.cue(Cue.SAVED, f"{len(results) + 1}/{episodes}")
            if played.verdict is not Verdict.REDO and not played.lost_server:
                results.append(played)
                if listens and session.terminal.interactive and len(results) < episodes:
                    task = session.ask_task(task)
    if session.quit:
        on_quit()
    return results


def _success(session: Session, played: EpisodeReport) -> bool | None:
    """Return the operator's mark, or else the outcome that a robot which judges whole episodes gives."""
    judging = offered(session.robot, JudgesOutcome)
    if played.marked is None and judging and played.outcome.fair and not played.cut_short:
        return judging.outcome()[0]
    return played.marked


class _ApproachAndReplay(Replay):
    """A real robot first goes slowly to the episode's first pose, wherever that is."""

    def __init__(self, actions: np.ndarray, robot: Guarded | None) -> None:
        super().__init__(actions)
        self._robot = robot

    def reset(self) -> None:
        if self._robot:
            self._robot.move_to(self._actions[0])
