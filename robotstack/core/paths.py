"""A file that is to be moved or shared gives its paths from its own folder, as in `$HERE/../data`."""

import os
import re
from collections.abc import Callable, Mapping
from pathlib import Path
from typing import Any

HERE = "$HERE"
# A path ends its text, and may follow a word, as in hf:/models/vit or top=/photos/empty.png.
_START = r"(?<![^\s:=])"
_ABSOLUTE = re.compile(_START + r"(/(?!dev/)[^/]+)/.*", re.DOTALL)
_RELATIVE = re.compile(_START + re.escape(HERE) + r"/(.*)", re.DOTALL)


def relative_paths(content: Any, folder: Path) -> Any:
    """Return plain data with each absolute path given from `folder`."""
    base = folder.resolve()
    # A last link stays, since its target, such as a blob in a cache, may have no useful name.
    return _with_paths(
        content, lambda path: f"{HERE}/{os.path.relpath(path.parent.resolve() / path.name, base)}"
    )


def absolute_paths(content: Any, folder: Path) -> Any:
    """Undo `relative_paths`, for a file that now lies in `folder`."""
    base = folder.resolve()
    return _with_texts(content, lambda text: _RELATIVE.sub(lambda at: os.path.normpath(base / at[1]), text))


def file_names(content: Any) -> Any:
    """Return plain data with each absolute path cut down to its last part, which no move changes."""
    return _with_paths(content, lambda path: path.name)


def _with_paths(content: Any, change: Callable[[Path], str]) -> Any:
    def changed(found: re.Match[str]) -> str:
        # Keys of HDF5 and topics of ROS look like paths, but begin with no folder of this machine.
        return change(Path(found[0])) if os.path.isdir(found[1]) else found[0]  # noqa: PTH112 (it never raises)

    return _with_texts(content, lambda text: _ABSOLUTE.sub(changed, text))


def _with_texts(content: Any, change: Callable[[str], str]) -> Any:
    if isinstance(content, Mapping):
        return {_with_texts(key, change): _with_texts(value, change) for key, value in content.items()}
    if isinstance(content, list | tuple):
        return [_with_texts(value, change) for value in content]
    return change(content) if isinstance(content, str) else content
