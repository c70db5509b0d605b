"""ROT's warps, on a hand that is the sum of its moves, and its search, where the best warp is known."""

import dataclasses

import numpy as np
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

from robotstack.methods.rot import warp
from robotstack.methods.rot.warp import WarpedDemonstration, hand_moves
from robotstack.methods.rot.warp_search import WarpSearch
from tests.data import recordings

DECISIONS, MOVES = 50, [1, 2, 3]
REACH, CARRY = [(-1, 1, 0.5, -0.5)] * 12, [(1, 0, 1, 0.2)] * 20  # the gripper comes first
PICK, PUSH = np.array(REACH + CARRY), np.array(REACH * 2)
shifts = st.tuples(st.floats(-6, 6), st.floats(-6, 6))


def places(actions):
    return actions[:, MOVES].cumsum(0)


@given(shifts, st.floats(0, 1))
def test_the_grasp_moves_by_the_shift_and_the_end_by_the_share_that_remains(shift, remaining):
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(warp, "_JITTER", 0)
        demonstration = WarpedDemonstration(PICK, MOVES, DECISIONS)
        actions, _ = demonstration.attempt(np.array([*shift, remaining]), np.random.default_rng(0))
    assert np.abs(actions).max() <= 1 and set(actions[:, 0]) == {-1, 1}
    moved, before_grasp = np.array([*shift, 0]), np.argmax(actions[:, 0] > 0) - 1
    np.testing.assert_allclose(places(actions)[before_grasp], places(PICK)[11] + moved, atol=0.51)
    np.testing.assert_allclose(places(actions)[-1], places(PICK)[-1] + remaining * moved, atol=1e-6)


def test_a_hand_that_grasps_nothing_keeps_its_whole_shift_despite_the_jitter():
    demonstration = WarpedDemonstration(PUSH, MOVES, DECISIONS)
    attempts = [demonstration.attempt(np.array([3, -2, 0]), np.random.default_rng(n))[0] for n in range(100)]
    errors = np.array([places(actions)[-1] for actions in attempts]) - places(PUSH)[-1] - (3, -2, 0)
    assert not demonstration.carries and np.abs(errors.mean(0)).max() < 0.15
    # A first-order filter of white noise has this spread.
    assert errors.std() == pytest.approx(0.25 / np.sqrt(1 - 0.75**2), rel=0.15)


@given(shifts, shifts)
def test_corrections_point_from_an_attempt_to_the_better_warp(tried, better):
    demonstration = WarpedDemonstration(PUSH, MOVES, DECISIONS)
    actions, phases = demonstration.attempt(np.array([*tried, 1]), np.random.default_rng(0))
    corrected = demonstration.corrections(np.array([*better, 1]), actions, phases)
    wanted = (places(PUSH)[-1] + (*better, 0) - places(actions)[-2]) / 4
    np.testing.assert_allclose(corrected[-1, MOVES], wanted / max(1, *abs(wanted)), atol=1e-9)
    assert np.abs(corrected).max() <= 1


@pytest.mark.parametrize(("shown", "remaining"), [(PUSH, 1.0), (PICK, 0.0), (PICK, 1.0)])
def test_the_search_finds_the_right_warps_although_each_start_has_its_own_level_of_return(shown, remaining):
    slopes, random = np.array([[2.0, -1.0], [1.5, 3.0]]), np.random.default_rng(0)
    search = WarpSearch(WarpedDemonstration(shown, MOVES, DECISIONS), 60, 2, 2, seed=0)
    for start in range(60):
        displacement, level = random.normal(size=2), random.normal(0, 10)
        for number in 2 * start, 2 * start + 1:
            search.attempt(number, displacement)
            *shift, kept = search.warps[number].numpy()
            right = displacement @ slopes
            final_error = (kept * np.array(shift) - remaining * right) * (shown is PICK)
            error = np.linalg.norm([*(shift - right), *final_error])
            search.score(number, torch.tensor([level - error + random.normal(0, 0.2)], dtype=float))
        if start % 4 == 3:
            search.fit()
    found = np.array([search.best_warp(displacement) for displacement in np.eye(2)])
    np.testing.assert_allclose(found[:, :2], slopes, atol=0.7)
    assert shown is PUSH or found[0, 2] == pytest.approx(remaining, abs=0.3)


@pytest.mark.parametrize("scale", [0.0, 1e-9, 1e9])
@pytest.mark.parametrize("displaced", [0.0, 1.0, 1e3])
def test_returns_that_say_nothing_still_give_actions_within_the_limits(scale, displaced):
    random = np.random.default_rng(0)
    search = WarpSearch(WarpedDemonstration(PICK, MOVES, DECISIONS), 12, 2, 2, seed=0)
    for number in range(24):
        assert np.abs(search.attempt(number, np.full(2, displaced * (number // 2 % 3 - 1)))).max() <= 1
        search.score(number, torch.tensor([scale * random.normal()], dtype=float))
        if number % 8 == 5:
            search.fit()


def test_only_a_robot_whose_actions_displace_its_hand_is_warped():
    names = ("grip", "move_x", "move_y", "move_z")
    spec = dataclasses.replace(
        recordings.SPEC, action_names=names, action_low=(-1,) * 4, action_high=(1,) * 4
    )
    assert hand_moves(dataclasses.replace(spec, absolute_actions=False)) == MOVES
    assert not hand_moves(dataclasses.replace(spec, absolute_actions=True))
    assert not hand_moves(dataclasses.replace(recordings.SPEC, absolute_actions=False))
