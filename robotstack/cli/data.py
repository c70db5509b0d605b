"""This module holds the commands that begin with `robotstack data`."""

import json
from dataclasses import dataclass
from pathlib import Path
from typing import Annotated, Any

import tyro

from robotstack.cli.parsing import CommandLine
from robotstack.cli.printing import print_report_path, print_table
from robotstack.core.config import to_plain
from robotstack.core.messages import RobotstackError
from robotstack.data.formats.mapping import DatasetMapping, MappingOptions, make_mapping
from robotstack.datatools.audit import Audit, EpisodeSummary, audit
from robotstack.datatools.camera_matching import match_camera
from robotstack.datatools.conversion import convert, preview_source
from robotstack.datatools.generation.generate import generate
from robotstack.datatools.labelling import label_episodes
from robotstack.datatools.ranking import OUTLIER_SPREADS, unusual
from robotstack.datatools.rendering import render_again
from robotstack.datatools.selection import merge_datasets, select_episodes
from robotstack.datatools.show import show_in_rerun, show_page
from robotstack.datatools.trimming import trim_dataset


@dataclass(frozen=True)
class MappingFlags(MappingOptions):
    """These flags say how to read another tool's files. Each overrides the preset, and any mapping.toml."""

    mapping: str | None = None
    """A TOML file of these settings, or a preset's name, such as aloha, agilex, robotwin or libero."""
    trim: Annotated[bool, tyro.conf.FlagCreatePairsOff] = False

    def merged(self) -> DatasetMapping:
        flags: dict[str, Any] = vars(self) | {"trim": self.trim or None}
        return make_mapping(flags.pop("mapping")) | make_mapping(flags)


@dataclass(frozen=True)
class JsonFlag:
    json: bool = False
    """Print each episode's figures, and the findings, as JSON."""


@dataclass(frozen=True)
class ViewFlag:
    view: str | None = None
    """Show the episodes in Rerun: `window`, or an .rrd file to write."""


@dataclass(frozen=True)
class PreviewFlag:
    preview: Path | None = None
    """Convert nothing: draw both colour orders in this .png file, and print the numbers' ranges."""


def data_check_command(line: CommandLine) -> None:
    given = line.parse(audit, positional=["folder", "others"], output=JsonFlag(), mapping=MappingFlags())
    result = audit(
        given["folder"], given["others"], frames=given["frames"], mapping=given["mapping"].merged()
    )
    if given["output"].json:
        print(json.dumps(to_plain(result), indent=2))
    else:
        _print_audit(result)
    if errors := result.errors:
        first, newline, rest = errors[0].message.partition("\n")
        if errors[1:] and not newline:
            first += f" Also unusable: {', '.join(error.file for error in errors[1:])}."
        raise RobotstackError(first + newline + rest)


def _print_audit(result: Audit) -> None:
    if result.episodes:
        _describe(result.episodes)
    for note in result.notes:
        print(f"[note] {note}")
    for finding in (finding for finding in result.findings if finding.kind != "outlier"):
        # The list of a file's arrays follows once, in the error, and not for each of its episodes.
        print(f"[{finding.severity}] {finding.message.splitlines()[0].removesuffix(' It holds:')}")
    if outliers := unusual(result.ranking):
        print("Least like the rest, which `data show` puts first:")
    elif result.ranking:
        print("No episode stands out from the rest.")
    for outlier in outliers:
        severity = "warning" if outlier.spreads > OUTLIER_SPREADS else "note"
        print(f"[{severity}] {outlier.file}, with a z-score of {outlier.spreads:.0f}: {outlier.reason}.")
    print(f"Errors: {len(result.errors)}. Warnings: {len(result.findings) - len(result.errors)}.")


def _describe(episodes: list[EpisodeSummary]) -> None:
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


def data_show_command(line: CommandLine) -> None:
    given = line.parse(show_page, positional=["folder"], rerun=ViewFlag(), mapping=MappingFlags())
    view, mapping = given.pop("rerun").view, given.pop("mapping").merged()
    if view:
        show_in_rerun(given["folder"], view, given["episodes"], mapping=mapping)
    if given["out"] or not view:
        print(f"Page: {show_page(**given, mapping=mapping).resolve()}")


def data_convert_command(line: CommandLine) -> None:
    given = line.parse(
        convert,
        positional=["source", "out"],
        omit=["colours", "units", "rate"],  # which are among the mapping's flags
        looking=PreviewFlag(),
        mapping=MappingFlags(),
    )
    source, out, flags = given.pop("source"), given.pop("out"), given.pop("mapping")
    if preview := given.pop("looking").preview:
        unused = given | {"colours": flags.colours, "to": given["to"] != "robotstack"}
        if names := [f"--{name.replace('_', '-')}" for name, value in unused.items() if value]:
            raise RobotstackError(
                f"--preview converts nothing, and draws both colour orders. Leave out {', '.join(names)}."
            )
        print(*preview_source(source, preview, flags.merged()), sep="\n")
    else:
        done = convert(source, out, **given, mapping=flags.merged())
        print(f"{out} holds {done.episodes} episodes, from {done.source_format}.", *done.notes, sep="\n")


def data_render_command(line: CommandLine) -> None:
    given = line.parse(render_again, positional=["source", "out"])
    print(f"{given['out']} holds {render_again(**given)} episodes.")


def data_generate_command(line: CommandLine) -> None:
    print(generation := line.call(generate, positional=["source"]))
    print_report_path(generation.folder)


def data_match_camera_command(line: CommandLine) -> None:
    given = line.parse(match_camera, positional=["source"], mapping=MappingFlags())
    print(match := match_camera(**given | {"mapping": given["mapping"].merged()}))
    print(f"Check the overlay: {match.page.resolve()}")


def data_trim_command(line: CommandLine) -> None:
    given = line.parse(trim_dataset, positional=["folder"], mapping=MappingFlags())
    out, mapping = given["out"], given.pop("mapping").merged()
    if given["lossless"] and not out:
        raise RobotstackError("--lossless has an effect only with --out. Give both.")
    cuts = trim_dataset(**given, mapping=mapping)
    if changed := [cut for cut in cuts if cut.start_seconds or cut.end_seconds]:
        rows = ([c.file, f"{c.start_seconds:.1f} s", f"{c.end_seconds:.1f} s", len(c.rows)] for c in changed)
        print_table([["EPISODE", "START", "END", "ROWS LEFT"], *rows])
    seconds = sum(cut.start_seconds + cut.end_seconds for cut in changed)
    idle = f"{seconds:.1f} idle seconds in {len(changed)} of {len(cuts)} episodes"
    print(f"{out} holds them all, less {idle}." if out else f"There are {idle}. Give --out to cut them.")


def data_select_command(line: CommandLine) -> None:
    given = line.parse(select_episodes, positional=["folder"], mapping=MappingFlags())
    mapping = given.pop("mapping").merged()
    print(f"{given['out']} holds {select_episodes(**given, mapping=mapping)} episodes.")


def data_label_command(line: CommandLine) -> None:
    counts = line.call(label_episodes, positional=["folder"])
    rows = ([count, len(own), repr(own[0]) if own else "(no sentence)"] for own, count in counts.items())
    print_table([["EPISODES", "WORDINGS", "TASK"], *rows])


def data_merge_command(line: CommandLine) -> None:
    given = line.parse(merge_datasets, positional=["folders"])
    print(f"{given['out']} holds {merge_datasets(**given)} episodes.")
