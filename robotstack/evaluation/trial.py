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
from robotstack.data.images import encode_jpeg
from robotstack.evaluation.trial_plan import Design, draw_order
from robotstack.evaluation.trial_report import FORMAT_VERSION, TrialSummary, summarise, write_trial_report
from robotstack.policies.remote import Server, find_server
from robotstack.policies.runs import find_checkpoint
from robotstack.robots import is_rig_file
from robotstack.runtime.actors import require_local
from robotstack.runtime.deployment import PolicyController, policy_info
from robotstack.runtime.session import EpisodeReport, Session
from robotstack.runtime.supervisor import Quit, Verdict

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
    identity = {
        "policies": [checkpoint.fingerprint() for checkpoint in found],
        "design": to_plain(design),
        "execution": to_plain(execution or Execution()),
    }
    with files.claim_output(folder, PLAN_FILE, "trial", FORMAT_VERSION, identity), ExitStack() as stack:
        total = design.placements * len(found)
        finished = len(files.read_jsonl(folder / ROLLOUTS_FILE)) >= total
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
            _Rollouts(session, policies, design, folder, by_scene).complete()
        summary = summarise(
            _read_plan(folder)["robot"],
            [str(run) for run in runs],
            design.stages,
            files.read_jsonl(folder / ROLLOUTS_FILE),
        )
        write_trial_report(folder, summary)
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
        self, session: Session, policies: list[PolicyController], design: Design, folder: Path, by_scene: bool
    ) -> None:
        self._session, self._policies, self._design = session, policies, design
        self._folder, self._by_scene = folder, by_scene

    def complete(self) -> None:
        log = self._folder / ROLLOUTS_FILE
        order = _read_plan(self._folder)["order"]
        turns = [(placement, run) for placement, runs in enumerate(order) for run in runs]
        rows = files.read_jsonl(log)
        while len(rows) < len(turns):
            placement, run = turns[len(rows)]
            notify(f"Rollout {len(rows) + 1} of {len(turns)}.")
            seed, set_up = self._design.seed + placement, partial(self._set_up, placement)
            played = self._session.play(self._policies[run], seed, self._design.steps, prepare=set_up)
            outcome = played.outcome
            notify(f"{outcome.steps} steps, {played.held_steps} held.")
            if played.verdict is Verdict.QUIT:
                raise Quit
            if played.stalled or played.verdict in (Verdict.REDO, Verdict.DISCARD) or not outcome.steps:
                notify("That rollout does not count, and is done again.")
                continue
            if not outcome.fair:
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
                    "scored": outcome.fair,
                    "latencies": [round(seconds, 4) for seconds in played.latencies],
                }
            )
            files.write_jsonl(log, rows)

    def _set_up(self, placement: int) -> None:
        """The arms are in the start pose. Every policy is checked now, so that no warning tells on one."""
        robot, photo = self._session.robot, self._folder / "placements" / f"{placement + 1}.jpg"
        for policy in self._policies:
            policy.check_views()
        again = f" It looked like {photo} before." if photo.exists() else ""
        notify(f"Placement {placement + 1}: {self._design.describe(placement)}.{again}")
        if not self._by_scene or (robot.spec.real_time and self._session.terminal.interactive):
            self._session.supervisor.confirm(
                "Set it up, and press Enter. Enter again ends the rollout; r redoes it."
            )
        if (cameras := robot.spec.default_cameras[:1]) and not photo.exists():
            files.write_bytes(photo, encode_jpeg(robot.observe(cameras).images[cameras[0]], 90))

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
