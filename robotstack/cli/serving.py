"""This module holds the commands `serve` and `export`."""

from pathlib import Path
from typing import Literal

from robotstack.cli.parsing import command
from robotstack.policies.runs import Which


@command
def serve_command(
    run: Path,
    /,
    host: str = "127.0.0.1",
    port: int = 8000,
    checkpoint: Which = "auto",
    device: str = "auto",
    eager: bool = False,
) -> None:
    """Serve a run in openpi's WebSocket protocol, until Ctrl-C. A request may take up to 32 MiB.

    eval, deploy, trial and record then take ws://HOST:PORT in place of the run.

    Args:
        run: A run's folder.
        host: The address to listen on. Any but a loopback one needs a key in ROBOTSTACK_API_KEY.
        port: 0 takes a free one.
        checkpoint: auto is the best checkpoint of a run that selected one, and otherwise the last.
        device: auto (a GPU where there is one), cpu, cuda or cuda:N.
        eager: On a GPU, run plain float32 PyTorch.
    """
    import threading

    from robotstack.serving.server import serving

    with serving(run, host, port, checkpoint=checkpoint, device=device, eager=eager) as address:
        print(f"Serving {run} at {address}. Ctrl-C stops it.", flush=True)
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
