"""This module names the presets that were the defaults before `recommended` was, in every built-in method.

A run or a study that began then continues with them. One that began later is marked as such.
"""

from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

from robotstack.encoders.catalogue import CONVNET
from robotstack.policies.runs import read_run
from robotstack.training.config import STATE

MARK = "recommended_defaults"
"""The key in run.json, and the field in study.json."""


def began_before(run: str | Path | None) -> bool:
    """Tell whether this folder holds a run that began with the former defaults."""
    stored = read_run(Path(run).expanduser()) if run else {}
    return "config" in stored and not stored.get(MARK)


def former_preset(method: str, named: str | None, settings: Mapping[str, Any]) -> str | None:
    """Return the preset that `named` then stood for, where None asks for the default."""
    if method in ("act", "flow") and named in (None, "recommended"):
        return "small"
    if method in ("drqv2", "rot") and named == "recommended":
        return "unblurred" if method == "drqv2" else "unwarped"
    if named or method not in ("bc", "drqv2", "rot"):
        return named
    task, protocol, encoder = map(settings.get, ("robot", "protocol", "encoder"))
    if method == "bc" and isinstance(data := settings.get("data"), Sequence) and data:
        from robotstack.data.source import open_source

        if spec := open_source(str(data[0])).first().info.spec:
            task, protocol = task or spec.name, protocol or spec.protocol
    if method == "bc" and protocol == "burns":
        return "burns"
    if method == "drqv2" and encoder in (STATE, CONVNET):
        return "state" if encoder == STATE else "original"
    return "hu_kitchen" if method != "rot" and str(task).startswith("kitchen/") else "hu"
