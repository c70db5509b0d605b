"""The main job from end to end: record, train and evaluate on the simulated ALOHA."""

from pathlib import Path

from robotstack.core.errors import RobotstackError, require_at_least
from robotstack.core.files import exclusive_folder, visible_entries
from robotstack.core.progress import notify
from robotstack.encoders.catalogue import check_encoder_name
from robotstack.evaluation.evaluate import evaluate
from robotstack.evaluation.results import Summary
from robotstack.policies.runs import checkpoint_steps
from robotstack.runtime.record import record
from robotstack.sim.shifts import ALL_SHIFTS
from robotstack.training.recipes import make_config, train

TASK = "aloha/transfer_cube"
IMAGE_SIZE = (240, 320)
FRAME_EVERY = 10
DATA, RUN, EVALUATION = "data", "run", "eval"


def run_demo(
    out: str | Path,
    *,
    encoder: str = "resnet18",
    demos: int = 50,
    steps: int = 2000,
    episodes: int = 50,
    shift_episodes: int = 10,
    device: str = "auto",
) -> Summary:
    """Each stage continues where it stopped. The report is `out`/eval/report.html."""
    folder = Path(out).expanduser()
    require_at_least(1, episodes=episodes, shift_episodes=shift_episodes)
    check_encoder_name(encoder)
    settings = {"encoder": encoder, "demos": demos, "steps": steps, "device": device}
    config = make_config("act", preset="small", config=None, data=folder / DATA, out=folder / RUN, **settings)
    _require_free(folder)  # so that a stranger's folder gets no lock file
    with exclusive_folder(folder):
        _require_free(folder)
        if not checkpoint_steps(folder / RUN):
            from robotstack.encoders.factory import make_encoder
            from robotstack.policies.acceleration import Accelerator

            # A download that fails, or a GPU that is not there, should show before minutes are spent.
            Accelerator(device)
            make_encoder(encoder)

        notify(f"1/3 Recording {demos} demonstrations of {TASK}")
        notify(str(record(TASK, folder / DATA, demos, image_size=IMAGE_SIZE, frame_every=FRAME_EVERY)))
        notify(f"2/3 Training ACT on a frozen {encoder}")
        train(config)
        notify("3/3 Evaluating it in every condition")
        return evaluate(
            folder / RUN,
            folder / EVALUATION,
            episodes=episodes,
            shifts=[ALL_SHIFTS],
            shift_episodes=shift_episodes,
            device=device,
        )


def _require_free(folder: Path) -> None:
    if (entries := visible_entries(folder)) and folder / DATA not in entries:
        raise RobotstackError(
            f"{folder} already holds other files, such as {entries[0].name}. Choose a new or empty folder."
        )
