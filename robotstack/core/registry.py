"""These registries name the robots, tasks, shifts, encoders, transforms and methods, plug-ins' included."""

import pkgutil
from collections.abc import Iterator, Mapping
from pathlib import Path
from typing import Any, TypeVar

from robotstack.core.messages import RobotstackError, unknown_name
from robotstack.core.plugins import VARIABLE, load_plugins, registering_plugin

Entry = TypeVar("Entry")


class Registry(Mapping[str, Entry]):
    """A registry fills itself on first use. Entries name heavy code as text, so a listing imports none."""

    def __init__(self, kind: str, built_ins: str | None = None) -> None:
        """`built_ins` is `module:function`, which registers the package's own entries."""
        self.kind, self._built_ins = kind, built_ins
        self._entries: dict[str, Entry] = {}
        self._plugins: dict[str, str | None] = {}
        self._adding_built_ins = False

    def add(self, name: str, entry: Entry) -> None:
        self._add_built_ins()
        if not isinstance(name, str) or name.split() != [name] or name.startswith("-"):
            raise RobotstackError(
                f"{name!r} cannot name a {self.kind}. Give one word, such as my_{self.kind}."
            )
        if name in self._entries:
            owner = self._plugins[name]
            raise RobotstackError(
                f"The {self.kind} name {name!r} is taken{f' by {owner}' if owner else ''}. Choose another."
            )
        self._entries[name] = entry
        self._plugins[name] = None if self._adding_built_ins else registering_plugin()

    def find(self, name: str, plugin: str | None = None) -> Entry:
        """Return the entry, or raise a clear error. `plugin` is what a stored file says that it came from."""
        if name in self:
            return self[name]
        if plugin:
            raise RobotstackError(
                f"The {self.kind} {name!r} comes from the plug-in {plugin}, which is not loaded. "
                f"Install it, or list it in {VARIABLE}."
            )
        raise unknown_name(self.kind, name, self)

    def plugin_of(self, name: str) -> str | None:
        """Return the name of the plug-in that added this entry, to store for `find`'s message."""
        plugin = self.source_of(name)
        return plugin and Path(plugin).name

    def source_of(self, name: str) -> str | None:
        """Return the module, or the absolute path of the file, of the plug-in that added this entry."""
        return self._plugins[name] if name in self else None

    def __getitem__(self, name: str) -> Entry:
        return self._filled()[name]

    def __iter__(self) -> Iterator[str]:
        return iter(self._filled())

    def __len__(self) -> int:
        return len(self._filled())

    def _filled(self) -> dict[str, Entry]:
        self._add_built_ins()
        if not self._adding_built_ins:
            load_plugins()
        return self._entries

    def _add_built_ins(self) -> None:
        if self._built_ins and not self._adding_built_ins:
            self._adding_built_ins = True
            try:
                pkgutil.resolve_name(self._built_ins)()
            finally:
                self._built_ins, self._adding_built_ins = None, False


# The entries' types belong to higher layers, whose `register_` functions check them.
ROBOTS: Registry[Any] = Registry("robot", "robotstack.robots:register_built_in_robots")
TASKS: Registry[Any] = Registry("task", "robotstack.sim.catalogue:register_built_in_tasks")
DEFINITIONS: dict[str, str] = {}
"""The JSON of each task from a file that this process has met, by the task's name."""
SHIFTS: Registry[Any] = Registry("shift", "robotstack.sim.catalogue:register_built_in_shifts")
ENCODERS: Registry[Any] = Registry("encoder", "robotstack.encoders.catalogue:register_built_in_encoders")
TEXT_ENCODERS: Registry[Any] = Registry("text encoder")
TRANSFORMS: Registry[Any] = Registry(
    "transform", "robotstack.policies.transform_catalogue:register_built_in_transforms"
)
METHODS: Registry[Any] = Registry("method", "robotstack.methods:register_built_in_methods")
