"""This probe uses Geirhos et al.'s cue-conflict images, with one class's shape and another's texture."""

import re

import numpy as np
import torch
from torch import Tensor

from robotstack.probes.config import NotApplicable, ProbeResult, ShapeBiasProbe
from robotstack.probes.features import FeatureExtractor
from robotstack.probes.heads import official_classifier
from robotstack.probes.images import load_resized

_INDICES = {
    "airplane": "404",
    "bear": "294-297",
    "bicycle": "444 671",
    "bird": "8 10-16 18-20 22-24 80-83 87-96 98-100 127-133 135-145",
    "boat": "472 554 625 814 914",
    "bottle": "440 720 737 898 899 901 907",
    "car": "436 511 817",
    "cat": "281-286",
    "chair": "423 559 765 857",
    "clock": "409 530 892",
    "dog": "152-191 193-203 205-226 228-241 243-250 252-257 259 261-263 265-268",
    "elephant": "385 386",
    "keyboard": "508 878",
    "knife": "499",
    "oven": "766",
    "truck": "555 569 656 675 717 734 864 867",
}
CATEGORIES = {
    name: [
        index
        for first, last in re.findall(r"(\d+)-?(\d*)", spans)
        for index in range(int(first), int(last or first) + 1)
    ]
    for name, spans in _INDICES.items()
}
"""The ImageNet classes, from 0, that make up each of the 16 categories."""
_FILE = re.compile(r"({0})\d+-({0})\d+\.png".format("|".join(CATEGORIES)))


def decide(logits: Tensor) -> Tensor:
    """Return the number of the category whose classes have the highest mean probability."""
    chances = logits.softmax(1)
    return torch.stack([chances[:, own].mean(1) for own in CATEGORIES.values()], 1).argmax(1)


def shape_bias(config: ShapeBiasProbe, extractor: FeatureExtractor) -> ProbeResult:
    """The standard count drops images whose shape and texture agree. Burns's counts them on both sides."""
    folder = config.folder()
    named = {path: match for path in sorted(folder.glob("*/*.png")) if (match := _FILE.fullmatch(path.name))}
    if not named:
        raise config.wrong_data(f"{folder} holds no cue-conflict images")
    classify = official_classifier(extractor.encoder, config.weights, config.head)
    numbers = extractor.map(list(named), load_resized, lambda frames: decide(classify(frames)))
    shapes, textures = zip(*(match.groups() for match in named.values()), strict=True)
    answers = [list(CATEGORIES)[number] for number in numbers]
    by_shape, by_texture = np.equal(answers, shapes), np.equal(answers, textures)
    conflicting = np.not_equal(shapes, textures)
    if not (decided := np.sum((by_shape | by_texture) & conflicting)):
        raise NotApplicable("It named neither the shape nor the texture of any image.")
    standard = np.sum(by_shape & conflicting) / decided
    burns = by_shape.sum() / (by_shape.sum() + by_texture.sum())
    return ProbeResult({"standard": float(standard), "burns": float(burns)})
