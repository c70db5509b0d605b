"""This module notices a camera that has been nudged, or has changed places with another."""

from collections.abc import Iterator, Mapping
from contextlib import closing
from dataclasses import dataclass
from itertools import combinations
from pathlib import Path

import numpy as np
from PIL import Image

from robotstack.calibration.checkup import follower_angles, is_blank
from robotstack.core.files import read_json, write_bytes, write_json
from robotstack.core.messages import RobotstackError
from robotstack.data.images import decode_png, encode_png
from robotstack.hardware.arm import at_rest
from robotstack.hardware.capture import Cameras
from robotstack.hardware.clock import rig_clock
from robotstack.hardware.config import RigConfig

Views = Mapping[str, np.ndarray]

_SMALL = (160, 120)  # width and height, at which views are compared
_MOVED = 0.015  # of the image's width or height
_ALIKE = 0.5  # a correlation
_LIKER = 0.1  # by which one correlation must pass another
_SAME_POSE = 0.01  # radians, which shift a wrist camera's image by less than counts as a move
_POSE_FILE = "pose.json"
_SOURCE = "when the rig was calibrated"


def store_views(rig_file: Path, views: Views, angles: np.ndarray) -> None:
    """Store the cameras' views beside the rig file, with the followers' angles (followers x 7, radians)."""
    write_json(_folder(rig_file) / _POSE_FILE, "view_pose", 1, {"angles": angles.tolist()})
    for name, image in views.items():
        write_bytes(_folder(rig_file) / f"{name}.png", encode_png(image))


@dataclass(frozen=True)
class ViewComparison:
    faults: list[str]
    """The faults that were found, each with its fix."""
    undecided: list[str]
    """Cameras whose views differ, perhaps only because the arms stand elsewhere."""
    parked: bool


def compare_views(path: Path, config: RigConfig) -> ViewComparison:
    """Compare today's views with the calibration's, in which the arms were at rest."""
    stored, then = _read_stored(_folder(path), config)
    if not stored:
        return ViewComparison([], [], parked=True)
    with closing(Cameras({name: config.cameras[name] for name in stored}, rig_clock(config))) as on:
        views = {name: frame.image for name, frame in on.latest(stored).items()}
    angles = follower_angles(config)
    unmoved = then is not None and then.shape == angles.shape and np.abs(angles - then).max() < _SAME_POSE
    parked = unmoved or all(map(at_rest, config.named("follower").values(), angles))
    pairs = list(_swapped_pairs(views, stored))
    faults = [
        f"Cameras {one} and {other} are swapped: each shows what the other did {_SOURCE}. "
        "Exchange their serials or devices in the rig file."
        for one, other in pairs
    ]
    undecided = []
    for name in (name for name in views if not any(name in pair for pair in pairs)):
        on_arm = "wrist" in name.lower() if (said := config.cameras[name].on_arm) is None else said
        for change in view_warnings({name: views[name]}, stored, _SOURCE):
            if unmoved or (parked and not on_arm):
                hint = "" if unmoved else " If it moves with an arm, give it on_arm = true in the rig file."
                fix = "Put it right, or keep its view with `robotstack rig calibrate`."
                faults.append(f"{change} {fix}{hint}")
            else:
                undecided.append(name)
    return ViewComparison(faults, undecided, bool(parked))


def view_warnings(now: Views, before: Views, source: str) -> Iterator[str]:
    """Yield a warning for each changed view. `source` says in words where the earlier views are from."""
    for name in (name for name in now if name in before):
        if is_blank(now[name]) and is_blank(before[name]):  # noise alone correlates with nothing
            continue
        matches = {other: _match(now[name], view) for other, view in before.items()}
        likeness, shift = matches[name]
        best = max(matches, key=lambda other: matches[other][0])
        if matches[best][0] > max(likeness + _LIKER, _ALIKE):
            yield f"Camera {name} shows what {best} did {source}. Are the two swapped in the rig file?"
        elif likeness < _ALIKE:
            yield f"Camera {name} shows something else than it did {source}. Has it been moved or covered?"
        elif np.abs(shift).max() > _MOVED:
            pixels = np.hypot(*(shift * now[name].shape[:2]))
            yield f"Camera {name} has moved: its image is {pixels:.0f} pixels from where it was {source}."


def _swapped_pairs(now: Views, before: Views) -> Iterator[tuple[str, str]]:
    """Yield cameras that each show more of the other's view than their own, which moved arms do not cause."""
    for pair in combinations((name for name in now if name in before), 2):
        likeness = np.array([[_match(now[one], before[other])[0] for other in pair] for one in pair])
        own, crossed = likeness.diagonal(), likeness[:, ::-1].diagonal()
        if (crossed > own).all() and (crossed - own).mean() > _LIKER and crossed.max() > _ALIKE:
            yield pair


def _folder(rig_file: Path) -> Path:
    return rig_file.expanduser().with_suffix(".views")


def _read_stored(folder: Path, config: RigConfig) -> tuple[Views, np.ndarray | None]:
    """Read the view of each camera that has one, and the followers' angles if they were stored too."""
    views, angles = {}, None
    try:
        for name, camera in config.cameras.items():
            if (file := folder / f"{name}.png").exists():
                views[name] = decode_png(file.read_bytes(), camera.size)
        if views and (file := folder / _POSE_FILE).exists():
            angles = np.array(read_json(file, "view_pose", 1)["angles"], float)
    except (KeyError, TypeError, ValueError) as error:
        raise RobotstackError(
            f"{file} is damaged, or does not fit its camera: {error}. Run `robotstack rig calibrate`."
        ) from error
    return views, angles


def _match(one: np.ndarray, other: np.ndarray) -> tuple[float, np.ndarray]:
    """Return the correlation once `other` is shifted onto `one`, and the shift as a fraction of each side."""
    first, second = (_grey(image) for image in (one, other))
    window = np.outer(np.hanning(_SMALL[1]), np.hanning(_SMALL[0]))
    cross = np.fft.rfft2(first * window) * np.fft.rfft2(second * window).conj()
    peaks = np.fft.irfft2(cross / (np.abs(cross) + 1e-9), first.shape)  # phase correlation, which edges lead
    size = np.array(first.shape)
    shift = (np.array(np.unravel_index(peaks.argmax(), first.shape)) + size // 2) % size - size // 2
    still, moved = (float((first * np.roll(second, by, (0, 1))).sum()) for by in ((0, 0), shift))
    # In a bare scene the peak follows an object that lies elsewhere, and the rest then fits worse.
    return (moved, shift / size) if moved > still else (still, np.zeros(2))


def _grey(image: np.ndarray) -> np.ndarray:
    """Return a small grey image with a mean of 0 and a norm of 1, so that brightness does not count."""
    grey = np.asarray(Image.fromarray(image).convert("L").resize(_SMALL, Image.Resampling.BOX), np.float64)
    centred = grey - grey.mean()
    return centred / (np.linalg.norm(centred) + 1e-9)
