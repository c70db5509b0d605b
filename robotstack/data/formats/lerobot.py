"""This module finds the episodes of a LeRobot dataset, version 3.0, 2.1 or 2.0, with pyarrow and av."""

import json
import re
from collections import Counter, defaultdict
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass, replace
from functools import cached_property, lru_cache, partial
from pathlib import Path, PurePosixPath
from typing import Any, NamedTuple

import numpy as np
import pyarrow as pa
from pyarrow import parquet

from robotstack.core.files import MAX_JSON_BYTES, read_json
from robotstack.core.messages import RobotstackError
from robotstack.data.formats.evidence import rates_differ
from robotstack.data.formats.presets import EXPORT_MARK, REQUESTED_ACTION
from robotstack.data.formats.raw import Array, Opener, RawEpisode, UnreadableEpisode, damage_reported
from robotstack.data.formats.videos import Video, video_header

INFO_FILE = "meta/info.json"
EXTRAS_FILE, EXTRAS_VERSION = "meta/robotstack/episode_{}.json", 1
"""The file in which our export keeps what LeRobot's own metadata has no place for."""
_VERSIONS = ("v3.0", "v2.1", "v2.0")
_FIELD = re.compile(r"\{(\w+)(?::0([1-9])d)?\}")
_MEND_TABLE = "A faulty merge or edit leaves that. Correct the table, or merge the originals again."
_reading = partial(damage_reported, also=(pa.ArrowException, AttributeError, IndexError))


def _text(path: Path) -> str:
    if path.stat().st_size > MAX_JSON_BYTES:
        raise ValueError("it is over the limit of 64 MB")
    return path.read_text(encoding="utf-8-sig")


class _Span(NamedTuple):
    """A span is the part of a video, in seconds, that the table of episodes gives to one of them."""

    start: float
    end: float | None
    """None in version 2, where an episode has the whole video."""
    episode: int
    rows: int


class LeRobotReader:
    def __init__(self, folder: Path) -> None:
        self._folder, self._info_path = folder, folder / INFO_FILE
        self._table_problem = f"The table of episodes in {folder / 'meta'}"
        with _reading(self._info_path):
            self._info = dict(json.loads(_text(self._info_path)))
            version = self._info["codebase_version"]
            if version not in _VERSIONS:
                raise RobotstackError(
                    f"{self._info_path} has the version {version}, and this robotstack reads "
                    f"{', '.join(_VERSIONS)}. Upgrade robotstack, or convert it with LeRobot."
                )
            if (storage := self._info.get("storage_format") or "lerobot") != "lerobot":
                raise RobotstackError(
                    f"{folder} is stored as {str(storage).title()} (storage_format in {INFO_FILE}), "
                    "and robotstack reads only LeRobot's usual Parquet and video files. Give a copy in those."
                )
            self._fps, self._features = float(self._info["fps"]), dict(self._info["features"])
            if not 0 < self._fps < np.inf:
                raise ValueError("it lacks a rate above 0")
        self._episodes = self._episode_table() if version == "v3.0" else self._episode_lines()
        counts = Counter(entry["episode_index"] for entry in self._episodes)
        if repeated := [number for number, count in counts.items() if count > 1]:
            raise RobotstackError(f"{self._table_problem} lists episode {repeated[0]} twice. {_MEND_TABLE}")
        self.warnings = []
        if len(self._episodes) != (total := self._info.get("total_episodes")):
            problem = f"{folder / 'meta'} lists {len(self._episodes)} episodes, and info.json counts {total}."
            if not self._episodes:
                raise RobotstackError(f"{problem} Download or copy the dataset again.")
            self.warnings.append(f"{problem} Those that are listed are read.")
        self._ours = all(self._extras_path(entry).exists() for entry in self._episodes)

    def openers(self) -> dict[str, Opener]:
        return {f"episode {entry['episode_index']}": partial(self._open, entry) for entry in self._episodes}

    @contextmanager
    def _open(self, entry: dict[str, Any]) -> Iterator[RawEpisode]:
        path, number = self._path("data_path", entry, "data"), entry["episode_index"]
        with _reading(path):
            task = "; ".join(map(str, np.ravel(entry.get("tasks") or []).tolist()))
            attributes = self._info | {"task": task, EXPORT_MARK: self._ours or None}
            names = {key: _flat_names(feature.get("names")) for key, feature in self._features.items()}
            names[REQUESTED_ACTION] = names.get("action", [])
            extras = read_json(self._extras_path(entry), "export", EXTRAS_VERSION) if self._ours else {}
            padded = extras.get("padded", [])  # columns that it was given only to match the other episodes
            arrays = {key: array for key, array in self._arrays(path, entry).items() if key not in padded}
            info = extras["info"] if self._ours else None
            yield RawEpisode(
                path, f"episode {number}", arrays, attributes, names, info, partial(self._vetted, number)
            )

    def _arrays(self, path: Path, entry: dict[str, Any]) -> dict[str, Array]:
        number, length = entry["episode_index"], entry["length"]
        with path.open("rb") as file:
            stored = parquet.read_schema(file).names
        large = {key: feature for key, feature in self._features.items() if _is_picture(feature)}
        table = _episode_rows(path, number, [key for key in stored if key not in large])
        if len(table) != length:
            raise UnreadableEpisode(
                f"{self._table_problem} gives episode {number} {length} rows in {path}, which has "
                f"{len(table)} of it. {_MEND_TABLE}"
            )
        if (np.diff(table["frame_index"].to_numpy()) != 1).any():
            raise ValueError(f"episode {number} repeats or skips a frame_index")
        arrays: dict[str, Array] = {key: _values(table[key], -1) for key in table.column_names}
        for key, feature in large.items():
            if feature["dtype"] == "video":
                arrays[key] = self._video(entry, key, feature)
            elif key in stored:
                encoded = feature["dtype"] == "image"
                shape = (len(table),) if encoded else (len(table), *feature["shape"])
                dtype = np.dtype(object if encoded else feature["dtype"])
                arrays[key] = _Pictures(self._folder, path, number, key, shape, dtype)
        return arrays

    def _video(self, entry: dict[str, Any], key: str, feature: dict[str, Any]) -> Video:
        """Its shape is only what the metadata claims, until it is vetted."""
        about = feature.get("info") or feature.get("video_info") or {}
        depth = about.get("is_depth_map") or about.get("video.is_depth_map")
        shape = (*feature["shape"][:2], 1) if depth else feature["shape"]
        path, span = self._span(entry, key)
        return Video(path, self._fps, (span.rows, *shape), span.start)

    def _span(self, entry: dict[str, Any], key: str) -> tuple[Path, _Span]:
        start, end = (entry.get(f"videos/{key}/{side}_timestamp") for side in ("from", "to"))
        path = self._path("video_path", entry, f"videos/{key}", key).absolute()
        return path, _Span(start or 0.0, end, entry["episode_index"], entry["length"])

    @cached_property
    def _spans(self) -> dict[Path, dict[int, _Span]]:
        """Return each video's spans by episode, from the earliest to the latest."""
        spans: dict[Path, list[_Span]] = defaultdict(list)
        for key in (key for key, feature in self._features.items() if feature["dtype"] == "video"):
            for entry in self._episodes:
                path, span = self._span(entry, key)
                spans[path].append(span)
        return {
            path: {span.episode: span for span in sorted(own, key=lambda span: span.start)}
            for path, own in spans.items()
        }

    @cached_property
    def _overlaps(self) -> dict[tuple[Path, int], int]:
        """Return, for a video and an episode, another episode that is given some of the same frames."""
        overlaps: dict[tuple[Path, int], int] = {}
        for path, spans in self._spans.items():
            reached, latest = -np.inf, -1
            for start, end, episode, rows in spans.values():
                if start < reached - 0.5 / self._fps:
                    overlaps |= {(path, episode): latest, (path, latest): episode}
                stop = min(start + rows / self._fps, np.inf if end is None else end)
                reached, latest = max((reached, latest), (stop, episode))
        return overlaps

    def _vetted(self, episode: int, video: Array) -> Array:
        """A video is opened only if the mapping takes it, so one that is left out may be absent."""
        if not isinstance(video, Video):
            return video
        header, spans = video_header(video.path), self._spans[video.path]
        if (other := self._overlaps.get((video.path, episode))) is not None:
            raise UnreadableEpisode(
                f"{self._table_problem} gives episodes {episode} and {other} the same frames of "
                f"{video.path}. {_MEND_TABLE}"
            )
        own, first, last = spans[episode], next(iter(spans.values())), next(reversed(spans.values()))
        # Spans that start late and end too late are all displaced, even those that lie within the video.
        for start, end, number, rows in [own, last] if first.start > 0.5 / self._fps else [own]:
            if end is not None and min(end, start + rows / self._fps) > header.seconds + 0.5 / self._fps:
                raise UnreadableEpisode(
                    f"{self._table_problem} puts episode {number} at {start:g} to {end:g} s of {video.path}, "
                    f"which is whole, and has no frame at {header.seconds:g} s or later. {_MEND_TABLE}"
                )

        def count(rate_hz: float) -> int:
            return header.frames or own.rows if own.end is None else round((own.end - own.start) * rate_hz)

        # Where the video has a frame for each row, they belong together whatever rate the metadata claims.
        relabelled = header.rate_hz and rates_differ(header.rate_hz, self._fps, 0.05)
        rate_hz = header.rate_hz if relabelled and count(header.rate_hz) == own.rows else self._fps
        return replace(video, rate_hz=rate_hz, shape=(count(rate_hz), *header.size, 3))

    def _extras_path(self, entry: dict[str, Any]) -> Path:
        return self._folder / EXTRAS_FILE.format(entry["episode_index"])

    def _episode_table(self) -> list[dict[str, Any]]:
        rows = []
        for path in sorted(self._folder.glob("meta/episodes/*/[!.]*.parquet")):
            with _reading(path), parquet.ParquetFile(path) as file:
                wanted = [name for name in file.schema_arrow.names if not name.startswith("stats/")]
                rows += [_checked(row) for row in file.read(wanted).to_pylist()]
        return sorted(rows, key=lambda row: row["episode_index"])

    def _episode_lines(self) -> list[dict[str, Any]]:
        with _reading(path := self._folder / "meta/episodes.jsonl"):
            return [_checked(json.loads(line)) for line in _text(path).split("\n") if line.strip()]

    def _path(self, template: str, entry: dict[str, Any], table: str, key: str = "") -> Path:
        with _reading(self._info_path):
            chunk = entry["episode_index"] // max(1, self._info.get("chunks_size", 1000))
            fields = {"video_key": key, "episode_index": entry["episode_index"], "episode_chunk": chunk}
            fields |= {
                "total_episodes": len(self._episodes),
                "chunk_index": chunk,
            }  # the last as in some v2.1
            for name in "chunk_index", "file_index":
                if (value := entry.get(f"{table}/{name}")) is not None:
                    fields[name] = value
            if unknown := [
                field[1] for field in _FIELD.finditer(self._info[template]) if field[1] not in fields
            ]:
                raise RobotstackError(
                    f"The {template} in {self._info_path} has the field {unknown[0]}, which its episodes do "
                    f"not give. Correct it, with {', '.join(fields)}."
                )
            name = _FIELD.sub(
                lambda field: str(fields[field[1]]).zfill(int(field[2] or 0)), self._info[template]
            )
        return _inside(self._folder, name, self._info_path)


@dataclass(frozen=True)
class _Pictures:
    """This column of frames stays on disk until a row is asked for."""

    folder: Path
    path: Path
    episode: int
    key: str
    shape: tuple[int, ...]
    dtype: np.dtype

    def __len__(self) -> int:
        return self.shape[0]

    def __getitem__(self, row: int) -> Any:
        with _reading(self.path):
            column = _picture_column(self.path, self.path.stat().st_mtime_ns, self.episode, self.key)
            if len(self.shape) > 1:
                return _values(column[row : row + 1], *self.shape[1:])[0].astype(self.dtype)
            cell = column[row].as_py()
            return cell["bytes"] or _inside(self.folder, cell["path"], self.path).read_bytes()


@lru_cache(8)
def _picture_column(path: Path, modified: int, episode: int, key: str) -> pa.ChunkedArray:
    return _episode_rows(path, episode, [key, "frame_index"])[key]


def _episode_rows(path: Path, episode: int, columns: list[str]) -> pa.Table:
    with path.open("rb") as file:
        table = parquet.read_table(file, columns=columns, filters=[("episode_index", "=", episode)])
    return table.sort_by("frame_index")


def _values(column: pa.ChunkedArray, *shape: int) -> np.ndarray:
    flat = column.combine_chunks()
    while pa.types.is_nested(flat.type) and hasattr(flat, "value_lengths"):
        if flat.null_count or len(flat.value_lengths().unique()) > 1:
            return np.empty(len(column), object)  # rows of different lengths can only be named
        flat = flat.flatten()
    return flat.to_numpy(zero_copy_only=False).reshape(len(column), *shape)


def _inside(folder: Path, name: str, origin: Path) -> Path:
    """Links may lead anywhere, since the hub's cache is made of them. Names may not."""
    if PurePosixPath(name).is_absolute() or ".." in PurePosixPath(name).parts:
        raise RobotstackError(f"{origin} names {name}, which is outside the dataset's folder. Correct it.")
    return folder / name


def _checked(entry: dict[str, Any]) -> dict[str, Any]:
    return entry | {name: int(entry[name]) for name in ("episode_index", "length")}


def _is_picture(feature: dict[str, Any]) -> bool:
    return feature["dtype"] in ("video", "image") or len(feature.get("shape") or ()) == 3


def _flat_names(names: Any) -> list[str]:
    """Names come as a list, as a list within a list, as {"motors": [...]} and as {"elbow": 2, ...}."""
    if isinstance(names, dict):
        numbered = all(isinstance(value, int) for value in names.values())
        names = sorted(names, key=names.__getitem__) if numbered else list(names.values())
    if isinstance(names, list):
        return [name for group in names for name in _flat_names(group)]
    return [] if names is None else [str(names)]
