"""This module defines the encoder: it takes uint8 RGB frames, and gives a vector, tokens or attention."""

import hashlib
import json
import math
from collections.abc import Callable
from contextlib import nullcontext
from typing import Any, Literal, Self

import torch
from einops import rearrange
from torch import Tensor, nn
from torch.nn import functional
from torch.nn.modules.batchnorm import _BatchNorm
from torch.overrides import TorchFunctionMode

from robotstack.core.config import to_plain
from robotstack.core.messages import RobotstackError
from robotstack.encoders.config import PLUGIN_PREFIX, EncoderConfig
from robotstack.encoders.cpu_kernels import transformer_kernels

SMALL_FRAME = (96, 96)  # enough for every stage of a network, where only its structure is of interest

# The methods with which timm's DINOv3 and transformers' BEiT work out a table on the host, in every pass.
_HOST_TABLES = {
    "RotaryEmbeddingDinoV3": "get_embed",
    "BeitRelativePositionBias": "generate_relative_position_index",
    "Data2VecVisionRelativePositionBias": "generate_relative_position_index",
}


class Encoder(nn.Module):
    """An encoder is a vision network with its own resizing and normalisation.

    `images` is always a uint8 tensor, batch x height x width x 3, on the encoder's device. An encoder
    stays in eval mode, so it has no dropout and its batch-norm statistics never move.

    A subclass defines `_tokens`, and `_pooled` if that is not the average of the tokens.
    """

    pooled_dim: int
    token_dim: int
    scale: Tensor
    shift: Tensor
    code_digest = ""
    """A hash of a plug-in's source, since editing that changes the features as new weights would."""

    def __init__(
        self,
        config: EncoderConfig | None,
        backbone: nn.Module,
        patch: tuple[int, int] | None,
        class_token: bool,
    ) -> None:
        """A plug-in's subclass passes no config, since its registration supplies one."""
        super().__init__()
        self.backbone = backbone
        for module in backbone.modules():
            if name := _HOST_TABLES.get(type(module).__name__):
                setattr(module, name, _KeptTables(module, getattr(module, name)))
        self.patch = patch
        """A ViT's patch, in pixels. None for other networks, which have no `attention`."""
        self.has_class_token = class_token
        self.configure(config or EncoderConfig(type(self).__name__, PLUGIN_PREFIX))
        self.eval().requires_grad_(False)

    def configure(self, config: EncoderConfig) -> None:
        """Take this config's name and preprocessing. Call it before moving the encoder to a device."""
        self.config = config
        mean, std = torch.tensor([config.preprocessing.mean, config.preprocessing.std]).view(2, 3, 1, 1)
        self.register_buffer("scale", 1 / (255 * std), persistent=False)
        self.register_buffer("shift", -mean / std, persistent=False)
        self._grids: dict[tuple[int, int], tuple[int, int]] = {}

    def pooled(self, images: Tensor) -> Tensor:
        """Return one vector an image: batch x pooled_dim."""
        return self._apply_network(self._pooled, images)

    def tokens(self, images: Tensor) -> Tensor:
        """Return features by place, by default the last layer's: batch x rows x columns x token_dim."""
        return self._apply_network(self._tokens, images)

    def forward(self, images: Tensor) -> Tensor:
        return self.tokens(images)

    def attention(self, images: Tensor) -> Tensor:
        """Return where a ViT's last block looks: batch x heads x rows x columns, each map summing to 1.

        The query is the class token or, in a ViT without one, the average over all the patches.
        """
        if self.patch is None:
            raise RobotstackError(
                f"The encoder {self.config.name} is not a plain ViT, so it has no attention map. "
                "Choose a ViT, such as dinov2_vits14."
            )
        with _AttentionRecorder() as recorder:
            self._tokens(self.preprocess(images))
        if (call := recorder.last) is None:
            raise RobotstackError(
                "This encoder does not use torch's fused attention, from which attention maps are read. "
                "Unset TIMM_FUSED_ATTN if it is set, or choose another ViT."
            )
        rows, columns = self.grid((images.shape[1], images.shape[2]))
        patches = slice(-rows * columns, None)
        queries = slice(0, 1) if self.has_class_token else patches
        query, key = call["query"][:, :, queries].float(), call["key"][:, :, patches].float()
        with torch.autocast(query.device.type, enabled=False):
            logits = query @ key.mT * (call.get("scale") or query.shape[-1] ** -0.5)
        if (bias := call.get("attn_mask")) is not None:  # relative positions
            logits = logits + bias[..., queries, patches]
        # A softmax over the patches alone is the full one, less the leading tokens, rescaled to sum to 1.
        return logits.softmax(-1).mean(2).unflatten(-1, (rows, columns))

    def grid(self, image_size: tuple[int, int]) -> tuple[int, int]:
        """Return the rows and columns of `tokens` for frames of this height and width."""
        size = self.input_size(image_size)
        if self.patch is not None:
            return size[0] // self.patch[0], size[1] // self.patch[1]
        if size not in self._grids:
            # The meta device works out shapes and does no arithmetic, but not all code runs on it.
            with torch.no_grad(), self.scale.device if self.config.is_from_plugin else torch.device("meta"):
                frame = torch.zeros(1, *image_size, 3, dtype=torch.uint8)
                tensors = dict(self.named_parameters()) | dict(self.named_buffers())
                moved = {name: tensor.to(frame.device) for name, tensor in tensors.items()}
                _, rows, columns, _ = torch.func.functional_call(self, moved, (frame,)).shape
            self._grids[size] = rows, columns
        return self._grids[size]

    def input_size(self, image_size: tuple[int, int]) -> tuple[int, int]:
        """Return the height and width at which the network sees frames of this size."""
        height, width = self.config.preprocessing.size or image_size
        rows, columns = self.patch or (1, 1)
        down, across = (height + rows // 2) // rows, (width + columns // 2) // columns  # whole patches
        return max(1, down) * rows, max(1, across) * columns

    def preprocess(self, images: Tensor) -> Tensor:
        """Return the network's input: normalised, batch x 3 x height x width, channels last in memory."""
        device = self.scale.device
        usable = isinstance(images, Tensor) and images.dtype == torch.uint8 and images.device == device
        if not usable or images.shape[3:] != (3,) or 0 in images.shape:
            found = f"a {type(images).__name__}"
            if isinstance(images, Tensor):
                found = f"{images.dtype} of the shape {tuple(images.shape)} on {images.device}"
            raise RobotstackError(
                f"This encoder takes a uint8 tensor on {device}, batch x height x width x 3, not {found}. "
                "Pass the frames as they were captured, through torch.as_tensor: it scales them itself."
            )
        pixels = rearrange(images, "b h w c -> b c h w").to(self.scale.dtype)
        frame = images.shape[1], images.shape[2]
        height, width = scaled = self.input_size(frame)
        if side := self.config.preprocessing.crop_from:
            scaled = frame[0] * side // min(frame), frame[1] * side // min(frame)
        if scaled != frame:
            mode = self.config.preprocessing.interpolation
            pixels = functional.interpolate(pixels.float(), scaled, mode=mode, antialias=True)
            pixels = pixels.clamp(0, 255).to(self.scale.dtype)  # bicubic overshoots at edges
        top, left = (scaled[0] - height) // 2, (scaled[1] - width) // 2
        pixels = pixels[:, :, top : top + height, left : left + width] * self.scale + self.shift
        return _blurred(pixels, blur) if (blur := self.config.preprocessing.blur) else pixels

    def set_trainable(self, trainable: bool, feature: Literal["tokens", "pooled"] = "tokens") -> Self:
        """Freeze the encoder, or unfreeze exactly the parameters on which `feature` depends.

        Batch-norm's scale and shift stay frozen either way, as in the original ACT.
        """
        self.requires_grad_(trainable)
        if not trainable:
            return self
        for module in self.modules():
            if isinstance(module, _BatchNorm):
                for parameter in module.parameters(recurse=False):
                    parameter.requires_grad_(False)
        parameters = [parameter for parameter in self.parameters() if parameter.requires_grad]
        frame = torch.zeros(1, *SMALL_FRAME, 3, dtype=torch.uint8, device=self.scale.device)
        with torch.enable_grad():
            total = getattr(self, feature)(frame).sum()
        if not total.requires_grad:
            raise RobotstackError(
                f"The encoder {self.config.name} cannot be fine-tuned: no gradient reaches its "
                "parameters. Keep it frozen, or take torch.no_grad out of its forward pass."
            )
        gradients = torch.autograd.grad(total, parameters, allow_unused=True)
        for parameter, gradient in zip(parameters, gradients, strict=True):
            parameter.requires_grad_(gradient is not None)
        return self

    def train(self, mode: bool = True) -> Self:
        return super().train(False)

    def fingerprint(self) -> str:
        """Return a hash of the config and the weights, the same on any device and in any memory format."""
        digest = hashlib.sha256(json.dumps(to_plain(self.config), sort_keys=True).encode())
        digest.update(self.code_digest.encode())
        for name, tensor in sorted(self.state_dict().items()):
            if not name.endswith("num_batches_tracked"):
                digest.update(f"{name} {tensor.dtype} {tuple(tensor.shape)}".encode())
                digest.update(tensor.cpu().flatten().contiguous().view(torch.uint8).numpy().data)
        return digest.hexdigest()

    def _apply_network(self, network: Callable[[Tensor], Tensor], images: Tensor) -> Tensor:
        pixels = self.preprocess(images)
        with transformer_kernels(self.backbone, pixels) if self.patch else nullcontext():
            return network(pixels)

    def _pooled(self, pixels: Tensor) -> Tensor:
        return self._tokens(pixels).mean((1, 2))

    def _tokens(self, pixels: Tensor) -> Tensor:
        """Turn what `preprocess` gives into batch x rows x columns x channels."""
        raise NotImplementedError(f"{type(self).__name__} defines no _tokens(pixels)")

    def _as_grid(self, features: Tensor, pixels: Tensor) -> Tensor:
        """Arrange a feature map, or a sequence less its leading class and register tokens, as `tokens`."""
        if features.ndim != 3:
            return rearrange(features, "b c h w -> b h w c")
        if self.patch is not None:
            rows, columns = pixels.shape[2] // self.patch[0], pixels.shape[3] // self.patch[1]
        else:  # a transformer that takes one square size
            rows = columns = int(features.shape[1] ** 0.5)
        return rearrange(features[:, -rows * columns :], "b (rows columns) c -> b rows columns c", rows=rows)


def _blurred(pixels: Tensor, deviation: float) -> Tensor:
    """Unlike torchvision's blur, it repeats the edges, as stored policies expect, and keeps channels last."""
    reach = math.ceil(3 * deviation)
    offsets = torch.arange(-reach, reach + 1, device=pixels.device)
    kernel = (-((offsets / deviation) ** 2) / 2).softmax(0).to(pixels.dtype).expand(3, 1, 1, -1)
    padded = functional.pad(pixels, [reach] * 4, mode="replicate")
    return functional.conv2d(functional.conv2d(padded, kernel, groups=3), kernel.mT, groups=3)


class _AttentionRecorder(TorchFunctionMode):
    """This mode reads a ViT's attention without changing the ViT, by watching torch's fused attention.

    It keeps the arguments of the last self-attention: after rotary positions and any norm of q and k.
    """

    last: dict[str, Any] | None = None

    def __torch_function__(self, function: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs = kwargs or {}
        if function is functional.scaled_dot_product_attention:
            call = dict(zip(("query", "key", "value", "attn_mask"), args, strict=False)) | kwargs
            if call["query"].shape == call["key"].shape:  # a pooling head has a single query
                self.last = call
        return function(*args, **kwargs)


class _KeptTables:
    """A CUDA graph cannot hold a copy from the host, so each table is copied once for each image size."""

    def __init__(self, module: nn.Module, make: Callable[..., Tensor]) -> None:
        self._module, self._make = module, make
        self._tables: dict[tuple[Any, ...], Tensor] = {}

    def __call__(self, *arguments: Any, **named: Any) -> Tensor:
        device = [*self._module.parameters(), *self._module.buffers()][0].device
        if device.type == "cpu":  # where an export traces it too, with tensors that must not be kept
            return self._make(*arguments, **named)
        key = (device, *arguments, *named.items())
        if key not in self._tables:
            self._tables[key] = self._make(*arguments, **named).to(device)
        return self._tables[key]
