"""A drawn tabletop, whose empty scene and masks are known exactly: a white arm reaches for a red block."""

import dataclasses

import numpy as np
from scipy import ndimage

from robotstack.data.dataset import episode_path
from tests.data.recordings import SPEC, save, transitions

SIZE = (48, 64)
TABLE = np.s_[6:42, 8:56]
RED = (220, 30, 30)
ROWS = 10


def empty(table=(90, 90, 90), size=SIZE):
    scene = np.full((*size, 3), 15, np.uint8)
    scene[6:-6, 8:-8] = table
    return scene


def stripes(one=(30, 90, 190), other=(60, 150, 170)):
    rows, columns = np.mgrid[TABLE]
    return np.where(((rows + columns) // 4 % 2)[..., None], one, other)


def block_place(seed):
    top, left = np.random.default_rng(seed).integers((10, 30), (33, 48))
    return np.s_[top : top + 5, left : left + 5]


def frame(seed, row=0, table=(90, 90, 90), block=True):
    """The arm stretches out in the first three rows, and then hovers."""
    image = empty(table)
    image[21:27, : 12 + 4 * min(row, 3)] = 230
    if block:
        image[block_place(seed)] = RED
    return image


def pose(row):
    return np.full(14, min(row, 3) / 10, np.float32)


def slid(image, down, right):
    return ndimage.shift(image, (down, right, 0), order=1, mode="nearest")


def wrist_frame(seed, row):
    """A view that travels over a patterned floor."""
    floor = np.random.default_rng(0).integers(0, 256, (12, 24, 3), np.uint8).repeat(8, 0).repeat(8, 1)
    return floor[seed : seed + SIZE[0], 7 * row : 7 * row + SIZE[1]].copy()


def write(folder, episodes=12, rows=ROWS, name=SPEC.name, **cameras):
    """Each camera is a function of the episode's number and the row. By default there is one, `top`."""
    cameras = cameras or {"top": frame}
    sizes = {camera: draw(0, 0).shape[:2] for camera, draw in cameras.items()}
    spec = dataclasses.replace(SPEC, name=name, cameras=sizes, default_cameras=tuple(sizes))
    for seed in range(episodes):
        steps = transitions(rows, seed=seed, spec=spec, cameras=tuple(cameras))
        for row, seen in enumerate([step.observation for step in steps]):
            seen.qpos[:] = pose(row)
            seen.images.update({camera: draw(seed, row) for camera, draw in cameras.items()})
        save(episode_path(folder, seed), steps, spec=spec)
    return folder
