"""What it costs a training to keep its page current.

python benchmarks/page_cost.py DATA OUT

The policy takes the simulator's state, which makes the run quick. Its page has as many joints, predictions
and rows of log as the demo's.
"""

import time
from pathlib import Path

import tyro

from robotstack.training.monitor import RunMonitor
from robotstack.training.recipes import make_config, train


def main(data: Path, out: Path, /):
    seconds, write_page = [], RunMonitor._write_page

    def timed(monitor, live):
        started = time.thread_time()
        write_page(monitor, live)
        seconds.append(time.thread_time() - started)

    RunMonitor._write_page = timed
    train(make_config("act", data=data, out=out, encoder="state", steps=200, log_every=2, validate_every=25))
    print(
        f"Of {len(seconds)} pages, the first took {seconds[0]:.3f} s of CPU time, and the last {seconds[-1]:.3f} s."
    )
    print(f"The last has {(out / 'report.html').stat().st_size / 1e3:.0f} kB.")


if __name__ == "__main__":
    tyro.cli(main)
