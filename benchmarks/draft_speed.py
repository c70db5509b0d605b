"""Milliseconds of CPU time for a frame, at `fast` and at `draft` quality.

python benchmarks/draft_speed.py
"""

import time

import tyro

import robotstack as rs

TASKS = ("aloha/transfer_cube", "metaworld/button-press-topdown", "kitchen/sdoor_open")


def milliseconds(task, quality, side, frames):
    with rs.make_robot(task, quality=quality, image_size=(side, side)) as robot:
        robot.reset(0)
        cameras = robot.spec.default_cameras[:1]
        robot.observe(cameras)
        started = time.process_time()
        for _ in range(frames):
            robot.observe(cameras)
        return (time.process_time() - started) / frames * 1e3


def main(side: int = 112, frames: int = 20):
    print("| Task | `fast` | `draft` |\n|---|---|---|")
    for task in TASKS:
        times = (milliseconds(task, quality, side, frames) for quality in ("fast", "draft"))
        print(f"| `{task}` |", *(f"{own:.1f} |" for own in times), flush=True)


if __name__ == "__main__":
    tyro.cli(main)
