"""teleop, replay and deploy, on any robot. The arguments are those of the commands."""

import sys
from collections.abc import Callable
from contextlib import nullcontext
from pathlib import Path
from typing import Any

import numpy as np

from robotstack.core.capabilities import Guarded, JudgesOutcome, offered
from robotstack.core.chunks import Execution
from robotstack.core.controller import Controller, Replay
from robotstack.core.cues import Cue
from robotstack.core.errors import RobotstackError, require_at_least, require_between
from robotstack.core.progress import notify
from robotstack.core.seeds import EVALUATION_SEED, unseen_seeds
from robotstack.core.takeover import TakeOver
from robotstack.data.dataset import open_dataset, open_episode
from robotstack.policies.info import PolicyInfo
from robotstack.policies.runs import find_checkpoint
from robotstack.runtime.demonstrations import MAX_EPISODES, FrameOptions, Recording, checked_task
from robotstack.runtime.deployment import check_calibration, policy_info
from robotstack.runtime.live_recording import LiveRecording
from robotstack.runtime.policy_runner import require_local
from robotstack.runtime.record import record
from robotstack.runtime.session import EpisodeReport, Session
from robotstack.runtime.supervisor import Verdict
from robotstack.serving.client import find_server

TAKEOVER_LENGTH = 2
"""How many times longer than the robot's episode a rollout may be by default, to leave room to correct it."""


def teleop(
    robot: str | Path, *, operator: str | None = None, steps: int | None = None, **options: Any
) -> EpisodeReport | None:
    """Until a key ends it, or for this many steps. None if the operator quit before it began."""
    require_at_least(1, steps=steps)
    with Session(robot, **options) as session:
        notify("q stops, and the robot then holds.")
        return session.play(session.person(operator), None, steps or sys.maxsize, resume=True)
    return None


def record_live(
    robot: str | Path,
    out: str | Path,
    episodes: int,
    *,
    operator: str | Path | None = None,
    filming: FrameOptions | None = None,
    **options: Any,
) -> Recording:
    """`record`, with the frames' options as one value."""
    return record(robot, out, episodes, operator=operator, **vars(filming or FrameOptions()), **options)


def replay(
    source: str | Path, robot: str | Path | None = None, *, episode: int = 0, **options: Any
) -> EpisodeReport | None:
    """`source` is an episode's file, or a folder in which `episode` is a position."""
    path = Path(source).expanduser()
    episodes = [open_episode(path)] if path.is_file() else open_dataset(path)
    require_between(0, len(episodes) - 1, episode=episode)
    shown = episodes[episode]
    spec = shown.info.spec
    if robot is None and (spec is None or spec.real_time):
        raise RobotstackError(f"{shown.path} names no simulated task. Give a robot with --robot.")
    robot = robot or (spec.name if spec else "")
    if spec and spec.name == robot:
        options = {"protocol": spec.protocol} | {name: value for name, value in options.items() if value}
    with Session(robot, **options) as session:
        recorded = PolicyInfo.of_episode(shown)
        recorded.require_fit(session.robot.spec, str(shown.path), "the episode")
        check_calibration(recorded, session.robot.spec, session.supervisor)
        controller = _ApproachAndReplay(shown.applied_action, offered(session.robot, Guarded))
        return session.play(controller, shown.info.seed, len(shown))
    return None


def deploy(
    run: str | Path,
    robot: str | Path,
    *,
    episodes: int = 1,
    steps: int | None = None,
    seed: int = EVALUATION_SEED,
    execution: Execution | None = None,
    out: str | Path | None = None,
    device: str = "auto",
    report: Callable[[EpisodeReport], None] = lambda played: None,
    takeover: bool = False,
    task: str | None = None,
    frames: FrameOptions | None = None,
    on_quit: Callable[[], None] = lambda: None,
    **options: Any,
) -> list[EpisodeReport]:
    """`out` is a folder that receives the rollouts, but those discarded. `report` is called after each.

    By default the robot's own cameras are recorded, and the policy's. If the operator has pressed q,
    `on_quit` is called once the robot is closed.
    """
    require_between(1, MAX_EPISODES, episodes=episodes)
    require_at_least(1, steps=steps)
    require_local([run], device)
    if (task := checked_task(task)) and not out:
        raise RobotstackError("--task is stored with the episodes, and none are recorded. Give --out too.")
    found = find_server(run) or find_checkpoint(run)
    results: list[EpisodeReport] = []
    seeds = unseen_seeds(seed, episodes, policy_info(found).training_seeds)
    with Session(robot, like=policy_info(found), **options) as session:
        operator = session.operator() if takeover else None
        spec = session.robot.spec
        seen = [camera for camera in policy_info(found).cameras if camera in spec.cameras]
        frames = frames or FrameOptions([*spec.default_cameras, *seen])
        recording = LiveRecording(session, Path(out).expanduser(), frames, task=task) if out else None
        session.resumes_after_outage = out is None  # a recording must have no gap
        controller: Controller = session.policy(found, execution, device)
        if operator:
            controller = TakeOver(controller, operator, session.supervisor.switch_pressed)
            steps = steps or TAKEOVER_LENGTH * spec.episode_steps
            session.supervisor.explain_keys()
        if recording:
            session.stack.callback(lambda: notify(str(recording.summary)))
        while len(results) < episodes:
            scene_seed = seeds[len(results)]
            with recording.keeping_incomplete(scene_seed, str(run)) if recording else nullcontext():
                played = (recording or session).play(controller, scene_seed, steps)
                report(played)
                if recording and played.verdict in (Verdict.DISCARD, Verdict.REDO):
                    recording.drop(played.verdict)
                elif recording and played.outcome.steps:
                    recording.keep(played, scene_seed, str(run), _success(session, played))
                    if not played.cut_short:
                        session.cue(Cue.SAVED, f"{len(results) + 1}/{episodes}")
            if played.verdict is not Verdict.REDO and not played.lost_server:
                results.append(played)
    if session.quit:
        on_quit()
    return results


def _success(session: Session, played: EpisodeReport) -> bool | None:
    """The operator's word, or else that of a robot that judges whole episodes."""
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
