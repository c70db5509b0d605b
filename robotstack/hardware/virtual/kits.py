"""How the emulated kits are built. These figures are kept apart from the driver's, to test it against."""

import math
from dataclasses import dataclass

from robotstack.core.calibration import GripperRange

FINGER_CLOSED = 0.01844
"""Metres from the centre at which the fingers of gym-aloha's model touch."""
FOLLOWER_GRIPPER = GripperRange(closed=-0.6213, open=1.4910)
LEADER_GRIPPER = GripperRange(closed=-0.6842, open=0.3083)
"""These two are ALOHA 1's."""


@dataclass(frozen=True)
class VirtualKit:
    follower_model: str
    leader_model: str
    follower_gripper: GripperRange
    leader_gripper: GripperRange
    follower_rest: tuple[float, ...]
    """Where the arm lies without torque."""
    leader_rest: tuple[float, ...]
    leader_hand_motors: tuple[str, str]
    """Those of the wrist's rotation and of the gripper."""
    horn: float
    rod: float
    finger_travel: float
    base_height: float = 0.0
    wrist_cameras: bool = False
    """Whether a D405 stands on each follower's gripper."""

    def finger_at(self, horn: float) -> float:
        """Metres from the centre, in gym-aloha's model, at this angle of a follower's horn."""
        closed = self._slider(self.follower_gripper.closed)
        opened = self._slider(self.follower_gripper.open)
        return FINGER_CLOSED + self.finger_travel * (self._slider(horn) - closed) / (opened - closed)

    def _slider(self, angle: float) -> float:
        return self.horn * math.sin(angle) + math.sqrt(self.rod**2 - (self.horn * math.cos(angle)) ** 2)


KITS = {
    "aloha1": VirtualKit(
        follower_model="vx300s",
        leader_model="wx250s",
        follower_gripper=FOLLOWER_GRIPPER,
        leader_gripper=LEADER_GRIPPER,
        follower_rest=(0.0, -1.85, 1.58, 0.0, 0.8, 0.0),  # with the forearm lying on the upper arm
        leader_rest=(0.0, -1.80, 1.55, 0.0, 0.8, 0.0),
        leader_hand_motors=("XL430-W250", "XL430-W250"),
        horn=0.022,
        rod=0.036,
        finger_travel=0.03945,
    ),
    "aloha2": VirtualKit(
        follower_model="aloha_vx300s",
        leader_model="aloha_wx250s",
        follower_gripper=GripperRange(closed=0.6197, open=1.6214),
        leader_gripper=GripperRange(closed=-0.0552, open=0.8298),
        # Trossen's, which the firmware would refuse as a goal. At its elbow of 1.7 the model's links overlap.
        follower_rest=(0.0, -2.05, 1.58, 0.0, -2.0, 0.0),
        leader_rest=(0.0, -1.88, 1.6, 0.0, -1.6, 0.0),
        leader_hand_motors=("XM430-W350", "XC430-W150"),
        horn=0.0275,
        rod=0.035,
        finger_travel=0.035,
        base_height=0.02,
        wrist_cameras=True,
    ),
}
