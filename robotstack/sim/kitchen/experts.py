"""This module holds the kitchen's experts: poses of the hand, joined as fast as the joints allow."""

from collections.abc import Callable
from itertools import count
from typing import NamedTuple

import mujoco
import numpy as np
from mujoco import MjData, MjModel
from scipy.optimize import least_squares
from scipy.spatial.transform import Rotation

from robotstack.sim.kitchen.tasks import ACTION_SCALE, GOALS, START_POSE, STEP_SECONDS
from robotstack.sim.rehearsal import Actions

_HINGES = slice(0, 7)
_GRIP_ACTION = 0.1  # enough to put the fingers' target at either end of their travel

_FACING_THE_WALL = Rotation.from_matrix([[0, 1, 0], [0, 0, 1], [1, 0, 0]])  # with the fingers side by side
_ROTATION_WEIGHT = 0.05  # metres a radian: at full stretch, the place matters more than the angle
_TIME_WEIGHT = 5e-4  # metres a step, for a short move
_POSTURE_WEIGHT = 0.02  # metres a radian

_ARRIVED = 0.5  # steps from a pose
_STALLED = 0.15  # a step that gains less than this share of what a free arm would is held up by contact
_REACH_AHEAD = 1.4  # steps: more than one keeps the slowest joint at its force limit throughout


class Keyframe(NamedTuple):
    """A keyframe is a pose of the hand. With no turn it points at the back wall, fingers side by side."""

    offset: tuple[int, int, int]
    """Millimetres from where the handle starts: to the right, towards the wall, and up."""
    yaw: int = 0
    """Degrees to the left."""
    pitch: int = 0
    """Degrees upwards."""
    roll: int = 0
    """Degrees clockwise, as the robot sees it."""
    open: bool = True
    """The fingers, on the way to this pose."""


# A task's later scripts suit scenes in which the earlier fail.
_SCRIPTS = {
    "sdoor_open": [
        [
            Keyframe((-130, -30, -50), pitch=20),
            Keyframe((-30, -5, -50), pitch=20),
            Keyframe((180, -5, -50), yaw=-10, pitch=20),
            Keyframe((400, -5, -50), yaw=-20, pitch=20),
        ]
    ],
    "light_on": [
        [
            Keyframe((70, -60, 0), open=False),
            Keyframe((60, -25, 0), open=False),
            Keyframe((-50, -25, 0), open=False),
        ]
    ],
    "knob1_on": [
        [
            Keyframe((0, -110, 0)),
            Keyframe((0, -38, 0)),
            Keyframe((0, -38, 0), roll=45, open=False),
            Keyframe((0, -38, 0), roll=100, open=False),
        ],
        [
            Keyframe((10, -105, -40), pitch=-5, roll=-20),
            Keyframe((15, -35, -35), yaw=5, roll=-20, open=False),
            Keyframe((10, -50, -40), yaw=5, pitch=-5, roll=25, open=False),
            Keyframe((10, -40, -35), pitch=5, roll=75, open=False),
        ],
        [
            Keyframe((-20, -130, 0), yaw=5, roll=5),
            Keyframe((-20, -40, 0), roll=5),
            Keyframe((-15, -55, -10), yaw=5, pitch=5, roll=45, open=False),
            Keyframe((-25, -35, 0), yaw=10, pitch=5, roll=105, open=False),
        ],
        [
            Keyframe((5, -105, 0), pitch=5, roll=10),
            Keyframe((0, -30, 0), pitch=15, roll=5),
            Keyframe((0, -10, 0), pitch=5, roll=55, open=False),
            Keyframe((0, -25, 0), pitch=5, roll=110, open=False),
        ],
        [
            Keyframe((5, -110, -15), yaw=-5),
            Keyframe((0, -40, -15), pitch=-5, roll=-10),
            Keyframe((10, -35, -15), roll=45, open=False),
            Keyframe((0, -35, -20), roll=100, open=False),
        ],
        [
            Keyframe((5, -125, 0), yaw=5, roll=10),
            Keyframe((-5, -40, 0), yaw=5, pitch=10, roll=5),
            Keyframe((0, -25, 0), yaw=5, pitch=10, roll=65, open=False),
            Keyframe((0, -35, -5), yaw=5, roll=110, open=False),
        ],
    ],
    "micro_open": [
        [
            Keyframe((20, -100, 50), yaw=40),
            Keyframe((0, 0, 50), yaw=40),
            Keyframe((-20, -160, 50), yaw=40, open=False),
            Keyframe((-100, -330, 50), yaw=40, open=False),
            Keyframe((-230, -460, 50), yaw=60, open=False),
        ],
        [
            Keyframe((45, -100, 15), yaw=45, pitch=-10, roll=15),
            Keyframe((5, 15, 25), yaw=40, roll=15, open=False),
            Keyframe((0, -155, 25), yaw=50, pitch=-10, roll=20, open=False),
            Keyframe((-100, -335, 20), yaw=50, pitch=-15, roll=10, open=False),
            Keyframe((-240, -435, 20), yaw=65, pitch=-15, roll=15, open=False),
        ],
        [
            Keyframe((25, -100, 60), yaw=35, pitch=5, roll=10),
            Keyframe((-5, -5, 60), yaw=35, pitch=10, roll=5),
            Keyframe((-15, -165, 60), yaw=40, pitch=5, roll=10, open=False),
            Keyframe((-110, -335, 60), yaw=40, pitch=10, roll=10, open=False),
            Keyframe((-240, -465, 55), yaw=60, pitch=5, roll=10, open=False),
        ],
        [
            Keyframe((15, -100, 70), yaw=25, pitch=10, roll=-5),
            Keyframe((5, -10, 70), yaw=30, pitch=15, roll=-5, open=False),
            Keyframe((-25, -155, 75), yaw=25, pitch=5, open=False),
            Keyframe((-100, -330, 70), yaw=35, pitch=10, open=False),
            Keyframe((-230, -470, 70), yaw=55, pitch=10, roll=5, open=False),
        ],
        [
            Keyframe((5, -130, 40), yaw=30, roll=-15),
            Keyframe((0, -30, 45), yaw=30, roll=-15),
            Keyframe((-20, -185, 50), yaw=35, roll=-10, open=False),
            Keyframe((-130, -365, 40), yaw=35, pitch=-5, roll=-15, open=False),
            Keyframe((-235, -490, 40), yaw=55, pitch=-5, roll=-20, open=False),
        ],
    ],
}

# The left door's handle leaves the arm's reach at 0.9 rad, short of the goal. So the hand pushes it that far,
# swings under the door, and pushes on from behind. The poses come from an evolutionary search.
_SWEEP_HANDLE = (-0.682, 0.582, 2.6)  # where it was in that search
_SWEEP_START, _SWEEP_INTERVAL = 24, 3  # steps, to the first pose and between poses
_SWEEP = (  # 7 angles, and whether the fingers are open on the way there
    (-1.454, -1.104, 1.277, -1.345, -0.602, 1.702, 0.481, 0),
    (-1.683, -1.114, 1.453, -1.128, -0.339, 1.857, 0.223, 1),
    (-1.711, -1.094, 1.543, -0.898, -0.346, 1.875, -0.068, 1),
    (-1.628, -1.101, 1.627, -0.669, -0.301, 1.792, -0.384, 1),
    (-1.593, -1.105, 1.594, -0.509, -0.155, 1.548, -0.355, 0),
    (-1.823, -1.331, 1.736, -0.58, -0.388, 1.398, -0.655, 0),
    (-1.872, -1.322, 1.596, -0.63, -0.592, 1.37, -0.338, 0),
    (-1.709, -1.169, 1.548, -0.528, -0.542, 1.442, -0.193, 0),
)


def scripts(task: str, model: MjModel, data: MjData) -> list[Actions]:
    handle = data.site(GOALS[task].site).xpos.copy()
    if task == "ldoor_open":
        return [_sweep(model, data, handle - _SWEEP_HANDLE)]
    return [_pursue(model, data, handle, script) for script in _SCRIPTS[task]]


def _pursue(model: MjModel, data: MjData, handle: np.ndarray, script: list[Keyframe]) -> Actions:
    """Steer to each keyframe in turn along a straight line in joint space, and hold the last.

    The action depends on where the arm is and on the pose it is after, never on the time.
    """
    # How far each hinge can turn in a step. They are so heavily damped that force sets speed.
    stride = model.actuator_forcerange[_HINGES, 1] / model.dof_damping[_HINGES] * STEP_SECONDS

    def delay(move: np.ndarray) -> np.ndarray:
        """Return a cost that is steeper than linear, so that the slowest joint counts most."""
        steps = move / stride
        return _TIME_WEIGHT * (steps * (1 + np.abs(steps) / 10))

    # The plan does not begin at this episode's start, so that one kitchen has one plan.
    pose, poses = np.clip(START_POSE[_HINGES], *model.jnt_range[_HINGES].T), []
    for frame in script:
        turn = Rotation.from_euler("ZXY", [frame.yaw, frame.pitch, frame.roll], degrees=True)
        quaternion = (turn * _FACING_THE_WALL).as_quat(scalar_first=True)
        pose = _solve(model, pose, handle + np.divide(frame.offset, 1000), quaternion, delay)
        poses.append(pose)

    index, steps_before = 0, np.inf
    while True:
        moves = np.array(poses) - data.qpos[_HINGES]
        steps_left = np.max(np.abs(moves) / stride, axis=1)
        stalled = steps_before - steps_left[index] < _STALLED
        steps_before = steps_left[index]
        if (steps_left[index] < _ARRIVED or stalled) and index < len(poses) - 1:
            index, steps_before = index + 1, np.inf
        move = moves[index] * _REACH_AHEAD / max(steps_left[index], _REACH_AHEAD)
        yield _action(model, data, move, script[index].open)


def _sweep(model: MjModel, data: MjData, displacement: np.ndarray) -> Actions:
    """Hurry to the first pose, wait until the start no longer matters, and then keep to the timetable."""
    scratch, poses, numbers = MjData(model), np.array(_SWEEP), np.arange(len(_SWEEP))
    for angles in poses[:, _HINGES]:  # carry the hand along with the furniture
        place, turn = _hand_pose(model, scratch, angles)
        angles[:] = _solve(model, angles, place + displacement, turn, lambda move: _POSTURE_WEIGHT * move)
    for step in count(1):
        along = np.clip((step - _SWEEP_START) / _SWEEP_INTERVAL, 0, numbers[-1])
        target = np.array([np.interp(along, numbers, joint) for joint in poses[:, _HINGES].T])
        yield _action(model, data, target - data.qpos[_HINGES], poses[int(np.ceil(along)), -1])


def _solve(
    model: MjModel, start: np.ndarray, place: np.ndarray, turn: np.ndarray, penalty: Callable
) -> np.ndarray:
    """Return the angles that bring the hand to a place and a quaternion, with a penalty on their change.

    Plain inverse kinematics will not do: most handles are met with a joint at its limit, and the
    arm's spare freedom must go to shortening the move.
    """
    scratch, turn_error, (low, high) = MjData(model), np.empty(3), model.jnt_range[_HINGES].T

    def costs(angles: np.ndarray) -> np.ndarray:
        reached, turned = _hand_pose(model, scratch, angles)
        mujoco.mju_subQuat(turn_error, turned, turn)
        return np.concatenate([reached - place, _ROTATION_WEIGHT * turn_error, penalty(angles - start)])

    return least_squares(costs, start.clip(low, high), bounds=(low, high), ftol=1e-3).x


def _hand_pose(model: MjModel, scratch: MjData, angles: np.ndarray) -> tuple[np.ndarray, ...]:
    """Return the hand's place and quaternion at these angles."""
    hand, turn = scratch.site("end_effector"), np.empty(4)
    scratch.qpos[_HINGES] = angles
    mujoco.mj_kinematics(model, scratch)
    mujoco.mju_mat2Quat(turn, hand.xmat)
    return hand.xpos, turn


def _action(model: MjModel, data: MjData, move: np.ndarray, fingers_open: bool) -> np.ndarray:
    """Return the action that turns the hinges by `move` in one step, as far as their force allows."""
    stiffness = model.actuator_gainprm[_HINGES, 0]
    # The share of the way to its target that a joint covers in a step.
    response = 1 - np.exp(-stiffness / model.dof_damping[_HINGES] * STEP_SECONDS)
    lead = move / response + data.qfrc_bias[_HINGES] / stiffness  # the bias holds the arm up
    grip = _GRIP_ACTION if fingers_open else -_GRIP_ACTION
    return np.array([*np.clip(lead / ACTION_SCALE, -1, 1), grip, grip])
