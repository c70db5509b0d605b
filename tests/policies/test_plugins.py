"""A lab's own method works in every command, and its mistakes get one message."""

import json
import os
import sys
from pathlib import Path

import numpy as np
import pytest

import robotstack as rs
from robotstack.cli.main import COMMANDS
from robotstack.core import plugins
from robotstack.core.registry import ENCODERS, METHODS
from robotstack.policies.checkpoint import save_checkpoint
from robotstack.policies.runs import Progress
from robotstack.testing.policy import PolicyContract, random_observation, untrained_policy
from tests.commands import call, refusal
from tests.data.recordings import write_dataset
from tests.policies.tiny import RESNET
from tests.training.runs import metrics

EXAMPLE = Path("docs/examples/new_policy.py").resolve()


@pytest.fixture
def use(monkeypatch):
    """Loads these plug-ins and no others, and leaves nothing behind."""
    entries, modules = {registry.kind: dict(registry) for registry in (METHODS, ENCODERS)}, []

    def load(*files):
        for registry in (METHODS, ENCODERS):
            monkeypatch.setattr(registry, "_entries", dict(entries[registry.kind]))
        monkeypatch.setattr(plugins, "_loaded", {})
        monkeypatch.setenv(plugins.VARIABLE, os.pathsep.join(map(str, files)))
        modules.extend(file.stem for file in files)

    yield load
    for name in modules:
        sys.modules.pop(name, None)


@pytest.fixture
def edited(use, tmp_path):
    """Loads the example, with one piece of its text replaced."""

    def load(old, new):
        assert old in EXAMPLE.read_text()
        (path := tmp_path / "lab_policy.py").write_text(EXAMPLE.read_text().replace(old, new))
        use(path)

    return load


@pytest.fixture(scope="module")
def data(tmp_path_factory):
    return write_dataset(tmp_path_factory.mktemp("data"), 2)


class TestTheExample(PolicyContract):
    @pytest.fixture
    def policy(self, use):
        use(EXAMPLE)
        return untrained_policy("gaussian")

    def test_samples_anew_unless_it_is_seeded(self, policy, observation):
        assert not np.array_equal(policy.predict(observation), policy.predict(observation))
        first, again, other = (policy.predict(observation, seed=seed) for seed in (1, 1, 1 + 2**32))
        assert np.array_equal(first, again) and not np.array_equal(first, other)
        np.testing.assert_array_equal(policy.predict_batch([observation], seeds=[1])[0], first)


def test_the_example_is_listed_and_learns_from_the_command_line(use, data, tmp_path, capsys):
    use(EXAMPLE)
    assert COMMANDS["train gaussian"].startswith("Train a Gaussian")
    assert call("--help") == 0 and "train gaussian" in capsys.readouterr().out
    assert call("list", "methods", "--json") == 0
    listed = json.loads(capsys.readouterr().out)[-1]
    assert (listed["name"], listed["needs"], listed["plugin"]) == (
        "gaussian",
        ["demonstrations"],
        EXAMPLE.name,
    )
    flags = ["--encoder", RESNET, "--steps", 200, "--lr", 0.01, "--model.hidden", 32]
    assert call("train", "gaussian", "--data", data, *flags, "--out", tmp_path) == 0
    assert metrics(tmp_path)[-1]["loss"] < metrics(tmp_path)[0]["loss"] - 1
    policy, episode = rs.load_policy(tmp_path), rs.open_dataset(data)[0]
    action = policy.predict(rs.Observation(episode.qpos[3], {"top": episode.image("top", 3)}), seed=0)[0]
    assert policy.config.hidden == 32
    assert np.abs((action - episode.applied_action[3]) / policy.action_std.numpy()).mean() < 0.5


def test_a_checkpoint_names_the_plug_in_that_it_lacks(use, tmp_path):
    encoder = EXAMPLE.with_name("new_encoder.py")
    use(EXAMPLE, encoder)
    save_checkpoint(tmp_path / "method", untrained_policy("gaussian"), Progress())
    save_checkpoint(tmp_path / "encoder", untrained_policy("bc", "two_layers"), Progress())
    use()
    for folder, plugin in ("method", EXAMPLE), ("encoder", encoder):
        with pytest.raises(rs.RobotstackError, match=f"{folder}.*plug-in {plugin.name}, which is not loaded"):
            rs.load_policy(tmp_path / folder)


def test_tensors_that_no_file_holds_are_worked_out_again(edited, tmp_path):
    added = """
        self.register_buffer("offsets", torch.arange(3.0), persistent=False)
        self.plain = torch.ones(2)
        self.mlp = """
    edited("\n        self.mlp = ", added)
    save_checkpoint(tmp_path / "saved", untrained_policy("gaussian"), Progress())
    policy = rs.load_policy(tmp_path / "saved")
    assert policy.offsets.tolist() == [0, 1, 2] and policy.plain.tolist() == [1, 1]


def test_a_policy_that_samples_in_its_own_predict_is_seeded_too(edited):
    own = """    def predict(self, observation):
        return super().predict(observation) + 100 + torch.rand(1).item()

    def losses("""
    edited("    def losses(", own)
    chunks = untrained_policy("gaussian").predict_batch([random_observation()] * 3, seeds=[1, 2, 1])
    assert chunks[0].min() > 50 and (chunks[0] == chunks[2]).all() and (chunks[0] != chunks[1]).all()


@pytest.mark.parametrize(
    ("old", "new", "cause"),
    [
        ('"gaussian"', '"bc"', "'bc' is taken"),
        ("def losses", "def loss", "does not define losses"),
        ("class Gaussian(ImitationPolicy)", "class Gaussian(nn.Module)", "not a subclass of ImitationPolicy"),
        ('    method = "gaussian"\n    config_type', "    config_type", "has no name"),
        ('    method = "gaussian"\n    model', "    model", 'GaussianTraining needs `method = "gaussian"`'),
        ("    config_type = GaussianConfig\n", "", "config_type must be"),
        ("@dataclass(frozen=True, kw_only=True)\n", "", "needs a field `model: GaussianConfig`"),
        (
            'GaussianTraining(steps=2000, batch_size=64, schedule="cosine")',
            "GaussianTraining",
            "not an instance",
        ),
        (", encoder: rs.Encoder | None)", ")", "(config, info, encoder)"),
        ("    Gaussian,\n", '    "lab_policy:Absent", name="gaussian", defaults=\n', "cannot be imported"),
        ("return mean + std * torch.randn_like(mean)", "return mean[:, 0]", "forward returns (2, 14)"),
        ('return {"loss":', 'return {"nll":', 'with "loss"'),
        ("std.mean()}", "std}", "scalar tensors"),
    ],
)
def test_a_broken_interface_gets_one_message(edited, data, tmp_path, capsys, old, new, cause):
    edited(old, new)
    flags = ["--data", data, "--encoder", RESNET, "--steps", 1, "--out", tmp_path / "run"]
    message = refusal(capsys, "train", "gaussian", *flags)
    assert cause in message and "lab_policy.py" in message


def test_a_plug_in_that_cannot_load_stops_every_command(edited, capsys):
    edited("import torch\n", "import absent_package\n")
    assert "absent_package" in refusal(capsys, "data", "check", "anywhere")
