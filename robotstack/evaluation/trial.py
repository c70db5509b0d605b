"""Compares runs on a robot: in a random order, blind, and paired by placement."""

from collections.abc import Callable, Collection, Sequence
from functools import partial
from pathlib import Path
from typing import Any, Literal

import numpy as np

from robotstack.core import files
from robotstack.core.chunks import Execution
from robotstack.core.config import to_plain
from robotstack.core.controller import Controller
from robotstack.core.errors import RobotstackError
from robotstack.core.progress import notify
from robotstack.core.robot import Observation
from robotstack.data.images import encode_jpeg
from robotstack.evaluation.trial_plan import Design, draw_order
from robotstack.evaluation.trial_report import FORMAT_VERSION, TrialSummary, summarise, write_trial_report
from robotstack.hardware.virtual.client import ask_scene
from robotstack.policies.runs import find_checkpoint
from robotstack.runtime.deployment import Deployed
from robotstack.runtime.operators import Quit, Verdict
from robotstack.runtime.session import EpisodeReport, Session

PLAN_FILE, ROLLOUTS_FILE = "trial.json", "rollouts.jsonl"
Judge = Literal["auto", "operator"]
"""`auto` lets a simulator or the virtual rig say how a rollout went. On a real rig the operator does."""

_ANSWERS = {"y": True, "c": True, "n": False, "a": False}  # c and a are a foot pedal's


def run_trial(
    runs: Sequence[str | Path],
    robot: str | Path,
    out: str | Path,
    design: Design,
    *,
    judge: Judge = "auto",
    execution: Execution | None = None,
    device: str = "auto",
    **options: Any,
) -> TrialSummary | None:
    """A second call continues the first. None while rollouts are left, so that the trial stays blind."""
    folder, found = Path(out).expanduser(), [find_checkpoint(run) for run in runs]
    if not found or len({checkpoint.folder.resolve() for checkpoint in found}) < len(found):
        raise RobotstackError("Give the runs to compare, each once.")
    identity = {
        "policies": [checkpoint.fingerprint() for checkpoint in found],
        "design": to_plain(design),
        "execution": to_plain(execution or Execution()),
    }
    files.check_output(folder, PLAN_FILE, "trial", FORMAT_VERSION, identity)
    total = design.placements * len(found)
    if len(files.read_jsonl(folder / ROLLOUTS_FILE)) < total:
        with Session(robot, like=found[0].description.info, **options) as session:
            by_scene = judge == "auto" and (session.rig is None or session.rig.config.scene is not None)
            if by_scene and len(design.stages) > 2:
                raise RobotstackError("A simulated scene tells two stages at most. Use --judge operator.")
            policies = [session.policy(checkpoint, execution, device) for checkpoint in found]
            with files.exclusive_folder(folder):
                if not (folder / PLAN_FILE).exists():
                    plan = {
                        "robot": session.robot.spec.name,
                        "order": draw_order(design.placements, len(found)),
                    }
                    files.write_json(folder / PLAN_FILE, "trial", FORMAT_VERSION, identity | plan)
                _Rollouts(session, policies, design, folder, by_scene).complete()
    rollouts = files.read_jsonl(folder / ROLLOUTS_FILE)
    if len(rollouts) < total:
        return None
    robot_name = files.read_json(folder / PLAN_FILE, "trial", FORMAT_VERSION)["robot"]
    summary = summarise(robot_name, [str(run) for run in runs], design.stages, rollouts)
    write_trial_report(folder, summary)
    return summary


class _Rollouts:
    def __init__(
        self, session: Session, policies: list[Deployed], design: Design, folder: Path, by_scene: bool
    ) -> None:
        self._session, self._policies, self._design = session, policies, design
        self._folder, self._by_scene = folder, by_scene

    def complete(self) -> None:
        log = self._folder / ROLLOUTS_FILE
        order = files.read_json(self._folder / PLAN_FILE, "trial", FORMAT_VERSION)["order"]
        turns = [(placement, run) for placement, runs in enumerate(order) for run in runs]
        rows = files.read_jsonl(log)
        while len(rows) < len(turns):
            placement, run = turns[len(rows)]
            notify(f"Rollout {len(rows) + 1} of {len(turns)}.")
            acting = _Prepared(self._policies[run], partial(self._set_up, placement))
            played = self._session.play(acting, self._design.seed + placement, self._design.steps)
            if played.verdict is Verdict.QUIT:
                raise Quit
            if played.verdict is not Verdict.REDO:
                row = {
                    "placement": placement,
                    "run": run,
                    "stages": self._stages(played),
                    "late": played.late,
                }
                rows.append(row | {"judge": "scene" if self._by_scene else "operator"})
                files.write_jsonl(log, rows)

    def _set_up(self, placement: int) -> None:
        """The arms are in the start pose. Every policy is checked now, so that no warning tells on one."""
        robot, photo = self._session.robot, self._folder / "placements" / f"{placement + 1}.jpg"
        for policy in self._policies:
            policy.check_views()
        again = f" It looked like {photo} before." * photo.exists()
        notify(f"Placement {placement + 1}: {self._design.describe(placement)}.{again}")
        if not self._by_scene:
            self._session.terminal.wait(
                "Set it up, and press Enter. Enter again ends the rollout; r redoes it."
            )
        if (cameras := robot.spec.default_cameras[:1]) and not photo.exists():
            files.write_bytes(photo, encode_jpeg(robot.observe(cameras).images[cameras[0]], 90))

    def _stages(self, played: EpisodeReport) -> dict[str, bool]:
        stages, rig = self._design.stages, self._session.rig
        if self._by_scene:
            told = ask_scene(str(rig.config.scene), command="outcome") if rig else vars(played.outcome)
            return dict(zip(stages, (bool(told["success"]), bool(told["strict_success"])), strict=False))
        reached, answers = True, {}
        for stage in stages:  # a stage is reached only through those before it
            reached = answers[stage] = reached and self._session.terminal.choose(
                f"{stage}? y or n.", _ANSWERS
            )
        return answers


class _Prepared(Controller):
    def __init__(self, policy: Deployed, set_up: Callable[[], None]) -> None:
        self._policy, self._set_up = policy, set_up

    def reset(self) -> None:
        self._set_up()
        self._policy.reset()

    def cameras(self, step: int) -> Collection[str]:
        return self._policy.cameras(step)

    def act(self, observation: Observation, step: int) -> np.ndarray:
        return self._policy.act(observation, step)
