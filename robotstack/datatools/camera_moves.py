"""This module compares what each camera shows in one episode with what it shows in the others."""

from collections.abc import Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass

import numpy as np
import torch
from torch import Tensor
from torch.nn import functional

from robotstack.core.messages import RobotstackError
from robotstack.data.episode import NO_FRAME, Episode
from robotstack.data.groups import Split, split
from robotstack.data.shared_faults import Fault
from robotstack.datatools.ranking import Measure, literal
from robotstack.vision.frame_sample import SAME_VIEW, STEADY_SHARE, steady_share
from robotstack.vision.images import shrink, to_image
from robotstack.vision.registration import MAX_DISTANCE, MIN_MATCH, Registration, edge_field

_REFERENCE_FRAMES = 5
_LEAST_SIDE = 16  # pixels
_THUMBNAIL = (9, 12)
_OTHER_PICTURE, _OTHER_TINT = 0.08, 0.03  # of the range of a pixel's values
_MOVED, _UNSTEADY_MOVED = 2 * SAME_VIEW, 0.06  # of the image's longer side


@dataclass(frozen=True, slots=True)
class Look:
    """A look is what one camera shows in one episode."""

    thumbnail: np.ndarray
    """The first frame, as 3 x cells of its mean colours from 0 to 1. NaN if it cannot be read."""
    move: Measure | None
    """How far it is from its usual view, as a share of the image's longer side, if that can be told."""


class UsualView:
    """This is one camera's commonest view. On an arm or a head, it is that of the first frames."""

    def __init__(self, camera: str, sample: Sequence[Episode]) -> None:
        self.camera, self._size = camera, sample[0].image_size(camera)
        # An odd number of episodes has a majority, even if half of all show another view.
        found = (_images(episode, camera, _REFERENCE_FRAMES) for episode in sample[1 - len(sample) % 2 :])
        clips = [torch.stack(list(clip.values())) for clip in found if len(clip) > 1]
        self._edges, self._fixed = None, False
        if clips and min(self._size) >= _LEAST_SIDE:
            self._fixed = steady_share(clips) >= STEADY_SHARE
            # A median has neither the objects, which move, nor the view of a minority of the episodes.
            images = torch.cat(clips if self._fixed else [clip[:1] for clip in clips])
            self._edges = edge_field(images).median(0).values
            self._registration = Registration(self._edges)

    def look(self, episode: Episode) -> Look:
        images = _images(episode, self.camera, 2 if self._fixed else 1)
        first = next(iter(images.values()), torch.full((3, 1, 1), torch.nan))
        thumbnail = functional.adaptive_avg_pool2d(first, _THUMBNAIL).flatten(1).numpy().copy()
        comparable = self._edges is not None and episode.image_size(self.camera) == self._size
        return Look(thumbnail, self._move(images) if comparable else None)

    def _move(self, images: Mapping[int, Tensor]) -> Measure | None:
        """Return the larger of the moves in the first and the last frame, since a bump may come between."""
        moves: list[tuple[float, int | None, str]] = [(0.0, None, "is where it usually is")]
        for row, image in images.items():
            found = self._registration.align(image)
            if found.match >= MIN_MATCH:
                words = f"is {self._pixels(float(found.distance))} from where it is in most episodes"
                moves.append((float(found.distance), row, words))
            elif self._fixed:
                moves.append((MAX_DISTANCE, row, "shows another view than in most episodes, or is covered"))
            else:
                return None
        distance, at, words = max(moves, key=lambda move: move[0])
        return Measure("camera", distance, 0.002, literal(f"its camera {self.camera} {words}"), at)

    def moves(self, looks: Mapping[str, Look]) -> dict[str, Measure]:
        """Return each episode's move to rank it by, if the camera is fixed and most episodes share a view."""
        moves = {name: look.move for name, look in looks.items() if look.move and self._fixed}
        # In some tasks the furniture stands elsewhere in each episode.
        return moves if moves and np.median([move.value for move in moves.values()]) < SAME_VIEW else {}

    def fault(self, looks: Mapping[str, Look]) -> Fault | None:
        """Return how the episodes fall into two groups, if they do."""
        distances = np.array([look.move.value if look.move else np.nan for look in looks.values()])
        found = self._other_picture(list(looks.values()))
        if not found and (
            moved := split(distances, _MOVED if self._fixed else _UNSTEADY_MOVED, steady=self._fixed)
        ):
            near, far = sorted(moved.medians)
            found = moved, self._moved(None if far >= MAX_DISTANCE else far - near)
        if not found:
            return None
        (groups, text), names = found, np.array(list(looks), object)
        return Fault("camera", False, tuple(names[groups.first]), text, tuple(names[groups.second]))

    def difference(self, looks: Sequence[Look], other: "UsualView", its_looks: Sequence[Look]) -> str | None:
        """Say how the same camera's view in another folder differs, if it does."""
        first = np.arange(len(looks) + len(its_looks)) < len(looks)
        if picture := self._other_picture([*looks, *its_looks], first):
            return picture[1]
        if self._edges is None or other._edges is None or self._size != other._size:
            return None
        found, fixed = self._registration.align_edges(other._edges), self._fixed and other._fixed
        if found.failed:
            return self._moved(None) if fixed else None
        distance = float(found.distance)
        return self._moved(distance) if distance > (_MOVED if fixed else _UNSTEADY_MOVED) else None

    def _other_picture(
        self, looks: Sequence[Look], first: np.ndarray | None = None
    ) -> tuple[Split, str] | None:
        thumbnails = np.array([look.thumbnail for look in looks])
        tints = split(_main_component(thumbnails[:, 0] - thumbnails[:, 2]), _OTHER_TINT, first, steady=True)
        if tints and abs(sum(tints.medians)) < 0.5 * max(np.abs(tints.medians)):
            return tints, f"the camera {self.camera} has red and blue swapped in one of them"
        pictures = (thumbnails - np.median(np.nan_to_num(thumbnails), 0)).reshape(len(looks), -1)
        if groups := split(_main_component(pictures), _OTHER_PICTURE, first):
            return groups, f"the camera {self.camera} shows another picture, or has other light"
        return None

    def _moved(self, distance: float | None) -> str:
        change = "shows another view" if distance is None else f"has moved by {self._pixels(distance)}"
        return f"the camera {self.camera} {change}"

    def _pixels(self, distance: float) -> str:
        return f"{distance * max(self._size):.0f} pixels"


def _main_component(rows: np.ndarray) -> np.ndarray:
    """Return each row's extent along the direction in which they are largest, as a root mean square."""
    known = np.nan_to_num(rows)
    return rows @ np.linalg.eigh(known.T @ known)[1][:, -1] / np.sqrt(rows.shape[1])


def _images(episode: Episode, camera: str, count: int) -> dict[int, Tensor]:
    """Return evenly spaced frames by their row, at the registration's working size."""
    rows, images = np.flatnonzero(episode.frame_index(camera) != NO_FRAME), {}
    for row in rows[np.linspace(0, len(rows) - 1, min(len(rows), count)).round().astype(int)].tolist():
        with suppress(RobotstackError):  # a damaged frame is reported by whoever reads them all
            images[row] = shrink(to_image(episode.image(camera, row)))
    return images
