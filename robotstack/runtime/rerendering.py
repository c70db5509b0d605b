"""This module renders a simulated episode from its states. Workers load it, so it needs no torch."""

from collections.abc import Sequence
from contextlib import ExitStack, closing
from dataclasses import dataclass, field, replace
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np

from robotstack.core.config import from_plain
from robotstack.core.files import exclusive_folder, publish, versions
from robotstack.core.messages import RobotstackError, progress, require_extra
from robotstack.core.robot import Observation
from robotstack.data.array_episode import ArrayEpisode, FrameReader
from robotstack.data.dataset import episode_files, open_episode
from robotstack.data.episode import JPEG_NOTE, SCENE_CAMERAS_NOTE, Episode, EpisodeInfo, spec_of, task_text
from robotstack.data.formats.presets import MODEL_NOTE
from robotstack.data.formats.raw import damage_reported
from robotstack.data.writer import EpisodeWriter
from robotstack.runtime.demonstrations import FrameOptions
from robotstack.runtime.environments import EnvCache, EnvConfig
from robotstack.runtime.pool import Pool, Request
from robotstack.sim.catalogue import find_task
from robotstack.sim.opengl import load_mujoco
from robotstack.sim.options import SimOptions

FRAMES_DUE_NOTE = "frames_due"
"""The note of an episode that was saved without frames, which gives the `FrameOptions` of those to come."""


@dataclass(frozen=True)
class RenderConfig:
    """These settings say how to render. None keeps what the episode has."""

    cameras: tuple[str, ...] | None = None
    frame_every: int | None = None
    options: dict[str, Any] = field(default_factory=dict)
    """The fields of `SimOptions` that are to change."""

    def rows(self, episode: Episode) -> np.ndarray:
        return np.arange(0, len(episode), self.frame_every) if self.frame_every else episode.frame_rows


def has_states(episode: Episode) -> bool:
    """Tell whether frames can be rendered for it."""
    return _is_robomimic(episode) or not (episode.snapshots is None or episode.info.scene is None)


def _is_robomimic(episode: Episode) -> bool:
    return bool(episode.info.notes.get(MODEL_NOTE)) and episode.state is not None


def rerendered(episode: Episode, config: RenderConfig, robots: EnvCache, stack: ExitStack) -> ArrayEpisode:
    """Return the same rows, with frames that are rendered as they are read."""
    if not has_states(episode):
        raise RobotstackError(
            f"{episode.path} holds no simulator's states, so frames cannot be rendered for it. "
            "Only robotstack's simulated episodes and robomimic's have them."
        )
    if _is_robomimic(episode):
        return _robomimic(episode, config, stack)
    spec, snapshots = episode.info.spec, np.asarray(episode.snapshots)
    assert spec and episode.info.scene is not None
    cameras, info = _scene_cameras(episode, config, spec.default_cameras)
    env_config = EnvConfig.of(spec.name, **episode.info.scene | config.options)
    sizes = {
        robots[env_config].spec.cameras.get(own): episode.image_sizes.get(name)
        for name, own in cameras.items()
    }
    if "image_size" not in config.options and (
        size := next((s for o, s in sizes.items() if s and s != o), None)
    ):
        env_config = env_config.replace(image_size=size)  # it has been resized since it was recorded
    robot = robots[env_config]
    robot.reset(episode.info.seed or 0)  # some shifts draw from the seed, which a snapshot does not hold
    robot.spec.check_cameras(cameras.values())

    def see(snapshot: np.ndarray, names: Sequence[str]) -> Observation:
        robot.restore(snapshot)
        return robot.observe(names)

    def last() -> Observation | None:
        if (final := episode.final) is None or final.snapshot is None:
            return None
        seen = see(final.snapshot, list(cameras.values()))
        images = {name: seen.images[own] for name, own in cameras.items()}
        times = {name: seen.image_times[own] for name, own in cameras.items() if own in seen.image_times}
        return replace(final, images=images, image_times=times)

    def read(camera: str, row: int) -> np.ndarray:
        return see(snapshots[row], [camera]).images[camera]

    today = versions("mujoco", find_task(spec.name).package)
    # Its rate and names are its own, which `data convert` may have changed.
    spec = replace(spec, cameras=robot.spec.cameras, quality=robot.spec.quality)
    info = replace(info, spec=spec, scene=env_config.stored_options(), versions=today)
    views = {name: FrameReader(spec.cameras[own], partial(read, own)) for name, own in cameras.items()}
    return ArrayEpisode(episode.path, info, episode.all_columns(), views, config.rows(episode), last)


def _robomimic(episode: Episode, config: RenderConfig, stack: ExitStack) -> ArrayEpisode:
    require_extra("robosuite", "sim")
    load_mujoco()
    from robotstack.sim.robosuite.stored_scene import DEFAULT_CAMERA, StoredScene

    notes, states = episode.info.notes, np.asarray(episode.state)
    own = {"image_size": next(iter(episode.image_sizes.values()), None)}
    options = from_plain(SimOptions, own | config.options, episode.path)
    with damage_reported(episode.path):
        scene = stack.enter_context(closing(StoredScene(notes[MODEL_NOTE], task_text(episode), options)))

    def read(camera: str, row: int) -> np.ndarray:
        return scene.render(states[row], camera)

    cameras, info = _scene_cameras(episode, config, [DEFAULT_CAMERA])
    views = {name: FrameReader(scene.size, partial(read, own)) for name, own in cameras.items()}
    return ArrayEpisode(episode.path, info, episode.all_columns(), views, config.rows(episode))


def _scene_cameras(
    episode: Episode, config: RenderConfig, usual: Sequence[str]
) -> tuple[dict[str, str], EpisodeInfo]:
    """Return the scene's name for each camera to render, and the info without its note on the old frames."""
    notes = {name: note for name, note in episode.info.notes.items() if name != JPEG_NOTE}
    renamed = notes.get(SCENE_CAMERAS_NOTE, {})
    cameras = {name: renamed.get(name, name) for name in config.cameras or episode.cameras or usual}
    return cameras, replace(episode.info, notes=notes)


def frames_due(folder: Path) -> list[Path]:
    paths = episode_files(folder).values()
    return [path for path in paths if FRAMES_DUE_NOTE in open_episode(path).info.notes]


def render_due(folder: Path, workers: int | None = None) -> None:
    """Give their frames to the episodes that wait for them. Each file is replaced in one step."""
    if due := frames_due(folder):
        with exclusive_folder(folder), Pool(workers) as pool, progress("Rendering", len(due)) as advance:
            for _ in pool.run(partial(_render_in_place, path) for path in due):
                advance()


def _render_in_place(path: Path, robots: EnvCache, _: Request) -> None:
    episode = open_episode(path)
    frames = from_plain(FrameOptions, episode.info.notes[FRAMES_DUE_NOTE], path)
    with ExitStack() as stack:
        config = RenderConfig(tuple(frames.cameras_at(0)), frames.frame_every)
        shown = rerendered(episode, config, robots, stack)
        notes = {name: note for name, note in episode.info.notes.items() if name != FRAMES_DUE_NOTE}
        new = path.with_suffix(".rendered")  # a writer refuses a file that exists
        writer = stack.enter_context(EpisodeWriter(new, spec_of(episode), lossless=frames.lossless))
        writer.add_episode(shown)
        publish(writer.finish(replace(episode.info, notes=notes)), path)
