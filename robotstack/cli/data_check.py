"""`robotstack data check`."""

from json import dumps
from pathlib import Path
from typing import TYPE_CHECKING

from robotstack.cli.parsing import command
from robotstack.core.errors import RobotstackError

if TYPE_CHECKING:
    from robotstack.datatools.audit import EpisodeSummary


@command
def main(folder: Path, /, json: bool = False, frames: bool = True) -> None:
    """Audit a folder of episodes, ours or ALOHA's. The status is 2 for errors, and 0 for warnings alone.

    Args:
        folder: The folder of episode_<n>.hdf5 files.
        json: Print each episode's figures, and the findings, as JSON.
        frames: Decode every frame, which takes most of the time.
    """
    from robotstack.core.config import to_plain
    from robotstack.datatools.audit import audit

    result = audit(folder, frames=frames)
    errors = result.errors
    if json:
        print(dumps(to_plain(result), indent=2))
    else:
        if result.episodes:
            _describe(result.episodes)
        for finding in result.findings:
            print(f"[{finding.severity}] {finding.message}")
        print(f"Errors: {len(errors)}. Warnings: {len(result.findings) - len(errors)}.")
    if errors:
        others = ", ".join(error.file for error in errors[1:])
        raise RobotstackError(errors[0].message + (f" Also unusable: {others}." if others else ""))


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
