"""Converts a dataset from any format that we read to any that we write, an episode at a time."""

import dataclasses
from collections.abc import Iterator, Sequence
from contextlib import ExitStack, closing
from dataclasses import dataclass
from pathlib import Path
from typing import Literal, Protocol, get_args

from robotstack.core.config import to_plain
from robotstack.core.errors import RobotstackError, require_extra, unknown_name
from robotstack.core.files import read_json, write_json
from robotstack.core.progress import notify, progress
from robotstack.core.robot import ImageSize
from robotstack.data.agreement import minority
from robotstack.data.dataset import BASE_NOTICE, drives_base
from robotstack.data.episode import UNKNOWN_ROBOT, Episode, UnreadableEpisode
from robotstack.data.formats.aloha_writer import AlohaWriter
from robotstack.data.formats.mapping import Colours, MappingLike, Units
from robotstack.data.source import Source, open_source
from robotstack.data.staging import SKIPPED_FILE, write_dataset
from robotstack.datatools.rendering import RenderConfig, rerendered
from robotstack.datatools.selection import NativeWriter
from robotstack.datatools.transforms import Transform
from robotstack.robots import load_triton_first
from robotstack.runtime.environments import EnvCache, EnvConfig
from robotstack.runtime.jobs import ReadSpec
from robotstack.runtime.pool import Pool

Format = Literal["robotstack", "lerobot", "aloha"]
_SKIPPED_VERSION = 1


class Writer(Protocol):
    def write(self, number: int, episode: Episode) -> None:
        """Passes over an episode that an earlier attempt wrote."""

    def losses(self, episode: Episode) -> Iterator[str]:
        """What the format cannot hold of it, in sentences."""

    def finish(self) -> None: ...


@dataclass(frozen=True)
class Conversion:
    source_format: str
    episodes: int
    notes: tuple[str, ...]
    """What was left out or assumed."""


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
) -> Conversion:
    """The arguments are those of `robotstack data convert`. A second call continues the first.

    If some episodes cannot be converted, the others are, and then an error names them.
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
    found = open_source(source, mapping, colours=colours, units=units, rate=rate, task=task)
    if found.given.keep_units is not None and found.given.units not in ("degrees", "normalised"):
        raise RobotstackError("--keep-units is for --units degrees or normalised. Add that, or leave it out.")
    found.first()
    found.require_settled("colours", "units", "gripper_range", *([] if known_robot else ["rate"]))
    with Pool(1) as pool:
        spec = pool.call(ReadSpec(EnvConfig.of(known_robot, protocol=protocol))) if known_robot else None
    names = (found.given.joint_names, found.given.action_names)
    kept = None if keep_cameras is None else tuple(keep_cameras)
    transform = Transform(spec, robot == UNKNOWN_ROBOT, camera, kept, image_size, resample, *names)
    job = _Job(found, transform, to, jpeg, lossless)

    # `answers` and `task` stand apart from the rest, as in the folders that earlier releases began.
    options = {
        "colours": found.given.colours,
        "units": found.given.units,
        "rate": found.given.rate,
        "robot": spec and to_plain(spec),
        "camera": camera,
    }
    others = to_plain(found.given) | to_plain(transform) | {"forget_robot": transform.forget_robot or None}
    others = {
        key: value for key, value in others.items() if value is not None and value != options.get(key, task)
    }
    identity = {"to": to, "answers": options, "task": task, "jpeg": jpeg, "lossless": lossless}
    folder = Path(out).expanduser()
    with closing(job.robots):
        write_dataset(folder, [found.path], identity | {"mapping": others or None}, job.fill)

    notes = (*found.remarks(), *job.notes)
    skipped = _read_skipped(folder)
    if skipped:
        notify("\n".join(notes))
        raise UnreadableEpisode(
            f"{folder} holds {found.count - len(skipped)} of the {found.count} episodes, ready for use. "
            f"Left out: {', '.join(skipped)}. {next(iter(skipped.values()))} {folder / SKIPPED_FILE} gives "
            "every reason."
        )
    return Conversion(found.format, found.count, notes)


def _read_skipped(folder: Path) -> dict[str, str]:
    """Why each episode was left out, by its name."""
    path = folder / SKIPPED_FILE
    return read_json(path, "skipped", _SKIPPED_VERSION)["episodes"] if path.exists() else {}


class _Job:
    def __init__(self, source: Source, transform: Transform, to: Format, jpeg: bool, lossless: bool) -> None:
        self._source, self._transform, self._to, self._jpeg, self._lossless = (
            source,
            transform,
            to,
            jpeg,
            lossless,
        )
        self._interventions = False  # whether any episode says who acted
        self.robots = EnvCache()
        self.notes: dict[str, None] = {}

    def fill(self, stage: Path) -> None:
        # A frame proves unreadable only as it is written. An earlier attempt's findings keep the numbering.
        skipped = _read_skipped(stage) | self._survey()
        writer, written = self._writer(stage), 0
        with progress("Converting", self._source.count) as advance:
            for index, entry in enumerate(self._source.entries):
                try:
                    if entry.name not in skipped:
                        self._write(writer, written, self._episode(index))
                        written += 1
                except UnreadableEpisode as error:
                    skipped[entry.name] = str(error)
                    if written or index + 1 < self._source.count:
                        write_json(stage / SKIPPED_FILE, "skipped", _SKIPPED_VERSION, {"episodes": skipped})
                advance()
        if not written:
            (stage / SKIPPED_FILE).unlink(missing_ok=True)
            raise UnreadableEpisode(next(iter(skipped.values())))
        if skipped:
            write_json(stage / SKIPPED_FILE, "skipped", _SKIPPED_VERSION, {"episodes": skipped})
        writer.finish()

    def _episode(self, index: int) -> Episode:
        return self._transform.apply(self._source.episode(index), "rate" not in self._source.unsettled)

    def _survey(self) -> dict[str, str]:
        """Opens every episode. Returns why each of those that are unreadable, or unlike most, is left out."""
        skipped, layouts, columns = {}, {}, set()
        for index, entry in enumerate(self._source.entries):
            try:
                episode = self._episode(index)
            except UnreadableEpisode as error:
                skipped[entry.name] = str(error)
                continue
            layouts[entry.name] = episode.signature
            columns.add(frozenset(episode.all_columns()))
            self._interventions |= episode.intervention is not None
            if drives_base(episode):
                self.notes[f"In some episodes {BASE_NOTICE}"] = None
        if self._source.resolved is None:
            self._source.require_mapping_used(self._source.first().rate_hz, "joint_names", "action_names")
        if self._to == "lerobot" and len(columns) > 1:  # it needs the same features in every episode
            every, some = frozenset.intersection(*columns), frozenset.union(*columns)
            every |= some & {"applied_action", "intervention"}
            self._transform = dataclasses.replace(self._transform, columns=every)
            if lost := ", ".join(sorted(some - every)):
                self.notes[f"Left out, as not every episode has them: {lost}."] = None
        reasons = minority(list(layouts.values()))
        return skipped | {
            name: reasons[position] for position, name in enumerate(layouts) if position in reasons
        }

    def _write(self, writer: Writer, number: int, episode: Episode) -> None:
        with ExitStack() as stack:
            if self._to != "robotstack" and len(episode.frame_rows) < len(episode):
                load_triton_first()
                episode = rerendered(episode, RenderConfig(frame_every=1), self.robots, stack)
                self.notes["Only some rows had frames, so all were rendered again."] = None
            if task := self._source.given.task:
                episode.info = dataclasses.replace(episode.info, task=task)
            writer.write(number, episode)
        self.notes.update(dict.fromkeys(writer.losses(episode)))

    def _writer(self, stage: Path) -> Writer:
        if self._to == "lerobot":
            from robotstack.data.formats.lerobot_writer import LeRobotWriter

            return LeRobotWriter(stage, interventions=self._interventions)
        return AlohaWriter(stage, self._jpeg) if self._to == "aloha" else NativeWriter(stage, self._lossless)
