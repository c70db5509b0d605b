"""Writes a rig's episodes in a process of its own, which takes frames from the cameras' rings."""

import dataclasses
import os
from collections.abc import Callable, Mapping
from multiprocessing.connection import Connection
from pathlib import Path

from robotstack.core.errors import RobotstackError
from robotstack.core.loop import Transition
from robotstack.core.process import Child, Outbox
from robotstack.core.robot import Observation, RobotSpec
from robotstack.data.episode import EpisodeInfo
from robotstack.data.writer import EpisodeWriter
from robotstack.hardware.cameras.ring import FrameReader, RingHandle
from robotstack.hardware.rig import Rig

MAX_BACKLOG = 1.5
"""Seconds by which the writer may fall behind. A camera's ring holds little more."""
_SAVE_WITHIN = 600.0  # real seconds
_NICENESS = 10

OpenWriter = Callable[[Path, RobotSpec], EpisodeWriter]


class RigRecorder:
    """`add` never waits. It raises if the writer has failed or stalled, and the episode is then lost."""

    def __init__(self, rig: Rig, open_writer: OpenWriter, every_frame: bool) -> None:
        """Without `every_frame`, frames that no row refers to are left out."""
        self._max_rows = MAX_BACKLOG * rig.spec.rate_hz
        self._child = Child("recording", _write, rig.spec, rig.cameras.rings, open_writer, every_frame)
        self._child.receive()
        self._outbox = Outbox(self._child)
        self._unwritten, self._path = 0, Path()

    def begin(self, path: Path) -> None:
        """Drops an episode that was not saved."""
        self._path = path
        self._outbox.post(path)

    def add(self, transition: Transition) -> None:
        before, after = _without_images(transition.observation), _without_images(transition.next_observation)
        self._outbox.post(dataclasses.replace(transition, observation=before, next_observation=after))
        self._unwritten += 1
        while self._child.ready():
            self._child.receive()
            self._unwritten -= 1
        if self._unwritten > self._max_rows:
            raise self._stalled()

    def save(self, info: EpisodeInfo) -> None:
        self._outbox.post(info)
        for _ in range(self._unwritten + 1):
            if not self._child.ready(_SAVE_WITHIN):
                raise self._stalled()
            self._child.receive()
        self._unwritten = 0

    def close(self) -> None:
        self._outbox.close()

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

    def begin(self, path: Path) -> None:
        self.close()
        self._writer = self._open_writer(path, self._spec)

    def add(self, transition: Transition) -> None:
        assert self._writer is not None
        self._writer.add(transition)

    def add_frames(self, camera: str, reader: FrameReader, until: float, every_frame: bool) -> None:
        assert self._writer is not None
        while reader.last_time < until and (frame := reader.read()):
            if every_frame or frame.time == until:
                self._writer.add_frame(camera, *frame)
        if reader.missed:
            raise RobotstackError(
                f"The disk fell behind, and {reader.missed} frames of {camera} were lost, so "
                f"{self._writer.path} is not saved. Earlier episodes are intact. "
                "Lower the cameras' size or rate."
            )

    def save(self, info: EpisodeInfo) -> None:
        assert self._writer is not None
        self._writer.save(info)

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
) -> None:
    os.nice(_NICENESS)
    recorder, readers = InlineRecorder(spec, open_writer), dict[str, FrameReader]()
    try:
        parent.send(None)
        while True:
            message = parent.recv()
            if isinstance(message, Path):
                recorder.begin(message)
                readers = {}
                continue
            if isinstance(message, EpisodeInfo):
                recorder.save(message)
            else:
                for observation in (message.observation, message.next_observation):
                    for camera, time in observation.image_times.items():
                        if camera not in readers or (not every_frame and readers[camera].last_time < time):
                            readers[camera] = FrameReader(rings[camera], since=time)
                        recorder.add_frames(camera, readers[camera], time, every_frame)
                recorder.add(message)
            parent.send(None)
    finally:
        recorder.close()
