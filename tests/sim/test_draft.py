"""The `draft` quality, and episodes that end once their outcome is settled."""

import itertools

import numpy as np
import pytest

import robotstack as rs
from robotstack.core.robot import SuccessRule
from robotstack.runtime.environments import EnvCache, EnvConfig
from robotstack.runtime.pool import Rollout
from robotstack.sim.renderer import simplified


def test_a_draft_looks_much_the_same_and_leaves_the_physics_alone():
    frames, joints = [], []
    for quality in "fast", "draft":
        with rs.make_robot("aloha/transfer_cube", image_size=(96, 128), quality=quality) as robot:
            robot.reset(0)
            frames.append(robot.observe(["top"]).images["top"].astype(float))
            *_, last = rs.run_episode(robot, robot.expert(), seed=0, steps=200)
            joints.append(last.next_observation.qpos)
            assert robot.spec.quality == quality and robot.model.mesh_facenum.sum() == 30296
    assert 0 < np.abs(frames[0] - frames[1]).mean() < 2 and np.array_equal(*joints)
    assert simplified(robot.model).mesh_facenum.sum() == 2275  # stored drafts depend on these very meshes


@pytest.mark.parametrize("rule", [SuccessRule("any"), SuccessRule("any", 2), SuccessRule("last")], ids=str)
def test_an_outcome_is_settled_just_when_no_ending_changes_it(rule):
    for played in range(1, 6):
        for flags in itertools.product((False, True), repeat=played):
            endings = itertools.product((False, True), repeat=5 - played)
            assert rule.settled(flags, 5 - played) == (len({rule.judge(flags + end) for end in endings}) == 1)


def test_ending_early_keeps_the_success_and_gives_no_return():
    robots, scene = EnvCache(), EnvConfig.of("aloha/transfer_cube")
    whole, early = (Rollout(scene, 0, None, end_early)(robots, None) for end_early in (False, True))
    robots.close()
    assert whole.success and early.success and early.steps < whole.steps == 400
    assert (early.total_reward, early.strict_success) == (None, None)
