import shutil

import numpy as np
import pytest
from PIL import Image

import robotstack as rs
from robotstack.policies.checkpoint import save_checkpoint
from robotstack.policies.info import PolicyInfo
from robotstack.policies.runs import Progress
from robotstack.training.hardening import randomisation
from robotstack.training.hardening.harden import harden
from robotstack.training.recipes import make_config
from robotstack.vision.images import to_image
from tests.commands import call, contents, refusal
from tests.data.recordings import SPEC
from tests.hardening import scenes
from tests.policies.tiny import make_policy
from tests.training.runs import train_act, weights


@pytest.fixture
def quick(monkeypatch):
    monkeypatch.setattr(randomisation, "_BANK", 12)
    monkeypatch.setattr("robotstack.training.augmentation._TEXTURES", 8)
    return ("--steps", 10, "--correct-steps", 2)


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
    stored = rs.load_policy(tmp_path / "out").scene_filter.cameras["top"].empty.frame
    assert np.abs(stored.astype(int) - scenes.empty()).max() <= 2
    page = (tmp_path / "out/hardening.html").read_text()
    assert page.count("data:image/jpeg") == 13
    assert "people" in page

    written = contents(tmp_path / "out")
    assert call(*command, *pictures) == 0
    assert "holds another run" in refusal(capsys, *command)
    assert contents(tmp_path / "out") == written


def test_a_bumped_camera_is_named_and_its_commoner_view_is_learned(plain, tmp_path, quick, capsys):
    def draw(seed, row):
        return scenes.slid(scenes.frame(seed, row), 2, -3) if seed >= 8 else scenes.frame(seed, row)

    assert (
        call(
            "harden",
            plain,
            "--data",
            scenes.write(tmp_path / "data", top=draw),
            "--out",
            tmp_path / "out",
            *quick,
        )
        == 0
    )
    assert "top was bumped during the recording: 4 episodes, from episode_8.hdf5" in capsys.readouterr().err
    stored = rs.load_policy(tmp_path / "out").scene_filter.cameras["top"].empty.frame
    assert np.abs(stored.astype(int) - scenes.empty())[:, 12:].mean() < 2


def test_a_rearranged_scene_is_filtered_but_never_lined_up(plain, tmp_path, quick, capsys):
    def draw(seed, row):
        return scenes.slid(scenes.frame(seed, row), 2 * (seed % 4) - 3, 2 * (seed // 4) - 2)

    data = scenes.write(tmp_path / "data", top=draw)
    assert call("harden", plain, "--data", data, "--out", tmp_path / "out", *quick) == 0
    said = capsys.readouterr().err
    assert "top stands still" in said and "bumped" not in said
    registration = rs.load_policy(tmp_path / "out").scene_filter.cameras["top"].registration
    assert all(registration.align(to_image(draw(seed, 0))).motion is None for seed in range(12))


def test_a_wrist_camera_is_found_and_the_policy_is_tuned_for_it(tmp_path, quick):
    data = scenes.write(tmp_path / "data", 3, wrist=scenes.wrist_frame, top=scenes.frame)
    run = train_act(data, tmp_path / "run")
    assert call("harden", run, "--data", data, "--out", tmp_path / "out", "--tune-steps", 3, *quick) == 0
    policy = rs.load_policy(tmp_path / "out")
    assert not (tmp_path / "out/.tuning").exists()
    assert (policy.scene_filter.config.cameras, policy.derivation.augmented) == (("top",), ("wrist",))
    before, after = weights(run), weights(tmp_path / "out")
    changed = {name for name in before if not before[name].equal(after[name])}
    assert "head.weight" in changed
    assert not any(name.startswith("backbone") for name in changed)


def test_a_run_keeps_its_training_settings_wherever_it_is_copied(tabletop, tmp_path, quick):
    source = train_act(tabletop, tmp_path / "source", lr=0.003)
    out = harden(source, tabletop, tmp_path / "out", steps=10, correct_steps=0)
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
        ({}, "too few frames: 10"),
    ],
)
def test_data_that_will_not_do(refused, tmp_path, options, words):
    assert words in refused(data=scenes.write(tmp_path / "data", 1, **options))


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
    assert "never changes" in refusal(capsys, "harden", plain, "--data", tabletop, "--out", plain / "inside")
