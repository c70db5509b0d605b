"""This module makes `hf:REPO`, from the hub or from a folder that `save_pretrained` wrote.

Only classes that transformers ships are used.
"""

import inspect
import json
import re
from pathlib import Path
from typing import Any

import torch
from torch import Tensor

from robotstack.core.config import from_plain
from robotstack.core.messages import RobotstackError, notify, require_extra
from robotstack.encoders.base import SMALL_FRAME, Encoder
from robotstack.encoders.config import EncoderConfig, Preprocessing, split_prefix, under_protocol
from robotstack.encoders.download import hub_file
from robotstack.encoders.layouts import prefix_flags
from robotstack.encoders.renaming import State, without_wrappers
from robotstack.encoders.weights import outline, read_tensors

# Settings that make transformers fetch or import something: remote code, kernels or a second model.
_UNSAFE_KEYS = {"auto_map", "attn_implementation", "experts_implementation", "quantization_config"}
_IDLE_KEYS = {"architectures", "id2label", "label2id", "dtype", "torch_dtype", "return_dict"}
_COMPOSITE_KEYS = {"backbone", "backbone_config", "use_timm_backbone"}

_WEIGHT_FILES = ("model.safetensors", "model.safetensors.index.json", "pytorch_model.bin")
_FIRST_LAYER = re.compile(r"(|.*?\.)(embeddings\.patch_embedding|embedder\.embedder\.)")


def model_settings(settings: dict[str, Any]) -> dict[str, Any]:
    """Return what a config.json says of the network itself."""
    dropped = _UNSAFE_KEYS | _IDLE_KEYS
    return {key: value for key, value in settings.items() if key not in dropped and not key.startswith("_")}


def _resolve(name: str, settings: dict[str, Any]) -> tuple[Any, Any, dict[str, Any]]:
    """Return the model class for a config.json, its config object, and its constructor's other arguments."""
    require_extra("transformers", "hf")
    import transformers

    settings = model_settings(settings)
    kind = settings.pop("model_type", None)
    if "pretrained_cfg" in settings or kind == "timm_wrapper":
        raise RobotstackError(f"{name} is a timm model. Name it as timm:{name.rpartition('/')[2]}.")
    if not isinstance(kind, str) or kind not in transformers.CONFIG_MAPPING:
        raise RobotstackError(
            f"{name} has the model type {kind!r}, which transformers {transformers.__version__} does not "
            "ship, and a repository's own code is never run. Upgrade transformers, or choose another encoder."
        )
    if any(settings.get(key) for key in _COMPOSITE_KEYS):
        raise _not_an_encoder(name, kind)
    config = transformers.CONFIG_MAPPING[kind](**settings)
    if getattr(config, "vision_config", None):  # CLIP and SigLIP: the image tower alone
        return _resolve(name, config.vision_config.to_dict())
    model_class = transformers.MODEL_MAPPING.get(type(config), None)
    if getattr(model_class, "main_input_name", None) != "pixel_values" or hasattr(config, "num_frames"):
        raise _not_an_encoder(name, kind)
    if hasattr(config, "mask_ratio"):  # MAE hides patches by default
        config.mask_ratio = 0.0
    # ViT's pooler is a layer that most checkpoints never trained. BEiT's holds its final norm.
    optional_pooler = "add_pooling_layer" in inspect.signature(model_class.__init__).parameters
    arguments = {"add_pooling_layer": False} if optional_pooler and hasattr(config, "pooler_act") else {}
    return model_class, config, arguments


def _plain_vit_patch(config: Any) -> tuple[int, int] | None:
    """Return the patch of a ViT that keeps one grid from the first block to the last."""
    patch = getattr(config, "patch_size", None)
    staged = hasattr(config, "depths") or hasattr(config, "hidden_sizes")
    return (patch, patch) if isinstance(patch, int) and not staged else None


def build_hf_encoder(config: EncoderConfig) -> "HfEncoder":
    model_class, model_config, arguments = _resolve(config.name, config.transformers_config or {})
    return HfEncoder(config, model_class(model_config, **arguments))


class HfEncoder(Encoder):
    def __init__(self, config: EncoderConfig, model: Any) -> None:
        names = [name for name, _ in model.named_parameters()]
        class_token = any(name.endswith(("cls_token", "class_embedding")) for name in names)
        super().__init__(config, model, _plain_vit_patch(model.config), class_token)
        self._accepted = set(inspect.signature(model.forward).parameters)
        frame = torch.zeros(1, *SMALL_FRAME, 3, dtype=torch.uint8)
        try:
            self.token_dim, self.pooled_dim = self.tokens(frame).shape[-1], self.pooled(frame).shape[-1]
        except (AttributeError, RuntimeError, TypeError, ValueError) as error:
            raise _not_an_encoder(config.name, config.architecture) from error

    def _pooled(self, pixels: Tensor) -> Tensor:
        output = self._run(pixels)
        if getattr(output, "pooler_output", None) is not None:
            return output.pooler_output.flatten(1)
        if self.has_class_token:
            return output.last_hidden_state[:, 0]
        return self._as_grid(output.last_hidden_state, pixels).mean((1, 2))

    def _tokens(self, pixels: Tensor) -> Tensor:
        return self._as_grid(self._run(pixels).last_hidden_state, pixels)

    def _run(self, pixels: Tensor) -> Any:
        options: dict[str, Any] = {}
        if "interpolate_pos_encoding" in self._accepted:
            options["interpolate_pos_encoding"] = True
        if "noise" in self._accepted and self.patch:  # MAE sorts the patches by this noise, so make it ascend
            count = (pixels.shape[2] // self.patch[0]) * (pixels.shape[3] // self.patch[1])
            options["noise"] = torch.arange(count, device=pixels.device).expand(len(pixels), -1)
        return self.backbone(pixel_values=pixels, **options)


def _not_an_encoder(name: str, kind: str) -> RobotstackError:
    return RobotstackError(
        f"{name} is a {kind} model, which does not turn one image into a grid of features. "
        "Choose an image backbone, such as hf:google/vit-base-patch16-224."
    )


def load_hf_encoder(name: str, weights: str | Path | None, protocol: str | None) -> HfEncoder:
    repo = name.removeprefix("hf:")
    model_class, model_config, arguments = _resolve(name, _read_json(_file(repo, "config.json")))
    size = _only_size(model_class, model_config)
    preprocessing = _preprocessing(_file(repo, "preprocessor_config.json"), size)
    settings = model_settings(json.loads(model_config.to_json_string(use_diff=False)))
    config = EncoderConfig(name, model_config.model_type, preprocessing, transformers_config=settings)
    path, tensors = hf_tensors(name, weights)
    model, report = _from_pretrained(model_class, config=model_config, state_dict=tensors, **arguments)
    _refuse_misfit(report, model, path, name)
    return HfEncoder(under_protocol(config, protocol, crop=_plain_vit_patch(model_config) is None), model)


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
            choices = prefix_flags(path, found)
            raise RobotstackError(f"{path} holds several networks. Choose one with {choices}.")
        prefix = found[0] if found else ""
    if left_out := [key for key in tensors if not key.startswith(prefix)]:
        notify(f"Read {name} from {path.name} under {prefix!r}. Left out: {outline(left_out, prefix)}.")
    chosen = {key.removeprefix(prefix): tensor for key, tensor in tensors.items() if key.startswith(prefix)}
    return path, without_wrappers(chosen)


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
    return path, {k: tensor for shard in shards for k, tensor in read_tensors(_file(repo, shard)).items()}


def _only_size(model_class: Any, config: Any) -> tuple[int, int] | None:
    """Return the size that a transformer is held to. Convolutional networks and most plain ViTs take any."""
    size = getattr(config, "image_size", None)
    if size is None or not (hasattr(config, "num_attention_heads") or hasattr(config, "num_heads")):
        return None
    resamples = "interpolate_pos_encoding" in inspect.signature(model_class.forward).parameters
    if _plain_vit_patch(config) and (resamples or config.model_type.startswith("dinov")):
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
    surplus = [key for key in unexpected if key.split(".")[0] in body]
    problems = {
        "it lacks": [key for key in report["missing_keys"] if not key.endswith("num_batches_tracked")],
        "it has another shape for": [key for key, *_ in report["mismatched_keys"]],
        "it also has": [key for key in surplus if not key.endswith(("_ids", "mask_token"))],
    }
    for problem, keys in problems.items():
        if keys:
            raise RobotstackError(
                f"{path} does not fit the architecture of {name}: {problem} {min(keys)}. "
                "Give weights that were saved from that model."
            )


def _from_pretrained(model_class: Any, **arguments: Any) -> tuple[Any, dict[str, Any]]:
    """Load with transformers, which knows the names under which its older versions saved each tensor.

    It is silenced, since it reports every head left out, and draws a bar for a moment's work.
    """
    from transformers.utils import logging

    verbosity, bars = logging.get_verbosity(), logging.is_progress_bar_enabled()
    logging.set_verbosity_error()
    logging.disable_progress_bar()
    try:
        return model_class.from_pretrained(
            None, dtype=torch.float32, ignore_mismatched_sizes=True, output_loading_info=True, **arguments
        )
    finally:
        logging.set_verbosity(verbosity)
        if bars:
            logging.enable_progress_bar()
