"""This module learns to track objects from generated frames, in which the simulator says where they are."""

import math

import torch
from torch import Tensor, nn
from torch.nn import functional

from robotstack.methods.act.keypoints import Keypoints, whitening_of

_IN_VIEW = 0.9  # the share of the frames that must show an object
_VARIES = 0.2  # tokens: the least spread of its places
_UPDATES, _BATCH = 600, 50
_PATCH, _RIDGE = 0.8, 0.01  # tokens: the width of what is read around a peak; and of the mean variance
_OUTLYING, _STIFF = 1.0, 0.5  # tokens; and the weight, in episodes, of a camera's being only moved


class TaughtKeypoints(Keypoints):
    """A peak alone misses by a seventh of a token. The features around it tell the rest, to a twentieth."""

    unlikely = 30.0  # so many frames have shown where an object can be

    def __init__(self, count: int, grid: tuple[int, int], channels: int) -> None:
        super().__init__(count, grid, channels)
        self.offsets: Tensor = nn.Buffer(torch.zeros(count, 3 * channels + 1, 2))

    def locate(self, tokens: Tensor, mean: Tensor) -> Tensor:
        peaks = super().locate(tokens, mean)
        return peaks + (self._around(peaks, tokens - mean)[:, :, None] @ self.offsets)[:, :, 0].clamp(-1, 1)

    @torch.no_grad()
    def teach(self, tokens: Tensor, mean: Tensor, places: Tensor, alike: bool) -> Tensor:
        """Learn the objects that stay in view, and whose places vary. Return which those are.

        Args:
            tokens: Frames x tokens x channels. They are centred in place.
            mean: Receives what is taken off them.
            places: Frames x objects x (row, column), as shares of the frame's sides. NaN is unknown.
            alike: Whether all share one scale, since a sentence may make any of them the target.
        """
        self.settle(tokens, mean)
        seen, known = ((places > 0) & (places < 1)).all(2), places[..., 0].isfinite().sum(0)
        places = places.nan_to_num() * torch.tensor(self._grid) - 0.5
        shares = seen[..., None] / seen.sum(0).clamp(min=1)[:, None]
        centres = (shares * places).sum(0)
        spreads = (shares * (places - centres).square()).sum(0).sqrt().amax(1, keepdim=True)
        chosen = ((seen.sum(0) >= _IN_VIEW * known) & (spreads[:, 0] > _VARIES)).nonzero()[:, 0]
        if not (count := len(chosen := chosen[: len(self.detectors)])):
            return chosen
        self.centre[:count] = centres[chosen].mean(0) if alike else centres[chosen]
        self.gain[:count] = 1 / (spreads[chosen].max() if alike else spreads[chosen])
        places, seen, whitening = places[:, chosen], seen[:, chosen], whitening_of(tokens[::4, None])
        under = torch.cdist(places, self.places).argmin(2)
        usual = (tokens.take_along_dim(under[..., None], 1).float() * shares[:, chosen]).sum(0)
        detectors = functional.normalize(usual @ whitening) / 2
        self.detectors[:count] = (
            self._refined(detectors, whitening, tokens, places, seen, _UPDATES) @ whitening
        )
        none = torch.zeros_like(mean)
        peaks = torch.cat([Keypoints.locate(self, each.float(), none) for each in tokens.split(_BATCH)])
        parts = zip(peaks.split(_BATCH), tokens.split(_BATCH), strict=True)
        features = torch.cat([self._around(own, each.float()) for own, each in parts])
        for index, misses in enumerate((places - peaks[:, :count]).unbind(1)):
            found = seen[:, index] & (misses.norm(dim=1) < 1)
            inputs = features[found, index].double()
            moments = inputs.T @ inputs
            moments += (_RIDGE * moments.diag().mean() + 1e-9) * torch.eye(len(moments))
            self.offsets[index] = torch.linalg.solve(moments, inputs.T @ misses[found].double())
        return chosen

    def settle(self, tokens: Tensor, mean: Tensor) -> None:
        """Get used to a camera's scene: store the frames' mean in `mean`, and take it off them in place."""
        mean.copy_(torch.stack([each.float().sum(0) for each in tokens.split(_BATCH)]).sum(0) / len(tokens))
        tokens -= mean.to(tokens.dtype)
        self._fit_creep(tokens[:, None], mean)

    def _around(self, peaks: Tensor, centred: Tensor) -> Tensor:
        """Return batch x keypoints x numbers: the features at each peak, their two slopes there, and a 1."""
        away = self.places - peaks[:, :, None]
        weights = (-away.square().sum(3) / (2 * _PATCH**2)).softmax(2)
        parts = [each @ centred for each in (weights, weights * away[..., 0], weights * away[..., 1])]
        return torch.cat([*parts, torch.ones_like(peaks[..., :1])], 2)


class RealLook(nn.Module):
    """This tracks a simulator's objects in a real camera, which has another scene and is mounted elsewhere.

    An affine map moves their places to the simulated camera's, so that one network serves both. Learned with
    the policy, that map would drift off to mark the real samples, so it is fitted beforehand.
    """

    def __init__(self, count: int, grid: tuple[int, int], channels: int) -> None:
        super().__init__()
        self._grid, self.keypoints = grid, TaughtKeypoints(count, grid, channels)
        self.mean: Tensor = nn.Buffer(torch.zeros(math.prod(grid), channels))
        self.move: Tensor = nn.Buffer(torch.zeros(count, 3, 2))

    def fit(self, tokens: Tensor, simulated: Keypoints, starts: Tensor) -> None:
        """The tokens, frames x tokens x channels, are centred in place.

        `starts` has, for the first of them, the places that the simulated camera would show, or NaN.
        """
        own = self.keypoints
        own.load_state_dict(simulated.state_dict())
        own.settle(tokens, self.mean)
        seen = own(tokens[: len(starts)].float(), torch.zeros_like(self.mean)).unflatten(1, (-1, 2))
        for index, wanted in enumerate((starts * torch.tensor(self._grid) - 0.5).unbind(1)):
            misses = (wanted - own.centre[index]) * own.gain[index] - seen[:, index]
            if misses.isfinite().all():
                # A fumbled grasp or a hidden object must not bend the map.
                usual = (misses - misses.median(0).values).norm(dim=1) < _OUTLYING * own.gain[index]
                inputs = functional.pad(seen[usual, index], (0, 1), value=1.0)
                moments = inputs.T @ inputs + torch.tensor([_STIFF, _STIFF, 1e-6]).diag()
                self.move[index] = torch.linalg.solve(moments, inputs.T @ misses[usual])

    def places(self, tokens: Tensor, simulated: Tensor, simulated_mean: Tensor) -> Tensor:
        """Return the places for the look that each frame is nearer to, and then a 1 if that is the real."""
        towards, middle = (self.mean - simulated_mean).flatten(), (self.mean + simulated_mean).flatten() / 2
        real = (tokens.flatten(1) @ towards > middle @ towards)[:, None]
        return torch.cat([torch.where(real, self.keypoints(tokens, self.mean), simulated), real.float()], 1)

    def forward(self, flagged: Tensor) -> Tensor:
        """From what `places` gives, return the places as the simulated camera would see them."""
        places, real = flagged[:, :-1], flagged[:, -1:]
        pairs = places.unflatten(1, (-1, 1, 2))
        moves = torch.cat([pairs, torch.ones_like(pairs[..., :1])], 3) @ self.move
        return places + real * moves.flatten(1)
