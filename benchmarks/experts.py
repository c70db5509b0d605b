"""Success rates of the scripted experts, or of an idle robot, as a Markdown table.

python benchmarks/experts.py metaworld/hammer 'kitchen/*' --protocol burns --shift distractor_hard
"""

import fnmatch

import numpy as np
import tyro

from robotstack.core.loop import Controller, judge, run_episode
from robotstack.core.messages import RobotstackError
from robotstack.core.seeds import EVALUATION_SEED
from robotstack.sim.catalogue import all_tasks, make_simulated
from robotstack.sim.options import SimOptions


class Idle(Controller):
    """Holds the start pose, or sends zeros where actions are relative."""

    def __init__(self, spec):
        self._spec = spec

    def act(self, observation, step):
        if step == 0:
            self._action = (
                observation.qpos if self._spec.absolute_actions else np.zeros(len(self._spec.action_names))
            )
        return self._action


def table_row(name, options, idle, seeds):
    with make_simulated(name, options) as robot:
        controller = Idle(robot.spec) if idle else robot.expert()
        failed, first_met, strict = [], [], []
        for seed in seeds:
            steps = [transition.step for transition in run_episode(robot, controller, seed=seed)]
            outcome = judge(robot.spec, steps)
            strict.append(outcome.strict_success)
            if outcome.success:
                first_met.append(1 + [step.success for step in steps].index(True))
            else:
                failed.append(seed - seeds[0])
        pace = f"{np.median(first_met):.0f}, {max(first_met)}" if first_met else "-"
        score = f"{len(first_met)}/{len(seeds)}" + ("" if None in strict else f", {sum(strict)} strict")
        cells = [name, robot.spec.protocol, score, pace, robot.spec.episode_steps]
        return [*cells, " ".join(map(str, failed[:8])) + " ..." * (len(failed) > 8)]


def main(
    tasks: list[str],
    /,
    protocol: str | None = None,
    shift: str = "none",
    idle: bool = False,
    episodes: int = 50,
    seed: int = EVALUATION_SEED,
):
    """Roll out without rendering, and judge each episode by its protocol's rule.

    Args:
        tasks: Names, or patterns such as 'kitchen/*'.
        protocol: By default, each task's own.
        shift: A visual shift, such as distractor_hard.
        idle: Send no movement, instead of running the expert.
        episodes: For each task.
        seed: Of the first episode. Tune experts on other seeds than the default ones, such as 0.
    """
    options = SimOptions(protocol=protocol, shifts=(shift,))
    print(
        "| Task | Protocol | Successes | Goal first met at step: median, latest | Steps | Failed episodes |"
    )
    print("|---|---|---|---|---|---|")
    for pattern in tasks:
        for name in fnmatch.filter(all_tasks(), pattern) or [pattern]:
            cells = table_row(name, options, idle, range(seed, seed + episodes))
            print("|", " | ".join(map(str, cells)), "|", flush=True)


if __name__ == "__main__":
    try:
        tyro.cli(main)
    except RobotstackError as error:
        raise SystemExit(f"error: {error}") from None
