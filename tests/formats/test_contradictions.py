"""Data that contradicts an assumption, or its own metadata, stops the command. The advice then works."""

import json
import re
import shlex

import cv2
import numpy as np
import pyarrow as pa
import pytest
from pyarrow import parquet

import robotstack as rs
from robotstack.data.images import Jpeg, as_stored
from tests.commands import call, follow, printed_commands, refusal
from tests.data.aloha_files import write_folder
from tests.data.recordings import write_dataset
from tests.formats import sources
from tests.formats.layouts import hdf5
from tests.policies.tiny import RESNET
from tests.shared_files import shared

ROWS = 40
QPOS = 0.5 + 0.4 * np.sin(np.arange(14) + np.arange(ROWS)[:, None] * np.linspace(0.05, 0.2, 14))
STEPS = np.gradient(QPOS, axis=0)
PLAIN = ("--colours", "rgb", "--units", "radians")


def aloha(folder, *episodes, **attributes):
    for number, changes in enumerate(episodes):
        arrays = {"action": QPOS + 0.01, "observations/qpos": QPOS} | changes
        arrays.setdefault("observations/images/top", np.full((ROWS, 16, 16, 3), 90, "u1"))
        hdf5(folder / f"episode_{number}.hdf5", arrays, {"/": {"sim": False, **attributes}})
    return folder


def ticks(rate, unit=1):
    return (1e3 + (np.arange(ROWS) + np.random.default_rng(0).uniform(0, 0.1, ROWS)) / rate) * unit


IN_DEGREES, IN_PERCENT = (
    QPOS * np.tile([*[joint] * 6, gripper], 2) for joint, gripper in ((180 / np.pi, 1), (1, 100))
)
# What the second episode changes, the files' attributes, the flag, and what must then hold of that episode.
CONTRADICTIONS = {
    "velocities": ({"observations/qvel": STEPS * 30}, {}, "--rate 30", lambda e: e.rate_hz == 30),
    "times": ({"timestamps": ticks(15, 1e3)}, {"fps": 30}, "--rate 15", lambda e: e.rate_hz == 15),
    "degrees": (
        {"observations/qpos": IN_DEGREES, "action": IN_DEGREES},
        {},
        "--units other",
        lambda e: np.allclose(e.qpos, IN_DEGREES),
    ),
    "percent": (
        {"observations/qpos": IN_PERCENT, "action": IN_PERCENT},
        {},
        "--gripper-range 0 100",
        lambda e: np.allclose(e.action, QPOS),
    ),
    "displacements": ({"action": STEPS}, {}, "--actions relative", lambda e: not e.absolute_actions),
    "speeds": ({"action": STEPS * 50}, {}, "--actions relative", lambda e: not e.absolute_actions),
    "two takes": ({"timestamps": np.tile(ticks(50)[:20], 2)}, {}, "--time none", lambda e: e.times is None),
}


@pytest.mark.parametrize("name", CONTRADICTIONS)
def test_evidence_in_any_episode_stops_the_work_until_its_flag_is_given(name, tmp_path, capsys):
    changes, attributes, flag, holds = CONTRADICTIONS[name]
    source, out = aloha(tmp_path / "in", {}, changes, **attributes), tmp_path / "out"
    for command in (
        ["data", "convert", source, out],
        ["data", "trim", source, "--out", out],
        ["data", "merge", source, "--out", out],
        ["replay", source, "--episode", 1, "--robot", "aloha/transfer_cube"],
        ["train", "bc", "--data", source, "--encoder", RESNET, "--steps", 1, "--out", out],
    ):
        message = refusal(capsys, *command)
        assert flag in message and "episode_1.hdf5" in message and not out.exists()
    assert call("data", "convert", source, out, *flag.split()) == 0
    assert holds(rs.open_dataset(out)[1])


def test_a_simulated_aloha_s_stiff_joints_do_not_contradict_its_rate(tmp_path):
    with rs.make_robot("aloha/screwdriver") as robot:  # whose velocities are the furthest from its rate
        steps = list(rs.run_episode(robot, robot.expert(), seed=2))
    arrays = {
        f"observations/{name}": [getattr(s.observation, name) for s in steps] for name in ("qpos", "qvel")
    }
    hdf5(tmp_path / "episode_0.hdf5", arrays | {"action": [step.action for step in steps]})
    assert not rs.open_dataset(tmp_path)[0].contradictions
    assert list(rs.open_dataset(tmp_path, mapping="agilex")[0].contradictions) == ["rate"]


def test_units_that_cannot_be_true_are_refused_even_if_they_are_given(tmp_path, capsys):
    degrees = aloha(tmp_path / "a", CONTRADICTIONS["degrees"][0])
    command = ["data", "convert", degrees, tmp_path / "out", "--units"]
    assert "--units degrees" in refusal(capsys, *command, "radians")
    assert "--units radians" in refusal(
        capsys, *command[:2], aloha(tmp_path / "b", {}), *command[3:], "degrees"
    )
    assert call(*command, "degrees") == 0
    np.testing.assert_allclose(rs.open_dataset(tmp_path / "out")[0].qpos, QPOS)


def test_targets_for_a_hand_are_not_taken_for_robomimic_s_displacements(tmp_path, capsys):
    demo = {"actions": np.c_[QPOS[:, :3] + 0.01, 3 - QPOS[:, 3:7]], "obs/robot0_eef_pos": QPOS[:, :3]}
    source = hdf5(tmp_path / "abs.hdf5", {f"data/demo_0/{key}": values for key, values in demo.items()})
    assert "--actions absolute" in refusal(capsys, "data", "convert", source, tmp_path / "out", "--rate", 20)


@pytest.mark.parametrize("spare", [0, 3, 6])
def test_six_targets_beside_seven_joints_are_absolute(spare, tmp_path):
    qpos = QPOS[:, :7] * [1, -2, 3, -1, 2, -3, 1]
    for name, action in ("targets", qpos + 0.02), ("steps", np.gradient(qpos, axis=0)):
        source = hdf5(tmp_path / f"{name}.h5", {"a": np.delete(action, spare, 1), "q": qpos})
        dataset = rs.open_dataset(source, mapping={"action": "a", "qpos": "q"}, rate=30)
        dataset.require_settled()
        assert dataset[0].absolute_actions == (name == "targets")


def test_each_episode_keeps_its_own_timing(tmp_path, capsys):
    source = aloha(tmp_path / "in", {"timestamps": ticks(30, 1e9)}, {"timestamps": ticks(15, 1e9)})
    assert "no one --rate" in refusal(capsys, "data", "convert", source, tmp_path / "out", "--rate", 30)
    (command,) = follow(refusal(capsys, "data", "merge", source, "--out", tmp_path / "out"))
    fast, slow = rs.open_dataset(command[3])
    assert (fast.rate_hz, slow.rate_hz) == (15, 15)
    np.testing.assert_allclose(fast.qpos, QPOS[::2])
    np.testing.assert_allclose([*fast.times, *slow.times], [*ticks(30)[::2], *ticks(15)])


@pytest.mark.parametrize(
    ("black", "white", "flags"),
    [(0, 1, ()), (0, 255, ()), (-1, 1, ("--pixel-range", -1, 1)), (0, 4, ("--pixel-range", 0, 4))],
)
def test_float_frames_keep_their_grey_if_a_pixel_overshoots(black, white, flags, tmp_path, capsys):
    frames = np.full((ROWS, 16, 16, 3), 0.45, "f4")
    frames[:, 0, :2] = np.array([-0.01, 1.002])[:, None]
    source = aloha(tmp_path / "in", {"observations/images/top": black + frames * (white - black)})
    command = ["data", "convert", source, tmp_path / "out", "--lossless"]
    assert not flags or "--pixel-range" in refusal(capsys, *command)
    assert call(*command, *flags) == 0
    assert rs.open_dataset(tmp_path / "out")[0].image("top", 5)[0, :3, 0].tolist() == [0, 255, 115]


def test_a_hot_pixel_does_not_turn_the_others_black(tmp_path, capsys):
    frames = np.full((ROWS, 16, 16, 3), 0.45, "f4")
    frames[:, 0, 0] = 200
    source = aloha(tmp_path / "in", {"observations/images/top": frames})
    assert "--pixel-range" in refusal(capsys, "data", "convert", source, tmp_path / "out")


def table(path, **arrays):
    hdf5(path, {"q": QPOS, "eye": np.full((ROWS, 16, 16, 3), 90, "u1"), "ends": [19, 20, ROWS]} | arrays)
    flags = ["--action", "q", "--qpos", "q", "--episode-ends", "ends", "--action-offset", 1, "--rate", 30]
    return ["data", "convert", path, path.with_name("out"), *flags]


def test_an_episode_with_no_row_left_is_named_and_the_others_are_whole(tmp_path, capsys):
    assert "--action-offset 1 leaves none" in refusal(capsys, *table(tmp_path / "all.h5"))
    first, second = rs.open_dataset(tmp_path / "out")
    assert np.array_equal(first.action, QPOS[1:19]) and np.array_equal(second.qpos, QPOS[20:-1])


@pytest.mark.parametrize(
    ("arrays", "words"),
    [
        ({"eye": np.zeros((ROWS - 1, 16, 16, 3), "u1")}, "/eye has 39 rows"),
        ({"ends": [18, ROWS - 1]}, "after 39 rows, and the arrays have 40"),
        ({"ends": [b"here"]}, "not an array of numbers"),
        ({"ends": np.arange(ROWS) // 10}, "after 3 rows"),
        ({"ends": [25, ROWS], "time": ticks(30) + 9 * (np.arange(ROWS) >= 20)}, "jumps by 9.03 s at row 20"),
    ],
)
def test_a_table_s_boundaries_must_fit_its_content(arrays, words, tmp_path, capsys):
    assert words in refusal(capsys, *table(tmp_path / "all.h5", **arrays))
    assert not (tmp_path / "out").exists()


def edit_episodes(folder, **columns):
    path = folder / "meta/episodes/chunk-000/file-000.parquet"
    columns = {name.replace("video_", "videos/observation.images.top/"): own for name, own in columns.items()}
    parquet.write_table(pa.table(parquet.read_table(path).to_pydict() | columns), path)


@pytest.mark.parametrize(
    ("starts", "words", "spared"),
    [
        ((0, 7, 0), "gives episodes 0 and 2 the same frames", [5]),
        ((0, 7, 20), "puts episode 2 at 0.666667 to", [7, 5]),
        ((3, 10, 15), "puts episode 2 at 0.5 to", None),
    ],
)
def test_a_merge_s_wrong_spans_are_blamed_on_its_table(starts, words, spared, tmp_path, capsys):
    source, ends = sources.lerobot(tmp_path / "in"), np.add(starts, sources.LENGTHS)
    edit_episodes(source, video_from_timestamp=np.divide(starts, 30), video_to_timestamp=ends / 30)
    message = refusal(capsys, "data", "convert", source, tmp_path / "out", *PLAIN)
    assert words in message and "table of episodes" in message and "damaged" not in message
    assert ((tmp_path / "out").exists() and list(map(len, rs.open_dataset(tmp_path / "out")))) == (
        spared or False
    )


@pytest.mark.parametrize(
    ("columns", "words"),
    [({"length": [7, 4, 6]}, "episode 1 4 rows"), ({"episode_index": [0, 0, 2]}, "0 twice")],
)
def test_the_table_s_lengths_and_numbers_must_be_the_data_s(columns, words, tmp_path, capsys):
    edit_episodes(source := sources.lerobot(tmp_path / "in"), **columns)
    assert words in refusal(capsys, "data", "convert", source, tmp_path / "out", *PLAIN)


@pytest.mark.parametrize("version", ["v2.1", "v3.0"])
def test_frames_stay_with_their_rows_under_a_wrong_fps_and_any_name_for_the_chunk(version, tmp_path):
    info = sources.lerobot(tmp_path, version) / "meta/info.json"
    info.write_text(
        json.dumps(json.loads(info.read_text().replace("episode_chunk", "chunk_index")) | {"fps": 15})
    )
    for number, episode in enumerate(rs.open_dataset(tmp_path, rate=30)):
        found = [episode.image("top", row) for row in range(sources.LENGTHS[number])]
        assert np.abs(np.subtract(found, sources.frames(number), dtype=int)).mean() < 4


@pytest.mark.parametrize("pattern", ["*.hdf5", "data/*/*.parquet", "meta/*/*/*.parquet", "videos/*/*/*.mp4"])
def test_a_git_lfs_pointer_is_not_called_damaged(pattern, tmp_path, capsys):
    source = write_folder(tmp_path, "act_sim", 2) if "hdf5" in pattern else sources.lerobot(tmp_path)
    for path in source.glob(pattern):
        path.write_text(
            f"version https://git-lfs.github.com/spec/v1\noid sha256:{'0' * 64}\nsize 368740832\n"
        )
    message = refusal(capsys, "data", "check", source)
    assert "`git lfs pull`" in message and "damaged" not in message


def test_the_command_that_copies_the_readable_episodes_reads_them_alike(tmp_path):
    source = aloha(tmp_path / "my `lab`", {"action": STEPS}, {"action": STEPS[1:]})
    (tmp_path / "lab.toml").write_text('task = "wipe"\nactions = "relative"')
    with pytest.raises(rs.RobotstackError) as error:
        rs.open_dataset(source, mapping=tmp_path / "lab.toml", rate=30)
    (command,) = printed_commands(str(error.value))
    assert call(*command) == 2  # since it names what it left out
    (episode,) = rs.open_dataset(command[3])
    assert (episode.rate_hz, episode.absolute_actions, episode.info.task) == (30, False, "wipe")


def test_aloha_s_compression_and_grippers_are_known_through_every_copy(tmp_path):
    source, theirs = write_folder(tmp_path / "a", "trossen", 1, cameras=["cam_high"]), Jpeg(50, "420", True)
    assert call("data", "convert", source, tmp_path / "b", "--keep-cameras", "top=cam_high") == 0
    assert call("data", "convert", tmp_path / "b", tmp_path / "c", "--to", "aloha", "--jpeg") == 0
    assert call("data", "convert", tmp_path / "c", tmp_path / "d", "--image-size", 24, 32) == 0
    episodes = [rs.open_dataset(tmp_path / name)[0] for name in "abcd"]
    assert [episode.compression(episode.cameras[0]) for episode in episodes] == [theirs] * 3 + [Jpeg()]
    assert {episode.signature.actions.gripper_action for episode in episodes} == {"horn"}
    image = cv2.blur(np.random.default_rng(0).integers(0, 256, (48, 64, 3), "u1"), (3, 3))
    recorded = cv2.imdecode(cv2.imencode(".jpg", image, [cv2.IMWRITE_JPEG_QUALITY, 50])[1], 1).astype(int)
    assert np.abs(as_stored(image, theirs) - recorded).mean() < 0.15 * np.abs(image - recorded).mean()


def test_an_export_of_a_rig_s_sparse_frames_says_how(tmp_path, capsys):
    source = write_dataset(tmp_path / "a", 1, every=4, rows=30)
    for to, rate in ("aloha", 12.5), ("lerobot", None):
        command = ["data", "convert", source, tmp_path / to, "--to", to]
        message = refusal(capsys, *command)
        if rate is None:  # no multiple of 4 rows below a second's divides 50 Hz
            assert "--frame-every" in message
            continue
        assert call(*command, *shlex.split(re.search(r"--resample \S+\d", message)[0])) == 0
        (episode,), (first,) = rs.open_dataset(tmp_path / to), rs.open_dataset(source)
        assert episode.rate_hz == rate and np.array_equal(episode.image("top", 3), first.image("top", 12))


@pytest.mark.parametrize("name", ["early", "next", "late"])
def test_real_teleoperation_contradicts_nothing(name):
    dataset = rs.open_dataset(shared(f"data/real/g1/{name}"), mapping={"units": "radians"})
    dataset.require_settled()
    assert dataset.rate_hz == 10 and dataset[0].absolute_actions
