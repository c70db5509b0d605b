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


def metaworld(task, seed, actions):
    from metaworld.env_dict import ALL_V3_ENVIRONMENTS

    environment = ALL_V3_ENVIRONMENTS[f"{task}-v3"]()
    environment._partially_observable = environment._freeze_rand_vec = False
    environment._set_task_called = environment.seeded_rand_vec = True
    # Its reset runs twice, and keeps the second draw. Ours keeps the first.
    environment.np_random = np.random.default_rng(seed)
    environment.reset_model()
    environment._freeze_rand_vec = True
    environment.reset()
    steps = [environment.step(action) for action in np.repeat(actions, 2, axis=0)]
    return [step[1] for step in steps], [bool(step[4]["success"]) for step in steps]


def robosuite(task, seed, actions):
    import robosuite

    name, arms = task
    options = {"env_configuration": "opposed"} if len(arms) == 2 else {}
    environment = robosuite.make(
        name, robots=arms, reward_shaping=True, has_offscreen_renderer=False, use_camera_obs=False, **options
    )
    np.random.seed(seed)  # noqa: NPY002
    environment.reset()
    steps = [
        (environment.step(action)[1], environment._check_success())
        for action in np.repeat(actions, 2, axis=0)
    ]
    return [reward for reward, _ in steps], [bool(flag) for _, flag in steps]


def dm_control(task, seed, actions):
    from dm_control import suite

    environment = suite.load(*task, task_kwargs={"random": seed})
    environment.reset()
    return [environment.step(action).reward for action in np.repeat(actions, 2, axis=0)], [None] * 2 * len(
        actions
    )


def serve(connection):
    while True:
        peer, *arguments = connection.recv()
        connection.send(peer(*arguments))
