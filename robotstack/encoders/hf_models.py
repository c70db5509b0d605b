"""Encoders on transformers' architectures: `hf:REPO`. Only classes that transformers ships are used."""

import inspect
from typing import Any

import torch
from einops import rearrange
from torch import Tensor

from robotstack.core.errors import RobotstackError, require_extra
from robotstack.encoders.base import SMALL_FRAME, Encoder
from robotstack.encoders.config import EncoderConfig
from robotstack.encoders.positions import keep_tables_on_device

# Settings that make transformers fetch or import something: remote code, kernels or a second model.
_UNSAFE_KEYS = {"auto_map", "attn_implementation", "experts_implementation", "quantization_config"}
_IDLE_KEYS = {"architectures", "id2label", "label2id", "dtype", "torch_dtype", "return_dict"}
_COMPOSITE_KEYS = {"backbone", "backbone_config", "use_timm_backbone"}


def model_settings(settings: dict[str, Any]) -> dict[str, Any]:
    """What a config.json says of the network itself."""
    dropped = _UNSAFE_KEYS | _IDLE_KEYS
    return {key: value for key, value in settings.items() if key not in dropped and not key.startswith("_")}


def resolve(name: str, settings: dict[str, Any]) -> tuple[Any, Any, dict[str, Any]]:
    """The model class for a config.json, its config object, and its constructor's other arguments."""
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
        return resolve(name, config.vision_config.to_dict())
    model_class = transformers.MODEL_MAPPING.get(type(config), None)
    if getattr(model_class, "main_input_name", None) != "pixel_values" or hasattr(config, "num_frames"):
        raise _not_an_encoder(name, kind)
    if hasattr(config, "mask_ratio"):  # MAE hides patches by default
        config.mask_ratio = 0.0
    # ViT's pooler is a layer that most checkpoints never trained. BEiT's holds its final norm.
    optional_pooler = "add_pooling_layer" in inspect.signature(model_class.__init__).parameters
    arguments = {"add_pooling_layer": False} if optional_pooler and hasattr(config, "pooler_act") else {}
    return model_class, config, arguments


def plain_vit_patch(config: Any) -> tuple[int, int] | None:
    """The patch of a ViT that keeps one grid from the first block to the last."""
    patch = getattr(config, "patch_size", None)
    staged = hasattr(config, "depths") or hasattr(config, "hidden_sizes")
    return (patch, patch) if isinstance(patch, int) and not staged else None


def build_hf_encoder(config: EncoderConfig) -> "HfEncoder":
    model_class, model_config, arguments = resolve(config.name, config.transformers_config or {})
    return HfEncoder(config, model_class(model_config, **arguments))


class HfEncoder(Encoder):
    def __init__(self, config: EncoderConfig, model: Any) -> None:
        names = [name for name, _ in model.named_parameters()]
        class_token = any(name.endswith(("cls_token", "class_embedding")) for name in names)
        keep_tables_on_device(model)
        super().__init__(config, model, plain_vit_patch(model.config), class_token)
        accepted = inspect.signature(model.forward).parameters
        self._options = {"interpolate_pos_encoding": True} if "interpolate_pos_encoding" in accepted else {}
        self._shuffles = "noise" in accepted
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
        return self._arranged(output.last_hidden_state, pixels).mean((1, 2))

    def _tokens(self, pixels: Tensor) -> Tensor:
        return self._arranged(self._run(pixels).last_hidden_state, pixels)

    def _arranged(self, features: Tensor, pixels: Tensor) -> Tensor:
        return (
            self._as_grid(features, pixels)
            if features.ndim == 3
            else rearrange(features, "b c h w -> b h w c")
        )

    def _run(self, pixels: Tensor) -> Any:
        options: dict[str, Any] = dict(self._options)
        if self._shuffles and self.patch:  # MAE sorts the patches by this noise, so make it ascend
            count = (pixels.shape[2] // self.patch[0]) * (pixels.shape[3] // self.patch[1])
            options["noise"] = torch.arange(count, device=pixels.device).expand(len(pixels), -1)
        return self.backbone(pixel_values=pixels, **options)


def _not_an_encoder(name: str, kind: str) -> RobotstackError:
    return RobotstackError(
        f"{name} is a {kind} model, which does not turn one image into a grid of features. "
        "Choose an image backbone, such as hf:google/vit-base-patch16-224."
    )
