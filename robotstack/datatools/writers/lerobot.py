"""This module writes LeRobot's dataset format, version 3.0, with a table and a video for each episode."""

import io
import json
from collections.abc import Collection, Iterator, Sequence
from pathlib import Path
from typing import Any

import numpy as np
import pyarrow as pa
from pyarrow import parquet

from robotstack.core.config import to_plain
from robotstack.core.files import atomic_path, read_json, write_bytes, write_json, write_text
from robotstack.core.messages import RobotstackError
from robotstack.data.episode import UNKNOWN_ROBOT, Episode, spec_of, task_text
from robotstack.data.formats import units
from robotstack.data.formats.evidence import rates_differ
from robotstack.data.formats.lerobot import EXTRAS_FILE, EXTRAS_VERSION, INFO_FILE
from robotstack.data.formats.presets import LEROBOT_FEATURES, REQUESTED_ACTION
from robotstack.data.video import write_video

_CAMERA_PREFIX = "observation.images."
_CHUNK = 1000  # files in a folder
_FILE = "chunk-{chunk_index:03d}/file-{file_index:03d}"
_DATA_PATH, _VIDEO_PATH = f"data/{_FILE}.parquet", f"videos/{{video_key}}/{_FILE}.mp4"
_SAMPLED_FRAMES, _SAMPLED_SIDE = 100, 64  # for the images' statistics
# LeRobot reads the tasks with pandas, and takes their text from the index.
_PANDAS = {
    "index_columns": ["task"],
    "column_indexes": [],
    "columns": [
        {"name": name, "field_name": name, "pandas_type": kind, "numpy_type": dtype, "metadata": None}
        for name, kind, dtype in (("task_index", "int64", "int64"), ("task", "unicode", "object"))
    ],
}


class LeRobotWriter:
    def __init__(self, folder: Path, columns: Collection[frozenset[str]]) -> None:
        """`columns` are those that each episode has. LeRobot needs the same features in all."""
        self._folder, some = folder, frozenset().union(*columns)
        self._kept = some.intersection(*columns) | (some & {"applied_action", "intervention"})
        self._lost = some - self._kept
        self._rows: list[dict[str, Any]] = []
        self._statistics: list[dict[str, Any]] = []
        self._tasks: dict[str, int] = {}
        self._features: dict[str, Any] = {}
        self._fps, self._robot = 0, ""

    def losses(self, episode: Episode) -> Iterator[str]:
        if self._lost:
            yield f"Left out, as not every episode has them: {', '.join(sorted(self._lost))}."
        if episode.cameras:
            yield "Frames become H.264 video, which is lossy, and lose their capture times."
        if episode.info.spec:
            yield "Numbers become float32. The simulator's snapshots and the final observation are left out."
        if _device_units(episode):
            yield "Joints and actions get back the names and units of LeRobot's driver."
        elif units.so_arms(episode.joint_names) and episode.joint_names == units.bare(episode.joint_names):
            yield "The episodes do not say how LeRobot counts on this arm, so they keep our units."
        if self._padding(episode):
            yield "Every row of a demonstration is marked as an intervention, since an operator made it."
        if _fps(episode) != episode.rate_hz:
            yield f"LeRobot's rate is whole, so it will take {episode.rate_hz:g} Hz for {_fps(episode)}."

    def write(self, number: int, episode: Episode) -> None:
        text, length = task_text(episode), len(episode)
        if rates_differ(_fps(episode), episode.rate_hz, 0.05):
            raise RobotstackError(
                f"LeRobot's rate is whole, so it would play {episode.rate_hz:g} Hz at {_fps(episode)}. "
                f"Give --resample {_fps(episode)}, or another format."
            )
        first = self._rows[-1]["dataset_to_index"] if self._rows else 0
        self._fps, self._robot = _fps(episode), _robot_type(episode)
        padding = self._padding(episode)
        columns: dict[str, Any] = {
            **_columns(episode, self._kept),
            **padding,
            "timestamp": (np.arange(length) / self._fps).astype(np.float32),
            "frame_index": np.arange(length),
            "episode_index": np.full(length, number),
            "index": np.arange(first, first + length),
            "task_index": np.full(length, self._tasks.get(text, len(self._tasks))),
        }
        self._require_features(episode, columns)
        place = dict(zip(("chunk_index", "file_index"), divmod(number, _CHUNK), strict=True))
        if not (extras := self._folder / EXTRAS_FILE.format(number)).exists():
            stats = {key: _statistics(values.reshape(length, -1)) for key, values in columns.items()}
            for camera in episode.cameras:
                key = _CAMERA_PREFIX + camera
                stats[key] = self._video(_VIDEO_PATH.format(video_key=key, **place), episode, camera)
            # After the videos: a frame may prove unreadable, and LeRobot loads every table that it finds.
            table = pa.table({key: _array(value) for key, value in columns.items()})
            self._table(_DATA_PATH.format(**place), table)
            info = to_plain(episode.info) | {"spec": to_plain(spec_of(episode))}
            write_json(extras, "export", EXTRAS_VERSION, {"info": info, "stats": stats, "padded": [*padding]})
        self._statistics.append(stats := read_json(extras, "export", EXTRAS_VERSION)["stats"])
        row = {"episode_index": number, "tasks": [text], "length": length}
        row |= {"dataset_from_index": first, "dataset_to_index": first + length}
        row |= {f"data/{name}": value for name, value in place.items()}
        row |= {f"meta/episodes/{name}": 0 for name in place}
        for camera in episode.cameras:
            span = {**place, "from_timestamp": 0.0, "to_timestamp": length / self._fps}
            row |= {f"videos/{_CAMERA_PREFIX}{camera}/{name}": value for name, value in span.items()}
        row |= {f"stats/{key}/{name}": value for key, found in stats.items() for name, value in found.items()}
        self._rows.append(row)
        self._tasks.setdefault(text, len(self._tasks))

    def finish(self) -> None:
        count = len(self._rows)
        has_video = any(key.startswith(_CAMERA_PREFIX) for key in self._features)
        self._table("meta/episodes/chunk-000/file-000.parquet", pa.Table.from_pylist(self._rows))
        tasks = {"task_index": list(self._tasks.values()), "task": list(self._tasks)}
        self._table("meta/tasks.parquet", pa.table(tasks, metadata={"pandas": json.dumps(_PANDAS)}))
        pooled = {key: _pooled([own[key] for own in self._statistics]) for key in self._features}
        info = {
            "codebase_version": "v3.0",
            "robot_type": None if self._robot == UNKNOWN_ROBOT else self._robot,
            "total_episodes": count,
            "total_frames": self._rows[-1]["dataset_to_index"],
            "total_tasks": len(self._tasks),
            "chunks_size": _CHUNK,
            "data_files_size_in_mb": 100,
            "video_files_size_in_mb": 200,
            "fps": self._fps,
            "splits": {"train": f"0:{count}"},
            "data_path": _DATA_PATH,
            "video_path": _VIDEO_PATH if has_video else None,
            "features": self._features,
        }
        for name, content in ("meta/stats.json", pooled), (INFO_FILE, info):
            write_text(self._folder / name, json.dumps(content, indent=2) + "\n")

    def _padding(self, episode: Episode) -> dict[str, np.ndarray]:
        """Return the columns that it lacks and others have. Our reader leaves them out again."""
        lacking = "intervention" in self._kept and episode.intervention is None
        return {"intervention": np.ones(len(episode), bool)} if lacking else {}

    def _require_features(self, episode: Episode, columns: dict[str, np.ndarray]) -> None:
        names = {"action": episode.action_names, "observation.state": episode.joint_names}
        if _device_units(episode):  # a name with a dot is whole already, as a base's `x.vel` is
            names = {
                key: tuple(name if "." in name else name + units.POSITION for name in own)
                for key, own in names.items()
            }
        features: dict[str, Any] = {
            key: {"dtype": values.dtype.name, "shape": list(values.shape[1:]) or [1], "names": names.get(key)}
            for key, values in columns.items()
        }
        for camera, (height, width) in episode.image_sizes.items():
            about = {"height": height, "width": width, "codec": "h264", "fps": self._fps, "channels": 3}
            about["pix_fmt"] = _pixel_format(height, width)
            features[_CAMERA_PREFIX + camera] = {
                "dtype": "video",
                "shape": [height, width, 3],
                "names": ["height", "width", "channels"],
                "info": {f"video.{key}": value for key, value in about.items()}
                | {"has_audio": False, "is_depth_map": False},
            }
        self._features = self._features or features
        every = features | self._features
        if odd := sorted(key for key in every if features.get(key) != self._features.get(key)):
            raise RobotstackError(
                f"{episode.path} differs from the first episode in {', '.join(odd)}, and LeRobot needs "
                "the same features in all. Convert the two kinds apart."
            )

    def _table(self, name: str, table: pa.Table) -> None:
        parquet.write_table(table, buffer := io.BytesIO())
        write_bytes(self._folder / name, buffer.getvalue())

    def _video(self, name: str, episode: Episode, camera: str) -> dict[str, Any]:
        """Write one camera's video, and return the statistics of its colours."""
        size, samples = episode.image_size(camera), []
        stride, period = max(1, min(size) // _SAMPLED_SIDE), max(1, len(episode) // _SAMPLED_FRAMES)

        def frames() -> Iterator[np.ndarray]:
            for row, number in enumerate(episode.frame_index(camera)):
                yield (frame := episode.frame(camera, int(number)))
                if row % period == 0:
                    samples.append(frame[::stride, ::stride].reshape(-1, 3).copy())

        (path := self._folder / name).parent.mkdir(parents=True, exist_ok=True)
        with atomic_path(path) as partial, partial.open("wb") as file:
            # A key frame every other frame, as in LeRobot's own, since training seeks at random.
            write_video(file, frames(), self._fps, _pixel_format(*size), crf="17", g="2", bf="0")
        found = _statistics(np.concatenate(samples) / 255)
        by_channel = {name: [[[value]] for value in values] for name, values in found.items()}
        return by_channel | {"count": [len(samples)]}


def _fps(episode: Episode) -> int:
    return max(1, round(episode.rate_hz))


def _device_units(episode: Episode) -> tuple[units.Readings, ...] | None:
    return episode.info.spec.device_units if episode.info.spec else None


def _robot_type(episode: Episode) -> str:
    name = episode.info.spec.name if episode.info.spec else UNKNOWN_ROBOT
    if _device_units(episode):
        return str(episode.info.notes.get("robot_type") or name.removeprefix("lerobot/"))
    return name


def _pixel_format(height: int, width: int) -> str:
    return "yuv444p" if height % 2 or width % 2 else "yuv420p"


def _columns(episode: Episode, kept: Collection[str]) -> dict[str, np.ndarray]:
    found = {theirs: episode.column(ours) for ours, theirs in LEROBOT_FEATURES.items() if ours in kept}
    if "applied_action" in kept:
        found |= {"action": episode.applied_action, REQUESTED_ACTION: episode.action}
    joints, actions = episode.joint_names, episode.action_names
    vectors = {"observation.state": joints, "action": actions, REQUESTED_ACTION: actions}
    for key, names in (vectors | {LEROBOT_FEATURES["qvel"]: joints}).items():
        if (values := found.get(key)) is not None and values.shape[1] == len(names):
            zero, scale = units.zero_and_scale(names, units.by_name(actions, _device_units(episode), joints))
            found[key] = values / scale + (zero if key in vectors else 0)
    dtypes = {"next.success": bool, "intervention": bool, "extra.time": np.float64}
    return {
        key: values.astype(dtypes.get(key, np.float32))
        for key, values in found.items()
        if values is not None and values.size
    }


def _array(values: np.ndarray) -> pa.Array:
    """LeRobot keeps a feature of one number as a scalar."""
    flat = pa.array(values.ravel())
    return flat if len(flat) == len(values) else pa.FixedSizeListArray.from_arrays(flat, values.shape[1])


def _statistics(rows: np.ndarray) -> dict[str, Any]:
    rows = rows.astype(np.float64)
    found = {name: getattr(rows, name)(0) for name in ("min", "max", "mean", "std")}
    found |= {f"q{percent:02}": np.percentile(rows, percent, 0) for percent in (1, 10, 50, 90, 99)}
    return {name: values.tolist() for name, values in found.items()} | {"count": [len(rows)]}


def _pooled(episodes: Sequence[dict[str, Any]]) -> dict[str, Any]:
    """As in LeRobot's own datasets, the outer quantiles are bounds over the episodes."""
    each = {name: np.array([own[name] for own in episodes]) for name in episodes[0]}
    counts = each["count"][:, 0]
    mean = np.average(each["mean"], 0, counts)
    found = {
        "mean": mean,
        "std": np.sqrt(np.average(each["std"] ** 2 + (each["mean"] - mean) ** 2, 0, counts)),
        "q50": np.average(each["q50"], 0, counts),
        "count": each["count"].sum(0),
        **{name: each[name].min(0) for name in ("min", "q01", "q10")},
        **{name: each[name].max(0) for name in ("max", "q99", "q90")},
    }
    return {name: values.tolist() for name, values in found.items()}
