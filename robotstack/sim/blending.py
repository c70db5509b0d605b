"""This module changes a scene's lights and surfaces only in part, so that frames change in proportion."""

from collections.abc import Sequence
from dataclasses import dataclass, field, replace
from typing import TYPE_CHECKING, Self

import numpy as np
from numpy.typing import ArrayLike
from PIL import Image

if TYPE_CHECKING:
    from mujoco import MjModel, MjsGeom, MjsLight

_POWERS = ("diffuse", "specular", "ambient")
_OF_A_LIGHT = ("pos", "mode", "targetbody", "directional", "castshadow", "attenuation", "cutoff", "exponent")
_UNSET_COLOUR = (0.5, 0.5, 0.5, 1.0)  # any other colour of a geom overrides its material's


def split_light(light: "MjsLight", direction: Sequence[float], share: float) -> None:
    """Give a share of a light's power to a twin that shines in another direction.

    Turning the light itself part of the way could change more than turning it all the way does.
    """
    twin = light.parent.add_light(dir=direction)
    for name in _OF_A_LIGHT:
        setattr(twin, name, getattr(light, name))
    for name in _POWERS:
        power = np.array(getattr(light, name))
        setattr(twin, name, power * share)
        setattr(light, name, power * (1 - share))


@dataclass(frozen=True)
class Surface:
    """This is how a geom looks. The defaults are those of one without a material."""

    faces: np.ndarray = field(default_factory=lambda: np.full((1, 1, 1, 3), 255, np.uint8))
    """uint8, 1 or 6 faces x height x width x 3. A plain colour has a single white pixel."""
    cube: bool = True
    repeat: tuple[float, ...] = (1.0, 1.0)
    uniform: bool = False
    finish: tuple[float, ...] = (0.5, 0.5, 0.0)
    """Specular, shininess and reflectance."""
    colour: tuple[float, ...] = (1.0, 1.0, 1.0)
    """It tints the faces, but not their highlights."""

    @classmethod
    def of(cls, geom: "MjsGeom", model: "MjModel") -> Self:
        """`model` is the scene, compiled as it is now."""
        import mujoco

        if not geom.material:
            return cls(colour=tuple(geom.rgba[:3]))
        material = model.material(geom.material).id
        colour = tuple(model.mat_rgba[material] if np.allclose(geom.rgba, _UNSET_COLOUR) else geom.rgba)[:3]
        finish = model.mat_specular[material], model.mat_shininess[material], model.mat_reflectance[material]
        if (texture := model.mat_texid[material, mujoco.mjtTextureRole.mjTEXROLE_RGB]) < 0:
            return cls(finish=finish, colour=colour)
        height, width, depth = (
            own[texture] for own in (model.tex_height, model.tex_width, model.tex_nchannel)
        )
        cube = bool(model.tex_type[texture] != mujoco.mjtTexture.mjTEXTURE_2D)
        pixels = model.tex_data[model.tex_adr[texture] :][: height * width * depth]
        faces = pixels.reshape(-1, width if cube else height, width, depth)[..., :3]
        laid = cube, tuple(model.mat_texrepeat[material]), bool(model.mat_texuniform[material])
        return cls(faces, *laid, finish, colour)

    def towards(self, other: "Surface", share: float) -> "Surface":
        """Fade into another surface. A pattern that this one has keeps its place and its size."""

        def mixed(ours: ArrayLike, theirs: ArrayLike) -> np.ndarray:
            return (1 - share) * np.array(ours) + share * np.array(theirs)

        height, width = np.maximum(self.faces.shape[1:3], other.faces.shape[1:3])
        ours, theirs = (
            np.array([Image.fromarray(face).resize((width, height)) for face in own.faces]) * own.colour
            for own in (self, other)
        )
        colour, finish = mixed(self.colour, other.colour), mixed(self.finish, other.finish)
        faces = (mixed(ours, theirs) / colour).round().astype(np.uint8)
        laid = self if self.faces.size > 3 else other
        return replace(laid, faces=faces, finish=tuple(finish), colour=tuple(colour))
