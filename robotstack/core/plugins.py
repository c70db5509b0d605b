"""This module loads plug-ins: modules and files that register robots, tasks, shifts, encoders, methods."""

import os
import sys
import traceback
from collections.abc import Callable
from functools import partial
from importlib import import_module, metadata
from importlib.util import find_spec, module_from_spec, spec_from_file_location
from pathlib import Path

from robotstack.core.messages import RobotstackError

VARIABLE = "ROBOTSTACK_PLUGINS"

_loaded: dict[str, bool] = {}
"""Each plug-in's module name or absolute path, and whether a child process has to be told of it."""
_loading: list[str] = []
_installed_are_loaded = False


def load_plugins() -> None:
    """Import the installed plug-ins, and those that $ROBOTSTACK_PLUGINS lists. Each is imported once."""
    global _installed_are_loaded
    if _loading:  # a plug-in is looking something up
        return
    if not _installed_are_loaded:
        for point in metadata.entry_points(group="robotstack.plugins"):
            _load(point.module, partial(_run_entry_point, point), listed=False)
        _installed_are_loaded = True
    for entry in filter(None, map(str.strip, os.environ.get(VARIABLE, "").split(os.pathsep))):
        if entry.endswith(".py") or os.sep in entry:
            path = Path(entry).expanduser().resolve()
            _load(str(path), partial(_import_file, path), listed=True)
        else:
            _load(entry, partial(import_module, entry), listed=True)


def registering_plugin() -> str | None:
    """Return the plug-in whose code is calling a `register_` function, or None for a script's code.

    A module that a script imports for its registrations counts as a plug-in too, so workers get it.
    """
    if _loading:
        return _loading[-1]
    for frame, _ in traceback.walk_stack(None):
        module = frame.f_globals.get("__name__", "__main__")
        if module.partition(".")[0] != "robotstack":
            if module == "__main__" or frame.f_code.co_name != "<module>":
                return None
            _loaded.setdefault(module, True)
            return module
    return None


def plugin_environment() -> dict[str, str]:
    """Return the variable with which another process, in any folder, loads the plug-ins that this one has."""
    load_plugins()
    return {VARIABLE: os.pathsep.join(plugin for plugin, listed in _loaded.items() if listed)}


def _load(plugin: str, run: Callable[[], object], listed: bool) -> None:
    if plugin in _loaded:
        return
    _loading.append(plugin)
    try:
        run()
    except RobotstackError as error:
        raise RobotstackError(f"The plug-in {plugin} cannot be loaded. {error}") from error
    except (Exception, SystemExit) as error:
        # A file that is missing or does not parse has no line at which it failed.
        lines = [frame for frame in traceback.extract_tb(error.__traceback__) if frame.name == "<module>"]
        place = f" ({lines[0].filename}, line {lines[0].lineno})" if lines else ""
        raise RobotstackError(
            f"The plug-in {plugin} cannot be loaded{place}: {type(error).__name__}: {error}. "
            f"Correct it, or {f'take it out of {VARIABLE}' if listed else 'uninstall it'}."
        ) from error
    finally:
        _loading.pop()
    _loaded[plugin] = listed


def _run_entry_point(point: metadata.EntryPoint) -> None:
    """An entry point names a module, or a function that does the registering."""
    target = point.load()
    if point.attr:
        target()


def _import_file(path: Path) -> None:
    """Import a file under its own name, so that workers can be sent its classes and tests can import it."""
    if not path.is_file():
        raise RobotstackError(f"There is no such file. Check the path in {VARIABLE}.")
    name = path.stem
    taken = sys.modules[name].__spec__ if name in sys.modules else find_spec(name.split(".")[0])
    if taken and taken.origin and Path(taken.origin).resolve() == path:
        import_module(name)
        return
    while taken or name in sys.modules:  # such as a plug-in in a file named select.py
        name, taken = f"{name.replace('.', '_')}_plugin", None
    spec = spec_from_file_location(name, path)
    if spec is None or spec.loader is None:
        raise RobotstackError("It is not a Python file. Give a file whose name ends in .py.")
    sys.modules[name] = module = module_from_spec(spec)
    try:
        spec.loader.exec_module(module)
    except BaseException:
        del sys.modules[name]
        raise
