"""Other libraries' names for a backbone's tensors, turned into timm's."""

import re

import torch
from torch import Tensor

State = dict[str, Tensor]

_TRANSFORMERS_DINOV2 = {
    r"^embeddings\.patch_embeddings\.projection": "patch_embed.proj",
    r"^embeddings\.position_embeddings": "pos_embed",
    r"^embeddings\.": "",
    r"^encoder\.layer\.": "blocks.",
    r"attention\.attention\.": "attn.",
    r"attention\.output\.dense": "attn.proj",
    r"layer_scale(\d)\.lambda1": r"ls\1.gamma",
    r"^layernorm": "norm",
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
FOREIGN_MARKS = ("embeddings.cls_token", "class_embedding", "conv1.conv.weight")
"""One name from each of the layouts above, by which it is recognised."""


def timm_names(state: State) -> State:
    """The same backbone as timm names it. Raises KeyError for a tensor that a conversion needs."""
    if "embeddings.cls_token" in state:
        state = _join_qkv(_renamed(state, _TRANSFORMERS_DINOV2))
    elif "class_embedding" in state:
        state = _from_openai_clip(_renamed(state, _OPENAI_CLIP))
    elif "conv1.conv.weight" in state:
        state = _renamed(state, _MMCV_RESNET)
    return _from_dinov2_registers(dict(state)) if "register_tokens" in state else state


def _renamed(state: State, rules: dict[str, str]) -> State:
    for pattern, replacement in rules.items():
        state = {re.sub(pattern, replacement, name): tensor for name, tensor in state.items()}
    return state


def _join_qkv(state: State) -> State:
    for name in [name for name in state if ".query." in name]:
        parts = [state.pop(name.replace("query", part)) for part in ("query", "key", "value")]
        state[name.replace("query", "qkv")] = torch.cat(parts)
    return state


def _from_openai_clip(state: State) -> State:
    state["cls_token"] = state.pop("class_embedding")[None, None]
    state["pos_embed"] = state.pop("positional_embedding")[None]
    state["head.weight"] = state.pop("proj").T
    state["head.bias"] = torch.zeros(len(state["head.weight"]))  # CLIP's projection has none
    return state


def _from_dinov2_registers(state: State) -> State:
    # With registers, timm keeps positions for the patches alone.
    state["reg_token"] = state.pop("register_tokens")
    state["cls_token"] = state["cls_token"] + state["pos_embed"][:, :1]
    state["pos_embed"] = state["pos_embed"][:, 1:]
    return state
