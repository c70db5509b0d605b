"""This module holds a study's jobs as plain data, and the folder in which they leave their results."""

import uuid
from collections.abc import Iterable, Iterator, Mapping, Sequence
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, Literal, TypeVar

import filelock
import numpy as np

from robotstack.core.config import from_plain, to_plain
from robotstack.core.files import check_output, claim_output, read_json, write_json
from robotstack.core.loop import Outcome
from robotstack.core.messages import RobotstackError
from robotstack.core.stamps import Stamps
from robotstack.reporting.measurements import AREA, IN_DOMAIN, SHIFTED, group_by
from robotstack.sim.shifts import UNSHIFTED, split_strength

FORMAT_VERSION = 1
STUDY_FILE = "study.json"
BEST_RETURN = 1000  # of dm-control's tasks, which have no success
Kind = Literal["record", "encode", "train", "harden", "evaluate", "probe"]
Results = dict[str, dict[str, Any]]
"""The results of finished jobs, by their ids."""


class Changes:
    """A job's id has only the stamps that differ from the first that its study saw under their names.

    So a change gives the jobs that it touches new ids, and undoing it brings their results back.
    """

    def __init__(self, first: Mapping[str, str]) -> None:
        self.first = dict(first)
        self.names: dict[str, None] = {}
        """Those that have changed."""

    def among(self, stamps: Stamps) -> Stamps:
        changed = {
            name: stamp for name, stamp in stamps.items() if self.first.setdefault(name, stamp) != stamp
        }
        self.names |= dict.fromkeys(changed)
        return changed

    def added_to(self, inputs: Any, stamps: Stamps) -> Any:
        return (inputs, changed) if (changed := self.among(stamps)) else inputs


def episode_score(outcome: Outcome) -> float | None:
    """Return the score, from 0 to 1, that a result stores for an episode."""
    if outcome.unstable:
        return None
    return (outcome.total_reward or 0.0) / BEST_RETURN if outcome.success is None else float(outcome.success)


@dataclass(frozen=True)
class Job:
    id: str
    """A hash of all that its result depends on."""
    kind: Kind
    label: str
    batch: str
    """Jobs of one batch run together, in one process and under one lock."""
    needs: tuple[str, ...]
    settings: dict[str, Any]


@dataclass(frozen=True)
class PolicyEntry:
    variant: str
    """The grid's name, such as `BC, frozen`."""
    encoder: str
    suite: str
    task: str
    """The task, with its camera where the grid names one."""
    demos: int | None
    seed: int
    job: str
    evaluations: dict[str, str]
    """Each condition's job."""
    kinds: dict[str, str]
    """Each shifted condition's kind."""
    treatment: str = ""
    """A word such as `hardened`, with which `variant` then ends. A plain policy has none."""
    episodes: int | None = None
    """The rollouts in each condition, or their mean number."""
    rounds: dict[str, tuple[str, ...]] = field(default_factory=dict)
    """With `race`, each condition's jobs that roll out a part of its episodes."""
    pilot: int | None = None
    """The rollouts in each condition that decide where the others are played."""
    own_starts: bool = False
    """Whether its initial states differ from the other seeds', and from condition to condition."""

    @property
    def cell(self) -> tuple[str, str, int | None]:
        """The policies that share this are compared with each other, and so play the same episodes."""
        return self.plain_variant, self.task, self.demos

    def weights(self, measure: str) -> dict[str, float]:
        """Return each condition's share in a measure, or nothing if the policy lacks that measure.

        A measure is `unshifted`, `shifted`, a kind of shift or one shift, each at full strength. `@0.5` after
        any but the first asks for another strength, and `area` after a kind, or alone, for all of them.
        """
        if measure == IN_DOMAIN:
            return {UNSHIFTED: 1.0}
        group, strength = split_strength(SHIFTED if measure == AREA else measure.removesuffix(f" {AREA}"))
        parts = {name: split_strength(name) for name in self.kinds}
        own = {name: part for name, part in parts.items() if group in (SHIFTED, self.kinds[name], part[0])}
        if measure != AREA and not measure.endswith(f" {AREA}"):
            names = [name for name, (_, at) in own.items() if at == strength]
            return {name: 1 / len(names) for name in names}
        levels = [0.0, *sorted({at for _, at in own.values()})]
        if len(levels) < 3:
            return {}
        # The trapezoid rule: a strength stands for half of the way to each of its neighbours.
        widths = np.diff([0, *np.convolve(levels, [0.5, 0.5], "valid"), 1]).tolist()
        shifts = len({shift for shift, _ in own.values()})
        return {UNSHIFTED: widths[0]} | {
            name: widths[levels.index(at)] / shifts for name, (_, at) in own.items()
        }

    @property
    def plain_variant(self) -> str:
        return self.variant.removesuffix(f", {self.treatment}") if self.treatment else self.variant


Entry = TypeVar("Entry", bound=PolicyEntry)


def with_most_demos(entries: Sequence[Entry]) -> list[Entry]:
    """Return the policies that are ranked: on each task, those that had the most demonstrations."""
    most = {task: max(entry.demos or 0 for entry in own) for task, own in group_by(entries, "task").items()}
    return [entry for entry in entries if (entry.demos or 0) == most[entry.task]]


def headline(entries: Sequence[PolicyEntry]) -> str:
    """Return the measure by which these policies are ranked."""
    shifted = [entry for entry in entries if entry.kinds]
    if shifted and all(entry.weights(AREA) for entry in shifted):
        return AREA
    return SHIFTED if shifted else IN_DOMAIN


@dataclass(frozen=True)
class ProbeEntry:
    name: str
    encoder: str
    source: str
    job: str


@dataclass(frozen=True)
class Manifest:
    """This is study.json, which says what the report is to show, and which job gives each part."""

    name: str
    paper: str | None
    encoders: tuple[str, ...]
    policies: tuple[PolicyEntry, ...]
    probes: tuple[ProbeEntry, ...]
    methods: tuple[str, ...]
    """Each grid's settings, in words."""
    labels: dict[str, str]
    """Every job's label, by its id."""
    recommended_defaults: bool = False
    """False if it began when a grid without a preset had the papers', which it then keeps."""
    first_stamps: dict[str, str] = field(default_factory=dict)
    """See `Changes`."""


@dataclass(frozen=True)
class StudyFolder:
    path: Path

    def require_free(self) -> None:
        check_output(self.path, STUDY_FILE, "study", FORMAT_VERSION, {})

    @contextmanager
    def claim(self, manifest: Manifest) -> Iterator[None]:
        """Run this study here. Its other shards may join, since each job has a lock; no other study may."""
        self.require_free()  # so that a stranger's folder gets no lock file
        with ExitStack() as stack:
            with self.locked():
                if not self._has_runners():
                    with claim_output(self.path, STUDY_FILE, "study", FORMAT_VERSION, {}):
                        self.write_manifest(manifest)
                elif self.manifest() != manifest:
                    raise RobotstackError(
                        f"Another study, or another version of this one, is running in {self.path}. "
                        "Wait for it, or choose another folder."
                    )
                stack.enter_context(filelock.FileLock(self.path / f".runner-{uuid.uuid4().hex}.lock"))
            yield

    def locked(self) -> filelock.AcquireReturnProxy:
        """Wait to be the only one who reads or writes the manifest and the report."""
        self.path.mkdir(parents=True, exist_ok=True)
        try:
            return filelock.FileLock(self.path / ".study.lock").acquire()
        except OSError as error:
            raise RobotstackError(
                f"Cannot lock {self.path}: {error.strerror}. "
                "Choose a folder that you can write to, on a file system with locks."
            ) from error

    def _has_runners(self) -> bool:
        for path in self.path.glob(".runner-*.lock"):
            try:
                with filelock.FileLock(path, blocking=False):
                    path.unlink()  # its runner has ended
            except filelock.Timeout:
                return True
        return False

    def write_manifest(self, manifest: Manifest) -> None:
        write_json(self.path / STUDY_FILE, "study", FORMAT_VERSION, to_plain(manifest))

    def manifest(self) -> Manifest:
        if not (path := self.path / STUDY_FILE).exists():
            raise RobotstackError(
                f"{self.path} holds no study. Give the folder that `robotstack study` wrote."
            )
        return from_plain(Manifest, read_json(path, "study", FORMAT_VERSION), path)

    def begun(self) -> Manifest | None:
        return self.manifest() if (self.path / STUDY_FILE).exists() else None

    def done(self, job: str) -> bool:
        return self._file("result", job).exists()

    def results(self, jobs: Iterable[str]) -> Results:
        done = filter(self.done, jobs)
        return {job: read_json(self._file("result", job), "result", FORMAT_VERSION) for job in done}

    def failure(self, job: str) -> str | None:
        failed = (path := self._file("failure", job)).exists() and not self.done(job)
        return read_json(path, "failure", FORMAT_VERSION)["reason"] if failed else None

    def finish(self, job: Job, result: dict[str, Any]) -> None:
        write_json(self._file("result", job.id), "result", FORMAT_VERSION, {"label": job.label} | result)
        self._file("failure", job.id).unlink(missing_ok=True)

    def fail(self, job: Job, reason: str) -> None:
        content = {"label": job.label, "reason": reason}
        write_json(self._file("failure", job.id), "failure", FORMAT_VERSION, content)

    def place(self, kind: str, key: str) -> Path:
        """Return the path for this key under `data`, `runs`, `evaluations`, `probes` or `logs`."""
        if not key.isalnum():
            raise RobotstackError(f"{self.path / STUDY_FILE} names the job {key!r}. Run the study again.")
        return self.path / kind / key

    def _file(self, kind: str, job: str) -> Path:
        return self.place(f"{kind}s", job).with_suffix(".json")
