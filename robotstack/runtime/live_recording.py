"""This module records episodes one at a time, as they happen in a session."""

from collections.abc import Callable, Iterator, Sequence
from contextlib import closing, contextmanager
from dataclasses import replace
from functools import partial
from pathlib import Path

from robotstack.core.config import to_plain
from robotstack.core.cues import Cue
from robotstack.core.loop import Controller, Outcome, Transition
from robotstack.core.messages import RobotstackError, notify, warn
from robotstack.core.process import signals_deferred
from robotstack.core.seeds import check_seed
from robotstack.data.episode import MONITOR_NOTE, ROLLOUT_NOTE
from robotstack.data.writer import EpisodeWriter
from robotstack.runtime import demonstrations
from robotstack.runtime.by_hand import ByHand
from robotstack.runtime.episode_report import EpisodeReport
from robotstack.runtime.recorder import OpenWriter, Recorder
from robotstack.runtime.rerendering import FRAMES_DUE_NOTE
from robotstack.runtime.session import Session
from robotstack.runtime.supervisor import Quit, Verdict


class LiveRecording:
    """A live recording holds its folder until the session ends."""

    def __init__(
        self,
        session: Session,
        folder: Path,
        frames: demonstrations.FrameOptions,
        open_writer: OpenWriter | None = None,
        *,
        tasks: Sequence[str] = (),
    ) -> None:
        """`fill` takes the `tasks` in turn."""
        robot, stack = session.robot, session.stack
        self._session, self._frames, self._tasks = session, frames.on(robot.spec), tasks
        self._task: str | None = None  # that of the episode's observations
        self._frames_wait = False  # whether `render_due` is to draw this episode's frames
        self._folder = stack.enter_context(
            demonstrations.EpisodeFolder(folder, robot.spec, self._frames, session.scene)
        )
        self.summary = self._folder.summary
        open_writer = open_writer or partial(EpisodeWriter, lossless=frames.lossless)
        self._recorder = stack.enter_context(closing(Recorder(robot, open_writer, frames.frame_every == 1)))

    def play(
        self,
        controller: Controller,
        seed: int,
        steps: int | None,
        *,
        task: str | None = None,
        prepare: Callable[[], None] | None = None,
        title: str = "",
    ) -> EpisodeReport:
        """Play and record an episode, which is dropped unless `keep` follows."""
        self._recorder.begin(self._folder.next_path)
        # A frame can take several steps' time to render, which a person's hands cannot wait for.
        self._frames_wait = isinstance(controller, ByHand) and bool(self._frames.cameras)
        self._now = replace(self._frames, cameras=()) if self._frames_wait else self._frames
        return self._session.play(
            controller,
            seed,
            steps,
            [self._now.cameras_at],
            self._add,
            prepare=prepare,
            task=task,
            title=title,
        )

    def keep(
        self,
        played: EpisodeReport,
        seed: int,
        operator: str,
        success: bool | None = None,
        rollout: bool = False,
    ) -> Path:
        """Save the episode, and return its file. One that was cut short is set aside, and does not count.

        A `rollout` tests a policy with nobody to take over, and is a demonstration only if it succeeds.
        """
        with signals_deferred():
            outcome = Outcome(played.outcome.steps) if played.cut_short else played.outcome
            info = demonstrations.describe_episode(self._session.scene, operator, seed, outcome, self._task)
            notes = info.notes | {
                "clamps": played.clamps,
                "clamped_by": dict(played.clamped_by.most_common()),
                "held_steps": played.held_steps,
                "late": played.late,
                "stalled": played.stalled,
            }
            if rollout:
                notes[ROLLOUT_NOTE] = True
            if self._frames_wait and not played.cut_short:
                notes[FRAMES_DUE_NOTE] = to_plain(self._frames)
            if played.outcome.monitor:
                notes[MONITOR_NOTE] = to_plain(played.outcome.monitor)
            if played.alarms:
                notes |= {"alarms": list(played.alarms), "alarm_step": played.alarm_step}
            if played.cut_short:
                notes["incomplete"] = True
            elif success is None:
                success = info.success
            store = self._folder.set_aside if played.cut_short else self._folder.add
            return store(self._recorder.finish(replace(info, success=success, notes=notes)))

    def drop(self, verdict: Verdict | None) -> None:
        self._recorder.begin(self._folder.next_path)  # so that its rows are not rescued
        self._folder.count_dropped(verdict)
        self._session.cue(Cue.DISCARDED)

    @contextmanager
    def keeping_incomplete(self, seed: int, operator: str) -> Iterator[None]:
        """However the block is left early, rows that are neither kept nor dropped yet are set aside."""
        try:
            yield
        except BaseException:
            with signals_deferred():
                if self._recorder.has_rows:
                    self._rescue(seed, operator)
            raise

    def fill(
        self,
        controller: Controller,
        operator: str,
        episodes: int,
        seed: int,
        steps: int | None,
        keep_failed: bool = False,
        max_failures: int = demonstrations.MAX_FAILURES,
    ) -> demonstrations.Recording:
        """Record until the folder holds this many episodes, or the operator quits."""

        attempt = partial(self.attempt, controller, operator, episodes, steps, keep_failed)
        self._folder.count_like(self._tasks, keep_failed)
        try:
            return self._folder.fill(episodes, seed, partial(map, attempt), max_failures, silent=True)
        except BaseException:
            notify(str(self.summary))
            raise

    def attempt(
        self,
        controller: Controller,
        operator: str,
        episodes: int,
        steps: int | None,
        keep_failed: bool,
        seed: int,
        prepare: Callable[[], None] | None = None,
        task: str | None = None,
    ) -> bool:
        """Record the next of so many demonstrations, and return whether it is kept."""
        with self.keeping_incomplete(check_seed(seed), operator):
            task = self._tasks[self.summary.episodes % len(self._tasks)] if self._tasks else task
            title = f"Episode {self.summary.episodes + 1} of {episodes}{f': {task!r}' if task else ''}."
            play = partial(self.play, controller, seed, steps, task=task, prepare=prepare, title=title)
            played = self._play_to_the_end(play, title, operator, seed)
            verdict = played.verdict
            # The operator's word outranks the robot's.
            left_out = verdict is None and played.outcome.failed and not keep_failed
            if left_out or verdict is Verdict.DISCARD or not played.outcome.steps:
                self.drop(verdict if verdict is Verdict.DISCARD else None)
                return False
            with signals_deferred():
                self.keep(played, seed, operator, played.marked)
                self._session.cue(Cue.SAVED, f"{self.summary.episodes}/{episodes}")
            return True

    def _play_to_the_end(
        self, play: Callable[[], EpisodeReport], title: str, operator: str, seed: int
    ) -> EpisodeReport:
        """Play this start again for as long as it is redone or cut short."""
        supervisor = self._session.supervisor
        while True:
            notify(title)
            supervisor.explain_keys()
            played = play()
            (warn if played.flagged else notify)(str(played))
            if not played.verdict and not played.cut_short:
                played.verdict = supervisor.ask_verdict()
            if played.verdict is Verdict.REDO:
                self.drop(played.verdict)
            elif played.verdict is Verdict.DISCARD or not played.cut_short:
                return played
            elif played.outcome.steps:
                self.keep(played, seed, operator)
            if played.verdict is Verdict.QUIT:
                raise Quit

    def _add(self, transition: Transition) -> None:
        with signals_deferred():  # so that Ctrl-C leaves no half of a row
            self._task = transition.observation.task
            self._recorder.add(self._now.stored(transition))

    def _rescue(self, seed: int, operator: str) -> None:
        info = demonstrations.describe_episode(self._session.scene, operator, seed, Outcome(0), self._task)
        try:
            self._folder.set_aside(
                self._recorder.finish(replace(info, notes=info.notes | {"incomplete": True}))
            )
        except RobotstackError as error:  # the first fault is the one to report
            warn(str(error))
