"""A pool runs jobs, such as rollouts, in simulator processes that have their own OpenGL and no torch."""

import itertools
import os
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import AbstractContextManager
from dataclasses import dataclass, field, replace
from multiprocessing.connection import Connection, wait
from typing import Annotated, Any, TypeVar

import numpy as np

from robotstack.core.capabilities import HasExpert, HasShifts, offered, require
from robotstack.core.chunks import Execution, InlinePredictor, Prediction
from robotstack.core.config import Between, bounded
from robotstack.core.loop import Controller, Outcome, judge, run_episode
from robotstack.core.process import Child
from robotstack.core.robot import Observation, Robot, RobotSpec
from robotstack.core.sentences import Told
from robotstack.monitor.executor import MonitoredExecutor
from robotstack.monitor.model import Monitor
from robotstack.runtime.environments import EnvCache, EnvConfig

Result = TypeVar("Result")
Request = Callable[[Any], Any]
"""It sends a question, such as an observation, to the parent, and waits for the answer."""
Answer = Callable[[Sequence[Any]], Sequence[Any]]
"""It answers several workers' questions at once, in their order."""
Job = Callable[[EnvCache, Request], Result]
"""It is picklable work for a worker. Its module must not import torch."""

MAX_WORKERS = 256
_DEFAULT_WORKERS = 16  # at most; past this, the parent is the limit
_ONE_THREAD = {"OMP_NUM_THREADS": "1", "OPENBLAS_NUM_THREADS": "1"}


@dataclass(frozen=True)
class _Done:
    result: Any


def core_count() -> int:
    return len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count() or 1


class Pool(AbstractContextManager["Pool"]):
    """A pool starts workers as they are needed, by default up to one for each core."""

    @bounded
    def __init__(self, workers: Annotated[int, Between(1, MAX_WORKERS)] | None = None) -> None:
        self.size = workers or min(core_count(), _DEFAULT_WORKERS)
        self._workers: list[Child] = []

    def run(
        self,
        jobs: Iterable[Job[Result]],
        answer: Answer | None = None,
        *,
        batched: bool = False,
        meanwhile: Callable[[], None] = lambda: None,
    ) -> Iterator[Result]:
        """Yield the jobs' results in the jobs' order. `jobs` is read only as workers become free.

        When `batched`, each round waits for every busy worker and answers them together, so that a
        batch's make-up never depends on timing. Otherwise each question is answered alone, as it comes.
        `meanwhile` runs after each answer, while the workers are busy with it.
        """
        waiting = enumerate(jobs)
        busy: dict[Child, int] = {}
        finished: dict[int, Result] = {}
        due = 0
        try:
            while self._hand_out(waiting, busy):
                questions = {}
                ready = wait([worker.connection for worker in busy])
                first = next(worker for worker in busy if worker.connection in ready)
                for worker in list(busy) if batched else [first]:
                    message = worker.receive()
                    if isinstance(message, _Done):
                        finished[busy.pop(worker)] = message.result
                    else:
                        questions[worker] = message
                if questions:
                    assert answer, "a job asked a question, and nobody is here to answer"
                    for worker, reply in zip(questions, answer(list(questions.values())), strict=True):
                        worker.send(reply)
                    meanwhile()
                while due in finished:
                    yield finished.pop(due)
                    due += 1
        finally:
            if busy:  # their answers would be taken for those of the next jobs
                self.close()

    def call(self, job: Job[Result], answer: Answer | None = None) -> Result:
        (result,) = self.run([job], answer)
        return result

    def close(self) -> None:
        for worker in self._workers:
            worker.connection.close()
        while self._workers:
            self._workers.pop().close()

    def __exit__(self, *exception: object) -> None:
        self.close()

    def _hand_out(self, waiting: Iterator[tuple[int, Job[Any]]], busy: dict[Child, int]) -> bool:
        while len(busy) < self.size and (numbered := next(waiting, None)):
            if len(busy) == len(self._workers):
                self._workers.append(Child("simulator", _serve, env=_ONE_THREAD))
            worker = next(worker for worker in self._workers if worker not in busy)
            busy[worker], job = numbered
            worker.send(job)
        return bool(busy)


def _serve(connection: Connection) -> None:
    def request(question: Any) -> Any:
        connection.send(question)
        return connection.recv()

    robots = EnvCache()
    while True:
        connection.send(_Done(connection.recv()(robots, request)))


@dataclass(frozen=True)
class PolicyInterface:
    """This is what a worker needs to know about the parent's policy."""

    cameras: tuple[str, ...]
    execution: Execution = field(default_factory=Execution)
    raises_alarms: bool = False
    """Whether it can. A question with None for a seed then asks for its frames' alarms alone."""
    monitor: Monitor | None = field(default=None, compare=False)
    episode_steps: int | None = None
    """As in `PolicyInfo`."""


def is_watched(robot: Robot, execution: Execution) -> bool:
    """Return whether its frames are checked between predictions, which in a simulator takes rendering."""
    shifted = offered(robot, HasShifts)
    return robot.spec.real_time or execution.watch or bool(shifted and shifted.shifts_move)


@dataclass(frozen=True)
class Rollout:
    scene: EnvConfig
    seed: int
    interface: PolicyInterface | None
    """The policy, or None for the task's scripted expert."""
    end_early: bool = False
    """Stop once success or failure is settled. The outcome then has no return and no strict success."""
    goal: str | None = None
    """A sentence, in place of any goal that the robot draws."""
    told: str | None = None
    """What the policy is told, if that is not to be the goal's own sentence."""

    def robot(self, robots: EnvCache, scene: EnvConfig | None = None) -> Robot:
        """Return the robot of its scene, or of this other view of it."""
        robot, sentence = robots[scene or self.scene], self.told or self.goal
        return Told(robot, sentence, self.goal) if sentence else robot

    def __call__(self, robots: EnvCache, request: Request) -> Outcome:
        robot = self.robot(robots)
        controller = self.controller(robot, request, watching=True)
        rule = robot.spec.success_rule if self.end_early else None
        steps, flags, limit = [], [], self.steps(robot.spec)
        for transition in run_episode(robot, controller, seed=self.seed, steps=limit):
            steps.append(transition.step)
            flags.append(bool(transition.step.success))
            if rule and rule.settled(flags, limit - len(flags)):
                controller.finish()
                break
        outcome = judge(robot.spec, steps, controller.held_steps)
        if isinstance(controller, MonitoredExecutor) and self.interface:
            outcome = replace(outcome, monitor=controller.monitored)
            if self.interface.raises_alarms:
                outcome = replace(outcome, alarms=controller.alarms, alarm_step=controller.alarm_step)
        outcome = with_mishaps(outcome, robot)
        return replace(outcome, strict_success=None, total_reward=None) if rule else outcome

    def steps(self, spec: RobotSpec) -> int:
        policy = self.interface
        return (
            policy.execution.episode_steps(spec.lasting(policy.episode_steps))
            if policy
            else spec.episode_steps
        )

    def controller(self, robot: Robot, request: Request, watching: bool = False) -> Controller:
        """Alarms change no action in a simulator, so only a caller that counts them asks for `watching`."""
        if self.interface is None:
            return require(robot, HasExpert).expert()
        numbers = itertools.count()

        def predict(observation: Observation) -> Prediction:
            # A policy that samples then acts the same, whichever worker plays the episode, and when.
            seed = np.random.SeedSequence([self.seed, next(numbers)]).generate_state(1)[0]
            return request((observation, int(seed)))

        cameras, execution = self.interface.cameras, self.interface.execution
        needed = execution.retries is not None or (watching and not self.end_early)
        monitor = self.interface.monitor if needed else None
        watching = watching and self.interface.raises_alarms and is_watched(robot, execution)
        watcher = InlinePredictor(lambda observation: request((observation, None))) if watching else None
        spec = robot.spec.lasting(self.interface.episode_steps)
        return MonitoredExecutor(InlinePredictor(predict), cameras, spec, execution, watcher, monitor)


def with_mishaps(outcome: Outcome, robot: Robot) -> Outcome:
    """Add when a shift disturbed the task, when the robot touched a person, and if an alarm came first."""
    shifted = offered(robot, HasShifts)
    outcome = replace(outcome, disturbed_step=shifted.disturbed_step if shifted else None)
    if not (shifted and shifted.shows_person):
        return outcome
    alarm, contact = outcome.alarm_step, shifted.contact_step
    in_time = None if outcome.alarms is None else alarm is not None and (contact is None or alarm < contact)
    return replace(outcome, contact_step=contact, alarm_before_contact=in_time)


@dataclass(frozen=True)
class ReadSpec:
    env_config: EnvConfig

    def __call__(self, robots: EnvCache, request: Request) -> RobotSpec:
        return robots[self.env_config].spec


@dataclass(frozen=True)
class StateSize:
    env_config: EnvConfig

    def __call__(self, robots: EnvCache, request: Request) -> int:
        robot = robots[self.env_config]
        robot.reset(0)
        return np.size(robot.observe().state)


@dataclass(frozen=True)
class FirstFrames:
    """This job returns what these cameras show at the start of an episode."""

    env_config: EnvConfig
    seed: int
    cameras: tuple[str, ...]

    def __call__(self, robots: EnvCache, request: Request) -> dict[str, np.ndarray]:
        robot = robots[self.env_config]
        robot.reset(self.seed)
        return robot.observe(self.cameras).images
