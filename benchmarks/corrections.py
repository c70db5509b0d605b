"""Are an operator's steps better spent on corrections, or on fresh demonstrations?

python benchmarks/corrections.py runs/corrections

A weak MLP-BC learns from a few demonstrations, on the simulator's state. In each round the expert corrects
its rollouts, and it is trained further as in `improve`. Beside that, the same policy is trained further in
that way on fresh demonstrations, which begin at the corrections' starts. They get at least as many of the
operator's steps, and are charged only for those up to the first success.

The rollouts are played in this process, since starting workers would take longer than they do.
"""

import itertools
from pathlib import Path
from typing import Literal

import tyro

import robotstack as rs
from robotstack.core.chunks import ChunkExecutor, Execution, InlinePredictor
from robotstack.core.loop import judge
from robotstack.core.seeds import EVALUATION_SEED
from robotstack.core.takeover import TAKEOVER_LENGTH, TakeOver
from robotstack.data.dataset import episode_path
from robotstack.data.writer import EpisodeWriter
from robotstack.runtime.demonstrations import describe_episode
from robotstack.training.recipes import make_config, train

SMALL_MLP = {"encoder": "state", "lr": 3e-3, "schedule": "cosine", "batch_size": 64}


class Experiment:
    def __init__(self, robot, folder, seed, steps, norm, eval_seeds):
        self._robot, self._folder, self._eval_seeds = robot, folder, eval_seeds
        self._first = SMALL_MLP | {"model": {"hidden": [128, 128], "norm": norm}}
        self._settings = {"seed": seed, "steps": steps, "log_every": steps}

    def record(self, dataset, controller, seed, steps=None, keep_failed=True):
        """Its transitions, or None if it was left out."""
        spec, played = self._robot.spec, list(rs.run_episode(self._robot, controller, seed=seed, steps=steps))
        outcome = judge(spec, [transition.step for transition in played])
        if not (outcome.success or keep_failed):
            return None
        with EpisodeWriter(episode_path(self._folder / dataset, seed), spec) as writer:
            for transition in played:
                writer.add(transition)
            writer.save(describe_episode(None, "expert", seed, outcome))
        return played

    def demonstrations(self, dataset, first_seed):
        """Records one each time that it is asked, and yields its seed and the operator's steps."""
        for seed in itertools.count(first_seed):
            if played := self.record(dataset, self._robot.expert(), seed, keep_failed=False):
                yield seed, 1 + [transition.step.success for transition in played].index(True)

    def train(self, run, datasets, before=None):
        start = {"init_from": self._folder / before} if before else self._first
        data = [self._folder / dataset for dataset in datasets]
        policy = rs.load_policy(
            train(make_config("bc", data=data, out=self._folder / run, **start, **self._settings))
        )
        return ChunkExecutor(InlinePredictor(policy.predict), (), self._robot.spec, Execution())

    def successes(self, policy):
        return sum(self._succeeds(policy, seed) for seed in self._eval_seeds)

    def _succeeds(self, policy, seed):
        spec, flags = self._robot.spec, []
        for transition in rs.run_episode(self._robot, policy, seed=seed):
            flags.append(bool(transition.step.success))
            if spec.success_rule.settled(flags, spec.episode_steps - len(flags)):
                break
        return spec.success_rule.judge(flags)


def curves(robot, experiment, first_seed, demos, rounds, episodes):
    """The first policy's successes, each side's (steps so far, successes), and the steps watched."""
    *_, (last_seed, _) = itertools.islice(experiment.demonstrations("demos", first_seed), demos)
    policy = experiment.train("corrected_0", ["demos"])
    start, seeds = experiment.successes(policy), itertools.count(last_seed + 1)
    more = experiment.demonstrations("fresh", last_seed + 1)
    corrected, fresh, spent, spent_fresh, watched = [], [], 0, 0, 0
    for number in range(1, rounds + 1):
        for seed in itertools.islice(seeds, episodes):
            steps = TAKEOVER_LENGTH * robot.spec.episode_steps
            played = experiment.record("corrections", TakeOver(policy, robot.operator()), seed, steps)
            spent, watched = spent + sum(each.intervention for each in played), watched + len(played)
        while spent_fresh < max(spent, 1):
            spent_fresh += next(more)[1]
        policy = experiment.train(f"corrected_{number}", ["demos", "corrections"], f"corrected_{number - 1}")
        before = f"fresh_{number - 1}" if number > 1 else "corrected_0"
        rival = experiment.train(f"fresh_{number}", ["demos", "fresh"], before)
        corrected.append((spent, experiment.successes(policy)))
        fresh.append((spent_fresh, experiment.successes(rival)))
    return start, corrected, fresh, watched


def main(
    out: Path,
    /,
    tasks: tuple[str, ...] = ("metaworld/door-open", "metaworld/window-close"),
    seeds: tuple[int, ...] = (0, 1, 2),
    demos: int = 1,
    rounds: int = 2,
    episodes: int = 5,
    steps: int = 600,
    norm: Literal["layer", "batch"] = "layer",
    eval_episodes: int = 20,
    eval_seed: int = EVALUATION_SEED,
):
    """A cell has the successes after each round, and in brackets the operator's steps so far.

    Args:
        out: A new folder.
        seeds: Each has its own demonstrations, corrections and training.
        demos: That the weak policy learns from.
        episodes: Corrected rollouts in a round.
        steps: Updates in every training.
        norm: How the MLP normalises its input.
    """
    print(
        f"| Task | Seed | At first, of {eval_episodes} | Corrections | Fresh demonstrations | Steps watched |"
    )
    print("|---" * 6 + "|")
    for task in tasks:
        with rs.make_robot(task, state=True) as robot:
            for seed in seeds:
                folder = out / task.replace("/", "_") / f"seed_{seed}"
                experiment = Experiment(
                    robot, folder, seed, steps, norm, range(eval_seed, eval_seed + eval_episodes)
                )
                start, *sides, watched = curves(robot, experiment, 1000 * seed, demos, rounds, episodes)
                cells = [", ".join(f"{successes} ({cost})" for cost, successes in side) for side in sides]
                print(f"| `{task}` | {seed} | {start} | {' | '.join(cells)} | {watched} |", flush=True)


if __name__ == "__main__":
    tyro.cli(main)
