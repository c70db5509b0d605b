"""The right arm picks up a cube and hands it to the left."""

import mujoco
import numpy as np

from robotstack.core.takeover import Operator
from robotstack.sim.aloha.expert import CLOSED, OPEN, STEEP, Script, Waypoint
from robotstack.sim.aloha.operator import HandoverOperator, Item
from robotstack.sim.aloha.robot import AlohaRobot, Touching, load_scene

_CUBE = "red_box"


class TransferCube(AlohaRobot):
    stages = ("reach", "grasp", "hand over")

    def _scene(self) -> mujoco.MjSpec:
        return load_scene("bimanual_viperx_transfer_cube.xml")

    def _place_objects(self, random: np.random.RandomState) -> None:
        self.data.joint("red_box_joint").qpos[:3] = random.uniform((0.0, 0.4, 0.05), (0.2, 0.6, 0.05))

    def _score(self, touching: Touching) -> tuple[float, bool, bool]:
        # The published reward looks at one finger of each gripper, so a brush in passing earns it.
        left = touching(_CUBE, "vx300s_left/10_left")
        right = touching(_CUBE, "vx300s_right/10_right")
        lifted = not touching(_CUBE, "table")
        stages = (True, right, right and lifted, left, left and lifted)
        reward = max(stage for stage, reached in enumerate(stages) if reached)
        held = left and touching(_CUBE, "vx300s_left/10_right") and not touching(_CUBE, "vx300s_right")
        return float(reward), reward == 4, held and lifted

    def operator(self) -> Operator:
        cube = Item("red_box_joint", _CUBE, "right", grasp_height=0.012, grasp_offset=-0.01, symmetry=90)
        meeting, waiting = (0.0, 0.5, 0.25), (-0.12, 0.5, 0.25)
        return HandoverOperator(self, cube, meeting, waiting, taking=(0.003, 0, 0.003))

    def _script(self) -> Script:
        x, y, _ = self.data.joint("red_box_joint").qpos[:3]
        # With the finger tips a little past the cube and near the table, a grasp 2 cm off still holds.
        x -= 0.01
        return {
            "right": [
                Waypoint(80, (x, y, 0.11), OPEN, pitch=STEEP),
                Waypoint(125, (x, y, 0.012), OPEN, pitch=STEEP, careful=True),
                Waypoint(140, (x, y, 0.012), OPEN, pitch=STEEP, careful=True),
                Waypoint(170, (x, y, 0.012), CLOSED, pitch=STEEP, careful=True),
                Waypoint(230, (0.0, 0.5, 0.25), CLOSED, pitch=STEEP, careful=True),
                Waypoint(310, (0.0, 0.5, 0.25), CLOSED, pitch=STEEP, careful=True),
                Waypoint(335, (0.0, 0.5, 0.25), OPEN, pitch=STEEP, careful=True),
                Waypoint(375, (0.08, 0.5, 0.29), OPEN, pitch=STEEP),
            ],
            "left": [
                Waypoint(100, (-0.12, 0.5, 0.25), OPEN, roll=90),
                Waypoint(220, (-0.12, 0.5, 0.25), OPEN, roll=90),
                Waypoint(270, (0.011, 0.5, 0.258), OPEN, roll=90, careful=True),
                Waypoint(305, (0.011, 0.5, 0.258), CLOSED, roll=90, careful=True),
                Waypoint(335, (0.011, 0.5, 0.258), CLOSED, roll=90, careful=True),
                Waypoint(375, (-0.1, 0.5, 0.25), CLOSED, roll=90),
            ],
        }
