"""`robotstack study`."""

from pathlib import Path

from robotstack.cli.parsing import command
from robotstack.cli.printing import print_study, print_table
from robotstack.core.errors import RobotstackError


@command
def main(
    file: Path,
    /,
    out: Path | None = None,
    dry_run: bool = False,
    shard: str | None = None,
    ray: str | None = None,
    workers: int | None = None,
    cpus: int | None = None,
    gpus: float | None = None,
    race: bool = False,
) -> None:
    """Run a grid of encoders, tasks, methods and seeds, and write its report.

    The same command continues where it stopped, and a widened grid runs only what is new.

    Args:
        file: A study file, such as sim/quick.toml.
        out: Receives the data, runs, results and report.html.
        dry_run: Only check the file. List the jobs, the disk and time that they need on this machine, and the
            smallest difference that they can detect.
        shard: I/N, from 0/N: run one of N parts, as in a job array.
        ray: `local` starts Ray on this machine. An address, or `auto`, joins a cluster.
        workers: Jobs at once on this machine. By default, as many as its cores and GPUs allow.
        cpus: Cores for each job. Overrides the file.
        gpus: GPUs for each job, which may be a fraction. Overrides the file.
        race: Evaluate in rounds, and only those encoders that may still come first.
    """
    from robotstack.studies.study import preview_study, run_study

    if dry_run:
        if ray:
            raise RobotstackError("A dry run starts no job, and times this machine alone. Leave out --ray.")
        preview = preview_study(file, out, shard=shard, workers=workers, cpus=cpus, gpus=gpus, race=race)
        print_table(
            [(job.kind, "done" if job.id in preview.done else "to do", job.label) for job in preview.jobs]
        )
        print(preview)
        return
    if out is None:
        raise RobotstackError("The study needs a folder. Give one with --out.")
    result = run_study(file, out, shard=shard, ray=ray, workers=workers, cpus=cpus, gpus=gpus, race=race)
    print_study(result.answers, out)
    if result.failures:
        label, reason = result.failures[0]
        raise RobotstackError(
            f"Failed jobs: {len(result.failures)}. The report lists them, and the same command tries "
            f"them again. The first was {label}: {reason}"
        )
