"""One offscreen OpenGL context for the process, with no display and no GPU needed."""

import atexit
import os
import sys
import warnings
from collections.abc import Iterator
from contextlib import contextmanager
from functools import cache
from importlib import import_module
from typing import Any

from robotstack.core.errors import RobotstackError, require_extra, unknown_name

_BACKENDS = {"egl": "egl", "osmesa": "osmesa", "glfw": "glfw", "glx": "glfw", "cgl": "cgl"}
_INSTALL = "sudo apt-get install libegl1 libgl1 libgl1-mesa-dri libosmesa6"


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


@contextmanager
def keeping_backend() -> Iterator[None]:
    """Put MUJOCO_GL back afterwards. Other simulators' packages read or overwrite it as they are imported."""
    chosen = os.environ.get("MUJOCO_GL")
    try:
        yield
    finally:
        os.environ.pop("MUJOCO_GL", None)
        if chosen is not None:
            os.environ["MUJOCO_GL"] = chosen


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


def _unavailable(error: Exception) -> RobotstackError:
    return RobotstackError(
        f"OpenGL is not available through {_backend()} ({' '.join(str(error).split())[:200]}). "
        f"On Debian or Ubuntu, run: {_INSTALL}. With no display, MUJOCO_GL must be egl or osmesa."
    )
