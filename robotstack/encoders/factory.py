"""A name becomes an encoder with its weights; a stored config becomes one without."""

import math
import re
from dataclasses import replace
from pathlib import Path

from robotstack.core.messages import RobotstackError, notify
from robotstack.core.registry import ENCODERS
from robotstack.encoders.base import Encoder
from robotstack.encoders.catalogue import CONVNET, Source, catalogue, check_encoder_name, is_pretrained
from robotstack.encoders.config import EncoderConfig, Preprocessing, split_prefix, under_protocol
from robotstack.encoders.download import fetch
from robotstack.encoders.hf_models import build_hf_encoder, hf_tensors, load_hf_encoder
from robotstack.encoders.layouts import find_backbone, load_strictly
from robotstack.encoders.plugins import build_plugin_encoder, make_plugin_encoder
from robotstack.encoders.renaming import State
from robotstack.encoders.timm_models import SEPARATOR, PerCameraEncoder, TimmEncoder, is_vit, timm_record
from robotstack.encoders.untrained import CONVNET_SIDE, ConvNet, calibrate_batch_norm
from robotstack.encoders.weights import read_tensors


def make_encoder(name: str, *, weights: str | Path | None = None, protocol: str | None = None) -> Encoder:
    """Make a frozen encoder on the CPU: a registered name, `timm:NAME`, `hf:REPO` or `scratch[:NAME]`.

    `weights` is a local file to use in place of the download; `FILE#PREFIX` picks one of several networks
    in it. `protocol` "hu" or "burns" gives that paper's preprocessing. With any other, the encoder sees
    the whole frame. An untrained encoder draws its weights from torch's global generator.
    """
    check_encoder_name(name)
    if name.startswith("hf:"):
        return load_hf_encoder(name, weights, protocol)
    if name in ENCODERS and name not in catalogue():
        return make_plugin_encoder(name, weights, protocol)
    config = named_config(name, protocol)
    if is_pretrained(name):
        return _load_timm_encoder(config, weights)
    if weights is not None:
        raise RobotstackError(
            f"The encoder {name} is untrained, and takes no weights. "
            f"To load {weights}, name its architecture as timm:NAME."
        )
    encoder = build_encoder(config)
    calibrate_batch_norm(encoder)
    return encoder


def build_encoder(config: EncoderConfig) -> Encoder:
    """Build the network with arbitrary weights, for a checkpoint to fill. It downloads and reads nothing."""
    if config.is_from_plugin:
        return build_plugin_encoder(config)
    if config.architecture == CONVNET:
        return ConvNet(config)
    if SEPARATOR in config.architecture:
        return PerCameraEncoder(config)
    if config.transformers_config is None:
        return TimmEncoder(config)
    return build_hf_encoder(config)


def named_config(name: str, protocol: str | None = None) -> EncoderConfig:
    """Return the config of a built-in name, `timm:NAME` or `scratch:NAME`, with no download."""
    if row := catalogue().get(name):
        size = (CONVNET_SIDE, CONVNET_SIDE) if name == CONVNET else None
        config = EncoderConfig(
            name,
            row.architecture,
            Preprocessing(row.mean, row.std, size, interpolation=row.interpolation),
            heads=row.heads,
            pool=row.pool,
            projection=row.size if row.projection else 0,
            antialias_positions=row.antialias_positions,
        )
        return under_protocol(config, protocol, crop=row.burns_view == "crop")
    architecture = name.partition(":")[2]
    record, vit = timm_record(architecture), is_vit(architecture)
    if record.input_size[0] != 3:
        raise RobotstackError(f"{name} does not take RGB images. Choose another encoder.")
    size = tuple(record.input_size[1:]) if record.fixed_input_size and not vit else None
    preprocessing = Preprocessing(tuple(record.mean), tuple(record.std), size)
    config = EncoderConfig(name, architecture, preprocessing, antialias_positions=vit)
    return under_protocol(config, protocol, crop=not vit)


def stored_tensors(name: str, weights: str | Path | None = None) -> State:
    """Return all that a pretrained encoder's file holds, with any head that the encoder leaves out."""
    if name.startswith("hf:"):
        return hf_tensors(name, weights)[1]
    return read_tensors(fetch(name, _source(name)) if weights is None else split_prefix(weights)[0])


def _source(name: str) -> Source:
    if (row := catalogue().get(name)) and row.source:
        return row.source
    architecture = name.partition(":")[2]
    record = timm_record(architecture)
    if record.hf_hub_id:
        return Source(record.hf_hub_id, (record.hf_hub_filename,) if record.hf_hub_filename else Source.files)
    if record.url:
        return Source(url=record.url)
    raise RobotstackError(
        f"timm has no pretrained weights for {architecture}. Give a file with --weights, "
        f"or choose scratch:{architecture} for an untrained encoder."
    )


def _load_timm_encoder(config: EncoderConfig, weights: str | Path | None) -> Encoder:
    name, row, own_file = config.name, catalogue().get(config.name), weights is not None
    path, chosen = (fetch(name, _source(name)), None) if weights is None else split_prefix(weights)
    tensors, encoder = read_tensors(path), TimmEncoder(config)
    # Some of timm's records point to a file in its authors' layout, which timm converts as it loads.
    if not own_file and not row:
        tensors = encoder.convert(tensors)
    # For a transformer, timm's converter would also resize another model's tensors until they fit.
    convert = encoder.convert if own_file and re.search("convnext|dinov3", config.architecture) else None
    usual = (*row.prefixes, "") if row and row.prefixes else ()
    names = encoder.backbone.state_dict()
    state = find_backbone(tensors, names, usual, path, name, chosen=chosen, convert=convert, report=own_file)
    if side := _other_position_grid(encoder, state):
        encoder = TimmEncoder(replace(config, position_grid=side))
    load_strictly(encoder.backbone, state, path, name)
    if own_file and not row and "." not in config.architecture:
        notify(
            f"{name} normalises with mean {config.preprocessing.mean} and std {config.preprocessing.std}. "
            f"If {path.name} was trained with others, choose a timm:{config.architecture}.TAG that has them."
        )
    return encoder


def _other_position_grid(encoder: TimmEncoder, state: State) -> int | None:
    """Return the side of the file's grid of positions, if the ViT was trained at another size than timm's."""
    own, stored = getattr(encoder.backbone, "pos_embed", None), state.get("pos_embed")
    if not encoder.patch or own is None or stored is None or stored.ndim != 3 or stored.shape == own.shape:
        return None
    patches = stored.shape[1] - own.shape[1] + encoder.backbone.patch_embed.num_patches
    side = math.isqrt(max(patches, 0))
    return side if side * side == patches else None
