"""This module runs a policy in its own process, so the control tick neither waits nor loads torch."""

import time
from collections.abc import Callable
from dataclasses import fields, replace
from multiprocessing.connection import Connection
from pathlib import Path
from typing import Any

import numpy as np

from robotstack.core.chunks import Chunk
from robotstack.core.clock import Clock
from robotstack.core.messages import RobotstackError
from robotstack.core.process import Child, Outbox
from robotstack.core.robot import Observation
from robotstack.hardware.clock import yield_to_control_loop
from robotstack.hardware.frame_ring import FrameRing, RingHandle
from robotstack.policies.info import WARM_UP_CALLS, Prediction, WarmUpObservation
from robotstack.runtime.pool import core_count
from robotstack.serving.client import RemotePolicy, Server, ServerError

STALLED_AFTER = 5.0
"""Seconds without an answer until the command fails. The arms hold as soon as their actions run out."""
_SERVER_TIMEOUT = 3.0  # seconds, in real time: below STALLED_AFTER, so that the message names the server

Predict = Callable[[Observation], Prediction | np.ndarray]
"""A policy that never raises an alarm may return the actions alone."""
Rings = dict[str, RingHandle]


def load_predict(source: Path | Server, device: str = "auto", real_time: bool = False) -> Predict:
    """Load a checkpoint's folder, or connect to a server. Call this in the policy's process."""
    policy: Any
    if isinstance(source, Server):
        policy = RemotePolicy(source, _SERVER_TIMEOUT) if real_time else RemotePolicy(source)
    else:
        from robotstack.policies.checkpoint import load_policy

        policy = load_policy(source, device=device)
    return lambda observation: Prediction(policy.predict(observation), policy.alarms)


class ProcessPredictor:
    """This is a `Predictor` in a child process. With no clock it waits for each answer, for a simulator."""

    def __init__(
        self, load: Callable[[], Predict], actions: int, clock: Clock | None, rings: Rings | None = None
    ) -> None:
        """The child fetches a rig's frames from `rings`. Copying and sending them would delay the tick."""
        self._actions, self._clock = actions, clock
        threads = {"OMP_NUM_THREADS": str(max(1, core_count() - 1))}  # the tick keeps a core
        self._child = Child("policy", _serve, load, clock, rings or {}, env=threads)
        self._outbox = Outbox(self._child)
        self._asked: tuple[int, float] | None = None
        self._stale = 0
        self._now = clock.now if clock else time.perf_counter
        self.latencies: list[float] = []
        """Seconds from each submission to the poll that returned its chunk."""

    def warm_up(self, observation: Observation) -> int:
        """Wait until the policy is loaded and has its speed, and return the length of its chunks."""
        seen = {field.name: getattr(observation, field.name) for field in fields(Observation)}
        for _ in range(WARM_UP_CALLS):
            self._outbox.post(WarmUpObservation(**seen))
            actions = self._checked(self._child.receive()).actions
        return len(actions)

    def reset(self) -> None:
        if self._asked:
            self._stale += 1
        self._asked = None

    def submit(self, step: int, observation: Observation) -> None:
        self._asked = (step, self._now())
        self._outbox.post(observation)

    def poll(self) -> Chunk | None:
        while self._asked and (self._clock is None or self._child.ready()):
            answer = self._child.receive()
            if not self._stale:
                (step, asked_at), self._asked = self._asked, None
                chunk = Chunk(step, *self._checked(answer))
                self.latencies.append(self._now() - asked_at)
                return chunk
            self._stale -= 1
        if self._asked and self._clock and self._clock.now() - self._asked[1] > STALLED_AFTER:
            raise RobotstackError(
                f"The policy has not answered for {STALLED_AFTER:g} s. The arms hold. "
                "Run it on a GPU, or free the machine of other work."
            )
        return None

    def close(self) -> None:
        self._outbox.close(grace=0.5)

    def _checked(self, answer: Prediction | np.ndarray | ServerError) -> Prediction:
        if isinstance(answer, ServerError):
            raise answer
        given, alarms = answer if isinstance(answer, Prediction) else Prediction(answer)
        actions = np.asarray(given, np.float64)
        if actions.ndim != 2 or actions.shape[1] != self._actions or not len(actions):
            problem = f"the shape {actions.shape}, not steps x {self._actions}"
        elif not np.isfinite(actions).all():
            problem = "NaN or infinity"
        else:
            return Prediction(actions, alarms)
        raise RobotstackError(f"The policy gave {problem}. None of it was sent to the robot. Train it again.")


def _serve(parent: Connection, load: Callable[[], Predict], clock: Clock | None, handles: Rings) -> None:
    predict = load()  # at full priority, since nothing moves yet
    rings = {camera: FrameRing(handle) for camera, handle in handles.items()}
    if clock:  # a simulator waits for the policy, and gains nothing from its yielding
        yield_to_control_loop(clock)
    while True:
        seen = parent.recv()
        if rings:
            seen = replace(seen, images={camera: ring.latest().image for camera, ring in rings.items()})
        try:
            parent.send(predict(seen))
        except ServerError as error:  # this process goes on, since the server may come back
            parent.send(error)
