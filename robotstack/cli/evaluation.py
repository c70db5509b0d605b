"""This module holds the commands `eval` and `trial`."""

from pathlib import Path
from typing import Any, Literal

from robotstack.cli.parsing import command
from robotstack.cli.printing import print_comparison, print_evaluation, print_table
from robotstack.core.errors import RobotstackError
from robotstack.core.robot import Quality
from robotstack.core.seeds import EVALUATION_SEED
from robotstack.policies.runs import Which


@command
def eval_command(
    runs: tuple[str, ...],
    /,
    out: Path,
    episodes: int = 50,
    shifts: tuple[str, ...] = ("none",),
    shift_episodes: int | None = None,
    robot: str | None = None,
    protocol: str | None = None,
    quality: Quality | None = None,
    image_size: tuple[int, int] | None = None,
    distractors: str = "generated",
    horizon: int | None = None,
    ensemble: float | None = None,
    latency: int = 0,
    checkpoint: Which = "auto",
    seed: int = EVALUATION_SEED,
    videos: int = 5,
    workers: int | None = None,
    device: str = "auto",
    eager: bool = False,
    rtc: bool = True,
    end_early: bool = False,
) -> None:
    """Roll a policy out in simulation, on the same seeds in every condition, and write a report.

    The same command continues where it was interrupted, and more episodes or shifts add to the folder.

    Args:
        runs: A run's folder, a server's ws://HOST:PORT, or `expert` for the task's scripted expert. Several
            are compared on the same starts, each against the first.
        out: Receives report.html, summary.json, episodes.jsonl and the videos.
        episodes: In each condition.
        shifts: `all` (the papers' kinds), `field` (those, and what labs meet), names from `robotstack list
            shifts`, or `photo:PATH` for a table of your own. `none` is the unshifted scene.
        shift_episodes: In each shifted condition, if that is to differ.
        robot: The task. By default, that of the run's data.
        protocol: By default, the run's.
        quality: By default, the run's.
        image_size: Height and width. By default, the run's.
        distractors: `generated` shapes, `ycb` to download the real meshes, or a folder that holds them.
        horizon: Steps between predictions. By default a whole chunk is played.
        ensemble: Predict at every step, and average the chunks with this decay. ACT uses 0.01.
        latency: Steps by which every prediction arrives late.
        checkpoint: auto is the best checkpoint of a run that selected one, and otherwise the last.
        seed: Of the first episode. Seeds of the run's demonstrations are passed over.
        videos: At most this many.
        workers: Simulator processes. By default, one for each core. Results do not depend on it.
        device: auto (a GPU where there is one), cpu, cuda or cuda:N.
        eager: On a GPU, run plain float32 PyTorch.
        rtc: Real-time chunking: a flow policy continues the actions that play during --latency.
        end_early: End an episode once its success or failure is settled. That is quicker, and gives no
            return and no strict success.
    """
    from robotstack.core.chunks import Execution
    from robotstack.evaluation.evaluate import evaluate

    if not runs:
        raise RobotstackError("There is nothing to evaluate. Give a run's folder, or expert.")
    options: dict[str, Any] = {
        "episodes": episodes,
        "shifts": shifts,
        "shift_episodes": shift_episodes,
        "robot": robot,
        "protocol": protocol,
        "quality": quality,
        "image_size": image_size,
        "distractors": distractors,
        "execution": Execution(horizon, ensemble, latency, rtc=None if rtc else False),
        "checkpoint": checkpoint,
        "seed": seed,
        "videos": videos,
        "workers": workers,
        "device": device,
        "eager": eager,
        "end_early": end_early,
    }
    if len(runs) == 1:
        print_evaluation(evaluate(runs[0], out, **options), out)
        return
    from robotstack.evaluation.comparison import compare
    from robotstack.serving.client import is_address

    if any(map(is_address, runs)):
        raise RobotstackError("A server is evaluated alone. Give it its own `eval`, or compare with `trial`.")
    print_comparison(compare(runs, out, **options), out)


@command
def trial_command(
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
