"""The Interbotix driver, against a stand-in for that package in both its ROS versions."""

import dataclasses
import signal
import sys
from pathlib import Path

import numpy as np
import pytest

from robotstack import RobotstackError
from robotstack.core.clock import ManualClock
from robotstack.hardware import interbotix, parking
from robotstack.hardware.config import Limits, read_rig
from robotstack.hardware.rig import Rig
from robotstack.testing.robot import RobotContract
from tests.hardware.interbotix_stand_in import installed
from tests.hardware.rigs import quick_rig

CONFIG = read_rig(Path(__file__).parents[2] / "hardware/interbotix.toml")
CONFIG = dataclasses.replace(CONFIG, cameras={}, limits=Limits(slow_speed=2.4))
VERSIONS = ["ROS 1", "ROS 2"]


@pytest.fixture(params=VERSIONS)
def nodes(request, monkeypatch):
    """The stand-in's motors take no time, so neither does the rig."""
    monkeypatch.setattr("robotstack.hardware.rig.rig_clock", lambda config: ManualClock())
    with installed(request.param, CONFIG.arms) as nodes:
        yield nodes


def hold_for(rig, steps, action=None):
    action = rig.hold() if action is None else action
    for _ in range(steps):
        rig.observe()
        rig.act(action)


class TestBehindANode(RobotContract):
    @pytest.fixture(scope="class", params=VERSIONS)
    def robot(self, request, tmp_path_factory):
        with (
            installed(request.param, CONFIG.arms),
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
        assert node.torque.all() and not node.drops and 0.03 < max(node.steps) <= 0.06 + 1e-9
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
        assert node.angles[6] > 1.5
    node.shut_down(2)
    parking.release("follower_right", CONFIG)
    assert not node.failed.any() and not node.torque.any()


def test_a_wrong_namespace_is_refused_only_for_an_arm_that_is_used(nodes):
    del nodes["leader_left"]
    with Rig(CONFIG) as rig, pytest.raises(RobotstackError, match="namespace /leader_left"):
        rig.leaders()


def test_ctrl_c_stays_ours(nodes):
    handler = signal.getsignal(signal.SIGINT)
    with Rig(CONFIG):
        assert signal.getsignal(signal.SIGINT) is handler


def test_ros_that_was_built_for_another_python_is_explained(monkeypatch):
    with installed("ROS 2", CONFIG.arms):
        monkeypatch.setitem(sys.modules, "interbotix_common_modules.common_robot.robot", None)
        with pytest.raises(RobotstackError, match=r"Humble is 3\.10"):
            Rig(CONFIG)
        monkeypatch.undo()


def test_a_node_that_stops_publishing_is_named(nodes):
    with Rig(CONFIG) as rig:
        nodes["follower_right"].last = nodes["follower_right"].joint_states
        rig.observe()
        rig.clock.sleep(interbotix.STALE_AFTER + 0.01)
        with pytest.raises(RobotstackError, match=r"follower_right .* has stopped publishing"):
            rig.observe()
