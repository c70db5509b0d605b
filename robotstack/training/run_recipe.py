"""This module writes and reads recipe.toml, with which a run is trained again. It needs no torch."""

import re
from collections.abc import Iterator, Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

import tomlkit

from robotstack.core.config import Bounded, Count, from_plain, read_toml, to_plain
from robotstack.core.files import versions, write_text
from robotstack.core.messages import RobotstackError
from robotstack.core.paths import absolute_paths, relative_paths
from robotstack.policies import runs

RECIPE_FILE = "recipe.toml"
HARDEN = "harden"
"""In place of a method's name."""
_HEADING = """\
# `robotstack repeat THIS_FOLDER --out NEW_FOLDER` trains this run again. $HERE stands for this folder.
"""
_OF_THIS_MACHINE = ("out", "device", "compile", "track")  # and a tracker may upload
_PATHS = {  # where a setting may have one
    **dict.fromkeys(("data", "backgrounds"), r"(.+)"),
    **dict.fromkeys(("encoder", "text_encoder"), r"hf:(.+)"),
    "weights": r"(.+?)(#[\w.]*)?",
    "empty_scene": r"(?:[^=/]+=)?(.+)",
    "robot": r"(.+\.toml)",
}


@dataclass(frozen=True)
class Origin:
    """This is the checkpoint that a run started from, or hardened."""

    run: str
    step: int
    fingerprint: str
    recipe: dict[str, Any] | None = None
    """That run's own, unless it was imported."""


@dataclass(frozen=True)
class Record(Bounded):
    """This is the table `record`: what shaped the weights, beside the settings."""

    data: dict[str, Any] | None = None
    """The episodes' `data_identity`."""
    stops: tuple[Count, ...] = ()
    """The steps at which the run had ended before it was continued. A schedule follows the next end."""
    threads: Count | None = None
    """Rounding depends on them."""
    versions: dict[str, str] = field(default_factory=dict)
    origin: Origin | None = None


def read_recipe(path: Path) -> dict[str, Any]:
    return absolute_paths(read_toml(path), path.parent)


def split_recipe(recipe: Mapping[str, Any], source: object) -> tuple[dict[str, Any], Record | None]:
    """Return the settings, with None for those that `unset` lists, and the record of a run's own recipe."""
    settings = to_plain(recipe)
    record = from_plain(Record, settings.pop("record"), f"{source}, [record]") if "record" in recipe else None
    for name in from_plain(tuple[str, ...], settings.pop("unset", ()), f"{source}, unset"):
        *tables, key = name.split(".")
        table = settings
        for each in tables:
            if not isinstance(table := table.setdefault(each, {}), dict):
                raise RobotstackError(f"{source} unsets {name}, and {each} is no table. Correct that name.")
        table.setdefault(key, None)
    return settings, record


def recipe_of(run: Path) -> dict[str, Any] | None:
    """Return a run's recipe. That of an earlier release's training is worked out from its run.json."""
    if (run / RECIPE_FILE).is_file():
        return read_recipe(run / RECIPE_FILE)
    if "config" not in (stored := runs.read_run(run)) or not runs.checkpoint_steps(run):
        return None
    settings = stored["config"] | {"data": runs.data_folders(runs.find_checkpoint(run)) or None}
    record = Record(stored.get("data"), origin=_origin(stored.get("origin")))
    return _recipe(stored["method"], settings, record, Path(stored.get("typed_in", Path.cwd())))


def write_recipe(
    run: Path,
    method: str,
    settings: Mapping[str, Any],
    data: dict[str, Any] | None,
    origin: Mapping[str, Any] | None = None,
    stopped_at: int | None = None,
) -> None:
    """`origin` has an `Origin`'s first fields. `stopped_at` is the end from which a run is continued."""
    import torch

    earlier = Record()
    if (path := run / RECIPE_FILE).is_file() and runs.checkpoint_steps(run):
        earlier = split_recipe(read_recipe(path), path)[1] or earlier
    stops = tuple(sorted({*earlier.stops, *filter(None, [stopped_at])}))
    libraries = versions("torch", "timm", "numpy", "mujoco")
    record = Record(data, stops, torch.get_num_threads(), libraries, earlier.origin or _origin(origin))
    recipe = relative_paths(_recipe(method, settings, record, Path.cwd()), run)
    write_text(path, _HEADING + tomlkit.dumps(recipe))


def _origin(found: Mapping[str, Any] | None) -> Origin | None:
    if not found:
        return None
    recipe = None
    with suppress(RobotstackError):  # its checkpoint is all that the new run needs of it
        recipe = recipe_of(Path(found["run"]))
    return Origin(found["run"], found["step"], found["fingerprint"], recipe)


def _recipe(method: str, settings: Mapping[str, Any], record: Record, typed_in: Path) -> dict[str, Any]:
    kept = {name: value for name, value in to_plain(settings).items() if name not in _OF_THIS_MACHINE}
    kept |= {name: _located(kept[name], form, typed_in) for name, form in _PATHS.items() if name in kept}
    if record.origin and kept.get("init_from"):
        kept["init_from"] = f"{record.origin.run}@{record.origin.step}"
    if not kept.get("data"):
        kept.pop("data", None)
    return _without_none({"method": method, "unset": list(_unset(kept)), **kept, "record": to_plain(record)})


def _located(value: str | Sequence[str] | None, form: str, typed_in: Path) -> Any:
    """Make the first group of `form` an absolute path, if there is such a file."""
    if not isinstance(value, str):
        return value and [_located(each, form, typed_in) for each in value]
    if (found := re.fullmatch(form, value)) and (path := typed_in / Path(found[1]).expanduser()).exists():
        return f"{value[: found.start(1)]}{path}{value[found.end(1) :]}"
    return value


def _unset(settings: Mapping[str, Any]) -> Iterator[str]:
    """Yield the dotted names of the settings that are None, for which TOML has no word."""
    for name, value in settings.items():
        if isinstance(value, Mapping):
            yield from (f"{name}.{key}" for key in _unset(value))
        elif value is None:
            yield name


def _without_none(table: Any) -> Any:
    if not isinstance(table, Mapping):
        return table
    return {name: _without_none(value) for name, value in table.items() if value is not None}
