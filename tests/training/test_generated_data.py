from dataclasses import replace
from pathlib import Path

import numpy as np
import pytest
import torch

from robotstack.core.robot import RobotSpec
from robotstack.data.array_episode import ArrayEpisode
from robotstack.data.dataset import episode_path
from robotstack.data.episode import SOURCE_NOTE, EpisodeInfo, episode_key
from robotstack.methods.act.config import ActModelConfig
from robotstack.methods.act.mlp import CameraView
from robotstack.methods.act.taught_keypoints import RealLook, TaughtKeypoints
from robotstack.training.demonstrations import Demonstrations
from robotstack.training.recipes import make_config
from robotstack.training.samples import Sampling
from robotstack.training.validation import draw_split
from tests.data.recordings import save, transitions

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


@pytest.mark.parametrize("seed", range(8))
def test_the_source_of_most_episodes_is_learned_from(seed):
    generated = [episode(100 + number, SOURCES[max(0, number - 37)]) for number in range(40)]
    dataset = Demonstrations({Path("sources"): SOURCES, Path("generated"): generated})
    held_out = draw_split(dataset, 0.05, seed, {}).held_out
    assert 0 not in held_out and 2 <= len([at for at in held_out if at >= 5]) <= 3


@pytest.mark.parametrize(("count", "share"), [(2, 0.1), (40, 0.5)])
def test_real_episodes_get_a_tenth_of_the_draws_or_their_own_share(count, share):
    real = [episode(200 + at, spec=replace(SPEC, name="rig", simulated=False)) for at in range(count)]
    dataset = Demonstrations({Path("generated"): GENERATED, Path("real"): real})
    config = make_config("act", data=["generated", "real"])
    weights = Sampling.of(config, dataset).weights
    assert weights == pytest.approx({Path("generated"): 1 - share, Path("real"): share})
    assert Sampling.of(replace(config, data_weights=(9, 1)), dataset).weights[Path("real")] == 1


def frames(places, scene):
    """Tokens of a 10 x 12 grid, with a blob at each place whose two channels sit a little apart."""
    grid = torch.cartesian_prod(torch.arange(10.0), torch.arange(12.0))
    blobs = [(-(grid - places[:, None] + shift).square().sum(2)).exp() for shift in (0.0, 0.4)]
    return scene + torch.stack([*blobs, 0.01 * torch.randn_like(blobs[0])], 2)


def test_taught_keypoints_find_an_object_in_the_twins_scene_and_in_the_real_one():
    torch.manual_seed(0)
    places, scenes = 3 + 4 * torch.rand(260, 2), 20 * torch.rand(2, 120, 3)
    shares = (places + 0.5) / torch.tensor([10, 12])
    labels = torch.stack([torch.full_like(shares, 0.5), shares], 1)  # the first object never moves
    keypoints, real, mean = TaughtKeypoints(2, (10, 12), 3), RealLook(2, (10, 12), 3), torch.zeros(120, 3)
    keypoints.teach(frames(places[:200], scenes[0]), mean, labels[:200], alike=False)
    moved = torch.tensor([0.5, -0.7])  # the real camera's view
    real.fit(frames(places[:200] + moved, scenes[1]), keypoints, shares[:10, None])
    assert keypoints.gain.count_nonzero() == 1
    for is_real, scene in enumerate(scenes):
        tokens = frames(places[200:] + is_real * moved, scene)
        found = real.places(tokens, keypoints(tokens, mean), mean)
        assert (found[:, -1] == is_real).all()
        misses = real(found)[:, :2] / keypoints.gain[0] + keypoints.centre[0] - places[200:]
        assert misses.abs().median() < 0.2  # tokens


@pytest.mark.parametrize(("notes", "steps"), [({}, 3000), ({SOURCE_NOTE: "a source"}, 9000)])
def test_the_default_act_trains_longer_on_generated_episodes_and_holds_its_last_pose(tmp_path, notes, steps):
    save(episode_path(tmp_path, 0), transitions(), info=EpisodeInfo(notes=notes))
    config = make_config("act", data=tmp_path)
    assert (config.steps, config.hold_at_end) == (steps, steps > 3000)
    assert make_config("act", data=tmp_path, preset="small").steps == 3000
    assert make_config("bc", data=tmp_path).steps == make_config("bc", data=tmp_path / "none").steps


def test_in_training_a_taught_keypoint_is_exact_or_now_and_then_lost():
    torch.manual_seed(0)
    view = CameraView(ActModelConfig(mlp=True, keypoints=2, looks=1), (4, 4), 3, told=False)
    view.keypoints.gain[0] = 1  # the second found no object
    places, cells = torch.full((4000, 4), 0.5), torch.zeros(4000, len(view.pooling), 3)
    errors = view(places, cells, torch.zeros(0))[:, :4] - places
    lost = errors.any(1)
    assert lost.float().mean() == pytest.approx(0.05, abs=0.01) and errors[lost].norm(dim=1).median() > 2
    assert not errors[:, 2:].any()
    assert torch.equal(view.eval()(places, cells, torch.zeros(0))[:, :4], places)
