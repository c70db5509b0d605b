"""This module chooses the starts at which a run failed, and has an operator demonstrate from them."""

from dataclasses import dataclass
from functools import partial
from pathlib import Path

from robotstack.core.config import from_plain, to_plain
from robotstack.core.files import read_json, write_json
from robotstack.core.messages import notify
from robotstack.data.dataset import episode_files, open_episode
from robotstack.evaluation.overlay import await_placement
from robotstack.evaluation.results import read_outcomes, read_summary
from robotstack.evaluation.starts import demonstrations_of
from robotstack.evaluation.trial_folder import FinishedTrial, outcome_of, photo_path
from robotstack.policies.runs import Checkpoint
from robotstack.runtime.demonstrations import REQUESTS_FILE, FrameOptions
from robotstack.runtime.live_recording import LiveRecording
from robotstack.runtime.session import LEADER, Session

_KIND, _FORMAT_VERSION = "requests", 1


@dataclass(frozen=True)
class FailedStart:
    seed: int
    stage: str
    placement: str | None = None
    """On a real robot, the trial's words for it."""
    photo: Path | None = None
    task: str | None = None


@dataclass(frozen=True)
class Requests:
    """This is what a round asks the operator to demonstrate, in order."""

    starts: tuple[FailedStart, ...]
    rollouts: int
    failures: int
    steps: int
    """The steps of the rollouts that were played only to find these."""
    next_seed: int
    """The first seed past those rollouts'."""
    camera: str | None = None

    def missing(self, folder: Path) -> list[FailedStart]:
        recorded = {open_episode(path).info.seed for path in episode_files(folder).values()}
        return [start for start in self.starts if start.seed not in recorded]


def from_evaluation(folder: Path, count: int) -> Requests:
    outcomes = {seed: outcome for (_, seed), outcome in read_outcomes(folder).items()}
    failed = {seed: outcome.start for seed, outcome in outcomes.items() if outcome.stage}
    chosen = read_summary(folder).coverage.widest_gaps(failed, count)
    starts = tuple(FailedStart(seed, str(outcomes[seed].stage)) for seed in chosen)
    steps = sum(outcome.steps for outcome in outcomes.values())
    return Requests(starts, len(outcomes), len(failed), steps, max(outcomes) + 1)


def from_trial(trial: FinishedTrial, checkpoint: Checkpoint, count: int, own: bool) -> Requests:
    """The trial is the round's `own` if it was played only to find failures."""
    rows = {row["placement"]: row for row in trial.scored(trial.position(checkpoint)).values()}
    seen, design = trial.starts(demonstrations_of(checkpoint)), trial.design
    failed = {at: seen.places.get(at) for at, row in rows.items() if outcome_of(row).stage}
    starts = tuple(
        FailedStart(
            design.seed + at,
            str(outcome_of(rows[at]).stage),
            design.describe(at),
            photo_path(trial.folder, at).resolve(),
            rows[at].get("task"),
        )
        for at in seen.coverage.widest_gaps(failed, count)
    )
    steps = sum(row.get("steps", 0) for row in rows.values()) if own else 0
    return Requests(starts, len(rows), len(failed), steps, design.seed + design.placements, trial.camera)


def read_requests(folder: Path) -> Requests | None:
    path = folder / REQUESTS_FILE
    return from_plain(Requests, read_json(path, _KIND, _FORMAT_VERSION), path) if path.exists() else None


def write_requests(folder: Path, requests: Requests) -> None:
    write_json(folder / REQUESTS_FILE, _KIND, _FORMAT_VERSION, to_plain(requests))


def demonstrate(
    session: Session,
    requests: Requests,
    out: Path,
    operator: str | None,
    frames: FrameOptions,
    task: str | None,
    steps: int | None,
) -> None:
    """Record at each start, which is shown over the live view. One that is discarded is passed over."""
    operator = operator or session.default_operator()
    controller, recording = session.controller(operator), LiveRecording(session, out, frames)
    operator = LEADER if operator.lower().endswith(".toml") else operator
    for start in requests.missing(out):
        prepare = partial(_set_up, session, out.parent, requests.camera, start)
        told = start.task or task
        recording.attempt(controller, operator, len(requests.starts), steps, False, start.seed, prepare, told)


def _set_up(session: Session, folder: Path, camera: str | None, start: FailedStart) -> None:
    notify(f'The run failed at "{start.stage}" from this placement: {start.placement}.')
    if start.photo and session.terminal.interactive:
        await_placement(session, folder, camera, start.photo, "Set it up, and press Enter to demonstrate.")
