"""This search learns which warp suits a start, from where its objects appear and what attempts earned.

Returns of different starts cannot be compared, since the objects look different there. So it fits Bradley and
Terry's model to each start's attempts: of two, the one nearer to the right warp probably earns more.
"""

import numpy as np
import torch
from scipy import optimize
from torch import Tensor, nn
from torch.nn import functional

from robotstack.methods.rot.warp import WarpedDemonstration

# Shifts are in decisions at full speed, and displacements in their own spread over the starts.
_SPREADS = (2.0, 0.6)  # of the shifts that are tried, in the first attempt and in the last
_REMAINING_SPREAD = 0.3
# Standard deviations: of a constant shift, its slopes, and the logs of the metric, the remaining share's odds
# and the weight of an error at the end.
_PRIORS = (0.5, 2.5, 0.3, 2.0, 1.0)
_FARTHEST = 6  # of those deviations
_USUAL_REMAINING = -1.5  # as log odds: most objects are carried to a goal that has not moved with them


class WarpSearch(nn.Module):
    """Its buffers hold all that it has tried. Episodes are numbered, with each start's attempts in a row."""

    def __init__(
        self, demonstration: WarpedDemonstration, starts: int, attempts: int, coordinates: int, seed: int
    ) -> None:
        """`coordinates` is the length of a displacement."""
        super().__init__()
        self._demonstration, self._attempts, self._seed = demonstration, attempts, seed
        self.episodes = starts * attempts
        self.displacements: Tensor = nn.Buffer(torch.zeros(self.episodes, coordinates, dtype=torch.float64))
        self.warps: Tensor = nn.Buffer(torch.zeros(self.episodes, 3, dtype=torch.float64))
        self.returns: Tensor = nn.Buffer(torch.zeros(self.episodes, dtype=torch.float64))
        # A NaN could not mark a return that is not yet in, since a checkpoint that holds one is refused.
        self.scored: Tensor = nn.Buffer(torch.zeros(self.episodes, dtype=torch.bool))
        self.fit()

    def best_warp(self, displacement: np.ndarray) -> np.ndarray:
        return np.append(np.append(1, displacement) @ self._slopes, self._remaining)

    def attempt(self, number: int, displacement: np.ndarray) -> np.ndarray:
        """Return this episode's actions. A start's attempts surround the warp that now seems best."""
        start, turn = divmod(number, self._attempts)
        angle = 2 * np.pi * (np.random.default_rng([self._seed, start, 1]).random() + turn / self._attempts)
        random = np.random.default_rng([self._seed, number, 2])
        spread = np.interp(number, [0, self.episodes], _SPREADS) * random.uniform(0.3, 1.6)
        warp = self.best_warp(displacement)
        warp[:2] += spread * np.array([np.cos(angle), np.sin(angle)]) @ self._tolerance
        warp[2] = np.clip(warp[2] + random.normal(0, _REMAINING_SPREAD), 0, 1)
        self.displacements[number], self.warps[number] = torch.tensor(displacement), torch.tensor(warp)
        return self._played(number)[0]

    def score(self, first: int, returns: Tensor) -> None:
        """Take the returns of the episodes from this number on, as far as they are warped ones."""
        own = slice(first, first + len(returns))
        self.returns[own], self.scored[own] = returns[: self.episodes - first], True

    def corrections(self, number: int) -> np.ndarray:
        """Return what this episode should have done at each step, by the warp that now seems best."""
        warp = self.best_warp(self.displacements[number].numpy())
        return self._demonstration.corrections(warp, *self._played(number))

    def _played(self, number: int) -> tuple[np.ndarray, np.ndarray]:
        random = np.random.default_rng([self._seed, number, 3])
        return self._demonstration.attempt(self.warps[number].numpy(), random)

    @torch.enable_grad()
    def fit(self) -> None:
        """Find the most probable model of the starts whose `returns` are all in."""
        returns = self.returns.view(-1, self._attempts)
        done = self.scored.view(-1, self._attempts).all(1)
        warps = self.warps.view(-1, self._attempts, 3)[done]
        inputs = functional.pad(self.displacements[:: self._attempts][done], (1, 0), value=1)
        leads = returns[done][:, :, None] - returns[done][:, None]
        leads = leads / leads.abs().mean().clamp(min=1e-12)
        # A wide lead tells a success from a failure, and a narrow one only compares two failures.
        won, weights = (2 * leads).sigmoid(), leads.abs().clamp(max=3) / self._attempts

        def named(unknowns: Tensor) -> tuple[Tensor, Tensor, Tensor, Tensor]:
            """The metric lets an error matter less along one line, such as the camera's line of sight."""
            slopes, log_metric = unknowns[:-6].view(-1, 2), unknowns[-6:-2].view(2, 2)
            metric = torch.matrix_exp((log_metric + log_metric.T) / 2)
            return slopes, metric, (_USUAL_REMAINING + unknowns[-2]).sigmoid(), unknowns[-1].exp() / 2

        def negative_log_posterior(values: np.ndarray) -> tuple[float, np.ndarray]:
            unknowns = torch.tensor(values, requires_grad=True)
            slopes, metric, remaining, final_metric = named(unknowns)
            right, tried = (inputs @ slopes)[:, None], warps[..., :2]
            squares = ((tried - right) @ metric).square().sum(-1)
            if self._demonstration.carries:
                squares = squares + (
                    (warps[..., 2:] * tried - remaining * right) * final_metric
                ).square().sum(-1)
            scores = -4 * ((squares + 0.1).sqrt() / 2).log1p()  # far misses earn much the same
            odds = scores[:, :, None] - scores[:, None]
            loss = functional.binary_cross_entropy_with_logits(odds, won, weights, reduction="sum")
            loss = loss + (unknowns / torch.from_numpy(priors)).square().sum() / 2
            return loss.item(), torch.autograd.grad(loss, unknowns)[0].numpy()

        priors = np.repeat(_PRIORS, [2, 2 * inputs.shape[1] - 2, 4, 1, 1])
        bounds = optimize.Bounds(-_FARTHEST * priors, _FARTHEST * priors)  # so that no trial step overflows
        found = optimize.minimize(negative_log_posterior, 0 * priors, jac=True, bounds=bounds)
        slopes, metric, remaining, _ = named(torch.from_numpy(found.x))
        self._slopes, self._remaining = slopes.numpy(), remaining.item()
        self._tolerance = (metric / metric.det().sqrt()).inverse().numpy()
