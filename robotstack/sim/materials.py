"""Puts an image into a MuJoCo scene as a material."""

from typing import TYPE_CHECKING

import numpy as np

if TYPE_CHECKING:
    from mujoco import MjsMaterial, MjSpec


def add_material(scene: "MjSpec", image: np.ndarray, *, cube: bool) -> "MjsMaterial":
    """A new material that shows a square uint8 RGB image, flat or on each of a cube map's six faces."""
    import mujoco

    name = f"robotstack_{len(scene.materials)}"
    pixels = np.concatenate([image] * 6) if cube else image
    kind = mujoco.mjtTexture.mjTEXTURE_CUBE if cube else mujoco.mjtTexture.mjTEXTURE_2D
    texture = scene.add_texture(name=name, type=kind, height=len(pixels), width=pixels.shape[1], nchannel=3)
    texture.data = pixels.tobytes()
    material = scene.add_material(name=name)
    material.textures[mujoco.mjtTextureRole.mjTEXROLE_RGB] = name
    return material
