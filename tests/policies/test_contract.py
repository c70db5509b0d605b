"""What every kind of policy, and its checkpoint, promises."""

import dataclasses
import json
import shutil

import numpy as np
import pytest
import safetensors.torch

import robotstack as rs
from robotstack.policies.checkpoint import save_checkpoint
from robotstack.policies.runs import Progress
from robotstack.testing.policy import INFO, PolicyContract, random_observation
from tests.data.recordings import SPEC
from tests.policies.tiny import CONFIGS, make_policy


class TestBuiltIn(PolicyContract):
    @pytest.fixture(params=CONFIGS)
    def policy(self, request):
        return make_policy(request.param)


class TestOnPrivilegedState(PolicyContract):
    @pytest.fixture
    def policy(self):
        return make_policy("bc", info=dataclasses.replace(INFO, cameras={}, joint_names=(), state_size=3))


@pytest.fixture(scope="module")
def policy():
    policy = make_policy("act")
    policy.reference_frames = random_observation(9).images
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


def test_checkpoints_share_a_frozen_encoder(policy, original, tmp_path):
    save_checkpoint(tmp_path / "other", policy, Progress())
    assert (tmp_path / "other/encoder.safetensors").samefile(original / "encoder.safetensors")


@pytest.mark.parametrize(
    ("change", "named"),
    [
        (lambda tensors: tensors.pop("action_std"), "lacks action_std"),
        (lambda tensors: tensors["qpos_mean"].fill_(np.inf), "infinity in qpos_mean"),
        (lambda tensors: tensors["qpos_std"].zero_(), "deviation of zero"),
    ],
)
def test_refuses_broken_statistics(saved, change, named):
    edit_weights(saved, change)
    with pytest.raises(rs.RobotstackError, match=named):
        rs.load_policy(saved)


@pytest.mark.parametrize(
    ("change", "named"),
    [
        (lambda content: content.update(format_version=3), "version 3.*Upgrade"),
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
        ({"cameras": {"top": (48, 64), "wrist": (64, 64)}}, "wrist is 32 x 32 for the policy"),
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
