from dataclasses import replace
from pathlib import Path

import numpy as np
import pytest

from robotstack.core.robot import RobotSpec
from robotstack.data.array_episode import ArrayEpisode
from robotstack.data.episode import SOURCE_NOTE, EpisodeInfo, episode_key
from robotstack.training.demonstrations import Demonstrations
from robotstack.training.recipes import make_config
from robotstack.training.samples import Sampling
from robotstack.training.validation import draw_split

SPEC = RobotSpec("twin", 50.0, ("a",), ("a",), (-9.0,), (9.0,), True, {}, (), 10, simulated=True)


def episode(number, source=None, spec=SPEC):
    info = EpisodeInfo(spec, operator="leader", notes={SOURCE_NOTE: episode_key(source)} if source else {})
    rows = np.full((10, 1), number / 100)
    return ArrayEpisode(Path(f"episode_{number}.hdf5"), info, {"action": rows, "qpos": rows})


SOURCES = [episode(number) for number in range(5)]
GENERATED = [episode(100 + number, SOURCES[number % 5]) for number in range(40)]


@pytest.mark.parametrize("seed", range(3))
def test_a_source_is_held_out_with_all_that_was_generated_from_it(seed):
    dataset = Demonstrations({Path("sources"): SOURCES, Path("generated"): GENERATED})
    held_out = draw_split(dataset, 0.04, seed, {}).held_out
    assert held_out == tuple(range(held_out[0], 45, 5))


@pytest.mark.parametrize(("count", "share"), [(2, 0.25), (40, 0.5)])
def test_real_episodes_get_a_quarter_of_the_draws_or_their_own_share(count, share):
    real = [episode(200 + at, spec=replace(SPEC, name="rig", simulated=False)) for at in range(count)]
    dataset = Demonstrations({Path("generated"): GENERATED, Path("real"): real})
    config = make_config("act", data=["generated", "real"])
    weights = Sampling.of(config, dataset).weights
    assert weights == pytest.approx({Path("generated"): 1 - share, Path("real"): share})
    assert Sampling.of(replace(config, data_weights=(9, 1)), dataset).weights[Path("real")] == 1
