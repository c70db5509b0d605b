"""What every kind of policy, and its checkpoint, promises."""

import dataclasses
import json
import shutil

import numpy as np
import pytest
import safetensors.torch
import torch

import robotstack as rs
from robotstack.core.registry import METHODS
from robotstack.policies.checkpoint import save_checkpoint
from robotstack.policies.runs import Progress
from tests.data.recordings import SPEC
from tests.policies.tiny import INFO, make_policy, observation


@pytest.fixture(scope="module", params=METHODS)
def policy(request):
    policy = make_policy(request.param)
    policy.reference_frames = observation(9).images
    return policy


@pytest.fixture(scope="module")
def original(policy, tmp_path_factory):
    folder = tmp_path_factory.mktemp("policy") / "checkpoint"
    save_checkpoint(folder, policy, Progress(7))
    return folder


@pytest.fixture
def saved(original, tmp_path):
    return shutil.copytree(original, tmp_path / "copy")


def edit_description(folder, change):
    content = json.loads((folder / "policy.json").read_text())
    change(content)
    (folder / "policy.json").write_text(json.dumps(content))


def edit_weights(folder, change):
    tensors = {k: v.clone() for k, v in safetensors.torch.load_file(folder / "policy.safetensors").items()}
    change(tensors)
    safetensors.torch.save_file(tensors, folder / "policy.safetensors")


def test_predicts_a_chunk_that_depends_on_every_input(policy):
    seen, other = observation(0), observation(1)
    chunk = policy.predict(seen)
    assert chunk.shape == (policy.chunk, 14) and np.isfinite(chunk).all()
    np.testing.assert_array_equal(policy.predict(seen), chunk)
    variants = [
        dataclasses.replace(seen, images=seen.images | {name: other.images[name]}) for name in INFO.cameras
    ]
    for variant in [*variants, dataclasses.replace(seen, qpos=other.qpos)]:
        assert not np.array_equal(policy.predict(variant), chunk)


def test_a_chunk_does_not_depend_on_its_batch(policy):
    seen = [observation(seed) for seed in range(3)]
    np.testing.assert_array_equal(policy.predict_batch(seen)[2], policy.predict_batch(seen[2:])[0])


def test_actions_are_in_robot_units(policy):
    scaled = make_policy(policy.method)
    scaled.set_scale("action", np.zeros(14), np.ones(14))
    expected = scaled.predict(observation()) * policy.action_std.numpy() + policy.action_mean.numpy()
    np.testing.assert_allclose(policy.predict(observation()), expected, atol=1e-6)


@pytest.mark.parametrize(
    ("change", "named"),
    [
        ({"qpos": np.zeros(7)}, "14 numbers"),
        ({"qpos": np.full(14, np.nan)}, "NaN"),
        ({"images": {"top": observation().images["top"]}}, "wrist"),
        ({"images": {name: image / 255 for name, image in observation().images.items()}}, "uint8"),
        ({"images": {name: image[:16] for name, image in observation().images.items()}}, r"\(48, 64, 3\)"),
    ],
)
def test_refuses_a_malformed_observation(policy, change, named):
    with pytest.raises(rs.RobotstackError, match=named):
        policy.predict(dataclasses.replace(observation(), **change))


def test_a_checkpoint_is_the_same_policy_and_holds_no_pickle(policy, saved):
    generator = torch.get_rng_state()
    loaded = rs.load_policy(str(saved), device="cpu")
    assert torch.equal(torch.get_rng_state(), generator)
    assert loaded.info == policy.info and loaded.config == policy.config
    np.testing.assert_equal(loaded.reference_frames, policy.reference_frames)
    np.testing.assert_allclose(loaded.predict(observation()), policy.predict(observation()), atol=1e-5)
    assert {path.suffix for path in saved.iterdir()} == {".json", ".safetensors", ".png"}


def test_checkpoints_share_a_frozen_encoder(policy, original, tmp_path):
    save_checkpoint(tmp_path / "other", policy, Progress())
    assert (tmp_path / "other/encoder.safetensors").samefile(original / "encoder.safetensors")


@pytest.mark.parametrize(
    ("change", "named"),
    [
        (lambda tensors: tensors.pop("action_std"), "lacks action_std"),
        (lambda tensors: tensors["qpos_mean"].fill_(np.inf), "infinity in qpos_mean"),
        (lambda tensors: tensors["qpos_std"].zero_(), "spread of zero"),
    ],
)
def test_refuses_broken_statistics(saved, change, named):
    edit_weights(saved, change)
    with pytest.raises(rs.RobotstackError, match=named):
        rs.load_policy(saved)


@pytest.mark.parametrize(
    ("change", "named"),
    [
        (lambda content: content.update(format_version=2), "version 2.*Upgrade"),
        (lambda content: content.update(method="os:system"), "Unknown method"),
        (lambda content: content["info"]["cameras"].update(top=[10**6, 10**6]), "size of top"),
    ],
)
def test_refuses_a_description_that_it_cannot_honour(saved, change, named):
    edit_description(saved, change)
    with pytest.raises(rs.RobotstackError, match=named):
        rs.load_policy(saved)


@pytest.mark.parametrize(
    "name", ["policy.safetensors", "encoder.safetensors", "policy.json", "reference_0.png"]
)
def test_names_a_truncated_file(saved, name):
    (saved / name).write_bytes((saved / name).read_bytes()[:100])
    with pytest.raises(rs.RobotstackError, match=name):
        rs.load_policy(saved)


@pytest.mark.parametrize(
    ("change", "named"),
    [
        ({"cameras": {"top": (48, 64)}}, "camera wrist"),
        ({"cameras": {"top": (48, 64), "wrist": (64, 64)}}, r"wrist at \(32, 32\)"),
        ({"joint_names": SPEC.joint_names[:7]}, "14 joints"),
        ({"action_names": SPEC.action_names[::-1]}, "left_waist where"),
        ({"rate_hz": 30.0}, "30 Hz"),
    ],
)
def test_refuses_a_robot_that_does_not_fit(change, named):
    fitting = dataclasses.replace(SPEC, cameras=INFO.cameras)
    INFO.require_fit(fitting)
    with pytest.raises(rs.RobotstackError, match=named):
        INFO.require_fit(dataclasses.replace(fitting, **change))
