"""This module sets the variables that other libraries read, only for as long as we call those libraries."""

import os
import sys
from collections.abc import Iterator, Mapping
from contextlib import ExitStack, contextmanager

_NO_TELEMETRY = {
    "HF_HUB_DISABLE_TELEMETRY": "1",  # also for timm, transformers and Trackio, which call the hub's client
    "HF_XET_TELEMETRY_ENABLED": "0",  # an older client does not pass its own switch on to Xet's transfers
    "DISABLE_SAFETENSORS_CONVERSION": "1",  # or transformers asks the hub to convert the model that it loads
    "ORT_DISABLE_TELEMETRY": "1",
    "RAY_USAGE_STATS_ENABLED": "0",
    "WANDB_ERROR_REPORTING": "false",
}


@contextmanager
def variables(values: Mapping[str, str | None]) -> Iterator[None]:
    """Set these in this process and the children that it starts, and put them back. None hides one."""
    before = {name: os.environ.get(name) for name in values}
    _update(values)
    try:
        yield
    finally:
        _update(before)


@contextmanager
def no_telemetry() -> Iterator[None]:
    """Keep libraries from reporting to their makers. Import them inside it too. It also decorates."""
    with variables(_NO_TELEMETRY), ExitStack() as stack:
        if hub := sys.modules.get("huggingface_hub.constants"):  # which has read its variable already
            stack.callback(setattr, hub, "HF_HUB_DISABLE_TELEMETRY", hub.HF_HUB_DISABLE_TELEMETRY)
            vars(hub)["HF_HUB_DISABLE_TELEMETRY"] = True
        yield


def _update(values: Mapping[str, str | None]) -> None:
    for name, value in values.items():
        if value is None:
            os.environ.pop(name, None)
        else:
            os.environ[name] = value
