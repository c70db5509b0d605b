"""A checkpoint of the original ACT code (tonyzhaozh/act) becomes a run."""

import hashlib
import re
from collections.abc import Mapping, Sequence
from pathlib import Path

import numpy as np
import torch
from torch import Tensor
from torch.nn import functional

from robotstack.core.aloha import vector_names
from robotstack.core.errors import RobotstackError
from robotstack.core.files import check_output, exclusive_folder, versions, write_json
from robotstack.core.pickles import read_pickle
from robotstack.core.robot import ImageSize
from robotstack.data.formats.aloha import RATE_HZ
from robotstack.encoders.factory import build_encoder, named_config
from robotstack.encoders.weights import read_tensors
from robotstack.methods.act.config import ActConfig
from robotstack.methods.act.policy import Act
from robotstack.policies import runs
from robotstack.policies.checkpoint import save_checkpoint
from robotstack.policies.info import PolicyInfo
from robotstack.policies.tensors import require_same_layout

State = dict[str, Tensor]

_STATISTICS = "dataset_stats.pkl"
_MAX_STATISTICS_BYTES = 50_000_000
_BACKBONE = "backbones.0.0.body."
_LINEAR_LAYERS = {
    "latent_token": "latent_out_proj",
    "vector_token": "input_proj_robot_state",
    "norm": "transformer.decoder.norm",
    "head": "action_head",
    "cvae.vector_token": "encoder_joint_proj",
    "cvae.action_tokens": "encoder_action_proj",
    "cvae.head": "latent_proj",
}


def import_act(
    source: str | Path, out: str | Path, cameras: Sequence[str], image_size: ImageSize, heads: int = 8
) -> Path:
    """`source` is the original's checkpoint folder, or one .ckpt file in it. Returns the run's folder.

    The file stores neither the cameras, their size, nor the number of attention heads.
    """
    path, folder = _checkpoint_file(Path(source).expanduser()), Path(out).expanduser()
    if not cameras or len(set(cameras)) < len(cameras):
        raise RobotstackError("Name each camera once, in the order of the original's camera_names.")
    original = {
        re.sub(r"^(module\.)?model\.(module\.)?", "", name): value.float()
        for name, value in read_tensors(path).items()
    }
    if any(name.startswith("backbones.1.") for name in original):
        raise RobotstackError(
            f"{path} has a backbone for each camera, as act-plus-plus does. Only the original ACT's "
            "checkpoints can be imported; train on the same episodes instead."
        )
    try:
        policy = _empty_policy(original, dict.fromkeys(cameras, image_size), heads)
        state = policy.state_dict()
        converted = _convert(original, policy.config) | {"images.positions": state["images.positions"]}
    except (KeyError, IndexError, ValueError, RuntimeError) as error:
        raise RobotstackError(
            f"{path} is no checkpoint of the original ACT: a tensor is missing or misshapen ({error}). "
            "Give the policy_best.ckpt that its imitate_episodes.py wrote."
        ) from error
    converted |= {
        name: value for name, value in state.items() if re.search("num_batches_tracked$|^state_", name)
    }
    converted |= _read_statistics(path.with_name(_STATISTICS), state)
    require_same_layout(converted, state, path)
    policy.load_state_dict(converted)
    assert policy.encoder is not None
    policy.encoder.requires_grad_(True)  # the original always trains its backbone

    digest = hashlib.sha256(path.read_bytes() + path.with_name(_STATISTICS).read_bytes()).hexdigest()[:16]
    imported = {"content": digest, "cameras": list(cameras), "image_size": list(image_size), "heads": heads}
    identity = {"method": "act", "imported": imported}
    check_output(folder, runs.RUN_FILE, "run", runs.FORMAT_VERSION, identity)
    with exclusive_folder(folder):
        write_json(folder / runs.RUN_FILE, "run", runs.FORMAT_VERSION, identity | {"source": str(path)})
        if not runs.checkpoint_steps(folder):
            save_checkpoint(runs.checkpoint_folder(folder, 0), policy, runs.Progress())
    return folder


def _checkpoint_file(source: Path) -> Path:
    if source.is_file():
        return source
    if (source / "policy_best.ckpt").is_file():
        return source / "policy_best.ckpt"
    others = sorted(source.glob("*.ckpt"))
    if len(others) == 1:
        return others[0]
    fix = (
        f"Give one of its files, such as {others[-1]}" if others else "Give the original's checkpoint folder"
    )
    raise RobotstackError(f"There is no policy_best.ckpt in {source}. {fix}.")


def _empty_policy(original: State, cameras: dict[str, ImageSize], heads: int) -> Act:
    def depth(prefix: str) -> int:
        return len({name.removeprefix(prefix).split(".")[0] for name in original if name.startswith(prefix)})

    chunk, width = original["query_embed.weight"].shape
    config = ActConfig(
        chunk=chunk,
        width=width,
        heads=heads,
        feed_forward=len(original["transformer.encoder.layers.0.linear1.weight"]),
        encoder_layers=depth("transformer.encoder.layers."),
        cvae_layers=depth("encoder.layers."),
        latent=original["latent_out_proj.weight"].shape[1],
    )
    info = PolicyInfo(
        cameras,
        joint_names=vector_names(original["input_proj_robot_state.weight"].shape[1], "joint"),
        action_names=vector_names(len(original["action_head.weight"]), "action"),
        rate_hz=RATE_HZ,
        versions=versions("torch", "timm"),
    )
    deep = depth(f"{_BACKBONE}layer1.") > 2
    name = (
        "resnet50"
        if f"{_BACKBONE}layer1.0.conv3.weight" in original
        else "timm:resnet34"
        if deep
        else "resnet18"
    )
    return Act(config, info, build_encoder(named_config(name)))


def _convert(original: State, config: ActConfig) -> State:
    state = {
        f"encoder.backbone.{name.removeprefix(_BACKBONE)}": value
        for name, value in original.items()
        if name.startswith(_BACKBONE)
    }

    def copy(ours: str, theirs: str) -> None:
        state.update({f"{ours}.{kind}": original[f"{theirs}.{kind}"] for kind in ("weight", "bias")})

    def attention(ours: str, layer: str, part: str, norm: str) -> None:
        for kind in ("weight", "bias"):
            pieces = original[f"{layer}.{part}.in_proj_{kind}"].chunk(3)
            state.update(
                {
                    f"{ours}.{role}.{kind}": piece
                    for role, piece in zip(("query", "key", "value"), pieces, strict=True)
                }
            )
        del state[f"{ours}.key.bias"]
        copy(f"{ours}.output", f"{layer}.{part}.out_proj")
        copy(f"{ours}.norm", f"{layer}.{norm}")

    def feed_forward(ours: str, layer: str, norm: str) -> None:
        for name, theirs in {"expand": "linear1", "contract": "linear2", "norm": norm}.items():
            copy(f"{ours}.feed_forward.{name}", f"{layer}.{theirs}")

    for ours, theirs in _LINEAR_LAYERS.items():
        copy(ours, theirs)
    stacks = (
        ("encoder_layers", "transformer.encoder", config.encoder_layers),
        ("cvae.layers", "encoder", config.cvae_layers),
    )
    for ours, theirs, layers in stacks:
        for depth in range(layers):
            attention(f"{ours}.{depth}.attention", f"{theirs}.layers.{depth}", "self_attn", "norm1")
            feed_forward(f"{ours}.{depth}", f"{theirs}.layers.{depth}", "norm2")
    # The original's head reads its first decoder layer, so the others are left behind.
    decoder = "transformer.decoder.layers.0"
    attention("decoder_layers.0.cross_attention", decoder, "multihead_attn", "norm2")
    feed_forward("decoder_layers.0", decoder, "norm3")
    return state | {
        "step_tokens": _attended_zeros(original, decoder).expand(config.chunk, -1),
        "step_positions": original["query_embed.weight"],
        "leading_positions": original["additional_pos_embed.weight"],
        "images.projection.weight": original["input_proj.weight"].flatten(1),
        "images.projection.bias": original["input_proj.bias"],
        "cvae.summary_token": original["cls_embed.weight"][0],
        "cvae.positions": original["pos_table"][0],
    }


def _attended_zeros(original: State, layer: str) -> Tensor:
    """What a layer's self-attention makes of zeros: every value is the bias, whatever is attended to."""
    value = original[f"{layer}.self_attn.in_proj_bias"].chunk(3)[2]
    mixed = functional.linear(
        value, *(original[f"{layer}.self_attn.out_proj.{kind}"] for kind in ("weight", "bias"))
    )
    return functional.layer_norm(
        mixed, mixed.shape, original[f"{layer}.norm1.weight"], original[f"{layer}.norm1.bias"]
    )


def _read_statistics(path: Path, wanted: Mapping[str, Tensor]) -> State:
    stored, statistics = read_pickle(path, _MAX_STATISTICS_BYTES), {}
    for name in ("qpos_mean", "qpos_std", "action_mean", "action_std"):
        if not isinstance(stored, dict) or name not in stored:
            raise RobotstackError(
                f"{path} lacks {name}. Put back the file that was written with the checkpoint."
            )
        values, size = np.asarray(stored[name]).ravel(), len(wanted[name])
        usable = values.dtype.kind in "fiu" and values.size == size and np.isfinite(values).all()
        if not usable or (name.endswith("std") and values.min() <= 0):
            raise RobotstackError(
                f"{path}: {name} must be {size} finite numbers, and a spread must be above 0. "
                "Put back the file that was written with the checkpoint."
            )
        statistics[name] = torch.from_numpy(values.astype(np.float32))
    return statistics
