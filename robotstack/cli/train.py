"""`robotstack train METHOD`. A flag overrides the recipe file, which overrides the preset."""

from pathlib import Path

from robotstack.cli.parsing import command, peek
from robotstack.training.config import RunConfig
from robotstack.training.recipes import base_config, find_method, train


def main(arguments: list[str], name: str) -> None:
    method = find_method(name.split()[-1])

    def choose_defaults(
        preset: str | None = None,
        config: Path | None = None,
        data: list[str] | None = None,
        protocol: str | None = None,
        encoder: str | None = None,
        robot: str | None = None,
    ) -> RunConfig:
        hints = {"data": data, "protocol": protocol, "encoder": encoder, "robot": robot}
        return base_config(method.name, preset, config, {key: value for key, value in hints.items() if value})

    def run(settings: RunConfig, preset: str | None = None, config: Path | None = None) -> None:
        """Train a policy.

        Args:
            preset: The named settings that give the other flags their defaults.
            config: A TOML file of settings, which override the preset. Flags override both.
        """
        print(f"Run: {train(settings).resolve()}")

    defaults = peek(choose_defaults, arguments, name)
    command(run, defaults, f"{method.summary}. Presets: {', '.join(method.presets)}.")(arguments, name)
