"""What each kitchen task asks for, and the papers' reward. Every goal covers all 15 object joints."""

from dataclasses import dataclass

import numpy as np

FIXTURE_RANGES = {
    "knob_Joint_1": 1.57,
    "knob_Joint_2": 1.57,
    "knob_Joint_3": 1.57,
    "knob_Joint_4": 1.57,
    "light_switch": 0.7,
    "slide_cabinet": 0.44,
    "left_hinge_cabinet": 1.57,
    "right_hinge_cabinet": 1.57,
    "microwave": 2.094,
}
"""The furniture's joints, which rest at 0, with the length of their travel."""

KETTLE_REST = (-0.269, 0.35, 1.619)

# In the papers' model the kettle has three slides and three hinges, which follow the fixtures.
_RANGES = np.array([*FIXTURE_RANGES.values(), 3.0, 3.0, 3.0, 6.28, 6.28, 6.28])
_SOLVED_SHARE, _BONUS_SHARES = 0.15, (0.25, 0.75)


@dataclass(frozen=True)
class Goal:
    joint: str
    value: float
    site: str
    """The handle, which the reward draws the hand to."""

    def targets(self) -> np.ndarray:
        """The 15 object joints when the task is done: all but its own stay at rest."""
        fixtures = [self.value if joint == self.joint else 0.0 for joint in FIXTURE_RANGES]
        return np.array([*fixtures, *KETTLE_REST, 0.0, 0.0, 0.0])


GOALS = {
    "knob1_on": Goal("knob_Joint_1", -1.57, "knob1_site"),
    "light_on": Goal("light_switch", -0.7, "light_site"),
    "sdoor_open": Goal("slide_cabinet", 0.44, "slide_site"),
    "ldoor_open": Goal("left_hinge_cabinet", -1.25, "hinge_site1"),
    "micro_open": Goal("microwave", -1.25, "microhandle_site"),
}


def is_solved(errors: np.ndarray) -> bool:
    """From the 15 joints' errors: disturbing another object fails, as does overshooting."""
    return bool(np.all(np.abs(errors) < _SOLVED_SHARE * _RANGES))


def reward(errors: np.ndarray, hand_distance: float) -> float:
    """From the 15 joints' errors and the hand's distance to the handle."""
    bonus = sum(0.5 for share in _BONUS_SHARES if np.all(np.abs(errors) < share * _RANGES))
    return float(bonus - np.abs(errors).sum() - 0.5 * hand_distance)
