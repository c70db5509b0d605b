"""This module turns a typed function into a command: its parameters are flags, and its docstring is help."""

import inspect
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Annotated, Any, TypeVar

import tyro

Result = TypeVar("Result")


@dataclass(frozen=True)
class CommandLine:
    """Each command is a function that takes one of these."""

    name: str
    """The command's own words, such as `data trim`."""
    arguments: list[str]

    def parse(
        self,
        function: Callable[..., object],
        /,
        *,
        positional: Sequence[str] = (),
        omit: Sequence[str] = (),
        description: str | None = None,
        **groups: Any,
    ) -> dict[str, Any]:
        """Return the function's arguments by name, without calling it.

        Args:
            function: Its parameters become flags, and those before a `/` are positional.
            positional: More parameters to take by their position.
            omit: Parameters that only Python can give, which keep their defaults.
            description: The opening of the help, in place of the docstring's.
            groups: Dataclasses, with their defaults, each of whose fields becomes a flag too. The result
                has the changed copy under the same name. A group that is named after the function's
                `**parameter` is given field by field instead.
        """
        parameters, spread = [], None
        for name, parameter in inspect.signature(function, eval_str=True).parameters.items():
            if parameter.kind is parameter.VAR_KEYWORD:
                spread = name
            elif name not in omit and name not in groups:
                parameters.append(_as_flag(parameter, name in positional))
        for name, defaults in groups.items():
            annotation = Annotated[type(defaults), tyro.conf.arg(name="")]  # type: ignore[valid-type]
            kind = inspect.Parameter.KEYWORD_ONLY
            parameters.append(inspect.Parameter(name, kind, default=defaults, annotation=annotation))

        def collect(**values: Any) -> dict[str, Any]:
            return values

        collect.__doc__, collect.__signature__ = function.__doc__, inspect.Signature(parameters)  # type: ignore[attr-defined]
        collect.__annotations__ = {parameter.name: parameter.annotation for parameter in parameters}
        values = tyro.cli(
            collect, args=self.arguments, prog=f"robotstack {self.name}", description=description
        )
        if spread in groups:
            values |= vars(values.pop(spread))
        return values

    def call(self, function: Callable[..., Result], /, **options: Any) -> Result:
        """Call the function with the values on the command line. `options` are those of `parse`."""
        values = self.parse(function, **options)
        parameters = inspect.signature(function).parameters.values()
        leading = [values.pop(each.name) for each in parameters if each.kind is each.POSITIONAL_ONLY]
        return function(*leading, **values)

    def peek(self, function: Callable[..., Result]) -> Result:
        """Call a function with the flags that it declares, and skip the others, whose defaults it may set."""
        prog = f"robotstack {self.name}"
        return tyro.cli(function, args=self.arguments, prog=prog, add_help=False, return_unknown_args=True)[0]


def command(function: Callable[..., None]) -> Callable[[CommandLine], None]:
    """Make a command of a function whose flags no library function declares."""
    return lambda line: line.call(function)


def _as_flag(parameter: inspect.Parameter, positional: bool) -> inspect.Parameter:
    annotation: Any = parameter.annotation
    positional = positional or parameter.kind is parameter.POSITIONAL_ONLY
    if annotation in (str | Path, str | Path | None):  # the text stays as it was typed, as `ws://` must
        shown = tyro.conf.arg(metavar=parameter.name.upper() if positional else "PATH")
        annotation = Annotated[str if annotation == str | Path else str | None, shown]
    if positional:
        annotation = tyro.conf.Positional[annotation]  # type: ignore[misc]
    return parameter.replace(kind=parameter.KEYWORD_ONLY, annotation=annotation)
