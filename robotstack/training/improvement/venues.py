"""Where a round's rollouts are played: in simulators' workers, or on a robot with a person beside it."""

from collections.abc import Collection
from dataclasses import dataclass
from pathlib import Path
from threading import Event

from robotstack.core.progress import notify
from robotstack.data.dataset import Dataset, episode_files, open_episode
from robotstack.data.episode import EpisodeInfo
from robotstack.evaluation.comparison import paired_test
from robotstack.evaluation.evaluate import evaluate
from robotstack.evaluation.results import SUMMARY_FILE, read_outcomes, read_summary
from robotstack.evaluation.statistics import Score
from robotstack.evaluation.trial import run_trial
from robotstack.evaluation.trial_plan import Design
from robotstack.reporting.pages import REPORT_FILE
from robotstack.runtime.commands import TAKEOVER_LENGTH, deploy
from robotstack.runtime.corrections import record_corrections
from robotstack.runtime.environments import EnvConfig
from robotstack.sim.shifts import UNSHIFTED
from robotstack.training.improvement.config import ImproveConfig
from robotstack.training.improvement.inputs import frames_like
from robotstack.training.improvement.results import Comparison, round_folder

_SIMULATED_STARTS, _VIDEOS = 50, 2


@dataclass(frozen=True)
class InSimulation:
    """Each run is evaluated once, and its episodes serve the comparisons on both sides of it."""

    scene: EnvConfig
    config: ImproveConfig
    dataset: Dataset
    folder: Path
    seen_seeds: Collection[int]
    """Of the starts that any of the runs learns from, which none is scored on."""

    def correct(self, run: Path, out: Path, seed: int) -> bool:
        config = self.config
        record_corrections(
            run,
            self.scene,
            out,
            config.episodes,
            seed=seed,
            frames=frames_like(self.dataset),
            task=self.dataset[0].info.task,
            execution=config.execution,
            workers=config.workers,
            device=config.device,
        )
        return True

    def compare(self, before: Path, after: Path, number: int) -> Comparison:
        folders = [round_folder(self.folder, each) / "eval" for each in (number - 1, number)]
        scores = [self._score(run, folder) for run, folder in zip((before, after), folders, strict=True)]
        test = paired_test(read_outcomes(folders[1]), read_outcomes(folders[0]), [UNSHIFTED])
        report = (folders[1] / REPORT_FILE).relative_to(self.folder)
        return Comparison(scores[0], scores[1], test.p_value if test else None, report.as_posix())

    def _score(self, run: Path, folder: Path) -> Score:
        config = self.config
        if not all((folder / name).exists() for name in (SUMMARY_FILE, REPORT_FILE)):
            evaluate(
                run,
                folder,
                episodes=config.eval_episodes or _SIMULATED_STARTS,
                robot=self.scene.task,
                execution=config.execution,
                seed=config.seed,
                videos=_VIDEOS if config.videos is None else config.videos,
                workers=config.workers,
                device=config.device,
                skip_seeds=self.seen_seeds,
            )
        return read_summary(folder).conditions[UNSHIFTED]


@dataclass(frozen=True)
class OnRobot:
    """A scene drifts from day to day, so both runs play in each round's trial.

    A method returns False or None if the operator quits.
    """

    robot: str
    config: ImproveConfig
    dataset: Dataset
    folder: Path

    def correct(self, run: Path, out: Path, seed: int) -> bool:
        config = self.config
        quits = Event()
        while (missing := config.episodes - len(saved := _whole_rollouts(out))) > 0:
            seeds = [info.seed or 0 for info in saved]
            deploy(
                run,
                self.robot,
                episodes=missing,
                steps=config.rollout_steps and TAKEOVER_LENGTH * config.rollout_steps,
                seed=max(seed, max(seeds, default=-1) + 1),
                execution=config.execution,
                out=out,
                device=config.device,
                report=lambda report: notify(str(report)),
                takeover=True,
                task=self.dataset[0].info.task,
                frames=frames_like(self.dataset),
                on_quit=quits.set,
                yes=config.yes,
            )
            if quits.is_set() or len(_whole_rollouts(out)) == len(saved):
                return False
        return True

    def compare(self, before: Path, after: Path, number: int) -> Comparison | None:
        config, out = self.config, round_folder(self.folder, number) / "trial"
        design = Design(
            config.eval_episodes or Design.placements, seed=config.seed, steps=config.rollout_steps
        )
        trial = run_trial(
            [before, after],
            self.robot,
            out,
            design,
            execution=config.execution,
            device=config.device,
            yes=config.yes,
        )
        if trial is None:
            return None
        scores = [trial.runs[str(run)].get(design.stages[0]) for run in (before, after)]
        report = (out / REPORT_FILE).relative_to(self.folder)
        return Comparison(scores[0], scores[1], trial.comparisons[0].p_value, report.as_posix())


def _whole_rollouts(folder: Path) -> list[EpisodeInfo]:
    infos = [open_episode(path).info for path in episode_files(folder).values()]
    return [info for info in infos if not info.incomplete]
