"""How well BC, DrQ-v2 and ROT learn, as a Markdown table. The same command continues an interrupted run.

python benchmarks/learning.py runs/learning                       # all of it
python benchmarks/learning.py runs/learning --methods bc --tasks robosuite/panda_lift --side 112
"""

from dataclasses import dataclass
from pathlib import Path
from statistics import fmean
from typing import Literal

import tyro

from robotstack.core.messages import RobotstackError
from robotstack.core.robot import Quality
from robotstack.evaluation.evaluate import evaluate
from robotstack.policies.runs import find_checkpoint
from robotstack.runtime.record import record
from robotstack.sim.metaworld.tasks import HU_TASKS
from robotstack.training.recipes import make_config, train

TASKS = {
    "bc": ["robosuite/panda_lift", *(f"metaworld/{name}" for name in HU_TASKS)],
    "drqv2": [f"metaworld/{name}" for name in ("drawer-close", "window-close", "button-press-topdown")],
    # These were chosen before any tuning.
    "rot": [f"metaworld/{name}" for name in ("door-open", "window-close", "button-press-topdown", "hammer")],
}
DEMONSTRATIONS = {"bc": 25, "rot": 1}
_SCENES_A_SEED = 100


@dataclass(frozen=True)
class Benchmark:
    """Record, train and evaluate."""

    out: tyro.conf.Positional[Path]
    """The folder of the data, the runs and the evaluations."""
    methods: tuple[Literal["bc", "drqv2", "rot"], ...] = ("bc", "drqv2", "rot")
    """BC and ROT see through a frozen ResNet-18."""
    drq_encoder: str = "state"
    """What DrQ-v2 learns from, such as resnet18."""
    tasks: tuple[str, ...] = ()
    """By default, each method's own."""
    preset: str | None = None
    """By default, the one that `train` chooses."""
    side: int = 224
    """Of the frames, in pixels."""
    quality: Quality = "fast"
    """Of the rendering."""
    steps: int | None = None
    """By default, the preset's."""
    seed: int = 0
    """Of the demonstrations and the training."""
    episodes: int = 50
    """In each evaluation."""
    workers: int | None = None

    def run(self):
        print("| Method | Task | Successes | The last checkpoint's | The BC start's |\n|---|---|---|---|---|")
        for method in self.methods:
            scores = {}
            for task in self.tasks or TASKS[method]:
                run = self.trained(method, task)
                scores[task] = [self.successes(run, "eval")]
                if method != "bc":  # whose checkpoint the task's own success has picked
                    last = f"{run}@last"
                    same = find_checkpoint(run).folder == find_checkpoint(last).folder
                    scores[task].append(scores[task][0] if same else self.successes(last, "eval_last", run))
                if method == "rot":
                    scores[task].append(self.successes(run / "bc_start", "eval_start", beside=run))
                self.print_row(method, task, [f"{count} of {self.episodes}" for count in scores[task]])
            metaworld = [counts for task, counts in scores.items() if task.startswith("metaworld/")]
            if len(metaworld) > 1:
                means = [f"{fmean(column) / self.episodes:.0%}" for column in zip(*metaworld, strict=True)]
                self.print_row(method, f"The mean of {len(metaworld)} in Meta-World", means)

    def trained(self, method, task):
        settings = {"steps": self.steps} if self.steps else {}
        view = f"{self.side}_{self.quality}"
        if count := DEMONSTRATIONS.get(method):
            first, size = self.seed * _SCENES_A_SEED, (self.side, self.side)
            data = self.out / task / f"data_{view}_seed{self.seed}"
            record(task, data, count, seed=first, image_size=size, quality=self.quality, workers=self.workers)
            settings |= {"data": data, "demos": count, "encoder": "resnet18"}
        else:
            settings |= {"robot": task, "encoder": self.drq_encoder}
            if self.drq_encoder != "state":
                settings |= {"image_size": (self.side, self.side), "quality": self.quality}
            view = "state" if self.drq_encoder == "state" else f"{self.drq_encoder}_{view}"
        out = self.out / task / f"{method}_{self.preset or 'default'}_{view}_seed{self.seed}" / "run"
        settings |= {"out": out, "seed": self.seed, "workers": self.workers}
        return train(make_config(method, preset=self.preset, **settings))

    def successes(self, policy, name, beside=None):
        folder = (beside or policy).parent / f"{name}_{self.steps or 'whole'}"
        summary = evaluate(
            policy, folder, episodes=self.episodes, videos=0, end_early=True, workers=self.workers
        )
        return summary.conditions["none"].successes

    @staticmethod
    def print_row(method, task, cells):
        print("|", " | ".join([method, task, *cells, "", ""][:5]), "|", flush=True)


if __name__ == "__main__":
    try:
        tyro.cli(Benchmark).run()
    except RobotstackError as error:
        raise SystemExit(f"error: {error}") from None
