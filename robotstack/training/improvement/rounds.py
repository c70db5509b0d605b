"""This module plays the rounds of `improve`: roll out, correct, retrain, and compare with the run before."""

import shlex
from collections.abc import Sequence
from dataclasses import dataclass, replace
from pathlib import Path
from threading import Event
from typing import Annotated, Any

import numpy as np

from robotstack.core.chunks import Execution
from robotstack.core.config import Between, Bounded, Count, NonNegative, override, read_toml, to_plain
from robotstack.core.features import mismatches
from robotstack.core.files import claim_output
from robotstack.core.messages import RobotstackError, notify
from robotstack.core.robot import RobotSpec
from robotstack.core.seeds import EVALUATION_SEED, MAX_SEED, SELECTION_SEED
from robotstack.core.takeover import TAKEOVER_LENGTH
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
from robotstack.training.config import MAX_STEPS, ImitationConfig, RunConfig
from robotstack.training.demonstrations import Demonstrations, data_identity, open_demonstrations
from robotstack.training.improvement import results
from robotstack.training.improvement.results import BeforeAndAfter, Effort, Improvement, Round, round_folder
from robotstack.training.pretrained import training_record
from robotstack.training.recipes import find_method, make_config, train

_UNFINISHED = "The round is unfinished. The same command continues it."
_SIMULATED_EPISODES, _VIDEOS = 50, 2
_MAX_ROLLOUTS = 1000


@dataclass(frozen=True, kw_only=True)
class ImproveConfig(Bounded):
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
    dataset = _find_demonstrations(source, config.data)
    for read in source.run, *dataset.folders:
        if folder.is_relative_to(read.resolve()):
            raise RobotstackError(
                f"{folder} is, or lies in, {read}, which is never changed. Choose another --out."
            )
    identity = {
        "policy": source.fingerprint(),
        "data": data_identity(dataset),
        "execution": to_plain(config.execution),
        **{name: getattr(config, name) for name in ("eval_episodes", "rollout_steps", "seed")},
    }
    with claim_output(folder, results.FILE, results.KIND, results.FORMAT_VERSION, {"identity": identity}):
        return _Rounds(source, dataset, folder, config).complete(identity)


def output_folder(source: runs.Checkpoint, out: str | Path | None) -> Path:
    run = source.run.resolve()
    return Path(out).expanduser().resolve() if out else run.with_name(f"{run.name}_improved")


def _find_demonstrations(checkpoint: runs.Checkpoint, given: Sequence[str | Path]) -> Demonstrations:
    """Open the demonstrations that are given, or else the very ones that the run learned from."""
    if given:
        return open_demonstrations([Path(folder).expanduser().resolve() for folder in given], None)
    stored = training_record(checkpoint)
    folders = [Path(folder).expanduser().resolve() for folder in stored.get("config", {}).get("data", ())]
    if not folders or not all(folder.exists() for folder in folders):
        where = f"are no longer in {shlex.join(map(str, folders))}" if folders else "are not on record"
        raise RobotstackError(
            f"The episodes that {checkpoint.run} learned from {where}. Name them with --data."
        )
    dataset = open_demonstrations(folders, None)
    if data_identity(dataset) != stored["data"]:
        raise RobotstackError(
            f"{checkpoint.run} learned from {stored['data']['episodes']} episodes, and "
            f"{shlex.join(map(str, folders))} holds {len(dataset)} that are not just those. A gain could "
            "come from the difference. To learn from them all the same, name them with --data."
        )
    return dataset


class _Rounds:
    def __init__(self, source: runs.Checkpoint, dataset: Demonstrations, folder: Path, config: ImproveConfig):
        self._source, self._dataset, self._folder, self._config = source, dataset, folder, config
        self._seen_seeds = {*source.description.info.training_seeds}
        self._seen_seeds |= {each.info.seed for each in dataset if each.info.seed is not None}

    def complete(self, identity: dict[str, Any]) -> Improvement:
        config, folder = self._config, self._folder
        stored = results.read_improvement(folder)
        if stored and len(stored.rounds) >= config.rounds:
            notify(f"{folder} is finished. For another round, give --rounds {len(stored.rounds) + 1}.")
            results.write_improvement(folder, stored)
            return stored
        self._training(len(stored.rounds) + 1 if stored else 1)  # a mistake in its settings should show now
        own = self._source.description.info.spec
        if not (robot := config.robot or (own.name if own and own.simulated else None)):
            raise RobotstackError(f"{self._source.run} is of no simulated task. Give --robot its rig file.")
        spec, env = self._checked_robot(robot)
        run = str(self._source.run.resolve())
        state = stored or Improvement(identity, run, spec.name, spec.rate_hz, spec.simulated)
        if state.robot != spec.name:
            raise RobotstackError(f"{folder} began on {state.robot}, not {spec.name}. Choose another --out.")
        results.write_improvement(folder, state)
        while len(state.rounds) < config.rounds:
            if (finished := self._play(len(state.rounds) + 1, env or robot)) is None:
                break
            state = replace(state, rounds=(*state.rounds, finished))
            results.write_improvement(folder, state)
            notify(state.describe(finished))
        return state

    def _play(self, number: int, robot: EnvConfig | str) -> Round | None:
        """Play one round, in a simulator or on the real robot of this name."""
        before, corrections = self._checkpoint(number - 1), self._corrections(number)
        # Once its training has begun, a round takes no more corrections.
        if not (self._run(number) / runs.RUN_FILE).exists():
            notify(f"Round {number}: rolling out, with an operator who can take over.")
            if not self._correct(before, robot, corrections):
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
        training = self._training(number)
        train(training)
        notify(f"Round {number}: comparing the new run with the one before.")
        comparison = self._trial(number, robot) if isinstance(robot, str) else self._evaluate(number, robot)
        if comparison is None:
            notify(_UNFINISHED)
            return None
        return Round(number, effort, training.steps, comparison)

    def _correct(self, before: runs.Checkpoint, robot: EnvConfig | str, out: Path) -> bool:
        """Record a round's corrected rollouts. Return False if the operator quits."""
        config, first = self._config, self._dataset[0]
        # Corrections go on from the demonstrations' seeds, so that no run has seen their initial states.
        seen = {*self._seen_seeds, *before.description.info.training_seeds}
        seed = max((seed + 1 for seed in seen if seed < SELECTION_SEED), default=0)
        gaps = np.diff(first.frame_rows)  # they get a frame as often as the demonstrations have one
        options: dict[str, Any] = {
            "frames": FrameOptions(tuple(self._dataset.cameras), int(np.median(gaps)) if len(gaps) else 1),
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

    def _evaluate(self, number: int, env: EnvConfig) -> BeforeAndAfter:
        """Compare in simulation. Each run is evaluated once, for the comparisons on both sides of it."""
        config = self._config
        folders = {each: round_folder(self._folder, each) / "eval" for each in (number - 1, number)}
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
        test = paired_test(read_outcomes(folders[number]), read_outcomes(folders[number - 1]), [UNSHIFTED])
        report = f"round_{number}/eval/{REPORT_FILE}"
        return BeforeAndAfter(before, after, test.p_value if test else None, report)

    def _trial(self, number: int, robot: str) -> BeforeAndAfter | None:
        """Compare on a real robot. Its scene drifts from day to day, so both runs play in every round."""
        config, out = self._config, round_folder(self._folder, number) / "trial"
        pair = [str(self._checkpoint(each).folder) for each in (number - 1, number)]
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

    def _training(self, number: int) -> RunConfig:
        """Start from the run before, and learn from the demonstrations and all the corrections so far."""
        config, before = self._config, self._checkpoint(number - 1)
        settings: dict[str, Any] = {
            "data": [*dict.fromkeys(self._dataset.folders), *map(self._corrections, range(1, number + 1))],
            "init_from": before.folder,
            "out": self._run(number),
            "device": config.device,
        }
        own = training_record(before).get("config", {})
        in_recipe = read_toml(config.config.expanduser()) if config.config else {}
        settings |= {name: own[name] for name in ("seed", "steps") if name in own and name not in in_recipe}
        settings |= {name: value for name in ("steps", "workers") if (value := getattr(config, name))}
        return make_config(before.description.method, config=config.config, **settings)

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
        if found := mismatches(self._dataset.signature, spec.signature):
            raise RobotstackError(
                f"Corrections from this robot could not be learned together with {self._dataset.path}: "
                f"{found[0].reason}. Use the robot that recorded it, or give --data a copy that "
                "`robotstack data convert` has made to match."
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
