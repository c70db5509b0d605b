"""Rolls a policy out in each condition, on the same seeds, and writes what happened."""

from collections.abc import Sequence
from pathlib import Path

import numpy as np

from robotstack.core.chunks import Execution
from robotstack.core.config import to_plain
from robotstack.core.errors import RobotstackError, require_between
from robotstack.core.files import check_output, exclusive_folder, versions, write_bytes, write_json
from robotstack.core.progress import progress, warn
from robotstack.core.robot import ImageSize, Quality, RobotSpec
from robotstack.core.seeds import EVALUATION_SEED, unseen_seeds
from robotstack.data.images import encode_jpeg
from robotstack.evaluation import results
from robotstack.evaluation.drift import scene_warnings
from robotstack.evaluation.results import Outcomes, PolicyRecord, Summary, Video
from robotstack.evaluation.statistics import score
from robotstack.policies.runs import Which
from robotstack.reporting.evaluation_page import frame_path, write_report
from robotstack.runtime.actors import EXPERT, Actor, load_actor
from robotstack.runtime.jobs import FirstFrames, ReadSpec, Rollout, RolloutVideo
from robotstack.runtime.pool import Pool
from robotstack.runtime.scenes import Scene
from robotstack.sim.catalogue import available_shifts, find_task
from robotstack.sim.shifts import UNSHIFTED, find_shift

MAX_EPISODES = 100_000
ALL_SHIFTS = "all"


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
) -> Summary:
    """Evaluate a run, or `expert`, into the folder `out`. The arguments are those of `robotstack eval`.

    A second call continues the first, and may add episodes and conditions to it.
    """
    require_between(1, MAX_EPISODES, episodes=episodes, shift_episodes=shift_episodes)
    require_between(0, 100, videos=videos)
    folder = Path(out).expanduser()
    actor = load_actor(run, execution, checkpoint=checkpoint, device=device, eager=eager)
    base = actor.scene(
        robot, protocol=protocol, quality=quality, image_size=image_size, distractors=distractors
    )
    scenes = {name: base.replace(shifts=(name,)) for name in conditions(base.task, shifts)}
    counts = {name: episodes if name == UNSHIFTED else shift_episodes or episodes for name in scenes}
    seeds = unseen_seeds(seed, max(counts.values()), actor.policy.info.training_seeds if actor.policy else ())
    plan = {
        (name, seed): Rollout(scenes[name], seed, actor.interface)
        for name in scenes
        for seed in seeds[: counts[name]]
    }
    identity = {
        "policy": actor.checkpoint.fingerprint() if actor.checkpoint else EXPERT,
        "scene": to_plain(base),
        "execution": to_plain(actor.execution),
        "seed": seed,
    }
    check_output(folder, results.PLAN_FILE, "evaluation", results.FORMAT_VERSION, identity)
    if others := [key for key in results.read_outcomes(folder) if key not in plan]:
        raise RobotstackError(
            f"{folder} holds a larger evaluation, with {len(others)} more episodes, some in {others[0][0]}. "
            "Choose a new output folder, or ask for at least those episodes and shifts."
        )

    with Pool(workers) as pool:
        spec = pool.call(ReadSpec(base))
        actor.require_fit(spec)
        cameras = (actor.interface.cameras if actor.interface else ()) or spec.default_cameras
        # Looking at every scene first also finds a missing OpenGL or mesh before anything is written.
        looks = list(pool.run(FirstFrames(scene, seeds[0], cameras) for scene in scenes.values()))
        warnings = scene_warnings(actor.policy, base, pool) if actor.policy else []
        for warning in warnings:
            warn(warning)
        with exclusive_folder(folder):
            write_json(folder / results.PLAN_FILE, "evaluation", results.FORMAT_VERSION, identity)
            for name, images in zip(scenes, looks, strict=True):
                write_bytes(frame_path(folder, name), encode_jpeg(np.hstack(list(images.values())), 85))
            outcomes = roll_out(folder, plan, actor, pool)
            chosen = _choose_videos(base.task, outcomes)[:videos]
            missing = [video for video in chosen if not video.path(folder).exists()]
            films = (RolloutVideo(plan[video.condition, video.seed], cameras[0]) for video in missing)
            for film, video in zip(actor.run(pool, films), missing, strict=True):
                write_bytes(video.path(folder), film)
            summary = _summarise(actor, base, spec, outcomes, chosen, warnings)
            results.write_summary(folder, summary)
            write_report(folder, summary)
    return summary


def conditions(task: str, shifts: Sequence[str]) -> list[str]:
    every_one = [UNSHIFTED, *find_task(task).shifts]
    named = [shifts] if isinstance(shifts, str) else shifts
    return [name for shift in named for name in (every_one if shift == ALL_SHIFTS else [shift])] or [
        UNSHIFTED
    ]


def roll_out(folder: Path, plan: dict[tuple[str, int], Rollout], actor: Actor, pool: Pool) -> Outcomes:
    outcomes = results.read_outcomes(folder)
    results.write_outcomes(folder, outcomes)  # drops a line that a crash cut short
    missing = [key for key in plan if key not in outcomes]
    with progress("Evaluating", len(plan), len(outcomes)) as advance:
        for outcome, key in zip(actor.run(pool, (plan[key] for key in missing)), missing, strict=True):
            results.append_outcome(folder, *key, outcome)
            outcomes[key] = outcome
            advance(status=key[0])
    planned = {key: outcomes[key] for key in plan}
    results.write_outcomes(folder, planned | outcomes)  # in the plan's order
    return planned


def _choose_videos(task: str, outcomes: Outcomes) -> list[Video]:
    """The first episode of each kind of condition, then the first of each kind that ended the other way."""
    shifts = find_task(task).shifts
    firsts: dict[str, Video] = {}
    contrasts: dict[str, Video] = {}
    for (condition, seed), outcome in outcomes.items():
        kind = shifts[condition].kind if condition in shifts else UNSHIFTED
        video = Video(condition, seed, outcome.success)
        if firsts.setdefault(kind, video).success != video.success:
            contrasts.setdefault(kind, video)
    return [*firsts.values(), *contrasts.values()]


def _summarise(
    actor: Actor, scene: Scene, spec: RobotSpec, outcomes: Outcomes, videos: list[Video], warnings: list[str]
) -> Summary:
    task, record = find_task(scene.task), None
    if found := actor.checkpoint:
        about = found.description
        encoder = about.encoder.name if about.encoder else None
        record = PolicyRecord(
            str(found.run.resolve()), about.method, encoder, about.finetuned, found.label, about.progress.step
        )
    names = dict.fromkeys(name for name, _ in outcomes)
    return Summary(
        task=scene.task,
        protocol=spec.protocol,
        quality=scene.options.quality,
        success_rule=str(spec.success_rule) if spec.success_rule else None,
        policy=record,
        execution=actor.execution,
        first_seed=min(seed for _, seed in outcomes),
        distractors=scene.options.distractors,
        conditions={
            name: score([value for key, value in outcomes.items() if key[0] == name]) for name in names
        },
        kinds={
            name: find_shift(available_shifts(task.name), name).kind for name in names if name != UNSHIFTED
        },
        videos=tuple(videos),
        warnings=tuple(warnings),
        versions=versions("mujoco", task.package, *(["torch"] if actor.policy else [])),
    )
