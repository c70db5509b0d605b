import dataclasses
from itertools import pairwise

import numpy as np
import pytest

from robotstack.core.loop import Outcome, Replay, every, judge, run_episode
from robotstack.core.messages import RobotstackError, require_at_least
from robotstack.core.robot import Step, SuccessRule
from tests.clocks import ManualClock
from tests.core.robots import SPEC, Slider


def replay(*targets):
    return Replay(np.array(targets, float)[:, None])


def test_an_action_lies_between_its_two_observations():
    steps = list(run_episode(Slider(), replay(1, 2, 5e6), seed=7))
    assert [step.index for step in steps] == [0, 1, 2]
    assert [step.observation.qpos[0] for step in steps] == [7, 1, 2]
    assert all(first.next_observation is second.observation for first, second in pairwise(steps))
    last = steps[-1]
    assert (last.action[0], last.step.action[0], last.next_observation.qpos[0]) == (5e6, 1e6, 1e6)


@pytest.mark.parametrize(("limit", "length"), [(None, 6), (2, 2), (0, 0), (20, 10)])
def test_the_episode_ends_at_the_limit_or_with_the_controller(limit, length):
    assert len(list(run_episode(Slider(), replay(*range(10)), steps=limit))) == length


def test_cameras_render_once_and_only_when_wanted():
    robot, controller = Slider(), replay(*range(10))
    controller.cameras = every(3, ["near"])
    list(run_episode(robot, controller, cameras=[every(4, ["near"]), every(6, ["far"])]))
    # No action follows step 6, so the controller's camera is not rendered for it.
    assert robot.rendered == [(0, "far"), (0, "near"), (3, "near"), (4, "near"), (6, "far")]


def test_a_transition_keeps_its_action_when_the_controller_reuses_the_array():
    actions = np.ones((1, 1))
    (step,) = run_episode(Slider(), Replay(actions))
    actions[:] = 0
    assert step.action[0] == 1


@pytest.mark.parametrize(
    ("rule", "success"),
    [
        (SuccessRule(), True),
        (SuccessRule("last"), False),
        (SuccessRule("any", 1), True),
        (SuccessRule("any", 2), False),
    ],
)
def test_success_follows_the_robots_rule(rule, success):
    steps = [transition.step for transition in run_episode(Slider(), replay(2, 0, 2, 1))]
    assert judge(dataclasses.replace(SPEC, success_rule=rule), steps) == Outcome(4, success, None, 5.0)


def test_what_a_robot_cannot_tell_stays_unknown():
    rig = dataclasses.replace(SPEC, success_rule=None, has_reward=False)
    assert judge(rig, [Step(np.zeros(1))]) == Outcome(1)


@pytest.mark.parametrize(("action", "words"), [([1, 2], "takes 1 numbers"), ([np.nan], "x is not a finite")])
def test_a_bad_action_is_refused(action, words):
    with pytest.raises(RobotstackError, match=words):
        SPEC.checked_action(action)


@pytest.mark.parametrize("value", [0, float("nan"), float("inf")])
def test_a_setting_out_of_range_is_named(value):
    with pytest.raises(RobotstackError, match="steps is"):
        require_at_least(1, unset=None, fine=1, steps=value)


def test_the_manual_clock_never_goes_back():
    clock = ManualClock()
    clock.sleep(1.5)
    clock.sleep(-1)
    assert clock.now() == 1.5
