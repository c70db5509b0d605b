"""DrQ-v2's and ROT's updates and ROT's reward, against the papers' formulas written out plainly."""

import copy
import dataclasses
from pathlib import Path

import numpy as np
import pytest
import torch

from robotstack.methods.drqv2.config import DRQ_PRESETS
from robotstack.methods.drqv2.learner import DrqLearner
from robotstack.policies.rewards import TransportReward
from robotstack.runtime.record import record
from robotstack.training.recipes import make_config, train
from tests.commands import call
from tests.training.rl.test_rules import agent, buffer_of, rot  # noqa: F401
from tests.training.runs import metrics, weights

STD = 0.1


def plain_updates(learner, count, demonstration=None):
    """Return the actor, the critic and the target that Hu et al.'s rule gives, with the same draws."""
    config = learner.config
    actor, critic, target = map(copy.deepcopy, (learner.agent.actor, learner.critic, learner.target))
    optimisers = {net: torch.optim.Adam(net.parameters(), config.lr) for net in (actor, critic)}

    def descend(net, loss):
        optimisers[net].zero_grad()
        loss.backward()
        optimisers[net].step()

    def noisy(mean):
        action = mean + (STD * torch.randn(mean.shape)).clamp(-0.3, 0.3)
        return action - action.detach() + action.detach().clamp(-1 + 1e-6, 1 - 1e-6)

    for _ in range(count):
        sample = learner.buffer.sample(config.batch_size, 3, 0.99)
        now, later = sample.observations["state"], sample.next_observations["state"]
        wanted = (sample.returns + 0.99**3 * torch.min(*target(later, noisy(actor(later))).T)).detach()
        descend(critic, sum(torch.nn.functional.mse_loss(q, wanted) for q in critic(now, sample.actions).T))
        q = torch.min(*critic(now, noisy(actor(now))).T)
        loss = -q.mean()
        if demonstration:
            share = (torch.min(*critic(now, learner.cloned(now)).T) > q).float().mean()
            states, actions = (torch.tensor(each).float() for each in demonstration)
            rows = torch.randint(len(states), (128,))
            likelihood = torch.distributions.Normal(actor(states[rows]), STD).log_prob(actions[rows]).sum(1)
            assert 0 < share < 1
            loss = (1 - share) * loss - 0.03 * share * likelihood.mean()
        descend(actor, loss)
        for slow, fast in zip(target.parameters(), critic.parameters(), strict=True):
            slow.data = 0.99 * slow.data + 0.01 * fast.data
    return actor, critic, target


@pytest.mark.parametrize("method", ["drqv2", "rot"])
def test_updates_are_those_of_the_paper(method, rot):  # noqa: F811
    config = dataclasses.replace(DRQ_PRESETS["hu"], batch_size=64)
    learner = rot if method == "rot" else DrqLearner(agent(), config, buffer_of(3, 3))
    shown = [(each.state, each.applied_action) for each in learner.demonstrations]
    torch.manual_seed(1)
    wanted = plain_updates(learner, 5, *shown)
    torch.manual_seed(1)
    for _ in range(5):
        learner.update(STD)
    for ours, theirs in zip((learner.agent.actor, learner.critic, learner.target), wanted, strict=True):
        # Five updates move a weight by up to 5e-4.
        torch.testing.assert_close(ours.state_dict(), theirs.state_dict(), rtol=0, atol=1e-6)


def test_the_reward_is_that_of_a_hundred_plain_sinkhorn_steps():
    random = np.random.default_rng(0)
    episode, shown = (1 + random.normal(size=(rows, 16)).cumsum(0) / 5 for rows in (7, 9))
    cost = np.array([[1 - a @ b / np.sqrt(a @ a * (b @ b)) for b in shown] for a in episode])
    kernel, u = np.exp(-cost / 0.01), np.ones(7) / 7
    for _ in range(100):
        v = 1 / 9 / (kernel.T @ u)
        u = 1 / 7 / (kernel @ v)
    wanted = -(u[:, None] * kernel * v * cost).sum(1)
    np.testing.assert_allclose(TransportReward([shown])(episode), wanted, rtol=1e-6)


def test_an_episode_that_stops_short_pays_for_what_it_left_out_in_any_order():
    """Unlike moments cost 1 here, and each carries a quarter of the mass."""
    moments = np.eye(4)
    reward = TransportReward([moments], iterations=5000)
    assert reward(moments[[0, 1, 1, 1]]) == pytest.approx([0, -1 / 6, -1 / 6, -1 / 6], abs=1e-3)
    assert reward(moments[::-1]) == pytest.approx(0, abs=1e-9)


@pytest.mark.slow
def test_the_task_s_own_verdict_never_changes_what_rot_learns(use_plugins, tmp_path, capsys):
    """The liar's rewards are noise, and it calls every failure a success."""
    slider = Path(__file__).parents[1] / "slider.py"
    liar = "        return rs.Step(action, float(np.random.default_rng().normal()), not self.arrived())"
    source = slider.read_text().replace("        return rs.Step(action, success=self.arrived())", liar)
    plugin = tmp_path / "plugin.py"
    plugin.write_text(slider.read_text())
    use_plugins(plugin)
    data = record("test/slider", tmp_path / "data", 1, workers=1).folder
    settings = {"data": data, "encoder": "scratch:resnet10t", "steps": 72, "seed_steps": 48, "workers": 1}
    settings |= {"bc_updates": 50, "critic_warm_up": 2, "eval_every": 72, "select_episodes": 3}
    honest = train(make_config("rot", out=tmp_path / "honest", **settings))
    plugin.write_text(source)  # which the next run's workers load
    lied_to = train(make_config("rot", out=tmp_path / "lied_to", **settings))
    assert sum(metrics(run)[0]["selection_rate"] for run in (honest, lied_to)) == pytest.approx(1)
    torch.testing.assert_close(weights(lied_to), weights(honest), rtol=0, atol=0)
    assert "picked step" in capsys.readouterr().err
    picked = next(run for run in (honest, lied_to) if len(list(run.glob("checkpoints/*"))) > 1)
    assert call("eval", picked, "--episodes", 1, "--videos", 0, "--workers", 1, "--out", tmp_path / "e") == 0
    assert "@last beside it" in capsys.readouterr().err
