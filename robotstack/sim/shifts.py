"""A visual shift edits a MuJoCo scene before it is compiled, or its frames as they are drawn.

A shift adds no joint and leaves the scene's random draws alone, so a seed starts alike in every condition.
MuJoCo is imported only where a shift is applied, so that shifts can be listed without it.
"""

import hashlib
import re
from abc import ABC, abstractmethod
from collections import defaultdict
from collections.abc import Callable, Mapping
from dataclasses import dataclass, field, replace
from functools import partial
from pathlib import Path
from typing import TYPE_CHECKING, ClassVar

import numpy as np

from robotstack.core.messages import RobotstackError, unknown_name
from robotstack.sim import textures
from robotstack.sim.blending import Surface, split_light
from robotstack.sim.options import SimOptions

if TYPE_CHECKING:
    from mujoco import MjData, MjModel, MjsGeom, MjsMaterial, MjSpec

    from robotstack.sim.robot import SimRobot

Vector = tuple[float, float, float]

UNSHIFTED = "none"
VARIED = "varied"
ALL_SHIFTS = "all"
"""Stands for the unshifted scene and a task's own shifts."""
FIELD_SHIFTS = "field"
"""Stands for those, and the shifts that labs meet."""
KINDS_WITH_DISTRACTORS = {"distractor", "clutter", "combined"}
PHOTO = "photo:"
"""Followed by a path, it names the shift that covers the table with that photograph."""


@dataclass(frozen=True)
class FrameEffect:
    """This is what a shift does to each frame, or each step, of one episode."""

    pose: Callable[["MjData"], None] | None = None
    """Moves cameras or geoms in the copy of the state that is about to be drawn."""
    develop: Callable[[np.ndarray, str, float], np.ndarray] | None = None
    """From a drawn image, its camera and the episode's time in seconds, the image that is observed."""
    touched: Callable[[], bool] | None = None
    """Whether the robot now touches the person whom the shift draws."""
    disturb: Callable[[], bool] | None = None
    """Changes the physics before each step, and returns whether it has begun to."""


class Shift(ABC):
    kind: ClassVar[str]
    """Reports group conditions by this word, such as `lighting`."""
    moves: ClassVar[bool] = False
    """Whether something of it moves during an episode, so that frames between predictions matter."""
    disturbs: ClassVar[bool] = False
    """Whether it changes what happens in an episode, and not how that looks."""

    @abstractmethod
    def apply(self, scene: "MjSpec", options: SimOptions) -> None:
        """Edit the scene in place. Add no joint, and draw from no generator but one of your own."""

    def start_episode(self, robot: "SimRobot", random: np.random.Generator) -> FrameEffect:
        """Prepare an episode after its reset. `random` depends on the seed, and is this kind's alone."""
        return FrameEffect()

    def parts(self, available: Mapping[str, "Shift"]) -> list["Shift"]:
        """Return the shifts that this one stands for, given those that the task has."""
        return [self]

    def variant(self, name: str) -> "Shift | None":
        """Return the shift of this kind that the name gives the numbers of, if it does."""
        return None

    def weakened(self, strength: float) -> "Shift | None":
        """Return the shift `NAME@strength`, between none at 0 and this one at 1, if it has strengths."""
        return None

    def fingerprint(self) -> str | None:
        """Return what tells it from another shift of the same name, if it depends on a user's file."""
        return None


@dataclass(frozen=True)
class GradedShift(Shift):
    """Such a shift changes frames about in proportion to its strength."""

    strength: float = field(default=1.0, kw_only=True)

    def weakened(self, strength: float) -> Shift:
        return replace(self, strength=strength)


@dataclass(frozen=True)
class Lighting(GradedShift):
    kind = "lighting"
    directions: Mapping[int, Vector]
    """New directions, by the light's position among the scene's lights."""
    gain: float = 1.0
    """Scales every light's strength."""

    def apply(self, scene: "MjSpec", options: SimOptions) -> None:
        lights = list(scene.lights)
        for light in lights:
            light.diffuse = light.diffuse * (1 - self.strength + self.strength * self.gain)
        for index, direction in self.directions.items():
            if self.strength == 1:
                lights[index].dir = direction
            else:
                split_light(lights[index], direction, self.strength)


@dataclass(frozen=True)
class Retexture(GradedShift):
    kind = "texture"
    image: Callable[[], np.ndarray]
    surfaces: str | Callable[["MjSpec"], list["MjsGeom"]]
    """The name of the material to replace, or a function that gives the geoms to cover."""
    cube: bool = True
    """Project the image from six sides, which needs no texture coordinates."""
    repeat: float = 1.0
    reflectance: float = 0.0
    shininess: float = 0.5
    faded: Callable[["MjSpec"], list["MjsGeom"]] | None = None
    """The geoms that a weaker strength covers, if those of `surfaces` differ from what was drawn before."""

    def weakened(self, strength: float) -> Shift:
        return replace(self, strength=strength, surfaces=self.faded or self.surfaces)

    def apply(self, scene: "MjSpec", options: SimOptions) -> None:
        finish = 0.5, self.shininess, self.reflectance
        surface = Surface(self.image()[None], self.cube, (self.repeat,) * 2, finish=finish)
        if isinstance(self.surfaces, str):
            geoms = [geom for geom in scene.geoms if geom.material == self.surfaces]
        else:
            geoms = self.surfaces(scene)
        if self.strength == 1:
            _cover(scene, geoms, surface)
            return
        model, alike = scene.compile(), defaultdict(list)
        for geom in geoms:
            alike[geom.material, *geom.rgba].append(geom)
        for own in alike.values():
            _cover(scene, own, Surface.of(own[0], model).towards(surface, self.strength))


def _cover(scene: "MjSpec", geoms: list["MjsGeom"], surface: Surface) -> None:
    material = add_material(scene, np.concatenate(surface.faces), cube=surface.cube)
    material.texrepeat, material.texuniform = surface.repeat, surface.uniform
    material.specular, material.shininess, material.reflectance = surface.finish
    material.rgba = (*surface.colour, 1)
    for geom in geoms:
        geom.material, geom.rgba = material.name, material.rgba


@dataclass(frozen=True)
class Varied(Shift):
    """`varied_<n>` picks lights and a surface by its number. It is for training, and no part of `all`."""

    kind = VARIED
    number: int
    texture: Retexture
    """Says which geoms to cover."""

    def apply(self, scene: "MjSpec", options: SimOptions) -> None:
        random = np.random.default_rng(self.number)
        slants = random.uniform(-1.5, 1.5, (len(scene.lights), 2))
        directions = {index: (x, y, -1.0) for index, (x, y) in enumerate(slants)}
        Lighting(directions, random.uniform(0.5, 1.5)).apply(scene, options)
        red, green, blue = (random.uniform(0.05, 1, 3) * random.uniform(40, 230)).astype(int)
        colour, repeats = (red, green, blue), int(random.integers(6, 30))
        images = [
            partial(textures.wood, colour, repeats),
            partial(textures.metal, colour),
            partial(textures.mosaic, colour, repeats),
        ]
        image = partial(images[self.number % len(images)], seed=int(random.integers(100, 2**31)))
        replace(self.texture, image=image).apply(scene, options)


@dataclass(frozen=True)
class Photograph(Shift):
    """`photo:PATH` stretches the user's own picture over the table."""

    kind = "photo"
    path: Path
    texture: Retexture
    """Says which geoms to cover."""

    def apply(self, scene: "MjSpec", options: SimOptions) -> None:
        image = partial(textures.photograph, self.path)
        replace(self.texture, image=image, repeat=1.0, reflectance=0.0).apply(scene, options)

    def fingerprint(self) -> str:
        return hashlib.sha256(textures.photograph(self.path).tobytes()).hexdigest()[:16]


def add_material(scene: "MjSpec", image: np.ndarray, *, cube: bool) -> "MjsMaterial":
    """Add a material that shows a uint8 RGB image, flat or as a cube map: one square, or a column of six."""
    import mujoco

    name = f"robotstack_{len(scene.materials)}"
    pixels = np.concatenate([image] * 6) if cube and len(image) == image.shape[1] else image
    kind = mujoco.mjtTexture.mjTEXTURE_CUBE if cube else mujoco.mjtTexture.mjTEXTURE_2D
    texture = scene.add_texture(name=name, type=kind, height=len(pixels), width=pixels.shape[1], nchannel=3)
    texture.data = pixels.tobytes()
    material = scene.add_material(name=name)
    material.textures[mujoco.mjtTextureRole.mjTEXROLE_RGB] = name
    return material


def absolute_name(name: str) -> str:
    """Return a shift's name that means the same in any working folder."""
    if name.startswith(PHOTO):
        return f"{PHOTO}{Path(name.removeprefix(PHOTO)).expanduser().resolve()}"
    return with_strength(*split_strength(name))


def split_strength(name: str) -> tuple[str, float]:
    """Split `NAME@0.5` into the shift and its strength. A name without one has 1."""
    shift, mark, strength = name.rpartition("@")
    if not mark or name.startswith(PHOTO):
        return name, 1.0
    if not re.fullmatch(r"[0-9]*\.?[0-9]+", strength) or float(strength) > 1:
        raise RobotstackError(f"The strength in {name} must be from 0 to 1, as in {shift}@0.5.")
    return shift, float(strength)


def with_strength(name: str, strength: float) -> str:
    if strength in (0, 1):
        return name if strength else UNSHIFTED
    return f"{name}@{np.format_float_positional(strength)}"


def find_shift(available: Mapping[str, Shift], name: str, owner: str = "this scene's") -> Shift:
    if name in available:
        return available[name]
    whole, strength = split_strength(name)
    if whole != name:
        if weaker := find_shift(available, whole, owner).weakened(strength):
            return weaker
        raise RobotstackError(f"The shift {whole} has no strengths. Give its name alone.")
    if variant := next(filter(None, (shift.variant(name) for shift in available.values())), None):
        return variant
    texture = next((shift for shift in available.values() if isinstance(shift, Retexture)), None)
    if texture and (match := re.fullmatch(VARIED + r"_([0-9]{1,10})", name)):
        return Varied(int(match[1]), texture)
    if texture and name.startswith(PHOTO):
        return Photograph(Path(name.removeprefix(PHOTO)).expanduser(), texture)
    choices = [UNSHIFTED, *available]
    if texture:
        choices += [f"{VARIED}_<n>", f"{PHOTO}PATH"]
    raise unknown_name(f"{owner} shift", name, choices)


METAWORLD_LIGHTING: dict[str, Shift] = {
    "cast_left": Lighting({0: (-1, -1, -1)}),
    "cast_right": Lighting({1: (-1, 0, -1)}),
    "brighter": Lighting({0: (0, 0, -1), 2: (0, 0, -1)}),
    "darker": Lighting({0: (1, 1, 1)}),
}
"""Burns's values for Meta-World's three lights, which ALOHA's scene has too."""

TABLE_WOODS: dict[str, Callable[[], np.ndarray]] = {
    "blue-woodtable": partial(textures.wood, (13, 118, 187), rings=14, seed=1),
    "dark-woodtable": partial(textures.wood, (51, 9, 6), rings=10, seed=2),
    "darkwoodtable": partial(textures.wood, (58, 38, 22), rings=22, seed=3),
}
"""The surfaces of Burns's three Meta-World texture shifts."""


def compile_scene(scene: "MjSpec", available: Mapping[str, Shift], options: SimOptions) -> "MjModel":
    """Apply the shifts that `options` names to the scene, in place, and compile it."""
    model = scene.compile()
    if not options.shifts:
        return model
    # Clipping planes and shadow maps follow the scene's size, which a far distractor would change.
    scene.stat.extent, scene.stat.center = model.stat.extent, model.stat.center
    for name in options.shifts:
        shift = find_shift(available, name)
        try:
            for part in shift.parts(available):
                part.apply(scene, options)
            shifted = scene.compile()
        except RobotstackError:
            raise
        except Exception as error:  # a lab's shift may look for what this scene lacks
            raise RobotstackError(
                f"The shift {name}, from {type(shift).__module__}, fails on this scene: {error!r}. "
                "Correct it, or register it only for the suites that it fits."
            ) from error
        if (shifted.nq, shifted.nmocap) != (model.nq, model.nmocap):
            raise RobotstackError(
                f"The shift {name} changes the scene's joints, so a seed would be another episode. "
                "Let it add only fixed bodies."
            )
    return shifted
