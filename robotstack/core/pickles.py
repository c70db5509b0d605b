"""This module reads other tools' pickles through one allow-list, so that a file's code never runs."""

import argparse
import codecs
import collections
import io
import math
import pickle
import pickletools
from pathlib import Path
from typing import Any, ClassVar

import numpy as np
from numpy._core import multiarray, numeric

from robotstack.core.files import require_fetched
from robotstack.core.messages import RobotstackError

_NUMPY_BUILDERS = {
    "multiarray._reconstruct": multiarray._reconstruct,
    "multiarray.scalar": multiarray.scalar,
    "numeric._frombuffer": numeric._frombuffer,  # type: ignore[attr-defined]
}

ALLOWED: dict[str, Any] = {
    "_codecs.encode": codecs.encode,  # how protocol 2 spells bytes
    "argparse.Namespace": argparse.Namespace,
    "collections.OrderedDict": collections.OrderedDict,
    "numpy.dtype": np.dtype,
    "numpy.ndarray": np.ndarray,
    # numpy 2 renamed `core` to `_core`, and files name whichever wrote them.
    **{f"numpy.{core}.{name}": f for core in ("core", "_core") for name, f in _NUMPY_BUILDERS.items()},
}
"""Everything that a pickle may name, by its dotted name. All of it only builds data."""


def _empty_array(kind: object, shape: tuple[int, ...], dtype: Any) -> np.ndarray:
    # numpy writes an empty array and then fills it from the file's own bytes. A shape here would be
    # memory that the file claims without holding.
    if tuple(shape) != (0,):
        raise pickle.UnpicklingError(f"it claims an array of shape {shape} without its data")
    return np.empty(0, np.int8)


def _latin1_bytes(text: str, encoding: str) -> bytes:
    if encoding != "latin1":
        raise pickle.UnpicklingError(f"it asks for the codec {encoding!r}")
    return text.encode("latin1")


def _scalar(dtype: np.dtype, data: bytes) -> Any:
    return np.frombuffer(data, dtype, count=1)[0]


def _plain_dtype(code: str, *_: object) -> np.dtype:
    dtype = np.dtype(code, copy=True)
    if dtype.kind not in "biufcSUO":
        raise pickle.UnpicklingError(f"it holds an array of the type {code!r:.40}")
    return dtype


def _checked_state(target: Any, state: Any) -> Any:
    """numpy believes the state that it is given, and crashes on a false one."""
    if isinstance(target, np.dtype):
        return target.newbyteorder(state[1]).__reduce__()[2]  # only the byte order is the file's to say
    if isinstance(target, np.ndarray):
        *_, shape, dtype, _, data = state
        if dtype.hasobject and len(data) != math.prod(shape):
            raise pickle.UnpicklingError(f"it claims an array of shape {shape} without its data")
    elif not isinstance(target, argparse.Namespace | collections.OrderedDict):
        raise pickle.UnpicklingError(f"it tries to alter a {type(target).__name__}")
    return state


# Stand-ins for the builders that would allocate whatever size their arguments name.
_BOUNDED: dict[Any, Any] = {
    _NUMPY_BUILDERS["multiarray._reconstruct"]: _empty_array,
    _NUMPY_BUILDERS["multiarray.scalar"]: _scalar,
    codecs.encode: _latin1_bytes,
    np.dtype: _plain_dtype,
    np.ndarray: None,
}


class _Unpickler(pickle._Unpickler):  # the one written in Python, as only its opcodes can be replaced
    stack: list[Any]

    def _build(self) -> None:
        self.stack[-1] = _checked_state(*self.stack[-2:])
        pickle._Unpickler.dispatch[pickle.BUILD[0]](self)  # type: ignore[arg-type]

    dispatch: ClassVar[dict[int, Any]] = pickle._Unpickler.dispatch | {pickle.BUILD[0]: _build}

    def find_class(self, module: str, name: str) -> Any:
        if (module, name) == ("__builtin__", "bytes"):  # how protocol 2 spells an empty array's data
            return lambda: b""
        if f"{module}.{name}" not in ALLOWED:
            raise pickle.UnpicklingError(f"it names {module}.{name}, which is not plain data")
        builder = ALLOWED[f"{module}.{name}"]
        return _BOUNDED.get(builder, builder)


def read_pickle(path: Path, max_bytes: int) -> Any:
    """Read containers, numbers, strings and numpy arrays from a pickle of at most `max_bytes`."""
    require_fetched(path)
    try:
        if path.stat().st_size > max_bytes:
            raise RobotstackError(f"{path} is over the limit of {max_bytes / 1e6:.0f} MB. Check the path.")
        content = path.read_bytes()
    except OSError as error:
        raise RobotstackError(f"Cannot read {path}: {error.strerror}. Check the path.") from error
    try:
        # Walking the opcodes first finds sizes that the file does not hold, before any is allocated.
        for opcode, argument, _ in pickletools.genops(content):
            if opcode.name.endswith("PUT") and isinstance(argument, int) and argument > len(content):
                raise pickle.UnpicklingError(f"it claims to hold {argument} objects")
        return _Unpickler(io.BytesIO(content)).load()
    except Exception as error:  # a damaged pickle can raise nearly anything
        raise RobotstackError(
            f"{path} was refused, and nothing in it was run: {error}. "
            "Save it again with only numbers, lists, dicts and numpy arrays."
        ) from error
