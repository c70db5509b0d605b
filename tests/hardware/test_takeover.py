"""Hand-overs between a policy and the leaders. The emulated arms are the judges, on a lockstep clock."""

import dataclasses

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

import robotstack as rs
from robotstack.core.takeover import TakeOver
from robotstack.hardware import registers
from robotstack.hardware.arm import ArmState
from robotstack.hardware.config import ArmConfig, Limits, read_rig, write_rig
from robotstack.hardware.dynamixel.bus import Bus
from robotstack.hardware.leaders import Following
from robotstack.hardware.pacing import Clutch
from robotstack.hardware.rig import Rig
from robotstack.runtime.demonstrations import FrameOptions
from robotstack.runtime.live_recording import LiveRecording
from robotstack.runtime.session import Session
from tests.hardware.rigs import assert_safe, quick_rig
from tests.marks import cases

LEADER, FOLLOWER = "leader_right", "follower_right"


class Swing(rs.Controller):
    """Turns the waist on from wherever it is given control, at 1 rad/s, and keeps the gripper at 0.7."""

    def __init__(self, start):
        self.start = np.array(start)

    def reset(self):
        self.action = self.start.copy()

    def take_control(self, action):
        self.action = action.copy()

    def act(self, observation, step):
        self.action[0::7] += 0.02
        self.action[6::7] += np.clip(0.7 - self.action[6::7], -0.025, 0.025)
        return self.action.copy()


def take_over(rig, folder, steps, presses, on_tick=lambda controller, step: None):
    """One recorded rollout, with the key pressed at these steps."""
    with Session(rig.path, yes=True) as session:
        presses, at = set(presses), [0]

        class Watched(TakeOver):
            def act(self, observation, step):
                at[0] = step
                if step == 0:
                    rig.ask("stand_by", corrects=False)
                on_tick(self, step)
                return super().act(observation, step)

        def pressed():
            found = at[0] in presses
            presses.discard(at[0])
            return found

        controller = Watched(Swing(session.robot.start_action), Rig.operator(session.robot), pressed)
        recording = LiveRecording(session, folder, FrameOptions())
        with recording.keeping_incomplete(0, "swing"):
            played = recording.play(controller, 0, steps)
        recording.keep(played, 0, "swing")
    return played


def assert_all_hold(rig):
    assert_safe(rig)
    for name, arm in rig.ask("report").items():
        assert all(arm["torque"][:6]) and not arm["unsupported"], name


@pytest.fixture
def rig(tmp_path):
    with quick_rig(tmp_path, sides=("right",)) as rig:
        yield rig


def test_the_leaders_follow_and_control_passes_there_and_back_without_a_jump(rig, tmp_path):
    seen = {}

    def look(controller, step):
        if step in (29, 35, 74):
            seen[step] = rig.ask("report")

    played = take_over(rig, tmp_path / "data", 75, {30, 40}, look)
    (episode,) = rs.open_dataset(tmp_path / "data")
    assert np.flatnonzero(episode.intervention).tolist() == list(range(30, 41))
    assert (played.takeovers, played.operator_steps) == (1, 11)
    # The leader's gripper has been squeezed shut meanwhile, and the follower's stays where it was.
    np.testing.assert_allclose(episode.action[30], episode.action[29], atol=1e-9)
    assert episode.action[30, 6] == pytest.approx(0.7) and seen[35][LEADER]["angles"][6] < -0.5
    assert np.abs(episode.action[41] - episode.action[40]).max() <= 0.0251
    assert episode.times[30] - episode.times[29] > 0.4
    assert np.abs(episode.frame_times("top") - episode.times).max() < 0.2
    assert [any(seen[step][LEADER]["torque"]) for step in seen] == [True, False, True]
    assert seen[29][LEADER]["angles"][0] == pytest.approx(seen[29][FOLLOWER]["goal"][0], abs=0.1)
    assert seen[29][LEADER]["angles"][0] > 0.45 and seen[74][LEADER]["angles"][0] > 0.9
    assert_all_hold(rig)


@pytest.mark.slow
def test_a_held_leader_stops_pushing_and_its_distance_does_not_reach_the_follower(rig, tmp_path, capsys):
    seen = {}

    def hold_it(controller, step):
        if step == 5:
            rig.ask("force_leader", arm=LEADER, angles=[0.1, *[None] * 6])
        elif step == 45:
            seen.update(rig.ask("report"))
            rig.ask("force_leader", arm=LEADER, angles=[0.1, *[None] * 5, -0.68])  # and squeezes

    take_over(rig, tmp_path / "data", 60, {50}, hold_it)
    assert seen[FOLLOWER]["goal"][0] > 0.85
    assert seen[LEADER]["goal"][0] == pytest.approx(seen[LEADER]["angles"][0], abs=0.005)
    assert "held or blocked at right_waist" in capsys.readouterr().err
    (episode,) = rs.open_dataset(tmp_path / "data")
    assert episode.intervention[50:].all() and np.ptp(episode.action[49:, 0]) < 0.005
    assert_all_hold(rig)


FAULTS = {
    "silent follower": ("silence", {"arm": FOLLOWER, "motor": 4}),
    "silent leader": ("silence", {"arm": "leader_left", "motor": 3}),
    "lying leader": ("lie", {"arm": "leader_left", "motor": 1, "offset": 2.5}),
    "camera": ("camera", {"view": "top", "condition": "unplugged"}),
}
MOMENTS = ("key", "release", "in hand", "hand-back")


@pytest.mark.parametrize(
    "case",
    cases([f"{fault} at {moment}" for fault in FAULTS for moment in MOMENTS], {"silent leader at release"}),
)
def test_a_fault_during_a_hand_over_holds_all_four_arms_and_keeps_the_rows(case, tmp_path):
    fault, moment = case.split(" at ")
    (command, arguments), struck = FAULTS[fault], []

    def strike(controller, step):
        due = {
            "key": lambda: step == 10,
            "release": lambda: step >= 10 and not rig.ask("report")["leader_left"]["torque"][0],
            "in hand": lambda: step == 13,
            "hand-back": lambda: step == 16,
        }
        if not struck and due[moment]():
            struck.append(step)
            rig.ask(command, **arguments)

    with quick_rig(tmp_path) as rig:
        with pytest.raises(rs.RobotstackError, match=arguments.get("arm", "Camera top")):
            take_over(rig, tmp_path / "data", 200, {10, 15}, strike)
        assert_all_hold(rig)
    (episode,) = rs.open_dataset(tmp_path / "data/incomplete")
    episode.verify()
    assert episode.info.notes["incomplete"] and episode.info.success is None and len(episode) >= struck[0]


@pytest.mark.slow
def test_leaders_with_gravity_compensation_are_handed_over_and_hold_after_their_own_fault(tmp_path):
    def strike(controller, step):
        if step == 0:  # an ALOHA 2 settles in its cradle before it has torque, which is no fall
            assert not any(rig.ask("report", clear=True)[FOLLOWER]["torque_cuts"][:6])
        elif step == 55:
            assert any(rig.ask("report")[LEADER]["current"])
            rig.ask("silence", arm=LEADER, motor=3)

    with quick_rig(tmp_path, sides=("right",), kit="aloha2") as rig:
        config = read_rig(rig.path)
        arms = config.arms | {LEADER: dataclasses.replace(config.arms[LEADER], gravity_compensation=1.0)}
        write_rig(rig.path, dataclasses.replace(config, arms=arms))
        with pytest.raises(rs.RobotstackError, match=LEADER):
            take_over(rig, tmp_path / "data", 80, {10, 15, 50}, strike)
        assert_all_hold(rig)


@pytest.mark.slow
def test_the_scripted_teleoperator_picks_the_screwdriver_up_for_a_policy_that_stands_still(tmp_path):
    class Still(Swing):
        def act(self, observation, step):
            return self.action

    with quick_rig(tmp_path, cameras=()) as rig, Session(rig.path, yes=True) as session:
        played = session.play(TakeOver(Still(session.robot.start_action), session.operator()), 0, 520)
        assert played.takeovers == 1 and played.operator_steps > 200 and session.robot.outcome()[0]
        assert_all_hold(rig)


@pytest.mark.slow
def test_the_monitor_notices_a_leader_that_is_released_into_no_hand(tmp_path):
    with quick_rig(tmp_path, sides=("right",), cameras=()) as rig, rs.make_robot(rig.path) as robot:
        robot.leaders().move_to([0, -1.3, 1.3, 0, 0.8, 0, 1])
        assert not rig.ask("report")[LEADER]["unsupported"]
        robot.leaders().release()
        assert rig.ask("report")[LEADER]["unsupported"]


@given(st.floats(-1, 1), st.lists(st.floats(-0.2, 0.2), max_size=30))
def test_the_clutch_moves_no_further_than_the_hand_and_never_widens_the_gap(gap, motions):
    hand, action = np.zeros(1), np.array([gap])
    clutch = Clutch(action, hand)
    for motion in motions:
        after = clutch.action(hand + motion)
        assert min(motion, 0) - 1e-12 <= after - action <= max(motion, 0) + 1e-12
        assert abs(after - hand - motion) <= abs(action - hand) + 1e-12
        hand, action = hand + motion, after
    for hand in gap, gap + 0.3, gap - 0.3:  # once the hand has come to where the robot was, they are joined
        assert clutch.action(np.array([hand])) == pytest.approx(hand)


@given(st.floats(-1, 1), st.lists(st.floats(-0.05, 0.05), min_size=1, max_size=20))
def test_a_hand_that_trembles_in_place_takes_the_robot_nowhere(gap, tremor):
    clutch = Clutch(np.array([gap]), np.zeros(1))
    actions = [clutch.action(np.array([hand]))[0] for hand in tremor * 50]
    assert np.abs(np.subtract(actions, gap)).max() <= np.ptp([0, *tremor]) + 1e-12


def test_a_leader_that_moves_on_while_it_is_engaged_is_not_pulled_back(rig, monkeypatch):
    """A busy machine leaves the hand time between the reading and the torque."""
    store = Bus.store

    def store_late(bus, register, values):
        if register == registers.TORQUE and 1 in values.values():
            rig.ask("force_leader", arm=LEADER, angles=[0.19, *[None] * 6])
            bus.clock.sleep(0.15)
            rig.ask("force_leader", arm=LEADER, angles=[None] * 7)
        return store(bus, register, values)

    with rs.make_robot(rig.path) as robot:
        leaders = robot.leaders()
        monkeypatch.setattr(Bus, "store", store_late)
        leaders.hold()
        robot.clock.sleep(0.3)
    assert rig.ask("report")[LEADER]["angles"][0] == pytest.approx(0.19, abs=0.03)


class OneLeader:
    rate_hz, limits = 50.0, Limits()

    def named(self, role):
        return {LEADER: ArmConfig("leader", "right", "wx250s", "port")}


def waist_goals(target, measure, ticks):
    following, goals = Following(OneLeader()), []
    for tick in range(ticks):
        state = ArmState(*(np.eye(1, 7) * value for value in measure(following.goal[0, 0])))
        goals.append(following.step(np.eye(1, 7) * target(tick), state)[0, 0])
    return np.array(goals)


def test_a_leader_joins_slowly_and_then_keeps_up_at_full_speed():
    goals = waist_goals(lambda tick: 0.5 if tick < 40 else 2.0, lambda goal: (goal - 0.2, 3.0, 900), 70)
    assert np.diff(goals[:20]) == pytest.approx(0.02) and np.diff(goals[40:60]) == pytest.approx(0.06)


def test_a_blocked_leader_pushes_for_a_moment_and_then_not_at_all():
    goals = waist_goals(lambda tick: 1.0, lambda goal: (min(goal, 0.1), 0.0, 3000 * (goal > 0.1)), 60)
    assert 0.3 < goals.max() < 0.45 and goals[22:] == pytest.approx(0.1)


def test_a_lasting_false_reading_is_not_taken_for_a_hand():
    assert not waist_goals(lambda tick: 0.0, lambda goal: (goal + 0.2, 0.0, 30), 100).any()
