"""Runs in LeRobot's own environment: `python lerobot_side.py read|write FOLDER NPZ`."""

import sys

import numpy as np
import torch
from lerobot.datasets.lerobot_dataset import LeRobotDataset

CAMERA = "observation.images.top"


def read(folder, file):
    dataset = LeRobotDataset("local/export", root=folder, video_backend="pyav")
    rows = [dataset[index] for index in range(len(dataset))]
    arrays = {
        key: torch.stack([row[key] for row in rows]).numpy() for key in ("action", "episode_index", CAMERA)
    }
    np.savez(file, task=[row["task"] for row in rows], **arrays)


def write(folder, file):
    given = np.load(file)
    vector = {"dtype": "float32", "shape": given["action"].shape[1:], "names": None}
    video = {"dtype": "video", "shape": given["frames"].shape[1:], "names": ["height", "width", "channels"]}
    features = {"action": vector, "observation.state": vector, CAMERA: video}
    dataset = LeRobotDataset.create("local/theirs", 30, features=features, root=folder)
    for rows in np.split(np.arange(len(given["action"])), np.cumsum(given["lengths"])[:-1]):
        for row in rows:
            frame = {"action": given["action"][row], "observation.state": given["action"][row]}
            dataset.add_frame(frame | {CAMERA: given["frames"][row], "task": str(given["task"])})
        dataset.save_episode()
    dataset.finalize()


if __name__ == "__main__":
    {"read": read, "write": write}[sys.argv[1]](*sys.argv[2:])
