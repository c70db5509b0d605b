"""This module checks what every Robot promises. A test class inherits it, and gives a `robot` fixture.

The tests reset the robot and send it a few actions, so a real one moves.
"""

import numpy as np
import pytest

from robotstack.core.loop import Replay, every, run_episode
from robotstack.core.messages import RobotstackError
from robotstack.core.robot import Robot


def idle_action(robot: Robot) -> np.ndarray:
    return robot.observe().qpos if robot.spec.absolute_actions else np.zeros(len(robot.spec.action_names))


class RobotContract:
    def test_spec_is_consistent(self, robot: Robot) -> None:
        spec = robot.spec
        assert len(set(spec.action_names)) == len(spec.action_low) == len(spec.action_high) > 0
        assert np.all(np.less(spec.action_low, spec.action_high))
        assert spec.rate_hz > 0 and spec.episode_steps > 0
        assert set(spec.default_cameras) <= set(spec.cameras)
        assert not spec.absolute_actions or spec.joint_names == spec.action_names

    def test_observes_only_the_cameras_asked_for(self, robot: Robot) -> None:
        robot.reset(0)
        blind = robot.observe()
        assert blind.qpos.shape == (len(robot.spec.joint_names),) and np.isfinite(blind.qpos).all()
        assert blind.images == blind.image_times == {}
        for camera in robot.spec.default_cameras[:1]:
            seen = robot.observe([camera])
            assert list(seen.images) == list(seen.image_times) == [camera]
            assert seen.images[camera].shape == (*robot.spec.cameras[camera], 3)
            assert seen.images[camera].dtype == np.uint8 and seen.images[camera].std() > 3

    def test_names_the_cameras_when_one_is_unknown(self, robot: Robot) -> None:
        robot.reset(0)
        with pytest.raises(RobotstackError, match=next(iter(robot.spec.cameras), "periscope")):
            robot.observe(["periscope"])

    def test_refuses_a_malformed_action(self, robot: Robot) -> None:
        robot.reset(0)
        action = idle_action(robot)
        for bad in (action[:-1], action[None], np.full_like(action, np.nan)):
            with pytest.raises(RobotstackError):
                robot.act(bad)

    def test_reports_the_action_that_it_applied(self, robot: Robot) -> None:
        robot.reset(0)
        applied = robot.act(np.add(robot.spec.action_high, 10.0)).action
        assert np.all(applied <= np.add(robot.spec.action_high, 1e-9))
        assert np.all(applied >= np.subtract(robot.spec.action_low, 1e-9))

    def test_runs_in_the_episode_loop(self, robot: Robot) -> None:
        robot.reset(0)
        controller = Replay(np.tile(idle_action(robot), (3, 1)))
        cameras = robot.spec.default_cameras[:1]
        transitions = list(run_episode(robot, controller, seed=0, cameras=[every(3, cameras)]))
        observations = [t.observation for t in transitions] + [transitions[-1].next_observation]
        assert [tuple(seen.images) for seen in observations] == [cameras, (), (), cameras]
        assert np.all(np.diff([seen.time for seen in observations]) > 0)
        assert (transitions[0].step.reward is not None) == robot.spec.has_reward
        assert (transitions[0].step.success is not None) == (robot.spec.success_rule is not None)
