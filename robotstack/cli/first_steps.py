"""This module holds the commands `demo` and `doctor`."""

from pathlib import Path

from robotstack.cli.parsing import command
from robotstack.cli.printing import print_evaluation, print_findings, print_table
from robotstack.training.hardening.config import HardenConfig


@command
def demo_command(
    out: Path = Path("runs/demo"),
    encoder: str = "resnet18",
    demos: int | None = None,
    steps: int | None = None,
    episodes: int = 50,
    shift_episodes: int = 10,
    device: str = "auto",
    harden_steps: int = HardenConfig.steps,
    task: str = "aloha/transfer_cube",
) -> None:
    """Record a simulated task's expert, train ACT, harden it, and evaluate it under shifts.

    The same command continues where it was interrupted.

    Args:
        out: Receives data, the hardened run and its eval, and the plain run with its eval_plain.
        encoder: The frozen vision encoder.
        demos: Demonstrations to record. By default, those of the task's recipe: 100 for the cube.
        steps: Updates. By default, those of the task's recipe.
        episodes: Rollouts in the unshifted scene.
        shift_episodes: Rollouts under each shift.
        device: auto (a GPU where there is one), cpu, cuda or cuda:N.
        harden_steps: Updates of the scene filter.
        task: One with an expert, from `robotstack list tasks`, such as aloha/insertion.
    """
    from robotstack.demo import EVALUATION, PLAIN_EVALUATION, run_demo
    from robotstack.evaluation.results import read_summary
    from robotstack.reporting.pages import REPORT_FILE

    summary = run_demo(
        out,
        encoder=encoder,
        demos=demos,
        steps=steps,
        episodes=episodes,
        shift_episodes=shift_episodes,
        device=device,
        harden_steps=harden_steps,
        task=task,
    )
    print_evaluation(summary, out / EVALUATION)
    folder = out.expanduser()
    if (folder / PLAIN_EVALUATION).exists():
        plain = read_summary(folder / PLAIN_EVALUATION).by_kind
        print("\nOn the same starts:")
        print_table(
            [["", "plain", "hardened"], *([kind, plain[kind], summary.by_kind[kind]] for kind in plain)]
        )
        print(f"The gain: {(folder / REPORT_FILE).resolve()}")


@command
def doctor_command(device: str = "auto") -> None:
    """Report what this machine will use, try an update on it, and print the fix for each failure.

    Args:
        device: auto (a GPU where there is one), cpu, cuda or cuda:N.
    """
    from robotstack.doctor import check_machine

    print_findings(check_machine(device))
    print("This machine is ready.")
