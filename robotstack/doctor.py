"""This module is `robotstack doctor`: it says what this machine will use, and how to fix what fails."""

import platform
import shutil
import tempfile
import time
from collections.abc import Iterator
from importlib.util import find_spec
from pathlib import Path
from typing import Any

import numpy as np
import torch
from torch import Tensor

from robotstack.calibration.checkup import Finding
from robotstack.core.aloha import joint_names
from robotstack.core.files import cache_folder, versions
from robotstack.core.messages import EXTRAS, RobotstackError, notify
from robotstack.core.process import Child
from robotstack.core.robot import Observation
from robotstack.encoders.factory import make_encoder
from robotstack.policies.acceleration import Accelerator
from robotstack.policies.base import ImitationPolicy
from robotstack.policies.checkpoint import policy_class
from robotstack.policies.errors import first_line
from robotstack.policies.graphs import WARM_UP_CALLS
from robotstack.policies.info import PolicyInfo
from robotstack.runtime.pool import core_count
from robotstack.sim.opengl import describe_renderer
from robotstack.training.distributed import ProcessGroup
from robotstack.training.learner import Learner
from robotstack.training.recipes import make_config

NVIDIA_DRIVER = Path("/proc/driver/nvidia/version")
LOSS_TOLERANCE = 0.02
MIN_COSINE = 0.98
ACTION_TOLERANCE = 1e-3
"""This is in standard deviations of an action. A joint's is under a radian, and a motor's tick 1.5 mrad."""

_CALLS = WARM_UP_CALLS + 2  # the last is a replay, if there is a graph
_BATCH, _FRAME = 4, (64, 64)
# With no latent and no dropout an update draws no noise, so the two paths can be compared.
_MODEL = {"chunk": 8, "width": 64, "encoder_layers": 1, "cvae_layers": 0, "dropout": 0.0}
_FIXES = {
    "compile": "It needs a C compiler, Python's headers and a card from 2017 or later. On Debian or Ubuntu, "
    "run: sudo apt-get install build-essential python3-dev. `--compile never` skips the attempt.",
    "capture": "Update NVIDIA's driver, and stop any profiler or debugger. `--eager` skips the attempt.",
}


def check_machine(device: str = "auto") -> Iterator[Finding]:
    """Yield what each check finds. One that fails does not stop the others."""
    installed = ", ".join(f"{name} {version}" for name, version in versions("torch", "mujoco").items())
    yield Finding(True, f"Software: Python {platform.python_version()}, {installed}.")
    accelerator = Accelerator(device)
    yield _device(accelerator, device)
    yield Finding(True, f"Precision: updates in {accelerator.precision}, and predictions in float32.")
    yield _opengl(accelerator)
    yield _extras()
    yield _cache()
    try:
        with accelerator.seeded(0):
            yield from _compare(accelerator)
    except Exception as error:  # whatever it is, training would meet it too
        advice = "Try --eager, and then --device cpu." if accelerator.on_gpu else "Install PyTorch again."
        yield Finding(False, f"Update: it failed ({first_line(error)}). {advice}")


def _device(accelerator: Accelerator, wanted: str) -> Finding:
    if accelerator.on_gpu:
        free, total = (size / 1e9 for size in torch.cuda.mem_get_info(accelerator.device))
        return Finding(True, f"Device: {accelerator}, with {free:.1f} of {total:.1f} GB free.")
    found = f"Device: the CPU, with {torch.get_num_threads()} threads on {core_count()} cores."
    if wanted != "auto":
        return Finding(True, found)
    if torch.cuda.device_count():
        try:
            Accelerator("cuda")
        except RobotstackError as error:
            return Finding(False, f"{found} {error}")
    elif NVIDIA_DRIVER.exists():
        fix = (
            "Check `nvidia-smi` and CUDA_VISIBLE_DEVICES, and start a container with --gpus all."
            if torch.version.cuda
            else "This PyTorch is built without CUDA: install one that has it."
        )
        return Finding(False, f"{found} NVIDIA's driver is loaded, but PyTorch sees no GPU. {fix}")
    return Finding(True, f"{found} There is no GPU.")


def _opengl(accelerator: Accelerator) -> Finding:
    if not find_spec("mujoco"):
        return Finding(True, "OpenGL: not tried, since only the sim extra needs it.")
    try:
        # In a process of its own, as rendering always is, and since a broken driver may crash.
        with Child("OpenGL", describe_renderer, plugins=False) as child:
            backend, renderer = child.receive()
    except (RobotstackError, RuntimeError) as error:
        return Finding(False, f"OpenGL: {str(error).strip().splitlines()[-1]}")
    found = f"OpenGL: {renderer}, through {backend}."
    if accelerator.on_gpu and "llvmpipe" in renderer:
        return Finding(
            False,
            f"{found} That renders on the CPU, and leaves the GPU idle. Unset MUJOCO_GL, and install the "
            "libnvidia-gl package of your driver. In a container, set NVIDIA_DRIVER_CAPABILITIES=all.",
        )
    return Finding(True, found)


def _extras() -> Finding:
    missing = [extra for extra, modules in EXTRAS.items() if not all(map(find_spec, modules))]
    found = f"Extras: {', '.join(extra for extra in EXTRAS if extra not in missing) or 'none'}."
    if missing:
        found += f' Not installed: {", ".join(missing)}. To add one: pip install -c constraints.txt ".[NAME]"'
    return Finding(True, found)


def _cache() -> Finding:
    folder = cache_folder("features")
    try:
        folder.mkdir(parents=True, exist_ok=True)
        tempfile.TemporaryFile(dir=folder).close()
    except OSError as error:
        return Finding(False, f"Cache: cannot write to {folder} ({error.strerror}). Set ROBOTSTACK_CACHE.")
    return Finding(True, f"Cache: {folder}, with {shutil.disk_usage(folder).free / 1e9:.0f} GB free.")


def _compare(accelerator: Accelerator) -> Iterator[Finding]:
    if accelerator.fast:
        notify("Compiling a small model, which takes about a minute.")
    eager = Accelerator(str(accelerator.device), eager=True)
    eager_actions, eager_loss, eager_gradient, eager_ms = _exercise(eager)
    actions, loss, gradient, ms = _exercise(accelerator)
    for stage, reason in accelerator.failures.items():
        found = f"Speed: training goes on without a {stage}, which failed ({reason})."
        yield Finding(False, f"{found} {_FIXES[stage]}")
    fix = " That is too far apart. Train with --eager, and update PyTorch and any GPU's driver."
    gap, cosine = abs(loss / eager_loss - 1), float(torch.cosine_similarity(gradient, eager_gradient, 0))
    update = (
        f"Update: {ms:.0f} ms as training runs it, and {eager_ms:.0f} ms eagerly. "
        f"The losses differ by {gap:.2%}, and the gradients' cosine is {cosine:.4f}."
    )
    agrees = gap <= LOSS_TOLERANCE and cosine >= MIN_COSINE
    yield Finding(agrees, update if agrees else update + fix)
    moved = float(np.abs(actions - eager_actions).max())
    prediction = f"Prediction: within {moved:.1g} of the eager one, in standard deviations of an action."
    agrees = moved <= ACTION_TOLERANCE
    yield Finding(agrees, prediction if agrees else prediction + fix)


def _exercise(accelerator: Accelerator) -> tuple[np.ndarray, float, Tensor, float]:
    """Return a small ACT's actions, and the loss, gradient and milliseconds of an update on noise."""
    config: Any = make_config("act", encoder="scratch:resnet10t", finetune=True, lr=1e-5, model=_MODEL)
    accelerator.seed(0)
    encoder = make_encoder(config.encoder).set_trainable(True)  # this one needs no download
    info = PolicyInfo({"top": _FRAME}, joint_names(), joint_names())
    policy = policy_class(config.method)(config.model, info, encoder).run_on(accelerator)
    assert isinstance(policy, ImitationPolicy)
    random, joints = np.random.default_rng(0), len(info.joint_names)
    seen = [
        Observation(random.normal(size=joints), {"top": random.integers(0, 256, (*_FRAME, 3), np.uint8)})
        for _ in range(_CALLS)
    ]
    actions = np.array([policy.predict(each).tolist() for each in seen])
    batch = policy.collate(seen[:_BATCH]) | {
        "actions": torch.from_numpy(random.normal(size=(_BATCH, policy.chunk, joints))).float(),
        "padded": torch.zeros(_BATCH, policy.chunk, dtype=torch.bool),
    }
    learner = Learner(policy, config, ProcessGroup(accelerator), compiled=True)
    for step in range(_CALLS):
        started = time.perf_counter()
        learner.update([batch], step)
        loss = learner.take_losses()[0]["loss"]  # which waits for the device
    milliseconds = 1e3 * (time.perf_counter() - started)
    gradient = torch.cat([each.grad.flatten() for each in policy.parameters() if each.grad is not None])
    return actions, loss, gradient.double().cpu(), milliseconds
