"""Shows a folder of episodes: as one page of videos and plots, or in Rerun."""

from collections.abc import Sequence
from contextlib import closing
from pathlib import Path
from typing import Any

import numpy as np
from PIL import Image

from robotstack.core.errors import RobotstackError
from robotstack.core.progress import progress
from robotstack.core.robot import Observation
from robotstack.data.dataset import chosen_numbers, open_episode, require_episode_files
from robotstack.data.episode import Episode
from robotstack.data.formats.foreign import described, task_text
from robotstack.data.video import encode_video
from robotstack.datatools import quality
from robotstack.reporting.pages import data_uri, figure_uri, new_figure, write_page
from robotstack.runtime.live_view import LiveView

MAX_SHOWN = 200
_VIDEO_RATE, _VIDEO_HEIGHT = 10, 180  # Hz and pixels, at most
_PAGE_MARK = b'<meta name="generator" content="robotstack">'


def show_page(folder: str | Path, out: str | Path, episodes: Sequence[str] = ()) -> Path:
    """An unreadable episode is shown with its error. Returns the page's path."""
    files, page = _chosen(folder, episodes), Path(out).expanduser()
    if len(files) > MAX_SHOWN:
        raise RobotstackError(
            f"That is {len(files)} episodes, and a page shows {MAX_SHOWN}. Choose some with --episodes."
        )
    if page.exists():
        with page.open("rb") as file:
            if _PAGE_MARK not in file.read(1000):
                raise RobotstackError(f"{page} exists, and is not one of our pages. Choose another --out.")
    shown = []
    with progress("Drawing", len(files)) as advance:
        for path in files:
            try:
                shown.append({"name": path.name, "error": None} | _section(open_episode(path)))
            except RobotstackError as error:
                shown.append({"name": path.name, "error": str(error)})
            advance()
    write_page(page, "episodes.html", folder=files[0].resolve().parent.name, episodes=shown)
    return page


def show_in_rerun(folder: str | Path, target: str, episodes: Sequence[str] = ()) -> None:
    """One after another on one timeline. `target` is `window`, or an .rrd file to write."""
    opened = [open_episode(path) for path in _chosen(folder, episodes)]
    spec = described(opened[0]).spec
    assert spec
    with closing(LiveView(target, spec)) as view:
        for episode in opened:
            rows = zip(episode.qpos, episode.images_by_row(view.period), episode.applied_action, strict=True)
            for row, (qpos, frames, action) in enumerate(rows):
                view.show(row, Observation(qpos, frames), action)


def _chosen(folder: str | Path, episodes: Sequence[str]) -> list[Path]:
    files = require_episode_files(Path(folder).expanduser())
    return [files[number] for number in (chosen_numbers(episodes, files) if episodes else files)]


def _section(episode: Episode) -> dict[str, Any]:
    return {
        "episode": episode,
        "task": task_text(episode),
        "warnings": [message for _, message in quality.check_rows(episode)],
        "video": _video(episode),
        "plot": _plot(episode),
    }


def _video(episode: Episode) -> str | None:
    """The cameras side by side, at the episode's own speed."""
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


def _plot(episode: Episode) -> str:
    times, figure = episode.times, new_figure(9.5, 2.1)
    seconds = np.arange(len(episode)) / episode.rate_hz if times is None else times - times[0]
    panels = {"joints": episode.qpos, "actions": episode.applied_action}
    if times is not None:
        panels["ms between rows"] = np.diff(times, prepend=np.nan)[:, None] * 1e3
    panels = {title: values for title, values in panels.items() if values.size}
    for axes, (title, values) in zip(
        figure.subplots(1, len(panels), squeeze=False)[0], panels.items(), strict=True
    ):
        axes.plot(seconds, values, linewidth=0.9)
        axes.set_title(title, fontsize=10)
        axes.set_xlabel("seconds")
    if times is not None:
        axes.set_ylim(0, 1e3 * max(2 / episode.rate_hz, 1.1 * (episode.worst_gap or 0)))
    return figure_uri(figure)
