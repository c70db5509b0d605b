import numpy as np
import pytest
import torch
from torch.distributions import Normal, kl_divergence

from robotstack.testing.policy import random_batch
from robotstack.vision.augmentation import colour_jitter, random_shift
from tests.policies.tiny import RESNET, VIT, make_policy


@pytest.mark.parametrize("finetune", [False, True])
@pytest.mark.parametrize("encoder", [RESNET, VIT])
@pytest.mark.parametrize("method", ["act", "bc"])
def test_every_trainable_parameter_gets_a_gradient(method, encoder, finetune):
    changes = {"decoder_layers": 2, "place_tokens": True} if method == "act" else {}
    policy = make_policy(method, encoder, **changes).train()
    policy.encoder.set_trainable(finetune, policy.feature)
    policy.losses(random_batch(policy))["loss"].backward()
    trainable = {name: value for name, value in policy.named_parameters() if value.requires_grad}
    assert any(name.startswith("encoder.") for name in trainable) == finetune
    assert [name for name, value in trainable.items() if value.grad is None or not value.grad.any()] == []


def test_padded_actions_change_no_loss():
    policy = make_policy("act")
    samples = random_batch(policy)
    samples["padded"][:, 3:] = True

    def losses(first_step):
        actions = samples["actions"].clone()
        actions[:, first_step:] += 5
        torch.manual_seed(0)
        return policy.losses(samples | {"actions": actions})

    torch.testing.assert_close(losses(3), losses(5))
    assert all(not torch.isclose(losses(2)[name], value) for name, value in losses(5).items())


def test_the_loss_is_l1_plus_the_weighted_divergence_from_the_prior():
    policy = make_policy("act", kl_weight=3.0)
    samples = random_batch(policy)
    mean, log_variance = policy.cvae(policy.vector(samples), policy.targets(samples), ~samples["padded"])
    divergence = kl_divergence(Normal(mean, (log_variance / 2).exp()), Normal(0, 1)).sum(1).mean()
    losses = policy.losses(samples)
    torch.testing.assert_close(losses["loss"], losses["l1"] + 3 * divergence)
    assert policy.losses(samples)["l1"] != losses["l1"]  # the latent is drawn anew


@pytest.mark.parametrize(("chunk", "tokens"), [(1, 1), (9, 3), (10, 4)])
def test_steps_between_tokens_lie_on_straight_lines(chunk, tokens):
    policy, predicted = make_policy("act", chunk=chunk, steps_per_token=4), []
    policy.head.register_forward_hook(lambda _, __, output: predicted.append(output[0].detach()))
    actions = policy(random_batch(policy))[0].detach()
    assert len(predicted[0]) == tokens
    lines = [np.interp(range(chunk), 4 * np.arange(tokens), joint) for joint in predicted[0].T]
    np.testing.assert_allclose(actions.T, lines, atol=1e-6)


def test_a_shift_is_a_crop_of_the_frame_with_its_edge_repeated():
    torch.manual_seed(0)
    frames = torch.randint(0, 256, (20, 9, 12, 3), dtype=torch.uint8)
    offsets = set()
    for frame, shifted in zip(frames.numpy(), random_shift(frames, 2).numpy(), strict=True):
        padded = np.pad(frame, ((2, 2), (2, 2), (0, 0)), "edge")
        (offset,) = [
            at for at in np.ndindex(5, 5) if np.array_equal(padded[at[0] :, at[1] :][:9, :12], shifted)
        ]
        offsets.add(offset)
    assert len(offsets) > 5


def test_colour_jitter_keeps_red_red():
    torch.manual_seed(0)
    frames = torch.tensor([200, 30, 30], dtype=torch.uint8).expand(16, 4, 4, 3)
    red, green, blue = colour_jitter(frames, 0.3).int().unbind(3)
    assert torch.equal(green, blue) and (red > green + 40).all() and len(red.unique()) > 8
