"""The manual names only what exists."""

import contextlib
import io
import re
import shlex
from functools import cache
from pathlib import Path

import pytest

from robotstack.cli.main import COMMANDS, main

PAGES = [Path("README.md"), Path("CONTRIBUTING.md"), Path("CHANGELOG.md"), *sorted(Path("docs").glob("*.md"))]
SETTINGS = [*Path("policies").glob("*.toml"), *Path("sim").rglob("*.toml")]


@cache
def help_of(command):
    with contextlib.redirect_stdout(io.StringIO()) as text, contextlib.suppress(SystemExit):
        main([*command.split(), "--help"])
    return set(re.findall(r"--[\w.-]+", text.getvalue()))


@pytest.mark.parametrize("page", PAGES + sorted(SETTINGS), ids=str)
def test_commands_flags_and_links_exist(page, use_plugins):
    text = page.read_text()
    for listed in re.findall(r"^export ROBOTSTACK_PLUGINS=(docs/\S+)", text, re.MULTILINE):
        use_plugins(*listed.split(":"))
    for line in re.findall(r"^(?:#)? *robotstack ([a-z].*)", text.replace("\\\n", ""), re.MULTILINE):
        (command,) = (name for name in COMMANDS if f"{line} ".startswith(f"{name} "))
        assert {word for word in shlex.split(line, comments=True) if word.startswith("--")} <= help_of(
            command
        ), line
    for target, anchor in re.findall(r"\]\((?!http)([^)#]*)#?([^)]*)\)", text):
        linked = page.parent / target if target else page
        assert linked.exists(), target
        headings = re.findall(r"^#+ (.*)", linked.read_text(), re.MULTILINE) if anchor else []
        assert not anchor or anchor in [re.sub(r"[^\w -]", "", h).lower().replace(" ", "-") for h in headings]


def test_every_command_is_in_the_list():
    listed = Path("docs/reference.md").read_text()
    assert [
        name
        for name in COMMANDS
        if not re.search(rf"`{name.split()[0]} ?[^`]*\b{name.split()[-1]}\b|`{name}", listed)
    ] == []


def test_every_image_is_shown():
    manual = "".join(page.read_text() for page in PAGES)
    assert [image for image in Path("docs/images").iterdir() if f"images/{image.name})" not in manual] == []
