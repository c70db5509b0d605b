"""`robotstack harden`."""

from pathlib import Path

from robotstack.cli.parsing import command
from robotstack.policies.runs import HARDENING_PAGE
from robotstack.training.hardening.config import HardenConfig


def _harden(run: Path, /, data: tuple[Path, ...], out: Path, settings: HardenConfig) -> None:
    """Make a trained run survive another table, clutter, other light, noise and a nudged camera.

    It learns from the run's own demonstrations, and writes a second run that takes raw frames as any other.

    Args:
        run: The trained run. It is never changed.
        data: The folders of its demonstrations.
        out: The hardened run's folder.
    """
    from robotstack.training.hardening.harden import harden

    folder = harden(run, data, out, **vars(settings)).resolve()
    print(f"Run: {folder}\nWhat it sees: {folder / HARDENING_PAGE}")


main = command(_harden, HardenConfig())
