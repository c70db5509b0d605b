"""`robotstack trial`."""

from pathlib import Path
from typing import Literal

from robotstack.cli.parsing import command
from robotstack.cli.printing import print_table


@command
def main(
    runs: tuple[str, ...],
    /,
    robot: str,
    out: Path,
    preset: Literal["plain", "burns"] = "plain",
    placements: int | None = None,
    stages: tuple[str, ...] | None = None,
    spread: tuple[float, float, float] | None = None,
    steps: int | None = None,
    seed: int | None = None,
    judge: Literal["auto", "operator"] = "auto",
    horizon: int | None = None,
    ensemble: float | None = None,
    protocol: str | None = None,
    device: str = "auto",
    rtc: bool = True,
    sequential: bool = False,
    videos: bool = True,
    yes: bool = False,
) -> None:
    """Compare runs on a robot, blind and paired. The same command continues where it was stopped.

    Args:
        runs: The runs' folders, or servers' ws://HOST:PORT.
        robot: A rig file, a simulated task or a plug-in's robot.
        out: Receives every rollout's outcome and, at the end, report.html.
        preset: burns is ten placements of a screwdriver, scored on the pick-up and then the handover.
        placements: How many. Each is used once for every run.
        stages: What is asked after a rollout, in order. The first is the score.
        spread: How far a placement strays to either side of the mark: x and y in metres, and degrees.
        steps: In a rollout. By default, the robot's episode length.
        seed: Of the first placement.
        judge: auto lets a robot that can tell success give the outcomes. On any other the operator does.
        horizon: Steps between predictions. By default a whole chunk is played.
        ensemble: Predict as often as possible, and average the chunks with this decay.
        protocol: A simulated task's. By default, the first run's.
        device: auto (a GPU where there is one), cpu, cuda or cuda:N.
        rtc: Real-time chunking: a flow policy continues the actions that play while it predicts.
        sequential: Stop as soon as one run has beaten the others, and let a beaten run leave. --placements
            is then the limit, by default 50.
        videos: Keep a video of each rollout, from the robot's first camera.
        yes: Let a real robot move though there is no terminal to ask in. It waives no mismatch.
    """
    import dataclasses

    from robotstack.core.chunks import Execution
    from robotstack.evaluation.trial import run_trial
    from robotstack.evaluation.trial_plan import PRESETS, SEQUENTIAL_PLACEMENTS

    given = {"placements": placements, "stages": stages, "spread": spread, "steps": steps, "seed": seed}
    changes: dict = {name: value for name, value in given.items() if value is not None}
    if sequential:
        changes = {"placements": SEQUENTIAL_PLACEMENTS, "sequential": True} | changes
    design = dataclasses.replace(PRESETS[preset], **changes)
    execution = Execution(horizon, ensemble, rtc=None if rtc else False)
    summary = run_trial(
        runs,
        robot,
        out,
        design,
        judge=judge,
        execution=execution,
        device=device,
        videos=videos,
        protocol=protocol,
        yes=yes,
    )
    if summary is None:
        print("Rollouts are left, so no result is shown yet. The same command continues the trial.")
        return
    if rows := [(run, *item) for run, scores in summary.runs.items() for item in scores.items()]:
        print_table(rows)
    for run, held in summary.held.items():
        print(f"{run}: {held}.")
    for comparison in summary.comparisons:
        print(comparison)
    if summary.verdict:
        print(summary.verdict)
    print(f"Report: {(out.expanduser() / 'report.html').resolve()}")
