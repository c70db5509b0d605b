"""Runs the `robotstack` command as a user does."""

import os
import re
import shlex
import subprocess
import sys
import time

from robotstack.cli.main import main

_SHELL_WORDS = r"""(?:'[^']*'|"[^"]*"|[^`'"\n])+"""  # quotes may hold a backtick


def command_line(*arguments):
    return [sys.executable, "-m", "robotstack", *map(str, arguments)]


def run(*arguments, status=0, env=None, **options):
    """Run it in a process of its own, and check its exit status."""
    result = subprocess.run(
        command_line(*arguments), capture_output=True, text=True, env=os.environ | (env or {}), **options
    )
    assert result.returncode == status, result.stdout + result.stderr
    assert "Traceback" not in result.stderr, result.stderr
    return result


def call(*arguments):
    """Run it in this process, which saves importing torch again, and return its exit status."""
    return main(list(map(str, arguments)))


def refusal(capsys, *arguments):
    """The one message with which the command refuses these arguments."""
    capsys.readouterr()
    assert call(*arguments) == 2
    errors = [line for line in capsys.readouterr().err.splitlines() if line.startswith("error: ")]
    assert len(errors) == 1
    return errors[0]


def printed_commands(text):
    """The arguments of each command that a message gives, in backticks or on a line of its own."""
    found = re.finditer(rf"`robotstack ({_SHELL_WORDS})`|^ *robotstack ({_SHELL_WORDS})$", text, re.MULTILINE)
    return [shlex.split(match[1] or match[2]) for match in found]


def follow(text):
    """Run each command that a message gives, as it stands. Return them, for the test to check the results."""
    commands = printed_commands(text)
    assert commands, f"no command in: {text}"
    for command in commands:
        assert call(*command) == 0, shlex.join(command)
    return commands


def kill_when(condition, *arguments):
    """Start it, and `kill -9` it as soon as the condition holds."""
    with subprocess.Popen(command_line(*arguments), stderr=subprocess.PIPE, text=True) as process:
        while not condition():
            assert process.poll() is None, process.stderr.read()
            time.sleep(0.002)
        process.kill()


def contents(folder):
    """Every file under a folder, to show that a command changed none."""
    return {path: path.is_file() and path.read_bytes() for path in folder.rglob("*")}
