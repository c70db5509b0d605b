"""Diffusion Policy's and UMI's stores, written with zarr, numcodecs and imagecodecs and none of our code."""

import json
import os
import pickle
import shutil

import imagecodecs
import numcodecs
import numpy as np
import pytest
import zarr

import robotstack as rs
from tests.commands import call, contents, refusal
from tests.formats.layouts import FRAMES, assert_holds, convert, motion
from tests.formats.sources import write_video

ENDS = (4, 11)
SEEN = np.concatenate([FRAMES[:4], FRAMES])
STATE = motion(5, rows=11) * 400
BLOSC = numcodecs.Blosc("zstd", 5, numcodecs.Blosc.BITSHUFFLE)


def store(path, arrays, version=2, ends=ENDS):
    group = zarr.open_group(path, zarr_format=version)
    options = {"compressors": BLOSC} if version == 2 else {}
    for key, values in arrays.items():
        group.create_array(f"data/{key}", data=values, chunks=(3, *values.shape[1:]), **options)
    group.create_array("meta/episode_ends", data=np.array(ends), **options)
    return path


def pusht(path, **options):
    return store(path, {"action": STATE[:, :2] + 1, "state": STATE, "img": SEEN.astype("f4")}, **options)


def with_codec(path, key, shape, dtype, codec, chunks):
    """An array with a row in each chunk, under whatever codec."""
    (path / key).mkdir()
    about = {"zarr_format": 2, "shape": shape, "chunks": [1, *shape[1:]], "dtype": dtype, "order": "C"}
    (path / key / ".zarray").write_text(json.dumps(about | {"fill_value": 0, "filters": None} | codec))
    for number, content in enumerate(chunks):
        (path / key / (str(number) + ".0" * (len(shape) - 1))).write_bytes(content)


@pytest.mark.parametrize("form", ["folder", "zip", "zip of its folder", "version 3"])
def test_push_t(form, tmp_path, capsys):
    source = pusht(tmp_path / "in/replay.zarr", version=3 if form == "version 3" else 2)
    if "zip" in form:
        source = tmp_path / shutil.make_archive(
            tmp_path / "r.zarr", "zip", source if form == "zip" else source.parent
        )
    before = contents(tmp_path / "in")
    assert "--rate" in refusal(capsys, "data", "convert", source, tmp_path / "out")
    in_place = pickle.loads(pickle.dumps(rs.open_dataset(source, rate=10)))
    assert contents(tmp_path / "in") == before
    for dataset in in_place, convert(source, capsys, rate=10)[0]:
        for episode, state in zip(dataset, np.split(STATE, [4]), strict=True):
            assert_holds(episode, state[:, :2] + 1, state[:, :2], ["img"], 10)
            assert np.array_equal(episode.state, state) and episode.absolute_actions


@pytest.mark.parametrize("codec", ["jpegxl", "jpeg2k"])
def test_umi_s_action_is_the_next_pose_of_each_hand(codec, tmp_path):
    poses, arrays = motion(14, rows=11), {"robot0_demo_end_pose": motion(6, rows=11)}
    for hand, pose in enumerate(np.hsplit(poses, 2)):
        parts = zip(("eef_pos", "eef_rot_axis_angle", "gripper_width"), np.hsplit(pose, [3, 6]), strict=True)
        arrays |= {f"robot{hand}_{name}": values for name, values in parts}
    source = store(tmp_path / "in", arrays)
    settings = {
        "compressor": {"id": f"imagecodecs_{codec}", "level": 99, "numthreads": 1, "since_renamed": None}
    }
    frames = map(getattr(imagecodecs, f"{codec}_encode"), SEEN)
    with_codec(source, "data/camera0_rgb", SEEN.shape, "|u1", settings, frames)
    shutil.make_archive(tmp_path / "session/dataset.zarr", "zip", source)
    for episode, pose in zip(
        rs.open_dataset(tmp_path / "session", rate=59.94), np.split(poses, [4]), strict=True
    ):
        assert_holds(episode, pose[1:], pose[:-1], ["camera0"], 59.94)
        assert episode.action_names[6:8] == ("robot0_gripper_width_0", "robot1_eef_pos_0")


def test_a_real_robot_s_frames_lie_beside_the_store_at_three_times_its_rate(tmp_path):
    poses, times = motion(6, rows=11), 1.7e9 + np.r_[0:4, 100:107] / 10
    store(
        tmp_path / "replay_buffer.zarr", {"action": poses + 0.01, "robot_eef_pose": poses, "timestamp": times}
    )
    for number, rows in enumerate((4, 7)):
        between = [[frame, 255 - frame, 255 - frame] for frame in FRAMES[:rows]]
        write_video(tmp_path / f"videos/{number}/1.mp4", np.concatenate([*between, between[0]]))
    for episode, pose in zip(rs.open_dataset(tmp_path), np.split(poses, [4]), strict=True):
        assert_holds(episode, pose + 0.01, pose, ["camera_1"], 10)


@pytest.mark.parametrize("place", ["compressor", "filters"])
@pytest.mark.parametrize("key", ["action", "task"])
def test_a_codec_that_runs_code_is_never_loaded(key, place, tmp_path, capsys):
    class Code:
        def __reduce__(self):
            return os.mkdir, (str(tmp_path / "ran"),)

    source = pusht(tmp_path / "in")
    codec = (
        {"compressor": {"id": "pickle"}}
        if place == "compressor"
        else {"compressor": None, "filters": [{"id": "pickle"}]}
    )
    if key == "action":
        shutil.rmtree(source / (key := "data/action"))
    with_codec(source, key, (11, 2), "<f4", codec, [pickle.dumps(Code())] * 11)
    command = ["data", "convert", source, tmp_path / "out", "--rate", 10]
    if key == "task":  # which no policy needs
        assert call(*command) == 0
    else:
        assert "codec pickle, which could run code" in refusal(capsys, *command)
    assert not (tmp_path / "ran").exists()


def test_an_absent_chunk_is_not_read_as_zeros(tmp_path, capsys):
    source = pusht(tmp_path / "in")
    (source / "data/img/2.0.0.0").unlink()
    assert "lacks the chunk data/img/2.0.0.0" in refusal(
        capsys, "data", "convert", source, tmp_path / "out", "--rate", 10
    )
    assert list(map(len, rs.open_dataset(tmp_path / "out"))) == [4]


@pytest.mark.parametrize(
    ("ends", "words"), [((4, 10), "after 10 rows"), ((4, 12), "after 12"), ((7, 4), "rising")]
)
def test_ends_that_do_not_fit_the_arrays(ends, words, tmp_path, capsys):
    assert words in refusal(capsys, "data", "check", pusht(tmp_path, ends=ends))
