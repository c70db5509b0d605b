"""openpi's servers on a real ALOHA: the grippers' numbers, and the start pose."""

import dataclasses
import tomllib
from contextlib import closing
from pathlib import Path

import numpy as np
import pytest

import robotstack as rs
from robotstack.core.robot import Calibration, GripperRange
from robotstack.hardware.config import read_rig
from robotstack.hardware.gripper import Gripper
from robotstack.hardware.models import START_POSE
from robotstack.runtime import commands
from robotstack.serving.client import RemotePolicy, find_server
from tests.data.recordings import SPEC
from tests.hardware.rigs import quick_rig
from tests.serving.servers import scripted_server

REAL = dataclasses.replace(SPEC, simulated=False, cameras={"top": (48, 64)}, default_cameras=("top",))
FRAMES = {"top": np.zeros((48, 64, 3), np.uint8)}
PI0_POSE = [0, -1.5, 1.5, 0, 0, 0]
PI0_CLOSED, PI0_OPEN = 0.5476, 1.6296  # radians of the horn in pi0's data


def angle_in(state):
    """What openpi's server makes of a gripper's state: the cosine rule, in the first ALOHA's linkage."""
    finger = np.interp(state, [-1, 2], [0.01844 - 0.03956, 0.058 + 0.03956])
    return np.pi / 2 - np.arccos((0.022**2 + finger**2 - 0.036**2) / (2 * 0.022 * finger))


def chunk_for(angles):
    """What openpi's server sends to hold the start pose with the horns at each of these angles."""
    return np.array([[*PI0_POSE, (angle + 0.6213) / (1.491 + 0.6213)] * 2 for angle in angles])


def rig_with(kit, meaning, right=None):
    """A spec and its grippers. `right` replaces the right follower's calibration."""
    rig = read_rig(Path(__file__).parents[2] / f"hardware/{kit}.toml")
    ranges = rig.calibration.grippers | ({"follower_right": GripperRange(*right)} if right else {})
    rig = dataclasses.replace(rig, gripper_action=meaning, calibration=Calibration(ranges))
    spec = dataclasses.replace(REAL, calibration=rig.calibration, gripper_action=meaning)
    return spec, [Gripper(name, rig) for name in rig.named("follower")]


def exchange(spec, grippers, qpos, chunk, options=""):
    """The state that the server got, and the actions that the robot would."""
    states = []
    with (
        scripted_server(lambda request: states.append(request["state"]) or {"actions": chunk}) as address,
        closing(RemotePolicy(find_server(address + options).on(spec, None, grippers))) as remote,
    ):
        actions = remote.predict(rs.Observation(qpos, FRAMES))
    return states[0], actions


@pytest.mark.parametrize(
    ("kit", "meaning"),
    [(kit, meaning) for kit in ("aloha1", "aloha2") for meaning in ("opening", "horn")]
    + [("aloha2", "trossen")],
)
def test_the_model_and_the_rig_mean_the_same_angles_of_the_horns(kit, meaning):
    spec, grippers = rig_with(kit, meaning, right=(0.7, 1.3))
    qpos, asked = np.linspace(-1, 1, 14), np.array([-4, PI0_CLOSED, 0.9, 1.25, PI0_OPEN, 4])
    qpos[6::7] = grippers[0].opening(0.65), grippers[1].opening(1.2)
    state, actions = exchange(spec, grippers, qpos, chunk_for(asked))
    np.testing.assert_allclose(angle_in(state[6::7]), [0.65, 1.2])
    np.testing.assert_array_equal(np.delete(state, [6, 13]), np.delete(qpos, [6, 13]))
    np.testing.assert_array_equal(np.delete(actions, [6, 13], 1), [PI0_POSE * 2] * len(asked))
    for gripper, column in zip(grippers, actions.T[6::7], strict=True):
        widest = min(gripper.range.open, np.pi / 2) if meaning == "opening" else gripper.range.open
        reached = [gripper.angle(action) for action in column]
        np.testing.assert_allclose(reached, asked.clip(gripper.range.closed, widest), atol=1e-6)
        assert (column[0], column[-1]) == pytest.approx((0, 1))


def test_pi0_closes_an_aloha_2_and_sees_it_closed():
    state, actions = exchange(*rig_with("aloha2", "horn"), np.zeros(14), chunk_for([PI0_CLOSED]))
    assert not actions[0, 6::7].any()
    seen = (angle_in(state[6::7]) - PI0_CLOSED) / (PI0_OPEN - PI0_CLOSED)
    assert seen == pytest.approx([0.067, 0.067], abs=1e-3)


@pytest.mark.parametrize("meaning", ["opening", "horn", "trossen"])
def test_a_model_of_the_rigs_own_data_gets_and_gives_the_rigs_own_numbers(meaning):
    qpos, chunk = np.linspace(-1, 1, 14), chunk_for([0.2, 3])
    np.testing.assert_equal(
        exchange(*rig_with("aloha2", meaning), qpos, chunk, "?grippers=raw"), (qpos, chunk)
    )


def test_a_calibrated_rig_is_never_passed_through_unasked():
    spec, _ = rig_with("aloha2", "horn")
    with scripted_server(None) as address:
        with pytest.raises(rs.RobotstackError, match="grippers=raw"):
            find_server(address).on(spec)
        with pytest.raises(rs.RobotstackError, match="Did you mean 'raw'"):
            find_server(f"{address}?grippers=row")


@pytest.mark.parametrize(
    "start",
    [[*START_POSE, 1] * 2, [*PI0_POSE, 0] * 2, [*PI0_POSE, 1, 0, -1.5, 1.5, 0, 0, 0.1, 1], None],
    ids=["pose", "closed", "one wrist", "none"],
)
def test_another_start_is_refused_with_the_lines_that_mend_it(start):
    with scripted_server(None, {"reset_pose": PI0_POSE}) as address:
        server = find_server(address)
    with pytest.raises(rs.RobotstackError, match="starts from another pose") as raised:
        server.on(REAL, start)
    lines = tomllib.loads(str(raised.value).partition("\n")[2])
    assert lines == {"start": PI0_POSE, "start_gripper": 1}
    assert server.on(REAL, [*lines["start"], lines["start_gripper"]] * 2).cameras
    assert server.on(dataclasses.replace(REAL, simulated=True), start).cameras


def test_the_grippers_may_start_closed_where_the_data_may_have(capsys):
    with scripted_server(None) as address:
        find_server(address).on(REAL, [*START_POSE, 0] * 2)
    assert "start_gripper = 1.0" in capsys.readouterr().err
    with scripted_server(None, {"reset_pose": np.float32(PI0_POSE)}) as address:
        tuned = find_server(f"{address}?grippers=raw")
    tuned.on(REAL, [*PI0_POSE, 0] * 2)
    assert "warning" not in capsys.readouterr().err
    with pytest.raises(rs.RobotstackError, match=r"start = \[0.0, -1.5, 1.5, 0.0, 0.0, 0.0\]$"):
        tuned.on(REAL, [*START_POSE, 0] * 2)


@pytest.mark.parametrize("pose", ["home", 3, [0, 1], [np.nan] * 6, {"left": PI0_POSE}, [PI0_POSE] * 6])
def test_a_start_pose_that_cannot_be_compared_is_refused(pose):
    with scripted_server(None, {"reset_pose": pose}) as address:
        server = find_server(address)
    with pytest.raises(rs.RobotstackError, match="not an arm's six angles"):
        server.on(REAL, [*PI0_POSE, 1] * 2)


@pytest.mark.slow
def test_pi0_is_deployed_on_a_virtual_aloha_2_once_its_rig_file_has_the_start(tmp_path):
    states = []

    def close(request):
        states.append(request["state"])
        return {"actions": chunk_for([PI0_CLOSED] * 50)}

    with (
        quick_rig(tmp_path, kit="aloha2", leaders=False) as rig,
        scripted_server(close, {"reset_pose": PI0_POSE}) as address,
    ):
        with pytest.raises(rs.RobotstackError, match="starts from another pose") as raised:
            commands.deploy(address, rig.path, yes=True)
        assert not any(any(arm["torque"]) for arm in rig.ask("report").values())
        kept = [line for line in rig.path.read_text().splitlines() if not line.startswith("start")]
        rig.path.write_text("\n".join([*str(raised.value).splitlines()[1:], *kept]))
        commands.deploy(address, rig.path, steps=150, yes=True)
        horns = [arm["angles"][6] for arm in rig.ask("report").values()]
    assert horns == pytest.approx([0.6197] * 2, abs=0.02)
    assert angle_in(states[-1][6::7]) == pytest.approx(horns, abs=0.02)
