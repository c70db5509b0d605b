"""The ALOHA kits: what `rig init` starts a rig file from."""

import math
from dataclasses import dataclass, field, replace
from typing import Literal

from robotstack.core.calibration import GripperRange
from robotstack.hardware.config import ArmConfig, CameraConfig, Side
from robotstack.hardware.models import Pose, Role

Kit = Literal["aloha1", "aloha2", "mobile", "trossen"]
"""`trossen`, after its maker, is another name for `aloha2`."""

_HALF_TURN = round(math.pi, 4)


@dataclass(frozen=True)
class KitLayout:
    models: dict[Role, str]
    grippers: dict[Role, GripperRange]
    """Starting values, until `rig calibrate` measures a rig's own."""
    bases: dict[Side, tuple[tuple[float, float, float], float]]
    """Each follower's place and yaw."""
    leader_rest: Pose | None = None
    leader_rest_via: dict[Side, Pose] = field(default_factory=dict)
    exposure_ms: float | None = None
    white_balance: int | None = None

    def arm(self, role: Role, side: Side, port: str) -> ArmConfig:
        arm = ArmConfig(role, side, self.models[role], port)
        if role == "leader":
            return replace(arm, rest=self.leader_rest, rest_via=self.leader_rest_via.get(side))
        base, yaw = self.bases[side]
        return replace(arm, base=base, yaw=yaw)

    def camera(self, found: CameraConfig) -> CameraConfig:
        """Every kit runs its cameras at 60 fps, so that each step at 50 Hz has a new frame."""
        return replace(found, fps=60, exposure_ms=self.exposure_ms, white_balance=self.white_balance)


_ALOHA_1 = KitLayout(
    models={"follower": "vx300s", "leader": "wx250s"},
    grippers={"follower": GripperRange(-0.6213, 1.491), "leader": GripperRange(-0.6842, 0.3083)},
    bases={"left": ((-0.469, 0.0, 0.0), 0.0), "right": ((0.469, 0.0, 0.0), _HALF_TURN)},
)
_ALOHA_2 = KitLayout(
    models={"follower": "aloha_vx300s", "leader": "aloha_wx250s"},
    grippers={"follower": GripperRange(0.6197, 1.6214), "leader": GripperRange(-0.0552, 0.8298)},
    bases={"left": ((-0.469, 0.0, 0.02), 0.0), "right": ((0.469, 0.0, 0.02), _HALF_TURN)},
    exposure_ms=16.0,  # a whole frame
    white_balance=4600,
)
_MOBILE = replace(
    _ALOHA_1,
    grippers={"follower": _ALOHA_1.grippers["follower"], "leader": GripperRange(-1.65, -0.8)},
    bases={"left": ((0.0, 0.3, 0.0), 0.0), "right": ((0.0, -0.3, 0.0), 0.0)},
    leader_rest=(0.0, 0.66, -0.27, 0.0, 1.1, 0.0),
    leader_rest_via={
        "left": (-0.61, 0.0, 0.43, 0.0, 1.04, -0.65),
        "right": (0.61, 0.0, 0.43, 0.0, 1.04, 0.65),
    },
)

KITS: dict[Kit, KitLayout] = {"aloha1": _ALOHA_1, "aloha2": _ALOHA_2, "mobile": _MOBILE, "trossen": _ALOHA_2}
KIT_GRIPPERS = {kit: layout.grippers for kit, layout in KITS.items()}
