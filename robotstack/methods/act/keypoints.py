"""This module finds the task's objects in a camera's demonstrations, without labels, and tracks them.

A network that sees every token of a real scene can tell 50 episodes apart by their light and their
background, and learns those in place of a small object. An object is therefore looked for directly: it stands
out when episodes begin, and its place then predicts where the arms go.
"""

import math
from collections.abc import Sequence

import torch
from torch import Tensor, nn
from torch.nn import functional

MIN_EPISODES = 8
MORE_OBJECTS = 3
"""A scene of several tasks is searched for so many times as many objects as one task's."""
_COVERED = 0.9  # the share of the episodes, in several tasks, whose motion the objects must explain
_CANDIDATES, _PEAKS = 32, 4  # detectors that are tried, and outliers taken from each first frame
_WINDOW = 2.5  # tokens to each side of a detector's best one, over which its place is averaged
_EXPLAINED, _CHANCE = 0.5, 0.01  # of a statistic of the motion, and that any candidate does so by luck
_FIRST_EXPLAINED = 0.75  # more is asked of the first, since the rest of the camera's view is given up for it
_STILL = 0.005  # radians: a statistic that varies less between episodes says nothing
_AT_REST, _SPOT = 0.75, 0.6  # tokens: from the first place, and the width of the spot to be learned
_STEADY = 0.9  # the share of the episodes in which an object is seen to lie still at first
_STEADY_IN_A_CROWD = 0.6  # on its way to one object, an arm hides others
_UPDATES, _BATCH, _RATE = 400, 16, 0.02
_SHARPER = 1.3  # an edge's slope, over the difference between the tokens on either side of it
FARTHEST = 4.0  # standard deviations of an object's first places, since a lost one may be seen anywhere


class Keypoints(nn.Module):
    """Each keypoint is a linear detector on centred tokens. One that found no object always gives zeros."""

    unlikely = 3.0
    """Taken off the logits past `FARTHEST`, where an arm may look more like a half-hidden object."""

    def __init__(self, count: int, grid: tuple[int, int], channels: int) -> None:
        super().__init__()
        self._grid = grid
        places = torch.cartesian_prod(*(torch.arange(float(side)) for side in grid))
        self.places: Tensor = nn.Buffer(places, persistent=False)
        self.detectors: Tensor = nn.Buffer(torch.zeros(count, channels))
        self.centre: Tensor = nn.Buffer(torch.zeros(count, 2))
        self.gain: Tensor = nn.Buffer(torch.zeros(count, 1))
        self.creep: Tensor = nn.Buffer(torch.zeros(2, len(places) * channels if count else 0))
        """From centred tokens, this gives how far the whole view has moved, in rows and columns."""

    def forward(self, tokens: Tensor, mean: Tensor) -> Tensor:
        """From batch x tokens x channels and their mean, return batch x (2 x keypoints)."""
        places = self.locate(tokens, mean)
        places = places - ((tokens.flatten(1) @ self.creep.T) - self.creep @ mean.flatten())[:, None]
        return ((places - self.centre) * self.gain).clamp(-FARTHEST, FARTHEST).flatten(1)

    def locate(self, tokens: Tensor, mean: Tensor) -> Tensor:
        """Return batch x keypoints x (row, column), in tokens."""
        return self._locate(self.detectors @ tokens.mT - self.detectors @ mean.T - self._handicap())

    @torch.no_grad()
    def fit(self, tokens: Tensor, mean: Tensor, motion: Tensor, groups: Sequence[Tensor] = ()) -> None:
        """Find up to `count` objects.

        Args:
            tokens: Centred, as episodes x frames x tokens x channels. The frames start with the first.
            mean: What was taken off them, as tokens x channels.
            motion: Episodes x statistics that say where the arms went.
            groups: With several tasks, the episodes that share a word. An object need explain only one group.
        """
        if len(tokens) < MIN_EPISODES:
            return
        whitening = whitening_of(tokens)
        firsts = tokens[:, 0].float() @ whitening
        crowd = MORE_OBJECTS if groups else 1
        outliers = self._outliers(firsts - firsts.mean(0), crowd * _PEAKS)
        candidates = _cluster(outliers, crowd * _CANDIDATES)
        for _ in range(2):  # each becomes the mean of its best match in every episode
            best = (candidates @ firsts.mT).argmax(2)
            candidates = functional.normalize(firsts.take_along_dim(best[..., None], 1).mean(0))
        tracks = torch.stack([self._roughly(candidates @ whitening @ each.float().mT) for each in tokens])
        starts = tracks[:, :2].mean(1)
        at_rest = ((tracks - starts[:, None]).norm(dim=3) < _AT_REST).cumprod(1)
        # Light and habits drift together over a day, so a speck that jumps about can predict the motion too.
        still = at_rest[:, tokens.shape[1] // 4].float().mean(0)
        steady = (still >= (_STEADY_IN_A_CROWD if groups else _STEADY)).nonzero()[:, 0]
        places, most = tracks[:, 0, steady], len(self.detectors)
        chosen = steady[
            _of_groups(places, motion, groups)[:most] if groups else _predictive(places, motion, most)
        ]
        if not (count := len(chosen)):
            return
        detectors, starts, at_rest = candidates[chosen], starts[:, chosen], at_rest[..., chosen]
        # An object stays in its first place while an arm comes near it.
        resting = starts[:, None].expand(*at_rest.shape, 2)
        frames, resting, at_rest = (each.flatten(0, 1) for each in (tokens, resting, at_rest))
        detectors = self._refined(detectors / 2, whitening, frames, resting, at_rest, _UPDATES)
        self.detectors[:count] = detectors @ whitening
        starts = starts.flatten(0, 1)[:, None] if groups else starts  # one scale, as any may be the target
        self.centre[:count] = starts.mean(0)
        self.gain[:count] = 1 / starts.std(0).mean(1, keepdim=True).clamp(min=0.1)
        self._fit_creep(tokens, mean)

    def _fit_creep(self, tokens: Tensor, mean: Tensor) -> None:
        self.creep.copy_(_creep(tokens, mean.unflatten(0, self._grid)))

    def _handicap(self) -> Tensor:
        far = ((self.places - self.centre[:, None]).abs() * self.gain[..., None]).amax(2) > FARTHEST
        return self.unlikely * far

    def _near_best(self, scores: Tensor) -> Tensor:
        rows, columns = self.places.T
        best = scores.argmax(-1, keepdim=True)
        return ((rows - rows[best]).abs() < _WINDOW) & ((columns - columns[best]).abs() < _WINDOW)

    def _locate(self, scores: Tensor) -> Tensor:
        """Return the row and column of each peak, between tokens. Far tokens would pull it to the middle."""
        return torch.where(self._near_best(scores), scores, -1e4).softmax(-1) @ self.places

    def _roughly(self, scores: Tensor) -> Tensor:
        """Locate the peaks of detectors whose scores are no logits yet."""
        weights = scores.clamp(min=1e-3).square() * self._near_best(scores)
        return weights @ self.places / weights.sum(-1, keepdim=True)

    def _outliers(self, whitened: Tensor, count: int) -> Tensor:
        """Return the tokens of each frame that are strongest, and stronger than their neighbours."""
        strength = whitened.norm(dim=2).unflatten(1, self._grid)
        peaks = (strength * (strength == functional.max_pool2d(strength, 5, 1, 2))).flatten(1)
        strongest = peaks.topk(min(count, peaks.shape[1])).indices
        return whitened.take_along_dim(strongest[..., None], 1).flatten(0, 1)

    def _refined(
        self,
        detectors: Tensor,
        whitening: Tensor,
        tokens: Tensor,
        places: Tensor,
        known: Tensor,
        updates: int,
    ) -> Tensor:
        """Teach the detectors these places (frames x objects x 2), wherever they are `known`."""
        weights, frames = nn.Parameter(detectors), known.any(1).nonzero()[:, 0]
        optimiser, generator = torch.optim.Adam([weights], _RATE), torch.Generator().manual_seed(0)
        for update in range(updates if len(frames) else 0):
            optimiser.param_groups[0]["lr"] = _RATE * (1 + math.cos(math.pi * update / updates)) / 2
            frame = frames[torch.randint(len(frames), (_BATCH,), generator=generator)]
            spots = (-(self.places - places[frame, :, None]).square().sum(3) / (2 * _SPOT**2)).softmax(2)
            with torch.enable_grad():
                scores = weights @ whitening @ tokens[frame].float().mT - self._handicap()[: len(weights)]
                misses = (self._locate(scores) - places[frame]).abs().sum(2)
                losses = 3 * misses - (spots * scores.log_softmax(2)).sum(2)
                optimiser.zero_grad()
                (losses * known[frame]).mean().backward()
            optimiser.step()
        return weights.detach()


def _creep(tokens: Tensor, mean: Tensor) -> Tensor:
    """Return one step of Lucas and Kanade's method as a matrix, which trusts the tokens that seldom change.

    A camera that creeps by a pixel or two would otherwise misplace an object by a centimetre.
    """
    if min(mean.shape[:2]) < 2:
        return torch.zeros(2, mean.numel())
    variance = torch.stack([each.float().square().mean((0, 2)) for each in tokens]).mean(0)[:, None]
    slopes = _SHARPER * torch.stack(torch.gradient(mean, dim=(0, 1))).flatten(1, 2)
    weighted = (slopes / (variance + variance.median() + 1e-9)).flatten(1)
    return -(weighted @ slopes.flatten(1).T).pinverse() @ weighted


def whitening_of(tokens: Tensor) -> Tensor:
    """Return the symmetric matrix after which a rare token is a long one."""
    rows = (each.flatten(0, 1)[::3].float() for each in tokens)
    covariance = torch.stack([each.T @ each / len(each) for each in rows]).mean(0)
    variances, axes = torch.linalg.eigh(covariance)
    return axes * (variances + 0.01 * variances.mean() + 1e-12).rsqrt() @ axes.T


def _cluster(points: Tensor, count: int) -> Tensor:
    """Return the unit centres of spherical k-means."""
    points = functional.normalize(points)
    centres = points[torch.linspace(0, len(points) - 1, count).long()]
    for _ in range(15):
        members = functional.one_hot((points @ centres.T).argmax(1), count).float()
        centres = functional.normalize(members.T @ points + 1e-3 * centres)
    return centres


def _of_groups(places: Tensor, motion: Tensor, groups: Sequence[Tensor]) -> list[int]:
    """Return the candidates that explain some group's motion, and none if many episodes have no object."""
    votes, covered = torch.zeros(places.shape[1]), torch.zeros(len(places), dtype=torch.bool)
    for group in groups:
        if found := _predictive(places[group], motion[group], _PEAKS):
            votes[found] += len(group) / torch.arange(1, len(found) + 1)
            covered[group] = True
    chosen: list[int] = []
    for each in votes.argsort(descending=True)[: votes.count_nonzero()].tolist():
        offsets = places[:, chosen] - places[:, each, None]
        if (
            (offsets - offsets.median(0).values).norm(dim=2).median(0).values > 1
        ).all():  # or it is one of those
            chosen.append(each)
    return chosen if covered.float().mean() >= _COVERED else []


def _predictive(places: Tensor, motion: Tensor, most: int) -> list[int]:
    """Choose, one by one, the candidates whose places (episodes x candidates x 2) explain the motion."""
    episodes, chosen = len(places), list[int]()

    def unexplained(candidates: list[int]) -> Tensor:
        inputs = functional.pad(places[:, candidates].flatten(1), (0, 1), value=1).double()
        residuals = motion - inputs @ (inputs.pinverse() @ motion.double())
        return residuals.square().mean(0) + _STILL**2

    while len(chosen) < min(most, places.shape[1]) and (freedom := episodes - 2 * len(chosen) - 3) > 0:
        left = torch.stack([unexplained([*chosen, each]) for each in range(places.shape[1])])
        left /= unexplained(chosen)
        # This is the F-test of two more inputs, corrected for every candidate and statistic.
        least = left.amin(1)
        enough = _EXPLAINED if chosen else _FIRST_EXPLAINED
        passes = (least < 1 - enough) & (least ** (freedom / 2) * left.numel() < _CHANCE)
        if not passes.any():
            break
        chosen.append(int(torch.where(passes, left.mean(1), torch.inf).argmin()))
    return chosen
