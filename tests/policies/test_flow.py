"""The flow policy: its contract, its two ways round an obstacle, its averaging and real-time chunking."""

import dataclasses

import numpy as np
import pytest
import torch

import robotstack as rs
from robotstack.core.chunks import ChunkExecutor, CommittedObservation, Execution, InlinePredictor
from robotstack.policies.info import PolicyInfo
from robotstack.testing.policy import INFO, PolicyContract, random_batch, random_observation, untrained_policy
from robotstack.training.recipes import make_config, train
from tests.data.recordings import SPEC, write_dataset
from tests.policies.test_transforms import Relative
from tests.policies.tiny import RESNET
from tests.training.runs import weights

TINY = {"chunk": 7, "steps_per_token": 2, "width": 16, "heads": 2, "feed_forward": 16, "euler_steps": 2}
TINY |= {"encoder_layers": 1, "decoder_layers": 1}
POINT = PolicyInfo({}, ("y",), ("y",))


def make_flow(info=INFO, **changes):
    return untrained_policy("flow", info=info, **TINY | changes)


class TestFlow(PolicyContract):
    @pytest.fixture
    def policy(self):
        return make_flow()


def test_a_chunk_begins_with_the_committed_actions_and_the_rest_depends_on_them():
    policy, seen = make_flow(POINT), random_observation(0, POINT)
    chunks = [
        policy.predict(CommittedObservation(seen.qpos, committed=np.full((9, 1), value)), seed=0)
        for value in (0.5, -0.5)
    ]
    np.testing.assert_allclose(chunks[0][:3], 0.5, atol=1e-6)  # half a chunk at most
    assert (np.abs(chunks[0] - 0.5)[3:] > 1e-4).all() and (chunks[0] != chunks[1]).all()
    for wrong in (np.zeros((2, 2)), np.zeros(2), np.full((2, 1), np.nan)):
        with pytest.raises(rs.RobotstackError, match="committed actions"):
            policy.predict(CommittedObservation(seen.qpos, committed=wrong))


def test_committed_actions_stay_as_they_are_under_a_transform_of_the_actions():
    policy, seen = make_flow(POINT), CommittedObservation(np.array([5.0]), committed=np.full((3, 1), 0.5))
    policy.set_transforms([Relative(None, policy)])
    np.testing.assert_allclose(policy.predict(seen)[:3], 0.5, atol=1e-5)


def test_predictions_use_a_moving_average_of_the_weights():
    policy = make_flow(POINT, ema_decay=0.5).train()
    batch, expected = random_batch(policy), 0.0
    for weight, share in [(1.0, 1), (2.0, 2**-0.75), (4.0, 0.5), (8.0, 0.5)]:
        policy.network.head.bias.data.fill_(weight)
        policy.losses(batch)
        expected += share * (weight - expected)
    np.testing.assert_allclose(policy.average.head.bias, expected, rtol=1e-6)
    before = policy.predict(random_observation(0, POINT), seed=0)
    policy.network.head.bias.data.fill_(100)
    policy.losses(batch)  # in eval mode, which changes nothing
    np.testing.assert_array_equal(policy.predict(random_observation(0, POINT), seed=0), before)


@pytest.mark.parametrize(
    ("execution", "real_time", "lengths"),
    [
        (Execution(latency=3), False, [0, 3, 3]),
        (Execution(latency=3), True, [0, 6, 6]),  # with room for an answer that takes twice as long
        (Execution(latency=3, rtc=False), False, [0, 0, 0]),
        (Execution(), False, [0, 0]),
    ],
)
def test_the_executor_commits_to_what_plays_until_the_answer_comes(execution, real_time, lengths):
    asked, played = [], []
    spec = dataclasses.replace(SPEC, simulated=not real_time)

    def predict(seen):
        asked.append((len(played), getattr(seen, "committed", np.zeros((0, 1)))))
        return 100.0 * len(asked) + np.arange(20)[:, None]

    executor = ChunkExecutor(InlinePredictor(predict), (), spec, execution)
    for step in range(40):
        played.append(executor.act(rs.Observation(np.zeros(1)), step)[0])
    assert [len(committed) for _, committed in asked] == lengths
    for step, committed in asked:
        assert list(committed[:3, 0]) == played[step : step + len(committed[:3])]


def test_after_a_pause_the_new_chunk_starts_from_the_action_that_is_held():
    policy, seen = make_flow(POINT), rs.Observation(np.zeros(1))
    executor = ChunkExecutor(InlinePredictor(policy.predict), (), SPEC, Execution())
    held = executor.act(seen, 0)
    executor.start_afresh()
    np.testing.assert_allclose(executor.act(seen, 1), held, atol=1e-6)
    assert executor.held_steps == 0


def test_training_resumes_exactly_with_its_average(tmp_path):
    data = write_dataset(tmp_path / "data", 2)
    settings = {"encoder": RESNET, "batch_size": 2, "model": TINY, "schedule": "constant", "validation": 0}
    for name, steps in [("whole", 4), ("parts", 2), ("parts", 4)]:
        train(make_config("flow", data=data, out=tmp_path / name, steps=steps, device="cpu", **settings))
    whole = weights(tmp_path / "whole")
    torch.testing.assert_close(weights(tmp_path / "parts"), whole, rtol=0, atol=0)
    assert whole["updates"] == 4 and whole["average.images.token_mean"].any()


@pytest.mark.slow
def test_it_goes_one_way_or_the_other_round_an_obstacle_where_regression_goes_through_it():
    from benchmarks.flow_policy import passing_distances

    flow, regression = passing_distances()
    assert np.mean(np.abs(flow) > 0.5) >= 0.9 and 0.25 < np.mean(flow > 0) < 0.75
    assert np.abs(regression).max() < 0.5
