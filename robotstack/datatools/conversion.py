"""Converts a dataset from any format that we read to any that we write, an episode at a time."""

import dataclasses
from collections.abc import Iterator
from contextlib import ExitStack, closing
from dataclasses import dataclass
from pathlib import Path
from typing import Literal, Protocol, get_args

import numpy as np

from robotstack.core.config import to_plain
from robotstack.core.errors import RobotstackError, require_extra, unknown_name
from robotstack.core.files import write_bytes
from robotstack.core.progress import progress
from robotstack.data.dataset import episode_path, require_alike
from robotstack.data.episode import Episode
from robotstack.data.formats.aloha_writer import AlohaWriter
from robotstack.data.formats.answers import Answers, Colours, Units
from robotstack.data.formats.foreign import TASK_NOTE, ForeignEpisode, Source, described
from robotstack.data.formats.recognition import open_source
from robotstack.data.images import encode_png
from robotstack.data.native import NativeEpisode
from robotstack.data.staging import write_dataset
from robotstack.data.writer import EpisodeWriter
from robotstack.datatools.rendering import RenderConfig, rerendered
from robotstack.datatools.selection import copy_file
from robotstack.runtime.jobs import ReadSpec
from robotstack.runtime.pool import Pool
from robotstack.runtime.scenes import Robots, Scene

Format = Literal["robotstack", "lerobot", "aloha"]


class Writer(Protocol):
    def write(self, number: int, episode: Episode) -> None:
        """Passes over an episode that an earlier attempt wrote."""

    def losses(self, episode: Episode) -> Iterator[str]:
        """What the format cannot hold of it, in sentences."""

    def finish(self) -> None: ...


@dataclass(frozen=True)
class _NativeWriter:
    folder: Path
    lossless: bool
    task: str | None

    def write(self, number: int, episode: Episode) -> None:
        if (path := episode_path(self.folder, number)).exists():
            return
        if isinstance(episode, NativeEpisode):
            copy_file(episode, path)
            return
        info = described(episode)
        assert info.spec
        with EpisodeWriter(path, info.spec, lossless=self.lossless) as writer:
            writer.add_episode(episode)
            writer.save(
                dataclasses.replace(info, notes=info.notes | ({TASK_NOTE: self.task} if self.task else {}))
            )

    def losses(self, episode: Episode) -> Iterator[str]:
        if isinstance(episode, NativeEpisode):
            yield "robotstack's own episodes are copied as they are."
        elif episode.cameras and not self.lossless:
            yield "Frames become JPEG. --lossless keeps them exactly."

    def finish(self) -> None:
        """Our folders have no index."""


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
) -> Conversion:
    """The arguments are those of `robotstack data convert`. A second call continues the first."""
    if to not in get_args(Format):
        raise unknown_name("format", to, get_args(Format))
    if (jpeg and to != "aloha") or (lossless and to != "robotstack") or (protocol and not robot):
        raise RobotstackError(
            "--jpeg is for --to aloha, --lossless for --to robotstack, and --protocol for --robot."
        )
    if to == "lerobot":
        require_extra("pyarrow", "lerobot")
    path = Path(source).expanduser()
    found = open_source(path)
    with Pool(1) as pool:
        spec = pool.call(ReadSpec(Scene.of(robot, protocol=protocol))) if robot else None
    answers = Answers(colours, units, rate, spec, camera)
    answers.require_complete(found, path)
    first, notes = _episode(found, 0, answers), dict.fromkeys(found.notes)
    robots = Robots()

    def with_every_frame(episode: Episode, stack: ExitStack) -> Episode:
        if to == "robotstack" or len(episode.frame_rows) == len(episode):
            return episode
        return rerendered(episode, RenderConfig(frame_every=1), robots, stack)

    def fill(stage: Path) -> None:
        writer = _writer(to, stage, task, jpeg, lossless)
        with progress("Converting", found.count) as advance:
            for index in range(found.count):
                require_alike(episode := _episode(found, index, answers), first)
                with ExitStack() as stack:
                    writer.write(index, whole := with_every_frame(episode, stack))
                if whole is not episode:
                    notes["Only some rows had frames, so all were rendered again."] = None
                notes.update(dict.fromkeys(writer.losses(whole)))
                advance()
        writer.finish()

    settings = {"to": to, "answers": to_plain(answers), "task": task, "jpeg": jpeg, "lossless": lossless}
    with closing(robots):
        with ExitStack() as stack:  # a rig's episode is refused before anything is written
            with_every_frame(first, stack)
        write_dataset(Path(out).expanduser(), [path], settings, fill)
    return Conversion(found.format, found.count, tuple(notes))


def _writer(to: Format, stage: Path, task: str | None, jpeg: bool, lossless: bool) -> Writer:
    if to == "lerobot":
        from robotstack.data.formats.lerobot_writer import LeRobotWriter

        return LeRobotWriter(stage, task)
    return AlohaWriter(stage, jpeg) if to == "aloha" else _NativeWriter(stage, lossless, task)


def _episode(source: Source, index: int, answers: Answers) -> Episode:
    episode = source.episode(index)
    if answers == Answers():
        return episode
    if not isinstance(episode, ForeignEpisode):
        raise RobotstackError(
            f"{source.format}'s files settle their colours, units, rate and cameras. Leave those options out."
        )
    return answers.apply(episode, rate_is_known="rate" not in source.unsettled)


def preview_source(source: str | Path, picture: str | Path) -> list[str]:
    """Draws each camera as RGB on the left and as BGR on the right. Returns lines on the numbers."""
    path, target = Path(source).expanduser(), Path(picture).expanduser()
    if target.suffix.lower() != ".png" or target.resolve().is_relative_to(path.resolve()):
        raise RobotstackError(f"--preview is {picture}. Give a .png file outside the source.")
    found = open_source(path)
    episode = found.episode(0)
    rate = "an unknown rate" if "rate" in found.unsettled else f"{episode.rate_hz:g} Hz"
    lines = [f"{found.format}, {found.count} episodes. The first has {len(episode)} rows at {rate}."]
    for kind, names, values in (
        ("joint", episode.joint_names, episode.qpos),
        ("action", episode.action_names, episode.action),
    ):
        lines += [
            f"{kind} {name}: {own.min():.3g} to {own.max():.3g}"
            for name, own in zip(names, values.T, strict=True)
        ]
    if episode.cameras:
        frames = [episode.image(name, int(episode.frame_rows[0])) for name in episode.cameras]
        width = max(frame.shape[1] for frame in frames)
        column = np.vstack([np.pad(frame, ((0, 0), (0, width - frame.shape[1]), (0, 0))) for frame in frames])
        write_bytes(target, encode_png(np.hstack([column, column[..., ::-1]])))
        lines.append(
            f"{target}: if the left half has the true colours, give --colours rgb; if the right, bgr."
        )
    return lines
