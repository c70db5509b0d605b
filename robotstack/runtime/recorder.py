"""This module writes an episode as it happens, in a process of its own."""

from collections.abc import Callable, Mapping
from contextlib import ExitStack
from dataclasses import replace
from multiprocessing.connection import Connection
from pathlib import Path
from typing import Any

from robotstack.core.capabilities import Guarded, SharesFrames, offered
from robotstack.core.clock import Clock
from robotstack.core.loop import Transition
from robotstack.core.messages import RobotstackError
from robotstack.core.process import Child, Outbox
from robotstack.core.robot import Observation, Robot, RobotSpec
from robotstack.data.episode import EpisodeInfo
from robotstack.data.writer import EpisodeWriter
from robotstack.hardware.clock import yield_to_control_loop
from robotstack.hardware.frame_ring import FrameReader, RingHandle

MAX_BACKLOG = 1.5
"""Seconds by which the writer may fall behind. A camera's ring holds little more."""
_MIN_BACKLOG_ROWS = 30
_ROW_WITHIN, _SAVE_WITHIN = 30.0, 600.0  # real seconds

OpenWriter = Callable[[Path, RobotSpec], EpisodeWriter]


class Recorder:
    """A simulator waits in `add` for the disk, and a real robot never does.

    `add` raises if the writer has failed or fallen behind, which ends the episode.
    """

    def __init__(self, robot: Robot, open_writer: OpenWriter, every_frame: bool) -> None:
        """Without `every_frame`, frames that no row refers to are left out."""
        self._max_rows = max(MAX_BACKLOG * robot.spec.rate_hz, _MIN_BACKLOG_ROWS)
        self._waits = robot.spec.simulated
        sharing, guarded = offered(robot, SharesFrames), offered(robot, Guarded)
        self._rings = sharing.shared_frames(robot.spec.cameras) if sharing else {}
        arguments = robot.spec, self._rings, open_writer, every_frame, guarded.clock if guarded else None
        # A simulator can wait for plug-ins to load, and may observe in one of their classes.
        self._child = Child("recording", _write, *arguments, plugins=self._waits)
        self._child.receive()
        self._outbox = Outbox(self._child)
        self._unwritten, self._path = 0, Path()
        self.has_rows = False
        """Whether the episode has rows that `finish` can still save."""

    def begin(self, path: Path) -> None:
        """Begin an episode, and drop any that was not saved."""
        self.has_rows = False
        self._catch_up()
        self._path = path
        self._outbox.post(path)

    def add(self, transition: Transition) -> None:
        if self._rings:  # the writer fetches those frames itself
            before = replace(transition.observation, images={})
            after = replace(transition.next_observation, images={})
            transition = replace(transition, observation=before, next_observation=after)
        self.has_rows = False  # if the writer has failed, its error comes out of `receive`
        self._outbox.post(transition)
        self._unwritten += 1
        lost = None
        while self._child.ready() or (self._waits and self._unwritten):
            self._unwritten -= 1
            lost = self._child.receive()
        self.has_rows = True
        if lost:
            raise lost
        if self._unwritten > self._max_rows:
            raise self._stalled()

    def finish(self, info: EpisodeInfo) -> Path:
        """Complete the file, and return its temporary path."""
        self.has_rows = False
        if (lost := self._catch_up()) and not info.incomplete:
            self.has_rows = True  # those before the loss
            raise lost
        self._outbox.post(info)
        return self._receive(_SAVE_WITHIN)

    def close(self) -> None:
        self._outbox.close()

    def _catch_up(self) -> RobotstackError | None:
        """Wait until every row has been dealt with, and return the error of one that could not be written."""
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


def _write(
    parent: Connection,
    spec: RobotSpec,
    rings: Mapping[str, RingHandle],
    open_writer: OpenWriter,
    every_frame: bool,
    clock: Clock | None,
) -> None:
    if clock:
        yield_to_control_loop(clock)
    writer: EpisodeWriter
    readers: dict[str, FrameReader] = {}
    lost: RobotstackError | None = None
    ended_at: float | None = None  # when the last row did

    def fetch_frames(observation: Observation) -> RobotstackError | None:
        """Store its frames, or return the error that a camera's ring no longer holds them."""
        for camera, time in observation.image_times.items() if rings else ():
            if camera not in readers or (not every_frame and readers[camera].last_time < time):
                readers[camera] = FrameReader(rings[camera], since=time)
            reader = readers[camera]
            while reader.last_time < time and (frame := reader.read()):
                if reader.missed or frame.time > time:
                    return RobotstackError(
                        f"The disk fell behind, and frames of {camera} were lost, so {writer.path} is cut "
                        "short. Earlier episodes are intact. Lower the cameras' size or rate."
                    )
                if every_frame or frame.time == time:
                    writer.add_frame(camera, *frame)
        return None

    with ExitStack() as unfinished:  # closing it deletes the episode that is being written
        parent.send(None)
        while True:
            message = parent.recv()
            if isinstance(message, Path):
                unfinished.close()
                writer = unfinished.enter_context(open_writer(message, spec))
                readers.clear()
                lost = None
            elif isinstance(message, EpisodeInfo):
                parent.send(writer.finish(message))
            else:
                if message.observation.time != ended_at:  # the frames of a hand-over belong to no row
                    readers.clear()
                ended_at = message.next_observation.time
                # A row needs only its own frames, so one that a stall has interrupted is still stored.
                refused = lost = lost or fetch_frames(message.observation)
                if not refused:
                    lost = fetch_frames(message.next_observation)
                    writer.add(message)
                parent.send(refused)
