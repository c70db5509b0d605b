"""The suites against their own packages, the kitchen against figures worked out by hand, and the experts."""

import numpy as np
import pytest
from gymnasium.utils.env_checker import check_env

import robotstack as rs
from robotstack.core.loop import Replay, judge
from robotstack.core.process import Child
from robotstack.sim.catalogue import all_tasks
from robotstack.sim.metaworld.tasks import BURNS_TASKS, HU_TASKS
from robotstack.testing.simulation import random_actions
from tests.commands import refusal
from tests.marks import cases
from tests.sim import peers

PAPERS = [f"metaworld/{name}" for name in dict.fromkeys([*HU_TASKS, *BURNS_TASKS])]
PAPERS += [name for name in all_tasks() if name.startswith(("kitchen/", "robosuite/"))]
PEERS = {
    **{f"metaworld/{name}": (peers.metaworld, name) for name in HU_TASKS},
    "robosuite/panda_lift": (peers.robosuite, ("Lift", ["Panda"])),
    "robosuite/jaco_door": (peers.robosuite, ("Door", ["Jaco"])),
    "robosuite/panda_two_arm_peg_in_hole": (peers.robosuite, ("TwoArmPegInHole", ["Panda"] * 2)),
    "robosuite/panda_pick_place_can": (peers.robosuite, ("PickPlaceCan", ["Panda"])),
    "dmc/cartpole_swingup": (peers.dm_control, ("cartpole", "swingup")),
    "dmc/walker_walk": (peers.dm_control, ("walker", "walk")),
}
QUICK_EXPERTS = {name for name in PAPERS if "robosuite" not in name} | {"robosuite/panda_lift"}


@pytest.fixture(scope="module")
def peer():
    with Child("peer", peers.serve, env={"MUJOCO_GL": "egl"}) as child:
        yield child


@pytest.mark.parametrize(
    "name", cases(PEERS, {"metaworld/hammer", "robosuite/panda_lift", "dmc/cartpole_swingup"})
)
def test_rewards_and_flags_are_the_packages_own(peer, name):
    package, task = PEERS[name]
    with rs.make_robot(name) as robot:
        if "jaco" in name:
            robot.gripper_speed = 0.01  # as shipped
        controller = Replay(random_actions(robot, 100)) if name.startswith("dmc") else robot.expert()
        steps = [transition.step for transition in rs.run_episode(robot, controller, seed=3)]
    peer.send((package, task, 3, [step.action for step in steps]))
    rewards, flags = peer.receive()
    np.testing.assert_allclose(
        [step.reward for step in steps], np.reshape(rewards, (-1, 2)).sum(1), atol=1e-4
    )
    assert [step.success for step in steps] == flags[1::2] and np.ptp(rewards) > 0


@pytest.mark.parametrize(
    ("joints", "errors", "bonus", "solved"),
    [
        ({}, 0.44, 0.0, False),
        ({"slide_cabinet": 0.2}, 0.24, 0.5, False),
        ({"slide_cabinet": 0.37}, 0.07, 1.0, False),
        ({"slide_cabinet": 0.38}, 0.06, 1.0, True),
        ({"slide_cabinet": 0.44, "microwave": -0.3}, 0.3, 1.0, True),
        ({"slide_cabinet": 0.44, "microwave": -0.6}, 0.6, 0.5, False),
    ],
)
def test_the_kitchens_reward_and_rule(joints, errors, bonus, solved):
    with rs.make_robot("kitchen/sdoor_open", state=True) as robot:
        robot.reset(0)
        for joint, value in joints.items():
            robot.data.joint(joint).qpos = value
        step, state = robot.act(np.zeros(9)), robot.observe().state
        distance = np.linalg.norm(robot.data.site("slide_site").xpos - robot.data.site("end_effector").xpos)
    assert step.reward == pytest.approx(bonus - errors - distance / 2, abs=0.01) and step.success == solved
    assert state.shape == (72,) and np.linalg.norm(state[57:60]) == pytest.approx(distance)
    assert not robot.spec.success_rule.judge([True, False] * 5) and robot.spec.success_rule.judge(
        [True, False] * 6
    )


def test_the_papers_use_23_tasks():
    assert len(PAPERS) == 23 and all(all_tasks()[name].has_expert for name in PAPERS)


@pytest.mark.parametrize("name", cases(PAPERS, QUICK_EXPERTS))
def test_the_expert_succeeds_and_an_idle_robot_does_not(name):
    with rs.make_robot(name) as robot:
        idle = Replay(np.zeros((robot.spec.episode_steps, len(robot.spec.action_names))))
        outcomes = [
            judge(
                robot.spec, [transition.step for transition in rs.run_episode(robot, controller, seed=1)]
            ).success
            for controller in (robot.expert(), idle)
        ]
    assert outcomes == [True, False]


def test_the_door_is_still_open_at_the_last_step():
    with rs.make_robot("metaworld/door-open", protocol="burns") as robot:
        *_, last = rs.run_episode(robot, robot.expert(), seed=1)
    assert last.step.success


@pytest.mark.filterwarnings("ignore::UserWarning")  # of bounds that are infinite, or not -1 to 1
@pytest.mark.parametrize(
    "name",
    [
        "aloha/insertion",
        "metaworld/hammer",
        "kitchen/light_on",
        "robosuite/panda_lift",
        "dmc/cartpole_swingup",
    ],
)
def test_gymnasium_accepts_the_view(name):
    with rs.make_gym_env(
        name, image_size=(32, 32), state=True, shifts=list(all_tasks()[name].shifts)[:1]
    ) as view:
        check_env(view, skip_render_check=True)
        assert view.render().shape == (32, 32, 3)


def test_the_view_truncates_and_judges_by_the_protocol():
    with rs.make_gym_env("metaworld/drawer-close", cameras=(), state=True) as view:
        view.reset(seed=0)
        expert = view.robot.expert()
        steps = [view.step(expert.act(None, index)) for index in range(63)]
    assert [step[3] for step in steps] == [False] * 62 + [True] and steps[-1][4]["is_success"]


@pytest.mark.parametrize(
    ("flags", "message"),
    [
        (["robosuite/panda_lift", "--protocol", "burns"], "Choose from: hu."),
        (["kitchen/light_on", "--cameras", "corner"], "left_cap2, right_cap2"),
        (["kitchen/light_on", "--shifts", "blue-woodtable"], "wood2, metal2, tile1"),
        (["dmc/cartpole_swingup"], "no scripted expert"),
    ],
)
def test_a_refusal_lists_the_valid_choices(flags, message, tmp_path, capsys):
    assert message in refusal(capsys, "record", "--episodes", 1, "--out", tmp_path, "--robot", *flags)
