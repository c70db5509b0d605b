"""This module trains a run again from its recipe, and with it any run that it came from and that is gone."""

from collections.abc import Sequence
from contextlib import suppress
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

from robotstack.core.config import from_plain, with_defaults
from robotstack.core.files import versions
from robotstack.core.messages import RobotstackError, notify, only_progress
from robotstack.policies import runs
from robotstack.runtime.pool import core_count
from robotstack.training.config import EpisodeChoice
from robotstack.training.recipes import find_method, make_config, train
from robotstack.training.run_recipe import HARDEN, RECIPE_FILE, Origin, Record, recipe_of, split_recipe


@dataclass(frozen=True)
class Repetition:
    run: Path
    equal: bool
    """Whether its weights are the original's, bit for bit."""
    verdict: str


@dataclass(frozen=True)
class _Stage:
    method: str
    settings: dict[str, Any]
    record: Record


def repeat(run: Path, out: Path, data: tuple[Path, ...] = (), device: str = "auto") -> Repetition:
    """Train a run again from its recipe.toml, and say whether the weights come out the same.

    If the run that it started from, or hardened, is not there, that is trained first, beside the new one.

    Args:
        run: The run. It is never changed.
        out: The new run's folder. The same command continues it.
        data: The folders of episodes, in the recipe's order: all of them, or those that have moved.
        device: auto (a GPU where there is one), cpu, cuda or cuda:N.
    """
    original, out = runs.find_checkpoint(run), Path(out).expanduser()
    if out.resolve().is_relative_to(original.run.resolve()):
        raise RobotstackError(f"{out} is, or lies in, the run, which never changes. Choose another --out.")
    stages = _stages(original.run)
    places = _data_places(stages, [data] if isinstance(data, str | Path) else data, original.run)
    stages = [_on_data(stage, places) for stage in stages]
    start = Path(origin.run) if (origin := stages[0].record.origin) else None
    for number, (stage, later) in enumerate(zip(stages, [*stages[1:], None], strict=True), 1):
        folder = out.resolve().with_name(f"{out.resolve().name}_stage_{number}") if later else out
        if later:
            notify(f"Stage {number} of {len(stages)}: a run that it came from, into {folder}.")
        _train(stage, start, folder, device, later.record.origin if later else None)
        start = folder
    return _compared(original, out, stages[-1].record)


def _stages(run: Path) -> list[_Stage]:
    """Return the trainings to do, the earliest first."""
    stages: list[_Stage] = []
    recipe, source = recipe_of(run), run / RECIPE_FILE
    if recipe is None:
        raise RobotstackError(
            f"{run} has no {RECIPE_FILE}: it was imported, copied out of its run, or hardened by an earlier "
            "release. Give a run that `robotstack train` or `robotstack harden` wrote."
        )
    while True:
        settings, record = split_recipe(recipe, source)
        stages.insert(0, _Stage(str(settings.pop("method", "")), settings, record or Record()))
        if not (origin := stages[0].record.origin) or _is_there(origin):
            return stages
        if (recipe := origin.recipe) is None:
            raise RobotstackError(
                f"{run} came from step {origin.step} of {origin.run}, which is not there, and has no recipe. "
                f"Put that run there, or correct the origin's `run` in {source}."
            )


def _is_there(origin: Origin) -> bool:
    with suppress(RobotstackError):
        return runs.find_checkpoint(f"{origin.run}@{origin.step}").fingerprint() == origin.fingerprint
    return False


def _data_places(stages: Sequence[_Stage], given: Sequence[str | Path], run: Path) -> dict[Path, Path]:
    """Return where each folder that the recipes name is now."""
    listed = (from_plain(list[Path], stage.settings.get("data", []), run / RECIPE_FILE) for stage in stages)
    named = list(dict.fromkeys(folder for own in listed for folder in own))
    if given and not named:
        raise RobotstackError(f"{run} learned from no demonstrations. Leave out --data.")
    moved = named if len(given) == len(named) else [folder for folder in named if not folder.exists()]
    if len(given) != len(moved):
        problem = f"learned from {', '.join(map(str, moved or named))}" + ", which is not there" * bool(moved)
        raise RobotstackError(f"{run} {problem}. Give --data one folder for each, in that order.")
    return {folder: folder for folder in named} | dict(zip(moved, map(Path, given), strict=True))


def _on_data(stage: _Stage, places: dict[Path, Path]) -> _Stage:
    """Refuse other episodes than the run's. A folder to which more have been added since will do."""
    from robotstack.training.demonstrations import data_identity, open_demonstrations  # these load torch

    if not (folders := [places[Path(folder)] for folder in stage.settings.get("data", ())]):
        return stage
    settings: dict[str, Any] = stage.settings | {"data": folders}
    wanted = stage.record.data
    choice = EpisodeChoice().or_those_of(settings).accepted()
    with only_progress():
        found = open_demonstrations(folders, settings.get("demos"), choice, ())
        if wanted and len(found) > wanted.get("episodes", len(found)):
            settings["demos"] = wanted["episodes"]
            found = open_demonstrations(folders, settings["demos"], choice, ())
    if wanted and data_identity(found) != wanted:
        raise RobotstackError(
            f"The episodes of {', '.join(map(str, folders))} are not the {wanted.get('episodes')} that the "
            "run learned from. Give those with --data. To learn from others, give `train --config` the "
            f"{RECIPE_FILE} of a plain run."
        )
    return replace(stage, settings=settings)


def _train(stage: _Stage, start: Path | None, out: Path, device: str, needed: Origin | None) -> None:
    """`start` is the run that it comes from, and `needed` the checkpoint that the next stage takes."""
    from robotstack.encoders.cpu_kernels import cpu_threads
    from robotstack.training.hardening.harden import harden

    settings, record = stage.settings | {"device": device}, stage.record
    source = record.origin and f"{start}@{record.origin.step}"
    with cpu_threads(min(record.threads or core_count(), core_count())):
        if stage.method == HARDEN:
            harden(source or "", settings.pop("data", None), out, **settings)
            return
        kind = type(next(iter(find_method(stage.method).presets.values())))
        settings |= {"out": out} | ({"init_from": source} if source else {})
        config = make_config(stage.method, **with_defaults(kind, settings))
        if needed and 0 < needed.step < config.steps:
            config = replace(config, keep_every=needed.step)
        reached = max(runs.checkpoint_steps(out), default=0)
        for steps in [stop for stop in record.stops if reached < stop < config.steps] + [config.steps]:
            train(replace(config, steps=steps))


def _compared(original: runs.Checkpoint, out: Path, record: Record) -> Repetition:
    step = original.description.progress.step
    if step in runs.checkpoint_steps(out) and _is_there(Origin(str(out), step, original.fingerprint())):
        return Repetition(out, True, f"Its weights equal those of {original.run}, bit for bit.")
    if original.label == "intermediate":
        return Repetition(
            out, False, f"{original.run} stopped at step {step}, so the weights are not compared."
        )
    here = versions(*record.versions)
    causes = [
        f"{name} {here.get(name)} for {own}" for name, own in record.versions.items() if here.get(name) != own
    ]
    if (record.threads or 0) > core_count():
        causes.append(f"{core_count()} threads for {record.threads}")
    reason = f"This machine has {', '.join(causes)}. " if causes else ""
    return Repetition(
        out,
        False,
        f"Its weights differ from those of {original.run}. {reason}A GPU, another model of CPU or another "
        "release of robotstack rounds differently, and training magnifies that, so compare the two runs with "
        "`robotstack eval`.",
    )
