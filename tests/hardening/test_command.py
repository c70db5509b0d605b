import shutil
from pathlib import Path

import numpy as np
import pytest
import torch
from PIL import Image

import robotstack as rs
from robotstack.policies.checkpoint import save_checkpoint
from robotstack.policies.info import PolicyInfo
from robotstack.policies.runs import Derivation, Progress, read_run
from robotstack.training.hardening import harden as hardening
from robotstack.training.hardening import randomisation
from robotstack.training.hardening.camera_filter import CameraFilter, Filtered, Painting
from robotstack.training.hardening.harden import harden
from robotstack.training.recipes import make_config
from robotstack.vision.images import to_frame
from tests.commands import call, contents, refusal
from tests.data.recordings import SPEC
from tests.hardening import scenes
from tests.policies.tiny import make_policy
from tests.training.runs import train_act, weights


@pytest.fixture
def quick(monkeypatch):
    monkeypatch.setattr(randomisation, "_BANK", 12)
    monkeypatch.setattr("robotstack.training.augmentation._TEXTURES", 8)
    return ("--steps", 10, "--correct-steps", 2, "--tune-steps", 0)


@pytest.fixture
def refused(plain, tabletop, tmp_path, capsys):
    def message(*flags, run=plain, data=tabletop):
        text = refusal(capsys, "harden", run, "--data", data, "--out", tmp_path / "out", *flags)
        assert not (tmp_path / "out").exists()
        return text

    return message


def test_it_uses_the_users_pictures_and_leaves_the_source_alone(
    plain, tabletop, tmp_path, quick, capsys, monkeypatch
):
    monkeypatch.setenv("HOME", str(tmp_path))
    Image.fromarray(scenes.empty().repeat(2, 0).repeat(2, 1)).convert("RGBA").save(tmp_path / "empty.png")
    (tmp_path / "photos").mkdir()
    Image.new("L", (50, 30), 99).save(tmp_path / "photos/IMG_1.JPG")
    (tmp_path / "photos/notes.txt").write_text("not a picture")
    before = contents(plain)
    command = ("harden", plain, "--data", tabletop, "--out", "~/out", *quick)
    pictures = ("--empty-scene", "top=~/empty.png", "--backgrounds", "~/photos")
    assert call(*command, *pictures) == 0
    assert contents(plain) == before
    stored = to_frame(rs.load_policy(tmp_path / "out").scene_filter.cameras["top"].scenes[0]).numpy()
    assert np.abs(stored.astype(int) - scenes.empty()).max() <= 2

    written = contents(tmp_path / "out")
    assert call(*command, *pictures) == 0
    assert "holds another run" in refusal(capsys, *command)
    assert contents(tmp_path / "out") == written


def test_the_page_gives_the_evidence(hardened):
    page = (hardened / "hardening.html").read_text()
    assert "top: the filter" in page and "no safety device" in page
    assert page.count("data:image/jpeg") == 17 and page.count("not tried") == 2


def test_data_of_another_view_is_refused(plain, tmp_path, capsys):
    data = scenes.write(
        tmp_path / "data", 4, top=lambda seed, row: scenes.slid(scenes.frame(seed, row), 3, -5)
    )
    assert "shows another view" in refusal(capsys, "harden", plain, "--data", data, "--out", tmp_path / "out")
    assert not (tmp_path / "out/checkpoints").exists()


def test_a_run_finds_its_own_data_from_any_folder_and_says_when_it_is_gone(
    tmp_path, quick, capsys, monkeypatch
):
    monkeypatch.chdir(tmp_path)
    scenes.write(tmp_path / "data", 3)
    train_act(Path("data"), Path("runs/plain"))
    monkeypatch.chdir(tmp_path / "runs")
    assert call("harden", "plain", "--out", "hard", *quick) == 0
    shutil.rmtree(tmp_path / "data")
    assert "data, which is not there" in refusal(capsys, "harden", "plain", "--out", "again")


def test_a_filter_that_erases_the_object_is_caught_and_paints_nothing(
    plain, tmp_path, quick, capsys, monkeypatch
):
    def erase(self, frame, qpos):
        shown = to_frame(self.scenes[0]) if self.painting > Painting.NOTHING else frame
        return Filtered(shown, real(self, frame, qpos).doubts)

    real = CameraFilter.forward
    with monkeypatch.context() as patch:
        patch.setattr(CameraFilter, "forward", erase)
        assert call("harden", plain, "--out", tmp_path / "out", *quick) == 0
    assert "top cannot be filtered at all: vivid objects were lost" in capsys.readouterr().err
    seen = rs.Observation(scenes.pose(2), {"top": scenes.frame(100, 2, table=scenes.stripes())})
    assert np.array_equal(*(rs.load_policy(run).predict(seen) for run in (plain, tmp_path / "out")))


@pytest.mark.parametrize("helps", [True, False])
def test_augmentation_is_kept_only_if_it_helps(tmp_path, quick, monkeypatch, helps):
    """The source's head is spoiled, and tuning either mends it or spoils it further."""

    def tuned(source, record, dataset, count, settings, scratch, cameras):
        assert record["split"]["held_out"]
        policy = rs.load_policy(source.folder)
        policy.derivation = Derivation("source", cameras)
        policy.head.bias.data += -5 if helps else 5
        return policy

    data = scenes.write(tmp_path / "data", 3, wrist=scenes.wrist_frame)
    spoiled = rs.load_policy(train_act(data, tmp_path / "run"))
    spoiled.head.bias.data += 5
    save_checkpoint(tmp_path / "source", spoiled, Progress())
    monkeypatch.setattr(hardening, "_tuned", tuned)
    policy = rs.load_policy(harden(tmp_path / "source", data, tmp_path / "out"))
    assert policy.derivation.augmented == (("wrist",) if helps else ())
    torch.testing.assert_close(policy.head.bias, spoiled.head.bias - 5 * helps)
    policy.preprocess(rs.Observation(scenes.pose(0), {"wrist": np.full((*scenes.SIZE, 3), 30, np.uint8)}))
    assert policy.alarms[0].startswith("The camera wrist is covered")


def test_a_wrist_camera_is_found_and_tuning_leaves_out_the_checked_episodes(tmp_path, quick, monkeypatch):
    def train(config):
        run = real(config)
        splits.append(read_run(run)["split"])
        assert not weights(run)["head.weight"].equal(weights(source)["head.weight"])
        return run

    data = scenes.write(tmp_path / "data", 4, wrist=scenes.wrist_frame, top=scenes.frame)
    source, real, splits = train_act(data, tmp_path / "run"), hardening.train, []
    monkeypatch.setattr(hardening, "train", train)
    assert call("harden", source, "--out", tmp_path / "out", *quick, "--tune-steps", 3) == 0
    assert not (tmp_path / "out/.tuning").exists()
    assert "wrist" not in rs.load_policy(tmp_path / "out").scene_filter.cameras
    (held_out,) = splits[0]["held_out"]
    page = (tmp_path / "out/hardening.html").read_text()
    assert f"{held_out['name']}." in page and "wrist moves" in page


def test_a_run_keeps_its_training_settings_wherever_it_is_copied(tabletop, tmp_path, quick):
    source = train_act(tabletop, tmp_path / "source", lr=0.003)
    out = harden(source, tabletop, tmp_path / "out", steps=10, correct_steps=0, tune_steps=0)
    shutil.rmtree(source)
    assert make_config("act", data=tabletop, init_from=out).lr == 0.003
    assert not rs.load_policy(out).scene_filter.correctors


def test_a_checkpoint_that_knows_no_robot_and_no_frames_is_hardened(tabletop, tmp_path, quick):
    """As one imported from the original ACT is."""
    info = PolicyInfo({"top": scenes.SIZE}, SPEC.joint_names, SPEC.action_names)
    save_checkpoint(tmp_path / "imported", make_policy("act", info=info), Progress())
    assert call("harden", tmp_path / "imported", "--data", tabletop, "--out", tmp_path / "out", *quick) == 0
    assert rs.load_policy(tmp_path / "out").scene_filter.config.cameras == ("top",)


@pytest.mark.parametrize(
    ("options", "words"),
    [
        ({"side": scenes.frame}, "the policy has the camera top, and the data has side"),
        (
            {"top": lambda seed, row: scenes.empty(size=(32, 32))},
            "48 x 64 for the policy, and 32 x 32 for the data",
        ),
        ({"name": "test/other"}, "test/reach for the policy, and test/other for the data"),
        ({}, "too few episodes: 1"),
        ({"episodes": 3, "rows": 5}, "too few frames: 15"),
    ],
)
def test_data_that_will_not_do(refused, tmp_path, options, words):
    assert words in refused(data=scenes.write(tmp_path / "data", **{"episodes": 1} | options))


def test_runs_that_will_not_do(refused, hardened, tmp_path):
    info = PolicyInfo({}, (), SPEC.action_names, state_size=3)
    save_checkpoint(tmp_path / "blind", make_policy("bc", "state", info), Progress())
    assert "sees no images" in refused(run=tmp_path / "blind")
    assert "hardened already" in refused(run=hardened)


def test_pictures_that_will_not_do(refused, tmp_path):
    (tmp_path / "photos").mkdir()
    assert "holds no JPEG or PNG" in refused("--backgrounds", tmp_path / "photos")
    (tmp_path / "photos/cut.jpg").write_bytes(b"\xff\xd8\xff")
    assert "cut.jpg" in refused("--backgrounds", tmp_path / "photos")
    assert "cut.jpg" in refused("--empty-scene", tmp_path / "photos/cut.jpg")
    Image.new("RGB", (48, 64)).save(tmp_path / "portrait.png")
    assert "not the shape" in refused("--empty-scene", tmp_path / "portrait.png")
    Image.fromarray(scenes.wrist_frame(0, 0)).save(tmp_path / "elsewhere.png")
    assert "differs from the demonstrations" in refused("--empty-scene", tmp_path / "elsewhere.png")


def test_flags_that_will_not_do(refused, plain, tabletop, capsys):
    assert "tpo" in refused("--moving", "tpo")
    assert "both --fixed and --moving" in refused("--moving", "top", "--fixed", "top")
    assert "Nothing can be hardened" in refused("--moving", "top", "--tune-steps", 0)
    assert "never changed" in refusal(capsys, "harden", plain, "--data", tabletop, "--out", plain / "inside")
