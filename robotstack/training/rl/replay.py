"""The replay buffer is a ring of whole episodes on the device, with a copy on disk to resume from."""

import math
import shutil
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path

import torch
from torch import Tensor

from robotstack.core.features import IMAGES
from robotstack.core.messages import RobotstackError
from robotstack.core.process import physical_memory
from robotstack.policies.acceleration import Batch
from robotstack.policies.base import ENCODED
from robotstack.policies.tensors import read_tensors, write_tensors

ACTIONS, REWARDS = "actions", "rewards"
"""These have a row for each decision. Every other column has one more, for the final observation."""

Layout = dict[str, tuple[tuple[int, ...], torch.dtype]]
"""The shape and type of each column of one episode."""

_MEMORY_SHARE = 0.8


@dataclass(frozen=True)
class Sample:
    observations: Batch
    actions: Tensor
    returns: Tensor
    """The discounted sum of the next n rewards."""
    next_observations: Batch
    """n decisions on. An episode ends only by its time limit, so a target always bootstraps from here."""


class ReplayBuffer:
    def __init__(self, layout: Layout, capacity: int, device: torch.device) -> None:
        """`capacity` is in episodes."""
        self.capacity = capacity
        self.episodes = 0
        """How many were ever added."""
        self._columns = {
            name: torch.empty(capacity, *shape, dtype=dtype, device=device)
            for name, (shape, dtype) in layout.items()
        }
        # Tensors, so that a CUDA graph sees them grow.
        self._held, self._added = torch.zeros(2, dtype=torch.int64, device=device)

    def add(self, episodes: Batch) -> None:
        """Each column is episodes x rows x ...; the oldest episodes make room."""
        for index in range(len(episodes[REWARDS])):
            for name, column in self._columns.items():
                column[self.episodes % self.capacity] = episodes[name][index]
            self.episodes += 1
        self._held.fill_(min(self.episodes, self.capacity))
        self._added.fill_(self.episodes)

    def reward_range(self) -> tuple[float, float]:
        """Return the least and the greatest reward that it holds."""
        low, high = self._columns[REWARDS][: self.episodes].aminmax()
        return low.item(), high.item()

    def sample(self, count: int, n_step: int, discount: float) -> Sample:
        """Draw windows of n decisions, each inside one episode."""
        rewards, device = self._columns[REWARDS], self._held.device
        episode = torch.randint(2**31, (count,), device=device) % self._held
        start = torch.randint(rewards.shape[1] - n_step + 1, (count,), device=device)
        ahead = torch.arange(n_step, device=device)
        return Sample(
            observations=self._observations(episode, start),
            actions=self._columns[ACTIONS][episode, start],
            returns=(rewards[episode[:, None], start[:, None] + ahead] * discount**ahead).sum(1),
            next_observations=self._observations(episode, start + n_step),
        )

    def sample_best(self, count: int, attempts: int, starts: int) -> tuple[Batch, Tensor]:
        """Draw observations and actions of the attempt that earned most, from each of the latest starts.

        Each start has `attempts` episodes in a row, and counts only while the buffer holds them all.
        """
        rewards, device = self._columns[REWARDS], self._held.device
        end = self._added // attempts
        first = (self._added - self._held + attempts - 1) // attempts
        start = end - 1 - torch.randint(2**31, (count, 1), device=device) % (end - first).clamp(max=starts)
        rivals = (start * attempts + torch.arange(attempts, device=device)) % self.capacity
        episode = rivals.gather(1, rewards[rivals].sum(2).argmax(1, keepdim=True))[:, 0]
        row = torch.randint(rewards.shape[1], (count,), device=device)
        return self._observations(episode, row), self._columns[ACTIONS][episode, row]

    def sample_observations(self, count: int) -> tuple[Batch, Tensor, Tensor]:
        """Draw observations that an action followed, with the number of each one's episode, and its row."""
        device = self._held.device
        number = self._added - 1 - torch.randint(2**31, (count,), device=device) % self._held
        row = torch.randint(self._columns[REWARDS].shape[1], (count,), device=device)
        return self._observations(number % self.capacity, row), number, row

    def _observations(self, episode: Tensor, row: Tensor) -> Batch:
        observed = (name for name in self._columns if name not in (ACTIONS, REWARDS))
        return {name: self._columns[name][episode, row] for name in observed}


class ReplayFiles:
    """This keeps each batch of episodes in a file, which is named by the number of its first."""

    def __init__(self, folder: Path) -> None:
        self._folder = folder

    def write(self, first: int, episodes: Batch) -> None:
        write_tensors(self._folder / f"{first}.safetensors", episodes)

    def restore(self, buffer: ReplayBuffer, episodes: int, cameras: Sequence[str] = ()) -> None:
        """Fill an empty buffer as it was after this many episodes, and forget those that came later."""
        for leftover in self._folder.glob(".*"):
            leftover.unlink()
        files = self._files()
        for first in [first for first in files if first >= episodes]:
            files.pop(first).unlink()
        oldest = buffer.episodes = min(files, default=0)
        renamed = {  # the files of checkpoint version 1 number their cameras
            f"{old}.{number}": new + camera
            for number, camera in enumerate(cameras)
            for old, new in (("frames", IMAGES), ("features", ENCODED))
        }
        for path in files.values():
            buffer.add({renamed.get(name, name): values for name, values in read_tensors(path).items()})
        if buffer.episodes != episodes or oldest > max(0, episodes - buffer.capacity):
            raise RobotstackError(
                f"{self._folder} lacks episodes of the replay buffer. Restore it, or start a new run."
            )

    def prune(self, buffer: ReplayBuffer) -> None:
        """Call once a checkpoint is safe, since an earlier one still needs the episodes that this deletes."""
        files = self._files()
        for first, following in zip(files, list(files)[1:], strict=False):
            if following <= buffer.episodes - buffer.capacity:
                files[first].unlink()

    def _files(self) -> dict[int, Path]:
        return dict(sorted((int(path.stem), path) for path in self._folder.glob("[0-9]*.safetensors")))


def require_room(layout: Layout, capacity: int, device: torch.device, folder: Path) -> float:
    """Return the buffer's size in GB, or refuse one that the device's memory or the disk cannot hold."""
    needed = capacity * sum(math.prod(shape) * dtype.itemsize for shape, dtype in layout.values())
    memory = torch.cuda.mem_get_info(device)[0] if device.type == "cuda" else physical_memory()
    on_disk = sum(path.stat().st_size for path in folder.glob("*.safetensors"))
    disk = shutil.disk_usage(next(parent for parent in folder.resolve().parents if parent.exists()))
    for place, room in ("memory", memory * _MEMORY_SHARE), ("the disk", disk.free + on_disk):
        if needed > room:
            raise RobotstackError(
                f"The replay buffer needs {needed / 1e9:.1f} GB, and {place} has room for {room / 1e9:.1f}. "
                "Lower --buffer or, with an encoder that is trained, --image-size."
            )
    return needed / 1e9
