"""Settles one episode's mapping: what the user gave, else what the file states, else what its preset says."""

import json
import math
from contextlib import suppress
from dataclasses import dataclass, replace
from pathlib import Path

import numpy as np

from robotstack.core.errors import unknown_name
from robotstack.core.files import MAX_JSON_BYTES
from robotstack.data.episode import UnreadableEpisode
from robotstack.data.formats import guessing, presets, units
from robotstack.data.formats.columns import Table, is_table, select
from robotstack.data.formats.mapping import COLUMN_FIELDS, DatasetMapping
from robotstack.data.formats.presets import CUSTOM, PRESETS, Preset
from robotstack.data.formats.raw import RawEpisode, flattened
from robotstack.data.hdf5 import damage_reported

STAND_IN = DatasetMapping(colours="rgb", units="other", rate=30.0)
"""For looking at a source whose files and preset leave these open."""
_USUAL_RATES = np.array([5, 10, 15, 20, 25, 30, 50, 60, 100])


@dataclass(frozen=True)
class Resolved:
    source: Path
    preset: Preset
    given: DatasetMapping
    mapping: DatasetMapping
    inferred: DatasetMapping
    """What was worked out from the data. A dataset's first episode decides it for all."""
    assumed: tuple[str, ...]
    """The settings that only the preset vouches for."""
    unsettled: tuple[str, ...]
    """The settings that are only `STAND_IN`'s."""
    opencv: bool
    """Whether encoded frames have red and blue swapped, and raw ones do not."""


def with_sidecar(raw: RawEpisode, preset: Preset) -> RawEpisode:
    if not preset.sidecar:
        return raw
    path = raw.path.absolute().parent / preset.sidecar.format(raw.path.stem)
    if not path.is_file() or path.stat().st_size > MAX_JSON_BYTES:
        return raw
    with damage_reported(path):
        content = json.loads(path.read_text(encoding="utf-8-sig"))
    attributes = flattened(content) if isinstance(content, dict) else {"task": content}
    return replace(raw, attributes=attributes | raw.attributes, sidecar=path)


def resolve(raw: RawEpisode, given: DatasetMapping, first: Resolved | None, source: Path) -> Resolved:
    """`first` is what an earlier episode of the same source resolved to."""
    preset = _choose_preset(raw, given, source)
    stated = DatasetMapping(rate=_stated_rate(raw))
    known = preset.mapping | stated | given
    inferred = first.inferred if first and first.preset == preset else _infer(raw, known, stated | given)
    mapping = preset.mapping | inferred | stated | given
    unsettled = tuple(name for name in STAND_IN.settings() if getattr(mapping, name) is None)
    opencv = preset.opencv and not given.colours
    vouched = {*(inferred | stated | given).settings(), *preset.stated, *unsettled}
    assumed = tuple(name for name in preset.mapping.settings() if name not in vouched)
    return Resolved(source, preset, given, STAND_IN | mapping, inferred, assumed, unsettled, opencv)


def _choose_preset(raw: RawEpisode, given: DatasetMapping, source: Path) -> Preset:
    if given.preset and given.preset not in PRESETS:
        raise unknown_name("preset", given.preset, PRESETS)
    fitting = (preset for preset in PRESETS.values() if preset.fits(raw))
    preset = PRESETS[given.preset] if given.preset else next(fitting, CUSTOM)
    for name in (*COLUMN_FIELDS, "cameras", "episode_ends"):
        for entry in getattr(given, name) or ():
            if not raw.find(entry) and not select(raw, entry.rpartition("=")[2])[0]:
                raise UnreadableEpisode(
                    f"{raw.label} has no array {entry!r}, which the mapping gives for {name}. "
                    f"{guessing.contents(raw)}"
                )
    if not any(select(raw, key)[0] for key in (preset.mapping | given).action or ()):
        raise UnreadableEpisode(guessing.advice(raw, source, _stated_rate(raw) or _measured_rate(raw)))
    return preset


def _infer(raw: RawEpisode, mapping: DatasetMapping, settled: DatasetMapping) -> DatasetMapping:
    qpos = None
    if (
        settled.qpos is None
        and mapping.qpos != ()
        and not any(select(raw, key)[0] for key in mapping.qpos or ())
    ):
        named = [key for name in COLUMN_FIELDS for key in getattr(mapping, name) or ()]
        qpos = guessing.guess_qpos(raw, {key for pattern in named for key in select(raw, pattern)[0]}) or None
    actions = None
    if mapping.actions is None:
        try:
            action, joints = Table(raw, mapping.action or ()), Table(raw, qpos or mapping.qpos or ())
            rows = min((action.lengths | joints.lengths).values())
            actions = "absolute" if follows(action.read(0, rows), joints.read(0, rows)) else "relative"
        except ValueError:  # which reading the episode reports in full
            actions = None
    rate = None if settled.rate else _measured_rate(raw)
    unit = None
    if mapping.units is None:
        with suppress(ValueError):
            joints = Table(raw, qpos or mapping.qpos or ())
            unit = units.counted_in(joints.names() or (), joints.read(0, min(joints.lengths.values())))
    return DatasetMapping(qpos=qpos, actions=actions, rate=rate, units=unit)  # type: ignore[arg-type]


def follows(actions: np.ndarray, qpos: np.ndarray) -> bool:
    """Whether actions lie near the joints, as targets for them do. More of either may follow, as a base's."""
    width = min(actions.shape[1], qpos.shape[1])
    if not width or abs(actions.shape[1] - qpos.shape[1]) > 3:
        return False
    gaps, sizes = np.abs(actions[:, :width] - qpos[:, :width]).mean(0), np.abs(qpos[:, :width]).mean(0)
    return bool(gaps.sum() < 0.5 * sizes.sum() or np.mean(gaps < 0.2 * sizes) > 0.5)


def _stated_rate(raw: RawEpisode) -> float | None:
    candidates = [raw.value(presets.RATE_KEYS)]
    for keys in presets.PERIOD_KEYS:
        factors = [raw.value(key) for key in keys]
        if all(isinstance(factor, int | float) and factor > 0 for factor in factors):
            candidates.append(round(1 / math.prod(factors), 3))
    return next(
        (rate for rate in candidates if isinstance(rate, int | float) and 0.01 <= rate <= 10_000), None
    )


def _measured_rate(raw: RawEpisode) -> float | None:
    """From a column of times. They may be in s, ms, us or ns, and only one of these gives 2 to 500 Hz."""
    for key in raw.find(presets.TIME_KEYS):
        array = raw.arrays[key]
        if not is_table(array) or math.prod(array.shape[1:]) != 1 or len(array) < 3:
            continue
        try:
            period = np.median(np.diff(raw.detach(array)[:].ravel().astype(np.float64)))
        except ValueError:  # it was never filled
            continue
        for rate in (unit / period for unit in (1, 1e3, 1e6, 1e9) if period > 0):
            if 2 <= rate <= 500:
                usual = _USUAL_RATES[np.abs(_USUAL_RATES - rate).argmin()]
                return float(usual if abs(usual / rate - 1) < 0.05 else round(rate))
    return None
