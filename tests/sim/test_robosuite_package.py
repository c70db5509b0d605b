"""robosuite's import, which happens once in a process."""

import os
import subprocess
import sys

import pytest

SCRIPT = """
import os
import robotstack as rs

with rs.make_robot("robosuite/panda_lift") as robot:
    robot.reset(0)
    assert robot.observe(robot.spec.default_cameras).images and os.environ["MUJOCO_EGL_DEVICE_ID"] == "0"
"""


@pytest.mark.slow
def test_egl_may_count_a_gpu_otherwise_than_cuda():
    chosen = {"CUDA_VISIBLE_DEVICES": "1", "MUJOCO_EGL_DEVICE_ID": "0"}
    subprocess.run([sys.executable, "-c", SCRIPT], env=os.environ | chosen, check=True)
