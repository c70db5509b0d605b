"""What goes wrong on GPUs, played on the CPU. test_gpu.py needs a real one."""

import copy
import ctypes
import dataclasses
import gc
import os
import sys
import weakref
from functools import partial
from types import SimpleNamespace

import numpy as np
import pytest
import torch
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves

import robotstack as rs
from robotstack.cli.main import explain
from robotstack.encoders.config import EncoderConfig
from robotstack.encoders.hf_models import build_hf_encoder
from robotstack.methods.act.config import ActTrainConfig
from robotstack.methods.drqv2.config import DRQ_PRESETS
from robotstack.methods.drqv2.learner import DrqLearner
from robotstack.policies import acceleration
from robotstack.policies.acceleration import Accelerator, memory_advice
from robotstack.policies.graphs import WARM_UP_CALLS
from robotstack.sim import opengl
from robotstack.studies.config import Resources
from robotstack.studies.runners import _cluster_share
from robotstack.testing.policy import INFO, random_batch, random_observation, untrained_policy
from robotstack.training.distributed import ProcessGroup
from robotstack.training.learner import Learner
from tests.policies import tiny
from tests.training.played_gpu import PlayedGpu
from tests.training.rl import test_rules
from tests.training.runs import train_act

CALLS = 5  # three warm up, the fourth is captured, and one more follows
BLIND = dataclasses.replace(INFO, cameras={})  # which is much quicker to record


@pytest.fixture
def gpu(monkeypatch):
    monkeypatch.setattr(gc, "collect", int)  # which takes long in a process that has run many tests
    return PlayedGpu(monkeypatch)


def trained(eager=False, compiled=False, change=lambda policy: None):
    """The weights and the mean losses after some updates, with dropout and the latent's noise."""
    accelerator = Accelerator(eager=eager)
    change(policy := tiny.make_policy("act", info=BLIND, dropout=0.1).run_on(accelerator))
    learner = Learner(policy, ActTrainConfig(), ProcessGroup(accelerator), compiled)
    for step in range(CALLS):
        learner.update([random_batch(policy, 2, seed=step)], step)
    return policy.state_dict(), learner.take_losses()


def assert_same(found, expected):
    torch.testing.assert_close(found, expected, rtol=0, atol=0)


def test_graphed_updates_equal_eager_ones(gpu, capsys):
    assert_same(trained(), trained(eager=True))
    assert gpu.replays == CALLS - 3 and not capsys.readouterr().err


def test_a_loss_that_reads_a_value_trains_eagerly_and_is_reported_once(gpu, capsys):
    def read_the_loss(policy):
        plain = policy.losses
        policy.losses = lambda batch: (losses := plain(batch), losses["loss"].item())[0]

    assert_same(trained(change=read_the_loss), trained(eager=True))
    read = Accelerator().graphed(lambda batch: {"y": torch.tensor(batch["x"].item())})
    assert [read({"x": torch.tensor(n)})["y"] for n in range(CALLS)] == list(range(CALLS))
    said = capsys.readouterr().err
    assert said.count("warning") == 1 and "not permitted when stream is capturing" in said
    assert gpu.replays == 0 and gpu.stream is None


def test_a_capture_that_fails_after_both_optimisers_loses_and_repeats_no_update(gpu):
    def reinforced(eager):
        agent = test_rules.agent().run_on(accelerator := Accelerator(eager=eager))
        config = dataclasses.replace(DRQ_PRESETS["state"], batch_size=8)
        learner = DrqLearner(agent, config, test_rules.buffer_of(2, 1, accelerator.device))
        for step in range(CALLS):
            accelerator.seed(step)
            learner.update(0.2)
        return agent.state_dict(), learner.state(), learner.losses.take(), accelerator.failures

    gpu.failure = torch.OutOfMemoryError("CUDA out of memory. Tried to allocate 2.00 GiB.")
    *found, failures = reinforced(eager=False)
    assert_same(found, list(reinforced(eager=True)[:-1]))
    assert failures == {"capture": "CUDA out of memory. Tried to allocate 2.00 GiB"}


@pytest.mark.parametrize("failure", [None, RuntimeError("capture is not supported")])
def test_predictions_are_in_float32_whether_or_not_they_are_captured(gpu, failure):
    gpu.precision, gpu.failure = "bf16", failure
    plain = tiny.make_policy("drqv2", info=dataclasses.replace(INFO, cameras={"top": (48, 64)})).run_on(
        Accelerator(eager=True)
    )
    fast = copy.deepcopy(plain).run_on(Accelerator())
    fast.encoder.set_trainable(True, "pooled")
    for seed in range(CALLS):
        with torch.autocast("cpu", torch.bfloat16):  # a caller's own
            found = fast.predict(random_observation(seed))
        np.testing.assert_allclose(found, plain.predict(random_observation(seed)), atol=1e-6)
    assert gpu.replays == (0 if failure else CALLS - 3)


def test_in_bf16_only_an_encoder_that_learns_is_rounded(gpu):
    gpu.precision = "bf16"
    policy = tiny.make_policy("act").run_on(Accelerator())
    batch = random_batch(policy)
    exact = policy.see(batch)
    with policy.accelerator.autocast():
        assert_same(policy.see(batch), exact)
        np.testing.assert_array_equal(policy.encode(batch["images.top"].numpy()), exact[0])
        policy.encoder.set_trainable(True)
        assert policy.see(batch)[0].dtype == torch.bfloat16


def test_garbage_is_collected_before_a_capture(gpu, monkeypatch):
    captures = []
    monkeypatch.setattr(gc, "collect", lambda: captures.append(len(gpu.graphs)))
    double = Accelerator().graphed(lambda batch: {"y": 2 * batch["x"]})
    assert [double({"x": torch.tensor(n)})["y"].item() for n in range(CALLS)] == [0, 2, 4, 6, 8]
    assert captures == [0]


def test_a_failed_compile_is_reported_once_and_changes_no_weight(gpu, monkeypatch, capsys):
    def fail(*_):
        raise RuntimeError("Failed to find C compiler. Please specify via CC environment variable.")

    monkeypatch.setattr(torch, "compile", lambda function, dynamic: fail)
    assert_same(trained(compiled=True), trained(eager=True))
    assert capsys.readouterr().err.count("Failed to find C compiler") == 1 and gpu.replays
    with pytest.raises(ZeroDivisionError):
        Accelerator().compiled(lambda: 1 / 0)()


@pytest.mark.parametrize("method", ["act", "flow", "bc"])
def test_a_policy_is_compiled_once_and_stays_so(gpu, monkeypatch, method):
    def losses(compiled):
        policy = untrained_policy(method, info=BLIND).run_on(accelerator := Accelerator(eager=not compiled))
        learner, found = Learner(policy, ActTrainConfig(), ProcessGroup(accelerator), compiled), []
        for step in range(WARM_UP_CALLS):
            learner.update([random_batch(policy, 2, seed=step)], step)
            found.append((learner.take_losses()[0]["loss"], len(traced)))
        assert not accelerator.failures
        return zip(*found, strict=True)

    traced = []
    torch.compiler.reset()
    monkeypatch.setattr(torch, "compile", partial(torch.compile, backend=lambda f, _: traced.append(f) or f))
    (expected, _), (found, graphs) = losses(False), losses(True)
    assert found == pytest.approx(expected, rel=1e-5) and graphs[0] == graphs[-1] > 0


def test_a_whole_number_as_a_rate_can_be_scaled():
    rate = Accelerator().adam([([torch.zeros(1, requires_grad=True)], 1)]).param_groups[0]["lr"]
    assert rate.fill_(0.25) == 0.25


def test_a_compiled_float32_layer_keeps_its_exact_gradient_under_autocast(gpu, monkeypatch):
    def loss(weights, inputs):
        with torch.autocast("cpu", enabled=False):
            return (inputs @ weights).square().sum()

    monkeypatch.setattr(torch, "compile", partial(torch.compile, backend="aot_eager"))
    inputs, weights = torch.randn(16, 16), torch.randn(16, 16, requires_grad=True)
    accelerator = Accelerator()
    with torch.autocast("cpu", torch.bfloat16):
        value = accelerator.compiled(loss)(weights, inputs)
    value.backward()
    assert not accelerator.failures
    torch.testing.assert_close(weights.grad, 2 * inputs.T @ (inputs @ weights.detach()))


@pytest.mark.slow
@pytest.mark.parametrize("broken", ["compiler", "gradients", None])
def test_the_real_compiler_fails_before_the_gradients_are_asked_for(gpu, monkeypatch, tmp_path, broken):
    from torch._inductor import compile_fx, config

    def forward_only(*arguments, _compile=compile_fx._compile_fx_inner, **named):
        if named.get("is_backward"):
            raise RuntimeError("Python.h: No such file or directory")
        return _compile(*arguments, **named)

    monkeypatch.setenv("TORCHINDUCTOR_CACHE_DIR", str(tmp_path))
    if broken == "gradients":
        monkeypatch.setattr(compile_fx, "_compile_fx_inner", forward_only)
    torch.compiler.reset()
    accelerator, values = Accelerator(), torch.arange(4.0, requires_grad=True)
    loss = accelerator.compiled(lambda x: (x * x).sum())
    accelerator.tune_for_training()
    with config.patch({"cpp.cxx": ("/no/compiler",)} if broken == "compiler" else {}):
        accelerator.graphed(lambda _: loss(values).backward())({})
    assert values.grad.tolist() == [0, 2, 4, 6]
    reason = {"compiler": "No working C++ compiler", "gradients": "Python.h", None: "compiled"}[broken]
    assert reason in accelerator.failures.get("compile", "compiled")


def test_a_finished_job_is_freed_without_the_garbage_collector(gpu):
    gc.disable()
    try:
        policy = tiny.make_policy("act").run_on(accelerator := Accelerator())
        learner = Learner(policy, ActTrainConfig(), ProcessGroup(accelerator))
        learner.update([random_batch(policy)], 0)
        policy.predict(random_observation())
        left = [weakref.ref(each) for each in (policy, learner, policy.head.weight)]
        del policy, learner
        assert [each() for each in left] == [None] * 3
    finally:
        gc.enable()


def test_a_run_records_its_precision_and_gives_its_memory_back(gpu, data, tmp_path, monkeypatch):
    gpu.precision, emptied = "bf16", []
    monkeypatch.setattr(torch.cuda, "is_initialized", lambda: (tmp_path / "checkpoints").exists())
    monkeypatch.setattr(torch.cuda, "empty_cache", lambda: emptied.append(True))
    policy = rs.load_policy(train_act(data, tmp_path, steps=2))
    assert policy.info.precision == {"updates": "bf16", "predictions": "float32"} and emptied


def switches():
    backends = torch.backends
    return backends.cuda.matmul.fp32_precision, backends.cudnn.conv.fp32_precision, backends.cudnn.benchmark


@pytest.mark.parametrize("callers_choice", ["none", "older switch", "newer switch"])
def test_tf32_is_for_fast_updates_alone_and_does_not_leak(gpu, callers_choice):
    seen = {}
    with acceleration._kernels(tuned=False):  # which undoes the caller's choice after the test
        torch.backends.cudnn.allow_tf32 = True  # torch's default
        if callers_choice == "older switch":
            torch.set_float32_matmul_precision("high")
        elif callers_choice == "newer switch":
            torch.backends.cuda.matmul.fp32_precision = "tf32"
        before = switches()
        for eager in (False, True):
            policy = tiny.make_policy("act").run_on(accelerator := Accelerator(eager=eager))
            policy.head.register_forward_hook(
                lambda head, *_, eager=eager: seen.update({(eager, head.training): switches()})
            )
            Learner(policy, ActTrainConfig(), ProcessGroup(accelerator)).update([random_batch(policy)], 0)
            policy.predict(random_observation())
            assert switches() == before
    assert seen.pop((False, True)) == ("tf32", "tf32", True)
    assert list(seen.values()) == [("ieee", "ieee", False)] * 3


@pytest.mark.parametrize(
    ("major", "eager", "precision"), [(7, 0, "float32"), (8, 0, "bf16"), (9, 1, "float32")]
)
def test_an_old_card_trains_in_float32(monkeypatch, major, eager, precision):
    monkeypatch.setattr(torch.cuda, "get_device_capability", lambda device: (major, 5))
    assert acceleration._training_precision(torch.device("cuda", 0), eager) == precision


def test_a_gpu_that_is_counted_but_cannot_run_is_found_at_once(monkeypatch, capsys):
    def too_old():
        raise RuntimeError("The NVIDIA driver on your system is too old (found version 11040).")

    monkeypatch.setattr(acceleration, "_said", set())
    monkeypatch.setattr(torch.cuda, "device_count", lambda: 1)
    monkeypatch.setattr(torch.cuda, "current_device", too_old)
    monkeypatch.setattr(torch.version, "cuda", "13.0")
    assert not Accelerator().on_gpu and not Accelerator().on_gpu
    assert capsys.readouterr().err.count("too old (found version 11040)). The CPU is used") == 1
    with pytest.raises(rs.RobotstackError, match=r"too old.*Update NVIDIA's driver to 580.*cu126"):
        Accelerator("cuda")


@pytest.mark.parametrize(
    "error",
    [
        torch.OutOfMemoryError("Tried to allocate 20.00 MiB."),
        torch.AcceleratorError("CUDA error: out of memory\nFor debugging consider CUDA_LAUNCH_BLOCKING=1"),
        RuntimeError("CUDA error: CUBLAS_STATUS_ALLOC_FAILED when calling `cublasCreate(handle)`"),
        RuntimeError("cuDNN error: CUDNN_STATUS_INTERNAL_ERROR_DEVICE_ALLOCATION_FAILED"),
        RuntimeError("Triton Error [CUDA]: out of memory"),
        RuntimeError("In a child process:\nTraceback\ntorch.OutOfMemoryError: CUDA out of memory. Tried"),
    ],
)
def test_each_way_of_filling_a_gpu_gives_advice(error):
    assert explain(error).startswith("The GPU ran out of memory. Free it")
    with pytest.raises(rs.RobotstackError, match=r"GPU ran out of memory\. Less"), memory_advice("Less."):
        raise error
    assert explain(RuntimeError("CUDA error: an illegal memory access was encountered")) is None


class HostTensors(TorchDispatchMode):
    """Lists the kernels that take a tensor from the host, which a graph cannot hold."""

    def __init__(self):
        super().__init__()
        self.kernels = []

    def __torch_dispatch__(self, kernel, types, arguments=(), named=None):
        result = kernel(*arguments, **named or {})
        tensors = [each for each in tree_leaves((arguments, result)) if isinstance(each, torch.Tensor)]
        if {each.device.type for each in tensors if each.ndim} == {"cpu", "meta"}:
            self.kernels.append(kernel)
        return result


def beit():
    pytest.importorskip("transformers")
    sizes = {"hidden_size": 16, "num_hidden_layers": 1, "num_attention_heads": 2, "intermediate_size": 16}
    settings = {"model_type": "beit", "use_relative_position_bias": True, **sizes}
    return build_hf_encoder(EncoderConfig("hf:beit", "beit", transformers_config=settings))


@pytest.mark.parametrize(
    "make",
    [lambda: rs.make_encoder("scratch:vit_small_patch16_dinov3"), pytest.param(beit, marks=pytest.mark.slow)],
    ids=["dinov3", "beit"],
)
def test_an_encoder_copies_nothing_from_the_host_after_its_first_pass(make):
    encoder = copy.deepcopy(make()).to("meta")
    for height in (32, 48):
        frames = torch.zeros(1, height, 64, 3, dtype=torch.uint8, device="meta")
        with HostTensors() as first:
            encoder.tokens(frames)
        with HostTensors() as second:
            assert encoder.tokens(frames).shape[1:3] == (height // 16, 4)
        assert first.kernels and not second.kernels


@pytest.mark.parametrize(("cuda_numbers", "chosen"), [([None, 1, 0, None], "2"), ([None], None)])
def test_frames_are_rendered_on_the_jobs_own_gpu(monkeypatch, cuda_numbers, chosen):
    @ctypes.CFUNCTYPE(ctypes.c_uint, ctypes.c_void_p, ctypes.c_int, ctypes.POINTER(ctypes.c_ssize_t))
    def query(device, attribute, answer):
        answer[0] = cuda_numbers[device - 1] or 0
        return attribute == 0x323A and cuda_numbers[device - 1] is not None

    library = SimpleNamespace(
        eglQueryDevicesEXT=lambda: range(1, len(cuda_numbers) + 1),
        eglGetProcAddress=lambda name: ctypes.cast(query, ctypes.c_void_p).value,
        eglGetError=int,
    )
    egl = SimpleNamespace(EGL=library, EGL_DISPLAY=None)
    egl.create_initialized_egl_device_display = lambda: os.environ["MUJOCO_EGL_DEVICE_ID"]
    monkeypatch.setitem(sys.modules, "mujoco.egl", egl)
    monkeypatch.setenv("CUDA_VISIBLE_DEVICES", "5,3")
    monkeypatch.delenv("MUJOCO_EGL_DEVICE_ID", raising=False)
    opengl._choose_egl_device()
    assert chosen == egl.EGL_DISPLAY and "MUJOCO_EGL_DEVICE_ID" not in os.environ


def test_jobs_wait_for_the_gpus_of_a_cluster_that_has_not_started_them(capsys):
    head = [{"CPU": 0.0}]
    assert _cluster_share(Resources(cpus=8, gpus=1), head, may_grow=True) == (8, 1)
    assert _cluster_share(Resources(), head, may_grow=True) == (1, 0)
    assert "give --gpus 1" in capsys.readouterr().err
    assert _cluster_share(Resources(), [*head, {"CPU": 16, "GPU": 2}], may_grow=True) == (8, 1)
    with pytest.raises(rs.RobotstackError, match="none was found"):
        _cluster_share(Resources(gpus=1), [{"CPU": 2}], may_grow=False)
