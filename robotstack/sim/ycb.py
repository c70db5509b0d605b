"""Ten objects of the YCB set: their sizes, and the scans of vikashplus/YCB_sim (Apache-2.0)."""

from dataclasses import dataclass
from pathlib import Path
from typing import Literal

from robotstack.core.errors import RobotstackError
from robotstack.core.files import cache_folder
from robotstack.sim.textures import Colour

Vector = tuple[float, float, float]

SCANS_URL = "https://raw.githubusercontent.com/vikashplus/YCB_sim/57546b87f4724c947eadd4241a7892473febb88d/"


@dataclass(frozen=True)
class YcbObject:
    number: str
    shape: Literal["box", "cylinder"]
    half_size: Vector
    """Of the shape that collides, in metres."""
    colour: Colour
    scan_yaw: float
    """The turn, in radians, that squares the scan with the shape."""
    scan_centre: Vector
    """The middle of the scan's bounding box after that turn."""


OBJECTS = {
    "master_chef_can": YcbObject(
        "002", "cylinder", (0.05, 0.05, 0.07), (35, 60, 130), 0, (-0.017, -0.01, 0.07)
    ),
    "cracker_box": YcbObject(
        "003", "box", (0.033, 0.08, 0.105), (190, 35, 30), 0.009, (-0.013, -0.014, 0.103)
    ),
    "sugar_box": YcbObject(
        "004", "box", (0.021, 0.045, 0.088), (230, 205, 70), 0.035, (-0.007, -0.017, 0.088)
    ),
    "tomato_soup_can": YcbObject(
        "005", "cylinder", (0.033, 0.033, 0.05), (170, 40, 35), 0, (-0.009, 0.084, 0.051)
    ),
    "mustard_bottle": YcbObject(
        "006", "box", (0.048, 0.029, 0.096), (225, 190, 25), 0.428, (-0.004, -0.027, 0.092)
    ),
    "tuna_fish_can": YcbObject(
        "007", "cylinder", (0.042, 0.042, 0.016), (60, 100, 170), 0, (-0.026, -0.022, 0.014)
    ),
    "pudding_box": YcbObject(
        "008", "box", (0.045, 0.055, 0.018), (120, 70, 45), 1.091, (-0.016, 0.009, 0.019)
    ),
    "gelatin_box": YcbObject(
        "009", "box", (0.036, 0.044, 0.014), (200, 60, 70), -0.227, (-0.024, -0.003, 0.014)
    ),
    "potted_meat_can": YcbObject(
        "010", "box", (0.048, 0.026, 0.041), (40, 65, 120), -0.044, (-0.034, -0.025, 0.039)
    ),
    "power_drill": YcbObject(
        "035", "box", (0.092, 0.094, 0.029), (205, 80, 30), -0.017, (-0.045, 0.012, 0.025)
    ),
}


def scan_files(name: str, source: str) -> tuple[Path, Path]:
    """An object's mesh and texture. `source` is `ycb`, to download them, or a folder that holds them."""
    stem = f"{OBJECTS[name].number}_{name}"
    find = _downloaded if source == "ycb" else lambda file: _from_folder(Path(source).expanduser(), file)
    return find(f"meshes/{stem}.msh"), find(f"textures/{stem}.png")


def _checksum(file: str) -> str:
    lines = Path(__file__).with_name("ycb_checksums.txt").read_text().splitlines()
    return dict(line.split() for line in lines)[file]


def _downloaded(file: str) -> Path:
    import pooch

    try:
        return Path(pooch.retrieve(SCANS_URL + file, _checksum(file), file, cache_folder("ycb")))
    except (OSError, ValueError) as error:
        raise RobotstackError(
            f"Cannot download {SCANS_URL + file} ({str(error)[:200]}). Copy that repository here and "
            "pass its folder as --distractors, or use --distractors generated."
        ) from error


def _from_folder(folder: Path, file: str) -> Path:
    import pooch

    path = (folder / file).resolve()
    if not path.is_file() or pooch.file_hash(str(path)) != _checksum(file):
        raise RobotstackError(
            f"{folder / file} is missing, or is not the file at {SCANS_URL + file}. "
            "For --distractors give `generated`, `ycb`, or a folder with YCB_sim's meshes/ and textures/."
        )
    return path
