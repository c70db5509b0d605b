"""What the demo records and trains for each task, as demo_recipes.toml gives it."""

from dataclasses import dataclass
from fnmatch import fnmatchcase
from pathlib import Path
from typing import Any

from robotstack.core.config import from_plain, read_toml
from robotstack.core.robot import ImageSize

RECIPES_FILE = Path(__file__).with_suffix(".toml")


@dataclass(frozen=True)
class DemoRecipe:
    demos: int
    image_size: ImageSize
    frame_every: int
    train: dict[str, Any]
    """A `method`, its `preset`, and settings over that."""


def demo_recipe(task: str) -> DemoRecipe:
    values: dict[str, Any] = {}
    for pattern, table in read_toml(RECIPES_FILE).items():
        if fnmatchcase(task, pattern):
            values |= table
    return from_plain(DemoRecipe, values, RECIPES_FILE)
