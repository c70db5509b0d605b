"""Copies tensors that have the original ACT's names into our network."""

import re
from collections.abc import Sequence
from pathlib import Path

import numpy as np
import torch
from torch import Tensor
from torch.nn import functional

from robotstack.core.errors import RobotstackError
from robotstack.core.progress import notify
from robotstack.encoders.renaming import State
from robotstack.encoders.weights import outline
from robotstack.methods.act.config import ActModelConfig
from robotstack.methods.act.import_forks import count_layers
from robotstack.methods.act.policy import Act

DECODER = "transformer.decoder.layers."
_LINEAR_LAYERS = {
    "latent_token": "latent_out_proj",
    "vector_token": "input_proj_robot_state",
    "norm": "transformer.decoder.norm",
    "head": "action_head",
}
_CVAE_LINEAR_LAYERS = {
    "cvae.vector_token": "encoder_joint_proj",
    "cvae.action_tokens": "encoder_action_proj",
    "cvae.head": "latent_proj",
}
# What a prediction never depends on, if it is left over: the CVAE's parts, and layers that are never called.
_UNUSED = re.compile(
    r"(is_pad_head|cls_embed|encoder_(joint|action)_proj|latent_proj|encoder)\..*"
    r"|transformer\.decoder\.layers\.[1-9]\d*\.(self_attn|multihead_attn|linear\d|norm\d)\..*"
    r"|pos_table|backbones\.\d+\.fc\..*|backbones\.[1-9]\d*\.(conv1|bn1|layer\d)\..*|(qpos|action)_(mean|std)"
)


def has_cvae(original: State) -> bool:
    """Forks that train without it leave out its layers, or else its inputs and its output."""
    ends = any(name.startswith(("encoder_action_proj.", "latent_proj.")) for name in original)
    return ends and count_layers(original, "encoder.layers.") > 0


def load_original(
    policy: Act, original: State, statistics: dict[str, np.ndarray], ignore: Sequence[str], path: Path
) -> None:
    """Every tensor of the file is used, or named as left out, or refused."""
    assert policy.encoder is not None
    left, own = dict(original), policy.state_dict()
    state = _convert(left, policy.config, has_cvae(original))
    for name in policy.encoder.state_dict():
        theirs = re.sub(r"^backbone\.((\d+)\.backbone\.)?", lambda found: f"backbones.{found[2] or 0}.", name)
        if not name.endswith("num_batches_tracked"):
            state[f"encoder.{name}"] = left.pop(theirs)
    state |= {name: torch.from_numpy(values) for name, values in statistics.items()}
    actions = len(policy.info.action_names)  # fewer than the file's, if a base's are left out
    for name in ("head.weight", "head.bias", "action_mean", "action_std"):
        state[name] = state[name][:actions]
    if has_cvae(original):
        state["cvae.action_tokens.weight"] = state["cvae.action_tokens.weight"][:, :actions]
    else:
        notify("It was trained with no CVAE. An untrained one is added, which predictions do not use.")

    _report_left_over([name for name in left if not name.endswith("num_batches_tracked")], ignore, path)
    for name, tensor in state.items():
        if tensor.shape != own[name].shape:
            raise ValueError(f"{name} would be {tuple(tensor.shape)}, not {tuple(own[name].shape)}")
        if not tensor.isfinite().all():
            raise RobotstackError(f"{path} holds NaN or infinity in {name}. Use an earlier checkpoint.")
    policy.load_state_dict(own | state)
    policy.encoder.requires_grad_(True)  # the original always trains its backbone


def _report_left_over(names: Sequence[str], ignore: Sequence[str], path: Path) -> None:
    def is_within(name: str, part: str) -> bool:
        return f"{name}.".startswith(f"{part.rstrip('.')}.")

    for part in ignore:
        if not any(is_within(name, part) for name in names):
            raise RobotstackError(f"{path} has no extra part called {part}. Take it out of --ignore.")
    unknown = [
        name
        for name in names
        if not _UNUSED.fullmatch(name) and not any(is_within(name, part) for part in ignore)
    ]
    if unknown:
        parts = " ".join(dict.fromkeys([*ignore, *(name.split(".")[0] for name in unknown)]))
        raise RobotstackError(
            f"{path} has tensors that the original ACT lacks, such as {unknown[0]}, and its actions may "
            f"depend on them. If they serve only in training, add --ignore {parts}. Otherwise train on "
            "the same episodes instead."
        )
    if names:
        notify(f"Left out, as predictions do not use them: {outline(names, DECODER)}.")


def _convert(original: State, config: ActModelConfig, with_cvae: bool) -> State:
    """The transformers' tensors under our names. They are taken out of `original`."""
    state = {}

    def move(ours: str, theirs: str) -> None:
        for kind in ("weight", "bias"):
            state[f"{ours}.{kind}"] = original.pop(f"{theirs}.{kind}")

    def attention(ours: str, layer: str, part: str, norm: str) -> None:
        for kind in ("weight", "bias"):
            pieces = original.pop(f"{layer}.{part}.in_proj_{kind}").chunk(3)
            for role, piece in zip(("query", "key", "value"), pieces, strict=True):
                state[f"{ours}.{role}.{kind}"] = piece
        del state[f"{ours}.key.bias"]  # softmax cancels it
        move(f"{ours}.output", f"{layer}.{part}.out_proj")
        move(f"{ours}.norm", f"{layer}.{norm}")

    def feed_forward(ours: str, layer: str, norm: str) -> None:
        for name, theirs in {"expand": "linear1", "contract": "linear2", "norm": norm}.items():
            move(f"{ours}.feed_forward.{name}", f"{layer}.{theirs}")

    def encoder(ours: str, theirs: str, layers: int) -> None:
        for depth in range(layers):
            attention(f"{ours}.{depth}.attention", f"{theirs}.layers.{depth}", "self_attn", "norm1")
            feed_forward(f"{ours}.{depth}", f"{theirs}.layers.{depth}", "norm2")

    for ours, theirs in _LINEAR_LAYERS.items():
        move(ours, theirs)
    move("images.projection", "input_proj")
    state["images.projection.weight"] = state["images.projection.weight"].flatten(1)  # a 1 x 1 convolution
    state["leading_positions"] = original.pop("additional_pos_embed.weight")
    state["step_positions"] = original.pop("query_embed.weight")
    state["step_tokens"] = _attended_zeros(original, f"{DECODER}0").expand(config.chunk, -1)
    encoder("encoder_layers", "transformer.encoder", config.encoder_layers)
    for depth in range(config.decoder_layers):
        ours, theirs = f"decoder_layers.{depth}", f"{DECODER}{depth}"
        if depth > 0:
            attention(f"{ours}.attention", theirs, "self_attn", "norm1")
        attention(f"{ours}.cross_attention", theirs, "multihead_attn", "norm2")
        feed_forward(ours, theirs, "norm3")
    if with_cvae:
        for ours, theirs in _CVAE_LINEAR_LAYERS.items():
            move(ours, theirs)
        encoder("cvae.layers", "encoder", config.cvae_layers)
        state["cvae.summary_token"] = original.pop("cls_embed.weight")[0]
        state["cvae.positions"] = original.pop("pos_table")[0]
    return state


def _attended_zeros(original: State, layer: str) -> Tensor:
    """What a layer's self-attention makes of zeros: every value is the bias, whatever is attended to."""
    del original[f"{layer}.self_attn.in_proj_weight"]
    value = original.pop(f"{layer}.self_attn.in_proj_bias").chunk(3)[2]
    output, norm = (
        [original.pop(f"{layer}.{part}.{kind}") for kind in ("weight", "bias")]
        for part in ("self_attn.out_proj", "norm1")
    )
    return functional.layer_norm(functional.linear(value, *output), value.shape, norm[0], norm[1])
