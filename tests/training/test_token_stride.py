from dataclasses import replace

import pytest
import torch

import robotstack as rs
from robotstack.encoders.factory import build_encoder, named_config
from robotstack.policies.acceleration import Accelerator
from robotstack.policies.info import PolicyInfo
from robotstack.training.recipes import make_config, train
from robotstack.training.start import starting_policy
from tests.policies.tiny import RESNET

FRAMES = torch.randint(0, 256, (2, 64, 96, 3), dtype=torch.uint8, generator=torch.Generator().manual_seed(0))


def with_stride(name, stride):
    return build_encoder(replace(named_config(name), token_stride=stride))


@pytest.mark.parametrize(
    ("name", "stride", "stage", "shape"),
    [
        ("resnet18", 16, "layer3", (4, 6, 256)),
        ("resnet18", 15, "layer2", (8, 12, 128)),
        ("resnet18", 32, "layer4", (2, 3, 512)),
        ("timm:convnext_atto", 16, "stages.2", (4, 6, 160)),
        ("timm:test_efficientnet", 16, "blocks.3", (4, 6, 48)),
    ],
)
def test_the_tokens_are_that_stage_s_output_in_the_whole_network(name, stride, stage, shape):
    encoder, seen = with_stride(name, stride), []
    hook = encoder.backbone.get_submodule(stage).register_forward_hook(lambda *call: seen.append(call[2]))
    pooled = encoder.pooled(FRAMES)
    hook.remove()
    assert pooled.shape == (2, encoder.pooled_dim)
    assert (*encoder.grid((64, 96)), encoder.token_dim) == shape
    torch.testing.assert_close(encoder.tokens(FRAMES), seen[0].permute(0, 2, 3, 1))


@pytest.mark.parametrize("stride", [8, 16])
def test_a_vit_keeps_its_last_layer(stride):
    encoder, plain = with_stride("timm:test_vit", stride), with_stride("timm:test_vit", None)
    plain.load_state_dict(encoder.state_dict())
    assert torch.equal(encoder.tokens(FRAMES), plain.tokens(FRAMES))


def test_fine_tuning_leaves_the_later_stages_frozen():
    network = with_stride("resnet18", 16).set_trainable(True).backbone
    assert network.layer3[0].conv1.weight.requires_grad
    assert not network.layer4[0].conv1.weight.requires_grad


def test_a_run_keeps_its_stride_and_so_does_one_that_starts_from_it(data, tmp_path):
    settings = {"data": data, "steps": 1}
    first = train(make_config("bc", preset="recommended", encoder=RESNET, out=tmp_path / "first", **settings))
    second = train(make_config("bc", init_from=first, out=tmp_path / "second", **settings))
    assert rs.load_policy(second).encoder.grid((64, 96)) == (4, 6)
    with pytest.raises(rs.RobotstackError, match="leave out --token-stride"):
        train(make_config("bc", init_from=first, token_stride=32, out=tmp_path / "third", **settings))


def test_the_preset_for_robosuite_learns_from_the_finer_grid_of_resized_frames(data, tmp_path):
    settings = {"data": data, "steps": 1, "encoder": RESNET, "out": tmp_path}
    policy = rs.load_policy(train(make_config("bc", preset="recommended_robosuite", **settings)))
    assert policy.encoder.grid((224, 224)) == (7, 7)


@pytest.mark.parametrize(("stride", "warns"), [(8, True), (16, False)])
def test_an_encoder_with_no_such_stage_says_so(capsys, stride, warns):
    config = make_config("act", preset="fast", encoder="scratch:test_vit", token_stride=stride)
    starting_policy(config, PolicyInfo({"top": (48, 64)}, (), ("a",)), None, Accelerator("cpu"))
    assert ("has no tokens 8 pixels apart" in capsys.readouterr().err) == warns
