"""This module runs a policy in its own process, so the control tick neither waits nor loads torch."""

import threading
import time
from collections import deque
from collections.abc import Callable
from concurrent.futures import Future, ThreadPoolExecutor
from dataclasses import fields, replace
from functools import partial
from multiprocessing.connection import Connection
from pathlib import Path
from queue import SimpleQueue
from typing import Any

import numpy as np

from robotstack.core.chunks import Chunk, Prediction
from robotstack.core.clock import Clock
from robotstack.core.messages import RobotstackError
from robotstack.core.process import Child, Outbox
from robotstack.core.robot import Observation
from robotstack.hardware.clock import yield_to_control_loop
from robotstack.hardware.frame_ring import FrameRing, RingHandle
from robotstack.policies.info import WARM_UP_CALLS, WarmUpObservation
from robotstack.runtime.pool import core_count
from robotstack.serving.client import RemotePolicy, Server, ServerError

STALLED_AFTER = 5.0
"""Seconds without an answer until the command fails. The arms hold as soon as their actions run out."""
_SERVER_TIMEOUT = 3.0  # seconds, in real time: below STALLED_AFTER, so that the message names the server

Predict = Callable[[Observation], Prediction | np.ndarray]
Watch = Callable[[Observation], tuple[str, ...]]
Rings = dict[str, RingHandle]
_Answer = Prediction | np.ndarray | ServerError
_PREDICTIONS, _LOOKS = range(2)  # the two lanes to the policy's process


def load_predict(
    source: Path | Server, device: str = "auto", real_time: bool = False
) -> tuple[Predict, Watch | None]:
    """Load a checkpoint's folder, or connect to a server. Call this in the policy's process."""
    policy: Any
    if isinstance(source, Server):
        policy = RemotePolicy(source, _SERVER_TIMEOUT) if real_time else RemotePolicy(source)
    else:
        from robotstack.policies.checkpoint import load_policy

        policy = load_policy(source, device=device)
    return lambda observation: Prediction(policy.predict(observation), policy.alarms), policy.watcher()


class _Lane:
    """A lane is a `Predictor` for one kind of question. With no clock it waits for each answer."""

    def __init__(
        self, number: int, child: Child, outbox: Outbox, answers: list[deque[_Answer]], clock: Clock | None
    ) -> None:
        """`answers` holds, for every lane, those that have been received and not yet polled."""
        self._number, self._child, self._outbox = number, child, outbox
        self._answers, self._clock = answers, clock
        self._now = clock.now if clock else time.perf_counter
        self._asked: tuple[int, float] | None = None
        self._stale = 0
        self.latencies: list[float] = []
        """Seconds from each submission to the poll that returned its answer."""

    def reset(self) -> None:
        if self._asked:
            self._stale += 1
        self._asked = None

    def submit(self, step: int, observation: Observation) -> None:
        self._asked = (step, self._now())
        self._outbox.post((self._number, observation))

    def poll(self) -> Chunk | None:
        if not self._asked:
            return None
        step, asked_at = self._asked
        if (answer := self._receive(wait=self._clock is None)) is not None:
            self.latencies.append(self._now() - asked_at)
            return Chunk(step, *answer)
        if self._now() - asked_at > STALLED_AFTER:
            raise RobotstackError(
                f"The policy has not answered for {STALLED_AFTER:g} s. The arms hold. "
                "Run it on a GPU, or free the machine of other work."
            )
        return None

    def ask(self, observation: Observation) -> Prediction:
        """Wait for the answer, however long it takes."""
        self.reset()
        self.submit(0, observation)
        answer = self._receive(wait=True)
        assert answer is not None
        return answer

    def _receive(self, wait: bool) -> Prediction | None:
        own = self._answers[self._number]
        while own or wait or self._child.ready():
            if not own:
                lane, answer = self._child.receive()
                self._answers[lane].append(answer)
            elif self._stale:
                own.popleft()
                self._stale -= 1
            else:
                self._asked, answer = None, own.popleft()
                if isinstance(answer, ServerError):
                    raise answer
                return self._checked(Prediction.of(answer))
        return None

    def _checked(self, answer: Prediction) -> Prediction:
        return answer


class ProcessPredictor(_Lane):
    """This is a `Predictor` in a child process. With no clock it waits for each answer, for a simulator."""

    def __init__(
        self,
        load: Callable[[], Predict | tuple[Predict, Watch | None]],
        actions: int,
        clock: Clock | None,
        rings: Rings | None = None,
    ) -> None:
        """The child fetches a rig's frames from `rings`. Copying and sending them would delay the tick."""
        threads = {"OMP_NUM_THREADS": str(max(1, core_count() - 1))}  # the tick keeps a core
        child = Child("policy", _serve, load, clock, rings or {}, env=threads)
        super().__init__(_PREDICTIONS, child, Outbox(child), [deque(), deque()], clock)
        self._actions = actions
        self.watcher: _Lane | None = None
        """After the warm-up, what checks frames beside the predictions, if the policy can raise alarms."""

    def warm_up(self, observation: Observation) -> int:
        """Wait until the policy is loaded and has its speed, and return the length of its chunks."""
        given = {field.name: getattr(observation, field.name) for field in fields(Observation)}
        seen = WarmUpObservation(**given)
        for _ in range(WARM_UP_CALLS):
            actions = self.ask(seen).actions
        if self.watcher is None and self._answers[_LOOKS]:
            self._answers[_LOOKS].clear()
            self.watcher = _Lane(_LOOKS, self._child, self._outbox, self._answers, self._clock)
        if self.watcher:
            self.watcher.ask(seen)
        return len(actions)

    def close(self) -> None:
        self._outbox.close(grace=0.5)

    def _checked(self, answer: Prediction) -> Prediction:
        actions = np.asarray(answer.actions, np.float64)
        if actions.ndim != 2 or actions.shape[1] != self._actions or not len(actions):
            problem = f"the shape {actions.shape}, not steps x {self._actions}"
        elif not np.isfinite(actions).all():
            problem = "NaN or infinity"
        else:
            return Prediction(actions, answer.alarms)
        raise RobotstackError(f"The policy gave {problem}. None of it was sent to the robot. Train it again.")


def _serve(
    parent: Connection,
    load: Callable[[], Predict | tuple[Predict, Watch | None]],
    clock: Clock | None,
    handles: Rings,
) -> None:
    """This thread predicts, since a GPU belongs to the one that loaded. Another watches meanwhile."""
    loaded = load()  # at full priority, since nothing moves yet
    predict, watch = loaded if isinstance(loaded, tuple) else (loaded, None)
    rings = {camera: FrameRing(handle) for camera, handle in handles.items()}
    if clock:  # a simulator waits for the policy, and gains nothing from its yielding
        yield_to_control_loop(clock)
    sending, lookout = threading.Lock(), ThreadPoolExecutor(1)
    work: SimpleQueue[Callable[[], object]] = SimpleQueue()

    def answer(lane: int, seen: Observation) -> None:
        if rings:
            seen = replace(seen, images={camera: ring.latest().image for camera, ring in rings.items()})
        try:
            reply: _Answer = Prediction.of_watcher(watch(seen)) if watch and lane == _LOOKS else predict(seen)
        except ServerError as error:  # this process goes on, since the server may come back
            reply = error
        with sending:
            parent.send((lane, reply))

    def listen() -> None:
        # A future's `result` raises its error in the predicting thread, from which it reaches the parent.
        try:
            while True:
                lane, seen = parent.recv()
                if lane == _LOOKS:
                    lookout.submit(answer, lane, seen).add_done_callback(lambda done: work.put(done.result))
                else:
                    work.put(partial(answer, lane, seen))
        except Exception as error:
            (failed := Future[None]()).set_exception(error)
            work.put(failed.result)

    if watch:  # an answer that nobody asked for tells the parent of this lane
        parent.send((_LOOKS, Prediction.of_watcher(())))
    threading.Thread(target=listen, daemon=True).start()
    with lookout:
        while True:
            work.get()()
