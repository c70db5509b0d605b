"""Random keys, signals, stalls, false readings and faults, in every command that moves an arm.

The emulated arms are the judges. Events are timed by the goals that they have received, not by the wall.
"""

import fcntl
import os
import pty
import random
import re
import select
import signal
import subprocess
import termios
import time
from contextlib import suppress

import numpy as np
import psutil
import pytest

import robotstack as rs
from tests.commands import call, command_line
from tests.hardware.rigs import SPEED_LIMIT, quick_rig
from tests.marks import cases
from tests.training.runs import train_act

FOLLOWER, LEADER = "follower_right", "leader_right"
COMMANDS = ("teleop", "record", "record a policy", "replay", "deploy", "trial", "park")
UPSETS = ("stall", "stall", "key", "small lie", "corrupt replies")
STOPS = ("q", "ctrl-c", "ctrl-c twice", "sigterm", "closed terminal", "kill -9", "lie", "silent motor")
PLAIN_SEEDS = len(COMMANDS) * len(STOPS)
"""Those after them are take-overs, two for each way of stopping."""
ANSWERS = {"y or n": "y", "ress Enter": "\n", r"steps at.*\s+Enter keeps": "\n"}
TICKS_TO_STOP = 4
"""Goals that may follow a stop: the one on its way, and those of the moment in which it is delivered."""


@pytest.fixture(scope="module")
def lessons(tmp_path_factory):
    """An episode, and a policy so little trained that it throws the arm about."""
    folder = tmp_path_factory.mktemp("lessons")
    with quick_rig(folder, sides=("right",)) as rig:
        assert (
            call("record", "--robot", rig.path, "--episodes", 1, "--steps", 120, "--out", folder / "data")
            == 0
        )
    return folder / "data", train_act(folder / "data", folder / "run", lr=0.1)


def as_from_a_shell():
    """The terminal's keys send signals, which are heard even if the tests run in the background."""
    fcntl.ioctl(0, termios.TIOCSCTTY, 0)
    for number in (signal.SIGINT, signal.SIGHUP):
        signal.signal(number, signal.SIG_DFL)


class Operator:
    """Runs a command on a terminal of its own, beside a rig."""

    def __init__(self, rig, arguments):
        self.rig, self.screen, self.answered = rig, "", 0
        self.terminal, far = pty.openpty()
        self.process = subprocess.Popen(
            command_line(*arguments, "--robot", rig.path),
            **dict.fromkeys(("stdin", "stdout", "stderr"), far),
            start_new_session=True,
            preexec_fn=as_from_a_shell,
        )
        os.close(far)

    def goals(self):
        """By arm: the six joints' goals in each packet so far."""
        report = self.rig.ask("report", goals=True)
        return {
            name: np.array([row[2:8] for row in arm["goals"]]).reshape(-1, 6) for name, arm in report.items()
        }

    def type(self, keys):
        with suppress(OSError):
            os.write(self.terminal, keys.encode())

    def pending_answer(self):
        with suppress(OSError):
            while self.terminal >= 0 and select.select([self.terminal], [], [], 0)[0]:
                self.screen += os.read(self.terminal, 4096).decode(errors="replace")
        return next(
            (key for cue, key in ANSWERS.items() if re.search(cue, self.screen[self.answered :])), None
        )

    def until(self, condition, agreeing):
        """False if the command ends first."""
        give_up = time.monotonic() + 300
        while not condition():
            if (key := self.pending_answer()) and agreeing:
                self.answered = len(self.screen)
                self.type(key)
            if self.process.poll() is not None:
                return False
            assert time.monotonic() < give_up, self.screen
            time.sleep(0.02)
        return True

    def let_it_move(self, packets):
        enough = sum(map(len, self.goals().values())) + packets
        return self.until(lambda: sum(map(len, self.goals().values())) >= enough, agreeing=True)

    def hand_over(self, draw):
        """Press the pedal until the leader has been released once more, and perhaps again after that."""
        releases = self.releases()
        while self.releases() == releases and self.let_it_move(40):
            self.type("b")
            self.let_it_move(80)
        for _ in range(draw.randint(0, 2)):
            self.let_it_move(draw.randint(40, 90))
            self.type("b")

    def releases(self):
        return self.rig.ask("report")[LEADER]["torque_cuts"][0]

    def assert_still_since(self, before, ticks):
        for name, goals in self.goals().items():
            # A leader that is made to hold again is sent the pose that it is in, which is no motion.
            steps = np.abs(np.diff(goals[max(len(before[name]) - 1, 0) :], axis=0))
            moves = np.count_nonzero((steps > 0.004).any(axis=1))
            assert moves <= ticks + (name == LEADER), (name, moves, self.screen)

    def upset(self, kind, draw):
        if kind == "stall":
            self.process.send_signal(signal.SIGSTOP)
            status = psutil.Process(self.process.pid).status
            if self.until(lambda: status() == psutil.STATUS_STOPPED, agreeing=False):
                time.sleep(draw.choice([0.1, 1.0, 2.5]))
                before = self.goals()
                self.process.send_signal(signal.SIGCONT)
                self.until(self.pending_answer, agreeing=False)
                time.sleep(0.2)
                self.assert_still_since(before, ticks=1)
        elif kind == "key":
            self.type(draw.choice("\nsfrd"))
        elif kind == "small lie":
            self.rig.ask(
                "lie", arm=draw.choice([FOLLOWER, LEADER]), motor=1, offset=draw.uniform(-1, 1), reads=1
            )
        else:
            self.rig.ask("corrupt", share=0.01)

    def stop(self, kind, draw):
        if kind in ("q", "ctrl-c", "ctrl-c twice"):
            self.type("q" if kind == "q" else "\x03")
        elif kind == "closed terminal":
            os.close(self.terminal)
            self.terminal = -1
        elif kind == "lie":
            self.rig.ask("lie", arm=FOLLOWER, motor=draw.choice([1, 6, 7]), offset=draw.choice([-2.5, 2.5]))
        elif kind == "silent motor":
            self.rig.ask("silence", arm=FOLLOWER, motor=draw.randint(1, 9))
        else:
            self.process.send_signal(signal.SIGTERM if kind == "sigterm" else signal.SIGKILL)
        if kind == "ctrl-c twice":
            time.sleep(draw.uniform(0, 0.05))
            self.type("\x03")
        before = self.goals()
        is_fault = kind in ("lie", "silent motor")
        self.until(lambda: False, agreeing=is_fault)  # a fault must stop it even if the operator goes on
        # The leaders finish a slow move of their own before a follower's fault is noticed.
        self.assert_still_since(before | ({LEADER: self.goals()[LEADER]} if is_fault else {}), TICKS_TO_STOP)


def arguments_of(command, lessons, out):
    data, run = lessons
    policy = ["--steps", 80, "--device", "cpu", "--out", out]
    return {
        "teleop": ["teleop"],
        "record": ["record", "--episodes", 9, "--steps", 80, "--out", out],
        "record a policy": ["record", "--episodes", 9, "--operator", run, *policy],
        "replay": ["replay", data],
        "deploy": ["deploy", run, "--episodes", 9, *policy],
        "take over": ["deploy", run, "--takeover", "--episodes", 9, "--steps", 400, *policy[2:]],
        "trial": ["trial", run, *policy],
        "park": ["rig", "park"],
    }[command]


@pytest.mark.parametrize("seed", cases(range(PLAIN_SEEDS + 2 * len(STOPS)), quick={0, 4, 6}))
def test_no_joint_falls_or_races_and_nothing_moves_after_a_stop(seed, lessons, tmp_path):
    """The seeds pair every command with every way of stopping it."""
    draw, command, stop = random.Random(seed), COMMANDS[seed % len(COMMANDS)], STOPS[seed % len(STOPS)]
    command = command if seed < PLAIN_SEEDS else "take over"
    with quick_rig(tmp_path, sides=("right",)) as rig:
        rest = {name: arm["angles"][1] for name, arm in rig.ask("report").items()}
        if command == "park":
            with rs.make_robot(rig.path) as robot:
                robot.reset()
        operator = Operator(rig, arguments_of(command, lessons, tmp_path / "out"))
        try:
            longest = 12 if command == "park" else 90  # so that the command is still running at the stop
            for _ in range(draw.randint(1, 3)):
                if command == "take over":
                    operator.hand_over(draw)
                if operator.let_it_move(draw.randint(3, longest)):
                    operator.upset(draw.choice(UPSETS), draw)
            if command == "take over":
                operator.hand_over(draw)
            if operator.let_it_move(draw.randint(3, longest)):
                operator.stop(stop, draw)
        finally:
            operator.process.kill()
            status = operator.process.wait()
        report = rig.ask("report")
    # A second Ctrl-C can arrive while Python itself is exiting, after the command has stopped in order.
    exiting = status == -signal.SIGINT and "Stopped." in operator.screen
    assert "Traceback" not in operator.screen, operator.screen
    assert status in (0, 2, 130, -signal.SIGKILL) or exiting, operator.screen
    assert max(report[FOLLOWER]["speed"]) > 0
    for name, arm in report.items():
        assert max(arm["speed"]) <= 1.15 * SPEED_LIMIT, (name, operator.screen)
        at_rest, unable_to_hold = (
            abs(arm["angles"][1] - rest[name]) < 0.25,
            name == LEADER and stop == "kill -9",
        )
        assert all(arm["torque"][:6]) or at_rest or unable_to_hold, (name, operator.screen)
    assert not report[LEADER]["unsupported"], operator.screen
    assert command != "take over" or report[LEADER]["torque_cuts"][0], operator.screen
    assert command == "park" or not any(report[FOLLOWER]["torque_cuts"][:6])
    assert max(report[FOLLOWER]["fall"][:6]) < 0.05
