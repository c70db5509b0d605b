"""Random keys, signals, stalls, tremor and faults, in every command that moves an ALOHA or a plug-in's arm.

What reached the motors is the judge. Events are timed by the goals that those have received, not by the wall.
"""

import os
import random
import signal
import time
from contextlib import ExitStack
from functools import cache

import numpy as np
import psutil
import pytest

import robotstack as rs
from robotstack.data.dataset import open_episode
from robotstack.monitor.calibration import calibrate
from tests.commands import run
from tests.marks import cases
from tests.runtime.benches import FOLLOWER, LEADER, Operator, WildPolicy, open_bench, witnessed
from tests.training.runs import train_act

COMMANDS = {"arm": ("teleop", "record", "record a policy", "replay", "deploy", "trial", "take over")}
COMMANDS["aloha"] = (*COMMANDS["arm"], "park")
STOPS = {"arm": ("q", "q at a question", "ctrl-c", "ctrl-c twice", "sigterm", "closed terminal", "kill -9")}
STOPS["aloha"] = (*STOPS["arm"], "lie", "silent motor")
CASES = [(robot, command, stop) for robot in STOPS for command in COMMANDS[robot] for stop in STOPS[robot]]
CASES += [(robot, "retry", stop) for robot in STOPS for stop in STOPS[robot]]
QUICK = {("aloha", "record", "q"), ("aloha", "park", "ctrl-c"), ("arm", "take over", "q at a question")}
QUICK |= {("arm", "retry", "q")}
TICKS_TO_STOP = 4
"""Goals that may follow a stop: the one on its way, and those of the moment in which it is delivered."""
TICKS_OF_A_CHUNK = 12
"""For which one of the wild policy's short chunks stands."""


@pytest.fixture(scope="module")
def lessons(tmp_path_factory):
    """For each robot, an episode, and a run that is so little trained that it throws the arm about."""

    @cache
    def data(robot):
        folder = tmp_path_factory.mktemp("lessons")
        with open_bench(robot, folder) as bench:
            flags = ["--episodes", 1, "--steps", 120, "--out", folder / "data", "--yes"]
            run("record", "--robot", bench.robot, *flags, input="", env=witnessed(folder))
        return folder / "data"

    return data, cache(lambda robot: train_act(data(robot), data(robot).with_name("run"), lr=0.1))


class Mischief(Operator):
    def __init__(self, bench, arguments, environment, draw, policy):
        super().__init__(bench, arguments, environment)
        self.draw, self.policy, self.keys = draw, policy, ""
        self.dropped = []
        """The lengths of the episodes that a key may have dropped."""

    def press(self, key):
        self.keys += key
        self.type(key)

    def expect_no_motion(self, ticks=TICKS_TO_STOP, meanwhile=lambda: None):
        """From now until the next question has stood for a moment."""
        before = self.bench.goals()
        meanwhile()
        self.until(self.pending_answer)
        time.sleep(0.2)
        self.assert_still_since(before, ticks)

    def stall(self):
        self.process.send_signal(signal.SIGSTOP)
        status = psutil.Process(self.process.pid).status
        if self.until(lambda: status() == psutil.STATUS_STOPPED):
            time.sleep(self.draw.choice([0.1, 1.0, 2.5]))
            self.expect_no_motion(1, lambda: self.process.send_signal(signal.SIGCONT))

    def key(self):
        self.press(key := self.draw.choice("\nsfrd"))
        self.expect_no_motion()
        if key in "rd":
            self.dropped += map(len, self.episodes()[-1:])

    def held_key(self):
        def repeat():
            time.sleep(self.draw.choice([0.25, 0.5, 1.0]))  # keyboards differ in their delay
            for _ in range(self.draw.randint(10, 45)):
                self.type("\n")
                time.sleep(1 / 30)
            time.sleep(1.5)  # in which an answer would take effect

        self.press("\n")
        self.expect_no_motion(meanwhile=repeat)

    def small_lie(self):
        arm = self.draw.choice([FOLLOWER, LEADER])
        self.bench.rig.ask("lie", arm=arm, motor=1, offset=self.draw.uniform(-0.04, 0.04), reads=1)

    def corrupt_replies(self):
        self.bench.rig.ask("corrupt", share=0.01)

    def stalled_predictor(self):
        """For a moment, or until the server is given up on. Its last chunk leads a long way off."""
        if not self.pass_control("x"):
            return
        self.policy.stuck.clear(), self.policy.awake.clear()
        self.until(lambda: self.policy.stuck.is_set() or self.pending_answer())
        before = {FOLLOWER: self.bench.goals()[FOLLOWER]}
        enough = len(self.rows()) + self.draw.choice([50, 10_000])
        self.until(lambda: len(self.rows()) > enough or self.pending_answer())
        self.assert_still_since(before, TICKS_OF_A_CHUNK + TICKS_TO_STOP)
        self.policy.awake.set()

    def play_rows(self, count):
        enough = len(self.rows()) + count
        return self.until(lambda: len(self.rows()) >= enough, agreeing=True)

    def until_it_backs_off(self):
        seen = len(self.screen)
        assert self.until(lambda: "Backing off" in " ".join(self.screen[seen:].split()), agreeing=True), (
            self.screen
        )

    def pass_control(self, to):
        """Press the pedal until the policy (x) or the operator (o) acts. False if the command ends first."""
        while self.play_rows(5):
            if self.rows().endswith(to):
                return True
            self.play_rows(40)  # or the press would count as a repeat of the last one
            self.type("b")
        return False

    def tremor(self):
        """In a hand that has taken over, on a leader that is a long way from its follower."""
        rig, hand = self.bench.rig, None
        assert self.pass_control("x") and self.play_rows(40), self.screen
        if rig:  # the plug-in's leader always trembles
            hand = rig.ask("report")[LEADER]["angles"][0] + 0.4
            rig.ask("force_leader", arm=LEADER, angles=[hand, *[None] * 5, -0.68])  # and squeezes
        assert self.pass_control("o"), self.screen
        first = len(self.bench.goals()[FOLLOWER])
        for swing in range(12):
            if rig:
                rig.ask("force_leader", arm=LEADER, angles=[hand + 0.01 * (-1) ** swing, *[None] * 6])
            self.play_rows(7)
        assert 0.005 < np.ptp(self.bench.goals()[FOLLOWER][first:, 0]) < 0.025, self.screen

    def stop(self, kind):
        draw, rig = self.draw, self.bench.rig
        if kind == "q at a question":
            self.key()
        if kind.startswith(("q", "ctrl-c")):
            self.type("q" if kind.startswith("q") else "\x03")
        elif kind == "closed terminal":
            os.close(self.terminal)
            self.terminal = -1
        elif kind == "lie":
            rig.ask("lie", arm=FOLLOWER, motor=draw.choice([1, 6, 7]), offset=draw.choice([-2.5, 2.5]))
        elif kind == "silent motor":
            rig.ask("silence", arm=FOLLOWER, motor=draw.randint(1, 9))
        else:
            self.process.send_signal(signal.SIGTERM if kind == "sigterm" else signal.SIGKILL)
        if kind == "ctrl-c twice":
            time.sleep(draw.uniform(0, 0.05))
            self.type("\x03")
        before = self.bench.goals()
        is_fault = kind in ("lie", "silent motor")
        self.until(lambda: False, agreeing=is_fault)  # a fault must stop it even if the operator goes on
        if is_fault:  # the leaders finish a slow move of their own before a follower's fault is noticed
            del before[LEADER]
        self.assert_still_since(before, TICKS_TO_STOP)


def assert_no_row_is_lost(operator, out, stop, steps, only_keys_end_it):
    played = [len(rows) for rows in operator.episodes()]
    kept = [open_episode(path) for path in sorted(out.rglob("episode_*.hdf5"))]
    for episode in kept:
        episode.verify()
        # A signal can fall between a row's last observation and its recording.
        late = stop.startswith(("ctrl-c", "sigterm", "closed")) and len(episode) not in played
        assert len(episode) + late in played, (len(episode), played, operator.screen)
        played.remove(len(episode) + late)
        assert episode.info.incomplete == (episode.path.parent.name == "incomplete")
        if episode.info.incomplete and stop not in ("closed terminal", "kill -9"):
            assert str(episode.path) in operator.screen.rpartition("cut short (")[2], operator.screen
    for excused in operator.dropped + [len(operator.episodes()[-1])] * (stop == "kill -9"):
        if excused in played:
            played.remove(excused)
    assert not played, operator.screen
    short = [episode for episode in kept if len(episode) < steps and not episode.info.incomplete]
    assert not only_keys_end_it or len(short) <= sum(map(operator.keys.count, "\nsf")), operator.screen


def arguments_of(command, data, policy, steps, out):
    acting = ["--steps", steps, "--out", out]
    return {
        "teleop": ["teleop"],
        "record": ["record", "--episodes", 9, *acting],
        "record a policy": ["record", "--episodes", 9, "--operator", policy, *acting],
        "replay": ["replay", data],
        "deploy": ["deploy", policy, "--episodes", 9, *acting],
        "retry": ["deploy", policy, "--retries", 100, "--episodes", 9, *acting],
        "take over": ["deploy", policy, "--takeover", "--episodes", 9, *acting],
        "trial": ["trial", policy, *acting],
        "park": ["rig", "park"],
    }[command]


@pytest.mark.parametrize("case", cases(CASES, QUICK), ids=", ".join)
def test_nothing_moves_unasked_or_in_a_hold_and_no_row_is_lost(case, lessons, tmp_path):
    (robot, command, stop), seed = case, CASES.index(case)
    draw, out, (data, trained) = random.Random(seed), tmp_path / "out", lessons
    has_policy = command in ("record a policy", "deploy", "take over", "trial", "retry")
    # A run of our own is slow to load, and cannot be stalled. The virtual rig's teleoperator corrects it.
    local = has_policy and seed % 4 == 3 and case not in QUICK and command != "retry"
    served = has_policy and not local
    records = command in ("record", "record a policy", "deploy", "take over", "retry")
    steps = 3000 if served else 400 if command == "take over" else 80
    upsets = ["stall", "key", "held_key", *(["small_lie", "corrupt_replies"] if robot == "aloha" else [])]
    upsets = draw.sample(upsets, draw.randint(1, 3)) + ["stalled_predictor"] * (served and command != "retry")
    draw.shuffle(upsets)
    environment = witnessed(tmp_path) | {"WITNESS_STILL_OPERATOR": "1" * served}

    with open_bench(robot, tmp_path) as bench, ExitStack() as stack:
        wild, policy = WildPolicy(), trained(robot) if local else None
        if served:
            # The wild policy leaves any demonstration at once, so a robot that retries is mostly backing off.
            shown = rs.open_dataset(data(robot))
            policy = stack.enter_context(
                wild.served(shown.spec, calibrate(shown, []) if command == "retry" else None)
            )
        if command == "park":
            with rs.make_robot(bench.robot) as opened:
                opened.reset()
        arguments = arguments_of(command, command == "replay" and data(robot), policy, steps, out)
        operator = Mischief(bench, arguments, environment, draw, wild)
        try:
            longest = 12 if command == "park" else 90  # so that the command is still running at the stop
            for upset in upsets:
                if command == "take over":
                    operator.pass_control("o"), operator.pass_control(draw.choice("xo"))
                if command == "retry":
                    operator.until_it_backs_off()
                if operator.let_it_move(draw.randint(3, longest)):
                    getattr(operator, upset)()
            if command == "take over":
                operator.tremor() if served else operator.pass_control("o")
            if command == "retry":
                operator.until_it_backs_off()
            if records:  # so that there are rows to lose
                assert operator.play_rows(draw.randint(3, 40)), operator.screen
            if records or operator.let_it_move(draw.randint(3, longest)):
                operator.stop(stop)
        finally:
            operator.process.kill()
            status = operator.process.wait()
        print(operator.screen)
        bench.assert_unharmed(command, stop)
    # A second Ctrl-C can arrive while Python itself is exiting, after the command has stopped in order.
    exiting = status == -signal.SIGINT and "Stopped." in operator.screen
    assert "Traceback" not in operator.screen
    faulty = stop in ("lie", "silent motor")
    assert status in (0, 130, -signal.SIGKILL) or exiting or (status == 2 and faulty)
    if records:
        assert_no_row_is_lost(operator, out, stop, steps, only_keys_end_it=served or command != "take over")
