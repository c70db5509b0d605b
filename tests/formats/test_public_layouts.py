"""Layouts that public projects write, each rebuilt from the facts in the file that its docstring names."""

import json

import numpy as np
import pytest

from tests.data.aloha_files import SIZE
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
)

SEEN = FRAMES[:ROWS]
IMAGE = ("image", [*SIZE, 3])
PLAIN = {"colours": "rgb", "units": "radians"}


@pytest.fixture
def source(tmp_path):
    return tmp_path / "source"


def test_depth_among_the_cameras(source, capsys):
    """MarkFzp/act-plus-plus, compress_data.py: JPEG rows, beside `<camera>_depth` left as it was."""
    streams = {"top": padded(encoded(SEEN)), "top_depth": np.ones((ROWS, *SIZE), np.uint16)}
    arrays = aloha(**{f"observations/images/{name}": rows for name, rows in streams.items()})
    hdf5(source / "episode_0.hdf5", arrays)
    (episode,), said = convert(source, capsys)
    assert_holds(episode, arrays["action"], motion(14), ["top"], 50)
    assert "top_depth" in said


def test_jpeg_of_unequal_lengths_in_true_colours(source, capsys):
    """A recorder for TinyVLA's layout: `recording_<letters>.hdf5`, with the task in `language_raw`."""
    frames = {"observations/images/top": ragged(encoded(SEEN[..., ::-1]))}
    arrays = aloha(**frames, language_raw=np.array([b"fold the shirt"]))
    hdf5(source / "recording_k3x9a.hdf5", arrays, {"/": {"compress": True}})
    (episode,), _ = convert(source, capsys, colours="rgb")
    assert_holds(episode, arrays["action"], motion(14), ["top"], 50)
    assert episode.info.task == "fold the shirt"


def test_timestamps_give_the_rate(source, capsys):
    """A ROS 2 fork of AgileX's recorder: `timestamps` in seconds, `language_raw` and `images_depth`."""
    extras = {"timestamps": 1.7e9 + np.arange(ROWS) * 0.0337, "language_raw": ["pour the tea"]}
    arrays = aloha(**extras, **{"observations/images_depth/top": np.ones((ROWS, *SIZE), np.uint16)})
    hdf5(source / "episode_0.hdf5", arrays)
    (episode,), said = convert(source, capsys)
    assert_holds(episode, arrays["action"], motion(14), ["top"], 30)
    assert episode.info.task == "pour the tea" and "images_depth" in said


def test_robomind(source, capsys):
    """wxinhua/act, all_robot_h5_info.md: a folder for each episode, and an array for each arm."""
    for number in 0, 1:
        joints = motion(14, number)
        arrays = {"observations/rgb_images/camera_front": ragged(encoded(SEEN))}
        arrays["observations/depth_images/camera_front"] = ragged(encoded(SEEN[..., 0].astype("u2"), ".png"))
        for side, arm in ("left", joints[:, :7]), ("right", joints[:, 7:]):
            arrays |= {f"puppet/joint_position_{side}": arm, f"master/joint_position_{side}": arm + 0.01}
            arrays[f"puppet/end_effector_{side}"] = motion(7, 9)
        hdf5(source / f"success_episodes/1017_16312{number}/data/trajectory.hdf5", arrays)
    (_, episode), _ = convert(source, capsys, colours="bgr", rate=30)
    assert_holds(episode, joints + 0.01, joints, ["camera_front"], 30)


def test_television(source, capsys):
    """OpenTeleVision/TeleVision, scripts/post_process.py: names with dots, and channels first."""
    arrays = {"qpos_action": motion(28, 1), "observation.state": motion(26), "ee_action": motion(26, 2)}
    arrays |= {f"observation.image.{eye}": SEEN.transpose(0, 3, 1, 2) for eye in ("left", "right")}
    hdf5(source / "processed_episode_0.hdf5", arrays | {"cmds": motion(198, 3)})
    (episode,), _ = convert(source, capsys, rate=60)
    assert_holds(episode, motion(28, 1), motion(26), ["left", "right"], 60)


def test_a_group_for_each_arm(source, capsys):
    """wjlee02/VLA, README.md: `qaction/robot_<n>` and `observations/qpos/robot_<n>`."""
    joints, arrays = motion(14), {"observations/images/sensor_1": SEEN}
    for name, arm in ("robot_1", joints[:, :7]), ("robot_2", joints[:, 7:]):
        arrays |= {f"observations/qpos/{name}": arm, f"qaction/{name}": arm + 0.01}
    hdf5(source / "episode_0.hdf5", arrays)
    (episode,), _ = convert(source, capsys, rate=10)
    assert_holds(episode, joints + 0.01, joints, ["sensor_1"], 10)


def test_isaac_lab(source, capsys):
    """isaac-sim/IsaacLab, hdf5_dataset_file_handler.py: robomimic's groups, with `states` a group too."""
    demo = {"actions": motion(7, 1), "obs/joint_pos": motion(9), "obs/table_cam": SEEN}
    demo |= {"states/articulation/robot/joint_position": motion(9, 2), "obs/actions": motion(7, 3)}
    settings = {"env_name": "Isaac-Stack-v0", "type": 2, "sim_args": {"dt": 0.01, "decimation": 5}}
    attributes = {"data": {"env_args": json.dumps(settings)}, "data/demo_0": {"success": False}}
    file = hdf5(
        source / "a.hdf5", {f"data/demo_0/{k}": v for k, v in demo.items()}, attributes, compression=4
    )
    (episode,), _ = convert(file, capsys)
    assert_holds(episode, motion(7, 1), motion(9), ["table_cam"], 20)
    assert episode.info.success is False


def test_maniskill(source, capsys):
    """ManiSkill's trajectory.h5: `traj_<n>` groups, with one more observation than actions."""
    demo = {"actions": motion(4, 1), "obs/agent/qpos": motion(9, rows=ROWS + 1)}
    demo["obs/sensor_data/base_camera/rgb"] = FRAMES
    file = hdf5(source / "trajectory.h5", {f"traj_0/{key}": values for key, values in demo.items()})
    (episode,), _ = convert(file, capsys, rate=20)
    assert_holds(episode, motion(4, 1), motion(9), ["base_camera"], 20)


def test_droid_s_names(source, capsys):
    """Physical-Intelligence/openpi, examples/droid/convert_droid_data_to_lerobot.py."""
    joints, cameras = motion(8), ["exterior_image_1_left", "wrist_image_left"]
    vectors = {"joint_position": joints[:, :7], "gripper_position": joints[:, 7], "actions": motion(8, 1)}
    (episode,), _ = convert(lerobot(source, vectors, dict.fromkeys(cameras, IMAGE)), capsys, **PLAIN)
    assert_holds(episode, motion(8, 1), joints, cameras, 15)


def test_channels_first_in_the_metadata(source, capsys):
    """Physical-Intelligence/openpi, examples/aloha_real/convert_aloha_data_to_lerobot.py."""
    joints = ("waist", "shoulder", "elbow", "forearm_roll", "wrist_angle", "wrist_rotate", "gripper")
    names = [[f"{side}_{joint}" for side in ("right", "left") for joint in joints]]
    vectors = {"observation.state": motion(14), "action": motion(14) + 0.01}
    lerobot(source, vectors, {"observation.images.cam_high": ("image", [3, *SIZE])}, names)
    (episode,), said = convert(source, capsys, **PLAIN)
    assert_holds(episode, motion(14) + 0.01, motion(14), ["cam_high"], 15)
    assert "right arm first" in said


def test_frames_as_plain_numbers(source, capsys):
    """huggingface/lerobot, issue 1449: MimicGen's frames, declared as uint8 and not as images."""
    vectors = {"observation.state": motion(9), "action": motion(7, 1)}
    (episode,), _ = convert(lerobot(source, vectors, {"obs.agentview": ("uint8", IMAGE[1])}), capsys, **PLAIN)
    assert_holds(episode, motion(7, 1), motion(9), ["agentview"], 15)


def test_a_state_in_parts(source, capsys):
    """AgiBot World in LeRobot's format: `actions.joint.position`, `actions.effector.position` and so on."""
    vectors = {}
    for prefix, values in ("observation.states", motion(16)), ("actions", motion(16) + 0.01):
        vectors |= {f"{prefix}.joint.position": values[:, :14], f"{prefix}.effector.position": values[:, 14:]}
        vectors[f"{prefix}.head.position"] = motion(2, 5)
    (episode,), said = convert(lerobot(source, vectors, {"observation.images.head": IMAGE}), capsys, **PLAIN)
    assert_holds(episode, motion(16) + 0.01, motion(16), ["head"], 15)
    assert "actions.head.position" in said


def test_degrees_beside_a_gripper_in_millimetres(source, capsys):
    """TrossenRobotics/trossen_arm, pull request 57: joints 0 to 5 are in degrees, and joint 6 is a length."""
    values, names = motion(7) * 100, [f"main_joint_{number}" for number in range(7)]
    lerobot(source, {"observation.state": values, "action": values}, {}, names)
    (episode,), _ = convert(source, capsys, units="degrees", keep_units=6)
    wanted = np.hstack([np.radians(values[:, :6]), values[:, 6:]])
    assert_holds(episode, wanted, wanted, [], 15)
