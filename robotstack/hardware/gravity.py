"""The torques that carry an ALOHA 2 leader's own weight. Figures are from its URDF, in metres and kg."""

import numpy as np

from robotstack.hardware.geometry import AXES, link_frames

_GRAVITY = 9.81
OFFSETS = np.array(
    [(0, 0, 0.072), (0, 0, 0.03865), (0.04975, 0, 0.25), (0.175, 0, 0), (0.075, 0, 0), (0.065, 0, 0)]
)
"""Where each joint sits in the link before it."""
MASSES = np.array([0.4809, 0.4897, 0.2073, 0.2529, 0.1561, 0.3847])
"""Of the link after each joint. The last is the hand, with its handle, bar and fingers."""
CENTRES = np.array(
    [
        (0, 0, 0.0066),
        (0.0154, 0, 0.1851),
        (0.0836, 0, 0),
        (0.0336, 0.0047, 0),
        (0.0484, 0, 0.0081),
        (0.0408, 0, -0.0054),
    ]
)


def gravity_torques(joints: np.ndarray) -> np.ndarray:
    """N m for each of the six joints, on a level base."""
    rotations, origins = (frames[0, 1:] for frames in link_frames(joints[None], (0, 0, 0), 0, OFFSETS))
    moments = MASSES[:, None] * (origins + np.einsum("lij,lj->li", rotations, CENTRES))
    # Each joint carries every link from its own outwards.
    carried_moment, carried_mass = np.cumsum(moments[::-1], axis=0)[::-1], np.cumsum(MASSES[::-1])[::-1]
    levers = carried_moment - carried_mass[:, None] * origins
    axes = np.einsum("lij,lj->li", rotations, AXES)
    return _GRAVITY * (axes[:, 0] * levers[:, 1] - axes[:, 1] * levers[:, 0])
