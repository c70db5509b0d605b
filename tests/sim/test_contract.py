"""The simulation contract, over every built-in task and the manual's example."""

import os
import subprocess
import sys
from pathlib import Path

import pytest

from robotstack.sim.catalogue import all_tasks
from robotstack.testing import simulation
from robotstack.testing.simulation import open_small
from tests.marks import cases

# The default run takes, from each suite, the tasks whose resets keep the most state.
SAMPLED = {
    *("aloha/transfer_cube", "aloha/insertion", "aloha/screwdriver", "kitchen/ldoor_open"),
    *("metaworld/bin-picking", "metaworld/lever-pull", "metaworld/assembly", "metaworld/basketball"),
    *("robosuite/panda_lift", "robosuite/jaco_door"),
    *("dmc/cartpole_swingup", "dmc/finger_turn_hard", "dmc/quadruped_escape"),
}
SHIFTED = {"aloha/transfer_cube", "metaworld/hammer", "dmc/cartpole_swingup"}


class TestEveryTask(simulation.SimulationContract):
    test_every_shift_changes_the_image_and_not_the_physics = None  # it is slow, so it has its own sample

    @pytest.fixture(scope="class", params=cases(all_tasks(), SAMPLED))
    @classmethod
    def robot(cls, request):
        with open_small(request.param) as robot:
            yield robot


@pytest.mark.parametrize("name", cases(all_tasks(), SHIFTED))
def test_every_shift_changes_the_image_and_not_the_physics(name):
    if "burns" in all_tasks()[name].protocols:
        simulation.check_shifts(name, "burns", ("left_cap2", "right_cap2"))
    else:
        simulation.check_shifts(name)


@pytest.mark.slow
def test_a_lab_runs_the_contract_on_its_own_task(tmp_path):
    (tmp_path / "test_lift.py").write_text(
        "from robotstack.testing.simulation import SimulationContract\n"
        "class TestLift(SimulationContract):\n"
        "    task_name = 'lab/lift_cube'\n"
    )
    env = os.environ | {"ROBOTSTACK_PLUGINS": str(Path("docs/examples/new_task.py").resolve())}
    subprocess.run([sys.executable, "-m", "pytest", "-q"], cwd=tmp_path, env=env, check=True)
