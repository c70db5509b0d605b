"""This module reads a task file, names it by its content, and finds it again by that name.

The name, such as `aloha/stack@3fa2c1d9`, stands for one definition for good. Episodes and runs hold that
definition in their spec, and other processes find it in the cache.
"""

import dataclasses
import json
import re
from contextlib import suppress
from functools import cache
from pathlib import Path
from typing import Any

from pydantic import TypeAdapter

from robotstack.core.config import differences, from_plain, merged, read_toml
from robotstack.core.files import cache_folder, write_text
from robotstack.core.messages import RobotstackError, unknown_name
from robotstack.core.registry import DEFINITIONS, TASKS
from robotstack.core.stamps import digest
from robotstack.sim.aloha.tasks import EMPTY_TABLE, distractors_around
from robotstack.sim.task import Task
from robotstack.sim.taskfile.assets import SUFFIXES, keep, kept_path
from robotstack.sim.taskfile.definition import Definition

_STORED_NAME = re.compile(r"aloha/(\w{1,60})@([0-9a-f]{8})", re.ASCII)
_FORMAT_VERSION = 1
_OWN_KEYS = {"base", "objects", "success", "stages", "sentence"}
_RIG_KEYS = {"arms", "driver"}
_TASK_LINE = re.compile(r"^(\[objects|(base|success|shape) *=)", re.MULTILINE)
_RIG_LINE = re.compile(r"^(\[arms|driver *=)", re.MULTILINE)  # these decide, since an arm has a `base` too


def is_task_file(robot: str | Path) -> bool:
    """Tell a task file from a rig file. One that is broken, or mistyped, is told by its lines."""
    path = Path(robot).expanduser()
    with suppress(OSError, ValueError):
        if path.is_file():
            with suppress(RobotstackError):
                if keys := read_toml(path).keys() & (_OWN_KEYS | _RIG_KEYS):
                    return not keys & _RIG_KEYS
            with path.open(errors="replace") as file:
                text = file.read(100_000)
            return bool(_TASK_LINE.search(text) and not _RIG_LINE.search(text))
    return False


def is_stored_name(robot: str | Path) -> bool:
    return bool(_STORED_NAME.fullmatch(str(robot)))


def load_task(file: str | Path) -> Task:
    path = Path(file).expanduser()
    values, sources = _read(path, ()), {}
    from_plain(Definition, values, path)
    for name, item in values.get("objects", {}).items():
        for kind in SUFFIXES.keys() & item.keys():
            try:
                item[kind], source = keep(Path(item[kind]), kind), item[kind]
            except RobotstackError as error:
                raise RobotstackError(f"{path}: objects.{name}: {error}") from error
            sources[item[kind]] = Path(source).name  # what is shared holds no path of this machine
    # Without defaults, so that neither a line that repeats one nor a later release's new key renames a task.
    plain = TypeAdapter(Definition).dump_python(
        from_plain(Definition, values, path), mode="json", exclude_defaults=True
    )
    name = f"aloha/{re.sub('[^A-Za-z0-9]', '_', path.stem)[:60]}@{_hash(plain)}"
    DEFINITIONS[name] = json.dumps({"format_version": _FORMAT_VERSION, "task": plain, "sources": sources})
    return stored_task(name)


def stored_task(name: str) -> Task:
    """Return the task of a name that `load_task` gave, in this process or another."""
    text = _stored_text(name)
    task = _task(name, text)
    if not (path := _cached(name)).exists():
        write_text(path, text)
    return task


def require_assets(task: Task) -> None:
    for kept, source in json.loads(_stored_text(task.name))["sources"].items():
        if not kept_path(kept).exists():
            raise RobotstackError(
                f"{task.name} needs {source!s:.80} as it once was, and the cache has no copy. "
                "Give any command --robot with a task file that has it, unchanged, and then repeat this one."
            )


def with_changes(message: str) -> str:
    """Return a message and, if it names two tasks from files, how those differ."""
    names = dict.fromkeys(found[0] for found in _STORED_NAME.finditer(message))
    with suppress(RobotstackError, ValueError, KeyError):
        first, second = (json.loads(_stored_text(name))["task"] for name in names)
        changes = "; ".join([*differences(first, second, sides=("in the first", "in the second"))][:4])
        return f"{message} Of these two tasks, {changes or 'only the name or the order differs'}."
    return message


def _read(path: Path, above: tuple[Path, ...]) -> dict[str, Any]:
    """Return a file's values over those of the file that is its base, with absolute paths."""
    if path.resolve() in above:
        raise RobotstackError(f"{path} builds on itself. Give it another base.")
    values = read_toml(path)
    objects = values.get("objects")
    for item in objects.values() if isinstance(objects, dict) else ():
        for kind in SUFFIXES.keys() & item.keys() if isinstance(item, dict) else ():
            item[kind] = str((path.parent / Path(str(item[kind])).expanduser()).resolve())
    if not str(values.get("base")).lower().endswith(".toml"):
        return values
    base = _read(path.parent / Path(values.pop("base")).expanduser(), (*above, path.resolve()))
    return merged(base, values)


def _hash(plain: Any) -> str:
    return digest(json.dumps(plain))[:8]  # as text, since the order of objects and of stages matters


def _cached(name: str) -> Path:
    return cache_folder("tasks") / f"{name.removeprefix('aloha/')}.json"


def _stored_text(name: str) -> str:
    if name not in DEFINITIONS:
        if not _cached(name).is_file():
            raise RobotstackError(
                f"{name} comes from a task file that is unknown here. Give --robot that file."
            )
        DEFINITIONS[name] = _cached(name).read_text()
    return DEFINITIONS[name]


@cache
def _task(name: str, text: str) -> Task:
    try:
        stored = json.loads(text)
        sound = stored["format_version"] == _FORMAT_VERSION and isinstance(stored["sources"], dict)
        sound = sound and name.endswith(f"@{_hash(stored['task'])}")
    except (ValueError, KeyError, TypeError):
        sound = False
    if not sound:
        raise RobotstackError(
            f"The stored definition of {name} is damaged, or of a later release. Give --robot its task file."
        )
    definition = from_plain(Definition, stored["task"], name)
    bases = [known for known, task in TASKS.items() if task.package == EMPTY_TABLE.package]
    if definition.base and definition.base not in bases:
        raise unknown_name("base", definition.base, [*bases, "FILE.toml"])
    base: Task = TASKS[definition.base] if definition.base else EMPTY_TABLE
    areas = [(each.x, each.y) for each in definition.objects.values() if each.x and each.y and not each.on]
    return dataclasses.replace(
        base,
        name=name,
        shifts={**base.shifts, **distractors_around(areas)} if areas else base.shifts,
        has_expert=base.has_expert and not definition.success,
        definition=definition,
    )
