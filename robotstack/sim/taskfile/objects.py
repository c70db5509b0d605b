"""This module adds a task file's objects to a scene.

Each is compiled alone, and only its bodies, joints, geoms and pictures are copied. So nothing in a user's
MJCF file can change the arms or the physics.
"""

import hashlib
import io

import mujoco
import numpy as np
from PIL import Image
from scipy.spatial import ConvexHull
from scipy.spatial.transform import Rotation

from robotstack.core.files import cache_folder, write_bytes
from robotstack.core.messages import RobotstackError, notify, require_extra
from robotstack.sim.shifts import add_material
from robotstack.sim.taskfile.assets import kept_path
from robotstack.sim.taskfile.definition import MAX_SIZE, MIN_SIZE, Object

_SHAPES = mujoco.mjtGeom
_MAX_FACES, _MAX_GEOMS = 200_000, 500
_WALL, _STAVES = 0.004, 12  # metres, and the flat sides of a hollow cylinder
_MASS = 0.05  # kg, as the stock cube's
_CONVEX, _PIECES = 0.85, 32  # the share of its hull that a mesh fills if it is left whole, or its most pieces
_ROLLING = 0.001  # metres of rolling friction, without which a round object never comes to rest
_TEXTURE_SIDE = 512
_UNSEEN = 3  # a geom group that no camera draws
_CORNERS = np.array(np.meshgrid(*[[-1, 1]] * 3)).reshape(3, -1).T


def add_object(scene: mujoco.MjSpec, name: str, item: Object) -> None:
    """Add a free body of this name, whose origin is the middle of its bounding box."""
    model = _compile_alone(item)
    data = mujoco.MjData(model)
    mujoco.mj_kinematics(model, data)
    if (faces := model.mesh_facenum.sum()) > _MAX_FACES or model.ngeom > _MAX_GEOMS:
        raise RobotstackError(
            f"It has {faces:,} faces in {model.ngeom} geoms. Simplify it to {_MAX_FACES:,} in {_MAX_GEOMS}."
        )
    solid = np.flatnonzero(model.geom_contype | model.geom_conaffinity)
    if not solid.size or np.isin(model.geom_type, [_SHAPES.mjGEOM_PLANE, _SHAPES.mjGEOM_HFIELD]).any():
        raise RobotstackError("It needs a geom that collides, and no floor. Give a file of the object alone.")
    rotation = Rotation.from_euler("xyz", item.rotate or (0, 0, 0), degrees=True)
    points = rotation.apply(outline(model, data, solid))
    longest = np.ptp(outline(model, data, solid), axis=0).max()
    scale = item.size[0] / longest if item.size and not item.shape else 1.0
    if not item.size and not 5 * MIN_SIZE <= longest <= MAX_SIZE:
        raise RobotstackError(
            f"It is {longest:.3g} m long, so its file may not be in metres. Give its longest side as size."
        )
    middle = (points.min(0) + points.max(0)) / 2

    def pose(position: np.ndarray, matrix: np.ndarray) -> dict[str, np.ndarray]:
        turned = rotation * Rotation.from_matrix(matrix.reshape(3, 3))
        return {"pos": scale * (rotation.apply(position) - middle), "quat": turned.as_quat(scalar_first=True)}

    # What no joint moves becomes one body. Every body keeps the root's frame, so that `pose` serves them all.
    root = scene.worldbody.add_body(name=name, pos=(0, 0, scale * (middle[2] - points[:, 2].min())))
    root.add_freejoint(name=name)
    bodies = [root]
    for body in range(1, model.nbody):
        parent = bodies[model.body_parentid[body]]
        joints = np.flatnonzero((model.jnt_bodyid == body) & (model.jnt_type != mujoco.mjtJoint.mjJNT_FREE))
        bodies.append(parent.add_body(name=f"{name}/{body}") if joints.size else parent)
        for joint in joints.tolist():
            _copy_joint(model, joint, bodies[-1], scale).axis = rotation.apply(data.xaxis[joint])
            bodies[-1].joints[-1].pos = scale * (rotation.apply(data.xanchor[joint]) - middle)
    mass = item.mass or (max(model.body_mass.sum() * scale**3, 0.001) if item.mjcf else _MASS)
    volumes = model.geom_aabb[:, 3:].prod(1)
    for geom, share in enumerate(volumes / volumes.sum()):
        body, at = bodies[model.geom_bodyid[geom]], pose(data.geom_xpos[geom], data.geom_xmat[geom])
        _copy_geom(model, geom, scene, body, f"{name}/{geom}", scale, at).mass = mass * share
    if not root.geoms:  # as of a door that is hinged to the world
        root.explicitinertial, root.mass, root.ipos, root.inertia = True, 1e-3, (0, 0, 0), (1e-6,) * 3


def outline(model: mujoco.MjModel, data: mujoco.MjData, geoms: np.ndarray) -> np.ndarray:
    """Return points in the world whose convex hull is about that of these geoms: points x 3."""
    found = []
    for geom in geoms:
        own = model.geom_aabb[geom, :3] + _CORNERS * model.geom_aabb[geom, 3:]
        if model.geom_type[geom] == _SHAPES.mjGEOM_MESH:
            own = _mesh_rows(model, model.geom_dataid[geom], "vert")
        elif model.geom_type[geom] in (_SHAPES.mjGEOM_SPHERE, _SHAPES.mjGEOM_CYLINDER):
            angles, (radius, _, half) = np.linspace(0, 2 * np.pi, 16, endpoint=False), own.max(0)
            slants = np.linspace(-np.pi / 2, np.pi / 2, 9)
            rings = zip(radius * np.cos(slants), half * np.sin(slants), strict=True)
            if model.geom_type[geom] == _SHAPES.mjGEOM_CYLINDER:
                rings = zip((radius, radius), (-half, half), strict=True)
            own = np.array([(r * np.cos(a), r * np.sin(a), z) for r, z in rings for a in angles])
        found.append(data.geom_xpos[geom] + own @ data.geom_xmat[geom].reshape(3, 3).T)
    return np.concatenate(found)


def _compile_alone(item: Object) -> mujoco.MjModel:
    try:
        if item.mjcf:
            return mujoco.MjModel.from_xml_path(str(kept_path(item.mjcf)))
        spec = mujoco.MjSpec()
        body = spec.worldbody.add_body()
        if item.mesh:
            mesh = spec.add_mesh(name="mesh", file=str(kept_path(item.mesh)))
            mesh.inertia = mujoco.mjtMeshInertia.mjMESH_INERTIA_CONVEX  # a scan need not be watertight
            geom = body.add_geom(type=_SHAPES.mjGEOM_MESH, meshname="mesh")
            if item.texture:
                with Image.open(kept_path(item.texture)) as picture:
                    geom.material = add_material(spec, _reduced(picture), cube=False).name
        else:
            _add_shape(body, item)
        model = spec.compile()
    except (ValueError, OSError, Image.DecompressionBombError) as error:
        reason = " ".join(str(error).replace(str(cache_folder("tasks").absolute()), "").split())
        reason = "a mesh is flat, and needs a thickness" if "qhull" in reason else reason
        raise RobotstackError(f"Its file cannot be read ({reason:.300}). Export it again.") from error
    if item.texture and model.mesh_texcoordadr[0] < 0:
        raise RobotstackError("Its mesh has no texture coordinates. Give it a colour instead.")
    return model


def _add_shape(body: mujoco.MjsBody, item: Object) -> None:
    assert item.size
    x, y, z = np.array(item.size)[[0, -2 % len(item.size), -1]] / 2
    kind, wall = getattr(_SHAPES, f"mjGEOM_{str(item.shape).upper()}"), _WALL / 2
    half = wall if item.hollow else z  # a hollow one's floor
    body.add_geom(type=kind, size=(x, y, half) if item.shape == "box" else (x, half, 0), pos=(0, 0, half))
    count = (4 if item.shape == "box" else _STAVES) if item.hollow else 0
    for index, angle in enumerate(np.linspace(0, 2 * np.pi, count, endpoint=False)):
        out, along = (x, y) if index % 2 == 0 else (y, x)
        body.add_geom(
            type=_SHAPES.mjGEOM_BOX,
            size=(wall, along * np.tan(np.pi / count), z - wall),
            pos=((out - wall) * np.cos(angle), (out - wall) * np.sin(angle), z + wall),
            quat=(np.cos(angle / 2), 0, 0, np.sin(angle / 2)),
        )


def _copy_joint(model: mujoco.MjModel, joint: int, body: mujoco.MjsBody, scale: float) -> mujoco.MjsJoint:
    own, kind = model.joint(joint), mujoco.mjtJoint(model.jnt_type[joint])
    scale = scale if kind == mujoco.mjtJoint.mjJNT_SLIDE else 1.0
    return body.add_joint(
        type=kind,
        limited=int(own.limited[0]),
        range=scale * (own.range - own.qpos0[0] * (kind != mujoco.mjtJoint.mjJNT_BALL)),
        springref=scale * (own.qpos_spring[0] - own.qpos0[0]),
        **{key: getattr(own, key)[0] for key in ("stiffness", "damping", "frictionloss", "armature")},
    )


def _copy_geom(
    model: mujoco.MjModel,
    geom: int,
    scene: mujoco.MjSpec,
    body: mujoco.MjsBody,
    name: str,
    scale: float,
    at: dict,
) -> mujoco.MjsGeom:
    own, solid = model.geom(geom), bool(model.geom_contype[geom] | model.geom_conaffinity[geom])
    # As the stock objects' contacts are, with enough torsional friction that a pinched object does not spin.
    contact = {"condim": 4, "solref": (0.01, 1), "friction": (own.friction[0], 0.01, 0.0001)}
    copy = body.add_geom(
        name=name, type=_SHAPES(own.type[0]), size=scale * own.size, rgba=own.rgba, **contact, **at
    )
    copy.group = min(int(own.group[0]), _UNSEEN)
    if copy.type in (_SHAPES.mjGEOM_SPHERE, _SHAPES.mjGEOM_CAPSULE, _SHAPES.mjGEOM_CYLINDER):
        copy.condim, copy.friction[2] = 6, _ROLLING
    pieces = []
    if own.type[0] == _SHAPES.mjGEOM_MESH:
        vertices, faces, *mapping = (
            _mesh_rows(model, own.dataid[0], part) for part in ("vert", "face", "texcoord", "facetexcoord")
        )
        vertices = scale * vertices.astype(np.float64)
        mesh, copy.meshname = _add_mesh(scene, name, vertices), name
        mesh.userface = faces.ravel().tolist()
        if mapping[0].size:
            mesh.usertexcoord, mesh.userfacetexcoord = (part.ravel().tolist() for part in mapping)
        pieces = _convex_pieces(vertices, faces) if solid else []
    if pieces or not solid:
        copy.contype = copy.conaffinity = 0
    for index, piece in enumerate(pieces):
        label = _add_mesh(scene, f"{name}/{index}", piece).name
        body.add_geom(
            name=label, type=_SHAPES.mjGEOM_MESH, meshname=label, group=_UNSEEN, mass=0, **contact, **at
        )
    if (material := own.matid[0]) >= 0:
        if np.allclose(own.rgba, (0.5, 0.5, 0.5, 1)):  # MuJoCo's default, which gives way to a material's
            copy.rgba = model.mat_rgba[material]
        if (texture := model.mat_texid[material, mujoco.mjtTextureRole.mjTEXROLE_RGB]) >= 0:
            flat, width = model.tex_type[texture] == mujoco.mjtTexture.mjTEXTURE_2D, model.tex_width[texture]
            shape = model.tex_height[texture] if flat else width, width, model.tex_nchannel[texture]
            pixels = model.tex_data[model.tex_adr[texture] :][: np.prod(shape)].reshape(shape).squeeze()
            copy.material = add_material(scene, _reduced(Image.fromarray(pixels)), cube=not flat).name
    return copy


def _add_mesh(scene: mujoco.MjSpec, name: str, vertices: np.ndarray) -> mujoco.MjsMesh:
    mesh = scene.add_mesh(name=name, uservert=vertices.ravel().tolist())
    mesh.inertia, mesh.maxhullvert = mujoco.mjtMeshInertia.mjMESH_INERTIA_CONVEX, 128
    return mesh


def _mesh_rows(model: mujoco.MjModel, mesh: int, part: str) -> np.ndarray:
    table = "face" if part == "facetexcoord" else part
    first, count = getattr(model, f"mesh_{table}adr")[mesh], getattr(model, f"mesh_{table}num")[mesh]
    return getattr(model, f"mesh_{part}")[first : first + count]


def _reduced(picture: Image.Image) -> np.ndarray:
    return np.asarray(picture.convert("RGB").resize((_TEXTURE_SIDE,) * 2, Image.Resampling.BOX))


def _convex_pieces(vertices: np.ndarray, faces: np.ndarray) -> list[np.ndarray]:
    """MuJoCo collides a mesh's convex hull, which would put a lid on a bowl. A convex mesh has no pieces."""
    if (
        abs(np.linalg.det(vertices[faces] - vertices.mean(0)).sum()) / 6
        > _CONVEX * ConvexHull(vertices).volume
    ):
        return []
    path = cache_folder("tasks") / f"{hashlib.sha256(vertices.tobytes() + faces.tobytes()).hexdigest()}.npz"
    if not path.exists():
        require_extra("vhacdx", "sim")
        import vhacdx

        notify("Cutting a concave mesh into convex pieces. That takes some seconds, once.")
        counted = np.pad(faces, ((0, 0), (1, 0)), constant_values=3).ravel()
        hulls = vhacdx.compute_vhacd(vertices, counted, _PIECES, maxNumVerticesPerCH=32, asyncACD=False)
        np.savez(content := io.BytesIO(), *(points for points, _ in hulls))
        write_bytes(path, content.getvalue())
    with np.load(path) as stored:
        return [piece for piece in stored.values() if np.linalg.matrix_rank(piece - piece[0], 1e-5) == 3]
