"""How often the simulated operator finishes a task after a policy has gone wrong, as a Markdown table.

python benchmarks/recovery.py 'aloha/*' metaworld/hammer --episodes 20

The policy is the task's expert until a random step. It then swerves, with its grippers thrown open or shut,
and does nothing useful again. An ALOHA's joints swerve by up to 0.25 rad each, and half of the objects on its
table are moved by up to 6 cm and turned to any heading. Meta-World's hand moves at random for 0.1 to 0.4 s.
"""

import fnmatch

import numpy as np
import tyro
from scipy.spatial.transform import Rotation

from robotstack.core.capabilities import HasOperator, require
from robotstack.core.loop import Controller, judge, run_episode
from robotstack.core.messages import RobotstackError
from robotstack.core.seeds import EVALUATION_SEED
from robotstack.core.takeover import TakeOver
from robotstack.sim.aloha.robot import ARM_POSITIONS
from robotstack.sim.catalogue import all_tasks, make_simulated
from robotstack.sim.options import SimOptions


class Failing(Controller):
    def __init__(self, robot, seed, latest):
        self._robot, self._expert, self._random = robot, robot.expert(), np.random.default_rng(seed)
        self.fails_at = self._random.integers(1, latest)
        seconds = (0.2, 0.8) if robot.spec.absolute_actions else (0.1, 0.4)
        self.length = round(self._random.uniform(*seconds) * robot.spec.rate_hz)
        self._action = None

    def act(self, observation, step):
        if step < self.fails_at:
            self._action = self._expert.act(observation, step)
        elif step == self.fails_at:
            self._swerve = self._begin_swerve()
        if self.fails_at <= step < self.fails_at + self.length:
            self._action = self._swerve[step - self.fails_at]
        return self._action

    def take_control(self, action):
        """It holds, or goes on as it last did, so the operator has to step in again."""
        self.length = 0
        self._action = action if self._robot.spec.absolute_actions else np.append(np.zeros(3), action[3])

    def _begin_swerve(self):
        random = self._random
        if not self._robot.spec.absolute_actions:
            return np.tile([*random.uniform(-1, 1, 3), random.choice([-1, 1])], (self.length, 1))
        target = self._action + random.uniform(-0.25, 0.25, 14)
        target[6::7] = random.integers(2, size=2)
        for pose in self._robot.data.qpos[ARM_POSITIONS:].reshape(-1, 7):
            if pose[2] < 0.03 and random.random() < 0.5:
                pose[:2] += random.uniform(-0.042, 0.042, 2)
                pose[3:] = Rotation.from_euler("z", random.uniform(-np.pi, np.pi)).as_quat(scalar_first=True)
        return np.linspace(self._action, target, self.length)


def play(robot, controller, seed, steps=None):
    transitions = list(run_episode(robot, controller, seed=seed, steps=steps))
    outcome = judge(robot.spec, [transition.step for transition in transitions])
    return transitions, bool(outcome.success and outcome.strict_success is not False)


class LateOperator(TakeOver):
    """The operator looks away while the policy swerves, so that the whole of it happens."""

    def act(self, observation, step):
        if self.policy.fails_at <= step < self.policy.fails_at + self.policy.length and not self.intervening:
            self._last_action = self.policy.act(observation, step)
            return self._last_action
        return super().act(observation, step)


def table_row(name, seeds):
    with make_simulated(name, SimOptions()) as robot:
        try:
            operator = require(robot, HasOperator).operator()
        except RobotstackError:
            return [name, "has no operator", "", ""]
        shown, _ = play(robot, robot.expert(), seeds[0])
        first_met = next((each.index for each in shown if each.step.success), len(shown))
        failed, effort = [], []
        for seed in seeds:
            controller = LateOperator(Failing(robot, seed, max(2, first_met)), operator)
            transitions, solved = play(robot, controller, seed, 3 * robot.spec.episode_steps)
            effort.append(sum(transition.intervention for transition in transitions))
            failed += [] if solved else [seed - seeds[0]]
        score = f"{len(seeds) - len(failed)}/{len(seeds)}"
        return [name, score, f"{np.median(effort):.0f}", " ".join(map(str, failed))]


def main(tasks: list[str], /, episodes: int = 20, seed: int = EVALUATION_SEED):
    """Success is the strict one, where a task has that.

    Args:
        tasks: Names, or patterns such as 'aloha/*'.
        episodes: For each task.
        seed: Of the first episode. Tune operators on other seeds than the default ones, such as 0.
    """
    print("| Task | Finished | The operator's steps: median | Failed episodes |\n|---|---|---|---|")
    for pattern in tasks:
        for name in fnmatch.filter(all_tasks(), pattern) or [pattern]:
            print("|", " | ".join(table_row(name, range(seed, seed + episodes))), "|", flush=True)


if __name__ == "__main__":
    tyro.cli(main)
