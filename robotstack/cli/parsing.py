"""Turns a typed function into a command: its parameters are the flags, and its docstring is the help."""

from collections.abc import Callable
from typing import Annotated, Any, TypeVar

import tyro

Main = Callable[[list[str], str], None]
"""What every command's module has as `main`. It takes the arguments and the command's name."""
Result = TypeVar("Result")


def parse(target: Any, arguments: list[str], name: str, **settings: Any) -> Any:
    """Call a function with the values on the command line."""
    return tyro.cli(target, args=arguments, prog=name, **settings)


def command(function: Callable[..., None], settings: Any = None, description: str | None = None) -> Main:
    """Parameters before a `/` are positional.

    `settings` is a config dataclass, with its defaults. Each of its fields becomes a flag too, and the
    function receives the changed copy as its parameter `settings`.
    """
    if settings is not None:
        unprefixed = tyro.conf.arg(name="", default=settings)
        function.__annotations__["settings"] = Annotated[type(settings), unprefixed]
    return lambda arguments, name: parse(function, arguments, name, description=description)


def peek(function: Callable[..., Result], arguments: list[str], name: str) -> Result:
    """Call a function with the flags that it declares, and skip the others, whose defaults it may set."""
    return parse(function, arguments, name, add_help=False, return_unknown_args=True)[0]
