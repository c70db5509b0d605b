"""The simplified meshes of `draft` quality. Stored data depends on this look, so it must never change."""

import copy

import mujoco
import numpy as np

_CELL = 0.02  # metres, at most
_CELLS_ALONG = 12  # a mesh's longest side, at least, so that a finger keeps its shape
_FEWEST_FACES = 200  # of a mesh that is worth simplifying
_SLICES, _STACKS = 12, 6  # of spheres, capsules and cylinders
_PULL = 1e-2  # towards a cell's mean, which places a vertex where the faces' planes leave it free


def simplified(model: mujoco.MjModel) -> mujoco.MjModel:
    """A copy that is only fit for drawing. Each corner of a face keeps its normal and its texture."""
    drawn = copy.copy(model)
    drawn.vis.quality.numslices, drawn.vis.quality.numstacks = _SLICES, _STACKS
    for mesh in np.flatnonzero(model.mesh_facenum >= _FEWEST_FACES):
        first_vertex, first = model.mesh_vertadr[mesh], model.mesh_faceadr[mesh]
        vertices = drawn.mesh_vert[first_vertex : first_vertex + model.mesh_vertnum[mesh]]
        rows = slice(first, first + model.mesh_facenum[mesh])
        vertices[:], kept = cluster(vertices.astype(np.float64), model.mesh_face[rows])
        for name in ("mesh_face", "mesh_facenormal", "mesh_facetexcoord"):
            getattr(drawn, name)[first : first + len(kept)] = getattr(model, name)[rows][kept]
        drawn.mesh_facenum[mesh] = len(kept)
    return drawn


def cluster(vertices: np.ndarray, faces: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """Each vertex's new place, and the indices of the faces that still have an area.

    The vertices in each cell of a grid meet at the point nearest to their faces' planes.
    """
    size = min(_CELL, np.ptp(vertices, axis=0).max() / _CELLS_ALONG)
    grid = ((vertices - vertices.min(0)) // size).astype(np.int64)
    _, cells, counts = np.unique(
        np.ravel_multi_index(tuple(grid.T), grid.max(0) + 1), return_inverse=True, return_counts=True
    )
    means = np.stack([np.bincount(cells, axis) for axis in vertices.T], 1) / counts[:, None]

    corners, in_cells = vertices[faces], cells[faces]
    normals = np.cross(corners[:, 1] - corners[:, 0], corners[:, 2] - corners[:, 0])
    planes = (
        normals[:, :, None] * normals[:, None] / np.linalg.norm(normals, axis=1).clip(1e-20)[:, None, None]
    )
    quadrics, pulls = np.zeros((len(means), 3, 3)), np.zeros((len(means), 3, 1))
    for corner, own in zip(corners.swapaxes(0, 1), in_cells.T, strict=True):
        np.add.at(quadrics, own, planes)
        np.add.at(pulls, own, planes @ (corner - means[own])[..., None])
    quadrics += np.eye(3) * (_PULL * np.trace(quadrics, axis1=1, axis2=2) + 1e-20)[:, None, None]
    places = means + np.linalg.solve(quadrics, pulls)[..., 0].clip(-size, size)

    whole = np.flatnonzero((in_cells != np.roll(in_cells, 1, axis=1)).all(1))
    # Of the faces that now coincide, one is kept for each side from which it is seen.
    turned = (in_cells[whole].argmin(1)[:, None] + np.arange(3)) % 3
    _, firsts = np.unique(np.take_along_axis(in_cells[whole], turned, 1), axis=0, return_index=True)
    return places[cells], whole[np.sort(firsts)]
