"""This module opens one robot with a person beside it, for teleop, record, replay, deploy and trial."""

from collections.abc import Callable, Collection, Sequence
from contextlib import AbstractContextManager, ExitStack, closing, suppress
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np

from robotstack.core.capabilities import (
    Guarded,
    HasExpert,
    HasLeaders,
    HasOperator,
    HasUntidyExpert,
    offered,
    require,
)
from robotstack.core.chunks import Execution
from robotstack.core.cues import Cue, Cues, finish_notices
from robotstack.core.loop import CameraSchedule, Controller, Replay, Transition, every, run_episode
from robotstack.core.messages import RobotstackError, require_extra, unknown_name, warn
from robotstack.core.process import interrupt_on_signals, signals_deferred
from robotstack.core.robot import Observation
from robotstack.core.sentences import TellsDeed, checked_sentence, told
from robotstack.core.takeover import Operator, TakeOver
from robotstack.core.terminal import Terminal
from robotstack.policies.info import PolicyInfo
from robotstack.policies.runs import Checkpoint
from robotstack.policies.transform_catalogue import cautions
from robotstack.robots import is_rig_file, load_triton_first, make_robot, opening_may_move
from robotstack.runtime.by_hand import ByHand, require_simulated_aloha
from robotstack.runtime.deployment import PolicyController, find_policy
from robotstack.runtime.environments import EnvConfig, env_for
from robotstack.runtime.episode_report import EpisodeReport
from robotstack.runtime.keyboard import Keyboard
from robotstack.runtime.live_view import LiveView
from robotstack.runtime.policy_runner import EXPERT
from robotstack.runtime.supervisor import EndEpisode, Quit, Supervisor
from robotstack.runtime.twin_leaders import TwinLeaders
from robotstack.serving.client import Server

LEADER, KEYBOARD, MOUSE, UNTIDY = "leader", "keyboard", "mouse", "untidy"
_ASK_TO_BEGIN = (
    "Set the scene up, stand clear, and press Enter: the robot moves. Enter again stops it; q quits."
)
_ASK_TO_PREPARE = "Stand clear, and press Enter to move to the start pose; q quits."
_AFTER_ALARM = "An alarm stopped the robot, so see that nobody is within its reach."


def is_person(operator: str | Path | None) -> bool:
    """Return whether this operator is a person. A rig file stands for its leader arms."""
    return operator in (LEADER, KEYBOARD, MOUSE) or Path(operator or "").suffix.lower() == ".toml"


class Session(AbstractContextManager["Session"]):
    """However a session ends, the robot holds; the operator's quitting is no error.

    Making one raises `Quit` if the operator does not let it connect.
    """

    def __init__(
        self,
        robot: str | Path,
        *,
        like: PolicyInfo | None = None,
        view: str | None = None,
        sound: bool = True,
        yes: bool = False,
        **options: Any,
    ) -> None:
        """`options` are those of `make_robot`. `like` is a policy, which supplies any that are not given.

        `yes` is consent to motion where there is no terminal to ask in.
        """
        with ExitStack() as signals, ExitStack() as stack:
            signals.enter_context(interrupt_on_signals())
            self.terminal = stack.enter_context(Terminal())
            self.supervisor = Supervisor(self.terminal, yes)
            self._may_drop = opening_may_move(robot, bool(like and like.spec and like.spec.real_time))
            if self._may_drop:
                self.supervisor.ask_to_move(
                    f"Connecting to {robot} may move it, or let it drop for a moment. "
                    "Support an arm that is in the air, and press Enter; q quits."
                )
            self.scene: EnvConfig | None = None
            if is_rig_file(robot):
                self.robot = stack.enter_context(make_robot(robot, **options))
            else:
                name = str(robot)
                env_config = env_for(like, name, **options) if like else EnvConfig.of(name, **options)
                env_config = env_config.replace(state=True)
                load_triton_first()
                self.robot = stack.enter_context(env_config.open())
                self.scene = None if self.robot.spec.real_time else env_config
            self._view = stack.enter_context(closing(LiveView(view, self.robot.spec))) if view else None
            self._signals, self.stack = signals.pop_all(), stack.pop_all()
        self.quit = False
        """Once it is closed: whether the operator has pressed q, at any time."""
        self.cues = Cues(sound)
        self._guarded = offered(self.robot, Guarded)
        if self._guarded:
            self._guarded.supervise(self.supervisor.check)
        self._has_moved = False
        self._cautions: dict[str, None] = {}  # shown once, with the next question
        self._fault: str | None = None  # what ended the last episode
        self._halted = False  # whether that was an alarm
        self._cued_fault: Exception | None = None
        self.resumes_after_outage = False
        """Whether an episode goes on once its server is back. Otherwise it ends, and is played again."""

    def default_operator(self) -> str:
        if offered(self.robot, HasLeaders):
            return LEADER
        return EXPERT if offered(self.robot, HasExpert) else KEYBOARD

    def controller(self, operator: str | Path, device: str = "auto") -> Controller:
        """`operator` is expert, untidy, a person, a run's folder or a server's address."""
        if operator == UNTIDY:
            return require(self.robot, HasUntidyExpert).untidy_expert()
        if operator == EXPERT:
            return require(self.robot, HasExpert).expert()
        if is_person(operator):
            return self.person(operator)
        return self.policy(find_policy(operator), device=device)

    def person(self, operator: str | Path | None, recording: bool = True) -> Controller:
        """Return the leaders, the keyboard or the mouse: by default, the robot's leaders if it has any."""
        if operator and not is_person(operator):
            raise unknown_name("operator", str(operator), (LEADER, KEYBOARD, MOUSE, "RIG.toml"))
        if (operator or self.default_operator()) == LEADER:
            return require(self.robot, HasLeaders).teleoperator()
        if operator and operator != KEYBOARD:
            return self.stack.enter_context(closing(self._by_hand(operator, recording)))
        if not self.terminal.interactive:
            raise RobotstackError("The keyboard operator needs a terminal. Run this in one.")
        return Keyboard(self.robot.spec, self.supervisor.take_keys)

    def _by_hand(self, operator: str | Path, recording: bool) -> ByHand:
        require_simulated_aloha(self.robot, str(operator))
        require_extra("viser", "browser")
        if operator != MOUSE:
            return TwinLeaders(self.robot, self.supervisor, Path(operator), recording)
        from robotstack.runtime.mouse import Mouse  # which needs MuJoCo

        return Mouse(self.robot, self.supervisor, recording)

    def operator(self) -> Operator:
        """Return who takes over from a policy. From now on the space bar passes control, and ends nothing."""
        operator = require(self.robot, HasOperator).operator()
        if operator.needs_key and not self.terminal.interactive:
            raise RobotstackError("Taking over needs a key or a pedal, and so a terminal. Run this in one.")
        self.supervisor.listen_for_switch(self.robot.spec.rate_hz)
        return operator

    def policy(
        self, found: Checkpoint | Server, execution: Execution | None = None, device: str = "auto"
    ) -> PolicyController:
        policy = PolicyController(found, self.robot, execution or Execution(), device, self.supervisor)
        self._cautions |= dict.fromkeys(cautions(found.transforms))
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
        task: str | None = None,
        title: str = "",
    ) -> EpisodeReport:
        """Play one episode. A real robot moves only with consent.

        `prepare` runs at the start pose, and takes over asking before the controller acts.
        With `resume`, a stall does not end the episode: it goes on when the operator asks.
        `task` is the sentence, in place of any that the robot draws. `title` heads a browser's page.
        """
        first = controller.policy if isinstance(controller, TakeOver) else controller
        policy = first if isinstance(first, PolicyController) else None
        self.supervisor.begin()
        self._stop_if_unattended()
        if policy:
            self._reconnect(policy)
            policy.tell(task)
            steps = steps or policy.episode_steps
        if isinstance(controller, ByHand):
            controller.announce(seed, title)
            steps = steps or controller.episode_steps
        if self.robot.spec.real_time:
            question = _ASK_TO_PREPARE if prepare else _ASK_TO_BEGIN
            after_alarm = [_AFTER_ALARM] if self._halted else []
            self.supervisor.ask_to_move(" ".join([*self._cautions, *after_alarm, question]))
        self._cautions.clear()
        self._has_moved = True
        schedules = list(cameras)
        if self._view:
            schedules.append(every(self._view.period, self.robot.spec.default_cameras))
        supervised = _Supervised(controller, self.supervisor, self.cues, prepare, poll=not self._guarded)
        if self._guarded and resume:
            self._guarded.supervise(self._check_and_resume)
        report = EpisodeReport(self.robot.spec)
        if self._guarded and policy:
            self._guarded.supervise(partial(self._check_server, policy, report.note_outage))
        try:
            with suppress(EndEpisode):
                robot = told(self.robot, task, strict=not (policy or isinstance(controller, Replay)))
                episode = run_episode(robot, supervised, seed=seed, cameras=schedules, steps=steps)
                for transition in episode:
                    consume(transition)
                    if self._view:
                        self._view.show(transition.index, transition.observation, transition.step.action)
                    report.add(transition)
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
        report.end(controller.held_steps, policy.monitored if policy else None)
        if teller := offered(self.robot, TellsDeed):
            report.deed = teller.deed()
        report.verdict, report.stalled = self.supervisor.verdict, self.supervisor.stalled
        if policy:
            report.latencies, report.alarms = tuple(policy.latencies), policy.alarms
            report.alarm_step, report.raises_alarms = policy.alarm_step, policy.raises_alarms
            report.gave_up = policy.needs_help
            report.lost_server = policy.outage is not None and not self.resumes_after_outage
        self._fault, self._halted = report.fault, report.halted
        if report.fault:
            self.cue(Cue.FAULT)
        if report.halted:
            warn(f"The robot holds. {report.halted_by}")
        return report

    def ask_task(self, task: str | None) -> str | None:
        """Let the operator type the next rollout's sentence."""
        self.supervisor.begin()
        while True:
            kept = f"keeps {task!r}" if task else "leaves it to the robot"
            typed = self.terminal.read_line(
                f"Type the next task and press Enter. Enter alone {kept}; q quits."
            )
            if typed.lower() == "q":
                raise Quit
            try:
                return checked_sentence(typed, "That") if typed else task
            except RobotstackError as error:
                warn(str(error))

    def cue(self, cue: Cue, detail: str = "") -> None:
        """Give a cue between episodes, where it has to keep its place among the other lines."""
        self.cues.give(cue, detail)
        finish_notices()

    def _cue_fault(self, error: object) -> None:
        """Signal each error once, but not the operator's own ways of stopping."""
        if isinstance(error, Exception) and not isinstance(error, Quit) and error is not self._cued_fault:
            self._cued_fault = error
            self.cue(Cue.FAULT)

    def _stop_if_unattended(self) -> None:
        """After a fault, only a person can say that the robot may go on."""
        if self._fault and not self.terminal.interactive:
            raise RobotstackError(f"The robot holds, since its episode was ended by {self._fault}.")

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
        if not self.resumes_after_outage:
            raise EndEpisode  # so that its rows are saved before anything is asked
        note_pause()
        self.cue(Cue.FAULT)
        self._reconnect(policy)
        self.supervisor.check()  # for a key that was typed while it connected

    def _reconnect(self, policy: PolicyController) -> None:
        while policy.outage:
            warn(str(policy.outage))
            self.supervisor.confirm("The robot holds. Press Enter to connect again and go on; q quits.")
            policy.reconnect()

    def _ask_to_disconnect(self) -> None:
        """Some drivers cut the torque as they disconnect, and after an alarm a hand may lie underneath."""
        if self._halted and self._may_drop and self.terminal.interactive:
            with suppress(Quit):
                self.supervisor.confirm(f"{_AFTER_ALARM} Press Enter to disconnect, which may let it drop.")

    def __exit__(self, kind: type | None, error: object = None, *traceback: object) -> bool:
        with self._signals:
            try:
                if kind is None:
                    self._ask_to_disconnect()
            finally:
                with signals_deferred():
                    if self._has_moved:
                        self._cue_fault(error)
                    with self.stack:
                        self.quit = kind is Quit or (kind is None and self.supervisor.quit_typed())
        if kind is None:
            self._stop_if_unattended()
        return kind is Quit


class _Supervised(Controller):
    """This tells the supervisor when an episode begins. The session always finishes the controller itself."""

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

    def note_applied(self, action: np.ndarray) -> None:
        self._controller.note_applied(action)

    def _check(self) -> None:
        (self._supervisor.poll if self._poll else self._supervisor.check)()
