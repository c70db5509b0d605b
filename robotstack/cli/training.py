"""This module holds the commands for runs: `train`, `repeat`, `harden`, `improve` and the like."""

import re
from contextlib import suppress
from operator import attrgetter
from pathlib import Path

from robotstack.cli.parsing import CommandLine
from robotstack.cli.printing import print_report_path
from robotstack.core.messages import RobotstackError
from robotstack.methods.act.import_config import ImportConfig
from robotstack.policies.runs import RUN_FILE, find_checkpoint
from robotstack.training.config import RunConfig, Switch
from robotstack.training.hardening.config import HardenConfig
from robotstack.training.improvement.results import round_folder
from robotstack.training.improvement.rounds import ImproveConfig, improve, output_folder
from robotstack.training.monitoring import add_monitor
from robotstack.training.recipes import base_config, find_method, train
from robotstack.training.repeat import repeat


def train_command(line: CommandLine) -> None:
    method = find_method(line.name.split()[-1])

    def choose_defaults(
        preset: str | None = None,
        config: Path | None = None,
        data: list[str] | None = None,
        protocol: str | None = None,
        encoder: str | None = None,
        robot: str | None = None,
        init_from: Path | None = None,
        out: Path | None = None,
        finetune: bool = False,
        mix_tasks: Switch = False,
    ) -> RunConfig:
        hints: dict[str, object] = {"data": data, "protocol": protocol, "encoder": encoder, "robot": robot}
        hints |= {"init_from": init_from, "out": out, "finetune": finetune, "mix_tasks": mix_tasks}
        shaped = re.findall(r"--model\.(?:no[-_])?([\w-]+)", " ".join(line.arguments))
        hints["model"] = dict.fromkeys(name.replace("-", "_") for name in shaped)
        return base_config(method.name, preset, config, {key: value for key, value in hints.items() if value})

    def run(settings: RunConfig, preset: str | None = None, config: Path | None = None) -> None:
        """Train a policy.

        Args:
            preset: The named settings that give the other flags their defaults.
            config: A TOML file of settings, which override the preset. Flags override both.
        """
        _refuse_unused_flags(settings, defaults)
        print(f"Run: {train(settings).resolve()}")

    defaults = line.peek(choose_defaults)
    line.call(run, settings=defaults, description=f"{method.summary}. Presets: {', '.join(method.presets)}.")


def _refuse_unused_flags(settings: RunConfig, defaults: RunConfig) -> None:
    """Presets and recipes may hold spare settings. A run that has begun keeps the flags that it had."""
    if settings.out and (settings.out.expanduser() / RUN_FILE).exists():
        return
    for name, condition in settings.unused_settings().items():
        with suppress(AttributeError):  # a setting that this method lacks
            value, default = map(attrgetter(name), (settings, defaults))
            if value and value != default:
                flag = name.replace("_", "-")
                raise RobotstackError(f"--{flag} has an effect only {condition}. Leave it out.")


def repeat_command(line: CommandLine) -> None:
    repeated = line.call(repeat, positional=("run",))
    print(f"Run: {repeated.run.resolve()}\n{repeated.verdict}")


def harden_command(line: CommandLine) -> None:
    line.call(_harden, settings=HardenConfig())


def _harden(run: Path, /, out: Path, settings: HardenConfig, data: tuple[Path, ...] = ()) -> None:
    """Make a trained run survive another table, clutter, other light, noise and a nudged camera.

    It learns from the run's own demonstrations, checks its work on some that it holds out, and writes a
    second run that takes raw frames as any other.

    Args:
        run: The trained run. It is never changed.
        out: The hardened run's folder.
        data: The folders of its demonstrations. By default, those that it was trained on.
    """
    from robotstack.reporting.hardening_page import HARDENING_PAGE
    from robotstack.training.hardening.harden import harden

    folder = harden(run, data, out, **vars(settings)).resolve()
    print(f"Run: {folder}\nWhat it sees, and the checks: {folder / HARDENING_PAGE}")


def monitor_command(line: CommandLine) -> None:
    print(add_monitor(**line.parse(add_monitor, positional=("run",))))


def improve_command(line: CommandLine) -> None:
    options = line.parse(improve, positional=("run",), settings=ImproveConfig())
    improvement, folder = improve(**options), output_folder(find_checkpoint(options["run"]), options["out"])
    for number, (minutes, score) in enumerate(improvement.curve):
        name = round_folder(folder, number) / "run" if number else improvement.run
        best = " (the best)" if number == improvement.best else ""
        print(f"{name}, after {minutes:.2f} minutes of teaching: {score or 'no scored rollout'}{best}")
    if improvement.rounds:
        print_report_path(folder)


def import_act_command(line: CommandLine) -> None:
    config = line.call(ImportConfig, positional=("source",))
    from robotstack.methods.act.importing import import_act  # this loads torch, which help must not

    print(f"Run: {import_act(config).resolve()}")
