"""How well `data check` ranks episodes with planted faults, among simulated demonstrations.

python benchmarks/data_ranking.py DATA

Each trial plants one episode with each fault. `varied` first gives every episode its own pace, hesitations
and tremor, as a stand-in for a person. The moved camera is the shift `camera_moved`, rendered anew.
"""

from collections import defaultdict
from contextlib import ExitStack, closing
from functools import partial
from pathlib import Path

import numpy as np
import tyro
from scipy.interpolate import CubicSpline
from scipy.ndimage import gaussian_filter1d

import robotstack as rs
from robotstack.data.array_episode import ArrayEpisode, FrameReader
from robotstack.datatools.ranking import OUTLIER_SPREADS, UNUSUAL_SPREADS, rank_episodes
from robotstack.datatools.rendering import RenderConfig, rerendered
from robotstack.robots import load_triton_first
from robotstack.runtime.environments import EnvCache

FAULTS = {
    "pause": "a pause of 1 to 3 s",
    "idle": "an idle start of 2 to 4 s",
    "jerk": "a jerk of 0.05 to 0.15 rad",
    "shaking": "a tremor of 10 to 20 mrad",
    "slow": "1.6 to 2.2 times as slow",
    "short": "cut to 35% to 60%",
    "camera": "a moved camera",
}


def held(clock, at, rows):
    return np.insert(clock, at, np.full(int(rows), clock[at]))


def tremor(random, shape, size):
    noise = gaussian_filter1d(random.normal(size=shape), 1.5, axis=0)
    return size * noise / noise.std()


def changed(episode, fault, varied, random):
    """`clock` says which of the recording's rows each new row shows."""
    rate, length = episode.rate_hz, len(episode)
    pace = random.lognormal(0, 0.12) if varied else 1.0
    clock = np.arange(0, length - 1, pace / (random.uniform(1.6, 2.2) if fault == "slow" else 1))
    for _ in range(random.poisson(1.5) if varied else 0):
        clock = held(clock, random.integers(len(clock)), rate * random.uniform(0.1, 0.5))
    clock = held(clock, 0, rate * random.uniform(0, 0.8) * varied)
    if fault == "pause":
        clock = held(clock, int(len(clock) * random.uniform(0.2, 0.7)), rate * random.uniform(1, 3))
    if fault == "idle":
        clock = held(clock, 0, rate * random.uniform(2, 4))
    if fault == "short":
        clock = clock[: int(len(clock) * random.uniform(0.35, 0.6))]
    clock = gaussian_filter1d(clock, 4, mode="nearest")  # so that a pause does not show as a jerk
    columns = {
        name: CubicSpline(np.arange(length), episode.column(name))(clock) for name in ("qpos", "action")
    }
    size = random.uniform(0.01, 0.02) if fault == "shaking" else varied * random.lognormal(np.log(0.001), 0.3)
    columns["action"] += tremor(random, columns["action"].shape, size)
    if fault == "jerk":
        row = random.integers(10, len(clock) - 10)
        columns["action"][row : row + 3, random.integers(6)] += random.uniform(0.05, 0.15)
    framed = episode.frame_rows
    nearest = framed[np.abs(clock[:, None] - framed).argmin(1)]

    def frame(camera, row):
        return episode.image(camera, int(nearest[row]))

    views = {name: FrameReader(size, partial(frame, name)) for name, size in episode.image_sizes.items()}
    return ArrayEpisode(episode.path, episode.info, columns, views)


def main(data: Path, /, trials: int = 10, seed: int = 1000):
    load_triton_first()
    dataset, nudge = rs.open_dataset(data), RenderConfig(options={"shifts": ["camera_moved"]})
    with closing(EnvCache()) as robots, ExitStack() as stack:
        for varied in (False, True):
            found, false = defaultdict(list), []
            for trial in range(trials):
                random = np.random.default_rng([seed, trial, varied])
                planted = dict(zip(random.permutation(len(dataset)).tolist(), FAULTS, strict=False))
                episodes = {}
                for position, episode in enumerate(dataset):
                    fault = planted.get(position)
                    source = rerendered(episode, nudge, robots, stack) if fault == "camera" else episode
                    episodes[position] = changed(source, fault, varied, random)
                for place, oddity in enumerate(rank_episodes(episodes)):
                    marks = [
                        place < len(FAULTS),
                        oddity.spreads >= UNUSUAL_SPREADS,
                        oddity.spreads > OUTLIER_SPREADS,
                    ]
                    (found[planted[oddity.file]] if oddity.file in planted else false).append(marks)
            print(f"{'varied' if varied else 'scripted'}: in the first {len(FAULTS)}, listed, warned of")
            for name, marks in [*((FAULTS[fault], found[fault]) for fault in FAULTS), ("no fault", false)]:
                print(f"  {name}: {np.sum(marks, 0).tolist()} of {len(marks)}", flush=True)


if __name__ == "__main__":
    tyro.cli(main)
