"""This module runs simulators in processes, each with its own OpenGL context. None of them loads torch."""

import os
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import AbstractContextManager
from dataclasses import dataclass
from multiprocessing.connection import Connection, wait
from typing import Annotated, Any, TypeVar

from robotstack.core.config import Between, bounded
from robotstack.core.process import Child
from robotstack.runtime.environments import EnvCache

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
