"""This module renders the states in robomimic's files, in the scene that each of its episodes stores."""

import posixpath
from xml.etree import ElementTree

import mujoco
import numpy as np

from robotstack.core.messages import RobotstackError, unknown_name
from robotstack.sim.options import SimOptions
from robotstack.sim.renderer import Renderer, View
from robotstack.sim.robosuite.tasks import SCENES
from robotstack.sim.robot import camera_names, package_folder
from robotstack.sim.shifts import compile_scene

DEFAULT_CAMERA, DEFAULT_SIZE = "agentview", (224, 224)
_ASSETS = "robosuite/models/assets/"
_FOREIGN_TAGS = {"include", "extension", "plugin", "model", "attach"}


class StoredScene:
    """Making one raises ValueError for a scene that MuJoCo cannot build."""

    def __init__(self, text: str, environment: str, options: SimOptions) -> None:
        shifts = next((scene.shifts for scene in SCENES.values() if scene.environment == environment), {})
        self._model = compile_scene(mujoco.MjSpec.from_string(_with_our_assets(text)), shifts, options)
        self._data = mujoco.MjData(self._model)
        self.size = options.image_size or DEFAULT_SIZE
        self._renderer = Renderer(self._model, self.size, options.quality)
        self._renderer.visible.geomgroup[0] = False  # collision shapes
        self._renderer.visible.sitegroup[:] = False  # robosuite hides its markers only once it runs

    def render(self, state: np.ndarray, camera: str) -> np.ndarray:
        """Return the frame of a `state`, which is the time, the positions and the velocities, end to end."""
        model = self._model
        if camera not in (cameras := camera_names(model)):
            raise unknown_name("camera", camera, cameras)
        if len(state) < 1 + model.nq + model.nv:
            raise RobotstackError(f"A state of {len(state)} numbers does not fit its scene. Check the file.")
        self._data.qpos = state[1 : 1 + model.nq]
        return self._renderer.render(self._data, View(camera))

    def close(self) -> None:
        self._renderer.close()


def _with_our_assets(text: str) -> str:
    """The scene names files on its author's machine. Only robosuite's own, as installed here, are read."""
    try:
        root = ElementTree.fromstring(text)
    except ElementTree.ParseError as error:
        raise ValueError(f"its scene is not XML ({error})") from error
    for element in root.iter():
        if element.tag in _FOREIGN_TAGS:
            raise ValueError(f"its scene has a <{element.tag}>, which is not followed")
        for key in [key for key in element.attrib if key.startswith("file")]:
            _, known, name = element.attrib[key].replace("\\", "/").rpartition(_ASSETS)
            name = posixpath.normpath(name)  # robosuite's own paths hold `..`
            if not known or name.startswith(("..", "/")):
                raise ValueError(
                    f"its scene names {element.attrib[key]}, which is not one of robosuite's assets"
                )
            element.set(key, str(package_folder("robosuite").parent / _ASSETS / name))
    return ElementTree.tostring(root, "unicode")
