"""The stages of training that a study schedules as jobs of their own. Importing this needs no torch."""

import os
import shutil
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from dataclasses import replace
from pathlib import Path
from typing import cast

from robotstack.policies.runs import REPLAY_FOLDER
from robotstack.training.config import ImitationConfig, RunConfig
from robotstack.training.recipes import train


def encode_frames(config: RunConfig) -> None:
    """Fill the feature cache for a config that `caches`, and train nothing."""
    from robotstack.training.imitation import cache_features

    assert isinstance(config, ImitationConfig)
    cache_features(config)


def train_together(configs: Sequence[RunConfig]) -> None:
    """One config of any kind, or several `stackable` ones that differ only in `seed`, `demos` and `out`."""
    from robotstack.training.imitation import imitate

    # Many jobs share one recording, and each would start a simulator only to replay it again.
    configs = [
        replace(each, replay_demos=each.replay_demos or 0) if isinstance(each, ImitationConfig) else each
        for each in configs
    ]
    if len(configs) == 1:
        train(configs[0])
    else:
        imitate(*cast(Sequence[ImitationConfig], configs))


def discard_replay(run: Path) -> None:
    """Free the disk of a finished run's replay buffer, if it has one. It cannot be continued after this."""
    shutil.rmtree(run / REPLAY_FOLDER, ignore_errors=True)


@contextmanager
def caches_in(folder: Path) -> Iterator[None]:
    """Keep cached features and frozen encoders under this folder, in this process and its children."""
    variables = {f"ROBOTSTACK_CACHE_{name.upper()}": str(folder / name) for name in ("features", "frozen")}
    before = {name: os.environ[name] for name in variables if name in os.environ}
    os.environ.update(variables)
    try:
        yield
    finally:
        for name in variables:
            del os.environ[name]
        os.environ.update(before)
