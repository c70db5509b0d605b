import json

import numpy as np
import pytest
import torch
from PIL import Image

import robotstack as rs
from robotstack.policies.base import Policy
from robotstack.training.augmentation import Augmenter
from robotstack.training.config import Augmentation, ImitationConfig
from robotstack.training.recipes import make_config, train
from robotstack.training.samples import feature_views
from robotstack.vision import augmentation
from tests.commands import refusal
from tests.hardening import scenes
from tests.policies.tiny import RESNET
from tests.training.runs import train_act, weights


@pytest.fixture(autouse=True)
def seeded_and_quick(monkeypatch):
    torch.manual_seed(0)
    monkeypatch.setattr("robotstack.training.augmentation._TEXTURES", 8)


@pytest.fixture(scope="module")
def few(tmp_path_factory):
    return scenes.write(tmp_path_factory.mktemp("few"), 3)


def test_a_crop_is_a_window_of_its_frame():
    ramp = torch.arange(200, dtype=torch.uint8)[None, None, :, None].expand(64, 20, 200, 3)
    rows = augmentation.random_crop(ramp, 0.2)[:, 0, :, 0].int()
    assert (rows.diff(dim=1) >= 0).all()
    assert 158 <= (rows[:, -1] - rows[:, 0]).min() < 170
    assert rows[:, 0].max() > 15


def test_an_overlay_has_at_most_its_weight():
    blended = augmentation.overlay(torch.zeros(64, 8, 8, 3, dtype=torch.uint8), torch.ones(1, 3, 5, 5), 0.4)
    assert 90 < blended.max() <= 102


def test_the_background_is_replaced_and_the_block_is_kept(plain, tabletop, tmp_path):
    Image.new("RGB", (9, 9), (1, 250, 2)).save(tmp_path / "green.png")
    config = ImitationConfig(replace_background=0.5, backgrounds=tmp_path)
    frames = torch.from_numpy(scenes.frame(77)).expand(200, -1, -1, -1)
    changed = Augmenter(config, rs.open_dataset(tabletop), rs.load_policy(plain)).change(frames, "top")
    assert (changed[:, *scenes.block_place(77)] == torch.tensor(scenes.RED)).all()
    table = changed[:, 8, 10]
    assert 80 < (table == 90).all(1).sum() < 120
    assert 30 < (table == torch.tensor([1, 250, 2])).all(1).sum() < 70


def test_views_differ_and_only_for_the_chosen_cameras(tmp_path):
    data = scenes.write(tmp_path / "data", 2, top=scenes.frame, wrist=scenes.wrist_frame)
    policy, dataset = rs.load_policy(train_act(data, tmp_path / "run", steps=1)), rs.open_dataset(data)
    config = ImitationConfig(crop=0.3, cached_views=2)
    views = feature_views(config, policy, dataset, Augmenter(config, dataset, policy, ["wrist"]))
    assert [len({view[0][camera].read(0).tobytes() for view in views}) for camera in (0, 1)] == [1, 3]


def test_views_are_encoded_once_and_a_stopped_run_continues_exactly(few, tmp_path, monkeypatch):
    encoded, encode = [], Policy.encode
    monkeypatch.setattr(
        Policy, "encode", lambda self, frames: encoded.append(len(frames)) or encode(self, frames)
    )
    monkeypatch.setenv("ROBOTSTACK_CACHE_FEATURES", str(tmp_path / "cache"))
    settings = {"augment": True, "schedule": "constant"}
    whole = train_act(few, tmp_path / "whole", **settings)
    assert sum(encoded) == 4 * 3 * scenes.ROWS
    train_act(few, tmp_path / "parts", **settings, steps=2)
    assert sum(encoded) == 4 * 3 * scenes.ROWS
    monkeypatch.setenv("ROBOTSTACK_CACHE_FEATURES", str(tmp_path / "emptied"))
    parts, plain = (
        train_act(few, tmp_path / "parts", **settings),
        train_act(few, tmp_path / "plain", schedule="constant"),
    )
    assert weights(parts)["head.weight"].equal(weights(whole)["head.weight"])
    assert not weights(plain)["head.weight"].equal(weights(whole)["head.weight"])


def test_a_fine_tuned_encoder_learns_from_frames_changed_in_each_update(few, tmp_path):
    def trained(name, **settings):
        config = make_config(
            "bc",
            data=few,
            out=tmp_path / name,
            encoder=RESNET,
            finetune=True,
            steps=2,
            batch_size=4,
            **settings,
        )
        return weights(train(config))["layers.0.weight"]

    assert not np.array_equal(trained("augmented", augment=True), trained("plain"))


def test_a_run_from_before_these_settings_continues(few, tmp_path):
    run = train_act(few, tmp_path, steps=2, shift_pixels=2)
    stored = json.loads((run / "run.json").read_text())
    for name in ("augment", "crop", "overlay", "replace_background", "backgrounds", "cached_views"):
        del stored["settings"][name]
    (run / "run.json").write_text(json.dumps(stored))
    assert (train_act(few, run, shift_pixels=2) / "checkpoints/step_4").is_dir()
    assert not ImitationConfig(shift_pixels=2).caches


def test_a_given_strength_overrides_the_recommended_one():
    assert ImitationConfig(augment=True, overlay=0, crop=0.2).augmentation == Augmentation(
        0, 0.3, 0.2, 0, 0.7
    )


def test_photographs_that_nothing_would_show_are_refused(few, tmp_path, capsys):
    command = ("train", "act", "--data", few, "--out", tmp_path / "run", "--backgrounds", tmp_path)
    assert "--backgrounds has an effect only with" in refusal(capsys, *command)
