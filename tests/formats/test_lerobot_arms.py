"""A recording from one of LeRobot's arms reaches that arm in the units that it was made in, or is refused."""

import dataclasses
import json

import numpy as np
import pytest
from pyarrow import parquet

import robotstack as rs
from robotstack.data.formats.units import counted_in
from robotstack.policies.info import PolicyInfo
from robotstack.policies.runs import find_checkpoint
from tests.commands import call, refusal
from tests.data.aloha_files import SIZE, write_folder
from tests.data.recordings import SPEC, write_dataset
from tests.formats import layouts, so_arms
from tests.formats.so_arms import JOINTS
from tests.policies.tiny import ACT_FLAGS

TICKS = so_arms.ticks(layouts.ROWS)
NAMES = [f"{joint}.pos" for joint in JOINTS]


def recording(folder, values, names=NAMES):
    camera = {"observation.images.front": ("image", [*SIZE, 3])}
    return layouts.lerobot(folder, {"action": values, "observation.state": values}, camera, names, 30)


def smoothed(units):
    """Its values have left the motors' ticks, and so no longer show their units."""
    return so_arms.readings(TICKS + np.random.default_rng(1).uniform(-0.4, 0.4, TICKS.shape), units)


def train(data, out):
    return "train", "act", "--data", data, *ACT_FLAGS, "--steps", 1, "--out", out


@pytest.mark.parametrize("kind", so_arms.FILES)
def test_a_recording_reaches_its_arm_and_returns_to_lerobot_as_it_was(kind, tmp_path):
    units, sides = ("degrees", ("left_", "right_")) if kind == "two arms" else (kind, ("",))
    values = np.tile(so_arms.readings(TICKS, units), len(sides))
    names = [side + name for side in sides for name in NAMES]
    source, ours, export = recording(tmp_path / "in", values, names), tmp_path / "ours", tmp_path / "export"
    if kind == "two arms":  # as in our own recordings, whose export has two columns of actions
        (source / "mapping.toml").write_text('applied_action = "observation.state"')
    assert call("data", "convert", source, ours, "--colours", "rgb") == 0
    assert call("data", "convert", ours, export, "--to", "lerobot") == 0
    arm, pose = so_arms.arm(kind)
    for folder in source, ours, export:
        (episode,) = rs.open_dataset(folder)
        np.testing.assert_allclose(episode.qpos, np.tile(so_arms.ours(TICKS, units), len(sides)), atol=1e-6)
        PolicyInfo.of_episode(episode).require_fit(arm.spec)
        arm.act(episode.action[-1])
        np.testing.assert_allclose([pose[name] for name in names], values[-1], atol=1e-4)
    table = parquet.read_table(export / "data/chunk-000/file-000.parquet")
    np.testing.assert_allclose(
        [table[key].to_pylist() for key in ("action", "observation.state")], [values] * 2, atol=1e-5
    )
    assert json.loads((export / "meta/info.json").read_text())["features"]["action"]["names"] == names


def test_only_a_motor_s_ticks_show_the_units():
    for seed in range(20):
        for units in "degrees", "normalised":
            assert counted_in(NAMES, so_arms.readings(so_arms.ticks(300, seed), units).astype(float)) == units
    ramp = np.linspace([0, -60, 60, 45, 0, 24], [10, -50, 50, 40, 10, 26], 30)
    for values in smoothed("degrees"), smoothed("degrees").round(1), ramp, 4 * ramp.round(), ramp[:1]:
        assert counted_in(NAMES, values.astype(np.float32).astype(float)) is None


def test_units_that_the_readings_contradict_are_refused(tmp_path, capsys):
    source = recording(tmp_path / "a", so_arms.readings(TICKS, "normalised"))
    flags = [tmp_path / "out", "--colours", "rgb", "--units"]
    assert "needs --units normalised" in refusal(capsys, "data", "convert", source, *flags, "degrees")
    source = recording(tmp_path / "b", 3 * smoothed("degrees"))
    assert "a normalised one cannot" in refusal(capsys, "data", "convert", source, *flags, "normalised")


def test_another_arm_s_gripper_needs_its_range(tmp_path, capsys):
    values = np.c_[smoothed("degrees")[:, :2], np.full(layouts.ROWS, -13)].astype(np.float32)
    source = recording(tmp_path / "in", values, ["joint_1.pos", "joint_2.pos", "gripper.pos"])
    command = ["data", "convert", source, tmp_path / "out", "--colours", "rgb", "--units", "degrees"]
    assert "--gripper-range" in refusal(capsys, *command)
    assert call(*command, "--gripper-range", -65, 0) == 0
    (episode,) = rs.open_dataset(tmp_path / "out")
    np.testing.assert_allclose(
        episode.action, np.c_[np.radians(values[:, :2]), [0.8] * layouts.ROWS], atol=1e-6
    )


@pytest.mark.parametrize("stated", [True, False], ids=["through LeRobot", "a plug-in"])
@pytest.mark.parametrize(("units", "other"), [("degrees", "normalised"), ("normalised", "degrees")])
def test_degrees_and_normalised_joints_never_meet(units, other, stated, tmp_path, capsys):
    folders = [recording(tmp_path / kind, so_arms.readings(TICKS, kind)) for kind in (units, other)]
    info = PolicyInfo.of_episode(rs.open_dataset(folders[0])[0])
    own, spec = (so_arms.arm(kind)[0].spec for kind in (units, other))
    if not stated:
        own, spec = (dataclasses.replace(each, device_units=None) for each in (own, spec))
    info.require_fit(own)
    with pytest.raises(rs.RobotstackError, match=r"policy's shoulder_pan is (an angle|a fraction)"):
        info.require_fit(spec)
    assert "shoulder_pan is a" in refusal(capsys, *train(folders[0], tmp_path / "run"), "--data", *folders)


def test_a_gripper_whose_range_the_file_has_narrowed_is_refused(tmp_path):
    (episode,) = rs.open_dataset(recording(tmp_path, so_arms.readings(TICKS, "degrees")))
    arm, _ = so_arms.arm(
        edit=lambda text: text.replace("ends = [0, 100], limits = [0, 100]", "limits = [0, 60]")
    )
    with pytest.raises(rs.RobotstackError, match=r"0 to 100, and the robot's is .* 0 to 60 .*`ends`"):
        PolicyInfo.of_episode(episode).require_fit(arm.spec)


def test_training_on_lerobot_s_folder_asks_for_the_units_and_holds_the_gripper_a_quarter_open(
    tmp_path, capsys
):
    source, run = recording(tmp_path / "in", smoothed("degrees")), tmp_path / "run"
    assert "--units" in refusal(capsys, *train(source, run))
    (source / "mapping.toml").write_text('units = "degrees"')
    assert call(*train(source, run)) == 0
    (arm, pose), policy = so_arms.arm(), rs.load_policy(run, device="cpu")
    policy.info.require_fit(arm.spec)
    arm.act(
        policy.predict(rs.Observation(so_arms.ours(TICKS, "degrees")[0], {"front": layouts.FRAMES[0]}))[0]
    )
    np.testing.assert_allclose(list(pose.values()), smoothed("degrees").mean(0), atol=5)


@pytest.mark.parametrize("joints", ["degrees", "radians"])
def test_numbers_that_were_only_renamed_are_refused_before_the_arm_moves(
    joints, tmp_path, capsys, use_plugins
):
    """With radians, this is what `data convert --units degrees --joint-names` once wrote."""
    values = smoothed("degrees") * ([np.pi / 180] * 5 + [1] if joints == "radians" else 1)
    source, run = recording(tmp_path / "in", values, list(JOINTS)), tmp_path / "run"
    assert joints == "radians" or "--units" in refusal(capsys, *train(source, run))
    (source / "mapping.toml").write_text('units = "other"')
    assert call(*train(source, run)) == 0
    stored = next(run.glob("checkpoints/*/policy.json"))
    assert not json.loads(stored.read_text())["info"]["action_span"]  # so that older runs are checked alike
    use_plugins()
    sent = []
    rs.register_robot("lab/so101", lambda: so_arms.arm(send_action=sent.append)[0])
    for command in ("deploy", run), ("replay", source):
        message = refusal(capsys, *command, "--robot", "lab/so101", "--yes")
        assert f"'s {'gripper' if joints == 'radians' else 'shoulder_pan'} ranges from" in message
        assert "--units" in message and not sent


def test_what_aloha_s_own_recorder_made_needs_grippers_that_follow_the_horn(tmp_path, capsys):
    old = write_folder(tmp_path / "old", "aloha1", 1, cameras=["top"])
    assert call(*train(old, tmp_path / "run")) == 0
    wide = dataclasses.replace(SPEC, action_low=(-4.0,) * 14, action_high=(4.0,) * 14)
    infos = find_checkpoint(tmp_path / "run").description.info, PolicyInfo.of_episode(rs.open_dataset(old)[0])
    for info in infos:
        info.require_fit(dataclasses.replace(wide, gripper_action="horn"))
        with pytest.raises(rs.RobotstackError, match="gripper_action is horn for"):
            info.require_fit(dataclasses.replace(wide, gripper_action="opening"))
    spec = dataclasses.replace(SPEC, gripper_action="opening")
    new = write_dataset(tmp_path / "new", 1, spec=spec, cameras=("top",))
    assert "Train on them apart" in refusal(capsys, *train(old, tmp_path / "mixed"), "--data", old, new)
    (old / "mapping.toml").write_text('gripper_action = "trossen"')
    assert rs.open_dataset(old).gripper_action == "trossen"
    assert rs.open_dataset(write_folder(tmp_path / "sim", "act_sim", 1)).gripper_action is None
