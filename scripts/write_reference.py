"""This MkDocs hook fills docs/reference.md from the code, so that the reference cannot go stale."""

import contextlib
import inspect
import io
import os
import pkgutil
import re
from collections.abc import Iterator
from typing import Any

import robotstack as rs
from robotstack.cli.main import COMMANDS, main


def on_page_markdown(markdown: str, **context: Any) -> str:
    if "<!-- commands -->" not in markdown:
        return markdown
    markdown = markdown.replace("<!-- names -->", "\n\n".join(_names(markdown)))
    return markdown.replace("<!-- commands -->", "\n\n".join(_commands()))


def _commands() -> Iterator[str]:
    os.environ["COLUMNS"] = "100"
    for command in COMMANDS:
        with contextlib.redirect_stdout(io.StringIO()) as text, contextlib.suppress(SystemExit):
            main([*command.split(), "--help"])
        yield f"### robotstack {command}\n\n```text\n{text.getvalue().strip()}\n```"


def _names(page: str) -> Iterator[str]:
    """Describe the names in `robotstack` itself, and the functions in the page's table of commands."""
    listed = re.findall(r"`robotstack\.(\w+\.[\w.]+)`", page)
    for name in [*sorted(rs.__all__, key=str.lower), *listed]:
        target = pkgutil.resolve_name(f"robotstack.{name}")
        yield f"### robotstack.{name}"
        yield _described(name.rpartition(".")[2], target)
        for member, value in vars(target).items() if inspect.isclass(target) else ():
            if inspect.isfunction(value) and not member.startswith("_"):
                yield _described(f"{name}.{member}", value)


def _described(name: str, target: Any) -> str:
    try:
        signature = str(inspect.signature(target))
    except ValueError:  # an exception's class has none
        signature = ""
    signature = re.sub(r"\b(?:\w+\.)+(?=[A-Za-z]\w*[\[\],) |])", "", signature)  # types without their modules
    text = inspect.cleandoc(target.__doc__ or "")
    if text.startswith(f"{name}("):  # what a dataclass has in the place of a docstring
        text = ""
    return f"```python\n{name}{signature}\n```\n\n" + (f"```text\n{text}\n```" if "Args:" in text else text)
