"""This module answers `study --dry-run`: it lists the jobs, and estimates their disk space and time."""

import math
from collections import Counter
from collections.abc import Mapping, Sequence
from pathlib import Path
from statistics import fmean
from typing import Any

from robotstack.core.config import bounded
from robotstack.core.messages import RobotstackError
from robotstack.core.robot import RobotSpec
from robotstack.encoders.catalogue import catalogue
from robotstack.reporting.measurements import group_by
from robotstack.runtime.environments import EnvConfig
from robotstack.studies.jobs import Job, Results, StudyFolder
from robotstack.studies.plan import Plan
from robotstack.studies.power import designs
from robotstack.studies.runners import LocalRunner, Workers
from robotstack.training.recipes import find_method, make_config

# These are rough sizes in bytes.
_JPEG_PIXEL, _ROW, _EVALUATION = 0.45, 3e3, 5e4
_ENCODER, _LARGE_ENCODER = 1e8, 3.5e8
_PIXELS_A_TOKEN = 16 * 16


@bounded
def preview(
    plan: Plan, out: Path | None, shard: str | None, workers: Workers | None
) -> tuple[list[tuple[str, str, str]], list[str]]:
    """Check a plan and write nothing. Return each job's kind, state and label, and a summary's lines."""
    jobs, specs = plan.shard(shard), plan.check()
    results = StudyFolder(out.expanduser()).results(job.id for job in jobs) if out else {}
    left, counts = [job for job in jobs if job.id not in results], Counter(job.kind for job in jobs)
    kinds = ", ".join(f"{count} {kind}" for kind, count in counts.items())
    lines = [f"{len(jobs)} jobs, {len(results)} done: {kinds}."]
    if policies := counts["train"] + counts["harden"]:
        lines.append(
            f"Policies an encoder: {policies / len(plan.study.encoders):g}. "
            f"Evaluations a policy: {counts['evaluate'] / policies:g}."
        )
    disk = disk_needs(plan, specs, left)
    parts = ", ".join(f"{name} {size / 1e9:.2f}" for name, size in disk.items())
    lines.append(f"Disk: about {disk.total() / 1e9:.1f} GB more ({parts or 'nothing'}).")
    if left:
        lines.append(time_left(plan, left, results, workers))
    rows: Any = [(job.kind, "done" if job.id in results else "to do", job.label) for job in jobs]
    return rows, [*lines, *map(str, designs(plan))]


def time_left(plan: Plan, left: Sequence[Job], results: Results, workers: int | None) -> str:
    """Say how long these jobs will take, if each takes as long as the mean finished job of its kind."""
    finished = group_by((plan.jobs[key] for key in results), "kind")
    means = {kind: fmean(results[job.id]["seconds"] for job in own) for kind, own in finished.items()}
    if not (seconds := [means[job.kind] for job in left if job.kind in means]):
        return "Time: unknown until a job like those that are left has finished in --out."
    try:
        at_once = LocalRunner(plan.study.resources, workers).workers  # it starts no process without a job
    except RobotstackError as error:  # a cluster's login node may lack the GPU
        return f"Time: unknown, since the study cannot run on this machine. {error}"
    minutes = math.ceil(sum(seconds) / min(at_once, len(seconds)) / 60)
    what = "Time of the pilot" if plan.in_pilot else "Time"
    text = f"{what}: roughly {minutes:,} min more, going by the finished jobs, with {at_once} at once."
    unknown = dict.fromkeys(job.kind for job in left if job.kind not in means)
    return text + (f" Not counted, since none has finished: {', '.join(unknown)}." if unknown else "")


def disk_needs(plan: Plan, specs: Mapping[EnvConfig, RobotSpec], jobs: Sequence[Job]) -> Counter[str]:
    """Estimate how many bytes these jobs add, by what the bytes hold."""
    sources = {str(source.folder or source.key): source for source in plan.sources}
    needs: Counter[str] = Counter()
    frozen, buffer = {}, 0
    for job in jobs:
        recipe = job.settings.get("recipe", {})
        row = catalogue().get(recipe.get("encoder", ""))
        width = row.size if row else 768
        if job.kind in ("record", "encode"):
            source = sources[job.settings.get("folder") or job.settings["recording"]]
            frames, sizes = source.frame_sizes(specs)
            pixels = sum(map(math.prod, sizes))
        if job.kind == "record":
            needs["episodes"] += int(job.settings["episodes"] * frames * (pixels * _JPEG_PIXEL + _ROW))
        elif job.kind == "encode":
            config: Any = make_config(**recipe)
            # BC's settings choose its feature, and every other method has its own.
            width_of_tokens = getattr(config.model, "token_width", None)
            tokens = width_of_tokens or find_method(config.method).feature == "tokens"
            values = pixels / _PIXELS_A_TOKEN * 2 if tokens else len(sizes) * 4
            views = (recipe["demos"] or len(source.episodes)) * frames * (config.augmented_views or 1)
            needs["features"] += int(views * values * width)
        elif job.kind == "harden":
            needs["runs"] += int(make_config(**plan.jobs[job.needs[0]].settings["recipe"]).checkpoint_bytes)
        elif job.kind == "train":
            config = make_config(**recipe)
            weights = _ENCODER if row and "base" not in row.architecture else _LARGE_ENCODER
            keeps_best = config.selects_best or bool(getattr(config, "validation", 0))
            copies = 1 + keeps_best + (config.steps // config.keep_every if config.keep_every else 0)
            tuned = 3 * weights if config.finetune else 0  # with Adam's two moments
            needs["runs"] += int(copies * (config.checkpoint_bytes + tuned))
            frozen[config.encoder] = weights
            buffer = max(buffer, config.replay_size * width * 2)
        else:
            needs["results"] += int(_EVALUATION)
    needs["runs"] += int(sum(frozen.values()))
    needs["a replay buffer for each job in progress"] = buffer
    return +needs
