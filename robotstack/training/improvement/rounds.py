"""The round: roll out, correct, retrain, and compare with the run before."""

from dataclasses import replace
from pathlib import Path
from typing import Any

from robotstack.core.config import override, read_toml, to_plain
from robotstack.core.errors import RobotstackError
from robotstack.core.files import claim_output
from robotstack.core.progress import notify
from robotstack.core.robot import RobotSpec
from robotstack.core.seeds import SELECTION_SEED
from robotstack.data.dataset import open_dataset
from robotstack.policies import runs
from robotstack.runtime.environments import EnvConfig
from robotstack.runtime.session import Session
from robotstack.runtime.supervisor import Quit
from robotstack.training.config import RunConfig
from robotstack.training.demonstrations import Demonstrations, data_identity
from robotstack.training.improvement import inputs, results
from robotstack.training.improvement.config import ImproveConfig
from robotstack.training.improvement.results import Effort, Improvement, Round, round_folder
from robotstack.training.improvement.venues import InSimulation, OnRobot
from robotstack.training.pretrained import trained_run
from robotstack.training.recipes import make_config, train

_UNFINISHED = "The round is unfinished. The same command continues it."


def improve(run: str | Path, out: str | Path | None = None, **settings: Any) -> Improvement:
    """Play the rounds that `out` lacks. `run` is only read, and `settings` are `ImproveConfig`'s fields.

    It returns with fewer rounds than were asked for if the operator quits, or never has to take over.
    If they quit before the robot has been checked, it raises `Quit`.
    """
    if isinstance(settings.get("data"), str | Path):
        settings["data"] = [settings["data"]]
    config, source = override(ImproveConfig(), settings, "The settings"), runs.find_checkpoint(run)
    folder = output_folder(source, out)
    inputs.require_imitation(source)
    dataset = inputs.find_demonstrations(source, config.data)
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
    with claim_output(
        folder, results.IMPROVEMENT_FILE, results.KIND, results.FORMAT_VERSION, {"identity": identity}
    ):
        return _Rounds(source, dataset, folder, config).complete(identity)


def output_folder(source: runs.Checkpoint, out: str | Path | None) -> Path:
    run = source.run.resolve()
    return Path(out).expanduser().resolve() if out else run.with_name(f"{run.name}_improved")


class _Rounds:
    def __init__(self, source: runs.Checkpoint, dataset: Demonstrations, folder: Path, config: ImproveConfig):
        self._source, self._dataset, self._folder, self._config = source, dataset, folder, config
        self._seen_seeds = {*source.description.info.training_seeds}
        self._seen_seeds |= {each.info.seed for each in dataset if each.info.seed is not None}

    def complete(self, identity: dict[str, Any]) -> Improvement:
        config, folder = self._config, self._folder
        stored = results.read_improvement(folder) if (folder / results.IMPROVEMENT_FILE).exists() else None
        if stored and len(stored.rounds) >= config.rounds:
            notify(f"{folder} is finished. For another round, give --rounds {len(stored.rounds) + 1}.")
            results.write_improvement(folder, stored)
            return stored
        self._training(len(stored.rounds) + 1 if stored else 1)  # a mistake in its settings should show now
        robot = config.robot or self._own_task()
        spec, scene = self._checked_robot(robot)
        state = stored or Improvement(
            identity, str(self._source.run.resolve()), spec.name, spec.rate_hz, spec.simulated
        )
        if state.robot != spec.name:
            raise RobotstackError(
                f"{folder} was begun on {state.robot}, not {spec.name}. Choose another --out."
            )
        results.write_improvement(folder, state)
        parts = config, self._dataset, folder
        venue = InSimulation(scene, *parts, self._seen_seeds) if scene else OnRobot(robot, *parts)
        while len(state.rounds) < config.rounds and (finished := self._play(len(state.rounds) + 1, venue)):
            state = replace(state, rounds=(*state.rounds, finished))
            results.write_improvement(folder, state)
            notify(state.describe(finished))
        return state

    def _play(self, number: int, venue: InSimulation | OnRobot) -> Round | None:
        before, corrections = self._checkpoint(number - 1), self._corrections(number)
        # Once its training has begun, a round takes no more corrections.
        if not (self._run(number) / runs.RUN_FILE).exists():
            notify(f"Round {number}: rolling out, with an operator who can take over.")
            if not venue.correct(before.folder, corrections, self._unused_seed(before)):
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
        comparison = venue.compare(before.folder, self._checkpoint(number).folder, number)
        if comparison is None:
            notify(_UNFINISHED)
            return None
        return Round(number, effort, training.steps, comparison)

    def _training(self, number: int) -> RunConfig:
        """From the run before, on the demonstrations and every round's corrections so far."""
        config, before = self._config, self._checkpoint(number - 1)
        settings: dict[str, Any] = {
            "data": [*dict.fromkeys(self._dataset.folders), *map(self._corrections, range(1, number + 1))],
            "init_from": before.folder,
            "out": self._run(number),
            "device": config.device,
        }
        own = runs.read_run(trained_run(before)).get("config", {})
        in_recipe = read_toml(config.config.expanduser()) if config.config else {}
        settings |= {name: own[name] for name in ("seed", "steps") if name in own and name not in in_recipe}
        settings |= {name: value for name in ("steps", "workers") if (value := getattr(config, name))}
        return make_config(before.description.method, config=config.config, **settings)

    def _own_task(self) -> str:
        spec = self._source.description.info.spec
        if not (spec and spec.simulated):
            raise RobotstackError(
                f"{self._source.run} is of no simulated task. Give its rig file with --robot."
            )
        return spec.name

    def _checked_robot(self, robot: str) -> tuple[RobotSpec, EnvConfig | None]:
        """Opens it, and moves nothing. A real robot has no scene."""
        info, sizes = self._source.description.info, self._dataset.cameras
        with Session(
            robot, like=replace(info, cameras=info.cameras or sizes), yes=self._config.yes
        ) as session:
            spec = session.robot.spec
            session.operator()
        if session.quit:
            raise Quit
        info.require_fit(spec)
        inputs.require_same_kind(self._dataset, spec)
        for name in ("rollout_steps",) if spec.simulated else ("videos", "workers"):
            if getattr(self._config, name) is not None:
                where = "on a real robot" if spec.simulated else "in simulation"
                raise RobotstackError(f"--{name.replace('_', '-')} has an effect only {where}. Leave it out.")
        return spec, session.scene

    def _unused_seed(self, before: runs.Checkpoint) -> int:
        """Corrections go on from the demonstrations' seeds, so each is of a start that no run has seen."""
        seen = {*self._seen_seeds, *before.description.info.training_seeds}
        return max((seed + 1 for seed in seen if seed < SELECTION_SEED), default=0)

    def _checkpoint(self, number: int) -> runs.Checkpoint:
        found = runs.find_checkpoint(self._run(number)) if number else self._source
        return replace(found, folder=found.folder.resolve())

    def _run(self, number: int) -> Path:
        return round_folder(self._folder, number) / "run"

    def _corrections(self, number: int) -> Path:
        return round_folder(self._folder, number) / "corrections"
