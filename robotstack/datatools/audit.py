"""Audits a folder of episodes. It changes nothing, and goes on past a file that it cannot read."""

import hashlib
from collections import Counter
from collections.abc import Iterator
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass
from pathlib import Path
from typing import Literal

import numpy as np

from robotstack.core.errors import RobotstackError
from robotstack.core.files import visible_entries
from robotstack.core.progress import progress
from robotstack.data import dataset
from robotstack.data.episode import Episode
from robotstack.datatools import quality

OUTLIER_EPISODES = 8  # fewer do not show what is usual
OUTLIER_SPREADS = 5.0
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

    @property
    def errors(self) -> list[Finding]:
        return [finding for finding in self.findings if finding.severity == "error"]


def audit(folder: Path | str, *, frames: bool = True) -> Audit:
    """Check every episode; without `frames`, skip what needs all the frames to be read."""
    folder = Path(folder).expanduser()
    files = list(dataset.require_episode_files(folder).values())
    episodes, findings = [], []
    with progress("Checking", len(files)) as advance, ThreadPoolExecutor(_THREADS) as pool:
        for episode, found in pool.map(lambda path: _examine(path, frames), files):
            if episode is not None:
                episodes.append(episode)
            findings += found
            advance()
    alike, mismatches = _majority(episodes)
    findings += [*mismatches, *_duplicates(alike), *_outliers(alike), *_strays(folder, files)]
    if driving := next(filter(dataset.drives_base, alike), None):
        findings.append(_warning("base_action", driving.path, dataset.BASE_NOTICE.rstrip(".")))
    return Audit(list(map(_summary, episodes)), sorted(findings, key=lambda finding: finding.severity))


def _warning(kind: str, path: Path, message: str) -> Finding:
    return Finding("warning", kind, path.name, f"{path.name}: {message}.")


def _examine(path: Path, frames: bool) -> tuple[Episode | None, list[Finding]]:
    try:
        episode = dataset.open_episode(path)
        found = list(quality.check_rows(episode))
        if frames:
            for camera in episode.cameras:
                found += quality.check_camera(episode, camera)
            _ = episode.final  # which decodes the last frames
            episode.verify()
    except RobotstackError as error:
        return None, [Finding("error", "unreadable", path.name, str(error))]
    return episode, [_warning(kind, path, message) for kind, message in found]


def _majority(episodes: list[Episode]) -> tuple[list[Episode], list[Finding]]:
    """The episodes of the commonest layout, and an error for each of the others."""
    layouts = [repr(dataset.layout(episode)) for episode in episodes]
    alike, findings = [], []
    commonest = [layouts.index(layout) for layout, _ in Counter(layouts).most_common(1)]
    for episode in episodes:
        try:
            dataset.require_alike(episode, episodes[commonest[0]])
            alike.append(episode)
        except RobotstackError as error:
            findings.append(Finding("error", "mismatch", episode.path.name, str(error)))
    return alike, findings


def motion_digest(episode: Episode) -> bytes:
    """The same for episodes that are duplicates."""
    return hashlib.sha256(episode.action.tobytes() + episode.qpos.tobytes()).digest()


def _duplicates(episodes: list[Episode]) -> Iterator[Finding]:
    seen: dict[bytes, Episode] = {}
    for episode in episodes:
        first = seen.setdefault(motion_digest(episode), episode)
        if first is not episode:
            yield _warning("duplicate", episode.path, f"its joints and actions repeat {first.path.name}'s")


def _outliers(episodes: list[Episode]) -> Iterator[Finding]:
    if len(episodes) < OUTLIER_EPISODES:
        return
    names = ["length in rows", *(f"mean {joint}" for joint in episodes[0].joint_names)]
    values = np.array([[len(episode), *episode.qpos.mean(axis=0)] for episode in episodes])
    usual = np.median(values, axis=0)
    # The floor keeps a fixed length or a parked arm, whose spread is nil, from making outliers of noise.
    floor = np.array([0.1 * usual[0]] + [0.1] * (len(names) - 1))
    spread = np.maximum(1.4826 * np.median(np.abs(values - usual), axis=0), floor)  # a robust deviation
    for episode, row in zip(episodes, values, strict=True):
        distances = np.abs(row - usual) / spread
        if distances[worst := distances.argmax()] > OUTLIER_SPREADS:
            message = f"its {names[worst]} is {row[worst]:.4g}, where {usual[worst]:.4g} is usual"
            yield _warning("outlier", episode.path, message)


def _strays(folder: Path, files: list[Path]) -> Iterator[Finding]:
    for entry in sorted(set(visible_entries(folder)) - set(files)):
        if entry.suffix.lower() in (".hdf5", ".h5"):
            yield _warning("ignored", entry, "it is left out, as its name is not episode_<n>.hdf5")


def _summary(episode: Episode) -> EpisodeSummary:
    return EpisodeSummary(
        file=episode.path.name,
        rows=len(episode),
        frame_rows=len(episode.frame_rows),
        cameras=episode.image_sizes,
        joints=len(episode.joint_names),
        rate_hz=episode.rate_hz,
        measured_rate_hz=episode.measured_rate_hz,
        worst_gap=episode.worst_gap,
        success=episode.info.success,
    )
