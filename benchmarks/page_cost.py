"""The share of a training's time that goes into keeping its page current.

python benchmarks/page_cost.py DATA OUT
"""

import time
from pathlib import Path

import tyro

from robotstack.training.monitor import RunMonitor
from robotstack.training.recipes import make_config, train


def main(data: Path, out: Path, /, steps: int = 600):
    pages, write_page = [], RunMonitor._write_page

    def timed(monitor, live):
        started = time.perf_counter()
        write_page(monitor, live)
        pages.append((started, time.perf_counter()))

    RunMonitor._write_page = timed
    train(make_config("act", data=data, out=out, steps=steps))
    spent, training = sum(end - start for start, end in pages), pages[-1][1] - pages[0][0]
    print(f"{len(pages)} pages took {spent:.2f} s of the {training:.0f} s of updates: {spent / training:.2%}")
    print(f"The last has {(out / 'report.html').stat().st_size / 1e3:.0f} kB.")


if __name__ == "__main__":
    tyro.cli(main)
