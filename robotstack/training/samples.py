"""Episodes as training samples: an observation, and the chunk of actions that followed it."""

from collections import deque
from collections.abc import Callable, Generator, Iterable, Sequence
from concurrent.futures import Future, ThreadPoolExecutor
from dataclasses import replace
from functools import partial

import numpy as np
import torch

from robotstack.core.errors import RobotstackError
from robotstack.data.episode import Episode, seen_rows
from robotstack.encoders.cache import CachedFeatures
from robotstack.policies.acceleration import Accelerator, Batch
from robotstack.policies.info import PolicyInfo
from robotstack.training.sampling import Sampling

_RESIDENT_ON_CPU = 128_000_000  # bytes; past this, memory would grow with the dataset
_RESIDENT_SHARE_OF_GPU = 0.25  # of its free memory
_LOADING_BATCH = 32


def learned_rows(episode: Episode, info: PolicyInfo, sampling: Sampling) -> np.ndarray:
    rows = seen_rows(episode, tuple(info.cameras))
    return rows[sampling.target_ends(episode)[rows] > 0]


class Samples:
    """A sample is a row that has frames. Vectors stay in memory; frames and features are read on demand."""

    def __init__(
        self,
        episodes: Sequence[Episode],
        info: PolicyInfo,
        chunk: int,
        features: Sequence[Sequence[CachedFeatures]] | None,
        accelerator: Accelerator,
        sampling: Sampling | None = None,
    ) -> None:
        def joined(column: Callable[[Episode], np.ndarray | None], width: int) -> np.ndarray:
            parts = [column(episode) if width else np.empty((len(episode), 0)) for episode in episodes]
            return np.concatenate(parts, dtype=np.float32)  # type: ignore[arg-type]

        self.qpos = joined(lambda episode: episode.qpos, len(info.joint_names))
        self.state = joined(lambda episode: episode.state, info.state_size)
        self.actions = joined(lambda episode: episode.applied_action, len(info.action_names))
        self._chunk, self._accelerator = chunk, accelerator
        sampling = sampling or Sampling()
        ends = [sampling.target_ends(episode) for episode in episodes]
        rows = [learned_rows(episode, info, sampling) for episode in episodes]
        self._episode = np.repeat(np.arange(len(episodes)), [len(own) for own in rows])
        if not len(self._episode):
            raise RobotstackError(
                "No row is left to learn from: all are the policy's own, and led to a failure. "
                "Give demonstrations or corrections too."
            )
        self._first_rows = np.cumsum([0, *map(len, episodes)])
        self._row = np.concatenate(rows) + self._first_rows[self._episode]
        self._end = np.concatenate(ends)[self._row] + self._first_rows[self._episode]
        self.learned = np.concatenate(ends) > 0
        """For each row of the vectors, whether it can be a target."""
        flags = [np.zeros(len(e), bool) if e.intervention is None else e.intervention for e in episodes]
        self.corrections = np.concatenate(flags)[self._row]
        """For each sample, whether an operator had taken over."""
        self._chances = sampling.chances(self._episode, self.corrections)
        self._cumulative = None if self._chances is None else np.cumsum(self._chances)
        self._readers: dict[str, list[Callable[[int], np.ndarray]]] = {}
        self._frame: dict[str, np.ndarray] = {}
        for index, camera in enumerate(info.cameras):
            key = f"features.{index}" if features else f"frames.{index}"
            self._readers[key] = (
                [cached[index].read for cached in features]
                if features
                else [partial(episode.frame, camera) for episode in episodes]
            )
            self._frame[key] = np.concatenate(
                [e.frame_index(camera)[own] for e, own in zip(episodes, rows, strict=True)]
            )
        self._resident: Batch | None = None
        self._recorded = len(self)

    @classmethod
    def of_views(
        cls,
        episodes: Sequence[Episode],
        info: PolicyInfo,
        chunk: int,
        views: Sequence[Sequence[Sequence[CachedFeatures]]] | None,
        accelerator: Accelerator,
        sampling: Sampling | None = None,
    ) -> "Samples":
        """Each episode once for each view of its frames' features. With no views, once with its frames."""
        if views is None:
            return cls(episodes, info, chunk, None, accelerator, sampling)
        features = [episode for view in views for episode in view]
        sampling = sampling and replace(sampling, folders=sampling.folders * len(views))
        samples = cls([*episodes] * len(views), info, chunk, features, accelerator, sampling)
        samples._recorded //= len(views)
        return samples

    def __len__(self) -> int:
        return len(self._row)

    def draw(self, random: np.random.Generator, count: int, start_share: float) -> np.ndarray:
        """Sample numbers. Each is, with the chance `start_share`, the first of the episode that was drawn.

        Where the controller changes, it is the first since that change.
        """
        if self._cumulative is None:
            chosen = random.integers(len(self), size=count)
        else:
            chosen = np.searchsorted(self._cumulative[:-1], random.random(count), side="right")
        firsts = np.searchsorted(self._end, self._end[chosen])
        return np.where(random.random(count) < start_share, firsts, chosen)

    def share(self, chosen: np.ndarray) -> float:
        """Of the draws, for a mask over the samples."""
        return float(chosen.mean() if self._chances is None else self._chances[chosen].sum())

    def spread(self, count: int, batch_size: int, *, recorded: bool = False) -> list[np.ndarray]:
        """At most `count` samples, evenly spaced, in batches. `recorded` leaves out the augmented views."""
        total = self._recorded if recorded else len(self)
        chosen = np.linspace(0, total - 1, min(count, total)).round().astype(np.int64)
        return np.split(chosen, range(batch_size, len(chosen), batch_size))

    def locate(self, samples: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        """The episode of each sample, and its row there."""
        episodes = self._episode[samples]
        return episodes, self._row[samples] - self._first_rows[episodes]

    def hold_if_small(self, threads: int) -> None:
        """Keep every sample on the device, if they fit there with room to spare."""
        device, example = self._accelerator.device, self._read(np.zeros(1, np.int64))
        on_gpu = self._accelerator.on_gpu
        room = torch.cuda.mem_get_info(device)[0] * _RESIDENT_SHARE_OF_GPU if on_gpu else _RESIDENT_ON_CPU
        if len(self) * sum(value.nbytes for value in example.values()) > room:
            return
        held = {
            name: value.new_empty(len(self), *value.shape[1:], device=device)
            for name, value in example.items()
        }
        groups = self.spread(len(self), _LOADING_BATCH)
        for group, batch in zip(groups, self.batches(groups, threads), strict=True):
            for name, value in batch.items():
                held[name][group[0] : group[-1] + 1] = value
        self._resident = held

    def batches(self, groups: Iterable[np.ndarray], threads: int) -> Generator[Batch, None, None]:
        """A batch on the device for each group of sample numbers. Threads read ahead, and keep the order."""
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

    def _read(self, group: np.ndarray) -> Batch:
        rows, ends = self._row[group], self._end[group, None]
        following = rows[:, None] + np.arange(self._chunk)
        vectors = {
            "qpos": self.qpos[rows],
            "state": self.state[rows],
            "actions": self.actions[np.minimum(following, ends - 1)],
            "padded": following >= ends,
        }
        batch = {name: self._stack(values, len(group)) for name, values in vectors.items()}
        for key, readers in self._readers.items():
            seen = (readers[self._episode[sample]](int(self._frame[key][sample])) for sample in group)
            batch[key] = self._stack(seen, len(group))
        return batch

    def _stack(self, rows: Iterable[np.ndarray], count: int) -> torch.Tensor:
        """Straight into pinned memory, from which a GPU can copy while it computes."""
        for index, row in enumerate(rows):
            if index == 0:
                dtype = torch.from_numpy(np.empty(0, row.dtype)).dtype
                stacked = torch.empty(count, *row.shape, dtype=dtype, pin_memory=self._accelerator.on_gpu)
                view = stacked.numpy()
            view[index] = row
        return stacked
