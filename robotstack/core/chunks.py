"""This module turns a policy's chunks into one action a step, alike in simulation and on the rig."""

from collections.abc import Callable, Collection
from dataclasses import dataclass, replace
from typing import Annotated, NamedTuple, Protocol, Self

import numpy as np

from robotstack.core.config import Between, Bounded, Count, NonNegative
from robotstack.core.loop import Controller
from robotstack.core.messages import RobotstackError
from robotstack.core.robot import Observation, RobotSpec

FRESH_FOR = 0.25
"""Seconds after its observation for which a prediction may still drive a real-time robot, however short."""
_MIN_FRESH_STEPS = 3  # one for the prediction's own step, one while it is made, and one while the next is
WATCH_PERIOD = 0.2
"""Seconds between two looks at the frames for alarms, while a chunk plays."""


@dataclass(frozen=True)
class Execution(Bounded):
    """These settings say how a policy's chunks are played."""

    horizon: Count | None = None
    """Steps between predictions. By default, as the run was trained for, or 1 when ensembling."""
    ensemble: NonNegative | None = None
    """Average overlapping chunks with weights exp(-ensemble * i), i = 0 the oldest. ACT uses 0.01."""
    latency: Annotated[int, Between(0)] = 0
    """Steps by which every prediction is made to arrive late, to simulate a slow policy."""
    rtc: bool = True
    """Real-time chunking: a flow policy continues the actions that play while it predicts."""
    watch: bool = False
    """Check a simulator's frames for alarms every 0.2 s, as a real robot's always are, and not only when
    the policy predicts. A shift in which something moves, such as forearm, does so by itself."""
    retries: Annotated[int, Between(0, 100)] | None = None
    """Act on the run's monitor: end when the task is done and, after an alarm, back off and try again, up to
    so many times. By default, its findings are only recorded."""

    def episode_steps(self, spec: RobotSpec) -> int:
        """Return the most steps in a rollout. A retry needs time to go back, and to come forward again."""
        return spec.episode_steps * (1 + 2 * (self.retries or 0))

    def for_policy(self, horizon: int | None) -> Self:
        """Fill in the horizon that a policy was trained for."""
        return self if self.horizon or self.ensemble is not None else replace(self, horizon=horizon)

    def require_within(self, chunk: int) -> None:
        if (self.horizon or 0) > chunk or self.latency >= chunk:
            raise RobotstackError(
                f"The policy predicts {chunk} steps at a time. "
                "Give a horizon of at most that, and a latency below it."
            )


@dataclass(frozen=True, kw_only=True)
class CommittedObservation(Observation):
    """This observation also says what the robot will do while the policy works out its answer."""

    committed: np.ndarray
    """Steps x actions, in robot units, from the observation's own step on."""


def committed_actions(observation: Observation, actions: int) -> np.ndarray:
    """Return the committed actions (steps x actions), checked. An ordinary observation has no steps."""
    if not isinstance(observation, CommittedObservation):
        return np.zeros((0, actions), np.float32)
    committed = np.asarray(observation.committed, np.float32)
    if committed.shape[1:] != (actions,) or not np.isfinite(committed).all():
        raise RobotstackError(
            f"The committed actions have the shape {committed.shape}, or hold NaN or infinity. "
            f"Give finite numbers, steps x {actions}."
        )
    return committed


class Prediction(NamedTuple):
    actions: np.ndarray
    alarms: tuple[str, ...] = ()

    @classmethod
    def of(cls, answer: "Prediction | np.ndarray") -> "Prediction":
        """A policy that never raises an alarm may answer with its actions alone."""
        return answer if isinstance(answer, cls) else cls(answer)  # type: ignore[arg-type]

    @classmethod
    def of_watcher(cls, alarms: tuple[str, ...]) -> "Prediction":
        return cls(np.zeros((0, 0)), alarms)


@dataclass(frozen=True)
class Chunk:
    step: int
    """The step of the observation that it was predicted from, which `actions[0]` belongs to."""
    actions: np.ndarray
    """Steps x actions, in robot units."""
    alarms: tuple[str, ...] = ()
    """Sentences that say why the policy doubts what it saw. A real robot plays no such chunk."""


class Predictor(Protocol):
    """A predictor runs a policy, here or elsewhere. It is given one observation at a time."""

    def reset(self) -> None:
        """Forget any prediction in progress: it belongs to an episode that is over."""

    def submit(self, step: int, observation: Observation) -> None: ...

    def poll(self) -> Chunk | None:
        """Return the answer to the last submission, once, or None while it is not ready."""


class InlinePredictor:
    """This predicts inside `submit`, so the robot waits. That suits a simulator, whose time waits too."""

    def __init__(self, predict: Callable[[Observation], Prediction | np.ndarray]) -> None:
        self._predict = predict
        self._answer: Chunk | None = None

    def reset(self) -> None:
        self._answer = None

    def submit(self, step: int, observation: Observation) -> None:
        self._answer = Chunk(step, *Prediction.of(self._predict(observation)))

    def poll(self) -> Chunk | None:
        answer, self._answer = self._answer, None
        return answer


class ChunkExecutor(Controller):
    """This plays chunks, aligned by the step that each was predicted at, and holds if they run out.

    It holds at the action that was last applied. The one that was last asked for may lie far beyond that.

    Alarms come with a chunk, and from the `watcher`, which is given an observation every `WATCH_PERIOD`
    and answers with no actions. On a real robot the first one ends the episode. A simulator plays on, so
    that its score is the same with alarms and without, and only notes them.

    In real time an answer comes a step or more after its observation, which is too late for every action of
    a short chunk. So there a short chunk's last action stands until `FRESH_FOR` has passed.

    The actions that will play before an answer comes go with its observation. A policy that continues them,
    which is real-time chunking, leaves no jump where one chunk follows another. Other policies ignore them.
    """

    def __init__(
        self,
        predictor: Predictor,
        cameras: Collection[str],
        spec: RobotSpec,
        execution: Execution,
        watcher: Predictor | None = None,
    ) -> None:
        self._predictor, self._watcher = predictor, watcher
        self._watch_period = max(1, round(WATCH_PERIOD * spec.rate_hz))  # steps
        self._cameras = cameras
        self._spec = spec
        self._execution = execution
        self._min_length = max(_MIN_FRESH_STEPS, round(FRESH_FOR * spec.rate_hz)) if spec.real_time else 1
        self._forget()

    def _forget(self) -> None:
        self._playing: list[Chunk] = []  # oldest first
        self._delayed: Chunk | None = None
        self._next_query: int | None = 0  # None while a prediction is on its way
        self._next_look: int | None = 0  # None while the watcher's answer is
        self._last_action: np.ndarray | None = None
        self._expected_delay = 0  # steps
        self._paused = False
        self.held_steps = 0
        self.alarms: tuple[str, ...] = ()
        """This episode's alarms, each once."""
        self.alarm_step: int | None = None
        """The step at which the first one arrived, from which a real robot holds."""

    def _drop_questions(self) -> None:
        self._predictor.reset()
        if self._watcher:
            self._watcher.reset()

    def reset(self) -> None:
        self._drop_questions()
        self._forget()

    def start_afresh(self) -> None:
        """Hold after a pause until a new chunk comes, and play all of it, as nothing has moved."""
        self._drop_questions()
        self._playing, self._delayed, self._paused = [], None, True
        self._next_query = self._next_look = 0

    def take_control(self, action: np.ndarray | None) -> None:
        self.start_afresh()
        self._last_action = action

    def note_applied(self, action: np.ndarray) -> None:
        self._last_action = action

    def cameras(self, step: int) -> Collection[str]:
        return self._cameras if self._query_due(step) or self._look_due(step) else ()

    def act(self, observation: Observation, step: int) -> np.ndarray | None:
        if not self._halted:
            self._ask_if_due(observation, step)
            self._collect(step)
        if not self._halted:
            self._watch(observation, step)
        if self._halted:
            # A robot that takes speeds might keep its last one, so it is first told to stand still.
            moving = not self._spec.absolute_actions and step == self.alarm_step
            return np.zeros(len(self._spec.action_names)) if moving else None
        # A policy that fetches its own frames can be asked again at once, and need not idle for a tick.
        if self._spec.real_time and not self._cameras:
            self._ask_if_due(observation, step)
        self._playing = [chunk for chunk in self._playing if step < chunk.step + len(chunk.actions)]
        if self._playing:
            self._last_action = self._blend(step)
            return self._last_action
        self.held_steps += 1
        return self._hold(observation)

    @property
    def _halted(self) -> bool:
        return self._spec.real_time and bool(self.alarms)

    def _watch(self, observation: Observation, step: int) -> None:
        if self._watcher is None:
            return
        if self._look_due(step):
            self._watcher.submit(step, observation)
            self._next_look = None
        if self._next_look is None and (seen := self._watcher.poll()):
            self._next_look = 0
            self._note_alarms(seen, step)

    def _look_due(self, step: int) -> bool:
        return self._watcher is not None and self._next_look is not None and step >= self._next_look

    def _note_alarms(self, answer: Chunk, step: int) -> None:
        if self._next_look is not None:  # a prediction has looked at its frames too
            self._next_look = max(self._next_look, answer.step + self._watch_period)
        if answer.alarms and not self.alarms:
            self.alarm_step = step
        self.alarms = tuple(dict.fromkeys([*self.alarms, *answer.alarms]))

    def _hold(self, observation: Observation) -> np.ndarray:
        if not self._spec.absolute_actions:
            return np.zeros(len(self._spec.action_names))
        if self._last_action is None:
            self._last_action = observation.qpos
        return self._last_action

    def _ask_if_due(self, observation: Observation, step: int) -> None:
        if self._query_due(step):
            self._predictor.submit(step, self._with_committed(observation, step))
            self._next_query = None

    def _query_due(self, step: int) -> bool:
        return self._next_query is not None and step >= self._next_query

    def _with_committed(self, observation: Observation, step: int) -> Observation:
        if not self._execution.rtc or self._execution.ensemble is not None:
            return observation
        if self._paused and self._spec.absolute_actions and self._last_action is not None:
            return CommittedObservation(**vars(observation), committed=self._last_action[None])
        for chunk in self._playing:  # at most one, without ensembling
            if len(committed := chunk.actions[step - chunk.step :][: self._expected_delay]):
                return CommittedObservation(**vars(observation), committed=committed)
        return observation

    def _collect(self, step: int) -> None:
        chunk = self._delayed or self._predictor.poll()
        if chunk is None or step < chunk.step + self._execution.latency:
            self._delayed = chunk
            return
        self._delayed, delay = None, step - chunk.step
        self._note_alarms(chunk, step)
        if self._paused:
            chunk, self._paused = Chunk(step, chunk.actions), False
        ensembling = self._execution.ensemble is not None
        missing = max(0, self._min_length - len(chunk.actions)) if delay else 0
        extended = Chunk(chunk.step, np.pad(chunk.actions, [(0, missing), (0, 0)], mode="edge"))
        self._playing = [*self._playing, extended] if ensembling else [extended]
        horizon = self._execution.horizon or (1 if ensembling else len(chunk.actions))
        # Ask early enough that the next chunk is here before this one ends, even if it takes twice as long.
        lead = 2 * delay
        self._expected_delay = lead if self._spec.real_time else delay
        self._next_query = chunk.step + min(horizon, len(chunk.actions) - lead)

    def _blend(self, step: int) -> np.ndarray:
        proposals = np.stack([chunk.actions[step - chunk.step] for chunk in self._playing])
        weights = np.exp(-(self._execution.ensemble or 0.0) * np.arange(len(proposals)))
        return np.average(proposals, axis=0, weights=weights)
