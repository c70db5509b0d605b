"""What a flow policy is for: demonstrations that disagree, and chunks that arrive late.

python benchmarks/flow_policy.py obstacle
python benchmarks/flow_policy.py seams runs/flow --latency 10
"""

from pathlib import Path

import numpy as np
import torch
import tyro

import robotstack as rs
from robotstack.core.chunks import ChunkExecutor, Execution, InlinePredictor
from robotstack.core.loop import judge
from robotstack.core.seeds import EVALUATION_SEED
from robotstack.policies.info import PolicyInfo
from robotstack.runtime.environments import env_for
from robotstack.testing.policy import untrained_policy

STEPS = 20
RADIUS = 0.5


def demonstrations(random, count):
    """From near (-1, 0) to (1, 0), round an obstacle at the origin. Half pass above it, and half below."""
    progress = np.linspace(0, 1, STEPS)[:, None]
    starts = random.normal([-1, 0], 0.05, (count, 1, 2))
    paths = starts + progress * ([1, 0] - starts)
    paths[..., 1] += np.resize([1, -1], (count, 1)) * np.sin(np.pi * progress[:, 0])
    paths = torch.tensor(paths).float()
    padded = torch.zeros(count, STEPS, dtype=torch.bool)
    return {"qpos": paths[:, 0], "state": torch.zeros(count, 0), "actions": paths, "padded": padded}


def passing_distances(seed=0, updates=600, starts=100):
    """For flow and for ACT's network under a squared error: each path's least distance, negative below."""
    info, random = PolicyInfo({}, ("x", "y"), ("x", "y")), np.random.default_rng(seed)
    size = {"chunk": STEPS, "width": 32, "heads": 2, "feed_forward": 64, "encoder_layers": 1, "dropout": 0}
    flow = untrained_policy("flow", info=info, decoder_layers=2, ema_decay=0.99, **size)
    regression = untrained_policy("act", info=info, cvae_layers=0, **size)
    losses = {
        flow: lambda batch: flow.losses(batch)["loss"],
        regression: lambda batch: (regression(batch) - regression.targets(batch)).square().mean(),
    }
    results = []
    for policy, loss in losses.items():
        shown = demonstrations(random, 1000)
        policy.fit_scales(
            shown["qpos"].numpy(), shown["state"].numpy(), shown["actions"].flatten(0, 1).numpy()
        )
        optimiser = torch.optim.Adam(policy.train().parameters(), lr=2e-3)
        for _ in range(updates):
            optimiser.zero_grad()
            loss(demonstrations(random, 16)).backward()
            optimiser.step()
        points = demonstrations(random, starts)["qpos"].numpy()
        paths = np.array([policy.predict(rs.Observation(point), seed=n) for n, point in enumerate(points)])
        results.append(np.linalg.norm(paths, axis=2).min(1) * np.sign(paths[:, STEPS // 2, 1]))
    return results


def obstacle(seed: int = 0):
    for name, distances in zip(["Flow", "Regression"], passing_distances(seed), strict=True):
        above, below = np.sum(distances > RADIUS), np.sum(distances < -RADIUS)
        print(f"{name}: {above} above, {below} below, {len(distances) - above - below} into the obstacle")


def play(robot, policy, execution, seed):
    """As `robotstack eval` plays it. Returns its success, its actions and the steps where chunks join."""
    transitions, seams = [], []

    def predict(observation):
        own = int(np.random.SeedSequence([seed, len(seams)]).generate_state(1)[0])
        seams.append(len(transitions) + execution.latency)
        return policy.predict(observation, seed=own)

    executor = ChunkExecutor(InlinePredictor(predict), tuple(policy.info.cameras), robot.spec, execution)
    transitions.extend(rs.run_episode(robot, executor, seed=seed))
    actions = np.array([transition.action for transition in transitions])
    success = judge(robot.spec, [transition.step for transition in transitions]).success
    return success, actions, [seam for seam in seams[1:] if seam < len(actions)]


def seams(run: Path, /, latency: int = 10, episodes: int = 50, seed: int = EVALUATION_SEED):
    """A step is the largest change of an arm joint's target. A jump is the largest change of that change."""
    policy = rs.load_policy(run)
    arms = [index for index, name in enumerate(policy.info.action_names) if "gripper" not in name]
    with env_for(policy.info).open() as robot:
        for name, rtc in [("Without real-time chunking", False), ("With it", True)]:
            successes, at_seams, elsewhere = 0, [], []
            for number in range(episodes):
                success, actions, begun = play(
                    robot, policy, Execution(latency=latency, rtc=rtc), seed + number
                )
                sizes = [np.abs(np.diff(actions[:, arms], order, axis=0)).max(1) for order in (1, 2)]
                sizes = np.stack([sizes[0][1:], sizes[1]], 1)  # row 0 belongs to step 2
                successes += success
                at_seams.extend(sizes[np.array(begun) - 2])
                elsewhere.extend(np.delete(sizes, np.array(begun) - 2, 0))
            (step, jump), (usual_step, usual_jump) = 1e3 * np.mean(at_seams, 0), 1e3 * np.mean(elsewhere, 0)
            print(
                f"{name}: {successes} of {episodes}. At a seam, a step of {step:.1f} and a jump of "
                f"{jump:.1f} mrad; elsewhere, {usual_step:.1f} and {usual_jump:.1f}.",
                flush=True,
            )


if __name__ == "__main__":
    tyro.extras.subcommand_cli_from_dict({"obstacle": obstacle, "seams": seams})
