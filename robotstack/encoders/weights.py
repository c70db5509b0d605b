"""Reads files of weights without running anything in them."""

import pickle
import re
import zipfile
from collections.abc import Iterator, Mapping
from pathlib import Path
from typing import Any

import numpy as np
import safetensors.torch
import torch
from torch import Tensor

from robotstack.core.errors import RobotstackError
from robotstack.core.pickles import ALLOWED
from robotstack.encoders.torchscript import is_torchscript, read_torchscript

MAX_WEIGHT_BYTES = 16_000_000_000
_MAX_ENTRIES = 200_000  # of a file's nested dicts, which can share or contain one another
_ZIP, _PICKLE = b"PK\x03\x04", b"\x80"
_AGAIN = "Download or copy it again."


def read_torch_file(path: str | Path) -> object:
    """What `torch.save` wrote, on the CPU, if it is only tensors and plain data."""
    path = Path(path)
    start = _first_bytes(path)
    if not start.startswith((_ZIP, _PICKLE)):
        raise RobotstackError(f"{path} is not a file of PyTorch weights. Check the path.")
    # torch's reader wants each numpy dtype's own class listed as well as `numpy.dtype`.
    dtypes = [type(np.dtype(code)) for code in "?bBhHiIlLefd"]
    try:
        if start.startswith(_ZIP):
            with zipfile.ZipFile(path) as archive:
                _check_size(path, sum(member.file_size for member in archive.infolist()))
                if is_torchscript(archive):
                    return read_torchscript(archive)
        with torch.serialization.safe_globals([*((f, name) for name, f in ALLOWED.items()), *dtypes]):
            return torch.load(path, map_location="cpu", weights_only=True)
    except RobotstackError:
        raise
    except Exception as error:  # a damaged pickle can raise nearly anything
        named = re.search(r"GLOBAL (\S+)", str(error))
        if named and isinstance(error, pickle.UnpicklingError):
            raise RobotstackError(
                f"{path} was refused, and nothing in it was run: it names {named[1]}, which is not plain "
                "data. Where it was made, save only the tensors: torch.save(model.state_dict(), PATH)."
            ) from error
        raise RobotstackError(f"{path} is truncated or damaged. {_AGAIN}") from error


def read_tensors(path: Path) -> dict[str, Tensor]:
    """Every tensor of a safetensors or PyTorch file, by name; the keys of nested dicts are joined by dots."""
    if _first_bytes(path)[8:9] == b"{":  # safetensors: the header's length, then its JSON
        try:
            return safetensors.torch.load_file(path)
        except safetensors.SafetensorError as error:
            raise RobotstackError(f"{path} is truncated or damaged ({error}). {_AGAIN}") from error
    tensors = {}
    for count, (name, value) in enumerate(_entries(read_torch_file(path))):
        if count > _MAX_ENTRIES:
            raise RobotstackError(
                f"{path} has over {_MAX_ENTRIES} entries. Save only the model's state_dict()."
            )
        if isinstance(value, Tensor):
            tensors[name] = value
    return tensors


def _entries(content: Any, prefix: str = "", depth: int = 10) -> Iterator[tuple[str, Any]]:
    if isinstance(content, Mapping) and depth:
        for key, value in content.items():
            yield f"{prefix}{key}", value
            yield from _entries(value, f"{prefix}{key}.", depth - 1)


def _first_bytes(path: Path) -> bytes:
    try:
        with path.open("rb") as file:
            start = file.read(256)
    except OSError as error:
        raise RobotstackError(f"Cannot read {path}: {error.strerror}. Give a file of weights.") from error
    _check_size(path, path.stat().st_size)
    if not start:
        raise RobotstackError(f"{path} is empty. {_AGAIN}")
    if re.match(rb"(\xef\xbb\xbf)?\s*<(!doctype|html|head|\?xml)", start, re.IGNORECASE):
        raise RobotstackError(
            f"{path} is a web page (HTML), not weights. Open its link in a browser, and save the file itself."
        )
    if start.startswith(b"version https://git-lfs"):
        raise RobotstackError(f"{path} is a Git LFS pointer, not weights. Run `git lfs pull` in its folder.")
    return start


def _check_size(path: Path, size: int) -> None:
    if size > MAX_WEIGHT_BYTES:
        raise RobotstackError(
            f"{path} claims {size / 1e9:.0f} GB, over the limit of {MAX_WEIGHT_BYTES / 1e9:.0f} GB for "
            "weights. Check the path."
        )
