"""Reading any layout through a mapping, and saying what is left out and assumed."""

import json
import os
import pickle

import numpy as np
import pytest

import robotstack as rs
from tests.commands import call, contents, refusal
from tests.formats import sources
from tests.formats.layouts import (
    FRAMES,
    ROWS,
    aloha,
    assert_holds,
    convert,
    encoded,
    hdf5,
    lerobot,
    motion,
    padded,
    ragged,
    strings,
)
from tests.policies.tiny import RESNET

SEEN = FRAMES[:ROWS]
STORED = {"upright": SEEN, "upside-down": SEEN[:, ::-1], "mirrored": SEEN[:, :, ::-1]}
STORED["rotated"] = SEEN[:, ::-1, ::-1]
# Each takes frames, and stores them so that an ordinary decoder gives the same order of channels.
ENCODINGS = [
    lambda frames: frames,
    lambda frames: frames.transpose(0, 3, 1, 2),
    lambda frames: (frames / 255).astype("f4"),
    lambda frames: frames.astype("f8").transpose(0, 3, 1, 2),
    lambda frames: frames.astype("i4"),
    lambda frames: np.concatenate([frames, np.full_like(frames[..., :1], 255)], 3),
    *(
        lambda frames, pack=pack, suffix=suffix: pack(encoded(frames[..., ::-1], suffix))
        for pack in (padded, strings, ragged)
        for suffix in (".jpg", ".png")
    ),
]


@pytest.mark.parametrize("seed", range(3 * len(ENCODINGS)))
def test_any_names_nesting_types_and_encodings_read_back_equal(seed, tmp_path):
    random = np.random.default_rng(seed)

    def pick(choices):
        return list(choices)[random.integers(len(choices))]

    def name():
        words = ("".join(random.choice(list("abQR é_.-07"), 6)) + "k" for _ in range(random.integers(1, 4)))
        return "/".join(words)

    orientation, colours, units = pick(STORED), pick(["rgb", "bgr"]), pick(["radians", "degrees"])
    mapping = {"orientation": orientation, "colours": colours, "units": units, "keep_units": [0]}
    arrays, wanted = {}, {}
    for column in "action", "qpos":
        values = random.integers(-100, 100, (ROWS, random.integers(2, 12)))
        wanted[column] = (
            np.hstack([values[:, :1], np.radians(values[:, 1:])]) if units == "degrees" else values
        )
        parts = np.split(values, sorted(set(random.integers(1, values.shape[1], random.integers(3)))), 1)
        mapping[column] = [name() for _ in parts]
        for key, part in zip(mapping[column], parts, strict=True):
            arrays[key] = part.squeeze().astype(pick(["f2", "f4", ">f8", "i2", "i8"]))
    frames = STORED[orientation][..., :: -1 if colours == "bgr" else 1]
    arrays[camera := name()] = ENCODINGS[seed % len(ENCODINGS)](frames)
    group = pick(["", "data/demo_4/", "7/"])
    storage = pick([{}, {"compression": "gzip"}, {"chunks": True}])
    hdf5(tmp_path / "in/take.h5", {group + key: values for key, values in arrays.items()}, **storage)
    (episode,) = rs.open_dataset(tmp_path / "in", mapping=mapping | {"cameras": {"top": camera}}, rate=12)
    assert_holds(pickle.loads(pickle.dumps(episode)), wanted["action"], wanted["qpos"], ["top"], 12)


@pytest.fixture
def unknown(tmp_path):
    for number in 2, 10:
        arrays = {"robot/cmd": motion(8, number) + 0.01, "robot/joints": motion(8, number), "eye": SEEN}
        hdf5(
            tmp_path / f"my lab/take{number}.h5", arrays | {"robot/target_pose": motion(7), "imu": motion(6)}
        )
    return tmp_path / "my lab"


@pytest.mark.parametrize("command", ["check", "show", "convert", "train"])
def test_an_unknown_layout_is_shown_with_a_guess(command, unknown, tmp_path, capsys):
    words = {"convert": ["data", "convert", unknown, tmp_path / "out"]}
    words["train"] = ["train", "bc", "--data", unknown, "--encoder", RESNET, "--out", tmp_path / "out"]
    assert call(*words.get(command, ["data", command, unknown])) == 2
    said = capsys.readouterr().err
    assert "damaged" not in said and "uint8 (6, 48, 64, 3)" in said and "--action robot/target_pose" in said
    assert said.endswith("--action robot/cmd --qpos robot/joints --cameras eye --rate 30\n")
    assert not (tmp_path / "out").exists()


def test_the_suggested_command_reads_it_and_names_the_rest(unknown, capsys):
    before = contents(unknown)
    (_, episode), said = convert(unknown, capsys)
    assert_holds(episode, motion(8, 10) + 0.01, motion(8, 10), ["eye"], 30)
    assert "left out: imu, robot/target_pose." in said and contents(unknown) == before


def test_a_mapping_file_among_the_episodes_serves_every_command(unknown, tmp_path, capsys, monkeypatch):
    text = 'action = "/robot/cmd[:7]"\nqpos = ["robot/joints[0]", "imu"]\nrate = 25\n[cameras]\ntop = "eye"\n'
    (unknown / "mapping.toml").write_text(text)
    monkeypatch.setenv("HOME", str(tmp_path))
    qpos = np.hstack([motion(8, 2)[:, :1], motion(6)])
    assert_holds(rs.open_dataset("~/my lab")[0], motion(8, 2)[:, :7] + 0.01, qpos, ["top"], 25)
    assert call("data", "check", "~/my lab", "--rate", 10) == 0 and "10 Hz" in capsys.readouterr().out
    assert call("data", "show", "~/my lab", "--out", "~/page.html", "--episodes", 1) == 0
    assert "take10.h5" in (tmp_path / "page.html").read_text()
    assert (
        call("train", "bc", "--data", unknown, "--encoder", RESNET, "--steps", 2, "--out", tmp_path / "run")
        == 0
    )
    assert rs.load_policy(tmp_path / "run").info.rate_hz == 25
    (unknown / "mapping.toml").rename(tmp_path / "lab.toml")
    assert call("data", "convert", "~/my lab", "~/out", "--mapping", "~/lab.toml") == 0
    assert rs.open_dataset(tmp_path / "out").rate_hz == 25


@pytest.mark.parametrize(
    ("text", "words"),
    [
        ('acton = "a"', "Did you mean 'action'"),
        ('action = "robot/cmd"\ncameras = "eyes"', "no array 'eyes'"),
        ('action = "robot/cmd"\ncameras = "imu"', "not frames"),
        ('action = "robot/cmd[9]"', "no column"),
        ('action = "robot/cmd"\nrate = 0', "rate is 0"),
        ('preset = "aloah"', "Did you mean 'aloha'"),
        ('action = "robot/cmd"', "does not state its rate"),
    ],
)
def test_a_wrong_mapping_is_explained(text, words, unknown):
    (unknown / "mapping.toml").write_text(text)
    with pytest.raises(rs.RobotstackError, match=words):
        rs.open_dataset(unknown)


def test_one_table_with_the_rows_at_which_episodes_end(tmp_path, capsys):
    arrays = {"data/action": motion(2), "data/state": motion(5, 1), "meta/episode_ends": [2, ROWS]}
    first, second = convert(hdf5(tmp_path / "replay.h5", arrays), capsys)[0]
    assert np.array_equal(first.action, motion(2)[:2]) and np.array_equal(second.qpos, motion(5, 1)[2:])


@pytest.mark.parametrize(("convention", "stored"), [("opengl", "upside-down"), ("opencv", "upright")])
def test_libero(convention, stored, tmp_path):
    demo = {
        "actions": motion(7, 1),
        "obs/joint_states": motion(9)[:, :7],
        "obs/agentview_rgb": STORED[stored],
    }
    demo["obs/gripper_states"] = motion(9)[:, 7:]
    about = {"macros_image_convention": convention, "problem_info": '{"language_instruction": "open it"}'}
    hdf5(tmp_path / "open_it_demo.hdf5", {f"data/demo_0/{k}": v for k, v in demo.items()}, {"data": about})
    (episode,) = rs.open_dataset(tmp_path)
    assert_holds(episode, motion(7, 1), motion(9), ["agentview"], 20)
    assert episode.info.task == "open it"


def test_robotwin(tmp_path, capsys):
    joints = motion(14, rows=ROWS + 1)
    arrays = {"joint_action/vector": joints, "observation/head_camera/rgb": strings(encoded(FRAMES))}
    hdf5(tmp_path / "clean/data/episode0.hdf5", arrays)
    (tmp_path / "clean/instructions").mkdir()
    (tmp_path / "clean/instructions/episode0.json").write_text(json.dumps({"seen": ["stack", "pile"]}))
    assert call("data", "check", tmp_path / "clean") == 0
    (episode,), _ = convert(tmp_path / "clean", capsys, rate=15)
    assert_holds(episode, joints[1:], joints[:-1], ["head_camera"], 15)
    assert episode.info.task == "stack"


def test_openpi_s_names_open_in_place(tmp_path):
    pictures = dict.fromkeys(["image", "wrist_image"], ("image", [48, 64, 3]))
    (episode,) = rs.open_dataset(lerobot(tmp_path, {"state": motion(8), "actions": motion(7, 1)}, pictures))
    assert_holds(episode, motion(7, 1), motion(8), list(pictures), 15)
    assert episode.info.task == "wipe the table"


def test_videos_open_in_place_in_any_order(tmp_path):
    dataset = pickle.loads(pickle.dumps(rs.open_dataset(sources.lerobot(tmp_path))))
    for number, row in (2, 3), (0, 6), (2, 4), (1, 0), (2, 1):
        assert np.abs(dataset[number].image("top", row).astype(int) - sources.frames(number)[row]).mean() < 4


def test_mirrored_episodes_are_named_or_taken(tmp_path, capsys):
    for prefix in "", "mirror_":
        hdf5(tmp_path / f"in/{prefix}episode_0.hdf5", aloha(len(prefix)))
    (tmp_path / "in/episode_0_side.mp4").touch()
    assert len(rs.open_dataset(tmp_path / "in")) == 1
    said = capsys.readouterr().err
    assert "left out: mirror_episode_0.hdf5" in said and "episodes: episode_0_side.mp4" in said
    assert call("data", "convert", tmp_path / "in", tmp_path / "out", "--files", "*.hdf5") == 0
    assert np.array_equal(rs.open_dataset(tmp_path / "out")[1].qpos, motion(14, 7))


def test_assumptions_are_named_and_checked_against_the_data(tmp_path, capsys):
    qpos = motion(14) * 90
    arrays = {"action": qpos, "observations/qpos": qpos, "observations/qvel": np.gradient(qpos, axis=0) * 30}
    hdf5(tmp_path / "episode_0.hdf5", aloha(**arrays, **{"observations/effort": qpos * np.nan}))
    assert rs.open_dataset(tmp_path)[0].effort is None
    said = capsys.readouterr().err
    for words in (
        "taken as 50 Hz",
        "suggest 30 Hz",
        "too much for radians",
        "left arm first",
        "effort is left",
    ):
        assert words in said
    (episode,) = rs.open_dataset(tmp_path, mapping={"preset": "AgileX", "units": "degrees"})
    said = capsys.readouterr().err
    assert "suggest" not in said and "too much" not in said and "left_gripper, right_gripper" in said
    scale = np.tile([*[np.pi / 180] * 6, 1], 2)
    np.testing.assert_allclose(
        [episode.qpos, episode.qvel], [qpos * scale, arrays["observations/qvel"] * scale]
    )


def test_degrees_leave_a_base_s_speeds_alone(tmp_path):
    names, values = ["arm_shoulder_lift.pos", "arm_gripper.pos", "x.vel", "theta.vel"], motion(4) * 90
    lerobot(tmp_path, {"action": values, "observation.state": values}, {}, names)
    (episode,) = rs.open_dataset(tmp_path, mapping={"units": "degrees"})
    np.testing.assert_allclose(episode.action, values * [np.pi / 180, 1, 1, 1])


@pytest.mark.parametrize("to", ["robotstack", "lerobot", "aloha"])
def test_bad_episodes_do_not_block_the_others(to, tmp_path, capsys):
    source, frames = tmp_path / "in", padded(encoded(SEEN))
    for number in range(6):
        rows = frames.copy()
        rows[3, 200:] = 0 if number == 2 else rows[3, 200:]
        camera = "side" if number == 4 else "top"
        arrays = {"action": motion(14, number), "observations/qpos": motion(14, number)}
        hdf5(source / f"episode_{number}.hdf5", arrays | {f"observations/images/{camera}": rows})
    os.truncate(source / "episode_0.hdf5", 900)
    for _ in range(2):
        message = refusal(capsys, "data", "convert", source, tmp_path / "out", "--to", to)
        assert "3 of the 6" in message and "episode_0.hdf5 is damaged" in message
        assert "episode_2.hdf5" in message and "episode_4.hdf5" in message
    kept = [episode.qpos for episode in rs.open_dataset(tmp_path / "out")]
    assert np.array_equal(kept, [motion(14, number) for number in (1, 3, 5)])
    (source / "episode_4.hdf5").unlink()
    assert len(rs.open_dataset(source, skip_unreadable=True)) == 4


def test_options_that_would_be_ignored_are_refused(tmp_path, capsys):
    source = hdf5(tmp_path / "in/episode_0.hdf5", aloha()).parent
    command = ["data", "convert", source, tmp_path / "out"]
    assert "--to" in refusal(capsys, *command, "--preview", tmp_path / "a.png", "--to", "aloha")
    assert "--keep-units" in refusal(capsys, *command, "--keep-units", 3)
    assert "--seed" in refusal(capsys, "data", "render", source, tmp_path / "out", "--seed", 3)
    assert call(*command) == 0
    assert "settle their rate" in refusal(capsys, "data", "check", tmp_path / "out", "--rate", 30)
