"""Runs a study file: each job once, as soon as what it needs is there."""

import itertools
import re
from collections import Counter
from collections.abc import Iterable, Sequence
from concurrent.futures import Future
from contextlib import ExitStack, closing
from dataclasses import dataclass, field, replace
from pathlib import Path
from queue import SimpleQueue
from statistics import fmean

from robotstack.core.errors import RobotstackError, require_between
from robotstack.core.progress import notify, progress, warn
from robotstack.reporting.measurements import group_by
from robotstack.runtime.pool import MAX_WORKERS
from robotstack.studies.checks import check_plan, disk_needs
from robotstack.studies.config import Resources, read_study
from robotstack.studies.jobs import Job, StudyFolder
from robotstack.studies.plan import Plan
from robotstack.studies.power import Design, designs
from robotstack.studies.race import exits
from robotstack.studies.report import write_study_report
from robotstack.studies.runners import LocalRunner, RayRunner, Runner
from robotstack.studies.worker import JobBatch


@dataclass(frozen=True)
class DryRun:
    jobs: list[Job]
    done: set[str]
    encoders: int
    disk: Counter[str]
    """Bytes that are still to be written, by what they hold."""
    time: str = ""
    designs: list[Design] = field(default_factory=list)

    def __str__(self) -> str:
        counts = Counter(job.kind for job in self.jobs)
        kinds = ", ".join(f"{count} {kind}" for kind, count in counts.items())
        lines = [f"{len(self.jobs)} jobs, {len(self.done)} done: {kinds}."]
        if policies := counts["train"] + counts["harden"]:
            lines.append(
                f"Policies an encoder: {policies / self.encoders:g}. "
                f"Evaluations a policy: {counts['evaluate'] / policies:g}."
            )
        parts = ", ".join(f"{name} {size / 1e9:.2f}" for name, size in self.disk.items())
        lines.append(f"Disk: about {self.disk.total() / 1e9:.1f} GB more ({parts or 'nothing'}).")
        return "\n".join(map(str, [*lines, *filter(None, [self.time]), *self.designs]))


@dataclass(frozen=True)
class StudyResult:
    answers: list[str]
    """What the report opens with."""
    failures: list[tuple[str, str]]
    """Each failed job, and why."""


def preview_study(
    file: str | Path,
    out: str | Path | None = None,
    *,
    shard: str | None = None,
    workers: int | None = None,
    cpus: int | None = None,
    gpus: float | None = None,
    race: bool = False,
) -> DryRun:
    """Check the whole file, estimate what is left of it, and write nothing."""
    plan = _plan(file, race)
    jobs = _shard(plan, shard)
    folder = StudyFolder(Path(out).expanduser()) if out else None
    results = {job.id: result for job in jobs if folder and (result := folder.result(job.id))}
    done, left = set(results), [job for job in jobs if job.id not in results]
    require_between(1, MAX_WORKERS, workers=workers)
    resources, specs = _resources(plan, cpus, gpus), check_plan(plan)
    finished = [(plan.jobs[key].kind, result["seconds"]) for key, result in results.items()]
    time = _time_left(finished, left, resources, workers) if left else ""
    return DryRun(jobs, done, len(plan.study.encoders), disk_needs(plan, specs, left), time, designs(plan))


def run_study(
    file: str | Path,
    out: str | Path,
    *,
    shard: str | None = None,
    ray: str | None = None,
    workers: int | None = None,
    cpus: int | None = None,
    gpus: float | None = None,
    race: bool = False,
) -> StudyResult:
    """Run the jobs that have no result yet, and write the report. The arguments are `robotstack study`'s."""
    plan, folder = _plan(file, race), StudyFolder(Path(out).expanduser().absolute())
    resources, failures = _resources(plan, cpus, gpus), []
    jobs = _shard(plan, shard)
    with ExitStack() as stack:
        runner: Runner | None = None
        if _left(plan, jobs, folder):  # a mistake is refused before the folder is made
            folder.require_free()
            check_plan(plan)
            for design in designs(plan):
                (warn if design.too_small else notify)(str(design))
            runner = RayRunner(resources, ray, workers) if ray else LocalRunner(resources, workers)
            stack.enter_context(closing(runner))
        stack.enter_context(folder.claim(plan.manifest()))
        if runner:
            left, logs = _left(plan, jobs, folder), folder.path / "logs"
            notify(f"{len(left)} of {len(plan.jobs)} jobs are to be run. Their logs are in {logs}.")
            failures = _race(plan, folder, runner) if plan.study.race else _run(left, folder, runner)
        return StudyResult(write_study_report(folder.path), failures)


def _resources(plan: Plan, cpus: int | None, gpus: float | None) -> Resources:
    given = {name: value for name, value in {"cpus": cpus, "gpus": gpus}.items() if value is not None}
    return replace(plan.study.resources, **given)  # type: ignore[arg-type]


def _left(plan: Plan, jobs: Iterable[Job], folder: StudyFolder) -> list[Job]:
    """Those with no result, but for the evaluations of encoders that have left a race."""
    policies = plan.manifest().policies
    out = exits(policies, {job: result for job in plan.rounds if (result := folder.result(job))})
    gone = [entry for entry in policies if (entry.variant, entry.encoder) in out]
    still_in = {
        entry.job for entry in policies if (entry.variant, entry.encoder) not in out
    }  # under any name
    spared = {entry.job for entry in gone} - still_in
    return [
        job
        for job in jobs
        if not (folder.done(job.id) or (job.kind == "evaluate" and job.needs[0] in spared))
    ]


def _race(plan: Plan, folder: StudyFolder, runner: Runner) -> list[tuple[str, str]]:
    """The first round comes with the training. What has failed is tried once, as in any study."""
    parts = [jobs for entry in plan.manifest().policies for jobs in entry.rounds.values()]
    rounds = [
        [plan.rounds[key] for key in dict.fromkeys(keys) if key] for keys in itertools.zip_longest(*parts)
    ]
    rounds.append([job for job in plan.jobs.values() if job.kind == "evaluate"])
    rounds[0] = [*(job for job in plan.jobs.values() if job.kind != "evaluate"), *rounds[0]]
    failures: list[tuple[str, str]] = []
    broken: set[str] = set()  # runs
    for number, jobs in enumerate(rounds, 1):
        if jobs := [job for job in _left(plan, jobs, folder) if not broken.intersection(job.needs)]:
            notify(f"Round {number} of {len(rounds)}.")
            failures += _run(jobs, folder, runner)
            broken |= {job.needs[0] for job in jobs if job.kind == "evaluate" and not folder.done(job.id)}
    return failures


def _plan(file: str | Path, race: bool = False) -> Plan:
    study = read_study(file)
    try:
        return Plan(replace(study, race=race or study.race))
    except RobotstackError as error:
        raise RobotstackError(f"{file}: {error}") from error


def _shard(plan: Plan, shard: str | None) -> list[Job]:
    """Every Nth batch of policies or probes, with their evaluations and with all that they need."""
    jobs = list(plan.jobs.values())
    if shard is None:
        return jobs
    if plan.study.race:
        raise RobotstackError(
            "Each round of a race needs every encoder's results. Use --ray in place of --shard."
        )
    match = re.fullmatch(r"([0-9]{1,6})/([0-9]{1,6})", shard)
    if not match or int(match[1]) >= int(match[2]):
        raise RobotstackError(f"--shard is {shard!r}. Give I/N with I from 0 to N - 1, such as 0/4.")
    batches = list(dict.fromkeys(job.batch for job in jobs if job.kind in ("train", "probe")))
    ours = set(batches[int(match[1]) :: int(match[2])])
    chosen = {job.id for job in jobs if job.batch in ours}
    for kind in "harden", "evaluate":
        chosen |= {job.id for job in jobs if job.kind == kind and job.needs[0] in chosen}
    for job in reversed(jobs):
        chosen.update(job.needs if job.id in chosen else ())
    return [job for job in jobs if job.id in chosen]


def _run(jobs: Sequence[Job], folder: StudyFolder, runner: Runner) -> list[tuple[str, str]]:
    waiting = group_by(jobs, "batch")
    batch_of = {job.id: job.batch for job in jobs}
    blockers: dict[str, set[str]] = {key: set() for key in waiting}
    followers: dict[str, dict[str, None]] = {key: {} for key in waiting}
    for job in jobs:
        for earlier in (batch_of[need] for need in job.needs if need in batch_of):
            blockers[job.batch].add(earlier)
            followers[earlier][job.batch] = None
    ended: SimpleQueue[tuple[str, Future[None] | None]] = SimpleQueue()
    attempted: set[str] = set()

    def start(keys: Iterable[str]) -> None:
        for key in keys:
            ready = tuple(job for job in waiting[key] if all(map(folder.done, job.needs)))
            attempted.update(job.id for job in ready)
            if ready:
                batch = JobBatch(folder, ready, runner.cpus, 0 if ready[0].kind == "record" else runner.gpus)
                runner.submit(batch).add_done_callback(lambda future, key=key: ended.put((key, future)))  # type: ignore[misc]
            else:
                ended.put((key, None))

    failures = []
    start([key for key in waiting if not blockers[key]])
    with progress("Jobs", len(jobs)) as advance:
        for _ in range(len(waiting)):
            key, future = ended.get()
            for job in (job for job in waiting[key] if job.id in attempted and not folder.done(job.id)):
                if future and future.exception():
                    folder.fail(job, str(future.exception()).strip().splitlines()[-1])
                failures.append((f"{job.kind} {job.label}", folder.failure(job.id) or "It left no result."))
                warn("{} failed: {}".format(*failures[-1]))
            for follower in followers[key]:
                blockers[follower].remove(key)
            start(follower for follower in followers[key] if not blockers[follower])
            advance(len(waiting[key]), f"{len(failures)} failed")
    return failures


def _time_left(
    finished: Sequence[tuple[str, float]], left: Sequence[Job], resources: Resources, workers: int | None
) -> str:
    """Say how long the jobs that are left will take, if each takes the mean time of its finished kind."""
    means = {kind: fmean(own for of, own in finished if of == kind) for kind, _ in finished}
    if not (counted := [means[job.kind] for job in left if job.kind in means]):
        return "Time: unknown until jobs like those that are left have finished in --out."
    at_once = LocalRunner(resources, workers).workers  # it starts no process until it is given a job
    text = f"Time: about {sum(counted) / at_once / 60:.0f} minutes more, with {at_once} jobs at once."
    unknown = dict.fromkeys(job.kind for job in left if job.kind not in means)
    return text + (f" Not counted, since none has finished: {', '.join(unknown)}." if unknown else "")
