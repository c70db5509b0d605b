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
from robotstack.evaluation.evaluate import Evaluation
from robotstack.policies.device_memory import release_device_memory
from robotstack.policies.errors import is_gpu_out_of_memory
from robotstack.probes.config import PROBES
from robotstack.probes.run import probe
from robotstack.runtime.actors import load_actor
from robotstack.runtime.pool import Pool
from robotstack.runtime.record import record
from robotstack.runtime.scenes import Scene
from robotstack.sim.options import SimOptions
from robotstack.studies.jobs import STUDY_FILE, Job, StudyFolder, digest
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
        scene, settings = from_plain(Scene, job.settings["scene"], job.label), job.settings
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


def _evaluate(batch: JobBatch, jobs: Sequence[Job]) -> JobResults:
    actor = load_actor(batch.folder.place("runs", jobs[0].settings["run"]), device=batch.device)
    assert actor.policy and actor.checkpoint
    encoder = actor.policy.encoder
    family = encoder and (
        "ViT" if encoder.patch else "ResNet" if "resnet" in encoder.config.architecture else None
    )
    with Pool(batch.cpus) as pool:
        for job in jobs:
            settings, name = job.settings, job.settings["condition"]
            scene = actor.scene(settings["task"], distractors=settings["distractors"])
            # Whatever the number of episodes, so that asking for more plays only the new ones.
            log = batch.folder.place("evaluations", digest(settings | {"episodes": None}))
            summary = Evaluation(actor, scene, {name: settings["episodes"]}).run(log, pool)
            result = to_plain(summary.conditions[name])
            yield {"score": result, "checkpoint": actor.checkpoint.label, "family": family, "log": log.name}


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
    "evaluate": _evaluate,
    "probe": _probe,
}
