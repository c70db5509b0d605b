"""This module makes a run of a checkpoint of the original ACT code (tonyzhaozh/act), or of a fork."""

import hashlib
from pathlib import Path
from typing import Any

import torch

from robotstack.core.config import to_plain
from robotstack.core.errors import RobotstackError
from robotstack.core.files import claim_output, write_json
from robotstack.core.progress import notify
from robotstack.encoders.config import split_prefix
from robotstack.encoders.renaming import State
from robotstack.encoders.weights import nested_entries, outline, read_tensors, read_torch_file
from robotstack.methods.act import import_files, import_weights
from robotstack.methods.act.import_config import ImportConfig
from robotstack.methods.act.import_units import describe_policy
from robotstack.methods.act.policy import Act
from robotstack.policies import runs
from robotstack.policies.checkpoint import save_checkpoint


def import_act(config: ImportConfig) -> Path:
    """Write the run, unless an earlier call has, and return its folder."""
    given, prefix = split_prefix(config.source)
    path, folder = import_files.checkpoint_file(given), config.out.expanduser()
    stats_path = config.stats.expanduser() if config.stats else import_files.statistics_file(path)
    heads = import_files.attention_heads(path, config.cameras, config.heads)
    imported = {"content": _digest(path, stats_path), "heads": heads, **_given_settings(config, prefix)}
    identity = {"method": "act", "imported": imported}
    with claim_output(folder, runs.RUN_FILE, "run", runs.FORMAT_VERSION, identity):
        if runs.checkpoint_steps(folder):
            return folder
        tensors = read_tensors(path)
        network = import_weights.find_network(tensors, prefix, path)
        entries: import_files.Entries = tensors
        if stats_path:
            entries = import_files.read_entries(stats_path)
        elif path.suffix != ".safetensors":  # the statistics may be stored as lists
            entries = dict(nested_entries(read_torch_file(path)))
        try:
            policy = _build_policy(config, network, heads, path, entries, stats_path or path)
        except (KeyError, IndexError, ValueError, RuntimeError) as error:
            problem = (
                f"it lacks {error}" if isinstance(error, KeyError) else f"a tensor is misshapen ({error})"
            )
            raise RobotstackError(
                f"{path} is not an ACT that can be imported: {problem}. It has {outline(network)}. "
                "If its code changed the network, train on the same episodes instead."
            ) from error
        notify(
            f"Read {path.name}, with the statistics of {(stats_path or path).name}, {heads} attention heads "
            f"(--heads) and {policy.info.rate_hz:g} Hz (--rate). Its actions are taken to be, in order: "
            f"{', '.join(policy.info.action_names)}."
        )
        write_json(folder / runs.RUN_FILE, "run", runs.FORMAT_VERSION, identity | {"source": str(path)})
        save_checkpoint(runs.checkpoint_folder(folder, 0), policy, runs.Progress())
    return folder


def _build_policy(
    config: ImportConfig, network: State, heads: int, path: Path, entries: dict[str, Any], stats_path: Path
) -> Act:
    """`network` came from the file `path`, and the statistics in `entries` from `stats_path`."""
    lerobot = import_weights.LEROBOT_MARK in network
    original = import_weights.original_names(network)
    joints, actions = original["input_proj_robot_state.weight"].shape[1], len(original["action_head.weight"])
    statistics = import_files.vector_statistics(entries, {"qpos": joints, "action": actions}, stats_path)
    extremes = import_files.joint_extremes(entries, joints, stats_path)
    preprocessing = import_files.image_preprocessing(entries, stats_path)
    info = describe_policy(config, statistics, extremes, lerobot)
    output = config.decoder_output or ("last" if lerobot else None)
    model = import_weights.network_config(original, heads, output, path)
    with torch.random.fork_rng(devices=[]):
        torch.manual_seed(0)  # for a CVAE that the file lacks
        encoder = import_weights.empty_encoder(original, len(config.cameras), preprocessing, path)
        policy = Act(model, info, encoder)
    import_weights.load_original(policy, original, statistics, config.ignore, path)
    return policy


def _given_settings(config: ImportConfig, prefix: str | None) -> dict[str, Any]:
    """Return the settings that are not at their defaults, in the form that the run's file stores."""
    settings = to_plain(config) | {"prefix": prefix}
    settings |= {name: " ".join(settings[name]) for name in ("ignore", "joint_names")}
    stored_otherwise = ("source", "out", "stats", "heads")
    return {name: value for name, value in settings.items() if value and name not in stored_otherwise}


def _digest(*paths: Path | None) -> str:
    digest = hashlib.sha256()
    for path in filter(None, paths):
        if not path.is_file():
            raise RobotstackError(f"There is no file {path}. Check the path.")
        with path.open("rb") as file:
            hashlib.file_digest(file, lambda: digest)
    return digest.hexdigest()[:16]
