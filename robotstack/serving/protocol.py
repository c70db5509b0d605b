"""This module holds the messages of openpi's WebSocket protocol, and our additions. It needs no torch."""

import os
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any, Literal

import numpy as np

from robotstack.core.config import from_plain, to_plain
from robotstack.core.messages import RobotstackError
from robotstack.policies.info import PolicyInfo
from robotstack.policies.runs import Checkpoint

FORMAT, FORMAT_VERSION = "robotstack.policy", 1
MAX_MESSAGE_BYTES = 32 * 2**20
DEFAULT_PORT = 8000
KEY_VARIABLE = "ROBOTSTACK_API_KEY"
KEY_FOR_VARIABLE = "ROBOTSTACK_API_KEY_FOR"
"""The addresses, with commas between them, to which a client may send that key."""
WATCH = "watch"
"""In a server's metadata, whether its policy can raise alarms. In a request, it asks for those alone."""
MONITOR = "monitor"
"""In a server's metadata, the file of its run's monitor. The client runs that, beside the robot."""
DEFAULT_PROMPT = "default_prompt"
"""In a server's metadata, the sentence for requests that have no `prompt`."""
_NUMERIC_KINDS = "biuf"  # booleans, integers and floats: nothing that could hold a Python object


@dataclass(frozen=True)
class PolicyCard:
    """A card identifies a policy to somebody who does not have its run."""

    method: str
    encoder: str | None
    finetuned: bool
    checkpoint: Literal["final", "best", "intermediate"]
    step: int
    fingerprint: str
    chunk: int


def describe(checkpoint: Checkpoint, chunk: int) -> dict[str, Any]:
    """Return a server's or an exported file's metadata: `PolicyInfo`'s fields, and the card as `policy`."""
    about, fingerprint = checkpoint.description, checkpoint.fingerprint()
    encoder, step = about.encoder.name if about.encoder else None, about.progress.step
    card = PolicyCard(about.method, encoder, about.finetuned, checkpoint.label, step, fingerprint, chunk)
    header = {"format": FORMAT, "format_version": FORMAT_VERSION}
    return header | {"policy": to_plain(card), "transforms": checkpoint.transforms} | to_plain(about.info)


def read_card(metadata: Mapping[str, Any], source: str) -> tuple[PolicyCard, PolicyInfo]:
    if metadata.get("format_version") != FORMAT_VERSION:
        raise RobotstackError(f"{source} runs another version of robotstack. Install the same at both ends.")
    info = {key: metadata[key] for key in PolicyInfo.__dataclass_fields__ if key in metadata}
    return from_plain(PolicyCard, metadata.get("policy"), source), from_plain(PolicyInfo, info, source)


def authorization() -> str | None:
    """Return the value of the Authorization header, if the environment holds a key."""
    key = os.environ.get(KEY_VARIABLE, "").strip()
    if not (key.isascii() and key.isprintable()):
        raise RobotstackError(f"{KEY_VARIABLE} holds unusual characters. Use letters, digits, - and _.")
    return f"Api-Key {key}" if key else None


def pack(message: Mapping[str, Any]) -> bytes:
    import msgpack

    return msgpack.packb(message, default=_pack_numpy)


def unpack(frame: str | bytes) -> dict[Any, Any]:
    """Raise ValueError for anything but a binary msgpack map whose arrays are numeric."""
    import msgpack

    try:
        message = msgpack.unpackb(frame, object_hook=_unpack_numpy)
    except (ValueError, TypeError, LookupError, OverflowError, SyntaxError, msgpack.UnpackException) as error:
        raise ValueError("it is not binary msgpack with numeric arrays") from error
    if not isinstance(message, dict):
        raise ValueError("it is not a map")
    return message


def _pack_numpy(value: Any) -> dict[bytes, Any]:
    if not (isinstance(value, np.ndarray) and value.dtype.kind in _NUMERIC_KINDS):
        raise TypeError(f"{value!r:.40} cannot be sent")
    return {b"__ndarray__": True, b"data": value.tobytes(), b"dtype": value.dtype.str, b"shape": value.shape}


def _unpack_numpy(fields: dict[Any, Any]) -> Any:
    if b"__npgeneric__" in fields:
        return fields[b"data"]
    if b"__ndarray__" not in fields:
        return fields
    dtype = np.dtype(fields[b"dtype"])
    if dtype.kind not in _NUMERIC_KINDS:
        raise ValueError(dtype)
    return np.frombuffer(fields[b"data"], dtype).reshape(fields[b"shape"]).copy()
