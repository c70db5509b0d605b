"""A trial's design: who acts when, on which placement, and what is asked."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np

from robotstack.core.errors import RobotstackError, require_at_least, require_between
from robotstack.core.seeds import EVALUATION_SEED, check_seed
from robotstack.evaluation.sequential import Defeat, defeats, exact_log_threshold, log_evidence
from robotstack.sim.aloha.screwdriver_scene import SPREAD


@dataclass(frozen=True)
class Design:
    placements: int = 10
    """Start placements. Each is used once for every run."""
    stages: tuple[str, ...] = ("success",)
    """What is asked after a rollout, in order. The first is the score."""
    spread: tuple[float, float, float] = (0.05, 0.05, 0.0)
    """How far a placement strays to either side of the table's mark: x and y in metres, and degrees."""
    seed: int = EVALUATION_SEED
    """Of the first placement."""
    steps: int | None = None
    """The length of a rollout. By default, the robot's."""
    sequential: bool | None = None
    """True lets a run leave once another has beaten it, and ends the trial when one is left. `placements`
    is then the most that are used."""

    def __post_init__(self) -> None:
        require_between(1, 1000, placements=self.placements)
        require_at_least(1, steps=self.steps)
        require_at_least(0, spread=min(self.spread))
        check_seed(self.seed + self.placements)
        if not self.stages or len(set(self.stages)) < len(self.stages):
            raise RobotstackError("Give at least one stage, and each a name of its own.")

    def describe(self, placement: int) -> str:
        """With the `burns` preset, this is where the twin and the virtual rig put the screwdriver."""
        x, y, turn = np.random.RandomState(self.seed + placement).uniform(
            np.negative(self.spread), self.spread
        )
        return (
            f"{x * 100:+.1f} cm in x and {y * 100:+.1f} cm in y from the mark, turned by {turn:+.0f} degrees"
        )


SEQUENTIAL_PLACEMENTS = 50
"""The command's default limit. Ten would seldom reach a verdict."""
PRESETS = {
    "plain": Design(),
    # Ten rollouts for each encoder, scored on the pick-up. The paper gives no spread: this is the twin's.
    "burns": Design(stages=("pick-up", "handover"), spread=SPREAD),
}


def beaten_runs(design: Design, runs: int, rollouts: Sequence[Mapping[str, Any]]) -> dict[int, Defeat]:
    """By the sequential test, on these rollouts of whole placements."""
    if not (design.sequential and rollouts):
        return {}
    scores = np.full((runs, rollouts[-1]["placement"] + 1, 1), np.nan)
    for row in rollouts:
        if row.get("scored", True):
            scores[row["run"], row["placement"]] = row["stages"][design.stages[0]]
    return defeats(scores, exact_log_threshold(runs, design.placements))


def require_decidable(design: Design, runs: int) -> None:
    """Refuse a sequential trial that could not end early even if one run won on every placement."""
    if not design.sequential:
        return
    if runs < 2:
        raise RobotstackError(
            "A sequential trial compares runs. Give at least two, or leave out --sequential."
        )
    if log_evidence(np.ones((design.placements, 1)))[-1] < exact_log_threshold(runs, design.placements):
        raise RobotstackError(
            f"{design.placements} placements can give no verdict among {runs} runs. Allow more with "
            "--placements: a sequential trial uses only as many as it needs."
        )


def next_turn(
    design: Design, order: Sequence[Sequence[int]], rollouts: Sequence[Mapping[str, Any]]
) -> tuple[int, int] | None:
    """The placement and the run. None once enough rollouts have been run."""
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
    """For each placement, the runs in the order in which they act. No seed fixes it, so none can know it."""
    random = np.random.default_rng()
    return [random.permutation(runs).tolist() for _ in range(placements)]
