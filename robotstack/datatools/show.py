"""This module shows a folder of episodes: as one page of videos and plots, or in Rerun."""

import io
import os
import shutil
import tempfile
from collections.abc import Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack, closing, contextmanager
from pathlib import Path
from typing import Any, BinaryIO

import numpy as np
from PIL import Image

from robotstack.core.files import atomic_path
from robotstack.core.messages import RobotstackError, progress, warn
from robotstack.data.agreement import minority
from robotstack.data.episode import Episode, spec_of, task_text
from robotstack.data.formats.mapping import MappingLike
from robotstack.data.formats.raw import failed_write_reported
from robotstack.data.source import open_source
from robotstack.data.video import encode_video
from robotstack.datatools.audit import check_rows
from robotstack.datatools.ranking import Outlier, rank_episodes, unusual
from robotstack.reporting.pages import data_uri, figure_uri, new_figure, require_own_page, write_page
from robotstack.runtime.live_view import LiveView

MAX_SHOWN = 200
_VIDEO_RATE, _VIDEO_HEIGHT = 10, 180  # Hz and pixels, at most
_COLOURS = [f"tab:{name}" for name in ("blue", "orange", "green", "red", "purple", "brown", "pink")]
_MAX_LEGEND = 21  # lines that can be told apart
_LEGEND: dict[str, Any] = {"ncols": 3, "fontsize": 7, "frameon": False, "labelspacing": 0.2}


def show_page(
    folder: str | Path,
    out: str | Path | None = None,
    episodes: Sequence[str] = (),
    *,
    mapping: MappingLike = None,
) -> Path:
    """Write one page with each episode's video, joints and timing, or with its error if it is unreadable.

    Args:
        folder: A folder of episodes or a file of them, ours or another tool's.
        out: The page to write. By default, the folder's name with .html, beside it.
        episodes: Numbers from the files' names, or else positions, as in `0 4 7-9`. By default all are
            shown, and those that are unlike the rest come first.
    """
    source = open_source(folder, mapping)
    page = Path(out or f"{source.path.resolve()}.html").expanduser()
    names = source.numbered(episodes).values()
    if len(names) > MAX_SHOWN:
        raise RobotstackError(
            f"That is {len(names)} episodes, and a page shows {MAX_SHOWN}. Choose some with --episodes."
        )
    require_own_page(page)
    opened, _ = source.open_all(episodes)
    outliers, shown = {} if episodes else _outliers(opened), []
    with progress("Drawing", len(names)) as advance:
        for name in dict.fromkeys([*outliers, *names]):
            section = {"name": name, "error": None, "oddity": outliers.get(name)}
            try:
                shown.append(section | _section(source.openers[name](), outliers.get(name)))
            except RobotstackError as error:
                shown.append(section | {"error": str(error)})
                warn(str(error))
            advance()
    source.report()
    with failed_write_reported(page, "or choose another file"):
        title = source.path.resolve().name
        write_page(page, "episodes.html", folder=title, episodes=shown, notes=source.remarks())
    return page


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


def _outliers(episodes: dict[str, Episode]) -> dict[str, Outlier]:
    """Return the unusual episodes, in the order of `data check`."""
    misfits = minority([episode.signature for episode in episodes.values()])
    alike = {name: episode for place, (name, episode) in enumerate(episodes.items()) if place not in misfits}
    return {outlier.file: outlier for outlier in unusual(rank_episodes(alike))}


def _section(episode: Episode, outlier: Outlier | None) -> dict[str, Any]:
    return {
        "episode": episode,
        "task": task_text(episode),
        "warnings": [message for _, message in check_rows(episode)],
        "video": _video(episode),
        "plot": _plot(episode, outlier.row if outlier else None),
    }


def _video(episode: Episode) -> str | None:
    """Return a video of the cameras side by side, at the episode's own speed."""
    rows = episode.frame_rows
    if not (episode.cameras and len(rows)):
        return None
    gap = np.median(np.diff(rows)) if len(rows) > 1 else 1
    stride = max(1, round(episode.rate_hz / gap / _VIDEO_RATE))

    def view(camera: str, row: int) -> np.ndarray:
        image = Image.fromarray(episode.image(camera, row))
        return np.array(image.resize((max(2, image.width * _VIDEO_HEIGHT // image.height), _VIDEO_HEIGHT)))

    frames = (np.hstack([view(camera, int(row)) for camera in episode.cameras]) for row in rows[::stride])
    return data_uri(encode_video(frames, episode.rate_hz / gap / stride), "video/mp4")


def _plot(episode: Episode, marked_row: int | None) -> str:
    times, figure = episode.times, new_figure(9.5, 2.9)
    seconds = np.arange(len(episode)) / episode.rate_hz if times is None else times - times[0]
    panels = {"joints": (episode.qpos, episode.joint_names)}
    panels["actions"] = (episode.applied_action, episode.action_names)
    if times is not None:
        panels["ms between rows"] = (np.diff(times, prepend=np.nan)[:, None] * 1e3, ())
    panels = {title: panel for title, panel in panels.items() if panel[0].size}
    row_of_axes = figure.subplots(1, len(panels), squeeze=False)[0]
    for axes, (title, (values, names)) in zip(row_of_axes, panels.items(), strict=True):
        # With seven colours, the same joint of a second arm has the same colour, dashed.
        axes.set_prop_cycle(color=_COLOURS * 3, linestyle=np.repeat(["-", "--", ":"], 7))
        lines = axes.plot(seconds, values, linewidth=0.9)
        marks: dict[str, Any] = {}
        if (operator := episode.intervention) is not None:
            marks["operator acts"] = axes.fill_between(
                seconds, 0, 1, where=operator, transform=axes.get_xaxis_transform(), color="0.88", zorder=0
            )
        if marked_row is not None:
            marks["unlike the rest"] = axes.axvline(seconds[marked_row], color="black", linestyle="-.")
        axes.set_title(title, fontsize=10)
        axes.set_xlabel("seconds")
        repeated = title == "actions" and names == episode.joint_names
        if 0 < len(names) <= _MAX_LEGEND and not repeated:
            corner: Any = "outside lower left" if title == "joints" else "outside lower right"
            legend = figure.legend(lines, names, loc=corner, **_LEGEND)
            for text in legend.get_texts():
                text.set_parse_math(False)
    if marks:
        axes.legend(marks.values(), marks, fontsize=7, loc="upper right")
    if times is not None:
        axes.set_ylim(0, 1e3 * max(2 / episode.rate_hz, 1.1 * (episode.worst_gap or 0)))
    return figure_uri(figure)
