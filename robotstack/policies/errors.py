"""Errors that training and prediction share. This module needs no torch."""

from robotstack.core.errors import RobotstackError
from robotstack.core.registry import METHODS


def broken_method(name: str, problem: str) -> RobotstackError:
    plugin = METHODS.plugin_of(name)
    origin = f" of the plug-in {plugin}" if plugin else ""
    return RobotstackError(
        f"The method {name!r}{origin} breaks the interface: {problem}. See docs/examples/new_policy.py."
    )
