"""This module does a batch of jobs, in whichever process it is given to."""

import os
import shutil
import time
import traceback
from collections.abc import Iterator, Sequence
from contextlib import redirect_stderr
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

import filelock

from robotstack.core.config import from_plain, to_plain
from robotstack.core.files import versions, write_bytes
from robotstack.core.messages import RobotstackError
from robotstack.core.stamps import digest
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
from robotstack.studies.jobs import STUDY_FILE, Job, StudyFolder, episode_score
from robotstack.training.config import ImitationConfig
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
        if not (jobs := [job for job in jobs if not self.folder.done(job.id)]):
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

    def _data(self, job: Job) -> dict[str, Any]:
        """Return the `data` setting of a job that reads or writes episodes."""
        if "recording" in job.settings:
            return {"data": self.folder.place("data", job.settings["recording"])}
        return {"data": Path(job.settings["folder"])} if "folder" in job.settings else {}

    def _config(self, job: Job) -> Any:
        settings, out = job.settings["recipe"] | self._data(job), self.folder.place("runs", job.id)
        return make_config(**settings, out=out, device=self.device, workers=self.cpus)

    def _results(self, jobs: Sequence[Job]) -> Iterator[Result]:
        """Yield each job's result. Stacked runs train together, and a policy is loaded only once."""
        if (kind := jobs[0].kind) in ("train", "evaluate"):
            return self._train(jobs) if kind == "train" else self._evaluate(jobs)
        work = {"record": self._record, "encode": self._encode, "harden": self._harden, "probe": self._probe}
        return (work[kind](job) or {} for job in jobs)

    def _record(self, job: Job) -> None:
        env_config, settings = from_plain(EnvConfig, job.settings["scene"], job.label), job.settings
        options = {name: settings[name] for name in ("cameras", "frame_every")}
        for name in ("protocol", "image_size", "quality"):
            value = getattr(env_config.options, name)
            if value != getattr(SimOptions(), name):  # a lab's robot may take none
                options[name] = value
        record(env_config.task, self._data(job)["data"], settings["episodes"], workers=self.cpus, **options)

    def _encode(self, job: Job) -> None:
        from robotstack.training.imitation import cache_features

        cache_features(self._config(job))

    def _train(self, jobs: Sequence[Job]) -> Iterator[Result]:
        from robotstack.training.imitation import imitate

        configs = [self._config(job) for job in jobs]
        if isinstance(configs[0], ImitationConfig):
            # Many jobs share one recording, and each would start a simulator only to replay it again.
            configs = [replace(config, replay_demos=config.replay_demos or 0) for config in configs]
        if len(configs) > 1:
            imitate(*configs)
        else:  # the run will not be continued, so any replay buffer can go
            shutil.rmtree(train(configs[0]) / REPLAY_FOLDER, ignore_errors=True)
        return ({} for _ in jobs)

    def _harden(self, job: Job) -> None:
        from robotstack.training.hardening.harden import harden

        plain, out = (self.folder.place("runs", key) for key in (job.settings["run"], job.id))
        harden(plain, self._data(job)["data"], out, **job.settings["hardening"], device=self.device)

    def _evaluate(self, jobs: Sequence[Job]) -> Iterator[Result]:
        runner = load_runner(self.folder.place("runs", jobs[0].settings["run"]), device=self.device)
        assert runner.policy and runner.checkpoint
        encoder = runner.policy.encoder
        resnet = encoder and "resnet" in encoder.config.architecture
        family = "ViT" if encoder and encoder.patch else "ResNet" if resnet else None
        evaluations = []
        for settings in (job.settings for job in jobs):
            env_config = runner.scene(settings["task"], distractors=settings["distractors"])
            # The folder does not depend on which episodes are asked for, so only new ones are rolled out.
            whole = {key: value for key, value in settings.items() if key != "only"}
            log = self.folder.place("evaluations", digest(whole | {"episodes": None}))
            counts = {settings["condition"]: settings["episodes"]}
            evaluation = Evaluation(runner, env_config, counts, end_early=True, only=settings.get("only"))
            evaluations.append((log, evaluation))
        with Pool(self.cpus) as pool:
            if pool.size > 1:  # one worker gains nothing from a long queue, and would open scenes twice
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

    def _probe(self, job: Job) -> Result:
        settings = job.settings["recipe"] | self._data(job) | {"device": self.device}
        findings = probe(from_plain(PROBES[job.settings["probe"]], settings, job.label))
        if findings.picture:
            write_bytes(self.folder.place("probes", job.id).with_suffix(".png"), findings.picture)
        return {"values": findings.values, "not_applicable": findings.not_applicable}
