"""This module plays the rounds of `improve`: find where the best run fails, teach it, and compare."""

import shlex
from collections.abc import Collection, Sequence
from dataclasses import dataclass, replace
from pathlib import Path
from threading import Event
from typing import Annotated, Any, Literal, cast

import numpy as np

from robotstack.core.chunks import Execution
from robotstack.core.config import (
    Between,
    Count,
    NonNegative,
    differences,
    merged,
    override,
    read_toml,
    to_plain,
    with_defaults,
)
from robotstack.core.features import mismatches
from robotstack.core.files import claim_output, visible_entries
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
from robotstack.evaluation.trial_folder import FinishedTrial
from robotstack.evaluation.trial_plan import Design
from robotstack.evaluation.trial_report import TrialSummary
from robotstack.policies import runs
from robotstack.policies.info import PolicyInfo
from robotstack.reporting.pages import REPORT_FILE
from robotstack.runtime.commands import deploy
from robotstack.runtime.demonstrations import FrameOptions
from robotstack.runtime.environments import EnvConfig
from robotstack.runtime.policy_runner import EXPERT
from robotstack.runtime.record import record_corrections, record_starts
from robotstack.runtime.rerendering import render_due
from robotstack.runtime.session import MOUSE, UNTIDY, Session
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
from robotstack.training.improvement import requests, results
from robotstack.training.improvement.results import BeforeAndAfter, Effort, Improvement, Round, round_folder
from robotstack.training.recipes import find_method, make_config, train
from robotstack.training.source_data import open_source_data, sampling_settings

_UNFINISHED = "The round is unfinished. The same command continues it."
_SIMULATED_EPISODES, _VIDEOS = 50, 2
_MAX_ROLLOUTS = 1000
_SEARCHED = 6  # simulated rollouts for each demonstration, so that there are failures to choose among
DEMONSTRATIONS, CORRECTIONS = "demonstrations", "corrections"
_EPISODES = {DEMONSTRATIONS: 5, CORRECTIONS: 10}  # the first few demonstrations fill the widest gaps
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
    teach: Literal["demonstrations", "corrections"] | None = None
    """The operator demonstrates from the starts at which the run failed, or takes over in its rollouts,
    which gains less. By default as in the round before, and at first with demonstrations."""
    operator: str | None = None
    """Who demonstrates in simulation: mouse, or a rig file for its leader arms. By default the task's expert
    or, if it has none, the mouse."""
    episodes: Annotated[int, Between(1, _MAX_ROLLOUTS)] | None = None
    """The most demonstrations in a round, by default 5, or the rollouts to correct, by default 10."""
    trial: Path | None = None
    """On a real robot, a finished trial of the run. Its failures spare the first round a search for some."""
    steps: Annotated[int, Between(1, MAX_STEPS)] | None = None
    """Updates in each round's training. By default, as many as the run had."""
    config: Path | None = None
    """A recipe file of further settings for that training, such as lr or operator_share."""
    eval_episodes: Annotated[int, Between(1, _MAX_ROLLOUTS)] | None = None
    """Initial states on which two runs are compared. By default, 50 in simulation and 10 on a real robot."""
    rollout_steps: Count | None = None
    """On a real robot, the length of a rollout. A demonstration or a corrected one may be twice as long."""
    seed: Annotated[int, Between(SELECTION_SEED, MAX_SEED - _MAX_ROLLOUTS)] = EVALUATION_SEED
    """The comparison's first seed. Those below 1,000,000,000 are kept for teaching."""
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

    def __post_init__(self) -> None:
        super().__post_init__()
        if self.operator not in (None, MOUSE) and not Path(str(self.operator)).expanduser().is_file():
            raise RobotstackError(f"--operator is {self.operator}. Give mouse, or a rig file.")

    @property
    def execution(self) -> Execution:
        return Execution(self.horizon, self.ensemble)


def improve(run: str | Path, out: str | Path | None = None, **settings: Any) -> Improvement:
    """Find where a run fails, have an operator teach it there, and compare the new run with the old.

    On a rig you are the operator, at the leaders, and in simulation the expert is, if there is one. A second
    call continues the first. It ends with fewer rounds than were asked for if the operator quits, or the run
    never fails.

    Args:
        run: The trained run. It is never changed.
        out: Receives each round's episodes, run and comparison, report.html, and the link `best` to the best
            run. By default, RUN_improved.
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
            f"{source.run} is a run of {method.title}, which learns from rewards. "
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
        earlier = stored.stamps if stored and round_folder(folder, 1).exists() else {}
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
        number = len(stored.rounds) + 1 if stored else 1
        self._training(number, stored.best if stored else 0)
        own = self._source.description.info.spec
        if not (robot := config.robot or (own.name if own and own.simulated else None)):
            raise RobotstackError(f"{self._source.run} is of no simulated task. Give --robot its rig file.")
        spec, env = self._checked_robot(robot, {self._kind(number), self._kind(config.rounds)})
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
        teach = self._demonstrated if self._kind(number) == DEMONSTRATIONS else self._corrected
        if (effort := teach(number, start, robot)) is None:
            return None
        notify(f"Round {number}: learning from the {self._kind(number)}.")
        training = self._training(number, start)
        train(training)
        notify(f"Round {number}: comparing the new run with the one that it started from.")
        pair = start, number
        comparison = self._trial(pair, robot) if isinstance(robot, str) else self._evaluate(pair, robot)
        if comparison is None:
            notify(_UNFINISHED)
            return None
        demonstrations = len(episode_files(self._episodes(number))) if not effort.takeovers else 0
        return Round(number, effort, training.steps, comparison, start, demonstrations)

    def _kind(self, number: int) -> str:
        """Return how a round teaches, which is also the name of its folder of episodes."""
        folder = round_folder(self._folder, number)
        if begun := [kind for kind in (DEMONSTRATIONS, CORRECTIONS) if visible_entries(folder / kind)]:
            return begun[0]
        return self._config.teach or (self._kind(number - 1) if number > 1 else DEMONSTRATIONS)

    def _takes_episodes(self, number: int) -> bool:
        """Once its training has begun, a round takes no more."""
        return not (self._run(number) / runs.RUN_FILE).exists()

    def _first_seed(self, number: int) -> int:
        """Teaching goes on from the demonstrations' seeds, so that no run has seen its initial states."""
        seen = {*self._seen_seeds, *self._checkpoint(number - 1).info.training_seeds}
        asked = (requests.read_requests(self._episodes(each)) for each in range(1, number))
        unseen = [seed + 1 for seed in seen] + [each.next_seed for each in asked if each]
        return max((seed for seed in unseen if seed <= SELECTION_SEED), default=0)

    def _recording(self) -> dict[str, Any]:
        """New episodes get frames as often as the demonstrations have, and their task if they share one."""
        gaps = np.diff(self._dataset.reference.frame_rows)
        tasks = {each.info.task for each in self._dataset} - {None}
        frames = FrameOptions(self._cameras, int(np.median(gaps)) if len(gaps) else 1)
        return {"frames": frames, "task": tasks.pop() if len(tasks) == 1 else None}

    def _demonstrated(self, number: int, start: int, robot: EnvConfig | str) -> Effort | None:
        """Record demonstrations where the run fails. Return None if there is nothing to learn from."""
        config, out = self._config, self._episodes(number)
        if not (asked := requests.read_requests(out) or self._search(number, start, robot)):
            notify(_UNFINISHED)
            return None
        if not asked.rollouts:
            raise RobotstackError(
                f"No rollout of round {number} could be scored, so its failures are not known. Remove the "
                "cause that the warnings name, and choose another --out."
            )
        if not asked.starts:
            more = "--eval-episodes, with another --out" if isinstance(robot, str) else "--episodes"
            notify(
                f"None of {asked.rollouts} rollouts failed, so there is nothing to teach. "
                f"To look further, give more {more}."
            )
            return None
        requests.write_requests(out, asked)
        render_due(out, config.workers)  # those of a call that was stopped
        if self._takes_episodes(number) and (missing := asked.missing(out)):
            notify(f"Round {number}: demonstrating from {len(missing)} of the starts at which it failed.")
            person = self._person(robot) if isinstance(robot, EnvConfig) else None
            if isinstance(robot, EnvConfig) and not person:
                operator = UNTIDY if self._dataset.reference.info.operator == UNTIDY else EXPERT
                seeds = [each.seed for each in missing]
                record_starts(
                    robot, out, seeds, operator=operator, workers=config.workers, **self._recording()
                )
            else:
                name = robot.task if isinstance(robot, EnvConfig) else robot
                with Session(name, like=self._like, yes=config.yes) as session:
                    steps = config.rollout_steps and TAKEOVER_LENGTH * config.rollout_steps
                    requests.demonstrate(session, asked, out, person, steps=steps, **self._recording())
                render_due(out, config.workers)
                if session.quit:
                    notify(_UNFINISHED)
                    return None
        episodes = [open_episode(path) for path in episode_files(out).values()]
        if all(each.flaw for each in episodes):
            notify(f"No demonstration from those starts succeeded. {_UNFINISHED}")
            return None
        return Effort.of_demonstrations(asked, episodes)

    def _person(self, scene: EnvConfig | None) -> str | None:
        """Return who demonstrates by hand in this simulator, if anybody does."""
        return (self._config.operator or (None if scene.has_expert else MOUSE)) if scene else None

    def _search(self, number: int, start: int, robot: EnvConfig | str) -> requests.Requests | None:
        """Find failures on other starts than the comparison's. Return None if the operator quits."""
        config, before, seed = self._config, self._checkpoint(start), self._first_seed(number)
        out = round_folder(self._folder, number) / "search"
        wanted = config.episodes or _EPISODES[DEMONSTRATIONS]
        if isinstance(robot, EnvConfig):
            notify(f"Round {number}: looking for starts from which the run fails.")
            count = max(_SEARCHED * wanted, len(read_outcomes(out)))
            self._evaluation(start, robot, out, episodes=count, seed=seed, videos=0)
            return requests.from_evaluation(out, wanted)
        # An operator's time is dear, so a trial that has been played already is the search.
        earlier = round_folder(self._folder, number - 1) / "trial" if number > 1 else config.trial
        if not (earlier or self._run_trial([start], robot, out, seed)):
            return None
        trial = FinishedTrial(earlier.expanduser() if earlier else out)
        return requests.from_trial(trial, before, wanted, own=not earlier)

    def _corrected(self, number: int, start: int, robot: EnvConfig | str) -> Effort | None:
        """Record rollouts in which the operator takes over. Return None if there is nothing to learn from."""
        if self._takes_episodes(number):
            notify(f"Round {number}: rolling out, with an operator who can take over.")
            if not self._correct(self._checkpoint(start), robot, number):
                notify(_UNFINISHED)
                return None
        if not (effort := Effort.of(open_dataset(self._episodes(number)))).takeovers:
            notify(
                f"Nobody had to take over in {effort.rollouts} rollouts, so there is nothing to learn. "
                "To look further, give more --episodes."
            )
            return None
        return effort

    def _correct(self, before: runs.Checkpoint, robot: EnvConfig | str, number: int) -> bool:
        """Return False if the operator quits."""
        config, out, seed = self._config, self._episodes(number), self._first_seed(number)
        options: dict[str, Any] = self._recording() | {"execution": config.execution, "device": config.device}
        episodes = config.episodes or _EPISODES[CORRECTIONS]
        if isinstance(robot, EnvConfig):
            record_corrections(
                before.folder, robot, out, episodes, seed=seed, workers=config.workers, **options
            )
            return True
        quits = Event()
        while (missing := episodes - len(saved := _whole_rollouts(out))) > 0:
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
                episodes, videos = config.eval_episodes or _SIMULATED_EPISODES, config.videos
                videos = _VIDEOS if videos is None else videos
                self._evaluation(each, env, folder, episodes=episodes, seed=config.seed, videos=videos)
        before, after = (read_summary(folder).conditions[UNSHIFTED] for folder in folders.values())
        test = paired_test(read_outcomes(folders[number]), read_outcomes(folders[start]), [UNSHIFTED])
        report = f"round_{number}/eval/{REPORT_FILE}"
        return BeforeAndAfter(before, after, test.p_value if test else None, report)

    def _evaluation(self, number: int, env: EnvConfig, out: Path, **options: Any) -> None:
        config = self._config
        options |= {"execution": config.execution, "workers": config.workers, "device": config.device}
        evaluate(self._checkpoint(number).folder, out, robot=env.task, skip_seeds=self._seen_seeds, **options)

    def _run_trial(self, rounds: Sequence[int], robot: str, out: Path, seed: int) -> TrialSummary | None:
        config, names = self._config, [str(self._checkpoint(each).folder) for each in rounds]
        design = Design(config.eval_episodes or Design.placements, seed=seed, steps=config.rollout_steps)
        if len(tasks := self._source.info.tasks) > 1:
            design = replace(design, tasks=tuple(task.sentence for task in tasks))
        if config.trial:  # so that its placements reach as far
            design = replace(design, spread=FinishedTrial(config.trial.expanduser()).design.spread)
        return run_trial(
            names, robot, out, design, execution=config.execution, device=config.device, yes=config.yes
        )

    def _trial(self, rounds: tuple[int, int], robot: str) -> BeforeAndAfter | None:
        """Compare on a real robot. Its scene drifts from day to day, so both runs play in every round."""
        number = rounds[1]
        asked = (requests.read_requests(self._episodes(each)) for each in range(1, number + 1))
        # No run is compared on a placement that has been demonstrated.
        seed = max([self._config.seed, *(each.next_seed for each in asked if each)])
        trial = self._run_trial(rounds, robot, round_folder(self._folder, number) / "trial", seed)
        if trial is None:
            return None
        before, after = (own.get(Design.stages[0]) for own in trial.runs.values())
        report = f"round_{number}/trial/{REPORT_FILE}"
        return BeforeAndAfter(before, after, trial.comparisons[0].p_value, report)

    def _training(self, number: int, start: int) -> ImitationConfig:
        """Learn from the demonstrations and all that the rounds have added, as round `start`'s run did."""
        config, before = self._config, self._checkpoint(start)
        folders = list(dict.fromkeys(self._dataset.folders))
        own = runs.training_record(before).get("config", {})
        settings = {
            name: own[name] for name in _KEPT if own.get(name) is not None and name not in self._recipe
        }
        original = runs.training_record(self._source).get("config", {}) | self._recipe
        if weights := sampling_settings(original, self._dataset).get("data_weights"):
            # The rounds' episodes then get half of the draws.
            settings["data_weights"] = [*weights, *[sum(weights) / number] * number]
        elif "data_weights" in self._recipe:
            raise RobotstackError(
                f"{config.config} needs one of its data_weights for each of the {len(folders)} folders of "
                "demonstrations, and none for what the rounds add. Correct that line."
            )
        settings["demos"] = self._recipe["demos"]
        if begun := runs.read_run(self._run(number)).get("config"):  # an earlier release kept fewer of these
            settings = {name: value for name, value in settings.items() if begun.get(name) is not None}
        settings |= vars(self._dataset.choice.accepted())  # no check may waste the operator's work
        settings |= {name: value for name in ("steps", "workers") if (value := getattr(config, name))}
        settings |= {"data": [*folders, *map(self._episodes, range(1, number + 1))], "out": self._run(number)}
        settings |= {"device": config.device}
        method, demonstrated = before.description.method, self._kind(number) == DEMONSTRATIONS
        if demonstrated and "validation" not in self._recipe:
            settings["validation"] = 0.0  # each was asked for to fill a gap, and rollouts judge the run
        # What a run derives from its data, such as which objects it tracks, is fixed at its first step. So
        # it is trained afresh, unless it owes something to another run or to a file that may be gone.
        owes = before.description.derivation or own.get("init_from") or own.get("weights")
        if demonstrated and own and not owes:
            kind = type(make_config(method))
            stored = with_defaults(kind, own) | {"demos": None, "data_weights": None}
            like = {name: value for name, value in stored.items() if name not in kind.RESUMABLE}
            recipe = {name: value for name, value in self._recipe.items() if name not in ("method", "preset")}
            settings = merged(like, recipe) | settings
        else:
            settings["init_from"] = before.folder
        return cast(ImitationConfig, make_config(method, config=config.config, **settings))

    @property
    def _like(self) -> PolicyInfo:
        info = self._source.info
        return replace(info, cameras=info.cameras or self._dataset.cameras)

    def _checked_robot(self, robot: str, kinds: Collection[str]) -> tuple[RobotSpec, EnvConfig | None]:
        """Open the robot, and move nothing, so that no operator teaches in vain."""
        if self._config.trial:
            FinishedTrial(self._config.trial.expanduser()).position(self._source)
        with Session(robot, like=self._like, yes=self._config.yes) as session:
            spec = session.robot.spec
            if CORRECTIONS in kinds:
                session.operator()
            if DEMONSTRATIONS in kinds and not self._person(session.scene):
                session.controller(EXPERT if spec.simulated else session.default_operator())
        if session.quit:
            raise Quit
        self._source.info.require_fit(spec)
        # Training passes over the cameras that the policy does not see, and a rig's name beside a task's.
        self._cameras = tuple(
            name for name, size in self._dataset.cameras.items() if spec.cameras.get(name) == size
        )
        twins = self._dataset.spec and self._dataset.spec.simulated != spec.simulated
        overlooked = {"cameras", "image_size", *(("task", "protocol") if twins else ())}
        found = mismatches(self._dataset.signature, spec.signature)
        for mismatch in (each for each in found if each.aspect not in overlooked):
            raise RobotstackError(
                f"Episodes from this robot could not be learned together with {self._dataset.path}: "
                f"{mismatch.reason}. Use the robot that recorded it, or give --data this robot's episodes."
            )
        for name in ("rollout_steps", "trial") if spec.simulated else ("videos", "workers", "operator"):
            if getattr(self._config, name) is not None:
                where = "on a real robot" if spec.simulated else "in simulation"
                raise RobotstackError(f"--{name.replace('_', '-')} has an effect only {where}. Leave it out.")
        for name in ("trial", "operator") if DEMONSTRATIONS not in kinds else ():
            if getattr(self._config, name):
                raise RobotstackError(
                    f"--{name} has an effect only with --teach demonstrations. Leave it out."
                )
        return spec, session.scene

    def _checkpoint(self, number: int) -> runs.Checkpoint:
        found = runs.find_checkpoint(self._run(number)) if number else self._source
        return replace(found, folder=found.folder.resolve())

    def _run(self, number: int) -> Path:
        return round_folder(self._folder, number) / "run"

    def _episodes(self, number: int) -> Path:
        return round_folder(self._folder, number) / self._kind(number)


def _whole_rollouts(folder: Path) -> list[EpisodeInfo]:
    infos = [open_episode(path).info for path in episode_files(folder).values()]
    return [info for info in infos if not info.incomplete]
