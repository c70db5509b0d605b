"""Compares runs on a robot: in a random order, blind, and paired by placement."""

from collections.abc import Mapping, Sequence
from contextlib import ExitStack
from functools import partial
from pathlib import Path
from typing import Any, Literal

from robotstack.core import files
from robotstack.core.capabilities import JudgesOutcome, offered
from robotstack.core.chunks import Execution
from robotstack.core.config import differences, to_plain
from robotstack.core.errors import RobotstackError
from robotstack.core.progress import notify, warn
from robotstack.evaluation.trial_evidence import Filming, Overlay, photo_path, video_path
from robotstack.evaluation.trial_plan import Design, beaten_runs, draw_order, next_turn, require_decidable
from robotstack.evaluation.trial_report import (
    FORMAT_VERSION,
    TrialSummary,
    summarise,
    with_verdict,
    write_trial_report,
)
from robotstack.policies.runs import find_checkpoint
from robotstack.robots import is_rig_file
from robotstack.runtime.deployment import PolicyController, policy_info
from robotstack.runtime.policy_runner import require_local
from robotstack.runtime.session import EpisodeReport, Session
from robotstack.runtime.supervisor import Quit, Verdict
from robotstack.serving.client import Server, find_server

PLAN_FILE, ROLLOUTS_FILE = "trial.json", "rollouts.jsonl"
Judge = Literal["auto", "operator"]
"""`auto` lets a robot that can tell success say how a rollout went. On any other, the operator does."""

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
    videos: bool = True,
    **options: Any,
) -> TrialSummary | None:
    """A second call continues the first. None while rollouts are left, so that the trial stays blind."""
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
        # A finished trial gives its report again without the rig, but a name must still be the trial's own.
        if not (finished and is_rig_file(robot)):
            infos = [policy_info(one) for one in found]
            like = next((info for info in infos if info.cameras), infos[0])  # openpi takes frames of any size
            session = stack.enter_context(Session(robot, like=like, **options))
            spec = session.robot.spec
            by_scene = judge == "auto" and bool(spec.success_rule or offered(session.robot, JudgesOutcome))
            if by_scene and len(design.stages) > 2:
                raise RobotstackError("A simulated scene tells two stages at most. Use --judge operator.")
            conditions = {"robot": spec.name, "protocol": spec.protocol, "judge": _judge_name(by_scene)}
            _require_same_conditions(folder, conditions)
        if not finished:
            policies = [session.policy(checkpoint, execution, device) for checkpoint in found]
            if not (folder / PLAN_FILE).exists():
                plan = identity | conditions | {"order": draw_order(design.placements, len(found))}
                files.write_json(folder / PLAN_FILE, "trial", FORMAT_VERSION, plan)
            _Rollouts(session, policies, design, folder, by_scene, videos).complete()
        rollouts, names = files.read_jsonl(folder / ROLLOUTS_FILE), [str(run) for run in runs]
        summary = summarise(_read_plan(folder)["robot"], names, design.stages, rollouts)
        if design.sequential:
            summary = with_verdict(
                summary, design.placements, beaten_runs(design, len(names), rollouts), rollouts
            )
        write_trial_report(folder, summary, rollouts)
        return summary
    return None  # the operator has quit


def _judge_name(by_scene: bool) -> str:
    return "scene" if by_scene else "operator"


def _read_plan(folder: Path) -> dict[str, Any]:
    return files.read_json(folder / PLAN_FILE, "trial", FORMAT_VERSION)


def _require_same_conditions(folder: Path, conditions: Mapping[str, Any]) -> None:
    """A plan may lack the protocol, which then passes, and the judge, whom its rollouts name too."""
    if not (folder / PLAN_FILE).exists():
        return
    rollouts = files.read_jsonl(folder / ROLLOUTS_FILE)
    stored = {**conditions, **(rollouts[0] if rollouts else {}), **_read_plan(folder)}
    if changes := list(differences({key: stored[key] for key in conditions}, dict(conditions))):
        raise RobotstackError(
            f"{folder} holds another trial: {'; '.join(changes)}. "
            "Choose a new output folder, or repeat the original settings to continue it."
        )


class _Rollouts:
    def __init__(
        self,
        session: Session,
        policies: list[PolicyController],
        design: Design,
        folder: Path,
        by_scene: bool,
        videos: bool,
    ) -> None:
        self._session, self._policies, self._design = session, policies, design
        self._folder, self._by_scene = folder, by_scene
        self._camera = next(iter(session.robot.spec.default_cameras), None)
        self._overlay = Overlay(folder, session.robot, self._camera) if self._camera else None
        self._films = videos

    def complete(self) -> None:
        log = self._folder / ROLLOUTS_FILE
        order = _read_plan(self._folder)["order"]
        total = f"{'at most ' if self._design.sequential else ''}{sum(map(len, order))}"
        rows = files.read_jsonl(log)
        while turn := next_turn(self._design, order, rows):
            placement, run = turn
            notify(f"Rollout {len(rows) + 1} of {total}.")
            played, filming = self._play(placement, run)
            outcome = played.outcome
            notify(f"{outcome.steps} steps, {played.held_steps} held.")
            if played.verdict is Verdict.QUIT:
                raise Quit
            dropped = played.verdict in (Verdict.REDO, Verdict.DISCARD)
            if played.stalled or played.lost_server or dropped or not (outcome.steps or played.alarms):
                notify("That rollout does not count, and is done again.")
                continue
            scored = outcome.fair or bool(played.alarms)  # giving up is the policy's own doing
            if not scored:
                cause = "physics blew up" if outcome.unstable else "policy was too slow, and mostly held"
                warn(f"The {cause}, so that rollout is flagged and not scored.")
            rows.append(
                {
                    "placement": placement,
                    "run": run,
                    "stages": self._stages(played),
                    "late": played.late,
                    "judge": _judge_name(self._by_scene),
                    "steps": outcome.steps,
                    "held_steps": played.held_steps,
                    "scored": scored,
                    "latencies": [round(seconds, 4) for seconds in played.latencies],
                }
            )
            files.write_jsonl(log, rows)
            if filming:
                filming.save(video_path(self._folder, len(rows) - 1))
        if rows[-1]["placement"] + 1 < len(order):
            notify(f"Enough: {len(rows)} rollouts have decided the trial.")

    def _play(self, placement: int, run: int) -> tuple[EpisodeReport, Filming | None]:
        spec, design = self._session.robot.spec, self._design
        play = partial(
            self._session.play,
            self._policies[run],
            design.seed + placement,
            design.steps,
            prepare=partial(self._set_up, placement),
        )
        if not (self._films and self._camera):
            return play(), None
        filming = Filming(self._camera, spec.rate_hz, design.steps or spec.episode_steps)
        return play([filming.schedule], filming.add), filming

    def _set_up(self, placement: int) -> None:
        """The arms are in the start pose. Every policy is checked now, so that no warning tells on one."""
        session, overlay = self._session, self._overlay
        for policy in self._policies:
            policy.check_views()
        notify(f"Placement {placement + 1}: {self._design.describe(placement)}.")
        if not self._by_scene or (session.robot.spec.real_time and session.terminal.interactive):
            with ExitStack() as stack:
                if overlay:
                    overlay.show(placement)
                    stack.enter_context(session.terminal.while_waiting(partial(overlay.show, placement)))
                    if photo_path(self._folder, placement).exists():
                        notify(f"Match it to its first set-up in {overlay.page.resolve()}.")
                session.supervisor.confirm(
                    "Set it up, and press Enter. Enter again ends the rollout; r redoes it."
                )
        if overlay:
            overlay.keep(placement)

    def _stages(self, played: EpisodeReport) -> dict[str, bool]:
        stages, outcome = self._design.stages, played.outcome
        if self._by_scene:
            judging = offered(self._session.robot, JudgesOutcome)
            told = judging.outcome() if judging else (outcome.success, outcome.strict_success)
            return dict(zip(stages, map(bool, told), strict=False))
        reached, answers = True, {}
        for stage in stages:  # a stage is reached only through those before it
            reached = answers[stage] = reached and self._session.supervisor.choose(
                f"{stage}? y or n.", _ANSWERS
            )
        return answers
