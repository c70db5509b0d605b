"""A checkpoint is a folder that holds a whole policy, and loads with no network and no dataset."""

import filecmp
import shutil
from collections.abc import Mapping
from contextlib import suppress
from pathlib import Path

import torch
from torch import Tensor, nn

from robotstack.core.config import from_plain, to_plain, with_defaults
from robotstack.core.files import atomic_path, cache_folder, partial_path, publish, write_bytes, write_json
from robotstack.core.messages import RobotstackError
from robotstack.core.paths import relative_paths
from robotstack.core.registry import ENCODERS, METHODS
from robotstack.data.images import encode_png
from robotstack.encoders.base import Encoder
from robotstack.encoders.factory import build_encoder
from robotstack.policies import runs
from robotstack.policies.acceleration import Accelerator, memory_advice
from robotstack.policies.base import Policy
from robotstack.policies.tensors import read_tensors, require_same_layout, write_tensors
from robotstack.policies.transforms import Transform, build_transform


def policy_class(method: str, plugin: str | None = None) -> type[Policy]:
    """A checkpoint can only name a registered method, and never code to run."""
    return METHODS.find(method, plugin).policy_class


def load_policy(
    path: str | Path, *, checkpoint: runs.Which = "auto", device: str = "auto", eager: bool = False
) -> Policy:
    """Load a run, `RUN@best`, `RUN@STEP` or a checkpoint's folder, on a GPU where there is one."""
    found = runs.find_checkpoint(path, checkpoint)
    accelerator = Accelerator(device, eager)
    with torch.random.fork_rng(devices=[]):  # building a network draws weights, which are then replaced
        policy = _read_policy(found.folder, found.description)
    policy.derivation = found.description.derivation
    policy.reference_frames, policy.monitor = found.reference_frames(), found.monitor()
    with memory_advice("Free it of other work, or choose another --device."):
        return policy.eval().run_on(accelerator)


def save_checkpoint(
    folder: Path,
    policy: Policy,
    progress: runs.Progress,
    training: Mapping[str, Tensor] | None = None,
    frozen_encoder: Path | None = None,
) -> None:
    """The folder appears whole or not at all. `frozen_encoder` is an earlier checkpoint's file, to link."""
    encoder = policy.encoder
    finetuned = encoder is not None and any(parameter.requires_grad for parameter in encoder.parameters())
    description = runs.Description(
        method=policy.method,
        model=to_plain(policy.config),
        encoder=encoder.config if encoder else None,
        finetuned=finetuned,
        info=policy.info,
        progress=progress,
        reference_frames=bool(policy.reference_frames),
        method_plugin=METHODS.plugin_of(policy.method),
        encoder_plugin=ENCODERS.plugin_of(encoder.config.name) if encoder else None,
        transforms=tuple(transform.stored() for transform in policy.transform_list),
        derivation=policy.derivation,
    )
    partial = partial_path(folder)
    partial.mkdir(parents=True)
    try:
        content = relative_paths(to_plain(description), folder)
        write_json(partial / runs.DESCRIPTION_FILE, "checkpoint", runs.CHECKPOINT_VERSION, content)
        write_tensors(partial / runs.WEIGHTS_FILE, _own_tensors(policy))
        if encoder and finetuned:
            write_tensors(partial / runs.ENCODER_FILE, encoder.state_dict())
        elif encoder:
            _store_frozen(encoder, partial / runs.ENCODER_FILE, frozen_encoder)
        for transform in policy.transform_list:
            if tensors := transform.state_dict():
                write_tensors(partial / transform.stored().file, tensors)
        if policy.monitor:
            write_bytes(partial / runs.MONITOR_FILE, policy.monitor.to_bytes())
        policy.reader.save(partial)
        if training:
            write_tensors(partial / runs.TRAINING_FILE, training)
        for index, camera in enumerate(policy.info.cameras if policy.reference_frames else ()):
            write_bytes(partial / f"reference_{index}.png", encode_png(policy.reference_frames[camera]))
        publish(partial, folder)
        policy.reader.stored_in(folder)
    finally:
        shutil.rmtree(partial, ignore_errors=True)


def _own_tensors(policy: Policy) -> dict[str, Tensor]:
    return {name: tensor for name, tensor in policy.state_dict().items() if not name.startswith("encoder.")}


def _store_frozen(encoder: Encoder, path: Path, earlier: Path | None) -> None:
    """Checkpoints and runs share one copy by hard links, on file systems that allow it."""
    if earlier:
        with suppress(OSError):
            return path.hardlink_to(earlier)
    write_tensors(path, encoder.state_dict())
    shared = cache_folder("frozen") / f"{encoder.fingerprint()}.safetensors"
    with suppress(OSError):
        shared.parent.mkdir(parents=True, exist_ok=True)
        if not shared.exists():
            shared.hardlink_to(path)
        elif filecmp.cmp(shared, path, shallow=False):
            with atomic_path(path) as link:
                link.hardlink_to(shared)
    return None


def _read_policy(folder: Path, description: runs.Description) -> Policy:
    kind, source = policy_class(description.method, description.method_plugin), folder / runs.DESCRIPTION_FILE
    config: object = from_plain(kind.config_type, with_defaults(kind.config_type, description.model), source)
    if bool(description.encoder) != bool(description.info.cameras):
        raise RobotstackError(f"{source} has only one of an encoder and cameras. Restore it from a copy.")
    encoder = None
    if description.encoder:
        if description.encoder_plugin:
            ENCODERS.find(description.encoder.name, description.encoder_plugin)
        encoder = build_encoder(description.encoder)
        _fill(encoder, folder / runs.ENCODER_FILE)
    tensors = read_tensors(folder / runs.WEIGHTS_FILE)
    with torch.device("meta"):  # takes no memory, whatever sizes the description claims
        wanted = _own_tensors(kind(config, description.info, encoder))
    require_same_layout(tensors, wanted, folder / runs.WEIGHTS_FILE)
    # Built again, for the tensors that the constructor works out and no file holds.
    policy = kind(config, description.info, encoder)
    policy.load_state_dict(tensors, strict=False)
    policy.reader.load(folder)
    if any((policy.get_buffer(f"{name}_std") <= 0).any() for name in ("qpos", "state", "action")):
        raise RobotstackError(
            f"{folder / runs.WEIGHTS_FILE} has a standard deviation of zero or less. Restore it from a copy."
        )
    policy.set_transforms([build_transform(stored, policy, source) for stored in description.transforms])
    for transform in policy.transform_list:
        if transform.state_dict():
            _fill(transform, folder / transform.stored().file)
    return policy


def _fill(module: nn.Module, path: Path) -> None:
    tensors = read_tensors(path)
    if isinstance(module, Transform):
        with suppress(KeyError, RuntimeError):  # a damaged file, which the next line describes
            tensors = module.migrated(tensors)
    require_same_layout(tensors, module.state_dict(), path)
    module.load_state_dict(tensors)
