"""This module designs a trial: which run acts when, on which placement, and what is asked."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Annotated, Any, Literal

import numpy as np

from robotstack.core.config import Between, Bounded, Count
from robotstack.core.messages import RobotstackError
from robotstack.core.seeds import EVALUATION_SEED, check_seed
from robotstack.core.sentences import checked_tasks
from robotstack.evaluation.sequential import Elimination, eliminations, exact_log_threshold, log_evidence
from robotstack.sim.aloha.tasks import SPREAD

Rollouts = Sequence[Mapping[str, Any]]
"""The rows of a trial's rollouts.jsonl."""


@dataclass(frozen=True)
class Design(Bounded):
    """This is a trial's design as it is stored. `DesignOptions` says what each field means."""

    placements: Annotated[int, Between(1, 1000)] = 10
    stages: tuple[str, ...] = ("success",)
    spread: Annotated[tuple[float, float, float], Between(0)] = (0.05, 0.05, 0.0)
    seed: int = EVALUATION_SEED
    steps: Count | None = None
    sequential: bool = False
    tasks: tuple[str, ...] | None = None

    def __post_init__(self) -> None:
        super().__post_init__()
        check_seed(self.seed + self.placements)
        if not self.stages or len(set(self.stages)) < len(self.stages):
            raise RobotstackError("Give at least one stage, and each a name of its own.")

    def task(self, placement: int) -> str | None:
        return self.tasks[placement % len(self.tasks)] if self.tasks else None

    def offset(self, placement: int) -> np.ndarray:
        """With the `burns` preset, this is where the twin and the virtual rig put the screwdriver."""
        return np.random.RandomState(self.seed + placement).uniform(np.negative(self.spread), self.spread)

    def describe(self, placement: int) -> str:
        x, y, turn = self.offset(placement) * (100, 100, 1)
        return f"{x:+.1f} cm in x and {y:+.1f} cm in y from the mark, turned by {turn:+.0f} degrees"


_PRESETS = {
    "plain": Design(),
    # Ten rollouts for each encoder, scored on the pick-up. The paper gives no spread: this is the twin's.
    "burns": Design(stages=("pick-up", "handover"), spread=SPREAD),
}


@dataclass(frozen=True)
class DesignOptions:
    """These flags choose a design. One that is not given keeps the preset's value."""

    preset: Literal["plain", "burns"] = "plain"
    """burns is ten placements of a screwdriver, scored on the pick-up and then the handover."""
    placements: int | None = None
    """The number of initial placements. Each is used once for every run."""
    stages: tuple[str, ...] | None = None
    """The questions after a rollout, in order. The first gives the score."""
    spread: tuple[float, float, float] | None = None
    """How far a placement strays to either side of the mark: x and y in metres, and degrees."""
    steps: int | None = None
    """The length of a rollout. By default, the robot's episode length."""
    seed: int | None = None
    """The first placement's seed."""
    sequential: bool = False
    """Stop as soon as one run has beaten the others, and let a beaten run leave. --placements is then the
    limit, by default 50."""
    task: str | None = None
    """What the robot is to do, in words."""
    tasks: tuple[str, ...] = ()
    """Several such sentences, each in quotes. Placements take them in turn, and each gets its own scores."""

    def design(self) -> Design:
        given = {name: value for name, value in vars(self).items() if value is not None}
        given["tasks"] = checked_tasks(given.pop("task", None), self.tasks) or None
        if self.sequential:
            given.setdefault("placements", 50)  # ten would seldom reach a verdict
        return replace(_PRESETS[given.pop("preset")], **given)


def beaten_runs(design: Design, runs: int, rollouts: Rollouts) -> dict[int, Elimination]:
    """Return the runs that the sequential test eliminates, given the rollouts of whole placements."""
    if not (design.sequential and rollouts):
        return {}
    scores = np.full((runs, rollouts[-1]["placement"] + 1, 1), np.nan)
    for row in rollouts:
        if row.get("scored", True):
            scores[row["run"], row["placement"]] = row["stages"][design.stages[0]]
    return eliminations(scores, exact_log_threshold(runs, design.placements))


def require_decidable(design: Design, runs: int) -> None:
    """Refuse a sequential trial that could not end early even if one run won on every placement."""
    if not design.sequential:
        return
    if runs < 2:
        raise RobotstackError("A sequential trial compares runs. Give at least two, or drop --sequential.")
    if log_evidence(np.ones((design.placements, 1)))[-1] < exact_log_threshold(runs, design.placements):
        raise RobotstackError(
            f"{design.placements} placements can give no verdict among {runs} runs. Allow more with "
            "--placements: a sequential trial uses only as many as it needs."
        )


def next_turn(design: Design, order: Sequence[Sequence[int]], rollouts: Rollouts) -> tuple[int, int] | None:
    """Return the next placement and run, or None once the trial is finished."""
    runs, last = len(order[0]), rollouts[-1]["placement"] if rollouts else 0
    for placement in range(last, min(last + 2, len(order))):
        beaten = beaten_runs(design, runs, [row for row in rollouts if row["placement"] < placement])
        if beaten and len(beaten) == runs - 1:
            break
        played = {row["run"] for row in rollouts if row["placement"] == placement}
        for run in order[placement]:
            if run not in beaten and run not in played:
                return placement, run
    return None


def draw_order(placements: int, runs: int) -> list[list[int]]:
    """Draw the order of the runs on each placement. No seed fixes it, so that nobody can know it."""
    random = np.random.default_rng()
    return [random.permutation(runs).tolist() for _ in range(placements)]
