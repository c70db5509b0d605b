"""This module copies a task's meshes, pictures and MJCF files into the cache, each named by its content.

A task therefore means the same in every process, whatever then happens to the user's files.
"""

import hashlib
import re
from pathlib import Path
from xml.etree import ElementTree

from robotstack.core.files import cache_folder, require_fetched, write_bytes
from robotstack.core.messages import RobotstackError

SUFFIXES = {"mesh": (".stl", ".obj", ".msh"), "texture": (".png", ".jpg", ".jpeg"), "mjcf": (".xml", ".mjcf")}
_MAX_BYTES = {"mesh": 50_000_000, "texture": 50_000_000, "mjcf": 1_000_000}
_MAX_INCLUDES = 50
_KEPT_NAME = re.compile(r"[0-9a-f]{32}\.[a-z]{3,4}")
# An object is rigid bodies and their look. Any other element, such as a plug-in, is refused unread.
_ELEMENTS = {
    *("mujoco", "compiler", "default", "asset", "mesh", "texture", "material", "layer", "worldbody"),
    *("body", "frame", "inertial", "joint", "freejoint", "geom"),
}
_ABOUT_A_SCENE = {"option", "size", "visual", "statistic", "keyframe", "sensor", "light", "camera", "site"}


def kept_path(name: str) -> Path:
    if not _KEPT_NAME.fullmatch(name):
        raise RobotstackError(
            f"A stored task names the file {name!r:.60}, so it is damaged. Give its task file."
        )
    return cache_folder("tasks").absolute() / name


def keep(path: Path, kind: str) -> str:
    """Return the name of this file's copy. An MJCF file's copy has its includes, and names copies too."""
    content = ElementTree.tostring(_flattened(path)) if kind == "mjcf" else _read(path, kind)
    name = hashlib.sha256(content).hexdigest()[:32] + (".xml" if kind == "mjcf" else path.suffix.lower())
    if not kept_path(name).exists():
        write_bytes(kept_path(name), content)
    return name


def _read(path: Path, kind: str) -> bytes:
    if path.suffix.lower() not in SUFFIXES[kind]:
        raise RobotstackError(f"The {kind} {path} is not a {' or '.join(SUFFIXES[kind])} file. Convert it.")
    if not path.is_file():
        raise RobotstackError(f"The {kind} {path} is missing. A path counts from the file that gives it.")
    require_fetched(path)
    if (size := path.stat().st_size) > _MAX_BYTES[kind]:
        raise RobotstackError(
            f"The {kind} {path} has {size / 1e6:.0f} MB. Simplify it to {_MAX_BYTES[kind] / 1e6:.0f} MB."
        )
    return path.read_bytes()


def _flattened(path: Path) -> ElementTree.Element:
    included: list[Path] = []

    def children(file: Path) -> list[ElementTree.Element]:
        if file.resolve() in included or len(included) > _MAX_INCLUDES:
            raise RobotstackError(f"{path} includes {file} twice, or too many files. Include each once.")
        included.append(file.resolve())
        try:
            return checked(ElementTree.fromstring(_read(file, "mjcf")), file)
        except (ElementTree.ParseError, RecursionError) as error:
            raise RobotstackError(f"{file} is not valid XML: {error}. Correct it.") from error

    def checked(parent: ElementTree.Element, file: Path) -> list[ElementTree.Element]:
        found = []
        for element in parent:
            if element.tag == "include":
                name = element.get("file", "")
                found += children(beside if (beside := file.parent / name).is_file() else path.parent / name)
            elif element.tag in _ELEMENTS:
                element[:] = checked(element, file)
                found.append(element)
            elif element.tag not in _ABOUT_A_SCENE:
                raise RobotstackError(
                    f"{file} has <{element.tag:.40}>, and an object can have only bodies, joints, geoms and "
                    "their assets. Take it out."
                )
        return found

    root = ElementTree.Element("mujoco")
    root[:] = children(path)
    folders: dict[str, str] = {
        key: compiler.attrib.pop(key)
        for compiler in root.iter("compiler")
        for key in ("assetdir", "meshdir", "texturedir", "strippath")
        if key in compiler.attrib
    }
    for element in root.iter():
        if any(len(element.get(side, "").strip()) > 4 for side in ("width", "height")):
            raise RobotstackError(f"{path} has a texture of 10,000 pixels a side or more. Make it smaller.")
        for key in [key for key in element.attrib if key.startswith("file")]:
            kind, given = "mesh" if element.tag == "mesh" else "texture", Path(element.attrib[key])
            folder = path.parent / folders.get(f"{kind}dir", folders.get("assetdir", ""))
            element.attrib.setdefault("name", given.stem)  # as MuJoCo would, from the name that is replaced
            element.set(
                key, keep(folder / (given.name if folders.get("strippath") == "true" else given), kind)
            )
    return root
