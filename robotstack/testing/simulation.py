"""This module checks what every simulated task promises. List yours in ROBOTSTACK_PLUGINS, and write:

class TestMyTask(SimulationContract):
    task_name = "lab/lift_cube"
"""

import logging
import os
import pickle
import random
from collections.abc import Iterator
from multiprocessing.connection import Connection
from typing import Any, ClassVar, cast

import mujoco
import numpy as np
import pytest
from numpy.testing import assert_equal

from robotstack.core.messages import RobotstackError
from robotstack.core.process import Child
from robotstack.robots import make_robot
from robotstack.sim.catalogue import available_shifts, find_task
from robotstack.sim.robot import SimRobot
from robotstack.testing.robot import RobotContract

SMALL = (48, 64)
Trace = dict[str, Any]

SEED = 7
Episode = tuple[np.ndarray, Trace, Trace]


def open_small(name: str, **options: Any) -> SimRobot:
    return cast(SimRobot, make_robot(name, image_size=SMALL, state=True, **options))


def random_actions(robot: SimRobot, count: int) -> np.ndarray:
    """Return actions within bounds, and near the present pose where an action is a target."""
    spec, generator = robot.spec, np.random.default_rng(0)
    if spec.absolute_actions:
        return robot.observe().qpos + generator.uniform(-0.2, 0.2, (count, len(spec.action_names)))
    return generator.uniform(spec.action_low, spec.action_high, (count, len(spec.action_names)))


def frame(robot: SimRobot, camera: str | None = None) -> np.ndarray:
    camera = camera or robot.spec.default_cameras[0]
    return robot.observe([camera]).images[camera]


def trace(robot: SimRobot, actions: np.ndarray) -> Trace:
    """Return all that can be seen of the robot now and after each action, with the last frame."""
    seen, steps = [robot.observe()], []
    for action in actions:
        steps.append(robot.act(action))
        seen.append(robot.observe())
    series = {name: [getattr(each, name) for each in seen] for name in ("qpos", "state", "snapshot", "time")}
    scores = [(step.reward, step.success, step.strict_success) for step in steps]
    return {**series, "scores": scores, "frame": frame(robot)}


def global_state() -> dict[str, Any]:
    """Return what a library has no business changing."""
    return {
        "numpy": pickle.dumps(np.random.get_state()),  # noqa: NPY002
        "random": random.getstate(),
        "MUJOCO_GL": os.environ.get("MUJOCO_GL"),
        "logging": (logging.root.level, repr(logging.root.handlers)),
    }


def serve_traces(connection: Connection) -> None:
    """For each request, have a new robot restore a snapshot and then play a seed. It runs as a child."""
    while True:
        name, snapshot, seed, actions = connection.recv()
        before = global_state()
        with open_small(name) as robot:
            robot.restore(snapshot)
            restored = {"first_frame": frame(robot), **trace(robot, actions)}
            robot.reset(seed)
            seeded = trace(robot, actions)
        changed = [key for key, value in global_state().items() if value != before[key]]
        connection.send({"restored": restored, "seeded": seeded, "changed": changed})


def check_shifts(task: str, protocol: str | None = None, cameras: tuple[str, ...] = ()) -> None:
    """Each shift shows in the default camera, and the task's own in `cameras` too. Only placements move."""
    with open_small(task, protocol=protocol) as robot:
        robot.reset(SEED)
        actions = random_actions(robot, 3)
        plain = trace(robot, actions)
        other_views = {camera: frame(robot, camera) for camera in cameras}
    frames = [plain.pop("frame")]
    for name, shift in available_shifts(task).items():
        if shift.disturbs:  # it waits for the robot to get somewhere
            continue
        with open_small(task, protocol=protocol, shifts=name) as robot:
            robot.reset(SEED)
            shifted = trace(robot, actions)
            if shift.kind == "placement":  # which moves the start on purpose, perhaps by less than a pixel
                assert not np.array_equal(shifted["state"][0], plain["state"][0]), name
                continue
            frames.append(shifted.pop("frame"))
            assert not any(np.array_equal(frames[-1], other) for other in frames[:-1]), name
            for camera, image in other_views.items() if name in find_task(task).shifts else ():
                assert not np.array_equal(frame(robot, camera), image), (name, camera)
            if shift.kind == "distractor":  # these collide, so only the start is promised
                np.testing.assert_allclose(shifted["state"][0], plain["state"][0], atol=1e-6)
            else:
                assert_equal(shifted, plain, name)
                robot.restore(plain["snapshot"][-1])
                assert_equal(frame(robot), frames[-1], name)


class SimulationContract(RobotContract):
    task_name: ClassVar[str]

    @pytest.fixture(scope="class")
    @classmethod
    def robot(cls) -> Iterator[SimRobot]:
        with open_small(cls.task_name) as robot:
            yield robot

    @pytest.fixture(scope="module")
    @classmethod
    def other_process(cls) -> Iterator[Child]:
        with Child("fresh", serve_traces) as child:
            yield child

    @pytest.fixture(scope="class")
    @classmethod
    def episode(cls, robot: SimRobot) -> Episode:
        """Play some actions from a seed's start, and the same actions again from where they led."""
        robot.reset(SEED)
        actions = random_actions(robot, 3)
        seeded = trace(robot, actions)
        return actions, seeded, {"first_frame": seeded["frame"], **trace(robot, actions)}

    @pytest.fixture(scope="class")
    @classmethod
    def elsewhere(cls, robot: SimRobot, episode: Episode, other_process: Child) -> Trace:
        actions, seeded, _ = episode
        other_process.send((robot.spec.name, seeded["snapshot"][-1], SEED, actions))
        return other_process.receive()

    def test_spec_matches_the_catalogue(self, robot: SimRobot) -> None:
        task = find_task(robot.spec.name)
        assert robot.spec.simulated and robot.spec.protocol == task.protocols[0]
        if task.has_expert:
            robot.reset(SEED)
            before = robot.save()
            expert = robot.expert()
            expert.reset()
            action = expert.act(robot.observe(), 0)
            assert action is not None and action.shape == (len(robot.spec.action_names),)
            assert_equal(robot.save(), before)
        else:
            with pytest.raises(RobotstackError, match="no scripted expert"):
                robot.expert()

    def test_a_seed_is_the_same_episode_in_a_fresh_process(self, episode: Episode, elsewhere: Trace) -> None:
        assert_equal(elsewhere["seeded"], episode[1])

    def test_a_snapshot_restores_exactly_in_a_fresh_process(self, episode: Episode, elsewhere: Trace) -> None:
        assert_equal(elsewhere["restored"], episode[2])

    def test_another_seed_differs_and_a_snapshot_leads_back(self, robot: SimRobot, episode: Episode) -> None:
        actions, seeded, continued = episode
        robot.reset(SEED + 1)
        assert not np.array_equal(np.asarray(robot.observe().state), seeded["state"][0])
        robot.act(actions[-1])
        robot.restore(seeded["snapshot"][-1])
        assert_equal({"first_frame": frame(robot), **trace(robot, actions)}, continued)
        robot.restore(seeded["snapshot"][0])
        assert_equal(trace(robot, actions), seeded)

    def test_vectors_are_finite_and_keep_their_length(self, episode: Episode) -> None:
        for name in ("qpos", "state", "snapshot"):
            assert np.isfinite(np.stack(episode[1][name] + episode[2][name])).all()

    def test_observations_are_copies(self, robot: SimRobot, episode: Episode) -> None:
        robot.restore(episode[1]["snapshot"][1])
        seen = robot.observe()
        for vector in (seen.qpos, seen.state, seen.snapshot):
            assert vector is not None
            vector[:] = np.nan
        assert_equal(robot.observe().state, episode[1]["state"][1])
        assert_equal(robot.observe().qpos, episode[1]["qpos"][1])

    def test_refuses_a_snapshot_of_another_length(self, robot: SimRobot, episode: Episode) -> None:
        with pytest.raises(RobotstackError, match="snapshot"):
            robot.restore(episode[1]["snapshot"][0][:-1])

    def test_a_higher_landmark_is_higher_in_the_image(
        self, robot: SimRobot, monkeypatch: pytest.MonkeyPatch
    ) -> None:
        def with_landmarks(*arguments: Any) -> None:
            update(*arguments)
            model, data, _, _, camera, _, scene = arguments
            eye, distance = data.cam_xpos[camera.fixedcamid], 3 * scene.camera[0].frustum_near
            forward = -data.cam_xmat[camera.fixedcamid][2::3]
            up = np.eye(3)[1 if abs(forward[2]) > 0.99 else 2]  # from straight above, the far side is up
            reach = distance * min(1, model.cam_fovy[camera.fixedcamid] / 45)  # some lenses are long
            for side, colour in (1, (1, 0, 1, 1)), (-1, (0, 1, 0, 1)):
                place, ball = eye + distance * forward + side * 0.15 * reach * up, scene.geoms[scene.ngeom]
                size, upright = np.full(3, 0.06 * reach), np.eye(3).ravel()
                mujoco.mjv_initGeom(ball, mujoco.mjtGeom.mjGEOM_SPHERE, size, place, upright, colour)
                ball.emission = 1
                scene.ngeom += 1

        robot.reset(SEED)
        update = mujoco.mjv_updateScene
        monkeypatch.setattr(mujoco, "mjv_updateScene", with_landmarks)
        papers = set(robot.spec.cameras) & {"left_cap2", "right_cap2"}
        for camera in {robot.spec.default_cameras[0], *papers}:
            red, green, blue = frame(robot, camera).transpose(2, 0, 1) > 240
            magenta, lime = np.argwhere(red & blue & ~green), np.argwhere(green & ~red & ~blue)
            assert magenta[:, 0].mean() < lime[:, 0].mean(), camera

    def test_leaves_global_state_alone(self, robot: SimRobot, elsewhere: Trace) -> None:
        assert elsewhere["changed"] == []
        before = global_state()
        robot.reset()
        assert global_state() == before

    def test_a_step_whose_physics_blows_up_is_marked(self, robot: SimRobot, episode: Episode) -> None:
        robot.reset(SEED)
        assert not robot.act(episode[0][0]).unstable
        robot.data.qvel[:] = 1e12
        assert robot.act(episode[0][0]).unstable
        robot.reset(SEED)
        assert_equal(trace(robot, episode[0]), episode[1])

    def test_every_shift_changes_the_image_and_not_the_physics(self, robot: SimRobot) -> None:
        check_shifts(robot.spec.name)
