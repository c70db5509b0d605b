"""Drift: how far a linear read-out of the actions falls when the frames change. It needs no robot."""

from collections.abc import Callable
from functools import partial
from statistics import fmean

import numpy as np

from robotstack.data.episode import Episode
from robotstack.data.images import encode_png
from robotstack.probes.changes import CHANGES
from robotstack.probes.config import DriftProbe
from robotstack.probes.episodes import Footage, moments, values_at
from robotstack.probes.lens import Lens
from robotstack.probes.run import Findings, NotApplicable

_PENALTIES = np.logspace(-5, 2, 15)  # shares of the features' total variance
_MIN_SPREAD = 0.01  # as in training, so that a parked joint's noise counts for nothing


def drift(config: DriftProbe, lens: Lens) -> Findings:
    """The last quarter of the episodes is scored. The quarter before it chooses the ridge's penalty."""
    footage = Footage(config, lens)
    episodes, quarter = footage.episodes, len(footage.episodes) // 4
    learned, scored = (
        moments(episodes[:-quarter], config.frames),
        moments(episodes[-quarter:], config.frames // 4),
    )
    targets, truth = (
        values_at(part, partial(_coming_actions, seconds=config.ahead)) for part in (learned, scored)
    )
    spread = targets.std(0).clip(min=_MIN_SPREAD)
    targets, truth = targets / spread, truth / spread
    if not (variance := np.square(truth - targets.mean(0)).sum()) > 1e-9:
        raise NotApplicable("The actions never change.")
    tuning = np.array([episode in episodes[-2 * quarter :] for episode, _ in learned])
    predict = _tuned_ridge(footage.features(learned).astype(np.float64), targets, tuning)

    def changed(name: str, frame: np.ndarray, number: int) -> np.ndarray:
        return CHANGES[name](frame, np.random.default_rng([config.seed, number]))

    def explained(change: Callable[[np.ndarray, int], np.ndarray] | None) -> float:
        return float(1 - np.square(predict(footage.features(scored, change)) - truth).sum() / variance)

    plain, worse = explained(None), {f"r2_{name}": explained(partial(changed, name)) for name in CHANGES}
    frame = scored[0][0].image(footage.cameras[0], scored[0][1])
    return Findings(
        {"r2": plain, "r2_changed": fmean(worse.values()), "drift": plain - fmean(worse.values()), **worse},
        encode_png(np.hstack([frame, *(changed(name, frame, 0) for name in CHANGES)])),
    )


def _coming_actions(episode: Episode, seconds: float) -> np.ndarray:
    rows = np.arange(len(episode))
    ends = np.minimum(rows + max(1, round(seconds * episode.rate_hz)), len(episode))
    sums = np.pad(episode.applied_action, ((1, 0), (0, 0))).cumsum(0)
    return (sums[ends] - sums[rows]) / (ends - rows)[:, None]


def _tuned_ridge(
    features: np.ndarray, targets: np.ndarray, tuning: np.ndarray
) -> Callable[[np.ndarray], np.ndarray]:
    """Whole episodes choose the penalty, since a frame's neighbours would give its action away."""
    trial = _ridge(features[~tuning], targets[~tuning])
    best = min(
        _PENALTIES, key=lambda penalty: np.square(trial(penalty, features[tuning]) - targets[tuning]).sum()
    )
    return partial(_ridge(features, targets), best)


def _ridge(features: np.ndarray, targets: np.ndarray) -> Callable[[float, np.ndarray], np.ndarray]:
    centre, offset = features.mean(0), targets.mean(0)
    left, values, right = np.linalg.svd(features - centre, full_matrices=False)
    projected, total = left.T @ (targets - offset), np.square(values).sum() + 1e-12

    def predict(penalty: float, queries: np.ndarray) -> np.ndarray:
        return offset + (queries - centre) @ right.T * (values / (values**2 + penalty * total)) @ projected

    return predict
