"""`robotstack data check`."""

from json import dumps
from pathlib import Path
from typing import TYPE_CHECKING

from robotstack.cli.data_mapping import NO_FLAGS, MappingFlags
from robotstack.cli.parsing import command
from robotstack.core.errors import RobotstackError

if TYPE_CHECKING:
    from robotstack.datatools.audit import Audit, EpisodeSummary


@command
def main(folder: Path, /, json: bool = False, frames: bool = True, reading: MappingFlags = NO_FLAGS) -> None:
    """Audit a dataset, ours or another tool's. The status is 2 for errors, and 0 for warnings alone.

    Args:
        folder: A folder of episodes, or a file of them.
        json: Print each episode's figures, and the findings, as JSON.
        frames: Decode every frame, which takes most of the time, and look for cameras that have moved.
    """
    from robotstack.core.config import to_plain
    from robotstack.datatools.audit import audit

    result = audit(folder, frames=frames, mapping=reading.for_source(folder))
    errors = result.errors
    if json:
        print(dumps(to_plain(result), indent=2))
    else:
        if result.episodes:
            _describe(result.episodes)
        for note in result.notes:
            print(f"[note] {note}")
        for finding in (finding for finding in result.findings if finding.kind != "outlier"):
            # The list of a file's arrays follows once, in the error, and not for each of its episodes.
            print(f"[{finding.severity}] {finding.message.splitlines()[0].removesuffix(' It holds:')}")
        _rank(result)
        print(f"Errors: {len(errors)}. Warnings: {len(result.findings) - len(errors)}.")
    if errors:
        first, newline, rest = errors[0].message.partition("\n")
        if errors[1:] and not newline:
            first += f" Also unusable: {', '.join(error.file for error in errors[1:])}."
        raise RobotstackError(first + newline + rest)


def _rank(result: "Audit") -> None:
    from robotstack.datatools.ranking import OUTLIER_SPREADS, unusual

    if not (odd := unusual(result.ranking)):
        if result.ranking:
            print("No episode stands out from the rest.")
        return
    print("Least like the rest, which `data show` puts first:")
    for each in odd:
        severity = "warning" if each.spreads > OUTLIER_SPREADS else "note"
        print(f"[{severity}] {each.file}, by {each.spreads:.0f} spreads: {each.reason}.")


def _describe(episodes: "list[EpisodeSummary]") -> None:
    first, lengths = episodes[0], [episode.rows for episode in episodes]
    seconds = sum(episode.rows / episode.rate_hz for episode in episodes)
    cameras = ", ".join(f"{name} {height}x{width}" for name, (height, width) in first.cameras.items())
    rates = [episode.measured_rate_hz for episode in episodes if episode.measured_rate_hz]
    gap = max(episode.worst_gap or 0 for episode in episodes)
    timing = f"measured {min(rates):.1f} to {max(rates):.1f}, worst gap {gap * 1e3:.0f} ms" if rates else ""
    print(f"Episodes  {len(episodes)} readable, {min(lengths)} to {max(lengths)} rows each, {seconds:.1f} s")
    print(f"Joints    {first.joints}")
    print(f"Cameras   {cameras or 'none'}")
    print(f"Rate      {first.rate_hz:g} Hz, {timing or 'not measured'}")
