"""A close-up shows the task's objects alone, and is the same wherever an episode's start has put them."""

import numpy as np
from PIL import Image
from scipy import ndimage, signal

SIDE = 64
"""Of a close-up, in pixels."""
_LEAST_CHANGE = 2.0  # grey levels; less is the noise of JPEG
_OBJECT_LEVEL = 0.2  # of the largest change
_MARGIN = 1.2  # the close-up's width over the objects'
_BLUR = 1.5  # pixels of a close-up
_REACH = 1 / 6  # of the frame's height: how far from their demonstrated place the objects are looked for


class CloseUp:
    """The objects are what looks different from one start to the next. Frames are uint8, height x width x 3.

    If nothing does, the close-up is the whole frame.
    """

    def __init__(self, demonstrated: np.ndarray, starts: np.ndarray) -> None:
        """`demonstrated` is a demonstration's first frame, and `starts` are those of other episodes."""
        self._demonstrated = demonstrated.astype(np.float64)
        height, width = demonstrated.shape[:2]
        # The median keeps the objects' demonstrated place, and drops each of their others.
        change = np.median(np.abs(starts - self._demonstrated).mean(-1), 0)
        change = ndimage.gaussian_filter(change, height / 112)
        self._weights = np.where(change > max(_LEAST_CHANGE, _OBJECT_LEVEL * change.max()), change, 0)
        self._frame = np.array([height, width])
        self._centre, self._size = self._frame / 2, self._frame
        if len(places := np.argwhere(self._weights)):
            first, last = places.min(0), places.max(0) + 1
            self._centre = (first + last) / 2
            self._size = np.minimum(_MARGIN * (last - first).max(), self._frame)

    def __call__(self, episode: np.ndarray) -> np.ndarray:
        """Return each frame's close-up. The view stays where the objects began, so it shows them move."""
        centre = self._centre + self.displacement(episode[0])
        corner = (centre - self._size / 2).clip(0, self._frame - self._size)
        (top, left), (bottom, right) = corner, np.minimum(corner + self._size, self._frame)
        box = left, top, right, bottom
        images = (Image.fromarray(frame) for frame in episode)
        return np.array([image.resize((SIDE, SIDE), Image.Resampling.BILINEAR, box) for image in images])

    def changes(self, episode: np.ndarray) -> np.ndarray:
        """Return how each close-up differs from the first, as a row of grey levels.

        This leaves out the background and the angle of view, which differ from start to start.
        """
        views = self(episode).astype(np.float32)
        changed = ndimage.gaussian_filter(views - views[0], (0, _BLUR, _BLUR, 0))[:, ::2, ::2]
        return changed.reshape(len(views), -1)

    def displacement(self, start: np.ndarray) -> np.ndarray:
        """Return how many pixels down and right of their demonstrated place the objects are."""
        if not self._weights.any():
            return np.zeros(2)
        reach = round(_REACH * len(start)) + 1
        padded = np.pad(start.astype(np.float64), ((reach, reach), (reach, reach), (0, 0)), "edge")
        weights = self._weights[..., None].repeat(3, -1)
        # The weighted squared difference at each displacement, less a constant.
        squares = signal.correlate(padded**2, weights, "valid")
        errors = (squares - 2 * signal.correlate(padded, weights * self._demonstrated, "valid"))[..., 0]
        inner = errors[1:-1, 1:-1]
        row, column = np.add(np.unravel_index(inner.argmin(), inner.shape), 1)
        down = _vertex(*errors[row - 1 : row + 2, column])
        right = _vertex(*errors[row, column - 1 : column + 2])
        return np.array([row, column]) - reach + (down, right)


def _vertex(before: float, at: float, after: float) -> float:
    """Return where the parabola through three values, one pixel apart, is lowest."""
    curvature = before - 2 * at + after
    return float(np.clip((before - after) / (2 * curvature), -0.5, 0.5)) if curvature > 0 else 0.0
