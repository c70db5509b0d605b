import dataclasses
import os
import shutil
from pathlib import Path

import cv2
import h5py
import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from robotstack.core.messages import RobotstackError
from robotstack.data.dataset import episode_files, open_dataset, open_episode
from tests.data import aloha_files, recordings
from tests.data.aloha_files import RED, picture, red_patch, trajectory, write_episode, write_folder


def replace(path, name, **dataset):
    with h5py.File(path, "r+") as file:
        del file[name]
        file.create_dataset(name, **dataset)


def refused(folder, *words):
    with pytest.raises(RobotstackError) as caught:
        open_dataset(folder)
    assert all(word in str(caught.value) for word in words), caught.value


@pytest.fixture(params=["ours", "aloha1", "trossen"])
def folder(request, tmp_path):
    return (
        recordings.write_dataset(tmp_path)
        if request.param == "ours"
        else write_folder(tmp_path, request.param)
    )


def test_a_labs_folder_opens_as_it_is(tmp_path):
    for name, variant, rows in ("10", "trossen", 5), ("2", "aloha1", 9), ("007", "trossen", 3):
        write_episode(tmp_path / f"episode_{name}.hdf5", variant, rows=rows)
    for stray in (
        "episode_2_video.mp4",
        "._episode_3.hdf5",
        "episode_2 (copy).hdf5",
        ".episode_4.hdf5.1.partial",
    ):
        (tmp_path / stray).write_text("stray")
    before = {path: path.read_bytes() for path in tmp_path.iterdir()}
    dataset = open_dataset(str(tmp_path))
    assert list(episode_files(tmp_path)) == [2, 7, 10]
    assert [len(episode) for episode in dataset] == [9, 3, 5]
    assert (dataset.rate_hz, dataset.spec, dataset.scene) == (50, None, None)
    assert dataset.cameras == dict.fromkeys(aloha_files.CAMERAS["aloha1"], aloha_files.SIZE)
    assert dataset[0].times is dataset[0].final is dataset[0].measured_rate_hz is None
    assert before == {path: path.read_bytes() for path in tmp_path.iterdir()}


@pytest.mark.parametrize(("arms", "last"), [(1, "arm1_gripper"), (2, "right_gripper"), (4, "arm4_gripper")])
def test_any_number_of_arms(tmp_path, arms, last):
    dataset = open_dataset(write_folder(tmp_path, "trossen2", 1, arms=arms))
    assert (len(dataset.joint_names), dataset.joint_names[-1]) == (7 * arms, last)


def test_the_mobile_base_is_readable_apart_and_announced(tmp_path, capsys):
    written = write_episode(tmp_path / "episode_0.hdf5", "mobile")
    (episode,) = open_dataset(tmp_path)
    assert (episode.base_action == written["base_action"]).all()
    assert (episode.action == written["action"]).all()
    assert (episode.effort == written["observations/effort"]).all()
    assert "base_action" in capsys.readouterr().err


@pytest.mark.parametrize(
    "storage", [{}, {"compression": "gzip"}, {"chunks": (5, 48, 64, 3)}, {"chunks": (2, 16, 16, 3)}], ids=str
)
def test_frames_read_the_same_however_hdf5_lays_them_out(tmp_path, storage):
    path = write_folder(tmp_path, "act_sim", 1) / "episode_0.hdf5"
    frames = np.stack([picture(row) for row in range(12)])
    replace(path, "observations/images/top", data=frames, **storage)
    replace(path, "action", data=trajectory(12, 14, 3).astype(">f8"), chunks=(5, 14))
    episode = open_episode(path)
    assert (np.stack([episode.image("top", row) for row in range(12)]) == frames).all()
    assert (episode.action == trajectory(12, 14, 3)).all()


def test_a_stored_file_of_version_1_opens():
    episode = open_episode(Path(__file__).with_name("version_1.hdf5"))
    episode.verify()
    assert (episode.info.spec.name, episode.info.seed, episode.info.success) == ("test/reach", 7, True)
    np.testing.assert_allclose(episode.qpos, trajectory(4, 14, 0))
    assert episode.frame_rows.tolist() == [0, 2]
    np.testing.assert_allclose(red_patch(episode.image("top", 2)), RED, atol=5)
    np.testing.assert_allclose(red_patch(episode.final.images["top"]), RED, atol=5)


def test_folders_without_episodes(tmp_path):
    refused(tmp_path / "absent", "does not exist")
    refused(tmp_path, "holds no episode")
    write_folder(tmp_path / "cube", "act_sim", 1)
    refused(tmp_path, f"Did you mean {tmp_path / 'cube'}")
    assert len(open_dataset(tmp_path / "cube/episode_0.hdf5")) == 1


def test_two_files_with_one_number(folder):
    shutil.copy(folder / "episode_1.hdf5", folder / "episode_01.hdf5")
    refused(folder, "both episode 1")


@pytest.mark.parametrize("share", [0, 0.5, 0.999])
def test_a_truncated_episode_is_named(folder, share):
    path = folder / "episode_1.hdf5"
    os.truncate(path, int(path.stat().st_size * share))
    refused(folder, "episode_1.hdf5", "damaged or incomplete")


@pytest.mark.parametrize("name", ["action", "observations/qpos"])
def test_nan_is_named(folder, name):
    with h5py.File(folder / "episode_2.hdf5", "r+") as file:
        file[name][4, 1] = np.nan
    refused(folder, "episode_2.hdf5", "NaN", name, "row 4")


@pytest.mark.parametrize(
    ("dataset", "words"),
    [
        ({"shape": (10**11, 14), "dtype": "f4"}, "does not hold that much"),
        ({"shape": (10**11, 14), "dtype": "f4", "compression": "gzip"}, "does not hold that much"),
        ({"shape": (12, 14), "dtype": "f4"}, "does not hold that much"),  # a recorder died before filling it
        ({"data": np.zeros((11, 14))}, "has 11 rows"),
        ({"data": np.zeros((12, 200, 600))}, "(12, 200, 600)"),
        ({"data": "text"}, "not an array of numbers"),
    ],
)
def test_an_impossible_array(folder, dataset, words):
    replace(folder / "episode_0.hdf5", "observations/qpos", **dataset)
    refused(folder, "episode_0.hdf5", words)


def test_a_jpeg_that_claims_an_absurd_size(tmp_path):
    path = write_folder(tmp_path, "trossen", 1) / "episode_0.hdf5"
    with h5py.File(path, "r+") as file:
        frames = file["observations/images/cam_low"]
        header = frames[3].tobytes().index(b"\xff\xc0")
        frames[3, header + 5 : header + 9] = 200
    with pytest.raises(RobotstackError, match=r"frame 3 of cam_low.*51400 x 51400"):
        open_episode(path).image("cam_low", 3)


@pytest.mark.parametrize("way", ["link", "storage", "virtual"])
def test_data_in_another_file_is_refused(folder, way):
    other = folder / "episode_1.hdf5"
    with h5py.File(folder / "episode_0.hdf5", "r+") as file:
        del file["action"]
        if way == "link":
            file["action"] = h5py.ExternalLink(other, "action")
        elif way == "storage":
            file.create_dataset("action", (12, 14), "u1", external=[(other, 0, 12 * 14)])
        else:
            layout = h5py.VirtualLayout((12, 14), "f4")
            layout[:] = h5py.VirtualSource(other, "action", (12, 14))
            file.create_virtual_dataset("action", layout)
    refused(folder, "episode_0.hdf5", "/action in another file")


@pytest.mark.parametrize(
    ("change", "words"),
    [
        ({"cameras": ["angle"]}, "has the camera top"),
        ({"size": (32, 32)}, "the size of top"),
        ({"arms": 1}, "has 14 joints"),
    ],
)
def test_aloha_episodes_that_disagree(tmp_path, change, words):
    write_episode(write_folder(tmp_path, "act_sim", 2) / "episode_5.hdf5", "act_sim", **change)
    refused(tmp_path, "episode_5.hdf5", "episode_0.hdf5", words)


@pytest.mark.parametrize(
    ("change", "words"),
    [
        ({"rate_hz": 30.0}, "rate"),
        ({"name": "test/push"}, "task"),
        ({"joint_names": recordings.SPEC.joint_names[::-1]}, "right_gripper"),
    ],
)
def test_our_episodes_that_disagree(tmp_path, change, words):
    spec = dataclasses.replace(recordings.SPEC, **change)
    recordings.save(tmp_path / "episode_5.hdf5", recordings.transitions(spec=spec), spec=spec)
    refused(recordings.write_dataset(tmp_path, 1), "episode_5.hdf5", words)


def test_a_newer_format_version(tmp_path):
    with h5py.File(recordings.write_dataset(tmp_path, 1) / "episode_0.hdf5", "r+") as file:
        file.attrs["format_version"] = 2
    refused(tmp_path, "format version 2", "Upgrade")


@pytest.mark.parametrize(("name", "value"), [("index", 99), ("index", -2), ("offsets", 10**12)])
def test_a_frame_table_that_points_nowhere(tmp_path, name, value):
    with h5py.File(recordings.write_dataset(tmp_path, 1) / "episode_0.hdf5", "r+") as file:
        file[f"frames/top/{name}"][3] = value
    refused(tmp_path, "do not match their index")


def test_the_specification_is_enough_to_read_our_files(tmp_path):
    with h5py.File(recordings.write_dataset(tmp_path, 1) / "episode_0.hdf5") as file:
        assert "observations/images" not in file  # where ALOHA's loaders would swap red and blue
        frames = file["frames/top"]
        number = frames["index"][5]
        start, stop = frames["offsets"][number : number + 2]
        image = cv2.imdecode(frames["data"][start:stop], cv2.IMREAD_COLOR)[..., ::-1]
        assert np.abs(image.astype(int) - picture(5)).mean() < 2
        assert (file["observations/qpos"][:] == trajectory(12, 14, 0)).all()


@given(numbers=st.sets(st.integers(0, 10**6), max_size=6))
def test_files_come_in_numeric_order(tmp_path_factory, numbers):
    folder = tmp_path_factory.mktemp("order")
    for number in numbers:
        (folder / f"episode_{number}.hdf5").touch()
    assert list(episode_files(folder)) == sorted(numbers)
