"""This probe measures how far a linear read-out of the actions falls when the frames change."""

from collections.abc import Callable
from functools import partial
from statistics import fmean

import numpy as np
from PIL import Image, ImageDraw

from robotstack.data.episode import Episode
from robotstack.data.images import encode_png
from robotstack.probes.config import DriftProbe, NotApplicable, ProbeResult
from robotstack.probes.features import EpisodeFeatures, FeatureExtractor, sample_timesteps, values_at

_PENALTIES = np.logspace(-5, 2, 15)  # fractions of the features' total variance
_MIN_STD = 0.01  # as in training, so that a parked joint's noise counts for nothing


def drift(config: DriftProbe, extractor: FeatureExtractor) -> ProbeResult:
    """The last quarter of the episodes is scored. The quarter before it chooses the ridge's penalty."""
    data = EpisodeFeatures(config, extractor)
    episodes, quarter = data.episodes, len(data.episodes) // 4
    train = sample_timesteps(episodes[:-quarter], config.frames)
    test = sample_timesteps(episodes[-quarter:], config.frames // 4)
    future = partial(_mean_future_actions, seconds=config.ahead)
    targets, truth = values_at(train, future), values_at(test, future)
    std = targets.std(0).clip(min=_MIN_STD)
    targets, truth = targets / std, truth / std
    if not (variance := np.square(truth - targets.mean(0)).sum()) > 1e-9:
        raise NotApplicable("The actions never change.")
    validation = np.array([episode in episodes[-2 * quarter :] for episode, _ in train])
    features = data.features(train).astype(np.float64)
    # Whole episodes choose the penalty, since a frame's neighbours would give its action away.
    trial = _ridge(features[~validation], targets[~validation])
    errors = [np.square(trial(each, features[validation]) - targets[validation]).sum() for each in _PENALTIES]
    predict = partial(_ridge(features, targets), _PENALTIES[np.argmin(errors)])

    def perturbed(name: str, frame: np.ndarray, number: int) -> np.ndarray:
        return PERTURBATIONS[name](frame, np.random.default_rng([config.seed, number]))

    def r_squared(perturb: Callable[[np.ndarray, int], np.ndarray] | None) -> float:
        return float(1 - np.square(predict(data.features(test, perturb)) - truth).sum() / variance)

    clean = r_squared(None)
    shifted = {f"r2_{name}": r_squared(partial(perturbed, name)) for name in PERTURBATIONS}
    changed = fmean(shifted.values())
    frame = test[0][0].image(data.cameras[0], test[0][1])
    return ProbeResult(
        {"r2": clean, "r2_changed": changed, "drift": clean - changed, **shifted},
        encode_png(np.hstack([frame, *(perturbed(name, frame, 0) for name in PERTURBATIONS)])),
    )


def _mean_future_actions(episode: Episode, seconds: float) -> np.ndarray:
    rows = np.arange(len(episode))
    ends = np.minimum(rows + max(1, round(seconds * episode.rate_hz)), len(episode))
    sums = np.pad(episode.applied_action, ((1, 0), (0, 0))).cumsum(0)
    return (sums[ends] - sums[rows]) / (ends - rows)[:, None]


def _ridge(features: np.ndarray, targets: np.ndarray) -> Callable[[float, np.ndarray], np.ndarray]:
    centre, offset = features.mean(0), targets.mean(0)
    left, values, right = np.linalg.svd(features - centre, full_matrices=False)
    projected, total = left.T @ (targets - offset), np.square(values).sum() + 1e-12

    def predict(penalty: float, queries: np.ndarray) -> np.ndarray:
        return offset + (queries - centre) @ right.T * (values / (values**2 + penalty * total)) @ projected

    return predict


def light(frame: np.ndarray, random: np.random.Generator) -> np.ndarray:
    """Make the frame brighter or darker, and more so on one side."""
    height, width = frame.shape[:2]
    angle, gain = random.uniform(0, 2 * np.pi), random.uniform(1.2, 1.6) ** random.choice((-1, 1))
    slope = np.sin(angle) * np.linspace(-1, 1, height)[:, None] + np.cos(angle) * np.linspace(-1, 1, width)
    return (frame * (gain * (1 + 0.25 * slope))[..., None]).clip(0, 255).astype(np.uint8)


def colour(frame: np.ndarray, random: np.random.Generator) -> np.ndarray:
    """The commonest colour, which is usually the table's, is replaced. Its shading stays."""
    pixels = frame.astype(np.float32)
    bins = (frame // 32) @ np.array([64, 8, 1])
    usual = pixels[bins == np.bincount(bins.ravel()).argmax()].mean(0)
    nearness = np.exp(-np.square(pixels - usual).sum(2, keepdims=True) / (2 * 30**2))
    return (pixels + nearness * (random.uniform(20, 235, 3) - usual)).clip(0, 255).astype(np.uint8)


def clutter(frame: np.ndarray, random: np.random.Generator) -> np.ndarray:
    """Draw five boxes and discs, around the middle of the frame, where the work usually is."""
    image = Image.fromarray(frame)
    draw, size = ImageDraw.Draw(image), np.array(image.size)
    for angle in random.uniform(0, 2 * np.pi, 5):
        middle = size * (0.5 + random.uniform(0.3, 0.45) * np.array([np.cos(angle), np.sin(angle)]))
        half = size.min() * random.uniform(0.03, 0.07, 2)
        shape = draw.ellipse if random.random() < 0.5 else draw.rectangle
        shape([*(middle - half), *(middle + half)], fill=tuple(random.integers(0, 256, 3).tolist()))
    return np.array(image)


# Each changes a recorded uint8 RGB frame, and stands in for a shift of the scene.
PERTURBATIONS = {"light": light, "colour": colour, "clutter": clutter}
