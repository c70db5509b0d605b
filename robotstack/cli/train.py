"""`robotstack train METHOD`. A flag overrides the recipe file, which overrides the preset."""

import argparse

from robotstack.cli.parsing import parse
from robotstack.core.registry import METHODS
from robotstack.training.recipes import base_config, train


def main(arguments: list[str], name: str) -> None:
    method = name.split()[-1]
    # These set the other flags' defaults, so they are read first.
    early = argparse.ArgumentParser(name, add_help=False, allow_abbrev=False)
    early.add_argument("--preset")
    early.add_argument("--config")
    choice, flags = early.parse_known_args(arguments)
    hints = argparse.ArgumentParser(
        name, add_help=False, allow_abbrev=False, argument_default=argparse.SUPPRESS
    )
    hints.add_argument("--data", nargs="*")
    for flag in ("--protocol", "--encoder", "--robot"):
        hints.add_argument(flag)
    base = base_config(method, choice.preset, choice.config, vars(hints.parse_known_args(flags)[0]))
    description = (
        f"{type(base).__doc__}\n\n"
        f"--preset NAME sets the defaults below: {', '.join(METHODS[method].presets)}.\n"
        "--config FILE reads settings from a TOML file, and flags override those."
    )
    run = train(parse(type(base), flags, name, default=base, description=description))
    print(f"Run: {run.resolve()}")
