"""This module runs a probe, and stores what it found."""

import pkgutil
from pathlib import Path

from robotstack.core.config import to_plain
from robotstack.core.files import claim_output, write_bytes, write_json
from robotstack.probes.config import NotApplicable, ProbeConfig, ProbeResult

FORMAT_VERSION = 1
PROBE_FILE, PICTURE_FILE = "probe.json", "picture.png"


def probe(config: ProbeConfig, out: str | Path | None = None) -> ProbeResult:
    """Run the probe that the config describes. With `out`, the result is also written to that folder."""
    config.require_data()
    if not out:
        return _measure(config)
    folder = Path(out).expanduser()
    identity = {"function": config.function, "settings": to_plain(config) | {"device": None}}
    with claim_output(folder, PROBE_FILE, "probe", FORMAT_VERSION, identity):
        result = _measure(config)
        content = {"values": result.values, "not_applicable": result.not_applicable}
        write_json(folder / PROBE_FILE, "probe", FORMAT_VERSION, identity | content)
        if result.picture:
            write_bytes(folder / PICTURE_FILE, result.picture)
    return result


def _measure(config: ProbeConfig) -> ProbeResult:
    from robotstack.probes.features import FeatureExtractor

    function = pkgutil.resolve_name(f"robotstack.probes.{config.function}")
    try:
        return function(config, FeatureExtractor.of(config))
    except NotApplicable as reason:
        return ProbeResult(not_applicable=str(reason))
