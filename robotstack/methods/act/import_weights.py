"""This module finds ACT among a foreign checkpoint's tensors, and builds our network from them.

A fork's tensors first get the names that the original gives them.
"""

import re
from collections.abc import Sequence
from dataclasses import replace
from pathlib import Path

import numpy as np
import torch
from torch import Tensor
from torch.nn import functional

from robotstack.core.messages import RobotstackError, notify
from robotstack.encoders.base import Encoder
from robotstack.encoders.config import Preprocessing
from robotstack.encoders.factory import build_encoder, named_config
from robotstack.encoders.renaming import State, renamed, without_wrappers
from robotstack.encoders.timm_models import SEPARATOR
from robotstack.encoders.weights import describe_tensors, outline, same_tensors
from robotstack.methods.act.config import ActModelConfig
from robotstack.methods.act.policy import Act

LEROBOT_MARK = "decoder_pos_embed.weight"
OTHER_POLICIES = (
    "Only ACT can be imported. To run another policy, serve it from its own code with openpi's protocol, and "
    "give its ws:// address to `deploy` or `eval` in place of a run. Or train on its episodes here: `train` "
    "reads LeRobot's and Diffusion Policy's."
)
_MARK = re.compile(r"(|.*\.)(query_embed|decoder_pos_embed)\.weight")
_LEROBOT = {
    r"^(encoder|decoder)\.": r"transformer.\1.",
    r"^vae_encoder\.": "encoder.",
    r"^vae_encoder_cls_embed": "cls_embed",
    r"^vae_encoder_robot_state_input_proj": "encoder_joint_proj",
    r"^vae_encoder_action_input_proj": "encoder_action_proj",
    r"^vae_encoder_latent_output_proj": "latent_proj",
    r"^vae_encoder_pos_enc": "pos_table",
    r"^encoder_robot_state_input_proj": "input_proj_robot_state",
    r"^encoder_latent_input_proj": "latent_out_proj",
    r"^encoder_img_feat_input_proj": "input_proj",
    r"^(encoder_1d_feature_pos_embed|encoder_robot_and_latent_pos_embed)": "additional_pos_embed",
    r"^decoder_pos_embed": "query_embed",
}
_BACKBONES = {r"^backbone\.(0\.)?(body\.)?": "backbones.0.", r"^(backbones\.\d+\.)(0\.)?body\.": r"\1"}
_BUFFERS = re.compile(r".*\.(bn\d|downsample\.1)\..*|pos_table")  # training changes none of these
_RESNETS = {
    (2, False): "resnet18",
    (6, False): "timm:resnet34",
    (6, True): "resnet50",
    (23, True): "timm:resnet101",
}
"""The ResNets, by the number of blocks in the third stage and whether those are bottlenecks."""
_DECODER = "transformer.decoder.layers."
# These rules, in order, turn our names into the original's.
_ORIGINAL = {
    r"^encoder\.backbone\.(\d+)\.backbone": r"backbones.\1",
    r"^encoder\.backbone": "backbones.0",
    r"^images\.projection": "input_proj",
    r"^latent_token": "latent_out_proj",
    r"^vector_token": "input_proj_robot_state",
    r"^leading_positions": "additional_pos_embed.weight",
    r"^step_positions": "query_embed.weight",
    r"^(encoder|decoder)_layers": r"transformer.\1.layers",
    r"^norm": "transformer.decoder.norm",
    r"^head": "action_head",
    r"^cvae\.summary_token": "cls_embed.weight",
    r"^cvae\.positions": "pos_table",
    r"^cvae\.vector_token": "encoder_joint_proj",
    r"^cvae\.action_tokens": "encoder_action_proj",
    r"^cvae\.layers": "encoder.layers",
    r"^cvae\.head": "latent_proj",
    r"(decoder.*)feed_forward\.norm": r"\1norm3",
    r"(cross_attention|feed_forward)\.norm": "norm2",
    r"attention\.norm": "norm1",
    r"cross_attention": "multihead_attn",
    r"attention": "self_attn",
    r"\.output": ".out_proj",
    r"feed_forward\.expand": "linear1",
    r"feed_forward\.contract": "linear2",
}
# What a prediction never depends on, if it is left over: the CVAE's parts, and layers that are never called.
_UNUSED = re.compile(
    r"(is_pad_head|cls_embed|encoder_(joint|action)_proj|latent_proj|encoder)\..*"
    r"|transformer\.decoder\.layers\.[1-9]\d*\.(self_attn|multihead_attn|linear\d|norm\d)\..*"
    r"|pos_table|backbones\.\d+\.fc\..*|backbones\.[1-9]\d*\.(conv1|bn1|layer\d)\..*|(qpos|action)_(mean|std)"
)


def find_network(tensors: State, chosen: str | None, path: Path) -> State:
    """Return the tensors of the file's one ACT, or of the one under `chosen`, without any prefix."""
    networks = {}
    for match in filter(None, map(_MARK.fullmatch, tensors)):
        prefix = match[1]
        own = {name.removeprefix(prefix): t.float() for name, t in tensors.items() if name.startswith(prefix)}
        networks[prefix] = without_wrappers(own)
    if not networks:
        raise RobotstackError(
            f"{path} holds no ACT: it has no query_embed.weight, but {describe_tensors(tensors)}. "
            f"{OTHER_POLICIES}"
        )
    prefixes = [p for p in networks if p == chosen] or [p for p in networks if p.startswith(chosen or "")]
    if not prefixes or not all(same_tensors(networks[prefixes[0]], networks[p]) for p in prefixes[1:]):
        problem = "holds several policies" if prefixes else f"has no policy under {chosen!r}"
        choices = " or ".join(repr(f"{path}#{prefix}") for prefix in networks)
        raise RobotstackError(f"{path} {problem}. Give {choices} in place of its path.")
    prefix, state = prefixes[0], networks[prefixes[0]]
    if left_out := [name for name in tensors if not name.startswith(prefix)]:
        notify(f"The policy is under {prefix!r}. Not part of its network: {outline(left_out, prefix)}.")
    # A moving average often covers the parameters alone.
    for other, network in networks.items():
        if buffers := {n: t for n, t in network.items() if n not in state and _BUFFERS.fullmatch(n)}:
            notify(f"{prefix!r} lacks {len(buffers)} fixed tensors, which are taken from {other!r}.")
            state = state | buffers
    return state


def original_names(state: State) -> State:
    """Name the tensors as the original does, but put camera N's ResNet directly under `backbones.N.`."""
    if LEROBOT_MARK in state:
        state = renamed(state, _LEROBOT)
    state = renamed(state, _BACKBONES)
    if {"latent_pos.weight", "robot_state_pos.weight"} <= state.keys():  # AgileX's fork keeps the two apart
        rows = [state.pop("latent_pos.weight"), state.pop("robot_state_pos.weight")]
        state["additional_pos_embed.weight"] = torch.cat(rows)
    return state


def _count_layers(state: State, prefix: str) -> int:
    return len({name.removeprefix(prefix).split(".")[0] for name in state if name.startswith(prefix)})


def network_config(original: State, heads: int, output: str | None, path: Path) -> ActModelConfig:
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
    layers = _count_layers(original, _DECODER)
    # A layer that the head never reads gets no gradient, so its norm's bias is still 0.
    if output is None and layers > 1 and original[f"{_DECODER}{layers - 1}.norm3.bias"].any():
        raise RobotstackError(
            f"The last of the {layers} decoder layers in {path} is trained, which the original's never is. "
            "Give --decoder-output last if this fork's actions come from it (hs[-1]), or --decoder-output "
            "first if they come from hs[0], as in the original."
        )
    return ActModelConfig(
        chunk=chunk,
        width=width,
        heads=heads,
        feed_forward=len(original["transformer.encoder.layers.0.linear1.weight"]),
        encoder_layers=_count_layers(original, "transformer.encoder.layers."),
        decoder_layers=layers if output == "last" else 1,
        # The latent's token is there even in a fork with no CVAE, and ours comes with one.
        cvae_layers=_count_layers(original, "encoder.layers.") if _has_cvae(original) else 1,
        latent=latent,
    )


def empty_encoder(original: State, cameras: int, preprocessing: Preprocessing, path: Path) -> Encoder:
    kind = _count_layers(original, "backbones.0.layer3."), "backbones.0.layer1.0.conv3.weight" in original
    if kind not in _RESNETS:
        raise RobotstackError(
            f"{path} has no ResNet-18, 34, 50 or 101 as its backbone; it has "
            f"{outline(original, 'backbones.0.')}. Train on the same episodes instead."
        )
    config = named_config(_RESNETS[kind])
    architecture = SEPARATOR.join([config.architecture] * _used_backbones(original, cameras, path))
    return build_encoder(replace(config, architecture=architecture, preprocessing=preprocessing))


def _used_backbones(state: State, cameras: int, path: Path) -> int:
    """Return 1 if all cameras share a backbone, and otherwise the number of cameras."""
    count = _count_layers(state, "backbones.")
    if count > 1 and count != cameras:
        raise RobotstackError(
            f"{path} has a backbone for each of {count} cameras, not {cameras}. Name them all in --cameras."
        )
    # Some forks build one for each camera and call only the first, so the others never leave ImageNet's.
    stems = [state[f"backbones.{index}.conv1.weight"] for index in range(count)]
    if count > 2 and not torch.equal(*stems[:2]) and all(torch.equal(stems[1], stem) for stem in stems[2:]):
        notify(f"Only the first of the {count} backbones was trained, so all cameras use it.")
        return 1
    return max(count, 1)


def _has_cvae(original: State) -> bool:
    """Forks that train without it leave out its layers, or else its inputs and its output."""
    ends = any(name.startswith(("encoder_action_proj.", "latent_proj.")) for name in original)
    return ends and _count_layers(original, "encoder.layers.") > 0


def load_original(
    policy: Act, original: State, statistics: dict[str, np.ndarray], ignore: Sequence[str], path: Path
) -> None:
    """Every tensor of the file is used, or named as left out, or refused."""
    assert policy.encoder is not None
    left, own, has_cvae = dict(original), policy.state_dict(), _has_cvae(original)
    state = {"step_tokens": _attended_zeros(left, f"{_DECODER}0").expand(policy.chunk, -1)}
    for name, theirs in zip(own, renamed(own, _ORIGINAL), strict=True):
        if name == theirs or name.endswith("_tracked") or (name.startswith("cvae.") and not has_cvae):
            continue
        if part := re.fullmatch(r"(.*)\.(query|key|value)\.(\w+)", theirs):  # the original stacks these three
            stacked = f"{part[1]}.in_proj_{part[3]}"
            state[name] = original[stacked].chunk(3)[("query", "key", "value").index(part[2])]
            left.pop(stacked, None)
        else:
            state[name] = left.pop(theirs)
    state["images.projection.weight"] = state["images.projection.weight"].flatten(1)  # a 1 x 1 convolution
    state |= {name: torch.from_numpy(values) for name, values in statistics.items()}
    actions = len(policy.info.action_names)  # fewer than the file's, if a base's are left out
    for name in ("head.weight", "head.bias", "action_mean", "action_std"):
        state[name] = state[name][:actions]
    if has_cvae:
        state |= {name: state[name][0] for name in ("cvae.summary_token", "cvae.positions")}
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
    extra = [name for name in names if not _UNUSED.fullmatch(name)]
    unknown = [name for name in extra if not any(is_within(name, part) for part in ignore)]
    if unknown:
        parts = " ".join(dict.fromkeys([*ignore, *(name.split(".")[0] for name in unknown)]))
        raise RobotstackError(
            f"{path} has tensors that the original ACT lacks, such as {unknown[0]}, and its actions may "
            f"depend on them. If they serve only in training, add --ignore {parts}. Otherwise train on "
            "the same episodes instead."
        )
    if names:
        notify(f"Left out, as predictions do not use them: {outline(names, _DECODER)}.")


def _attended_zeros(original: State, layer: str) -> Tensor:
    """Return what a layer's self-attention makes of zeros, for which every value is the bias."""
    del original[f"{layer}.self_attn.in_proj_weight"]
    value = original.pop(f"{layer}.self_attn.in_proj_bias").chunk(3)[2]
    output, norm = (
        [original.pop(f"{layer}.{part}.{kind}") for kind in ("weight", "bias")]
        for part in ("self_attn.out_proj", "norm1")
    )
    return functional.layer_norm(functional.linear(value, *output), value.shape, norm[0], norm[1])
