"""This module converts a dataset from any format that we read to any that we write, an episode at a time."""

from collections.abc import Sequence
from contextlib import ExitStack, closing
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Any, Literal, get_args

import numpy as np

from robotstack.core.config import to_plain
from robotstack.core.files import read_json, write_bytes, write_json
from robotstack.core.messages import RobotstackError, notify, progress, require_extra, unknown_name
from robotstack.core.robot import ImageSize
from robotstack.data.agreement import minority
from robotstack.data.dataset import BASE_NOTICE, drives_base
from robotstack.data.episode import UNKNOWN_ROBOT, Episode
from robotstack.data.formats.mapping import Colours, MappingLike, Units
from robotstack.data.formats.raw import UnreadableEpisode
from robotstack.data.images import encode_png
from robotstack.data.source import SKIPPED_FILE, Source, open_source
from robotstack.datatools.editing import Edit
from robotstack.datatools.writers.aloha import AlohaWriter
from robotstack.datatools.writers.native import NativeWriter
from robotstack.datatools.writers.staging import write_dataset
from robotstack.robots import load_triton_first
from robotstack.runtime.environments import EnvCache, EnvConfig
from robotstack.runtime.pool import Pool, ReadSpec
from robotstack.runtime.rerendering import RenderConfig, has_states, rerendered

Format = Literal["robotstack", "lerobot", "aloha"]
_SKIPPED_VERSION = 1


@dataclass(frozen=True)
class Conversion:
    source_format: str
    episodes: int
    notes: tuple[str, ...]
    """Sentences on what was left out or assumed."""


def convert(
    source: str | Path,
    out: str | Path,
    to: Format = "robotstack",
    *,
    colours: Colours | None = None,
    units: Units | None = None,
    rate: float | None = None,
    robot: str | None = None,
    protocol: str | None = None,
    camera: str | None = None,
    task: str | None = None,
    jpeg: bool = False,
    lossless: bool = False,
    mapping: MappingLike = None,
    keep_cameras: Sequence[str] | None = None,
    image_size: ImageSize | None = None,
    resample: float | None = None,
    keep_joints: Sequence[str] | None = None,
    keep_actions: Sequence[str] | None = None,
) -> Conversion:
    """Convert a dataset. The source is never changed, and a second call continues where the first stopped.

    If some episodes cannot be converted, the others are, and then an error names them.

    Args:
        source: A folder of HDF5 files or of LeRobot, one HDF5 file, a Zarr store, or a pickle of R3M or Hu.
        out: A new or empty folder.
        to: The format to write.
        robot: The simulated task that it is of, so that its policies can be evaluated; or `unknown`.
        protocol: That task's protocol. By default, its first.
        camera: A name for the source's only camera.
        task: The task in words, in place of any that the source has.
        jpeg: With --to aloha, store JPEG in place of raw frames.
        lossless: With --to robotstack, store PNG in place of JPEG.
        keep_cameras: Write only these cameras. NEW=OLD renames one.
        image_size: Resize every frame to this height and width.
        resample: Interpolate the rows to this rate in Hz, with the nearest frames.
        keep_joints: Write only these joints, in this order. NEW=OLD renames one.
        keep_actions: Write only these actions, in this order. NEW=OLD renames one.
    """
    if to not in get_args(Format):
        raise unknown_name("format", to, get_args(Format))
    known_robot = robot if robot != UNKNOWN_ROBOT else None
    if (jpeg and to != "aloha") or (lossless and to != "robotstack") or (protocol and not known_robot):
        raise RobotstackError(
            "--jpeg is for --to aloha, --lossless for --to robotstack, and --protocol for --robot."
        )
    if to == "lerobot":
        require_extra("pyarrow", "lerobot")
        if resample and resample % 1:
            raise RobotstackError(
                f"LeRobot's rate is a whole number. Give one to --resample, not {resample:g}."
            )
    found = open_source(source, mapping, colours=colours, units=units, rate=rate, task=task)
    if found.given.keep_units is not None and found.given.units in (None, "other"):
        raise RobotstackError(
            "--keep-units is for --units radians, degrees or normalised. Add that, or leave it out."
        )
    found.first()
    found.require_settled("colours", "units", "gripper_range", *([] if known_robot else ["rate"]))
    with Pool(1) as pool:
        spec = pool.call(ReadSpec(EnvConfig.of(known_robot, protocol=protocol))) if known_robot else None
    names = (found.given.joint_names, found.given.action_names)
    kept = [None if own is None else tuple(own) for own in (keep_cameras, keep_joints, keep_actions)]
    edit = Edit(spec, robot == UNKNOWN_ROBOT, camera, kept[0], image_size, resample, *names)
    edit = replace(edit, keep_joints=kept[1], keep_actions=kept[2], action_offset=found.given.action_offset)

    # `origin.json` keeps these five settings, and the task, apart from the rest.
    rest = to_plain(found.given) | to_plain(edit) | {"forget_robot": edit.forget_robot or None}
    answers = {key: rest.pop(key) for key in ("colours", "units", "rate", "robot", "camera")}
    rest = {key: value for key, value in rest.items() if value not in (None, task) and key != "read_from"}
    settings = {"to": to, "answers": answers, "task": task, "jpeg": jpeg, "lossless": lossless}
    folder, count = Path(out).expanduser(), len(found.openers)
    with closing(EnvCache()) as robots:
        job = _Job(found, edit, robots, to, jpeg, lossless)
        write_dataset(folder, [found.path], settings | {"mapping": rest or None}, job.fill)

    notes = (*found.remarks(), *job.notes)
    if skipped := _read_skipped(folder):
        notify("\n".join(notes))
        raise UnreadableEpisode(
            f"{folder} holds {count - len(skipped)} of the {count} episodes, ready for use. "
            f"Left out: {', '.join(skipped)}. {next(iter(skipped.values()))} {folder / SKIPPED_FILE} gives "
            "every reason."
        )
    return Conversion(found.format, count, notes)


def _read_skipped(folder: Path) -> dict[str, str]:
    """Return why each episode was left out, by its name."""
    path = folder / SKIPPED_FILE
    return read_json(path, "skipped", _SKIPPED_VERSION)["episodes"] if path.exists() else {}


@dataclass
class _Job:
    source: Source
    edit: Edit
    robots: EnvCache
    to: Format
    jpeg: bool
    lossless: bool
    notes: dict[str, None] = field(default_factory=dict)

    def fill(self, stage: Path) -> None:
        left_out, columns = self._survey()
        # A frame proves unreadable only as it is written. An earlier attempt's findings keep the numbering.
        skipped = _read_skipped(stage) | left_out
        writer, written = self._writer(stage, columns), 0
        with progress("Converting", len(self.source.openers)) as advance:
            for name in self.source.openers:
                try:
                    if name not in skipped:
                        self._write(writer, written, self.source.openers[name]())
                        written += 1
                except UnreadableEpisode as error:
                    skipped[name] = str(error)
                    write_json(stage / SKIPPED_FILE, "skipped", _SKIPPED_VERSION, {"episodes": skipped})
                advance()
        if not written:
            (stage / SKIPPED_FILE).unlink(missing_ok=True)
            raise UnreadableEpisode(next(iter(skipped.values())))
        if skipped:
            write_json(stage / SKIPPED_FILE, "skipped", _SKIPPED_VERSION, {"episodes": skipped})
        if self.to == "lerobot":
            writer.finish()

    def _edited(self, episode: Episode) -> Episode:
        return self.edit.apply(episode, self.source.rate_is_known)

    def _lacks_frames(self, episode: Episode) -> bool:
        return self.to != "robotstack" and len(episode.frame_rows) < len(episode)

    def _survey(self) -> tuple[dict[str, str], set[frozenset[str]]]:
        """Return why each episode that is unreadable or unlike most is left out, and the sets of columns."""
        skipped, signatures, columns = {}, {}, set()
        for name in self.source.openers:
            try:
                episode = self._edited(original := self.source.openers[name]())
                if self._lacks_frames(episode) and not has_states(original):
                    raise UnreadableEpisode(_needs_frames(original, self.to))
            except UnreadableEpisode as error:
                skipped[name] = str(error)
                continue
            # No printed command could repeat the edit.
            signatures[name] = (
                episode.signature if episode is original else replace(episode.signature, source=None)
            )
            columns.add(frozenset(episode.all_columns()))
            if drives_base(episode):
                self.notes[f"In some episodes {BASE_NOTICE}"] = None
        self.source.require_mapping_used("joint_names", "action_names", "action_offset")
        self.source.require_settled()
        names, reasons = list(signatures), minority(list(signatures.values()))
        return skipped | {names[position]: reason for position, reason in reasons.items()}, columns

    def _writer(self, stage: Path, columns: set[frozenset[str]]) -> Any:
        if self.to != "lerobot":
            return AlohaWriter(stage, self.jpeg) if self.to == "aloha" else NativeWriter(stage, self.lossless)
        from robotstack.datatools.writers.lerobot import LeRobotWriter  # which needs pyarrow

        return LeRobotWriter(stage, columns)

    def _write(self, writer: Any, number: int, original: Episode) -> None:
        with ExitStack() as stack:
            if self._lacks_frames(episode := self._edited(original)):
                load_triton_first()
                episode = self._edited(rerendered(original, RenderConfig(frame_every=1), self.robots, stack))
                self.notes["Only some rows had frames, so all were rendered again."] = None
            if task := self.source.given.task:
                episode.info = replace(episode.info, task=task)
            writer.write(number, episode)
        self.notes.update(dict.fromkeys(writer.losses(episode)))


def _needs_frames(episode: Episode, to: Format) -> str:
    """A frame that was held for the rows after it would show a policy the past."""
    rows = episode.frame_rows
    problem = f"{episode.path} has frames on {len(rows)} of its {len(episode)} rows, and an export needs all."
    period = int(rows[1]) if len(rows) > 1 else len(episode)
    if episode.absolute_actions and np.array_equal(rows, np.arange(0, len(episode), period)):
        rates = (episode.rate_hz / (period * times) for times in range(1, 1 + int(episode.rate_hz)))
        if rate := next((rate for rate in rates if to != "lerobot" or rate % 1 == 0), None):
            return f"{problem} Give --resample {rate:.10g}, which takes only rows that have frames."
    return f"{problem} Record with a frame on every row, without --frame-every."


def preview_source(source: str | Path, picture: str | Path, mapping: MappingLike = None) -> list[str]:
    """Draw each camera as RGB on the left and as BGR on the right, and return lines on the numbers."""
    found, target = open_source(source, mapping, colours="rgb"), Path(picture).expanduser()
    if target.suffix.lower() != ".png" or target.resolve().is_relative_to(found.path.resolve()):
        raise RobotstackError(f"--preview is {picture}. Give a .png file outside the source.")
    episode = found.first()
    rate = f"{episode.rate_hz:g} Hz" if found.rate_is_known else "an unknown rate"
    lines = [f"{found.format}, {len(found.openers)} episodes. The first has {len(episode)} rows at {rate}."]
    names = [f"joint {name}" for name in episode.joint_names] + [f"action {n}" for n in episode.action_names]
    for name, values in zip(names, np.hstack([episode.qpos, episode.action]).T, strict=True):
        lines.append(f"{name}: {values.min():.3g} to {values.max():.3g}")
    if episode.cameras:
        frames = [episode.image(name, int(episode.frame_rows[0])) for name in episode.cameras]
        width = max(frame.shape[1] for frame in frames)
        column = np.vstack([np.pad(frame, ((0, 0), (0, width - frame.shape[1]), (0, 0))) for frame in frames])
        write_bytes(target, encode_png(np.hstack([column, column[..., ::-1]])))
        lines.append(f"{target}: if the left half has true colours, give --colours rgb; if the right, bgr.")
    return [*lines, *found.remarks()]
