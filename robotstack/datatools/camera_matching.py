"""This module gives a simulated task the view of a real camera, and writes a page on which to check it."""

import os
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import TYPE_CHECKING, Any, cast

import numpy as np
import tomlkit
from PIL import Image, ImageOps
from scipy.ndimage import binary_erosion

from robotstack.core.aloha import joint_names
from robotstack.core.files import write_text
from robotstack.core.messages import RobotstackError, progress, unknown_name
from robotstack.data.dataset import Dataset, open_dataset
from robotstack.data.episode import seen_rows
from robotstack.data.formats.mapping import MappingLike
from robotstack.data.images import encode_jpeg
from robotstack.reporting.pages import data_uri, require_own_page, write_page
from robotstack.robots import make_robot
from robotstack.sim.catalogue import find_task
from robotstack.sim.opengl import load_mujoco
from robotstack.sim.options import MAX_IMAGE_SIDE, MIN_IMAGE_SIDE
from robotstack.sim.taskfile.loading import is_task_file

if TYPE_CHECKING:
    from robotstack.sim.aloha.robot import AlohaRobot

MIN_AGREEMENT = 0.15
"""Frames with other frames' joints score about 0.05."""
MAX_MISS = 0.03
"""By how much clicked points may miss, as a share of the frame's width."""
_FRAMES, _FEWEST_FRAMES, _SHOWN, _EPISODES = 24, 8, 4, 20
_OTHER_POSE = 0.15  # radians between two poses that count as different
_FEWEST_POINTS, _CORNERS = 6, 8  # landmarks; the corners come first
_PHOTOS = (".jpg", ".jpeg", ".png")
_GUIDE_SIZE = (480, 640)
_PAGE_SIDE = 640  # pixels, of the longer side of a frame


@dataclass(frozen=True)
class CameraMatch:
    task_file: Path
    page: Path
    camera: str
    values: dict[str, Any]
    """The camera's table in the task file."""
    verdict: str

    def __str__(self) -> str:
        table = tomlkit.dumps({"cameras": {self.camera: self.values}})
        return f"{self.verdict}\n{self.task_file} now has:\n{table}"


def match_camera(
    source: str | Path,
    robot: str | Path,
    out: str | Path,
    *,
    camera: str | None = None,
    points: Sequence[float] = (),
    mapping: MappingLike = None,
) -> CameraMatch:
    """Find a fixed camera's pose and field of view from how the arms move in its frames.

    Args:
        source: An ALOHA's episodes. Or a photo from the camera with the arms at the start pose, and --points.
        robot: A task file, or a simulated ALOHA's task.
        out: A task file that builds on it. In one that exists, only the camera and the image size change.
        camera: Its name in the episodes, which the task takes too. By default, the first that is on no wrist.
        points: Match landmarks instead: a number, a column and a row for each. The page collects them.
    """
    source, out = Path(source).expanduser(), Path(out).expanduser()
    page, document = out.with_suffix(".html"), _document(robot, out)
    require_own_page(page)
    if find_task(robot).suite != "aloha":
        raise RobotstackError(f"{robot} is no simulated ALOHA. Give a task file, or an aloha/ task.")
    load_mujoco()
    from robotstack.sim.taskfile import camera_fit

    if photo := source.suffix.lower() in _PHOTOS:
        camera, frames, poses = camera or "top", [_read_photo(source)], None
    else:
        camera, frames, poses = _varied_frames(open_dataset(source, mapping=mapping), camera)
    size = frames[0].shape[:2]
    with (
        make_robot(robot, image_size=_shown_size(size)) as opened,
        make_robot(robot, image_size=_GUIDE_SIZE) as other,
    ):
        twin, guide = cast("AlohaRobot", opened), cast("AlohaRobot", other)
        for each in (twin, guide):
            each.reset(0)
        poses = twin.observe().qpos[None] if poses is None else poses
        landmarks = camera_fit.landmarks(twin, poses[:_SHOWN])
        found, good = None, False
        if points:
            numbers, pixels = _checked_points(points, len(landmarks), size)
            found, miss = camera_fit.fit_to_points(np.array([landmarks[n][1] for n in numbers]), pixels, size)
            good, verdict = miss <= MAX_MISS * size[1], f"The camera misses the points by {miss:.1f} pixels."
        elif len(frames) >= _FEWEST_FRAMES:
            arms = camera_fit.arm_points(twin, poses, camera_fit.POINTS)
            with progress("Matching", camera_fit.ROUNDS) as advance:
                found, agreement = camera_fit.fit_to_motion(frames, arms, advance)
            good = agreement >= MIN_AGREEMENT
            verdict = f"The arms explain {agreement:.0%} of what changes in the frames of {camera}."
        else:
            verdict = "A photo shows no motion." if photo else "The arms hardly move in these episodes."
        shown = []
        for index, (frame, pose) in enumerate(zip(frames[:_SHOWN], poses, strict=False)):
            real = np.array(Image.fromarray(frame).resize(_shown_size(size)[::-1]))
            images = {"real": real, "guide": camera_fit.GUIDE.render(guide, pose)}
            if found:
                images["simulated"], arms = found.render(twin, pose), twin.segment("top") == 1
                images["outlined"] = real.copy()
                images["outlined"][arms & ~binary_erosion(arms, border_value=1)] = (0, 255, 80)
            marks = [
                (number, *np.divide(camera_fit.GUIDE.project(place, _GUIDE_SIZE), _GUIDE_SIZE[::-1]))
                for number, (own, place) in enumerate(landmarks, 1)
                if own == index
            ]
            uris = {name: data_uri(encode_jpeg(image, 90), "image/jpeg") for name, image in images.items()}
            shown.append(uris | {"marks": marks})
    write_page(page, "camera.html", camera=camera, verdict=verdict, good=good, frames=shown, size=size)
    if not (good and found):
        raise RobotstackError(
            f"{verdict} So the camera was not found, and {out} is not written. Click the landmarks in "
            f"{page.resolve()}, and repeat the command with the --points that it gives."
        )
    document["image_size"] = list(size if max(size) <= MAX_IMAGE_SIDE else _shown_size(size))
    values = found.table()
    document.setdefault("cameras", tomlkit.table(is_super_table=True)).setdefault(camera, {}).update(values)
    write_text(out, tomlkit.dumps(document))
    return CameraMatch(out, page, camera, values, verdict)


def _document(robot: str | Path, out: Path) -> tomlkit.TOMLDocument:
    """Return what `out` holds already, or a task file that only names its base."""
    if out.suffix.lower() != ".toml" or (out.exists() and not is_task_file(out)):
        raise RobotstackError(f"{out} is no task file. Give --out a task file, or a new name with .toml.")
    if out.exists():
        find_task(out)  # which explains a broken one
        return tomlkit.parse(out.read_text(encoding="utf-8-sig"))
    base = os.path.relpath(Path(robot).expanduser(), out.parent) if is_task_file(robot) else str(robot)
    return tomlkit.document().add("base", base)  # type: ignore[return-value]


def _read_photo(path: Path) -> np.ndarray:
    try:
        with Image.open(path) as photo:
            return np.array(ImageOps.exif_transpose(photo).convert("RGB"))
    except (OSError, Image.DecompressionBombError) as error:
        raise RobotstackError(f"{path} cannot be read ({error}). Give a JPEG or a PNG.") from error


def _varied_frames(dataset: Dataset, camera: str | None) -> tuple[str, list[np.ndarray], np.ndarray]:
    """Return the camera's name, frames in which the arms' poses differ most, and those poses."""
    fixed = [name for name in dataset.cameras if "wrist" not in name]
    camera = camera or next(iter(fixed), "top")
    if camera not in fixed:
        raise RobotstackError(f"{dataset.path}: {unknown_name('fixed camera', camera, fixed)}")
    if len(dataset.joint_names) != len(joint_names()):
        raise RobotstackError(
            f"{dataset.path} has {len(dataset.joint_names)} joints, not the 14 of an ALOHA's two arms. "
            "Give such episodes, or a photo with the arms at the start pose."
        )
    places, poses = [], []
    for episode in list(dataset)[-_EPISODES:]:  # the latest, in case the camera has been moved
        qpos, rows = episode.qpos, seen_rows(episode, [camera])
        own, times, captured = qpos[rows], episode.times, episode.frame_times(camera)
        if times is not None and captured is not None:  # a frame is older than its row
            own = np.column_stack([np.interp(captured[rows], times, joint) for joint in qpos.T])
        # Slow moments, since a camera's own delay is unknown, and it blurs what moves.
        speeds = np.abs(np.diff(qpos, axis=0, append=qpos[-1:]))[rows].max(1, initial=0)
        slow = speeds <= np.percentile(speeds, 75) if len(rows) > _FRAMES else np.ones(len(rows), bool)
        places += [(episode, int(row)) for row in rows[slow]]
        poses += list(own[slow])
    angles = np.array(poses).reshape(-1, 2, 7)[..., :5].reshape(-1, 10)  # those that move a silhouette
    chosen, gaps = [0], np.linalg.norm(angles - angles[0], axis=1)
    while len(chosen) < _FRAMES and gaps.max() > _OTHER_POSE:
        chosen.append(int(gaps.argmax()))
        gaps = np.minimum(gaps, np.linalg.norm(angles - angles[chosen[-1]], axis=1))
    return camera, [places[at][0].image(camera, places[at][1]) for at in chosen], np.array(poses)[chosen]


def _checked_points(
    points: Sequence[float], count: int, size: Sequence[int]
) -> tuple[np.ndarray, np.ndarray]:
    """Return the landmarks' positions in their list, and their columns and rows."""
    table = np.reshape(points[: len(points) // 3 * 3], (-1, 3))
    numbers, pixels = table[:, 0], table[:, 1:]
    known = np.isin(numbers, range(1, count + 1)).all() and len({*numbers}) == len(numbers)
    if len(points) % 3 or not known or not ((pixels >= 0) & (pixels <= size[::-1])).all():
        raise RobotstackError(
            f"--points takes a landmark's number, from 1 to {count}, and then its column and row in the "
            f"{size[1]} x {size[0]} frame, once for each landmark. Copy them from the page."
        )
    # Points in one plane leave the field of view open.
    if len(numbers) < _FEWEST_POINTS or (numbers > _CORNERS).sum() < 2:
        raise RobotstackError(f"Give --points at least {_FEWEST_POINTS} landmarks, with two finger tips.")
    return numbers.astype(int) - 1, pixels


def _shown_size(size: Sequence[int]) -> tuple[int, int]:
    height, width = (max(round(side * _PAGE_SIDE / max(size)), MIN_IMAGE_SIDE) for side in size)
    return height, width
