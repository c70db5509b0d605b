"""This module holds the commands `record`, `teleop`, `replay` and `deploy`."""

from dataclasses import dataclass
from functools import partial

import tyro

from robotstack.cli.parsing import CommandLine
from robotstack.core.chunks import Execution
from robotstack.runtime.commands import deploy, replay, teleop
from robotstack.runtime.record import record


@dataclass(frozen=True)
class LiveExecution(Execution):
    """A command that drives a robot meets its latency, and has no flag to choose one."""

    latency: tyro.conf.Suppress[int] = 0


@dataclass(frozen=True)
class _SessionFlags:
    protocol: str | None = None
    """A simulated task's protocol. By default, that of the run or the episode, or else the task's first."""
    view: str | None = None
    """Show the cameras and the joints in Rerun: `window`, or an .rrd file to write."""
    yes: bool = False
    """Let a real robot move though there is no terminal to ask in. It waives no mismatch."""


def record_command(line: CommandLine) -> None:
    any_operator = partial(record, operator=None)  # the command suits it to the robot, and Python does not
    any_operator.__doc__ = record.__doc__
    print(line.call(any_operator))


def teleop_command(line: CommandLine) -> None:
    print(line.call(teleop, options=_SessionFlags()) or "Stopped.")


def replay_command(line: CommandLine) -> None:
    print(line.call(replay, positional=("source",), options=_SessionFlags()) or "Stopped.")


def deploy_command(line: CommandLine) -> None:
    arguments = line.parse(
        deploy,
        positional=("run",),
        omit=("report", "frames", "on_quit"),
        execution=LiveExecution(),
        options=_SessionFlags(),
    )
    deploy(**arguments, report=partial(print, flush=True))
