"""Other tools' datasets, built from their descriptions with none of our code."""

import io
import json
import pickle

import av
import h5py
import numpy as np
import pyarrow as pa
from PIL import Image
from pyarrow import parquet

from tests.data.aloha_files import SIZE, picture, trajectory

LENGTHS = (7, 5, 6)
TEXT = '=Put the <b>mug</b> down, "gently" é'
NAMES = ["shoulder", "elbow", "gripper"]
FPS = 30


def actions(number, width=3):
    return trajectory(LENGTHS[number], width, number).astype(np.float32)


def frames(number):
    """Their grey counts on through the dataset, so that a frame of another episode shows."""
    return np.stack([picture(sum(LENGTHS[:number]) + row) for row in range(LENGTHS[number])])


def write_video(path, pictures):
    path.parent.mkdir(parents=True, exist_ok=True)
    with av.open(path, "w", options={"movflags": "faststart"}) as container:
        stream = container.add_stream("libx264", FPS, {"g": "4", "crf": "10"})
        stream.height, stream.width = SIZE
        for image in pictures:
            container.mux(stream.encode(av.VideoFrame.from_ndarray(image, format="rgb24")))
        container.mux(stream.encode())


def _table(number, stills):
    rows = LENGTHS[number]
    columns = {"action": actions(number).tolist(), "observation.state": (actions(number) * 0.9).tolist()}
    columns |= {"frame_index": range(rows), "episode_index": [number] * rows, "language": ["x"] * rows}
    if stills:
        encoded = [io.BytesIO() for _ in range(rows)]
        for image, buffer in zip(frames(number), encoded, strict=True):
            Image.fromarray(image).save(buffer, "PNG")
        columns["observation.images.top"] = [
            {"bytes": buffer.getvalue(), "path": "x.png"} for buffer in encoded
        ]
    return pa.table(columns)


def _write_table(path, table):
    path.parent.mkdir(parents=True, exist_ok=True)
    parquet.write_table(table, path)


def lerobot(folder, version="v3.0", stills=False):
    key, numbers = "observation.images.top", range(len(LENGTHS))
    vector = {"dtype": "float32", "shape": [3], "names": NAMES if version == "v3.0" else {"motors": NAMES}}
    camera = {"dtype": "image" if stills else "video", "shape": [*SIZE, 3]}
    features = {"action": vector, "observation.state": vector, key: camera, "language": {"dtype": "string"}}
    info = {
        "codebase_version": version,
        "fps": FPS,
        "features": features,
        "total_episodes": 3,
        "chunks_size": 2,
    }
    episodes = [{"episode_index": number, "tasks": [TEXT], "length": LENGTHS[number]} for number in numbers]
    if version == "v3.0":
        file = "chunk-{chunk_index:03d}/file-{file_index:03d}"
        info |= {"data_path": f"data/{file}.parquet", "video_path": f"videos/{{video_key}}/{file}.mp4"}
        _write_table(
            folder / "data/chunk-000/file-000.parquet", pa.concat_tables(_table(n, stills) for n in numbers)
        )
        write_video(
            folder / f"videos/{key}/chunk-000/file-000.mp4", np.concatenate(list(map(frames, numbers)))
        )
        for number, row in enumerate(episodes):
            row |= {
                f"{part}/{name}_index": 0 for part in ("data", f"videos/{key}") for name in ("chunk", "file")
            }
            row[f"videos/{key}/from_timestamp"] = sum(LENGTHS[:number]) / FPS
            row[f"videos/{key}/to_timestamp"] = sum(LENGTHS[: number + 1]) / FPS
        _write_table(folder / "meta/episodes/chunk-000/file-000.parquet", pa.Table.from_pylist(episodes))
    else:
        info["data_path"] = "data/chunk-{episode_chunk:03d}/episode_{episode_index:06d}.parquet"
        info["video_path"] = "videos/chunk-{episode_chunk:03d}/{video_key}/episode_{episode_index:06d}.mp4"
        for number in numbers:
            fields = {"episode_chunk": number // 2, "episode_index": number, "video_key": key}
            _write_table(folder / info["data_path"].format(**fields), _table(number, stills))
            write_video(folder / info["video_path"].format(**fields), frames(number))
        (folder / "meta").mkdir()
        (folder / "meta/episodes.jsonl").write_text("".join(json.dumps(row) + "\n" for row in episodes))
    (folder / "meta/info.json").write_text(json.dumps(info))
    return folder


def robomimic(path):
    with h5py.File(path, "w") as file:
        file.create_group("data").attrs["env_args"] = json.dumps(
            {"env_name": "Lift", "env_kwargs": {"control_freq": 20}}
        )
        for number, name in enumerate(("demo_1", "demo_2", "demo_10")):
            demo = file.create_group(f"data/{name}")
            demo["actions"], demo["states"], demo["rewards"] = (
                actions(number),
                actions(number, 8),
                actions(number)[:, 0],
            )
            demo["obs/robot0_eef_pos"], demo["obs/object"] = actions(number) * 0.9, actions(number, 10)
            demo.create_dataset("obs/top_image", data=frames(number), compression="gzip")
    return path


def d4rl(path):
    ends = np.cumsum(LENGTHS) - 1
    with h5py.File(path, "w") as file:
        for name, width in ("actions", 9), ("observations", 60):
            file[name] = np.concatenate([actions(number, width) for number in range(3)])
        file["rewards"] = np.zeros(sum(LENGTHS))
        file["terminals"], file["timeouts"] = (np.arange(sum(LENGTHS)) == end for end in ends[:2])
    return path


def r3m(path, width=3):
    episodes = [
        {
            "images": frames(n),
            "actions": actions(n, width),
            "observations": actions(n, 39),
            "rewards": np.zeros(rows),
        }
        for n, rows in enumerate(LENGTHS)
    ]
    path.write_bytes(pickle.dumps(episodes))
    return path


def hu(path):
    """Three frames are stacked, and only the newest is the row's."""
    stacks = [
        np.concatenate([0 * frames(n), 0 * frames(n), frames(n)], 3).transpose(0, 3, 1, 2) for n in range(3)
    ]
    rest = [[actions(n, width) for n in range(3)] for width in (39, 3, 1)]
    path.write_bytes(pickle.dumps([stacks, *rest]))
    return path
