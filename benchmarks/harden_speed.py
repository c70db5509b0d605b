"""What a hardened run adds to a prediction, for each fixed camera, on one core.

python benchmarks/harden_speed.py RUN DATA
"""

import sys
import time

import numpy as np
import torch

import robotstack as rs
from robotstack.data.episode import seen_rows


def main(run: str, data: str) -> None:
    torch.set_num_threads(1)
    policy, episode = rs.load_policy(run, device="cpu"), rs.open_dataset(data)[0]
    if not hasattr(policy, "scene_filter"):
        sys.exit(f"{run} has no scene filter. Give a run that `robotstack harden` wrote.")
    poses = torch.tensor(episode.qpos[:, : len(policy.info.joint_names)], dtype=torch.float32)
    changes = {
        "as recorded": lambda frame: frame,
        "darker": lambda frame: frame // 4 * 3,
        "darker, and the camera moved": lambda frame: np.roll(frame // 4 * 3, (5, -7), (0, 1)),
    }
    for camera, camera_filter in policy.scene_filter.cameras.items():
        rows = seen_rows(episode, [camera])[:40]
        for name, change in changes.items():
            seconds = []
            for row in [*rows] * 3:
                frame = torch.tensor(change(episode.image(camera, int(row))))
                started = time.process_time()
                camera_filter(frame, poses[row])
                seconds.append(time.process_time() - started)
            median, slow = np.percentile(seconds, [50, 95]) * 1000
            print(f"{camera}, {name}: {median:.1f} ms of CPU time, and {slow:.1f} at the 95th percentile")


if __name__ == "__main__":
    main(*sys.argv[1:])
