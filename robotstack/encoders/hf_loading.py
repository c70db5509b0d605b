"""Loads `hf:REPO` from the hub, or from a folder that `save_pretrained` wrote."""

import inspect
import json
import re
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

import torch

from robotstack.core.config import from_plain
from robotstack.core.errors import RobotstackError
from robotstack.core.progress import notify
from robotstack.encoders.config import EncoderConfig, Preprocessing, split_prefix
from robotstack.encoders.download import hub_file
from robotstack.encoders.hf_models import HfEncoder, model_settings, plain_vit_patch, resolve
from robotstack.encoders.protocols import under_protocol
from robotstack.encoders.renaming import State, without_wrappers
from robotstack.encoders.weights import outline, read_tensors

_WEIGHT_FILES = ("model.safetensors", "model.safetensors.index.json", "pytorch_model.bin")
_FIRST_LAYER = re.compile(r"(|.*?\.)(embeddings\.patch_embedding|embedder\.embedder\.)")


def load_hf_encoder(name: str, weights: str | Path | None, protocol: str | None) -> HfEncoder:
    repo = name.removeprefix("hf:")
    model_class, model_config, arguments = resolve(name, _read_json(_file(repo, "config.json")))
    preprocessing = _preprocessing(
        _file(repo, "preprocessor_config.json"), _only_size(model_class, model_config)
    )
    settings = model_settings(json.loads(model_config.to_json_string(use_diff=False)))
    config = EncoderConfig(name, model_config.model_type, preprocessing, transformers_config=settings)
    path, tensors = hf_tensors(name, weights)
    with _quiet_transformers():
        # from_pretrained, since it knows the names under which older versions saved each tensor.
        model, report = model_class.from_pretrained(
            None,
            config=model_config,
            state_dict=tensors,
            dtype=torch.float32,
            ignore_mismatched_sizes=True,
            output_loading_info=True,
            **arguments,
        )
    _refuse_misfit(report, model, path, name)
    return HfEncoder(under_protocol(config, protocol, crop=plain_vit_patch(model_config) is None), model)


def hf_tensors(name: str, weights: str | Path | None) -> tuple[Path, State]:
    if weights is None:
        return _stored_tensors(name.removeprefix("hf:"))
    path, prefix = split_prefix(weights)
    if path.is_dir():
        return _stored_tensors(str(path))
    tensors = read_tensors(path)
    if prefix is None:
        # transformers renames tensors as it loads them, so the model is found by its first layer alone.
        found = sorted({match[1] for key in tensors if (match := _FIRST_LAYER.match(key))})
        if len(found) > 1:
            choices = " or ".join(f"--weights {f'{path}#{start}'!r}" for start in found)
            raise RobotstackError(f"{path} holds several networks. Choose one with {choices}.")
        prefix = found[0] if found else ""
    if left_out := [key for key in tensors if not key.startswith(prefix)]:
        notify(f"Read {name} from {path.name} under {prefix!r}. Left out: {outline(left_out, prefix)}.")
    return path, without_wrappers(
        {k.removeprefix(prefix): t for k, t in tensors.items() if k.startswith(prefix)}
    )


def _file(repo: str, *names: str) -> Path:
    folder = Path(repo).expanduser()
    if not folder.is_dir():
        return hub_file(repo, names, "name the repository's folder as hf:FOLDER")
    for name in names:
        if (folder / name).is_file():
            return folder / name
    raise RobotstackError(f"{folder} has no {names[0]}. Save the model and its image processor there.")


def _read_json(path: Path) -> dict[str, Any]:
    try:
        return dict(json.loads(path.read_text(encoding="utf-8-sig")))
    except (TypeError, ValueError) as error:
        raise RobotstackError(f"{path} is damaged ({error}). Download or copy it again.") from error


def _stored_tensors(repo: str) -> tuple[Path, State]:
    path = _file(repo, *_WEIGHT_FILES)
    if path.suffix != ".json":
        return path, read_tensors(path)
    shards = sorted(set(_read_json(path).get("weight_map", {}).values()))
    return path, {
        name: tensor for shard in shards for name, tensor in read_tensors(_file(repo, shard)).items()
    }


def _only_size(model_class: Any, config: Any) -> tuple[int, int] | None:
    """The size that a transformer is held to. Convolutional networks and most plain ViTs take any."""
    size = getattr(config, "image_size", None)
    if size is None or not (hasattr(config, "num_attention_heads") or hasattr(config, "num_heads")):
        return None
    resamples = "interpolate_pos_encoding" in inspect.signature(model_class.forward).parameters
    if plain_vit_patch(config) and (resamples or config.model_type.startswith("dinov")):
        return None
    return (size, size) if isinstance(size, int) else tuple(size)


def _preprocessing(path: Path, size: tuple[int, int] | None) -> Preprocessing:
    processor = _read_json(path)
    if not {"image_mean", "image_std"} <= processor.keys() or processor.get("do_flip_channel_order"):
        raise RobotstackError(
            f"{path} gives no image_mean and image_std for RGB input, and they are never guessed. "
            "Add them to a copy of the repository, and name that as hf:FOLDER."
        )
    normalises = processor.get("do_normalize", True)
    values = {"mean": processor["image_mean"], "std": processor["image_std"]}
    stated = from_plain(Preprocessing, values if normalises else {"mean": [0] * 3, "std": [1] * 3}, path)
    # The processor computes (pixel * factor - offset - mean) / std, and ours starts from pixel / 255.
    factor = 255 * processor.get("rescale_factor", 1 / 255) if processor.get("do_rescale", True) else 255
    offset = 1 if processor.get("rescale_offset") else 0
    mean = [round((value + offset) / factor, 9) for value in stated.mean]
    std = [round(value / factor, 9) for value in stated.std]
    return from_plain(Preprocessing, {"mean": mean, "std": std, "size": size}, path)


def _refuse_misfit(report: dict[str, Any], model: Any, path: Path, name: str) -> None:
    body = {key.split(".")[0] for key in model.state_dict()} - {"pooler"}
    unexpected = [key.removeprefix(f"{model.base_model_prefix}.") for key in report["unexpected_keys"]]
    problems = {
        "it lacks": [key for key in report["missing_keys"] if not key.endswith("num_batches_tracked")],
        "it has another shape for": [key for key, *_ in report["mismatched_keys"]],
        "it also has": [
            k for k in unexpected if k.split(".")[0] in body and not k.endswith(("_ids", "mask_token"))
        ],
    }
    for problem, keys in problems.items():
        if keys:
            raise RobotstackError(
                f"{path} does not fit the architecture of {name}: {problem} {min(keys)}. "
                "Give weights that were saved from that model."
            )


@contextmanager
def _quiet_transformers() -> Iterator[None]:
    """It reports every head that is left out, and draws a bar for work that takes a moment."""
    from transformers.utils import logging

    verbosity, bars = logging.get_verbosity(), logging.is_progress_bar_enabled()
    logging.set_verbosity_error()
    logging.disable_progress_bar()
    try:
        yield
    finally:
        logging.set_verbosity(verbosity)
        if bars:
            logging.enable_progress_bar()
