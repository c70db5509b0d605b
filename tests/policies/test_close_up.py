"""A close-up finds the objects from how starts differ, and follows them to where a start has put them."""

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from robotstack.methods.rot.close_up import SIDE, CloseUp
from robotstack.policies.rewards import TransportReward

ROWS, COLUMNS = np.mgrid[:72, :96] + 0.5


def blob(row, column, radius):
    return np.clip(radius + 0.5 - np.hypot(ROWS - row, COLUMNS - column), 0, 1)[..., None]


def frame(box, hand=(8, 8), lit=False):
    """A box with a lamp on it, a hand, and a large pillar that never moves."""
    image = np.full((72, 96, 3), 90.0)
    image[:, 80:] = 200
    lamp = (0, 255, 0) if lit else (0, 0, 0)
    for mask, colour in [
        (blob(*box, 7), (250, 200, 0)),
        (blob(*box, 3), lamp),
        (blob(*hand, 6), (255, 0, 0)),
    ]:
        image += mask * (colour - image)
    return image.round().astype(np.uint8)


PLACE = np.array([40.0, 44.0])
STARTS = np.stack([frame(PLACE + offset) for offset in np.random.default_rng(0).uniform(-9, 9, (16, 2))])
CLOSE_UP = CloseUp(frame(PLACE), STARTS)


@given(st.floats(-9, 9), st.floats(-9, 9))
def test_the_displacement_is_found_to_a_fraction_of_a_pixel(down, right):
    found = CLOSE_UP.displacement(frame(PLACE + np.array([down, right])))
    np.testing.assert_allclose(found, [down, right], atol=0.3)


def test_doing_the_task_elsewhere_earns_more_than_copying_the_hands_path_only_in_close_up():
    def episode(box, target):
        path = np.linspace((8, 8), target - (8, 0), 8)
        return np.stack([frame(box, hand, hand[1] == box[1] and row == 7) for row, hand in enumerate(path)])

    def earns_more(view):
        shown, done, copied = (
            view(episode(*places)).reshape(8, -1) - 90.0
            for places in [(PLACE, PLACE), (elsewhere, elsewhere), (elsewhere, PLACE)]
        )
        reward = TransportReward([shown])
        return reward(done).sum() > reward(copied).sum()

    elsewhere = PLACE + np.array([0, 9])
    assert earns_more(CLOSE_UP) and not earns_more(lambda frames: frames)


@pytest.mark.parametrize("box", [(3, 3), (70, 94), (-50, -50)])
def test_objects_at_the_edge_or_out_of_sight_still_give_a_close_up(box):
    close_up = CloseUp(frame((6, 70)), STARTS)
    assert close_up(np.stack([frame(box)] * 2)).shape == (2, SIDE, SIDE, 3)


def test_where_all_starts_are_alike_it_is_the_whole_frame():
    (view,) = CloseUp(frame(PLACE), np.stack([frame(PLACE)] * 3))(frame(PLACE)[None])
    assert view[-1, -1].tolist() == [200] * 3 and view[7, 5].tolist() == [255, 0, 0]


def test_changes_are_the_same_wherever_the_objects_stand_and_whatever_is_behind_them():
    def lighting(box, table):
        episode = np.stack([frame(box), frame(box, lit=True)])
        return CLOSE_UP.changes(np.where((episode == 90).all(-1, keepdims=True), np.uint8(table), episode))

    shown, elsewhere = lighting(PLACE, 90), lighting(PLACE + np.array([5, -7]), 60)
    assert not elsewhere[0].any() and shown[1].max() == pytest.approx(255, abs=5)
    assert np.corrcoef(shown[1], elsewhere[1])[0, 1] > 0.98
