"""Robots that tell what reached their motors, a server that can stall, and a person at a terminal."""

import fcntl
import os
import pty
import re
import select
import signal
import subprocess
import termios
import threading
import time
from contextlib import contextmanager, suppress
from pathlib import Path

import numpy as np

from robotstack.core.config import to_plain
from robotstack.policies.info import PolicyInfo
from robotstack.serving.protocol import FORMAT, PolicyCard
from tests.commands import command_line
from tests.hardware.rigs import SPEED_LIMIT, quick_rig
from tests.serving.servers import scripted_server

FOLLOWER, LEADER = "follower_right", "leader_right"
WITNESS = Path(__file__).with_name("witness.py")
ANSWERS = {"y or n": "y", "ress Enter": "\n", r"steps at.*\s+Enter keeps": "\n"}


class Aloha:
    def __init__(self, rig):
        self.rig, self.robot = rig, rig.path
        self._rest = {name: arm["angles"][1] for name, arm in rig.ask("report").items()}

    def goals(self):
        """By arm: the six joints' goals in each packet so far."""
        report = self.rig.ask("report", goals=True)
        return {
            name: np.array([row[2:8] for row in arm["goals"]]).reshape(-1, 6) for name, arm in report.items()
        }

    def releases(self):
        return self.rig.ask("report")[LEADER]["torque_cuts"][0]

    def assert_unharmed(self, command, stop):
        report = self.rig.ask("report")
        assert max(report[FOLLOWER]["speed"]) > 0
        for name, arm in report.items():
            assert max(arm["speed"]) <= 1.15 * SPEED_LIMIT, name
            at_rest = abs(arm["angles"][1] - self._rest[name]) < 0.25
            assert all(arm["torque"][:6]) or at_rest or (name == LEADER and stop == "kill -9"), name
        assert not report[LEADER]["unsupported"]
        assert command != "take over" or self.releases()
        assert command == "park" or not any(report[FOLLOWER]["torque_cuts"][:6])
        assert max(report[FOLLOWER]["fall"][:6]) < 0.05


class PlugInArm:
    rig, robot = None, "test/arm"

    def __init__(self, folder):
        self._log = folder / "goals"
        self._log.touch()

    def goals(self):
        lines = self._log.read_text().split("\n")[:-1]
        return {FOLLOWER: np.array([line.split() for line in lines], float).reshape(-1, 6)}

    def assert_unharmed(self, command, stop):
        assert 0 < np.abs(np.diff(self.goals()[FOLLOWER], axis=0)).max() <= SPEED_LIMIT / 50 + 1e-9


@contextmanager
def open_bench(robot, folder):
    if robot == "aloha":
        with quick_rig(folder, sides=("right",)) as rig:
            yield Aloha(rig)
    else:
        yield PlugInArm(folder)


class WildPolicy:
    """It asks for the first joint to be far away at once, so the speed limit keeps the arm well behind."""

    CHUNK, FAR = 10, 2.5

    def __init__(self):
        self.awake, self.stuck, self.far = threading.Event(), threading.Event(), self.FAR
        self.awake.set()

    def answer(self, request):
        if not self.awake.is_set():
            self.stuck.set()
            self.awake.wait()
        actions = np.tile(request["state"], (self.CHUNK, 1))
        if actions[0, 0] * np.sign(self.far) > 0.8:
            self.far = -self.far
        actions[:, 0] = self.far
        return {"actions": actions}

    @contextmanager
    def served(self, spec, monitor=None):
        info = PolicyInfo({}, spec.joint_names, spec.action_names, spec=spec)
        card = to_plain(PolicyCard("act", None, False, "final", 1, "0", self.CHUNK))
        metadata = {"format": FORMAT, "format_version": 1, "policy": card, **to_plain(info)}
        metadata |= {"monitor": monitor.to_bytes()} if monitor else {}
        with scripted_server(self.answer, metadata) as address:
            try:
                yield address
            finally:
                self.awake.set()


def witnessed(folder):
    """The environment of a command whose arm and rows are logged in this folder."""
    return {"ROBOTSTACK_PLUGINS": str(WITNESS), "WITNESS_FOLDER": str(folder)}


def as_from_a_shell():
    """The terminal's keys send signals, which are heard even if the tests run in the background."""
    fcntl.ioctl(0, termios.TIOCSCTTY, 0)
    for number in (signal.SIGINT, signal.SIGHUP):
        signal.signal(number, signal.SIG_DFL)


class Operator:
    """Runs a command on a terminal of its own, and sees that nothing moves while a question is open."""

    def __init__(self, bench, arguments, environment):
        self._rows = Path(environment["WITNESS_FOLDER"], "rows")
        self._rows.touch()
        self.bench, self.screen, self.answered = bench, "", 0
        self._at_first = bench.goals()
        self.terminal, far = pty.openpty()
        self.process = subprocess.Popen(
            command_line(*arguments, "--robot", bench.robot),
            **dict.fromkeys(("stdin", "stdout", "stderr"), far),
            env=os.environ | environment,
            start_new_session=True,
            preexec_fn=as_from_a_shell,
        )
        os.close(far)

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

    def until(self, condition, agreeing=False):
        """False if the command ends first."""
        give_up = time.monotonic() + 300
        while not condition():
            if (key := self.pending_answer()) and agreeing:
                self._agree(key)
            if self.process.poll() is not None:
                self.pending_answer()  # its last words
                return False
            assert time.monotonic() < give_up, self.screen
            time.sleep(0.02)
        return True

    def episodes(self):
        """A letter for each row of each episode so far: o where the operator had taken over, or x."""
        return self._rows.read_text().split()

    def rows(self):
        return "".join(self.episodes())

    def packets(self):
        return sum(map(len, self.bench.goals().values()))

    def let_it_move(self, packets):
        enough = self.packets() + packets
        return self.until(lambda: self.packets() >= enough, agreeing=True)

    def assert_still_since(self, before, ticks):
        now = self.bench.goals()
        for name in before:
            # A leader that is made to hold again is sent the pose that it is in, up to three times.
            steps = np.abs(np.diff(now[name][max(len(before[name]) - 1, 0) :], axis=0))
            moves = np.count_nonzero((steps > 0.004).any(axis=1))
            assert moves <= ticks + 3 * (name == LEADER), (name, moves, self.screen)

    def _agree(self, key):
        before = self.bench.goals()
        if not self.answered:
            assert self.packets() == sum(map(len, self._at_first.values())), self.screen
        time.sleep(0.1)
        self.assert_still_since(before, ticks=0)
        self.pending_answer()
        self.answered = len(self.screen)
        self.type(key)
