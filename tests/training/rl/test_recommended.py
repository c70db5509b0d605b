"""What the recommended presets add to DrQ-v2 and ROT, and the warnings of a run that cannot learn."""

import dataclasses
import itertools

import numpy as np
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

from robotstack.core.messages import RobotstackError
from robotstack.methods.drqv2.config import DRQ_PRESETS
from robotstack.methods.drqv2.learner import DrqLearner
from robotstack.methods.drqv2.policy import Standardiser
from robotstack.methods.rot.config import ROT_PRESETS
from robotstack.methods.rot.learner import RotLearner
from robotstack.training.rl.collector import correlated_noise
from robotstack.training.rl.loop import Diagnostics
from tests.commands import follow
from tests.policies.tiny import saved_resnet
from tests.training.rl.test_rules import ROWS, agent, buffer_of, numbered, rot  # noqa: F401
from tests.training.runs import without_optimiser


@given(st.lists(st.integers(1, 9), min_size=1, max_size=5))
def test_statistics_taken_in_parts_are_those_of_the_whole(sizes):
    rows = np.random.default_rng(0).normal([5, -1], [0.1, 3], (sum(sizes), 2))
    standardiser = Standardiser(2)
    for part in torch.tensor(rows).split(sizes):
        standardiser.include(part)
    wanted = (rows - rows.mean(0)) / np.hypot(rows.std(0), 0.01)
    np.testing.assert_allclose(standardiser(torch.tensor(rows)), wanted, atol=1e-3)


def test_drqv2_standardises_by_every_observation_so_far():
    learner = DrqLearner(agent(standardise=True), DRQ_PRESETS["state"], buffer_of(1, 1))
    for first in (0, 2):
        learner.observe(numbered(first, 2))
    seen = learner.agent.embed({name: rows.flatten(0, 1) for name, rows in numbered(0, 4).items()})
    torch.testing.assert_close(seen.mean(0), torch.zeros(2))
    torch.testing.assert_close(seen.std(0, correction=0), torch.ones(2), atol=1e-3, rtol=0)


@pytest.mark.parametrize("correlation", [0.0, 0.7])
def test_noise_keeps_its_spread_whatever_its_correlation(correlation):
    noise = np.array(list(itertools.islice(correlated_noise(np.random.default_rng(0), 400, correlation), 50)))
    assert noise[0].std() == pytest.approx(1, abs=0.1) and noise.std() == pytest.approx(1, abs=0.03)
    assert (noise[1:] * noise[:-1]).mean() == pytest.approx(correlation, abs=0.04)


def test_uncorrelated_noise_is_what_earlier_runs_drew():
    noise, random = correlated_noise(np.random.default_rng(0), 3, 0.0), np.random.default_rng(0)
    for _ in range(3):
        np.testing.assert_array_equal(0.5 + 0.2 * next(noise), random.normal(np.full(3, 0.5), 0.2))


def test_rots_actor_only_imitates_until_the_critic_is_warm_even_across_a_restart(rot):  # noqa: F811
    config = dataclasses.replace(ROT_PRESETS["hu"], critic_warm_up=2)
    shares, state = [], None
    for _ in range(3):
        learner = RotLearner(agent(), config, buffer_of(1, 1), rot.demonstrations)
        if state:
            learner.load_state(state, updated=False)
        shares.append(learner.actor_losses(torch.zeros(4, 2), torch.full((4,), 1e3))["q_filter"].item())
        state = learner.state()
    assert shares == [1, 1, 0]


@pytest.mark.parametrize("lost", ["actor", "critic"])
def test_a_checkpoint_without_an_optimiser_s_state_is_refused(rot, lost):  # noqa: F811
    for kind, config in (DrqLearner, DRQ_PRESETS["state"]), (RotLearner, ROT_PRESETS["hu"]):
        learner = kind(agent(), config, buffer_of(1, 1), rot.demonstrations)
        learner.update(noise=0.1)
        with pytest.raises(RobotstackError, match=f"lacks the optimiser's state for {lost}"):
            learner.load_state(without_optimiser(learner.state(), lost), updated=True)


@pytest.mark.parametrize(
    ("config", "cause"),
    [(DRQ_PRESETS["state"], "shaped reward"), (ROT_PRESETS["hu"], "same for every frame")],
)
def test_a_reward_that_never_varies_is_reported_once(config, cause, capsys):
    buffer = buffer_of(20, 0)
    diagnostics, warned = Diagnostics(config, buffer, ROWS), []
    for _ in range(3):
        buffer.add(numbered(0, 5) | {"rewards": torch.full((5, ROWS), 2.0)})
        diagnostics.check(1, {})
        warned.append(cause in capsys.readouterr().err)
    assert warned == [False, True, False]


def test_the_command_for_constant_features_checks_the_run_s_own_encoder(tmp_path, capsys):
    (folder := tmp_path / "my weights").mkdir()
    buffer = buffer_of(20, 0)
    buffer.add(numbered(0, 10) | {"rewards": torch.full((10, ROWS), 2.0)})
    Diagnostics(dataclasses.replace(ROT_PRESETS["hu"], **saved_resnet(folder)), buffer, ROWS).check(1, {})
    follow(capsys.readouterr().err)
    assert "timm:test_resnet loads" in capsys.readouterr().out


@pytest.mark.parametrize(("discount", "cause"), [(0.5, None), (1.0, "--discount below 1")])
def test_a_critic_that_outgrows_the_rewards_is_reported(discount, cause, capsys):
    """Every state here leads to itself, so without a discount its value has no bound."""
    torch.manual_seed(0)
    config = dataclasses.replace(DRQ_PRESETS["state"], discount=discount, tau=1.0, lr=0.01, batch_size=16)
    buffer = buffer_of(10, 0)
    buffer.add(numbered(0, 10) | {"state": torch.ones(10, ROWS + 1, 2), "rewards": torch.rand(10, ROWS)})
    learner, diagnostics = DrqLearner(agent(), config, buffer), Diagnostics(config, buffer, ROWS)
    for step in range(60):
        learner.update(noise=0.1)
        diagnostics.check(step, learner.losses.take())
    said = capsys.readouterr().err
    assert (said.count("The critic is diverging") == 1 and cause in said) if cause else not said


@given(st.integers(2, 3), st.integers(0, 5), st.integers(3, 14), st.integers(1, 4))
def test_the_best_attempts_are_those_of_the_latest_starts_that_are_held_whole(
    attempts, spare, episodes, starts
):
    capacity, earned = 2 * attempts - 1 + spare, np.random.default_rng(episodes).permutation(episodes)
    buffer = buffer_of(capacity, 0)
    buffer.add(numbered(0, episodes) | {"rewards": torch.tensor(earned)[:, None].expand(-1, ROWS).float()})
    firsts = [first for first in range(0, episodes - attempts + 1, attempts) if first >= episodes - capacity]
    best = {first + earned[first : first + attempts].argmax() for first in firsts[-starts:]}
    torch.manual_seed(0)
    seen, actions = buffer.sample_best(300, attempts, starts)
    assert set(seen["state"][:, 0].tolist()) == best
    torch.testing.assert_close(actions[:, 0], seen["state"][:, 1] / 10)


@given(st.integers(1, 5), st.integers(1, 9))
def test_a_drawn_observation_comes_with_its_episode_s_number_and_its_row(capacity, episodes):
    torch.manual_seed(0)
    seen, number, row = buffer_of(capacity, episodes).sample_observations(600)
    assert torch.equal(seen["state"].long(), torch.stack([number, row], 1))
    assert set(number.tolist()) == set(range(max(0, episodes - capacity), episodes)) and row.max() == ROWS - 1


def test_rot_imitates_the_better_attempt_and_not_the_worse(rot):  # noqa: F811
    config = dataclasses.replace(
        ROT_PRESETS["hu"], attempts=2, imitate_best=1, critic_warm_up=1000, lr=0.01, batch_size=16
    )
    episodes, buffer = numbered(0, 2), buffer_of(3, 0)
    episodes["state"] = torch.full_like(episodes["state"], -5)  # far from the demonstration's
    episodes["actions"] = torch.tensor([-0.5, 0.5])[:, None, None].expand_as(episodes["actions"])
    buffer.add(episodes)  # the second earned more
    learner = RotLearner(agent(), config, buffer, rot.demonstrations)
    for _ in range(150):
        learner.update(noise=0.1)
    assert learner.agent.actor(torch.full((1, 2), -5.0)).mean().item() == pytest.approx(0.5, abs=0.1)


def test_rot_does_not_magnify_an_input_that_its_demonstration_never_varied(rot):  # noqa: F811
    learner = RotLearner(agent(standardise=True), ROT_PRESETS["hu"], buffer_of(1, 1), rot.demonstrations)
    varied = np.arange(ROWS + 1).var()
    torch.testing.assert_close(
        learner.agent.standardiser.variance, torch.tensor([varied / 2, varied]).float()
    )
