"""The accelerated path against the eager one, which is the same code."""

import dataclasses

import numpy as np
import pytest
import torch

import robotstack as rs
from robotstack.methods.act.config import ActTrainConfig
from robotstack.methods.drqv2.config import DRQ_PRESETS
from robotstack.methods.drqv2.learner import DrqLearner
from robotstack.policies.acceleration import Accelerator
from robotstack.testing.policy import random_batch, random_observation
from robotstack.training.distributed import ProcessGroup
from robotstack.training.learner import Learner
from robotstack.training.recipes import make_config, train
from tests.policies import tiny
from tests.training.rl import test_rules
from tests.training.runs import metrics, train_act

pytestmark = pytest.mark.skipif(not torch.cuda.is_available(), reason="needs a GPU")
CALLS = 8  # the first three warm up, and the rest are replays


def updates(eager, compiled=False, lr=1e-4, same_batch=False, **model):
    """The loss and the gradient of each update."""
    accelerator = Accelerator("cuda", eager)
    torch.set_float32_matmul_precision("highest")
    policy = tiny.make_policy("act", **model)
    policy.encoder.set_trainable(True)
    config = ActTrainConfig(lr=lr, encoder_lr=lr / 10)
    learner = Learner(policy.run_on(accelerator), config, ProcessGroup(accelerator), compiled)
    losses, gradients = [], []
    for step in range(CALLS):
        learner.update([random_batch(policy, seed=0 if same_batch else 10 * step)], step)
        losses.append(learner.take_losses()[0]["loss"])
        gradients.append(torch.cat([p.grad.flatten() for p in policy.parameters() if p.requires_grad]))
    assert not accelerator.failures  # or the fallback would be tested in place of the fast path
    return losses, torch.stack(gradients)


@pytest.fixture
def no_latent_noise(monkeypatch):
    monkeypatch.setattr(torch, "randn_like", torch.zeros_like)


@pytest.mark.parametrize("compiled", [False, True])
def test_losses_and_gradients_match_the_eager_ones(no_latent_noise, compiled):
    (eager, expected), (fast, found) = (updates(mode, compiled, kl_weight=0.1) for mode in (True, False))
    cosines = torch.cosine_similarity(found, expected)
    print(f"losses within {np.abs(np.divide(fast, eager) - 1).max():.2%}, cosines from {cosines.min():.4f}")
    assert fast == pytest.approx(eager, rel=0.02) and cosines.min() > 0.98
    torch.testing.assert_close(found.norm(dim=1), expected.norm(dim=1), rtol=0.05, atol=0)


@pytest.mark.parametrize("compiled", [False, True])
def test_the_latents_noise_differs_between_replays(compiled):
    assert len(set(updates(False, compiled, lr=0, same_batch=True, kl_weight=0)[0])) == CALLS


@pytest.mark.parametrize(("dropout", "compiled"), [(0.0, False), (0.1, False), (0.1, True)])
def test_dropout_differs_between_replays(no_latent_noise, dropout, compiled):
    losses, _ = updates(False, compiled, lr=0, same_batch=True, dropout=dropout)
    assert len(set(losses[3:])) == (CALLS - 3 if dropout else 1)


@pytest.mark.parametrize("encoder", [tiny.RESNET, tiny.VIT])
@pytest.mark.parametrize("finetune", [False, True])
def test_a_run_resumes_and_predicts_as_on_the_cpu(data, tmp_path, encoder, finetune):
    for steps in (10, 40):
        settings = {"encoder": encoder, "finetune": finetune, "log_every": 10, "schedule": "constant"}
        train_act(data, tmp_path, device="cuda", steps=steps, shift_pixels=2 if finetune else 0, **settings)
    assert metrics(tmp_path)[-1]["loss"] < metrics(tmp_path)[0]["loss"]
    fast, plain = (rs.load_policy(tmp_path, device=device) for device in ("cuda", "cpu"))
    for seed in range(CALLS):
        seen = random_observation(seed, fast.info)
        np.testing.assert_allclose(fast.predict(seen), plain.predict(seen), atol=0.02)


@pytest.mark.parametrize("preset", ["hu", "burns"])
def test_bc_learns_as_it_does_eagerly(data, tmp_path, preset):
    settings = {"data": data, "encoder": tiny.RESNET, "steps": 30, "log_every": 10, "select_episodes": 0}
    runs = [
        train(make_config("bc", preset=preset, eager=e, out=tmp_path / str(e), **settings)) for e in (1, 0)
    ]
    eager, fast = ([row["loss"] for row in metrics(run)] for run in runs)
    assert fast == pytest.approx(eager, rel=0.25) and fast[-1] < fast[0]


def test_drqv2_updates_as_it_does_eagerly_and_sees_new_episodes():
    def targets(eager):
        agent = test_rules.agent().run_on(accelerator := Accelerator("cuda", eager))
        config = dataclasses.replace(DRQ_PRESETS["state"], batch_size=4096)
        buffer = test_rules.buffer_of(2, 1, accelerator.device)
        learner, found = DrqLearner(agent, config, buffer), []
        for step in range(CALLS):
            if step == CALLS - 2:
                buffer.add(test_rules.numbered(1, 1))
            accelerator.seed(step)
            learner.update(0.2)
            found.append(list(learner.losses.take().values()))
        return np.array(found)

    eager, fast = targets(True), targets(False)
    np.testing.assert_allclose(fast, eager, rtol=0.02, atol=0.02)
    assert fast[-1, 1] > 100 > fast[-3, 1]
