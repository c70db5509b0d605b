"""Steps a second of our rollouts of a chunked ACT, beside a loop over gym-aloha's `step`.

python benchmarks/rollout_speed.py runs/demo/run
"""

import time

import numpy as np
import tyro

from robotstack.core.process import Child
from robotstack.runtime.policy_runner import load_runner
from robotstack.runtime.pool import Pool, Rollout


def gym_aloha(connection, steps):
    """It runs no policy, and renders its scene as shipped."""
    import gym_aloha.env

    environment = gym_aloha.env.AlohaEnv("transfer_cube", obs_type="pixels_agent_pos")
    action = environment.reset(seed=0)[0]["agent_pos"]
    started = time.perf_counter()
    for _ in range(steps):
        environment.step(np.asarray(action))
    connection.send(steps / (time.perf_counter() - started))


def ours(actor, quality, episodes):
    """One worker, as gym-aloha's loop has one simulator. The policy's time is included."""
    scene = actor.scene(None, quality=quality)
    with Pool(1) as pool:
        list(actor.run(pool, [Rollout(scene, 0, actor.interface)]))  # compiles the scene
        started = time.perf_counter()
        outcomes = list(actor.run(pool, [Rollout(scene, seed, actor.interface) for seed in range(episodes)]))
        return sum(outcome.steps for outcome in outcomes) / (time.perf_counter() - started)


def main(run: str, /, episodes: int = 10, peer_steps: int = 100):
    from rollout_speed import gym_aloha  # by its module's name, so that the child can find it

    with Child("gym-aloha", gym_aloha, peer_steps, env={"MUJOCO_GL": "egl"}) as peer:
        theirs = peer.receive()
    print(f"gym-aloha, full quality: {theirs:.1f} steps a second")
    actor = load_runner(run)
    for quality in ("fast", "full"):
        rate = ours(actor, quality, episodes)
        print(f"robotstack, {quality} quality: {rate:.0f} steps a second, {rate / theirs:.0f} times as many")


if __name__ == "__main__":
    tyro.cli(main)
