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
_SAVE_WITHIN = 600.0  # real seconds

OpenWriter = Callable[[Path, RobotSpec], EpisodeWriter]


class _FramesLost(RobotstackError):
    """A camera's ring no longer holds the frames that a row refers to."""


class ProcessRecorder:
    """`add` never waits. It raises if the writer has failed or stalled, and the episode is then lost."""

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
        self.whole = False
        """Whether the episode has rows, and has lost none."""

    def begin(self, path: Path) -> None:
        """Drops an episode that was not saved."""
        self.whole = False
        self._catch_up()
        self._path = path
        self._outbox.post(path)

    def add(self, transition: Transition) -> None:
        if self._rings:  # the writer fetches those frames itself
            before, after = map(_without_images, (transition.observation, transition.next_observation))
            transition = dataclasses.replace(transition, observation=before, next_observation=after)
        self.whole = False
        self._outbox.post(transition)
        self._unwritten += 1
        while self._child.ready():
            self._unwritten -= 1
            if lost := self._child.receive():
                raise lost
        if self._unwritten > self._max_rows:
            raise self._stalled()
        self.whole = True

    def finish(self, info: EpisodeInfo) -> Path:
        """The whole file, under a temporary name."""
        self.whole = False
        self._outbox.post(info)
        lost = self._catch_up()
        partial = self._receive()
        # A stall of the control process can cost the last row its frames. The rows before it are whole.
        if lost and not (info.notes.get("stalled") or info.notes.get("incomplete")):
            raise lost
        return partial

    def close(self) -> None:
        self._outbox.close()

    def _catch_up(self) -> RobotstackError | None:
        """Wait until every row has been dealt with. Returns the error of one that could not be written."""
        answers = [self._receive() for _ in range(self._unwritten)]
        self._unwritten = 0
        return next(filter(None, answers), None)

    def _receive(self) -> Any:
        if not self._child.ready(_SAVE_WITHIN):
            raise self._stalled()
        return self._child.receive()

    def _stalled(self) -> RobotstackError:
        return RobotstackError(
            f"The disk has stalled or cannot keep up, so {self._path} is not saved. Earlier episodes are "
            "intact, and the arms hold. Record to a local disk, or lower the cameras' size or rate."
        )


class InlineRecorder:
    """The same for a simulator, which waits for the disk."""

    def __init__(self, spec: RobotSpec, open_writer: OpenWriter) -> None:
        self._spec, self._open_writer = spec, open_writer
        self._writer: EpisodeWriter | None = None
        self.whole = False

    def begin(self, path: Path) -> None:
        self.whole = False
        self.close()
        self._writer = self._open_writer(path, self._spec)

    def add(self, transition: Transition) -> None:
        assert self._writer is not None
        self.whole = False
        self._writer.add(transition)
        self.whole = True

    def add_frames(self, camera: str, reader: FrameReader, until: float, every_frame: bool) -> None:
        assert self._writer is not None
        while reader.last_time < until and (frame := reader.read()):
            if reader.missed or frame.time > until:
                raise _FramesLost(
                    f"The disk fell behind, and frames of {camera} were lost, so {self._writer.path} is not "
                    "saved. Earlier episodes are intact. Lower the cameras' size or rate."
                )
            if every_frame or frame.time == until:
                self._writer.add_frame(camera, *frame)

    def finish(self, info: EpisodeInfo) -> Path:
        """The whole file, under a temporary name, which is now the caller's."""
        assert self._writer is not None
        writer, self._writer, self.whole = self._writer, None, False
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

    def fetch_frames(observation: Observation) -> None:
        for camera, time in observation.image_times.items():
            if camera not in readers or (not every_frame and readers[camera].last_time < time):
                readers[camera] = FrameReader(rings[camera], since=time)
            recorder.add_frames(camera, readers[camera], time, every_frame)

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
                try:
                    if rings and not lost:
                        fetch_frames(message.observation)
                        fetch_frames(message.next_observation)
                    if not lost:
                        recorder.add(message)
                except _FramesLost as error:
                    lost = error
                parent.send(lost)
