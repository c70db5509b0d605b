"""Records episodes one at a time, as they happen in a session."""

import dataclasses
from collections import Counter
from collections.abc import Iterator
from contextlib import closing, contextmanager
from functools import partial
from pathlib import Path

from robotstack.core.controller import Controller
from robotstack.core.cues import Cue
from robotstack.core.errors import RobotstackError
from robotstack.core.loop import Outcome, Transition
from robotstack.core.progress import notify, warn
from robotstack.core.seeds import check_seed
from robotstack.core.signals import signals_deferred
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
        self,
        session: Session,
        folder: Path,
        frames: FrameOptions,
        open_writer: OpenWriter | None = None,
        *,
        task: str | None = None,
    ):
        robot = session.robot
        self._session, self._frames, self._task = session, frames.on(robot.spec), task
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
        return self._session.play(controller, seed, steps, [self._frames.cameras_at], self._add)

    def keep(self, played: EpisodeReport, seed: int, operator: str, success: bool | None = None) -> None:
        with signals_deferred():
            self._folder.add(self._finish(played, seed, operator, success), seed)

    @contextmanager
    def keeping_incomplete(self, seed: int, operator: str, *, aside: bool = False) -> Iterator[None]:
        """If a fault or a signal comes within, the rows so far are saved: `aside`, or among the others."""
        try:
            yield
        except (RobotstackError, KeyboardInterrupt):
            if self._recorder.whole:
                self._keep_incomplete(seed, operator, aside)
            raise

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
        dropped: Counter[Verdict | None] = Counter()

        def attempts(seeds: range) -> Iterator[Path | None]:
            for seed in map(check_seed, seeds):
                played, verdict = self._play_and_ask(controller, operator, seed, steps, episodes)
                while verdict is Verdict.REDO:
                    drop(verdict)
                    played, verdict = self._play_and_ask(controller, operator, seed, steps, episodes)
                # The operator's word outranks the robot's.
                left_out = verdict is None and failed(played.outcome) and not keep_failed
                if left_out or verdict is Verdict.DISCARD or not played.outcome.steps:
                    drop(verdict)
                    yield None
                else:
                    yield self._finish(played, seed, operator, MARKS.get(verdict))

        def drop(verdict: Verdict | None) -> None:
            dropped[verdict] += 1
            self._session.cue(Cue.DISCARDED)

        def on_saved() -> None:
            self._session.cue(Cue.SAVED, f"{self._folder.count}/{episodes}")

        recording = self._folder.fill(episodes, seed, attempts, max_failures, silent=True, on_saved=on_saved)
        return dataclasses.replace(
            recording, discarded=dropped[Verdict.DISCARD], redone=dropped[Verdict.REDO]
        )

    def _play_and_ask(
        self, controller: Controller, operator: str, seed: int, steps: int | None, episodes: int
    ) -> tuple[EpisodeReport, Verdict | None]:
        supervisor = self._session.supervisor
        notify(f"Episode {self._folder.count + 1} of {episodes}.")
        supervisor.explain_keys()
        with self.keeping_incomplete(seed, operator, aside=True):
            played = self.play(controller, seed, steps)
            (warn if played.flagged else notify)(str(played))
            verdict = played.verdict or supervisor.ask_verdict()
        if verdict is Verdict.QUIT:
            raise Quit
        return played, verdict

    def _add(self, transition: Transition) -> None:
        with signals_deferred():  # so that Ctrl-C leaves no half of a row
            self._recorder.add(self._frames.stored(transition))

    def _keep_incomplete(self, seed: int, operator: str, aside: bool) -> None:
        info = describe_episode(self._session.scene, operator, seed, Outcome(0), self._task)
        try:
            partial = self._recorder.finish(dataclasses.replace(info, notes={"incomplete": True}))
        except RobotstackError as error:  # the first fault is the one to report
            warn(str(error))
            return
        if aside:
            path = self._folder.set_aside(partial)
        else:
            path = self._folder.next_path
            self._folder.add(partial, seed)
        notify(f"The episode so far is kept as {path}, marked as incomplete.")

    def _finish(self, played: EpisodeReport, seed: int, operator: str, success: bool | None) -> Path:
        info = describe_episode(self._session.scene, operator, seed, played.outcome, self._task)
        notes = info.notes | {
            "clamps": played.clamps,
            "clamped_by": dict(played.clamped_by),
            "held_steps": played.held_steps,
            "late": played.late,
            "stalled": played.stalled,
        }
        if played.cut_short:
            notes["incomplete"] = True
        elif success is None:
            success = info.success
        return self._recorder.finish(dataclasses.replace(info, success=success, notes=notes))
