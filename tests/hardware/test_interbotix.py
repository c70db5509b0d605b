"""The Interbotix driver, against stand-in nodes. The slow cases reach them through bridges and ROS."""

import dataclasses
from contextlib import closing, contextmanager
from pathlib import Path

import numpy as np
import pytest

from robotstack import RobotstackError
from robotstack.hardware import ros
from robotstack.hardware.arm import open_arm
from robotstack.hardware.config import Limits, read_rig
from robotstack.hardware.interbotix import InterbotixArm
from robotstack.hardware.rig import Rig
from robotstack.testing.robot import RobotContract
from tests.clocks import ManualClock
from tests.hardware import ros_networks
from tests.hardware.interbotix_stand_in import Node, without_ros
from tests.hardware.rigs import quick_rig

SHIPPED = read_rig(Path(__file__).parents[2] / "hardware/interbotix.toml")
CONFIG = dataclasses.replace(SHIPPED, cameras={}, limits=Limits(speed=3.0, slow_speed=2.4))
ROUTES = ["direct", *(pytest.param(version, marks=pytest.mark.slow) for version in ros_networks.VERSIONS)]
direct_only = pytest.mark.parametrize("nodes", ["direct"], indirect=True)


@contextmanager
def launched(route, folder):
    """Yields a node for each arm, by its namespace."""
    if route == "direct":
        nodes = {arm.port: Node(arm.role) for arm in CONFIG.arms.values()}
        with pytest.MonkeyPatch.context() as patch:
            patch.setattr(ros, "Bridge", without_ros(nodes))
            yield nodes
    else:
        with closing(ros_networks.VERSIONS[route](folder)) as network, network.sourced():
            network.launch(*CONFIG.arms)
            yield network.nodes


@pytest.fixture(params=ROUTES)
def nodes(request, monkeypatch, tmp_path_factory):
    if request.param == "direct":  # the stand-in's motors take no time, so neither does the rig
        monkeypatch.setattr("robotstack.hardware.rig.rig_clock", lambda config: ManualClock())
    with launched(request.param, tmp_path_factory.mktemp("ros")) as nodes:
        yield nodes


def hold_for(rig, steps, action=None):
    action = rig.hold() if action is None else action
    for _ in range(steps):
        rig.observe()
        rig.act(action)


def fails(attempt):
    try:
        attempt()
    except RobotstackError:
        return True
    return False


class TestBehindANode(RobotContract):
    @pytest.fixture(scope="class", params=ROUTES)
    def robot(self, request, tmp_path_factory):
        with (
            launched(request.param, tmp_path_factory.mktemp("ros")),
            quick_rig(tmp_path_factory.mktemp("camera"), leaders=False) as virtual,
        ):
            borrowed = {key: getattr(virtual.config, key) for key in ("cameras", "scene", "clock_file")}
            with Rig(dataclasses.replace(CONFIG, **borrowed)) as rig:
                yield rig


def test_goals_pass_the_guard_and_a_second_connection_drops_nothing(nodes):
    for _ in range(2):
        with Rig(CONFIG) as rig:
            rig.reset()
            hold_for(rig, 10, np.full(14, 100.0))
    for node in (nodes["follower_left"], nodes["follower_right"]):
        assert node.torque.all() and not node.drops and 0.03 < max(node.steps) <= 0.06 + 1e-6
        assert node.modes == {"arm": "position", "gripper": "current_based_position"}


def test_the_motors_get_the_speed_and_current_limits_and_the_leaders_their_modes(nodes):
    with Rig(dataclasses.replace(CONFIG, limits=Limits(speed=1.2, gripper_current=400))) as rig:
        rig.hold()
        rig.leaders().hold()
    for node in nodes.values():
        for part in ("arm", "gripper"):
            assert node.registers[part, "Profile_Velocity"] * 0.023981 == pytest.approx(1.2, abs=0.024)
            assert node.registers[part, "Profile_Acceleration"] == 0
    assert nodes["follower_left"].registers["gripper", "Current_Limit"] == 149
    assert nodes["follower_left"].registers["wrist_rotate", "Goal_PWM"] == 350
    assert nodes["leader_left"].modes == {"arm": "position", "gripper": "position"}


@pytest.mark.parametrize("arm", ["follower_left", "leader_left"])
def test_a_bus_fault_moves_nothing(nodes, arm):
    with Rig(CONFIG) as rig:
        rig.reset()
        leaders = rig.leaders()
        leaders.move_to(rig.start_action)
        leaders.release()
        before = {name: node.angles.copy() for name, node in nodes.items()}
        nodes[arm].bus_fault = True
        ros_networks.wait_until(lambda: fails(rig.observe))
        for attempt in (rig.observe, rig.reset, rig.park):
            with pytest.raises(RobotstackError, match=f"{arm}'s shoulder reads -3.14 rad"):
                attempt()
            if arm.startswith("leader"):
                break
    for name, node in nodes.items():
        assert node.torque[:6].all() and np.allclose(node.angles, before[name], atol=0.005)


def test_an_arm_in_the_air_in_another_mode_gets_no_goal(nodes):
    node = nodes["follower_left"]
    node.angles[1], node.modes["arm"] = -0.5, "pwm"
    with Rig(CONFIG) as rig, pytest.raises(RobotstackError, match="follower_left is in pwm mode"):
        rig.reset()
    assert not node.drops and not node.steps


def test_a_gripper_that_has_shut_down_is_named_and_restarted(nodes):
    node = nodes["follower_right"]
    with Rig(CONFIG) as rig:
        rig.reset()
        node.shut_down(6)
        with pytest.raises(RobotstackError, match=r"follower_right's gripper .* overload"):
            hold_for(rig, 50, np.tile([*CONFIG.start, 1.0], 2))
        rig.move_to(np.tile([*CONFIG.start, 1.0], 2))
        assert node.angles[6] > 1.5 and node.registers["gripper", "Profile_Velocity"] == 126
    node.shut_down(2)
    InterbotixArm.force_release("follower_right", CONFIG, ManualClock())
    assert not node.failed.any() and not node.torque.any()


@pytest.mark.slow
@pytest.mark.parametrize("nodes", ["ROS 1"], indirect=True)
def test_a_wrong_namespace_is_refused_only_for_an_arm_that_is_used(nodes):
    wrong = dataclasses.replace(CONFIG.arms["leader_left"], port="master_left")
    config = dataclasses.replace(CONFIG, arms=CONFIG.arms | {"leader_left": wrong})
    with Rig(config) as rig, pytest.raises(RobotstackError, match="namespace /master_left"):
        rig.leaders()


@pytest.mark.parametrize("set_up_before", [False, True])
def test_a_moving_leader_is_handed_back_where_it_was_one_call_ago(nodes, set_up_before):
    node = nodes["leader_left"]
    node.angles[:6] = CONFIG.start
    with closing(open_arm("leader_left", CONFIG, ManualClock())) as arm:
        if set_up_before:
            arm.engage()
        arm.release()
        node.hand[0], node.calls = 0.01, []
        goal = arm.engage()
    assert goal[0] == pytest.approx(0.01 * (len(node.calls) - 1))
    assert node.calls[-1] == "torque_enable" and (len(node.calls) == 1) == set_up_before


@direct_only
def test_a_gripper_that_is_set_up_keeps_its_torque_in_a_second_connection(nodes):
    for _ in range(2):
        nodes["follower_left"].angles[:6], nodes["follower_left"].calls = CONFIG.start, []
        with Rig(CONFIG) as rig:
            rig.hold()
    assert not {"set_operating_modes", "reboot_motors"} & set(nodes["follower_left"].calls)
    assert nodes["follower_left"].calls.count("torque_enable") == 1


@direct_only
def test_joints_in_the_air_with_a_time_based_profile_get_one_tick_for_each_goal(nodes):
    node = nodes["follower_left"]
    node.angles[:6], node.profiles["arm"] = CONFIG.start, "time"
    with Rig(CONFIG) as rig:
        rig.hold()
    assert node.registers["arm", "Profile_Velocity"] == 20 and not node.drops


@direct_only
def test_a_node_that_was_silent_is_set_up_again(nodes):
    node = nodes["follower_left"]
    with Rig(CONFIG) as rig:
        rig.reset()
        node.silent = True
        assert fails(rig.observe)
        node.launch()
        node.silent = False
        rig.reset()
    assert node.modes["gripper"] == "current_based_position"
    assert node.registers["arm", "Profile_Velocity"] == 126 and not node.drops


@direct_only
def test_a_leader_whose_node_only_stalled_is_caught_where_it_is_now(nodes):
    node = nodes["leader_left"]
    node.angles[:6] = CONFIG.start
    with closing(open_arm("leader_left", CONFIG, ManualClock())) as arm:
        arm.engage()
        arm.release()
        node.silent = True
        assert fails(arm.engage) and fails(arm.hold_unchecked)
        node.angles[0], node.silent = 0.1, False
        arm.hold_unchecked()
    assert node.torque[:6].all() and node.angles[0] == 0.1


@direct_only
@pytest.mark.parametrize("change", [{"effort": []}, {"name": ["waist", "shoulder", "elbow", "gripper"]}])
def test_the_node_of_another_arm_or_of_a_simulated_one_is_refused(nodes, change):
    published = nodes["follower_left"].joint_states() | change
    nodes["follower_left"].joint_states = lambda: published
    with pytest.raises(RobotstackError, match="Launch follower_left as a real aloha_vx300s"):
        Rig(CONFIG)


@direct_only
def test_a_gripper_whose_angle_the_node_shifts_gets_no_goal(nodes):
    node = nodes["follower_left"]
    published = node.joint_states()
    node.joint_states, node.angles[6] = lambda: published, 1.62
    with Rig(CONFIG) as rig, pytest.raises(RobotstackError, match=r"1\.00 rad .* 1\.62.* `calibrate: false`"):
        rig.reset()
    assert not node.steps


def test_the_shipped_file_starts_with_the_cautious_limits():
    assert (SHIPPED.limits.speed, SHIPPED.limits.slow_speed, SHIPPED.limits.table_clearance) == (
        0.5,
        0.3,
        0.05,
    )
