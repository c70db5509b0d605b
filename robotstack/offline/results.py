"""This module says what an offline evaluation's folder holds."""

from dataclasses import dataclass, field
from typing import Literal

from robotstack.core.loop import Monitored
from robotstack.evaluation.action_error import Estimate, Group, GroupError, Verdict

KIND, FORMAT_VERSION = "offline_evaluation", 1
PLAN_FILE = "offline.json"
SAMPLES = 400
"""The most rows that are scored, by default."""

Exposure = Literal["trained", "held out", "new", "unknown"]
"""What an episode was to a run. A server and an imported run do not say."""


@dataclass(frozen=True)
class Errors:
    by_group: dict[str, GroupError]
    by_joint: dict[str, float]
    """The mean absolute error of each action, in robot units."""
    by_task: dict[str, Estimate] = field(default_factory=dict)
    """The error on the first group in each task's episodes, if the data has several tasks."""


@dataclass(frozen=True)
class Swap:
    """This says what it costs a run to see these cameras' frames from another episode."""

    cameras: tuple[str, ...]
    added_error: dict[str, Estimate]
    """By group, for those that move."""


@dataclass(frozen=True)
class SentenceEffect:
    """This says what happens to the first group's actions when a run is told another task."""

    change: Estimate
    """The mean absolute difference from the actions for the episode's own sentence."""
    added_error: Estimate


@dataclass(frozen=True)
class RunResult:
    name: str
    address: str
    """The run's folder, or the server's address."""
    policy: str
    """Its method and checkpoint, in words."""
    chunk: int
    errors: Errors
    verdicts: dict[str, Verdict]
    """By group, against holding still. The first is the verdict on the run."""
    against_first: dict[str, Estimate]
    """By group, its error less the first run's. Empty for the first."""
    swaps: tuple[Swap, ...]
    alarmed_samples: int
    alarms: dict[str, int]
    """The commonest alarms, and the number of samples that raised each."""
    sentence: SentenceEffect | None = None
    """None for a run that reads no sentence."""
    monitor: dict[str, Monitored] | None = None
    """What the run's monitor makes of scored episodes, by their files. None for a run without one."""


@dataclass(frozen=True)
class EpisodeRecord:
    folder: str
    name: str
    samples: int
    """0 for an episode that is not scored."""
    exposure: tuple[Exposure, ...]
    """What it was to each run."""


@dataclass(frozen=True)
class OfflineSummary:
    """This is the content of summary.json."""

    rate_hz: float
    steps_ahead: int
    """The steps of each chunk that are scored."""
    absolute_actions: bool
    groups: tuple[Group, ...]
    holding_still: Errors
    runs: tuple[RunResult, ...]
    episodes: tuple[EpisodeRecord, ...]
    swapped_samples: int
    notes: tuple[str, ...]
    """What a reader should know of the data and the runs."""
    versions: dict[str, str]

    @property
    def scored(self) -> list[EpisodeRecord]:
        return [episode for episode in self.episodes if episode.samples]

    @property
    def samples(self) -> int:
        return sum(episode.samples for episode in self.episodes)
