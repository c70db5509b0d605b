"""Training and prediction share these errors. This module needs no torch."""

import errno
import gc
import re
import sys

from robotstack.core.messages import RobotstackError
from robotstack.core.registry import METHODS

_HOST_IS_FULL = re.compile(r"MemoryError|(can't|[Cc]annot) allocate memory|bad_alloc|out of memory")
_GPU_IS_FULL = re.compile(
    r"CUDA( driver)?( error:)? out of memory|\[CUDA\]: out of memory|Cuda failure.*out of memory"
    r"|CU(BLAS|DNN|SOLVER)_STATUS_\w*(ALLOC|DEVICE_ALLOCATION)_FAILED"
)


def broken_method(name: str, problem: str) -> RobotstackError:
    plugin = METHODS.plugin_of(name)
    origin = f" of the plug-in {plugin}" if plugin else ""
    return RobotstackError(
        f"The method {name!r}{origin} breaks the interface: {problem}. See docs/examples/new_policy.py."
    )


def is_out_of_memory(error: Exception) -> bool:
    """PyTorch reports it as a RuntimeError, and so does a worker process, in its traceback's last line."""
    if is_gpu_out_of_memory(error):
        return True
    if isinstance(error, RuntimeError):
        last_line = str(error).strip().rpartition("\n")[2]
        return bool(_HOST_IS_FULL.search(last_line))
    return isinstance(error, MemoryError) or (isinstance(error, OSError) and error.errno == errno.ENOMEM)


def is_gpu_out_of_memory(error: Exception) -> bool:
    """Only PyTorch's own allocator has a class for it. The driver and each library have their own words."""
    if not isinstance(error, RuntimeError):
        return False
    return type(error).__name__ == "OutOfMemoryError" or bool(_GPU_IS_FULL.search(str(error)))


def first_line(error: BaseException) -> str:
    """Return the first line of a chain's earliest error, since a GPU's later ones only point to it."""
    while error.__context__ and not error.__suppress_context__:
        error = error.__context__
    lines = [line for line in str(error).splitlines() if line.strip() and not line.endswith("raised:")]
    return lines[0].strip().rstrip(".")[:300] if lines else type(error).__name__


def release_device_memory() -> None:
    """PyTorch keeps freed memory for its own process, where the GPU's other jobs cannot use it."""
    torch = sys.modules.get("torch")
    if torch and torch.cuda.is_initialized():
        gc.collect()  # a plug-in's objects, or an error's traceback, may hold tensors in a cycle
        torch.cuda.empty_cache()
