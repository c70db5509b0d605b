"""The simulators used directly, in a child process, since their renderers and ours do not mix."""

import numpy as np


def gym_aloha(connection, task, seed, actions):
    import gym_aloha.env

    environment = gym_aloha.env.AlohaEnv(task, obs_type="pixels_agent_pos")
    environment._env.physics.render = lambda **_: np.zeros((480, 640, 3), np.uint8)  # 0.4 s a step otherwise
    positions, rewards = [environment.reset(seed=seed)[0]["agent_pos"]], []
    for action in actions:
        seen, reward, *_ = environment.step(action)
        positions.append(seen["agent_pos"])
        rewards.append(reward)
    connection.send((np.array(positions), rewards))
