"""Errors that training and prediction share. This module needs no torch."""

import errno
import re

from robotstack.core.errors import RobotstackError
from robotstack.core.registry import METHODS


def broken_method(name: str, problem: str) -> RobotstackError:
    plugin = METHODS.plugin_of(name)
    origin = f" of the plug-in {plugin}" if plugin else ""
    return RobotstackError(
        f"The method {name!r}{origin} breaks the interface: {problem}. See docs/examples/new_policy.py."
    )


def is_out_of_memory(error: Exception) -> bool:
    """PyTorch reports it as a RuntimeError, and so does a worker process, in its traceback's last line."""
    if isinstance(error, RuntimeError):
        last_line = str(error).strip().rpartition("\n")[2]
        return bool(
            re.search(r"MemoryError|(can't|[Cc]annot) allocate memory|bad_alloc|out of memory", last_line)
        )
    return isinstance(error, MemoryError) or (isinstance(error, OSError) and error.errno == errno.ENOMEM)
