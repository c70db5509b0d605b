"""This module edits a base's scene as a task file says: its objects, its cameras and its look."""

import mujoco
import numpy as np
from scipy.spatial.transform import Rotation

from robotstack.core.messages import RobotstackError, unknown_name
from robotstack.sim.disturbances import FIXED_ARMATURE
from robotstack.sim.taskfile.definition import Camera, Definition, Object
from robotstack.sim.taskfile.objects import add_object

_TABLE_MIDDLE, _FINGER_TIPS = (0.0, 0.6, 0.0), (0.15, 0.0, 0.01)  # the second is in a gripper's frame
_WRISTS = "left_wrist", "right_wrist"
_STRAIGHT_DOWN = np.cos(np.radians(20))
_SHADE = 0.7  # the lights brighten what faces up, and would turn orange into yellow
_FINGERS_IMPEDANCE = 0.9999, 0.9999, 0.01  # under MuJoCo's default, a held object creeps out of the grip
_MEAN_INERTIA = 0.1  # about the stock scene's
_COLOURS = (0.9, 0.1, 0.1), (0.1, 0.25, 1.0), (0.1, 0.7, 0.1), (0.9, 0.7, 0.1), (0.9, 0.9, 0.9)


def edit_scene(scene: mujoco.MjSpec, definition: Definition) -> None:
    taken = {each.name for each in (*scene.bodies, *scene.joints)} | {"left", "right"}
    for index, (name, item) in enumerate(definition.objects.items()):
        try:
            if item.is_new and name in taken:
                raise RobotstackError("The scene has something of that name. Choose another.")
            if item.is_new:
                add_object(scene, name, item)
            plain = item.is_new and not (item.mjcf or item.texture)
            colour = item.colour or (_COLOURS[index % len(_COLOURS)] if plain else None)
            _edit_object(scene, name, item, colour)
        except RobotstackError as error:
            raise RobotstackError(f"objects.{name}: {error}") from error
    for name, camera in definition.cameras.items():
        _edit_camera(scene, name, camera)
    if definition.table_colour:
        scene.geom("table").rgba = (*_SHADE * np.array(definition.table_colour), 1)
    for light in (*scene.lights, scene.visual.headlight):
        light.diffuse = light.diffuse * definition.brightness


def _edit_object(scene: mujoco.MjSpec, name: str, item: Object, colour: tuple[float, ...] | None) -> None:
    free = {body.name: body for body in scene.worldbody.bodies if body.joints}
    if name not in free:
        raise RobotstackError(
            f"It has no shape, mesh or mjcf. {unknown_name('object of the base', name, free)}"
        )
    body = free[name]
    if item.mass and not item.is_new:
        body.mass, body.inertia = item.mass, body.inertia * item.mass / (body.mass or item.mass)
        for geom in body.geoms:  # which count only if the body has no inertia of its own
            geom.mass = item.mass / len(body.geoms)
    for geom in body.find_all("geom"):
        if colour:
            geom.rgba, geom.material = (*_SHADE * np.array(colour), geom.rgba[3]), ""
        if item.friction:
            # Of two geoms MuJoCo takes the greater friction, unless one has priority.
            geom.friction[0], geom.priority, geom.solimp[:3] = item.friction, 1, _FINGERS_IMPEDANCE
    if item.fixed:
        # It stays a free body, so that it is placed, saved and shown like any other. The solver's tolerance
        # follows the mean inertia, which must not count this.
        body.joints[0].armature, scene.stat.meaninertia = FIXED_ARMATURE, _MEAN_INERTIA
    if item.is_new and item.shape != "box":
        # With one point of contact, a flat underside would rock.
        scene.option.enableflags |= mujoco.mjtEnableBit.mjENBL_MULTICCD


def camera_rotation(back: np.ndarray, roll: float) -> Rotation:
    """`back` leads from what the camera looks at to the camera, and `roll` is in degrees."""
    # Seen from above, the table's far edge is at the top of the frame, wherever the camera leans.
    up = (0, 1, 0) if abs(back[2]) > _STRAIGHT_DOWN * np.linalg.norm(back) else (0, 0, 1)
    turn = Rotation.align_vectors([back, up], [(0, 0, 1), (0, 1, 0)], [np.inf, 1])[0]
    return turn * Rotation.from_euler("z", roll, degrees=True)


def _edit_camera(scene: mujoco.MjSpec, name: str, view: Camera) -> None:
    known = {camera.name: camera for camera in scene.cameras}
    if name not in known and not view.position:
        raise RobotstackError(f"{unknown_name('camera', name, known)} Or give it a position.")
    camera = known.get(name) or scene.worldbody.add_camera(name=name, fovy=58)
    camera.fovy = view.fov or camera.fovy
    if not (view.position or view.look_at or view.roll):
        return
    camera.pos = view.position or camera.pos
    back = camera.pos - (view.look_at or (_FINGER_TIPS if name in _WRISTS else _TABLE_MIDDLE))
    if np.linalg.norm(back) < 0.001:
        raise RobotstackError(f"The camera {name} looks at its own position. Change its look_at.")
    camera.quat = camera_rotation(back, view.roll).as_quat(scalar_first=True)
    camera.mode, camera.targetbody = mujoco.mjtCamLight.mjCAMLIGHT_FIXED, ""
    camera.alt.type = mujoco.mjtOrientation.mjORIENTATION_QUAT
