"""Helps a user choose a source's colour order and units, before converting it."""

from pathlib import Path

import numpy as np

from robotstack.core.errors import RobotstackError
from robotstack.core.files import write_bytes
from robotstack.data.formats.mapping import MappingLike
from robotstack.data.images import encode_png
from robotstack.data.source import open_source


def preview_source(
    source: str | Path,
    picture: str | Path,
    mapping: MappingLike = None,
) -> list[str]:
    """Draws each camera as RGB on the left and as BGR on the right. Returns lines on the numbers."""
    found, target = open_source(source, mapping, colours="rgb"), Path(picture).expanduser()
    if target.suffix.lower() != ".png" or target.resolve().is_relative_to(found.path.resolve()):
        raise RobotstackError(f"--preview is {picture}. Give a .png file outside the source.")
    episode = found.first()
    rate = "an unknown rate" if "rate" in found.unsettled else f"{episode.rate_hz:g} Hz"
    lines = [f"{found.format}, {found.count} episodes. The first has {len(episode)} rows at {rate}."]
    for kind, names, values in (
        ("joint", episode.joint_names, episode.qpos),
        ("action", episode.action_names, episode.action),
    ):
        lines += [
            f"{kind} {name}: {own.min():.3g} to {own.max():.3g}"
            for name, own in zip(names, values.T, strict=True)
        ]
    if episode.cameras:
        frames = [episode.image(name, int(episode.frame_rows[0])) for name in episode.cameras]
        width = max(frame.shape[1] for frame in frames)
        column = np.vstack([np.pad(frame, ((0, 0), (0, width - frame.shape[1]), (0, 0))) for frame in frames])
        write_bytes(target, encode_png(np.hstack([column, column[..., ::-1]])))
        lines.append(
            f"{target}: if the left half has the true colours, give --colours rgb; if the right, bgr."
        )
    return [*lines, *found.remarks()]
