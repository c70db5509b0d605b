"""The contract of an Episode, over our two encodings and every ALOHA variant."""

import multiprocessing
import os
import pickle
import shutil
from concurrent.futures import ThreadPoolExecutor

import cv2
import h5py
import numpy as np
import psutil
import pytest

from robotstack.core.messages import RobotstackError
from robotstack.data.dataset import open_episode
from tests.data import aloha_files, recordings
from tests.data.aloha_files import RED, SIZE, grey, red_patch, trajectory


def write(path, kind, seed=0):
    if kind in aloha_files.VARIANTS:
        aloha_files.write_episode(path, kind, seed=seed)
    else:
        recordings.save(path, recordings.transitions(seed=seed), lossless=kind == "lossless")
    return open_episode(path)


@pytest.fixture(scope="module", params=["jpeg", "lossless", *aloha_files.VARIANTS])
def kind(request):
    return request.param


@pytest.fixture(scope="module")
def episode(kind, tmp_path_factory):
    return write(tmp_path_factory.mktemp("données d'été") / "episode_0.hdf5", kind)


def greys(episode):
    return [int(episode.image(episode.cameras[-1], row)[-4, 8, 1]) for row in range(len(episode))]


def test_rows_pair_an_action_with_the_observation_before_it(episode):
    motion = trajectory(13, 14, seed=0)
    assert len(episode) == 12
    np.testing.assert_allclose(episode.qpos, motion[:-1], atol=1e-7)
    np.testing.assert_allclose(episode.action, motion[1:], atol=1e-7)
    assert episode.qpos.dtype == episode.action.dtype == np.float64
    assert episode.joint_names[6:8] == episode.action_names[6:8] == ("left_gripper", "right_waist")
    np.testing.assert_allclose(greys(episode), [grey(row) for row in range(12)], atol=3)


def test_red_stays_red(episode):
    for camera in episode.cameras:
        image = episode.image(camera, 5)
        assert (image.shape, image.dtype, episode.image_size(camera)) == ((*SIZE, 3), np.uint8, SIZE)
        np.testing.assert_allclose(red_patch(image), RED, atol=5)


def test_our_own_jpeg_is_true_colour_to_any_decoder(tmp_path):
    data = write(tmp_path / "episode_0.hdf5", "jpeg").stored_frame("top", 5)
    bgr = cv2.imdecode(np.frombuffer(data, np.uint8), cv2.IMREAD_COLOR)
    np.testing.assert_allclose(red_patch(bgr)[::-1], RED, atol=5)


def test_changing_what_was_read_does_not_change_the_episode(episode):
    episode.qpos[:] = 9
    episode.image(episode.cameras[0], 0)[:] = 0
    assert episode.qpos.max() < 1
    assert episode.image(episode.cameras[0], 0).any()


def test_a_wrong_camera_or_row_is_named(episode):
    camera = episode.cameras[0]
    with pytest.raises(RobotstackError, match=f"Did you mean '{camera}'"):
        episode.image(camera + "x", 0)
    with pytest.raises(RobotstackError, match="no row 12"):
        episode.image(camera, 12)
    assert (episode.image(camera, -1) == episode.image(camera, 11)).all()


def test_the_fingerprint_follows_the_content_alone(episode, kind, tmp_path):
    copy = shutil.copy(episode.path, tmp_path / "episode_9.hdf5")
    os.utime(copy, (0, 0))
    assert open_episode(copy).fingerprint() == episode.fingerprint()
    assert write(tmp_path / "same.hdf5", kind).fingerprint() == episode.fingerprint()
    assert write(tmp_path / "other.hdf5", kind, seed=1).fingerprint() != episode.fingerprint()


@pytest.mark.filterwarnings("ignore:.*fork:DeprecationWarning")
def test_it_reads_the_same_from_threads_pickles_and_forks(episode):
    expected = greys(episode)
    with ThreadPoolExecutor(4) as pool:
        assert list(pool.map(greys, [episode] * 4)) == [expected] * 4
    assert greys(pickle.loads(pickle.dumps(episode))) == expected
    child = multiprocessing.get_context("fork").Process(target=lambda: os._exit(greys(episode) != expected))
    child.start()
    child.join()
    assert child.exitcode == 0


def test_reading_needs_no_h5py_and_keeps_no_file_open(episode, monkeypatch):
    again = open_episode(episode.path)
    monkeypatch.delattr(h5py, "File")
    assert len(greys(again)) == len(again.action) == len(again.frame_rows)
    assert str(episode.path) not in [file.path for file in psutil.Process().open_files()]


def test_a_file_that_is_replaced_is_not_misread(kind, tmp_path):
    episode = write(tmp_path / "episode_0.hdf5", kind)
    aloha_files.write_episode(episode.path, "aloha1", rows=30)
    with pytest.raises(RobotstackError, match="changed since it was opened"):
        episode.image(episode.cameras[0], 0)
