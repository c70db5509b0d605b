"""`robotstack doctor`, on this machine and on played ones."""

import gc
import tomllib
from pathlib import Path

import pytest
import torch

from robotstack import doctor
from robotstack.calibration.checkup import Finding
from robotstack.core.messages import EXTRAS
from robotstack.policies import acceleration
from robotstack.policies.acceleration import Accelerator
from tests.commands import call, refusal
from tests.policies import tiny
from tests.training.played_gpu import PlayedGpu, PlayedGraph


@pytest.fixture
def gpu(monkeypatch):
    encoder = doctor.make_encoder
    monkeypatch.setattr(doctor, "make_encoder", lambda _: encoder(tiny.RESNET))
    monkeypatch.setattr(doctor, "_opengl", lambda _: Finding(True, "OpenGL: played."))
    monkeypatch.setattr(gc, "collect", int)
    monkeypatch.setattr(torch, "compile", lambda function, dynamic: function)
    return PlayedGpu(monkeypatch)


def failures():
    return [finding.message for finding in doctor.check_machine("cpu") if not finding.ok]


@pytest.mark.slow
def test_this_machine_is_ready(capsys):
    assert call("doctor", "--device", "cpu") == 0
    said = capsys.readouterr().out
    assert f"updates in {Accelerator('cpu').precision}" in said and "through egl" in said


def test_each_fallback_is_a_failure_with_its_fix_and_the_results_still_agree(gpu, monkeypatch, capsys):
    def fail(reason):
        raise RuntimeError(reason)

    monkeypatch.setattr(torch, "compile", lambda *_, **__: fail("fatal error: Python.h: No such file"))
    monkeypatch.setattr(torch.cuda, "CUDAGraph", lambda: fail("operation not supported"))
    assert call("doctor") == 2
    lines = capsys.readouterr().out.splitlines()
    capture, compiling = (line for line in lines if line.startswith("FAIL"))
    assert "operation not supported" in capture and "Update NVIDIA's driver" in capture
    assert "Python.h" in compiling and "install build-essential python3-dev" in compiling
    assert "differ by 0.00%, and the gradients' cosine is 1.0000" in lines[-2] and "within 0 " in lines[-1]


@pytest.mark.slow
def test_bf16_passes_and_a_graph_that_replays_nothing_is_caught(gpu, monkeypatch):
    gpu.precision = "bf16"
    assert not failures()
    monkeypatch.setattr(PlayedGraph, "replay", lambda _: None)
    update, prediction = failures()
    assert update.startswith("Update") and prediction.startswith("Prediction") and "--eager" in update


def test_a_gpu_that_pytorch_cannot_use_is_a_failure(monkeypatch, tmp_path):
    def too_old():
        raise RuntimeError("The NVIDIA driver on your system is too old")

    cpu = Accelerator("cpu")
    monkeypatch.setattr(torch.cuda, "device_count", int)
    monkeypatch.setattr(doctor, "NVIDIA_DRIVER", tmp_path / "absent")
    assert doctor._device(cpu, "auto").ok
    monkeypatch.setattr(doctor, "NVIDIA_DRIVER", tmp_path)
    monkeypatch.setattr(torch.version, "cuda", None)
    assert "built without CUDA" in doctor._device(cpu, "auto").message and doctor._device(cpu, "cpu").ok
    monkeypatch.setattr(torch.cuda, "device_count", lambda: 1)
    monkeypatch.setattr(torch.cuda, "current_device", too_old)
    monkeypatch.setattr(acceleration, "_said", set())
    found = doctor._device(cpu, "auto")
    assert not found.ok and "too old" in found.message and "Update NVIDIA's driver" in found.message


def test_a_broken_backend_cache_or_device_is_explained(monkeypatch, tmp_path, capsys):
    monkeypatch.setenv("MUJOCO_GL", "vulkan")
    found = doctor._opengl(Accelerator("cpu"))
    assert not found.ok and "Choose from: egl" in found.message
    (tmp_path / "file").touch()
    monkeypatch.setenv("ROBOTSTACK_CACHE", str(tmp_path / "file"))
    assert not doctor._cache().ok
    assert "no device cuda:99" in refusal(capsys, "doctor", "--device", "cuda:99")


def test_every_extra_is_reported(monkeypatch):
    offered = tomllib.loads(Path("pyproject.toml").read_text())["project"]["optional-dependencies"]
    assert set(EXTRAS) == set(offered) - {"all", "dev"}
    monkeypatch.setattr(doctor, "find_spec", lambda module: module != "cv2")
    assert "Not installed: hardware." in doctor._extras().message
