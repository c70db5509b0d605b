"""Runs in LeRobot's own environment: `python lerobot_side.py JOB FOLDER NPZ`."""

import runpy
import sys
import tomllib
from pathlib import Path

import numpy as np
import torch
from lerobot.datasets.lerobot_dataset import LeRobotDataset

CAMERA = "observation.images.top"


def read(folder, file):
    dataset = LeRobotDataset("local/export", root=folder, video_backend="pyav")
    rows = [dataset[index] for index in range(len(dataset))]
    keys = ("action", "observation.state", "episode_index", *dataset.meta.camera_keys)
    arrays = {key: torch.stack([row[key] for row in rows]).numpy() for key in keys}
    names = dataset.features["action"]["names"] or []
    np.savez(file, task=[row["task"] for row in rows], names=names, **arrays)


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


def record(folder, file):
    """Two episodes of LeRobot's own driver for the arm.toml beside `file`, moved to the given ticks."""
    import draccus
    from lerobot.robots import RobotConfig, make_robot_from_config, so_follower  # noqa: F401
    from lerobot.utils.feature_utils import build_dataset_frame, hw_to_dataset_features

    runpy.run_path(Path(__file__).parents[1] / "robots/lerobot_motors.py")
    settings = tomllib.loads(Path(file).with_name("arm.toml").read_text())["robot"]
    robot = make_robot_from_config(draccus.decode(RobotConfig, settings))
    robot.connect(calibrate=False)
    features = hw_to_dataset_features(robot.action_features, "action")
    features |= hw_to_dataset_features(robot.observation_features, "observation")
    dataset = LeRobotDataset.create("local/arm", 30, features=features, root=folder, robot_type=robot.name)
    for episode in np.split(np.load(file)["ticks"], 2):
        for ticks in episode:
            robot.bus.sync_write(
                "Goal_Position", dict(zip(robot.bus.motors, ticks, strict=True)), normalize=False
            )
            seen = robot.get_observation()
            frame = build_dataset_frame(features, seen, "observation") | build_dataset_frame(
                features, seen, "action"
            )
            dataset.add_frame(frame | {"task": "hold still"})
        dataset.save_episode()
    dataset.finalize()


def predict(folder, file):
    from lerobot.policies.act.modeling_act import ACTPolicy
    from lerobot.policies.factory import make_pre_post_processors

    given, policy = np.load(file), ACTPolicy.from_pretrained(folder)
    before, after = make_pre_post_processors(policy.config, folder)
    image = torch.from_numpy(given["image"]).permute(2, 0, 1) / 255
    batch = before({"observation.state": torch.from_numpy(given["state"]), "observation.images.front": image})
    np.savez(file, actions=after(policy.predict_action_chunk(batch))[0].numpy())


if __name__ == "__main__":
    {"read": read, "write": write, "record": record, "predict": predict}[sys.argv[1]](*sys.argv[2:])
