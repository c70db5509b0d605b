"""This module holds the commands that begin with `robotstack data`."""

from dataclasses import dataclass
from json import dumps
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Any, Literal

import tyro

from robotstack.cli.parsing import command
from robotstack.cli.printing import print_table
from robotstack.core.errors import RobotstackError
from robotstack.core.robot import Quality

if TYPE_CHECKING:
    from robotstack.data.formats.mapping import DatasetMapping
    from robotstack.datatools.audit import Audit, EpisodeSummary


@dataclass(frozen=True)
class Flags:
    """How to read another tool's files. Each overrides the preset, and the mapping.toml among the files."""

    mapping: str | None = None
    """A TOML file of these settings, or a preset's name, such as aloha, agilex, robotwin or libero."""
    files: str | None = None
    """Which of the folder's files to read, as in '**/*.hdf5'."""
    episode_groups: str | None = None
    """The groups of an HDF5 file that hold an episode each, as in 'runs/take_*'."""
    episode_ends: tuple[str, ...] | None = None
    """The arrays that say where episodes end, if one table holds them all."""
    action: tuple[str, ...] | None = None
    """The arrays of the action, side by side. 'name[:7]' takes some columns."""
    qpos: tuple[str, ...] | None = None
    """The arrays of the joints, or `none`."""
    cameras: tuple[str, ...] | None = None
    """The arrays of frames, each as ARRAY or NAME=ARRAY, or `none`."""
    rate: float | None = None
    """Rows a second, where the files do not say. No row is added or dropped."""
    units: Literal["radians", "degrees", "normalised", "other"] | None = None
    """Of the joints. Degrees become radians, and LeRobot's -100 to 100 becomes 0 to 1; `other` stays."""
    gripper_range: tuple[float, float] | None = None
    """The readings that become a gripper's 0 and 1. By default 0 and 100 on an SO-101 and its like."""
    keep_units: tuple[str, ...] | None = None
    """With --units, the names or numbers of more columns to leave as they are, or `none`."""
    colours: Literal["rgb", "bgr"] | None = None
    """The order of the channels, as the arrays hold them or an ordinary viewer shows them."""
    orientation: Literal["upright", "upside-down", "mirrored", "rotated"] | None = None
    """How the frames are stored. `rotated` is by half a turn."""
    actions: Literal["absolute", "relative"] | None = None
    """Whether an action is a target for the joints, or a displacement."""
    action_offset: int | None = None
    """Take each row's action from so many rows later, for files that store only the joints."""
    trim: Annotated[bool, tyro.conf.FlagCreatePairsOff] = False
    """Cut arrays of unequal length to the shortest."""
    joint_names: tuple[str, ...] | None = None
    """A name for each column of the joints."""
    action_names: tuple[str, ...] | None = None
    """A name for each column of the action."""

    def for_source(self, source: Path) -> "DatasetMapping":
        from robotstack.data.source import given_mapping

        settings: dict[str, Any] = vars(self) | {"trim": self.trim or None}
        return given_mapping(source.expanduser(), settings.pop("mapping"), **settings)


MappingFlags = Annotated[Flags, tyro.conf.arg(name="")]
NO_FLAGS = Flags()


@command
def data_check_command(
    folder: Path, /, json: bool = False, frames: bool = True, reading: MappingFlags = NO_FLAGS
) -> None:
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


@command
def data_show_command(
    folder: Path,
    /,
    out: Path | None = None,
    episodes: tuple[str, ...] = (),
    view: str | None = None,
    reading: MappingFlags = NO_FLAGS,
) -> None:
    """Write one page with each episode's video, joints and timing, or show them in Rerun.

    Args:
        folder: A folder of episodes or a file of them, ours or another tool's.
        out: The page to write. By default, the folder's name with .html, beside it.
        episodes: Numbers from the files' names, or else positions, as in `0 4 7-9`. By default, all.
        view: Use Rerun: `window`, or an .rrd file to write.
    """
    from robotstack.datatools.show import show_in_rerun, show_page

    if view:
        show_in_rerun(folder, view, episodes, mapping=reading.for_source(folder))
    if out or not view:
        page = show_page(
            folder,
            out or f"{folder.expanduser().resolve()}.html",
            episodes,
            mapping=reading.for_source(folder),
        )
        print(f"Page: {page.resolve()}")


@command
def data_convert_command(
    source: Path,
    destination: Path,
    /,
    to: Literal["robotstack", "lerobot", "aloha"] = "robotstack",
    robot: str | None = None,
    protocol: str | None = None,
    camera: str | None = None,
    task: str | None = None,
    jpeg: bool = False,
    lossless: bool = False,
    keep_cameras: tuple[str, ...] | None = None,
    image_size: tuple[int, int] | None = None,
    resample: float | None = None,
    preview: Path | None = None,
    reading: MappingFlags = NO_FLAGS,
) -> None:
    """Convert a dataset. The source is never changed, and the same command continues where it stopped.

    Args:
        source: A folder of HDF5 files or of LeRobot, one HDF5 file, or a pickle of R3M or Hu.
        destination: A new or empty folder.
        to: The format to write.
        robot: The simulated task that it is of, so that its policies can be evaluated; or `unknown`.
        protocol: That task's. By default, its first.
        camera: A name for the source's only camera.
        task: The task in words, in place of any that the source has.
        jpeg: With --to aloha, store JPEG in place of raw frames.
        lossless: With --to robotstack, store PNG in place of JPEG.
        keep_cameras: Write only these cameras. NEW=OLD renames one.
        image_size: Resize every frame to this height and width.
        resample: Interpolate the rows to this rate in Hz, with the nearest frames.
        preview: Convert nothing: draw both colour orders in this .png file, and print the numbers' ranges.
    """
    from robotstack.datatools.conversion import convert
    from robotstack.datatools.preview import preview_source

    writing: dict[str, Any] = {"robot": robot, "protocol": protocol, "camera": camera, "task": task}
    writing |= {"jpeg": jpeg, "lossless": lossless}
    writing |= {"keep_cameras": keep_cameras, "image_size": image_size, "resample": resample}
    if preview:
        unused = writing | {"colours": reading.colours, "to": to != "robotstack"}
        if given := [f"--{name.replace('_', '-')}" for name, value in unused.items() if value]:
            raise RobotstackError(
                f"--preview converts nothing, and draws both colour orders. Leave out {', '.join(given)}."
            )
        print(*preview_source(source, preview, mapping=reading.for_source(source)), sep="\n")
        return
    done = convert(source, destination, to, **writing, mapping=reading.for_source(source))
    print(f"{destination} holds {done.episodes} episodes, from {done.source_format}.", *done.notes, sep="\n")


@command
def data_render_command(
    source: Path,
    destination: Path,
    /,
    cameras: tuple[str, ...] | None = None,
    image_size: tuple[int, int] | None = None,
    quality: Quality | None = None,
    shifts: tuple[str, ...] | None = None,
    distractors: str | None = None,
    frame_every: int | None = None,
    seed: int = 0,
    lossless: bool = False,
    workers: int | None = None,
) -> None:
    """Render simulated episodes again from their states, with the same actions. Other settings are kept.

    Args:
        source: A folder of simulated episodes, or a file of robomimic.
        destination: A new or empty folder.
        cameras: Any of the scene's.
        image_size: Height and width.
        quality: fast leaves out shadows, reflections and multisampling. draft also simplifies the meshes.
        shifts: Visual shifts, all together. `varied` gives each episode lights and a surface of its own.
        distractors: `generated` shapes, `ycb` to download the real meshes, or a folder that holds them.
        frame_every: Store frames on only every so many rows.
        seed: The number of the first episode's `varied` shift.
        lossless: Store frames as PNG, not JPEG.
        workers: Simulator processes. By default, one for each core.
    """
    from robotstack.datatools.rendering import render_again

    count = render_again(
        source,
        destination,
        cameras=cameras,
        image_size=image_size,
        quality=quality,
        shifts=shifts,
        distractors=distractors,
        frame_every=frame_every,
        seed=seed,
        lossless=lossless,
        workers=workers,
    )
    print(f"{destination} holds {count} episodes.")


@command
def data_trim_command(
    folder: Path,
    /,
    out: Path | None = None,
    tolerance: float = 0.02,
    keep_before: float = 0.2,
    keep_after: float = 0.5,
    lossless: Annotated[bool, tyro.conf.FlagCreatePairsOff] = False,
    reading: MappingFlags = NO_FLAGS,
) -> None:
    """Copy a dataset without the idle rows at the start and the end of each episode.

    Args:
        folder: A folder of episodes or a file of them, ours or another tool's. It is not changed.
        out: A new or empty folder. Without one, the cuts are only listed.
        tolerance: The robot is idle while it is this near its first or last pose, in radians or metres.
        keep_before: Seconds to keep before it starts to move.
        keep_after: Seconds to keep after it has stopped.
        lossless: Store another tool's frames as PNG, and not as JPEG. Our own are copied as they are.
    """
    from robotstack.datatools.trimming import trim_dataset

    if lossless and not out:
        raise RobotstackError("--lossless has an effect only with --out. Give both.")
    cuts = trim_dataset(
        folder,
        out,
        tolerance=tolerance,
        keep_before=keep_before,
        keep_after=keep_after,
        lossless=lossless,
        mapping=reading.for_source(folder),
    )
    changed = [cut for cut in cuts if cut.start_seconds or cut.end_seconds]
    if changed:
        rows = ([c.file, f"{c.start_seconds:.1f} s", f"{c.end_seconds:.1f} s", len(c.rows)] for c in changed)
        print_table([["EPISODE", "START", "END", "ROWS LEFT"], *rows])
    seconds = sum(cut.start_seconds + cut.end_seconds for cut in changed)
    summary = f"{seconds:.1f} idle seconds in {len(changed)} of {len(cuts)} episodes"
    print(
        f"{out} holds them all, less {summary}." if out else f"There are {summary}. Give --out to cut them."
    )


@command
def data_select_command(
    folder: Path,
    /,
    out: Path,
    keep: tuple[str, ...] = (),
    drop: tuple[str, ...] = (),
    drop_failed: bool = False,
) -> None:
    """Copy some of a folder's episodes into a new one, numbered from 0.

    Args:
        folder: The folder of episode_<n>.hdf5 files. It is not changed.
        out: A new or empty folder.
        keep: Numbers from the files' names, as in `0 4 7-9`. By default, all.
        drop: Numbers to leave out.
        drop_failed: Leave out those that are marked as failures.
    """
    from robotstack.datatools.selection import select_episodes

    print(
        f"{out} holds {select_episodes(folder, out, keep=keep, drop=drop, drop_failed=drop_failed)} episodes."
    )


@command
def data_merge_command(folders: tuple[Path, ...], /, out: Path) -> None:
    """Copy several datasets' episodes into a new folder. They must agree on cameras, joints and rate.

    Args:
        folders: Datasets, ours or other tools'. They are not changed.
        out: A new or empty folder.
    """
    from robotstack.datatools.selection import merge_datasets

    print(f"{out} holds {merge_datasets(folders, out)} episodes.")
