"""This module runs a study file: each job runs once, as soon as the jobs that it needs have finished."""

import itertools
import math
import time
from collections.abc import Iterable, Sequence
from concurrent.futures import FIRST_COMPLETED, wait
from contextlib import closing
from dataclasses import dataclass
from graphlib import TopologicalSorter
from pathlib import Path

from robotstack.core.config import bounded
from robotstack.core.messages import notify, progress, warn
from robotstack.reporting.measurements import group_by
from robotstack.studies.jobs import Job, StudyFolder
from robotstack.studies.plan import Plan, read_plan
from robotstack.studies.power import designs
from robotstack.studies.race import eliminations
from robotstack.studies.runners import LocalRunner, RayRunner, Runner, Workers
from robotstack.studies.worker import JobBatch

Failures = list[tuple[str, str]]
"""Each failed job's label, and the reason."""


@dataclass(frozen=True)
class StudyResult:
    answers: list[str]
    """The conclusions with which the report opens."""
    failures: Failures


@bounded
def run_study(
    file: str | Path,
    out: str | Path,
    *,
    shard: str | None = None,
    ray: str | None = None,
    workers: Workers | None = None,
    cpus: int | None = None,
    gpus: float | None = None,
    race: bool = False,
) -> StudyResult:
    """Run a grid of encoders, tasks, methods and seeds, and write its report.

    The same command continues where it stopped, and a widened grid runs only what is new.

    Args:
        file: A study file, such as sim/quick.toml.
        shard: I/N, from 0/N: run one of N parts, as in a job array.
        ray: `local` starts Ray on this machine. An address, or `auto`, joins a cluster.
        workers: Jobs at once on this machine. By default, as many as its cores and GPUs allow.
        cpus: Cores for each job. Overrides the file.
        gpus: GPUs for each job, which may be a fraction. Overrides the file.
        race: Evaluate in rounds, and only those encoders that may still come first.
    """
    from robotstack.studies.report import write_study_report  # its plots and statistics would slow --help

    folder = StudyFolder(Path(out).expanduser().absolute())
    plan = read_plan(file, race, out, cpus=cpus, gpus=gpus)
    jobs, resources = plan.shard(shard), plan.study.resources
    if not _pending(plan, jobs, folder):
        with folder.claim(plan.manifest()):
            return StudyResult(write_study_report(folder.path, plan.study.names), [])
    folder.require_free()  # a mistake is refused before the folder is made
    plan.check()
    for design in designs(plan):
        (warn if design.too_small else notify)(str(design))
    for name in plan.changes.names:
        notify(f"Since this study began, {name} changed. Its earlier results with that are set aside.")
    runner = RayRunner(resources, ray, workers) if ray else LocalRunner(resources, workers)
    with closing(runner), folder.claim(plan.manifest()):
        left, logs = _pending(plan, jobs, folder), folder.path / "logs"
        notify(f"{len(left)} of {len(plan.jobs)} jobs are to be run. Their logs are in {logs}.")
        failures = _run_rounds(plan, folder, runner) if plan.study.race else _run(left, folder, runner)
        if plan.in_pilot and not failures:
            plan = read_plan(file, race, out, cpus=cpus, gpus=gpus)
            with folder.locked():
                folder.write_manifest(plan.manifest())
            notify(
                "The pilot has finished. The other episodes go to the conditions in which encoders differed."
            )
            failures = _run(_pending(plan, plan.jobs.values(), folder), folder, runner)
        return StudyResult(write_study_report(folder.path, plan.study.names), failures)


def _pending(plan: Plan, jobs: Iterable[Job], folder: StudyFolder) -> list[Job]:
    """Return the jobs that have no result, less the evaluations of encoders that were eliminated."""
    policies = list(plan.policies.values())
    eliminated = eliminations(policies, folder.results(plan.rounds))
    still_in = {entry.job for entry in policies if (entry.variant, entry.encoder) not in eliminated}
    wanted = (job for job in jobs if job.kind != "evaluate" or job.needs[0] in still_in)
    return [job for job in wanted if not folder.done(job.id)]


def _run_rounds(plan: Plan, folder: StudyFolder, runner: Runner) -> Failures:
    """Evaluate in rounds, the first of which comes with the training. A failed job is not tried again."""
    parts = [jobs for entry in plan.policies.values() for jobs in entry.rounds.values()]
    by_round = itertools.zip_longest(*parts)
    rounds = [[plan.rounds[key] for key in dict.fromkeys(keys) if key] for keys in by_round]
    rounds.append([job for job in plan.jobs.values() if job.kind == "evaluate"])
    rounds[0] = [*(job for job in plan.jobs.values() if job.kind != "evaluate"), *rounds[0]]
    failures: Failures = []
    failed_runs: set[str] = set()
    for number, jobs in enumerate(rounds, 1):
        if jobs := [job for job in _pending(plan, jobs, folder) if not failed_runs.intersection(job.needs)]:
            notify(f"Round {number} of {len(rounds)}.")
            failures += _run(jobs, folder, runner)
            failed = (job for job in jobs if not folder.done(job.id))
            failed_runs |= {job.needs[0] for job in failed if job.kind == "evaluate"}
    return failures


def _run(jobs: Sequence[Job], folder: StudyFolder, runner: Runner) -> Failures:
    """Submit each batch once those before it have ended. A job that needs a failed one is passed over."""
    batches, batch_of = group_by(jobs, "batch"), {job.id: job.batch for job in jobs}
    order: TopologicalSorter[str] = TopologicalSorter()
    for job in jobs:
        order.add(job.batch, *(batch_of[need] for need in job.needs if need in batch_of))
    order.prepare()
    running, failures, left, started = {}, [], len(jobs), time.monotonic()
    with progress("Jobs", len(jobs)) as advance:
        while order.is_active():
            ended = []
            for key in order.get_ready():
                if ready := tuple(job for job in batches[key] if all(map(folder.done, job.needs))):
                    gpus = 0 if ready[0].kind == "record" else runner.gpus
                    running[runner.submit(JobBatch(folder, ready, runner.cpus, gpus))] = ready
                else:
                    ended.append(key)
            for future in () if ended else wait(running, return_when=FIRST_COMPLETED).done:
                attempted = running.pop(future)
                ended.append(attempted[0].batch)
                for job in (job for job in attempted if not folder.done(job.id)):
                    if crash := future.exception():
                        folder.fail(job, str(crash).strip().splitlines()[-1])
                    reason = folder.failure(job.id) or "It left no result."
                    failures.append((f"{job.kind} {job.label}", reason))
                    warn(f"{job.kind} {job.label} failed: {reason}")
            order.done(*ended)
            count = sum(len(batches[key]) for key in ended)
            left -= count
            minutes = math.ceil((time.monotonic() - started) / (len(jobs) - left) * left / 60)
            advance(count, f"{len(failures)} failed, {minutes:,} min left at this rate")
    return failures
