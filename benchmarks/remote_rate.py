"""`deploy ws://...` on the virtual rig, in real time, through a proxy that is slow and drops the connection.

python -m benchmarks.remote_rate runs/flow

The run is one of the simulated ALOHA. The rig's cameras show a test pattern, so this tests timing, not skill.
"""

import os
import pty
import subprocess
import sys
import threading
import tty
from contextlib import closing
from functools import partial
from pathlib import Path
from tempfile import TemporaryDirectory
from unittest.mock import patch

import numpy as np
import tyro

from robotstack.core.terminal import Terminal
from robotstack.hardware.virtual.launch import virtual_rig
from robotstack.hardware.virtual.options import VirtualOptions
from robotstack.runtime.session import Session
from robotstack.serving.client import find_server
from tests.serving.servers import Proxy

ARM_JOINTS = [*range(6), *range(7, 13)]


def deploy(proxy, steps):
    """An operator answers each question after a second. Returns the report, the transitions and the pause."""
    server, transitions, asked_at = find_server(proxy.address), [], []
    keyboard, terminal = pty.openpty()
    tty.setcbreak(terminal)

    def answer(question):
        print(f"Step {len(transitions)}: {question}")
        asked_at.append(len(transitions))
        threading.Timer(1, os.write, [keyboard, b"y" if "y or n" in question else b"\n"]).start()

    def consume(transition):
        transitions.append(transition)
        if transition.index == steps // 3:
            proxy.drop()

    cameras = server.info.cameras
    options = VirtualOptions(
        tuple(cameras), next(iter(cameras.values())), rendered=False, speed=1.0, leaders=False
    )
    with (
        TemporaryDirectory() as folder,
        virtual_rig(f"{folder}/rig.toml", options) as rig,
        patch("robotstack.runtime.session.Terminal", partial(Terminal, terminal)),
        patch("robotstack.core.terminal.notify", answer),
        Session(rig.path) as session,
    ):
        session.resumes_after_outage = True  # as `deploy` sets it
        report = session.play(session.policy(server), 0, steps, consume=consume)
    return report, transitions, asked_at[-1]


def main(run: Path, /, seconds: int = 20, delay: float = 0.1, jitter: float = 0.03):
    command = [sys.executable, "-m", "robotstack", "serve", str(run), "--port", "0"]
    one_thread = os.environ | {"OMP_NUM_THREADS": "1"}
    with subprocess.Popen(command, stdout=subprocess.PIPE, text=True, env=one_thread) as server:
        try:
            address = server.stdout.readline().partition(" at ")[2].split()[0].rstrip(".")
            with closing(Proxy(address, delay, jitter)) as proxy:
                report, transitions, paused = deploy(proxy, 50 * seconds)
        finally:
            server.terminate()
    applied = np.array([transition.step.action[ARM_JOINTS] for transition in transitions])
    steps = 1e3 * np.abs(np.diff(applied, axis=0)).max(1)
    print(f"{report}\nThe rate was {report.rate_hz:.2f} Hz.")
    moving = paused - 1 + np.flatnonzero(steps[paused - 1 :] > 1)[0]
    print(
        f"The largest step of a joint's target: {steps[moving : moving + 10].max():.1f} mrad in the first "
        f"ten steps of motion after the outage, and {steps.max():.1f} mrad in all. The guard allows 60."
    )


if __name__ == "__main__":
    tyro.cli(main)
