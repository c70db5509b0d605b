import json
import os
import pickle
import shutil

import h5py
import numpy as np
import pytest
from PIL import Image

import robotstack as rs
from tests.commands import call, contents, refusal
from tests.data.aloha_files import RED, red_patch
from tests.formats import sources
from tests.policies.tiny import RESNET

LEROBOT = ("--colours", "rgb", "--units", "radians")
PICKLE = ("--colours", "rgb", "--rate", 12.5, "--camera", "top")
# How to build it, the options that it needs, and its rate.
FORMATS = {
    "lerobot3": (sources.lerobot, LEROBOT, 30),
    "stills": (lambda path: sources.lerobot(path, stills=True), LEROBOT, 30),
    "lerobot2": (lambda path: sources.lerobot(path, "v2.1"), LEROBOT, 30),
    "robomimic.hdf5": (sources.robomimic, (), 20),
    "d4rl.hdf5": (sources.d4rl, (), 12.5),
    "r3m.pickle": (sources.r3m, PICKLE, 12.5),
    "hu.pkl": (sources.hu, PICKLE, 12.5),
}


@pytest.fixture(scope="class", params=FORMATS)
def imported(request, tmp_path_factory):
    (build, flags, rate), folder = FORMATS[request.param], tmp_path_factory.mktemp("donnée à part")
    (folder / "in").mkdir()
    source = build(folder / "in" / request.param)
    before = contents(folder / "in")
    assert call("data", "convert", source, folder / "out", *flags) == 0
    assert contents(folder / "in") == before
    dataset = rs.open_dataset(folder / "out")
    assert dataset.rate_hz == rate
    return dataset


class TestEveryImporter:
    def test_rows_and_frames_are_the_source_s(self, imported):
        assert tuple(map(len, imported)) == sources.LENGTHS
        assert bool(imported.cameras) == (imported.spec.name != "d4rl/kitchen")
        for number, episode in enumerate(imported):
            assert np.array_equal(episode.action, sources.actions(number, episode.action.shape[1]))
            assert episode.times is None
            for row, frame in enumerate(sources.frames(number) if episode.cameras else ()):
                assert np.allclose(red_patch(episode.image("top", row)), RED, atol=6)
                assert abs(episode.image("top", row)[-10:].mean() - frame[-10:].mean()) < 4

    def test_it_passes_the_check_and_trains(self, imported, tmp_path):
        assert call("data", "check", imported.path) == 0
        encoder = RESNET if imported.cameras else "state"
        assert (
            call(
                "train", "bc", "--data", imported.path, "--encoder", encoder, "--steps", 3, "--out", tmp_path
            )
            == 0
        )
        assert len(rs.load_policy(tmp_path).info.action_names) == imported[0].action.shape[1]


@pytest.fixture
def lerobot(tmp_path):
    return sources.lerobot(tmp_path / "in")


def test_what_a_source_leaves_open_is_asked_and_previewed(lerobot, tmp_path, capsys):
    out = tmp_path / "out"
    assert "colours or units" in refusal(capsys, "data", "convert", lerobot, out)
    assert call("data", "convert", lerobot, out, "--preview", tmp_path / "both.png") == 0
    assert "action elbow:" in capsys.readouterr().out and not out.exists()
    left, right = np.hsplit(np.array(Image.open(tmp_path / "both.png")), 2)
    assert np.allclose([red_patch(left), red_patch(right)], [RED, RED[::-1]], atol=6)
    assert call("data", "convert", lerobot, out, "--colours", "bgr", "--units", "degrees") == 0
    assert "left out: language" in capsys.readouterr().out
    episode = rs.open_dataset(out)[1]
    assert np.allclose(episode.action, sources.actions(1) * [np.pi / 180, np.pi / 180, 1])
    assert np.allclose(red_patch(episode.image("top", 0)), RED[::-1], atol=6)
    assert episode.info.task == sources.TEXT and episode.info.spec.absolute_actions
    assert list(episode.joint_names) == sources.NAMES


def test_a_pickle_of_a_known_task_takes_its_spec(tmp_path, capsys):
    source = sources.r3m(tmp_path / "hammer.pickle", width=4)
    command = ["data", "convert", source, tmp_path / "out", "--colours", "rgb"]
    assert "--rate" in refusal(capsys, *command)
    assert call(*command, "--robot", "metaworld/hammer", "--protocol", "burns", "--camera", "right_cap2") == 0
    dataset = rs.open_dataset(tmp_path / "out")
    assert (dataset.spec.name, dataset.rate_hz, list(dataset.cameras)) == (
        "metaworld/hammer",
        80,
        ["right_cap2"],
    )
    assert np.array_equal(dataset[0].qpos, sources.actions(0, 39)[:, :4])


def cut(path, share):
    os.truncate(path, int(path.stat().st_size * share))


def edit_info(folder, **changes):
    path = folder / "meta/info.json"
    path.write_text(json.dumps(json.loads(path.read_text()) | changes))


VIDEO, TABLE = "videos/observation.images.top/chunk-000/file-000.mp4", "data/chunk-000/file-000.parquet"
DAMAGE = {
    "a video cut early": (lambda folder: cut(folder / VIDEO, 0.1), "file-000.mp4 is damaged"),
    "a video cut late": (lambda folder: cut(folder / VIDEO, 0.97), "file-000.mp4 is damaged"),
    "too few frames": (lambda folder: sources.write_video(folder / VIDEO, sources.frames(0)), "no frame at"),
    "a cut table": (lambda folder: cut(folder / TABLE, 0.5), "file-000.parquet is damaged"),
    "no video": (lambda folder: (folder / VIDEO).unlink(), "file-000.mp4: No such file"),
    "no info": (lambda folder: (folder / "meta/info.json").unlink(), "info.json: No such file"),
    "no episodes": (lambda folder: shutil.rmtree(folder / "meta/episodes"), "lists 0 episodes"),
    "newer": (lambda folder: edit_info(folder, codebase_version="v4.0"), "v4.0"),
    "lance": (lambda folder: edit_info(folder, storage_format="lance"), "is stored as Lance"),
    "upwards": (lambda folder: edit_info(folder, data_path=f"../in/{TABLE}"), "outside the dataset"),
    "absolute": (lambda folder: edit_info(folder, video_path=str(folder / VIDEO)), "outside the dataset"),
    "unknown": (lambda folder: [shutil.rmtree(folder / name) for name in ("meta", "data")], "robomimic"),
}


# The episodes that each of these spares.
SPARED = {"a video cut late": [0, 1], "too few frames": [0]}


@pytest.mark.parametrize("name", DAMAGE)
def test_damage_is_named_and_only_sound_episodes_are_kept(name, lerobot, tmp_path, capsys):
    damage, message = DAMAGE[name]
    damage(lerobot)
    assert message in refusal(capsys, "data", "convert", lerobot, tmp_path / "out", *LEROBOT)
    if name in SPARED:
        assert list(map(len, rs.open_dataset(tmp_path / "out"))) == [sources.LENGTHS[n] for n in SPARED[name]]
    else:
        assert not (tmp_path / "out").exists()


def test_frames_must_match_rows(tmp_path, capsys):
    source = sources.lerobot(tmp_path / "in", "v2.1")
    sources.write_video(
        source / "videos/chunk-000/observation.images.top/episode_000001.mp4", sources.frames(0)
    )
    message = refusal(capsys, "data", "convert", source, tmp_path / "a", *LEROBOT)
    assert "/action has 5 rows" in message and "top has 7 rows" in message and "--trim" in message
    assert call("data", "convert", source, tmp_path / "trimmed", *LEROBOT, "--trim") == 0
    assert tuple(map(len, rs.open_dataset(tmp_path / "trimmed"))) == sources.LENGTHS
    with h5py.File(source := sources.robomimic(tmp_path / "demo.hdf5"), "r+") as file:
        del file["data/demo_2/obs/top_image"]
        file["data/demo_2/obs/top_image"] = sources.frames(0)
    message = refusal(capsys, "data", "convert", source, tmp_path / "b")
    assert "data/demo_2" in message and "top_image has 7 rows" in message and "damaged" not in message


def test_a_pickle_that_names_code_is_not_run(tmp_path, capsys):
    class Code:
        def __reduce__(self):
            return os.mkdir, (str(tmp_path / "ran"),)

    (tmp_path / "demos.pkl").write_bytes(pickle.dumps([{"actions": Code()}]))
    assert "posix.mkdir" in refusal(
        capsys, "data", "convert", tmp_path / "demos.pkl", tmp_path / "out", *PICKLE
    )
    assert [path.name for path in tmp_path.iterdir()] == ["demos.pkl"]


def test_pickles_of_one_name_in_several_folders_are_all_read(tmp_path):
    for folder in "ab":
        (tmp_path / folder).mkdir()
        sources.r3m(tmp_path / folder / "demos.pickle")
    dataset = rs.open_dataset(tmp_path, mapping={"files": "**/*.pickle"}, rate=12.5)
    assert tuple(map(len, dataset)) == 2 * sources.LENGTHS
