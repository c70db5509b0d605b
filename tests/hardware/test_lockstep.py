"""A virtual rig whose processes get no CPU for longer than any of the driver's timeouts."""

import os
import signal
import threading

import pytest

import robotstack as rs
from tests.hardware.rigs import assert_safe, quick_rig


def starve(pid):
    os.kill(pid, signal.SIGSTOP)
    threading.Timer(0.8, os.kill, (pid, signal.SIGCONT)).start()


def test_in_lockstep_a_starved_emulator_or_camera_is_no_fault(tmp_path):
    with quick_rig(tmp_path, sides=("left",), leaders=False) as rig, rs.make_robot(rig.path) as robot:
        action = robot.hold()
        for child in (rig.process, robot.cameras._cameras["top"]._child):
            starve(child.process.pid)
            for _ in range(15):
                robot.observe(["top"])
                robot.act(action)
        assert_safe(rig)
        rig.ask("silence", arm="follower_left", motor=1)
        with pytest.raises(rs.RobotstackError, match="No answer from follower_left's waist"):
            robot.observe()
