"""This module renders a simulated dataset again, into a new folder. Workers load it, so it needs no torch."""

from collections.abc import Sequence
from contextlib import ExitStack
from dataclasses import replace
from functools import lru_cache, partial
from pathlib import Path

from robotstack.core.config import Count, bounded, to_plain
from robotstack.core.messages import RobotstackError, progress
from robotstack.core.robot import ImageSize, Quality
from robotstack.core.seeds import Seed
from robotstack.data.dataset import episode_path
from robotstack.data.source import open_source
from robotstack.datatools.writers.native import NativeWriter
from robotstack.datatools.writers.staging import write_dataset
from robotstack.runtime.environments import EnvCache
from robotstack.runtime.pool import Pool, Request
from robotstack.runtime.rerendering import RenderConfig, rerendered
from robotstack.sim.shifts import VARIED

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
