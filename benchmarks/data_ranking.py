"""How well `data check` finds planted faults.

python benchmarks/data_ranking.py single DATA
python benchmarks/data_ranking.py shared DATA [DATA ...]

`single` plants one episode with each fault among simulated demonstrations. `varied` first gives every episode
its own pace, hesitations and tremor, as a stand-in for a person. The moved camera is the shift
`camera_moved`, rendered anew.

`shared` plants a fault of random size, on a random joint of an arm, in all episodes of a folder and in a
random half. It also checks random subsets of the folder as it is.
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
from robotstack.data.consistency import survey_of
from robotstack.data.episode import EpisodeInfo, spec_of
from robotstack.data.formats import units
from robotstack.data.shared_faults import shared_faults
from robotstack.datatools.camera_moves import UsualView
from robotstack.datatools.ranking import OUTLIER_SPREADS, UNUSUAL_SPREADS, motion_measures, rank_episodes
from robotstack.robots import load_triton_first
from robotstack.runtime.environments import EnvCache
from robotstack.runtime.rerendering import RenderConfig, rerendered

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


def ranked(episodes):
    measures = {name: list(motion_measures(episode)) for name, episode in episodes.items()}
    sample = [episodes[at] for at in np.linspace(0, len(episodes) - 1, 15).round().astype(int)]
    for view in (UsualView(camera, sample) for camera in sample[0].cameras):
        for name, move in view.moves({name: view.look(each) for name, each in episodes.items()}).items():
            measures[name].append(move)
    return rank_episodes(measures)


def single(data: Path, /, trials: int = 10, seed: int = 1000):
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
                for place, oddity in enumerate(ranked(episodes)):
                    marks = [
                        place < len(FAULTS),
                        oddity.spreads >= UNUSUAL_SPREADS,
                        oddity.spreads > OUTLIER_SPREADS,
                    ]
                    (found[planted[oddity.file]] if oddity.file in planted else false).append(marks)
            print(f"{'varied' if varied else 'scripted'}: in the first {len(FAULTS)}, listed, warned of")
            for name, marks in [*((FAULTS[fault], found[fault]) for fault in FAULTS), ("no fault", false)]:
                print(f"  {name}: {np.sum(marks, 0).tolist()} of {len(marks)}", flush=True)


def shared_plants(random, rate, arm):
    """By its description, the kind of finding that each plant should get, and what it does to an episode."""
    joint, other = random.choice(arm, 2, replace=False)
    only, order = np.arange(arm.max() + 1) == joint, np.arange(arm.max() + 1)
    order[[joint, other]] = other, joint
    rows, offset = round(rate * random.uniform(0.2, 1)), random.choice([-1, 1]) * random.uniform(0.1, 0.5)
    wait, noise = round(rate * random.uniform(1.2, 4)), random.uniform(0, 0.003)

    def of_arm(change):
        return lambda action, qpos: (np.c_[change(action[:, : len(only)]), action[:, len(only) :]], qpos)

    def shifted(values, by):
        return values[np.clip(np.arange(len(values)) + by, 0, len(values) - 1)]

    def waiting(values):
        return np.r_[values[0] + random.normal(0, noise, (wait, values.shape[1])), values]

    return {
        "the action copies the joints": ("copy", lambda action, qpos: (qpos, qpos)),
        "actions 0.2 to 1 s late": ("lag", lambda action, qpos: (shifted(action, -rows), qpos)),
        "actions 0.2 to 1 s early": ("lag", lambda action, qpos: (shifted(action, rows), qpos)),
        "an offset of 0.1 to 0.5 rad": ("offset", of_arm(lambda action: action + offset * only)),
        "a sign": ("sign", of_arm(lambda action: np.where(only, -action, action))),
        "two actions crossed": ("order", of_arm(lambda action: action[:, order])),
        "a wait of 1.2 to 4 s": ("wait", lambda action, qpos: (waiting(action), waiting(qpos))),
    }


def shared(folders: list[Path], /, trials: int = 10, seed: int = 2000):
    found, alarms, random = defaultdict(list), [], np.random.default_rng(seed)
    for folder in folders:
        dataset = rs.open_dataset(folder)
        pairs, info = [(each.action, each.qpos) for each in dataset], EpisodeInfo(spec_of(dataset[0]))
        arm = np.flatnonzero(~units.hands(dataset.action_names))

        def kinds(pairs, info=info):
            episodes = (ArrayEpisode(Path(), info, {"action": a, "qpos": qpos}) for a, qpos in pairs)
            return {fault.kind for fault in shared_faults(survey_of(enumerate(episodes)))}

        for _ in range(trials):
            for name, (kind, plant) in shared_plants(random, dataset.rate_hz, arm).items():
                half = random.permutation(len(pairs)) < len(pairs) / 2
                some = [plant(*pair) if chosen else pair for pair, chosen in zip(pairs, half, strict=True)]
                every = kinds(plant(*pair) for pair in pairs), kinds(some)
                found[name].append([[kind in own, bool(own)] for own in every])
                subset = random.permutation(len(pairs))[: random.integers(4, len(pairs) + 1)]
                alarms.append(bool(kinds(pairs[at] for at in subset)))
    print("In all episodes, and in half: named rightly, and warned of at all")
    for name, marks in found.items():
        print(f"  {name}: {np.sum(marks, 0).tolist()} of {len(marks)}")
    print(f"Subsets as they are with an alarm: {sum(alarms)} of {len(alarms)}")


if __name__ == "__main__":
    tyro.extras.subcommand_cli_from_dict({"single": single, "shared": shared})
