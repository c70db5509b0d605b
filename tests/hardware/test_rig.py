"""The rig as a robot, and its guard, judged on the bus."""

import itertools

import mujoco
import numpy as np
import pytest

import robotstack as rs
from robotstack.hardware.arm import ArmState, driver_of
from robotstack.hardware.guard import Guard
from robotstack.hardware.models import START_POSE
from robotstack.hardware.virtual.arm import KITS
from robotstack.hardware.virtual.scene import open_scene
from robotstack.testing.robot import RobotContract
from tests.commands import call
from tests.hardware.rigs import SPEED_LIMIT, TICK, assert_safe, quick_rig
from tests.marks import cases


@pytest.fixture(scope="module")
def rig(tmp_path_factory):
    with quick_rig(tmp_path_factory.mktemp("rig"), leaders=False) as rig:
        yield rig


class TestTheRig(RobotContract):
    @pytest.fixture(scope="class")
    def robot(self, rig):
        with rs.make_robot(rig.path) as robot:
            yield robot


def wild_targets(random, count):
    """Held for a while each, so that the arms get there: at the table, at each other, or anywhere."""
    aims = [[0, 1.2, -0.5, 0, 0.5, 0, 1], [0, 0.3, -0.5, 0, 0.2, 0, 1], [0] * 7]
    for _ in range(count):
        target = np.tile(aims[random.integers(3)], (2, 1)) + random.normal(
            0, random.choice([0.1, 0.1, 1, 1e6]), (2, 7)
        )
        yield from [target] * random.integers(1, 50)


def forbidden_contacts(scene, poses, kit="aloha1"):
    """By MuJoCo's own meshes: a moving link in the table, or two arms touching other than hand to hand."""
    model, data, finger_at = scene.model, scene.data, KITS[kit].finger_at
    data.qpos[16:19] = 5  # the screwdriver is out of the way
    for pose in poses:
        fingers = np.array([[finger_at(horn), -finger_at(horn)] for horn in pose[:, 6]])
        data.qpos[:16] = np.hstack([pose[:, :6], fingers]).ravel()
        mujoco.mj_kinematics(model, data)
        mujoco.mj_collision(model, data)
        for pair in data.contact.geom:
            one, other = sorted(model.body(model.geom_bodyid[geom]).name for geom in pair)
            hands = all("gripper" in name or "finger" in name for name in (one, other))
            if one == "table" or (one.split("/")[0] != other.split("/")[0] and not hands):
                yield one, other


@pytest.mark.parametrize("seed", cases(range(4), {0}))
def test_the_guard_keeps_any_targets_off_the_table_and_the_other_arm(rig, seed):
    guard, goals, rules = Guard(rig.config), [], set()
    guard.start(np.tile([*rig.config.start, 0.0], (2, 1)))
    targets = list(wild_targets(np.random.default_rng(seed), 30))
    for target in targets:
        goals.append(guard.step(target, ArmState(guard.goal, np.ones((2, 7)), np.zeros((2, 7))), 0.02))
        rules.update(guard.limited_by.flat)
    with open_scene(()) as scene:
        assert not set(forbidden_contacts(scene, goals))
        assert {one == "table" for one, _ in forbidden_contacts(scene, np.clip(targets, -1.7, 1.2))} == {
            True,
            False,
        }
    assert rules >= {"position", "speed", "table", "other arm"}


def test_whatever_a_controller_returns_the_goals_on_the_bus_are_safe(rig):
    with rs.make_robot(rig.path) as robot:
        robot.reset()
        rig.ask("report", clear=True)
        limits = set()
        for target in wild_targets(np.random.default_rng(1), 16):
            step = robot.act(target.ravel())
            changed = np.array(robot.spec.action_names)[step.action != target.ravel()]
            assert list(step.clamped_by) == changed.tolist()
            limits |= set(step.clamped_by.values())
        assert limits >= {"speed", "table", "other arm"}
        low, high = (
            np.reshape(bound, (2, 7))[:, :6] for bound in (robot.spec.action_low, robot.spec.action_high)
        )
    report = rig.ask("report", goals=True)
    count = min(len(arm["goals"]) for arm in report.values())
    written = np.stack([report[f"follower_{side}"]["goals"][:count] for side in ("left", "right")], 1)
    times, refused, goals = written[:, 0, 0], written[..., 1], written[..., 2:]
    assert count > 200 and not refused.any()
    assert (goals[..., :6] >= low - TICK).all() and (goals[..., :6] <= high + TICK).all()
    assert np.abs(np.diff(goals, axis=0)).max() <= SPEED_LIMIT / 50 + TICK
    assert np.diff(times).mean() > 0.0199
    with open_scene(()) as scene:
        assert not set(forbidden_contacts(scene, goals))
    assert_safe(rig)


def crossed_poses(guard, random):
    """Pairs of poses that are clear of the table, and from which the straight way to the start is barred."""
    start = np.tile([*START_POSE, 0.0], (2, 1))
    while True:
        pose = random.normal([0, 0.3, -0.4, 0, 0.1, 0, 0], [0.3, 0.3, 0.4, 0.5, 0.5, 0.5, 0], (2, 7))
        spare = guard._clearances(np.linspace(pose.clip(guard.low, guard.high), start, 100))
        if spare[0, :2].min() > 0 and spare[0, 2] > -0.04 and spare[:, 2].min() < min(spare[0, 2], 0) - 0.03:
            yield pose.clip(guard.low, guard.high)


def test_from_any_crossed_pose_a_way_home_is_found_that_the_guard_lets_through(rig):
    guard, home = Guard(rig.config), np.tile([*START_POSE, 0.0], (2, 1))
    with open_scene(()) as scene:
        for pose in itertools.islice(crossed_poses(guard, np.random.default_rng(0)), 12):
            guard.start(pose)
            goals, in_contact = [], set(forbidden_contacts(scene, [pose]))
            for waypoint in guard.waypoints(home):
                for goal in np.linspace(guard.goal, waypoint, 80):
                    goals.append(
                        guard.step(goal, ArmState(guard.goal, np.ones((2, 7)), np.zeros((2, 7))), 0.02)
                    )
            np.testing.assert_allclose(guard.goal, home, atol=1e-6)
            assert in_contact or not set(forbidden_contacts(scene, goals))


def test_crossed_arms_are_parked(rig):
    guard, home = Guard(rig.config), np.tile([*START_POSE, 0.0], (2, 1))
    crossed = next(
        pose
        for pose in crossed_poses(guard, np.random.default_rng(1))
        if guard._clearances(pose[None]).min() > 0.01
    )
    guard.start(crossed)
    way_out = guard.waypoints(home)
    assert len(way_out) > 1
    with rs.make_robot(rig.path) as robot:
        for pose in [*way_out[::-1], crossed]:
            robot.move_to(pose.ravel())
    assert call("rig", "park", "--robot", rig.path, "--yes") == 0
    assert all(arm["angles"][1] < -1.7 and not any(arm["torque"]) for arm in rig.ask("report").values())


@pytest.mark.parametrize("quirks", ["harsh", "lenient"])
def test_reconnecting_holds_the_pose_and_only_a_release_lets_it_fall(tmp_path, quirks):
    with quick_rig(tmp_path, sides=("left",), leaders=False, cameras=(), quirks=quirks) as rig:
        with rs.make_robot(rig.path) as robot:
            robot.move_to([0.3, -0.3, 0.2, 0, 0, 0, 0.5])
        rig.ask("report", clear=True)
        with rs.make_robot(rig.path) as robot:
            robot.act(robot.hold())
        assert max(rig.ask("report")["follower_left"]["drift"]) < 0.02
        assert_safe(rig)
        driver_of(rig.config).force_release("follower_left", rig.config, robot.clock)
        robot.clock.sleep(0.7)
        assert max(rig.ask("report")["follower_left"]["fall"]) > 0.2
