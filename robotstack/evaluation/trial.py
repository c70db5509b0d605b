"""This module compares runs on a robot: in a random order, blind, and paired by placement.

Its files are named by rollout and by placement, never by run, so looking at them leaves it blind.
"""

import math
from collections.abc import Sequence
from contextlib import ExitStack
from dataclasses import dataclass
from functools import partial
from itertools import product
from pathlib import Path
from typing import Any, Literal

from robotstack.core import files
from robotstack.core.capabilities import JudgesOutcome, offered
from robotstack.core.chunks import Execution
from robotstack.core.config import to_plain
from robotstack.core.messages import RobotstackError, notify, warn
from robotstack.core.stamps import require_unchanged
from robotstack.data.dataset import open_episode
from robotstack.data.images import encode_jpeg
from robotstack.evaluation import trial_report
from robotstack.evaluation.episodes import TracksProgress
from robotstack.evaluation.overlay import await_placement
from robotstack.evaluation.trial_folder import (
    EPISODES_FOLDER,
    FORMAT_VERSION,
    PLAN_FILE,
    ROLLOUTS_FILE,
    FinishedTrial,
    photo_path,
    read_plan,
    video_path,
)
from robotstack.evaluation.trial_plan import Design, draw_order, next_turn, require_decidable
from robotstack.evaluation.videos import RECORDED_HZ, recorded_video
from robotstack.policies.runs import find_checkpoint
from robotstack.reporting.tables import require_names
from robotstack.robots import is_rig_file
from robotstack.runtime.demonstrations import FrameOptions
from robotstack.runtime.deployment import PolicyController
from robotstack.runtime.episode_report import EpisodeReport
from robotstack.runtime.live_recording import LiveRecording
from robotstack.runtime.policy_runner import require_local
from robotstack.runtime.session import Session
from robotstack.runtime.supervisor import Quit, Verdict
from robotstack.serving.client import Server, find_server

_OPERATOR = "a run in a trial"
_ANSWERS = {"y": True, "c": True, "n": False, "a": False}  # c and a are a foot pedal's


def run_trial(
    runs: Sequence[str],
    robot: str | Path,
    out: str | Path,
    design: Design,
    *,
    judge: Literal["auto", "operator"] = "auto",
    execution: Execution | None = None,
    device: str = "auto",
    videos: bool = True,
    protocol: str | None = None,
    yes: bool = False,
    names: Sequence[str] = (),
    **options: Any,
) -> trial_report.TrialSummary | None:
    """Compare runs on a robot, blind and paired.

    A second call continues the first. There is no result while rollouts are left, so the trial stays blind.

    Args:
        runs: The runs' folders, or servers' ws://HOST:PORT.
        robot: A rig file, a simulated task or a plug-in's robot.
        out: The folder that receives every rollout's episode and outcome and, at the end, report.html.
        judge: auto lets a robot that can tell success give the outcomes. On any other the operator does.
        device: auto (a GPU where there is one), cpu, cuda or cuda:N.
        videos: Keep each rollout's frames, and a video from the first camera. Its joints are always kept.
        protocol: A simulated task's protocol. By default, the first run's.
        yes: Let a real robot move though there is no terminal to ask in. It waives no mismatch.
        names: What results.csv and results.tex call each run. names.toml, beside them, renames the rest.
    """
    require_names(names, len(runs))
    require_local(runs, device)
    folder, found = Path(out).expanduser(), [find_server(run) or find_checkpoint(run) for run in runs]
    places = {
        (one.address, one.fingerprint()) if isinstance(one, Server) else one.folder.resolve() for one in found
    }
    if not found or len(places) < len(found):
        raise RobotstackError("Give the runs to compare, each once.")
    require_decidable(design, len(found))
    identity = {
        "policies": [checkpoint.fingerprint() for checkpoint in found],
        "design": to_plain(design),
        "execution": to_plain(execution or Execution()),
    }
    with files.claim_output(folder, PLAN_FILE, "trial", FORMAT_VERSION, identity), ExitStack() as stack:
        rollouts = files.read_jsonl(folder / ROLLOUTS_FILE)
        finished = bool(rollouts) and next_turn(design, read_plan(folder)["order"], rollouts) is None
        stamps = {
            f"{name} (run {number})": stamp
            for number, one in enumerate(found, 1)
            for name, stamp in ({} if isinstance(one, Server) else one.stamps()).items()
        }
        if rollouts:
            require_unchanged(folder, read_plan(folder).get("stamps", {}), stamps)
        # A finished trial gives its report again without the rig, but a name must still be the trial's own.
        if not (finished and is_rig_file(robot)):
            infos = [one.info for one in found]
            like = next((info for info in infos if info.cameras), infos[0])  # openpi takes frames of any size
            session = stack.enter_context(Session(robot, like=like, protocol=protocol, yes=yes, **options))
            spec = session.robot.spec
            by_scene = judge == "auto" and bool(spec.success_rule or offered(session.robot, JudgesOutcome))
            if by_scene and len(design.stages) > 2:
                raise RobotstackError("A simulated scene tells two stages at most. Use --judge operator.")
            judged_by = "scene" if by_scene else "operator"
            conditions = {"robot": spec.name, "protocol": spec.protocol, "judge": judged_by}
            # An old plan may lack the protocol, which then passes, and the judge, whom its rollouts name too.
            assumed = conditions | (rollouts[0] if rollouts else {})
            files.check_output(
                folder, PLAN_FILE, "trial", FORMAT_VERSION, conditions, lambda old: assumed | old
            )
        if not finished:
            policies = [session.policy(checkpoint, execution, device) for checkpoint in found]
            for policy, task in product(
                policies, design.tasks or [None]
            ):  # now, so that none gives itself away
                policy.tell(task)
            plan = identity | conditions | {"order": draw_order(design.placements, len(found))}
            plan = read_plan(folder) if (folder / PLAN_FILE).exists() else plan
            camera = next(iter(spec.default_cameras), None)
            plan |= {"stamps": stamps, "camera": camera, "rate_hz": spec.rate_hz, "simulated": spec.simulated}
            plan["checkpoints"] = [
                None if isinstance(one, Server) else str(one.folder.resolve()) for one in found
            ]
            plan["opened_as"] = str(Path(robot).expanduser().resolve() if is_rig_file(robot) else robot)
            files.write_json(folder / PLAN_FILE, "trial", FORMAT_VERSION, plan)
            seen = [name for info in infos for name in info.cameras if name in spec.cameras]
            cameras = [*spec.default_cameras, *seen] if videos else []
            frames = FrameOptions(cameras, math.ceil(spec.rate_hz / RECORDED_HZ))
            recording = LiveRecording(session, folder / EPISODES_FOLDER, frames)
            _Trial(session, recording, policies, design, folder, judged_by, camera).complete()
        return trial_report.write_report(FinishedTrial(folder), [str(run) for run in runs], names)
    return None  # the operator has quit


@dataclass(frozen=True)
class _Trial:
    session: Session
    recording: LiveRecording
    policies: list[PolicyController]
    design: Design
    folder: Path
    judge: str
    """`scene` or `operator`."""
    camera: str | None

    def complete(self) -> None:
        log = self.folder / ROLLOUTS_FILE
        order = read_plan(self.folder)["order"]
        total = f"{'at most ' if self.design.sequential else ''}{sum(map(len, order))}"
        rows = files.read_jsonl(log)
        while turn := next_turn(self.design, order, rows):
            notify(f"Rollout {len(rows) + 1} of {total}.")
            with self.recording.keeping_incomplete(self.design.seed + turn[0], _OPERATOR):
                if (row := self._play(*turn)) is None:
                    continue
            rows.append(row)
            files.write_jsonl(log, rows)
            episode = open_episode(self.folder / row["episode"]) if "episode" in row else None
            if episode and self.camera and self.camera in episode.cameras:
                video = recorded_video(episode, self.camera, 0, None)
                files.write_bytes(video_path(self.folder, len(rows) - 1), video)
        if rows[-1]["placement"] + 1 < len(order):
            notify(f"Enough: {len(rows)} rollouts have decided the trial.")

    def _play(self, placement: int, run: int) -> dict[str, Any] | None:
        """Play and keep a rollout. Return its row, or None if it has to be played again."""
        seed, set_up = self.design.seed + placement, partial(self._set_up, placement)
        task = self.design.task(placement)
        played = self.recording.play(self.policies[run], seed, self.design.steps, task=task, prepare=set_up)
        outcome = played.outcome
        notify(f"{outcome.steps} steps, {played.held_steps} held.")
        if played.verdict is Verdict.QUIT:
            raise Quit
        dropped = played.verdict in (Verdict.REDO, Verdict.DISCARD)
        if played.stalled or played.lost_server or dropped or not (outcome.steps or played.halted):
            notify("That rollout does not count, and is done again.")
            return None
        scored = outcome.fair or played.halted  # giving up is the policy's own doing
        if not scored:
            cause = "physics blew up" if outcome.unstable else "policy was too slow, and mostly held"
            warn(f"The {cause}, so that rollout is flagged and not scored.")
        row: dict[str, Any] = {
            "placement": placement,
            "run": run,
            **self._judged(played),
            "late": played.late,
            "judge": self.judge,
            "steps": outcome.steps,
            "held_steps": played.held_steps,
            "scored": scored,
            "latencies": [round(seconds, 4) for seconds in played.latencies],
        }
        row |= {name: text for name, text in (("task", played.task or task), ("deed", played.deed)) if text}
        if played.raises_alarms:
            row |= {"alarms": list(played.alarms), "alarm_step": played.alarm_step}
        if outcome.monitor:
            row["monitor"] = to_plain(outcome.monitor)
        if outcome.steps:
            success = all(row["stages"].values()) if scored else None
            kept = self.recording.keep(played, seed, _OPERATOR, success, rollout=True)
            row["episode"] = str(kept.relative_to(self.folder))
        return row

    def _set_up(self, placement: int) -> None:
        """The arms are in the start pose. Every policy is checked now, so that no warning tells on one."""
        session, photo = self.session, photo_path(self.folder, placement)
        for policy in self.policies:
            policy.check_views()
        notify(f"Placement {placement + 1}: {self.design.describe(placement)}.")
        if task := self.design.task(placement):
            notify(f"The task is {task!r}.")
        if self.judge == "operator" or (session.robot.spec.real_time and session.terminal.interactive):
            question = "Set it up, and press Enter. Enter again ends the rollout; r redoes it."
            await_placement(session, self.folder, self.camera, photo, question)
        if self.camera and not photo.exists():  # the first set-up is the one that the others are to match
            frame = session.robot.observe([self.camera]).images[self.camera]
            files.write_bytes(photo, encode_jpeg(frame, 90))

    def _judged(self, played: EpisodeReport) -> dict[str, Any]:
        """Return the stages that it reached, and whatever else the scene tells of a failure."""
        stages, outcome, robot = self.design.stages, played.outcome, self.session.robot
        if self.judge == "scene":
            judging = offered(robot, JudgesOutcome)
            told = judging.outcome() if judging else (outcome.success, outcome.strict_success)
            row = {"stages": dict(zip(stages, map(bool, told), strict=False)), "strict_success": told[1]}
            tracking = offered(robot, TracksProgress)
            return row | ({"failed_stage": tracking.pending_stage()} if tracking and False in told else {})
        reached, answers = True, {}
        for stage in stages:  # a stage is reached only through those before it
            reached = reached and self.session.supervisor.choose(f"{stage}? y or n.", _ANSWERS)
            answers[stage] = reached
        return {"stages": answers}
