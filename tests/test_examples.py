"""The files in docs/examples, run as docs/extending.md says."""

import runpy
import subprocess
import sys

import numpy as np
import pytest

import robotstack as rs
from tests.robot_contract import RobotContract


def example(name, *arguments):
    command = [sys.executable, f"docs/examples/new_{name}.py", *map(str, arguments)]
    return subprocess.run(command, check=True, stdout=subprocess.PIPE, text=True).stdout


@pytest.fixture(scope="module")
def dots(tmp_path_factory):
    example("robot", folder := tmp_path_factory.mktemp("dots"))
    return rs.open_dataset(folder)


class TestTheRobot(RobotContract):
    @pytest.fixture
    def robot(self):
        return runpy.run_path("docs/examples/new_robot.py")["Dot"]()

    def test_its_episodes_end_in_the_middle(self, dots):
        assert len(dots) == 8 and all(np.allclose(episode.final.qpos, 0.5, atol=0.02) for episode in dots)
