"""ONNX files against the runs that they came from, and the JPEG arithmetic against libjpeg."""

import dataclasses
import json
import os
import subprocess
import sys

import numpy as np
import onnxruntime
import pytest
import torch

import robotstack as rs
from robotstack.core.chunks import CommittedObservation
from robotstack.data.images import Jpeg, as_stored
from robotstack.methods.bc.policy import Bc
from robotstack.policies.base import Policy
from robotstack.policies.checkpoint import save_checkpoint
from robotstack.policies.jpeg import JpegMatching, JpegRoundTrip
from robotstack.policies.runs import Progress
from robotstack.serving.client import RemotePolicy, find_server
from robotstack.serving.export import onnx_inputs
from robotstack.serving.server import serving
from robotstack.testing.policy import INFO, random_observation
from robotstack.training.hardening import randomisation
from robotstack.training.hardening.harden import harden
from robotstack.training.recipes import make_config, train
from tests.commands import call, refusal
from tests.hardening import scenes
from tests.policies.test_flow import TINY, make_flow
from tests.policies.tiny import RESNET, VIT, make_policy

ALOHAS = Jpeg(50, "420", swapped=True)
STATE = dataclasses.replace(INFO, cameras={}, joint_names=(), state_size=3)
WITHOUT_TORCH = """
import sys
sys.modules.update(torch=None, robotstack=None, onnx=None)
import numpy, onnxruntime
(actions,) = onnxruntime.InferenceSession("policy.onnx").run(["actions"], dict(numpy.load("inputs.npz")))
numpy.save("actions.npy", actions)
"""
RECORDS_ITS_IMPORT = """
import os
print(os.environ.get("ORT_DISABLE_TELEMETRY"), flush=True)
os._exit(0)
"""


def saved(policy, folder):
    save_checkpoint(folder / "run", policy, Progress())
    return folder / "run"


@pytest.mark.parametrize("jpeg", [Jpeg(), ALOHAS, Jpeg(75, "422")])
@pytest.mark.parametrize("size", [(48, 64), (13, 21), (18, 10), (9, 4), (1, 1)])
def test_the_jpeg_arithmetic_gives_libjpegs_pixels_exactly(size, jpeg):
    noise = np.random.default_rng(0).integers(0, 256, (*size, 3), np.uint8)
    for frame in (noise, noise // 16 + 100, noise // 128 * 255):
        np.testing.assert_array_equal(JpegRoundTrip(jpeg)(torch.from_numpy(frame)), as_stored(frame, jpeg))


@pytest.mark.slow
@pytest.mark.parametrize(
    ("method", "encoder", "info"),
    [
        ("act", RESNET, INFO),
        ("flow", RESNET, INFO),
        ("bc", VIT, dataclasses.replace(INFO, joint_names=())),
        ("drqv2", RESNET, INFO),
        ("bc", RESNET, STATE),
    ],
)
def test_a_file_gives_the_runs_actions_without_torch(method, encoder, info, tmp_path):
    policy = make_flow(info) if method == "flow" else make_policy(method, encoder, info)
    if method in ("act", "flow"):
        policy.set_transforms([JpegMatching(Jpeg() if method == "act" else ALOHAS, policy)])
    run = saved(policy, tmp_path)
    assert call("export", run, "--to", "onnx", "--out", tmp_path / "policy.onnx") == 0
    policy, observations = rs.load_policy(run), [random_observation(seed, info) for seed in (1, 2, 3)]
    np.savez(tmp_path / "inputs.npz", **onnx_inputs(policy, observations))
    subprocess.run([sys.executable, "-c", WITHOUT_TORCH], cwd=tmp_path, check=True)
    expected = [policy.predict(seen, seed=0) for seen in observations]
    np.testing.assert_allclose(np.load(tmp_path / "actions.npy"), expected, atol=1e-4)
    session = onnxruntime.InferenceSession(tmp_path / "policy.onnx")
    assert {value.name for value in session.get_inputs()} - {"state"} == {"qpos", *info.cameras}
    metadata = json.loads(session.get_modelmeta().custom_metadata_map["robotstack"])
    assert (metadata["rate_hz"], metadata["action_names"]) == (50, list(info.action_names))
    assert b"robotstack/" not in (tmp_path / "policy.onnx").read_bytes()  # no path of this computer
    if method == "flow":
        seen = CommittedObservation(**vars(observations[0]), committed=expected[1][:2])
        with policy.accelerator.seeded(7):
            given = {"noise": policy.optional_inputs()["noise"].numpy(), "committed": expected[1][None]}
        given |= {"committed_steps": np.float32([2])} | onnx_inputs(policy, [seen])
        np.testing.assert_allclose(session.run(None, given)[0][0], policy.predict(seen, seed=7), atol=1e-4)


@pytest.mark.slow
def test_a_step_outside_the_network_is_refused_and_not_left_out(tmp_path, monkeypatch, capsys):
    monkeypatch.setattr(Bc, "predict", lambda self, seen: Policy.predict(self, seen) + 0.01)
    run = saved(make_policy("bc", info=STATE), tmp_path)
    message = refusal(capsys, "export", run, "--out", tmp_path / "policy.onnx")
    assert "the method bc" in message and "by 0.01" in message and not (tmp_path / "policy.onnx").exists()


@pytest.mark.slow
def test_onnxruntime_is_told_to_report_nothing_before_anything_imports_it(tmp_path):
    (tmp_path / "onnxruntime.py").write_text(RECORDS_ITS_IMPORT)  # a stand-in, which is found first
    run = saved(make_policy("bc", info=STATE), tmp_path)
    env = {name: value for name, value in os.environ.items() if name != "ORT_DISABLE_TELEMETRY"}
    env["PYTHONPATH"] = str(tmp_path)
    command = [sys.executable, "-m", "robotstack", "export", run, "--out", "policy.onnx"]
    assert subprocess.check_output(command, cwd=tmp_path, env=env, text=True) == "1\n"


def test_what_cannot_be_written_is_refused_before_the_work(tmp_path, capsys):
    run = saved(make_policy("bc", info=dataclasses.replace(INFO, cameras={"actions": (32, 32)})), tmp_path)
    assert "the camera actions" in refusal(capsys, "export", run, "--out", tmp_path / "policy.onnx")
    assert "exists already" in refusal(capsys, "export", run, "--out", run / "policy.json")


@pytest.mark.slow
def test_a_flow_run_is_hardened_served_and_exported(tmp_path, monkeypatch):
    monkeypatch.setattr(randomisation, "_BANK", 12)
    data = scenes.write(tmp_path / "data", 3, top=scenes.frame, wrist=scenes.wrist_frame)
    run = train(make_config("flow", data=data, out=tmp_path / "run", encoder=RESNET, model=TINY, steps=2))
    hard = harden(run, data, tmp_path / "hard", steps=10, tune_steps=3, correct_steps=2)
    policy = rs.load_policy(hard)
    seen = rs.Observation(scenes.pose(0), {"top": scenes.frame(0, 0), "wrist": scenes.wrist_frame(0, 0)})
    with serving(hard, port=0) as address:
        served = RemotePolicy(find_server(address)).predict(seen, seed=0)
    np.testing.assert_array_equal(served, policy.predict(seen, seed=0))
    assert call("export", hard, "--out", tmp_path / "policy.onnx") == 0
