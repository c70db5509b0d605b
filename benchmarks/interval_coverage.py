"""A study's statistics on simulated episodes: its intervals, its verdicts, its power and its race.

python benchmarks/interval_coverage.py
"""

import numpy as np
import tyro
from scipy import stats

from robotstack.core.loop import Outcome
from robotstack.evaluation import aggregates, shared_starts
from robotstack.evaluation.sequential import eliminations, log_threshold
from robotstack.evaluation.shared_starts import Sample
from robotstack.evaluation.statistics import pooled_score, wilson_interval
from robotstack.studies.power import Design
from robotstack.studies.race import round_ends

CONDITIONS, STARTS = 3, 20
# Shares of the variance of an episode's luck: its start's, the start's for this encoder, the training seed's,
# and the start's for this policy. The rest is the episode's own.
START, ENCODER, SEED, POLICY = 0.3, 0.1, 0.07, 0.15


def episodes(random, rates, seeds, tasks, starts=STARTS):
    """Encoders x seeds x tasks x conditions x starts. Tasks lie up to 10 points to either side of a rate."""
    count = len(rates)
    parts = [
        (START, (1, 1, tasks, 1, starts)),
        (ENCODER, (count, 1, tasks, 1, starts)),
        (SEED, (count, seeds, tasks, 1, 1)),
        (POLICY, (count, seeds, tasks, 1, starts)),
        (1 - START - ENCODER - SEED - POLICY, (count, seeds, tasks, CONDITIONS, starts)),
    ]
    luck = sum(np.sqrt(share) * random.standard_normal(shape) for share, shape in parts)
    by_task = np.add.outer(rates, np.linspace(-0.1, 0.1, tasks) * (tasks > 1))
    return 1.0 * (luck < stats.norm.ppf(by_task)[:, None, :, None, None])


def true_iqm(random, rate, tasks):
    """Of policies' true rates, over all starts."""
    edges = stats.norm.ppf(rate + np.linspace(-0.1, 0.1, tasks) * (tasks > 1))
    skill = np.sqrt(SEED) * random.standard_normal((100_000, tasks))
    return aggregates.iqm(stats.norm.cdf((edges - skill) / np.sqrt(1 - SEED)))


def holds(interval, truth):
    return bool(interval) and interval[0] <= truth <= interval[1]


def intervals(random, trials, draws):
    print(
        "| Seeds, tasks | Mean | Seeds alone | IQM | Seeds alone | False verdicts | Seeds alone "
        "| Detectable | Found |"
    )
    print("|---" * 9 + "|")
    for seeds, tasks in (3, 3), (6, 1), (10, 2), (3, 8):
        iqm, gap, rows = (
            true_iqm(random, 0.5, tasks),
            Design("", seeds, tasks, CONDITIONS, STARTS).detectable(),
            [],
        )
        for _ in range(trials):
            played = episodes(random, [0.5, 0.5, 0.5 + gap / 2, 0.5 - gap / 2], seeds, tasks)
            ours, equal, better, worse = map(Sample.of, played)
            rows.append(
                [
                    holds(shared_starts.mean_estimate(ours).interval, 0.5),
                    holds(aggregates.estimate(aggregates.mean, ours.scores, draws=draws).interval, 0.5),
                    holds(shared_starts.estimate(aggregates.iqm, ours, draws=draws).interval, iqm),
                    holds(aggregates.estimate(aggregates.iqm, ours.scores, draws=draws).interval, iqm),
                    shared_starts.p_value(ours, equal, draws) < 0.05,
                    aggregates.paired_p_value(ours.scores, equal.scores, draws) < 0.05,
                    shared_starts.p_value(better, worse, draws) < 0.05,
                ]
            )
        *shares, found = (f"{share:.1%}" for share in np.mean(rows, 0))
        print(
            f"| {seeds}, {tasks} |", " | ".join([*shares, f"{gap * 100:.0f} points", found]), "|", flush=True
        )


def kinds(random, trials):
    rows = []
    for _ in range(trials):
        luck = np.sqrt(0.5) * (
            random.standard_normal((STARTS, 1)) + random.standard_normal((STARTS, CONDITIONS))
        )
        played = luck < stats.norm.ppf(0.7)
        found = pooled_score([[Outcome(1, bool(flag)) for flag in own] for own in played])
        rows.append([holds(found.ci95, 0.7), holds(wilson_interval(found.successes, found.episodes), 0.7)])
    print(
        "\nOne policy's kind of shift: {:.1%}, and {:.1%} with its episodes as independent.".format(
            *np.mean(rows, 0)
        )
    )


def races(random, trials, draws, seeds=3, tasks=3):
    print("\n| True rates | Exits overturned | False verdicts | Episodes played |\n" + "|---" * 4 + "|")
    for rates in [0.5, 0.5], [0.5] * 5, [0.6, 0.55, 0.5, 0.45, 0.4], [0.7, 0.6, 0.45, 0.3, 0.2]:
        rows = []
        for _ in range(trials):
            played = episodes(random, rates, seeds, tasks)
            order = random.random(played.shape[1:]).argsort(-1)
            looks = np.take_along_axis(played, order[None], -1).reshape(len(rates), -1, STARTS).swapaxes(1, 2)
            beaten = eliminations(looks, log_threshold(len(rates)), planned=STARTS, stops=round_ends(STARTS))
            whole = looks.sum((1, 2))
            overturned = any(whole[own] >= whole[defeat.by] for own, defeat in beaten.items())
            for own, defeat in beaten.items():
                np.put_along_axis(played[own], order[..., defeat.looks :], np.nan, -1)
            samples = list(map(Sample.of, played))
            first, *rest = sorted(range(len(rates)), key=lambda own: (own in beaten, -samples[own].value))
            false = rates[first] <= max(rates[own] for own in rest) and all(
                shared_starts.p_value(samples[first], samples[own], draws) < 0.05 for own in rest
            )
            rows.append([overturned, false, np.isfinite(played).mean()])
        print(f"| {rates} |", *(f"{share:.1%} |" for share in np.mean(rows, 0)), flush=True)


def main(trials: int = 400, draws: int = 400):
    random = np.random.default_rng(0)
    intervals(random, trials, draws)
    kinds(random, 5 * trials)
    races(random, trials, draws)


if __name__ == "__main__":
    tyro.cli(main)
