"""This module renders simulated episodes again from their states. Workers load it, so it needs no torch."""

from collections.abc import Sequence
from contextlib import ExitStack, closing
from dataclasses import dataclass, field, replace
from functools import lru_cache, partial
from pathlib import Path
from typing import Any

import numpy as np

from robotstack.core.config import Count, bounded, from_plain, to_plain
from robotstack.core.files import versions
from robotstack.core.messages import RobotstackError, progress, require_extra
from robotstack.core.robot import ImageSize, Observation, Quality
from robotstack.core.seeds import Seed
from robotstack.data.array_episode import ArrayEpisode, FrameReader
from robotstack.data.dataset import episode_path
from robotstack.data.episode import JPEG_NOTE, SCENE_CAMERAS_NOTE, Episode, EpisodeInfo, task_text
from robotstack.data.formats.presets import MODEL_NOTE
from robotstack.data.formats.raw import damage_reported
from robotstack.data.source import open_source
from robotstack.datatools.writers.native import NativeWriter
from robotstack.datatools.writers.staging import write_dataset
from robotstack.runtime.environments import EnvCache, EnvConfig
from robotstack.runtime.pool import Pool, Request
from robotstack.sim.catalogue import find_task
from robotstack.sim.opengl import load_mujoco
from robotstack.sim.options import SimOptions
from robotstack.sim.shifts import VARIED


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


_source = lru_cache(1)(open_source)


def _render(
    source: Path, index: int, config: RenderConfig, writer: NativeWriter | None, robots: EnvCache, _: Request
) -> None:
    """Render and write one episode, in a worker. Without a writer, only try its first frames."""
    opener = list(_source(source).openers.values())[index]
    with ExitStack() as stack:
        episode = rerendered(opener(), config, robots, stack)
        if writer:
            writer.write(index, episode)
        else:
            for camera in episode.cameras:
                episode.frame(camera, 0)


@bounded
def render_again(
    source: str | Path,
    out: str | Path,
    *,
    cameras: Sequence[str] | None = None,
    image_size: ImageSize | None = None,
    quality: Quality | None = None,
    shifts: Sequence[str] | None = None,
    distractors: str | None = None,
    frame_every: Count | None = None,
    seed: Seed = 0,
    lossless: bool = False,
    workers: int | None = None,
) -> int:
    """Render simulated episodes again from their states, with the same actions, and count them.

    A setting that is not given stays as each episode has it.

    Args:
        source: A folder of simulated episodes, or a file of robomimic.
        out: A new or empty folder.
        cameras: Any of the scene's cameras.
        image_size: The frames' height and width.
        quality: fast leaves out shadows, reflections and multisampling. draft also simplifies the meshes.
        shifts: Visual shifts, all together. `varied` gives each episode lights and a surface of its own.
        distractors: `generated` shapes, `ycb` to download the real meshes, or a folder that holds them.
        frame_every: Store frames on only every so many rows.
        seed: The number of the first episode's `varied` shift.
        lossless: Store frames as PNG, not JPEG.
        workers: Simulator processes. By default, one for each core.
    """
    path, shifts = Path(source).expanduser().absolute(), [shifts] if isinstance(shifts, str) else shifts
    given = {"image_size": image_size, "quality": quality, "shifts": shifts, "distractors": distractors}
    options = {name: value for name, value in given.items() if value is not None}
    config = RenderConfig(tuple(dict.fromkeys(cameras)) if cameras else None, frame_every, options)
    if seed and VARIED not in (shifts or ()):
        raise RobotstackError(f"--seed numbers the shift `{VARIED}`. Add --shifts {VARIED}, or leave it out.")
    found = open_source(path)
    found.first()
    found.require_settled("rate")
    count = len(found.openers)

    def job(index: int, writer: NativeWriter | None) -> partial[None]:
        own = {"shifts": [f"{VARIED}_{seed + index}" if s == VARIED else s for s in shifts]} if shifts else {}
        return partial(_render, path, index, replace(config, options=options | own), writer)

    def fill(stage: Path) -> None:
        pool.call(job(0, None))
        missing = [index for index in range(count) if not episode_path(stage, index).exists()]
        with progress("Rendering", count, count - len(missing)) as advance:
            for _ in pool.run(job(index, NativeWriter(stage, lossless)) for index in missing):
                advance()

    with Pool(workers) as pool:
        settings = {"rendered": to_plain(config), "seed": seed, "lossless": lossless}
        write_dataset(out, [path], settings, fill)
    found.report()
    return count
