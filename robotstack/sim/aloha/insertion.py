"""The arms pick up a peg and a socket, and join them in the air."""

import mujoco
import numpy as np

from robotstack.core.takeover import Operator
from robotstack.sim.aloha.expert import CLOSED, OPEN, STEEP, Script, Waypoint
from robotstack.sim.aloha.operator import InsertionOperator, Item
from robotstack.sim.aloha.robot import CHATTER, AlohaRobot, Touching, load_scene

_PEG, _SOCKET = "red_peg", "socket-"


class Insertion(AlohaRobot):
    stages = ("reach", "grasp", "align", "insert")

    def _scene(self) -> mujoco.MjSpec:
        return load_scene("bimanual_viperx_insertion.xml")

    def _place_objects(self, random: np.random.RandomState) -> None:
        self.data.joint("red_peg_joint").qpos[:3] = random.uniform((0.1, 0.4, 0.05), (0.2, 0.6, 0.05))
        self.data.joint("blue_socket_joint").qpos[:3] = random.uniform((-0.2, 0.4, 0.05), (-0.1, 0.6, 0.05))

    def _score(self, touching: Touching) -> tuple[float, bool, bool]:
        gripped = touching(_PEG, "vx300s_right/10_right") and touching(_SOCKET, "vx300s_left/10_left")
        lifted = not touching(_PEG, "table") and not touching(_SOCKET, "table")
        inserted = touching(_PEG, "pin")
        stages = (True, gripped, gripped and lifted, lifted and touching(_PEG, _SOCKET), inserted)
        reward = max(stage for stage, reached in enumerate(stages) if reached)
        return float(reward), inserted, lifted and self._seated_and_held()

    def _seated_and_held(self) -> bool:
        def near(one: str, other: str) -> bool:
            geoms = self.model.geom(one).id, self.model.geom(other).id
            return mujoco.mj_geomDistance(self.model, self.data, *geoms, 2 * CHATTER, None) < CHATTER

        return (
            near(_PEG, "pin")
            and near(_PEG, "vx300s_right/10_right_gripper_finger")
            and any(near(f"{_SOCKET}{wall}", "vx300s_left/10_left_gripper_finger") for wall in range(1, 5))
        )

    def operator(self) -> Operator:
        peg = Item("red_peg_joint", _PEG, "right", grasp_height=0.012)
        return InsertionOperator(self, peg, Item("blue_socket_joint", _SOCKET, "left", grasp_height=0.024))

    def _script(self) -> Script:
        # The socket's axis lies 12 mm higher on the table than the peg's, and a held peg droops.
        return {
            "right": self._fetch("red_peg_joint", grasp_height=0.012, side=1, height=0.156),
            "left": self._fetch("blue_socket_joint", grasp_height=0.024, side=-1, height=0.15),
        }

    def _fetch(self, joint: str, grasp_height: float, side: int, height: float) -> list[Waypoint]:
        x, y, _ = self.data.joint(joint).qpos[:3]
        return [
            Waypoint(90, (x, y, 0.1), OPEN, pitch=STEEP),
            Waypoint(140, (x, y, grasp_height), OPEN, pitch=STEEP, careful=True),
            Waypoint(160, (x, y, grasp_height), OPEN, pitch=STEEP, careful=True),
            Waypoint(200, (x, y, grasp_height), CLOSED, pitch=STEEP, careful=True),
            Waypoint(270, (side * 0.09, 0.5, height), CLOSED, pitch=STEEP),
            Waypoint(295, (side * 0.09, 0.5, height), CLOSED, pitch=STEEP, careful=True),
            Waypoint(360, (side * 0.045, 0.5, height), CLOSED, pitch=STEEP, careful=True),
        ]
