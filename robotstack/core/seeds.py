"""The ranges of scene seeds are kept apart, so that no policy is scored on a start that it learned from."""

import itertools
from collections.abc import Collection
from typing import Annotated

from robotstack.core.config import Between
from robotstack.core.messages import RobotstackError

MAX_SEED = 2**32 - 1

Seed = Annotated[int, Between(0, MAX_SEED)]

DEMONSTRATION_SEED = 0
"""Recording counts up from here, unless it is given a seed."""
GENERATION_SEED = 1_000_000
"""Generated demonstrations count up from here."""
SELECTION_SEED = 1_000_000_000
"""Rollouts that choose among checkpoints count up from here."""
EVALUATION_SEED = 2_000_000_000
"""Reported rollouts count up from here."""


def check_seed(seed: int) -> int:
    if not 0 <= seed <= MAX_SEED:
        raise RobotstackError(f"The seed is {seed}; give one from 0 to {MAX_SEED}.")
    return int(seed)


def unseen_seeds(first: int, count: int, seen: Collection[int]) -> list[int]:
    """Return seeds that count up from `first`, and pass over those of the demonstrations."""
    taken = set(seen)
    fresh = (check_seed(seed) for seed in itertools.count(first) if seed not in taken)
    return list(itertools.islice(fresh, count))
