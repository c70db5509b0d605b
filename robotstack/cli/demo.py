"""`robotstack demo`."""

from pathlib import Path

from robotstack.cli.parsing import command
from robotstack.cli.printing import print_evaluation


@command
def main(
    out: Path = Path("runs/demo"),
    encoder: str = "resnet18",
    demos: int = 50,
    steps: int = 2000,
    episodes: int = 50,
    shift_episodes: int = 10,
    device: str = "auto",
) -> None:
    """Record cube transfers on the simulated ALOHA, train ACT, and evaluate it under every visual shift.

    The same command continues where it was interrupted.

    Args:
        out: Receives the folders data, run and eval.
        encoder: The frozen vision encoder.
        demos: Demonstrations to record.
        steps: Updates.
        episodes: Rollouts in the unshifted scene.
        shift_episodes: Rollouts under each shift.
        device: auto (a GPU where there is one), cpu, cuda or cuda:N.
    """
    from robotstack.studies.demo import EVALUATION, run_demo

    summary = run_demo(
        out,
        encoder=encoder,
        demos=demos,
        steps=steps,
        episodes=episodes,
        shift_episodes=shift_episodes,
        device=device,
    )
    print_evaluation(summary, out / EVALUATION)
