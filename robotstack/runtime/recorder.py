"""Writes an episode as it happens. For a real-time robot, that is done in a process of its own."""

import dataclasses
from collections.abc import Callable, Mapping
from contextlib import closing
from multiprocessing.connection import Connection
from pathlib import Path
from typing import Any

from robotstack.core.capabilities import Guarded, SharesFrames, offered, require
from robotstack.core.clock import Clock
from robotstack.core.errors import RobotstackError
from robotstack.core.loop import Transition
from robotstack.core.process import Child, Outbox
from robotstack.core.robot import Observation, Robot, RobotSpec
from robotstack.data.episode import EpisodeInfo
from robotstack.data.writer import EpisodeWriter
from robotstack.hardware.cameras.ring import FrameReader, RingHandle
from robotstack.hardware.clock import yield_to_control_loop

MAX_BACKLOG = 1.5
"""Seconds by which the writer may fall behind. A camera's ring holds little more."""
_MIN_BACKLOG_ROWS = 30
_ROW_WITHIN, _SAVE_WITHIN = 30.0, 600.0  # real seconds

OpenWriter = Callable[[Path, RobotSpec], EpisodeWriter]


class _FramesLost(RobotstackError):
    """A camera's ring no longer holds the frames that a row refers to."""


class ProcessRecorder:
    """`add` never waits. It raises if the writer has failed or fallen behind, which ends the episode."""

    def __init__(self, robot: Robot, open_writer: OpenWriter, every_frame: bool) -> None:
        """Without `every_frame`, frames that no row refers to are left out."""
        self._max_rows = max(MAX_BACKLOG * robot.spec.rate_hz, _MIN_BACKLOG_ROWS)
        sharing = offered(robot, SharesFrames)
        self._rings = sharing.shared_frames(robot.spec.cameras) if sharing else {}
        self._child = Child(
            "recording",
            _write,
            robot.spec,
            self._rings,
            open_writer,
            every_frame,
            require(robot, Guarded).clock,
            plugins=False,
        )
        self._child.receive()
        self._outbox = Outbox(self._child)
        self._unwritten, self._path = 0, Path()
        self.has_rows = False
        """Whether the episode has rows that `finish` can still save."""

    def begin(self, path: Path) -> None:
        """Drops an episode that was not saved."""
        self.has_rows = False
        self._catch_up()
        self._path = path
        self._outbox.post(path)

    def add(self, transition: Transition) -> None:
        if self._rings:  # the writer fetches those frames itself
            before, after = map(_without_images, (transition.observation, transition.next_observation))
            transition = dataclasses.replace(transition, observation=before, next_observation=after)
        self.has_rows = False  # if the writer has failed, its error comes out of `receive`
        self._outbox.post(transition)
        self._unwritten += 1
        lost = None
        while self._child.ready():
            self._unwritten -= 1
            lost = self._child.receive()
        self.has_rows = True
        if lost:
            raise lost
        if self._unwritten > self._max_rows:
            raise self._stalled()

    def finish(self, info: EpisodeInfo) -> Path:
        """The whole file, under a temporary name."""
        self.has_rows = False
        if (lost := self._catch_up()) and not info.incomplete:
            self.has_rows = True  # those before the loss
            raise lost
        self._outbox.post(info)
        return self._receive(_SAVE_WITHIN)

    def close(self) -> None:
        self._outbox.close()

    def _catch_up(self) -> RobotstackError | None:
        """Wait until every row has been dealt with. Returns the error of one that could not be written."""
        answers = [self._receive(_ROW_WITHIN) for _ in range(self._unwritten)]
        self._unwritten = 0
        return next(filter(None, answers), None)

    def _receive(self, seconds: float) -> Any:
        if not self._child.ready(seconds):
            raise self._stalled()
        return self._child.receive()

    def _stalled(self) -> RobotstackError:
        return RobotstackError(
            f"The disk has stalled or cannot keep up, so {self._path} is cut short. Earlier episodes are "
            "intact, and the arms hold. Record to a local disk, or lower the cameras' size or rate."
        )


class InlineRecorder:
    """The same for a simulator, which waits for the disk."""

    def __init__(self, spec: RobotSpec, open_writer: OpenWriter) -> None:
        self._spec, self._open_writer = spec, open_writer
        self._writer: EpisodeWriter | None = None
        self.has_rows = False

    def begin(self, path: Path) -> None:
        self.has_rows = False
        self.close()
        self._writer = self._open_writer(path, self._spec)

    def add(self, transition: Transition) -> None:
        assert self._writer is not None
        self.has_rows = False
        self._writer.add(transition)
        self.has_rows = True

    def add_frames(self, camera: str, reader: FrameReader, until: float, every_frame: bool) -> None:
        assert self._writer is not None
        while reader.last_time < until and (frame := reader.read()):
            if reader.missed or frame.time > until:
                raise _FramesLost(
                    f"The disk fell behind, and frames of {camera} were lost, so {self._writer.path} is cut "
                    "short. Earlier episodes are intact. Lower the cameras' size or rate."
                )
            if every_frame or frame.time == until:
                self._writer.add_frame(camera, *frame)

    def finish(self, info: EpisodeInfo) -> Path:
        """The whole file, under a temporary name, which is now the caller's."""
        assert self._writer is not None
        writer, self._writer, self.has_rows = self._writer, None, False
        return writer.finish(info)

    def close(self) -> None:
        if self._writer is not None:
            self._writer.discard()


def _without_images(observation: Observation) -> Observation:
    return dataclasses.replace(observation, images={})


def _write(
    parent: Connection,
    spec: RobotSpec,
    rings: Mapping[str, RingHandle],
    open_writer: OpenWriter,
    every_frame: bool,
    clock: Clock,
) -> None:
    yield_to_control_loop(clock)
    recorder, readers = InlineRecorder(spec, open_writer), dict[str, FrameReader]()
    lost: _FramesLost | None = None
    ended_at: float | None = None  # when the last row did

    def fetch_frames(observation: Observation) -> _FramesLost | None:
        for camera, time in observation.image_times.items() if rings else ():
            if camera not in readers or (not every_frame and readers[camera].last_time < time):
                readers[camera] = FrameReader(rings[camera], since=time)
            try:
                recorder.add_frames(camera, readers[camera], time, every_frame)
            except _FramesLost as error:
                return error
        return None

    with closing(recorder):
        parent.send(None)
        while True:
            message = parent.recv()
            if isinstance(message, Path):
                recorder.begin(message)
                readers.clear()
                lost = None
            elif isinstance(message, EpisodeInfo):
                parent.send(recorder.finish(message))
            else:
                if message.observation.time != ended_at:  # the frames of a hand-over belong to no row
                    readers.clear()
                ended_at = message.next_observation.time
                # A row needs only its own frames, so one that a stall has interrupted is still stored.
                refused = lost = lost or fetch_frames(message.observation)
                if not refused:
                    lost = fetch_frames(message.next_observation)
                    recorder.add(message)
                parent.send(refused)
