"""This module does a batch of jobs, in whichever process it is given to."""

import os
import shutil
import time
import traceback
from collections.abc import Iterator, Sequence
from contextlib import redirect_stderr
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any, cast

import filelock

from robotstack.core.config import from_plain, to_plain
from robotstack.core.errors import RobotstackError
from robotstack.core.files import versions, write_bytes
from robotstack.evaluation.evaluate import Evaluation, play_missing
from robotstack.evaluation.results import read_outcomes
from robotstack.policies.errors import is_gpu_out_of_memory, release_device_memory
from robotstack.policies.runs import REPLAY_FOLDER
from robotstack.probes.config import PROBES
from robotstack.probes.run import probe
from robotstack.runtime.environments import EnvConfig
from robotstack.runtime.policy_runner import load_runner
from robotstack.runtime.pool import Pool
from robotstack.runtime.record import record
from robotstack.sim.options import SimOptions
from robotstack.studies.jobs import STUDY_FILE, Job, StudyFolder, digest, episode_score
from robotstack.training.config import ImitationConfig, RunConfig
from robotstack.training.recipes import make_config, train

Result = dict[str, Any]


@dataclass(frozen=True)
class JobBatch:
    folder: StudyFolder
    jobs: tuple[Job, ...]
    cpus: int
    gpus: float

    @property
    def device(self) -> str:
        return "cuda" if self.gpus else "cpu"

    def __call__(self) -> None:
        """Leave a result or a failure for each job. Wait if another runner has this batch."""
        folder, key = self.folder, self.jobs[0].batch
        if not (folder.path / STUDY_FILE).exists():
            raise RobotstackError(f"{os.uname().nodename} cannot see {folder.path}. Choose a shared folder.")
        log = folder.place("logs", key).with_suffix(".log")
        log.parent.mkdir(exist_ok=True)
        for cache in "features", "frozen":  # on the shared disk, so that any machine finds them
            os.environ[f"ROBOTSTACK_CACHE_{cache.upper()}"] = str(folder.path / cache)
        lock = filelock.FileLock(log.with_suffix(".lock"))
        with lock, log.open("a", encoding="utf-8") as stream, redirect_stderr(stream):
            self._attempt(self.jobs)
        release_device_memory()

    def _attempt(self, jobs: Sequence[Job]) -> None:
        jobs = [job for job in jobs if not self.folder.done(job.id)]
        if not jobs:
            return
        try:
            started = time.monotonic()
            for job, result in zip(jobs, self._results(jobs), strict=True):
                result["seconds"] = round(time.monotonic() - started, 1)
                self.folder.finish(job, result | {"versions": versions("mujoco", "torch")})
                started = time.monotonic()
        except Exception as error:
            traceback.print_exc()
            if len(jobs) > 1:  # so that one job's failure is not the others'
                for job in jobs:
                    self._attempt([job])
            elif is_gpu_out_of_memory(error):
                self.folder.fail(jobs[0], "The GPU ran out of memory. Give each job more of it, with --gpus.")
            elif isinstance(error, RobotstackError | OSError):
                self.folder.fail(jobs[0], str(error))
            else:
                self.folder.fail(jobs[0], f"{error!r}; see logs/{jobs[0].batch}.log")

    def _results(self, jobs: Sequence[Job]) -> Iterator[Result]:
        """Yield each job's result. Stacked runs train together, and a policy is loaded only once."""
        kind = jobs[0].kind
        if kind in ("train", "evaluate"):
            return (_train if kind == "train" else _evaluate)(self, jobs)
        work = {"record": _record, "encode": _encode, "harden": _harden, "probe": _probe}[kind]
        return (work(self, job) or {} for job in jobs)

    def data(self, job: Job) -> Path | None:
        if "recording" in job.settings:
            return self.folder.place("data", job.settings["recording"])
        return Path(job.settings["folder"]) if "folder" in job.settings else None

    def config(self, job: Job) -> RunConfig:
        data: dict[str, Any] = {"data": folder} if (folder := self.data(job)) else {}
        out = self.folder.place("runs", job.id)
        return make_config(**job.settings["recipe"], **data, out=out, device=self.device, workers=self.cpus)


def _record(batch: JobBatch, job: Job) -> None:
    scene, settings = from_plain(EnvConfig, job.settings["scene"], job.label), job.settings
    options = {name: settings[name] for name in ("cameras", "frame_every")}
    for name in ("protocol", "image_size", "quality"):
        if getattr(scene.options, name) != getattr(SimOptions(), name):  # a lab's robot may take none
            options[name] = getattr(scene.options, name)
    record(scene.task, cast(Path, batch.data(job)), settings["episodes"], workers=batch.cpus, **options)


def _encode(batch: JobBatch, job: Job) -> None:
    from robotstack.training.imitation import cache_features

    cache_features(cast(ImitationConfig, batch.config(job)))


def _train(batch: JobBatch, jobs: Sequence[Job]) -> Iterator[Result]:
    from robotstack.training.imitation import imitate

    configs: list[Any] = [batch.config(job) for job in jobs]
    if isinstance(configs[0], ImitationConfig):
        # Many jobs share one recording, and each would start a simulator only to replay it again.
        configs = [replace(config, replay_demos=config.replay_demos or 0) for config in configs]
    if len(configs) > 1:
        imitate(*configs)
    else:  # the run will not be continued, so any replay buffer can go
        shutil.rmtree(train(configs[0]) / REPLAY_FOLDER, ignore_errors=True)
    return ({} for _ in jobs)


def _harden(batch: JobBatch, job: Job) -> None:
    from robotstack.training.hardening.harden import harden

    plain, out = (batch.folder.place("runs", key) for key in (job.settings["run"], job.id))
    harden(plain, batch.data(job), out, **job.settings["hardening"], device=batch.device)


def _evaluate(batch: JobBatch, jobs: Sequence[Job]) -> Iterator[Result]:
    runner = load_runner(batch.folder.place("runs", jobs[0].settings["run"]), device=batch.device)
    assert runner.policy and runner.checkpoint
    encoder = runner.policy.encoder
    family = encoder and (
        "ViT" if encoder.patch else "ResNet" if "resnet" in encoder.config.architecture else None
    )
    evaluations = []
    for settings in (job.settings for job in jobs):
        scene = runner.scene(settings["task"], distractors=settings["distractors"])
        # The folder does not depend on which episodes are asked for, so only new ones are rolled out.
        whole = {key: value for key, value in settings.items() if key != "only"}
        log = batch.folder.place("evaluations", digest(whole | {"episodes": None}))
        counts = {settings["condition"]: settings["episodes"]}
        evaluations.append(
            (log, Evaluation(runner, scene, counts, end_early=True, only=settings.get("only")))
        )
    with Pool(batch.cpus) as pool:
        if pool.size > 1:  # one worker gains nothing from a longer queue, and would open each scene twice
            for log, evaluation in evaluations:
                evaluation.write_plan(log)
            play_missing({log: evaluation.rollouts for log, evaluation in evaluations}, runner, pool)
        for log, evaluation in evaluations:
            (score,) = evaluation.run(log, pool).conditions.values()
            outcomes = read_outcomes(log)
            yield {
                "score": to_plain(score),
                "scores": [episode_score(outcomes[key]) for key in evaluation.rollouts],
                "only": evaluation.only,
                "checkpoint": runner.checkpoint.label,
                "family": family,
                "log": log.name,
            }


def _probe(batch: JobBatch, job: Job) -> Result:
    data = {"data": folder} if (folder := batch.data(job)) else {}
    settings = job.settings["recipe"] | data | {"device": batch.device}
    findings = probe(from_plain(PROBES[job.settings["probe"]], settings, job.label))
    if findings.picture:
        write_bytes(batch.folder.place("probes", job.id).with_suffix(".png"), findings.picture)
    return {"values": findings.values, "not_applicable": findings.not_applicable}
