"""The public functions, commands and flags. To pin new ones: `python -m tests.compatibility.surface`."""

import contextlib
import inspect
import io
import pkgutil
import re
from pathlib import Path

import robotstack as rs
from robotstack.cli.main import COMMANDS, main

PINNED = Path(__file__).with_name("surface.txt")
# Beside those of `robotstack` itself. docs/commands.md lists them.
NAMES = """
    data.dataset:Dataset data.episode:Episode data.audit:audit data.selection:select_episodes
    data.selection:merge_datasets evaluation.evaluate:evaluate operation.record:record
    operation.conversion:convert operation.rendering:render_again operation.showing:show_page
    policies.base:ImitationPolicy policies.info:PolicyInfo probes.run:probe studies.study:run_study
    studies.report:write_study_report training.recipes:make_config training.recipes:register_method
    training.recipes:train
"""


def _parameters(name, function):
    """A line for each way of calling it that must go on working."""
    parameters = list(inspect.signature(function).parameters.values())
    yield f"{name} requires: {', '.join(p.name for p in parameters if p.default is p.empty)}".rstrip()
    for place, parameter in enumerate(parameters):
        if parameter.default is not parameter.empty:
            default = (
                f" = {parameter.default!r}" if isinstance(parameter.default, int | float | str | None) else ""
            )
            position = f", at {place}" * (parameter.kind < parameter.KEYWORD_ONLY)
            yield f"{name} takes {parameter.name}{default}{position}"


def functions():
    public = {f"rs.{name}": getattr(rs, name) for name in rs.__all__}
    public |= {name: pkgutil.resolve_name(f"robotstack.{name}") for name in NAMES.split()}
    for name, target in public.items():
        if inspect.isfunction(target):
            yield from _parameters(name, target)
            continue
        yield name
        owners = (kind for kind in reversed(target.__mro__) if kind.__module__.startswith("robotstack"))
        for member, value in {key: value for kind in owners for key, value in vars(kind).items()}.items():
            if inspect.isfunction(value) and (member == "__init__" or not member.startswith("_")):
                yield from _parameters(f"{name}.{member}", value)
            elif isinstance(value, property):
                yield f"{name}.{member}"


def flags():
    for command in COMMANDS:
        with contextlib.redirect_stdout(io.StringIO()) as text, contextlib.suppress(SystemExit):
            main([*command.split(), "--help"])
        listed = re.findall(r"^. (--[\w.-]+)(?:, (--[\w.-]+))?", text.getvalue(), re.MULTILINE)
        yield from (
            f"robotstack {command} {flag}" for pair in [("--help",), *listed] for flag in pair if flag
        )


if __name__ == "__main__":
    before = PINNED.read_text().splitlines() if PINNED.exists() else []
    PINNED.write_text("\n".join(sorted({*before, *functions(), *flags()})) + "\n")
