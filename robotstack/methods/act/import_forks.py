"""Finds ACT among a checkpoint's tensors, and gives a fork's tensors the names that the original has."""

import re
from pathlib import Path

import torch

from robotstack.core.errors import RobotstackError
from robotstack.core.progress import notify
from robotstack.encoders.renaming import State, renamed, without_wrappers
from robotstack.encoders.weights import describe_tensors, outline, same_tensors

LEROBOT_MARK = "decoder_pos_embed.weight"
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


def find_network(tensors: State, chosen: str | None, path: Path) -> State:
    """The tensors of the file's one ACT, or of the one under `chosen`, without prefixes and wrappers."""
    networks = {}
    for match in filter(None, map(_MARK.fullmatch, tensors)):
        prefix = match[1]
        own = {name.removeprefix(prefix): t.float() for name, t in tensors.items() if name.startswith(prefix)}
        networks[prefix] = without_wrappers(own)
    if not networks:
        raise RobotstackError(
            f"{path} holds no ACT: it has no query_embed.weight, but {describe_tensors(tensors)}. "
            "Give a checkpoint of an ACT policy; other policies, such as Diffusion, cannot be imported."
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
    """As the original names them, except that camera N's ResNet is directly under `backbones.N.`."""
    if LEROBOT_MARK in state:
        state = renamed(state, _LEROBOT)
    state = renamed(state, _BACKBONES)
    if {"latent_pos.weight", "robot_state_pos.weight"} <= state.keys():  # AgileX's fork keeps the two apart
        rows = [state.pop("latent_pos.weight"), state.pop("robot_state_pos.weight")]
        state["additional_pos_embed.weight"] = torch.cat(rows)
    return state


def count_layers(state: State, prefix: str) -> int:
    return len({name.removeprefix(prefix).split(".")[0] for name in state if name.startswith(prefix)})


def used_backbones(state: State, cameras: int, path: Path) -> int:
    """One, which all cameras share, or one for each."""
    count = count_layers(state, "backbones.")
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
