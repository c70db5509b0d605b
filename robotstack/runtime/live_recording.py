"""Records episodes one at a time, as they happen in a session."""

import dataclasses
from collections.abc import Iterator
from contextlib import closing
from functools import partial
from pathlib import Path

from robotstack.core.controller import Controller
from robotstack.core.progress import notify, warn
from robotstack.core.seeds import check_seed
from robotstack.data.writer import EpisodeWriter
from robotstack.runtime.demonstrations import (
    MAX_FAILURES,
    EpisodeFolder,
    FrameOptions,
    Recording,
    describe_episode,
    failed,
)
from robotstack.runtime.recorder import InlineRecorder, OpenWriter, ProcessRecorder
from robotstack.runtime.session import EpisodeReport, Session
from robotstack.runtime.supervisor import MARKS, Quit, Verdict


class LiveRecording:
    """Holds the folder until the session ends."""

    def __init__(
        self, session: Session, folder: Path, frames: FrameOptions, open_writer: OpenWriter | None = None
    ):
        robot = session.robot
        self._session, self._frames = session, frames.on(robot.spec)
        cameras = self._frames.cameras_at(0)
        self._folder = session.stack.enter_context(EpisodeFolder(folder, robot.spec, cameras, session.scene))
        open_writer = open_writer or partial(EpisodeWriter, lossless=frames.lossless)
        self._recorder: ProcessRecorder | InlineRecorder = (
            ProcessRecorder(robot, open_writer, frames.frame_every == 1)
            if robot.spec.real_time
            else InlineRecorder(robot.spec, open_writer)
        )
        session.stack.enter_context(closing(self._recorder))

    def play(self, controller: Controller, seed: int, steps: int | None) -> EpisodeReport:
        """Unless `keep` follows, the episode is dropped."""
        self._recorder.begin(self._folder.next_path)
        return self._session.play(
            controller,
            seed,
            steps,
            [self._frames.cameras_at],
            lambda transition: self._recorder.add(self._frames.stored(transition)),
        )

    def keep(self, played: EpisodeReport, seed: int, operator: str, success: bool | None = None) -> None:
        self._folder.add(self._finish(played, seed, operator, success), seed)

    def fill(
        self,
        controller: Controller,
        operator: str,
        episodes: int,
        seed: int,
        steps: int | None,
        *,
        keep_failed: bool = False,
        max_failures: int = MAX_FAILURES,
    ) -> Recording:
        """Record until the folder holds this many episodes, or the operator quits."""

        def attempts(seeds: range) -> Iterator[Path | None]:
            for seed in map(check_seed, seeds):
                played, verdict = self._play_and_ask(controller, seed, steps, episodes)
                # The operator's word outranks the robot's.
                left_out = verdict is None and failed(played.outcome) and not keep_failed
                if left_out or verdict is Verdict.DISCARD or not played.outcome.steps:
                    yield None
                else:
                    yield self._finish(played, seed, operator, MARKS.get(verdict))

        return self._folder.fill(episodes, seed, attempts, max_failures, silent=True)

    def _play_and_ask(
        self, controller: Controller, seed: int, steps: int | None, episodes: int
    ) -> tuple[EpisodeReport, Verdict | None]:
        """Again for as long as the operator asks to redo it."""
        supervisor = self._session.supervisor
        while True:
            notify(f"Episode {self._folder.count + 1} of {episodes}.")
            supervisor.explain_keys()
            played = self.play(controller, seed, steps)
            (warn if played.flagged else notify)(str(played))
            verdict = played.verdict or supervisor.ask_verdict()
            if verdict is Verdict.QUIT:
                raise Quit
            if verdict is not Verdict.REDO:
                return played, verdict

    def _finish(self, played: EpisodeReport, seed: int, operator: str, success: bool | None) -> Path:
        info = describe_episode(self._session.scene, operator, seed, played.outcome)
        notes = info.notes | {
            "clamps": played.clamps,
            "held_steps": played.held_steps,
            "late": played.late,
            "stalled": played.stalled,
        }
        if success is None and not played.stalled:
            success = info.success
        return self._recorder.finish(dataclasses.replace(info, success=success, notes=notes))
