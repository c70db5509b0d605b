"""How long a study will take on this machine, from a few timed steps of each kind of work."""

import importlib
import math
import time
from collections import Counter
from collections.abc import Collection, Mapping
from dataclasses import dataclass, field

from robotstack.core.config import from_plain
from robotstack.core.robot import RobotSpec
from robotstack.policies.info import PolicyInfo
from robotstack.probes.config import PROBES, DriftProbe, EpisodeProbe, JaccardProbe
from robotstack.runtime.environments import EnvConfig
from robotstack.runtime.pool import Pool, core_count
from robotstack.studies.config import Resources
from robotstack.studies.jobs import Job
from robotstack.studies.plan import Plan
from robotstack.studies.runners import LocalRunner
from robotstack.studies.sources import DataSource
from robotstack.studies.stopwatch import PolicyTimes, SceneTimes, TimePolicies, TimeScene
from robotstack.training.config import STATE, ImitationConfig, RunConfig
from robotstack.training.hardening.config import HardenConfig
from robotstack.training.recipes import make_config

# These are not timed. They are seconds of one core of an AMD EPYC, for each camera.
_FILTER_UPDATE, _FILTER_FRAME = 0.05, 0.01
_SCENE_IMAGES = 24  # that the Jaccard probe renders by default


@dataclass(frozen=True)
class ExpectedTime:
    seconds: float
    by_kind: Counter[str]
    """Seconds of one job after another."""
    workers: int
    uncounted: tuple[str, ...] = ()

    def __str__(self) -> str:
        parts = ", ".join(f"{kind} {own / self.by_kind.total():.0%}" for kind, own in self.by_kind.items())
        text = (
            f"Time: about {_duration(self.seconds)} on this machine, if it is idle, with "
            f"{self.workers} jobs at once ({parts}). Episodes that end early, and a race, take less."
        )
        return text + (f" Not counted: {'; '.join(self.uncounted)}." if self.uncounted else "")


def expected_time(
    plan: Plan,
    specs: Mapping[EnvConfig, RobotSpec],
    jobs: Collection[Job],
    resources: Resources,
    workers: int | None,
) -> ExpectedTime:
    started = time.process_time()
    importlib.import_module("robotstack.training.imitation")  # as each job's process does
    start_up = time.process_time() - started
    runner = LocalRunner(resources, workers)  # it starts no process until it is given a job
    by_kind: Counter[str] = Counter()
    batches: Counter[str] = Counter()
    with Pool(1) as pool:
        costs = _Costs(plan, specs, pool, TimePolicies(bool(runner.gpus)))
        for job in jobs:
            seconds = costs.of(job, first=job.batch not in batches)
            by_kind[job.kind] += seconds  # type: ignore[assignment]
            batches[job.batch] += seconds  # type: ignore[assignment]
    # A job's further cores run its simulators. On a GPU they wait for it instead.
    cores = 1 if runner.gpus else runner.cpus
    at_once = min(runner.workers * cores, core_count())
    seconds = start_up + max(by_kind.total() / at_once, max(batches.values()) / cores)
    return ExpectedTime(seconds, by_kind, runner.workers, tuple(costs.uncounted))


@dataclass
class _Costs:
    """Seconds, on one core or one GPU."""

    plan: Plan
    specs: Mapping[EnvConfig, RobotSpec]
    pool: Pool
    policies: TimePolicies
    uncounted: dict[str, None] = field(default_factory=dict)
    _scenes: dict[object, SceneTimes] = field(default_factory=dict)

    def of(self, job: Job, first: bool) -> float:
        """`first` is whether it is the first of its batch, which loads the encoder and starts a simulator."""
        source = self.plan.source_of.get(job.id)
        if job.kind == "probe":
            return self._probe(job, source)
        assert source
        scene, rows = self._scene(source), self._rows(source)
        if job.kind == "record":
            episode = rows * scene.step + self._frames(source) * scene.render
            return scene.start_up + scene.open + job.settings["episodes"] * episode
        trained = job
        while "recipe" not in trained.settings:
            trained = self.plan.jobs[trained.needs[0]]
        config = make_config(**trained.settings["recipe"])
        info = self._info(source, config.encoder)
        policy = self.policies.of(config, info)
        frames = self._frames(source) * (getattr(config, "demos", None) or len(source.episodes))
        if job.kind == "encode":
            return policy.load + frames * policy.encode * (config.augmented_views or 1)  # type: ignore[attr-defined]
        if job.kind == "harden":
            return policy.load + len(info.cameras) * _FILTER_UPDATE * job.settings["hardening"].get(
                "steps", HardenConfig.steps
            )
        filters = len(info.cameras) * (self.plan.jobs[job.needs[0]].kind == "harden") if job.needs else 0
        looks = math.ceil(rows / policy.chunk) * (
            bool(info.cameras) * scene.render + policy.predict + filters * _FILTER_FRAME
        )
        episode = rows * scene.step + looks
        if job.kind == "evaluate":
            return first * (policy.load + scene.start_up) + scene.open + job.settings["episodes"] * episode
        return first * policy.load + self._training(config, policy, source, episode)

    def _training(self, config: RunConfig, policy: PolicyTimes, source: DataSource, episode: float) -> float:
        if isinstance(config, ImitationConfig):
            selections = math.ceil(config.steps / config.select_every)
            return config.steps * policy.update + selections * config.select_episodes * episode
        self.uncounted["the updates and test episodes of reinforcement learning"] = None
        assert source.scene
        spec = self.specs[source.scene]
        return config.steps / spec.action_repeat / spec.episode_steps * episode

    def _probe(self, job: Job, source: DataSource | None) -> float:
        probe = from_plain(PROBES[job.settings["probe"]], job.settings["recipe"], job.label)
        if source is None:
            self.uncounted["probes that name their own data or robot"] = None
            return 0.0
        policy = self.policies.of(make_config("bc", encoder=probe.encoder), self._info(source, probe.encoder))
        if isinstance(probe, JaccardProbe):
            scene = self._scene(source)
            return (
                policy.load
                + scene.open
                + (probe.images or _SCENE_IMAGES) * (2 * scene.render + policy.predict)
            )
        assert isinstance(probe, EpisodeProbe)
        frames = self._frames(source) * (probe.demos or len(source.episodes))
        if isinstance(probe, DriftProbe):  # a quarter as many again are scored, in four looks each
            frames = 2 * min(frames, probe.frames)
        return policy.load + frames * policy.encode

    def _scene(self, source: DataSource) -> SceneTimes:
        """One task stands for its suite."""
        if source.scene is None:
            return SceneTimes()
        key = source.suite, source.scene.options, len(source.cameras or ())
        if key not in self._scenes:
            cameras = source.cameras or self.specs[source.scene].default_cameras
            self.pool.close()  # so that it times a new worker's start too
            self._scenes[key] = self.pool.call(TimeScene(source.scene, cameras))
        return self._scenes[key]

    def _rows(self, source: DataSource) -> int:
        return self.specs[source.scene].episode_steps if source.scene else len(source.episodes[0])

    def _frames(self, source: DataSource) -> int:
        """Rows of a demonstration that have frames."""
        if source.episodes:
            return len(source.episodes[0].frame_rows)
        return math.ceil(self._rows(source) / source.frame_every)

    def _info(self, source: DataSource, encoder: str) -> PolicyInfo:
        spec = self.specs[source.scene] if source.scene else None
        if source.episodes:
            first = source.episodes[0]
            cameras = {name: first.image_size(name) for name in source.cameras or first.cameras}
            joints, actions = first.qpos.shape[1], first.action.shape[1]
        else:
            assert spec
            cameras = {name: spec.cameras[name] for name in source.cameras or spec.default_cameras}
            joints, actions = len(spec.joint_names), len(spec.action_names)
        joint_names, action_names = (tuple(map(str, range(count))) for count in (joints, actions))
        if encoder == STATE:  # the size of the state hardly matters
            return PolicyInfo({}, (), action_names, state_size=40, spec=spec)
        return PolicyInfo(cameras, joint_names, action_names, spec=spec)


def _duration(seconds: float) -> str:
    for unit, size in ("days", 86_400), ("hours", 3600), ("minutes", 60):
        if seconds >= 2 * size:
            return f"{seconds / size:.{int(seconds < 10 * size)}f} {unit}"
    return f"{seconds:.0f} seconds"
