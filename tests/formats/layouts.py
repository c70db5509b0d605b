"""Writes other tools' files with h5py, OpenCV, Pillow and pyarrow, and none of our code."""

import io
import json
import shlex

import cv2
import h5py
import numpy as np
import pyarrow as pa
from PIL import Image
from pyarrow import parquet

import robotstack as rs
from tests.commands import call
from tests.data.aloha_files import picture, trajectory

ROWS = 6
FRAMES = np.stack([picture(row) for row in range(ROWS + 1)])  # one spare


def motion(width, seed=0, rows=ROWS):
    return trajectory(rows, width, seed).astype(np.float32)


def encoded(frames, suffix=".jpg"):
    """As OpenCV encodes them: it takes them for BGR."""
    return [cv2.imencode(suffix, np.ascontiguousarray(frame))[1].ravel() for frame in frames]


def padded(rows):
    return np.stack([np.pad(row, (0, max(map(len, rows)) - len(row))) for row in rows])


def strings(rows):
    return np.array([row.tobytes() for row in rows])


def ragged(rows):
    array = np.empty(len(rows), h5py.vlen_dtype(np.uint8))
    for number, row in enumerate(rows):
        array[number] = row
    return array


def hdf5(path, arrays, attributes=None, **options):
    """`attributes` are by group."""
    path.parent.mkdir(parents=True, exist_ok=True)
    with h5py.File(path, "w") as file:
        for name, values in arrays.items():
            file.create_dataset(name, data=values, **options)
        for group, values in (attributes or {}).items():
            file[group].attrs.update(values)
    return path


def aloha(seed=0, **changes):
    qpos = motion(14, seed)
    return {
        "action": qpos + 0.01,
        "observations/qpos": qpos,
        "observations/images/top": FRAMES[:ROWS],
    } | changes


def lerobot(folder, vectors, pictures, names=None, fps=15):
    """Version 2.1, with one episode. `pictures` gives each feature's dtype and declared shape."""

    def cell(frame, dtype):
        Image.fromarray(frame).save(buffer := io.BytesIO(), "PNG")
        return {"bytes": buffer.getvalue(), "path": None} if dtype == "image" else frame.tolist()

    columns = {key: values.tolist() for key, values in vectors.items()}
    columns |= {key: [cell(frame, dtype) for frame in FRAMES[:ROWS]] for key, (dtype, _) in pictures.items()}
    features = {key: {"dtype": dtype, "shape": shape} for key, (dtype, shape) in pictures.items()}
    for key, values in vectors.items():
        features[key] = {"dtype": "float32", "shape": values.shape[1:] or [1], "names": names}
    for name in "meta", "data":
        (folder / name).mkdir(parents=True)
    table = pa.table(columns | {"frame_index": range(ROWS), "episode_index": [0] * ROWS})
    parquet.write_table(table, folder / "data/0.parquet")
    info = {"codebase_version": "v2.1", "fps": fps, "features": features, "total_episodes": 1}
    (folder / "meta/info.json").write_text(json.dumps(info | {"data_path": "data/{episode_index}.parquet"}))
    entry = {"episode_index": 0, "tasks": ["wipe the table"], "length": ROWS}
    (folder / "meta/episodes.jsonl").write_text(json.dumps(entry))
    return folder


def convert(source, capsys, **answers):
    """As a user would: gives a flag only if a refusal asks for it, or runs the command that it prints."""
    command = ["data", "convert", source, source.parent / "converted"]
    for _ in range(3):
        status = call(*command)
        said = "".join(capsys.readouterr())
        if status == 0:
            return rs.open_dataset(command[3]), said
        assert "damaged" not in said
        if printed := [line for line in said.splitlines() if line.startswith("  robotstack ")]:
            command = shlex.split(printed[0])[1:]
        for name in [name for name in answers if f"--{name.replace('_', '-')}" in said]:
            command += [f"--{name.replace('_', '-')}", answers.pop(name)]
    raise AssertionError(said)


def assert_holds(episode, action, qpos, cameras, rate):
    np.testing.assert_allclose(episode.action, action, atol=1e-6)
    np.testing.assert_allclose(episode.qpos, qpos, atol=1e-6)
    assert (sorted(episode.cameras), episode.rate_hz) == (sorted(cameras), rate)
    for camera in cameras:
        for row in range(len(episode)):
            assert np.abs(episode.image(camera, row).astype(int) - FRAMES[row]).mean() < 4
