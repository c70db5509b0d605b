"""Does a batch of jobs, in whichever process it is given to."""

import os
import time
import traceback
from collections.abc import Callable, Iterator, Sequence
from contextlib import redirect_stderr
from dataclasses import dataclass
from pathlib import Path
from typing import Any, cast

import filelock

from robotstack.core.config import from_plain, to_plain
from robotstack.core.errors import RobotstackError
from robotstack.core.files import versions, write_bytes
from robotstack.evaluation.evaluate import Evaluation, play_missing
from robotstack.evaluation.results import read_outcomes
from robotstack.policies.device_memory import release_device_memory
from robotstack.policies.errors import is_gpu_out_of_memory
from robotstack.probes.config import PROBES
from robotstack.probes.run import probe
from robotstack.runtime.environments import EnvConfig
from robotstack.runtime.policy_runner import load_runner
from robotstack.runtime.pool import Pool
from robotstack.runtime.record import record
from robotstack.sim.options import SimOptions
from robotstack.studies.jobs import STUDY_FILE, Job, StudyFolder, digest
from robotstack.studies.results import episode_score
from robotstack.training.config import RunConfig
from robotstack.training.recipes import make_config
from robotstack.training.stages import caches_in, discard_replay, encode_frames, train_together

JobResults = Iterator[dict[str, Any]]
"""One for each job, in order."""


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
        """Leaves a result or a failure for each job. Waits if another runner has this batch."""
        folder, key = self.folder, self.jobs[0].batch
        if not (folder.path / STUDY_FILE).exists():
            raise RobotstackError(f"{os.uname().nodename} cannot see {folder.path}. Choose a shared folder.")
        log = folder.place("logs", key).with_suffix(".log")
        log.parent.mkdir(exist_ok=True)
        with (
            filelock.FileLock(log.with_suffix(".lock")),
            log.open("a", encoding="utf-8") as stream,
            redirect_stderr(stream),
            caches_in(folder.path),  # on the shared disk, so that any machine finds them
        ):
            self._attempt(self.jobs)
        release_device_memory()

    def _attempt(self, jobs: Sequence[Job]) -> None:
        jobs = [job for job in jobs if not self.folder.done(job.id)]
        if not jobs:
            return
        try:
            started = time.monotonic()
            for job, result in zip(jobs, _WORK[jobs[0].kind](self, jobs), strict=True):
                about = {
                    "seconds": round(time.monotonic() - started, 1),
                    "versions": versions("mujoco", "torch"),
                }
                self.folder.finish(job, result | about)
                started = time.monotonic()
        except Exception as error:
            traceback.print_exc()
            if len(jobs) > 1:  # so that one job's failure is not the others'
                for job in jobs:
                    self._attempt([job])
            elif is_gpu_out_of_memory(error):
                self.folder.fail(jobs[0], "The GPU ran out of memory. Give each job more of it, with --gpus.")
            else:
                expected = isinstance(error, RobotstackError | OSError)
                self.folder.fail(
                    jobs[0], str(error) if expected else f"{error!r}; see logs/{jobs[0].batch}.log"
                )

    def data(self, job: Job) -> Path | None:
        if "recording" in job.settings:
            return self.folder.place("data", job.settings["recording"])
        return Path(job.settings["folder"]) if "folder" in job.settings else None

    def config(self, job: Job) -> RunConfig:
        data: dict[str, Any] = {"data": folder} if (folder := self.data(job)) else {}
        out = self.folder.place("runs", job.id)
        return make_config(**job.settings["recipe"], **data, out=out, device=self.device, workers=self.cpus)


def _record(batch: JobBatch, jobs: Sequence[Job]) -> JobResults:
    for job in jobs:
        scene, settings = from_plain(EnvConfig, job.settings["scene"], job.label), job.settings
        options = {name: settings[name] for name in ("cameras", "frame_every")}
        for name in ("protocol", "image_size", "quality"):
            if getattr(scene.options, name) != getattr(SimOptions(), name):  # a lab's robot may take none
                options[name] = getattr(scene.options, name)
        record(scene.task, cast(Path, batch.data(job)), settings["episodes"], workers=batch.cpus, **options)
        yield {}


def _encode(batch: JobBatch, jobs: Sequence[Job]) -> JobResults:
    for job in jobs:
        encode_frames(batch.config(job))
        yield {}


def _train(batch: JobBatch, jobs: Sequence[Job]) -> JobResults:
    train_together([batch.config(job) for job in jobs])
    for job in jobs:
        discard_replay(batch.folder.place("runs", job.id))
        yield {}


def _harden(batch: JobBatch, jobs: Sequence[Job]) -> JobResults:
    from robotstack.training.hardening.harden import harden

    for job in jobs:
        plain, out = (batch.folder.place("runs", key) for key in (job.settings["run"], job.id))
        harden(plain, batch.data(job), out, **job.settings["hardening"], device=batch.device)
        yield {}


def _evaluate(batch: JobBatch, jobs: Sequence[Job]) -> JobResults:
    actor = load_runner(batch.folder.place("runs", jobs[0].settings["run"]), device=batch.device)
    assert actor.policy and actor.checkpoint
    encoder = actor.policy.encoder
    family = encoder and (
        "ViT" if encoder.patch else "ResNet" if "resnet" in encoder.config.architecture else None
    )
    evaluations = []
    for settings in (job.settings for job in jobs):
        scene = actor.scene(settings["task"], distractors=settings["distractors"])
        # Whichever episodes are asked for, so that asking for more plays only the new ones.
        whole = {key: value for key, value in settings.items() if key != "only"}
        log = batch.folder.place("evaluations", digest(whole | {"episodes": None}))
        counts = {settings["condition"]: settings["episodes"]}
        evaluations.append((log, Evaluation(actor, scene, counts, end_early=True, only=settings.get("only"))))
    with Pool(batch.cpus) as pool:
        if pool.size > 1:  # one worker gains nothing from a longer queue, and would open each scene twice
            for log, evaluation in evaluations:
                evaluation.write_plan(log)
            play_missing({log: evaluation.rollouts for log, evaluation in evaluations}, actor, pool)
        for log, evaluation in evaluations:
            (score,) = evaluation.run(log, pool).conditions.values()
            outcomes = read_outcomes(log)
            yield {
                "score": to_plain(score),
                "scores": [episode_score(outcomes[key]) for key in evaluation.rollouts],
                "only": evaluation.only,
                "checkpoint": actor.checkpoint.label,
                "family": family,
                "log": log.name,
            }


def _probe(batch: JobBatch, jobs: Sequence[Job]) -> JobResults:
    for job in jobs:
        data = {"data": folder} if (folder := batch.data(job)) else {}
        settings = job.settings["recipe"] | data | {"device": batch.device}
        findings = probe(from_plain(PROBES[job.settings["probe"]], settings, job.label))
        if findings.picture:
            write_bytes(batch.folder.place("probes", job.id).with_suffix(".png"), findings.picture)
        yield {"values": findings.values, "not_applicable": findings.not_applicable}


_WORK: dict[str, Callable[[JobBatch, Sequence[Job]], JobResults]] = {
    "record": _record,
    "encode": _encode,
    "train": _train,
    "harden": _harden,
    "evaluate": _evaluate,
    "probe": _probe,
}
