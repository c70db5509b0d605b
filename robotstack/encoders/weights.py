"""This module reads files of weights without running anything in them."""

import io
import pickle
import re
import warnings
import zipfile
import zlib
from collections import Counter, OrderedDict
from collections.abc import Iterable, Iterator, Mapping, Sequence
from contextlib import suppress
from pathlib import Path
from typing import Any

import numpy as np
import safetensors.torch
import torch
from torch import Tensor

from robotstack.core.files import require_fetched
from robotstack.core.messages import RobotstackError
from robotstack.core.pickles import ALLOWED, read_pickle

MAX_WEIGHT_BYTES = 16_000_000_000
_MAX_ENTRIES = 200_000  # of a file's nested dicts, which can share or contain one another
_ZIP, _PICKLE = b"PK\x03\x04", b"\x80"
_TORCH_MAGIC = (0x1950A86A20F9469CFC6C).to_bytes(10, "little")  # in the first pickle of torch's older format
_LONGEST_LIST = 2000  # a longer one is a log
_AGAIN = "Download or copy it again."
_RESAVE = "Where it was made, save only the tensors: torch.save(model.state_dict(), PATH)."


class _StandIn:
    def __init__(self, *arguments: object) -> None:
        pass

    def __setstate__(self, state: object) -> None:
        pass


# Training code saves its settings beside the weights. Stand-ins take them, so nothing is imported.
_STAND_INS = {
    r"(omegaconf|pathlib|datetime|typing)\..*": _StandIn,
    r"types\.SimpleNamespace|builtins\.(dict|list|int|float|str|bool)": _StandIn,
    r".*\.(AttributeDict|EasyDict|CfgNode)": OrderedDict,
    r"collections\.defaultdict": lambda *_: {},
}


def read_torch_file(path: str | Path) -> object:
    """Return what `torch.save` wrote, on the CPU, if it is only tensors and plain data."""
    path = Path(path).expanduser()
    start = _first_bytes(path)
    if not start.startswith((_ZIP, _PICKLE)):
        raise RobotstackError(f"{path} is not a file of PyTorch weights. Check the path.")
    if start.startswith(_PICKLE) and _TORCH_MAGIC not in start:
        return read_pickle(path, MAX_WEIGHT_BYTES)
    # torch's reader wants each numpy dtype's own class listed as well as `numpy.dtype`.
    allowed: list[Any] = [type(np.dtype(code)) for code in "?bBhHiIlLefdUS"]
    allowed += [(builder, name) for name, builder in ALLOWED.items()]
    try:
        if start.startswith(_ZIP):
            with zipfile.ZipFile(path) as archive:
                _check_size(path, sum(member.file_size for member in archive.infolist()))
                if any(name.endswith("/constants.pkl") for name in archive.namelist()):
                    return _TorchScriptReader(archive).load()
                if all(name.endswith(".npy") for name in archive.namelist()):
                    return dict(np.load(path, allow_pickle=False))
            for name in torch.serialization.get_unsafe_globals_in_checkpoint(path):
                allowed += [(kind, name) for names, kind in _STAND_INS.items() if re.fullmatch(names, name)]
        with torch.serialization.safe_globals(allowed), warnings.catch_warnings(action="ignore"):
            return torch.load(path, map_location="cpu", weights_only=True)
    except (RobotstackError, MemoryError):
        raise
    except Exception as error:  # a damaged pickle can raise nearly anything
        raise _unreadable(path, start, error) from error


def _unreadable(path: Path, start: bytes, error: Exception) -> RobotstackError:
    """Only a file that fails its own checksums, or that has none and ends early, is called damaged."""
    refused = isinstance(error, pickle.UnpicklingError)
    if refused and (named := re.search(r"GLOBAL (\S+)", str(error))):
        return RobotstackError(
            f"{path} was refused, and nothing in it was run: it names {named[1]}, which is not plain "
            f"data. {_RESAVE}"
        )
    members = None
    if start.startswith(_ZIP):
        unreadable = zipfile.BadZipFile, zlib.error, EOFError, OSError, RuntimeError, ValueError
        with suppress(*unreadable), zipfile.ZipFile(path) as archive:
            members = None if archive.testzip() else archive.namelist()
    if members and not any(name.endswith("data.pkl") for name in members):
        return RobotstackError(
            f"{path} is a zip archive of {', '.join(members[:4])}, not a file of PyTorch weights. "
            "Unpack it, and give the file of weights."
        )
    if members or (refused and start.startswith(_PICKLE) and start[1] > 2):
        return RobotstackError(
            f"{path} holds objects, or uses a pickle protocol, that PyTorch's safe loader does not read, "
            f"and nothing in it was run. {_RESAVE}"
        )
    return RobotstackError(f"{path} is truncated or damaged. {_AGAIN}")


def read_tensors(path: Path) -> dict[str, Tensor]:
    """Return every tensor of a safetensors or PyTorch file by name, with nested keys joined by dots."""
    if _first_bytes(path)[8:9] == b"{":  # safetensors: the header's length, then its JSON
        try:
            return safetensors.torch.load_file(path)
        except safetensors.SafetensorError as error:
            raise RobotstackError(f"{path} is truncated or damaged ({error}). {_AGAIN}") from error
    tensors = {}
    for count, (name, value) in enumerate(nested_entries(read_torch_file(path))):
        if count > _MAX_ENTRIES:
            raise RobotstackError(
                f"{path} has over {_MAX_ENTRIES} entries. Save only the model's state_dict()."
            )
        if isinstance(value, Tensor):
            tensors[name] = value
        elif isinstance(value, np.ndarray) and value.dtype.kind in "fi" and value.dtype.isnative:
            tensors[name] = torch.from_numpy(value.copy())
    return tensors


def nested_entries(content: Any, prefix: str = "", depth: int = 10) -> Iterator[tuple[str, Any]]:
    """Yield everything within nested dicts and lists, under its keys and indices joined by dots."""
    if isinstance(content, list | tuple) and len(content) <= _LONGEST_LIST:
        content = {index: item for index, item in enumerate(content) if isinstance(item, Mapping | Tensor)}
    if isinstance(content, Mapping) and depth:
        for key, value in content.items():
            yield f"{prefix}{key}", value
            yield from nested_entries(value, f"{prefix}{key}.", depth - 1)


def same_tensors(first: Mapping[str, Tensor], second: Mapping[str, Tensor]) -> bool:
    return first.keys() == second.keys() and all(torch.equal(first[name], second[name]) for name in first)


def some(names: Sequence[str], count: int = 1) -> str:
    """Return the first few names and the number of the rest, for a message."""
    return ", ".join(names[:count]) + (f" and {len(names) - count} more" if len(names) > count else "")


def describe_tensors(tensors: Mapping[str, Tensor], count: int = 4) -> str:
    """Return the first few names with their shapes and types, for a message."""
    described = [f"{name} {tuple(tensor.shape)} {tensor.dtype}" for name, tensor in tensors.items()]
    return some(described, count).replace(") torch.", ") ") or "no tensors"


def outline(names: Iterable[str], prefix: str = "") -> str:
    """Name these tensors for a message, grouped by the part at which they branch off from `prefix`."""
    groups: Counter[str] = Counter()
    for name in names:
        parts, depth = name.split("."), 1
        while depth < len(parts) and prefix.startswith(".".join(parts[:depth]) + "."):
            depth += 1
        groups[".".join(parts[:depth])] += 1
    return some([name if n == 1 else f"{name} ({n} tensors)" for name, n in groups.most_common()], 12)


def _first_bytes(path: Path) -> bytes:
    require_fetched(path)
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


class _ScriptModule(dict):
    def __setstate__(self, attributes: dict[str, Any]) -> None:
        self.update(attributes)


_TORCHSCRIPT_BUILDERS = {
    "torch.FloatStorage": torch.float32,
    "torch.HalfStorage": torch.float16,
    "torch.BFloat16Storage": torch.bfloat16,
    "torch.LongStorage": torch.int64,
    "collections.OrderedDict": OrderedDict,
    "torch._utils._rebuild_tensor_v2": lambda data, at, shape, steps, *_: data.as_strided(shape, steps, at),
    "torch.jit._pickle.build_intlist": list,
    "torch.jit._pickle.restore_type_tag": lambda value, _: value,
}


class _TorchScriptReader(pickle.Unpickler):
    """OpenAI's CLIP is TorchScript, whose code `torch.jit.load` would compile. Here it becomes dicts."""

    def __init__(self, archive: zipfile.ZipFile) -> None:
        self._archive, self._folder = archive, archive.namelist()[0].split("/")[0]
        self._storages: dict[str, Tensor] = {}
        super().__init__(io.BytesIO(archive.read(f"{self._folder}/data.pkl")))

    def find_class(self, module: str, name: str) -> Any:
        if module.split(".")[0] == "__torch__":
            return _ScriptModule
        if f"{module}.{name}" not in _TORCHSCRIPT_BUILDERS:
            raise pickle.UnpicklingError(f"Unsupported GLOBAL {module}.{name}")  # as torch.load words it
        return _TORCHSCRIPT_BUILDERS[f"{module}.{name}"]

    def persistent_load(self, identity: Any) -> Tensor:
        _, dtype, key, *_ = identity
        if key not in self._storages:
            content = bytearray(self._archive.read(f"{self._folder}/data/{key}"))
            self._storages[key] = torch.frombuffer(content, dtype=dtype)
        return self._storages[key]
