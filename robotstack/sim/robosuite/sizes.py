"""Changes an object's size in a compiled model. robosuite would rebuild the scene, which takes seconds."""

import mujoco
import numpy as np


def resize(model: mujoco.MjModel, name: str, size: np.ndarray, density: float) -> None:
    """Make a body's box or cylinder, and its drawn copy, what the compiler would have made at this size."""
    body = model.body(name)
    geoms = slice(body.geomadr[0], body.geomadr[0] + body.geomnum[0])
    scene = mujoco.MjSpec()
    scene.worldbody.add_body().add_geom(
        type=mujoco.mjtGeom(model.geom_type[geoms.start]),
        size=np.pad(size, (0, 3 - len(size))),
        density=density,
    )
    sample = scene.compile()
    for field in ("geom_size", "geom_rbound", "geom_aabb"):
        getattr(model, field)[geoms] = getattr(sample, field)[0]
    body.mass, body.inertia = sample.body_mass[1], sample.body_inertia[1]
    first_box = model.body_bvhadr[body.id]
    model.bvh_aabb[first_box : first_box + model.body_bvhnum[body.id]] = sample.geom_aabb[0]

    # The solver's scales follow the masses. The clipping planes, which this would move too, must not.
    extent, centre = model.stat.extent, model.stat.center.copy()
    mujoco.mj_setConst(model, mujoco.MjData(model))
    model.stat.extent, model.stat.center = extent, centre
