"""This module holds the workers' jobs: reading a source, and trying a start. They need no torch."""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from pathlib import Path
from typing import TYPE_CHECKING, Any

import numpy as np

from robotstack.core.loop import Transition, judge, run_episode
from robotstack.core.messages import RobotstackError
from robotstack.core.sentences import told
from robotstack.data.episode import SOURCE_NOTE, Episode
from robotstack.data.formats.raw import MAX_ROWS
from robotstack.data.sightings import SIGHTINGS_NOTE, camera_note
from robotstack.data.writer import EpisodeWriter
from robotstack.datatools.generation.plan import Plan
from robotstack.datatools.generation.player import GaveUp, Noise, Player
from robotstack.datatools.generation.track import Scene, Track
from robotstack.runtime.demonstrations import FrameOptions, describe_episode
from robotstack.runtime.environments import EnvCache, EnvConfig
from robotstack.runtime.pool import Request

if TYPE_CHECKING:
    from robotstack.sim.aloha.robot import AlohaRobot

OPERATOR = "generated"


@dataclass(frozen=True)
class Source:
    name: str
    key: str
    """The hash of its motion, by which training keeps it and its offspring on one side of a split."""
    task: str | None
    plan: Plan


def _aloha(robots: EnvCache, scene: EnvConfig) -> "AlohaRobot":
    robot = robots[scene]  # which loads MuJoCo in the way that this machine needs
    from robotstack.sim.aloha.robot import AlohaRobot

    if not isinstance(robot, AlohaRobot):
        raise RobotstackError(
            f"Generation needs the simulated ALOHA, and {scene.task} has another robot. "
            "Use one of the aloha/ tasks, or a task file."
        )
    return robot


def read_track(episode: Episode, own: EnvConfig, scene: EnvConfig, robots: EnvCache, _: Request) -> Track:
    """Read a source in its `own` task, and check that the new `scene` has its objects."""
    names, robot = Scene(_aloha(robots, scene)).names, _aloha(robots, own)
    source = Scene(robot)
    if not source.names or set(source.names) - set(names):
        raise RobotstackError(
            f"{episode.path} shows {own.task}, whose objects are {', '.join(source.names) or 'none'}, and "
            f"{scene.task} has {', '.join(names) or 'none'}. Give demonstrations of that task."
        )
    return source.track(np.asarray(episode.snapshots), episode.applied_action)


def places(names: Sequence[str], poses: np.ndarray) -> dict[str, list[float]]:
    """Return each object's x and y in metres, and its turn about the vertical in degrees."""
    turns = np.degrees(np.arctan2(poses[:, 1, 0], poses[:, 0, 0]))
    return dict(zip(names, np.column_stack([poses[:, :2, 3], turns]).round(4).tolist(), strict=True))


@dataclass(frozen=True)
class Start:
    """This job tries sources in turn on one start, and renders and writes the first that succeeds."""

    scene: EnvConfig
    seed: int
    sources: Sequence[Source]
    noise: Noise
    folder: Path | None = None
    """With none, nothing is written."""
    frames: FrameOptions | None = None

    def __call__(self, robots: EnvCache, _: Request) -> tuple[dict[str, Any], Path | None]:
        """Return its row of the log, and any finished file."""
        robot = _aloha(robots, self.scene)
        scene, random = Scene(robot), np.random.default_rng([self.seed, 2])
        robot.reset(self.seed)
        row: dict[str, Any] = {"seed": self.seed, "places": places(scene.names, scene.objects())}
        row["attempts"] = attempts = []
        for source in self.sources:
            player = Player(source.plan, scene, self.noise, random)
            asked = told(robot, source.task if robot.observe().task else None)
            try:
                transitions = list(run_episode(asked, player, seed=self.seed, steps=MAX_ROWS))
                failure = _failure(robot, transitions, player.hindrance)
            except GaveUp as error:
                failure = str(error)
            attempts.append({"source": source.name, "failure": failure})
            if not failure:
                return row, self._write(robot, source, transitions, random)
        return row, None

    def _write(
        self, robot: "AlohaRobot", source: Source, transitions: list[Transition], random: np.random.Generator
    ) -> Path | None:
        if not (self.folder and self.frames):
            return None
        # The frames fall on other rows in each episode, so that every moment of the task is seen in some.
        phase = int(random.integers(self.frames.frame_every))
        outcome = judge(robot.spec, [each.step for each in transitions])
        task = transitions[0].observation.task or source.task
        info = describe_episode(self.scene, OPERATOR, self.seed, outcome, task)
        scene, cameras = Scene(robot), self.frames.cameras_at(0)
        sighted: dict[str, list[dict[str, np.ndarray]]] = {camera: [] for camera in cameras}
        with EpisodeWriter(self.folder / f"seed_{self.seed}.hdf5", robot.spec) as writer:
            for row, each in enumerate(transitions):
                if self.frames.cameras_at(row and row + phase):
                    robot.restore(np.asarray(each.observation.snapshot))
                    transitions[row] = replace(each, observation=robot.observe(cameras))
                    for camera in cameras:
                        sighted[camera].append(scene.sighted(camera, source.plan.involved))
                writer.add(transitions[row])
            firsts = transitions[0].observation.images
            notes = {camera: camera_note(firsts[camera], sighted[camera]) for camera in cameras}
            return writer.finish(
                replace(info, notes=info.notes | {SOURCE_NOTE: source.key, SIGHTINGS_NOTE: notes})
            )


def _failure(robot: "AlohaRobot", transitions: list[Transition], hindrance: str | None) -> str | None:
    outcome = judge(robot.spec, [each.step for each in transitions])
    if outcome.unstable:
        return "the physics went unstable"
    if outcome.success and outcome.strict_success is not False:
        return None
    if outcome.success:
        return hindrance or "the success did not last"
    stage = robot.pending_stage()
    return hindrance or (f'it failed at "{stage}"' if stage else "the goal was not met")
