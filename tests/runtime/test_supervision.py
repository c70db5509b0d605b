"""Consent, keys and stalls, on an arm whose clock and keyboard the test controls."""

import dataclasses
import json
import os
import pty
import select
import signal
import tty
from functools import partial

import numpy as np
import pytest

import robotstack as rs
from robotstack.core.clock import ManualClock
from robotstack.core.controller import Replay
from robotstack.core.cues import Cues
from robotstack.core.signals import interrupt_on_signals, signals_deferred
from robotstack.core.terminal import Terminal
from robotstack.evaluation.trial import run_trial
from robotstack.evaluation.trial_plan import Design
from robotstack.policies.info import PolicyInfo
from robotstack.robots.guarded import GuardedRobot
from robotstack.runtime import commands, session
from robotstack.runtime.record import record
from robotstack.runtime.session import Session
from tests.robots.test_guarded import ARM, SLOW_STEP, Unguarded


class Bench(Unguarded):
    """`events` maps a number of commands sent to the keys that are typed then, or to a stall's seconds."""

    start_action = (0.19,)  # four slow steps away

    def __init__(self):
        super().__init__(dataclasses.replace(ARM, name="bench", success_rule=None, has_reward=False))
        self.clock, self.events, self.answers, self.questions = ManualClock(), {}, [], []
        self.keyboard, self.terminal = pty.openpty()
        tty.setcbreak(self.terminal)

    def act(self, action):
        step = super().act(action)
        if isinstance(event := self.events.pop(len(self.commands), None), str):
            self.type(event)
        elif event:
            self.clock.sleep(event)
        return step

    def expert(self):
        return Replay(np.full((6, 1), 2.0))

    teleoperator = expert

    def type(self, keys):
        os.write(self.keyboard, keys.encode())
        assert select.select([self.terminal], [], [], 60)[0]  # the kernel passes them on a moment later

    def answer(self, question):
        self.questions.append((len(self.commands), question))
        self.type(self.answers.pop(0))


@pytest.fixture
def arm(use_plugins, monkeypatch):
    arm = Bench()
    rs.register_robot("bench", lambda: GuardedRobot(arm, arm.clock))
    monkeypatch.setattr(session, "Terminal", partial(Terminal, arm.terminal))
    monkeypatch.setattr("robotstack.core.terminal.notify", arm.answer)
    yield arm
    os.close(arm.keyboard), os.close(arm.terminal)


def play_expert(episodes=1):
    reports = []
    with Session("bench") as opened:
        reports.extend(opened.play(opened.controller("expert"), 0) for _ in range(episodes))
    return reports


def test_nothing_moves_until_the_operator_agrees(arm):
    arm.answers = ["q"]
    assert play_expert() == [] and arm.commands == []
    arm.answers = ["\n"]
    assert play_expert()[0].outcome.steps == 6 and [sent for sent, _ in arm.questions] == [0, 0]


def test_a_key_typed_before_the_question_is_no_consent_but_q_still_quits(arm):
    arm.type("\n\n")
    arm.answers = ["q"]
    assert play_expert() == [] and len(arm.questions) == 1
    arm.type("q")
    assert play_expert() == [] and len(arm.questions) == 1 and arm.commands == []


@pytest.mark.parametrize("sent", range(1, 10))
@pytest.mark.parametrize("keys", ["q", "sq", "\nq"])
def test_after_q_no_command_is_sent_whenever_it_comes(arm, sent, keys):
    arm.answers, arm.events = ["\n"], {sent: keys}
    play_expert(episodes=2)
    assert len(arm.commands) == sent


@pytest.mark.parametrize("event", ["d", "\n", 3.0])
def test_a_key_or_a_stall_pauses_a_reset_until_it_is_asked_to_go_on(arm, event):
    arm.answers, arm.events = ["\n", "\n"], {2: event}
    (report,) = play_expert()
    assert arm.questions[1][0] == 2 and "holds" in arm.questions[1][1] and report.outcome.steps == 6


def test_a_stall_ends_and_flags_an_episode_and_the_next_begins_only_on_request(arm, tmp_path):
    arm.answers, arm.events = ["\n", "\n", "q"], {7: 2.0}
    assert record("bench", tmp_path, 2, cameras=[]).new_episodes == 1
    (episode,) = rs.open_dataset(tmp_path)
    assert len(arm.commands) == 7 and len(episode) == 3 and episode.info.notes["stalled"]
    assert "stalled" in arm.questions[-1][1]


def test_teleoperation_goes_on_slowly_after_a_stall(arm):
    arm.teleoperator = lambda: Replay(np.array([[0.19], [2], [2], [2]]))
    arm.answers, arm.events = ["\n"], {6: 2.0}
    commands.teleop("bench")
    ((sent, _),) = arm.questions
    assert sent == 6 and np.diff(arm.commands[5:]) == pytest.approx([SLOW_STEP] * 3)


@pytest.fixture
def fixed_policy(arm, monkeypatch, tmp_path):
    """In the place of a run: a controller that says that it held for `held` of its six steps."""

    class Run:
        description = dataclasses.make_dataclass("Description", ["info"])(PolicyInfo({}, ("x",), ("x",)))

        def __init__(self, held):
            self.folder, self.held = tmp_path / str(held), int(held)

        def fingerprint(self):
            return str(self.held)

    def policy(self, run, *settings):
        controller = arm.expert()
        controller.held_steps, controller.check_views = run.held, lambda: None
        return controller

    monkeypatch.setattr(Session, "policy", policy)
    monkeypatch.setattr(commands, "find_checkpoint", Run)
    monkeypatch.setattr("robotstack.evaluation.trial.find_checkpoint", Run)


def test_deploy_saves_neither_a_discarded_rollout_nor_one_that_is_redone(arm, fixed_policy, tmp_path):
    keys, expert = iter("rds"), arm.expert()

    def act_and_press(observation, step):
        if step == 2:
            arm.type(next(keys))
        return np.array([2.0])

    expert.act, arm.expert, arm.answers = act_and_press, lambda: expert, ["\n"] * 3
    commands.deploy("0", "bench", episodes=2, seed=5, out=tmp_path / "out")
    assert [(e.info.seed, e.info.success) for e in rs.open_dataset(tmp_path / "out")] == [(6, True)]


def test_the_pedal_passes_control_to_leaders_that_cannot_follow_without_a_jump(arm, fixed_policy, tmp_path):
    arm.expert = lambda: Replay(np.full((200, 1), 0.2))
    arm.teleoperator = lambda: Replay(-0.5 - 0.001 * np.arange(200)[:, None])
    held_down = dict.fromkeys(range(10, 16), "b")
    arm.answers, arm.events = ["\n"], held_down | {25: " ", 30: "s"}
    (played,) = commands.deploy("0", "bench", takeover=True, steps=99, out=tmp_path / "out", task=" Lift. ")
    (episode,) = rs.open_dataset(tmp_path / "out")
    assert np.flatnonzero(episode.intervention).tolist() == list(range(7, 23))
    np.testing.assert_allclose(episode.action[7:23, 0], 0.2 - 0.001 * np.arange(16))
    assert (episode.info.task, episode.info.success, played.takeovers) == ("Lift.", True, 1)


def test_a_take_over_that_nobody_could_make_is_refused_before_anything_moves(arm, fixed_policy, monkeypatch):
    reading, writing = os.pipe()
    monkeypatch.setattr(session, "Terminal", partial(Terminal, reading))
    with pytest.raises(rs.RobotstackError, match="needs a key or a pedal"):
        commands.deploy("0", "bench", takeover=True)
    monkeypatch.delattr(Bench, "teleoperator")
    with pytest.raises(rs.RobotstackError, match="neither leader arms nor"):
        commands.deploy("0", "bench", takeover=True)
    os.close(reading), os.close(writing)
    assert arm.commands == []


@pytest.mark.parametrize("command", ["deploy", "record"])
def test_ctrl_c_keeps_the_rows_so_far_as_incomplete(arm, fixed_policy, tmp_path, command):
    def act(observation, step):
        if step == 4:
            raise KeyboardInterrupt
        return np.array([0.2])

    expert, out = arm.expert(), tmp_path / "out"
    expert.act, arm.expert, arm.answers = act, lambda: expert, ["\n"]
    with pytest.raises(KeyboardInterrupt):
        commands.deploy("0", "bench", out=out) if command == "deploy" else record("bench", out, 1, cameras=[])
    (episode,) = rs.open_dataset(out if command == "deploy" else out / "incomplete")
    assert (len(episode), episode.info.notes, episode.info.success) == (4, {"incomplete": True}, None)
    assert len(list(out.rglob("*.hdf5"))) == 1


def test_a_sitting_has_its_own_summary_and_a_cue_for_each_event(arm, tmp_path, monkeypatch, capsys):
    arm.answers = ["\n", "d", "\n", "\n", "q"]
    assert str(record("bench", tmp_path, 3, cameras=[])).endswith("this time: 1 discarded.")
    cues = []
    monkeypatch.setattr(Cues, "give", lambda self, cue, detail="": cues.append(f"{cue.name}{detail}"))
    arm.answers = ["\n", "r", "\n", "\n", "\n", "d"]
    with pytest.raises(rs.RobotstackError, match="failed attempts"):
        record("bench", tmp_path, 3, cameras=[], max_failures=1)
    assert cues == ["START", "DISCARDED", "START", "SAVED2/3", "START", "DISCARDED", "FAULT"]
    arm.answers = ["\n", "r", "\n", "\n"]
    summary = str(record("bench", tmp_path, 3, cameras=[], task="Fünf <b>"))
    assert summary.endswith("holds 3 episodes, 1 of them new. Attempts left out this time: 1 redone.")
    assert [episode.info.task for episode in rs.open_dataset(tmp_path)] == [None, None, "Fünf <b>"]


def test_a_clamped_command_names_its_joint_and_its_limit(arm, capsys):
    top = ARM.action_high[0]
    arm.start_action, arm.answers = (top - 0.01,), ["\n"]
    arm.expert = lambda: Replay(np.array([[top + 1], [top], [0], [0]]))
    (report,) = play_expert()
    assert "3 clamped (2 with x at the speed limit, 1 with x at the position limit)" in str(report)
    assert "Clamped: x at the position limit." in capsys.readouterr().err


@pytest.mark.parametrize("task", ["", "  ", "x" * 1001])
def test_a_task_without_words_or_without_end_is_refused(arm, tmp_path, task):
    with pytest.raises(rs.RobotstackError, match="--task has"):
        record("bench", tmp_path, 1, task=task)


def test_a_trial_reports_held_steps_and_does_not_score_a_mostly_held_rollout(arm, fixed_policy, tmp_path):
    arm.answers = ["\n", "\n", "n", "\n", "n"]
    summary = run_trial(["1", "4"], "bench", tmp_path / "trial", Design(placements=1))
    assert summary.runs["1"]["success"].episodes == 1 and summary.runs["4"] == {}
    assert str(summary.held["1"]) == "1 of 6 steps held" and summary.held["4"].unscored_rollouts == 1
    assert "4 of 6 steps held" in (tmp_path / "trial/report.html").read_text()


@pytest.mark.parametrize("change", [{"robot": "other"}, {"protocol": "burns"}, {"judge": "scene"}])
def test_a_trial_does_not_continue_under_other_conditions(arm, fixed_policy, tmp_path, change):
    arm.answers, folder = ["\n", "\n", "y", "q"], tmp_path / "trial"
    assert run_trial(["0"], "bench", folder, Design(placements=2)) is None
    plan, sent = json.loads((folder / "trial.json").read_text()), len(arm.commands)
    (folder / "trial.json").write_text(json.dumps(plan | change))
    with pytest.raises(rs.RobotstackError, match=f"another trial: {next(iter(change))} is"):
        run_trial(["0"], "bench", folder, Design(placements=2))
    assert len(arm.commands) == sent


@pytest.mark.parametrize("flag", [{"workers": 2}, {"keep_failed": True}])
def test_a_flag_that_live_recording_would_ignore_is_refused(arm, tmp_path, flag):
    with pytest.raises(rs.RobotstackError, match="Leave out --"):
        record("bench", tmp_path / "data", 1, **flag)
    assert arm.commands == []


def test_live_recording_gives_up_after_max_failures(arm, tmp_path):
    arm.answers = ["\n", "d"] * 2
    with pytest.raises(rs.RobotstackError, match="after 2 failed attempts"):
        record("bench", tmp_path, 1, operator="expert", cameras=[], max_failures=2)


def test_actions_with_another_meaning_are_refused_before_anything_moves(arm, tmp_path):
    arm.spec, arm.answers = dataclasses.replace(arm.spec, gripper_action="horn"), ["\n", "\n"]
    record("bench", tmp_path, 1, cameras=[])
    assert rs.open_dataset(tmp_path)[0].info.spec.gripper_action == "horn"
    arm.spec, arm.commands = dataclasses.replace(arm.spec, gripper_action="opening"), []
    for use in (
        partial(commands.replay, tmp_path, "bench"),
        partial(record, "bench", tmp_path, 2, cameras=[]),
    ):
        with pytest.raises(rs.RobotstackError, match=r"gripper_action is .horn."):
            use()
    assert arm.commands == []


def test_a_second_signal_neither_interrupts_the_unwinding_nor_the_closing():
    done = []
    with interrupt_on_signals():
        with pytest.raises(KeyboardInterrupt), signals_deferred():
            signal.raise_signal(signal.SIGTERM)
            done.append("closing")
        signal.raise_signal(signal.SIGINT)
        done.append("unwinding")
    assert done == ["closing", "unwinding"] and signal.getsignal(signal.SIGTERM) == signal.SIG_DFL
