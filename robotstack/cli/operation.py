"""This module holds the commands that operate a robot, or serve or export a policy for one."""

import threading
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from typing import Literal

import tyro

from robotstack.cli.parsing import CommandLine, command
from robotstack.core.chunks import Execution
from robotstack.policies.runs import Which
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


def serve_command(line: CommandLine) -> None:
    from robotstack.serving.server import serving

    arguments = line.parse(serving, positional=("run",))
    with serving(**arguments) as address:
        print(f"Serving {arguments['run']} at {address}. Ctrl-C stops it.", flush=True)
        threading.Event().wait()


@command
def export_command(
    run: Path,
    /,
    out: Path,
    to: Literal["onnx"] = "onnx",
    checkpoint: Which = "auto",
    tasks: tuple[str, ...] = (),
) -> None:
    """Write a run as one file, from uint8 frames and joints to actions, which needs only onnxruntime.

    Args:
        run: A run's folder.
        out: The new file, such as cube.onnx.
        to: The format.
        checkpoint: auto is the best checkpoint of a run that selected one, and otherwise the last.
        tasks: With several tasks, more sentences for the file to take, beside those that the run learned.
    """
    from robotstack.serving.export import export_onnx

    difference = export_onnx(run, out, checkpoint=checkpoint, tasks=tasks)
    print(f"Wrote {out}. On three test observations, its actions are within {difference:.1e} of the run's.")
