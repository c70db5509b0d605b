"""A controller decides actions, and the one episode loop joins it to a robot, for every command."""

from abc import ABC, abstractmethod
from collections.abc import Callable, Collection, Iterator, Sequence
from dataclasses import dataclass

import numpy as np

from robotstack.core.robot import Observation, Robot, RobotSpec, Step

CameraSchedule = Callable[[int], Collection[str]]
"""It returns the cameras that a consumer wants at a step."""


class Controller(ABC):
    """A controller may be an expert, leader arms, the keyboard, a replay or a policy."""

    held_steps = 0
    """Steps of this episode at which it had no new action, and held the robot where it was."""
    intervening: bool | None = None
    """Whether its last action was an operator's in a policy's place. None where nobody can take over."""
    awaiting_operator = False
    """Whether its last action only holds the robot until a person is ready, and is no step of the episode."""
    needs_help = False
    """Whether it has failed and has no retry left, so that an operator should take over."""

    def reset(self) -> None:  # noqa: B027 (a stateless controller needs none)
        """Get ready for an episode. The robot has just been reset."""

    def cameras(self, step: int) -> Collection[str]:
        """Return the cameras whose images `act` needs at this step."""
        return ()

    @abstractmethod
    def act(self, observation: Observation, step: int) -> np.ndarray | None:
        """Return the action for this step, counted from 0, or None to end the episode."""

    def note_applied(self, action: np.ndarray) -> None:  # noqa: B027 (most do not hold)
        """The robot has applied this action, which is the last one asked for within the robot's limits."""

    def take_control(self, action: np.ndarray | None) -> None:
        """Control comes to it in the midst of an episode, so whatever it had planned is void.

        `action` is the one that was last asked for, if any.
        """
        self.reset()

    def finish(self) -> None:  # noqa: B027 (most have nothing to put away)
        """The episode has ended, without an error."""

    def abort(self) -> None:  # noqa: B027 (most move nothing themselves)
        """An error or a signal has cut the episode short. Make safe what it moves, and raise nothing."""


class Replay(Controller):
    """This plays fixed actions (steps x actions), and then ends the episode."""

    def __init__(self, actions: np.ndarray) -> None:
        self._actions = actions

    def act(self, observation: Observation, step: int) -> np.ndarray | None:
        return self._actions[step] if step < len(self._actions) else None


@dataclass(frozen=True)
class Transition:
    index: int
    observation: Observation
    """The observation before the action."""
    action: np.ndarray
    """What the controller asked for; `step.action` is what the robot applied."""
    step: Step
    next_observation: Observation
    """The observation after the action. The last transition's is the episode's final one."""
    intervention: bool | None = None
    """Whether an operator acted in a policy's place. None in an episode in which nobody could."""


@dataclass(frozen=True)
class Alarm:
    """With this, a run's monitor says that a rollout has left the demonstrations."""

    kind: str
    """`grip`, `blocked`, `astray`, `stalled`, `unfinished`, `frozen` or `view`."""
    step: int
    reason: str
    """A sentence, which names the joint or the camera."""


@dataclass(frozen=True)
class Monitored:
    """This is what a run's monitor made of an episode."""

    alarms: tuple[Alarm, ...] = ()
    """At most one for each attempt."""
    done_step: int | None = None
    """The step at which it took the task to be done."""
    retries: int = 0
    """How often the robot backed off to try again."""

    def __str__(self) -> str:
        parts = [f"{alarm.kind} alarm at step {alarm.step}" for alarm in self.alarms]
        parts += [f"retries: {self.retries}"] * bool(self.retries)
        return ", ".join(parts + [f"done at step {self.done_step}"] * (self.done_step is not None))


@dataclass(frozen=True)
class Outcome:
    """An outcome says how an episode went. None stands for what the robot cannot tell."""

    steps: int
    success: bool | None = None
    strict_success: bool | None = None
    total_reward: float | None = None
    unstable: bool = False
    """Whether the simulator's physics blew up."""
    held_steps: int = 0
    """Steps at which a policy had no action ready, so that the robot held."""
    alarms: tuple[str, ...] | None = None
    """The policy's alarms, each once. None where the controller can raise none."""
    alarm_step: int | None = None
    """The step of the first alarm, from which a real robot holds."""
    contact_step: int | None = None
    """The first step at which a simulated robot touched a person whom a shift draws."""
    alarm_before_contact: bool | None = None
    """Whether a real robot would have held before it touched that person. None where there is nobody."""
    monitor: Monitored | None = None
    """None where the run has no monitor. Its alarms are no part of `alarms`, which are a camera's doubts."""
    disturbed_step: int | None = None
    """The step at which a shift disturbed the task, such as by moving the object."""

    @property
    def mostly_held(self) -> bool:
        return self.held_steps > self.steps / 2

    @property
    def failed(self) -> bool:
        """Return whether the robot itself says that this is no demonstration of the task."""
        return self.success is False or self.unstable

    @property
    def fair(self) -> bool:
        """Return whether the episode tested the controller, and not the machine or the physics."""
        return not self.unstable and not self.mostly_held


def every(period: int, cameras: Collection[str]) -> CameraSchedule:
    """Return a schedule that wants these cameras at step 0, and every `period` steps from there."""
    return lambda step: () if step % period else cameras


def run_episode(
    robot: Robot,
    controller: Controller,
    *,
    seed: int | None = None,
    cameras: Sequence[CameraSchedule] = (),
    steps: int | None = None,
) -> Iterator[Transition]:
    """Reset both, then yield a transition a step, until the controller ends or `steps` have passed.

    `steps` defaults to the robot's episode length. A camera is read only at the steps where the
    controller or one of the consumers' `cameras` schedules wants it. While the controller awaits an
    operator, the robot is sent its actions, but they are neither counted nor yielded.
    """
    limit = robot.spec.episode_steps if steps is None else steps

    def observe(index: int) -> Observation:
        schedules = [*cameras, controller.cameras] if index < limit else cameras
        return robot.observe(sorted({camera for wanted in schedules for camera in wanted(index)}))

    robot.reset(seed)
    controller.reset()
    observation = observe(0)
    index = 0
    while index < limit:
        action = controller.act(observation, index)
        if action is None:
            break
        step = robot.act(action)
        controller.note_applied(np.array(step.action, dtype=np.float64))
        if controller.awaiting_operator:
            observation = observe(index)
            continue
        following, requested = observe(index + 1), np.array(action, dtype=np.float64)
        yield Transition(index, observation, requested, step, following, controller.intervening)
        observation, index = following, index + 1
    controller.finish()


def judge(spec: RobotSpec, steps: Sequence[Step], held_steps: int = 0) -> Outcome:
    """Return an episode's outcome under the robot's own rule."""
    rule = spec.success_rule
    return Outcome(
        steps=len(steps),
        success=rule.judge([bool(step.success) for step in steps]) if rule else None,
        strict_success=steps[-1].strict_success if steps else None,
        total_reward=float(sum(step.reward or 0.0 for step in steps)) if spec.has_reward else None,
        unstable=any(step.unstable for step in steps),
        held_steps=held_steps,
    )
