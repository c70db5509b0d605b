"""Finds a run's checkpoints, and reads what they say about themselves. Needs no torch."""

import hashlib
import re
from dataclasses import dataclass
from pathlib import Path
from typing import Any, Literal

import numpy as np

from robotstack.core.config import from_plain
from robotstack.core.errors import RobotstackError
from robotstack.core.files import read_json, visible_entries
from robotstack.data.images import decode_png
from robotstack.encoders.config import EncoderConfig
from robotstack.policies.info import PolicyInfo

FORMAT_VERSION = 1
RUN_FILE = "run.json"
METRICS_FILE = "metrics.jsonl"
REPLAY_FOLDER = "replay"
DESCRIPTION_FILE = "policy.json"
WEIGHTS_FILE = "policy.safetensors"
ENCODER_FILE = "encoder.safetensors"
TRAINING_FILE = "training.safetensors"
FILTER_FILE = "scene_filter.safetensors"
HARDENING_PAGE = "hardening.html"

Which = Literal["auto", "final", "best"]
"""`auto` is the best checkpoint of a run that selected one by rollouts, and otherwise the last."""


@dataclass(frozen=True)
class Progress:
    """How far training had come."""

    step: int = 0
    finished: bool = True
    best_step: int | None = None
    """The step whose checkpoint had done best in the selection rollouts, if there were any."""
    best_score: float | None = None


@dataclass(frozen=True)
class Hardening:
    """What `harden` did."""

    source: str
    """The plain run's folder, as it was then."""
    filtered: tuple[str, ...]
    """The fixed cameras, whose frames pass through the scene filter."""
    augmented: tuple[str, ...]
    """The moving cameras, on whose augmented frames the policy was tuned."""


@dataclass(frozen=True)
class Description:
    """The content of policy.json."""

    method: str
    model: dict[str, Any]
    encoder: EncoderConfig | None
    finetuned: bool
    info: PolicyInfo
    progress: Progress
    reference_frames: bool
    method_plugin: str | None = None
    """The plug-in that the method came from. It is only ever shown, to a user who lacks it, and never run."""
    encoder_plugin: str | None = None
    hardening: Hardening | None = None


@dataclass(frozen=True)
class Checkpoint:
    folder: Path
    description: Description
    label: Literal["final", "best", "intermediate"]
    """`best` was picked by rollouts, on other seeds than an evaluation's. `final` ended the training."""

    @property
    def run(self) -> Path:
        """The run that it belongs to; its own folder, if it was copied out of one."""
        return self.folder.parents[1] if self.folder.parent.name == "checkpoints" else self.folder

    def fingerprint(self) -> str:
        digest = hashlib.sha256()
        names = [WEIGHTS_FILE, ENCODER_FILE] if self.description.encoder else [WEIGHTS_FILE]
        if self.description.hardening and self.description.hardening.filtered:
            names.append(FILTER_FILE)
        for name in names:
            with (self.folder / name).open("rb") as file:
                digest.update(hashlib.file_digest(file, "sha256").digest())
        return digest.hexdigest()[:16]

    def reference_frames(self) -> dict[str, np.ndarray]:
        """What each camera showed at the start of a demonstration, where that is known."""
        frames = {}
        cameras = self.description.info.cameras if self.description.reference_frames else {}
        for index, (camera, size) in enumerate(cameras.items()):
            path = self.folder / f"reference_{index}.png"
            try:
                frames[camera] = decode_png(path.read_bytes(), size)
            except (OSError, ValueError) as error:
                raise RobotstackError(f"{path} is missing or damaged ({error}). Restore it.") from error
        return frames


def checkpoint_folder(run: Path, step: int) -> Path:
    return run / "checkpoints" / f"step_{step}"


def checkpoint_steps(run: Path) -> list[int]:
    names = (re.fullmatch(r"step_([0-9]+)", entry.name) for entry in visible_entries(run / "checkpoints"))
    return sorted(int(name[1]) for name in names if name)


def read_description(folder: Path) -> Description:
    path = folder / DESCRIPTION_FILE
    return from_plain(Description, read_json(path, "checkpoint", FORMAT_VERSION), path)


def find_checkpoint(path: str | Path, which: Which = "auto") -> Checkpoint:
    """`path` is a run, or the folder of one checkpoint."""
    folder = run = Path(path).expanduser()
    if not (run / DESCRIPTION_FILE).is_file():
        if not run.is_dir() or not (steps := checkpoint_steps(run)):
            raise _no_checkpoint(run)
        folder = checkpoint_folder(run, steps[-1])
    description = read_description(folder)
    best = description.progress.best_step
    if which != "final" and best is not None and folder != run:
        folder = checkpoint_folder(run, best)
        return Checkpoint(folder, read_description(folder), "best")
    if which == "best":
        raise RobotstackError(
            f"{run} has no best checkpoint: only a run trained with --select-episodes has. Use the final one."
        )
    return Checkpoint(folder, description, "final" if description.progress.finished else "intermediate")


def _no_checkpoint(run: Path) -> RobotstackError:
    if not run.exists():
        return RobotstackError(f"{run} does not exist. Give the folder that `robotstack train` wrote.")
    if run.suffix == ".ckpt" or any(run.glob("policy_*.ckpt")):
        return RobotstackError(f"{run} is of the original ACT code. Convert it with `robotstack import-act`.")
    if (run / RUN_FILE).exists():
        return RobotstackError(f"{run} has no checkpoint yet. Run its training command again, to continue.")
    return RobotstackError(f"{run} is not a run. Give the folder that `robotstack train` wrote.")
