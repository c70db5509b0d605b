"""Reads LeRobot's datasets, versions 3.0 and 2.1, with pyarrow and av."""

import io
import json
import re
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import replace
from functools import partial
from pathlib import Path, PurePosixPath
from typing import Any

import numpy as np
import pyarrow as pa
from PIL import Image
from pyarrow import parquet

from robotstack.core.config import from_plain
from robotstack.core.errors import RobotstackError
from robotstack.core.files import MAX_JSON_BYTES, read_json
from robotstack.data.episode import EpisodeInfo
from robotstack.data.formats import lerobot
from robotstack.data.formats.foreign import TASK_NOTE, Camera, ForeignEpisode, Question, Source, plain_spec
from robotstack.data.hdf5 import damage_reported
from robotstack.data.hdf5_episode import SCALARS
from robotstack.data.video import VideoReader

_VERSIONS = ("v3.0", "v2.1", "v2.0")
_OTHER_NAMES = {
    "qvel": "observation.velocity",
    "effort": "observation.effort",
    "state": "observation.environment_state",
}
_BOOKKEEPING = {"timestamp", "frame_index", "episode_index", "task_index", "index", "next.done"}
_FIELD = re.compile(r"\{(\w+)(?::0([1-9])d)?\}")


@contextmanager
def _reading(path: Path) -> Iterator[None]:
    with damage_reported(path):
        try:
            yield
        except (pa.ArrowException, AttributeError, IndexError) as error:
            raise ValueError(str(error).partition("\n")[0]) from error


def _text(path: Path) -> str:
    if path.stat().st_size > MAX_JSON_BYTES:
        raise ValueError("it is over the limit of 64 MB")
    return path.read_text(encoding="utf-8-sig")


class LeRobotReader:
    def __init__(self, folder: Path) -> None:
        self._folder, self._info_path = folder, folder / lerobot.INFO_FILE
        with _reading(self._info_path):
            self._info = dict(json.loads(_text(self._info_path)))
            self._version = self._info["codebase_version"]
            if self._version not in _VERSIONS:
                raise RobotstackError(
                    f"{self._info_path} has the version {self._version}, and this robotstack reads "
                    f"{', '.join(_VERSIONS)}. Upgrade robotstack, or convert it with LeRobot."
                )
            self._fps, features = float(self._info["fps"]), dict(self._info["features"])
            if not 0 < self._fps < np.inf or "action" not in features:
                raise ValueError("it lacks a rate above 0, or the feature `action`")
            self._features = features
            self._cameras = [key for key, feature in features.items() if _is_colour_camera(feature)]
            named = [
                *_OTHER_NAMES.items(),
                *lerobot.FEATURES.items(),
                ("requested", lerobot.REQUESTED_ACTION),
            ]
            self._columns = {ours: theirs for ours, theirs in named if theirs in features}
        self._episodes = self._episode_table() if self._version == "v3.0" else self._episode_lines()
        if len(self._episodes) != self._info.get("total_episodes"):
            raise RobotstackError(
                f"{folder / 'meta'} lists {len(self._episodes)} episodes, and {lerobot.INFO_FILE} counts "
                f"{self._info.get('total_episodes')}. Download or copy the dataset again."
            )
        self._ours = all(lerobot.extras_path(folder, row["episode_index"]).exists() for row in self._episodes)
        self._absolute: bool | None = None

    def source(self) -> Source:
        unread = self._features.keys() - {*self._columns.values(), *self._cameras, *_BOOKKEEPING}
        notes = [f"These features are left out: {', '.join(sorted(unread))}."] if unread else []
        questions: tuple[Question, ...] = ()
        if self._episodes and not self._ours:
            spec = self.episode(0).info.spec
            kind = (
                "positions, as they follow the state" if spec and spec.absolute_actions else "displacements"
            )
            notes.append(f"Actions are read as {kind}. Grippers keep their range.")
            questions = ("colours", "units") if self._cameras else ("units",)
        return Source(f"LeRobot {self._version}", len(self._episodes), self.episode, questions, tuple(notes))

    def episode(self, index: int) -> ForeignEpisode:
        entry = self._episodes[index]
        path = self._path("data_path", entry, "data")
        with _reading(path):
            stills = [key for key in self._cameras if self._features[key]["dtype"] == "image"]
            with path.open("rb") as file:
                table = parquet.read_table(
                    file,
                    columns=[*self._columns.values(), *stills, "frame_index"],
                    filters=[("episode_index", "=", entry["episode_index"])],
                ).sort_by("frame_index")
            if (
                not np.array_equal(table["frame_index"].to_numpy(), np.arange(len(table)))
                or len(table) != entry["length"]
            ):
                raise ValueError(
                    f"episode {entry['episode_index']} has {len(table)} rows of its {entry['length']}"
                )
            columns = {
                ours: np.array(table[theirs].to_pylist(), np.float64).reshape(
                    len(table), *([] if ours in SCALARS else [-1])
                )
                for ours, theirs in self._columns.items()
            }
            if "requested" in columns:
                columns["applied_action"], columns["action"] = columns["action"], columns.pop("requested")
            views = {
                key.removeprefix(lerobot.CAMERA_PREFIX).removeprefix("observation.").replace("/", "_"): (
                    self._stills(path, table[key]) if key in stills else self._video(entry, key)
                )
                for key in self._cameras
            }
            return ForeignEpisode(path, self._episode_info(entry, columns, list(views)), columns, views)

    def _episode_info(
        self, entry: dict[str, Any], columns: dict[str, np.ndarray], cameras: list[str]
    ) -> EpisodeInfo:
        text = {TASK_NOTE: "; ".join(map(str, entry.get("tasks") or ()))}
        if self._ours:
            path = lerobot.extras_path(self._folder, entry["episode_index"])
            info = from_plain(EpisodeInfo, read_json(path, "export", lerobot.EXTRAS_VERSION)["info"], path)
            if info.spec is None:
                raise ValueError(f"{path.name} lacks the robot's spec")
            return replace(info, notes=info.notes | text)
        if self._absolute is None:  # the first episode speaks for all
            self._absolute = _follows(columns["action"], columns.get("qpos"))
        spec = plain_spec(
            columns,
            cameras,
            self._fps,
            absolute=self._absolute,
            joint_names=_names(self._features.get("observation.state", {})),
            action_names=_names(self._features["action"]),
        )
        success = bool(columns["success"].any()) if "success" in columns else None
        return EpisodeInfo(spec, success=success, notes=text | {"robot_type": self._info.get("robot_type")})

    def _episode_table(self) -> list[dict[str, Any]]:
        rows = []
        for path in sorted(self._folder.glob("meta/episodes/*/*.parquet")):
            with _reading(path), parquet.ParquetFile(path) as file:
                wanted = [name for name in file.schema_arrow.names if not name.startswith("stats/")]
                rows += [_checked(row) for row in file.read(wanted).to_pylist()]
        return sorted(rows, key=lambda row: row["episode_index"])

    def _episode_lines(self) -> list[dict[str, Any]]:
        with _reading(path := self._folder / "meta/episodes.jsonl"):
            return [_checked(json.loads(line)) for line in _text(path).split("\n") if line.strip()]

    def _path(self, template: str, entry: dict[str, Any], table: str, key: str = "") -> Path:
        """Links may lead anywhere, since the hub's cache is made of them. Names may not."""
        with _reading(self._info_path):
            fields = {name: entry.get(f"{table}/{name}") for name in ("chunk_index", "file_index")}
            fields |= {"video_key": key, "episode_index": entry["episode_index"]}
            fields["total_episodes"] = len(self._episodes)
            fields["episode_chunk"] = entry["episode_index"] // max(1, self._info.get("chunks_size", 1000))
            name = _FIELD.sub(
                lambda field: str(fields[field[1]]).zfill(int(field[2] or 0)), self._info[template]
            )
        return self._inside(name, self._info_path)

    def _inside(self, name: str, origin: Path) -> Path:
        if PurePosixPath(name).is_absolute() or ".." in PurePosixPath(name).parts:
            raise RobotstackError(
                f"{origin} names {name}, which is outside the dataset's folder. Correct it."
            )
        return self._folder / name

    def _video(self, entry: dict[str, Any], key: str) -> Camera:
        table = f"videos/{key}"
        start, end = entry.get(f"{table}/from_timestamp"), entry.get(f"{table}/to_timestamp")
        path = self._path("video_path", entry, table, key)
        reader = VideoReader(path, self._fps, entry["length"], start or 0.0, end)
        return Camera(reader.size, reader.frame)

    def _stills(self, path: Path, column: pa.ChunkedArray) -> Camera:
        read = partial(self._still, path, column)
        return Camera(read(0).shape[:2], read)

    def _still(self, path: Path, column: pa.ChunkedArray, row: int) -> np.ndarray:
        with _reading(path):
            cell = column[row].as_py()
            content = io.BytesIO(cell["bytes"]) if cell["bytes"] else self._inside(cell["path"], path)
            with Image.open(content, formats=("PNG", "JPEG")) as image:
                return np.array(image.convert("RGB"))


def _checked(entry: dict[str, Any]) -> dict[str, Any]:
    return entry | {name: int(entry[name]) for name in ("episode_index", "length")}


def _is_colour_camera(feature: dict[str, Any]) -> bool:
    about = feature.get("info") or feature.get("video_info") or {}
    depth = about.get("is_depth_map") or about.get("video.is_depth_map")
    return feature["dtype"] in ("video", "image") and 3 in feature["shape"] and not depth


def _names(feature: dict[str, Any]) -> list[str] | None:
    names = feature.get("names")
    if isinstance(names, dict):  # as in {"motors": [...]}
        names = [name for group in names.values() if isinstance(group, list) for name in group]
    return list(map(str, names)) if isinstance(names, list) else None


def _follows(actions: np.ndarray, states: np.ndarray | None) -> bool:
    """Whether actions lie near the state, as targets for it do."""
    if states is None or states.shape != actions.shape:
        return False
    return bool(np.abs(actions - states).mean() < 0.5 * np.abs(states).mean())
