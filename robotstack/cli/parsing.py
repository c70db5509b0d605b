"""Turns a typed function into a command: its parameters are the flags, and its docstring is the help."""

from collections.abc import Callable
from typing import Any

import tyro

Main = Callable[[list[str], str], None]
"""What every command's module has as `main`. It takes the arguments and the command's name."""


def parse(target: Any, arguments: list[str], name: str, **settings: Any) -> Any:
    """Call a function, or build a dataclass, from the command line."""
    return tyro.cli(target, args=arguments, prog=name, **settings)


def command(function: Callable[..., None]) -> Main:
    """Parameters before a `/` are positional."""
    return lambda arguments, name: parse(function, arguments, name)
