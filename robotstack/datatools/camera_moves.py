"""This module measures how far each fixed camera stood, in each episode, from where it stands in most."""

from collections.abc import Sequence
from contextlib import suppress

import numpy as np
import torch
from torch import Tensor

from robotstack.core.messages import RobotstackError
from robotstack.data.episode import NO_FRAME, Episode
from robotstack.vision.frame_sample import SAME_VIEW, STEADY_SHARE, steady_share
from robotstack.vision.images import shrink, to_image
from robotstack.vision.registration import MAX_DISTANCE, MIN_MATCH, Registration, edge_field

Move = tuple[float, int | None, str]
"""The distance as a fraction of the image's longer side, the row, and words that follow "its camera NAME"."""

_REFERENCE_EPISODES, _REFERENCE_FRAMES = 15, 5
_LEAST_SIDE = 16  # pixels


def camera_moves(episodes: Sequence[Episode]) -> dict[str, list[Move]]:
    """Return each camera's move in each episode. One on an arm has no view of its own, and is left out."""
    moves = {}
    sample = [episodes[position] for position in _evenly_spaced(len(episodes), _REFERENCE_EPISODES)]
    for camera, size in episodes[0].image_sizes.items():
        if min(size) < _LEAST_SIDE:
            continue
        clips = [_images(episode, camera, _REFERENCE_FRAMES) for episode in sample]
        images = [torch.stack(list(clip.values())) for clip in clips if len(clip) > 1]
        if images and steady_share(images) >= STEADY_SHARE:
            # A median has neither the objects, which move, nor the view of a minority of the episodes.
            registration = Registration(edge_field(torch.cat(images)).median(0).values)
            found = [_move(registration, episode, camera) for episode in episodes]
            # Where the furniture stands elsewhere in each episode, no view is the usual one.
            if np.median([distance for distance, _, _ in found]) < SAME_VIEW:
                moves[camera] = found
    return moves


def _move(registration: Registration, episode: Episode, camera: str) -> Move:
    """Return the larger of the moves in the first and the last frame, since a bump may come between."""
    moves: list[Move] = [(0.0, None, "is where it usually is")]
    for row, image in _images(episode, camera, 2).items():
        found = registration.align(image)
        if found.match < MIN_MATCH:
            moves.append((MAX_DISTANCE, row, "shows another view than in most episodes, or is covered"))
        else:
            distance = float(found.distance)
            pixels = distance * max(episode.image_size(camera))
            moves.append((distance, row, f"is {pixels:.0f} pixels from where it is in most episodes"))
    return max(moves, key=lambda move: move[0])


def _images(episode: Episode, camera: str, count: int) -> dict[int, Tensor]:
    """Return evenly spaced frames by their row, at the registration's working size."""
    rows, images = np.flatnonzero(episode.frame_index(camera) != NO_FRAME), {}
    for row in rows[_evenly_spaced(len(rows), count)].tolist():
        with suppress(RobotstackError):  # a damaged frame is reported by whoever reads them all
            images[row] = shrink(to_image(episode.image(camera, row)))
    return images


def _evenly_spaced(total: int, count: int) -> np.ndarray:
    return np.linspace(0, total - 1, min(total, count)).round().astype(int)
