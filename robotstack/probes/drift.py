"""Drift: how far a linear read-out of the actions falls when the frames change. It needs no robot."""

from collections.abc import Callable
from functools import partial
from statistics import fmean

import numpy as np

from robotstack.data.episode import Episode
from robotstack.data.images import encode_png
from robotstack.probes.config import DriftProbe
from robotstack.probes.episodes import EpisodeFeatures, sample_timesteps, values_at
from robotstack.probes.features import FeatureExtractor
from robotstack.probes.perturbations import PERTURBATIONS
from robotstack.probes.run import NotApplicable, ProbeResult

_PENALTIES = np.logspace(-5, 2, 15)  # shares of the features' total variance
_MIN_SPREAD = 0.01  # as in training, so that a parked joint's noise counts for nothing


def drift(config: DriftProbe, extractor: FeatureExtractor) -> ProbeResult:
    """The last quarter of the episodes is scored. The quarter before it chooses the ridge's penalty."""
    data = EpisodeFeatures(config, extractor)
    episodes, quarter = data.episodes, len(data.episodes) // 4
    train = sample_timesteps(episodes[:-quarter], config.frames)
    test = sample_timesteps(episodes[-quarter:], config.frames // 4)
    targets, truth = (
        values_at(part, partial(_mean_future_actions, seconds=config.ahead)) for part in (train, test)
    )
    spread = targets.std(0).clip(min=_MIN_SPREAD)
    targets, truth = targets / spread, truth / spread
    if not (variance := np.square(truth - targets.mean(0)).sum()) > 1e-9:
        raise NotApplicable("The actions never change.")
    validation = np.array([episode in episodes[-2 * quarter :] for episode, _ in train])
    predict = _tuned_ridge(data.features(train).astype(np.float64), targets, validation)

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


def _tuned_ridge(
    features: np.ndarray, targets: np.ndarray, validation: np.ndarray
) -> Callable[[np.ndarray], np.ndarray]:
    """Whole episodes choose the penalty, since a frame's neighbours would give its action away."""
    trial = _ridge(features[~validation], targets[~validation])
    best = min(
        _PENALTIES,
        key=lambda penalty: np.square(trial(penalty, features[validation]) - targets[validation]).sum(),
    )
    return partial(_ridge(features, targets), best)


def _ridge(features: np.ndarray, targets: np.ndarray) -> Callable[[float, np.ndarray], np.ndarray]:
    centre, offset = features.mean(0), targets.mean(0)
    left, values, right = np.linalg.svd(features - centre, full_matrices=False)
    projected, total = left.T @ (targets - offset), np.square(values).sum() + 1e-12

    def predict(penalty: float, queries: np.ndarray) -> np.ndarray:
        return offset + (queries - centre) @ right.T * (values / (values**2 + penalty * total)) @ projected

    return predict
