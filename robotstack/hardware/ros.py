"""This module talks to an arm's Interbotix node through `ros_bridge.py`, which runs in ROS's Python.

Each arm has a bridge of its own, so a node that hangs holds up no other.
"""

import json
import os
import select
import shutil
import socket
import subprocess
import sys
import tempfile
import time
from collections.abc import Sequence
from contextlib import ExitStack, suppress
from pathlib import Path
from typing import Any, NamedTuple

from robotstack.core.messages import RobotstackError
from robotstack.hardware import ros_bridge

PYTHON_VARIABLE = "ROBOTSTACK_ROS_PYTHON"
SYSTEM_PYTHON = "/usr/bin/python3"
"""The Python for which Ubuntu's and Debian's ROS are built."""


class Deadlines(NamedTuple):
    """All deadlines are in seconds."""

    state: float
    """The silence after which a node counts as dead."""
    outage: float = 2.0
    """The silence, while nobody was reading, after which a node may have been restarted."""
    load: float = 30.0
    connect: float = 5.0
    """The time for each step of connecting. In ROS 2, nodes take a second or two to discover each other."""
    call: float = 1.0
    slow_call: float = 10.0
    """A change of mode is many writes to each motor, and a node waits a second for each that it reboots."""


class JointState(NamedTuple):
    name: list[str]
    position: list[float]
    velocity: list[float]
    effort: list[float]
    age: float
    """Seconds since it reached the bridge."""


class Bridge:
    """Opening and closing a bridge leave the arm as it is. Any failure is a timely RobotstackError."""

    def __init__(self, name: str, port: str, deadlines: Deadlines) -> None:
        self.deadlines = deadlines
        self._arm, namespace = f"{name} ({port} in ROS)", f"/{port.strip('/')}"
        self._requests = 0
        self._start(namespace, deadlines)
        failures = {
            "join": "ROS does not answer ({}). Park the arms, and start their launch file.",
            "find": f"No Interbotix node answers in the namespace {namespace} ({{}}). Correct that port in "
            "the rig file, or park the arm and start its node.",
            "link": f"The node of {self._arm} takes no goals, or publishes no {namespace}/joint_states "
            "({}). Check that it still runs, and that its motor config has publish_states.",
        }
        with ExitStack() as on_failure:
            on_failure.callback(self.close)
            for step, failure in failures.items():
                self._ask(step, deadlines.connect, failure)
            on_failure.pop_all()
        self._answered_at, self._outages_known_until = 0.0, time.monotonic()

    def state(self, fresh: bool = False) -> JointState:
        """Return the newest state. Wait only for one newer than the last call or, if `fresh`, than now."""
        self._require_open()
        after = time.monotonic() if fresh else self._answered_at
        while True:
            now = time.monotonic()
            state = json.loads(self._mailbox.recv(ros_bridge.PACKET_BYTES, socket.MSG_PEEK))
            received_at, outage_began = state.pop("received_at"), state.pop("outage_began")
            # A node has one thread, and publishes nothing while it serves a call.
            silent = now - max(received_at, self._answered_at) > self.deadlines.state
            if silent or outage_began > self._outages_known_until:
                self._outages_known_until = now
                raise self._ended() or RobotstackError(
                    f"{self._arm} {'has' if silent else 'had for a while'} stopped publishing its joint "
                    "state. Arms that have power hold their pose. Check its node and its USB cable."
                )
            if received_at >= after:
                return JointState(**state, age=max(now - received_at, 0.0))
            time.sleep(0.001)

    def publish(self, topic: str, **fields: Any) -> None:
        """Send a message without waiting."""
        self._send("publish", None, self.deadlines.state, topic=topic, fields=fields)

    def call(self, service: str, wanted: Sequence[str] = (), **fields: Any) -> dict[str, Any]:
        """Call a service, and return the `wanted` fields of its response."""
        slow = service in ("set_operating_modes", "reboot_motors")
        response = self._ask(
            "call",
            self.deadlines.slow_call if slow else self.deadlines.call,
            f"The node of {self._arm} failed in {service} ({{}}). Arms that have power hold their pose. "
            "Support this one, and check its node and its USB cable.",
            service=service,
            fields=fields,
            wanted=wanted,
        )
        self._answered_at = self._outages_known_until = time.monotonic()
        return response

    def _require_open(self) -> None:
        if self._log.closed:
            raise RobotstackError(f"{self._arm} has been closed. Open the rig again.")

    def _start(self, namespace: str, deadlines: Deadlines) -> None:
        failures = []
        for python in _pythons():
            with ExitStack() as stack:
                try:
                    self._spawn(python, stack)
                    self._ask("load", deadlines.load, "{}", namespace=namespace, outage=deadlines.outage)
                except (OSError, RobotstackError) as error:
                    failures.append(f"{python}: {error}")
                    continue
                self.close = stack.pop_all().close
                return
        raise RobotstackError(
            f"No Python loads ROS and interbotix_xs_msgs ({'; '.join(failures)}). Source the Interbotix "
            f"workspace in this terminal, set {PYTHON_VARIABLE} to the Python that ROS was built for, or "
            'set driver = "dynamixel" in the rig file, which needs no ROS.'
        )

    def _spawn(self, python: str, stack: ExitStack) -> None:
        self._log = stack.enter_context(tempfile.TemporaryFile())  # noqa: SIM115 (the stack closes it)
        self._channel, channel = socket.socketpair(type=socket.SOCK_SEQPACKET)
        mailbox_in, self._mailbox = socket.socketpair(type=socket.SOCK_DGRAM)
        stack.enter_context(self._channel).setblocking(False)
        stack.enter_context(self._mailbox)
        with channel, mailbox_in:
            descriptors = [each.fileno() for each in (channel, mailbox_in, self._mailbox)]
            self._process = subprocess.Popen(
                [python, ros_bridge.__file__, *map(str, descriptors)],
                pass_fds=descriptors,
                stdin=subprocess.DEVNULL,
                stdout=self._log,
                stderr=self._log,
                start_new_session=True,  # out of reach of the terminal's Ctrl-C, even while it starts
            )
        stack.callback(self._stop)

    def _stop(self) -> None:
        with suppress(OSError):
            self._channel.shutdown(socket.SHUT_RDWR)
        try:
            self._process.wait(timeout=2.0)
        except subprocess.TimeoutExpired:
            self._process.kill()
            self._process.wait()

    def _send(self, method: str, number: int | None, seconds: float, **arguments: Any) -> None:
        self._require_open()
        request = {"method": method, "number": number, "expires": time.monotonic() + seconds, **arguments}
        try:
            self._channel.send(json.dumps(request).encode(), socket.MSG_NOSIGNAL)
        except OSError as error:
            raise self._ended() or RobotstackError(
                f"The bridge to {self._arm} takes no more requests. Arms that have power hold their pose. "
                "Check its node, and repeat the command."
            ) from error

    def _ask(self, method: str, seconds: float, failure: str, **arguments: Any) -> Any:
        """Send a request and return its result. `failure` is the error's message, with `{}` for the cause."""
        self._requests += 1
        self._send(method, self._requests, seconds, **arguments)
        expires, cause = time.monotonic() + seconds, f"no answer in {seconds:g} s"
        poller = select.poll()
        poller.register(self._channel, select.POLLIN)
        while poller.poll(max(expires - time.monotonic(), 0) * 1000):
            try:
                reply = json.loads(self._channel.recv(ros_bridge.PACKET_BYTES))
            except (OSError, ValueError) as error:  # the bridge has hung up
                self._stop()
                raise self._ended() or RobotstackError(failure.replace("{}", str(error))) from error
            if reply["number"] == self._requests:  # any other came after its deadline, or after Ctrl-C
                if "result" in reply:
                    return reply["result"]
                cause = reply["error"]
                break
        raise RobotstackError(failure.replace("{}", cause))

    def _ended(self) -> RobotstackError | None:
        if self._process.poll() is None:
            return None
        self._log.seek(0)
        last_words = self._log.read().decode(errors="replace").strip().rpartition("\n")[2]
        return RobotstackError(
            f"The bridge to {self._arm} ended with status {self._process.returncode} "
            f"({last_words or 'it printed nothing'}). Arms that have power hold their pose."
        )


def _pythons() -> list[str]:
    """List the Pythons that may be ROS's. Ours comes last, since Noetic loads in 3.11 and then hangs."""
    if chosen := os.environ.get(PYTHON_VARIABLE):
        return [chosen]
    ours = Path(sys.executable).parent
    on_path = [shutil.which("python3", path=folder) for folder in os.get_exec_path() if Path(folder) != ours]
    found = [python for python in (SYSTEM_PYTHON, *on_path, sys.executable) if python]
    # /bin is often /usr/bin, while a virtual environment's Python differs from the one that it links to.
    return list(dict.fromkeys(str(Path(python).parent.resolve() / Path(python).name) for python in found))
