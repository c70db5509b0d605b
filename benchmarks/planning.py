"""This script times the planning of Burns's study, and of the same with ten times the seeds.

python benchmarks/planning.py
"""

import time
from dataclasses import replace

from robotstack.studies.config import read_study
from robotstack.studies.plan import Plan

if __name__ == "__main__":
    study = read_study("sim/burns.toml")
    for seeds in (3, 30):
        started = time.process_time()
        jobs = Plan(replace(study, seeds=tuple(range(seeds)))).jobs
        print(f"{len(jobs):,} jobs in {time.process_time() - started:.2f} s")
