"""Disturbances, measured on the objects and the joints while the expert plays blind."""

import numpy as np
import pytest

import robotstack as rs


def played(shift, seed, steps=260):
    with rs.make_robot("aloha/transfer_cube", image_size=(16, 16), shifts=[shift], state=True) as robot:
        states = [
            each.observation.state for each in rs.run_episode(robot, robot.expert(), seed=seed, steps=steps)
        ]
        return np.array(states), robot.disturbed_step


@pytest.fixture(scope="module")
def plain():
    states, step = played("none", 2)
    assert step is None and states[-1, 16] > 0.2
    return states


@pytest.mark.parametrize("shift", ["object_moved", "object_dropped", "object_removed", "arm_pushed"])
def test_an_episode_is_the_plain_one_until_it_is_disturbed(plain, shift):
    states, step = played(shift, 2)
    assert 80 < step < 230 and np.array_equal(states[: step + 1], plain[: step + 1])
    (x, y, z), aside = states[-1, 14:17], np.linalg.norm(states[-1, 14:16] - states[step, 14:16])
    if shift == "object_moved":  # to where the task's episodes begin
        assert aside > 0.08 and 0 < x < 0.2 and 0.4 < y < 0.6 and z < 0.03
    elif shift == "object_dropped":
        assert states[step, 16] > 0.06 and z < 0.03 and aside < 0.05
    elif shift == "object_removed":
        assert z < -0.3
    else:
        apart = np.abs(states[:, 7] - plain[:, 7])
        assert 0.08 < apart.max() < 0.22 and apart[-1] < 0.01
