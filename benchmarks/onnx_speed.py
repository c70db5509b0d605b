"""Exports runs, and compares each file with torch on a demonstration's frames: its actions and its speed.

python benchmarks/onnx_speed.py runs/act runs/bc runs/flow --data data/cube --python PYTHON

PYTHON runs the files. It needs only onnxruntime, and is best that of an environment with no torch.
"""

import subprocess
import sys
import tempfile
import time
from pathlib import Path

import numpy as np
import torch
import tyro

import robotstack as rs
from robotstack.serving.export import export_onnx, onnx_inputs

RUN_FILE = """
import importlib.util, os, sys, time, numpy
os.environ["ORT_DISABLE_TELEMETRY"] = "1"
import onnxruntime
options = onnxruntime.SessionOptions()
options.intra_op_num_threads, options.log_severity_level = int(sys.argv[1]), 3
session, inputs = onnxruntime.InferenceSession("policy.onnx", options), dict(numpy.load("inputs.npz"))
(actions,), started = session.run(["actions"], inputs), time.process_time()
for row in range(len(actions)):
    session.run(["actions"], {name: values[row : row + 1] for name, values in inputs.items()})
seconds = (time.process_time() - started) / len(actions)
numpy.savez("results.npz", actions=actions, seconds=seconds, torch=bool(importlib.util.find_spec("torch")))
"""


def main(runs: tuple[Path, ...], /, data: Path, python: str = sys.executable, frames: int = 20):
    episode, threads = rs.open_dataset(data)[-1], torch.get_num_threads()
    for run in runs:
        policy = rs.load_policy(run, device="cpu")
        observations = [
            rs.Observation(
                episode.qpos[row], {name: episode.image(name, row) for name in policy.info.cameras}
            )
            for row in episode.frame_rows[:: max(1, len(episode.frame_rows) // frames)]
        ]
        expected, started = [policy.predict(seen, seed=0) for seen in observations], time.process_time()
        for seen in observations:
            policy.predict(seen)
        seconds = (time.process_time() - started) / len(observations)
        with tempfile.TemporaryDirectory() as folder:
            export_onnx(run, file := Path(folder, "policy.onnx"))
            np.savez(f"{folder}/inputs.npz", **onnx_inputs(policy, observations))
            subprocess.run([python, "-c", RUN_FILE, str(threads)], cwd=folder, check=True)
            results = np.load(f"{folder}/results.npz")
            print(
                f"{policy.method}: {file.stat().st_size / 1e6:.0f} MB, within "
                f"{np.abs(results['actions'] - expected).max():.1e} of torch on {len(expected)} frames, "
                f"with torch {'present' if results['torch'] else 'absent'}. CPU time on {threads} threads: "
                f"{1e3 * results['seconds']:.0f} ms, and {1e3 * seconds:.0f} ms in torch.",
                flush=True,
            )


if __name__ == "__main__":
    tyro.cli(main)
