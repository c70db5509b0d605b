"""The guard that a real-time plug-in gets from its spec, judged by the commands that reach the arm."""

import dataclasses

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

import robotstack as rs
from robotstack.core.loop import Replay
from robotstack.robots.guarded import GuardedRobot
from tests.clocks import ManualClock
from tests.core.robots import SPEC, Slider

ARM = dataclasses.replace(SPEC, action_low=(-2.0,), action_high=(2.0,), max_speed=(1.5,))
STEP, SLOW_STEP = 0.15, 0.05


class Unguarded(Slider):
    """It obeys any command at once, and waits for nothing."""

    def __init__(self, spec=ARM):
        super().__init__(spec)
        self.commands = []
        super().reset(0)

    def reset(self, seed=None):
        pass

    def act(self, action):
        self.commands.append(action[0])
        self.qpos = np.array(action)
        return rs.Step(self.qpos)


def guarded(arm):
    robot = GuardedRobot(arm, ManualClock())
    robot.reset()
    return robot


@given(st.lists(st.floats(-1e6, 1e6), min_size=1, max_size=60))
def test_no_command_is_out_of_bounds_too_fast_or_early(targets):
    robot = guarded(arm := Unguarded())
    applied = [robot.act([target]).action[0] for target in targets]
    assert applied == arm.commands and np.abs(applied).max() <= 2
    assert np.abs(np.diff([0, *applied])).max() <= STEP + 1e-12
    assert robot.clock.now() == pytest.approx(len(targets) / 10)


def test_the_default_speed_is_the_rigs_and_a_displacement_is_only_bounded():
    assert guarded(Unguarded(dataclasses.replace(ARM, max_speed=None))).act([2]).action == pytest.approx(
        [0.3]
    )
    relative = dataclasses.replace(ARM, max_speed=None, absolute_actions=False)
    assert guarded(Unguarded(relative)).act([5]).action == [2]


def test_after_a_gap_it_ramps_slowly_from_the_measured_pose_until_it_has_caught_up():
    robot = guarded(arm := Unguarded())
    robot.act([0.1])
    robot.clock.sleep(3)
    arm.qpos, arm.commands = np.array([-0.5]), []
    for target in (-0.26, -0.26, -0.26, 1):
        robot.act([target])
    assert arm.commands == pytest.approx([-0.5 + SLOW_STEP, -0.5 + 2 * SLOW_STEP, -0.26, -0.26 + STEP])


@pytest.mark.parametrize("reading", [np.nan, -3.2, 1.9])
def test_a_false_reading_is_a_fault(reading):
    robot = guarded(arm := Unguarded())
    robot.observe()
    arm.qpos = np.array([reading])
    with pytest.raises(rs.RobotstackError, match=r"qpos|cannot be"):
        robot.observe()
    assert arm.commands == []


def test_the_move_to_the_start_pose_is_slow_and_the_supervisor_can_stop_it():
    arm = Unguarded()
    arm.start_action, robot = [1.0], GuardedRobot(arm, ManualClock())

    def stop_after_four(overdue):
        if len(arm.commands) == 4:
            raise InterruptedError

    robot.supervise(stop_after_four)
    with pytest.raises(InterruptedError):
        robot.reset()
    assert arm.commands == pytest.approx(SLOW_STEP * np.arange(1, 5))


def test_it_goes_slowly_to_leaders_that_are_far_away():
    arm = Unguarded()
    arm.teleoperator = lambda: Replay(np.full((9, 1), 1.0))
    (first, *_) = rs.run_episode(robot := guarded(arm), robot.teleoperator(), steps=2)
    assert first.observation.qpos == [1] and np.diff(arm.commands).max() <= SLOW_STEP + 1e-12


def test_a_hold_stays_where_the_driver_itself_had_limited_the_goal():
    class Limiting(Unguarded):
        """As LeRobot's max_relative_target does."""

        def act(self, action):
            return super().act(np.clip(action, self.qpos - 0.02, self.qpos + 0.02))

    robot = guarded(arm := Limiting())
    for _ in range(10):
        robot.observe()
        applied = robot.act([2]).action
    for _ in range(10):
        robot.observe()
        applied = robot.act(applied).action
    assert arm.commands[9:] == pytest.approx([0.2] * 11)
