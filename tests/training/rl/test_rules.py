"""The pieces of DrQ-v2 and ROT, against closed forms."""

import dataclasses

import numpy as np
import ot
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

import robotstack as rs
from robotstack.methods.drqv2.config import DRQ_PRESETS, AgentConfig
from robotstack.methods.drqv2.learner import DrqLearner
from robotstack.methods.drqv2.policy import Agent
from robotstack.methods.rot.config import ROT_PRESETS
from robotstack.methods.rot.learner import RotLearner
from robotstack.policies.info import PolicyInfo
from robotstack.policies.rewards import GoalReward, TransportReward
from robotstack.training.rl.replay import ReplayBuffer, ReplayFiles
from tests.data import recordings

ROWS = 6
SMALL = AgentConfig(trunk=8, hidden=16)


def numbered(first, count):
    """Episodes whose state is (episode, row), and whose reward is 100 x episode + row."""
    episode, row = torch.meshgrid(torch.arange(first, first + count), torch.arange(ROWS + 1), indexing="ij")
    return {
        "qpos": torch.empty(count, ROWS + 1, 0),
        "state": torch.stack([episode, row], 2).float(),
        "actions": (row[:, :-1, None] / 10).expand(-1, -1, 14).float(),
        "rewards": (100 * episode + row)[:, :-1].float(),
    }


def buffer_of(capacity, episodes, device="cpu"):
    layout = {name: (value.shape[1:], value.dtype) for name, value in numbered(0, 1).items()}
    buffer = ReplayBuffer(layout, capacity, torch.device(device))
    buffer.add(numbered(0, episodes))
    return buffer


def agent(**changes):
    torch.manual_seed(0)
    spec = dataclasses.replace(recordings.SPEC, action_repeat=2)
    return Agent(
        dataclasses.replace(SMALL, **changes),
        PolicyInfo({}, (), spec.action_names, state_size=2, spec=spec),
        None,
    )


@given(st.integers(1, 4), st.integers(1, 9), st.integers(1, ROWS))
def test_n_step_windows_stay_inside_the_episodes_that_are_held(capacity, episodes, n):
    torch.manual_seed(0)
    sample = buffer_of(capacity, episodes).sample(600, n, 0.9)
    episode, row = sample.observations["state"].T
    held = range(max(0, episodes - capacity), episodes)
    assert set(zip(episode.tolist(), row.tolist(), strict=True)) == {
        (e, r) for e in held for r in range(ROWS - n + 1)
    }
    assert torch.equal(sample.next_observations["state"], torch.stack([episode, row + n], 1))
    torch.testing.assert_close(sample.actions[:, 0], row / 10)
    torch.testing.assert_close(sample.returns, sum(0.9**k * (100 * episode + row + k) for k in range(n)))


def test_a_target_at_the_time_limit_bootstraps_from_the_smaller_head():
    config = dataclasses.replace(DRQ_PRESETS["state"], n_step=ROWS, discount=0.5, model=SMALL)
    learner = DrqLearner(agent(), config, buffer_of(1, 1))
    with torch.no_grad():
        for network, values in (learner.target, (64.0, 128.0)), (learner.critic, (1.0, 2.0)):
            for head, value in zip(network.heads, values, strict=True):
                head[-1].weight.zero_()
                head[-1].bias.fill_(value)
    learner.update(noise=0.1)
    wanted, losses = sum(k / 2**k for k in range(ROWS)) + 64 / 2**ROWS, learner.losses.take()
    assert losses["q"] == pytest.approx(wanted)
    assert losses["critic_loss"] == pytest.approx((wanted - 1) ** 2 + (wanted - 2) ** 2)
    bias = learner.critic.heads[0][-1].bias.item()
    assert learner.target.heads[0][-1].bias.item() == pytest.approx(0.99 * 64 + 0.01 * bias)


def test_drqv2_learns_to_move_a_point_to_its_goal():
    """A step is rewarded for where it began, so an action's worth is known only by bootstrapping."""
    torch.manual_seed(0)
    point = Agent(AgentConfig(trunk=32, hidden=32), PolicyInfo({}, (), ("velocity",), state_size=2), None)

    @torch.no_grad()
    def episodes(count, noise):
        position, goal = torch.rand(2, count, 1) - 0.5
        states, actions = [], []
        for _ in range(ROWS + 1):
            states.append(torch.cat([position, goal], 1))
            actions.append((point.actor(states[-1]) + noise * torch.randn(count, 1)).clamp(-1, 1))
            position = position + 0.2 * actions[-1]
        state = torch.stack(states, 1)
        return {
            "qpos": torch.empty(count, ROWS + 1, 0),
            "state": state,
            "actions": torch.stack(actions[:-1], 1),
            "rewards": -(state[:, :-1, 0] - goal).abs(),
        }

    def final_distance():
        return -episodes(500, noise=0)["rewards"][:, -1].mean().item()

    layout = {name: (value.shape[1:], value.dtype) for name, value in episodes(1, 0).items()}
    buffer, before = ReplayBuffer(layout, 1000, torch.device("cpu")), final_distance()
    settings = {"batch_size": 128, "lr": 3e-3, "tau": 0.1, "n_step": 1, "discount": 0.8}
    learner = DrqLearner(point, dataclasses.replace(DRQ_PRESETS["state"], **settings), buffer)
    for _ in range(10):
        buffer.add(episodes(100, noise=1.0))
        for _ in range(50):
            learner.update(noise=0.2)
    assert final_distance() < 0.1 and before > 0.2  # a point that stood still would end 0.33 away


def test_the_noise_falls_in_a_line_and_then_stays():
    hu, state = DRQ_PRESETS["hu"], DRQ_PRESETS["state"]
    assert [hu.noise_at(n, 2) for n in (0, 400_000, 800_000, 900_000)] == pytest.approx([1, 0.55, 0.1, 0.1])
    assert [state.noise_at(n, 2) for n in (10_000, 20_000, 40_000)] == pytest.approx([0.55, 0.1, 0.1])


def test_hus_bonus_is_one_for_each_simulator_step():
    learner = DrqLearner(agent(), DRQ_PRESETS["hu"], buffer_of(1, 1))
    assert learner.rewards({}, torch.tensor([0.5])).item() == 2.5


@pytest.fixture
def rot(tmp_path):
    steps = [
        dataclasses.replace(
            recordings.observing(step, state=np.array([1.0, step.index])),
            next_observation=dataclasses.replace(
                step.next_observation, state=np.array([1.0, step.index + 1])
            ),
        )
        for step in recordings.transitions(ROWS)
    ]
    recordings.save(tmp_path / "episode_0.hdf5", steps)
    return RotLearner(agent(), ROT_PRESETS["hu"], buffer_of(1, 1), rs.open_dataset(tmp_path))


def test_the_q_filter_is_the_share_on_which_the_clone_does_better(rot, monkeypatch):
    monkeypatch.setattr(rot, "critic", lambda features, actions: torch.tensor([[2.5, 9.0]]).expand(4, 2))
    monkeypatch.setattr(rot, "_imitation_loss", lambda: torch.tensor(100.0))
    losses = rot.actor_losses(torch.zeros(4, 2), torch.tensor([1.0, 3.0, 4.0, 8.0]))
    assert losses["q_filter"] == 0.25
    assert losses["actor_loss"].item() == pytest.approx(-0.75 * 4 + 0.03 * 0.25 * 100)


def test_rot_scales_its_rewards_once_and_ignores_the_tasks(rot):
    first, second = numbered(5, 1), numbered(9, 1)
    unscaled = [
        TransportReward([numbered(1, 1)["state"][0].numpy()])(e["state"][0].numpy()) for e in (first, second)
    ]
    for episodes, expected in zip((first, second), unscaled, strict=True):
        found = rot.rewards(episodes, torch.full((1, ROWS), torch.nan))[0]
        np.testing.assert_allclose(found, expected[1:] * 10 / -unscaled[0].sum(), rtol=1e-5)


def test_transport_rewards_approach_the_exact_solvers_as_epsilon_shrinks():
    random = np.random.default_rng(0)
    episode, demonstration = random.normal(size=(7, 4)), random.normal(size=(9, 4))
    cost = ot.dist(episode, demonstration, "cosine")
    exact = -(ot.emd([], [], cost) * cost).sum(1)
    errors = [
        np.abs(TransportReward([demonstration], epsilon, 5000)(episode) - exact).max()
        for epsilon in (0.3, 0.03, 0.003)
    ]
    assert errors == sorted(errors, reverse=True) and errors[-1] < 1e-3 < errors[0]


def test_a_kernel_that_underflows_still_gives_the_true_reward():
    rewards = TransportReward([np.ones((4, 3))], epsilon=1e-4)(-np.ones((5, 3)))
    np.testing.assert_allclose(rewards, -2 / 5)


@pytest.mark.parametrize("kind", [TransportReward, GoalReward])
def test_a_reward_follows_the_nearest_demonstration_and_refuses_nan(kind):
    near, far = np.random.default_rng(0).normal(size=(2, 6, 8))
    rewards = kind([far, near])(near[-1:].repeat(4, 0) if kind is GoalReward else near)
    np.testing.assert_allclose(rewards, 0, atol=1e-6)
    assert kind([far])(near).max() < -0.01
    with pytest.raises(rs.RobotstackError, match="not finite"):
        kind([near])(near * np.nan)


def test_the_files_restore_the_buffer_of_a_checkpoint_and_do_not_pile_up(tmp_path):
    files, buffer = ReplayFiles(tmp_path), buffer_of(3, 0)
    for first in range(0, 20, 2):
        files.write(first, numbered(first, 2))
        buffer.add(numbered(first, 2))
        files.prune(buffer)
    files.write(20, numbered(20, 2))  # after the checkpoint
    files.restore(restored := buffer_of(3, 0), 20)
    assert set(restored.sample(100, 1, 1.0).observations["state"][:, 0].tolist()) == {17, 18, 19}
    assert sorted(path.stem for path in tmp_path.iterdir()) == ["16", "18"]
    (tmp_path / "16.safetensors").unlink()
    with pytest.raises(rs.RobotstackError, match="lacks episodes"):
        files.restore(buffer_of(3, 0), 20)
