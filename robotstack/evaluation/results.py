"""This module says what an evaluation's folder holds, and reads and writes it."""

import os
import zlib
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from robotstack.core.chunks import Execution
from robotstack.core.config import from_plain, to_plain
from robotstack.core.files import read_json, read_jsonl, write_jsonl
from robotstack.core.robot import Quality
from robotstack.evaluation.episodes import EpisodeResult
from robotstack.evaluation.listening import TaskResults
from robotstack.evaluation.starts import Coverage
from robotstack.evaluation.statistics import Score

FORMAT_VERSION = 1
PLAN_FILE = "evaluation.json"
SUMMARY_FILE = "summary.json"
EPISODES_FILE = "episodes.jsonl"

Outcomes = dict[tuple[str, int], EpisodeResult]
"""The episodes' results, by condition and seed."""


@dataclass(frozen=True)
class Video:
    condition: str
    seed: int
    success: bool | None
    first_step: int = 0
    beside: str | None = None
    """The demonstration that it shows on its right."""

    def path(self, folder: Path) -> Path:
        return folder / "videos" / f"{_file_stem(self.condition)}_{self.seed}.mp4"


@dataclass(frozen=True)
class PolicyRecord:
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
    """The command that is most likely to help."""


@dataclass(frozen=True)
class Summary:
    """This is the content of summary.json."""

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
    """Each condition's score; `none` is unshifted."""
    kinds: dict[str, str]
    """Each shifted condition's kind, such as `lighting`."""
    videos: tuple[Video, ...]
    warnings: tuple[str, ...]
    versions: dict[str, str]
    by_kind: dict[str, Score] = field(default_factory=dict)
    """The episodes of each kind of shift together; `none` is unshifted."""
    failed_stages: dict[str, dict[str, int]] = field(default_factory=dict)
    """By kind, how many failures did not pass each stage, the commonest first. Strict ones count too."""
    worst_condition: str | None = None
    """None unless one does worse than another."""
    advice: Advice | None = None
    rate_hz: float | None = None
    coverage: Coverage = field(default_factory=lambda: Coverage({}))
    """Where the object began in the run's demonstrations. They are looked up only after a failure."""
    tasks: TaskResults | None = None
    """None unless the episodes are of several tasks."""


def frame_path(folder: Path, condition: str) -> Path:
    return folder / "frames" / f"{_file_stem(condition)}.jpg"


def _file_stem(condition: str) -> str:
    """Return a condition's name, with a checksum in place of any path that it holds."""
    kind, colon, _ = condition.partition(":")
    return f"{kind}_{zlib.crc32(os.fsencode(condition)):08x}" if colon else condition


def read_summary(folder: Path) -> Summary:
    path = folder / SUMMARY_FILE
    return from_plain(Summary, read_json(path, "evaluation", FORMAT_VERSION), path)


@dataclass(frozen=True, kw_only=True)
class _Row(EpisodeResult):
    condition: str
    seed: int


def read_outcomes(folder: Path) -> Outcomes:
    path = folder / EPISODES_FILE
    rows = (from_plain(_Row, row, path) for row in read_jsonl(path))
    return {(row.condition, row.seed): row for row in rows}


def write_outcomes(folder: Path, outcomes: Outcomes) -> None:
    write_jsonl(folder / EPISODES_FILE, [outcome_row(*key, outcome) for key, outcome in outcomes.items()])


def outcome_row(condition: str, seed: int, outcome: EpisodeResult) -> dict[str, Any]:
    """A row has no keys for what could not happen, such as alarms, or contact without a person."""
    row = {"condition": condition, "seed": seed, **to_plain(outcome)}
    optional = ("alarms", "alarm_step"), ("contact_step", "alarm_before_contact")
    for keys in *optional, ("monitor",), ("disturbed_step",), ("task",), ("deed",):
        if all(row[key] is None for key in keys):
            row = {key: value for key, value in row.items() if key not in keys}
    return row
