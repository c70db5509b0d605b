"""The policy here tags action i of the chunk predicted at step s as 1000 s + i, so that each is traceable."""

import dataclasses
import math

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from robotstack.core.chunks import Chunk, ChunkExecutor, Execution, InlinePredictor, Prediction
from robotstack.core.loop import run_episode
from robotstack.core.messages import RobotstackError
from robotstack.robots.guarded import GuardedRobot
from tests.clocks import ManualClock
from tests.core.robots import SPEC, Slider
from tests.robots.test_guarded import ARM, STEP, Unguarded

STEPS = 40
START = -5


def tagging(length):
    def predict(observation):
        assert "near" in observation.images
        return 1000.0 * observation.time + np.arange(length)[:, None]

    return predict


class SlowPredictor(InlinePredictor):
    """Really answers late: at the poll that comes `delay` steps after the submission's."""

    def __init__(self, predict, delay):
        super().__init__(predict)
        self.delay = delay

    def submit(self, step, observation):
        super().submit(step, observation)
        self.ready_at = step + self.delay

    def reset(self):
        super().reset()
        self.step, self.ready_at = -1, 0

    def poll(self):
        self.step += 1  # the executor polls once a step
        return super().poll() if self.step >= self.ready_at else None


def play(executor, robot=None, steps=STEPS):
    return [step.action[0] for step in run_episode(robot or Slider(), executor, seed=START, steps=steps)]


def executor(length, spec=SPEC, **execution):
    return ChunkExecutor(InlinePredictor(tagging(length)), ["near"], spec, Execution(**execution))


@given(length=st.integers(1, 12), horizon=st.none() | st.integers(1, 15))
def test_a_chunk_plays_until_the_horizon_and_only_queries_render(length, horizon):
    period, robot = min(horizon or length, length), Slider()
    expected = [1000 * (step - step % period) + step % period for step in range(STEPS)]
    assert play(executor(length, horizon=horizon), robot) == expected
    assert robot.rendered == [(step, "near") for step in range(0, STEPS, period)]


@given(length=st.integers(1, 12), horizon=st.none() | st.integers(1, 12), decay=st.floats(0, 2))
def test_ensembling_weighs_the_oldest_prediction_most(length, horizon, decay):
    period = min(horizon or 1, length)
    for step, action in enumerate(play(executor(length, horizon=horizon, ensemble=decay))):
        tags = [1000 * start + step - start for start in range(0, step + 1, period) if step - start < length]
        weights = [math.exp(-decay * rank) for rank in range(len(tags))]
        assert action == pytest.approx(np.dot(tags, weights) / sum(weights))


@given(latency=st.integers(1, 5), spare=st.integers(1, 8))
def test_a_late_chunk_is_joined_at_the_right_action_with_no_pause(latency, spare):
    period = latency + spare
    player = executor(period + 2 * latency, latency=latency)
    starts = [(step - latency) // period * period for step in range(latency, STEPS)]
    expected = [1000 * start + step - start for step, start in enumerate(starts, latency)]
    assert play(player) == [START] * latency + expected
    assert player.held_steps == latency


@given(
    length=st.integers(1, 12),
    latency=st.integers(0, 14),
    horizon=st.none() | st.integers(1, 12),
    ensemble=st.none() | st.just(0.01),
)
def test_simulated_latency_equals_a_slow_predictor(length, latency, horizon, ensemble):
    slow = ChunkExecutor(
        SlowPredictor(tagging(length), latency), ["near"], SPEC, Execution(horizon, ensemble)
    )
    assert play(slow) == play(executor(length, horizon=horizon, ensemble=ensemble, latency=latency))


def test_between_chunks_a_target_is_held_and_a_displacement_is_zero():
    assert play(executor(4, latency=3), steps=9) == [START, START, START, 3, 3, 3, 3, 4003, 4003]
    relative = dataclasses.replace(SPEC, absolute_actions=False)
    assert play(executor(4, relative, latency=3), steps=9) == [0, 0, 0, 3, 0, 0, 0, 4003, 0]


def test_a_chunk_that_comes_too_late_is_never_played():
    player = executor(3, latency=3)
    assert play(player) == [START] * STEPS
    assert player.held_steps == STEPS


@given(stop=st.integers(1, 12))
def test_nothing_carries_over_to_the_next_episode(stop):
    used = executor(8, latency=2, ensemble=0.1)
    play(used, steps=stop)
    assert play(used) == play(executor(8, latency=2, ensemble=0.1))


@pytest.mark.parametrize("setting", [{"horizon": 0}, {"latency": -1}, {"ensemble": math.nan}])
def test_bad_settings_are_named(setting):
    with pytest.raises(RobotstackError, match=next(iter(setting))):
        Execution(**setting)


@given(length=st.integers(1, 4), delay=st.integers(1, 5))
def test_in_real_time_a_short_chunk_that_is_late_still_drives_the_robot(length, delay):
    spec = dataclasses.replace(SPEC, rate_hz=50.0)
    player = ChunkExecutor(SlowPredictor(tagging(length), delay), ["near"], spec, Execution())
    actions = play(player)
    assert player.held_steps == delay
    for step, action in enumerate(actions[delay:], delay):
        predicted_at, row = divmod(action, 1000)
        assert row == min(step - predicted_at, length - 1) and step - predicted_at < 12


@pytest.mark.parametrize("delay", [1, 4, 6])
def test_a_policy_that_fetches_its_own_frames_is_asked_again_as_soon_as_it_answers(delay):
    spec = dataclasses.replace(SPEC, rate_hz=50.0)
    predictor = SlowPredictor(lambda seen: np.full((1, 1), seen.time), delay)
    player = ChunkExecutor(predictor, (), spec, Execution())
    actions = play(player)
    assert player.held_steps == delay
    assert sorted(set(actions[delay:]))[:3] == [0, delay, 2 * delay]


def test_a_prediction_older_than_a_quarter_of_a_second_is_held_not_played():
    spec = dataclasses.replace(SPEC, rate_hz=50.0)
    player = ChunkExecutor(SlowPredictor(tagging(1), 12), ["near"], spec, Execution())
    assert play(player) == [START] * STEPS and player.held_steps == STEPS


class OneAnswer(InlinePredictor):
    def __init__(self, chunk):
        self._answer = chunk

    def reset(self):
        pass

    def submit(self, step, observation):
        pass


@given(length=st.integers(1, 8), target=st.sampled_from([-50.0, -2.0, 2.0]))
def test_a_hold_stays_where_the_speed_limit_had_let_the_robot_get_to(length, target):
    robot = GuardedRobot(arm := Unguarded(), ManualClock())
    play(ChunkExecutor(OneAnswer(Chunk(0, np.full((length, 1), target))), (), ARM, Execution()), robot)
    assert arm.commands[length - 1 :] == pytest.approx(
        [np.sign(target) * length * STEP] * (STEPS - length + 1)
    )


@pytest.mark.parametrize("simulated", [False, True])
def test_only_a_simulator_plays_a_chunk_that_comes_with_an_alarm(simulated):
    spec, doubted = dataclasses.replace(ARM, simulated=simulated), Chunk(0, np.ones((4, 1)), ("It is dark.",))
    player = ChunkExecutor(OneAnswer(doubted), (), spec, Execution())
    assert play(player, Unguarded(spec), steps=4) == ([1] * 4 if simulated else [])
    assert (player.alarms, player.alarm_step) == (doubted.alarms, 0)


def watcher(looks, alarm_from):
    def watch(observation):
        assert "near" in observation.images
        looks.append(observation.time)
        return Prediction.of_watcher(("A hand.",) * (observation.time >= alarm_from))

    return watch


def test_a_simulator_is_watched_between_its_predictions_and_plays_the_same_actions():
    spec, looks = dataclasses.replace(SPEC, rate_hz=20.0, simulated=True), []
    lookout = InlinePredictor(watcher(looks, alarm_from=13))
    player = ChunkExecutor(InlinePredictor(tagging(10)), ["near"], spec, Execution(), lookout)
    assert play(player, steps=20) == play(executor(10, spec), steps=20)
    assert looks == [4, 8, 14, 18] and (player.alarms, player.alarm_step) == (("A hand.",), 14)


@pytest.mark.parametrize("absolute", [True, False])
def test_a_real_robot_does_not_wait_for_its_watcher_and_stops_when_the_alarm_arrives(absolute):
    spec, looks = dataclasses.replace(SPEC, rate_hz=20.0, absolute_actions=absolute), []
    robot, lookout = Slider(), InlinePredictor(watcher(looks, alarm_from=7))
    answer = lookout.poll
    lookout.poll = lambda: answer() if robot.steps >= looks[-1] + 2 else None
    player = ChunkExecutor(InlinePredictor(tagging(30)), ["near"], spec, Execution(), lookout)
    assert play(player, robot) == [*range(10), *[0] * (not absolute)]
    assert looks == [4, 8] and (player.alarm_step, player.held_steps) == (10, 0)
