from dataclasses import replace
from pathlib import Path

import numpy as np
import pytest
import torch

import robotstack as rs
from robotstack.data.array_episode import ArrayEpisode
from robotstack.data.dataset import episode_path
from robotstack.data.episode import EpisodeInfo
from robotstack.policies.acceleration import Accelerator
from robotstack.policies.info import PolicyInfo
from robotstack.training.recipes import make_config, train
from robotstack.training.samples import Samples, Sampling
from tests.data.recordings import SPEC, save, transitions
from tests.policies.tiny import RESNET
from tests.training.runs import train_act, weights
from tests.training.test_init_from import MODELS

A, B = Path("a"), Path("b")


def episode(first, who, success=None):
    """Each action is its row's number from `first`. `who` has p for the policy, o for the operator, or d."""
    columns = {
        "action": first + np.arange(len(who))[:, None] + np.zeros(14),
        "qpos": np.zeros((len(who), 14)),
    }
    if "d" not in who:
        columns["intervention"] = np.array([letter == "o" for letter in who])
    return ArrayEpisode(Path("episode"), EpisodeInfo(SPEC, success=success), columns)


def samples_of(episodes, **sampling):
    info = PolicyInfo({}, SPEC.joint_names, SPEC.action_names)
    return Samples(episodes, info, 4, None, Accelerator("cpu"), Sampling(**sampling))


def targets(samples):
    (batch,) = samples.batches([np.arange(len(samples))], 1)
    return [
        chunk[~padded, 0].int().tolist()
        for chunk, padded in zip(batch["actions"], batch["padded"], strict=True)
    ]


def drawn_rows(samples, start_share=0.0):
    (batch,) = samples.batches([samples.draw(np.random.default_rng(0), 4000, start_share)], 1)
    return batch["actions"][:, 0, 0].numpy()


def test_targets_stop_at_a_change_of_controller_and_before_what_led_to_a_failure():
    kept = [[0, 1], [1], [4, 5, 6], [5, 6], [6], [8]]
    assert targets(samples_of([episode(0, "ppppooopopp", False)], lead_in=0.04)) == kept
    assert targets(samples_of([episode(0, "ppppooopopp", True)], lead_in=0.04)) == [*kept, [9, 10], [10]]


@pytest.mark.parametrize("seed", range(5))
def test_no_chunk_holds_even_a_padded_action_of_another_controller(seed):
    who = "".join(np.repeat(list("popopo"), np.random.default_rng(seed).integers(1, 7, 6)))
    samples = samples_of([episode(0, who)], lead_in=0.02)
    (batch,) = samples.batches([np.arange(len(samples))], 1)
    chunks = batch["actions"][..., 0].int().tolist()
    assert all(len(set(who[min(chunk) : max(chunk) + 1])) == 1 for chunk in chunks)
    assert len(chunks) == len(who) - 3


def test_folders_and_corrections_are_drawn_in_their_shares():
    episodes = [episode(0, "d" * 90), episode(100, "p" * 8 + "oo")]

    def shares(**sampling):
        rows = drawn_rows(samples_of(episodes, folders=(A, B), lead_in=0, **sampling))
        return pytest.approx([(rows >= 100).mean(), (rows >= 108).mean()], abs=0.025)

    assert shares() == [0.5 + 0.5 * 8 / 98, 0.5]
    assert shares(operator_share=0.2) == [0.2 + 0.8 * 8 / 98, 0.2]
    assert shares(weights={A: 3, B: 1}) == [0.25, 0.125]


def test_a_start_is_the_first_row_since_the_controller_changed():
    samples = samples_of([episode(0, "ddd"), episode(10, "pppooo")], lead_in=0.02)
    assert set(drawn_rows(samples, start_share=1.0)) == {0, 10, 13}


@pytest.mark.parametrize("method", MODELS)
def test_what_led_to_a_take_over_teaches_nothing(data, tmp_path, method):
    def trained(name, error):
        steps = [replace(each, intervention=row >= 6) for row, each in enumerate(transitions(seed=9))]
        steps[3:6] = [
            replace(each, step=replace(each.step, action=each.action + error)) for each in steps[3:6]
        ]
        save(episode_path(tmp_path / name, 0), steps)
        settings = {"data": [data, tmp_path / name], "init_from": first, "lead_in": 0.06, "steps": 3}
        return weights(train(make_config(method, out=tmp_path / f"{name}_run", **settings)))

    settings = {"encoder": RESNET, "model": MODELS[method], "steps": 1}
    first = train(make_config(method, data=data, out=tmp_path / "first", **settings))
    torch.testing.assert_close(trained("near", 0.0), trained("far", 50.0), rtol=0, atol=0)


@pytest.mark.parametrize(
    ("settings", "words"),
    [
        ({"data_weights": [1, 2]}, "2 numbers for 1"),
        ({"data_weights": [0]}, "data_weights is 0"),
        ({"data_weights": [np.nan]}, "data_weights is nan"),
        ({"operator_share": 0.3}, "store who acted"),
    ],
)
def test_weights_that_cannot_apply_are_refused(data, tmp_path, settings, words):
    with pytest.raises(rs.RobotstackError, match=words):
        train_act(data, tmp_path, **settings)
