"""This module tells whether a task file's conditions hold in a scene."""

from collections.abc import Iterable, Sequence

import mujoco
import numpy as np
from scipy.spatial import ConvexHull

from robotstack.sim.aloha.robot import CHATTER
from robotstack.sim.taskfile.definition import TABLE, Condition
from robotstack.sim.taskfile.objects import outline

ARMS = "left", "right"
_AT_REST = 0.1  # m/s
_SUPPORTS = 0.5  # the least upward part of the normal of a contact that bears an object
_UNDERSIDE = 0.001  # metres above an object's lowest point, so that one on a lid is not under it


class Judge:
    """It judges the scene as it was at the last `find_contacts`."""

    def __init__(self, model: mujoco.MjModel, data: mujoco.MjData, objects: Iterable[str]) -> None:
        self._model, self._data = model, data
        roots = {model.body(name).id: name for name in (TABLE, *objects)}
        roots |= {model.body(f"vx300s_{side}").id: side for side in ARMS}
        self.owners = np.array([roots.get(root, "") for root in model.body_rootid[model.geom_bodyid]])
        """For each geom: its object, `table`, `left` or `right`, or nothing."""
        posed, solid = mujoco.MjData(model), (model.geom_contype | model.geom_conaffinity) > 0
        mujoco.mj_kinematics(model, posed)
        self._hulls = {}
        self.joints = {}
        """Where the positions of each object's hinges and slides are."""
        for name in objects:
            body, points = (
                posed.body(name),
                outline(model, posed, np.flatnonzero(solid & (self.owners == name))),
            )
            self._hulls[name] = ConvexHull((points - body.xpos) @ body.xmat.reshape(3, 3))
            self.joints[name] = model.jnt_qposadr[model.body_rootid[model.jnt_bodyid] == body.id][1:]

    def find_contacts(self) -> None:
        """Geoms that all but touch count too, since pressed ones spring apart now and then."""
        options, flags = self._model.opt, self._model.opt.enableflags
        options.o_margin, options.enableflags = CHATTER, flags | mujoco.mjtEnableBit.mjENBL_OVERRIDE
        mujoco.mj_kinematics(self._model, self._data)
        mujoco.mj_collision(self._model, self._data)
        options.enableflags = flags

    def all_hold(self, conditions: Sequence[Condition]) -> bool:
        """An object is `inside` or `on` another only once it is let go, unless it is to be held there.

        It is `not inside` only once it is out, though, and not as soon as it is picked up.
        """
        held = {each.subject for each in conditions if each.word in ("held", "lifted") and not each.negated}
        return all(
            self._holds(each, each.negated or each.subject in held) != each.negated for each in conditions
        )

    def contacts(self, name: str, *others: str) -> np.ndarray:
        """Return the indices of the contacts between this object and any of those."""
        pairs = self.owners[self._data.contact.geom]
        theirs = np.any([pairs == other for other in others], axis=0)
        return np.flatnonzero(((pairs == name) & theirs[:, ::-1]).any(1))

    def lowest(self, name: str) -> float:
        body, hull = self._data.body(name), self._hulls[name]
        return float(body.xpos[2] + (hull.points[hull.vertices] @ body.xmat[6:]).min())

    def _holds(self, condition: Condition, by_place_alone: bool) -> bool:
        name, other, amount = condition.subject, str(condition.other), condition.amount
        body = self._data.body(name)
        match condition.word:
            case "touched" | "held":
                sides = ARMS if condition.by in (None, "both") else [str(condition.by)]
                found = (self._grips(name, side, condition.word == "held") for side in sides)
                return all(found) if condition.by else any(found)
            case "lifted":
                return self.lowest(name) > amount and bool(self.contacts(name, *ARMS).size)
            case "near":
                return bool(np.linalg.norm(body.xpos - self._data.body(other).xpos) < amount)
            case "upright":
                return bool(body.xmat[8] > np.cos(np.radians(amount)))
            case "opened":
                return bool((np.abs(self._data.qpos[self.joints[name]]) > amount).any())
        there = self._inside(name, other) if condition.word == "inside" else self._on(name, other)
        return there and (by_place_alone or self._settled(name, other))

    def _grips(self, name: str, side: str, with_both_fingers: bool) -> bool:
        geoms = self._data.contact.geom[self.contacts(name, side)]
        fingers = (self._model.body(f"vx300s_{side}/{finger}_finger_link").id for finger in ARMS)
        return (
            all(each in self._model.geom_bodyid[geoms] for each in fingers)
            if with_both_fingers
            else geoms.size > 0
        )

    def _inside(self, name: str, container: str) -> bool:
        """The line from its middle down to its underside enters the container's hull, so a tray counts."""
        middle, body = self._data.body(name).xpos, self._data.body(container)
        line = np.linspace(middle, (*middle[:2], self.lowest(name) + _UNDERSIDE), 8)
        planes = self._hulls[container].equations
        distances = (line - body.xpos) @ body.xmat.reshape(3, 3) @ planes[:, :3].T + planes[:, 3]
        return bool((distances < 0).all(1).any())

    def _on(self, name: str, support: str) -> bool:
        contact, found = self._data.contact, self.contacts(name, support)
        # A contact's normal points from its first geom to its second.
        upward = contact.frame[found, 2] * np.where(self.owners[contact.geom[found, 1]] == name, 1, -1)
        grounded = support != TABLE and (contact.dist[self.contacts(name, TABLE)] < CHATTER / 2).any()
        return bool((upward > _SUPPORTS).any() and not grounded)

    def _settled(self, name: str, other: str) -> bool:
        own, others = (self._velocity(each) for each in (name, other))
        return bool(np.linalg.norm(own - others) < _AT_REST) and not self.contacts(name, *ARMS).size

    def _velocity(self, name: str) -> np.ndarray:
        first = self._model.body(name).dofadr[0]
        return np.zeros(3) if name == TABLE else self._data.qvel[first : first + 3]
