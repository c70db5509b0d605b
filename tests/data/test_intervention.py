"""Who acted on each row is stored, and survives every tool that copies episodes."""

import dataclasses
import json

import h5py
import numpy as np
import pytest
from pyarrow import parquet

import robotstack as rs
from robotstack.core.loop import Controller
from robotstack.core.messages import RobotstackError
from robotstack.data.dataset import episode_path
from robotstack.data.episode import EpisodeInfo
from robotstack.datatools.conversion import convert
from robotstack.datatools.rendering import render_again
from robotstack.datatools.selection import merge_datasets, select_episodes
from tests.data.aloha_files import write_folder
from tests.data.recordings import save, transitions, write_dataset

FLAGS = [False] * 4 + [True] * 5 + [False] * 3


def flagged(flags, seed=0):
    steps = transitions(len(flags), seed=seed)
    return [dataclasses.replace(step, intervention=flag) for step, flag in zip(steps, flags, strict=True)]


def who_acted(folder):
    return [None if e.intervention is None else e.intervention.tolist() for e in rs.open_dataset(folder)]


@pytest.fixture(scope="module")
def mixed(tmp_path_factory):
    """A demonstration, a corrected rollout, one that needed no help, and a correction alone."""
    root = tmp_path_factory.mktemp("mixed")
    for number, flags in enumerate([FLAGS, [False] * 12, [True] * 12]):
        save(episode_path(root / "corrections", number), flagged(flags, number + 1))
    merge_datasets([write_dataset(root / "demos", 1), root / "corrections"], root / "all")
    return root / "all"


def test_merging_and_selecting_keep_it(mixed, tmp_path):
    assert who_acted(mixed) == [None, FLAGS, [False] * 12, [True] * 12]
    select_episodes(mixed, tmp_path, keep=["1"])
    assert who_acted(tmp_path) == [FLAGS]
    with h5py.File(tmp_path / "episode_0.hdf5") as file:
        assert file["intervention"].dtype == np.uint8 and file["intervention"][:].tolist() == FLAGS


@pytest.mark.parametrize("to", ["robotstack", "lerobot", "aloha"])
def test_it_survives_an_export_and_the_way_back(mixed, to, tmp_path):
    convert(mixed, tmp_path / "there", to, image_size=(16, 16))
    convert(tmp_path / "there", tmp_path / "back")
    assert who_acted(tmp_path / "there") == who_acted(tmp_path / "back") == who_acted(mixed)


def test_lerobot_finds_its_own_feature_in_every_episode(mixed, tmp_path):
    convert(mixed, tmp_path, "lerobot")
    features = json.loads((tmp_path / "meta/info.json").read_text())["features"]
    assert features["intervention"] == {"dtype": "bool", "shape": [1], "names": None}
    tables = [parquet.read_table(path) for path in sorted(tmp_path.glob("data/*/*.parquet"))]
    assert [table["intervention"].to_pylist() for table in tables[:2]] == [[True] * 12, FLAGS]
    for extras in tmp_path.glob("meta/robotstack/*"):  # which leaves a dataset like LeRobot's own
        extras.unlink()
    assert who_acted(tmp_path)[1] == FLAGS


def test_resampling_takes_the_nearest_row(mixed, tmp_path):
    convert(mixed, tmp_path, resample=25)
    assert who_acted(tmp_path)[1] == FLAGS[::2]


def test_another_tool_s_flag_is_mapped_and_must_be_one(tmp_path, capsys):
    write_folder(tmp_path, "aloha1", 1, cameras=["top"])
    with h5py.File(tmp_path / "episode_0.hdf5", "r+") as file:
        rows = np.arange(len(file["action"]))
        file["human"], file["mode"] = rows > 2, rows % 3
    late = rs.open_dataset(tmp_path, mapping={"intervention": "human", "action_offset": 1})[0]
    assert late.intervention.tolist() == (rows[1:] > 2).tolist()
    assert rs.open_dataset(tmp_path, mapping={"intervention": "mode"})[0].intervention is None
    assert "other values than 0 and 1" in capsys.readouterr().err


def test_every_row_has_it_or_none_does(tmp_path):
    with pytest.raises(RobotstackError, match="intervention is missing"):
        save(tmp_path / "episode_0.hdf5", flagged([False, None]))


def test_a_controller_s_flag_is_stored_and_rendered_again(tmp_path):
    class Alternating(Controller):
        def act(self, observation, step):
            self.intervening = FLAGS[step]
            return np.zeros(4)

    with rs.make_robot("metaworld/reach", state=True, image_size=(16, 16)) as robot:
        steps = rs.run_episode(robot, Alternating(), seed=0, steps=len(FLAGS))
        info = EpisodeInfo(seed=0, scene={"image_size": [16, 16]})
        save(tmp_path / "first/episode_0.hdf5", steps, spec=robot.spec, info=info)
    render_again(tmp_path / "first", tmp_path / "again", frame_every=6, workers=1)
    assert who_acted(tmp_path / "again") == [FLAGS]
