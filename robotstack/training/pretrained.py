"""This module finds the checkpoint that `--init-from` names, and the settings that a run takes from it."""

from dataclasses import dataclass, fields, replace
from pathlib import Path
from typing import Any

from robotstack.core.config import from_plain, to_plain, with_defaults
from robotstack.core.messages import RobotstackError
from robotstack.data.agreement import require_data_fits
from robotstack.policies import runs
from robotstack.policies.info import PolicyInfo
from robotstack.policies.transform_catalogue import RELATIVE_ACTIONS
from robotstack.training.config import STATE, ImitationConfig

TRAINING_KEYS = ("config", "settings", "data", "split", "typed_in", "stamps")
"""These keys of run.json say how a run was trained."""
_NOT_INHERITED = frozenset(
    {"weights", "robot", "protocol", "seed", "demos", "data_weights", "operator_share", "lead_in"}
)
_CAUTIOUS_SETTINGS = {"lr": 1e-5, "batch_size": 8}  # the original ACT's, for a run that stores none
_AIDS = ("horizon_share", "joint_noise", "mixup", "even_pace")  # which such a run was trained without


@dataclass(frozen=True)
class Pretrained:
    checkpoint: runs.Checkpoint
    """Once the new run has a checkpoint, its own: by then the other run may have changed, or be gone."""
    record: dict[str, Any]
    """`run`, `step` and `fingerprint`, as the new run stores them."""

    def require_fit(self, data: PolicyInfo, folder: Path) -> None:
        """`data` describes the policy that a new run would build on the episodes in `folder`."""
        require_data_fits(
            self.checkpoint.info.signature,
            replace(data.signature, owner="the data", source=folder),
            f"{folder} does not fit {self.checkpoint.run}",
            "Train without --init-from.",
            both_ways=True,
            ignoring=("task", "gripper_action", "units"),  # training adapts the policy to these
        )

    def completed(self, data: PolicyInfo) -> PolicyInfo:
        """Add what only the run knows of its actions, so that a robot is still checked against that."""
        known, stated = self.checkpoint.info.signature.actions, data.signature.actions
        kept = {
            "gripper_action": stated.gripper_action or known.gripper_action,
            "device_units": stated.device_units or known.device_units,
        }
        if data.spec is None:
            return replace(data, **kept)  # type: ignore[arg-type]
        source = self.checkpoint.info.spec
        calibration = data.spec.calibration or (source.calibration if source else None)
        return replace(data, spec=replace(data.spec, calibration=calibration, **kept))  # type: ignore[arg-type]


def find_pretrained(config: ImitationConfig) -> Pretrained | None:
    if config.init_from is None:
        return None
    checkpoint = _checkpoint(config.method, config.init_from, config.out)
    for name, stored in _encoder_settings(checkpoint.description).items():
        if stored != (given := getattr(config, name)):
            raise RobotstackError(
                f"{name} is {stored} in {config.init_from}, and {given} here. "
                f"A run starts with the other's encoder and cameras, so leave out --{name.replace('_', '-')}."
            )
    if config.relative_actions not in (relative := _is_relative(checkpoint.description), None):
        raise RobotstackError(
            f"relative_actions is {relative} in {config.init_from}, and {config.relative_actions} here. "
            "Its weights depend on that, so leave out --relative-actions, or --init-from."
        )
    if _continues(config.init_from, config.out):
        return Pretrained(checkpoint, runs.read_run(checkpoint.run)["origin"])
    return Pretrained(checkpoint, checkpoint.as_origin())


def inherited_settings(
    preset: ImitationConfig, init_from: str | Path, out: str | Path | None, training: bool
) -> dict[str, Any]:
    """Return the run's network and encoder and, if `training`, the settings with which it was trained."""
    checkpoint = _checkpoint(preset.method, init_from, out)
    about, settings = checkpoint.description, {}
    if training:
        names = {field.name for field in fields(preset)} - preset.RESUMABLE - _NOT_INHERITED
        if stored := runs.training_record(checkpoint).get("config"):
            stored = with_defaults(type(preset), stored)
            settings = {name: stored[name] for name in names if name in stored}
        else:
            imported = about.progress.step == 0  # the original always trains its backbone
            settings = _CAUTIOUS_SETTINGS | {"finetune": about.finetuned or imported}
            settings |= _without_aids(preset)
    if about.derivation and about.derivation.augmented:
        settings["augment"] = True  # or the policy would forget what it was tuned for
    if not about.encoder:
        settings["finetune"] = False
    # An older run lacks the newer settings of its network, and must not take the preset's in their place.
    kind = type(preset.model)  # type: ignore[attr-defined]
    model = to_plain(from_plain(kind, with_defaults(kind, about.model), checkpoint.folder))
    return settings | _encoder_settings(about) | {"relative_actions": _is_relative(about), "model": model}


def _continues(init_from: str | Path, out: str | Path | None) -> bool:
    """Tell whether `out` began from this same `init_from`, and has a checkpoint of its own."""
    if out is None or not runs.checkpoint_steps(folder := Path(out).expanduser()):
        return False
    stored, given = runs.read_run(folder).get("config", {}).get("init_from"), Path(init_from)
    return stored in (str(given), str(given.parent.resolve() / given.name))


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


def _without_aids(preset: ImitationConfig) -> dict[str, Any]:
    return {field.name: field.default for field in fields(preset) if field.name in _AIDS}


def _is_relative(about: runs.Description) -> bool:
    return any(each.name == RELATIVE_ACTIONS for each in about.transforms)


def _encoder_settings(about: runs.Description) -> dict[str, Any]:
    if not about.encoder:
        return {"encoder": STATE, "cameras": None}
    view = {"blur": about.encoder.preprocessing.blur, "token_stride": about.encoder.token_stride}
    return {"encoder": about.encoder.name, "cameras": tuple(about.info.cameras), **view}
