"""This module places a ViperX 300's links for many poses at once, in metres, as in gym-aloha's model.

Boxes around the links are tested against the table, since they fit closely where it matters, at the
finger tips. Capsules are tested against the other arm, since their distances are cheap.
"""

from functools import cache
from itertools import product
from typing import NamedTuple

import numpy as np

Point = tuple[float, float, float]
BASE, SHOULDER, UPPER_ARM, UPPER_FOREARM, LOWER_FOREARM, WRIST, HAND = range(7)

# For each joint: where it sits in the link before it, and the axis that it turns about.
_OFFSETS = np.array(
    [(0, 0, 0.079), (0, 0, 0.04805), (0.05955, 0, 0.3), (0.2, 0, 0), (0.1, 0, 0), (0.069744, 0, 0)]
)
AXES = np.eye(3)[[2, 1, 1, 0, 1, 0]]
_CROSS = np.cross(np.eye(3), AXES[:, None])  # the matrices of the cross product with each axis
_CROSS_SQUARED = _CROSS @ _CROSS


class _Part(NamedTuple):
    link: int
    first: Point
    second: Point
    radius: float = 0.0
    finger: int = 0
    """1 or -1 on a finger, whose y is measured outwards from where it has slid to."""


_BOXES = [
    _Part(UPPER_ARM, (-0.016, -0.052, -0.004), (0.074, 0.052, 0.321)),
    _Part(UPPER_FOREARM, (-0.004, -0.051, -0.02), (0.2, 0.051, 0.02)),
    _Part(LOWER_FOREARM, (-0.006, -0.03, -0.023), (0.114, 0.045, 0.023)),
    _Part(WRIST, (-0.006, -0.028, -0.021), (0.07, 0.028, 0.036)),
    _Part(HAND, (0, -0.02, -0.02), (0.043, 0.02, 0.036)),
    _Part(HAND, (0.017, -0.075, -0.036), (0.077, 0.075, 0.036)),
    *(_Part(HAND, (0.063, -0.0225, -0.031), (0.098, 0.002, 0.031), finger=side) for side in (1, -1)),
    *(_Part(HAND, (0.15, -0.0225, -0.0052), (0.1538, -0.017, 0.0052), finger=side) for side in (1, -1)),
]
_CAPSULES = [
    _Part(BASE, (-0.11, 0, 0.03), (0, 0, 0.03), 0.148),
    _Part(UPPER_ARM, (0, 0, 0), (0.03, 0, 0.29), 0.075),
    _Part(UPPER_FOREARM, (0, 0, 0), (0.2, 0, 0), 0.055),
    _Part(LOWER_FOREARM, (0, 0, 0), (0.1, 0, 0), 0.052),
    _Part(WRIST, (0, 0, 0), (0.07, 0, 0), 0.046),
    _Part(HAND, (0.045, -0.06, 0), (0.045, 0.06, 0), 0.047),
    *(_Part(HAND, (0.075, -0.01, 0), (0.13, -0.016, 0), 0.036, finger=side) for side in (1, -1)),
]
# ALOHA 2's D405 and its mount, from MuJoCo Menagerie's model. The lens is 8.2 cm from the wrist's axis.
_CAMERA_BOX = _Part(HAND, (-0.015, -0.024, 0.02), (0.036, 0.024, 0.114))
_CAMERA_CAPSULE = _Part(HAND, (0.012, 0, 0.05), (0.014, 0, 0.088), 0.034)
_ALL_CAPSULES = [*_CAPSULES, _CAMERA_CAPSULE]
_RADII = np.array([capsule.radius for capsule in _ALL_CAPSULES])


@cache
def _points(wrist_camera: bool) -> tuple[np.ndarray, np.ndarray, int]:
    """Return how to place and slide the boxes' corners and then the capsules' ends, and the corner count."""
    boxes, capsules = ([*_BOXES, _CAMERA_BOX], _ALL_CAPSULES) if wrist_camera else (_BOXES, _CAPSULES)
    points = [
        *((box, corner) for box in boxes for corner in product(*zip(box.first, box.second, strict=True))),
        *((capsule, end) for capsule in capsules for end in (capsule.first, capsule.second)),
    ]
    # A column for each point: its homogeneous coordinates, in its own link's four rows.
    columns = [np.kron(np.eye(7)[part.link], (x, y * (part.finger or 1), z, 1)) for part, (x, y, z) in points]
    slide = np.array([part.finger for part, _ in points], dtype=float)  # along the hand's y
    return np.array(columns).T, slide, 8 * len(boxes)


@cache
def _pairs(our_count: int, their_count: int) -> np.ndarray:
    """Fingers may touch the other gripper, as in a handover. Everything else keeps its distance."""
    pairs = []
    for i, j in product(range(our_count), range(their_count)):
        ours, theirs = _ALL_CAPSULES[i], _ALL_CAPSULES[j]
        grippers = ours.link == theirs.link == HAND and _CAMERA_CAPSULE not in (ours, theirs)
        if not (grippers and (ours.finger or theirs.finger)):
            pairs.append((i, j))
    return np.array(pairs).T


class Shape(NamedTuple):
    lowest: np.ndarray
    """For each pose, the height of the lowest point of the moving links."""
    capsules: np.ndarray
    """Poses x capsules x 2 ends x 3."""


def link_frames(
    joints: np.ndarray, base: Point, yaw: float, offsets: np.ndarray = _OFFSETS
) -> tuple[np.ndarray, np.ndarray]:
    """Return rotations (poses x 7 x 3 x 3) and origins (poses x 7 x 3), from the base to the hand."""
    sines, cosines = np.sin(joints)[..., None, None], np.cos(joints)[..., None, None]
    turns = np.eye(3) + sines * _CROSS + (1 - cosines) * _CROSS_SQUARED
    rotations, origins = np.empty((len(joints), 7, 3, 3)), np.empty((len(joints), 7, 3))
    rotations[:, BASE] = np.eye(3) + np.sin(yaw) * _CROSS[0] + (1 - np.cos(yaw)) * _CROSS_SQUARED[0]
    origins[:, BASE] = base
    for joint in range(6):
        origins[:, joint + 1] = origins[:, joint] + rotations[:, joint] @ offsets[joint]
        rotations[:, joint + 1] = rotations[:, joint] @ turns[:, joint]
    return rotations, origins


def shape(
    joints: np.ndarray, fingers: np.ndarray, base: Point, yaw: float, wrist_camera: bool = False
) -> Shape:
    """Place an arm. `joints` is poses x 6, and `fingers` each pose's distance of a finger from the centre."""
    placing, slide, corners = _points(wrist_camera)
    rotations, origins = link_frames(joints, base, yaw)
    frames = np.concatenate([rotations, origins[..., None]], -1).swapaxes(1, 2)  # poses x 3 x links x 4
    placed = frames.reshape(-1, len(placing)) @ placing
    slides = fingers[:, None, None] * rotations[:, HAND, :, 1, None] * slide
    points = (placed.reshape(len(joints), 3, -1) + slides).swapaxes(1, 2)
    return Shape(points[:, :corners, 2].min(axis=1), points[:, corners:].reshape(len(joints), -1, 2, 3))


def gap(ours: Shape, theirs: Shape) -> np.ndarray:
    """Return, for each pose, the least distance between two arms, which is negative if they overlap."""
    first, second = _pairs(ours.capsules.shape[1], theirs.capsules.shape[1])
    distances = segment_distances(ours.capsules[:, first], theirs.capsules[:, second])
    return (distances - _RADII[first] - _RADII[second]).min(axis=1)


def segment_distances(first: np.ndarray, second: np.ndarray) -> np.ndarray:
    """Return the distances between segments given as ... x 2 ends x 3, none of which is a point."""

    def dot(a: np.ndarray, b: np.ndarray) -> np.ndarray:
        return np.einsum("...i,...i->...", a, b)

    u, v = first[..., 1, :] - first[..., 0, :], second[..., 1, :] - second[..., 0, :]
    w = first[..., 0, :] - second[..., 0, :]
    uu, uv, vv, uw, vw = dot(u, u), dot(u, v), dot(v, v), dot(u, w), dot(v, w)
    # The nearest points of the two lines, then each in turn moved onto its segment.
    s = ((uv * vw - vv * uw) / np.maximum(uu * vv - uv**2, 1e-15)).clip(0, 1)
    t = ((uv * s + vw) / vv).clip(0, 1)
    s = ((uv * t - uw) / uu).clip(0, 1)
    return np.linalg.norm(w + s[..., None] * u - t[..., None] * v, axis=-1)
