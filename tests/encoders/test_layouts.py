"""Files in the authors' layouts give the features of the networks that wrote them."""

import re
from functools import cache

import pytest
import timm
import torch
from torch import nn

from robotstack import RobotstackError, make_encoder
from robotstack.encoders.catalogue import catalogue
from tests.encoders import authors
from tests.encoders.authors import normalised, pictures
from tests.marks import cases

TRAPS = {"mocov3_vits16", "mvp_vits16", "vip", "r3m", "clip_vitb16", "pixpro_rn50", "dinov2_vits14"}


@cache
@torch.no_grad()
def seeded(build):
    torch.manual_seed(0)
    model = build().eval()
    statistics = authors.CLIP if build is authors.ClipTower else authors.IMAGENET
    return model, model(normalised(pictures(1), statistics))


@pytest.fixture
def file(tmp_path):
    yield tmp_path / "weights.pth"
    (tmp_path / "weights.pth").unlink()  # hundreds of megabytes each


def assert_same_features(found, expected):
    torch.testing.assert_close(found, expected, atol=2e-4 * expected.abs().max(), rtol=0)


def test_the_catalogue_has_the_papers_encoders():
    papers = {name: row.papers for name, row in catalogue().items() if row.papers}
    assert papers.keys() == authors.FILES.keys()
    assert [sum(paper in used for used in papers.values()) for paper in ("hu", "burns")] == [14, 15]


@pytest.mark.parametrize("name", cases(authors.FILES, TRAPS))
def test_a_file_in_the_authors_layout_gives_their_features(name, file):
    build, layout = authors.FILES[name]
    model, expected = seeded(build)
    torch.save(layout(model.state_dict()), file)
    encoder = make_encoder(name, weights=file)
    assert encoder.pooled_dim == catalogue()[name].size
    assert_same_features(encoder.pooled(pictures(1)), expected)
    if isinstance(model, authors.Vit):
        looks = model.blocks[-1].weights[:, :, 0, 1:]
        attention = encoder.attention(pictures(1)).flatten(2)
        torch.testing.assert_close(attention, looks / looks.sum(2, keepdim=True), atol=1e-3, rtol=1e-2)


def test_the_wrong_number_of_heads_would_be_noticed(file):
    model, expected = seeded(authors.SMALL_12)
    torch.save(model.state_dict(), file)
    six_heads = make_encoder("dino_vits16", weights=file).pooled(pictures(1))
    assert torch.cosine_similarity(six_heads, expected) < 0.99


def test_clip_opens_as_the_torchscript_archive_that_openai_publishes(file):
    tower, expected = seeded(authors.ClipTower)
    whole = nn.Sequential()
    whole.visual = tower
    torch.jit.save(torch.jit.trace(whole, normalised(pictures(1)), check_trace=False), file)
    assert_same_features(make_encoder("clip_vitb16", weights=file).pooled(pictures(1)), expected)


def test_vfs_opens_as_a_training_file_too(file):
    model, expected = seeded(authors.resnet)

    def mmcv(name):
        name = re.sub(r"conv(\d)\.", r"conv\1.conv.", name).replace("downsample.0", "downsample.conv")
        return "backbone." + re.sub(r"bn(\d)\.", r"conv\1.bn.", name).replace("downsample.1", "downsample.bn")

    torch.save({"state_dict": {mmcv(name): value for name, value in model.state_dict().items()}}, file)
    assert_same_features(make_encoder("vfs_rn50", weights=file).pooled(pictures(1)), expected)


def test_vip_without_its_last_layer_is_refused(file):
    torch.save(authors.FILES["vip"][1](seeded(authors.resnet)[0].state_dict()), file)
    with pytest.raises(RobotstackError, match=r"lacks fc\.weight"):
        make_encoder("vip", weights=file)


def test_a_users_checkpoint_needs_only_its_architecture(file):
    student, teacher = (timm.create_model("test_convnext", num_classes=0).eval() for _ in range(2))
    torch.save({"student": student.state_dict(), "teacher": teacher.state_dict(), "epoch": 3}, file)
    with pytest.raises(RobotstackError, match=r"several networks.*#teacher"):
        make_encoder("timm:test_convnext", weights=file)
    statistics = [teacher.pretrained_cfg[key] for key in ("mean", "std")]
    encoder = make_encoder("timm:test_convnext", weights=f"{file}#teacher")
    assert_same_features(encoder.pooled(pictures()), teacher(normalised(pictures(), statistics)).detach())
