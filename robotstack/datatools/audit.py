"""Audits a dataset. It changes nothing, and goes on past a file that it cannot read."""

import hashlib
from collections.abc import Iterator
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from dataclasses import dataclass, field
from pathlib import Path
from typing import Literal

from robotstack.core.errors import RobotstackError
from robotstack.core.progress import progress
from robotstack.data import dataset
from robotstack.data.agreement import minority
from robotstack.data.episode import Episode, UnreadableEpisode
from robotstack.data.formats.mapping import MappingLike
from robotstack.data.source import Entry, Source, open_source
from robotstack.datatools import quality
from robotstack.datatools.ranking import MIN_EPISODES, OUTLIER_SPREADS, Oddity, rank_episodes

OUTLIER_EPISODES = MIN_EPISODES
_THREADS = 4  # decoding releases the interpreter's lock


@dataclass(frozen=True)
class Finding:
    severity: Literal["error", "warning"]
    """With an error, the folder is not fit for training."""
    kind: str
    file: str
    message: str
    """Whole, with the file's name or path in it."""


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
    """Those that could be read."""
    findings: list[Finding]
    notes: tuple[str, ...] = ()
    """What reading another tool's files leaves out or assumes."""
    ranking: list[Oddity] = field(default_factory=list)
    """Every sound episode, from the most unlike the rest to the least. Empty if they are too few."""

    @property
    def errors(self) -> list[Finding]:
        return [finding for finding in self.findings if finding.severity == "error"]


def audit(
    folder: Path | str,
    *,
    frames: bool = True,
    mapping: MappingLike = None,
) -> Audit:
    """Check every episode; without `frames`, skip what needs all the frames to be read.

    `mapping` is that of `open_dataset`.
    """
    source = open_source(folder, mapping)
    with suppress(UnreadableEpisode):  # the first decides what is inferred, whichever thread is quickest
        source.first()
    episodes, findings = {}, []
    with progress("Checking", source.count) as advance, ThreadPoolExecutor(_THREADS) as pool:
        examined = pool.map(lambda entry: _examine(entry, frames), source.entries)
        for entry, (episode, found) in zip(source.entries, examined, strict=True):
            if episode is not None:
                episodes[entry.name] = episode
            findings += found
            advance()
    names, summaries = list(episodes), [_summary(name, episode) for name, episode in episodes.items()]
    if summaries:
        source.require_mapping_used(summaries[0].rate_hz)
    for position, reason in minority([episode.signature for episode in episodes.values()]).items():
        findings.append(Finding("error", "mismatch", names[position], reason))
        del episodes[names[position]]
    ranking = rank_episodes(episodes, cameras=frames)
    outliers = [_warning("outlier", odd.file, odd.reason) for odd in ranking if odd.spreads > OUTLIER_SPREADS]
    findings += [*_duplicates(episodes), *outliers, *_strays(source)]
    findings += [_warning("mapping", source.path.name, text.rstrip(".")) for text in source.warnings]
    if driving := next((name for name, episode in episodes.items() if dataset.drives_base(episode)), None):
        findings.append(_warning("base_action", driving, dataset.BASE_NOTICE.rstrip(".")))
    return Audit(
        summaries, sorted(findings, key=lambda finding: finding.severity), tuple(source.notes), ranking
    )


def _warning(kind: str, name: str, message: str) -> Finding:
    return Finding("warning", kind, name, f"{name}: {message}.")


def _examine(entry: Entry, frames: bool) -> tuple[Episode | None, list[Finding]]:
    try:
        episode = entry.open()
        found = list(quality.check_rows(episode))
        if frames:
            for camera in episode.cameras:
                found += quality.check_camera(episode, camera)
            _ = episode.final  # which decodes the last frames
            episode.verify()
    except RobotstackError as error:
        return None, [Finding("error", "unreadable", entry.name, str(error))]
    return episode, [_warning(kind, entry.name, message) for kind, message in found]


def motion_digest(episode: Episode) -> bytes:
    """The same for episodes that are duplicates."""
    return hashlib.sha256(episode.action.tobytes() + episode.qpos.tobytes()).digest()


def _duplicates(episodes: dict[str, Episode]) -> Iterator[Finding]:
    seen: dict[bytes, str] = {}
    for name, episode in episodes.items():
        if (first := seen.setdefault(motion_digest(episode), name)) != name:
            yield _warning("duplicate", name, f"its joints and actions repeat {first}'s")


def _strays(source: Source) -> Iterator[Finding]:
    for path in source.strays:
        name = str(path.relative_to(source.path))
        yield _warning(
            "ignored", name, "it is left out, as its name is unlike the episodes'. --files takes it"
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
