"""This module shows a folder of episodes: as one page of videos and plots, or in Rerun."""

import base64
import hashlib
import io
import os
import shutil
import tempfile
from collections import defaultdict
from collections.abc import Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack, closing, contextmanager
from pathlib import Path
from typing import Any, BinaryIO

import numpy as np
from PIL import Image

from robotstack.core.files import atomic_path
from robotstack.core.messages import RobotstackError, progress, warn
from robotstack.data.consistency import cure
from robotstack.data.episode import Episode, spec_of, task_text
from robotstack.data.formats.mapping import MappingLike
from robotstack.data.formats.raw import failed_write_reported
from robotstack.data.images import encode_jpeg
from robotstack.data.motion import unit_sizes
from robotstack.data.source import Source, open_source
from robotstack.data.tracking import paired_joints
from robotstack.data.video import encode_video
from robotstack.datatools.audit import Audit, FolderAudit
from robotstack.datatools.ranking import unusual
from robotstack.reporting.pages import data_uri, require_own_page, write_page
from robotstack.runtime.live_view import LiveView

MAX_VIDEOS = 200
_VIDEO_RATE, _VIDEO_HEIGHT, _POSTER_HEIGHT = 10, 180, 96  # Hz and pixels, at most
_POINTS_IN_ALL, _POINTS = 100_000, (60, 600)  # of one joint's curves together, and of each
_LEVELS = 65_535
_LEAST_RANGE = 0.2  # of a plot, in radians, so that the tremor of a joint at rest looks as small as it is


def show_page(
    folder: str | Path,
    out: str | Path | None = None,
    episodes: Sequence[str] = (),
    *,
    mapping: MappingLike = None,
) -> Path:
    """Write one page on which to see all episodes at a glance, watch each, and mark those to drop.

    Args:
        folder: A folder of episodes or a file of them, ours or another tool's.
        out: The page to write. By default, the folder's name with .html, beside it.
        episodes: Numbers from the files' names, or else positions, as in `0 4 7-9`. By default all are
            shown, and those that are unlike the rest come first.
    """
    source = open_source(Path(folder).expanduser().absolute(), mapping)  # its command is run from anywhere
    page = Path(out or f"{source.path.resolve()}.html").expanduser()
    numbers = {name: number for number, name in source.numbered(episodes).items()}
    require_own_page(page)
    source.first()  # which explains a layout that is not known
    audit = FolderAudit(source, episodes, frames=False, cameras=True).result
    remarks, rows = _remarks(audit), {outlier.file: outlier.row for outlier in unusual(audit.ranking)}
    errors = {each.file: each.message for each in audit.errors if each.kind == "unreadable"}
    points = int(np.clip(_POINTS_IN_ALL // len(numbers), *_POINTS))
    shown: list[dict[str, Any]] = []
    with progress("Drawing", len(numbers)) as advance:
        for name in dict.fromkeys([*([] if episodes else [*errors, *rows]), *numbers]):
            section = {"name": name, "number": numbers[name], "remarks": remarks[name], "error": None}
            try:
                episode = source.openers[name]()
                section |= _section(episode, points, rows.get(name), filmed=len(shown) < MAX_VIDEOS)
            except RobotstackError as error:
                section["error"] = str(error)
                warn(str(error))
            shown.append(section)
            advance()
    source.report()
    findings = [
        (each, [numbers[name] for name in each.episodes])
        for each in audit.findings
        if each.file not in numbers
    ]
    with failed_write_reported(page, "or choose another file"):
        write_page(
            page,
            "episodes.html",
            folder=source.path.resolve().name,
            episodes=shown,
            findings=findings,
            notes=audit.notes,
            max_videos=MAX_VIDEOS,
            command=cure(source, "select", "kept", "--drop"),
            key=_marks_key(source, audit),
        )
    return page


def _remarks(audit: Audit) -> dict[str, list[tuple[str, str]]]:
    """Return each episode's findings, as a word for the overview and a sentence."""
    remarks = defaultdict(list)
    for outlier in unusual(audit.ranking):
        remarks[outlier.file].append((outlier.kind, f"Unlike the rest: {outlier.reason}."))
    for each in audit.findings:
        if each.kind not in ("outlier", "unreadable"):
            sentence = each.message.removeprefix(f"{each.file}: ")
            remarks[each.file].append((each.kind.replace("_", " "), sentence[0].upper() + sentence[1:]))
        for name in each.episodes:
            remarks[name].append((each.kind, ""))  # the overview has the sentence
    return remarks


def _marks_key(source: Source, audit: Audit) -> str:
    """Return the key under which a browser keeps the marks. They must not outlast the episodes."""
    content = ascii([source.path, [(episode.file, episode.rows) for episode in audit.episodes]])
    return hashlib.sha256(content.encode()).hexdigest()


def show_in_rerun(
    folder: str | Path, target: str, episodes: Sequence[str] = (), *, mapping: MappingLike = None
) -> None:
    """Show the episodes one after another on one timeline. `target` is `window`, or an .rrd file to write."""
    source = open_source(folder, mapping)
    by_name, errors = source.open_all(episodes)
    if not (opened := list(by_name.values())):
        raise next(iter(errors.values()))
    for error in errors.values():
        warn(f"Left out: {error}")
    source.report()
    with ExitStack() as stack:
        if target.endswith(".rrd"):
            target = str(stack.enter_context(_piped_to(Path(target).expanduser())))
        view = stack.enter_context(closing(LiveView(target, spec_of(opened[0]))))
        for episode in opened:
            actions = episode.applied_action
            for row, seen in enumerate(episode.observations(view.period)):
                view.show(row, seen, actions[row])


@contextmanager
def _piped_to(path: Path) -> Iterator[Path]:
    """Rerun hangs when a write fails. So it writes into a pipe, and we write the file."""

    def copy(reader: BinaryIO) -> None:
        try:
            with partial.open("wb") as file:
                shutil.copyfileobj(reader, file)
        finally:
            while reader.read(io.DEFAULT_BUFFER_SIZE):
                pass

    with failed_write_reported(path, "or choose another file"), tempfile.TemporaryDirectory() as scratch:
        path.parent.mkdir(parents=True, exist_ok=True)
        os.mkfifo(pipe := Path(scratch, "view.rrd"))
        # While we hold the pipe open too, opening it does not wait, and the reader sees no end.
        held = pipe.open("r+b", buffering=0)
        with pipe.open("rb") as reader, atomic_path(path) as partial, ThreadPoolExecutor(1) as pool:
            copied = pool.submit(copy, reader)
            with held:
                yield pipe
            copied.result()


def _section(episode: Episode, points: int, marked_row: int | None, filmed: bool) -> dict[str, Any]:
    """Return what the template shows of an episode. episodes.js draws its `plots`."""
    rows, operator = episode.frame_rows if episode.cameras else np.empty(0, int), episode.intervention
    gap = np.median(np.diff(rows)) if len(rows) > 1 else 1
    stride = max(1, round(episode.rate_hz / gap / _VIDEO_RATE))
    video, poster, frame_rate = None, None, episode.rate_hz / gap / stride
    if len(rows):
        middle = _view(episode, episode.cameras[0], int(rows[len(rows) // 2]), _POSTER_HEIGHT)
        poster = data_uri(encode_jpeg(middle, 70), "image/jpeg")
    if len(rows := rows[::stride] if filmed else rows[:0]):
        views = (
            [_view(episode, camera, int(row), _VIDEO_HEIGHT) for camera in episode.cameras] for row in rows
        )
        video = data_uri(encode_video(map(np.hstack, views), frame_rate), "video/mp4")
    changes = np.flatnonzero(np.diff([] if operator is None else operator, prepend=False, append=False))
    return {
        "task": task_text(episode),
        "success": episode.info.success,
        "cameras": episode.cameras,
        "measured_rate_hz": episode.measured_rate_hz,
        "worst_gap": episode.worst_gap,
        "video": video,
        "poster": poster,
        "plots": {
            "rows": len(episode),
            "rate": episode.rate_hz,
            "frameRows": rows.tolist(),
            "frameRate": frame_rate,
            "markedRow": marked_row,
            "operator": changes.reshape(-1, 2).tolist(),
            "panels": [_panel(name, curves, points) for name, curves in _curves(episode)],
        },
    }


def _view(episode: Episode, camera: str, row: int, height: int) -> np.ndarray:
    image = Image.fromarray(episode.image(camera, row))
    return np.array(image.resize((max(2, image.width * height // image.height), height)))


def _curves(episode: Episode) -> Iterator[tuple[str, dict[str, np.ndarray]]]:
    """Yield each plot's name and curves. A joint shares its plot with its target."""
    qpos, action = episode.qpos.T, episode.applied_action.T
    targets = {joint: column for column, joint in paired_joints(episode).items() if episode.absolute_actions}
    for joint, name in enumerate(episode.joint_names):
        yield name, {"joint": qpos[joint]} | ({"action": action[targets[joint]]} if joint in targets else {})
    for column, name in enumerate(episode.action_names):
        if column not in targets.values():
            yield f"{name} (action)", {"action": action[column]}
    if (times := episode.times) is not None and len(times) > 1:
        yield "ms between rows", {"joint": np.pad(np.diff(times), (1, 0), "edge") * 1e3}


def _panel(name: str, curves: dict[str, np.ndarray], points: int) -> dict[str, Any]:
    """Each curve becomes base64 of 16-bit levels from `low` to `high`, evenly spaced over the rows."""
    values = np.array(list(curves.values()))
    margin = max(_LEAST_RANGE * unit_sizes(values.reshape(-1, 1), [name])[0] - np.ptp(values), 0) / 2
    low, high = float(values.min() - margin), float(values.max() + margin)
    if values.shape[1] > points:  # each stretch keeps the extreme that stands out more, so spikes stay
        starts = np.linspace(0, values.shape[1], points, endpoint=False).astype(int)
        least, most, total = (each.reduceat(values, starts, 1) for each in (np.minimum, np.maximum, np.add))
        values = np.where(least + most > 2 * total / np.diff(starts, append=values.shape[1]), most, least)
    levels = np.rint((values - low) / (high - low) * _LEVELS).astype("<u2")
    encoded = {
        kind: base64.b64encode(own.tobytes()).decode() for kind, own in zip(curves, levels, strict=True)
    }
    return {"name": name, "low": low, "high": high, "curves": encoded}
