"""This module finds a run's checkpoints, and reads what they say about themselves. It needs no torch."""

import hashlib
import re
from collections.abc import Mapping
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any, Literal

import numpy as np
import safetensors

from robotstack.core.config import from_plain
from robotstack.core.files import read_json, visible_entries, write_json
from robotstack.core.messages import RobotstackError, warn
from robotstack.core.paths import absolute_paths, relative_paths
from robotstack.core.stamps import Stamps, file_stamps, policy_stamps
from robotstack.data.images import decode_png
from robotstack.encoders.config import EncoderConfig
from robotstack.monitor.model import Monitor
from robotstack.policies.info import PolicyInfo
from robotstack.policies.transform_catalogue import StoredTransform, list_version_1_transforms

FORMAT_VERSION = 2
"""That of run.json. Version 1 has absolute paths."""
CHECKPOINT_VERSION = 2
RUN_FILE = "run.json"
METRICS_FILE = "metrics.jsonl"
REPLAY_FOLDER = "replay"
DESCRIPTION_FILE = "policy.json"
WEIGHTS_FILE = "policy.safetensors"
ENCODER_FILE = "encoder.safetensors"
TRAINING_FILE = "training.safetensors"
MONITOR_FILE = "failure-monitor.safetensors"  # no transform's file has a hyphen

Which = Literal["auto", "final", "best"]
"""`auto` is the best checkpoint of a run that selected one by rollouts, and otherwise the last.

`best` is that one too or, in a run without rollouts, the one with the lowest held-out error."""


@dataclass(frozen=True)
class Progress:
    """This says how far training had come."""

    step: int = 0
    finished: bool = True
    best_step: int | None = None
    """The step whose checkpoint had done best in the selection rollouts, if there were any."""
    best_score: float | None = None
    lowest_error_step: int | None = None
    """The step whose checkpoint had the lowest held-out error, in a run without such rollouts."""
    lowest_error: float | None = None
    kept_steps: tuple[int, ...] = ()
    """Those whose checkpoints stay because of `--keep-every`."""

    @property
    def best(self) -> int | None:
        return self.lowest_error_step if self.best_step is None else self.best_step


@dataclass(frozen=True)
class Derivation:
    """This says that a policy was adapted to changed scenes after its training, and from which run."""

    source: str
    """That run's folder, if the two have stayed together."""
    augmented: tuple[str, ...]
    """The cameras on whose augmented frames it was tuned. Further training goes on augmenting them."""


@dataclass(frozen=True)
class Description:
    """This is the content of policy.json."""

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
    transforms: tuple[StoredTransform, ...] = ()
    derivation: Derivation | None = None


@dataclass(frozen=True)
class Checkpoint:
    folder: Path
    description: Description
    label: Literal["final", "best", "intermediate"]
    """`best` was picked on other seeds or episodes than an evaluation's. `final` ended the training."""

    @property
    def run(self) -> Path:
        """Return the run that it belongs to, or its own folder if it was copied out of one."""
        return self.folder.parents[1] if self.folder.parent.name == "checkpoints" else self.folder

    @property
    def info(self) -> PolicyInfo:
        return self.description.info

    @property
    def transforms(self) -> list[str]:
        return [transform.name for transform in self.description.transforms]

    def fingerprint(self) -> str:
        digest = hashlib.sha256()
        names = [WEIGHTS_FILE, ENCODER_FILE] if self.description.encoder else [WEIGHTS_FILE]
        names += [each.file for each in self.description.transforms if (self.folder / each.file).exists()]
        for name in names:
            with (self.folder / name).open("rb") as file:
                digest.update(hashlib.file_digest(file, "sha256").digest())
        return digest.hexdigest()[:16]

    def as_origin(self) -> dict[str, Any]:
        """Return what a run that is made from this checkpoint stores of it."""
        step = self.description.progress.step
        return {"run": str(self.run.resolve()), "step": step, "fingerprint": self.fingerprint()}

    def stamps(self) -> Stamps:
        """Return those of what decides its predictions beside the weights, which `fingerprint` covers."""
        about = self.description
        code = policy_stamps(about.method, about.encoder.name if about.encoder else None, self.transforms)
        code |= file_stamps("the monitor of the policy", self.folder / MONITOR_FILE)
        return code | file_stamps(f"the {DESCRIPTION_FILE} of the policy", self.folder / DESCRIPTION_FILE)

    def monitor(self) -> Monitor | None:
        path = self.folder / MONITOR_FILE
        return Monitor.from_bytes(path.read_bytes(), self.info, self.run) if path.exists() else None

    def reference_frames(self) -> dict[str, np.ndarray]:
        """Return what each camera showed at the start of a demonstration, where that is known."""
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
    content = absolute_paths(read_json(path, "checkpoint", CHECKPOINT_VERSION), folder)
    if "transforms" not in content:
        try:
            list_version_1_transforms(content)
        except (AttributeError, KeyError, TypeError) as error:
            raise RobotstackError(f"{path} is damaged ({error!r}). Restore it from a copy.") from error
    return from_plain(Description, content, path)


def _with_action_span(folder: Path, description: Description) -> Description:
    """Add the actions' usual values, from the statistics that every checkpoint has among its weights."""
    try:
        with safetensors.safe_open(folder / WEIGHTS_FILE, "numpy") as file:
            mean, std = file.get_tensor("action_mean"), file.get_tensor("action_std")
    except (OSError, TypeError, safetensors.SafetensorError):  # which loading the policy reports
        return description
    unscaled = not mean.any() and (std == 1).all()
    if unscaled or not mean.shape == std.shape == (len(description.info.action_names),):
        return description
    span = tuple(zip((mean - std).tolist(), (mean + std).tolist(), strict=True))
    return replace(description, info=replace(description.info, action_span=span))


def read_run(run: Path) -> dict[str, Any]:
    """Return the content of run.json, or nothing for a checkpoint that was copied out of its run."""
    path = run / RUN_FILE
    return absolute_paths(read_json(path, "run", FORMAT_VERSION), run) if path.is_file() else {}


def write_run(run: Path, content: Mapping[str, Any]) -> None:
    write_json(run / RUN_FILE, "run", FORMAT_VERSION, relative_paths(content, run))


def training_record(checkpoint: Checkpoint) -> dict[str, Any]:
    """Return what run.json says of how a checkpoint was trained: `config`, `data` and `split`, if known."""
    run, derivation = read_run(checkpoint.run), checkpoint.description.derivation
    if "config" in run or not derivation:
        return run
    if "training" in run:
        return run["training"]
    if not Path(derivation.source).exists():
        warn(f"{checkpoint.run} was trained as {derivation.source}, which is gone with its settings.")
    return read_run(Path(derivation.source))


def data_folders(checkpoint: Checkpoint) -> list[Path]:
    """Return the folders that it was trained on, which need not exist any more."""
    record = training_record(checkpoint)
    trained, derivation = record.get("config", {}), checkpoint.description.derivation
    named = trained.get("data") or ()
    # They were typed from where the run's own path was. If the two have moved together, that still holds.
    parts, bases = Path(trained.get("out") or "").parts, []
    for run in checkpoint.run.resolve(), *([Path(derivation.source)] if derivation else ()):
        if parts and run.parts[1:][-len(parts) :] == parts:
            bases.append(run.parents[len(parts) - 1])
    bases += [Path(record["typed_in"])] if "typed_in" in record else []
    folders = []
    for name in [named] if isinstance(named, str) else named:
        places = [base / Path(name).expanduser() for base in (*bases, Path.cwd())]
        folders.append(next(filter(Path.exists, places), places[0]).resolve())
    return folders


def split_address(address: str | Path) -> tuple[Path, str | None]:
    """Split `RUN@NAME` into the folder and the checkpoint's name. A folder's own name may hold an @ too."""
    whole = Path(address).expanduser()
    folder, mark, name = whole.name.rpartition("@")
    if not mark or whole.exists() or not (whole.parent / folder).exists():
        return whole, None
    return whole.parent / folder, name


def find_checkpoint(path: str | Path, which: Which = "auto") -> Checkpoint:
    """`path` is a run, `RUN@best`, `RUN@last`, `RUN@STEP`, or the folder of one checkpoint."""
    run, name = split_address(path)
    if (run / DESCRIPTION_FILE).is_file():
        progress = read_description(run).progress
        folders = {progress.step: run}
    elif run.is_dir() and (steps := checkpoint_steps(run)):
        folders = {step: checkpoint_folder(run, step) for step in steps}
        progress = read_description(folders[steps[-1]]).progress
    else:
        raise _no_checkpoint(run)
    last, best = max(folders), progress.best
    named = {"best": best, "last": last, "final": last}
    named |= {f"{prefix}{step}": step for step in folders for prefix in ("", "step_")}
    if name is None and which == "auto":
        name = "best" if progress.best_step is not None and folders[last] != run else "last"
    name = which if name is None else name.lower()
    if (step := named.get(name)) not in folders:
        raise _absent(run, name, list(folders), best)
    if which != "auto" and named[which] != step:
        raise RobotstackError(f"{path} and --checkpoint {which} name different checkpoints. Give only one.")
    description = _with_action_span(folders[step], read_description(folders[step]))
    if name == "best":
        return Checkpoint(folders[step], description, "best")
    ended = description.progress.finished and step == last
    return Checkpoint(folders[step], description, "final" if ended else "intermediate")


def _absent(run: Path, name: str, steps: list[int], best: int | None) -> RobotstackError:
    listed = []
    for step in steps:
        marks = [mark for mark, own in (("@best", best), ("@last", steps[-1])) if own == step]
        listed.append(f"@{step} ({', '.join(marks)})" if marks else f"@{step}")
    problem = f"has no checkpoint @{name}: training keeps more with --keep-every"
    if name == "best" and best is None:
        problem = "has no best checkpoint: training picks one with --validation or --select-episodes"
    return RobotstackError(f"{run} {problem}. It has {', '.join(listed)}.")


def _no_checkpoint(run: Path) -> RobotstackError:
    if not run.exists():
        return RobotstackError(f"{run} does not exist. Give the folder that `robotstack train` wrote.")
    if run.suffix == ".ckpt" or any(run.glob("policy_*.ckpt")):
        return RobotstackError(f"{run} is of the original ACT code. Convert it with `robotstack import-act`.")
    if (run / RUN_FILE).exists():
        return RobotstackError(f"{run} has no checkpoint yet. Run its training command again, to continue.")
    return RobotstackError(f"{run} is not a run. Give the folder that `robotstack train` wrote.")
