"""This module holds the commands `serve` and `export`."""

import threading
from pathlib import Path
from typing import Literal

from robotstack.cli.parsing import CommandLine, command
from robotstack.policies.runs import Which


def serve_command(line: CommandLine) -> None:
    from robotstack.serving.server import serving

    arguments = line.parse(serving, positional=("run",))
    with serving(**arguments) as address:
        print(f"Serving {arguments['run']} at {address}. Ctrl-C stops it.", flush=True)
        threading.Event().wait()


@command
def export_command(run: Path, /, out: Path, to: Literal["onnx"] = "onnx", checkpoint: Which = "auto") -> None:
    """Write a run as one file, from uint8 frames and joints to actions, which needs only onnxruntime.

    Args:
        run: A run's folder.
        out: The new file, such as cube.onnx.
        to: The format.
        checkpoint: auto is the best checkpoint of a run that selected one, and otherwise the last.
    """
    from robotstack.serving.export import export_onnx

    difference = export_onnx(run, out, checkpoint=checkpoint)
    print(f"Wrote {out}. On two test observations, its actions are within {difference:.1e} of the run's.")
