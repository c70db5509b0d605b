"""This module reads what a run's folder says of its training: settings, log and latest predictions."""

from collections.abc import Iterator, Mapping
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

import numpy as np

from robotstack.core.config import from_plain
from robotstack.core.files import read_json, read_jsonl, write_json
from robotstack.core.messages import RobotstackError
from robotstack.policies import runs

PREDICTIONS_FILE = "predictions.json"
FORMAT_VERSION = 1


@dataclass(frozen=True)
class Stretch:
    rows: list[int]
    actions: list[Any]
    """For each action, its value on each row, in robot units."""


@dataclass(frozen=True)
class HeldOutActions:
    """This is the content of predictions.json. Rows count on through the held-out episodes that it covers."""

    step: int
    names: list[str]
    demonstrated: list[Stretch]
    """The demonstrated actions of each episode."""
    predicted: list[Stretch]
    """Whole chunks, which do not overlap."""

    def __post_init__(self) -> None:
        for stretch in (*self.demonstrated, *self.predicted):
            values = np.array(stretch.actions)
            if values.shape != (len(self.names), len(stretch.rows)) or values.dtype.kind not in "fi":
                raise RobotstackError("its actions do not match their rows and names. Delete it.")


@dataclass(frozen=True)
class RunHistory:
    folder: Path
    rows: list[dict[str, Any]]
    settings: dict[str, Any] = field(default_factory=dict)
    """The settings by dotted name, such as `model.width`."""
    progress: runs.Progress | None = None
    """The last checkpoint's progress, if there is one."""
    held_out: object = None
    """A value that is equal for runs that hold out the same episodes."""
    actions: HeldOutActions | None = None
    checkpoint: str | None = None
    """What followed the `@` in its address. The log then ends at that checkpoint."""

    @property
    def step(self) -> int:
        return self.rows[-1]["step"] if self.rows else 0

    def series(self, name: str) -> tuple[list[int], list[float]]:
        """Return the steps at which this measure was logged, and its values."""
        rows = [row for row in self.rows if _is_number(row.get(name))]
        return [row["step"] for row in rows], [row[name] for row in rows]

    def latest(self, name: str) -> Any:
        return next((row[name] for row in reversed(self.rows) if row.get(name) is not None), None)

    def measures(self) -> list[str]:
        found = (name for row in self.rows for name, value in row.items() if _is_number(value))
        return [name for name in dict.fromkeys(found) if name != "step"]


def is_run(address: str | Path) -> bool:
    return (runs.split_address(address)[0] / runs.RUN_FILE).is_file()


def read_history(address: str | Path) -> RunHistory:
    """`address` is a run's folder, or `RUN@best` and the like. The run may be training meanwhile."""
    folder, checkpoint = runs.split_address(address)
    if not is_run(address):
        raise RobotstackError(f"{folder} is not a run. Give the folder that `robotstack train` wrote.")
    stored = read_json(folder / runs.RUN_FILE, "run", runs.FORMAT_VERSION)
    rows = read_jsonl(log := folder / runs.METRICS_FILE)
    if not all(isinstance(row, dict) and _is_number(row.get("step")) for row in rows):
        raise RobotstackError(f"{log} has a row with no step. Restore it, or delete it.")
    description = actions = None
    if (path := folder / PREDICTIONS_FILE).exists():
        actions = from_plain(HeldOutActions, read_json(path, "predictions", FORMAT_VERSION), path)
    if checkpoint:
        description = runs.find_checkpoint(address).description
        rows = [row for row in rows if row["step"] <= description.progress.step]
        actions = actions if actions and actions.step == description.progress.step else None
    elif steps := runs.checkpoint_steps(folder):
        description = runs.read_description(runs.checkpoint_folder(folder, steps[-1]))
    settings, progress = _settings(stored, description), description.progress if description else None
    keys = sorted(episode["key"] for episode in (stored.get("split") or {}).get("held_out", ()))
    held_out = keys or [stored.get("data"), settings.get("validation")]
    return RunHistory(folder, rows, settings, progress, held_out, actions, checkpoint)


def write_actions(folder: Path, actions: HeldOutActions) -> None:
    stretches = {name: list(map(vars, getattr(actions, name))) for name in ("demonstrated", "predicted")}
    write_json(folder / PREDICTIONS_FILE, "predictions", FORMAT_VERSION, vars(actions) | stretches)


def flattened(values: Mapping[str, Any], separator: str = ".") -> Iterator[tuple[str, Any]]:
    for name, value in values.items():
        if isinstance(value, Mapping):
            yield from ((f"{name}{separator}{key}", inner) for key, inner in flattened(value, separator))
        else:
            yield name, value


def _settings(stored: dict[str, Any], description: runs.Description | None) -> dict[str, Any]:
    """An imported or a hardened run has no config, and is described by what it was made from."""
    settings: dict[str, Any] = {"method": description.method} if description else {}
    if "config" in stored:
        settings = {"method": stored.get("method"), **stored["config"], "data_used": stored.get("data") or {}}
        settings.pop("out", None)
    else:
        settings |= {name: value for name, value in stored.items() if name != "stamps"}
        settings |= {"model": description.model} if description else {}
    return dict(flattened(settings | {"precision": description.info.precision if description else {}}))


def _is_number(value: object) -> bool:
    return isinstance(value, int | float) and not isinstance(value, bool)
