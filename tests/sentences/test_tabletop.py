import numpy as np
import pytest
import torch

import robotstack as rs
from robotstack.core.loop import Replay
from robotstack.core.sentences import Told, told
from robotstack.core.takeover import TakeOver
from robotstack.hardware.virtual.launch import virtual_rig
from robotstack.hardware.virtual.options import VirtualOptions
from robotstack.methods.act.keypoints import Keypoints
from robotstack.runtime.record import record

RED_IN_TRAY, BLUE_ON_PLATE = "put the red block in the tray", "put the blue block on the plate"


@pytest.fixture(scope="module")
def robot():
    with rs.make_robot("aloha/tabletop", image_size=(48, 64), state=True) as robot:
        yield robot


def test_nothing_but_the_sentence_gives_the_goal_away(robot):
    goals = set()
    for seed in range(6):
        robot.reset(seed)
        before = robot.observe()
        goals.add(before.task)
        assert robot.set_goal("the red one goes in the tray") and not robot.set_goal("the red or blue tray")
        assert robot.observe().task == RED_IN_TRAY
        np.testing.assert_array_equal(robot.observe().state, before.state)
    assert len(goals) == 6 and goals == set(robot.unseen_wordings())


@pytest.mark.parametrize(
    ("done", "stage"),
    [(RED_IN_TRAY, None), (BLUE_ON_PLATE, "wrong block"), ("put the red block on the plate", "wrong place")],
)
def test_a_rollout_is_reported_as_what_it_did(robot, done, stage):
    told(robot, done).reset(3)
    expert = robot.expert()
    actions = np.array([expert.act(robot.observe(), step) for step in range(270)])
    steps = [each.step for each in rs.run_episode(Told(robot, done, RED_IN_TRAY), Replay(actions), seed=3)]
    assert robot.deed() == done and any(step.success for step in steps) == (stage is None)
    assert stage is None or robot.pending_stage() == stage


def test_the_operator_finishes_what_an_idle_policy_leaves(robot):
    class Idle(rs.Controller):
        held = None

        def act(self, observation, step):
            return observation.qpos if self.held is None else self.held

        def take_control(self, action):
            self.held = action

    *_, last = rs.run_episode(robot, TakeOver(Idle(), robot.operator()), seed=4, steps=900)
    assert last.step.success and robot.deed() == BLUE_ON_PLATE


@pytest.mark.slow
def test_the_virtual_rigs_person_demonstrates_the_sentence(tmp_path):
    options = VirtualOptions(("top",), (48, 64), 2, task="aloha/tabletop", lockstep=True)
    with virtual_rig(tmp_path / "rig.toml", options) as rig:
        record(rig.path, tmp_path / "data", 1, operator="leader", task=BLUE_ON_PLATE, steps=300, yes=True)
        assert rig.ask("deed")["deed"] == BLUE_ON_PLATE and rig.ask("outcome")["success"]
    assert rs.open_dataset(tmp_path / "data")[0].info.task == BLUE_ON_PLATE


def test_keypoints_find_each_object_that_some_sentence_names():
    """Three objects matter, each in a third of the episodes, and a fourth in none."""
    random, episodes, side = np.random.default_rng(0), 48, 10
    places = np.stack([random.permutation(25)[:4] for _ in range(episodes)])
    places = np.stack([places // 5 * 2, places % 5 * 2], 2)
    tokens = 0.05 * torch.tensor(random.normal(size=(episodes, 4, side, side, 8))).float()
    for episode, own in enumerate(places):
        tokens[episode, :, own[:, 0], own[:, 1], np.arange(4)] += 5
    tokens, task = tokens.flatten(2, 3), np.arange(episodes) % 3
    motion = torch.tensor(places[np.arange(episodes), task]).float()
    groups = [torch.tensor(np.flatnonzero(task == each)) for each in range(3)]
    keypoints = Keypoints(12, (side, side), 8)
    keypoints.fit(tokens - tokens.mean((0, 1)), tokens.mean((0, 1)), motion, groups)
    found = keypoints.detectors[keypoints.gain[:, 0] > 0]
    assert sorted(found.argmax(1).tolist()) == [0, 1, 2]
