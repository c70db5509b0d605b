"""Readings that lie, from followers and leaders, and true ones that must not be taken for lies."""

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

import robotstack as rs
from robotstack.hardware.config import ArmConfig
from robotstack.hardware.guard import BLOCKED_LEAD, Guard
from robotstack.hardware.models import START_POSE
from robotstack.hardware.readings import ArmState, FalseReading, Reading, ReadingCheck
from tests.hardware.rigs import TICK, quick_rig

FOLLOWER, LEADER = "follower_left", "leader_left"
POSE = np.array([*START_POSE, 0.0])


@pytest.fixture(scope="module")
def shared_rig(tmp_path_factory):
    with quick_rig(tmp_path_factory.mktemp("rig"), sides=("left",), cameras=()) as rig:
        yield rig


@pytest.fixture
def rig(shared_rig):
    yield shared_rig
    for arm in (FOLLOWER, LEADER):
        for motor in range(1, 10):
            shared_rig.ask("lie", arm=arm, motor=motor, offset=0)


def assert_held_still(rig, clock, arms=(FOLLOWER,)):
    clock.sleep(0.2)
    report = rig.ask("report")
    for name in arms:
        assert all(report[name]["torque"][:6]) and max(report[name]["drift"]) < 0.03, name


def test_a_limp_joint_that_lies_from_the_start_is_found_out_as_its_torque_comes_on(rig):
    rig.ask("lie", arm=FOLLOWER, motor=1, offset=0.7)
    with rs.make_robot(rig.path) as robot, pytest.raises(FalseReading, match=r"waist .* reads 0\.70"):
        rig.ask("report", clear=True)
        robot.reset()
    assert_held_still(rig, robot.clock)


@pytest.mark.parametrize(
    ("motor", "offset", "reads"), [(1, 0.3, None), (2, -2.2, None), (3, 0.5, 1), (7, -0.3, 3), (9, 1.0, 1)]
)
def test_a_followers_lie_stops_the_run_and_moves_nothing(rig, motor, offset, reads):
    with rs.make_robot(rig.path) as robot:
        robot.reset()
        rig.ask("report", clear=True)
        robot.observe()
        rig.ask("lie", arm=FOLLOWER, motor=motor, offset=offset, reads=reads)
        with pytest.raises(FalseReading, match=FOLLOWER):
            for _ in range(5):
                robot.act(robot.start_action)
    if reads is None:  # nor does the next command believe it
        with pytest.raises(rs.RobotstackError, match=FOLLOWER), rs.make_robot(rig.path) as robot:
            robot.reset()
    assert_held_still(rig, robot.clock)


@pytest.mark.parametrize(("motor", "reads", "gap"), [(1, None, 0), (2, None, 0), (6, 1, 0.3)])
def test_a_leaders_lie_reaches_neither_its_follower_nor_its_own_motors(rig, motor, reads, gap):
    with rs.make_robot(rig.path) as robot:
        robot.reset()
        leaders = robot.leaders()
        leaders.move_to(robot.start_action)
        leaders.release("joints")
        robot.observe()
        rig.ask("report", clear=True)
        rig.ask("lie", arm=LEADER, motor=motor, offset=2.0, reads=reads)
        robot.clock.sleep(gap)
        with pytest.raises(FalseReading, match=LEADER):
            robot.observe()
            robot.act(leaders.read())
    assert_held_still(rig, robot.clock, (FOLLOWER, LEADER))


def test_a_flicked_leader_and_one_that_moved_during_a_gap_are_believed(rig):
    with rs.make_robot(rig.path) as robot:
        leaders = robot.leaders()
        leaders.release("joints")
        for angle, period in [(1.5, 0.02), (-1.5, 0.02), (1.5, 0.5), (0.0, 0.02)]:
            leaders.read()
            rig.ask("force_leader", arm=LEADER, angles=[angle, *[None] * 6])  # at 10 rad/s
            for _ in range(100):  # 2 s or more on the rig's clock, for a flick of at most 0.3 s
                if abs((seen := leaders.read()[0]) - angle) <= TICK:
                    break
                robot.clock.sleep(period)
            assert seen == pytest.approx(angle, abs=TICK), f"The waist never read {angle} rad."


def reading(position, time, velocity=0.0):
    return Reading(ArmState(position, np.full(7, velocity), np.zeros(7)), time - 0.002, time)


@given(st.lists(st.tuples(st.floats(-10, 10), st.sampled_from([0.005, 0.02, 0.1, 30])), max_size=30))
def test_no_hand_under_ten_radians_a_second_is_an_alarm_even_if_no_velocity_is_reported(moves):
    check = ReadingCheck(LEADER, ArmConfig("leader", "left", "wx250s", "port"))
    position, time = POSE, 0.0
    for speed, seconds in moves:
        position, time = np.clip(position + speed * seconds, -1.7, 1.6), time + seconds
        if not check.check(seen := reading(position, time)):
            check.confirm(seen, reading(position, time + 0.002))
        check.trust(seen)


@pytest.mark.parametrize("value", [np.nan, np.inf, 1.0])
def test_a_false_reading_does_not_become_true_by_lasting(value):
    check = ReadingCheck(LEADER, ArmConfig("leader", "left", "wx250s", "port"))
    check.trust(reading(POSE, 0))
    for time in (0.02, 10):
        with pytest.raises(FalseReading, match="waist"):
            check.check(reading(np.array([value, *POSE[1:]]), time))
    assert check.check(reading(POSE, 11))


def test_a_measurement_holds_a_goal_back_but_takes_it_nowhere_new(rig):
    def goal_after(target, measured):
        guard = Guard(rig.config)
        guard.start(POSE[None])
        for _ in range(60):
            state = ArmState(np.array([[measured, *POSE[1:]]]), np.zeros((1, 7)), np.zeros((1, 7)))
            guard.step(np.array([[target, *POSE[1:]]]), state, 0.02)
        return guard.goal[0, 0]

    assert goal_after(target=0, measured=-3) == goal_after(target=0, measured=0.2) == 0
    assert goal_after(target=1, measured=0) == BLOCKED_LEAD
    assert BLOCKED_LEAD / TICK * 800 / 128 <= 350  # the PWM of a blocked joint, at the factory's gain
