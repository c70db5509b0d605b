"""This module turns episodes into samples: an observation, and the chunk of actions that followed it."""

import math
import zlib
from collections import Counter, defaultdict, deque
from collections.abc import Callable, Generator, Iterable, Mapping, Sequence
from concurrent.futures import Future, ThreadPoolExecutor
from dataclasses import dataclass, field, replace
from functools import cached_property, partial
from itertools import pairwise
from pathlib import Path
from typing import Self

import numpy as np
import torch

from robotstack.core.features import IMAGES, QPOS, STATE, TASK
from robotstack.core.messages import RobotstackError, notify
from robotstack.data.episode import SOURCE_NOTE, Episode, seen_rows
from robotstack.encoders.cache import CachedFeatures, cached_features
from robotstack.policies.acceleration import Accelerator, Batch
from robotstack.policies.base import ENCODED, Policy
from robotstack.policies.info import PolicyInfo
from robotstack.policies.transforms import TransformList
from robotstack.training.augmentation import Augmenter
from robotstack.training.config import LEAD_IN, OPERATOR_SHARE, REAL_SHARE, ImitationConfig
from robotstack.training.demonstrations import Demonstrations, is_simulated
from robotstack.training.pacing import row_durations

Features = Sequence[Sequence[CachedFeatures]]
"""These are one view's features, by episode and then by camera."""

_RESIDENT_ON_CPU = 128_000_000  # bytes; past this, memory would grow with the dataset
_RESIDENT_SHARE_OF_GPU = 0.25  # of its free memory
_LOADING_BATCH = 32
_CHUNKS_FOR_STATISTICS = 4096
_MOMENTS = 10
_FIRST_MOTION, _BEFORE_IT = 0.02, 0.1  # radians from the first action, which is past a tremor, and seconds
_PHASE = (-1, -0.5, -0.25, 0.25, 0.5, 1)  # seconds from a sample, at which its motion is compared


@dataclass(frozen=True)
class Sampling:
    """This says which rows are learned from, how far their targets reach, and how often each is drawn."""

    folders: tuple[Path, ...] = ()
    """The folder of each episode. Only `weights` need them."""
    weights: Mapping[Path, float] = field(default_factory=dict)
    """In proportion to each folder's share of the draws. With none, all folders are one pool of rows."""
    operator_share: float | None = None
    lead_in: float = LEAD_IN
    even_pace: bool = False
    hold_at_end: bool = False

    @classmethod
    def of(cls, config: ImitationConfig, dataset: Demonstrations) -> Self:
        numbers = config.data_weights or ()
        weights = dict(zip(config.data, numbers, strict=False))
        if config.data_weights is not None and not len(weights) == len(config.data) == len(numbers):
            raise RobotstackError(
                f"--data-weights has {len(numbers)} numbers for {len(set(config.data))} "
                "different folders. Give each folder once, and one number for each."
            )
        given = config.operator_share or config.lead_in != LEAD_IN
        if given and all(episode.intervention is None for episode in dataset):
            flag = "--operator-share" if config.operator_share else "--lead-in"
            raise RobotstackError(
                f"{flag} has an effect only on episodes that store who acted, as those of a take-over do. "
                "Leave it out."
            )
        return cls(
            dataset.folders,
            weights or _beside_generated(dataset),
            config.operator_share,
            config.lead_in,
            config.even_pace,
            config.hold_at_end,
        )

    def learned_rows(self, episode: Episode, info: PolicyInfo) -> np.ndarray:
        rows = seen_rows(episode, tuple(info.cameras))
        return rows[self.target_ends(episode)[rows] > 0]

    def durations(self, episodes: Sequence[Episode]) -> list[np.ndarray]:
        """Return how many steps of a chunk each row takes. Only episodes of one task and folder are alike."""
        durations, groups = [np.ones(len(episode)) for episode in episodes], defaultdict(list)
        for at, episode in enumerate(episodes):
            if self._retimes(episode):
                groups[self.folders[at] if self.folders else None, episode.info.task].append(at)
        for group in groups.values():
            paced = row_durations([episodes[at].applied_action for at in group], episodes[0].rate_hz)
            for at, own in zip(group, paced, strict=True):
                durations[at] = own
        return durations

    def _retimes(self, episode: Episode) -> bool:
        return self.even_pace and episode.intervention is None and episode.absolute_actions

    def first_target(self, episode: Episode) -> int:
        """Return the row from which the chunks of all earlier rows are taken."""
        if not self._retimes(episode):
            return 0
        actions = episode.applied_action
        moved = (np.abs(actions - actions[0]) > _FIRST_MOTION).any(1)
        return max(0, int(moved.argmax()) - math.ceil(_BEFORE_IT * episode.rate_hz))

    def target_ends(self, episode: Episode) -> np.ndarray:
        """Return, for each row, the row before which its chunk of targets ends, or 0 if it is left out.

        A chunk ends where the controller changes, and before the rows that led to a failure: the policy's
        last ones before a take-over, and all since it last got control in an episode that failed or stopped.
        """
        rows, operator = len(episode), episode.intervention
        if operator is None:
            return np.full(rows, rows)
        lead_in = round(self.lead_in * episode.rate_hz)
        ends = np.zeros(rows, np.int64)
        for start, end in pairwise([0, *(np.flatnonzero(np.diff(operator)) + 1), rows]):
            if not operator[start] and end < rows:
                end = max(start, end - lead_in)
            elif not operator[start] and (episode.info.success is False or episode.info.incomplete):
                end = start
            ends[start:end] = end
        return ends

    def chances(self, episodes: np.ndarray, operator: np.ndarray, tasks: np.ndarray) -> np.ndarray | None:
        """Return each sample's chance, from its episode, whether it is a correction, and its task.

        None is uniform. The tasks of a pool have equal shares, however many rows each has.
        """
        if not (self.weights or operator.any() or tasks.any()):
            return None
        pools = [
            (np.array([own == folder for own in self.folders])[episodes], weight)
            for folder, weight in self.weights.items()
        ]
        chances = np.zeros(len(episodes))
        for pool, weight in pools or [(np.ones(len(episodes), bool), 1.0)]:
            for task in (present := np.unique(tasks[pool])):
                own = pool & (tasks == task)
                chances[own] = weight * self._within_pool(operator[own]) / len(present)
        return chances / chances.sum()

    def _within_pool(self, operator: np.ndarray) -> np.ndarray:
        corrections, others = operator.sum(), (~operator).sum()
        if not (corrections and others):
            return np.full(len(operator), 1 / len(operator))
        share = self.operator_share or max(OPERATOR_SHARE, corrections / len(operator))
        return np.where(operator, share / corrections, (1 - share) / others)


def _beside_generated(dataset: Demonstrations) -> dict[Path, float]:
    """Return weights that keep a few real episodes from being lost among generated ones, if both exist."""
    rows, real = Counter[Path](), set()
    for folder, episode in zip(dataset.folders, dataset, strict=True):
        rows[folder] += len(episode)
        if not is_simulated(episode):
            real.add(folder)
    of_real = sum(rows[folder] for folder in real)
    if not (0 < of_real < rows.total() and any(SOURCE_NOTE in each.info.notes for each in dataset)):
        return {}
    share = max(REAL_SHARE, of_real / rows.total())
    return {
        folder: count * (share / of_real if folder in real else (1 - share) / (rows.total() - of_real))
        for folder, count in rows.items()
    }


class Samples:
    """A sample is a row that has frames. Vectors stay in memory; frames and features are read on demand."""

    def __init__(
        self,
        episodes: Sequence[Episode],
        info: PolicyInfo,
        chunk: int,
        views: Sequence[Features] | None,
        accelerator: Accelerator,
        sampling: Sampling | None = None,
    ) -> None:
        """Each episode counts once for each of the `views` of its features. With none, frames are read."""
        sampling, copies = sampling or Sampling(), len(views) if views else 1
        durations = np.concatenate(sampling.durations(episodes) * copies)
        self._clock = np.cumsum(durations) - durations
        """For each row of the vectors, the step at which it is due."""
        self._all_rows = np.arange(len(durations), dtype=np.float64)
        episodes, sampling = [*episodes] * copies, replace(sampling, folders=sampling.folders * copies)
        features = [episode for view in views or () for episode in view]

        def joined(column: Callable[[Episode], np.ndarray | None], width: int) -> np.ndarray:
            parts = [column(episode) if width else np.empty((len(episode), 0)) for episode in episodes]
            return np.concatenate(parts, dtype=np.float32)  # type: ignore[arg-type]

        self.qpos = joined(lambda episode: episode.qpos, len(info.joint_names))
        self.state = joined(lambda episode: episode.state, info.state_size)
        self.actions = joined(lambda episode: episode.applied_action, len(info.action_names))
        self._chunk, self._accelerator = chunk, accelerator
        ends = [sampling.target_ends(episode) for episode in episodes]
        rows = [sampling.learned_rows(episode, info) for episode in episodes]
        self._episode = np.repeat(np.arange(len(episodes)), [len(own) for own in rows])
        if not len(self._episode):
            raise RobotstackError(
                "No row is left to learn from: all are the policy's own, and led to a failure. "
                "Give demonstrations or corrections too."
            )
        self._first_rows = np.cumsum([0, *map(len, episodes)])
        self._row = np.concatenate(rows) + self._first_rows[self._episode]
        starts = np.array([sampling.first_target(episode) for episode in episodes]) + self._first_rows[:-1]
        self._start = np.maximum(self._row, starts[self._episode])
        self._rate_hz = episodes[0].rate_hz
        self._end = np.concatenate(ends)[self._row] + self._first_rows[self._episode]
        holds = [sampling.hold_at_end and e.absolute_actions and e.intervention is None for e in episodes]
        self._holds = np.array(holds)[self._episode]
        self.learned = np.concatenate(ends) > 0
        """For each row of the vectors, whether it can be a target."""
        flags = [np.zeros(len(e), bool) if e.intervention is None else e.intervention for e in episodes]
        self.corrections = np.concatenate(flags)[self._row]
        """For each sample, whether an operator had taken over."""
        self._told = bool(info.tasks)
        self.tasks = np.array([_task_number(episode, info) for episode in episodes])[self._episode]
        """For each sample, its position among the policy's tasks, or 0 if that reads no sentence."""
        self._chances = sampling.chances(self._episode, self.corrections, self.tasks)
        self._cumulative = None if self._chances is None else np.cumsum(self._chances)
        self._readers: dict[str, list[Callable[[int], np.ndarray]]] = {}
        self._frame: dict[str, np.ndarray] = {}
        for index, camera in enumerate(info.cameras):
            key = (ENCODED if features else IMAGES) + camera
            if features:
                self._readers[key] = [cached[index].read for cached in features]
            else:
                self._readers[key] = [partial(each.frame, camera) for each in episodes]
            numbers = np.concatenate([episode.frame_index(camera) for episode in episodes])
            self._frame[key] = numbers[self._row]
        self._resident: Batch | None = None
        self._condensed: Batch = {}
        self._recorded = len(self) // copies

    def __len__(self) -> int:
        return len(self._row)

    def draw(self, random: np.random.Generator, count: int, start_share: float) -> np.ndarray:
        """Draw sample numbers. With the chance `start_share`, each becomes the first of its episode.

        Where the controller changes, it is the first since that change.
        """
        if self._cumulative is None:
            chosen = random.integers(len(self), size=count)
        else:
            chosen = np.searchsorted(self._cumulative[:-1], random.random(count), side="right")
        firsts = np.searchsorted(self._end, self._end[chosen])
        return np.where(random.random(count) < start_share, firsts, chosen)

    def paired(self, random: np.random.Generator, drawn: np.ndarray) -> np.ndarray:
        """Replace every second sample by the one of another episode that moves most like its predecessor.

        The others are those of the next two draws, so pairs keep to the folders' weights, or of its own task.
        """
        paired = drawn.copy()
        others = self._episode[self.draw(random, 2 * len(drawn), 0)].reshape(-1, 2)
        for index in range(1, len(drawn), 2):
            if self._told:
                own = self._episodes_of_tasks[self.tasks[drawn[index - 1]]]
                others[index] = own[random.integers(len(own), size=2)]
            ranges = (np.searchsorted(self._episode, [each, each + 1]) for each in others[index])
            among = np.concatenate([np.arange(*each) for each in ranges])
            distances = np.abs(self._motions[among] - self._motions[drawn[index - 1]]).sum(1)
            paired[index] = among[distances.argmin()]
        return paired

    @cached_property
    def _episodes_of_tasks(self) -> dict[int, np.ndarray]:
        return {task: np.unique(self._episode[self.tasks == task]) for task in np.unique(self.tasks)}

    @cached_property
    def _motions(self) -> np.ndarray:
        """Return each sample's pose at half weight, and the way from it to the poses before and after."""
        first, last, now = self._first_rows[self._episode], self._end - 1, self.actions[self._start]
        rows = (np.clip(self._start + round(each * self._rate_hz), first, last) for each in _PHASE)
        return np.hstack([now / 2, *(self.actions[each] - now for each in rows)])

    def first_halves(self, episodes: int, frames: int) -> tuple[list[np.ndarray], np.ndarray]:
        """Return what `fit_episodes` takes: sample numbers for at most so many episodes, and their motion."""
        present = np.unique(self._episode[: self._recorded])
        chosen = present[np.linspace(0, len(present) - 1, min(episodes, len(present))).round().astype(int)]
        groups, motion = [], []
        for episode in chosen:
            first, end = np.searchsorted(self._episode, [episode, episode + 1])
            groups.append(np.linspace(first, (first + end - 1) // 2, frames).round().astype(np.int64))
            actions = self.actions[self._first_rows[episode] : self._first_rows[episode + 1]]
            # An arm that goes from one object to another leaves neither's place in those three alone.
            moments = np.linspace(0, len(actions) - 1, _MOMENTS if self._told else 0).astype(int)
            motion.append(
                np.concatenate([actions.min(0), actions.max(0), actions.mean(0), *actions[moments]])
            )
        return groups, np.array(motion)

    def fraction_of_draws(self, chosen: np.ndarray) -> float:
        """Return the fraction of all draws that fall on the samples that `chosen` marks."""
        return float(chosen.mean() if self._chances is None else self._chances[chosen].sum())

    def evenly_spaced(
        self, count: int, batch_size: int, *, recorded: bool = False, episodes: np.ndarray | None = None
    ) -> list[np.ndarray]:
        """Return the numbers of at most `count` samples, in batches. `recorded` skips augmented views."""
        among = np.arange(self._recorded if recorded else len(self))
        if episodes is not None:
            among = among[np.isin(self._episode[among], episodes)]
        chosen = among[np.linspace(0, len(among) - 1, min(count, len(among))).round().astype(np.int64)]
        return np.split(chosen, range(batch_size, len(chosen), batch_size))

    def locate(self, samples: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        """Return the episode of each sample, and its row there."""
        episodes = self._episode[samples]
        return episodes, self._row[samples] - self._first_rows[episodes]

    @torch.no_grad()
    def condense(self, condensed: Callable[[Batch], Batch], threads: int) -> None:
        """Keep what this makes of each sample's features, if that is small, and read those no more."""
        example = condensed(self._accelerator.upload(self._read(np.zeros(1, np.int64))))
        if not 0 < len(self) * sum(value.nbytes for value in example.values()) <= _RESIDENT_ON_CPU:
            return
        parts = list(map(condensed, self.batches(self.evenly_spaced(len(self), _LOADING_BATCH), threads)))
        self._condensed = {name: torch.cat([part[name] for part in parts]).cpu() for name in example}
        self._readers, self._resident = {}, None
        self.hold_if_small(threads)

    def hold_if_small(self, threads: int) -> None:
        """Keep every sample on the device, if they fit there with room to spare."""
        device, example = self._accelerator.device, self._read(np.zeros(1, np.int64))
        on_gpu = self._accelerator.on_gpu
        room = torch.cuda.mem_get_info(device)[0] * _RESIDENT_SHARE_OF_GPU if on_gpu else _RESIDENT_ON_CPU
        if len(self) * sum(value.nbytes for value in example.values()) > room:
            return
        held = {key: row.new_empty(len(self), *row.shape[1:], device=device) for key, row in example.items()}
        groups = self.evenly_spaced(len(self), _LOADING_BATCH)
        for group, batch in zip(groups, self.batches(groups, threads), strict=True):
            for name, value in batch.items():
                held[name][group[0] : group[-1] + 1] = value
        self._resident = held

    def batches(self, groups: Iterable[np.ndarray], threads: int) -> Generator[Batch, None, None]:
        """Yield a batch on the device for each group of sample numbers. Threads read ahead, in order."""
        if self._resident is not None:
            for group in groups:
                chosen = torch.from_numpy(group).to(self._accelerator.device, non_blocking=True)
                yield {name: value.index_select(0, chosen) for name, value in self._resident.items()}
            return
        pool, ahead = ThreadPoolExecutor(threads), deque[Future[Batch]]()
        try:
            for group in groups:
                ahead.append(pool.submit(self._read, group))
                if len(ahead) > threads:
                    yield self._accelerator.upload(ahead.popleft().result())
            while ahead:
                yield self._accelerator.upload(ahead.popleft().result())
        finally:
            pool.shutdown(cancel_futures=True)

    def learned_vectors(self, transforms: TransformList) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
        """Return rows of the joints, the state and the actions as the network meets them, to normalise by."""
        if not any(transform.overrides("inputs") for transform in transforms):
            return self.qpos[self.learned], self.state[self.learned], self.actions[self.learned]
        (group,) = self.evenly_spaced(_CHUNKS_FOR_STATISTICS, _CHUNKS_FOR_STATISTICS, recorded=True)
        batch = transforms.inputs(self._accelerator.upload(self._vectors(group)))
        qpos, state, actions = batch[QPOS], batch[STATE], batch["actions"][~batch["padded"]]
        return qpos.cpu().numpy(), state.cpu().numpy(), actions.cpu().numpy()

    def _vectors(self, group: np.ndarray) -> Batch:
        rows, ends = self._row[group], self._end[group, None]
        due = self._clock[self._start[group], None] + np.arange(self._chunk)
        following = np.interp(due, self._clock, self._all_rows, right=len(self._clock))
        before = np.minimum(following.astype(np.int64), ends - 1)
        first, second = self.actions[before], self.actions[np.minimum(before + 1, ends - 1)]
        vectors = {
            QPOS: self.qpos[rows],
            STATE: self.state[rows],
            "actions": first + (following % 1).astype(np.float32)[..., None] * (second - first),
            "padded": (following >= ends) & ~self._holds[group, None],
        }
        vectors |= {TASK: self.tasks[group]} if self._told else {}
        return {name: self._stack(values, len(group)) for name, values in vectors.items()}

    def _read(self, group: np.ndarray) -> Batch:
        batch = self._vectors(group) | {name: values[group] for name, values in self._condensed.items()}
        for key, readers in self._readers.items():
            seen = (readers[self._episode[sample]](int(self._frame[key][sample])) for sample in group)
            batch[key] = self._stack(seen, len(group))
        return batch

    def _stack(self, rows: Iterable[np.ndarray], count: int) -> torch.Tensor:
        """Stack straight into pinned memory, from which a GPU can copy while it computes."""
        for index, row in enumerate(rows):
            if index == 0:
                dtype = torch.from_numpy(np.empty(0, row.dtype)).dtype
                stacked = torch.empty(count, *row.shape, dtype=dtype, pin_memory=self._accelerator.on_gpu)
                view = stacked.numpy()
            view[index] = row
        return stacked


def _task_number(episode: Episode, info: PolicyInfo) -> int:
    number = info.task_number(episode.info.task) if info.tasks else 0
    if number is None:
        raise RobotstackError(
            f"{episode.source / episode.name} is of {episode.info.task!r}, which the policy has not learned. "
            f"{info.task_list} Leave it out, or give it one of those with `robotstack data label`."
        )
    return number


def feature_views(
    config: ImitationConfig, policy: Policy, dataset: Sequence[Episode], augmenter: Augmenter
) -> Sequence[Features] | None:
    """Return the recorded frames' features, and then each augmented view's, or None if none are cached."""
    if policy.encoder is None or not config.caches:
        return None
    cameras, accelerator = tuple(policy.info.cameras), policy.accelerator
    cache = partial(cached_features, policy.encoder, policy.feature, dataset)

    def encode_changed(camera: str, view: int, frames: np.ndarray) -> np.ndarray:
        # The frames themselves set the seed, so a view does not depend on what was cached before.
        with accelerator.seeded(zlib.crc32(frames.tobytes(), view)):
            changed = augmenter.change(torch.from_numpy(frames).to(accelerator.device), camera)
        return policy.encode(changed.cpu().numpy())

    recorded = cache(cameras, policy.encode, accelerator.arithmetic, config.cache_gb)
    if recorded is None:
        return None
    gigabytes = 0.0
    for index, camera in enumerate(cameras):
        copies = 1 + (config.augmented_views if camera in augmenter.cameras else 0)
        gigabytes += copies * sum(each[index].frames * each[index].frame_bytes for each in recorded) / 1e9
    if gigabytes > config.cache_gb:
        notify(
            f"Augmented views would take {gigabytes:.1f} GB, over {config.cache_gb:g}. Encoding on the fly."
        )
        return None
    views = [recorded]
    for view in range(config.augmented_views):
        views.append([list(episode) for episode in recorded])
        for camera in augmenter.cameras:
            variant = f"{accelerator.arithmetic}-{augmenter.fingerprint(camera)}-{view}"
            changed = cache([camera], partial(encode_changed, camera, view), variant, config.cache_gb)
            if changed is None:
                return None
            for episode, (features,) in zip(views[-1], changed, strict=True):
                episode[cameras.index(camera)] = features
    return views
