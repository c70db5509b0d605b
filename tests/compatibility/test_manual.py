"""A program that follows the manual works, and so does one that follows the released manual.

The names are read out of the pages themselves, so there is no list to keep. git holds the released pages.
"""

import ast
import contextlib
import inspect
import io
import pkgutil
import re
import subprocess
from functools import cache

import pytest

from tests.commands import call
from tests.shared_files import CHECKOUT

RELEASE = "83f4491"
# These look like Python names, but name the entry point of plug-ins and the formats of stored files.
NOT_PYTHON = {"robotstack.plugins", "robotstack.episode", "robotstack.run", "robotstack.checkpoint"}
# The released manual promised the paths of the release before it. That promise is withdrawn.
WITHDRAWN = {"robotstack/old_names.py"}
REMOVED_COMMANDS = {"probe drift"}  # CHANGELOG.md has the upgrade step


def git(*arguments):
    try:
        return subprocess.run(["git", *arguments], cwd=CHECKOUT, capture_output=True, check=True).stdout
    except (FileNotFoundError, subprocess.CalledProcessError):
        pytest.skip(f"git cannot read the release {RELEASE} here, as in a shallow clone")


@cache
def released_files():
    return git("ls-tree", "-r", "--name-only", RELEASE).decode().splitlines()


def released(*paths):
    return git("show", *(f"{RELEASE}:{path}" for path in paths)).decode()


@cache
def released_manual():
    return released(
        "README.md", *(path for path in released_files() if re.fullmatch(r"docs/.*\.(md|py)", path))
    )


def current_manual():
    pages = [CHECKOUT / "README.md", *CHECKOUT.glob("docs/**/*.md"), *CHECKOUT.glob("docs/**/*.py")]
    return "\n".join(page.read_text() for page in pages)


def python_names(text):
    """Return the full dotted name of everything in the package that the text names or imports."""
    names = {f"robotstack{rest}" for rest in re.findall(r"(?<![\w./-])(?:robotstack|rs)((?:\.\w+)+)", text)}
    for module, imported in re.findall(
        r"^ *from (robotstack[\w.]*) import (\([^)]*\)|.*)", text, re.MULTILINE
    ):
        listed = re.sub(r"#.*| as \w+", "", imported)
        names |= {f"{module}.{name}" for name in re.findall(r"\w+", listed)}
    # Prose says "`VisualReward` in `robotstack/policies/rewards.py`", or "`name` from `robotstack.module`".
    for name, place in re.findall(r"`(\w+)`\s(?:in|from)\s`(robotstack[./][\w./]+)`", text):
        names.add(f"{place.removesuffix('.py').replace('/', '.')}.{name}")
    return names - NOT_PYTHON


def resolves(name):
    try:
        pkgutil.resolve_name(name)
    except (ImportError, AttributeError):
        return False
    return True


def released_definitions():
    """Yield the name and the released source's syntax tree of each function and class that is promised."""
    homes = {name: name for name in python_names(released_manual())}
    exports = re.findall(r"from (robotstack\.[\w.]+) import (\w+) as", released("robotstack/__init__.py"))
    homes |= {f"robotstack.{name}": f"{module}.{name}" for module, name in exports}
    for name, home in homes.items():
        module, _, own_name = home.replace(".", "/").rpartition("/")
        for path in {f"{module}.py", f"{module}/__init__.py"}.intersection(released_files()):
            for node in ast.parse(released(path)).body:
                if getattr(node, "name", None) == own_name:
                    yield name, node


def takes_the_same_calls(function, definition):
    """Return whether a function takes a released definition's arguments, by position and by keyword."""
    positional = [argument.arg for argument in definition.args.args]
    keywords = dict.fromkeys(argument.arg for argument in definition.args.kwonlyargs)
    signature = inspect.signature(function)
    try:
        signature.bind(*positional, **keywords)
        signature.bind(**dict.fromkeys(positional), **keywords)
    except TypeError:
        return False
    return list(signature.parameters)[: len(positional)] == positional


@cache
def flags_of(command):
    with contextlib.redirect_stdout(io.StringIO()) as text, contextlib.suppress(SystemExit):
        assert call(*command.split(), "--help") == 0, f"robotstack {command} has gone"
    return set(re.findall(r"--[\w.-]*\w", text.getvalue()))


@pytest.mark.parametrize("manual", [current_manual, released_manual])
def test_every_python_name_resolves(manual):
    names = python_names(manual())
    assert {"robotstack.load_policy", "robotstack.policies.base.ImitationPolicy"} <= names
    assert sorted(name for name in names if not resolves(name)) == []


@pytest.mark.parametrize("manual", [current_manual, released_manual])
def test_every_source_file_exists(manual):
    paths = set(re.findall(r"\brobotstack/[\w/]+\.py", manual())) - WITHDRAWN
    assert sorted(path for path in paths if not (CHECKOUT / path).is_file()) == []


def test_released_functions_and_methods_take_the_same_calls():
    functions = {}
    for name, node in released_definitions():
        if isinstance(node, ast.FunctionDef):
            functions[name] = node
            continue
        for member in node.body:
            if isinstance(member, ast.FunctionDef) and not member.name.startswith("_"):
                functions[f"{name}.{member.name}"] = member
    assert {"robotstack.runtime.record.record", "robotstack.Encoder.tokens"} <= set(functions)
    assert sorted(name for name in functions if not resolves(name)) == []
    changed = [
        name
        for name, definition in functions.items()
        if not definition.decorator_list and not takes_the_same_calls(pkgutil.resolve_name(name), definition)
    ]
    assert changed == []


def test_released_command_lines_keep_their_flags(use_plugins):
    """tests/test_docs.py does this for the current pages."""
    use_plugins(CHECKOUT / "docs/examples/new_policy.py")
    text = released_manual().replace("\\\n", "")
    lines = re.findall(
        r"(?:^ *|`)robotstack ([a-z][\w-]*(?: [a-z][\w-]*(?![^\s`]))?)([^`#\n]*)", text, re.MULTILINE
    )
    assert len(lines) > 100
    for command, arguments in (line for line in lines if line[0] not in REMOVED_COMMANDS):
        assert set(re.findall(r"(?<!\S)--[\w.-]+", arguments)) <= flags_of(command), f"{command}{arguments}"


def test_the_released_examples_are_unchanged():
    """The tests of plug-ins run these files, and so show that a lab's copies of them still work."""
    examples = [path for path in released_files() if path.startswith("docs/examples/")]
    assert len(examples) == 4
    assert [path for path in examples if (CHECKOUT / path).read_text() != released(path)] == []
