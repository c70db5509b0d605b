"""This module finds a foreign checkpoint's files, and reads the statistics and settings in them."""

import json
import re
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

import numpy as np

from robotstack.core.errors import RobotstackError
from robotstack.core.files import visible_entries
from robotstack.core.pickles import read_pickle
from robotstack.core.progress import warn
from robotstack.encoders.config import IMAGENET_MEAN, IMAGENET_STD, Preprocessing
from robotstack.encoders.weights import nested_entries, read_tensors

Entries = dict[str, Any]
"""A file's content, with the keys of nested dicts joined by dots."""

_MAX_BYTES = 50_000_000
_USUAL_HEADS = 8
_USUAL_WEIGHTS = ("policy_best.ckpt", "model.safetensors", "pretrained_model/model.safetensors")
_WEIGHTS_FILE = re.compile(r".*\.(ckpt|pt|pth|safetensors)")
_STATISTICS_FILE = re.compile(
    r".*(stats|statistics|_normalizer_processor).*\.(pkl|json|npz|pt|pth|safetensors)"
)
_STATISTICS = {"qpos": "qpos|state|states|proprio", "action": "action|actions"}
_IMAGE_STATISTIC = r"observation[._]image.*[._]"
# Settings that change what the network computes and leave no trace in its tensors, with their usual values.
_FIXED_SETTINGS = {
    "pre_norm": False,
    "dilation": False,
    "replace_final_stride_with_dilation": False,
    "feedforward_activation": "relu",
    "normalization_mapping.VISUAL": "MEAN_STD",
    "normalization_mapping.STATE": "MEAN_STD",
    "normalization_mapping.ACTION": "MEAN_STD",
}


def checkpoint_file(source: Path) -> Path:
    if not source.exists():
        raise RobotstackError(f"{source} does not exist. Give a checkpoint, or the folder that holds it.")
    for path in (source, *(source / name for name in _USUAL_WEIGHTS)):
        if path.is_file():
            return path
    others = [
        path
        for path in visible_entries(source)
        if _WEIGHTS_FILE.fullmatch(path.name) and not _STATISTICS_FILE.fullmatch(path.name)
    ]
    if len(others) == 1:
        return others[0]
    fix = f"Give one of its files, such as {others[-1]}" if others else "Give the checkpoint's folder"
    raise RobotstackError(f"There is no policy_best.ckpt in {source}. {fix}.")


def statistics_file(checkpoint: Path) -> Path | None:
    """Return the file beside the checkpoint, or None, in which case the checkpoint may hold them itself."""
    found = [path for path in visible_entries(checkpoint.parent) if _STATISTICS_FILE.fullmatch(path.name)]
    if (usual := checkpoint.with_name("dataset_stats.pkl")) in found:
        return usual
    if len(found) > 1:
        choices = " or ".join(f"--stats {str(path)!r}" for path in found)
        raise RobotstackError(
            f"{checkpoint.parent} has several files of statistics. Choose one with {choices}."
        )
    return found[0] if found else None


def read_entries(path: Path) -> Entries:
    if path.suffix == ".pkl":
        return dict(nested_entries(read_pickle(path, _MAX_BYTES)))
    if path.suffix != ".json":
        return read_tensors(path)
    if path.stat().st_size > _MAX_BYTES:
        raise RobotstackError(f"{path} is over the limit of {_MAX_BYTES / 1e6:.0f} MB. Check the path.")
    try:
        return dict(nested_entries(json.loads(path.read_text(encoding="utf-8-sig"))))
    except (ValueError, RecursionError) as error:
        raise RobotstackError(f"{path} is not valid JSON ({error}). Restore it from a copy.") from error


def vector_statistics(entries: Entries, sizes: Mapping[str, int], path: Path) -> dict[str, np.ndarray]:
    """Find `qpos_mean`, `qpos_std`, `action_mean` and `action_std` under any of their usual names."""
    statistics = {}
    for vector, size in sizes.items():
        for moment in ("mean", "std"):
            name = f"{vector}_{moment}"
            found = _arrays(entries, rf"({_STATISTICS[vector]})[._]{moment}", size, path)
            if not found:
                held = [
                    key for key in entries if re.search("mean|std|min|max", key) and "running_" not in key
                ]
                raise RobotstackError(
                    f"{path} lacks {name}; the statistics that it holds are {', '.join(held[:8]) or 'none'}. "
                    "Put back the checkpoint's own dataset_stats.pkl, or give it with --stats."
                )
            statistics[name] = _agreed(
                found, path, "Save the right ones alone, and give that file with --stats."
            )
    return statistics


def joint_extremes(entries: Entries, size: int, path: Path) -> np.ndarray:
    """Return the least and the greatest readings as rows. Only LeRobot's newer files have any."""
    found = _arrays(entries, r"observation\.state\.(min|max)", size, path)
    return np.array(list(found.values()), np.float64).reshape(-1, size)


def image_preprocessing(entries: Entries, path: Path) -> Preprocessing:
    """LeRobot stores each camera's mean and standard deviation. The original's code uses ImageNet's."""
    moments: list[Any] = []
    for moment, usual in ("mean", IMAGENET_MEAN), ("std", IMAGENET_STD):
        found = _arrays(entries, _IMAGE_STATISTIC + moment, 3, path) or {moment: np.array(usual)}
        values = _agreed(found, path, "Only a policy that normalises all cameras alike can be imported.")
        moments.append(tuple(round(float(value), 7) for value in values))
    return Preprocessing(*moments)


def _arrays(entries: Entries, pattern: str, size: int, path: Path) -> dict[str, np.ndarray]:
    # The plainest name wins: `qpos_mean` over `delta_qpos_mean`.
    keys = [key for key in entries if re.fullmatch(pattern, key)] or [
        key for key in entries if re.search(rf"(\.|buffer_|observation_){pattern}$", key)
    ]
    arrays = {}
    for key in keys:
        try:
            values = np.asarray(entries[key]).astype(np.float32).ravel()
        except (TypeError, ValueError):
            values = np.empty(0, np.float32)
        if (
            values.size != size
            or not np.isfinite(values).all()
            or (key.endswith("std") and values.min() <= 0)
        ):
            raise RobotstackError(
                f"{path}: {key} must be {size} finite numbers, and a standard deviation must be above 0. "
                "Put back the file that was written with the checkpoint."
            )
        arrays[key] = values
    return arrays


def _agreed(arrays: Mapping[str, np.ndarray], path: Path, fix: str) -> np.ndarray:
    first, *others = arrays.values()
    if not all(np.allclose(first, other) for other in others):
        raise RobotstackError(f"{path} has different values for {' and '.join(arrays)}. {fix}")
    return first


def attention_heads(checkpoint: Path, cameras: Sequence[str], given: int | None) -> int:
    """Return the number of heads, which no tensor shows. Check any config file beside the checkpoint."""
    heads = None
    for path in filter(Path.is_file, map(checkpoint.with_name, ("config.pkl", "config.json"))):
        try:
            entries = read_entries(path)
        except RobotstackError as error:
            warn(f"The settings in {path.name} were not checked. {error}")
            continue
        settings = {key.removeprefix("policy_config."): value for key, value in entries.items()}
        for key, usual in _FIXED_SETTINGS.items():
            if settings.get(key, usual) != usual:
                raise RobotstackError(
                    f"{path} sets {key} to {settings[key]!r}, and only {usual!r} can be imported. "
                    "Train on the same episodes instead."
                )
        visual = [key for key, value in settings.items() if key.endswith(".type") and value == "VISUAL"]
        _check_cameras(settings.get("camera_names") or [key.split(".")[-2] for key in visual], cameras, path)
        heads = settings.get("nheads") or settings.get("n_heads") or heads
    if not isinstance(heads, int):
        return _USUAL_HEADS if given is None else given
    if given not in (None, heads):
        raise RobotstackError(
            f"The config file beside {checkpoint} says {heads} heads. Leave out --heads {given}."
        )
    return heads


def _check_cameras(stored: Sequence[str], given: Sequence[str], path: Path) -> None:
    """A camera may be given another name, but not another place."""
    moved = [name for name, own in zip(given, stored, strict=False) if name != own and name in stored]
    if stored and (moved or len(stored) != len(given)):
        raise RobotstackError(
            f"{path} lists other cameras, or another order. Give --cameras {' '.join(map(str, stored))}."
        )
