"""In this twin of Burns's real-world task, the right arm picks up a screwdriver and hands it to the left."""

import mujoco
import numpy as np

from robotstack.core.takeover import Operator
from robotstack.sim.aloha.expert import CLOSED, OPEN, STEEP, Script, Waypoint
from robotstack.sim.aloha.operator import HandoverOperator, Item
from robotstack.sim.aloha.robot import Touching, empty_table
from robotstack.sim.aloha.tasks import SCREWDRIVER, SPREAD
from robotstack.sim.aloha.transfer_cube import TransferCube

HANDLE_RADIUS, HANDLE_LENGTH = 0.014, 0.11
SHAFT_RADIUS, SHAFT_LENGTH = 0.003, 0.09
HOME = (0.11, 0.5, HANDLE_RADIUS)
"""The middle of the placements. The shaft points along x, at the right arm."""
_ORANGE, _BLACK, _STEEL = (1, 0.55, 0, 1), (0.05, 0.05, 0.05, 1), (0.8, 0.8, 0.85, 1)
LIFT = 0.04
"""Metres by which the handle has to rise."""


class Screwdriver(TransferCube):
    """Success is the pick-up, as in the paper. Strict success is the handover."""

    cameras = default_cameras = ("top", "front", "left_wrist", "right_wrist")
    episode_steps = 350

    def _scene(self) -> mujoco.MjSpec:
        scene = empty_table()
        _add_screwdriver(scene)

        # The stock top view is too wide to show the handle, and the wrists' too narrow to show the table.
        for camera in ("top", "left_wrist", "right_wrist"):
            scene.camera(camera).fovy = 58
        scene.worldbody.add_camera(name="front", pos=(0, -0.05, 0.25), xyaxes=(1, 0, 0, 0, 0.25, 1), fovy=58)
        return scene

    def _place_objects(self, random: np.random.RandomState) -> None:
        spread = np.array([*SPREAD[:2], np.radians(SPREAD[2])])
        x, y, yaw = random.uniform(-spread, spread)
        pose = self.data.joint(SCREWDRIVER).qpos
        pose[:2] += x, y
        pose[3:] = np.cos(yaw / 2), 0, 0, np.sin(yaw / 2)

    def _score(self, touching: Touching) -> tuple[float, bool, bool]:
        """The reward is 1 for a touch, 2 for the pick-up, 3 once both grippers hold it, 4 once handed on."""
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

    def operator(self) -> Operator:
        tool = Item(SCREWDRIVER, SCREWDRIVER, "right", grasp_height=0.018, grasp_offset=0.015, symmetry=360)
        meeting, waiting = (0.03, 0.5, 0.2), (-0.13, 0.5, 0.2)
        return HandoverOperator(self, tool, meeting, waiting, taking=(-0.045, 0, 0.003))

    def _script(self) -> Script:
        # The right gripper takes the handle near the shaft, which leaves its butt end for the left.
        x, y, _ = self.data.joint(SCREWDRIVER).qpos[:3]
        grasp, meeting = (x + 0.015, y, 0.018), (0.03, 0.5, 0.2)
        return {
            "right": [
                Waypoint(55, (x + 0.015, y, 0.09), OPEN, pitch=STEEP),
                Waypoint(85, grasp, OPEN, pitch=STEEP, careful=True),
                Waypoint(95, grasp, OPEN, pitch=STEEP, careful=True),
                Waypoint(130, grasp, CLOSED, pitch=STEEP, careful=True),
                Waypoint(180, meeting, CLOSED, pitch=STEEP, careful=True),
                Waypoint(255, meeting, CLOSED, pitch=STEEP, careful=True),
                Waypoint(290, meeting, OPEN, pitch=STEEP, careful=True),
                Waypoint(320, (0.1, 0.5, 0.27), OPEN, pitch=STEEP),
            ],
            "left": [
                Waypoint(90, (-0.13, 0.5, 0.2), OPEN, roll=90),
                Waypoint(180, (-0.13, 0.5, 0.2), OPEN, roll=90),
                Waypoint(215, (-0.03, 0.5, 0.2), OPEN, roll=90, careful=True),
                Waypoint(250, (-0.03, 0.5, 0.2), CLOSED, roll=90, careful=True),
                Waypoint(295, (-0.03, 0.5, 0.2), CLOSED, roll=90, careful=True),
                Waypoint(320, (-0.1, 0.5, 0.2), CLOSED, roll=90),
            ],
        }


def _add_screwdriver(scene: mujoco.MjSpec) -> None:
    shapes = mujoco.mjtGeom
    body = scene.worldbody.add_body(name=SCREWDRIVER, pos=HOME, explicitinertial=True)
    body.mass, body.ipos, body.inertia = 0.08, (0.02, 0, 0), (2e-5, 2e-4, 2e-4)
    body.add_freejoint(name=SCREWDRIVER)
    neck, tip = HANDLE_LENGTH / 2, HANDLE_LENGTH / 2 + SHAFT_LENGTH

    # The handle has flats, so it does not roll. Its rubber resists a twist between the fingers.
    body.add_geom(
        name=f"{SCREWDRIVER}_handle",
        type=shapes.mjGEOM_BOX,
        size=(neck, HANDLE_RADIUS, HANDLE_RADIUS),
        rgba=_ORANGE,
        condim=4,
        friction=(1.0, 0.01, 0.0001),
        solref=(0.01, 1),
    )
    body.add_geom(
        name=f"{SCREWDRIVER}_shaft",
        type=shapes.mjGEOM_CAPSULE,
        fromto=(neck, 0, 0, tip - 0.01, 0, 0),
        size=(SHAFT_RADIUS, 0, 0),
        rgba=_STEEL,
    )
    drawn_only = {"contype": 0, "conaffinity": 0}
    body.add_geom(
        type=shapes.mjGEOM_CYLINDER,
        fromto=(neck, 0, 0, neck + 0.012, 0, 0),
        size=(0.009, 0, 0),
        rgba=_BLACK,
        **drawn_only,
    )
    blade = np.array([0.008, 0.004, 0.001])
    body.add_geom(type=shapes.mjGEOM_BOX, pos=(tip - blade[0], 0, 0), size=blade, rgba=_STEEL, **drawn_only)
