"""Does a batch of jobs, in whichever process it is given to."""

import os
import shutil
import time
import traceback
from collections.abc import Callable, Iterator, Sequence
from contextlib import redirect_stderr
from dataclasses import dataclass
from pathlib import Path
from typing import Any, cast
from unittest import mock

import filelock

from robotstack.core.config import from_plain, to_plain
from robotstack.core.errors import RobotstackError
from robotstack.core.files import versions, write_bytes
from robotstack.core.seeds import EVALUATION_SEED
from robotstack.evaluation.evaluate import roll_out, unseen_seeds
from robotstack.evaluation.statistics import score
from robotstack.probes.config import PROBES
from robotstack.probes.run import probe
from robotstack.runtime.actors import load_actor
from robotstack.runtime.jobs import ReadSpec, Rollout
from robotstack.runtime.pool import Pool
from robotstack.runtime.record import record
from robotstack.runtime.scenes import Scene
from robotstack.studies.jobs import STUDY_FILE, Job, StudyFolder, digest
from robotstack.training.config import ImitationConfig, RunConfig
from robotstack.training.recipes import make_config, train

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
        # On the shared disk, so that any machine finds the features, and runs can link one frozen encoder.
        caches = {
            f"ROBOTSTACK_CACHE_{name.upper()}": str(folder.path / name) for name in ("features", "frozen")
        }
        with (
            filelock.FileLock(log.with_suffix(".lock")),
            log.open("a", encoding="utf-8") as stream,
            redirect_stderr(stream),
            mock.patch.dict(os.environ, caches),
        ):
            self._attempt(self.jobs)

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
        options = {name: getattr(scene.options, name) for name in ("protocol", "image_size", "quality")}
        options |= {name: settings[name] for name in ("cameras", "frame_every")}
        record(scene.task, cast(Path, batch.data(job)), settings["episodes"], workers=batch.cpus, **options)
        yield {}


def _encode(batch: JobBatch, jobs: Sequence[Job]) -> JobResults:
    from robotstack.policies.acceleration import Accelerator
    from robotstack.training.imitation_run import cache_features, open_data
    from robotstack.training.start import starting_policy

    for job in jobs:
        config = cast(ImitationConfig, batch.config(job))
        dataset, info = open_data(config)
        cache_features(
            config, starting_policy(config, info, None, Accelerator(config.device, config.eager)), dataset
        )
        yield {}


def _train(batch: JobBatch, jobs: Sequence[Job]) -> JobResults:
    from robotstack.policies.runs import REPLAY_FOLDER
    from robotstack.training.imitation import imitate

    configs = [batch.config(job) for job in jobs]
    if len(configs) > 1:
        imitate(*cast(list[ImitationConfig], configs))
    else:
        train(configs[0])
    for job in jobs:
        shutil.rmtree(batch.folder.place("runs", job.id) / REPLAY_FOLDER, ignore_errors=True)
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
            scene = actor.scene(settings["task"], shifts=(name,), distractors=settings["distractors"])
            actor.require_fit(pool.call(ReadSpec(scene)))
            seeds = unseen_seeds(EVALUATION_SEED, settings["episodes"], actor.policy.info.training_seeds)
            # Whatever the number of episodes, so that asking for more plays only the new ones.
            log = batch.folder.place("evaluations", digest(settings | {"episodes": None}))
            outcomes = roll_out(
                log, {(name, seed): Rollout(scene, seed, actor.interface) for seed in seeds}, actor, pool
            )
            result = to_plain(score(list(outcomes.values())))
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
