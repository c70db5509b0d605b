"""This module turns the names that other libraries give to a backbone's tensors into its own."""

import re
from collections import defaultdict
from collections.abc import Callable, Iterable, Iterator, Mapping
from contextlib import suppress
from typing import Any

import torch
from torch import Tensor

State = dict[str, Tensor]

# What DataParallel, torch.compile, activation checkpointing and FSDP put into names, at any depth.
_WRAPPERS = re.compile(r"(?<![^.])(module|_orig_mod|_checkpoint_wrapped_module|_fsdp_wrapped_module)\.")
_NUMBERS = re.compile(r"(?<![^.])(\d+\.)+")

_TRANSFORMERS_VIT = {  # and its DINOv2
    r"^embeddings\.patch_embeddings\.projection": "patch_embed.proj",
    r"^embeddings\.position_embeddings": "pos_embed",
    r"^embeddings\.": "",
    r"^encoder\.layer\.": "blocks.",
    r"attention\.attention\.": "attn.",
    r"attention\.output\.dense": "attn.proj",
    r"layer_scale(\d)\.lambda1": r"ls\1.gamma",
    r"^layernorm": "norm",
    r"layernorm_before": "norm1",
    r"layernorm_after": "norm2",
    r"intermediate\.dense": "mlp.fc1",
    r"output\.dense": "mlp.fc2",
}
_TRANSFORMERS_RESNET = {
    r"^embedder\.embedder\.": "layer.0.",
    r"^encoder\.stages\.(\d)\.layers": lambda match: f"layer{int(match[1]) + 1}",
    r"layer\.(\d)\.convolution": lambda match: f"conv{int(match[1]) + 1}",
    r"layer\.(\d)\.normalization": lambda match: f"bn{int(match[1]) + 1}",
    r"shortcut\.convolution": "downsample.0",
    r"shortcut\.normalization": "downsample.1",
}
_TORCHVISION_VIT = {
    r"^class_token": "cls_token",
    r"^conv_proj": "patch_embed.proj",
    r"^encoder\.pos_embedding": "pos_embed",
    r"^encoder\.layers\.encoder_layer_": "blocks.",
    r"^encoder\.ln": "norm",
    r"\.ln_(\d)": r".norm\1",
    r"self_attention\.in_proj_": "attn.qkv.",
    r"self_attention\.out_proj": "attn.proj",
    r"mlp\.(0|linear_1)": "mlp.fc1",
    r"mlp\.(3|linear_2)": "mlp.fc2",
}
_OPENAI_CLIP = {
    r"^conv1": "patch_embed.proj",
    r"^transformer\.resblocks": "blocks",
    r"^ln_pre": "norm_pre",
    r"^ln_post": "norm",
    r"\.ln_(\d)": r".norm\1",
    r"in_proj_": "qkv.",
    r"out_proj": "proj",
    r"c_fc": "fc1",
    r"c_proj": "fc2",
}
_MMCV_RESNET = {  # VFS's training files
    r"conv(\d)\.conv\.": r"conv\1.",
    r"conv(\d)\.bn\.": r"bn\1.",
    r"downsample\.conv\.": "downsample.0.",
    r"downsample\.bn\.": "downsample.1.",
}


def renamings(
    state: State, wanted: State, convert: Callable[[State], State] | None = None
) -> Iterator[tuple[str, State]]:
    """Yield the ways to read `state` as the state dict `wanted`, each with a description, plainest first."""
    yield "", state
    if all(_WRAPPERS.match(name) for name in state):  # the network starts under a longer prefix
        return
    state = without_wrappers(state)
    yield "", state
    with suppress(KeyError, IndexError, RuntimeError):  # a tensor is missing, so it is not that layout
        state = timm_names(state)
        yield "with its tensors renamed", state
    # DINOv2's training code groups its blocks, which keep their numbers: block 7 may be `blocks.2.7`.
    if len(joined := renamed(state, {r"^blocks\.\d+\.(?=\d+\.)": "blocks."})) == len(state):
        yield "with its chunks of blocks joined", joined
    yield "with its layers renumbered in order", _renumbered(state, wanted)
    yield "as a Sequential of the network's layers", _from_sequential(state, wanted)
    if convert:
        with suppress(Exception):  # timm's converters assume that they have the right file
            yield "as timm converts its authors' layout", convert(dict(state))


def without_wrappers(state: State) -> State:
    unwrapped = {_WRAPPERS.sub("", name): tensor for name, tensor in state.items()}
    return unwrapped if len(unwrapped) == len(state) else state


def timm_names(state: State) -> State:
    """Rename a backbone as timm names it. Raise KeyError for a missing tensor that a conversion needs."""
    if "embeddings.cls_token" in state:
        state = renamed(state, _TRANSFORMERS_VIT)
        for name in [name for name in state if ".query." in name]:
            parts = [state.pop(name.replace("query", part)) for part in ("query", "key", "value")]
            state[name.replace("query", "qkv")] = torch.cat(parts)
    elif "embedder.embedder.convolution.weight" in state:
        state = renamed(state, _TRANSFORMERS_RESNET)
    elif "class_token" in state:
        state = renamed(state, _TORCHVISION_VIT)
    elif "class_embedding" in state:
        state = renamed(state, _OPENAI_CLIP)
        state["cls_token"] = state.pop("class_embedding")[None, None]
        state["pos_embed"] = state.pop("positional_embedding")[None]
        state["head.weight"] = state.pop("proj").T
        state["head.bias"] = torch.zeros(len(state["head.weight"]))  # CLIP's projection has none
    elif "conv1.conv.weight" in state:
        state = renamed(state, _MMCV_RESNET)
    if "register_tokens" in state:  # DINOv2 with registers, where timm keeps positions for the patches alone
        state = renamed(state, {"^register_tokens$": "reg_token"})
        state["cls_token"] = state["cls_token"] + state["pos_embed"][:, :1]
        state["pos_embed"] = state["pos_embed"][:, 1:]
    return state


def renamed(state: State, rules: Mapping[str, Any]) -> State:
    for pattern, replacement in rules.items():
        state = {re.sub(pattern, replacement, name): tensor for name, tensor in state.items()}
    return state


def _renumbered(state: State, wanted: State) -> State:
    """Names that differ only in their numbers are paired in order, if there are as many of each."""
    theirs, ours = _numbered_series(state), _numbered_series(wanted)
    paired: State = {}
    for pattern, names in theirs.items():
        new_names = ours[pattern] if len(ours[pattern]) == len(names) else names
        paired.update(zip(new_names, map(state.__getitem__, names), strict=True))
    return paired


def _numbered_series(names: Iterable[str]) -> dict[str, list[str]]:
    series = defaultdict(list)
    for name in sorted(names, key=lambda name: [int(part) for part in name.split(".") if part.isdecimal()]):
        series[_NUMBERS.sub("#.", name)].append(name)
    return series


def _from_sequential(state: State, wanted: State) -> State:
    """`nn.Sequential(*model.children())` numbers the top-level layers: `layer1` of a ResNet becomes `4`."""
    numbers = sorted({name.split(".")[0] for name in state if _NUMBERS.match(name)}, key=int)
    layers = dict.fromkeys(name.split(".")[0] for name in wanted)
    rules = {rf"^{number}\.": f"{layer}." for number, layer in zip(numbers, layers, strict=False)}
    return renamed(state, rules)
