"""How often the 95% intervals hold the true value, on simulated scores.

python benchmarks/interval_coverage.py
"""

import numpy as np
import tyro

from robotstack.evaluation import aggregates
from robotstack.evaluation.statistics import mean_interval

TASK_RATES = np.linspace(0.15, 0.85, 8)


def scores(random, runs):
    """A run's own rate varies widely about its task's, and is measured on 20 episodes."""
    rates = random.beta(6 * TASK_RATES, 6 * (1 - TASK_RATES), (runs, len(TASK_RATES)))
    return random.binomial(20, rates) / 20


def main(trials: int = 500, draws: int = 1000):
    random = np.random.default_rng(0)
    population = scores(random, 200_000)
    truth = {name: statistic(population) for name, statistic in aggregates.AGGREGATES.items()}
    print("| Seeds | IQM | Mean | Median | Burns's | Student's | False verdicts |\n" + "|---" * 7 + "|")
    for runs in (3, 6, 10):
        held = []
        for _ in range(trials):
            ours, equal = scores(random, runs), scores(random, runs)
            means = ours.mean(1).tolist()
            found = [
                *(
                    (aggregates.estimate(aggregates.AGGREGATES[n], ours, draws=draws).interval, truth[n])
                    for n in truth
                ),
                *(
                    (interval(means), truth["mean"])
                    for interval in (aggregates.burns_interval, mean_interval)
                ),
            ]
            inside = [bool(bounds) and bounds[0] <= value <= bounds[1] for bounds, value in found]
            held.append([*inside, aggregates.paired_p_value(ours, equal, draws) < 0.05])
        print(f"| {runs} |", *(f"{share:.0%} |" for share in np.mean(held, 0)), flush=True)


if __name__ == "__main__":
    tyro.cli(main)
