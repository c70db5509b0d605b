"""A trial's design: who acts when, on which placement, and what is asked."""

from dataclasses import dataclass

import numpy as np

from robotstack.core.errors import RobotstackError, require_at_least, require_between
from robotstack.core.seeds import EVALUATION_SEED, check_seed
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


PRESETS = {
    "plain": Design(),
    # Ten rollouts for each encoder, scored on the pick-up. The paper gives no spread: this is the twin's.
    "burns": Design(stages=("pick-up", "handover"), spread=SPREAD),
}


def draw_order(placements: int, runs: int) -> list[list[int]]:
    """For each placement, the runs in the order in which they act. No seed fixes it, so none can know it."""
    random = np.random.default_rng()
    return [random.permutation(runs).tolist() for _ in range(placements)]
