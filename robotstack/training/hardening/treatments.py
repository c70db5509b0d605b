"""This module tries the filter, augmentation, both and neither, and keeps the best on held-out frames."""

from collections.abc import Callable, Collection, Mapping, Sequence
from dataclasses import dataclass, replace
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from robotstack.core.features import IMAGES, QPOS
from robotstack.data.dataset import Dataset
from robotstack.data.episode import Episode
from robotstack.policies.base import ENCODED, Policy
from robotstack.policies.transforms import TransformList
from robotstack.reporting.hardening_page import ActionErrors, CameraSection, Evidence, Treatment
from robotstack.training.hardening import preview
from robotstack.training.hardening.camera_filter import Painting
from robotstack.training.hardening.cameras import Camera
from robotstack.training.hardening.config import HardenConfig
from robotstack.training.hardening.feature_correction import (
    corrector_steps,
    encode_pairs,
    fit_correctors,
    transformed,
)
from robotstack.training.hardening.randomisation import FrameRandomiser
from robotstack.training.hardening.scene_filter import FeatureAdapter, SceneFilter, SceneFilterConfig
from robotstack.training.samples import Samples
from robotstack.vision.images import to_frame, to_image

_MOMENTS, _BATCH = 48, 8
_START_SHARE = 0.15
_NEGLIGIBLE = 0.02  # of an error


class Errors(NamedTuple):
    """These are each held-out moment's."""

    unchanged: Tensor
    changed: Tensor

    def worse_than(self, other: "Errors") -> bool:
        return any(_exceeds(ours, theirs) for ours, theirs in zip(self, other, strict=True))

    def beats(self, other: "Errors") -> bool:
        return _exceeds(other.unchanged + other.changed, self.unchanged + self.changed)

    def means(self) -> ActionErrors:
        return ActionErrors(float(self.unchanged.mean()), float(self.changed.mean()))


def _exceeds(errors: Tensor, others: Tensor) -> bool:
    """Tell whether the mean is higher by more than is negligible, and by over two standard errors."""
    gaps = errors - others
    return not gaps.mean() <= (_NEGLIGIBLE * others.mean()).maximum(
        2 * gaps.std(correction=0) / len(gaps) ** 0.5
    )


@dataclass(frozen=True)
class Candidate:
    policy: Policy
    correctors: Mapping[str, FeatureAdapter]
    filtered: frozenset[str] = frozenset()

    def treatment(self, camera: str) -> Treatment:
        assert self.policy.derivation
        if camera in self.policy.derivation.augmented:
            return "both" if camera in self.filtered else "augmentation"
        return "filter" if camera in self.filtered else "neither"


class HeldOutFrames:
    """This encodes held-out frames once in every state, since all candidates share the frozen encoder."""

    @torch.no_grad()
    def __init__(
        self,
        policy: Policy,
        filtering: TransformList,
        episodes: Sequence[Episode],
        randomisers: Mapping[str, FrameRandomiser],
    ) -> None:
        samples = Samples(episodes, policy.info, policy.chunk, None, policy.accelerator)
        firsts = samples.draw(np.random.default_rng(0), int(_START_SHARE * _MOMENTS), 1.0)
        spread = np.linspace(0, len(samples) - 1, _MOMENTS - len(firsts)).round().astype(int)
        (batch,) = samples.batches([np.concatenate([firsts, spread])], 1)
        self._vectors = {name: values for name, values in batch.items() if not name.startswith(IMAGES)}
        self._spread = policy.action_std
        self._features: dict[tuple[str, bool, bool], Tensor] = {}
        """By camera, whether its frames were changed, and whether they were filtered."""
        self._repainted: dict[tuple[str, bool], Tensor] = {}

        def encode(frames: Tensor) -> Tensor:
            parts = [policy.encode(part.cpu().numpy()) for part in frames.split(_BATCH)]
            return torch.from_numpy(np.concatenate(parts)).to(frames.device)

        for camera, change in randomisers.items():
            recorded = batch[IMAGES + camera]
            altered = torch.cat([to_frame(change(to_image(part.cpu()))) for part in recorded.split(_BATCH)])
            for changed, frames in ((False, recorded), (True, altered.to(recorded.device))):
                given = {IMAGES + camera: frames, QPOS: batch[QPOS]}
                plain, shown = (
                    transformed(each, camera, given, changed) for each in (policy.transform_list, filtering)
                )
                self._repainted[camera, changed] = repainted = (plain != shown).flatten(1).any(1)
                self._features[camera, changed, False] = features = encode(plain)
                self._features[camera, changed, True] = features.clone()
                if repainted.any():
                    self._features[camera, changed, True][repainted] = encode(shown[repainted])

    def errors(self, candidate: Candidate, changed: Collection[str]) -> Errors:
        """Return the errors with no camera's frames changed, and with these cameras'."""
        return Errors(self._errors(candidate, ()), self._errors(candidate, changed))

    @torch.no_grad()
    def _errors(self, candidate: Candidate, changed: Collection[str]) -> Tensor:
        policy, batch = candidate.policy, dict(self._vectors)
        for camera in policy.info.cameras:
            features = self._features[camera, camera in changed, camera in candidate.filtered]
            if camera in candidate.filtered and camera in candidate.correctors:
                features = candidate.correctors[camera](features, self._repainted[camera, camera in changed])
            batch[ENCODED + camera] = features
        demonstrated, valid = batch.pop("actions"), ~batch.pop("padded")
        with policy.accelerator.seeded(0), policy.accelerator.float32():
            errors = ((policy.robot_actions(batch) - demonstrated).abs() / self._spread).mean(2)
        return ((errors * valid).sum(1) / valid.sum(1)).cpu()


def choose_treatments(
    source: Policy,
    cameras: Sequence[Camera],
    dataset: Dataset,
    held_out: Sequence[int],
    unseen: Sequence[int],
    tune: Callable[[tuple[str, ...]], Policy] | None,
    config: HardenConfig,
) -> tuple[Policy, Evidence]:
    """Return the hardened policy, with its scene filter, and the evidence for it.

    Args:
        source: The policy to harden.
        cameras: Its cameras, with their filters.
        dataset: Its demonstrations.
        held_out: The positions of the episodes that nothing here learns from.
        unseen: Those that `source` did not learn from either. The others would flatter it.
        tune: It returns a copy that was trained further on these cameras' augmented frames.
        config: The settings.
    """
    names = tuple(camera.name for camera in cameras)
    filters = {camera.name: camera.filter for camera in cameras if camera.filter}
    painting = frozenset(name for name, each in filters.items() if each.painting > Painting.NOTHING)
    scene_filter = SceneFilter(SceneFilterConfig(), source)
    scene_filter.set_parts(filters, {})
    scene_filter.least_contrast.copy_(torch.stack([camera.least_contrast for camera in cameras]))
    randomisers = {camera.name: camera.randomiser() for camera in cameras}
    filtering = _with_filter(source, scene_filter)
    frames = HeldOutFrames(source, filtering, [dataset[at] for at in unseen or held_out], randomisers)
    pairs, steps = None, corrector_steps(source, config)
    if painting and steps:
        learned = [episode for at, episode in enumerate(dataset) if at not in held_out]
        pairs = encode_pairs(
            source, filtering, scene_filter, learned, {n: randomisers[n] for n in filters}, config
        )
    tables: dict[str, dict[Treatment, Errors]] = {name: {} for name in names}

    def best_with(policy: Policy) -> Candidate:
        """Filter each camera unless that is worse: the filter removes clutter that no error may show."""
        bare = Candidate(policy, {}, painting)
        corrected = replace(bare, correctors=fit_correctors(policy, pairs, steps) if pairs else {})
        best = bare if frames.errors(corrected, names).worse_than(frames.errors(bare, names)) else corrected
        kept = set()
        for name in names:
            without, within = (replace(best, filtered=painting & own) for own in (set(), {name}))
            errors = [frames.errors(each, [name]) for each in (without, within)]
            for candidate, own in zip((without, within), errors, strict=True):
                tables[name].setdefault(candidate.treatment(name), own)
            if name in painting and not errors[1].worse_than(errors[0]):
                kept.add(name)
        return replace(best, filtered=frozenset(kept))

    untreated = Candidate(source, {})
    candidates = [untreated, filtered := best_with(source)]
    if tune:
        tuned = best_with(tune(names))
        helped = tuple(
            n for n in names if tables[n][tuned.treatment(n)].beats(tables[n][filtered.treatment(n)])
        )
        if helped:
            candidates.append(tuned if helped == names else best_with(tune(helped)))
    baseline = frames.errors(untreated, names)
    chosen = next(
        each for each in reversed(candidates) if not frames.errors(each, names).worse_than(baseline)
    )
    evidence = Evidence(
        [_section(camera, chosen, tables[camera.name]) for camera in cameras],
        baseline.means(),
        frames.errors(chosen, names).means(),
        [dataset[at].name for at in held_out],
        len(unseen),
    )
    for name in set(filters) - chosen.filtered:
        filters[name].painting.fill_(Painting.NOTHING)
    scene_filter.set_parts(filters, chosen.correctors if chosen.filtered else {})
    chosen.policy.set_transforms(_with_filter(chosen.policy, scene_filter))
    return chosen.policy, evidence


def _with_filter(policy: Policy, scene_filter: SceneFilter) -> TransformList:
    """The filter knows frames as they were recorded, so it goes before the transforms that change those."""
    live = [transform for transform in policy.transform_list if transform.live_only]
    others = [transform for transform in policy.transform_list if not transform.live_only]
    return TransformList([*live, scene_filter, *others])


def _section(camera: Camera, chosen: Candidate, table: Mapping[Treatment, Errors]) -> CameraSection:
    errors = {treatment: own.means() for treatment, own in table.items()}
    section = CameraSection(
        camera.name, chosen.treatment(camera.name), errors, camera.notes, ["a covered lens"]
    )
    if not (fitted := camera.filter) or not camera.held_out:
        return section
    armed = {
        "a camera that has moved": fitted.edges,
        "an object that is missing or out of its area": fitted.least_pixels,
        "a person's arm": fitted.swept,
    }
    return replace(
        section,
        alarms=[*section.alarms, *(name for name, limits in armed.items() if limits.any())],
        survival=camera.survival,
        comparisons=preview.comparisons(fitted, camera.held_out) if camera.name in chosen.filtered else (),
        empty_scene=to_frame(fitted.scenes[0]).numpy(),
    )
