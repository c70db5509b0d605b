"""An evaluation's folder: what is stored there, and how it is read back."""

import dataclasses
from collections.abc import Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from robotstack.core.chunks import Execution
from robotstack.core.config import from_plain, to_plain
from robotstack.core.errors import RobotstackError
from robotstack.core.files import append_jsonl, read_json, read_jsonl, write_json, write_jsonl
from robotstack.core.loop import Outcome
from robotstack.core.robot import Quality
from robotstack.evaluation.episodes import EpisodeResult
from robotstack.evaluation.statistics import Score
from robotstack.reporting.evaluation_page import EPISODES_FILE, file_stem

FORMAT_VERSION = 1
PLAN_FILE = "evaluation.json"
SUMMARY_FILE = "summary.json"

Outcomes = dict[tuple[str, int], EpisodeResult]
"""By condition and seed."""


@dataclass(frozen=True)
class Video:
    condition: str
    seed: int
    success: bool | None

    def path(self, folder: Path) -> Path:
        return folder / "videos" / f"{file_stem(self.condition)}_{self.seed}.mp4"


@dataclass(frozen=True)
class PolicyRecord:
    """Which policy was evaluated."""

    run: str
    method: str
    encoder: str | None
    finetuned: bool
    checkpoint: str
    """`final`, `best` (picked by rollouts on other seeds) or `intermediate`."""
    step: int


@dataclass(frozen=True)
class Advice:
    reason: str
    command: str | None = None
    """The one that is most likely to help."""


@dataclass(frozen=True)
class Summary:
    """The content of summary.json."""

    task: str
    protocol: str | None
    quality: Quality | None
    success_rule: str | None
    policy: PolicyRecord | None
    """None for the scripted expert."""
    execution: Execution
    first_seed: int
    distractors: str
    conditions: dict[str, Score]
    """By name; `none` is unshifted."""
    kinds: dict[str, str]
    """Each shifted condition's kind, such as `lighting`."""
    videos: tuple[Video, ...]
    warnings: tuple[str, ...]
    versions: dict[str, str]
    by_kind: dict[str, Score] = dataclasses.field(default_factory=dict)
    """The episodes of each kind of shift together; `none` is unshifted."""
    failed_stages: dict[str, dict[str, int]] = dataclasses.field(default_factory=dict)
    """By kind, how many failures did not pass each stage, the commonest first."""
    worst_condition: str | None = None
    """None unless one does worse than another."""
    advice: Advice | None = None


def write_plan(folder: Path, identity: Mapping[str, Any], fingerprints: Mapping[str, str]) -> None:
    """`fingerprints` are those of the shifts that read a file, which must stay as it was first played."""
    path = folder / PLAN_FILE
    stored = read_json(path, "evaluation", FORMAT_VERSION).get("fingerprints", {}) if path.exists() else {}
    for name, fingerprint in fingerprints.items():
        if stored.setdefault(name, fingerprint) != fingerprint:
            raise RobotstackError(
                f"The file of {name} has changed since {folder} was begun. Choose a new output folder."
            )
    write_json(path, "evaluation", FORMAT_VERSION, {**identity, "fingerprints": stored})


def write_summary(folder: Path, summary: Summary) -> None:
    write_json(folder / SUMMARY_FILE, "evaluation", FORMAT_VERSION, to_plain(summary))


def read_summary(folder: Path) -> Summary:
    path = folder / SUMMARY_FILE
    return from_plain(Summary, read_json(path, "evaluation", FORMAT_VERSION), path)


def read_outcomes(folder: Path) -> Outcomes:
    path = folder / EPISODES_FILE
    rows = [from_plain(_Row, row, path) for row in read_jsonl(path)]
    names = [field.name for field in dataclasses.fields(EpisodeResult)]
    return {
        (row.condition, row.seed): EpisodeResult(**{name: getattr(row, name) for name in names})
        for row in rows
    }


def write_outcomes(folder: Path, outcomes: Outcomes) -> None:
    write_jsonl(folder / EPISODES_FILE, [_row(*key, outcome) for key, outcome in outcomes.items()])


def append_outcome(folder: Path, condition: str, seed: int, outcome: Outcome) -> None:
    append_jsonl(folder / EPISODES_FILE, _row(condition, seed, outcome))


@dataclass(frozen=True, kw_only=True)
class _Row(EpisodeResult):
    condition: str
    seed: int


def _row(condition: str, seed: int, outcome: Outcome) -> dict[str, Any]:
    return {"condition": condition, "seed": seed, **dataclasses.asdict(outcome)}
