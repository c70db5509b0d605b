"""This module compares runs on a robot: in a random order, blind, and paired by placement.

Videos and photos are named by rollout and by placement, never by run, so looking at them leaves it blind.
"""

import math
from collections.abc import Sequence
from contextlib import ExitStack
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from typing import Any, Literal

import numpy as np

from robotstack.core import files
from robotstack.core.capabilities import JudgesOutcome, offered
from robotstack.core.chunks import Execution
from robotstack.core.config import to_plain
from robotstack.core.loop import Transition, every
from robotstack.core.messages import RobotstackError, notify, warn
from robotstack.core.stamps import require_unchanged
from robotstack.data.images import decode_jpeg, encode_jpeg, jpeg_size
from robotstack.data.video import encode_video
from robotstack.evaluation import trial_report
from robotstack.evaluation.trial_plan import Design, draw_order, next_turn, require_decidable
from robotstack.evaluation.trial_report import FORMAT_VERSION
from robotstack.policies.runs import find_checkpoint
from robotstack.reporting.pages import write_page
from robotstack.robots import is_rig_file
from robotstack.runtime.deployment import PolicyController
from robotstack.runtime.episode_report import EpisodeReport
from robotstack.runtime.policy_runner import require_local
from robotstack.runtime.session import Session
from robotstack.runtime.supervisor import Quit, Verdict
from robotstack.serving.client import Server, find_server

PLAN_FILE, ROLLOUTS_FILE = "trial.json", "rollouts.jsonl"
_OVERLAY_PAGE, _OVERLAY = "overlay.html", "overlay.jpg"
_VIDEO_HZ, _VIDEO_WIDTH = 10, 320  # at most
_VIDEO_FRAMES = 600  # at most, since they wait in memory until the robot stands still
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
    **options: Any,
) -> trial_report.TrialSummary | None:
    """Compare runs on a robot, blind and paired.

    A second call continues the first. There is no result while rollouts are left, so the trial stays blind.

    Args:
        runs: The runs' folders, or servers' ws://HOST:PORT.
        robot: A rig file, a simulated task or a plug-in's robot.
        out: The folder that receives every rollout's outcome and, at the end, report.html.
        judge: auto lets a robot that can tell success give the outcomes. On any other the operator does.
        device: auto (a GPU where there is one), cpu, cuda or cuda:N.
        videos: Keep a video of each rollout, from the robot's first camera.
        protocol: A simulated task's protocol. By default, the first run's.
        yes: Let a real robot move though there is no terminal to ask in. It waives no mismatch.
    """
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
        finished = bool(rollouts) and next_turn(design, _read_plan(folder)["order"], rollouts) is None
        stamps = {
            f"{name} (run {number})": stamp
            for number, one in enumerate(found, 1)
            for name, stamp in ({} if isinstance(one, Server) else one.stamps()).items()
        }
        if rollouts:
            require_unchanged(folder, _read_plan(folder).get("stamps", {}), stamps)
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
            plan = identity | conditions | {"order": draw_order(design.placements, len(found))}
            plan = _read_plan(folder) if (folder / PLAN_FILE).exists() else plan
            files.write_json(folder / PLAN_FILE, "trial", FORMAT_VERSION, plan | {"stamps": stamps})
            camera = next(iter(spec.default_cameras), None)
            _Trial(session, policies, design, folder, judged_by, camera, videos).complete()
        rollouts, names = files.read_jsonl(folder / ROLLOUTS_FILE), [str(run) for run in runs]
        summary = trial_report.summarise(_read_plan(folder)["robot"], names, design.stages, rollouts, design)
        trial_report.write_report(folder, summary, rollouts)
        return summary
    return None  # the operator has quit


def _read_plan(folder: Path) -> dict[str, Any]:
    return files.read_json(folder / PLAN_FILE, "trial", FORMAT_VERSION)


class _VideoRecorder:
    """This films one rollout. In the control loop it only subsamples a frame and keeps it."""

    def __init__(self, camera: str, rate_hz: float, steps: int) -> None:
        period = max(math.ceil(rate_hz / _VIDEO_HZ), math.ceil(steps / _VIDEO_FRAMES))
        self.schedule = every(period, [camera])
        self._camera, self._rate_hz = camera, rate_hz / period
        self._frames: list[np.ndarray] = []

    def add(self, transition: Transition) -> None:
        if self.schedule(transition.index):
            image = transition.observation.images[self._camera]
            stride = math.ceil(image.shape[1] / _VIDEO_WIDTH)
            self._frames.append(image[::stride, ::stride].copy())

    def save(self, path: Path) -> None:
        if min(self._frames[0].shape[:2]) > 1:  # H.264 holds nothing smaller than 2 x 2
            files.write_bytes(path, encode_video(self._frames, self._rate_hz))


@dataclass(frozen=True)
class _Trial:
    session: Session
    policies: list[PolicyController]
    design: Design
    folder: Path
    judge: str
    """`scene` or `operator`."""
    camera: str | None
    videos: bool

    def complete(self) -> None:
        if self.camera:
            write_page(self.folder / _OVERLAY_PAGE, "overlay.html", camera=self.camera, picture=_OVERLAY)
        log = self.folder / ROLLOUTS_FILE
        order = _read_plan(self.folder)["order"]
        total = f"{'at most ' if self.design.sequential else ''}{sum(map(len, order))}"
        rows = files.read_jsonl(log)
        while turn := next_turn(self.design, order, rows):
            placement, run = turn
            notify(f"Rollout {len(rows) + 1} of {total}.")
            played, video = self._play(placement, run)
            outcome = played.outcome
            notify(f"{outcome.steps} steps, {played.held_steps} held.")
            if played.verdict is Verdict.QUIT:
                raise Quit
            dropped = played.verdict in (Verdict.REDO, Verdict.DISCARD)
            if played.stalled or played.lost_server or dropped or not (outcome.steps or played.halted):
                notify("That rollout does not count, and is done again.")
                continue
            scored = outcome.fair or played.halted  # giving up is the policy's own doing
            if not scored:
                cause = "physics blew up" if outcome.unstable else "policy was too slow, and mostly held"
                warn(f"The {cause}, so that rollout is flagged and not scored.")
            row = {
                "placement": placement,
                "run": run,
                "stages": self._stages(played),
                "late": played.late,
                "judge": self.judge,
                "steps": outcome.steps,
                "held_steps": played.held_steps,
                "scored": scored,
                "latencies": [round(seconds, 4) for seconds in played.latencies],
            }
            if played.raises_alarms:
                row |= {"alarms": list(played.alarms), "alarm_step": played.alarm_step}
            if outcome.monitor:
                row["monitor"] = to_plain(outcome.monitor)
            rows.append(row)
            files.write_jsonl(log, rows)
            if video:
                video.save(trial_report.video_path(self.folder, len(rows) - 1))
        if rows[-1]["placement"] + 1 < len(order):
            notify(f"Enough: {len(rows)} rollouts have decided the trial.")

    def _play(self, placement: int, run: int) -> tuple[EpisodeReport, _VideoRecorder | None]:
        spec, design, set_up = self.session.robot.spec, self.design, partial(self._set_up, placement)
        play = partial(self.session.play, self.policies[run], design.seed + placement, design.steps)
        if not (self.videos and self.camera):
            return play(prepare=set_up), None
        video = _VideoRecorder(self.camera, spec.rate_hz, design.steps or self.policies[run].episode_steps)
        return play([video.schedule], video.add, prepare=set_up), video

    def _set_up(self, placement: int) -> None:
        """The arms are in the start pose. Every policy is checked now, so that no warning tells on one."""
        session, photo = self.session, self.folder / "placements" / f"{placement + 1}.jpg"
        for policy in self.policies:
            policy.check_views()
        notify(f"Placement {placement + 1}: {self.design.describe(placement)}.")
        if self.judge == "operator" or (session.robot.spec.real_time and session.terminal.interactive):
            self._show_overlay(photo)
            if photo.exists():
                notify(f"Match it to its first set-up in {(self.folder / _OVERLAY_PAGE).resolve()}.")
            with session.terminal.while_waiting(partial(self._show_overlay, photo)):
                session.supervisor.confirm(
                    "Set it up, and press Enter. Enter again ends the rollout; r redoes it."
                )
        if self.camera and not photo.exists():  # the first set-up is the one that the others are to match
            frame = session.robot.observe([self.camera]).images[self.camera]
            files.write_bytes(photo, encode_jpeg(frame, 90))

    def _show_overlay(self, photo: Path) -> None:
        """Lay the camera's view now over the placement as it was first set up."""
        if self.camera:
            now = self.session.robot.observe([self.camera]).images[self.camera]
            stored = photo.read_bytes() if photo.exists() else None
            before = decode_jpeg(stored, jpeg_size(stored)) if stored else now
            files.write_bytes(self.folder / _OVERLAY, encode_jpeg(overlay(before, now), 85))

    def _stages(self, played: EpisodeReport) -> dict[str, bool]:
        stages, outcome = self.design.stages, played.outcome
        if self.judge == "scene":
            judging = offered(self.session.robot, JudgesOutcome)
            told = judging.outcome() if judging else (outcome.success, outcome.strict_success)
            return dict(zip(stages, map(bool, told), strict=False))
        reached, answers = True, {}
        for stage in stages:  # a stage is reached only through those before it
            reached = reached and self.session.supervisor.choose(f"{stage}? y or n.", _ANSWERS)
            answers[stage] = reached
        return answers


def overlay(before: np.ndarray, now: np.ndarray) -> np.ndarray:
    """Return an even blend, and beside it the frames' difference, which is black once they match."""
    if before.shape != now.shape:  # the camera's size was changed in mid-trial
        return now
    first = before.astype(np.int16)
    return np.hstack([(first + now) // 2, (2 * np.abs(first - now)).clip(max=255)]).astype(np.uint8)
