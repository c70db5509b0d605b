"""A twin of Burns's real-world task: the right arm picks up a screwdriver and hands it to the left."""

import mujoco
import numpy as np

from robotstack.core.controller import Controller
from robotstack.core.takeover import Operator
from robotstack.sim.aloha.expert import CLOSED, OPEN, STEEP, Script, ScriptedExpert, Waypoint
from robotstack.sim.aloha.hands import Item
from robotstack.sim.aloha.operator import Handover, HandoverOperator
from robotstack.sim.aloha.robot import AlohaRobot, Touching
from robotstack.sim.aloha.screwdriver_scene import HANDLE_RADIUS, SCREWDRIVER, SPREAD, screwdriver_scene

LIFT = 0.04
"""Metres by which the handle has to rise."""


class Screwdriver(AlohaRobot):
    """Success is the pick-up, as in the paper. Strict success is the handover."""

    cameras = default_cameras = ("top", "front", "left_wrist", "right_wrist")
    episode_steps = 350
    stages = ("reach", "grasp", "hand over")

    def _scene(self) -> mujoco.MjSpec:
        return screwdriver_scene()

    def _place_objects(self, random: np.random.RandomState) -> None:
        spread = np.array([*SPREAD[:2], np.radians(SPREAD[2])])
        x, y, yaw = random.uniform(-spread, spread)
        pose = self.data.joint(SCREWDRIVER).qpos
        pose[:2] += x, y
        pose[3:] = np.cos(yaw / 2), 0, 0, np.sin(yaw / 2)

    def _score(self, touching: Touching) -> tuple[float, bool, bool]:
        """A reward of 1 for a touch, 2 for the pick-up, 3 once both grippers hold it, 4 for the handover."""
        height = self.data.joint(SCREWDRIVER).qpos[2] - HANDLE_RADIUS
        lifted = bool(height > LIFT) and not touching(SCREWDRIVER, "table")
        left, right = (
            all(touching(SCREWDRIVER, f"vx300s_{side}/10_{finger}") for finger in ("left", "right"))
            for side in ("left", "right")
        )
        picked_up = lifted and (left or right)
        handed_over = lifted and left and not touching(SCREWDRIVER, "vx300s_right")
        stages = (True, touching(SCREWDRIVER, "vx300s"), picked_up, lifted and left and right, handed_over)
        return float(max(stage for stage, reached in enumerate(stages) if reached)), picked_up, handed_over

    def expert(self) -> Controller:
        return ScriptedExpert(self.model, self._script, self.episode_steps)

    def operator(self) -> Operator:
        tool = Item(SCREWDRIVER, SCREWDRIVER, "right", grasp_height=0.018, grasp_offset=0.015, symmetry=360)
        places = Handover(
            tool, meeting=(0.03, 0.5, 0.2), waiting=(-0.13, 0.5, 0.2), taking=(-0.045, 0, 0.003)
        )
        return HandoverOperator(self, places)

    def _script(self) -> Script:
        # The right gripper takes the handle near the shaft, which leaves its butt end for the left.
        x, y, _ = self.data.joint(SCREWDRIVER).qpos[:3]
        grasp, meeting = (x + 0.015, y, 0.018), (0.03, 0.5, 0.2)
        return {
            "right": [
                Waypoint(55, (x + 0.015, y, 0.09), OPEN, pitch=STEEP),
                Waypoint(85, grasp, OPEN, pitch=STEEP),
                Waypoint(95, grasp, OPEN, pitch=STEEP),
                Waypoint(130, grasp, CLOSED, pitch=STEEP),
                Waypoint(180, meeting, CLOSED, pitch=STEEP),
                Waypoint(255, meeting, CLOSED, pitch=STEEP),
                Waypoint(290, meeting, OPEN, pitch=STEEP),
                Waypoint(320, (0.1, 0.5, 0.27), OPEN, pitch=STEEP),
            ],
            "left": [
                Waypoint(90, (-0.13, 0.5, 0.2), OPEN, roll=90),
                Waypoint(180, (-0.13, 0.5, 0.2), OPEN, roll=90),
                Waypoint(215, (-0.03, 0.5, 0.2), OPEN, roll=90),
                Waypoint(250, (-0.03, 0.5, 0.2), CLOSED, roll=90),
                Waypoint(295, (-0.03, 0.5, 0.2), CLOSED, roll=90),
                Waypoint(320, (-0.1, 0.5, 0.2), CLOSED, roll=90),
            ],
        }
