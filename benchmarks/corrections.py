"""Are an operator's steps better spent on corrections, or on fresh demonstrations?

python benchmarks/corrections.py runs/corrections --tasks TASK TASK --seeds 0 1 2

A weak policy learns from a few demonstrations. `improve` then plays its rounds. Beside each round, the same
policy is trained further in the same way on fresh demonstrations, which begin at the corrections' starts.
They get at least as many of the operator's steps, and are charged only for those up to the first success.
The same command continues, and prints the table of whatever tasks and seeds it is given.
"""

from pathlib import Path

import numpy as np
import tyro

import robotstack as rs
from robotstack.core.seeds import EVALUATION_SEED
from robotstack.data.dataset import episode_files
from robotstack.evaluation.evaluate import evaluate
from robotstack.evaluation.results import SUMMARY_FILE, read_summary
from robotstack.runtime.record import record
from robotstack.training.improvement.rounds import improve
from robotstack.training.recipes import make_config, train

SMALL_MLP = {"encoder": "state", "lr": 1e-3, "schedule": "cosine", "model": {"hidden": [256, 256]}}


def trained(out, data, seed, steps, **settings):
    return train(make_config("bc", data=data, out=out, seed=seed, steps=steps, log_every=steps, **settings))


def fresh_curve(task, folder, improvement, seed, steps, eval_episodes, eval_seed):
    """The operator's steps and the successes after each round."""
    budgets = np.cumsum([each.effort.operator_steps for each in improvement.rounds])
    first = rs.open_dataset(folder / "improved/round_1/corrections")[0].info.seed
    spare = folder / "fresh/all"
    count, costs = len(episode_files(spare)), []
    while sum(costs) < budgets[-1]:
        if costs or not count:
            count += int(budgets[-1] - sum(costs)) // 20 + 1
            record(task, spare, count, seed=first, cameras=[], workers=1)
        costs = [1 + int(episode.step_success.argmax()) for episode in rs.open_dataset(spare)]
    before, curve = folder / "run", []
    for number, budget in enumerate(budgets, 1):
        own, used = folder / f"fresh/round_{number}", 1 + int(np.searchsorted(np.cumsum(costs), budget))
        if not (own / "eval" / SUMMARY_FILE).exists():
            demos = len(episode_files(folder / "data")) + used
            trained(own / "run", [folder / "data", spare], seed, steps, init_from=before, demos=demos)
            evaluate(own / "run", own / "eval", episodes=eval_episodes, seed=eval_seed, videos=0, workers=1)
        before = own / "run"
        curve.append((sum(costs[:used]), read_summary(own / "eval").conditions["none"].successes))
    return curve


def main(
    out: Path,
    /,
    tasks: tuple[str, ...] = ("metaworld/coffee-pull", "metaworld/hammer"),
    seeds: tuple[int, ...] = (0, 1, 2),
    demos: int = 3,
    rounds: int = 2,
    episodes: int = 5,
    steps: int = 1000,
    eval_episodes: int = 50,
    eval_seed: int = EVALUATION_SEED,
):
    """Each cell is the successes, and in brackets the operator's steps so far.

    Args:
        seeds: Each has its own demonstrations, corrections and training.
        demos: That the weak policy learns from.
        episodes: Corrected rollouts in a round.
        steps: Updates in every training.
    """
    rows = []
    for task in tasks:
        for seed in seeds:
            folder = out / task.replace("/", "_") / f"seed_{seed}"
            if len(episode_files(folder / "data")) < demos:
                record(task, folder / "data", demos, seed=1000 * seed, cameras=[], workers=1)
            improvement = improve(
                trained(folder / "run", [folder / "data"], seed, steps, **SMALL_MLP),
                folder / "improved",
                rounds=rounds,
                episodes=episodes,
                eval_episodes=eval_episodes,
                seed=eval_seed,
                videos=0,
                workers=1,
            )
            spent = np.cumsum([each.effort.operator_steps for each in improvement.rounds])
            start, *corrected = (score.successes for _, score in improvement.curve)
            fresh = fresh_curve(task, folder, improvement, seed, steps, eval_episodes, eval_seed)
            curves = zip(spent, corrected, strict=True), fresh
            cells = [", ".join(f"{successes} ({cost})" for cost, successes in curve) for curve in curves]
            watched = sum(each.effort.steps for each in improvement.rounds)
            rows.append(f"| `{task}` | {seed} | {start} | {' | '.join(cells)} | {watched} |")
    print(
        f"| Task | Seed | At first, of {eval_episodes} | Corrections | Fresh demonstrations | Steps watched |"
    )
    print("|---" * 6 + "|", *rows, sep="\n")


if __name__ == "__main__":
    tyro.cli(main)
