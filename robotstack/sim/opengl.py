"""This module keeps one offscreen OpenGL context for the process, with no display and no GPU needed."""

import atexit
import ctypes
import os
import sys
import warnings
from functools import cache
from importlib import import_module
from multiprocessing.connection import Connection
from typing import Any

from robotstack.core.environment import variables
from robotstack.core.messages import RobotstackError, require_extra, unknown_name

_BACKENDS = {"egl": "egl", "osmesa": "osmesa", "glfw": "glfw", "glx": "glfw", "cgl": "cgl"}
_INSTALL = "sudo apt-get install libegl1 libgl1 libgl1-mesa-dri libosmesa6"
_EGL_CUDA_DEVICE = 0x323A  # from the extension EGL_NV_device_cuda


def load_mujoco() -> None:
    """Import MuJoCo, which loads the library that MUJOCO_GL names and fails obscurely without it."""
    require_extra("mujoco", "sim")
    _backend()
    try:
        import_module("mujoco")
    except Exception as error:
        raise _unavailable(error) from error


def make_current() -> None:
    """Send this thread's OpenGL calls to our context, whatever another library has done since."""
    _context().make_current()


def describe_renderer(parent: Connection) -> None:
    """Send the backend, and the name of whatever draws, from a child process."""
    load_mujoco()
    make_current()
    gl = import_module("OpenGL.GL")
    parent.send((_backend(), gl.glGetString(gl.GL_RENDERER).decode()))


def _backend() -> str:
    name = os.environ.get("MUJOCO_GL", "").strip().lower() or ("cgl" if sys.platform == "darwin" else "egl")
    if name not in _BACKENDS:
        raise unknown_name("MUJOCO_GL backend", name, _BACKENDS)
    return _BACKENDS[name]


@cache
def _context() -> Any:
    backend = _backend()
    try:
        with warnings.catch_warnings(action="ignore"):  # GLFW only warns, and then fails obscurely
            if backend == "glfw" and not import_module("glfw").init():
                raise OSError("there is no display")
        stock: Any = import_module(f"mujoco.{backend}").GLContext
        if backend == "egl":
            _choose_egl_device()

        class Context(stock):
            def __del__(self) -> None:
                """The stock one would run after its library is unloaded."""

        # Frames go to MuJoCo's own offscreen buffers, so the context's size does not matter.
        context = Context(16, 16)
        context.make_current()
    except Exception as error:  # each loader fails in its own way
        raise _unavailable(error) from error
    atexit.register(context.free)  # before EGL shuts down, which was registered earlier
    return context


def _choose_egl_device() -> None:
    """Render on the first GPU of CUDA_VISIBLE_DEVICES. EGL ignores that variable, and has its own order."""
    egl: Any = import_module("mujoco.egl")
    if egl.EGL_DISPLAY or "MUJOCO_EGL_DEVICE_ID" in os.environ or not os.environ.get("CUDA_VISIBLE_DEVICES"):
        return
    numbers = [_cuda_number(egl.EGL, device) for device in egl.EGL.eglQueryDevicesEXT()]
    if 0 in numbers:
        # Only for this call: robosuite takes the variable for CUDA's number, and refuses one that differs.
        with variables({"MUJOCO_EGL_DEVICE_ID": str(numbers.index(0))}):
            egl.EGL_DISPLAY = egl.create_initialized_egl_device_display() or None


def _cuda_number(egl: Any, device: Any) -> int | None:
    """Return the device's number in this process's CUDA, or None for one that it cannot see, as Mesa's."""
    if not (address := egl.eglGetProcAddress("eglQueryDeviceAttribEXT")):
        return None
    number = ctypes.c_ssize_t()
    query = ctypes.CFUNCTYPE(ctypes.c_uint, ctypes.c_void_p, ctypes.c_int, ctypes.c_void_p)(address)
    found = query(device, _EGL_CUDA_DEVICE, ctypes.addressof(number))
    egl.eglGetError()  # which clears a refusal
    return number.value if found else None


def _unavailable(error: Exception) -> RobotstackError:
    return RobotstackError(
        f"OpenGL is not available through {_backend()} ({' '.join(str(error).split())[:200]}). "
        f"On Debian or Ubuntu, run: {_INSTALL}. With no display, MUJOCO_GL must be egl or osmesa."
    )
