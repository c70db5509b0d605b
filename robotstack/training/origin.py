"""The checkpoint that `--init-from` names, and the settings that a training takes from it. Needs no torch."""

from dataclasses import dataclass, fields
from pathlib import Path
from typing import Any

from robotstack.core.config import from_plain, to_plain
from robotstack.core.errors import RobotstackError
from robotstack.policies import runs
from robotstack.training.config import STATE, ImitationConfig

_NOT_INHERITED = frozenset(
    {"weights", "robot", "protocol", "seed", "demos", "data_weights", "operator_share", "lead_in"}
)
_CAUTIOUS_SETTINGS = {"lr": 1e-5, "batch_size": 8}  # the original ACT's, for a run that stores none


@dataclass(frozen=True)
class Origin:
    checkpoint: runs.Checkpoint
    """Once the new run has a checkpoint, its own: by then the other run may have changed, or be gone."""
    record: dict[str, Any]
    """`run`, `step` and `fingerprint`, as the new run stores them."""


def find_origin(config: ImitationConfig) -> Origin | None:
    if config.init_from is None:
        return None
    checkpoint = _checkpoint(config.method, config.init_from, config.out)
    _require_same_encoder(config, checkpoint)
    if _continues(config.init_from, config.out):
        return Origin(checkpoint, runs.read_run(checkpoint.run)["origin"])
    record = {"run": str(checkpoint.run.resolve()), "step": checkpoint.description.progress.step}
    return Origin(checkpoint, record | {"fingerprint": checkpoint.fingerprint()})


def inherited_settings(
    preset: ImitationConfig, init_from: str | Path, out: str | Path | None, training: bool
) -> dict[str, Any]:
    """The run's network and encoder and, if `training`, the settings with which it was trained."""
    checkpoint = _checkpoint(preset.method, init_from, out)
    about, settings = checkpoint.description, {}
    if training:
        names = {field.name for field in fields(preset)} - preset.FREE - _NOT_INHERITED
        if stored := runs.read_run(trained_run(checkpoint)).get("config"):
            settings = {name: stored[name] for name in names if name in stored}
        else:
            imported = about.progress.step == 0  # the original always trains its backbone
            settings = _CAUTIOUS_SETTINGS | {"finetune": about.finetuned or imported}
    if about.hardening and about.hardening.augmented:
        settings["augment"] = True  # or the policy would forget what hardening taught it
    if not about.encoder:
        settings["finetune"] = False
    # An older run lacks the newer settings of its network, and must not take the preset's in their place.
    model = to_plain(from_plain(type(preset.model), about.model, checkpoint.folder))  # type: ignore[attr-defined]
    return settings | _encoder_settings(about) | {"model": model}


def trained_run(checkpoint: runs.Checkpoint) -> Path:
    """The folder that says how the checkpoint was trained. For one that `harden` wrote, the plain run."""
    hardening = checkpoint.description.hardening
    if hardening and "config" not in runs.read_run(checkpoint.run):
        return Path(hardening.source)
    return checkpoint.run


def _continues(init_from: str | Path, out: str | Path | None) -> bool:
    """Whether `out` began from this same `init_from`, and has a checkpoint of its own."""
    if out is None or not runs.checkpoint_steps(folder := Path(out).expanduser()):
        return False
    return runs.read_run(folder).get("config", {}).get("init_from") == str(Path(init_from))


def _checkpoint(method: str, init_from: str | Path, out: str | Path | None) -> runs.Checkpoint:
    if out and _continues(init_from, out):
        checkpoint = runs.find_checkpoint(out, "final")
    else:
        checkpoint = runs.find_checkpoint(init_from)
        if out and Path(out).expanduser().resolve().is_relative_to(checkpoint.run.resolve()):
            raise RobotstackError(
                f"{out} is, or lies in, the run to start from, which never changes. Choose another --out, "
                "or leave out --init-from to continue that run."
            )
    if (found := checkpoint.description.method) != method:
        raise RobotstackError(
            f"{init_from} is a run of {found}, and {method} cannot start from its network. "
            f"Give a run of {method}, or leave out --init-from."
        )
    return checkpoint


def _encoder_settings(about: runs.Description) -> dict[str, Any]:
    if not about.encoder:
        return {"encoder": STATE, "cameras": None}
    view = {"blur": about.encoder.preprocessing.blur, "token_stride": about.encoder.token_stride}
    return {"encoder": about.encoder.name, "cameras": tuple(about.info.cameras), **view}


def _require_same_encoder(config: ImitationConfig, checkpoint: runs.Checkpoint) -> None:
    for name, stored in _encoder_settings(checkpoint.description).items():
        if stored != (given := getattr(config, name)):
            raise RobotstackError(
                f"{name} is {stored} in {config.init_from}, and {given} here. "
                f"A run starts with the other's encoder and cameras, so leave out --{name.replace('_', '-')}."
            )
