"""One robot, with a person beside it: what teleop, record, replay, deploy and trial share."""

from collections.abc import Callable, Collection, Sequence
from contextlib import ExitStack, closing, suppress
from dataclasses import replace
from functools import partial
from pathlib import Path
from typing import Any, Self

import numpy as np

from robotstack.core.capabilities import Guarded, HasExpert, HasLeaders, HasOperator, offered, require
from robotstack.core.chunks import Execution
from robotstack.core.controller import Controller
from robotstack.core.cues import Cue, Cues, finish_notices
from robotstack.core.errors import RobotstackError
from robotstack.core.loop import CameraSchedule, Transition, every, run_episode
from robotstack.core.progress import warn
from robotstack.core.robot import Observation
from robotstack.core.signals import interrupt_on_signals, signals_deferred
from robotstack.core.takeover import Operator, TakeOver
from robotstack.core.terminal import Terminal
from robotstack.policies.info import PolicyInfo
from robotstack.policies.remote import Server, find_server
from robotstack.policies.runs import Checkpoint, find_checkpoint
from robotstack.robots import is_rig_file, load_triton_first, make_robot
from robotstack.runtime.actors import EXPERT
from robotstack.runtime.deployment import PolicyController
from robotstack.runtime.episode_report import EpisodeReport, Tally
from robotstack.runtime.keyboard import Keyboard
from robotstack.runtime.live_view import LiveView
from robotstack.runtime.predictor import ConnectToServer, LoadCheckpoint, Predict
from robotstack.runtime.scenes import Scene, scene_for
from robotstack.runtime.supervisor import EndEpisode, Quit, Supervisor, Verdict

LEADER, KEYBOARD = "leader", "keyboard"


class Session:
    """A context manager. However it ends, the robot holds; the operator's quitting is no error."""

    def __init__(
        self,
        robot: str | Path,
        *,
        like: PolicyInfo | None = None,
        view: str | None = None,
        sound: bool = True,
        **options: Any,
    ) -> None:
        """`options` are those of `make_robot`. `like` is a policy, which supplies any that are not given."""
        with ExitStack() as signals, ExitStack() as stack:
            signals.enter_context(interrupt_on_signals())
            self.terminal = stack.enter_context(Terminal())
            self.scene: Scene | None = None
            if is_rig_file(robot):
                self.robot = stack.enter_context(make_robot(robot, **options))
            else:
                scene = scene_for(like, str(robot), **options) if like else Scene.of(str(robot), **options)
                scene = scene.replace(state=True)
                load_triton_first()
                self.robot = stack.enter_context(scene.open())
                self.scene = None if self.robot.spec.real_time else scene
            self._view = stack.enter_context(closing(LiveView(view, self.robot.spec))) if view else None
            self._signals, self.stack = signals.pop_all(), stack.pop_all()
        self.quit = False
        """Whether the operator's q is what closed it."""
        self.supervisor, self.cues = Supervisor(self.terminal), Cues(sound)
        self._guarded = offered(self.robot, Guarded)
        if self._guarded:
            self._guarded.supervise(self.supervisor.check)
        self._people: list[Controller] = []
        self._has_moved = False
        self._cued_fault: Exception | None = None
        self.resumes_after_outage = False
        """Whether an episode goes on once its server is back. Otherwise it is dropped, and played again."""

    def default_operator(self) -> str:
        if offered(self.robot, HasLeaders):
            return LEADER
        return EXPERT if offered(self.robot, HasExpert) else KEYBOARD

    def controller(self, operator: str | Path, device: str = "auto") -> Controller:
        """`operator` is expert, leader, keyboard, a run's folder or a server's address."""
        if operator == EXPERT:
            return require(self.robot, HasExpert).expert()
        if operator in (LEADER, KEYBOARD):
            return self.person(str(operator))
        return self.policy(find_server(operator) or find_checkpoint(operator), device=device)

    def person(self, operator: str | None) -> Controller:
        """By default the robot's leaders if it has any, and otherwise the keyboard."""
        if (operator or self.default_operator()) == LEADER:
            person = require(self.robot, HasLeaders).teleoperator()
        elif self.terminal.interactive:
            person = Keyboard(self.robot.spec, self.supervisor.take_keys)
        else:
            raise RobotstackError("The keyboard operator needs a terminal. Run this in one.")
        self._people.append(person)
        return person

    def operator(self) -> Operator:
        """Who takes over from a policy. From now on the space bar passes control, and ends no episode."""
        operator = require(self.robot, HasOperator).operator()
        if operator.needs_key and not self.terminal.interactive:
            raise RobotstackError("Taking over needs a key or a pedal, and so a terminal. Run this in one.")
        self.supervisor.listen_for_switch(self.robot.spec.rate_hz)
        return operator

    def policy(
        self, checkpoint: Checkpoint | Server, execution: Execution | None = None, device: str = "auto"
    ) -> PolicyController:
        load: Callable[[], Predict]
        if isinstance(checkpoint, Server):
            checkpoint = checkpoint.on(self.robot.spec)
            load = ConnectToServer(checkpoint, self.robot.spec.real_time)
        else:
            load = LoadCheckpoint(checkpoint.folder, device)
        policy = PolicyController(checkpoint, load, self.robot, execution or Execution(), self.supervisor)
        return self.stack.enter_context(closing(policy))

    def play(
        self,
        controller: Controller,
        seed: int | None,
        steps: int | None = None,
        cameras: Sequence[CameraSchedule] = (),
        consume: Callable[[Transition], None] = lambda transition: None,
        *,
        prepare: Callable[[], None] | None = None,
        resume: bool = False,
    ) -> EpisodeReport:
        """One episode. A real robot moves only with consent, unless a person drives it.

        `prepare` runs at the start pose, and takes over asking before the controller acts.
        With `resume`, a stall does not end the episode: it goes on when the operator asks.
        """
        self.supervisor.begin()
        if controller not in self._people and not (prepare and self._has_moved):
            self._ask_to_move(starts_episode=prepare is None)
        self._has_moved = True
        schedules = list(cameras)
        if self._view:
            schedules.append(every(self._view.period, self.robot.spec.default_cameras))
        supervised = _Supervised(controller, self.supervisor, self.cues, prepare, poll=not self._guarded)
        if self._guarded and resume:
            self._guarded.supervise(self._check_and_resume)
        tally = Tally(self.robot.spec)
        first = controller.policy if isinstance(controller, TakeOver) else controller
        policy = first if isinstance(first, PolicyController) else None
        if self._guarded and policy:
            self._guarded.supervise(partial(self._check_server, policy, tally.note_outage))
        try:
            with suppress(EndEpisode):
                for transition in run_episode(
                    self.robot, supervised, seed=seed, cameras=schedules, steps=steps
                ):
                    consume(transition)
                    if self._view:
                        self._view.show(transition.index, transition.observation, transition.step.action)
                    tally.add(transition)
            controller.finish()
        except BaseException as error:
            with signals_deferred():
                controller.abort()
            self._cue_fault(error)  # before the episode is saved, which takes a while
            raise
        finally:
            self.supervisor.in_episode = False
            if self._guarded:
                self._guarded.supervise(self.supervisor.check)
            finish_notices()
        report = tally.report(controller.held_steps, self.supervisor.verdict, self.supervisor.stalled)
        if report.stalled:
            self.cue(Cue.FAULT)
        return replace(report, latencies=tuple(policy.latencies)) if policy else report

    def cue(self, cue: Cue, detail: str = "") -> None:
        """Between episodes, where it has to keep its place among the other lines."""
        self.cues.give(cue, detail)
        finish_notices()

    def _cue_fault(self, error: object) -> None:
        """Once, and not for the operator's own ways of stopping."""
        if isinstance(error, Exception) and not isinstance(error, Quit) and error is not self._cued_fault:
            self._cued_fault = error
            self.cue(Cue.FAULT)

    def _ask_to_move(self, starts_episode: bool) -> None:
        if not self.robot.spec.real_time:
            return
        if not self.terminal.interactive:
            if not self._has_moved:
                warn("There is no terminal, so nobody is asked before the robot moves, and no key stops it.")
        elif starts_episode:
            self.supervisor.confirm(
                "Set the scene up, and press Enter. Enter again ends the rollout; q quits."
            )
        else:
            self.supervisor.confirm("Stand clear, and press Enter to move to the start pose; q quits.")

    def _check_and_resume(self, overdue: float) -> None:
        try:
            self.supervisor.check(overdue)
        except EndEpisode:
            if self.supervisor.verdict:
                raise
            self.supervisor.require_consent()

    def _check_server(self, policy: PolicyController, note_pause: Callable[[], None], overdue: float) -> None:
        """Once a server has failed, no goal is sent until the operator asks and it answers again."""
        self.supervisor.check(overdue)
        if policy.outage is None:
            return
        if not self.terminal.interactive:
            raise RobotstackError(f"{policy.outage} The robot holds.")
        if self.supervisor.in_episode:
            note_pause()
        self.cue(Cue.FAULT)
        restarts = self.supervisor.in_episode and not self.resumes_after_outage
        while policy.outage:
            warn(str(policy.outage))
            then = "play this episode again" if restarts else "go on"
            self.supervisor.confirm(f"The robot holds. Press Enter to connect and {then}; q quits.")
            policy.reconnect()
        if restarts:
            self.supervisor.verdict = Verdict.REDO
            raise EndEpisode
        self.supervisor.check()  # for a key that was typed while it connected

    def __enter__(self) -> Self:
        return self

    def __exit__(self, kind: type | None, error: object = None, *traceback: object) -> bool:
        with self._signals, signals_deferred():
            if self._has_moved:
                self._cue_fault(error)
            self.stack.close()
        self.quit = kind is Quit
        return self.quit


class _Supervised(Controller):
    """Tells the supervisor when the episode begins. The session finishes the controller, however it ends."""

    def __init__(
        self,
        controller: Controller,
        supervisor: Supervisor,
        cues: Cues,
        prepare: Callable[[], None] | None,
        poll: bool,
    ) -> None:
        """`poll` is for a simulator, which does not call the supervisor as a guarded robot does."""
        self._controller, self._supervisor, self._prepare, self._poll = controller, supervisor, prepare, poll
        self._cues, self._in_control = cues, Cue.POLICY

    def reset(self) -> None:
        self._check()
        if self._prepare:
            self._prepare()
        self._controller.reset()
        self._check()
        self._supervisor.in_episode = True
        self._cues.give(Cue.START)

    def cameras(self, step: int) -> Collection[str]:
        return self._controller.cameras(step)

    def act(self, observation: Observation, step: int) -> np.ndarray | None:
        if self._poll:
            self._check()
        action = self._controller.act(observation, step)
        self.intervening = self._controller.intervening
        self.awaiting_operator = self._controller.awaiting_operator
        in_control = Cue.SQUEEZE if self.awaiting_operator else Cue.YOURS if self.intervening else Cue.POLICY
        if action is not None and in_control is not self._in_control:
            self._in_control = in_control
            self._cues.give(in_control)
        return action

    def _check(self) -> None:
        if self._poll:  # a simulator's time stands still with the process
            self._supervisor.terminal.was_suspended = False
        self._supervisor.check()
