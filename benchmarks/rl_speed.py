"""DrQ-v2 with Hu's settings: its update, its whole loop, and where a step's time goes.

python benchmarks/rl_speed.py --encoder resnet50
"""

import statistics
import tempfile
import time
from pathlib import Path

import numpy as np
import torch
import tyro
from workload import Workload, milliseconds

import robotstack as rs
from robotstack.core.files import read_jsonl
from robotstack.methods.drqv2.learner import DrqLearner
from robotstack.methods.drqv2.policy import Agent
from robotstack.policies.acceleration import Accelerator
from robotstack.policies.info import PolicyInfo
from robotstack.training.recipes import make_config, train
from robotstack.training.rl.collector import ObservationEncoder
from robotstack.training.rl.replay import ReplayBuffer


def make_learner(spec, encoder, eager):
    config, camera = make_config("drqv2", preset="hu"), spec.default_cameras[0]
    info = PolicyInfo({camera: spec.cameras[camera]}, (), spec.action_names, spec=spec)
    agent = Agent(config.model, info, rs.make_encoder(encoder)).run_on(Accelerator(eager=eager))
    layout = ObservationEncoder(agent).layout(spec.episode_steps)
    buffer = ReplayBuffer(layout, 100, agent.accelerator.device)
    buffer.add({name: torch.rand(100, *shape).to(dtype) for name, (shape, dtype) in layout.items()})
    return DrqLearner(agent, config, buffer)


def time_split(robot, learner, work):
    """Milliseconds a decision, each part timed alone."""
    camera, encode = robot.spec.default_cameras[0], ObservationEncoder(learner.agent)
    robot.reset(0)
    seen, started = robot.observe([camera]), time.perf_counter()
    for action in np.random.default_rng(0).uniform(-1, 1, (50, len(robot.spec.action_names))):
        robot.act(action)
    return {
        "physics": (time.perf_counter() - started) / 50 * 1e3,
        "rendering": milliseconds(lambda: robot.observe([camera]), work),
        "encoding": milliseconds(lambda: encode([seen]), work),
        "updates": milliseconds(lambda: learner.update(0.1), work) / learner.config.update_every,
    }


def loop_rate(steps, **settings):
    """Simulator steps a second in the second half of a run, when updates have long begun."""
    with tempfile.TemporaryDirectory() as out:
        quiet = {"eval_episodes": 0, "seed_steps": 0, "log_every": 1, "checkpoint_every": steps}
        train(make_config("drqv2", preset="hu", out=out, steps=steps, **quiet, **settings))
        rows = [row for row in read_jsonl(Path(out) / "metrics.jsonl") if row["step"] > steps / 2]
    return statistics.median(row["steps_a_second"] for row in rows)


def main(task: str = "metaworld/door-open", encoder: str = "resnet18"):
    work = Workload()
    print(f"{Accelerator()}, torch {torch.__version__}, {task}, {encoder}")
    with rs.make_robot(task) as robot:
        learner = make_learner(robot.spec, encoder, eager=True)
        split = time_split(robot, learner, work)
        print("A decision, eager:", ", ".join(f"{part} {taken:.1f} ms" for part, taken in split.items()))
        if work.device != "cuda":
            return
        graphed = make_learner(robot.spec, encoder, eager=False)
    eager, fast = (
        split["updates"] * learner.config.update_every,
        milliseconds(lambda: graphed.update(0.1), work),
    )
    print(f"An update: eager {eager:.2f} ms, CUDA graph {fast:.2f} ms, {eager / fast:.1f} times as fast")
    eager = loop_rate(2000, robot=task, encoder=encoder, eager=True, workers=1)
    fast = loop_rate(20_000, robot=task, encoder=encoder)
    print(
        f"Steps a second: one eager simulator {eager:.0f}, ours {fast:.0f}, {fast / eager:.1f} times as many"
    )


if __name__ == "__main__":
    tyro.cli(main)
