"""This module does a batch of jobs, in whichever process it is given to."""

import os
import shutil
import time
import timeit
import traceback
from collections.abc import Iterable, Iterator, Mapping, Sequence
from contextlib import redirect_stderr
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

import filelock

from robotstack.core.config import from_plain, to_plain
from robotstack.core.files import versions, write_bytes
from robotstack.core.messages import RobotstackError
from robotstack.core.seeds import EVALUATION_SEED
from robotstack.core.stamps import digest
from robotstack.evaluation.evaluate import Evaluation, play_missing
from robotstack.evaluation.results import read_outcomes
from robotstack.policies.errors import is_gpu_out_of_memory, release_device_memory
from robotstack.policies.runs import REPLAY_FOLDER
from robotstack.probes.config import PROBES
from robotstack.probes.run import probe
from robotstack.runtime.environments import EnvConfig
from robotstack.runtime.policy_runner import PolicyRunner, load_runner
from robotstack.runtime.pool import Pool
from robotstack.runtime.record import record
from robotstack.sim.options import SimOptions
from robotstack.studies.jobs import STUDY_FILE, Job, StudyFolder, episode_score
from robotstack.training.config import ImitationConfig
from robotstack.training.recipes import make_config, train
from robotstack.training.rl.config import RlConfig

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
            # Evaluations in one condition follow each other, since opening a scene is slow.
            self._attempt(sorted(self.jobs, key=lambda job: job.settings.get("condition", "")))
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
        config = make_config(**settings, out=out, device=self.device, workers=self.cpus)
        return (
            replace(config, workers=config.simulators(self.cpus)) if isinstance(config, RlConfig) else config
        )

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
        # A lab's own data is for a real robot, which cannot wait. Stacked runs are equally fast.
        timed = {"latency": self._latency(configs[0].out)} if "folder" in jobs[0].settings else {}
        return (dict(timed) for _ in jobs)

    def _latency(self, run: Path) -> float:
        """Return the seconds of a prediction. The quickest is the least disturbed by the other jobs."""
        policy = load_runner(run, device=self.device).policy
        assert policy
        seen = policy.info.blank_observation()
        return min(timeit.repeat(lambda: policy.predict(seen), number=1, repeat=5))

    def _harden(self, job: Job) -> None:
        from robotstack.training.hardening.harden import harden

        plain, out = (self.folder.place("runs", key) for key in (job.settings["run"], job.id))
        harden(plain, self._data(job)["data"], out, **job.settings["hardening"], device=self.device)

    def _evaluate(self, jobs: Sequence[Job]) -> Iterator[Result]:
        runners = self._runners(job.settings["run"] for job in jobs)
        evaluations = [self._evaluation(runners[job.settings["run"]], job.settings) for job in jobs]
        with Pool(self.cpus) as pool:
            # One worker gains nothing from a long queue, and would open scenes twice.
            for runner in runners.values() if pool.size > 1 else ():
                own = {log: evaluation for log, evaluation in evaluations if evaluation.runner is runner}
                for log, evaluation in own.items():
                    evaluation.write_plan(log)
                play_missing({log: evaluation.rollouts for log, evaluation in own.items()}, runner, pool)
            for log, evaluation in evaluations:
                (score,) = evaluation.run(log, pool).conditions.values()
                outcomes, runner = read_outcomes(log), evaluation.runner
                assert runner.policy and runner.checkpoint
                encoder = runner.policy.encoder
                resnet = encoder and "resnet" in encoder.config.architecture
                yield {
                    "score": to_plain(score),
                    "scores": [episode_score(outcomes[key]) for key in evaluation.rollouts],
                    "only": evaluation.only,
                    "checkpoint": runner.checkpoint.label,
                    "family": "ViT" if encoder and encoder.patch else "ResNet" if resnet else None,
                    "log": log.name,
                }

    def _runners(self, runs: Iterable[str]) -> dict[str, PolicyRunner]:
        """Runs that were stacked have the same frozen encoder, so one copy of it serves them all."""
        runners: dict[str, PolicyRunner] = {}
        for run in dict.fromkeys(runs):
            runners[run] = load_runner(self.folder.place("runs", run), device=self.device)
            first, policy = next(iter(runners.values())).policy, runners[run].policy
            assert first and policy
            policy.encoder = first.encoder
        return runners

    def _evaluation(self, runner: PolicyRunner, settings: Mapping[str, Any]) -> tuple[Path, Evaluation]:
        """Its folder does not depend on which episodes are asked for, so only new ones are rolled out."""
        whole = {key: value for key, value in settings.items() if key != "only"}
        return self.folder.place("evaluations", digest(whole | {"episodes": None})), Evaluation(
            runner,
            runner.scene(settings["task"], distractors=settings["distractors"]),
            {settings["condition"]: settings["episodes"]},
            settings.get("seed", EVALUATION_SEED),
            end_early=True,
            only=settings.get("only"),
        )

    def _probe(self, job: Job) -> Result:
        settings = job.settings["recipe"] | self._data(job) | {"device": self.device}
        findings = probe(from_plain(PROBES[job.settings["probe"]], settings, job.label))
        if findings.picture:
            write_bytes(self.folder.place("probes", job.id).with_suffix(".png"), findings.picture)
        return {"values": findings.values, "not_applicable": findings.not_applicable}
