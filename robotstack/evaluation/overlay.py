"""This module helps a person to put an object back, by laying the live view over a placement's photo."""

from functools import partial
from pathlib import Path

import numpy as np

from robotstack.core.files import write_bytes
from robotstack.core.messages import notify
from robotstack.data.images import decode_jpeg, encode_jpeg, jpeg_size
from robotstack.reporting.pages import write_page
from robotstack.runtime.session import Session

_PAGE, _PICTURE = "overlay.html", "overlay.jpg"


def await_placement(session: Session, folder: Path, camera: str | None, photo: Path, question: str) -> None:
    """Ask the question, and until it is answered keep a live page in `folder`. The photo need not exist."""
    before = read_photo(photo) if photo.exists() else None
    show = partial(_show, session, folder, camera, before)
    if camera:
        write_page(folder / _PAGE, "overlay.html", camera=camera, picture=_PICTURE)
        show()
    if before is not None:
        notify(f"Match it to its first set-up in {(folder / _PAGE).resolve()}.")
    with session.terminal.while_waiting(show):
        session.supervisor.confirm(question)


def read_photo(path: Path) -> np.ndarray:
    stored = path.read_bytes()
    return decode_jpeg(stored, jpeg_size(stored))


def _show(session: Session, folder: Path, camera: str | None, before: np.ndarray | None) -> None:
    if camera:
        now = session.robot.observe([camera]).images[camera]
        write_bytes(folder / _PICTURE, encode_jpeg(overlay(now if before is None else before, now), 85))


def overlay(before: np.ndarray, now: np.ndarray) -> np.ndarray:
    """Return an even blend, and beside it the frames' difference, which is black once they match."""
    if before.shape != now.shape:  # the camera's size has been changed since
        return now
    first = before.astype(np.int16)
    return np.hstack([(first + now) // 2, (2 * np.abs(first - now)).clip(max=255)]).astype(np.uint8)
