"""The simulated operators leave a good policy alone, and recover from a bad one."""

import itertools

import numpy as np
import pytest
from scipy.spatial.transform import Rotation

import robotstack as rs
from robotstack.core.capabilities import HasOperator, require
from robotstack.core.loop import Controller, judge
from robotstack.core.messages import RobotstackError
from robotstack.core.takeover import TakeOver


class Faulty(Controller):
    """The expert, but for what `fault(action, step)` makes of its actions. Once relieved, it stands still."""

    def __init__(self, robot, fault=lambda action, step: action):
        self._expert, self._fault, self._absolute = robot.expert(), fault, robot.spec.absolute_actions
        self._held = None

    def take_control(self, action):
        self._held = action if self._absolute else np.append(np.zeros(3), action[3])

    def act(self, observation, step):
        if self._held is not None:
            return self._held
        return self._fault(self._expert.act(observation, step).copy(), step)


def play(robot, policy, seed=0):
    """Whether it ended well, and each stretch of the episode as (whether the operator acted, first step)."""
    controller = TakeOver(policy, robot.operator())
    played = list(rs.run_episode(robot, controller, seed=seed, steps=3 * robot.spec.episode_steps))
    assert len(played) < 3 * robot.spec.episode_steps, "the operator never ended it"
    outcome = judge(robot.spec, [each.step for each in played])
    stretches = [
        (flag, next(rows).index) for flag, rows in itertools.groupby(played, lambda t: t.intervention)
    ]
    return outcome.success and outcome.strict_success is not False, stretches


@pytest.mark.parametrize("task", ["aloha/transfer_cube", "aloha/insertion", "metaworld/door-open"])
def test_a_policy_as_good_as_the_expert_is_left_alone(task):
    with rs.make_robot(task) as robot:
        assert play(robot, Faulty(robot)) == (True, [(False, 0)])


@pytest.mark.parametrize(("task", "dropped_at"), [("aloha/transfer_cube", 215), ("aloha/insertion", 260)])
def test_a_dropped_object_is_picked_up_again(task, dropped_at):
    def drop(action, step):
        action[13] = 1.0 if step >= dropped_at else action[13]
        return action

    with rs.make_robot(task) as robot:
        solved, (_, (_, taken_at)) = play(robot, Faulty(robot, drop))
    assert solved and dropped_at < taken_at < dropped_at + 40


@pytest.mark.parametrize(("turn", "hands_back"), [(20, True), (130, False)])  # the longer turn makes it late
def test_after_a_grasp_at_nothing_it_fetches_the_turned_object(turn, hands_back):
    with rs.make_robot("aloha/screwdriver") as robot:

        def move_it_away(action, step):
            if step == 20:
                pose = robot.data.joint("screwdriver").qpos
                pose[1] -= 0.12
                pose[3:] = Rotation.from_euler("z", turn, degrees=True).as_quat(scalar_first=True)
            return action

        solved, stretches = play(robot, Faulty(robot, move_it_away))
    assert solved and [flag for flag, _ in stretches] == [False, True] * (1 + hands_back)
    assert 120 < stretches[1][1] < 170  # the gripper shuts at step 130


def test_a_policy_that_never_moves_leaves_it_time_to_finish_within_twice_the_usual_length():
    with rs.make_robot("aloha/transfer_cube") as robot:
        robot.reset(0)
        start = robot.observe().qpos
        assert play(robot, Faulty(robot, lambda action, step: start)) == (True, [(False, 0), (True, 260)])
        assert robot.observe().time < 2 * robot.spec.episode_steps / robot.spec.rate_hz


def test_it_gives_up_on_an_object_that_has_left_the_table():
    with rs.make_robot("aloha/transfer_cube") as robot:

        def throw(action, step):
            robot.data.joint("red_box_joint").qpos[1] = 1.5
            return action

        assert play(robot, Faulty(robot, throw)) == (False, [(False, 0)])


def test_a_hand_that_goes_the_wrong_way_is_led_back():
    with rs.make_robot("metaworld/door-open") as robot:
        solved, stretches = play(robot, Faulty(robot, lambda action, step: action if step < 10 else -action))
    assert solved and stretches[:3] == [(False, 0), (True, 14), (False, 24)]


def test_no_step_is_spent_on_a_goal_that_the_protocol_has_counted_already():
    with rs.make_robot("metaworld/reach") as robot:
        rule, flags = robot.spec.success_rule, []

        def leave(action, step):
            flags.append(bool(robot.last_step and robot.last_step.success))
            return np.ones(4) if rule.judge(flags) else action

        assert play(robot, Faulty(robot, leave)) == (True, [(False, 0)])
        assert not flags[-1]


def test_a_task_whose_expert_cannot_recover_says_so():
    with rs.make_robot("dmc/cartpole_swingup") as robot, pytest.raises(RobotstackError, match="take over"):
        require(robot, HasOperator)
