"""A lab's own encoder works wherever a built-in one does."""

import json
import os
import subprocess
import sys
from pathlib import Path

import pytest
import torch
from torch import nn

import robotstack as rs
from robotstack.core import plugins
from robotstack.core.registry import ENCODERS
from robotstack.encoders.catalogue import register_encoder
from robotstack.encoders.factory import build_encoder
from robotstack.testing.encoder import EncoderContract
from tests.commands import call
from tests.data import aloha_files
from tests.encoders.authors import pictures

EXAMPLE, LAB = Path("docs/examples/new_encoder.py").resolve(), Path(__file__).with_name("lab_plugin.py")


@pytest.fixture(autouse=True)
def loaded(monkeypatch):
    """The plug-ins are loaded afresh for each test, and leave nothing behind."""
    monkeypatch.setattr(ENCODERS, "_entries", dict(ENCODERS))
    monkeypatch.setattr(plugins, "_loaded", dict(plugins._loaded))
    monkeypatch.setenv(plugins.VARIABLE, f"{EXAMPLE}{os.pathsep}{LAB}")
    yield
    for plugin in (EXAMPLE, LAB):
        sys.modules.pop(plugin.stem, None)


@pytest.fixture(scope="module")
def data(tmp_path_factory):
    return aloha_files.write_folder(tmp_path_factory.mktemp("data") / "episodes", "act_sim", 4)


class TestLabEncoders(EncoderContract):
    @pytest.fixture(params=["two_layers", "lab_vector", "lab_subclass", "lab_vit", "lab_pixels"])
    def encoder(self, request):
        return rs.make_encoder(request.param)


def test_a_module_gets_frames_normalised_as_it_was_registered():
    images = torch.tensor([255, 51, 102], dtype=torch.uint8).expand(1, 16, 24, 3)
    encoder = rs.make_encoder("lab_pixels")
    torch.testing.assert_close(encoder.tokens(images), torch.tensor([1, 0.2, 0.2]).expand(1, 2, 3, 3))
    with pytest.raises(rs.RobotstackError, match="cannot be fine-tuned"):
        encoder.set_trainable(True)


def test_a_vit_is_pooled_by_its_class_token():
    encoder, images = rs.make_encoder("lab_vit"), pictures(1, (32, 48))
    torch.testing.assert_close(encoder.pooled(images), encoder.backbone.vit(encoder.preprocess(images)))


@pytest.mark.parametrize("name", ["two_layers", "lab_subclass"])
def test_weights_are_found_in_a_training_checkpoint(name, tmp_path):
    trained = rs.make_encoder(name)
    state = (trained.backbone if name == "two_layers" else trained).state_dict()
    torch.save({"model": {f"module.{key}": value for key, value in state.items()}}, tmp_path / "w.pt")
    assert rs.make_encoder(name, weights=tmp_path / "w.pt").fingerprint() == trained.fingerprint()


def test_a_checkpoint_does_not_ask_the_factory_for_weights():
    encoder = rs.make_encoder("lab_vector")
    assert encoder.backbone.was_pretrained and not build_encoder(encoder.config).backbone.was_pretrained


def test_editing_the_plugin_leaves_its_cached_features_behind(tmp_path, monkeypatch):
    plugin = tmp_path / "edited_plugin.py"
    plugin.write_text(
        "import torch\nfrom robotstack.encoders.catalogue import register_encoder\n"
        "register_encoder('edited', lambda: torch.nn.AvgPool2d(8))\n"
    )
    monkeypatch.setenv(plugins.VARIABLE, str(plugin))
    before = rs.make_encoder("edited").fingerprint()
    assert rs.make_encoder("edited").fingerprint() == before
    plugin.write_text(plugin.read_text().replace("Avg", "Max"))
    assert rs.make_encoder("edited").fingerprint() != before


@pytest.mark.parametrize(
    ("name", "cause"),
    [
        ("bad_argument", "required positional argument: 'width'"),
        ("bad_kind", "returns a str"),
        ("bad_size", "line 21.*input_size="),
        ("bad_tokens", "patch="),
        ("bad_output", "returns a dict"),
        ("bad_width", "changes with the image's size"),
        ("bad_values", "NaN"),
        ("bad_subclass", "defines no _tokens"),
    ],
)
def test_a_broken_factory_gets_one_message(name, cause):
    with pytest.raises(rs.RobotstackError, match=f"'{name}' of the plug-in lab_plugin.py.*{cause}"):
        rs.make_encoder(name)


@pytest.mark.parametrize(
    ("name", "factory", "options", "cause"),
    [
        ("resnet18", nn.Identity, {}, "is taken"),
        ("timm:mine", nn.Identity, {}, "colon"),
        ("mine", nn.Identity(), {}, "Give a class"),
        ("mine", nn.Identity, {"std": (1, 0, 1)}, "std above 0"),
        ("mine", nn.Identity, {"mean": 0.5}, "mean is 0.5"),
    ],
)
def test_a_bad_registration_is_refused_at_once(name, factory, options, cause):
    with pytest.raises(rs.RobotstackError, match=cause):
        register_encoder(name, factory, **options)


def test_it_is_listed_checked_and_probed(data, capsys):
    assert call("list", "encoders", "--json") == 0
    listed = {row["name"]: row for row in json.loads(capsys.readouterr().out)}
    assert listed["two_layers"]["plugin"] == "new_encoder.py" and listed["resnet18"]["size"] == 512
    assert call("encoder", "check", "two_layers") == 0
    assert call("probe", "transport", "--encoder", "two_layers", "--data", data) == 0
    assert "diagonal" in capsys.readouterr().out


@pytest.mark.parametrize(("name", "flag"), [("two_layers", "--no-finetune"), ("lab_vector", "--finetune")])
def test_it_trains_and_its_checkpoint_names_the_absent_plugin(name, flag, data, tmp_path):
    assert call("train", "bc", "--data", data, "--encoder", name, flag, "--steps", 2, "--out", tmp_path) == 0
    torch.manual_seed(123)
    first, second = (rs.load_policy(tmp_path, device="cpu").encoder for _ in range(2))
    assert first.fingerprint() == second.fingerprint() != rs.make_encoder(name).fingerprint()
    plugin = ENCODERS.plugin_of(name)
    del ENCODERS._entries[name]
    with pytest.raises(rs.RobotstackError, match=f"comes from the plug-in {plugin}, which is not loaded"):
        rs.load_policy(tmp_path)


@pytest.mark.slow
def test_a_model_registered_with_timm_trains_too(data, tmp_path):
    flags = [
        "--data",
        data,
        "--encoder",
        "scratch:two_layers",
        "--finetune",
        "--steps",
        "2",
        "--out",
        tmp_path,
    ]
    subprocess.run([sys.executable, LAB.with_name("timm_example.py"), "train", "bc", *flags], check=True)
    stored = json.loads((tmp_path / "checkpoints/step_2/policy.json").read_text())
    assert stored["encoder"]["architecture"] == "two_layers" and stored["finetuned"]
