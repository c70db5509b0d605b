import numpy as np
import pytest

import robotstack as rs
from robotstack.core.messages import RobotstackError


def starts(shift, task="aloha/transfer_cube", count=60):
    with rs.make_robot(task, shifts=shift) as robot:
        return np.array([robot.reset(seed) or robot.data.qpos[16:].copy() for seed in range(count)])


def outside(poses):
    """The cube's own area is x from 0 to 0.2, and y from 0.4 to 0.6."""
    return (np.abs(poses[:, :2] - (0.1, 0.5)) - 0.1).max(1)


def test_outside_starts_lie_that_far_out_on_every_side_and_are_turned():
    poses = starts("outside_5_turned_45")
    np.testing.assert_allclose(outside(poses), 0.05, atol=0.003)
    np.testing.assert_allclose(np.ptp(poses[:, :2], axis=0), 0.3, atol=0.004)
    yaws = np.degrees(2 * np.arctan2(poses[:, 6], poses[:, 3]))
    assert -45 <= yaws.min() < -35 and 35 < yaws.max() <= 45


def test_wider_starts_fill_the_grown_area():
    margins = outside(starts("wider_7.5"))
    assert 0.06 < margins.max() < 0.078
    assert 0.2 < (margins < 0).mean() < 0.5  # the old area is a third of the new


def test_objects_come_no_closer_than_in_their_task():
    poses = starts("wider_12_turned_90", "aloha/insertion")
    assert np.linalg.norm(poses[:, :2] - poses[:, 7:9], axis=1).min() > 0.19


def test_a_malformed_name_is_refused():
    with pytest.raises(RobotstackError, match="wider_5"):
        starts("wider_5_")


def test_an_object_that_starts_on_another_moves_with_it(tmp_path):
    (task := tmp_path / "stack.toml").write_text(
        'success = "block lifted 0.2"\n'
        '[objects.tray]\nshape = "box"\nsize = [0.14, 0.14, 0.01]\nx = [0.0, 0.1]\ny = [0.45, 0.55]\n'
        '[objects.block]\nshape = "box"\nsize = 0.03\non = "tray"\nx = [0.03, 0.04]\n'
    )
    poses = starts("outside_8_turned_90", str(task), count=10)
    yaws, (x, y) = 2 * np.arctan2(poses[:, 6], poses[:, 3]), (poses[:, 7:9] - poses[:, :2]).T
    np.testing.assert_allclose(x + 1j * y, 0.035 * np.exp(1j * yaws), atol=0.0051)
    assert np.ptp(yaws) > 1
