"""This module plays the rounds of `improve`: roll out the best run, correct, retrain, and compare."""

import shlex
from dataclasses import dataclass, replace
from pathlib import Path
from threading import Event
from typing import Annotated, Any, cast

import numpy as np

from robotstack.core.chunks import Execution
from robotstack.core.config import Between, Count, NonNegative, differences, override, read_toml, to_plain
from robotstack.core.features import mismatches
from robotstack.core.files import claim_output
from robotstack.core.messages import RobotstackError, notify, only_progress
from robotstack.core.robot import RobotSpec
from robotstack.core.seeds import EVALUATION_SEED, MAX_SEED, SELECTION_SEED
from robotstack.core.stamps import require_unchanged, scene_stamps
from robotstack.core.takeover import TAKEOVER_LENGTH
from robotstack.data.agreement import require_data_fits
from robotstack.data.dataset import episode_files, open_dataset, open_episode
from robotstack.data.episode import EpisodeInfo
from robotstack.evaluation.comparison import paired_test
from robotstack.evaluation.evaluate import evaluate
from robotstack.evaluation.results import SUMMARY_FILE, read_outcomes, read_summary
from robotstack.evaluation.trial import run_trial
from robotstack.evaluation.trial_plan import Design
from robotstack.policies import runs
from robotstack.reporting.pages import REPORT_FILE
from robotstack.runtime.commands import deploy
from robotstack.runtime.demonstrations import FrameOptions
from robotstack.runtime.environments import EnvConfig
from robotstack.runtime.record import record_corrections
from robotstack.runtime.session import Session
from robotstack.runtime.supervisor import Quit
from robotstack.sim.shifts import UNSHIFTED
from robotstack.training.config import MAX_STEPS, EpisodeChoice, ImitationConfig
from robotstack.training.demonstrations import (
    Demonstrations,
    as_released,
    data_identity,
    data_stamps,
    require_learnable,
)
from robotstack.training.improvement import results
from robotstack.training.improvement.results import BeforeAndAfter, Effort, Improvement, Round, round_folder
from robotstack.training.recipes import find_method, make_config, train
from robotstack.training.source_data import open_source_data, sampling_settings

_UNFINISHED = "The round is unfinished. The same command continues it."
_SIMULATED_EPISODES, _VIDEOS = 50, 2
_MAX_ROLLOUTS = 1000
_KEPT = ("seed", "steps", "operator_share", "lead_in", "robot", "protocol")  # beside what --init-from keeps
_SET_BY_ROUNDS = {
    "data": "Give it with --data",
    "init_from": "Give that run to `improve`",
    "out": "Use --out",
}


@dataclass(frozen=True, kw_only=True)
class ImproveConfig(EpisodeChoice):
    robot: str | None = None
    """A rig file, a simulated task or a plug-in's robot. By default, the run's simulated task."""
    data: tuple[Path, ...] = ()
    """The demonstrations, which each round learns from again. By default, those of the run."""
    rounds: Annotated[int, Between(1, 100)] = 1
    """The number of rounds. A larger number continues a finished improvement."""
    episodes: Annotated[int, Between(1, _MAX_ROLLOUTS)] = 10
    """Rollouts that the operator watches and corrects, in each round."""
    steps: Annotated[int, Between(1, MAX_STEPS)] | None = None
    """Updates in each round's training. By default, as many as the run had."""
    config: Path | None = None
    """A recipe file of further settings for that training, such as lr or operator_share."""
    eval_episodes: Annotated[int, Between(1, _MAX_ROLLOUTS)] | None = None
    """Initial states on which two runs are compared. By default, 50 in simulation and 10 on a real robot."""
    rollout_steps: Count | None = None
    """On a real robot, the length of the comparison's rollouts. A corrected one may be twice as long."""
    seed: Annotated[int, Between(SELECTION_SEED, MAX_SEED - _MAX_ROLLOUTS)] = EVALUATION_SEED
    """The comparison's first seed. Those below 1,000,000,000 are kept for the corrections."""
    horizon: Count | None = None
    """Steps between predictions. By default a whole chunk is played."""
    ensemble: NonNegative | None = None
    """Predict as often as possible, and average the chunks with this decay. ACT uses 0.01."""
    videos: Annotated[int, Between(0, 100)] | None = None
    """Videos in each simulated evaluation's report. By default, 2."""
    workers: Annotated[int, Between(1, 256)] | None = None
    """Processes that simulate. By default, one for each core."""
    device: str = "auto"
    """auto (a GPU where there is one), cpu, cuda or cuda:N."""
    yes: bool = False
    """Let a real robot move though there is no terminal to ask in. It waives no mismatch."""

    @property
    def execution(self) -> Execution:
        return Execution(self.horizon, self.ensemble)


def improve(run: str | Path, out: str | Path | None = None, **settings: Any) -> Improvement:
    """Roll a run out while an operator corrects it, learn from that, and compare the new run with the old.

    On a rig you take over at the leaders, and in simulation the expert does. A second call continues the
    first. It ends with fewer rounds than were asked for if the operator quits, or never has to take over.

    Args:
        run: The trained run. It is never changed.
        out: Receives each round's corrections, run and comparison, and report.html. By default, RUN_improved.
        settings: The fields of `ImproveConfig`.

    Raises:
        Quit: The operator quit before the robot had been checked.
    """
    if isinstance(settings.get("data"), str | Path):
        settings["data"] = [settings["data"]]
    config, source = override(ImproveConfig(), settings, "The settings"), runs.find_checkpoint(run)
    folder = output_folder(source, out)
    method = find_method(source.description.method)
    if not all(isinstance(preset, ImitationConfig) for preset in method.presets.values()):
        raise RobotstackError(
            f"{source.run} is a run of {method.title}, which learns from rewards, not corrections. "
            "Give a run that learned by imitation."
        )
    recipe = read_toml(config.config.expanduser()) if config.config else {}
    for name in (name for name in _SET_BY_ROUNDS if name in recipe):
        raise RobotstackError(
            f"{config.config} sets {name}, as each round does itself. {_SET_BY_ROUNDS[name]}."
        )
    asked = cast(ImitationConfig, make_config(method.name, config=config.config))
    stored = results.read_improvement(folder)
    began_with = stored.identity.get("data") if stored else None
    choice = config.or_those_of(recipe)
    demos = asked.demos if "demos" in recipe else None
    dataset, count = open_source_data(source, config.data, demos, choice, folder, began_with)
    if not (config.data or demos or began_with):
        _require_the_same_episodes(source, dataset, count)
    require_data_fits(
        source.info.signature,
        dataset.signature,
        f"{dataset.path} does not fit {source.run}",
        "Give the demonstrations that it was trained on.",
        ignoring=("task", "gripper_action", "units", "state"),  # no episode's signature has the last
    )
    identity = {
        "policy": source.fingerprint(),
        "data": data_identity(dataset),
        "execution": to_plain(config.execution),
        **{name: getattr(config, name) for name in ("eval_episodes", "rollout_steps", "seed")},
    }
    with claim_output(folder, results.FILE, results.KIND, results.FORMAT_VERSION, {"identity": identity}):
        return _Rounds(source, dataset, folder, config, recipe | {"demos": count}).complete(identity)


def output_folder(source: runs.Checkpoint, out: str | Path | None) -> Path:
    run = source.run.resolve()
    return Path(out).expanduser().resolve() if out else run.with_name(f"{run.name}_improved")


def _require_the_same_episodes(source: runs.Checkpoint, dataset: Demonstrations, count: int | None) -> None:
    learned, folders = runs.training_record(source)["data"], list(dict.fromkeys(dataset.folders))
    if data_identity(dataset) == learned:
        return
    with only_progress():  # an earlier release learned from failures too, which the rounds leave out
        if as_released({folder: open_dataset(folder) for folder in folders}, count, learned):
            return
    raise RobotstackError(
        f"{source.run} learned from {learned['episodes']} episodes, and "
        f"{shlex.join(map(str, folders))} holds {len(dataset)} that are not just those. A gain could "
        "come from the difference. To learn from them all the same, name them with --data."
    )


class _Rounds:
    def __init__(
        self,
        source: runs.Checkpoint,
        dataset: Demonstrations,
        folder: Path,
        config: ImproveConfig,
        recipe: dict[str, Any],
    ) -> None:
        """`recipe` has the settings of the recipe file, and the `demos` that chose the dataset."""
        self._source, self._dataset, self._folder, self._config = source, dataset, folder, config
        self._recipe, self._cameras = recipe, tuple(dataset.cameras)
        self._seen_seeds = {*source.description.info.training_seeds}
        self._seen_seeds |= {each.info.seed for each in dataset if each.info.seed is not None}

    def complete(self, identity: dict[str, Any]) -> Improvement:
        config, folder = self._config, self._folder
        stored = results.read_improvement(folder)
        earlier = stored.stamps if stored and episode_files(self._corrections(1)) else {}
        simulator = stored.robot if stored and stored.simulated else None
        stamps = self._source.stamps() | data_stamps(self._dataset) | scene_stamps(simulator)
        stamps = require_unchanged(folder, earlier, stamps)
        if stored and len(stored.rounds) >= config.rounds:
            self._require_the_same_training(stored)
            notify(f"{folder} is finished. For another round, give --rounds {len(stored.rounds) + 1}.")
            results.write_improvement(folder, stored)
            return stored
        # A mistake in the data or the settings should show now.
        require_learnable(self._dataset)
        self._training(len(stored.rounds) + 1 if stored else 1, stored.best if stored else 0)
        own = self._source.description.info.spec
        if not (robot := config.robot or (own.name if own and own.simulated else None)):
            raise RobotstackError(f"{self._source.run} is of no simulated task. Give --robot its rig file.")
        spec, env = self._checked_robot(robot)
        run = str(self._source.run.resolve())
        state = stored or Improvement(identity, run, spec.name, spec.rate_hz, spec.simulated)
        if state.robot != spec.name:
            raise RobotstackError(f"{folder} began on {state.robot}, not {spec.name}. Choose another --out.")
        state = replace(state, stamps=stamps | scene_stamps(spec.name if spec.simulated else None))
        results.write_improvement(folder, state)
        while (number := len(state.rounds) + 1) <= config.rounds:
            start = self._start(number, state.best)
            if start != number - 1:
                notify(f"Round {number} starts from {self._checkpoint(start).run}, the best run so far.")
            if (finished := self._play(number, start, env or robot)) is None:
                break
            state = replace(state, rounds=(*state.rounds, finished))
            results.write_improvement(folder, state)
            notify(state.describe(finished))
        return state

    def _require_the_same_training(self, finished: Improvement) -> None:
        """Refuse to give a finished round's result for settings that it did not have."""
        number = len(finished.rounds)
        if not (trained := runs.read_run(self._run(number)).get("config")):
            return
        asked = {name: value for name, value in self._recipe.items() if name not in ("demos", "data_weights")}
        asked |= {"steps": self._config.steps} if self._config.steps else {}
        wanted = to_plain(self._training(number, finished.rounds[-1].started_from))
        names = [name for name in asked if name in wanted and name in trained]
        then, now = ({name: each[name] for name in names} for each in (trained, wanted))
        for change in differences(then, now):
            raise RobotstackError(
                f"Round {number} of {self._folder} was trained with other settings: {change}. "
                f"Choose a new output folder, or give --rounds {number + 1} for a round with these."
            )

    def _start(self, number: int, best: int) -> int:
        """A round whose training an earlier release began goes on from the last run, as it did then."""
        origin = runs.read_run(self._run(number)).get("origin", {}).get("fingerprint")
        return number - 1 if origin and origin != self._checkpoint(best).fingerprint() else best

    def _play(self, number: int, start: int, robot: EnvConfig | str) -> Round | None:
        """Play one round from the run of round `start`, in a simulator or on the real robot of this name."""
        before, corrections = self._checkpoint(start), self._corrections(number)
        # Once its training has begun, a round takes no more corrections.
        if not (self._run(number) / runs.RUN_FILE).exists():
            notify(f"Round {number}: rolling out, with an operator who can take over.")
            if not self._correct(before, robot, number):
                notify(_UNFINISHED)
                return None
        effort = Effort.of(open_dataset(corrections))
        if not effort.takeovers:
            notify(
                f"Nobody had to take over in {effort.rollouts} rollouts, so there is nothing to learn. "
                "To look further, give more --episodes."
            )
            return None
        notify(f"Round {number}: learning from {effort.takeovers} corrections.")
        training = self._training(number, start)
        train(training)
        notify(f"Round {number}: comparing the new run with the one that it started from.")
        pair = start, number
        comparison = self._trial(pair, robot) if isinstance(robot, str) else self._evaluate(pair, robot)
        if comparison is None:
            notify(_UNFINISHED)
            return None
        return Round(number, effort, training.steps, comparison, start)

    def _correct(self, before: runs.Checkpoint, robot: EnvConfig | str, number: int) -> bool:
        """Record a round's corrected rollouts. Return False if the operator quits."""
        config, first = self._config, self._dataset.reference
        out = self._corrections(number)
        # Corrections go on from the demonstrations' seeds, so that no run has seen their initial states.
        seen = {*self._seen_seeds, *self._checkpoint(number - 1).info.training_seeds}
        seed = max((seed + 1 for seed in seen if seed < SELECTION_SEED), default=0)
        gaps = np.diff(first.frame_rows)  # they get a frame as often as the demonstrations have one
        options: dict[str, Any] = {
            "frames": FrameOptions(self._cameras, int(np.median(gaps)) if len(gaps) else 1),
            "task": first.info.task,
            "execution": config.execution,
            "device": config.device,
        }
        if isinstance(robot, EnvConfig):
            record_corrections(
                before.folder, robot, out, config.episodes, seed=seed, workers=config.workers, **options
            )
            return True
        quits = Event()
        while (missing := config.episodes - len(saved := _whole_rollouts(out))) > 0:
            deploy(
                before.folder,
                robot,
                episodes=missing,
                steps=config.rollout_steps and TAKEOVER_LENGTH * config.rollout_steps,
                seed=max([seed, *((info.seed or 0) + 1 for info in saved)]),
                out=out,
                report=lambda report: notify(str(report)),
                takeover=True,
                on_quit=quits.set,
                yes=config.yes,
                **options,
            )
            if quits.is_set() or len(_whole_rollouts(out)) == len(saved):
                return False
        return True

    def _evaluate(self, pair: tuple[int, int], env: EnvConfig) -> BeforeAndAfter:
        """Compare in simulation. Each run is evaluated once, for all the comparisons that it is in."""
        config, (start, number) = self._config, pair
        folders = {each: round_folder(self._folder, each) / "eval" for each in pair}
        for each, folder in folders.items():
            if not all((folder / name).exists() for name in (SUMMARY_FILE, REPORT_FILE)):
                evaluate(
                    self._checkpoint(each).folder,
                    folder,
                    episodes=config.eval_episodes or _SIMULATED_EPISODES,
                    robot=env.task,
                    execution=config.execution,
                    seed=config.seed,
                    videos=_VIDEOS if config.videos is None else config.videos,
                    workers=config.workers,
                    device=config.device,
                    skip_seeds=self._seen_seeds,
                )
        before, after = (read_summary(folder).conditions[UNSHIFTED] for folder in folders.values())
        test = paired_test(read_outcomes(folders[number]), read_outcomes(folders[start]), [UNSHIFTED])
        report = f"round_{number}/eval/{REPORT_FILE}"
        return BeforeAndAfter(before, after, test.p_value if test else None, report)

    def _trial(self, rounds: tuple[int, int], robot: str) -> BeforeAndAfter | None:
        """Compare on a real robot. Its scene drifts from day to day, so both runs play in every round."""
        config, number = self._config, rounds[1]
        out = round_folder(self._folder, number) / "trial"
        pair = [str(self._checkpoint(each).folder) for each in rounds]
        placements = config.eval_episodes or Design.placements
        design = Design(placements, seed=config.seed, steps=config.rollout_steps)
        trial = run_trial(
            pair, robot, out, design, execution=config.execution, device=config.device, yes=config.yes
        )
        if trial is None:
            return None
        before, after = (trial.runs[run].get(design.stages[0]) for run in pair)
        report = f"round_{number}/trial/{REPORT_FILE}"
        return BeforeAndAfter(before, after, trial.comparisons[0].p_value, report)

    def _training(self, number: int, start: int) -> ImitationConfig:
        """Start from round `start`'s run, and learn from the demonstrations and all corrections so far."""
        config, before = self._config, self._checkpoint(start)
        folders = list(dict.fromkeys(self._dataset.folders))
        own = runs.training_record(before).get("config", {})
        settings = {
            name: own[name] for name in _KEPT if own.get(name) is not None and name not in self._recipe
        }
        original = runs.training_record(self._source).get("config", {}) | self._recipe
        if weights := sampling_settings(original, self._dataset).get("data_weights"):
            # The rollouts then get half of the draws.
            settings["data_weights"] = [*weights, *[sum(weights) / number] * number]
        elif "data_weights" in self._recipe:
            raise RobotstackError(
                f"{config.config} needs one of its data_weights for each of the {len(folders)} folders of "
                "demonstrations, and none for the corrections. Correct that line."
            )
        settings["demos"] = self._recipe["demos"]
        if begun := runs.read_run(self._run(number)).get("config"):  # an earlier release kept fewer of these
            settings = {name: value for name, value in settings.items() if begun.get(name) is not None}
        settings |= vars(self._dataset.choice.accepted())  # no check may waste the corrections
        settings |= {name: value for name in ("steps", "workers") if (value := getattr(config, name))}
        training = make_config(
            before.description.method,
            config=config.config,
            data=[*folders, *map(self._corrections, range(1, number + 1))],
            init_from=before.folder,
            out=self._run(number),
            device=config.device,
            **settings,
        )
        return cast(ImitationConfig, training)

    def _checked_robot(self, robot: str) -> tuple[RobotSpec, EnvConfig | None]:
        """Open the robot, and move nothing, so that no operator corrects a policy in vain."""
        info = self._source.description.info
        like = replace(info, cameras=info.cameras or self._dataset.cameras)
        with Session(robot, like=like, yes=self._config.yes) as session:
            spec = session.robot.spec
            session.operator()
        if session.quit:
            raise Quit
        info.require_fit(spec)
        # Training passes over the cameras that the policy does not see, and a rig's name beside a task's.
        self._cameras = tuple(
            name for name, size in self._dataset.cameras.items() if spec.cameras.get(name) == size
        )
        twins = self._dataset.spec and self._dataset.spec.simulated != spec.simulated
        overlooked = {"cameras", "image_size", *(("task", "protocol") if twins else ())}
        found = mismatches(self._dataset.signature, spec.signature)
        for mismatch in (each for each in found if each.aspect not in overlooked):
            raise RobotstackError(
                f"Corrections from this robot could not be learned together with {self._dataset.path}: "
                f"{mismatch.reason}. Use the robot that recorded it, or give --data this robot's episodes."
            )
        for name in ("rollout_steps",) if spec.simulated else ("videos", "workers"):
            if getattr(self._config, name) is not None:
                where = "on a real robot" if spec.simulated else "in simulation"
                raise RobotstackError(f"--{name.replace('_', '-')} has an effect only {where}. Leave it out.")
        return spec, session.scene

    def _checkpoint(self, number: int) -> runs.Checkpoint:
        found = runs.find_checkpoint(self._run(number)) if number else self._source
        return replace(found, folder=found.folder.resolve())

    def _run(self, number: int) -> Path:
        return round_folder(self._folder, number) / "run"

    def _corrections(self, number: int) -> Path:
        return round_folder(self._folder, number) / "corrections"


def _whole_rollouts(folder: Path) -> list[EpisodeInfo]:
    infos = [open_episode(path).info for path in episode_files(folder).values()]
    return [info for info in infos if not info.incomplete]
