"""This module keeps a run's folder while it is trained: its identity, its log and its checkpoints."""

import dataclasses
import math
import shutil
import time
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from pathlib import Path
from typing import Any, Self

from torch import Tensor

from robotstack.core import files
from robotstack.core.config import to_plain, with_defaults
from robotstack.core.messages import RobotstackError, notify, require_extra
from robotstack.core.paths import file_names, relative_paths
from robotstack.core.stamps import require_unchanged
from robotstack.policies import runs
from robotstack.policies.base import Policy
from robotstack.policies.checkpoint import save_checkpoint
from robotstack.policies.tensors import first_non_finite, read_tensors
from robotstack.training.config import RunConfig
from robotstack.training.curves import LiveCurves
from robotstack.training.demonstrations import Demonstrations, data_identity, data_stamps
from robotstack.training.former_defaults import MARK, began_before
from robotstack.training.pretrained import Pretrained
from robotstack.training.run_recipe import write_recipe

_MIN_PERIOD = 5.0  # seconds between checkpoints
_TIME_SHARE = 0.02


def continued_run(config: RunConfig) -> dict[str, Any]:
    """Return the run.json of the run that this config continues, or nothing if it has no checkpoint."""
    folder = config.out and config.out.expanduser()
    return runs.read_run(folder) if folder and runs.checkpoint_steps(folder) else {}


class RunFolder:
    """The process that writes the run calls `claim`. Any other calls `read`, while that one has the lock."""

    def __init__(
        self,
        config: RunConfig,
        dataset: Demonstrations | None,
        processes: int = 1,
        pretrained: Pretrained | None = None,
    ) -> None:
        assert config.out is not None
        self.path, self._config, self.pretrained = config.out.expanduser(), config, pretrained
        settings = {name: value for name, value in to_plain(config).items() if name not in config.RESUMABLE}
        if "batch_size" in settings:
            settings["batch_size"] *= processes
        if hasattr(config, "init_from"):  # told by its weights, wherever they lie
            settings["init_from"] = pretrained and pretrained.record["fingerprint"]
        data = data_identity(dataset) if dataset else None
        # Stamps tell a file by its content, so a run may be continued where that file lies elsewhere.
        settings = file_names(settings)
        self._stamps = file_names(config.stamps(dataset.signature.task if dataset else None))
        self._stamps |= data_stamps(dataset) if dataset else {}
        self._identity: dict[str, Any] = {"method": config.method, "settings": settings, "data": data}
        self.curves: LiveCurves | None = None
        """Its page and its tracker, once it is being written."""
        self._next_save = time.monotonic() + _MIN_PERIOD

    @contextmanager
    def claim(self) -> Iterator[Self]:
        """Lock the folder, and only then read it, so that no other training changes what was read."""
        if self._config.track:
            require_extra(self._config.track, self._config.track)

        def migrate(stored: dict[str, Any]) -> dict[str, Any]:
            settings = file_names(with_defaults(type(self._config), stored.get("settings", {})))
            return stored | {"settings": {name: settings.get(name) for name in self._identity["settings"]}}

        with files.claim_output(
            self.path, runs.RUN_FILE, "run", runs.FORMAT_VERSION, self._identity, migrate
        ):
            self.read()
            if self.last:  # a plug-in that failed before the first checkpoint may be mended
                stored = file_names(runs.read_run(self.path).get("stamps", {}))
                self._stamps = require_unchanged(self.path, stored, self._stamps)
            try:
                yield self
            finally:
                if self.curves:
                    self.curves.close(self.complete)

    def read(self) -> None:
        steps = runs.checkpoint_steps(self.path)
        self.last = runs.checkpoint_folder(self.path, steps[-1]) if steps else None
        """The latest checkpoint's folder."""
        self.progress = runs.read_description(self.last).progress if self.last else runs.Progress(0, False)
        if self.progress.step > self._config.steps:
            raise RobotstackError(
                f"{self.path} holds another run, which has gone past {self._config.steps} steps, to "
                f"{self.progress.step}. Choose a new output folder, or ask for at least that many."
            )

    @property
    def complete(self) -> bool:
        return self.progress.finished and self.progress.step == self._config.steps

    def training_state(self) -> dict[str, Tensor]:
        assert self.last is not None
        return read_tensors(self.last / runs.TRAINING_FILE)

    def start_writing(self, workers: int | None = None, **records: Any) -> None:
        """Store the config and these records, and forget what was logged after the last checkpoint.

        `workers` is their number, if the weights depend on it.
        """
        content: dict[str, Any] = (
            self._identity | {"config": to_plain(self._config), MARK: not began_before(self.path)} | records
        )
        content |= {"stamps": self._stamps, "typed_in": str(Path.cwd())}
        if self.pretrained:
            content["origin"] = self.pretrained.record
        runs.write_run(self.path, content)
        settings = content["config"] | {"workers": workers}
        settings |= {name: value for name, value in content["settings"].items() if name == "batch_size"}
        ended = self.progress.step if self.progress.finished else None
        write_recipe(self.path, content["method"], settings, content["data"], content.get("origin"), ended)
        log = self.path / runs.METRICS_FILE
        files.write_jsonl(log, [row for row in files.read_jsonl(log) if row["step"] <= self.progress.step])
        if self.last:
            notify(f"Continuing {self.path} from step {self.progress.step}.")
        self.curves = LiveCurves(self.path, self._config.track)

    def require_finite(self, step: int, losses: Mapping[str, float]) -> None:
        if not all(map(math.isfinite, losses.values())):
            raise self._diverged(step, "The loss")

    def log(self, step: int, metrics: Mapping[str, Any]) -> None:
        row = relative_paths({"step": step, **metrics}, self.path)
        files.append_jsonl(self.path / runs.METRICS_FILE, row)
        if self.curves:
            self.curves.logged(row)

    def save_due(self, step: int) -> bool:
        period = self._config.checkpoint_every
        if step == self._config.steps or self._passed(step, self._config.keep_every):
            return True
        return self._passed(step, period) if period else time.monotonic() >= self._next_save

    def lowers_error(self, error: float | None) -> bool:
        lowest = self.progress.lowest_error
        return error is not None and (lowest is None or error <= lowest)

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
        # The later wins a tie, but a start that already succeeds, as ROT's clone may, has to be beaten.
        best, wins_tie = progress.best_score, not (progress.best_score and progress.best_step == 0)
        if score is not None and (best is None or score > best or (score == best and wins_tie)):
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
        kept = "No checkpoint was saved"
        if self.last:
            kept = f"The last good checkpoint, of step {self.progress.step}, is kept"
        return RobotstackError(
            f"{what} became NaN or infinite by step {step}, so training stopped. {kept}. "
            "Train into a new folder with a lower --lr."
        )
