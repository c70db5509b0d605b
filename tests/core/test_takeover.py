import numpy as np

from robotstack.core.chunks import ChunkExecutor, Execution, InlinePredictor
from robotstack.core.loop import run_episode
from robotstack.core.takeover import Operator, TakeOver
from tests.core.robots import SPEC, Slider


class Backwards(Operator):
    """Steps in at 2, steps back until it is at 0, and needs `slow` ticks to get ready."""

    def __init__(self, slow=0):
        self.slow, self.watched = slow, []

    def watch(self, observation, step):
        self.watched.append(step)

    def wants_control(self, observation, step, has_control):
        return observation.qpos[0] > 1 if has_control else observation.qpos[0] == 2

    def take_control(self, action):
        self.held, self.ticks = action, 0

    def act(self, observation, step):
        self.ticks += 1
        self.awaiting_operator = self.ticks <= self.slow
        return self.held if self.awaiting_operator else observation.qpos - 1


def forwards():
    def predict(observation):
        assert list(observation.images) == ["near"]
        return observation.qpos + np.arange(1, 9)[:, None]

    return ChunkExecutor(InlinePredictor(predict), ["near"], SPEC, Execution())


def rows(controller, robot=None):
    played = run_episode(robot or Slider(), controller)
    return [(row.index, row.action[0], row.intervention) for row in played]


EXPECTED = [(0, 1, False), (1, 2, False), (2, 1, True), (3, 0, True), (4, 1, False), (5, 2, False)]


def test_each_row_says_who_acted_and_the_policy_predicts_anew_afterwards():
    both = TakeOver(forwards(), operator := Backwards())
    assert rows(both) == rows(both) == EXPECTED and operator.watched == [0, 1, 4, 5] * 2


def test_the_wait_for_an_operator_is_sent_to_the_robot_but_makes_no_rows():
    assert rows(TakeOver(forwards(), Backwards(slow=3)), robot := Slider()) == EXPECTED
    assert robot.steps == 9


def test_a_key_passes_control_to_whoever_lacks_it():
    class Silent(Backwards):
        wants_control = Operator.wants_control

    keys = iter([False, True, False, True, False, False])
    played = rows(TakeOver(forwards(), Silent(), lambda: next(keys)))
    assert [row[1:] for row in played] == [(1, 0), (0, 1), (-1, 1), (-2, 1), (-1, 0), (0, 0)]
