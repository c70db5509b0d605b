"""What every simulated task promises."""

import mujoco
import numpy as np
import pytest
from numpy.testing import assert_equal

from robotstack.core.errors import RobotstackError
from robotstack.core.process import Child
from robotstack.sim.catalogue import all_tasks
from robotstack.testing.robot import RobotContract
from tests.marks import cases
from tests.sim.traces import frame, global_state, open_small, random_actions, serve_traces, trace

SEED = 7
# The default run takes, from each suite, the tasks whose resets keep the most state.
SAMPLED = {
    *("aloha/transfer_cube", "aloha/insertion", "aloha/screwdriver", "kitchen/ldoor_open"),
    *("metaworld/bin-picking", "metaworld/lever-pull", "metaworld/assembly", "metaworld/basketball"),
    *("robosuite/panda_lift", "robosuite/jaco_door"),
    *("dmc/cartpole_swingup", "dmc/finger_turn_hard", "dmc/quadruped_escape"),
}
SHIFTED = {"aloha/transfer_cube", "metaworld/hammer"}


@pytest.fixture(scope="module")
def other_process():
    with Child("fresh", serve_traces) as child:
        yield child


@pytest.fixture(scope="class", params=cases(all_tasks(), SAMPLED))
def robot(request):
    with open_small(request.param) as robot:
        yield robot


@pytest.fixture(scope="class")
def episode(robot):
    """Some actions from a seed's start, and the same actions again from where they led."""
    robot.reset(SEED)
    actions = random_actions(robot, 3)
    seeded = trace(robot, actions)
    return actions, seeded, {"first_frame": seeded["frame"], **trace(robot, actions)}


@pytest.fixture(scope="class")
def elsewhere(robot, episode, other_process):
    actions, seeded, _ = episode
    other_process.send((robot.spec.name, seeded["snapshot"][-1], SEED, actions))
    return other_process.receive()


class TestEveryTask(RobotContract):
    def test_spec_matches_the_catalogue(self, robot):
        task = all_tasks()[robot.spec.name]
        assert robot.spec.simulated and robot.spec.protocol == task.protocols[0]
        if task.has_expert:
            robot.reset(SEED)
            before = robot.save()
            expert = robot.expert()
            expert.reset()
            assert expert.act(robot.observe(), 0).shape == (len(robot.spec.action_names),)
            assert_equal(robot.save(), before)
        else:
            with pytest.raises(RobotstackError, match="no scripted expert"):
                robot.expert()

    def test_a_seed_is_the_same_episode_in_a_fresh_process(self, episode, elsewhere):
        assert_equal(elsewhere["seeded"], episode[1])

    def test_a_snapshot_restores_exactly_in_a_fresh_process(self, episode, elsewhere):
        assert_equal(elsewhere["restored"], episode[2])

    def test_another_seed_differs_and_a_snapshot_leads_back(self, robot, episode):
        actions, seeded, continued = episode
        robot.reset(SEED + 1)
        assert not np.array_equal(robot.observe().state, seeded["state"][0])
        robot.act(actions[-1])
        robot.restore(seeded["snapshot"][-1])
        assert_equal({"first_frame": frame(robot), **trace(robot, actions)}, continued)
        robot.restore(seeded["snapshot"][0])
        assert_equal(trace(robot, actions), seeded)

    def test_vectors_are_finite_and_keep_their_length(self, episode):
        for name in ("qpos", "state", "snapshot"):
            assert np.isfinite(np.stack(episode[1][name] + episode[2][name])).all()

    def test_observations_are_copies(self, robot, episode):
        robot.restore(episode[1]["snapshot"][1])
        seen = robot.observe()
        for vector in (seen.qpos, seen.state, seen.snapshot):
            vector[:] = np.nan
        assert_equal(robot.observe().state, episode[1]["state"][1])
        assert_equal(robot.observe().qpos, episode[1]["qpos"][1])

    def test_refuses_a_snapshot_of_another_length(self, robot, episode):
        with pytest.raises(RobotstackError, match="snapshot"):
            robot.restore(episode[1]["snapshot"][0][:-1])

    def test_a_higher_landmark_is_higher_in_the_image(self, robot, monkeypatch):
        def with_landmarks(model, data, option, perturbation, camera, categories, scene):
            update(model, data, option, perturbation, camera, categories, scene)
            eye, distance = data.cam_xpos[camera.fixedcamid], 3 * scene.camera[0].frustum_near
            forward = -data.cam_xmat[camera.fixedcamid][2::3]
            up = np.eye(3)[1 if abs(forward[2]) > 0.99 else 2]  # from straight above, the far side is up
            reach = distance * min(1, model.cam_fovy[camera.fixedcamid] / 45)  # some lenses are long
            for side, colour in (1, (1, 0, 1, 1)), (-1, (0, 1, 0, 1)):
                place, ball = eye + distance * forward + side * 0.15 * reach * up, scene.geoms[scene.ngeom]
                size = np.full(3, 0.06 * reach)
                mujoco.mjv_initGeom(
                    ball, mujoco.mjtGeom.mjGEOM_SPHERE, size, place, np.eye(3).ravel(), colour
                )
                ball.emission = 1
                scene.ngeom += 1

        robot.reset(SEED)
        update = mujoco.mjv_updateScene
        monkeypatch.setattr(mujoco, "mjv_updateScene", with_landmarks)
        for camera in {
            robot.spec.default_cameras[0],
            *(set(robot.spec.cameras) & {"left_cap2", "right_cap2"}),
        }:
            red, green, blue = frame(robot, camera).transpose(2, 0, 1) > 240
            high, low = (
                np.argwhere(found)[:, 0].mean() for found in (red & blue & ~green, green & ~red & ~blue)
            )
            assert high < low, camera

    def test_leaves_global_state_alone(self, robot, elsewhere):
        assert elsewhere["changed"] == []
        before = global_state()
        robot.reset()
        assert global_state() == before


@pytest.mark.parametrize("name", cases([name for name, task in all_tasks().items() if task.shifts], SHIFTED))
def test_every_shift_changes_the_image_and_not_the_physics(name):
    protocol = "burns" if "burns" in all_tasks()[name].protocols else None
    with open_small(name, protocol=protocol) as robot:
        robot.reset(SEED)
        actions = random_actions(robot, 3)
        plain = trace(robot, actions)
        burns_s = {
            camera: frame(robot, camera) for camera in {"left_cap2", "right_cap2"} & {*robot.spec.cameras}
        }
    frames = [plain.pop("frame")]
    for shift_name, shift in all_tasks()[name].shifts.items():
        with open_small(name, protocol=protocol, shifts=shift_name) as robot:
            robot.reset(SEED)
            shifted = trace(robot, actions)
            frames.append(shifted.pop("frame"))
            assert not any(np.array_equal(frames[-1], other) for other in frames[:-1]), shift_name
            for camera, image in burns_s.items():
                assert not np.array_equal(frame(robot, camera), image), (shift_name, camera)
            if shift.kind == "distractor":  # these collide, so only the start is promised
                np.testing.assert_allclose(shifted["state"][0], plain["state"][0], atol=1e-6)
            else:
                assert_equal(shifted, plain, shift_name)
                robot.restore(plain["snapshot"][-1])
                assert_equal(frame(robot), frames[-1], shift_name)
