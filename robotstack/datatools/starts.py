"""This module draws the starts of a simulated task, so that a task file can be checked by eye."""

import io
import math
from collections.abc import Sequence
from pathlib import Path
from typing import Annotated

import numpy as np
from PIL import Image, ImageDraw

from robotstack.core.config import Between, bounded
from robotstack.core.files import write_bytes
from robotstack.core.messages import RobotstackError
from robotstack.core.seeds import Seed
from robotstack.runtime.environments import EnvConfig
from robotstack.runtime.pool import FirstFrames, Pool, ReadSpec

_WIDTH = 1300  # pixels, about, of the whole sheet


@bounded
def draw_starts(
    robot: str,
    out: Path = Path("starts.png"),
    *,
    episodes: Annotated[int, Between(1, 100)] = 12,
    seed: Seed = 0,
    cameras: Sequence[str] = (),
    shifts: Sequence[str] = (),
    protocol: str | None = None,
) -> str:
    """Check a simulated task, and draw how its episodes start.

    Args:
        robot: A task file, or a name from `robotstack list tasks`.
        out: The PNG file to write.
        episodes: How many starts to draw.
        seed: That of the first.
        cameras: By default, the task's own.
        shifts: Shifts to draw them under, all together.
        protocol: By default, the task's first.
    """
    if out.suffix.lower() != ".png":
        raise RobotstackError(f"{out} is no PNG file. Give --out a name that ends in .png.")
    env_config, seeds = EnvConfig.of(robot, shifts=shifts, protocol=protocol), range(seed, seed + episodes)
    with Pool(1) as pool:
        cameras = tuple(cameras) or pool.call(ReadSpec(env_config)).default_cameras
        seen = list(pool.run(FirstFrames(env_config, each, cameras) for each in seeds))
    tiles = [Image.fromarray(np.hstack(list(frames.values()))) for frames in seen]
    (width, height), columns = tiles[0].size, min(max(_WIDTH // tiles[0].width, 1), episodes)
    sheet = Image.new("RGB", (columns * width, math.ceil(episodes / columns) * height), "white")
    for index, tile in enumerate(tiles):
        ImageDraw.Draw(tile).text(
            (4, 2), f"seed {seeds[index]}", "white", stroke_width=2, stroke_fill="black"
        )
        ImageDraw.Draw(tile).rectangle((0, 0, width, height), outline="white")
        sheet.paste(tile, (index % columns * width, index // columns * height))
    sheet.save(content := io.BytesIO(), "png")
    write_bytes(out.expanduser(), content.getvalue())
    return f"{episodes} starts of {env_config.task}: {out.expanduser().resolve()}"
