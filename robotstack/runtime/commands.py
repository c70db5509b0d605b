"""teleop, replay, deploy and live recording, on any robot. The arguments are those of the commands."""

import sys
from collections.abc import Callable
from pathlib import Path
from typing import Any

import numpy as np

from robotstack.core.chunks import Execution
from robotstack.core.controller import Replay
from robotstack.core.errors import RobotstackError, require_at_least, require_between
from robotstack.core.progress import notify
from robotstack.core.seeds import DEMONSTRATION_SEED, EVALUATION_SEED, unseen_seeds
from robotstack.data.dataset import open_dataset, open_episode
from robotstack.hardware.rig import Rig
from robotstack.policies.info import PolicyInfo
from robotstack.policies.runs import find_checkpoint
from robotstack.robots import is_rig_file
from robotstack.runtime.actors import EXPERT
from robotstack.runtime.demonstrations import MAX_EPISODES, Recording
from robotstack.runtime.live_recording import FrameOptions, LiveRecording
from robotstack.runtime.operators import Verdict
from robotstack.runtime.session import KEYBOARD, LEADER, EpisodeReport, Session


def teleop(
    robot: str | Path, *, operator: str | None = None, steps: int | None = None, **options: Any
) -> EpisodeReport | None:
    """Until a key ends it, or for this many steps. None if the operator quit before it began."""
    require_at_least(1, steps=steps)
    with Session(robot, **options) as session:
        notify("q stops, and the robot then holds.")
        return session.play(session.person(operator), None, steps or sys.maxsize)
    return None


def record_live(
    robot: str | Path,
    out: str | Path,
    episodes: int,
    *,
    operator: str | Path | None = None,
    seed: int = DEMONSTRATION_SEED,
    steps: int | None = None,
    filming: FrameOptions | None = None,
    device: str = "auto",
    **options: Any,
) -> Recording:
    require_between(1, MAX_EPISODES, episodes=episodes)
    require_at_least(1, steps=steps)
    if operator == EXPERT:
        raise RobotstackError(
            f"{robot} is a rig, and has no scripted expert. Use --operator leader, or a run."
        )
    found = None if operator in (None, LEADER, KEYBOARD) else find_checkpoint(str(operator))
    folder = Path(out).expanduser()
    with Session(robot, like=found.description.info if found else None, **options) as session:
        controller = session.policy(found, device=device) if found else session.person(str(operator or ""))
        recording = LiveRecording(session, folder, filming or FrameOptions())
        return recording.fill(controller, str(operator or LEADER), episodes, seed, steps)
    return Recording(folder, 0, 0, 0)


def replay(
    source: str | Path, robot: str | Path | None = None, *, episode: int = 0, **options: Any
) -> EpisodeReport | None:
    """`source` is an episode's file, or a folder in which `episode` is a position."""
    path = Path(source).expanduser()
    episodes = [open_episode(path)] if path.is_file() else open_dataset(path)
    require_between(0, len(episodes) - 1, episode=episode)
    shown = episodes[episode]
    spec = shown.info.spec
    if robot is None and not (spec and spec.simulated):
        raise RobotstackError(f"{shown.path} names no simulated task. Give a robot with --robot.")
    robot = robot or (spec.name if spec else "")
    if spec and spec.name == robot and not is_rig_file(robot):
        options = {"protocol": spec.protocol} | {name: value for name, value in options.items() if value}
    with Session(robot, **options) as session:
        actor = PolicyInfo({}, (), shown.action_names, shown.rate_hz, spec=spec)
        actor.require_fit(session.robot.spec, str(shown.path))
        controller = (
            _Approach(shown.applied_action, session.rig) if session.rig else Replay(shown.applied_action)
        )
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
    **options: Any,
) -> list[EpisodeReport]:
    """`out` is a folder that receives the rollouts. `report` is called after each."""
    require_between(1, MAX_EPISODES, episodes=episodes)
    require_at_least(1, steps=steps)
    found, results = find_checkpoint(run), []
    with Session(robot, like=found.description.info, **options) as session:
        policy = session.policy(found, execution, device)
        recording = LiveRecording(session, Path(out).expanduser(), FrameOptions()) if out else None
        for scene_seed in unseen_seeds(seed, episodes, found.description.info.training_seeds):
            if session.rig and session.terminal.interactive:
                session.terminal.wait(
                    "Set the scene up, and press Enter. Enter again ends the rollout; q quits."
                )
            played = (recording or session).play(policy, scene_seed, steps)
            if recording and played.outcome.steps:
                recording.keep(played, scene_seed, str(run), played.marked)
            results.append(played)
            report(played)
            if played.verdict is Verdict.QUIT:
                break
    return results


class _Approach(Replay):
    """Goes slowly to the episode's first pose, wherever that is."""

    def __init__(self, actions: np.ndarray, rig: Rig) -> None:
        super().__init__(actions)
        self._rig = rig

    def reset(self) -> None:
        self._rig.move_to(self._actions[0])
