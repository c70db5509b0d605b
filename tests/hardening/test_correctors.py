import numpy as np
import pytest
import torch

from robotstack.policies.info import PolicyInfo
from robotstack.training.hardening.feature_correction import FeaturePairs, fit_correctors
from tests.data.recordings import SPEC
from tests.hardening import scenes
from tests.policies.tiny import make_policy


@pytest.fixture
def policy():
    return make_policy("bc", info=PolicyInfo({"top": scenes.SIZE}, (), SPEC.action_names)).eval()


def act(policy, features):
    nothing = torch.zeros(len(features), 0)
    return policy({"qpos": nothing, "state": nothing, "encoded.top": features})


def moments_and_unseen(policy):
    """The scene varies the features along three directions, and changes disturb them along a fourth."""
    random, width = np.random.default_rng(0), policy.encoder.pooled_dim

    def draw(*shape):
        return torch.from_numpy(random.standard_normal(shape, np.float32))

    features, errors = 1 + draw(200, 3) @ draw(3, width), draw(200, 2, 1) * draw(width)
    nothing = torch.zeros(150, 0)
    vectors = {"qpos": nothing, "state": nothing, "padded": torch.zeros(150, 1).bool()}
    return (
        FeaturePairs(vectors, {"top": features[:150]}, {"top": errors[:150]}),
        features[150:],
        errors[150:, 0],
    )


def test_a_corrector_undoes_a_disturbance_on_unseen_moments_and_only_where_asked(policy):
    moments, features, errors = moments_and_unseen(policy)
    corrector = fit_correctors(policy, moments, 300)["top"]
    wanted, disturbed = act(policy, features), features + errors
    left = (act(policy, corrector(disturbed, torch.ones(50))) - wanted).abs().mean()
    assert left < (act(policy, disturbed) - wanted).abs().mean() / 2
    assert corrector(disturbed, torch.zeros(50)).equal(disturbed)


def test_a_method_that_passes_no_gradient_goes_without(policy, capsys, monkeypatch):
    moments = moments_and_unseen(policy)[0]
    monkeypatch.setattr(policy, "forward", torch.no_grad()(policy.forward))
    assert not fit_correctors(policy, moments, 3)
    assert "passes no gradient" in capsys.readouterr().err
