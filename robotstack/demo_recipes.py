"""What the demo records and trains for each task, as demo_recipes.toml gives it."""

from dataclasses import dataclass
from fnmatch import fnmatchcase
from pathlib import Path
from typing import Any

from robotstack.core.config import from_plain, read_toml
from robotstack.core.robot import ImageSize

RECIPES_FILE = Path(__file__).with_suffix(".toml")
_DENSE_FRAMES = 10  # rows between frames; closer ones add time and little else


@dataclass(frozen=True)
class DemoRecipe:
    demos: int
    image_size: ImageSize
    frame_every: int
    train: dict[str, Any]
    """A `method`, its `preset`, and settings over that."""

    def frame_every_for(self, demos: int) -> int:
        """Fewer episodes than the recipe's keep more frames each, which leaves enough to learn from."""
        return min(self.frame_every, max(_DENSE_FRAMES, self.frame_every * demos // self.demos))


def demo_recipe(task: str) -> DemoRecipe:
    values: dict[str, Any] = {}
    for pattern, table in read_toml(RECIPES_FILE).items():
        if fnmatchcase(task, pattern):
            values |= table
    return from_plain(DemoRecipe, values, RECIPES_FILE)
