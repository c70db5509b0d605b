"""The probes of image datasets, on constructed cases."""

import json
import string

import numpy as np
import pytest
import torch
from PIL import Image
from timm.data import ImageNetInfo

import robotstack as rs
from robotstack.probes import attention, classification, heads, shape_bias
from robotstack.probes.config import (
    ImagenetProbe,
    JaccardProbe,
    KnnProbe,
    LinearProbe,
    NotApplicable,
    ShapeBiasProbe,
)
from tests.commands import call, refusal
from tests.policies.tiny import RESNET, VIT
from tests.probes.encoders import blind, extractor

COLOURS = [(200, 30, 30), (30, 200, 30), (30, 30, 200)]


def save(path, colour):
    path.parent.mkdir(parents=True, exist_ok=True)
    Image.new("RGB", (40, 30), tuple(map(int, colour))).save(path)


@pytest.fixture(scope="module")
def voc(tmp_path_factory):
    """A red class of 4 patches and a blue one of 8. Two of the red patches' neighbours are void."""
    folder = tmp_path_factory.mktemp("VOC2012")
    image, classes = np.zeros((224, 224, 3), np.uint8), np.zeros((224, 224), np.uint8)
    image[:32, :32, 0], classes[:32, :32] = 255, 7
    image[160:192, 96:160, 2], classes[160:192, 96:160] = 255, 12
    classes[32:48, :32] = 255
    for name, content in ("JPEGImages/a.jpg", image), ("SegmentationClass/a.png", classes):
        (folder / name).parent.mkdir()
        Image.fromarray(content).save(folder / name, quality=100)
    (folder / "ImageSets/Segmentation").mkdir(parents=True)
    (folder / "ImageSets/Segmentation/val.txt").write_bytes(b"a\r\n")
    return folder


def test_jaccard_in_the_paper_s_form_and_its_code_s(voc):
    found = attention.jaccard(JaccardProbe(data=voc, mass=0.99), extractor(patch=(16, 16))).values
    assert found == pytest.approx(
        {"best_head": 1, "heads_averaged": (4 / 12 + 8 / 12) / 2, "whole_image": 6 / 196}
    )


def test_the_mask_keeps_the_strongest_patches():
    kept = attention.top_mass(np.array([[[0.04, 0.6], [0.31, 0.05]]]), 0.9)
    assert kept.tolist() == [[[False, True], [True, False]]]


def test_a_scene_s_masks_cover_what_moves():
    with rs.make_robot("aloha/transfer_cube", image_size=(120, 160)) as robot:
        robot.reset(0)
        frame, classes = robot.observe(["top"]).images["top"].astype(int), robot.segment("top")
        assert np.array_equal(robot.observe(["top"]).images["top"], frame)
    red = frame[..., 0] > 2 * frame[..., 1] + 40
    assert red.sum() > 10 and np.array_equal(classes == 2, red)
    arms = np.flatnonzero((classes == 1).any(0))
    assert arms.min() < 40 and arms.max() > 120 and classes[0].max() == 0


def test_the_command_stores_figures_and_a_picture(voc, tmp_path, capsys):
    assert call("probe", "jaccard", "--encoder", VIT, "--data", voc, "--out", tmp_path / "j") == 0
    assert 0 < json.loads((tmp_path / "j/probe.json").read_text())["values"]["best_head"] < 1
    assert (
        call("probe", "attention", "--encoder", VIT, "--data", voc / "JPEGImages", "--out", tmp_path / "a")
        == 0
    )
    assert Image.open(tmp_path / "a/picture.png").size == (168, 3 * 168)
    assert call("probe", "jaccard", "--encoder", RESNET, "--data", voc) == 0
    assert "Not applicable" in capsys.readouterr().out
    assert "another probe" in refusal(capsys, "probe", "jaccard", "--data", voc, "--out", tmp_path / "j")


@pytest.mark.parametrize(
    ("kind", "source"),
    [("jaccard", "SegmentationClass"), ("knn", "image-net.org"), ("shape-bias", "bethgelab")],
)
def test_a_missing_dataset_names_its_source_and_layout(kind, source, tmp_path, capsys):
    for folder in tmp_path, tmp_path / "absent":
        assert source in refusal(capsys, "probe", kind, "--encoder", VIT, "--data", folder)


@pytest.fixture(scope="module")
def labelled(tmp_path_factory):
    """A colour for each class. One of the six validation images has another class's."""
    folder, random = tmp_path_factory.mktemp("imagenet"), np.random.default_rng(0)
    names = ImageNetInfo().label_names()[5:8]
    for name, colour in zip(names, COLOURS, strict=True):
        for split, count in ("train", 8), ("val", 2):
            for index in range(count):
                save(folder / split / name / f"{index}.JPEG", colour + random.integers(-20, 20, 3))
    save(folder / "val" / names[0] / "0.JPEG", COLOURS[1])
    (folder / "val" / names[0] / "Thumbs.db").write_bytes(b"x")
    return folder


@pytest.mark.parametrize(
    ("probe", "config"), [(classification.knn, KnnProbe), (classification.linear, LinearProbe)]
)
def test_accuracy_follows_the_features(probe, config, labelled):
    assert probe(config(data=labelled), extractor()).values == {"accuracy": pytest.approx(5 / 6)}
    assert probe(config(data=labelled), extractor(blind)).values == {"accuracy": pytest.approx(1 / 3)}


def test_one_near_neighbour_outvotes_two_far_ones():
    bank, labels = torch.tensor([[1.0, 0], [0.8, 0.6], [0.8, -0.6]]), torch.tensor([0, 1, 1])
    assert classification.vote(bank, labels, torch.tensor([[5.0, 0]]), 3).tolist() == [0]


def head(path, rows):
    """A head that gives each of three classes for red, green and blue."""
    weight = torch.zeros(1000, 3)
    weight[rows, range(3)] = 30
    torch.save(
        {"state_dict": {"module.linear.weight": weight, "module.linear.bias": torch.zeros(1000)}}, path
    )
    return str(path)


def test_imagenet_accuracy_uses_the_head_s_own_class_numbers(labelled, tmp_path):
    config = ImagenetProbe(data=labelled, head=head(tmp_path / "head.pth", [5, 6, 7]))
    assert classification.imagenet(config, extractor()).values == {"accuracy": pytest.approx(5 / 6)}
    with pytest.raises(NotApplicable):
        classification.imagenet(ImagenetProbe(data=labelled), extractor())


def test_shape_bias_in_both_counts(tmp_path):
    answers = {"cat1-knife1": 0, "cat2-oven1": 0, "oven1-cat1": 0, "knife1-oven1": 0, "knife2-knife3": 1}
    for name, colour in answers.items():
        save(tmp_path / name.split("-")[0][:-1] / f"{name}.png", COLOURS[colour])
    config = ShapeBiasProbe(data=tmp_path, head=head(tmp_path / "head.pth", [283, 499, 766]))
    assert shape_bias.shape_bias(config, extractor()).values == pytest.approx(
        {"standard": 2 / 3, "burns": 3 / 5}
    )


def test_a_category_is_judged_by_its_mean_and_not_its_sum():
    chances = torch.full((1, 1000), 1e-9)
    chances[0, shape_bias.CATEGORIES["dog"]], chances[0, 499] = 0.008, 0.1
    assert list(shape_bias.CATEGORIES)[shape_bias.decide(chances.log())] == "knife"
    assert sum(map(len, shape_bias.CATEGORIES.values())) == 207


@pytest.mark.parametrize(("name", "blocks"), [("dino_vits16", 4), ("dinov2_vits14", 1)])
def test_dino_s_heads_take_what_they_were_trained_on(name, blocks):
    from robotstack.encoders.factory import build_encoder, named_config

    encoder, frames = (
        build_encoder(named_config(name)),
        torch.randint(255, (1, 224, 224, 3), dtype=torch.uint8),
    )
    features, width = heads._head_input(encoder)
    layers = encoder.backbone.get_intermediate_layers(
        encoder.preprocess(frames), blocks, return_prefix_tokens=True, norm=True
    )
    parts = [prefix[:, 0] for _, prefix in layers] + ([layers[0][0].mean(1)] if blocks == 1 else [])
    assert width == {4: 1536, 1: 768}[blocks]
    torch.testing.assert_close(
        features(frames), torch.cat(parts, 1), atol=0.1, rtol=0
    )  # positions are resampled


@pytest.mark.slow
def test_clip_is_zero_shot(tmp_path):
    from transformers import CLIPTextConfig, CLIPTextModelWithProjection, CLIPTokenizer

    letters = [*string.ascii_lowercase, ".", "-", "'"]
    tokens = [*letters, *(f"{letter}</w>" for letter in letters), "<|startoftext|>", "<|endoftext|>"]
    CLIPTokenizer({token: number for number, token in enumerate(tokens)}, []).save_pretrained(tmp_path)
    sizes = {"hidden_size": 16, "intermediate_size": 16, "num_hidden_layers": 1, "num_attention_heads": 1}
    ends = {"bos_token_id": len(tokens) - 2, "eos_token_id": len(tokens) - 1}
    torch.manual_seed(0)
    config = CLIPTextConfig(vocab_size=len(tokens), projection_dim=32, **sizes, **ends)
    CLIPTextModelWithProjection(config).save_pretrained(tmp_path)
    goldfish = heads._text_features(str(tmp_path))[1]
    encoder = extractor(lambda pixels: 7 * goldfish[None]).encoder
    encoder.config = type(encoder.config)("clip_vitb16", "pixels")
    logits = heads.official_classifier(encoder, None, str(tmp_path))(
        torch.zeros(1, 8, 8, 3, dtype=torch.uint8)
    )
    assert logits.argmax() == 1 and logits.max() == pytest.approx(100, abs=0.01)
