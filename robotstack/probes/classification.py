"""This module classifies labelled images: by neighbours, by a new linear layer, or by the official head."""

import math
from collections.abc import Callable, Sequence

import torch
from timm.data import ImageNetInfo
from torch import Tensor, nn
from torch.nn import functional

from robotstack.core.files import visible_entries
from robotstack.probes.config import FolderProbe, ImagenetProbe, KnnProbe, LinearProbe, ProbeResult
from robotstack.probes.features import FeatureExtractor
from robotstack.probes.heads import official_classifier
from robotstack.probes.images import image_files, load_centre_crop

Labelled = tuple[Tensor, Tensor]
_TEMPERATURE = 0.07
_QUERIES, _BATCH = 128, 1024


def knn(config: KnnProbe, extractor: FeatureExtractor) -> ProbeResult:
    (bank, labels), (queries, truth) = _splits(config, extractor)
    device = extractor.accelerator.device
    predictions = vote(bank.to(device), labels.to(device), queries.to(device), config.neighbours)
    return _accuracy(predictions.cpu(), truth)


def vote(bank: Tensor, labels: Tensor, queries: Tensor, neighbours: int) -> Tensor:
    """Return each query's class. A neighbour's vote weighs exp(cosine / 0.07)."""
    bank, predictions = functional.normalize(bank), []
    for group in functional.normalize(queries).split(_QUERIES):
        cosines, nearest = (group @ bank.T).topk(min(neighbours, len(bank)))
        tally = cosines.new_zeros(len(group), int(labels.max()) + 1)
        predictions.append(tally.scatter_add(1, labels[nearest], (cosines / _TEMPERATURE).exp()).argmax(1))
    return torch.cat(predictions)


def linear(config: LinearProbe, extractor: FeatureExtractor) -> ProbeResult:
    """Train on one view of each image, which scores a little under probes that train with random crops."""
    (features, labels), (queries, truth) = _splits(config, extractor)
    device = extractor.accelerator.device
    mean, std = features.mean(0), features.std(0, correction=0) + 1e-6
    layer = nn.utils.skip_init(nn.Linear, features.shape[1], int(labels.max()) + 1, device=device)
    for parameter in layer.parameters():
        nn.init.zeros_(parameter)
    optimiser = torch.optim.AdamW(layer.parameters(), 3e-3, weight_decay=0.05)
    updates = config.epochs * math.ceil(len(labels) / _BATCH)
    schedule = torch.optim.lr_scheduler.CosineAnnealingLR(optimiser, updates)
    random = torch.Generator().manual_seed(0)
    for _ in range(config.epochs):
        for rows in torch.randperm(len(labels), generator=random).split(_BATCH):
            optimiser.zero_grad()
            logits = layer(((features[rows] - mean) / std).to(device))
            functional.cross_entropy(logits, labels[rows].to(device)).backward()
            optimiser.step()
            schedule.step()
    return _accuracy(layer.cpu()((queries - mean) / std).argmax(1), truth)


def imagenet(config: ImagenetProbe, extractor: FeatureExtractor) -> ProbeResult:
    config.folder("val")
    classify = official_classifier(extractor.encoder, config.weights, config.head)
    classes = ImageNetInfo().label_names()
    return _accuracy(*_split(config, extractor, "val", classes, lambda frames: classify(frames).argmax(1)))


def _accuracy(predictions: Tensor, truth: Tensor) -> ProbeResult:
    return ProbeResult({"accuracy": (predictions == truth).double().mean().item()})


def _splits(config: FolderProbe, extractor: FeatureExtractor) -> tuple[Labelled, Labelled]:
    folder = config.folder("train", "val")
    classes = [entry.name for entry in visible_entries(folder / "train") if entry.is_dir()]
    queries = _split(config, extractor, "val", classes)  # first, as it is the smaller and may be refused
    return _split(config, extractor, "train", classes), queries


def _split(
    config: FolderProbe,
    extractor: FeatureExtractor,
    name: str,
    classes: Sequence[str],
    function: Callable[[Tensor], Tensor] | None = None,
) -> Labelled:
    """Return the result for each image, and its class."""
    folder, files, labels = config.folder() / name, [], []
    for entry in filter(lambda entry: entry.is_dir(), visible_entries(folder)):
        if entry.name not in classes:
            raise config.wrong_data(f"{entry} is not one of the classes")
        own = image_files(entry)[: config.per_class]
        files += own
        labels += [classes.index(entry.name)] * len(own)
    if not files:
        raise config.wrong_data(f"{folder} has no images in folders by class")
    return extractor.map(files, load_centre_crop, function), torch.tensor(labels)
