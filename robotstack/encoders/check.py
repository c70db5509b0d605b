"""This module loads an encoder's real weights, and compares its features with its publisher's library's."""

from pathlib import Path

import timm
import torch
from torch import Tensor
from torch.nn import functional

from robotstack.core.environment import no_telemetry
from robotstack.core.messages import RobotstackError
from robotstack.encoders.catalogue import Row, catalogue
from robotstack.encoders.factory import make_encoder
from robotstack.encoders.untrained import random_images

MIN_COSINE = 0.999


@torch.no_grad()
def check_encoder(name: str, weights: str | Path | None = None) -> str:
    """Return what was verified. Raise if the file does not load, or the features are not the reference's."""
    with torch.random.fork_rng(devices=[]):
        torch.manual_seed(0)
        images = random_images(4, (224, 224))
        encoder = make_encoder(name, weights=weights)
    features = encoder.pooled(images)
    if not features.isfinite().all() or (features == features[0]).all():
        raise RobotstackError(f"{name} gives the same features for all images, or NaN. Check its weights.")
    loaded = f"{name} loads, and its features are finite and differ from one image to the next."
    row = catalogue().get(name)
    if row is None or weights is not None or (reference := _reference(row, images)) is None:
        return f"{loaded} There is no reference for these weights, so the features were not compared."
    library, expected = reference
    cosine = float(functional.cosine_similarity(features, expected).min())
    if not cosine >= MIN_COSINE:
        raise RobotstackError(
            f"{name}'s features have a cosine of {cosine:.4f} to those of {library}, under {MIN_COSINE}. "
            "Its row in the catalogue is wrong: choose another encoder, and report this."
        )
    return f"{loaded} Their cosine to those of {library} is at least {cosine:.5f}."


@no_telemetry()
def _reference(row: Row, images: Tensor) -> tuple[str, Tensor] | None:
    repo = (row.source and row.source.repo) or ""
    if repo.startswith("facebook/dinov2"):
        return "transformers", make_encoder(f"hf:{repo}").pooled(images)
    if not repo.startswith("timm/"):
        return None
    model = timm.create_model(
        f"{row.architecture}.{repo.rpartition('.')[2]}",
        pretrained=True,
        num_classes=None if row.projection else 0,
        global_pool=row.pool,
        dynamic_img_size=True if row.heads else None,
    ).eval()
    mean, std = (torch.tensor(model.pretrained_cfg[key]) for key in ("mean", "std"))
    return "timm", model(((images / 255 - mean) / std).permute(0, 3, 1, 2))
