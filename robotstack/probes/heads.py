"""This module loads the 1000-way ImageNet heads that the encoders' authors published."""

from collections.abc import Callable
from contextlib import ExitStack
from pathlib import Path
from typing import Any

import torch
from timm.data import ImageNetInfo
from torch import Tensor
from torch.nn import functional

from robotstack.core.environment import no_telemetry
from robotstack.core.messages import RobotstackError, require_extra
from robotstack.encoders.base import Encoder
from robotstack.encoders.catalogue import Source
from robotstack.encoders.download import fetch
from robotstack.encoders.factory import stored_tensors
from robotstack.encoders.weights import read_tensors
from robotstack.probes.config import NotApplicable

Classifier = Callable[[Tensor], Tensor]
"""A function from uint8 frames to logits, batch x 1000."""

CLASSES = 1000
_META = "https://dl.fbaipublicfiles.com"
_URLS = {
    "dino_rn50": f"{_META}/dino/dino_resnet50_pretrain/dino_resnet50_linearweights.pth",
    "dino_vits16": f"{_META}/dino/dino_deitsmall16_pretrain/dino_deitsmall16_linearweights.pth",
    "dinov2_vits14": f"{_META}/dinov2/dinov2_vits14/dinov2_vits14_linear_head.pth",
    "mocov3_rn50": f"{_META}/moco-v3/r-50-300ep/linear-300ep.pth.tar",
    "mocov3_vits16": f"{_META}/moco-v3/vit-s-300ep/linear-vit-s-300ep.pth.tar",
    "mocov3_vitb16": f"{_META}/moco-v3/vit-b-300ep/linear-vit-b-300ep.pth.tar",
}
# Other rows' files may hold a head too, but one that was never trained.
_SUPERVISED = ("resnet18", "resnet50", "insup_rn50", "deit_vits16", "sin_vits16")
_CLIP, _CLIP_REPOSITORY, _CLIP_TEMPERATURE = "clip_vitb16", "openai/clip-vit-base-patch16", 0.01
_PROMPTS = ("a photo of a {}.", "a close view of a {}.", "a {} in a picture.", "a drawing of a {}.")


def official_classifier(encoder: Encoder, weights: str | None, head: str | None) -> Classifier:
    name, device = encoder.config.name, encoder.scale.device
    if name == _CLIP:
        prompts = _text_features(str(Path(head).expanduser()) if head else _CLIP_REPOSITORY).to(device)
        return lambda frames: functional.normalize(encoder.pooled(frames)) @ prompts.T / _CLIP_TEMPERATURE
    if head or name in _URLS:
        path = Path(head).expanduser() if head else fetch(f"{name}_head", Source(url=_URLS[name]))
        tensors = read_tensors(path)
    elif name in _SUPERVISED or name.startswith(("timm:", "hf:")):
        path, tensors = None, stored_tensors(name, weights)
    else:
        raise NotApplicable("No ImageNet head was published for it.")
    features, width = _head_input(encoder)
    shape = (CLASSES, width)
    found = [key for key, value in tensors.items() if key.endswith("weight") and value.shape == shape]
    if len(found) != 1 and path:
        raise RobotstackError(f"{path} holds {len(found)} layers of the shape {shape}. Give {name}'s head.")
    if len(found) != 1:
        raise NotApplicable("Its weights come with no single ImageNet head.")
    weight = tensors[found[0]].to(device, torch.float32)
    bias = tensors.get(found[0].removesuffix("weight") + "bias", torch.zeros(CLASSES)).to(weight)
    return lambda frames: functional.linear(features(frames), weight, bias)


def _head_input(encoder: Encoder) -> tuple[Callable[[Tensor], Tensor], int]:
    """Return what a head was trained on, and its length."""
    blocks = {"dino_vits16": 4, "dinov2_vits14": 1}.get(encoder.config.name)
    if blocks is None:
        return encoder.pooled, encoder.pooled_dim

    def features(frames: Tensor) -> Tensor:
        outputs: list[Tensor] = []
        model: Any = encoder.backbone
        with ExitStack() as hooks:
            for block in model.blocks[-blocks:]:
                hooks.enter_context(block.register_forward_hook(lambda _, __, output: outputs.append(output)))
            tokens = encoder.tokens(frames)
        # DINO joins the class tokens of four blocks. DINOv2 joins the last one's and the mean patch.
        parts = [model.norm(output[:, 0]) for output in outputs]
        return torch.cat(parts if blocks > 1 else [*parts, tokens.mean((1, 2))], 1)

    return features, max(blocks, 2) * encoder.token_dim


@torch.no_grad()
@no_telemetry()
def _text_features(repository: str) -> Tensor:
    """Return CLIP's features of each class's prompts: classes x values, each of unit length."""
    require_extra("transformers", "hf")
    from transformers import CLIPTextModelWithProjection, CLIPTokenizer

    try:
        tokenizer = CLIPTokenizer.from_pretrained(repository)
        model = CLIPTextModelWithProjection.from_pretrained(repository).eval()
    except OSError as error:
        raise RobotstackError(
            f"Cannot load CLIP's text model from {repository} ({str(error).splitlines()[0]}). "
            f"Download {_CLIP_REPOSITORY} elsewhere, and give its folder with --head."
        ) from error
    names = ImageNetInfo()
    rows, limit = [], model.config.max_position_embeddings
    for index in range(CLASSES):
        texts = [prompt.format(names.index_to_description(index)) for prompt in _PROMPTS]
        tokens = tokenizer(texts, padding=True, truncation=True, max_length=limit, return_tensors="pt")
        rows.append(functional.normalize(model(**tokens).text_embeds).mean(0))
    return functional.normalize(torch.stack(rows))
