"""Datasets from different recorders, together."""

import dataclasses
import re

import numpy as np
import pytest

import robotstack as rs
from tests.commands import call, follow, printed_commands, refusal
from tests.data.aloha_files import grey, trajectory, write_folder
from tests.data.recordings import SPEC, write_dataset


def ours(folder, cameras=("top",), **changes):
    return write_dataset(folder, 1, spec=dataclasses.replace(SPEC, **changes), cameras=cameras)


def test_aloha_s_files_merge_with_ours_and_export_together(tmp_path, capsys):
    old, new = write_folder(tmp_path / "old", "aloha1", 2, cameras=["top"]), tmp_path / "new"
    other = ours(tmp_path / "other", gripper_action="opening")
    assert "gripper_action is horn for" in refusal(
        capsys, "data", "merge", old, other, "--out", tmp_path / "all"
    )
    assert call("data", "merge", old, ours(new, gripper_action="horn"), "--out", tmp_path / "all") == 0
    dataset = rs.open_dataset(tmp_path / "all")
    assert (len(dataset), dataset.spec.name, dataset.spec.gripper_action) == (3, SPEC.name, "horn")
    assert call("data", "convert", dataset.path, tmp_path / "export", "--to", "lerobot") == 0
    assert "not every episode has them: effort, reward" in capsys.readouterr().out
    for back, episode in zip(rs.open_dataset(tmp_path / "export"), dataset, strict=True):
        np.testing.assert_allclose(back.applied_action, episode.applied_action, atol=1e-6)


@pytest.mark.parametrize(
    ("changes", "values"),
    [
        ({"rate_hz": 25.0}, "50 Hz for .*/a/.*, and 25 Hz for .*/b/"),
        ({"cameras": ("top", "side")}, "/b/.* has the camera side, and .*/a/.* has top"),
        ({"joint_names": SPEC.joint_names[::-1]}, "joint left_waist where .*/b/.* has right_gripper"),
    ],
    ids=str,
)
def test_the_command_in_a_refusal_reconciles_the_sets(changes, values, tmp_path, capsys):
    folders = [ours(tmp_path / "a"), ours(tmp_path / "b", **changes)]
    message = refusal(capsys, "data", "merge", *folders, "--out", tmp_path / "all")
    assert re.search(values, message)
    assert len(reconciled(message, folders, tmp_path / "all")) == 2


NUMBERED = tuple(f"joint_{number}" for number in range(14))


@pytest.mark.parametrize(
    ("changes", "question"),
    [
        ({"cameras": ("side",)}, "which camera is which"),
        ({"joint_names": SPEC.joint_names[:-1] + ("claw",)}, "which column is which"),
        ({"joint_names": SPEC.joint_names[7:] + SPEC.joint_names[:7]}, "which column is which"),
        ({"joint_names": NUMBERED}, "which column is which"),
        ({"name": "test/push", "rate_hz": 100.0}, "which of the two is wanted"),
    ],
    ids=str,
)
def test_what_the_names_leave_open_is_asked_and_no_command_guesses_it(changes, question, tmp_path, capsys):
    folders = [ours(tmp_path / "a"), ours(tmp_path / "b", **changes)]
    message = refusal(capsys, "data", "merge", *folders, "--out", tmp_path / "all")
    assert question in message and not printed_commands(message) and "--robot unknown" not in message


@pytest.mark.parametrize(
    ("flags", "words"),
    [
        (("--keep-cameras", "top=top", "top=side"), "name top twice"),
        (("--keep-cameras", "../up=top"), "cannot name a camera"),
        (("--keep-joints", "left_wais"), "Did you mean 'left_waist'"),
        (("--resample", 10_000), "1,100,001 rows"),
        (("--resample", 12.5, "--to", "lerobot"), "whole number"),
    ],
)
def test_an_edit_that_cannot_be_what_was_meant_is_refused(flags, words, tmp_path, capsys):
    source = ours(tmp_path / "a", ("top", "side"), rate_hz=0.1)
    assert words in refusal(capsys, "data", "convert", source, tmp_path / "out", *flags)
    assert not (tmp_path / "out").exists()


def test_our_own_episodes_take_a_later_action_too(tmp_path):
    assert call("data", "convert", ours(tmp_path / "a"), tmp_path / "b", "--action-offset", 2) == 0
    (before,), (after,) = rs.open_dataset(tmp_path / "a"), rs.open_dataset(tmp_path / "b")
    np.testing.assert_equal([after.action, after.qpos], [before.action[2:], before.qpos[:-2]])


def reconciled(message, folders, out):
    names = list(map(str, folders))
    for command in follow(message):
        names[names.index(command[2])] = command[3]
    assert call("data", "merge", *names, "--out", out) == 0
    return rs.open_dataset(out)


def test_another_size_rate_and_camera_at_once(tmp_path, capsys):
    folders = [
        write_folder(tmp_path / "old", "aloha1", 1, size=(96, 128)),
        ours(tmp_path / "new", rate_hz=20.0),
    ]
    message = refusal(capsys, "data", "merge", *folders, "--out", tmp_path / "all")
    old, _ = reconciled(message, folders, tmp_path / "all")
    rows = trajectory(12, 14, 0)
    np.testing.assert_allclose(old.qpos[:3], [rows[0], (rows[2] + rows[3]) / 2, rows[5]], atol=1e-6)
    assert (len(old), old.rate_hz, old.image_sizes) == (5, 20, {"top": (48, 64)})
    assert abs(old.image("top", 2)[-8:].mean() - grey(5)) < 3


@pytest.mark.parametrize("to", ["lerobot", "aloha", "robotstack"])
def test_gripper_action_and_the_task_s_text_survive_an_export(to, tmp_path):
    text = 'Put the mug down, "gently" é'
    source = ours(tmp_path / "a", gripper_action="horn", rate_hz=30.0)
    assert call("data", "convert", source, tmp_path / "b", "--to", to, "--task", text) == 0
    assert call("data", "convert", tmp_path / "b", tmp_path / "c") == 0
    (episode,) = rs.open_dataset(tmp_path / "c")
    episode.verify()
    assert (episode.info.spec.gripper_action, episode.info.task, episode.rate_hz) == ("horn", text, 30)


def test_sets_that_differ_in_gripper_action_are_kept_apart(tmp_path, capsys):
    folders = [ours(tmp_path / str(kind), gripper_action=kind) for kind in (None, "horn", "opening")]
    words = "gripper_action is horn for"
    assert words in refusal(capsys, "data", "merge", *folders, "--out", tmp_path / "all")
    assert words in refusal(capsys, "train", "bc", "--data", *folders, "--out", tmp_path / "run")
    assert call("data", "merge", *folders[:2], "--out", tmp_path / "all") == 0
    assert rs.open_dataset(tmp_path / "all").spec.gripper_action == "horn"
