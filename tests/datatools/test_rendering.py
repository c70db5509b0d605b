import json

import h5py
import mujoco
import numpy as np
import pytest

import robotstack as rs
from robotstack.runtime.record import record
from tests.commands import call, refusal
from tests.data.aloha_files import write_folder
from tests.datatools.full_disk import full_at


@pytest.fixture(scope="module")
def recorded(tmp_path_factory):
    folder = tmp_path_factory.mktemp("recorded")
    record("metaworld/drawer-close", folder, 2, image_size=(48, 48), frame_every=30, workers=1)
    return rs.open_dataset(folder)


def render(source, out, *flags):
    assert call("data", "render", source, out, "--workers", 1, *flags) == 0
    return rs.open_dataset(out)


def test_unchanged_settings_give_the_stored_frames(recorded, tmp_path):
    for again, first in zip(render(recorded.path, tmp_path), recorded, strict=True):
        assert again.fingerprint() == first.fingerprint() and again.info == first.info
        assert np.array_equal(again.final.images["corner"], first.final.images["corner"])


def test_another_look_keeps_the_actions_and_trains_beside_the_first(recorded, tmp_path):
    flags = ["--cameras", "left_cap2", "--image-size", 32, 40, "--shifts", "darker", "--lossless"]
    episode = render(recorded.path, tmp_path / "side", *flags)[1]
    assert np.array_equal(episode.action, recorded[1].action)
    with rs.make_robot("metaworld/drawer-close", image_size=(32, 40), shifts="darker") as robot:
        robot.reset(episode.info.seed)
        for action in episode.action[:30]:
            robot.act(action)
        assert np.array_equal(
            robot.observe(["left_cap2"]).images["left_cap2"], episode.image("left_cap2", 30)
        )
    varied = render(recorded.path, tmp_path / "varied", "--shifts", "varied", "--seed", 4)
    assert [episode.info.scene["shifts"] for episode in varied] == [["varied_4"], ["varied_5"]]
    tables = [episode.image("corner", 0).mean((0, 1)) for episode in (*varied, recorded[0])]
    assert np.abs(np.diff(tables, axis=0)).max(1).min() > 3
    settings = ["--encoder", "scratch:test_resnet", "--steps", 2, "--out", tmp_path / "run"]
    assert call("train", "bc", "--data", recorded.path, varied.path, *settings) == 0
    assert json.loads((tmp_path / "run/run.json").read_text())["data"]["episodes"] == 4


def test_rendering_keeps_the_size_and_names_that_were_asked_for(recorded, tmp_path):
    flags = ["--image-size", 32, 32, "--keep-cameras", "left_cap2=corner", "--action-names", *"abcd"]
    assert call("data", "convert", recorded.path, tmp_path / "edited", *flags) == 0
    episode = render(tmp_path / "edited", tmp_path / "again")[0]
    wanted = render(recorded.path, tmp_path / "small", "--image-size", 32, 32)[0].image("corner", 30)
    assert (episode.image_sizes, episode.action_names) == ({"left_cap2": (32, 32)}, tuple("abcd"))
    assert np.array_equal(episode.image("left_cap2", 30), wanted)


def test_an_export_that_renders_keeps_the_rate_and_size_that_were_asked_for(tmp_path):
    record(
        "aloha/transfer_cube",
        tmp_path / "a",
        1,
        image_size=(48, 64),
        frame_every=400,
        quality="draft",
        workers=1,
    )
    flags = ["--to", "aloha", "--resample", 0.25, "--image-size", 24, 32, "--keep-cameras", "cam_high=top"]
    assert call("data", "convert", tmp_path / "a", tmp_path / "b", *flags) == 0
    with h5py.File(tmp_path / "b/episode_0.hdf5") as file:
        assert (file.attrs["rate_hz"], file["observations/images/cam_high"].shape) == (0.25, (2, 24, 32, 3))
        np.testing.assert_allclose(
            file["observations/qpos"], rs.open_dataset(tmp_path / "a")[0].qpos[::200], atol=1e-6
        )


def test_an_export_renders_the_rows_that_lack_frames(recorded, tmp_path):
    assert call("data", "select", recorded.path, "--keep", 1, "--out", tmp_path / "one") == 0
    assert call("data", "convert", tmp_path / "one", tmp_path / "out", "--to", "aloha") == 0
    with h5py.File(tmp_path / "out/episode_0.hdf5") as file:
        frames = file["observations/images/corner"][()].astype(int)
    assert len(frames) == 63 and (frames[1] != frames[0]).any()
    assert np.abs(frames[30] - recorded[1].image("corner", 30)).mean() < 6


def test_a_full_disk_gives_one_message_and_no_episode(recorded, tmp_path, capsys):
    with full_at(recorded[0].path.stat().st_size // 2):
        message = refusal(capsys, "data", "render", recorded.path, tmp_path / "out", "--workers", 1)
    assert "File too large" in message and not list(tmp_path.rglob("*.hdf5*"))


def test_episodes_without_states_are_refused(tmp_path, capsys):
    source = write_folder(tmp_path / "in", "aloha1", 1)
    assert "cannot be rendered" in refusal(capsys, "data", "render", source, tmp_path / "out")
    assert not (tmp_path / "out").exists()


def test_robomimic_s_states_get_the_frames_of_their_own_scene(tmp_path, capsys):
    with rs.make_robot("robosuite/panda_lift", image_size=(48, 48)) as robot:
        robot.reset(0)
        for _ in range(3):
            robot.act([1, 1, 0, 0, 0, 0, 0])
        simulation = robot._environment.sim
        state, frame = simulation.get_state().flatten(), robot.observe(["agentview"]).images["agentview"]
        scene = robot._environment.model.get_xml().replace(
            mujoco.__path__[0].removesuffix("mujoco"), "/elsewhere/"
        )

    def write(path, scene):
        with h5py.File(path, "w") as file:
            demo = file.create_group("data/demo_0")
            demo["actions"], demo["states"], demo.attrs["model_file"] = np.zeros((1, 7)), state[None], scene
            file["data"].attrs["env_args"] = json.dumps(
                {"env_name": "Lift", "env_kwargs": {"control_freq": 20}}
            )
        return path

    assert "/elsewhere/robosuite" in scene
    (episode,) = render(
        write(tmp_path / "low_dim.hdf5", scene), tmp_path / "out", "--image-size", 48, 48, "--lossless"
    )
    assert np.abs(episode.image("agentview", 0).astype(int) - frame).mean() < 1
    other = write(tmp_path / "other.hdf5", scene.replace("models/assets/", "models/assets/../../", 1))
    assert "not one of robosuite's assets" in refusal(capsys, "data", "render", other, tmp_path / "other")
