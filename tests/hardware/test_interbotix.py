"""The Interbotix driver, against a stand-in for that package in both its ROS versions."""

import dataclasses
import sys
from importlib.machinery import ModuleSpec
from pathlib import Path
from types import ModuleType, SimpleNamespace

import numpy as np
import pytest

from robotstack import RobotstackError
from robotstack.hardware import interbotix
from robotstack.hardware.config import Limits, read_rig
from robotstack.hardware.rig import Rig
from tests.hardware.rigs import quick_rig
from tests.robot_contract import RobotContract

CONFIG = read_rig(Path(__file__).parents[2] / "hardware/interbotix.toml")
CONFIG = dataclasses.replace(CONFIG, cameras={}, limits=Limits(slow_speed=2.4))
URDF = np.radians([(-180, 180), (-106, 72), (-101, 92), (-180, 180), (-107, 128), (-180, 180)])
TARGETS = {("group", "arm"): slice(6), ("single", "gripper"): slice(6, 7)}


class Core:
    """A node with motors that are at their goal at once."""

    def __init__(self):
        self.angles, self.torque = np.array([0, -1.8, 1.55, 0, -1.57, 0, 1.0]), np.zeros(7, bool)
        self.modes, self.drops, self.steps, self.last = {}, 0, [], None
        self.pub_single = SimpleNamespace(
            publish=lambda message: self.go(TARGETS["single", message.name], message.cmd)
        )

    @property
    def joint_states(self):
        return self.last or SimpleNamespace(
            position=[*self.angles, 0.02, -0.02], velocity=[0] * 9, effort=[0] * 9
        )

    def go(self, joints, goal):
        goal = np.where(self.torque[joints], goal, self.angles[joints])
        self.steps.append(np.abs(goal - self.angles[joints]).max())
        self.angles[joints] = goal

    def robot_torque_enable(self, kind, name, on):
        self.drops += name == "arm" and not on and self.angles[1] > -1.6
        self.torque[TARGETS[kind, name]] = on

    def robot_set_operating_modes(self, kind, name, mode):
        self.robot_torque_enable(kind, name, False)
        self.modes[name] = mode
        self.robot_torque_enable(kind, name, True)


@pytest.fixture(scope="module", params=["ROS 1", "ROS 2"])
def nodes(request):
    nodes = {}

    def manipulator(robot_name, low_level):
        core = nodes.setdefault(robot_name, Core())

        def set_joint_positions(angles, blocking=True):
            assert not blocking
            if allowed := all(low <= angle <= high for angle, (low, high) in zip(angles, URDF, strict=True)):
                core.go(slice(6), angles)
            return allowed

        arm = SimpleNamespace(set_joint_positions=set_joint_positions)
        return SimpleNamespace(arm=arm, gripper=SimpleNamespace(core=core), **{low_level: core})

    modules = {
        "interbotix_xs_modules": {"__path__": []},
        "interbotix_xs_msgs.msg": {"JointSingleCommand": SimpleNamespace},
    }
    if request.param == "ROS 1":
        modules["interbotix_xs_modules.arm"] = {
            "InterbotixManipulatorXS": lambda robot_model, group_name, gripper_name, robot_name, init_node: (
                manipulator(robot_name, "dxl")
            )
        }
    else:
        modules["interbotix_xs_modules.xs_robot"] = {}
        modules["interbotix_xs_modules.xs_robot.arm"] = {
            "InterbotixManipulatorXS": lambda robot_model, robot_name, node, iterative_update_fk: manipulator(
                robot_name, "core"
            )
        }
        modules["interbotix_common_modules.common_robot.robot"] = {
            "create_interbotix_global_node": str,
            "robot_startup": str,
        }
    with pytest.MonkeyPatch.context() as patch:
        for name, content in modules.items():
            patch.setitem(sys.modules, name, module := ModuleType(name))
            vars(module).update(content, __spec__=ModuleSpec(name, None))
        yield nodes


class TestBehindANode(RobotContract):
    @pytest.fixture(scope="class")
    def robot(self, nodes, tmp_path_factory):
        with (
            quick_rig(tmp_path_factory.mktemp("camera"), leaders=False) as virtual,
            Rig(dataclasses.replace(CONFIG, cameras=virtual.config.cameras)) as rig,
        ):
            yield rig


def test_goals_pass_the_guard_and_a_second_connection_drops_nothing(nodes):
    for _ in range(2):
        with Rig(CONFIG) as rig:
            rig.reset()
            for _ in range(10):
                rig.act(np.full(14, 100.0))
    for node in (nodes["follower_left"], nodes["follower_right"]):
        assert node.torque.all() and not node.drops and 0.03 < max(node.steps) <= 0.06 + 1e-9
        assert node.modes == {"arm": "position", "gripper": "current_based_position"}


def test_a_node_that_stops_publishing_is_named(nodes, monkeypatch):
    with Rig(CONFIG) as rig:
        monkeypatch.setattr(nodes["follower_right"], "last", nodes["follower_right"].joint_states)
        rig.observe()
        rig.clock.sleep(interbotix.STALE_AFTER + 0.01)
        with pytest.raises(RobotstackError, match=r"follower_right .* has stopped publishing"):
            rig.observe()
