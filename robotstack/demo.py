"""This module does the main job from end to end: it records, trains, hardens and evaluates in simulation."""

from dataclasses import dataclass, replace
from functools import partial
from pathlib import Path
from typing import Any

from robotstack.core.config import Count, bounded, with_defaults
from robotstack.core.files import exclusive_folder, visible_entries
from robotstack.core.messages import RobotstackError, notify
from robotstack.core.robot import ImageSize
from robotstack.encoders.catalogue import check_encoder_name
from robotstack.evaluation.evaluate import evaluate
from robotstack.evaluation.results import Summary, read_outcomes
from robotstack.methods.act.config import ActTrainConfig
from robotstack.policies.runs import checkpoint_steps, read_run
from robotstack.runtime.policy_runner import PolicyRunner
from robotstack.runtime.record import record
from robotstack.sim.shifts import ALL_SHIFTS
from robotstack.training.hardening.config import HardenConfig
from robotstack.training.recipes import make_config, train

DATA, RUN, EVALUATION = "data", "run", "eval"
PLAIN_RUN, PLAIN_EVALUATION = "plain", "eval_plain"
_DENSE_FRAMES = 10  # timesteps between frames; closer ones add time and little else


@dataclass(frozen=True)
class Recipe:
    """A recipe holds the flags that the demo gives to `record` and to `train act --preset fast`."""

    demos: int
    image_size: ImageSize
    frame_every: int
    train: dict[str, Any]

    def frame_every_for(self, demos: int) -> int:
        """Keep more frames of each episode if there are fewer episodes, so there is enough to learn from."""
        return min(self.frame_every, max(_DENSE_FRAMES, self.frame_every * demos // self.demos))


# Most tasks take relative actions, whose errors add up, so their policy looks again every few steps.
_GENERAL = Recipe(
    50, (112, 112), 1, {"steps": 3000, "start_share": 0.0, "model": {"chunk": 5, "steps_per_token": 1}}
)
# Only an episode's start shows a new layout, so it pays to record more episodes, and fewer frames of each.
_ALOHA = Recipe(100, (240, 320), 50, {"input_size": (180, 240), "blur": 1.9})
# The insertion has two objects, each to be found within millimetres.
_INSERTION = replace(_ALOHA, demos=400, train={"input_size": (120, 160), "steps": 6000, "start_share": 0.3})


def recipe_for(task: str) -> Recipe:
    if task == "aloha/insertion":
        return _INSERTION
    return _ALOHA if task.startswith("aloha/") else _GENERAL


@bounded
def run_demo(
    out: str | Path = "runs/demo",
    *,
    encoder: str = "resnet18",
    demos: int | None = None,
    steps: int | None = None,
    episodes: Count = 50,
    shift_episodes: Count = 10,
    device: str = "auto",
    harden_steps: int = HardenConfig.steps,
    task: str = "aloha/transfer_cube",
) -> Summary:
    """Record a simulated task's expert, train ACT, harden it, and evaluate it under shifts.

    The same command continues where it was interrupted.

    Args:
        out: The folder for data, the hardened run with its eval, and the plain run with its eval_plain.
        encoder: The frozen vision encoder.
        demos: Demonstrations to record. The default depends on the task, and is 100 for the cube.
        steps: Updates in training. The default depends on the task.
        episodes: Rollouts in the unshifted scene.
        shift_episodes: Rollouts under each shift.
        device: auto (a GPU where there is one), cpu, cuda or cuda:N.
        harden_steps: The --steps of `harden`.
        task: A task with an expert, from `robotstack list tasks`, such as aloha/insertion.
    """
    from robotstack.encoders.factory import make_encoder  # torch and scipy would slow --help
    from robotstack.evaluation.comparison import paired_comparison, write_comparison_page
    from robotstack.policies.acceleration import Accelerator
    from robotstack.training.hardening.harden import MIN_EPISODES, harden

    folder = Path(out).expanduser()
    check_encoder_name(encoder)
    HardenConfig(steps=harden_steps)
    env_config, recipe = PolicyRunner().scene(task), recipe_for(task)
    last_run = read_run(folder / RUN)
    hardens = not last_run or "hardened" in last_run  # the first release trained straight into `run`
    plain = folder / (PLAIN_RUN if hardens else RUN)
    settings: dict[str, Any] = {"preset": "fast", "demos": recipe.demos, **recipe.train}
    if begun := read_run(plain):  # it keeps its settings, whatever the recipe has become since
        settings = with_defaults(ActTrainConfig, begun["config"])
    given = {"encoder": encoder, "demos": demos, "steps": steps, "device": device}
    settings |= {name: value for name, value in given.items() if value is not None}
    settings |= {"data": folder / DATA, "out": plain, "replay_demos": 0}
    config = make_config("act", **settings)
    if hardens and settings["demos"] < MIN_EPISODES:
        raise RobotstackError(
            f"Hardening checks its work on held-out episodes, so give --demos {MIN_EPISODES} or more."
        )
    if (entries := visible_entries(folder)) and folder / DATA not in entries:
        raise RobotstackError(
            f"{folder} already holds other files, such as {entries[0].name}. Choose a new or empty folder."
        )
    with exclusive_folder(folder):
        if not checkpoint_steps(plain):
            # A download that fails, or a GPU that is not there, should show before minutes are spent.
            Accelerator(device)
            make_encoder(encoder)

        count = settings["demos"]
        notify(f"1/5 Recording {count} demonstrations of {task}")
        every = recipe.frame_every_for(count)
        notify(str(record(task, folder / DATA, count, image_size=recipe.image_size, frame_every=every)))
        notify(f"2/5 Training ACT on a frozen {encoder}")
        train(config)
        each = shift_episodes if env_config.shifts else None
        score = partial(evaluate, episodes=episodes, shifts=[ALL_SHIFTS], shift_episodes=each, device=device)
        if not hardens:
            notify(
                f"{folder} began as a demo without hardening, and ends so. A new folder gets all five stages."
            )
            return score(plain, folder / EVALUATION)

        notify("3/5 Evaluating it in every condition")
        summaries = [score(plain, folder / PLAIN_EVALUATION)]
        notify("4/5 Hardening it against a changed scene")
        # Trying augmentation too would take as long as the rest of the demo, and the camera is fixed.
        harden(plain, folder / DATA, folder / RUN, steps=harden_steps, tune_steps=0, device=device)
        notify("5/5 Evaluating the hardened run on the same starts")
        summaries.append(score(folder / RUN, folder / EVALUATION, rival=summaries[0].videos))
        runs, evaluations = (
            [str(run.resolve()) for run in (plain, folder / RUN)],
            [PLAIN_EVALUATION, EVALUATION],
        )
        outcomes = [read_outcomes(folder / name) for name in evaluations]
        comparison = paired_comparison(runs, evaluations, summaries, outcomes, ["plain", "hardened"])
        write_comparison_page(folder, comparison)
        return summaries[1]
