"""The main job from end to end: record, train, harden and evaluate on the simulated ALOHA."""

from functools import partial
from pathlib import Path

from robotstack.core.errors import RobotstackError, require_at_least
from robotstack.core.files import exclusive_folder, read_json, visible_entries
from robotstack.core.progress import notify
from robotstack.encoders.catalogue import check_encoder_name
from robotstack.evaluation.comparison import paired_comparison
from robotstack.evaluation.evaluate import evaluate
from robotstack.evaluation.results import Summary, read_outcomes
from robotstack.policies.runs import FORMAT_VERSION, RUN_FILE, checkpoint_steps
from robotstack.reporting.pages import REPORT_FILE, write_page
from robotstack.runtime.record import record
from robotstack.sim.shifts import ALL_SHIFTS
from robotstack.training.hardening.config import HardenConfig
from robotstack.training.recipes import make_config, train

TASK = "aloha/transfer_cube"
IMAGE_SIZE = (240, 320)
FRAME_EVERY = 10
DATA, RUN, EVALUATION = "data", "run", "eval"
PLAIN_RUN, PLAIN_EVALUATION = "plain", "eval_plain"


def run_demo(
    out: str | Path,
    *,
    encoder: str = "resnet18",
    demos: int = 50,
    steps: int = 2000,
    episodes: int = 50,
    shift_episodes: int = 10,
    device: str = "auto",
    harden_steps: int = HardenConfig.steps,
) -> Summary:
    """Each stage continues where it stopped. Returns the hardened run's scores.

    Its report is `out`/eval/report.html, and `out`/report.html compares it with the plain run.
    """
    folder = Path(out).expanduser()
    require_at_least(1, episodes=episodes, shift_episodes=shift_episodes)
    check_encoder_name(encoder)
    HardenConfig(steps=harden_steps)
    plain = folder / (RUN if _began_without_hardening(folder) else PLAIN_RUN)
    settings = {"encoder": encoder, "demos": demos, "steps": steps, "device": device}
    config = make_config("act", preset="small", config=None, data=folder / DATA, out=plain, **settings)
    _require_free(folder)  # so that a stranger's folder gets no lock file
    with exclusive_folder(folder):
        _require_free(folder)
        if not checkpoint_steps(plain):
            from robotstack.encoders.factory import make_encoder
            from robotstack.policies.acceleration import Accelerator

            # A download that fails, or a GPU that is not there, should show before minutes are spent.
            Accelerator(device)
            make_encoder(encoder)

        notify(f"1/4 Recording {demos} demonstrations of {TASK}")
        notify(str(record(TASK, folder / DATA, demos, image_size=IMAGE_SIZE, frame_every=FRAME_EVERY)))
        notify(f"2/4 Training ACT on a frozen {encoder}")
        train(config)
        score = partial(
            evaluate, episodes=episodes, shifts=[ALL_SHIFTS], shift_episodes=shift_episodes, device=device
        )
        if plain == folder / RUN:
            notify(
                f"{folder} began as a demo without hardening, and ends so. A new folder gets all four stages."
            )
            return score(plain, folder / EVALUATION)

        from robotstack.training.hardening.harden import harden

        notify("3/4 Hardening it against a changed scene")
        harden(plain, folder / DATA, folder / RUN, steps=harden_steps, device=device)
        notify("4/4 Evaluating the plain run and the hardened one in every condition")
        runs, evaluations = [plain, folder / RUN], [PLAIN_EVALUATION, EVALUATION]
        summaries = [score(run, folder / name) for run, name in zip(runs, evaluations, strict=True)]
        outcomes = [read_outcomes(folder / name) for name in evaluations]
        comparison = paired_comparison([str(run.resolve()) for run in runs], evaluations, summaries, outcomes)
        write_page(folder / REPORT_FILE, "comparison.html", comparison=comparison)
        return summaries[1]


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
