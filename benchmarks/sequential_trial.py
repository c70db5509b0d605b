"""A simulated sequential trial: its false verdicts, and the rollouts that it saves against a fixed design.

python benchmarks/sequential_trial.py
"""

import numpy as np
import tyro
from scipy import stats

from robotstack.evaluation.sequential import eliminations, exact_log_threshold, log_evidence


def outcomes(random, rates, trials, placements, agreement):
    """Trials x runs x placements. `agreement` is the share of the luck that a placement gives every run."""
    shared = random.standard_normal((trials, 1, placements))
    own = random.standard_normal((trials, len(rates), placements))
    luck = np.sqrt(agreement) * shared + np.sqrt(1 - agreement) * own
    return 1.0 * (luck < stats.norm.ppf(rates)[:, None])


def false_verdicts(scores, rates):
    """The share of trials in which a run ever beats one that is no worse. Leaving early only lowers it."""
    threshold = exact_log_threshold(len(rates), scores.shape[-1])
    wrong = np.zeros(len(scores), bool)
    for one, other in zip(*np.nonzero(np.less_equal.outer(rates, rates)), strict=True):
        if one != other:
            wrong |= log_evidence((scores[:, one] - scores[:, other])[..., None]).max(-1) >= threshold
    return wrong.mean()


def fixed_placements(scores, power):
    """The fewest with which McNemar's exact tests, corrected for the pairs, find the first run as often."""
    runs, differences = scores.shape[1], scores[:, :1] - scores[:, 1:]
    wins, losses = (differences > 0).cumsum(-1), (differences < 0).cumsum(-1)
    counts = np.arange(scores.shape[-1] + 1)
    p_values = 2 * stats.binom.cdf(counts, counts[:, None], 0.5)
    found = (p_values[wins + losses, losses] < 0.05 / (runs * (runs - 1) / 2)).all(1).mean(0)
    return int(np.argmax(found >= power)) + 1


def main(trials: int = 4000, placements: int = 50):
    random = np.random.default_rng(0)
    print("| Runs | Most false verdicts | At the rates |\n|---|---|---|")
    for runs in (2, 3, 4):
        grid = [[rate] * runs for rate in (0.1, 0.3, 0.5, 0.7, 0.9)] + [[0.5] * (runs - 1) + [0.45]]
        share, rates = max(
            (false_verdicts(outcomes(random, own, trials, placements, agreement), own), own)
            for own in grid
            for agreement in (0, 0.5)
        )
        print(f"| {runs} | {share:.1%} | {rates} |", flush=True)
    print(
        "\n| True rates | Finds the best | Rollouts, mean | A fixed design's | Saved |\n" + "|---" * 5 + "|"
    )
    for rates in [0.9, 0.4], [0.8, 0.4], [0.8, 0.5], [0.7, 0.5], [0.9, 0.5, 0.2], [0.8, 0.4, 0.4]:
        scores, runs = outcomes(random, rates, trials // 4, 2 * placements, 0.3), len(rates)
        threshold = exact_log_threshold(runs, placements)
        ends = [eliminations(own[:, :placements, None], threshold) for own in scores]
        power = np.mean([set(beaten) == set(range(1, runs)) for beaten in ends])
        used = np.mean([rollouts(beaten, runs, placements) for beaten in ends])
        fixed = runs * fixed_placements(scores, power)
        print(f"| {rates} | {power:.0%} | {used:.0f} | {fixed} | {1 - used / fixed:.0%} |", flush=True)


def rollouts(beaten, runs, placements):
    left_at = [defeat.looks for defeat in beaten.values()]
    return sum(left_at) + (max(left_at) if len(beaten) == runs - 1 else placements * (runs - len(beaten)))


if __name__ == "__main__":
    tyro.cli(main)
