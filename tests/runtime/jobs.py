"""Jobs for the pool's tests, in a module that a worker can import without torch."""

import os
import sys
import time
from dataclasses import dataclass


@dataclass(frozen=True)
class Chatty:
    name: int
    questions: int
    pause: float = 0.0

    def __call__(self, robots, ask):
        time.sleep(self.pause)
        return [ask((self.name, number)) for number in range(self.questions)]


def imports_torch(robots, ask):
    import robotstack.evaluation.evaluate
    import robotstack.runtime.record  # noqa: F401

    return "torch" in sys.modules


def die(robots, ask):
    os._exit(9)
