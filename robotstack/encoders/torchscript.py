"""Reads the tensors of a TorchScript archive, the form in which OpenAI publishes CLIP.

`torch.jit.load` would compile the archive's code. Here its modules become plain dicts instead.
"""

import collections
import io
import pickle
import zipfile
from typing import Any

import torch
from torch import Tensor

_DTYPES = {
    "torch.FloatStorage": torch.float32,
    "torch.HalfStorage": torch.float16,
    "torch.BFloat16Storage": torch.bfloat16,
    "torch.LongStorage": torch.int64,
}


class _Module(dict):
    def __setstate__(self, attributes: dict[str, Any]) -> None:
        self.update(attributes)


def _tensor(
    storage: Tensor, offset: int, shape: tuple[int, ...], strides: tuple[int, ...], *_: Any
) -> Tensor:
    return storage.as_strided(shape, strides, offset)


_BUILDERS = {
    **_DTYPES,
    "collections.OrderedDict": collections.OrderedDict,
    "torch._utils._rebuild_tensor_v2": _tensor,
    "torch.jit._pickle.build_intlist": list,
    "torch.jit._pickle.restore_type_tag": lambda value, _: value,
}


class _Unpickler(pickle.Unpickler):
    def __init__(self, archive: zipfile.ZipFile) -> None:
        self._archive, self._folder = archive, archive.namelist()[0].split("/")[0]
        self._storages: dict[str, Tensor] = {}
        super().__init__(io.BytesIO(archive.read(f"{self._folder}/data.pkl")))

    def find_class(self, module: str, name: str) -> Any:
        if module.split(".")[0] == "__torch__":
            return _Module
        if f"{module}.{name}" not in _BUILDERS:
            raise pickle.UnpicklingError(f"Unsupported GLOBAL {module}.{name}")  # as torch.load words it
        return _BUILDERS[f"{module}.{name}"]

    def persistent_load(self, identity: Any) -> Tensor:
        _, dtype, key, *_ = identity
        if key not in self._storages:
            content = bytearray(self._archive.read(f"{self._folder}/data/{key}"))
            self._storages[key] = torch.frombuffer(content, dtype=dtype)
        return self._storages[key]


def is_torchscript(archive: zipfile.ZipFile) -> bool:
    return any(name.endswith("/constants.pkl") for name in archive.namelist())


def read_torchscript(archive: zipfile.ZipFile) -> object:
    """The root module's attributes, as nested dicts."""
    return _Unpickler(archive).load()
