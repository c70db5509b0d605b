"""This module makes the policy from which a training starts: its last, another run's, or a new one."""

from collections.abc import Sequence
from dataclasses import replace
from pathlib import Path
from typing import cast

import numpy as np
import torch

from robotstack.core.config import differences, to_plain
from robotstack.core.messages import RobotstackError, warn
from robotstack.data.episode import Episode
from robotstack.data.formats import units
from robotstack.encoders.base import Encoder
from robotstack.encoders.config import SEEN_SIDE
from robotstack.encoders.factory import make_encoder
from robotstack.policies.acceleration import Accelerator
from robotstack.policies.base import ImitationPolicy, Policy
from robotstack.policies.checkpoint import load_policy, policy_class
from robotstack.policies.info import PolicyInfo
from robotstack.policies.relative import why_not_relative
from robotstack.policies.transform_catalogue import JPEG_MATCHING, RELATIVE_ACTIONS, StoredTransform
from robotstack.policies.transforms import TransformList, build_transform
from robotstack.training.config import RunConfig
from robotstack.training.demonstrations import usual_compression
from robotstack.training.pretrained import Pretrained
from robotstack.training.sighted import count_looks

_LEAST_SHARE = 0.3  # of the widest joint's scale, that an action's has
_WIDER = 3.0  # standard deviations: actions within this are learned as well on the scale that the policy has


def starting_policy(
    config: RunConfig,
    info: PolicyInfo,
    last: Path | None,
    accelerator: Accelerator,
    pretrained: Pretrained | None = None,
    episodes: Sequence[Episode] = (),
) -> Policy:
    """`episodes` are those that it will learn from, to which new transforms are fitted."""
    if last:
        policy = load_policy(last, device="cpu")
    elif pretrained:
        policy = _inherited_policy(config, info, pretrained)
    else:
        accelerator.seed(config.seed)
        encoder = _fitted_encoder(config, info) if info.cameras else None
        model = config.model  # type: ignore[attr-defined]
        if hasattr(model, "looks"):
            model = replace(model, looks=count_looks(episodes, tuple(info.cameras)))
        policy = policy_class(config.method)(model, info, encoder)
        if info.tasks:
            policy.task_codes.copy_(torch.from_numpy(policy.reader.fit()))
    if not last:
        _set_transforms(policy, config, episodes, inherited=pretrained is not None)
        share = getattr(config, "horizon_share", None)
        if share and info.signature.actions.kind == "absolute":
            policy.info = replace(policy.info, horizon=max(1, round(share * policy.chunk)))
    if policy.encoder:
        policy.encoder.set_trainable(config.finetune, policy.feature)
    policy.info = replace(policy.info, precision={"updates": accelerator.precision, "predictions": "float32"})
    return policy.run_on(accelerator)


@torch.no_grad()
def _set_transforms(policy: Policy, config: RunConfig, episodes: Sequence[Episode], inherited: bool) -> None:
    """Keep a pretrained policy's own, and fit the new ones. JPEG matching follows the new data."""
    joints = len(policy.info.joint_names)
    transforms = [transform for transform in policy.transform_list if transform.name != JPEG_MATCHING]
    if (
        config.match_jpeg
        and not config.finetune
        and (jpeg := usual_compression(episodes, policy.info.cameras))
    ):
        transforms.insert(
            0, build_transform(StoredTransform(JPEG_MATCHING, to_plain(jpeg)), policy, "--match-jpeg")
        )
    wanted = [StoredTransform(name) for name in getattr(config, "transforms", ())]
    relative, obstacle = getattr(config, "relative_actions", False), why_not_relative(policy.info)
    if obstacle and (relative or StoredTransform(RELATIVE_ACTIONS) in wanted):
        raise RobotstackError(f"--relative-actions takes offsets from the measured joints, and {obstacle}.")
    if relative is not False and not (obstacle or inherited):
        wanted.append(StoredTransform(RELATIVE_ACTIONS))
    for stored in wanted:
        if stored.name not in (transform.name for transform in transforms):
            new = build_transform(stored, policy, f"The transform {stored.name}")
            new.fit(TransformList(transforms).episodes(episodes, joints))
            transforms.append(new)
    policy.set_transforms(transforms)


@torch.no_grad()
def share_joint_scales(policy: Policy) -> None:
    """Give the arms' joints the widest one's scale as inputs, and at least a share of it as actions.

    A parked joint's reading differs only between episodes, so on its own scale it would name the episode.
    """
    info = policy.info
    scales = [(policy.qpos_std, info.joint_names, 1.0)]
    if info.signature.actions.kind == "absolute":
        scales.append((policy.action_std, info.action_names, _LEAST_SHARE))
    for std, names, share in scales:
        hand, angle = (torch.from_numpy(kind(names)).to(std.device) for kind in (units.hands, units.angles))
        if (arm := angle & ~hand).any() and not units.only_numbered(units.bare(names)):
            widest = share * std[arm].max()
            std[arm] = std[arm].clamp(min=widest)
            if hand.any():  # it may be in other units, so it comes only so near to the arms' scale
                std[hand] = std[hand].clamp(min=widest.minimum(2 * share * std[hand].max()))


@torch.no_grad()
def widen_action_scale(policy: ImitationPolicy, actions: np.ndarray) -> None:
    """Fit a trained policy's scale to actions that go much further, and leave its predictions as they are.

    A joint that hardly moved before would otherwise have targets in the hundreds. As in PopArt (van Hasselt
    et al. 2016), the last layer shrinks by the factor by which the scale grows.
    """
    normalised = (actions - policy.action_mean.cpu().numpy()) / policy.action_std.cpu().numpy()
    reach = np.sqrt(np.square(normalised).mean(0))
    if (layer := policy.output_layer()) is not None:
        factors = torch.from_numpy(np.where(reach > _WIDER, reach, 1)).to(layer.weight)
        policy.action_std *= factors
        layer.weight.div_(factors[:, None])
        layer.bias.div_(factors)
    elif reach.max() > _WIDER:
        warn(
            f"{policy.info.action_names[reach.argmax()]} ranges {reach.max():.0f} times as far in this "
            f"data as the run was scaled for, and this {policy.method} cannot be rescaled without changing "
            "what it predicts. It may not learn that range: compare with a run without --init-from."
        )


def _inherited_policy(config: RunConfig, info: PolicyInfo, pretrained: Pretrained) -> Policy:
    """Return the other run's weights, statistics and transforms, as a policy of the new data."""
    source = load_policy(pretrained.checkpoint.folder, device="cpu")
    known = source.info
    info = replace(info, training_seeds=tuple(sorted({*info.training_seeds, *known.training_seeds})))
    info = replace(info, horizon=known.horizon, episode_steps=info.episode_steps or known.episode_steps)
    if info.spec is None:  # ALOHA's own files do not name their robot
        info = replace(info, spec=known.spec, scene=known.scene)
    policy = type(source)(config.model, info, source.encoder)  # type: ignore[attr-defined]
    policy.set_transforms(source.transform_list)
    if added := set(getattr(config, "transforms", ())) - {each.name for each in source.transform_list}:
        raise RobotstackError(
            f"{pretrained.checkpoint.run} learned without the transform {min(added)}, and its weights depend "
            "on that. Leave out --transforms, or --init-from."
        )
    changes = list(differences(to_plain(source.config), to_plain(policy.config)))
    weights = source.state_dict()
    if info.tasks:  # the network knows its earlier tasks by their codes
        weights["task_codes"] = codes = torch.from_numpy(policy.reader.fit(source.reader))
        codes[: len(known.tasks)] = source.task_codes
    shapes = [{name: value.shape for name, value in each.items()} for each in (weights, policy.state_dict())]
    if alike := shapes[0] == shapes[1]:
        policy.load_state_dict(weights)
    if alike and changes:  # settings of the loss or of dropout may change, whichever those are
        blank = known.blank_observation()
        alike = np.array_equal(source.predict(blank, seed=0), policy.predict(blank, seed=0))
    if not alike:
        raise RobotstackError(
            f"{pretrained.checkpoint.run} has another network: {'; '.join(changes[:3])}. "
            "Leave out those --model settings, or --init-from."
        )
    cast(ImitationPolicy, policy).restart_training()
    policy.derivation = source.derivation
    return policy


def _fitted_encoder(config: RunConfig, info: PolicyInfo) -> Encoder:
    """Frames that are smaller than the papers' were made so to save time, and are not enlarged again."""
    small = max(max(size) for size in info.cameras.values()) < SEEN_SIDE
    protocol = config.protocol or (info.spec.protocol if info.spec else None)
    whole = small or config.input_size
    encoder = make_encoder(config.encoder, weights=config.weights, protocol=None if whole else protocol)
    own_size = encoder.config.preprocessing.size
    if own_size and config.input_size not in (None, own_size):
        warn(f"{config.encoder} takes only {own_size[0]} x {own_size[1]} pixels, so input_size is not used.")
    seen_size = own_size or config.input_size
    largest, most = max(info.cameras.values(), key=max), getattr(config, "max_side", None)
    if not seen_size and most and max(largest) > most:
        seen_size = max(1, largest[0] * most // max(largest)), max(1, largest[1] * most // max(largest))
    preprocessing = replace(encoder.config.preprocessing, size=seen_size, blur=config.blur)
    encoder.configure(replace(encoder.config, preprocessing=preprocessing, token_stride=config.token_stride))
    # A network that pools the tokens takes any grid, and only prefers a fine one.
    if (stride := config.token_stride) and not getattr(config.model, "mlp", False):  # type: ignore[attr-defined]
        size = next(iter(info.cameras.values()))
        # Strides double from stage to stage, and an unpadded convolution loses a few rows besides.
        if encoder.input_size(size)[0] > 1.5 * stride * encoder.grid(size)[0]:
            warn(
                f"{config.encoder} has no tokens {stride} pixels apart, so it gives those of its last layer."
            )
    return encoder
