"""A decision of DrQ-v2 or ROT from pixels: its parts, their share of a core's peak, and the whole loop.

python benchmarks/rl_speed.py --method rot --preset recommended
python benchmarks/rl_speed.py --no-parts --rounds 1 --before /path/to/an/earlier/checkout
"""

import os
import statistics
import subprocess
import sys
import tempfile
import time
from dataclasses import dataclass
from pathlib import Path
from typing import Literal

import numpy as np
import torch
import tyro
from torch.utils.flop_counter import FlopCounterMode
from workload import Workload, milliseconds

import robotstack as rs
from robotstack.core.files import read_jsonl
from robotstack.encoders.cpu_kernels import cpu_threads
from robotstack.policies.acceleration import Accelerator
from robotstack.policies.info import PolicyInfo
from robotstack.runtime.pool import Pool, core_count
from robotstack.training.recipes import find_method, make_config
from robotstack.training.rl.collector import ObservationEncoder
from robotstack.training.rl.replay import ReplayBuffer

HERE = Path(rs.__file__).parents[1]
# Twelve independent chains of fused multiply-adds keep both of a core's units busy, and touch no memory.
_PEAK = """
#include <stdio.h>
#include <time.h>
typedef float vector __attribute__((vector_size(__BIGGEST_ALIGNMENT__)));
int main(int count, char **words) {
    vector sums[12], total = {0};
    for (int i = 0; i < 12; i++) sums[i] = total + (float)(i + count);
    clock_t start = clock();
    for (long k = 0; k < 50000000; k++)
        _Pragma("GCC unroll 12") for (int i = 0; i < 12; i++) sums[i] = sums[i] * 0.999f + 0.001f;
    double seconds = (double)(clock() - start) / CLOCKS_PER_SEC;
    for (int i = 0; i < 12; i++) total += sums[i];
    printf("%f %f", 5e7 * 12 * 2 * sizeof(vector) / sizeof(float) / seconds, total[0]);
}
"""


def peak_flops(folder, cores):
    """Of so many cores at once, in float32. Virtual ones may share their units. It takes a C compiler."""
    program = folder / "peak"
    compiler = ["cc", "-O2", "-march=native", "-ffp-contract=fast", "-x", "c", "-", "-o", program]
    subprocess.run(compiler, input=_PEAK, text=True, check=True)

    def together():
        running = [subprocess.Popen(program, stdout=subprocess.PIPE) for _ in range(cores)]
        return sum(float(each.communicate()[0].split()[0]) for each in running)

    return max(together() for _ in range(10))


def flops(call):
    """Those of products and convolutions. Frozen layers skip their packed kernels while gradients are on."""
    with FlopCounterMode(display=False) as counter:
        call()
    return counter.get_total_flops()


def run_in(checkout, *words):
    command = [sys.executable, "-m", "robotstack", *map(str, words)]
    paths = filter(None, [str(checkout.resolve()), os.environ.get("PYTHONPATH")])
    env = os.environ | {"PYTHONPATH": os.pathsep.join(paths)}
    subprocess.run(command, cwd=checkout, env=env, check=True, stdout=subprocess.DEVNULL)


@dataclass(frozen=True)
class Benchmark:
    """Print a line for each measurement."""

    method: Literal["drqv2", "rot"] = "drqv2"
    preset: str = "hu"
    task: str = "metaworld/door-open"
    encoder: str = "resnet18"
    side: int = 224
    """Of the frames, in pixels."""
    parts: bool = True
    """Time each part alone. On a CPU that is one thread's CPU time, which other programs hardly change."""
    calls: int = 2
    """Of each part, in each of five rounds."""
    rounds: int = 0
    """Time a real training over so many episodes of each worker, once updates have begun."""
    before: Path | None = None
    """A checkout of an earlier release, whose training is timed with the same flags."""

    def run(self):
        print(f"{Accelerator()}, {core_count()} cores, torch {torch.__version__}, {self}", flush=True)
        size = self.side, self.side
        with tempfile.TemporaryDirectory() as name, rs.make_robot(self.task, image_size=size) as robot:
            folder, shown = Path(name), ()
            if find_method(self.method).needs_demonstrations:
                flags = [
                    "--robot",
                    self.task,
                    "--episodes",
                    1,
                    "--image-size",
                    *size,
                    "--out",
                    folder / "data",
                ]
                run_in(self.before or HERE, "record", *flags)  # a release cannot open later episodes
                shown = rs.open_dataset(folder / "data")
            if self.parts:
                with cpu_threads(1):
                    self.time_parts(robot, shown, folder)
            if self.rounds:
                self.time_loops(robot.spec, folder)

    def learner(self, spec, shown, eager):
        config, method = make_config(self.method, preset=self.preset), find_method(self.method)
        cameras = {camera: spec.cameras[camera] for camera in spec.default_cameras}
        info = PolicyInfo(cameras, spec.joint_names, spec.action_names, spec=spec)
        agent = method.policy_class(config.model, info, rs.make_encoder(self.encoder))
        layout = ObservationEncoder(agent.run_on(Accelerator(eager=eager))).layout(spec.episode_steps)
        buffer = ReplayBuffer(layout, 100, agent.accelerator.device)
        buffer.add({name: torch.rand(100, *shape).to(dtype) for name, (shape, dtype) in layout.items()})
        return method.learner_class(agent, config, buffer, shown)

    def time_parts(self, robot, shown, folder):
        on_gpu, cameras = Accelerator().on_gpu, robot.spec.default_cameras
        work = Workload(warm_up=10 if on_gpu else 1, calls=self.calls)
        clock = time.perf_counter if on_gpu else time.process_time
        robot.reset(0)
        seen, random = robot.observe(cameras), np.random.default_rng(0)
        for eager in (True, False) if on_gpu else (True,):
            learner = self.learner(robot.spec, shown, eager)
            encode, share = ObservationEncoder(learner.agent), 1 / learner.config.update_every
            parts = {
                "physics": lambda: robot.act(random.uniform(-1, 1, len(robot.spec.action_names))),
                "rendering": lambda: robot.observe(cameras),
                "encoding": lambda encode=encode: encode([seen]),
                "updates": lambda learner=learner: learner.update(0.1),
            }
            taken = {part: milliseconds(call, work, clock) for part, call in parts.items()}
            taken["updates"] *= share
            listed = ", ".join(f"{part} {own:.1f} ms" for part, own in taken.items())
            print(f"A decision, {'eager' if eager else 'as CUDA graphs'}: {listed}", flush=True)
        if on_gpu:
            return
        frames = torch.tensor(np.array([seen.images[camera] for camera in cameras]))
        peak, together = peak_flops(folder, 1), peak_flops(folder, core_count())
        counts = {"encoding": flops(lambda: learner.agent.encoder.pooled(frames))}
        counts["updates"] = flops(parts["updates"]) * share
        for part, count in counts.items():
            reached = count / taken[part] * 1e3 / peak
            print(f"{part}: {count / 1e9:.2f} GFLOP a decision, at {reached:.0%} of {peak / 1e9:.0f} GFLOP/s")
        least = sum(counts.values()) / together * 1e3 + (taken["physics"] + taken["rendering"]) / core_count()
        print(f"At all cores' peak of {together / 1e9:.0f} GFLOP/s, a decision would take {least:.0f} ms")

    def time_loops(self, spec, folder):
        checkouts = {"this checkout": HERE}
        checkouts |= {str(self.before): self.before} if self.before else {}
        taken = []
        for number, (name, checkout) in enumerate(checkouts.items()):
            taken.append(self.time_loop(spec, checkout, folder / "data", folder / str(number)))
            ratio = f", {taken[-1] / taken[0]:.2f} times as long" if number else ""
            print(f"A decision in the whole loop of {name}: {taken[-1]:.1f} ms{ratio}", flush=True)

    def time_loop(self, spec, checkout, data, out):
        workers, attempts = Pool().size, make_config(self.method, preset=self.preset).attempts
        steps = workers * spec.episode_steps * spec.action_repeat  # in a round
        first = -(-attempts // workers) * steps  # before which nothing can be learned
        last = first + self.rounds * steps
        flags = ["--preset", self.preset, "--encoder", self.encoder, "--workers", workers, "--out", out]
        flags += ["--seed-steps", first, "--steps", last, "--checkpoint-every", last, "--log-every", 1]
        flags += ["--select-episodes", 0, "--eval-episodes", 0]
        if data.exists():
            flags += ["--data", data, "--bc-updates", 1]
        else:
            flags += ["--robot", self.task, "--image-size", self.side, self.side]
        run_in(checkout, "train", self.method, *flags)
        rates = [row["steps_a_second"] for row in read_jsonl(out / "metrics.jsonl") if row["step"] > first]
        return 1e3 * spec.action_repeat / statistics.median(rates)


if __name__ == "__main__":
    tyro.cli(Benchmark).run()
