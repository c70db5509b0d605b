"""This module solves inverse kinematics by damped least squares, on a copy of the scene's state."""

from collections.abc import Sequence

import mujoco
import numpy as np
from scipy.spatial.transform import Rotation

_DAMPING = 1e-4
_MAX_STEP = 0.3  # radians in one iteration, which keeps the solution on the branch that it starts from
_TOLERANCE = 1e-5


class InverseKinematics:
    """This solver brings one site to a pose, by moving some hinge or slide joints within their limits."""

    def __init__(self, model: mujoco.MjModel, site: str, joints: Sequence[str]) -> None:
        self._model = model
        self._data = mujoco.MjData(model)
        self._site = model.site(site).id
        ids = [model.joint(name).id for name in joints]
        self._positions, self._dofs = model.jnt_qposadr[ids], model.jnt_dofadr[ids]
        self._limits = np.where(model.jnt_limited[ids, None], model.jnt_range[ids], [-np.inf, np.inf]).T

    def pose(self, angles: np.ndarray) -> tuple[np.ndarray, Rotation]:
        """Return where the site is, in the world, at these joint angles."""
        self._data.qpos[self._positions] = angles
        mujoco.mj_kinematics(self._model, self._data)
        site = self._data.site(self._site)
        return site.xpos.copy(), Rotation.from_matrix(site.xmat.reshape(3, 3))

    def solve(
        self,
        start: np.ndarray,
        position: np.ndarray,
        rotation: Rotation,
        rotation_weight: float = 0.3,
        iterations: int = 100,
    ) -> np.ndarray:
        """Return the angles near `start` that come closest. `rotation_weight` is in metres a radian."""
        angles = np.array(start, dtype=np.float64)
        jacobian = np.empty((6, self._model.nv))
        weights = np.repeat([1.0, rotation_weight], 3)
        for _ in range(iterations):
            reached, turned = self.pose(angles)
            error = weights * np.concatenate([position - reached, (rotation * turned.inv()).as_rotvec()])
            mujoco.mj_comPos(self._model, self._data)
            mujoco.mj_jacSite(self._model, self._data, jacobian[:3], jacobian[3:], self._site)
            slope = weights[:, None] * jacobian[:, self._dofs]
            change = slope.T @ np.linalg.solve(slope @ slope.T + _DAMPING * np.eye(6), error)
            largest = np.abs(change).max()
            if largest < _TOLERANCE:
                break
            angles = np.clip(angles + change * min(1.0, _MAX_STEP / largest), *self._limits)
        return angles
