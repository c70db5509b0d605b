"""Rolls a policy out in each condition, on the same seeds, and writes what happened."""

import math
from collections.abc import Collection, Iterable, Mapping, Sequence
from dataclasses import dataclass, replace
from functools import cached_property
from pathlib import Path
from typing import TYPE_CHECKING, Any, cast

import numpy as np

from robotstack.core.chunks import Execution
from robotstack.core.config import to_plain
from robotstack.core.errors import RobotstackError, require_between
from robotstack.core.files import claim_output, exclusive_folder, write_bytes
from robotstack.core.progress import progress, warn
from robotstack.core.robot import ImageSize, Quality
from robotstack.core.seeds import EVALUATION_SEED, unseen_seeds
from robotstack.data.images import encode_jpeg
from robotstack.evaluation import results
from robotstack.evaluation.advice import advise
from robotstack.evaluation.drift import scene_warnings
from robotstack.evaluation.episodes import PlayEpisode
from robotstack.evaluation.results import Outcomes, PolicyRecord, Summary
from robotstack.evaluation.summary import choose_videos, summarise
from robotstack.policies.runs import Which
from robotstack.reporting.evaluation_page import frame_path, write_report
from robotstack.runtime.environments import EnvConfig
from robotstack.runtime.jobs import FirstFrames, ReadSpec, Rollout, RolloutVideo
from robotstack.runtime.policy_runner import (
    EXPERT,
    PolicyRunner,
    RemotePolicyRunner,
    describe_latency,
    load_runner,
)
from robotstack.runtime.pool import Pool
from robotstack.serving.client import RemotePolicy
from robotstack.sim.catalogue import available_shifts
from robotstack.sim.field_shifts import FIELD
from robotstack.sim.options import SimOptions
from robotstack.sim.shifts import (
    ALL_SHIFTS,
    FIELD_SHIFTS,
    KINDS_WITH_DISTRACTORS,
    UNSHIFTED,
    absolute_name,
    find_shift,
)

if TYPE_CHECKING:
    from robotstack.policies.base import Policy

MAX_EPISODES = 100_000


def evaluate(
    run: str | Path,
    out: str | Path,
    *,
    episodes: int = 50,
    shifts: Sequence[str] = (UNSHIFTED,),
    shift_episodes: int | None = None,
    robot: str | None = None,
    protocol: str | None = None,
    quality: Quality | None = None,
    image_size: ImageSize | None = None,
    distractors: str | None = None,
    execution: Execution | None = None,
    checkpoint: Which = "auto",
    seed: int = EVALUATION_SEED,
    videos: int = 5,
    workers: int | None = None,
    device: str = "auto",
    eager: bool = False,
    skip_seeds: Collection[int] = (),
    end_early: bool = False,
) -> Summary:
    """Evaluate a run, a server or `expert` into the folder `out`, with the arguments of `robotstack eval`.

    A second call continues the first, and may add episodes and conditions to it.
    `skip_seeds` are passed over, as those of the run's own demonstrations are.
    """
    require_between(1, MAX_EPISODES, episodes=episodes, shift_episodes=shift_episodes)
    require_between(0, 100, videos=videos)
    folder = Path(out).expanduser()
    if run == EXPERT and (checkpoint != "auto" or device not in ("auto", "cpu") or eager):
        raise RobotstackError("The expert is a script. Leave out --checkpoint, --device and --eager.")
    actor = load_runner(run, execution, checkpoint=checkpoint, device=device, eager=eager)
    base = actor.scene(
        robot, protocol=protocol, quality=quality, image_size=image_size, distractors=distractors
    )
    names = conditions(base.task, shifts)
    counts = {name: episodes if name == UNSHIFTED else shift_episodes or episodes for name in names}
    evaluation = Evaluation(actor.on(base), base, counts, seed, skip_seeds, end_early)
    plan = evaluation.rollouts
    with claim_output(folder, results.PLAN_FILE, "evaluation", results.FORMAT_VERSION, evaluation.identity):
        if not (folder / results.PLAN_FILE).exists():  # one that has begun keeps its flags
            _refuse_unused(evaluation.kinds, shift_episodes, base.options.distractors)
        if others := [key for key in results.read_outcomes(folder) if key not in plan]:
            raise RobotstackError(
                f"{folder} holds a larger evaluation, with {len(others)} more episodes, some in "
                f"{others[0][0]}. Choose a new output folder, or ask for at least those episodes and shifts."
            )
        with Pool(workers) as pool:
            summary = evaluation.run(folder, pool, videos)
        write_report(folder, summary)
    return summary


def write_evaluation_report(out: str | Path) -> Summary:
    """Draw an evaluation's page from what its folder holds."""
    folder = Path(out).expanduser()
    with exclusive_folder(folder):
        if not (folder / results.SUMMARY_FILE).exists():
            raise RobotstackError(
                f"{folder} holds no finished evaluation. Run its `eval` again to finish it."
            )
        summary = results.read_summary(folder)
        write_report(folder, summary)
    return summary


def conditions(task: str, shifts: Sequence[str]) -> list[str]:
    """The names of the conditions to play, with `all` and `field` spelled out."""
    benchmark = [UNSHIFTED, *EnvConfig.of(task).shifts]
    field = [name for name in available_shifts(task) if name in FIELD]
    groups = {ALL_SHIFTS: benchmark, FIELD_SHIFTS: [*benchmark, *field]}
    named = [shifts] if isinstance(shifts, str) else shifts or [UNSHIFTED]
    return [name for shift in named for name in groups.get(shift, [absolute_name(shift)])]


def shift_fingerprints(task: str, names: Iterable[str]) -> dict[str, str]:
    """Of those among these shifts that depend on a user's file."""
    shifts = available_shifts(task)
    return {name: found for name in names if (found := find_shift(shifts, name, task).fingerprint())}


def shift_kinds(task: str, names: Sequence[str]) -> dict[str, str]:
    """The kind of each shifted condition among these."""
    shifts = available_shifts(task)
    return {name: find_shift(shifts, name, task).kind for name in names if name != UNSHIFTED}


@dataclass(frozen=True)
class Evaluation:
    """What `eval` and a study's jobs both run."""

    actor: PolicyRunner
    scene: EnvConfig
    """Unshifted."""
    episodes: Mapping[str, int]
    """How many to play, by condition."""
    first_seed: int = EVALUATION_SEED
    skip_seeds: Collection[int] = ()
    end_early: bool = False
    only: Sequence[int] | None = None
    """Play only these of each condition's episodes, counted from 0."""

    @cached_property
    def identity(self) -> dict[str, Any]:
        """What must be the same for two calls to share a folder."""
        return {
            "policy": self.actor.fingerprint(),
            "scene": to_plain(self.scene),
            "execution": to_plain(self.actor.execution),
            "seed": self.first_seed,
            "end_early": self.end_early or None,
        }

    @cached_property
    def kinds(self) -> dict[str, str]:
        return shift_kinds(self.scene.task, list(self.episodes))

    @cached_property
    def seeds(self) -> list[int]:
        trained_on = self.actor.info.training_seeds if self.actor.info else ()
        return unseen_seeds(self.first_seed, max(self.episodes.values()), {*trained_on, *self.skip_seeds})

    @cached_property
    def rollouts(self) -> dict[tuple[str, int], Rollout]:
        """By condition and seed."""
        scenes = {name: self.scene.replace(shifts=(name,)) for name in self.kinds}
        return {
            (name, seed): Rollout(scenes.get(name, self.scene), seed, self.actor.interface, self.end_early)
            for name, count in self.episodes.items()
            for seed in (self.seeds[index] for index in self.only or range(count))
        }

    def write_plan(self, folder: Path) -> None:
        results.write_plan(folder, self.identity, shift_fingerprints(self.scene.task, self.kinds))

    def run(self, folder: Path, pool: Pool, videos: int = 0) -> Summary:
        """Play the episodes that the folder lacks, and store the results. The caller holds the folder."""
        actor, plan = self.actor, self.rollouts
        seed = min(seed for _, seed in plan)
        spec = pool.call(ReadSpec(self.scene))
        actor.require_fit(spec)
        cameras = (actor.interface.cameras if actor.interface else ()) or spec.default_cameras
        remote = actor.remote if isinstance(actor, RemotePolicyRunner) else None
        policy = cast("Policy | None", remote or actor.policy)  # a remote one has what is looked at
        warnings = scene_warnings(policy, self.scene, pool) if policy else []
        # Looking at every scene first also finds a missing OpenGL or mesh before anything is written.
        frames = list(pool.run(FirstFrames(plan[name, seed].scene, seed, cameras) for name in self.episodes))
        for warning in warnings:
            warn(warning)
        self.write_plan(folder)
        for name, images in zip(self.episodes, frames, strict=True):
            if images:
                write_bytes(frame_path(folder, name), encode_jpeg(_side_by_side(list(images.values())), 85))
        outcomes = roll_out(folder, plan, actor, pool)
        summary = summarise(actor, self.scene, spec, self.kinds, outcomes)
        chosen = choose_videos(summary, outcomes)[:videos] if cameras else []
        missing = [video for video in chosen if not video.path(folder).exists()]
        jobs = (RolloutVideo(plan[video.condition, video.seed], cameras[0]) for video in missing)
        for encoded, video in zip(actor.run(pool, jobs), missing, strict=True):
            write_bytes(video.path(folder), encoded)
        if remote:
            summary = _with_server(summary, remote, spec.rate_hz)
        for warning in summary.warnings:
            warn(warning)
        hardened = bool(actor.checkpoint and actor.checkpoint.description.hardening)
        summary = replace(
            summary,
            videos=tuple(chosen),
            warnings=(*warnings, *summary.warnings),
            advice=advise(summary, actor.policy.info, self.scene, folder.resolve(), hardened)
            if actor.policy
            else None,
        )
        results.write_summary(folder, summary)
        return summary


def roll_out(folder: Path, plan: dict[tuple[str, int], Rollout], actor: PolicyRunner, pool: Pool) -> Outcomes:
    play_missing({folder: plan}, actor, pool)
    outcomes = results.read_outcomes(folder)
    planned = {key: outcomes[key] for key in plan}
    results.write_outcomes(folder, planned | outcomes)  # in the plan's order
    return planned


def play_missing(
    plans: Mapping[Path, Mapping[tuple[str, int], Rollout]], actor: PolicyRunner, pool: Pool
) -> None:
    """Play what these folders lack as one queue, so that the workers and a GPU's batches stay full."""
    missing = []
    for folder, plan in plans.items():
        outcomes = results.read_outcomes(folder)
        results.write_outcomes(folder, outcomes)  # drops a line that a crash cut short
        missing += [(folder, key) for key in plan if key not in outcomes]
    total = sum(map(len, plans.values()))
    jobs = (PlayEpisode(plans[folder][key]) for folder, key in missing)
    with progress("Evaluating", total, total - len(missing)) as advance:
        for outcome, (folder, key) in zip(actor.run(pool, jobs), missing, strict=True):
            results.append_outcome(folder, *key, outcome)
            advance(status=key[0])


def _with_server(summary: Summary, remote: RemotePolicy, rate_hz: float) -> Summary:
    address, card = remote.server.address, remote.server.card
    if card:
        record = PolicyRecord(address, card.method, card.encoder, card.finetuned, card.checkpoint, card.step)
    else:
        record = PolicyRecord(address, "openpi", "(unknown encoder)", False, "served", 0)
    if not remote.latencies:  # every episode had been played before
        return replace(summary, policy=record)
    steps = math.ceil(np.median(remote.latencies) * rate_hz)
    waited = (
        f"The simulator waited for the server, with a {describe_latency(remote.latencies)}. "
        f"A robot would not wait: --latency {steps} simulates that."
    )
    return replace(summary, policy=record, warnings=(*summary.warnings, waited))


def _refuse_unused(kinds: Mapping[str, str], shift_episodes: int | None, distractors: str) -> None:
    if shift_episodes and not kinds:
        raise RobotstackError("No shift is played. Leave out --shift-episodes, or add --shifts.")
    if distractors != SimOptions.distractors and not set(kinds.values()) & KINDS_WITH_DISTRACTORS:
        raise RobotstackError("No shift adds distractors. Leave out --distractors, or add one that does.")


def _side_by_side(images: Sequence[np.ndarray]) -> np.ndarray:
    height = max(len(image) for image in images)
    return np.hstack([np.pad(image, [(0, height - len(image)), (0, 0), (0, 0)]) for image in images])
