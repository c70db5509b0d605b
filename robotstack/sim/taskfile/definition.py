"""These are the keys of a task file. Units are metres, kilograms, seconds and degrees.

The table's top is at z = 0. The left arm stands at x = -0.469 and the right at 0.469, both at y = 0.5.
"""

import re
from dataclasses import dataclass, field
from typing import Annotated, Any, Literal, Self

from PIL import ImageColor
from pydantic import BeforeValidator

from robotstack.core.config import Between, Bounded
from robotstack.core.messages import RobotstackError, unknown_name
from robotstack.core.robot import ImageSize
from robotstack.core.sentences import checked_sentence
from robotstack.sim.options import MAX_IMAGE_SIDE, MIN_IMAGE_SIDE

TABLE, FINISH = "table", "finish"
_MOST = 12  # objects, or cameras
MIN_SIZE, MAX_SIZE = 0.001, 0.6  # metres, of an object's side
_NAME = re.compile(r"[A-Za-z][A-Za-z0-9_]{0,39}")
_SIZES = {"box": "[x, y, z]", "cylinder": "[diameter, height]", "sphere": "[diameter]"}
# For each word of a condition: whether another object follows it, and its default amount if it takes one.
_WORDS: dict[str, tuple[bool, float | None]] = {
    "touched": (False, None),
    "held": (False, None),
    "lifted": (False, 0.05),
    "inside": (True, None),
    "on": (True, None),
    "near": (True, 0.05),
    "upright": (False, 15.0),
    "opened": (False, 0.05),
}
_CONDITION = re.compile(
    r"(?P<negated>not )?(?P<subject>\S+) (?P<word>\S+)(?: by (?P<by>left|right|both))?"
    r"(?: (?P<other>[A-Za-z]\S*))?(?: (?P<amount>[0-9]*\.?[0-9]+))?"
)


def _listed(value: Any) -> Any:
    return value if isinstance(value, list | tuple) else [value]


def _colour(value: Any) -> Any:
    return [round(part / 255, 4) for part in ImageColor.getrgb(value)] if isinstance(value, str) else value


Span = Annotated[
    tuple[float, float],
    BeforeValidator(lambda value: value if isinstance(value, list | tuple) else [value, value]),
    Between(-360, 360),
]
"""The least and the most. One number stands for both."""
Colour = Annotated[tuple[float, float, float], BeforeValidator(_colour), Between(0, 1)]
"""Red, green and blue, or a name of CSS such as `red` or `#ff8800`."""
Point = Annotated[tuple[float, float, float], Between(-10, 10)]
Conditions = Annotated[tuple[str, ...], BeforeValidator(_listed)]
"""All of them must hold."""


@dataclass(frozen=True)
class Condition:
    subject: str
    word: str
    other: str | None
    amount: float
    by: str | None
    negated: bool

    @classmethod
    def parse(cls, text: str) -> Self:
        if not (found := _CONDITION.fullmatch(" ".join(text.split()))):
            raise RobotstackError(
                f'Cannot read the condition {text!r:.80}. Write one such as "cube lifted 0.1", '
                '"not cube held by left" or "cube inside bowl".'
            )
        if (word := found["word"]) not in _WORDS:
            raise RobotstackError(f"In {text!r}: {unknown_name('condition', word, _WORDS)}")
        needs_other, default = _WORDS[word]
        held = word in ("held", "touched")
        if (
            needs_other != bool(found["other"])
            or (found["amount"] and not default)
            or (found["by"] and not held)
        ):
            usage = " OTHER" * needs_other + " [AMOUNT]" * bool(default) + " [by left|right|both]" * held
            raise RobotstackError(f'The condition {text!r} must read "OBJECT {word}{usage}".')
        if found["other"] == found["subject"]:
            raise RobotstackError(f"The condition {text!r} names one object twice. Name two.")
        amount = float(found["amount"] or default or 0)
        return cls(found["subject"], word, found["other"], amount, found["by"], bool(found["negated"]))


@dataclass(frozen=True)
class Object(Bounded):
    """One with no shape, mesh or mjcf changes the base's object of that name. None keeps what that has."""

    shape: Literal["box", "cylinder", "sphere"] | None = None
    mesh: str | None = None
    mjcf: str | None = None
    texture: str | None = None
    size: Annotated[tuple[float, ...], BeforeValidator(_listed), Between(MIN_SIZE, MAX_SIZE)] | None = None
    """A shape's whole sides, or the longest side to which a file is scaled."""
    hollow: bool = False
    rotate: Annotated[tuple[float, float, float], Between(-360, 360)] | None = None
    """Degrees about x, y and z in turn, by which it is stood up or laid down."""
    mass: Annotated[float, Between(0.001, 20)] | None = None
    friction: Annotated[float, Between(0.01, 5)] | None = None
    colour: Colour | None = None
    fixed: bool = False
    x: Span | None = None
    y: Span | None = None
    turn: Span | None = None
    on: str | None = None
    """The object on or in which it starts. `x`, `y` and `turn` then count from that one."""

    def __post_init__(self) -> None:
        super().__post_init__()
        if len(list(filter(None, (self.shape, self.mesh, self.mjcf)))) > 1:
            raise RobotstackError("Give only one of shape, mesh and mjcf.")
        if self.shape and len(self.size or ()) not in (1, _SIZES[self.shape].count(",") + 1):
            raise RobotstackError(f"A {self.shape} needs size = {_SIZES[self.shape]}, in metres.")
        if self.size is not None and not self.shape and len(self.size) != 1:
            raise RobotstackError("The size of a mesh or an MJCF file is one number: its longest side.")
        if self.hollow and (self.shape not in ("box", "cylinder") or min(self.size or [0]) < 0.01):
            raise RobotstackError("Only a box or a cylinder with sides of 0.01 m or more can be hollow.")
        if self.texture and (not self.mesh or self.colour):
            raise RobotstackError("A texture needs a mesh, and no colour.")
        for name in ("x", "y", "turn"):
            if (span := getattr(self, name)) and span[0] > span[1]:
                raise RobotstackError(f"{name} is {list(span)}. Give the smaller number first.")
        if not self.is_new and (self.size or self.rotate):
            raise RobotstackError("It has a size or rotate, so give it a shape, a mesh or an mjcf too.")
        if self.is_new and not self.on and not (self.x and self.y):
            raise RobotstackError("Say where it starts, such as x = [0.0, 0.2] and y = [0.4, 0.6].")

    @property
    def is_new(self) -> bool:
        return bool(self.shape or self.mesh or self.mjcf)


@dataclass(frozen=True)
class Camera(Bounded):
    """None keeps what the scene's camera of that name has."""

    position: Point | None = None
    look_at: Point | None = None
    roll: Annotated[float, Between(-360, 360)] = 0.0
    """Degrees by which the camera is turned anticlockwise, as seen from behind it."""
    fov: Annotated[float, Between(5, 150)] | None = None
    """The vertical field of view."""


@dataclass(frozen=True)
class Definition(Bounded):
    base: str | None = None
    """The task to build on. By default, the two arms at an empty table."""
    sentence: str | None = None
    seconds: Annotated[float, Between(0.1, 600)] | None = None
    image_size: Annotated[ImageSize, Between(MIN_IMAGE_SIDE, MAX_IMAGE_SIDE)] | None = None
    table_colour: Colour | None = None
    brightness: Annotated[float, Between(0.1, 5)] = 1.0
    objects: dict[str, Object] = field(default_factory=dict)
    cameras: dict[str, Camera] = field(default_factory=dict)
    stages: dict[str, Conditions] = field(default_factory=dict)
    success: Conditions = ()

    def __post_init__(self) -> None:
        super().__post_init__()
        if self.sentence is not None:
            checked_sentence(self.sentence, "The sentence")
        for name in (*self.objects, *self.cameras):
            if not _NAME.fullmatch(name) or name in (TABLE, "not", "world") or name.startswith("clutter_"):
                raise RobotstackError(
                    f"{name!r:.50} cannot name an object or a camera. Give a word of its own."
                )
        if max(len(self.objects), len(self.cameras)) > _MOST:
            raise RobotstackError(f"It has too many objects or cameras. Keep at most {_MOST} of each.")
        for index, (name, each) in enumerate(self.objects.items()):
            if each.on and each.on not in list(self.objects)[:index]:
                raise RobotstackError(f"{name} starts on {each.on!r:.50}, so list that object before it.")
        if not self.success and (self.stages or not self.base):
            raise RobotstackError(
                'It has no goal. Above the first table, add one such as success = "cube lifted".'
            )
        for name, conditions in self.stages.items():
            if not conditions or checked_sentence(name, "A stage's name") == FINISH:
                raise RobotstackError(
                    f"The stage {name!r} needs a condition, and another name than {FINISH}."
                )
            if name in self.__dataclass_fields__:  # TOML puts every later line into the table
                raise RobotstackError(f"{name} is among the stages. Move its line above the first table.")
        self.goals()

    def goals(self) -> dict[str, list[Condition]]:
        """Return the stages in their order, and then success. There are none if it keeps its base's."""
        texts = {**self.stages, FINISH: self.success} if self.success else {}
        return {name: [Condition.parse(text) for text in own] for name, own in texts.items()}
