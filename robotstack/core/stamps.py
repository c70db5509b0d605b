"""A stamp stands for something outside the settings that shapes a result: a plug-in's code, or a file.

A job stores its stamps beside its settings. A result that has none, from an earlier release, takes on those
with which it is first continued.
"""

import ast
import hashlib
import json
import re
import sys
import sysconfig
from collections.abc import Iterable, Iterator, Mapping
from contextlib import suppress
from functools import lru_cache
from importlib.machinery import ModuleSpec, PathFinder
from importlib.util import find_spec
from pathlib import Path
from typing import Any

from robotstack.core.messages import RobotstackError
from robotstack.core.registry import ENCODERS, METHODS, ROBOTS, SHIFTS, TASKS, TRANSFORMS, Registry

Stamps = dict[str, str]
"""Each key says in words what its stamp stands for."""

_READ_FILES = 1000  # of a folder; the others count by name and size, since ImageNet has a million
_LAZY_NAME = re.compile(r"([A-Za-z_][\w.]*):[A-Za-z_][\w.]*")  # module:name, which registries import late


def digest(*inputs: Any) -> str:
    return hashlib.sha256(json.dumps(inputs, sort_keys=True, default=str).encode()).hexdigest()[:16]


def require_unchanged(folder: Path, stored: Mapping[str, str], present: Mapping[str, str]) -> Stamps:
    """Refuse to add to results that something else has shaped. Return the stamps to store from now on."""
    for name, stamp in present.items():
        if stored.get(name, stamp) != stamp:
            raise RobotstackError(
                f"{folder} was begun before {name} changed from {stored[name]:.80} to {stamp:.80}. "
                "Choose a new output folder, or undo that change to continue this one."
            )
    return {**stored, **present}


def policy_stamps(method: str | None, encoder: str | None, transforms: Iterable[str] = ()) -> Stamps:
    """Return the stamps of those of a policy's parts that come from plug-ins."""
    return _code(METHODS, [method]) | _code(ENCODERS, [encoder]) | _code(TRANSFORMS, transforms)


def scene_stamps(robot: str | None, shifts: Iterable[str] = ()) -> Stamps:
    """Return the stamps of a task or a robot, and of its shifts, where they come from plug-ins."""
    return _code(TASKS, [robot]) | _code(ROBOTS, [robot]) | _code(SHIFTS, shifts)


def file_stamps(name: str, path: str | Path | None) -> Stamps:
    """Return the stamp of a file's or a folder's content, or none if it is not there."""
    if path is None or not (root := Path(path).expanduser()).exists():
        return {}
    listed = sorted(root.rglob("[!.]*")) if root.is_dir() else [root]
    files = [file for file in listed if file.is_file()]
    sizes = [(str(file.relative_to(root)), file.stat().st_size) for file in files]
    return {name: digest(sizes, list(map(_content, files[:: len(files) // _READ_FILES + 1])))}


def code_stamp(modules: Iterable[str]) -> str:
    """Return a hash of these modules or .py files, and of the lab's own modules that they import.

    Comments and layout do not count, and nor do installed libraries. No module is imported for this.
    """
    modules = list(modules)
    queue = [(Path(name).resolve(), "") for name in modules if name.endswith(".py")]
    queue += [found for name in modules if not name.endswith(".py") for found in _source_files(name)]
    own_packages = {name.partition(".")[0] for name in modules}
    libraries = [Path(sysconfig.get_path(name)).resolve() for name in ("stdlib", "purelib", "platlib")]
    seen: dict[Path, str] = {}
    while queue:
        file, package = queue.pop()
        if file in seen or not file.is_file():
            continue
        seen[file], imported = _parsed(file.read_bytes(), package)
        for name in imported:
            queue += [
                (other, its_package)
                for other, its_package in _source_files(name)
                if name.partition(".")[0] in own_packages
                or not ("site-packages" in other.parts or any(map(other.is_relative_to, libraries)))
            ]
    return digest(sorted(seen.values()))


def loaded_code_stamp(modules: Iterable[str], plugin: str | None) -> str:
    """Return the `code_stamp` of a plug-in and of loaded modules, a script included, but for torch's."""
    loaded = (sys.modules.get(name) for name in modules if name.partition(".")[0] != "torch")
    return code_stamp(filter(None, [plugin, *(getattr(module, "__file__", None) for module in loaded)]))


def _code(registry: Registry[Any], names: Iterable[str | None]) -> Stamps:
    plugins = {name: registry.source_of(name) for name in names if name}
    return {
        f"the code of the {registry.kind} {name}": code_stamp([plugin])
        for name, plugin in plugins.items()
        if plugin
    }


def _content(file: Path) -> str:
    with file.open("rb") as stream:
        return hashlib.file_digest(stream, "sha256").hexdigest()


def _source_files(module: str) -> Iterator[tuple[Path, str]]:
    """Yield the file and the package of each module that importing this one would run."""
    top, *parts = module.split(".")
    if top == "robotstack" or top in sys.stdlib_module_names:
        return
    spec: ModuleSpec | None = None
    with suppress(ImportError, ValueError):  # a script has no spec
        spec = find_spec(top)
    name = top
    while spec:
        folders = spec.submodule_search_locations
        if spec.origin and spec.origin.endswith(".py"):
            yield Path(spec.origin).resolve(), name if folders else name.rpartition(".")[0]
        if not (parts and folders):
            return
        name, spec = f"{name}.{parts[0]}", PathFinder.find_spec(parts.pop(0), list(folders))


@lru_cache(maxsize=1024)
def _parsed(source: bytes, package: str) -> tuple[str, tuple[str, ...]]:
    """Return a hash of a module's code, and every name that it may import, inside functions too."""
    try:
        tree = ast.parse(source)
    except (SyntaxError, ValueError):  # in a module that nothing has imported yet
        return digest(source), ()
    names = []
    for node in ast.walk(tree):
        match node:
            case ast.Import():
                names += [alias.name for alias in node.names]
            case ast.ImportFrom():
                base = package.rsplit(".", node.level - 1)[0] if node.level else ""
                names += [".".join(filter(None, (base, node.module, alias.name))) for alias in node.names]
            case ast.Constant(value=str(text)) if lazy := _LAZY_NAME.fullmatch(text):
                names.append(lazy[1])
    return digest(ast.unparse(tree)), tuple(names)
