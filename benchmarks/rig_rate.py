"""The control loop's timing, in real time, on a virtual rig with four buses and four cameras of 640 x 480.

python benchmarks/rig_rate.py
"""

import tempfile
import time
from contextlib import closing
from pathlib import Path

import numpy as np
import psutil
import tyro

import robotstack as rs
from robotstack.core.chunks import ChunkExecutor, Execution
from robotstack.hardware.virtual.launch import virtual_rig
from robotstack.hardware.virtual.options import VirtualOptions
from robotstack.runtime.demonstrations import FrameOptions
from robotstack.runtime.live_recording import LiveRecording
from robotstack.runtime.predictor import ProcessPredictor
from robotstack.runtime.session import Session


def busy_policy():
    def predict(observation):
        started = time.perf_counter()
        while time.perf_counter() - started < 0.1:
            pass
        return np.tile(observation.qpos, (100, 1))

    return predict


def private_megabytes():
    processes = [psutil.Process(), *psutil.Process().children()]
    return sum((size := process.memory_info()).rss - size.shared for process in processes) / 1e6


def timing(times):
    gaps = np.diff(times)
    rate, share, worst = 1 / gaps.mean(), np.mean(gaps <= 0.025), gaps.max() * 1e3
    return f"{rate:.2f} Hz, {share:.2%} of ticks within 25 ms, the worst {worst:.0f} ms"


def record(rig, folder, steps):
    """Returns the memory of all processes, with the episode still unsaved."""
    with Session(rig.path, yes=True) as session:
        recording = LiveRecording(session, folder, FrameOptions())
        played = recording.play(session.person("leader"), 0, steps)
        memory = private_megabytes()
        recording.keep(played, 0, "leader")
    return memory


def main(seconds: int = 60):
    from rig_rate import busy_policy  # by its module's name, so that the child can find it

    options = VirtualOptions(image_size=(480, 640), rendered=False, speed=1.0)
    with tempfile.TemporaryDirectory() as folder, virtual_rig(f"{folder}/rig.toml", options) as rig:
        short, long = (record(rig, Path(folder), length * 50) for length in (seconds // 6, seconds))
        episode = rs.open_dataset(folder)[1]
        print(f"Recording {seconds} s: {timing(episode.times)}")
        for camera in episode.cameras:
            stored, times = np.ptp(episode.frame_index(camera)), episode.frame_times(camera)
            print(f"  {camera}: {stored} frames stored, where 30 fps makes {np.ptp(times) * 30:.0f}")
        print(f"  Memory: {short:.0f} MB after {seconds // 6} s, and {long:.0f} MB after {seconds} s")
        with Session(rig.path, yes=True) as session:
            robot, times = session.robot, []
            session.robot.leaders()
            with closing(ProcessPredictor(busy_policy, 14, robot.clock, robot.cameras.rings)) as predictor:
                predictor.warm_up(robot.observe(robot.spec.cameras))
                executor = ChunkExecutor(predictor, (), robot.spec, Execution(horizon=10))
                session.play(
                    executor, 0, seconds * 50, consume=lambda step: times.append(step.observation.time)
                )
        print(
            f"Deploying a policy of 100 ms, every 10 steps: {timing(times)}, {executor.held_steps} steps held"
        )


if __name__ == "__main__":
    tyro.cli(main)
