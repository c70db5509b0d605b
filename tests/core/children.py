"""What the children of test_process.py run. It imports little, so that they start quickly."""

import os
import signal
import sys

from robotstack.core.messages import RobotstackError


def echo(connection, greeting):
    connection.send((greeting, os.environ.get("MARK"), "pytest" in sys.modules))
    while True:
        connection.send(connection.recv())


def fail(connection, expected):
    raise RobotstackError("Plug it in.") if expected else ZeroDivisionError


def hang(connection):
    signal.pause()
