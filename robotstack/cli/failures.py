"""This module words each failure that is the user's or the machine's, and not a fault in the code."""

import re

from robotstack.core.errors import EXTRAS, RobotstackError, require_extra
from robotstack.policies.errors import is_gpu_out_of_memory, is_out_of_memory


def explain(error: Exception) -> str | None:
    """Return the one message for this error, or None if it deserves its traceback."""
    if isinstance(error, RobotstackError):
        return str(error)
    if is_gpu_out_of_memory(error):
        return (
            "The GPU ran out of memory. Free it of other work, choose a smaller encoder or batch, "
            "or choose another --device."
        )
    if is_out_of_memory(error):
        return (
            "The machine ran out of memory. Close other programs, or ask for less at once: "
            "fewer workers, smaller images or a smaller batch."
        )
    if isinstance(error, OSError):
        return f"{error}. Check the path, its permissions and the free disk space."
    return _missing_extra(error)


def _missing_extra(error: Exception) -> str | None:
    # By its text, since a worker's error arrives as that of its traceback.
    missing = re.search(r"No module named '(\w+)[\w.]*'\s*$", str(error))
    for extra, modules in EXTRAS.items():
        if missing and missing[1] in modules:
            try:
                require_extra(missing[1], extra)
            except RobotstackError as advice:
                return str(advice)
    return None
