"""These probes ask if features tell how far a task has come, as visual rewards need (Hu, figures 10, 11)."""

import numpy as np

from robotstack.evaluation.aggregates import correlation
from robotstack.policies.rewards import TransportReward, cosine_cost, transport_plan
from robotstack.probes.config import NotApplicable, ProbeResult, RewardProbe, TransportProbe
from robotstack.probes.features import EpisodeFeatures, FeatureExtractor, sample_timesteps
from robotstack.reporting.pages import figure_png, new_figure

_BAND = 0.1  # of an episode's length, on each side of the diagonal
_MOST_ROWS, _MOST_ROLLOUTS = 500, 5


def diagonal_fraction(plan: np.ndarray) -> float:
    rows, columns = ((np.arange(count) + 0.5) / count for count in plan.shape)
    return float(plan[np.abs(rows[:, None] - columns) <= _BAND + 1e-9].sum() / plan.sum())


def transport(config: TransportProbe, extractor: FeatureExtractor) -> ProbeResult:
    data = EpisodeFeatures(config, extractor)
    first, second = (data.features(sample_timesteps([episode], _MOST_ROWS)) for episode in data.episodes[:2])
    plan = transport_plan(cosine_cost(first, second))
    figure = new_figure(3.4, 3.2)
    axes = figure.subplots()
    axes.imshow(plan, aspect="auto")
    axes.set(xlabel="frame of the second episode", ylabel="frame of the first")
    found, by_chance = diagonal_fraction(plan), diagonal_fraction(np.ones_like(plan))
    return ProbeResult({"diagonal": found, "diagonal_by_chance": by_chance}, figure_png(figure))


def reward(config: RewardProbe, extractor: FeatureExtractor) -> ProbeResult:
    data = EpisodeFeatures(config, extractor)
    shown, *rollouts = data.episodes[: config.demos or 1 + _MOST_ROLLOUTS]
    if any(episode.reward is None for episode in rollouts):
        raise NotApplicable("The episodes hold no reward.")
    visual_reward = TransportReward([data.features(sample_timesteps([shown], _MOST_ROWS))])
    earned, visual = [], []
    for episode in rollouts:
        chosen = sample_timesteps([episode], _MOST_ROWS)
        # A frame shows the outcome of the action before it.
        earned += list(np.take(np.asarray(episode.reward), [row - 1 for _, row in chosen[1:]]))
        visual += list(visual_reward(data.features(chosen))[1:])
    if (fit := correlation(earned, visual)) is None:
        raise NotApplicable("One of the two rewards never changes.")
    figure = new_figure(3.6, 3.2)
    axes = figure.subplots()
    axes.scatter(earned, visual, s=6)
    axes.set(xlabel="the task's reward", ylabel="the visual reward")
    return ProbeResult({"pearson": fit.pearson, "spearman": fit.spearman}, figure_png(figure))
