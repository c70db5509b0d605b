import numpy as np
import pytest

import robotstack as rs
from robotstack.core.loop import judge
from robotstack.core.process import Child
from robotstack.policies.info import PolicyInfo
from robotstack.runtime.environments import env_for
from robotstack.runtime.record import record
from robotstack.testing.simulation import frame, open_small
from tests.commands import run
from tests.shared_files import shared
from tests.sim import peers


@pytest.mark.parametrize("task", ["transfer_cube", "insertion"])
def test_joints_and_rewards_follow_gym_aloha(task):
    with rs.make_robot(f"aloha/{task}") as robot:
        ours = list(rs.run_episode(robot, robot.expert(), seed=5))
    with Child(
        "gym-aloha", peers.gym_aloha, task, 5, [t.action for t in ours], env={"MUJOCO_GL": "egl"}
    ) as peer:
        positions, rewards = peer.receive()
    np.testing.assert_allclose(
        [ours[0].observation.qpos, *(t.next_observation.qpos for t in ours)], positions, atol=1e-4
    )
    assert [t.step.reward for t in ours] == rewards and max(rewards) == 4


@pytest.mark.parametrize("task", ["transfer_cube", "insertion", "screwdriver"])
def test_the_expert_succeeds_strictly(task):
    with rs.make_robot(f"aloha/{task}") as robot:
        for seed in range(3):
            outcome = judge(robot.spec, [t.step for t in rs.run_episode(robot, robot.expert(), seed=seed)])
            assert outcome.success and outcome.strict_success


@pytest.mark.parametrize(("joint", "by", "seated"), [(None, 0, True), (8, -0.2, False), (13, 1, False)])
def test_a_seated_peg_is_a_strict_success_on_every_step_until_it_is_drawn_back_or_let_go(joint, by, seated):
    with rs.make_robot("aloha/insertion") as robot:
        *_, last = rs.run_episode(robot, robot.expert(), seed=0)
        action = last.step.action + by * (np.arange(14) == joint)
        tremor = np.random.default_rng(0).normal(0, 0.001, (80, 14))
        flags = [robot.act(action + each).strict_success for each in tremor]
    assert set(flags[40:]) == {seated}


def test_a_handover_that_is_never_released_passes_only_the_published_rule():
    with rs.make_robot("aloha/transfer_cube") as robot:
        steps = [t.step for t in rs.run_episode(robot, robot.expert(), seed=0, steps=310)]
        outcome = judge(robot.spec, steps)
    assert outcome.success and not outcome.strict_success


def test_the_image_is_upright_and_the_cube_is_red():
    with rs.make_robot("aloha/transfer_cube", image_size=(120, 160)) as robot:
        robot.reset(0)
        robot.data.joint("red_box_joint").qpos[:2] = 0.2, 0.3  # to the right, at the near edge
        red, green, blue = frame(robot, "top").astype(int).transpose(2, 0, 1)
    row, column = np.argwhere((red > 2 * green + 50) & (red > 2 * blue + 50)).mean(0)
    assert row > 70 and column > 90


def test_real_ycb_meshes_stand_where_the_generated_objects_do():
    def changed(**options):
        with rs.make_robot("aloha/transfer_cube", image_size=(120, 160), **options) as robot:
            robot.reset(0)
            return frame(robot)

    plain = changed()
    generated, real = (
        changed(shifts="distractor_hard", distractors=kind) for kind in ("generated", shared("data/ycb"))
    )
    one, other = ((image != plain).any(2) for image in (generated, real))
    assert not np.array_equal(generated, real) and (one & other).sum() > 0.6 * (one | other).sum()


def test_osmesa_is_used_when_the_user_asks_for_it(tmp_path):
    flags = ["--robot", "aloha/insertion", "--episodes", 1, "--image-size", 48, 64, "--frame-every", 400]
    run(
        "record",
        *flags,
        "--out",
        tmp_path,
        env={"MUJOCO_GL": "osmesa", "PYOPENGL_PLATFORM": "", "__EGL_VENDOR_LIBRARY_DIRS": "/absent"},
    )
    assert rs.open_dataset(tmp_path)[0].image("top", 0).std() > 10


@pytest.mark.parametrize("task", ["transfer_cube", "insertion", "screwdriver"])
def test_an_expert_never_spins_the_right_forearm(task):
    """It would at the wrist's singularity, where neighbouring placements get very different actions."""
    with rs.make_robot(f"aloha/{task}") as robot:
        roll = robot.spec.action_names.index("right_forearm_roll")
        for seed in range(10):
            robot.reset(seed)
            expert, seen = robot.expert(), robot.observe()
            assert max(abs(expert.act(seen, step)[roll]) for step in range(300)) < 0.5


def test_two_open_robots_can_take_turns_to_be_looked_at():
    with open_small("aloha/transfer_cube") as one, open_small("aloha/insertion") as other:
        seen = []
        for robot, seed in (one, 0), (one, 1), (other, 0), (one, 0):
            robot.reset(seed)
            seen.append(frame(robot))
    assert np.array_equal(seen[3], seen[0]) and not np.array_equal(seen[3], seen[1])


@pytest.mark.parametrize("task", ["transfer_cube", "insertion", "screwdriver"])
def test_the_untidy_expert_waits_and_strays_and_still_succeeds(task):
    with rs.make_robot(f"aloha/{task}", protocol="untidy") as robot:
        played = list(rs.run_episode(robot, robot.untidy_expert(), seed=1))
        assert played[-1].step.strict_success
        untidy = np.array([t.action for t in played])[:, 7:13]

        def plan(expert, seed):
            robot.reset(seed)
            seen = robot.observe()
            return np.array([expert.act(seen, step) for step in range(len(played))])[:, 7:13]

        np.testing.assert_allclose(plan(robot.untidy_expert(), 1), untidy)
        tidy = plan(robot.expert(), 1)
    from_the_path = np.linalg.norm(untidy[:, None] - tidy, axis=2).min(1)
    assert 0.04 < from_the_path.max() < 0.4
    assert np.abs(untidy[5] - untidy[0]).max() < 0.02 < np.abs(tidy[5] - tidy[0]).max()


def test_the_untidy_scene_is_remembered_and_lies_under_shifts(tmp_path):
    flags = {"operator": "untidy", "protocol": "untidy", "image_size": (60, 80), "quality": "draft"}
    record("aloha/transfer_cube", tmp_path, 1, seed=1, frame_every=500, lossless=True, workers=1, **flags)
    (episode,) = rs.open_dataset(tmp_path)
    assert episode.info.operator == "untidy" and episode.info.strict_success
    scene = env_for(PolicyInfo({"top": (60, 80)}, (), (), spec=episode.info.spec))
    with scene.open() as lab, scene.replace(shifts=["blue-woodtable"]).open() as blue:
        lab.reset(1), blue.reset(1)
        own, shifted = frame(lab, "top"), frame(blue, "top")
    np.testing.assert_array_equal(own, episode.image("top", 0))
    np.testing.assert_array_equal(own[:8], shifted[:8])  # the floor
    assert own[:8].std() > 20 and own[20, 40, 0] > shifted[20, 40, 0] + 50
