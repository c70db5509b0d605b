"""This module keeps a run's folder while it is trained: its identity, its log and its checkpoints."""

import dataclasses
import math
import shutil
import time
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from typing import Any

from torch import Tensor

from robotstack.core import files
from robotstack.core.config import to_plain, with_defaults
from robotstack.core.errors import RobotstackError, require_extra
from robotstack.core.progress import notify
from robotstack.policies import runs
from robotstack.policies.base import Policy
from robotstack.policies.checkpoint import save_checkpoint
from robotstack.policies.tensors import first_non_finite, read_tensors
from robotstack.training.config import RunConfig
from robotstack.training.monitor import RunMonitor
from robotstack.training.pretrained import Pretrained

_MIN_PERIOD = 5.0  # seconds between checkpoints
_TIME_SHARE = 0.02


@contextmanager
def claim_run(
    config: RunConfig,
    data: Mapping[str, object] | None,
    processes: int = 1,
    pretrained: Pretrained | None = None,
) -> Iterator["RunFolder"]:
    """Lock the run's folder, and only then read it, so that no other training changes what was read."""
    assert config.out is not None
    if config.track:
        require_extra(config.track, config.track)
    identity = _identity(config, data, processes, pretrained)

    def migrate(stored: dict[str, Any]) -> dict[str, Any]:
        settings = with_defaults(type(config), stored.get("settings", {}))
        return stored | {"settings": {name: settings.get(name) for name in identity["settings"]}}

    path = config.out.expanduser()
    with files.claim_output(path, runs.RUN_FILE, "run", runs.FORMAT_VERSION, identity, migrate):
        folder = RunFolder(config, data, processes, pretrained)
        try:
            yield folder
        finally:
            if folder.monitor:
                folder.monitor.close(folder.complete)


def _identity(
    config: RunConfig, data: Mapping[str, object] | None, processes: int, pretrained: Pretrained | None
) -> dict[str, Any]:
    settings = {name: value for name, value in to_plain(config).items() if name not in config.RESUMABLE}
    if "batch_size" in settings:
        settings["batch_size"] *= processes
    if hasattr(config, "init_from"):  # told by its weights, wherever they lie
        settings["init_from"] = pretrained and pretrained.record["fingerprint"]
    return {"method": config.method, "settings": settings, "data": data}


class RunFolder:
    """Making one only reads. The process that writes gets its own from `claim_run`."""

    def __init__(
        self,
        config: RunConfig,
        data: Mapping[str, object] | None,
        processes: int = 1,
        pretrained: Pretrained | None = None,
    ) -> None:
        assert config.out is not None
        self.path, self._config = config.out.expanduser(), config
        self._identity = _identity(config, data, processes, pretrained)
        self.pretrained = pretrained
        self.monitor: RunMonitor | None = None
        """Its page and its tracker, once it is being written."""
        steps = runs.checkpoint_steps(self.path)
        self.last = runs.checkpoint_folder(self.path, steps[-1]) if steps else None
        """The latest checkpoint's folder."""
        self.progress = runs.read_description(self.last).progress if self.last else runs.Progress(0, False)
        if self.progress.step > config.steps:
            raise RobotstackError(
                f"{self.path} holds another run, which has gone past {config.steps} steps, to "
                f"{self.progress.step}. Choose a new output folder, or ask for at least that many."
            )
        self._next_save = time.monotonic() + _MIN_PERIOD

    @property
    def complete(self) -> bool:
        return self.progress.finished and self.progress.step == self._config.steps

    def training_state(self) -> dict[str, Tensor]:
        assert self.last is not None
        return read_tensors(self.last / runs.TRAINING_FILE)

    def start_writing(self, **records: Any) -> None:
        """Store the config and these records, and forget what was logged after the last checkpoint."""
        content = self._identity | {"config": to_plain(self._config)} | records
        if self.pretrained:
            content["origin"] = self.pretrained.record
        files.write_json(self.path / runs.RUN_FILE, "run", runs.FORMAT_VERSION, content)
        log = self.path / runs.METRICS_FILE
        files.write_jsonl(log, [row for row in files.read_jsonl(log) if row["step"] <= self.progress.step])
        if self.last:
            notify(f"Continuing {self.path} from step {self.progress.step}.")
        self.monitor = RunMonitor(self.path, self._config.track)

    def require_finite(self, step: int, losses: Mapping[str, float]) -> None:
        if not all(map(math.isfinite, losses.values())):
            raise self._diverged(step, "The loss")

    def log(self, step: int, metrics: Mapping[str, Any]) -> None:
        files.append_jsonl(self.path / runs.METRICS_FILE, row := {"step": step, **metrics})
        if self.monitor:
            self.monitor.logged(row)

    def save_due(self, step: int) -> bool:
        period = self._config.checkpoint_every
        if step == self._config.steps or self._passed(step, self._config.keep_every):
            return True
        return self._passed(step, period) if period else time.monotonic() >= self._next_save

    def lowers_error(self, error: float | None) -> bool:
        lowest = self.progress.lowest_error
        return error is not None and (lowest is None or error <= lowest)

    def _is_best(self, score: float) -> bool:
        """The later wins a tie, but a start that already succeeds, as ROT's clone may, has to be beaten."""
        best = self.progress.best_score
        if best and self.progress.best_step == 0:
            return score > best
        return best is None or score >= best

    def save(
        self,
        step: int,
        policy: Policy,
        training: Mapping[str, Tensor],
        score: float | None = None,
        error: float | None = None,
    ) -> None:
        """A `score` of rollouts or a held-out `error` lets it compete for best."""
        started = time.monotonic()
        if first_non_finite(policy.state_dict()):
            raise self._diverged(step, "A weight")
        progress = dataclasses.replace(self.progress, step=step, finished=step == self._config.steps)
        if score is not None and self._is_best(score):
            progress = dataclasses.replace(progress, best_step=step, best_score=score)
        if self.lowers_error(error):
            progress = dataclasses.replace(progress, lowest_error_step=step, lowest_error=error)
        if self._passed(step, self._config.keep_every):
            progress = dataclasses.replace(progress, kept_steps=(*progress.kept_steps, step))
        folder = runs.checkpoint_folder(self.path, step)
        save_checkpoint(folder, policy, progress, training, self.last and self.last / runs.ENCODER_FILE)
        self.last, self.progress = folder, progress
        for old in set(runs.checkpoint_steps(self.path)) - {step, progress.best, *progress.kept_steps}:
            # Hidden first, so that a crash never leaves half a checkpoint under a checkpoint's name.
            stale = runs.checkpoint_folder(self.path, old)
            shutil.rmtree(stale.rename(files.partial_path(stale)))
        now = time.monotonic()
        self._next_save = now + max(_MIN_PERIOD, (now - started) / _TIME_SHARE)

    def _passed(self, step: int, period: int | None) -> bool:
        """Tell whether a multiple of `period` has come since the last checkpoint."""
        return period is not None and step // period > self.progress.step // period

    def _diverged(self, step: int, what: str) -> RobotstackError:
        kept = (
            f"The last good checkpoint, of step {self.progress.step}, is kept"
            if self.last
            else "No checkpoint was saved"
        )
        return RobotstackError(
            f"{what} became NaN or infinite by step {step}, so training stopped. {kept}. "
            "Train into a new folder with a lower --lr."
        )
