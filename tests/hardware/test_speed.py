"""The speed limit, judged by the emulated joints themselves."""

import dataclasses
from contextlib import closing

import numpy as np
import pytest

import robotstack as rs
from robotstack.hardware.arm import open_arm
from robotstack.hardware.clock import rig_clock
from robotstack.hardware.config import Limits
from robotstack.hardware.rig import Rig
from tests.hardware.rigs import quick_rig

ARM = "follower_left"
NEAR, FAR = np.array([0, -0.96, 0.6, 0, -0.3, 0, 0]), np.array([0.8, -0.3, -0.2, 0.9, 0.6, 1.0, 1])


@pytest.fixture(scope="module")
def rig(tmp_path_factory):
    with quick_rig(tmp_path_factory.mktemp("rig"), sides=("left",), leaders=False, cameras=()) as rig:
        rig.ask("set", arm=ARM, motor=8, register="drive_mode", value=4)  # time-based, as Interbotix sets it
        with Rig(dataclasses.replace(rig.config, limits=Limits(slow_speed=2.4))) as robot:
            robot.move_to(NEAR)
        yield rig


@pytest.mark.parametrize("limit", [1.0, 3.0])
def test_joints_reach_the_limit_and_keep_to_it_under_steps_and_reversals(rig, limit):
    with Rig(dataclasses.replace(rig.config, limits=Limits(speed=limit))) as robot:
        rig.ask("report", clear=True)
        for target in [FAR] * 25 + [NEAR] * 8 + [FAR, FAR, NEAR, NEAR] * 3 + [NEAR] * 25:
            robot.act(target)
    speeds = np.array(rig.ask("report")[ARM]["speed"])
    assert np.all(speeds > 0.6 * limit) and np.all(speeds < 1.15 * limit), speeds


def test_the_motors_keep_to_the_limit_even_for_a_goal_that_has_not_passed_the_guard(rig):
    config = dataclasses.replace(rig.config, limits=Limits(speed=1.0))
    clock = rig_clock(config)
    with closing(open_arm(ARM, config, clock)) as arm:
        goal = arm.engage()
        rig.ask("report", clear=True)
        arm.command(goal + np.array([0.4, 0.4, -0.4, 0.4, 0.4, 0.4, 0.4]))
        clock.sleep(0.6)
    speeds = np.array(rig.ask("report")[ARM]["speed"])
    assert np.all(speeds > 0.8) and np.all(speeds < 1.15), speeds


def test_joints_follow_a_brisk_motion_within_a_tenth_of_a_second(rig):
    with Rig(dataclasses.replace(rig.config, limits=Limits(slow_speed=2.4))) as robot:
        robot.move_to(NEAR)
        for step in range(1, 21):  # at 2 rad/s or less
            robot.act(target := NEAR + (FAR - NEAR) * step * 0.04)
        behind = (target - robot.observe().qpos)[:6] / (FAR - NEAR)[:6] / 2.0
    assert np.all(behind < 0.1), behind


def test_a_gripper_whose_object_is_taken_away_closes_within_the_limit(tmp_path):
    with (
        quick_rig(tmp_path, sides=("right",), leaders=False, cameras=()) as rig,
        rs.make_robot(rig.path) as robot,
    ):
        with rs.make_robot("aloha/screwdriver") as twin:
            twin.reset(0)
            expert, seen = twin.expert(), twin.observe()
            _, above, grasp = (expert.act(seen, step)[7:] for step in (0, 55, 95))
        for pose in (above, grasp, [*grasp[:6], 0]):
            robot.move_to(pose)
        assert robot.observe().qpos[6] > 0.2
        rig.ask("reset", seed=2)  # which puts the screwdriver elsewhere
        robot.clock.sleep(0.3)
        assert robot.observe().qpos[6] < 0.1
        assert 0.9 * 3 < rig.ask("report")["follower_right"]["speed"][6] < 1.15 * 3
