"""The main job from end to end: record, train, harden and evaluate in simulation."""

from functools import partial
from pathlib import Path
from typing import Any

from robotstack.core.errors import RobotstackError, require_at_least
from robotstack.core.files import exclusive_folder, read_json, visible_entries
from robotstack.core.progress import notify
from robotstack.demo_recipes import demo_recipe
from robotstack.encoders.catalogue import check_encoder_name
from robotstack.evaluation.comparison import paired_comparison
from robotstack.evaluation.evaluate import evaluate
from robotstack.evaluation.results import Summary, read_outcomes
from robotstack.policies.runs import FORMAT_VERSION, RUN_FILE, checkpoint_steps
from robotstack.reporting.pages import REPORT_FILE, write_page
from robotstack.runtime.policy_runner import PolicyRunner
from robotstack.runtime.record import record
from robotstack.sim.shifts import ALL_SHIFTS
from robotstack.training.hardening.config import HardenConfig
from robotstack.training.recipes import find_method, make_config, train

TASK = "aloha/transfer_cube"
IMAGE_SIZE, FRAME_EVERY = demo_recipe(TASK).image_size, demo_recipe(TASK).frame_every
DATA, RUN, EVALUATION = "data", "run", "eval"
PLAIN_RUN, PLAIN_EVALUATION = "plain", "eval_plain"


def run_demo(
    out: str | Path,
    *,
    encoder: str = "resnet18",
    demos: int | None = None,
    steps: int | None = None,
    episodes: int = 50,
    shift_episodes: int = 10,
    device: str = "auto",
    harden_steps: int = HardenConfig.steps,
    task: str = TASK,
) -> Summary:
    """Each stage continues where it stopped. Returns the hardened run's scores.

    Its report is `out`/eval/report.html, and `out`/report.html compares it with the plain run.
    `demos` and `steps` are by default those of the task's recipe.
    """
    folder = Path(out).expanduser()
    require_at_least(1, episodes=episodes, shift_episodes=shift_episodes)
    check_encoder_name(encoder)
    HardenConfig(steps=harden_steps)
    scene, recipe = PolicyRunner().scene(task), demo_recipe(task)
    plain = folder / (RUN if _began_without_hardening(folder) else PLAIN_RUN)
    # A demo that has begun to train keeps its settings, whatever the recipe has become since.
    settings: dict[str, Any] = _stored_settings(plain) or recipe.train | {"demos": recipe.demos}
    given = {"encoder": encoder, "demos": demos, "steps": steps, "device": device}
    settings |= {name: value for name, value in given.items() if value is not None}
    settings |= {"data": folder / DATA, "out": plain, "replay_demos": 0}
    config = make_config(**settings)
    _require_free(folder)  # so that a stranger's folder gets no lock file
    with exclusive_folder(folder):
        _require_free(folder)
        if not checkpoint_steps(plain):
            from robotstack.encoders.factory import make_encoder
            from robotstack.policies.acceleration import Accelerator

            # A download that fails, or a GPU that is not there, should show before minutes are spent.
            Accelerator(device)
            make_encoder(encoder)

        notify(f"1/5 Recording {settings['demos']} demonstrations of {task}")
        every = recipe.frame_every_for(settings["demos"])
        frames: dict[str, Any] = {"image_size": recipe.image_size, "frame_every": every}
        notify(str(record(task, folder / DATA, settings["demos"], **frames)))
        notify(f"2/5 Training {find_method(config.method).title} on a frozen {encoder}")
        train(config)
        score = partial(
            evaluate,
            episodes=episodes,
            shifts=[ALL_SHIFTS],
            shift_episodes=shift_episodes if scene.shifts else None,
            device=device,
        )
        if plain == folder / RUN:
            notify(
                f"{folder} began as a demo without hardening, and ends so. A new folder gets all five stages."
            )
            return score(plain, folder / EVALUATION)

        from robotstack.training.hardening.harden import harden

        notify("3/5 Evaluating it in every condition")
        summaries = [score(plain, folder / PLAIN_EVALUATION)]
        notify("4/5 Hardening it against a changed scene")
        harden(plain, folder / DATA, folder / RUN, steps=harden_steps, device=device)
        notify("5/5 Evaluating the hardened run on the same starts")
        summaries.append(score(folder / RUN, folder / EVALUATION))
        runs, evaluations = [plain, folder / RUN], [PLAIN_EVALUATION, EVALUATION]
        outcomes = [read_outcomes(folder / name) for name in evaluations]
        comparison = paired_comparison([str(run.resolve()) for run in runs], evaluations, summaries, outcomes)
        write_page(folder / REPORT_FILE, "comparison.html", comparison=comparison)
        return summaries[1]


def _stored_settings(run: Path) -> dict[str, Any]:
    if not (run / RUN_FILE).exists():
        return {}
    stored = read_json(run / RUN_FILE, "run", FORMAT_VERSION)
    return {"method": stored["method"], **stored["config"]}


def _began_without_hardening(folder: Path) -> bool:
    """The demo of robotstack 0.1 trained straight into `run`."""
    return (folder / RUN / RUN_FILE).exists() and "hardened" not in read_json(
        folder / RUN / RUN_FILE, "run", FORMAT_VERSION
    )


def _require_free(folder: Path) -> None:
    if (entries := visible_entries(folder)) and folder / DATA not in entries:
        raise RobotstackError(
            f"{folder} already holds other files, such as {entries[0].name}. Choose a new or empty folder."
        )
