"""This module has runs predict from recorded observations, and scores their chunks."""

from collections import Counter
from collections.abc import Callable, Sequence
from contextlib import ExitStack, closing
from dataclasses import dataclass, field, replace
from functools import partial
from pathlib import Path
from typing import Annotated

import numpy as np

from robotstack.core import files
from robotstack.core.config import Between, Count, bounded, to_plain
from robotstack.core.features import observed_features
from robotstack.core.loop import Monitored
from robotstack.core.messages import RobotstackError, progress
from robotstack.core.robot import Observation
from robotstack.core.sentences import bare
from robotstack.data.agreement import require_data_fits
from robotstack.data.episode import Flaw, seen_rows, spec_of
from robotstack.data.labels import sentence_of, tasks_of
from robotstack.evaluation.action_error import Targets
from robotstack.evaluation.results import SUMMARY_FILE
from robotstack.monitor.model import Monitor
from robotstack.monitor.watch import review
from robotstack.offline.exposure import exposures
from robotstack.offline.report import write_page_of
from robotstack.offline.results import (
    FORMAT_VERSION,
    KIND,
    PLAN_FILE,
    SAMPLES,
    EpisodeRecord,
    Errors,
    Exposure,
    OfflineSummary,
    RunResult,
    SentenceEffect,
    Swap,
)
from robotstack.offline.rows import Rows, choose_rows, scorable_rows, spread
from robotstack.policies.info import PolicyInfo, WarmUpObservation
from robotstack.policies.runs import Which, read_run
from robotstack.reporting.run_page import MAX_RUNS, short_names
from robotstack.reporting.tables import require_names
from robotstack.runtime.policy_runner import EXPERT, PolicyRunner, load_runner, require_local
from robotstack.serving.client import RemotePolicy, is_address
from robotstack.training.config import EpisodeChoice
from robotstack.training.demonstrations import Demonstrations, data_identity, open_demonstrations

_SWAPPED_SAMPLES = 100  # or a quarter of the samples, if that is more
_LISTED_ALARMS = 5
_REVIEWED = 50  # episodes that a monitor watches, at most


@bounded
def evaluate_offline(
    runs: str | Path | Sequence[str | Path],
    data: str | Path | Sequence[str | Path],
    out: str | Path,
    *,
    samples: Annotated[int, Between(1, 20_000)] = SAMPLES,
    include: Sequence[Flaw] = (),
    horizon: Count | None = None,
    checkpoint: Which = "auto",
    device: str = "auto",
    eager: bool = False,
    names: Sequence[str] = (),
) -> OfflineSummary:
    """Score runs on the same rows of recorded episodes, beside holding still, and write a report.

    Args:
        runs: Runs' folders, or servers' ws://HOST:PORT. Several are each compared with the first.
        data: The folders of episodes. Those that a run was trained on are left out, unless no other is left.
        out: The folder that receives report.html and summary.json.
        samples: The most rows to predict from, however large the data is.
        include: Also score on episodes that are `failed`, `incomplete` or `unjudged`.
        horizon: The steps of each chunk to score. By default, those of the shortest chunk.
        checkpoint: auto is the checkpoint that the run's folder stands for in every other command.
        device: auto (a GPU where there is one), cpu, cuda or cuda:N.
        eager: On a GPU, run plain float32 PyTorch.
        names: What results.csv and results.tex call each run. names.toml, beside them, renames the rest.
    """
    addresses, folder = _addresses(runs), Path(out).expanduser()
    require_names(names, len(addresses))
    require_local(addresses, device, checkpoint, eager)
    local = partial(load_runner, checkpoint=checkpoint, device=device, eager=eager)
    runners = [load_runner(address) if is_address(address) else local(address) for address in addresses]
    cameras = {camera for runner in runners if runner.info for camera in runner.info.cameras}
    choice = EpisodeChoice(include=tuple(include), mix_tasks=True)
    dataset = open_demonstrations([Path(each) for each in _listed(data)], None, choice, cameras or None)
    dataset.require_settled()
    with ExitStack() as stack:
        scored = []
        for name, address, runner in zip(_names(addresses), addresses, runners, strict=True):
            runner = _fitted(runner, name, dataset)
            if runner.remote:
                stack.enter_context(closing(runner.remote))
            scored.append(_Run(name, address, runner, exposures(runner.checkpoint, dataset)))
        shortest = min(scored, key=lambda run: run.chunk)
        if (steps := horizon or shortest.chunk) > shortest.chunk:
            raise RobotstackError(
                f"{shortest.name} predicts {shortest.chunk} steps at a time. Give a horizon of at most that."
            )
        rows, notes = _rows_to_score(scored, dataset, samples)
        policies = [run.runner.fingerprint() for run in scored]
        plan = {"policies": policies, "data": data_identity(dataset), "samples": samples, "horizon": steps}
        with files.claim_output(folder, PLAN_FILE, KIND, FORMAT_VERSION, plan):
            summary = _score(scored, dataset, rows, steps, notes)
            files.write_json(folder / PLAN_FILE, KIND, FORMAT_VERSION, plan)
            files.write_json(folder / SUMMARY_FILE, KIND, FORMAT_VERSION, to_plain(summary))
            write_page_of(folder, summary, names)
    return summary


@dataclass
class _Run:
    """This holds one run, and the predictions that it has made so far."""

    name: str
    address: str
    runner: PolicyRunner
    exposure: list[Exposure]
    chunks: list[np.ndarray] = field(default_factory=list)
    alarms: list[tuple[str, ...]] = field(default_factory=list)
    swapped: dict[tuple[str, ...], list[np.ndarray]] = field(default_factory=dict)
    """The chunks for which these cameras' frames came from another episode."""
    mistold: list[np.ndarray] = field(default_factory=list)
    """For each of the `_few` samples, the chunk for another task's sentence."""

    def __post_init__(self) -> None:
        assert self.runner.info
        self.info: PolicyInfo = self.runner.info
        policy = self.runner.policy  # only an answer tells how long a server's chunks are
        self.chunk = policy.chunk if policy else len(self.predict(self.info.blank_observation(), 0, None)[0])

    @property
    def swaps(self) -> list[tuple[str, ...]]:
        """Return each camera alone and then all together, since two can stand in for each other."""
        cameras = tuple(self.info.cameras)
        return [(camera,) for camera in cameras] + ([cameras] if len(cameras) > 1 else [])

    def predict(self, seen: Observation, seed: int, steps: int | None) -> tuple[np.ndarray, tuple[str, ...]]:
        """Return the start of the chunk that a robot would get, and the alarms that come with it."""
        seen = seen if self.info.joint_names else replace(seen, qpos=np.zeros(0))
        if remote := self.runner.remote:
            chunk, alarms = remote.predict(seen, seed=seed), remote.alarms
        else:
            assert self.runner.policy
            chunk, alarms = (
                self.runner.policy.predict_batch([seen], seeds=[seed])[0],
                self.runner.policy.alarms,
            )
        if len(chunk) < (steps or 0):
            raise RobotstackError(
                f"{self.name} gave a chunk of only {len(chunk)} steps. Give that --horizon."
            )
        if not np.isfinite(chunk).all():
            raise RobotstackError(
                f"{self.name} predicts NaN or infinity, so it has no error. Train it again."
            )
        return chunk[:steps], alarms

    def describe(self) -> str:
        if found := self.runner.checkpoint:
            about = found.description
            method = f"{about.method}, hardened" if about.derivation else about.method
            return f"{method}, the {found.label} checkpoint, of step {about.progress.step:,}"
        card = self.runner.remote.server.card if self.runner.remote else None
        return f"{card.method}, served from step {card.step:,}" if card else "a policy of openpi's"


def _listed(paths: str | Path | Sequence[str | Path]) -> list[str | Path]:
    return [paths] if isinstance(paths, str | Path) else list(paths)


def _addresses(runs: str | Path | Sequence[str | Path]) -> list[str]:
    given = _listed(runs)
    if not 1 <= len(given) <= MAX_RUNS:
        raise RobotstackError(
            f"That is {len(given)} runs. Give 1 to {MAX_RUNS} to score on recorded episodes."
        )
    if EXPERT in given:
        raise RobotstackError(
            "The expert reads a simulator's state, so it cannot be scored on --data. Give a run."
        )
    addresses = [str(run if is_address(run) else Path(run).expanduser().resolve()) for run in given]
    if len(set(addresses)) < len(addresses):
        raise RobotstackError("A run is listed twice. Remove one.")
    return addresses


def _names(addresses: Sequence[str]) -> list[str]:
    local = [address for address in addresses if not is_address(address)]
    short = dict(zip(local, short_names(list(map(Path, local))), strict=True)) if local else {}
    return [short.get(address, address) for address in addresses]


def _fitted(runner: PolicyRunner, name: str, dataset: Demonstrations) -> PolicyRunner:
    """Refuse data that the run cannot take, and give one of openpi's servers the data's cameras."""
    assert runner.info
    offered = dataset.signature
    if runner.info.tasks and (silent := [episode for episode in dataset if not sentence_of(episode)]):
        raise RobotstackError(
            f"{len(silent)} episodes have no sentence, such as {silent[0].source / silent[0].name}, and "
            f"{name} needs one. {runner.info.task_list} Give them one with `robotstack data label`."
        )
    if runner.info.state_size:
        sizes = {0 if (state := episode.state) is None else state.shape[1] for episode in dataset}
        features = observed_features(dataset.joint_names, dataset.cameras, min(sizes))
        offered = replace(offered, features=features)
    require_data_fits(
        runner.info.signature,
        offered,
        f"{dataset.path} does not fit {name}",
        "Give episodes with the robot, cameras and rate that it was trained on.",
        ignoring=("task", "protocol"),
    )
    if runner.remote is None or runner.remote.server.card:
        return runner
    spec = dataset.spec or spec_of(dataset[0])
    # Nothing moves, so the start pose that a real robot must have does not matter.
    spec = replace(spec, cameras=dataset.cameras, default_cameras=tuple(dataset.cameras), simulated=True)
    return replace(runner, remote=RemotePolicy(runner.remote.server.on(spec)))


def _rows_to_score(runs: Sequence[_Run], dataset: Demonstrations, samples: int) -> tuple[Rows, list[str]]:
    """Return the rows, and notes on what was left out."""
    cameras = tuple(dict.fromkeys(camera for run in runs for camera in run.info.cameras))
    usable = [position for position, episode in enumerate(dataset) if len(scorable_rows(episode, cameras))]
    lack = "no row that was demonstrated and has a frame from every camera"
    if not usable:
        raise RobotstackError(
            f"{dataset.path} has {lack}. A policy's own actions are no target, so give demonstrations."
        )
    notes = [f"Left out: {len(dataset) - len(usable)} with {lack}."] if len(usable) < len(dataset) else []
    unseen = [position for position in usable if all(run.exposure[position] != "trained" for run in runs)]
    if 0 < len(unseen) < len(usable):
        who = "a run" if runs[1:] else runs[0].name
        notes.append(f"Left out: {len(usable) - len(unseen)} of the episodes, which {who} was trained on.")
    rows = choose_rows(dataset, unseen or usable, cameras, samples)
    if (reached := len(np.unique(rows.which))) < len(unseen or usable):
        notes.append(
            f"--samples {samples} reaches {reached} of {len(unseen or usable)} episodes, evenly spaced."
        )
    return rows, notes


def _score(
    runs: Sequence[_Run], dataset: Demonstrations, rows: Rows, steps: int, notes: list[str]
) -> OfflineSummary:
    swapped = _few(len(rows))
    with_frames = [at for at, episode in enumerate(dataset) if len(seen_rows(episode, rows.cameras))]
    candidates = [with_frames[at] for at in spread(len(with_frames), len(swapped) + 1)]
    others = rows.part(swapped).like_moments(candidates) if rows.cameras else None
    if others is None:
        swapped = swapped[:0]
        if rows.cameras:
            notes.append(
                "What a camera contributes is measured with another episode's frames. Give two or more."
            )
    mistold = set(_few(len(rows)).tolist())
    with progress("Predicting", sum(len(rows) + len(swapped) * len(run.swaps) for run in runs)) as advance:
        for sample, seen in enumerate(rows.observations()):
            for run in runs:
                chunk, alarms = run.predict(seen, sample, steps)
                run.chunks.append(chunk)
                run.alarms.append(alarms)
                if run.info.tasks and sample in mistold:
                    other = replace(seen, task=run.info.other_task(seen.task, len(run.mistold)))
                    run.mistold.append(run.predict(WarmUpObservation(**vars(other)), sample, steps)[0])
                advance()
        if others:
            _predict_swapped(runs, rows, swapped, others, steps, advance)
    targets, counts = rows.targets(steps), np.bincount(rows.which, minlength=len(dataset))
    return OfflineSummary(
        rate_hz=dataset.rate_hz,
        steps_ahead=steps,
        absolute_actions=dataset[0].absolute_actions,
        groups=targets.groups,
        holding_still=_errors(targets, targets.still, dataset),
        runs=tuple(_result(run, runs[0], targets, swapped, dataset, counts) for run in runs),
        episodes=tuple(
            EpisodeRecord(str(folder), episode.name, int(counts[at]), tuple(run.exposure[at] for run in runs))
            for at, (folder, episode) in enumerate(zip(dataset.folders, dataset, strict=True))
        ),
        swapped_samples=len(swapped),
        notes=(*notes, *(note for run in runs for note in _notes_on(run, dataset, rows))),
        versions=files.versions("torch"),
    )


def _predict_swapped(
    runs: Sequence[_Run],
    rows: Rows,
    swapped: np.ndarray,
    others: Rows,
    steps: int,
    advance: Callable[[], None],
) -> None:
    """Each sample keeps its seed, so that a policy that samples changes only through its frames."""
    pairs = zip(swapped.tolist(), rows.part(swapped).observations(), others.observations(), strict=True)
    for sample, seen, other in pairs:
        for run in runs:
            for cameras in run.swaps:
                images = seen.images | {camera: other.images[camera] for camera in cameras}
                mixed = WarmUpObservation(**vars(replace(seen, images=images)))  # whose alarms are not shown
                run.swapped.setdefault(cameras, []).append(run.predict(mixed, sample, steps)[0])
                advance()


def _few(samples: int) -> np.ndarray:
    """Return the samples that are predicted again, with other frames or another sentence."""
    return spread(samples, max(_SWAPPED_SAMPLES, samples // 4))


def _errors(targets: Targets, predicted: np.ndarray, dataset: Demonstrations) -> Errors:
    by_group = {group.name: targets.errors(predicted, group) for group in targets.groups}
    by_joint = dict(zip(dataset.action_names, targets.by_action(predicted).tolist(), strict=True))
    by_task, sentences = {}, [bare(dataset[at].info.task or "") for at in targets.episodes]
    for wordings in tasks if len(tasks := tasks_of(dataset)) > 1 else ():
        if len(own := np.flatnonzero(np.isin(sentences, list(map(bare, wordings))))):
            by_task[wordings[0]] = targets.part(own).errors(predicted[own], targets.groups[0]).error
    return Errors(by_group, by_joint, by_task)


def _sentence_effect(run: _Run, targets: Targets) -> SentenceEffect:
    few, main = _few(len(run.chunks)), targets.groups[0]
    part, own, mistold = targets.part(few), np.stack(run.chunks)[few], np.stack(run.mistold)
    change = replace(part, demonstrated=own).errors(mistold, main).error
    return SentenceEffect(change, part.difference(mistold, own, main))


def _result(
    run: _Run, first: _Run, targets: Targets, swapped: np.ndarray, dataset: Demonstrations, counts: np.ndarray
) -> RunResult:
    predicted, groups = np.stack(run.chunks), targets.groups
    moving = [group for group in groups if group.moves] or groups[:1]
    swaps = []
    for cameras, chunks in run.swapped.items():
        part, misled = targets.part(swapped), np.stack(chunks)
        added = {group.name: part.difference(misled, predicted[swapped], group) for group in moving}
        swaps.append(Swap(cameras, added))
    compared = () if run is first else groups
    return RunResult(
        name=run.name,
        address=run.address,
        policy=run.describe(),
        chunk=run.chunk,
        errors=_errors(targets, predicted, dataset),
        verdicts={group.name: targets.verdict(predicted, group) for group in moving},
        against_first={
            each.name: targets.difference(predicted, np.stack(first.chunks), each) for each in compared
        },
        swaps=tuple(swaps),
        alarmed_samples=sum(map(bool, run.alarms)),
        alarms=dict(Counter(alarm for own in run.alarms for alarm in set(own)).most_common(_LISTED_ALARMS)),
        sentence=_sentence_effect(run, targets) if run.mistold else None,
        monitor=_reviews(run.runner.monitor, dataset, np.flatnonzero(counts)),
    )


def _reviews(
    monitor: Monitor | None, dataset: Demonstrations, scored: np.ndarray
) -> dict[str, Monitored] | None:
    if monitor is None or not monitor.can_watch(dataset.spec or spec_of(dataset[0])):
        return None
    chosen = scored[spread(len(scored), _REVIEWED)]
    return {str(dataset.folders[at] / dataset[at].name): review(monitor, dataset[at]) for at in chosen}


def _notes_on(run: _Run, dataset: Demonstrations, rows: Rows) -> list[str]:
    notes = []
    ours, theirs = run.info.signature.task, dataset.signature.task
    if ours and theirs and theirs not in (ours, *(task.robot for task in run.info.tasks)):
        notes.append(f"{run.name} learned {ours}, and these episodes are of {theirs}.")
    if (found := run.runner.checkpoint) and any(run.exposure[at] == "held out" for at in rows.which):
        if found.label == "best" and found.description.progress.best_step is None:
            notes.append(
                f"{run.name}'s checkpoint was picked on its held-out episodes, which flatters it a little."
            )
        if found.description.derivation and "split" not in read_run(found.run):
            notes.append(f"Hardening may have seen the episodes that {run.name}'s training held out.")
    return notes
