import copy
import shutil
from dataclasses import replace
from types import SimpleNamespace

import numpy as np
import pytest
from scipy.spatial.transform import Rotation

import robotstack as rs
from robotstack.core.files import read_jsonl
from robotstack.core.loop import Replay
from robotstack.data.array_episode import ArrayEpisode
from robotstack.data.episode import SOURCE_NOTE, episode_key
from robotstack.data.sightings import sightings
from robotstack.data.writer import EpisodeWriter
from robotstack.datatools.generation.generate import generate
from robotstack.datatools.generation.kinematics import BASES, nearest_alike, pose_of, solve
from robotstack.datatools.generation.plan import Reading, make_plan
from robotstack.datatools.generation.player import Noise
from robotstack.datatools.generation.track import Scene
from robotstack.hardware.geometry import shape
from tests.commands import call, contents, refusal
from tests.datatools import slow_hand
from tests.datatools.slow_hand import TASKS, demonstrate

SMALL = ("--image-size", 96, 128, "--quality", "draft", "--workers", 1)


@pytest.fixture(scope="module")
def source(tmp_path_factory):
    return demonstrate(slow_hand.block_in_bowl, tmp_path_factory.mktemp("source"))


@pytest.fixture(scope="module")
def generated(source, tmp_path_factory):
    out = tmp_path_factory.mktemp("generated") / "out"
    flags = ["--robot", TASKS / "block_in_bowl.toml", "--wider", 0.03, "--frame-every", 100, *SMALL]
    assert call("data", "generate", source, "--episodes", 2, "--out", out, *flags) == 0
    return SimpleNamespace(folder=out, flags=flags, episodes=rs.open_dataset(out))


def test_a_generated_episode_succeeds_when_replayed_from_its_seed(source, generated):
    episode = generated.episodes[1]
    with rs.make_robot(episode.info.spec.name, **episode.info.scene) as robot:
        *_, last = rs.run_episode(robot, Replay(episode.action), seed=episode.info.seed)
        assert last.step.strict_success
    assert episode.info.scene["shifts"] == ["wider_3"]
    assert episode.info.task == "Put the block in the bowl"
    assert episode.info.notes[SOURCE_NOTE] == episode_key(rs.open_dataset(source)[0])
    assert episode.frame_rows[0] == 0 and set(np.diff(episode.frame_rows[1:])) == {100}


def test_sightings_are_where_the_frames_show_an_object_until_they_are_rendered_again(generated):
    episode = generated.episodes[0]
    place = sightings(episode, "top")["block"][0]
    red, green, _ = episode.image("top", 0).astype(int).transpose(2, 0, 1)
    np.testing.assert_allclose(np.argwhere(red - green > 70).mean(0) + 0.5, place * (96, 128), atol=1)
    other = copy.copy(generated.episodes[1])
    other.info = episode.info
    assert sightings(other, "top") == {}


def test_waits_and_fumbles_are_left_out(source, generated):
    def closings(episode):
        return np.count_nonzero(np.diff((episode.action[:, 13] > 0.5).astype(int)) < 0)

    shown = rs.open_dataset(source)[0]
    assert closings(shown) == 3 and len(shown) > 1.4 * shown.info.spec.episode_steps
    for episode in generated.episodes:
        assert closings(episode) == 1 and len(episode) < 0.95 * shown.info.spec.episode_steps


def test_episodes_keep_the_limits_of_a_rig(generated):
    for episode in generated.episodes:
        right = episode.action[:, 7:]
        assert np.abs(np.diff(right[:, :6], axis=0)).max() * episode.rate_hz <= 3.0
        assert shape(right[:, :6], 0.01844 + 0.0395 * right[:, 6], *BASES[1]).lowest.min() >= 0.002


def test_the_page_gives_the_yield_and_what_was_found(generated):
    page = (generated.folder / "report.html").read_text()
    assert "2 of 2 attempts" in page and page.count("data:image/png") == 2
    assert "The right arm goes to block, then brings block to bowl." in page


def test_the_source_with_the_most_room_for_error_is_followed(source, tmp_path, monkeypatch):
    def block_in_bowl(hand):
        """It grasps the block by its very top."""
        moves = (1, 0.12, 1), (1, 0.038, 1), (0.4, 0.038, 0), (0.8, 0.15, 0)
        yield from hand.follow(moves, right=hand.find("block"))
        yield from hand.put("bowl", 0.085)

    both = demonstrate(block_in_bowl, tmp_path / "both")
    shutil.copy(source / "episode_0.hdf5", both / "episode_1.hdf5")
    monkeypatch.setattr("robotstack.datatools.generation.generate._CLUMSY", [Noise(0.015, 1)] * 5)
    made = generate(both, tmp_path / "out", 2, image_size=(24, 32), quality="draft", workers=1)
    attempts = [each for row in read_jsonl(made.folder / "attempts.jsonl") for each in row["attempts"]]
    assert attempts == [{"source": "episode_1.hdf5", "failure": None}] * 2
    assert "left out" not in (made.folder / "report.html").read_text()


def test_a_failed_source_and_one_without_poses_are_refused(source, tmp_path, capsys):
    failed = demonstrate(slow_hand.block_in_bowl, tmp_path / "failed", steps=20)
    command = ["data", "generate", "--out", tmp_path / "out"]
    assert "shows a success: episode_0.hdf5 (failed)" in refusal(capsys, *command, failed)
    shown = rs.open_dataset(source)[0]
    bare = ArrayEpisode(shown.path, shown.info, {"action": shown.action[:5], "qpos": shown.qpos[:5]})
    with EpisodeWriter(tmp_path / "real" / "episode_0.hdf5", shown.info.spec) as writer:
        writer.add_episode(bare)
        writer.save(replace(shown.info, scene=None))
    assert "holds no poses of objects" in refusal(capsys, *command, tmp_path / "real")
    assert not (tmp_path / "out").exists()


def test_solved_joints_put_the_simulators_hand_at_the_target():
    with rs.make_robot("aloha/insertion") as robot:
        robot.reset(0)
        shown = np.array([0.1, 0.0, 0.5, 0.0, 0.8, 0.0])
        target = pose_of(
            Rotation.from_euler("ZY", [205, 75], degrees=True).as_matrix(), np.array([0.2, 0.6, 0.1])
        )
        robot.data.qpos[8:14] = solve(target, 1, shown, shown)[0]
        robot.contacts()
        scene = Scene(robot)
        np.testing.assert_allclose(scene.hands()[1, :3, 3], target[:3, 3], atol=0.001)
        np.testing.assert_allclose(scene.hands()[1, :3, :3], target[:3, :3], atol=0.01)
        # The peg and the socket are square along x, and oblong from above and from the side.
        periods = scene.track(robot.save()[None], np.zeros((1, 14))).periods
        np.testing.assert_allclose(np.degrees(periods), [[90, 180, 180]] * 2)


def test_parts_that_are_pressed_together_are_not_eased_apart_at_the_end():
    """This demonstration's parts touch twice, and are to be pressed only once."""
    with rs.make_robot("aloha/insertion", protocol="untidy", state=True) as robot:
        shown = list(rs.run_episode(robot, robot.untidy_expert(), seed=2))
        snapshots, actions = zip(*((each.observation.snapshot, each.action) for each in shown), strict=True)
        plan = make_plan(Scene(robot).track(np.array(snapshots), np.array(actions)), Reading(), 500)
    apart = plan.hands[:, 1, 0, 3] - plan.hands[:, 0, 0, 3]
    assert len(plan.segments[0]) == 3 and apart[-1] < apart.min() + 0.003  # the demonstrator's own wander


@pytest.mark.parametrize(("period", "left"), [(360, 100), (180, -80), (90, 10), (0, 0)])
def test_a_turn_counts_only_as_far_as_the_shape_shows_it(period, left):
    turned = pose_of(Rotation.from_euler("z", 100, degrees=True).as_matrix(), np.zeros(3))
    found = nearest_alike(turned, np.eye(4), np.radians([360, 360, period]))
    np.testing.assert_allclose(
        Rotation.from_matrix(found[:3, :3]).as_rotvec(degrees=True), [0, 0, left], atol=1e-6
    )


@pytest.mark.slow
def test_it_resumes_after_a_crash_and_does_not_depend_on_the_workers(source, generated, tmp_path, capsys):
    out = shutil.copytree(generated.folder, tmp_path / "out")
    (out / "episode_1.hdf5").unlink()  # its start was logged, and its file never named
    command = ["data", "generate", source, "--out", out, *generated.flags]
    assert call(*command, "--episodes", 3, "--workers", 2) == 0
    assert [each.fingerprint() for each in rs.open_dataset(out)[:2]] == [
        each.fingerprint() for each in generated.episodes
    ]
    assert [row["seed"] for row in read_jsonl(out / "attempts.jsonl")] == [1_000_000, 1_000_001, 1_000_002]
    before = contents(out)
    assert "noise" in refusal(capsys, *command, "--noise", 0.01)
    assert contents(out) == before


@pytest.mark.slow
@pytest.mark.parametrize("script", [slow_hand.tower, slow_hand.lift_bar])
def test_two_stages_and_two_arms_on_one_object(script, tmp_path):
    source = demonstrate(script, tmp_path / "source")
    made = generate(
        source, tmp_path / "out", 8, wider=0.02, shifts=["varied"], image_size=(24, 32), workers=1
    )
    assert made.episodes / made.attempts >= 0.8
    assert "varied_125000" in rs.open_dataset(made.folder)[0].info.scene["shifts"]


@pytest.mark.slow
def test_no_yield_names_its_cause(source, tmp_path, capsys):
    text = (TASKS / "block_in_bowl.toml").read_text()
    (task := tmp_path / "heavy.toml").write_text(text.replace("mass = 0.05", "mass = 9"))
    command = ["data", "generate", source, "--out", tmp_path / "out", "--workers", 1]
    assert "the right hand lost block" in refusal(capsys, *command, "--robot", task)
    assert "whose objects are block, bowl" in refusal(capsys, *command, "--robot", "aloha/insertion")
    assert not (tmp_path / "out").exists()
