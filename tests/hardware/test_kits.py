"""What sets ALOHA 2 and Mobile ALOHA apart, and rig files from before they were told apart."""

import dataclasses
from pathlib import Path

import mujoco
import numpy as np
import pytest

import robotstack as rs
from robotstack.calibration.discovery import KITS
from robotstack.hardware.arm import ArmState
from robotstack.hardware.config import read_rig, write_rig
from robotstack.hardware.dynamixel import gravity
from robotstack.hardware.geometry import shape
from robotstack.hardware.gripper import Gripper
from robotstack.hardware.guard import Guard
from robotstack.hardware.virtual.scene import open_scene
from tests.commands import call
from tests.hardware.rigs import quick_rig

EXAMPLE = Path(__file__).parents[2] / "hardware/aloha2.toml"


@pytest.fixture(scope="module")
def rig(tmp_path_factory):
    with quick_rig(tmp_path_factory.mktemp("rig"), kit="aloha2", sides=("right",)) as rig:
        yield rig


def edited(folder, *changes):
    text = EXAMPLE.read_text()
    for old, new in changes:
        assert old in text
        text = text.replace(old, new, 1)
    (folder / "rig.toml").write_text(text)
    return folder / "rig.toml"


def with_leader(rig, folder, **changes):
    config = read_rig(rig.path)
    arms = config.arms | {"leader_right": dataclasses.replace(config.arms["leader_right"], **changes)}
    write_rig(folder / "rig.toml", dataclasses.replace(config, arms=arms, cameras={}))
    return folder / "rig.toml"


def newcomers_path(rig, folder, kit, **faster):
    """From `rig init` to a recording and back to rest, at the clearance that `rig init` writes."""
    file = folder / "mine.toml"
    assert call("rig", "init", "--kit", kit, "--like", rig.path, "--out", file) == 0
    config = read_rig(file)
    assert (config.limits.speed, config.limits.slow_speed, config.limits.table_clearance) == (0.5, 0.3, 0.05)
    write_rig(file, dataclasses.replace(config, limits=dataclasses.replace(config.limits, **faster)))
    assert call("rig", "calibrate", "--robot", file) == 0
    assert call("record", "--robot", file, "--episodes", 1, "--out", folder / "data", "--yes") == 0
    (episode,) = rs.open_dataset(folder / "data")
    assert np.abs(episode.qpos - episode.applied_action).max() < 0.2
    assert call("rig", "park", "--robot", file, "--yes") == 0
    for arm in rig.ask("report", goals=True).values():
        assert not any(arm["torque"]) and max(arm["fall"][:6]) < 0.25 and arm["angles"][1] < -1.75
        assert max(arm["speed"]) < 1.15 * faster.get("speed", 0.5)
        assert not any(refused for _, refused, *_ in arm["goals"])
    return file


def test_an_aloha_2_goes_from_its_cradle_to_a_recording_and_back(rig, tmp_path):
    assert rig.ask("report")["follower_right"]["angles"][1] < -2  # beyond the firmware's limit
    file = newcomers_path(rig, tmp_path, "aloha2", speed=3.0, slow_speed=2.4)
    assert read_rig(file).calibration.grippers["follower_right"].open == pytest.approx(1.6214, abs=0.002)


@pytest.mark.slow
@pytest.mark.parametrize("kit", ["aloha1", "aloha2"])
def test_both_pairs_of_each_kit_work_under_the_limits_of_a_first_run(tmp_path, capsys, kit):
    with quick_rig(tmp_path, kit=kit) as rig:
        file = newcomers_path(rig, tmp_path, kit)
        assert call("rig", "check", "--robot", file) == 0 and "is ready" in capsys.readouterr().out
        assert call("teleop", "--robot", file, "--steps", 100, "--yes") == 0  # out of the rest pose again
        assert call("rig", "park", "--robot", file, "--yes") == 0


@pytest.mark.parametrize("kit", ["aloha1", "aloha2"])
def test_a_cautious_guard_lets_the_arms_fold_and_keeps_them_5_cm_up_anywhere_else(kit):
    config = read_rig(EXAMPLE.with_stem(kit))
    guard, arm = Guard(config), config.arms["follower_left"]

    def lowest_after(joints):
        target = np.tile([*joints, guard.high[0, 6]], (2, 1))
        for _ in range(250):
            guard.step(target, ArmState(guard.goal, np.ones((2, 7)), np.zeros((2, 7))), 0.02)
        pose = guard.goal[:1, :6]
        return shape(pose, np.array([0.058]), arm.base, arm.yaw, arm.hardware.wrist_camera).lowest[0]

    guard.start(np.tile([*config.start, guard.high[0, 6]], (2, 1)))
    assert lowest_after(arm.rest_pose) < 0.045 and guard.goal[0, :6] == pytest.approx(arm.rest_pose)
    assert lowest_after(config.start) > 0.1 and guard.goal[0, :6] == pytest.approx(config.start)
    assert lowest_after((0, -1.85, 1.55, 0, -0.3, 0)) == pytest.approx(
        0.05, abs=0.002
    )  # the hand is not folded
    assert lowest_after((1.5, 0.6, 0.6, 0, 0.4, 0)) == pytest.approx(0.05, abs=0.002)


def mujoco_gravity_torques(joints):
    spec = mujoco.MjSpec()
    body = spec.worldbody
    for offset, axis, mass, centre in zip(
        gravity.OFFSETS, np.eye(3)[[2, 1, 1, 0, 1, 0]], gravity.MASSES, gravity.CENTRES, strict=True
    ):
        body = body.add_body(pos=offset, mass=mass, ipos=centre, inertia=[1e-4] * 3, explicitinertial=True)
        body.add_joint(axis=axis)
    model = spec.compile()
    data = mujoco.MjData(model)
    data.qpos = joints
    mujoco.mj_forward(model, data)
    return data.qfrc_bias


def test_the_gravity_model_agrees_with_mujocos_inverse_dynamics():
    for joints in np.random.default_rng(0).uniform(-2, 2, (10, 6)):
        np.testing.assert_allclose(gravity.gravity_torques(joints), mujoco_gravity_torques(joints), atol=1e-9)


@pytest.mark.parametrize("share", [0, 0.8])
def test_a_released_leader_carries_its_weight_only_if_asked_and_holds_again_at_the_end(rig, tmp_path, share):
    with rs.make_robot(with_leader(rig, tmp_path, gravity_compensation=share)) as robot:
        leaders = robot.leaders()
        leaders.move_to([0, -0.4, 0.6, 0.5, -0.5, 0, 0.5])
        leaders.release("joints")
        leaders.read()
        leader = rig.ask("report", clear=True)["leader_right"]
    # Trossen's mA for a N m, by its constants and current unit. "current" is the sum of a joint's motors.
    torques = np.array(leader["current"][:6]) / (2 / 1.793 / 0.00269)
    np.testing.assert_allclose(torques, share * mujoco_gravity_torques(leader["angles"][:6]), atol=0.02)
    leader = rig.ask("report")["leader_right"]
    assert all(leader["torque"]) and not any(leader["current"]) and max(leader["drift"]) < 0.01


def test_mobile_alohas_leaders_park_by_way_of_their_side(rig, tmp_path):
    mobile = KITS["mobile"].arm("leader", "right", "")
    file = with_leader(rig, tmp_path, rest=mobile.rest, rest_via=mobile.rest_via)
    rig.ask("report", clear=True)
    assert call("rig", "park", "--robot", file, "--yes") == 0
    leader = rig.ask("report", goals=True)["leader_right"]
    np.testing.assert_allclose(leader["angles"][:6], (0, 0.66, -0.27, 0, 1.1, 0), atol=0.01)
    assert np.nanmax(np.array(leader["goals"])[:, 2]) == pytest.approx(0.61, abs=0.01)


def test_the_guard_knows_the_wrist_camera_and_the_raised_base():
    arm, lowered = read_rig(EXAMPLE).arms["follower_left"], 0
    with open_scene((), kit="aloha2") as scene:
        camera = scene.data.geom("vx300s_left/d405")
        for joints in np.random.default_rng(0).uniform(arm.hardware.low, arm.hardware.high, (200, 6)):
            scene.data.qpos[:6] = joints
            mujoco.mj_kinematics(scene.model, scene.data)
            bottom = camera.xpos[2] - np.abs(camera.xmat[6:]) @ scene.model.geom(camera.id).size
            known, unknown = (
                shape(joints[None], np.array([0.03]), arm.base, arm.yaw, wrist_camera).lowest[0]
                for wrist_camera in (arm.hardware.wrist_camera, False)
            )
            assert min(bottom, unknown) - 0.02 < known <= bottom
            if bottom < unknown:
                lowered += 1
    assert lowered > 5


@pytest.mark.parametrize(("meaning", "span"), [("opening", (0, 1)), ("trossen", (-0.08, 1.33))])
def test_the_grippers_qpos_spans_what_its_data_did_and_a_finger_travels_35_mm(tmp_path, meaning, span):
    gripper = Gripper("follower_left", read_rig(edited(tmp_path, ('"opening"', f'"{meaning}"'))))
    closed, opened = gripper.angle(0), gripper.angle(1)
    assert (gripper.opening(closed), gripper.opening(opened)) == pytest.approx(span, abs=0.005)
    assert gripper.slide(opened) - gripper.slide(closed) == pytest.approx(0.035, abs=2e-4)


def test_a_file_of_the_first_release_loads_and_its_gripper_current_is_capped(tmp_path, capsys):
    narrowed = "joints.left_shoulder = [-1.8, 1]\njoints.left_wrist_angle = [-1.57, 1]\n#"
    rig = read_rig(edited(tmp_path, ("= 538", "= 1500"), ("# joints.", narrowed)))
    assert rig.limits.gripper_current == 900 and "900 is used" in capsys.readouterr().err


@pytest.mark.parametrize(
    ("old", "new", "message"),
    [
        ("yaw = 0.0", "gravity_compensation = 1", "needs an aloha_wx250s leader"),
        ("gravity_compensation = 0.0", "gravity_compensation = 2", "from 0 to 1"),
        ("exposure_ms = 16.0", "exposure_ms = 16000", "at most a frame"),
        ("white_balance = 4600", "focus = 5", "only a webcam's"),
    ],
)
def test_a_setting_that_cannot_be_honoured_is_refused(tmp_path, old, new, message):
    with pytest.raises(rs.RobotstackError, match=message):
        read_rig(edited(tmp_path, (old, new)))
