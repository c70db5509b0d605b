"""Keeps the import paths of earlier releases working, after their code has moved or been renamed."""

import pkgutil
import sys
from collections.abc import Sequence
from functools import partial
from importlib import import_module
from importlib.machinery import ModuleSpec, PathFinder, SourceFileLoader
from types import ModuleType
from typing import Any

# A module of an earlier release, and the modules that hold its names today.
MOVED = {
    "data.audit": "datatools.audit",
    "data.selection": "datatools.selection",
    "operation": "",
    "operation.conversion": "datatools.conversion",
    "operation.record": "runtime.record",
    "operation.rendering": "datatools.rendering",
    "operation.showing": "datatools.show",
}
# A name of an earlier release, and today's.
RENAMED: dict[str, str] = {}


def _look_up(module: str, name: str) -> Any:
    """What `from robotstack.MODULE import NAME` gave, where the module no longer defines it."""
    if renamed := RENAMED.get(f"{module}:{name}"):
        return pkgutil.resolve_name(f"robotstack.{renamed}")
    for home in () if name.startswith("__") else MOVED.get(module, "").split():
        if name in (names := vars(import_module(f"robotstack.{home}"))):
            return names[name]
    raise AttributeError(f"module 'robotstack.{module}' has no attribute {name!r}")


class _Loader(SourceFileLoader):
    """Runs the module's file, if it still has one, and gives the module its old names."""

    def exec_module(self, module: ModuleType) -> None:
        if self.path:
            super().exec_module(module)
        vars(module)["__getattr__"] = partial(_look_up, self.name.removeprefix("robotstack."))


class _Finder:
    def __init__(self) -> None:
        self._modules = {f"robotstack.{name.partition(':')[0]}" for name in [*MOVED, *RENAMED]}

    def find_spec(self, name: str, path: Sequence[str] | None, target: object = None) -> ModuleSpec | None:
        if name not in self._modules:
            return None
        spec = PathFinder.find_spec(name, path) or ModuleSpec(name, None, is_package=True)
        spec.loader = _Loader(name, spec.origin or "")
        return spec


def install() -> None:
    sys.meta_path.insert(0, _Finder())
