"""Real weights from the hub, against timm and transformers used directly."""

import pytest
import timm
import torch
import transformers

from robotstack import make_encoder
from robotstack.encoders.catalogue import catalogue
from tests.commands import call
from tests.encoders.authors import IMAGENET, normalised, pictures
from tests.marks import cases

HALVES = (0.5,) * 3, (0.5,) * 3


def from_timm(tag, **options):
    return timm.create_model(tag, pretrained=True, num_classes=0, **options).eval()(normalised(pictures()))


def from_transformers(repo, statistics):
    model = transformers.AutoModel.from_pretrained(repo)
    return model(pixel_values=normalised(pictures(), statistics)).last_hidden_state[:, 0]


REFERENCES = {
    "resnet18": lambda: from_timm("resnet18.a1_in1k"),
    "timm:resnet18.a1_in1k": lambda: from_timm("resnet18.a1_in1k"),
    "resnet50": lambda: from_timm("resnet50.a1_in1k"),
    "insup_rn50": lambda: from_timm("resnet50.tv_in1k"),
    "dino_vits16": lambda: from_timm("vit_small_patch16_224.dino"),
    "dino_vitb16": lambda: from_timm("vit_base_patch16_224.dino"),
    "deit_vits16": lambda: from_timm("deit_small_patch16_224.fb_in1k"),
    "dinov2_vits14": lambda: from_transformers("facebook/dinov2-small", IMAGENET),
    "dinov2_reg_vits14": lambda: from_timm("vit_small_patch14_reg4_dinov2.lvd142m", img_size=224),
    "hf:google/vit-base-patch16-224": lambda: from_transformers("google/vit-base-patch16-224", HALVES),
}


@pytest.mark.parametrize("name", cases(REFERENCES, {"resnet18", "dinov2_vits14"}))
@torch.no_grad()
def test_features_match_the_publishers_library(name):
    cosine = torch.cosine_similarity(make_encoder(name).pooled(pictures()), REFERENCES[name]())
    assert cosine.min() > 0.99999


def test_a_row_says_that_its_weights_were_checked_only_if_this_file_checks_them():
    checked = {name for name, row in catalogue().items() if row.checked == "weights"}
    assert checked == REFERENCES.keys() & catalogue().keys()


@pytest.mark.parametrize(("name", "library"), [("resnet18", "timm"), ("dinov2_vits14", "transformers")])
def test_the_check_command_names_its_reference(name, library, capsys):
    assert call("encoder", "check", name) == 0
    assert f"those of {library} is at least" in capsys.readouterr().out
