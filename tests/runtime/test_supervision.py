"""Consent, keys and stalls, on an arm whose clock and keyboard the test controls."""

import dataclasses
import json
import os
import pty
import select
import signal
import tty
from functools import partial
from pathlib import Path
from types import SimpleNamespace

import numpy as np
import pytest

import robotstack as rs
from robotstack.core.cues import Cues
from robotstack.core.loop import Replay
from robotstack.core.process import interrupt_on_signals, signals_deferred
from robotstack.core.robot import Calibration, GripperRange, SuccessRule
from robotstack.core.terminal import Terminal
from robotstack.evaluation.trial import run_trial
from robotstack.evaluation.trial_plan import Design
from robotstack.policies.info import PolicyInfo
from robotstack.policies.transform_catalogue import cautions
from robotstack.robots.guarded import GuardedRobot
from robotstack.runtime import commands, deployment, session
from robotstack.runtime.environments import EnvCache, EnvConfig
from robotstack.runtime.record import record
from robotstack.runtime.recorder import Recorder
from robotstack.runtime.session import Session
from robotstack.training.demonstrations import open_demonstrations
from tests.clocks import ManualClock
from tests.commands import call, refusal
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
    monkeypatch.setattr("robotstack.core.terminal.REPEATS_WITHIN", 0.0)  # its keys never repeat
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


def test_a_stalled_episode_is_set_aside_and_the_next_begins_only_on_request(arm, tmp_path):
    arm.answers, arm.events = ["\n", "q"], {7: 2.0}
    recording = record("bench", tmp_path, 2, cameras=[])
    (episode,) = rs.open_dataset(tmp_path / "incomplete")
    assert len(arm.commands) == 7 and len(episode) == 3 and episode.info.notes["stalled"]
    assert "stalled" in arm.questions[-1][1]
    assert (recording.episodes, recording.incomplete) == (0, (episode.path,))


def test_teleoperation_goes_on_slowly_after_a_stall(arm):
    arm.teleoperator = lambda: Replay(np.array([[0.19], [2], [2], [2]]))
    arm.answers, arm.events = ["\n", "\n"], {6: 2.0}
    commands.teleop("bench")
    assert [sent for sent, _ in arm.questions] == [0, 6]
    assert np.diff(arm.commands[5:]) == pytest.approx([SLOW_STEP] * 3)


@pytest.fixture
def no_terminal(arm, monkeypatch):
    with Path(os.devnull).open() as nothing:
        monkeypatch.setattr(session, "Terminal", partial(Terminal, nothing.fileno()))
        monkeypatch.setattr("robotstack.core.terminal.notify", lambda question: None)
        yield


MOVING_COMMANDS = {
    "teleop": lambda folder: ["teleop", "--steps", 3],
    "record": lambda folder: ["record", "--episodes", 2, "--cameras", "--out", folder / "out"],
    "replay": lambda folder: ["replay", folder / "shown"],
    "deploy": lambda folder: ["deploy", "0"],
    "trial": lambda folder: ["trial", "0", "--placements", 1, "--no-videos", "--out", folder / "out"],
}


@pytest.mark.parametrize("command", MOVING_COMMANDS)
def test_with_no_terminal_only_yes_lets_a_robot_move(
    arm, fixed_policy, no_terminal, command, tmp_path, capsys
):
    arm.spec = dataclasses.replace(arm.spec, success_rule=SuccessRule())
    if command == "replay":
        record("bench", tmp_path / "shown", 1, cameras=[], yes=True, keep_failed=True)
    arm.commands, words = [], [*MOVING_COMMANDS[command](tmp_path), "--robot", "bench"]
    words += ["--keep-failed"] * (command == "record")
    assert "--yes" in refusal(capsys, *words) and arm.commands == []
    assert call(*words, "--yes") == 0 and arm.commands


def test_in_a_terminal_yes_answers_nothing(arm):
    arm.answers = ["q"]
    assert commands.teleop("bench", yes=True) is None and arm.commands == []


@pytest.mark.parametrize("declared_by", ["its class", "a file"])
def test_a_driver_that_moves_as_it_connects_is_not_opened_without_consent(arm, declared_by, tmp_path, capsys):
    opened = []

    def connect(path=None):
        opened.append(len(arm.questions))
        return GuardedRobot(arm, arm.clock)

    rs.register_robot("homing", connect)
    if declared_by == "its class":
        robot, connect.spec = "homing", arm.spec
        assert "runs in real time" in refusal_of(EnvCache().__getitem__, EnvConfig.of("homing"))
    else:
        (robot := tmp_path / "arm.toml").write_text('driver = "homing"')
    arm.answers = ["q", "\n", "q"]
    assert call("teleop", "--robot", robot) == 0 and opened == []
    assert call("teleop", "--robot", robot) == 0 and opened == [2] and arm.commands == []


def refusal_of(function, *arguments, **options):
    with pytest.raises(rs.RobotstackError) as refused:
        function(*arguments, **options)
    return str(refused.value)


def test_yes_waives_no_other_calibration(arm, no_terminal, tmp_path):
    def calibrated(opened):
        arm.spec = dataclasses.replace(arm.spec, calibration=Calibration({"arm": GripperRange(0, opened)}))

    calibrated(1.0)
    record("bench", tmp_path, 1, cameras=[], yes=True)
    calibrated(1.5)
    arm.commands = []
    assert "from 0.00 to 1.50" in refusal_of(commands.replay, tmp_path, "bench", yes=True)
    assert arm.commands == []


def test_with_no_terminal_a_stall_keeps_the_rows_and_fails_the_command(arm, no_terminal, tmp_path, capsys):
    arm.events = {7: 2.0}
    assert "stalled" in refusal_of(record, "bench", tmp_path, 1, cameras=[], yes=True)
    assert [len(episode) for episode in rs.open_dataset(tmp_path / "incomplete")] == [3]
    assert "holds 0 episodes" in capsys.readouterr().err and len(arm.commands) == 7


@pytest.mark.parametrize(("answers", "events", "rows"), [(["\n"], {7: "q"}, 3), (["\n", "q"], {}, 6)])
def test_q_keeps_the_rows_apart_and_the_summary_names_them(arm, tmp_path, answers, events, rows):
    arm.answers, arm.events = list(answers), dict(events)
    summary = str(record("bench", tmp_path, 1, cameras=[]))
    (episode,) = rs.open_dataset(tmp_path / "incomplete")
    assert len(episode) == rows and episode.info.incomplete and episode.info.success is None
    assert "holds 0 episodes" in summary and summary.endswith(f"1 cut short (kept as {episode.path}).")


def test_an_incomplete_episode_among_the_others_is_neither_counted_nor_learned_from(arm, tmp_path):
    arm.answers, arm.events = ["\n"], {7: "q"}
    record("bench", tmp_path, 1, cameras=[])
    (tmp_path / "incomplete/episode_0.hdf5").rename(tmp_path / "episode_0.hdf5")  # where the release put some
    assert "cut short" in refusal_of(open_demonstrations, [tmp_path], None)
    arm.answers = ["\n", "\n"]
    assert record("bench", tmp_path, 1, cameras=[]).new_episodes == 1
    assert [len(episode) for episode in open_demonstrations([tmp_path], None)] == [6]


def test_ctrl_c_while_an_episode_is_being_saved_does_not_lose_it(arm, tmp_path, monkeypatch):
    finish = Recorder.finish

    def interrupted(self, info):
        partial_file = finish(self, info)
        signal.raise_signal(signal.SIGINT)
        return partial_file

    monkeypatch.setattr(Recorder, "finish", interrupted)
    monkeypatch.setattr("robotstack.core.process._interrupted_at", -1e9)
    arm.answers = ["\n", "s"]
    with pytest.raises(KeyboardInterrupt):
        record("bench", tmp_path, 2, cameras=[])
    assert [(len(each), each.info.success) for each in rs.open_dataset(tmp_path)] == [(6, True)]
    monkeypatch.setattr("robotstack.core.process._interrupted_at", -1e9)


def test_the_keyboard_stops_the_arm_when_its_keys_stop(arm):
    arm.spec = dataclasses.replace(arm.spec, max_speed=(0.1,))
    arm.start_action, arm.answers = (0.0,), ["\n"]
    arm.events = dict.fromkeys(range(2, 12), "iii")
    commands.teleop("bench", operator="keyboard", steps=40)
    assert 0.09 < arm.commands[-1] <= arm.commands[11] + 0.0401


@pytest.fixture
def fixed_policy(arm, monkeypatch, tmp_path):
    """In the place of a run: a controller that says that it held for `held` of its six steps."""

    class Run:
        info = PolicyInfo({}, ("x",), ("x",))

        def __init__(self, held):
            self.folder, self.held = tmp_path / str(held), int(held)

        def stamps(self):
            return {}

        def fingerprint(self):
            return str(self.held)

    def policy(self, run, *settings):
        controller = arm.expert()
        controller.held_steps = run.held
        controller.check_views = controller.tell = lambda *task: None
        return controller

    monkeypatch.setattr(Session, "policy", policy)
    monkeypatch.setattr(deployment, "find_checkpoint", Run)
    monkeypatch.setattr("robotstack.evaluation.trial.find_checkpoint", Run)


def test_a_transforms_caution_is_in_the_first_question_and_not_in_the_second(arm, monkeypatch):
    policy = arm.expert()
    policy.close = lambda: None
    monkeypatch.setattr(session, "PolicyController", lambda *_: policy)
    arm.answers = ["\n", "\n"]
    with Session("bench") as opened:
        controller = opened.policy(SimpleNamespace(transforms=["jpeg_matching", "scene_filter"]))
        monkeypatch.setattr(session, "PolicyController", deployment.PolicyController)
        for _ in range(2):
            opened.play(controller, 0)
    (sent, first), (_, second) = arm.questions
    assert sent == 0 and first == f"{cautions(['scene_filter'])[0]} {second}"
    assert "can hide people" in first and "can hide people" not in second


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


@pytest.mark.parametrize("error", [KeyboardInterrupt, ZeroDivisionError])
@pytest.mark.parametrize("command", ["deploy", "record"])
def test_ctrl_c_or_a_bug_keeps_the_rows_so_far_as_incomplete(
    arm, fixed_policy, tmp_path, command, error, capsys
):
    def act(observation, step):
        if step == 4:
            raise error
        return np.array([0.2])

    expert, out = arm.expert(), tmp_path / "out"
    expert.act, arm.expert, arm.answers = act, lambda: expert, ["\n"]
    with pytest.raises(error):
        commands.deploy("0", "bench", out=out) if command == "deploy" else record("bench", out, 1, cameras=[])
    (episode,) = rs.open_dataset(out / "incomplete")
    assert (len(episode), episode.info.notes, episode.info.success) == (4, {"incomplete": True}, None)
    assert len(list(out.rglob("*.hdf5"))) == 1
    assert f"1 cut short (kept as {episode.path})" in capsys.readouterr().err


@pytest.mark.parametrize("keys", ["q", "sq"])
def test_deploy_tells_its_caller_of_a_q_in_the_last_rollout(arm, fixed_policy, keys):
    arm.answers, arm.events, quits = ["\n"], {7: keys}, []
    commands.deploy("0", "bench", on_quit=lambda: quits.append(len(arm.commands)))
    assert quits == [7]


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
    arm.answers = ["\n", "\n", "n"] * 2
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
        with pytest.raises(rs.RobotstackError, match=r"gripper_action is horn for"):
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
