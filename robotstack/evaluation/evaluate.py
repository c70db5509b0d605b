"""This module rolls a policy out in each condition, on the same seeds, and stores what happened."""

from collections.abc import Collection, Iterable, Mapping, Sequence
from dataclasses import dataclass, replace
from functools import cached_property, partial
from pathlib import Path
from typing import Annotated, Any

import numpy as np

from robotstack.core import files
from robotstack.core.chunks import Execution
from robotstack.core.config import Between, bounded, to_plain
from robotstack.core.messages import RobotstackError, progress, warn
from robotstack.core.robot import ImageSize, Quality
from robotstack.core.seeds import EVALUATION_SEED, unseen_seeds
from robotstack.core.sentences import Wordings, checked_sentence, read_wordings
from robotstack.core.stamps import require_unchanged, scene_stamps
from robotstack.data.images import encode_jpeg
from robotstack.encoders.text import ONE_HOT
from robotstack.evaluation import listening, results
from robotstack.evaluation.advice import advise
from robotstack.evaluation.drift import scene_warnings
from robotstack.evaluation.episodes import play_episode
from robotstack.evaluation.results import FORMAT_VERSION, PLAN_FILE, SUMMARY_FILE, Summary, Video
from robotstack.evaluation.starts import demonstrations_of, simulated_coverage
from robotstack.evaluation.summary import choose_videos, summarise, write_report
from robotstack.evaluation.videos import first_step, simulated_video
from robotstack.policies.runs import Which
from robotstack.reporting.tables import require_names
from robotstack.runtime.demonstrations import EpisodeCount
from robotstack.runtime.environments import EnvConfig
from robotstack.runtime.policy_runner import EXPERT, PolicyRunner, load_runner
from robotstack.runtime.pool import FirstFrames, Pool, ReadSpec, Rollout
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


@bounded
def evaluate(
    run: str | Path,
    out: str | Path,
    *,
    episodes: EpisodeCount = 50,
    shifts: Sequence[str] = (UNSHIFTED,),
    shift_episodes: EpisodeCount | None = None,
    task: str | None = None,
    wordings: str | Path | None = None,
    other_sentences: bool = True,
    robot: str | None = None,
    protocol: str | None = None,
    quality: Quality | None = None,
    image_size: ImageSize | None = None,
    distractors: str = SimOptions.distractors,
    execution: Execution | None = None,
    checkpoint: Which = "auto",
    seed: int = EVALUATION_SEED,
    videos: Annotated[int, Between(0, 100)] = 5,
    workers: int | None = None,
    device: str = "auto",
    eager: bool = False,
    skip_seeds: Collection[int] = (),
    end_early: bool = False,
    rival: Sequence[Video] = (),
    names: Sequence[str] = (),
) -> Summary:
    """Roll a policy out in simulation, on the same seeds in every condition, and write a report.

    A second call continues the first, and more episodes or shifts add to the folder.

    Args:
        run: A run's folder, a server's ws://HOST:PORT, or `expert` for the task's scripted expert.
        out: The folder that receives report.html, summary.json, episodes.jsonl and the videos.
        episodes: The number of episodes in each condition.
        shifts: `all` (the papers' kinds), `field` (those, and what labs meet), names from `robotstack list
            shifts`, or `photo:PATH` for a table of your own. `none` is the unshifted scene.
        shift_episodes: The number of episodes in each shifted condition, if that is to differ.
        task: What the robot is to do, in words. By default, the goal that it draws.
        wordings: A TOML file of wordings that the policy has not seen, with lines such as "close the drawer"
            = ["shut it"]. By default, any that the robot keeps for this test.
        other_sentences: With a policy of several tasks, play each unshifted start again with another task's
            sentence, and with an unseen wording.
        robot: The task. By default, that of the run's data, or each of them in turn.
        protocol: The task's protocol. By default, the run's.
        quality: The render quality. By default, the run's.
        image_size: The frames' height and width. By default, the run's.
        distractors: `generated` shapes, `ycb` to download the real meshes, or a folder that holds them.
        checkpoint: auto is the best checkpoint of a run that selected one, and otherwise the last.
        seed: The first episode's seed. Seeds of the run's demonstrations are passed over.
        videos: The most videos to keep. Each stage at which episodes fail gets one first.
        workers: Simulator processes. By default, one for each core. Results do not depend on it.
        device: auto (a GPU where there is one), cpu, cuda or cuda:N.
        eager: On a GPU, run plain float32 PyTorch.
        skip_seeds: More seeds to pass over.
        end_early: End an episode once its success or failure is settled. That is quicker, and gives no
            return and no strict success.
        rival: Another run's videos. The first whose episode ends otherwise here is filmed too.
        names: What results.csv and results.tex call each run. names.toml, beside them, renames the rest.
    """
    require_names(names, 1)
    folder = Path(out).expanduser()
    if run == EXPERT and (checkpoint != "auto" or device not in ("auto", "cpu") or eager):
        raise RobotstackError("The expert is a script. Leave out --checkpoint, --device and --eager.")
    runner = load_runner(run, execution, checkpoint=checkpoint, device=device, eager=eager)
    task = None if task is None else checked_sentence(task)
    options = {"protocol": protocol, "quality": quality, "image_size": image_size, "distractors": distractors}
    env, *other_envs = runner.scenes(robot, task, **options)
    unseen = None if wordings is None else read_wordings(wordings)
    if unseen is not None:
        if task or not other_sentences or UNSHIFTED not in conditions(env.task, shifts):
            raise RobotstackError(
                "--wordings are tried on the unshifted starts, with the robot's own goals. "
                "Leave out --task and --no-other-sentences, and keep `none` among --shifts."
            )
        listening.require_tasks(unseen, runner.info)
    played = conditions(env.task, shifts)
    counts = {name: episodes if name == UNSHIFTED else shift_episodes or episodes for name in played}
    evaluation = Evaluation(runner.on(env), env, counts, seed, skip_seeds, end_early)
    evaluation = replace(
        evaluation, other_envs=other_envs, task=task, retold=other_sentences and not task, wordings=unseen
    )
    with files.claim_output(folder, PLAN_FILE, "evaluation", FORMAT_VERSION, evaluation.identity):
        if not (folder / PLAN_FILE).exists():  # one that has begun keeps its flags
            kinds = set(evaluation.kinds.values())
            if shift_episodes and not kinds:
                raise RobotstackError("No shift is played. Leave out --shift-episodes, or add --shifts.")
            if env.options.distractors != SimOptions.distractors and not kinds & KINDS_WITH_DISTRACTORS:
                raise RobotstackError(
                    "No shift adds distractors. Leave out --distractors, or add one that does."
                )
        if others := [key for key in results.read_outcomes(folder) if key not in evaluation.rollouts]:
            raise RobotstackError(
                f"{folder} holds a larger evaluation, with {len(others)} more episodes, some in "
                f"{others[0][0]}. Choose a new output folder, or ask for at least those episodes and shifts."
            )
        with Pool(workers) as pool:
            summary = evaluation.run(folder, pool, videos, rival)
        write_report(folder, summary, names)
    return summary


def write_evaluation_report(out: str | Path, names: Sequence[str] = ()) -> Summary:
    """Write an evaluation's page and tables from what its folder holds."""
    require_names(names, 1)
    folder = Path(out).expanduser()
    with files.exclusive_folder(folder):
        if not (folder / SUMMARY_FILE).exists():
            raise RobotstackError(f"{folder} holds no finished evaluation. Run its `eval` again.")
        summary = results.read_summary(folder)
        write_report(folder, summary, names)
    return summary


def conditions(task: str, shifts: Sequence[str]) -> list[str]:
    """Return the names of the conditions to play, with `all` and `field` spelled out."""
    benchmark = [UNSHIFTED, *EnvConfig.of(task).shifts]
    field = [name for name in available_shifts(task) if name in FIELD]
    groups = {ALL_SHIFTS: benchmark, FIELD_SHIFTS: [*benchmark, *field]}
    named = [shifts] if isinstance(shifts, str) else shifts or [UNSHIFTED]
    return [name for shift in named for name in groups.get(shift, [absolute_name(shift)])]


def shift_fingerprints(task: str, names: Iterable[str]) -> dict[str, str]:
    """Return a fingerprint for each of these shifts that depends on a user's file."""
    shifts = available_shifts(task)
    return {name: found for name in names if (found := find_shift(shifts, name, task).fingerprint())}


def shift_kinds(task: str, names: Sequence[str]) -> dict[str, str]:
    """Return the kind of each shifted condition among these."""
    shifts = available_shifts(task)
    return {name: find_shift(shifts, name, task).kind for name in names if name != UNSHIFTED}


@dataclass(frozen=True)
class Evaluation:
    """Both `eval` and a study's jobs run one of these."""

    runner: PolicyRunner
    env: EnvConfig
    """The unshifted environment."""
    episodes: Mapping[str, int]
    """The number of episodes in each condition."""
    first_seed: int = EVALUATION_SEED
    skip_seeds: Collection[int] = ()
    end_early: bool = False
    only: Sequence[int] | None = None
    """Play only these of each condition's episodes, counted from 0."""
    other_envs: Sequence[EnvConfig] = ()
    """Those of a policy's other simulated tasks, which take turns with the first."""
    task: str | None = None
    """The sentence of every episode. By default, the robot's own."""
    retold: bool = False
    """Whether a policy of several tasks plays the unshifted starts with other sentences too."""
    wordings: Wordings | None = None

    @cached_property
    def identity(self) -> dict[str, Any]:
        """These settings must be the same for two calls to share a folder."""
        return {
            "policy": self.runner.fingerprint(),
            "scene": to_plain(self.env),
            "execution": to_plain(self.runner.execution),
            "seed": self.first_seed,
            "end_early": self.end_early,
            "task": self.task,
            "other_robots": [env.task for env in self.other_envs] or None,
        }

    @cached_property
    def kinds(self) -> dict[str, str]:
        return shift_kinds(self.env.task, list(self.episodes))

    @cached_property
    def seeds(self) -> list[int]:
        trained_on = self.runner.info.training_seeds if self.runner.info else ()
        return unseen_seeds(self.first_seed, max(self.episodes.values()), {*trained_on, *self.skip_seeds})

    @cached_property
    def rollouts(self) -> dict[tuple[str, int], Rollout]:
        """These are the episodes to play, by condition and seed."""
        rollouts, envs, interface = {}, [self.env, *self.other_envs], self.runner.interface
        for name, count in self.episodes.items():
            for turn, env in enumerate(envs):  # one after another, since compiling a scene is slow
                scene = env.replace(shifts=(name,)) if name in self.kinds else env
                for seed in (
                    self.seeds[index] for index in self.only or range(count) if index % len(envs) == turn
                ):
                    rollouts[name, seed] = Rollout(scene, seed, interface, self.end_early, goal=self.task)
        return rollouts

    def write_plan(self, folder: Path) -> None:
        """Plug-ins, and the files that shifts read, must stay as they were first played."""
        path = folder / PLAN_FILE
        plan = files.read_json(path, "evaluation", FORMAT_VERSION) if path.exists() else {}
        stored = plan.get("fingerprints", {})
        for name, fingerprint in shift_fingerprints(self.env.task, self.kinds).items():
            if stored.setdefault(name, fingerprint) != fingerprint:
                raise RobotstackError(
                    f"The file of {name} has changed since {folder} was begun. Choose a new output folder."
                )
        earlier = plan.get("stamps", {}) if results.read_outcomes(folder) else {}
        stamps = require_unchanged(
            folder, earlier, self.runner.stamps() | scene_stamps(self.env.task, self.kinds)
        )
        content = {**self.identity, "fingerprints": stored, "stamps": stamps}
        files.write_json(path, "evaluation", FORMAT_VERSION, content)

    def run(
        self, folder: Path, pool: Pool, videos: int | None = None, rival: Sequence[Video] = ()
    ) -> Summary:
        """Play the episodes that the folder lacks, and store the results. The caller holds the folder.

        With None for `videos`, there are only scores, and nothing explains the failures.
        """
        runner, plan = self.runner, self.rollouts
        seed = min(seed for _, seed in plan)
        spec = pool.call(ReadSpec(self.env))
        runner.require_fit(spec)
        cameras = (runner.interface.cameras if runner.interface else ()) or spec.default_cameras
        warnings = scene_warnings(runner, spec, pool)
        # Looking at every scene first also finds a missing OpenGL or mesh before anything is written.
        frames = list(pool.run(FirstFrames(plan[name, seed].scene, seed, cameras) for name in self.episodes))
        for warning in warnings:
            warn(warning)
        self.write_plan(folder)
        for name, images in zip(self.episodes, frames, strict=True):
            if images:
                files.write_bytes(results.frame_path(folder, name), _side_by_side_jpeg(list(images.values())))
        play_missing({folder: plan}, runner, pool)
        stored = results.read_outcomes(folder)
        outcomes = {key: stored[key] for key in plan}
        results.write_outcomes(folder, outcomes | stored)  # in the plan's order
        summary = summarise(runner, self.env, spec, self.kinds, outcomes)
        tasks = listening.task_results(outcomes, self._retold(folder, outcomes, pool), runner.info)
        names = ", ".join(env.task for env in (self.env, *self.other_envs))
        summary = replace(summary, task=names, tasks=tasks)
        for warning in summary.warnings:
            warn(warning)
        summary = replace(summary, warnings=(*warnings, *summary.warnings))
        if videos is not None:
            chosen = choose_videos(summary, outcomes, rival)[: videos if cameras else 0]
            summary = self._explained(replace(summary, videos=tuple(chosen)), outcomes, cameras, folder, pool)
        files.write_json(folder / SUMMARY_FILE, "evaluation", FORMAT_VERSION, to_plain(summary))
        return summary

    def _retold(self, folder: Path, outcomes: results.Outcomes, pool: Pool) -> results.Outcomes:
        info = self.runner.info
        if not (self.retold and info and info.tasks):
            return {}
        wordings = self.wordings or pool.call(listening.ReadWordings(self.env))
        wordings = {} if info.text_encoder == ONE_HOT else wordings
        plan = listening.other_sentences(self.rollouts, outcomes, info, wordings)
        if plan:
            (own := folder / listening.FOLDER).mkdir(exist_ok=True)
            play_missing({own: plan}, self.runner, pool)
        stored = results.read_outcomes(folder / listening.FOLDER)
        return {key: stored[key] for key in plan}

    def _explained(
        self, summary: Summary, outcomes: results.Outcomes, cameras: Sequence[str], folder: Path, pool: Pool
    ) -> Summary:
        """Add the demonstrations' starts and the advice, and film the summary's videos."""
        checkpoint, failed = self.runner.checkpoint, any(outcome.stage for outcome in outcomes.values())
        demonstrations = demonstrations_of(checkpoint) if checkpoint and failed else {}
        coverage = simulated_coverage(demonstrations, self.env, pool)
        summary = replace(summary, coverage=coverage)
        stored = results.read_summary(folder).videos if (folder / SUMMARY_FILE).exists() else ()
        videos, jobs = [], {}
        for video in summary.videos:
            outcome, rollout = outcomes[key := (video.condition, video.seed)], self.rollouts[key]
            if outcome.stage:
                first = first_step(outcome, summary.rate_hz or 0)
                nearest = coverage.nearest(outcome.start, outcome.task)
                video = replace(video, first_step=first, beside=nearest[0] if nearest else None)
            videos.append(video)
            if video not in stored or not video.path(folder).exists():
                beside = demonstrations.get(video.beside or "")
                jobs[video] = partial(simulated_video, rollout, cameras[0], video.first_step, beside)
        for encoded, video in zip(self.runner.run(pool, jobs.values()), jobs, strict=True):
            files.write_bytes(video.path(folder), encoded)
        advice = advise(summary, outcomes, checkpoint, self.env, folder.resolve()) if checkpoint else None
        return replace(summary, videos=tuple(videos), advice=advice)


def play_missing(
    plans: Mapping[Path, Mapping[tuple[str, int], Rollout]], runner: PolicyRunner, pool: Pool
) -> None:
    """Play what these folders lack as one queue, so that the workers and a GPU's batches stay full."""
    missing = []
    for folder, plan in plans.items():
        outcomes = results.read_outcomes(folder)
        results.write_outcomes(folder, outcomes)  # drops a line that a crash cut short
        missing += [(folder, key) for key in plan if key not in outcomes]
    total = sum(map(len, plans.values()))
    jobs = (partial(play_episode, plans[folder][key]) for folder, key in missing)
    with progress("Evaluating", total, total - len(missing)) as advance:
        for outcome, (folder, key) in zip(runner.run(pool, jobs), missing, strict=True):
            files.append_jsonl(folder / results.EPISODES_FILE, results.outcome_row(*key, outcome))
            advance(status=key[0].partition(": ")[0])


def _side_by_side_jpeg(images: Sequence[np.ndarray]) -> bytes:
    height = max(len(image) for image in images)
    padded = [np.pad(image, [(0, height - len(image)), (0, 0), (0, 0)]) for image in images]
    return encode_jpeg(np.hstack(padded), 85)
