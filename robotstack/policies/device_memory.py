"""This module gives a finished job's GPU memory back. It needs no torch."""

import gc
import sys


def release_device_memory() -> None:
    """PyTorch keeps freed memory for its own process, where the GPU's other jobs cannot use it."""
    torch = sys.modules.get("torch")
    if torch and torch.cuda.is_initialized():
        gc.collect()  # a plug-in's objects, or an error's traceback, may hold tensors in a cycle
        torch.cuda.empty_cache()
