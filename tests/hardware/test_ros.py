"""The bridge to ROS, as a process: its deadlines, its lifetime, and the Python that it runs in."""

import ast
import os
import signal
import subprocess
import sys
import time
from contextlib import closing
from pathlib import Path

import numpy as np
import psutil
import pytest

from robotstack import RobotstackError
from robotstack.core.clock import SystemClock
from robotstack.hardware import ros, ros_bridge
from robotstack.hardware.arm import open_arm
from robotstack.hardware.config import read_rig
from robotstack.hardware.leaders import Leaders
from robotstack.hardware.pacing import SupervisedTicker
from tests.hardware import ros_networks
from tests.hardware.ros_networks import PATIENT, free_port, wait_until

CONFIG = read_rig(Path(__file__).parents[2] / "hardware/interbotix.toml")
HASTY = PATIENT._replace(state=0.1, call=0.1)
Bridge = ros.Bridge


@pytest.fixture(scope="module")
def networks(tmp_path_factory):
    opened = {}
    yield (
        lambda version: (
            opened.get(version)
            or opened.setdefault(version, ros_networks.VERSIONS[version](tmp_path_factory.mktemp("ros")))
        )
    )
    for each in opened.values():
        each.close()


@pytest.fixture(params=ros_networks.VERSIONS)
def network(request, networks):
    with networks(request.param).sourced() as network:
        yield network


def only(version):
    return pytest.mark.parametrize("network", [version], indirect=True)


def opened(name):
    return closing(open_arm(name, CONFIG, SystemClock()))


def bridge_of(parent):
    (child,) = [each for each in psutil.Process(parent).children() if ros_bridge.__file__ in each.cmdline()]
    return child


def test_states_calls_and_goals_cross_and_opening_and_closing_touch_nothing(network):
    (node,) = network.launch("follower_left")
    node.angles[:3], node.torque[5] = (0.3, -0.9, 1.1), False
    node.shut_down(6)
    with opened("follower_left") as arm:
        assert arm.read().position == pytest.approx(node.angles)
        assert not node.calls and not node.steps
        goal = arm.engage() + 0.01
        arm.command(goal)
        process, calls = bridge_of(os.getpid()), len(node.calls)
        if chosen := os.environ.get(ros.PYTHON_VARIABLE):
            assert Path(process.exe()) == Path(chosen).resolve()
    wait_until(lambda: np.allclose(node.angles, goal))
    assert node.torque.all() and not node.drops and len(node.calls) == calls and not process.is_running()
    assert node.modes["gripper"] == "current_based_position"
    for attempt in (arm.read, lambda: arm.command(goal)):
        with pytest.raises(RobotstackError, match="has been closed"):
            attempt()


@pytest.mark.parametrize(
    ("network", "how"), [("ROS 1", "killed"), ("ROS 1", "frozen"), ("ROS 2", "frozen")], indirect=["network"]
)
def test_when_one_leaders_node_stops_the_other_leader_holds(network, how):
    left, right = network.launch("leader_left", "leader_right")
    left.angles[:6] = right.angles[:6] = CONFIG.start
    clock = SystemClock()
    with closing(Leaders(CONFIG, clock, SupervisedTicker(CONFIG.rate_hz, clock))) as leaders:
        leaders.hold()
        leaders.release()
        assert not left.torque.any() and not right.torque.any()
        network.stop("leader_left", how)
        network.bridges["leader_left"].deadlines = HASTY
        with pytest.raises(RobotstackError, match=r"leader_left .* has stopped publishing"):
            wait_until(lambda: leaders.read() is None)
        leaders.catch()
        assert right.torque[:6].all() and right.angles[:6] == pytest.approx(CONFIG.start)


def test_a_frozen_node_fails_a_call_is_sent_no_release_and_serves_again_when_it_wakes(network):
    (node,) = network.launch("leader_left")
    with opened("leader_left") as arm:
        arm.engage()
        bridge, node.calls = network.bridges["leader_left"], []
        network.stop("leader_left", "frozen")
        bridge.deadlines = HASTY
        with pytest.raises(RobotstackError, match=r"leader_left .* failed in get_robot_info \(no answer"):
            bridge.call("get_robot_info", cmd_type="group", name="arm", wanted=["mode"])
        for attempt in (arm.release, arm.engage):
            with pytest.raises(RobotstackError, match="has stopped publishing"):
                attempt()
        bridge_of(os.getpid()).suspend()
        with pytest.raises(RobotstackError, match="failed in torque_enable"):
            bridge.call("torque_enable", cmd_type="group", name="arm", enable=False)
        bridge_of(os.getpid()).resume()
        bridge.deadlines = PATIENT
        network.resume("leader_left")
        late = bridge.call("get_robot_info", cmd_type="single", name="gripper", wanted=["profile_type"])
        assert late == {"profile_type": "velocity"}  # and not the answer to the call that was given up
    assert node.torque.all() and "torque_enable" not in node.calls


@only("ROS 2")
def test_a_tick_waits_for_no_bridge_and_one_that_dies_is_named(network):
    (node,) = network.launch("follower_left")
    with opened("follower_left") as arm:
        goal = arm.engage()
        arm.read()
        process = bridge_of(os.getpid())
        process.suspend()
        arm.command(goal)
        assert arm.read().position == pytest.approx(goal)
        with pytest.raises(RobotstackError, match="takes no more requests"):
            for _ in range(100_000):
                arm.command(goal)
        process.kill()
        os.waitid(os.P_PID, process.pid, os.WEXITED | os.WNOWAIT)
        with pytest.raises(RobotstackError, match=r"bridge to follower_left .* status -9"):
            arm.command(goal)
    assert node.torque.all()


@pytest.mark.slow
@only("ROS 1")
def test_a_node_that_was_restarted_unseen_is_reported_and_set_up_again(network, monkeypatch):
    monkeypatch.setattr(ros_networks, "PATIENT", PATIENT._replace(outage=5.0))
    (node,) = network.launch("follower_left")
    with opened("follower_left") as arm:
        arm.engage()
        arm.read()
        wait_until(lambda: len(node.steps) == 4)
        network.stop("follower_left", "killed")
        time.sleep(5)
        node.launch()
        network.resume("follower_left")
        with pytest.raises(RobotstackError, match="had for a while stopped publishing"):
            wait_until(lambda: arm.read() is None)
        arm.engage()
    assert node.modes["gripper"] == "current_based_position" and node.registers["arm", "Profile_Velocity"]


@pytest.mark.slow
@only("ROS 1")
def test_a_leader_is_caught_without_the_master(network):
    (node,) = network.launch("leader_left")
    with opened("leader_left") as arm:
        arm.engage()
        arm.release()
        network.stop("master", "frozen")
        arm.engage()
    assert node.torque.all()


@pytest.mark.parametrize("network", ["ROS 1", pytest.param("ROS 2", marks=pytest.mark.slow)], indirect=True)
def test_an_absent_arm_is_named(network):
    """ROS 1's master knows at once. In ROS 2, only the deadline tells."""
    deadlines = PATIENT if isinstance(network, ros_networks.Ros1) else PATIENT._replace(connect=5.0)
    with pytest.raises(RobotstackError, match="No Interbotix node answers in the namespace /master_left"):
        Bridge("leader_left", "master_left", deadlines)


@only("ROS 1")
def test_an_absent_master_is_named(network, monkeypatch):
    monkeypatch.setenv("ROS_MASTER_URI", address := f"http://127.0.0.1:{free_port()}")
    with pytest.raises(RobotstackError, match=f"no master is at {address}.* start their launch file"):
        Bridge("leader_left", "leader_left", PATIENT)


@pytest.mark.slow
@only("ROS 1")
def test_a_frozen_master_fails_the_opening_and_leaves_no_bridge(network):
    network.stop("master", "frozen")
    with pytest.raises(RobotstackError, match=r"ROS does not answer \(no answer in 0.2 s"):
        Bridge("leader_left", "leader_left", PATIENT._replace(connect=0.2))
    assert not any(ros_bridge.__file__ in each.cmdline() for each in psutil.Process().children())


CATCH_AFTER_CTRL_C = """
import signal, sys
from robotstack.hardware import ros
bridge = ros.Bridge("leader_left", "leader_left", ros.Deadlines(*[60.0] * 6))
signal.pthread_sigmask(signal.SIG_BLOCK, [signal.SIGINT])
print(flush=True)
signal.sigwait([signal.SIGINT])
bridge.call("torque_enable", cmd_type="group", name="arm", enable=True)
print(flush=True)
sys.stdin.read()
"""


@pytest.mark.parametrize("network", [pytest.param("ROS 1", marks=pytest.mark.slow), "ROS 2"], indirect=True)
def test_the_bridge_outlives_ctrl_c_but_not_its_parent(network):
    (node,) = network.launch("leader_left")
    node.torque[:] = False
    line, pipe = [sys.executable, "-c", CATCH_AFTER_CTRL_C], subprocess.PIPE
    with subprocess.Popen(line, stdin=pipe, stdout=pipe, start_new_session=True) as parent:
        try:
            assert parent.stdout.readline() == b"\n"
            bridge = bridge_of(parent.pid)
            bridge.terminate()  # as a service manager does, to every process
            os.killpg(parent.pid, signal.SIGINT)
            assert parent.stdout.readline() == b"\n"
            if isinstance(network, ros_networks.Ros1):
                network.stop("master", "frozen")  # so that leaving ROS hangs
        finally:
            parent.kill()
    wait_until(lambda: not bridge.is_running() or bridge.status() == psutil.STATUS_ZOMBIE)
    assert node.torque[:6].all() and node.calls == ["torque_enable"]


@only("ROS 2")
def test_the_python_that_ros_was_built_for_is_found_on_the_path(network, monkeypatch, tmp_path):
    """As with a ROS from conda, behind our environment and one that is broken."""
    for name, program in [
        ("broken", "exit 3"),
        ("conda", f'STAND_IN_NODES=$NODES exec {sys.executable} "$@"'),
    ]:
        (tmp_path / name).mkdir()
        (tmp_path / name / "python3").write_text(f"#!/bin/sh\n{program}\n")
        (tmp_path / name / "python3").chmod(0o755)
    monkeypatch.setenv("NODES", os.environ["STAND_IN_NODES"])
    monkeypatch.delenv("STAND_IN_NODES")  # without which rclpy does not load
    monkeypatch.delenv(ros.PYTHON_VARIABLE, raising=False)
    monkeypatch.setenv("PATH", f"{Path(sys.executable).parent}:{tmp_path}/broken:{tmp_path}/conda")
    (node,) = network.launch("leader_left")
    with opened("leader_left") as arm:
        assert arm.read().position == pytest.approx(node.angles)


@pytest.mark.parametrize(
    ("python", "cause"),
    [(sys.executable, "No module named 'interbotix_xs_msgs'"), ("/absent", "No such file")],
)
def test_a_python_without_ros_is_explained(monkeypatch, python, cause):
    monkeypatch.setenv(ros.PYTHON_VARIABLE, python)
    monkeypatch.delenv("PYTHONPATH", raising=False)
    with pytest.raises(RobotstackError, match=f"{python}: .*{cause}.* Source the .* ROBOTSTACK_ROS_PYTHON"):
        opened("leader_left")


def test_the_bridge_stands_alone_in_the_grammar_of_python_3_8():
    tree = ast.parse(Path(ros_bridge.__file__).read_text(), feature_version=(3, 8))
    imported = {each.name for node in ast.walk(tree) if isinstance(node, ast.Import) for each in node.names}
    imported |= {node.module for node in ast.walk(tree) if isinstance(node, ast.ImportFrom)}
    assert "__future__" in imported and imported <= sys.stdlib_module_names - {
        "tomllib",
        "zoneinfo",
        "graphlib",
    }
