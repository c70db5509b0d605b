"""This module audits a dataset. It changes nothing, and goes on past a file that it cannot read.

Each episode is read once, and only a small record of it is kept.
"""

from collections import Counter
from collections.abc import Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from dataclasses import dataclass, replace
from functools import partial
from pathlib import Path
from typing import TYPE_CHECKING

import numpy as np

from robotstack.core.features import Signature, mismatches
from robotstack.core.messages import RobotstackError, progress
from robotstack.data.agreement import minority
from robotstack.data.consistency import Finding, compare_folders, finding
from robotstack.data.dataset import BASE_NOTICE, drives_base
from robotstack.data.episode import Episode
from robotstack.data.formats.mapping import MappingLike
from robotstack.data.formats.raw import UnreadableEpisode
from robotstack.data.motion import motion_digest
from robotstack.data.profiles import Profile, Survey
from robotstack.data.shared_faults import shared_faults
from robotstack.data.source import Source, open_source
from robotstack.datatools.episode_checks import check_camera, check_rows
from robotstack.datatools.ranking import (
    MIN_EPISODES,
    OUTLIER_SPREADS,
    Measure,
    Outlier,
    motion_measures,
    rank_episodes,
)
from robotstack.runtime.demonstrations import INCOMPLETE_FOLDER

if TYPE_CHECKING:
    from robotstack.datatools.camera_moves import Look, UsualView

_THREADS = 4  # decoding releases the interpreter's lock
_REFERENCE_EPISODES = 15


@dataclass(frozen=True)
class EpisodeSummary:
    file: str
    rows: int
    frame_rows: int
    cameras: dict[str, tuple[int, int]]
    joints: int
    rate_hz: float
    measured_rate_hz: float | None
    worst_gap: float | None
    success: bool | None


@dataclass(frozen=True)
class Audit:
    episodes: list[EpisodeSummary]
    """The episodes that could be read."""
    findings: list[Finding]
    notes: tuple[str, ...]
    """Sentences on what reading another tool's files leaves out or assumes."""
    ranking: list[Outlier]
    """Every sound episode, from the most unlike the rest to the least. Empty if they are too few."""

    @property
    def errors(self) -> list[Finding]:
        return [finding for finding in self.findings if finding.severity == "error"]


def audit(
    folder: Path | str, others: Sequence[Path] = (), *, frames: bool = True, mapping: MappingLike = None
) -> Audit:
    """Audit a dataset, ours or another tool's. The command's status is 2 for errors, and 0 for warnings.

    Args:
        folder: A folder of episodes, or a file of them.
        others: More folders, each of which is audited and then compared with the first.
        frames: Decode every frame, which takes most of the time, and look for cameras that have moved.
    """
    sources = [open_source(path, mapping) for path in dict.fromkeys(map(Path, [folder, *others]))]
    first, *rest = (
        FolderAudit(source, frames=frames, cameras=frames, alone=not others) for source in sources
    )
    if not rest:
        return first.result
    parts = [each.named_by_path() for each in (first, *rest)]
    findings = [each for part in parts for each in part.findings]
    findings += (each for other in rest for each in first.compared_with(other))
    return Audit(
        [episode for part in parts for episode in part.episodes],
        sorted(findings, key=lambda each: each.severity),
        tuple(dict.fromkeys(note for part in parts for note in part.notes)),
        sorted((outlier for part in parts for outlier in part.ranking), key=lambda each: -each.spreads),
    )


@dataclass(frozen=True)
class _Record:
    summary: EpisodeSummary
    signature: Signature
    digest: bytes
    drives_base: bool
    profile: Profile
    measures: list[Measure]
    looks: dict[str, "Look"]


class FolderAudit:
    def __init__(
        self, source: Source, words: Sequence[str] = (), *, frames: bool, cameras: bool, alone: bool = True
    ) -> None:
        """Audit the episodes that `words` choose, or all.

        `cameras` compares two frames of each, unless they are too few and the folder stands `alone`.
        """
        self._source, self._whole, names = source, not words, list(source.numbered(words).values())
        with suppress(UnreadableEpisode):  # the first decides what is inferred, whichever thread is quickest
            source.first()
        cameras = cameras and not (alone and len(names) < MIN_EPISODES)  # which saves importing torch
        self._views = self._usual_views(names) if cameras else {}
        records, findings = self._examine_all(names, frames)
        summaries = [record.summary for record in records.values()]
        if records:
            source.require_mapping_used()
        for position, reason in minority([record.signature for record in records.values()]).items():
            findings.append(Finding("error", "mismatch", summaries[position].file, reason))
            del records[summaries[position].file]
        profiles = {name: record.profile for name, record in records.items()}
        self._survey = Survey(source.openers[next(iter(records))](), profiles) if records else None
        self._looks = {
            camera: {name: record.looks[camera] for name, record in records.items()}
            for camera in self._views
            if self._survey and camera in self._survey.first.cameras
        }
        for camera, looks in self._looks.items():
            for name, move in self._views[camera].moves(looks).items():
                records[name].measures.append(move)
        ranking = rank_episodes({name: record.measures for name, record in records.items()})
        findings += [*self._shared(), *_episode_warnings(records, ranking), *_source_findings(source)]
        findings.sort(key=lambda each: each.severity)
        self.result = Audit(summaries, findings, tuple(source.notes), ranking)

    def _usual_views(self, names: Sequence[str]) -> dict[str, "UsualView"]:
        sample = []
        for position in np.unique(np.linspace(0, len(names) - 1, _REFERENCE_EPISODES).round().astype(int)):
            with suppress(RobotstackError):  # which is reported with the others
                sample.append(self._source.openers[names[position]]())
        sizes = Counter(tuple(episode.image_sizes.items()) for episode in sample)
        if not (sizes and (usual := dict(sizes.most_common(1)[0][0]))):
            return {}
        from robotstack.datatools.camera_moves import UsualView  # which needs torch

        sample = [episode for episode in sample if episode.image_sizes == usual]
        return {camera: UsualView(camera, sample) for camera in usual}

    def _examine_all(self, names: Sequence[str], frames: bool) -> tuple[dict[str, _Record], list[Finding]]:
        records, findings, last = {}, [], None
        with progress("Checking", len(names)) as advance, ThreadPoolExecutor(_THREADS) as pool:
            for name, (record, found) in zip(
                names, pool.map(partial(self._examine, frames), names), strict=True
            ):
                if record and record.signature == last:  # so that the joints' names are kept only once
                    record = replace(record, signature=replace(last, owner=record.signature.owner))
                if record:
                    records[name], last = record, record.signature
                findings += found
                advance()
        return records, findings

    def _examine(self, frames: bool, name: str) -> tuple[_Record | None, list[Finding]]:
        try:
            episode = self._source.openers[name]()
            found = list(check_rows(episode))
            if frames:
                for camera in episode.cameras:
                    found += check_camera(episode, camera)
                _ = episode.final  # which decodes the last frames
                episode.verify()
            record = _Record(
                _summary(name, episode),
                episode.signature,
                motion_digest(episode),
                drives_base(episode),
                Profile.of(episode),
                list(motion_measures(episode)),
                {
                    camera: view.look(episode)
                    for camera, view in self._views.items()
                    if camera in episode.cameras
                },
            )
        except RobotstackError as error:
            return None, [Finding("error", "unreadable", name, str(error))]
        return record, [_warning(kind, name, message) for kind, message in found]

    def _shared(self) -> list[Finding]:
        if not self._survey:
            return []
        faults = shared_faults(self._survey)
        faults += filter(None, (self._views[camera].fault(looks) for camera, looks in self._looks.items()))
        source = self._source if self._whole else None  # a cure is for a whole folder
        return [finding(fault, self._source.path, len(self._survey.profiles), source) for fault in faults]

    def named_by_path(self) -> Audit:
        """Return the result with the folder's path before each name, since other folders repeat them."""
        folder, result = self._source.path, self.result

        def named(name: str) -> str:
            return str(folder) if name == folder.name else f"{folder}/{name}"

        def renamed(found: Finding) -> Finding:
            file, (opening, colon, rest) = named(found.file), found.message.partition(": ")
            message = f"{file if opening == found.file else opening}{colon}{rest}"
            return replace(found, file=file, message=message, episodes=tuple(map(named, found.episodes)))

        episodes = [replace(each, file=named(each.file)) for each in result.episodes]
        ranking = [replace(each, file=named(each.file)) for each in result.ranking]
        return Audit(episodes, list(map(renamed, result.findings)), result.notes, ranking)

    def compared_with(self, other: "FolderAudit") -> Iterator[Finding]:
        if not (self._survey and other._survey):
            return
        ours, theirs = self._source.path, other._source.path
        surveys = {ours: self._survey, theirs: other._survey}
        one, two = (replace(survey.first.signature, owner=str(path)) for path, survey in surveys.items())
        if found := mismatches(one, two, both_ways=True):
            reasons = "; ".join(each.reason for each in found)
            yield Finding("warning", "mismatch", str(theirs), f"The folders do not match: {reasons}.")
        if all(each.aspect in ("cameras", "image_size", "task", "protocol") for each in found):
            yield from compare_folders(surveys)
        for camera in (camera for camera in self._looks if camera in other._looks):
            looks, its_looks = (list(each._looks[camera].values()) for each in (self, other))
            if text := self._views[camera].difference(looks, other._views[camera], its_looks):
                yield Finding("warning", "camera", str(theirs), f"{ours} differs from {theirs}: {text}.")


def _warning(kind: str, name: str, message: str) -> Finding:
    return Finding("warning", kind, name, f"{name}: {message}.")


def _episode_warnings(records: dict[str, _Record], ranking: list[Outlier]) -> Iterator[Finding]:
    seen: dict[bytes, str] = {}
    for name, record in records.items():
        if (first := seen.setdefault(record.digest, name)) != name:
            yield _warning("duplicate", name, f"its joints and actions repeat {first}'s")
    for outlier in ranking:
        if outlier.spreads > OUTLIER_SPREADS:
            yield _warning("outlier", outlier.file, outlier.reason)
    if driving := next((name for name, record in records.items() if record.drives_base), None):
        yield _warning("base_action", driving, BASE_NOTICE.rstrip("."))


def _source_findings(source: Source) -> Iterator[Finding]:
    for text in source.contradictions.values():
        yield Finding("error", "mapping", source.path.name, f"{source.path.name}: {text}")
    for text in source.warnings:
        yield _warning("mapping", source.path.name, text.rstrip("."))
    for name in source.strays:
        if Path(name).parent.name == INCOMPLETE_FOLDER:
            yield _warning("incomplete", name, "it was stopped or cut short, and is set aside")
        else:
            yield _warning(
                "ignored", name, "it is left out, as its name is unlike the rest. --files takes it"
            )


def _summary(name: str, episode: Episode) -> EpisodeSummary:
    return EpisodeSummary(
        file=name,
        rows=len(episode),
        frame_rows=len(episode.frame_rows),
        cameras=episode.image_sizes,
        joints=len(episode.joint_names),
        rate_hz=episode.rate_hz,
        measured_rate_hz=episode.measured_rate_hz,
        worst_gap=episode.worst_gap,
        success=episode.info.success,
    )
