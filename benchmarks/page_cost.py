"""The CPU time that a training spends on its page each time that it writes it, with new predictions.

python benchmarks/page_cost.py RUN
"""

import sys
import tempfile
import time
from pathlib import Path

from robotstack.reporting.run_history import read_history, write_actions
from robotstack.reporting.run_page import write_run_page

PAGES = 20


def main(run: str) -> None:
    with tempfile.TemporaryDirectory() as scratch:
        page, started = Path(scratch, "report.html"), time.thread_time()
        for _ in range(PAGES):
            history = read_history(run)
            if history.actions:
                write_actions(page.parent, history.actions)
            write_run_page(page, [history], live=True)
        milliseconds = 1e3 * (time.thread_time() - started) / PAGES
        print(f"{milliseconds:.0f} ms for {page.stat().st_size / 1e3:.0f} kB, from {len(history.rows)} rows")


if __name__ == "__main__":
    main(*sys.argv[1:])
