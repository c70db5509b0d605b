"""A checkpoint of the original ACT code (tonyzhaozh/act), or of a fork of it, becomes a run."""

import hashlib
from collections.abc import Sequence
from dataclasses import replace
from pathlib import Path
from typing import Any, Literal

import numpy as np
import torch

from robotstack.core.aloha import ARM_JOINTS, vector_names
from robotstack.core.errors import RobotstackError, require_between
from robotstack.core.files import claim_output, versions, write_json
from robotstack.core.progress import notify, warn
from robotstack.core.robot import ImageSize
from robotstack.data.formats.mapping import Units
from robotstack.data.formats.presets import ALOHA_RATE_HZ
from robotstack.encoders.base import Encoder
from robotstack.encoders.config import Colour, Preprocessing, split_prefix
from robotstack.encoders.factory import build_encoder, named_config
from robotstack.encoders.per_camera import SEPARATOR
from robotstack.encoders.renaming import State
from robotstack.encoders.weights import nested_entries, outline, read_tensors, read_torch_file
from robotstack.methods.act import import_files, import_forks
from robotstack.methods.act.config import ActModelConfig
from robotstack.methods.act.import_forks import count_layers
from robotstack.methods.act.import_units import in_our_units
from robotstack.methods.act.import_weights import DECODER, has_cvae, load_original
from robotstack.methods.act.policy import Act
from robotstack.policies import runs
from robotstack.policies.checkpoint import save_checkpoint
from robotstack.policies.info import PolicyInfo

DecoderOutput = Literal["first", "last"]
GripperAction = Literal["horn", "opening", "trossen"]

_HEADS = 8
_ARM_ACTIONS, _BASE_ACTIONS = 14, ("base_linear_velocity", "base_angular_velocity")  # Mobile ALOHA's
_RESNETS = {
    (2, False): "resnet18",
    (6, False): "timm:resnet34",
    (6, True): "resnet50",
    (23, True): "timm:resnet101",
}
"""By the number of blocks in the third stage, and whether they are bottlenecks."""


def import_act(
    source: str | Path,
    out: str | Path,
    cameras: Sequence[str],
    image_size: ImageSize,
    heads: int | None = None,
    *,
    stats: str | Path | None = None,
    rate: float | None = None,
    decoder_output: DecoderOutput | None = None,
    drop_base: bool = False,
    ignore: Sequence[str] = (),
    units: Units | None = None,
    joint_names: Sequence[str] = (),
    gripper_range: tuple[float, float] | None = None,
    gripper_action: GripperAction | None = None,
) -> Path:
    """`source` is a checkpoint's folder, its file, or `FILE#PREFIX`. Returns the run's folder.

    The other arguments are the flags of `robotstack import-act`, and give what the weights do not store.
    """
    if isinstance(cameras, str) or not cameras or len(set(cameras)) < len(cameras):
        raise RobotstackError("Name each camera once, in the order of the original's camera_names.")
    require_between(0.1, 1000, rate=rate)
    given, prefix = split_prefix(source)
    path, folder = import_files.checkpoint_file(given), Path(out).expanduser()
    stats_path = Path(stats).expanduser() if stats else import_files.statistics_file(path)
    heads = _choose_heads(heads, import_files.stored_heads(path, cameras), path)

    imported: dict[str, Any] = {"content": _digest(path, stats_path), "heads": heads}
    imported |= {"cameras": list(cameras), "image_size": list(image_size)}
    options = {"prefix": prefix, "rate": rate, "decoder_output": decoder_output}
    options |= {"drop_base": drop_base, "ignore": " ".join(ignore)}
    options |= {"units": units, "joint_names": " ".join(joint_names), "gripper_action": gripper_action}
    imported |= {"gripper_range": list(gripper_range)} if gripper_range else {}
    imported |= {key: value for key, value in options.items() if value}  # older imports stored none of them
    identity = {"method": "act", "imported": imported}
    with claim_output(folder, runs.RUN_FILE, "run", runs.FORMAT_VERSION, identity):
        if runs.checkpoint_steps(folder):
            return folder
        tensors = read_tensors(path)
        network = import_forks.find_network(tensors, prefix, path)
        if lerobot := import_forks.LEROBOT_MARK in network:
            decoder_output = decoder_output or "last"
        original = import_forks.original_names(network)
        try:
            statistics, extremes, colours = _read_statistics(original, tensors, stats_path, path)
            info = _policy_info(statistics, dict.fromkeys(cameras, image_size), rate, drop_base)
            info, statistics = in_our_units(
                info, statistics, extremes, lerobot, units, joint_names, gripper_range, rate
            )
            info = _with_gripper_action(info, gripper_action, lerobot)
            config = _network_config(original, heads, decoder_output, path)
            with torch.random.fork_rng(devices=[]):
                torch.manual_seed(0)  # for a CVAE that the file lacks
                policy = Act(config, info, _empty_encoder(original, len(cameras), colours, path))
            load_original(policy, original, statistics, ignore, path)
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
            f"(--heads) and {info.rate_hz:g} Hz (--rate). Its actions are taken to be, in order: "
            f"{', '.join(info.action_names)}."
        )
        write_json(folder / runs.RUN_FILE, "run", runs.FORMAT_VERSION, identity | {"source": str(path)})
        save_checkpoint(runs.checkpoint_folder(folder, 0), policy, runs.Progress())
    return folder


def _digest(*paths: Path | None) -> str:
    digest = hashlib.sha256()
    for path in filter(None, paths):
        if not path.is_file():
            raise RobotstackError(f"There is no file {path}. Check the path.")
        with path.open("rb") as file:
            hashlib.file_digest(file, lambda: digest)
    return digest.hexdigest()[:16]


def _choose_heads(given: int | None, stored: int | None, path: Path) -> int:
    if given is None:
        return stored or _HEADS
    if stored not in (None, given):
        raise RobotstackError(
            f"The config file beside {path} says {stored} heads. Leave out --heads {given}."
        )
    return given


def _read_statistics(
    original: State, tensors: State, stats_path: Path | None, path: Path
) -> tuple[dict[str, np.ndarray], np.ndarray, tuple[Colour, Colour]]:
    """Those of the joints and actions, the joints' extremes, and those of the images."""
    entries: dict[str, Any] = tensors
    if stats_path:
        entries = import_files.read_entries(stats_path)
    elif path.suffix != ".safetensors":  # they may be stored as lists
        entries = dict(nested_entries(read_torch_file(path)))
    joints, actions = original["input_proj_robot_state.weight"].shape[1], len(original["action_head.weight"])
    source = stats_path or path
    return (
        import_files.vector_statistics(entries, {"qpos": joints, "action": actions}, source),
        import_files.joint_extremes(entries, joints, source),
        import_files.image_statistics(entries, source),
    )


def _policy_info(
    statistics: dict[str, np.ndarray],
    cameras: dict[str, ImageSize],
    rate: float | None,
    drop_base: bool,
) -> PolicyInfo:
    joints, actions = len(statistics["qpos_mean"]), len(statistics["action_mean"])
    names = vector_names(actions, "action")
    if (joints, actions) == (_ARM_ACTIONS, _ARM_ACTIONS + len(_BASE_ACTIONS)):
        names = vector_names(_ARM_ACTIONS, "action")
        # ACT++ pads episodes that have no base with zeros, and raises a standard deviation to 0.01.
        mean, std = statistics["action_mean"][_ARM_ACTIONS:], statistics["action_std"][_ARM_ACTIONS:]
        if not mean.any() and std.max() < 0.0101:
            notify("Left out: the last two actions, a mobile base's, which were always 0 in training.")
        elif drop_base:
            notify("Left out: the last two actions, which drove a mobile base.")
        else:
            names += _BASE_ACTIONS
            notify(
                "The last two actions drive a mobile base. For a robot without one, import with --drop-base."
            )
    elif drop_base:
        raise RobotstackError(
            f"--drop-base is for Mobile ALOHA's 14 joints and 16 actions, and this policy has {joints} and "
            f"{actions}. Leave it out."
        )
    return PolicyInfo(
        cameras,
        joint_names=vector_names(joints, "joint"),
        action_names=names,
        rate_hz=rate or ALOHA_RATE_HZ,
        versions=versions("torch", "timm"),
    )


def _with_gripper_action(info: PolicyInfo, given: GripperAction | None, lerobot: bool) -> PolicyInfo:
    """The files do not say. Of a real ALOHA it is `horn`, and a simulator takes any."""
    if given or lerobot or not info.joint_names[0].endswith(f"_{ARM_JOINTS[0]}"):
        return replace(info, gripper_action=given)
    notify(
        "A gripper's action is taken to be that of ALOHA's own recorder, `horn`. If the episodes came from a "
        "simulator or robotstack, give --gripper-action opening; if from Trossen's ALOHA 2 code, trossen."
    )
    return replace(info, gripper_action="horn")


def _network_config(original: State, heads: int, output: DecoderOutput | None, path: Path) -> ActModelConfig:
    chunk, width = original["query_embed.weight"].shape
    latent = original["latent_out_proj.weight"].shape[1]
    if len(original.get("latent_proj.weight", ())) == latent:  # a Gaussian has a mean and a variance
        raise RobotstackError(
            f"{path} has a quantised latent (--use_vq), which a second network must sample. "
            "It cannot be imported; train on the same episodes instead."
        )
    if "transformer.encoder.norm.weight" in original:
        raise RobotstackError(
            f"{path} was trained with --pre_norm, which cannot be imported. Train on its episodes instead."
        )
    layers = count_layers(original, DECODER)
    # A layer that the head never reads gets no gradient, so its norm's bias is still 0.
    if output is None and layers > 1 and original[f"{DECODER}{layers - 1}.norm3.bias"].any():
        warn(
            f"The last of the {layers} decoder layers looks trained, which the original's never is. The "
            "first layer's output is used, as in the original (--decoder-output first). If this fork takes "
            "hs[-1], its actions will be wrong: import it again with --decoder-output last."
        )
    return ActModelConfig(
        chunk=chunk,
        width=width,
        heads=heads,
        feed_forward=len(original["transformer.encoder.layers.0.linear1.weight"]),
        encoder_layers=count_layers(original, "transformer.encoder.layers."),
        decoder_layers=layers if output == "last" else 1,
        # The latent's token is there even in a fork with no CVAE, and ours comes with one.
        cvae_layers=count_layers(original, "encoder.layers.") if has_cvae(original) else 1,
        latent=latent,
    )


def _empty_encoder(original: State, cameras: int, colours: tuple[Colour, Colour], path: Path) -> Encoder:
    kind = count_layers(original, "backbones.0.layer3."), "backbones.0.layer1.0.conv3.weight" in original
    if kind not in _RESNETS:
        raise RobotstackError(
            f"{path} has no ResNet-18, 34, 50 or 101 as its backbone; it has "
            f"{outline(original, 'backbones.0.')}. Train on the same episodes instead."
        )
    config = named_config(_RESNETS[kind])
    architecture = SEPARATOR.join(
        [config.architecture] * import_forks.used_backbones(original, cameras, path)
    )
    return build_encoder(replace(config, architecture=architecture, preprocessing=Preprocessing(*colours)))
