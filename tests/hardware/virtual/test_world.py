import numpy as np

import robotstack as rs
from robotstack.hardware.virtual.options import VirtualOptions
from robotstack.hardware.virtual.world import World


def test_the_untidy_operator_demonstrates_as_in_the_untidy_lab():
    world = World([], VirtualOptions(task="aloha/transfer_cube", operator="untidy"), 0.0)
    world.place(3)
    with rs.make_robot("aloha/transfer_cube", protocol="untidy") as robot:
        shown = [each.action for each in rs.run_episode(robot, robot.untidy_expert(), seed=3)]
    assert len(world.plan) == 500
    np.testing.assert_allclose(world.plan, shown, atol=1e-6)
