"""Weights as training code saves them: wrapped, prefixed, chunked or renumbered."""

import argparse
import collections
import pathlib
import pickle
import re
import sys
import types
import zipfile
from functools import cache

import numpy as np
import pytest
import timm
import torch
import torchvision
import transformers
from hypothesis import given, settings
from hypothesis import strategies as st
from torch import nn

from robotstack import RobotstackError, make_encoder
from robotstack.encoders.layouts import find_backbone
from tests.encoders.authors import normalised, pictures
from tests.marks import cases

IMAGES = pictures(1, (64, 64))


def randomised(model):
    """No two layers are alike, so that loading them in the wrong order would show."""
    for name, tensor in model.state_dict().items():
        if tensor.ndim == 1:
            tensor += 0.2 * torch.rand_like(tensor) - (0 if "var" in name else 0.1)
    return model.eval().requires_grad_(False)


@cache
def resnet(seed=0):
    torch.manual_seed(seed)
    model = torchvision.models.resnet18()
    model.fc = nn.Identity()
    return randomised(model)


def prefixed(prefix, state):
    return {prefix + name: tensor for name, tensor in state.items()}


def sequential(model):
    return nn.Sequential(*list(model.children())[:-1]).state_dict()


def assert_features(encoder, expected, images=IMAGES):
    torch.testing.assert_close(encoder.pooled(images), expected, atol=2e-4 * expected.abs().max(), rtol=0)


@pytest.fixture
def file(tmp_path):
    yield tmp_path / "weights.pth"
    (tmp_path / "weights.pth").unlink(missing_ok=True)


RESNET_FILES = {
    # lightly-ai/lightly: the backbone is a Sequential of the ResNet's children.
    "lightly": lambda model: {"state_dict": prefixed("backbone.", sequential(model)), "epoch": 3},
    # ARISE-Initiative/robomimic: the same, under the camera's name.
    "robomimic": lambda model: {
        "model": prefixed("policy.obs_nets.agentview.backbone.nets.", sequential(model))
    },
    # facebookresearch/vissl
    "vissl": lambda model: {
        "classy_state_dict": {
            "base_model": {"model": {"trunk": prefixed("_feature_blocks.", model.state_dict())}}
        }
    },
    "compiled layer by layer": lambda model: {
        re.sub(r"^(layer\d)", r"module.\1._orig_mod", name) if "layer" in name else f"module.{name}": tensor
        for name, tensor in model.state_dict().items()
    },
    "in a tuple": lambda model: (model.state_dict(), 12),
    "under two names": lambda model: (
        prefixed("net.", model.state_dict()) | prefixed("online.", model.state_dict())
    ),
    "numpy": lambda model: {name: tensor.numpy() for name, tensor in model.state_dict().items()},
}


@pytest.mark.parametrize(
    "layout", cases(RESNET_FILES, {"lightly", "compiled layer by layer", "under two names"})
)
def test_a_resnet_is_found_however_it_was_saved(layout, file):
    torch.save(RESNET_FILES[layout](resnet()), file)
    assert_features(make_encoder("resnet18", weights=file), resnet()(normalised(IMAGES)))


def test_settings_beside_the_weights_are_skipped_without_importing_their_classes(file, monkeypatch):
    with monkeypatch.context() as patch:
        patch.setitem(sys.modules, "omegaconf", library := types.ModuleType("omegaconf"))
        library.DictConfig = type("DictConfig", (), {"__module__": "omegaconf"})
        library.AttributeDict = type("AttributeDict", (dict,), {"__module__": "lab"})
        patch.setitem(sys.modules, "lab", library)
        config = library.DictConfig()
        config.cache, config.key_type = collections.defaultdict(dict, a={}), int
        saved = library.AttributeDict(config=config, args=argparse.Namespace(out=pathlib.Path("runs")))
        torch.save({"state_dict": resnet().state_dict(), "hyper_parameters": saved}, file)
    assert_features(make_encoder("resnet18", weights=file), resnet()(normalised(IMAGES)))


def test_transformers_resnet(file):
    config = transformers.ResNetConfig(layer_type="basic", depths=[2] * 4, hidden_sizes=[64, 128, 256, 512])
    model = randomised(transformers.ResNetForImageClassification(config))
    torch.save(model.state_dict(), file)
    expected = model.resnet(normalised(IMAGES)).pooler_output.flatten(1)
    assert_features(make_encoder("resnet18", weights=file), expected)


def test_torchvisions_vit(file):
    model = randomised(torchvision.models.VisionTransformer(64, 16, 6, 2, 64, 192))
    model.heads = nn.Identity()
    torch.save(model.state_dict(), file)
    encoder = make_encoder("timm:test_vit", weights=file)
    assert_features(encoder, model(encoder.preprocess(IMAGES)))


def test_transformers_vit_as_a_timm_model_and_from_a_training_checkpoint(tmp_path, file):
    sizes = {"hidden_size": 64, "num_hidden_layers": 6, "num_attention_heads": 2, "intermediate_size": 192}
    model = randomised(
        transformers.ViTModel(transformers.ViTConfig(image_size=64, layer_norm_eps=1e-6, **sizes))
    )
    model.save_pretrained(tmp_path)
    (tmp_path / "preprocessor_config.json").write_text(
        '{"image_mean": [0.5, 0.5, 0.5], "image_std": [1, 1, 1]}'
    )
    torch.save({"state_dict": prefixed("net._orig_mod.", model.state_dict()), "ema": torch.ones(1)}, file)
    for name, weights in ("timm:test_vit", tmp_path / "model.safetensors"), (f"hf:{tmp_path}", file):
        encoder = make_encoder(name, weights=weights)
        assert_features(encoder, model(encoder.preprocess(IMAGES)).last_hidden_state[:, 0])


def test_convnext_in_its_authors_layout(file):
    model = randomised(timm.create_model("test_convnext", num_classes=0))
    state = model.state_dict()
    for ours, theirs in {
        r"^stem": "downsample_layers.0",
        r"^stages\.(\d)\.downsample": r"downsample_layers.\1",
        r"\.blocks": "",
        r"conv_dw": "dwconv",
        r"mlp\.fc": "pwconv",
        r"^head\.norm": "norm",
    }.items():
        state = {re.sub(ours, theirs, name): tensor for name, tensor in state.items()}
    torch.save({"model": state}, file)
    encoder = make_encoder("timm:test_convnext", weights=file)
    assert_features(encoder, model(encoder.preprocess(IMAGES)))


@cache
def vit():
    return randomised(timm.create_model("test_vit", num_classes=0)).state_dict()


def numbered(state, number):
    return {re.sub(r"(?<=^blocks\.)\d+", lambda found: number(int(found[0])), n): t for n, t in state.items()}


@settings(max_examples=25)
@given(
    prefix=st.lists(st.sampled_from(["module.", "teacher.", "_orig_mod.", "0.", "blocks."]), max_size=3),
    chunk=st.sampled_from([None, 1, 2, 3, 6]),
    restart=st.booleans(),
    first=st.sampled_from([0, 1, 8]),
    random=st.randoms(),
)
def test_any_prefix_chunking_and_numbering_reads_back_equal(prefix, chunk, restart, first, random):
    def number(block):
        if chunk is None:
            return str(first + block)
        return f"{block // chunk}.{first + (block % chunk if restart else block)}"

    stored = list(prefixed("".join(prefix), numbered(vit(), number)).items())
    random.shuffle(stored)
    found = find_backbone(dict(stored), vit(), (), pathlib.Path("file"), "vit")
    assert all(found[name] is tensor for name, tensor in vit().items())


def test_what_is_left_out_is_named(file, capsys):
    teacher = prefixed("backbone.", numbered(vit(), lambda block: f"{block // 2}.{block}"))
    extra = {"backbone.mask_token": torch.ones(1), "head.weight": torch.ones(1), "head.bias": torch.ones(1)}
    torch.save({"teacher": teacher | extra}, file)
    make_encoder("timm:test_vit", weights=file)
    assert (
        "under 'teacher.backbone.', with its chunks of blocks joined. "
        "Left out: teacher.head (2 tensors), teacher.backbone.mask_token." in capsys.readouterr().err
    )


def test_a_missing_block_is_not_papered_over(file):
    chunked = numbered(vit(), lambda block: f"{block // 2}.{block}")
    torch.save({name: tensor for name, tensor in chunked.items() if "blocks.1.3." not in name}, file)
    with pytest.raises(RobotstackError, match=r"has 66 of the 78 tensors; it lacks blocks\.3\.norm1"):
        make_encoder("timm:test_vit", weights=file)


def test_each_reading_of_an_ambiguous_file_can_be_chosen_as_advised(file):
    torch.save({"model": sequential(resnet()), "ema": prefixed("module.", resnet(1).state_dict())}, file)
    with pytest.raises(RobotstackError, match="several networks") as refusal:
        make_encoder("resnet18", weights=file)
    advice = re.findall(r"--weights '(.*?)'", str(refusal.value))
    for weights, model in zip([*advice, f"{file}#ema"], [resnet(), resnet(1), resnet(1)], strict=True):
        assert_features(make_encoder("resnet18", weights=weights), model(normalised(IMAGES)))
    with pytest.raises(RobotstackError, match=r"no network under 'student\.'.*#model"):
        make_encoder("resnet18", weights=f"{file}#student")


def test_another_architecture_is_named(file):
    torch.save(sequential(resnet()), file)
    with pytest.raises(RobotstackError, match=r"nearest match.*It fits timm:resnet18"):
        make_encoder("timm:resnet34", weights=file)


def test_group_norm_in_place_of_batch_norm_is_refused(file):
    torch.save(
        torchvision.models.resnet18(norm_layer=lambda width: nn.GroupNorm(4, width)).state_dict(), file
    )
    with pytest.raises(RobotstackError, match=r"lacks bn1\.running_mean and 39 more"):
        make_encoder("resnet18", weights=file)


def zipped(path):
    with zipfile.ZipFile(path, "w") as archive:
        archive.writestr("weights/model.pth", "")


def npz(path):
    with path.open("wb") as file:
        np.savez(file, kernel=np.ones((2, 3), "f4"))


@pytest.mark.parametrize(
    ("write", "message"),
    [
        (
            lambda path: path.write_bytes(pickle.dumps({"stem": np.ones(3, "f4")})),
            r"holds stem \(3,\) float32",
        ),
        (npz, r"holds kernel \(2, 3\) float32"),
        (zipped, "zip archive of weights/model.pth"),
        (lambda path: torch.save({"w": torch.ones(1)}, path, pickle_protocol=4), "pickle protocol"),
        (lambda path: torch.save(nn.Linear(1, 1), path), "names torch.nn.modules.linear.Linear"),
    ],
)
def test_an_intact_file_is_never_called_damaged(write, message, file):
    write(file)
    with pytest.raises(RobotstackError, match=message) as refusal:
        make_encoder("timm:test_resnet", weights=file)
    assert "damaged" not in str(refusal.value).replace(str(file), "")
