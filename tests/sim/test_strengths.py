import numpy as np
import pytest

import robotstack as rs
from robotstack.sim.shifts import absolute_name


def change(task, shift, strengths):
    """The mean change of the first frame at each strength, as a share of that at full strength."""
    frames = []
    for strength in (0, 1, *strengths):
        with rs.make_robot(task, image_size=(120, 160), shifts=[f"{shift}@{strength}"]) as robot:
            robot.reset(1)
            (frame,) = robot.observe(robot.spec.default_cameras[:1]).images.values()
            frames.append(frame.astype(int))
    full, *others = (np.abs(frame - frames[0]).mean() for frame in frames[1:])
    return np.array(others) / full


@pytest.mark.parametrize("shift", ["darker", "blue-woodtable", "distractor_medium"])
@pytest.mark.parametrize(
    "task",
    [
        "aloha/transfer_cube",
        *(
            pytest.param(name, marks=pytest.mark.slow)
            for name in ("metaworld/hammer", "robosuite/panda_lift")
        ),
    ],
)
def test_a_frame_changes_from_nothing_to_the_whole_shift(task, shift):
    faint, half = change(task, shift, (0.01, 0.5))
    assert faint < 0.05 and 0.3 < half < 0.8


def test_a_strength_has_one_name_and_needs_a_shift_that_has_strengths():
    names = ["darker@.50", "darker@1.0", "darker@0", "photo:/a@2"]
    assert list(map(absolute_name, names)) == ["darker@0.5", "darker", "none", "photo:/a@2"]
    for name, message in (
        ("darker@2", "0 to 1"),
        ("darker@nan", "0 to 1"),
        ("sensor_noise@0.5", "no strengths"),
    ):
        with pytest.raises(rs.RobotstackError, match=message):
            rs.make_robot("aloha/transfer_cube", shifts=[name])
