"""This module makes a run of a checkpoint of the original ACT code (tonyzhaozh/act), or of a fork."""

import hashlib
import json
import re
import shlex
from collections.abc import Mapping, Sequence
from contextlib import suppress
from pathlib import Path
from typing import Any

import numpy as np
import torch

from robotstack.core.config import to_plain
from robotstack.core.files import claim_output, require_fetched, visible_entries
from robotstack.core.messages import RobotstackError, notify, warn
from robotstack.core.pickles import read_pickle
from robotstack.data.names import meaning
from robotstack.encoders.config import IMAGENET_MEAN, IMAGENET_STD, Preprocessing, split_prefix
from robotstack.encoders.renaming import State
from robotstack.encoders.weights import nested_entries, outline, read_tensors, read_torch_file
from robotstack.methods.act import import_weights
from robotstack.methods.act.import_config import ImportConfig
from robotstack.methods.act.import_units import describe_policy
from robotstack.methods.act.policy import Act
from robotstack.policies import runs
from robotstack.policies.checkpoint import save_checkpoint

Entries = dict[str, Any]
"""A file's content, with the keys of nested dicts joined by dots."""

_MAX_BYTES = 50_000_000
_PATHS = ("source", "out", "stats")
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


def import_act(config: ImportConfig) -> Path:
    """Write the run, unless an earlier call has, and return its folder."""
    given, prefix = split_prefix(config.source)
    _require_act(given)
    path, folder = _checkpoint_file(given), config.out.expanduser()
    stats_path = config.stats.expanduser() if config.stats else _statistics_file(path)
    heads = _attention_heads(path, config.cameras, config.heads)
    # The run's file stores only the settings that are not at their defaults, and the content for the paths.
    settings = to_plain(config) | {"prefix": prefix, "content": _digest(path, stats_path), "heads": heads}
    settings |= {name: " ".join(settings[name]) for name in ("ignore", "joint_names")}
    imported = {name: value for name, value in settings.items() if value and name not in _PATHS}
    identity = {"method": "act", "imported": imported}
    with claim_output(folder, runs.RUN_FILE, "run", runs.FORMAT_VERSION, identity):
        if runs.checkpoint_steps(folder):
            return folder
        tensors = read_tensors(path)
        network = import_weights.find_network(tensors, prefix, path)
        entries: Entries = tensors
        if stats_path:
            entries = _read_entries(stats_path)
        elif path.suffix != ".safetensors":  # the statistics may be stored as lists
            entries = dict(nested_entries(read_torch_file(path)))
        try:
            policy = _build_policy(config, network, heads, path, entries, stats_path or path)
        except (KeyError, IndexError, ValueError, RuntimeError) as error:
            problem = "it lacks" if isinstance(error, KeyError) else "a tensor is misshapen:"
            raise RobotstackError(
                f"{path} is not an ACT that can be imported: {problem} {error}. It has {outline(network)}. "
                "If its code changed the network, train on the same episodes instead."
            ) from error
        notify(
            f"Read {path.name}, with the statistics of {(stats_path or path).name}, {heads} attention heads "
            f"(--heads) and {policy.info.rate_hz:g} Hz (--rate). Its actions are taken to be, in order: "
            f"{', '.join(policy.info.action_names)}."
        )
        runs.write_run(folder, identity | {"source": str(path)})
        save_checkpoint(runs.checkpoint_folder(folder, 0), policy, runs.Progress())
    return folder


def _build_policy(
    config: ImportConfig, network: State, heads: int, path: Path, entries: Entries, stats_path: Path
) -> Act:
    """`network` came from the file `path`, and the statistics in `entries` from `stats_path`."""
    lerobot = import_weights.LEROBOT_MARK in network
    original = import_weights.original_names(network)
    joints, actions = original["input_proj_robot_state.weight"].shape[1], len(original["action_head.weight"])
    statistics = _vector_statistics(entries, {"qpos": joints, "action": actions}, stats_path)
    # Only LeRobot's newer files have the least and the greatest readings.
    ends = _arrays(entries, r"observation\.state\.(min|max)", joints, stats_path)
    extremes = np.array(list(ends.values()), np.float64).reshape(-1, joints)
    preprocessing = _image_preprocessing(entries, stats_path)
    info = describe_policy(config, statistics, extremes, lerobot)
    output = config.decoder_output or ("last" if lerobot else None)
    model = import_weights.network_config(original, heads, output, path)
    with torch.random.fork_rng(devices=[]):
        torch.manual_seed(0)  # for a CVAE that the file lacks
        encoder = import_weights.empty_encoder(original, len(config.cameras), preprocessing, path)
        policy = Act(model, info, encoder)
    import_weights.load_original(policy, original, statistics, config.ignore, path)
    return policy


def _digest(*paths: Path | None) -> str:
    digest = hashlib.sha256()
    for path in filter(None, paths):
        if not path.is_file():
            raise RobotstackError(f"There is no file {path}. Check the path.")
        with path.open("rb") as file:
            hashlib.file_digest(file, lambda: digest)
    return digest.hexdigest()[:16]


def _require_act(source: Path) -> None:
    """Refuse another architecture by its config, before any complaint about its files or settings."""
    folder = source if source.is_dir() else source.parent
    kind = "Orbax" if (folder / "params/_METADATA").exists() else None  # as openpi's checkpoints are
    for path in filter(Path.is_file, (folder / "config.json", folder / "pretrained_model/config.json")):
        with suppress(RobotstackError):
            settings = _read_entries(path)
            kind = settings.get("type") if "input_features" in settings else settings.get("model_type")
    if isinstance(kind, str) and not re.search(r"(?<![a-z])act", kind.lower()):
        raise RobotstackError(f"{source} holds a policy of the type {kind}. {import_weights.OTHER_POLICIES}")


def _checkpoint_file(source: Path) -> Path:
    if not source.exists():
        raise RobotstackError(f"{source} does not exist. Give a checkpoint, or the folder that holds it.")
    for path in (source, *(source / name for name in _USUAL_WEIGHTS)):
        if path.is_file():
            return path
    tensor_files = [path for path in visible_entries(source) if _WEIGHTS_FILE.fullmatch(path.name)]
    others = [path for path in tensor_files if not _STATISTICS_FILE.fullmatch(path.name)]
    if len(others) == 1:
        return others[0]
    fix = f"Give one of its files, such as {others[-1]}" if others else "Give the checkpoint's folder"
    raise RobotstackError(f"There is no policy_best.ckpt in {source}. {fix}.")


def _statistics_file(checkpoint: Path) -> Path | None:
    """Return the file beside the checkpoint, or None, in which case the checkpoint may hold them itself."""
    found = [path for path in visible_entries(checkpoint.parent) if _STATISTICS_FILE.fullmatch(path.name)]
    if (usual := checkpoint.with_name("dataset_stats.pkl")) in found:
        return usual
    if len(found) > 1:
        choices = " or ".join(f"--stats {shlex.quote(str(path))}" for path in found)
        raise RobotstackError(f"{checkpoint.parent} has several files of statistics. Give {choices}.")
    return found[0] if found else None


def _read_entries(path: Path) -> Entries:
    if path.suffix == ".pkl":
        return dict(nested_entries(read_pickle(path, _MAX_BYTES)))
    if path.suffix != ".json":
        return read_tensors(path)
    require_fetched(path)
    if path.stat().st_size > _MAX_BYTES:
        raise RobotstackError(f"{path} is over the limit of {_MAX_BYTES / 1e6:.0f} MB. Check the path.")
    try:
        return dict(nested_entries(json.loads(path.read_text(encoding="utf-8-sig"))))
    except (ValueError, RecursionError) as error:
        raise RobotstackError(f"{path} is not valid JSON ({error}). Restore it from a copy.") from error


def _vector_statistics(entries: Entries, sizes: Mapping[str, int], path: Path) -> dict[str, np.ndarray]:
    """Find `qpos_mean`, `qpos_std`, `action_mean` and `action_std` under any of their usual names."""
    statistics = {}
    for vector, size in sizes.items():
        for moment in ("mean", "std"):
            name = f"{vector}_{moment}"
            found = _arrays(entries, rf"({_STATISTICS[vector]})[._]{moment}", size, path)
            if not found:
                moments = [key for key in entries if re.search("mean|std|min|max", key)]
                held = [key for key in moments if "running_" not in key]
                raise RobotstackError(
                    f"{path} lacks {name}; the statistics that it holds are {', '.join(held[:8]) or 'none'}. "
                    "Put back the checkpoint's own dataset_stats.pkl, or give it with --stats."
                )
            statistics[name] = _agreed(found, path, "Give --stats a file with only the right ones.")
    return statistics


def _image_preprocessing(entries: Entries, path: Path) -> Preprocessing:
    """LeRobot stores each camera's mean and standard deviation. The original's code uses ImageNet's."""
    moments: list[Any] = []
    for moment, usual in ("mean", IMAGENET_MEAN), ("std", IMAGENET_STD):
        found = _arrays(entries, _IMAGE_STATISTIC + moment, 3, path) or {moment: np.array(usual)}
        values = _agreed(found, path, "Only a policy that normalises all cameras alike can be imported.")
        moments.append(tuple(round(float(value), 7) for value in values))
    return Preprocessing(*moments)


def _arrays(entries: Entries, pattern: str, size: int, path: Path) -> dict[str, np.ndarray]:
    # The plainest name wins: `qpos_mean` over `delta_qpos_mean`.
    plain = [key for key in entries if re.fullmatch(pattern, key)]
    keys = plain or [key for key in entries if re.search(rf"(\.|buffer_|observation_){pattern}$", key)]
    arrays = {}
    for key in keys:
        try:
            values = np.asarray(entries[key]).astype(np.float32).ravel()
        except (TypeError, ValueError):
            values = np.empty(0, np.float32)
        usable = values.size == size and np.isfinite(values).all()
        if not usable or (key.endswith("std") and values.min() <= 0):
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


def _attention_heads(checkpoint: Path, cameras: Sequence[str], given: int | None) -> int:
    """Return the number of heads, which no tensor shows. Check any config file beside the checkpoint."""
    heads = None
    for path in filter(Path.is_file, map(checkpoint.with_name, ("config.pkl", "config.json"))):
        try:
            entries = _read_entries(path)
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
        stored = settings.get("camera_names") or [key.split(".")[-2] for key in visual]
        # A camera may be given another name, but not another place.
        views = [meaning(str(name)) for name in stored]
        moved = any(own != meaning(name) in views for name, own in zip(cameras, views, strict=False))
        if stored and (moved or len(stored) != len(cameras)):
            raise RobotstackError(
                f"{path} lists other cameras, or another order. Give --cameras {' '.join(map(str, stored))}."
            )
        heads = settings.get("nheads") or settings.get("n_heads") or heads
    if not isinstance(heads, int):
        return _USUAL_HEADS if given is None else given
    if given not in (None, heads):
        raise RobotstackError(
            f"The config file beside {checkpoint} says {heads} heads. Leave out --heads {given}."
        )
    return heads
