"""A guide plays a run's first episodes as warps of its demonstration, and corrects them for the actor."""

from collections.abc import Mapping

import numpy as np
import torch
from torch import Tensor

from robotstack.methods.rot.close_up import CloseUp
from robotstack.methods.rot.config import RotTrainConfig
from robotstack.methods.rot.warp import WarpedDemonstration
from robotstack.methods.rot.warp_search import WarpSearch
from robotstack.policies.acceleration import Batch
from robotstack.training.rl.replay import ReplayBuffer

_LEAST_DISPLACEMENT = 0.5  # pixels; less is noise, which is not to be magnified


class Guide:
    def __init__(
        self,
        demonstration: WarpedDemonstration,
        close_ups: Mapping[str, CloseUp],
        starts: Batch,
        config: RotTrainConfig,
        device: torch.device,
    ) -> None:
        """`starts` has the first frames of several scenes, under the same names as `close_ups`."""
        self._close_ups = close_ups
        usual = [close_ups[name].displacement(frame.numpy()) for name in starts for frame in starts[name]]
        self._usual_displacement = max(np.sqrt(np.square(usual).mean()), _LEAST_DISPLACEMENT)
        coordinates = 2 * len(close_ups)
        self.search = WarpSearch(
            demonstration, config.warped_starts, config.attempts, coordinates, config.seed
        )
        self._corrections = torch.zeros(self.search.episodes, *demonstration.shape, device=device)

    def script(self, number: int, start: Batch) -> np.ndarray | None:
        if number >= self.search.episodes:
            return None
        seen = [close_up.displacement(start[name].numpy()) for name, close_up in self._close_ups.items()]
        return self.search.attempt(number, np.concatenate(seen) / self._usual_displacement)

    def record(self, first: int, returns: Tensor) -> None:
        """Take the returns of the episodes from this number on."""
        if first < self.search.episodes:
            self.search.score(first, returns)
            self.refit()

    def refit(self) -> None:
        """Correct every attempt so far anew, so that those which missed teach as well as the others."""
        self.search.fit()
        for number in range(int(self.search.scored.sum())):
            self._corrections[number] = torch.from_numpy(self.search.corrections(number))

    def mixed(self, buffer: ReplayBuffer, seen: Batch, taken: Tensor) -> tuple[Batch, Tensor]:
        """Replace some of these samples by corrected ones, in the share of the buffer that is warped."""
        drawn, number, row = buffer.sample_observations(len(taken))
        warped = (number < self.search.episodes)[:, None]
        corrected = self._corrections[number.clamp(max=self.search.episodes - 1), row]
        return {name: drawn[name].where(warped, seen[name]) for name in seen}, corrected.where(warped, taken)
