"""`robotstack serve`."""

from pathlib import Path

from robotstack.cli.parsing import command
from robotstack.policies.runs import Which


@command
def main(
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

    from robotstack.runtime.server import serving

    with serving(run, host, port, checkpoint=checkpoint, device=device, eager=eager) as address:
        print(f"Serving {run} at {address}. Ctrl-C stops it.", flush=True)
        threading.Event().wait()
