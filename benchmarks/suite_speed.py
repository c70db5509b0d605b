"""Simulator steps a second, with an image for each, beside each suite's package used directly.

python benchmarks/suite_speed.py
"""

import fnmatch
import time
from contextlib import ExitStack

import numpy as np
import tyro

from robotstack.core.process import Child

SIDE, ROUNDS = 224, 10


def metaworld():
    import gymnasium
    import metaworld  # noqa: F401 (registers its environments)

    options = {"render_mode": "rgb_array", "camera_name": "corner", "width": SIDE, "height": SIDE}
    environment = gymnasium.make(
        "Meta-World/MT1", env_name="drawer-close-v3", disable_env_checker=True, **options
    )
    environment.reset()
    return lambda: (environment.step(np.zeros(4)), environment.render())


def kitchen():
    from gymnasium_robotics.envs.franka_kitchen import KitchenEnv

    environment = KitchenEnv(render_mode="rgb_array", width=SIDE, height=SIDE)
    environment.reset()
    return lambda: (environment.step(np.zeros(9)), environment.render())


def robosuite():
    import robosuite

    environment = robosuite.make(
        "Lift", robots="Panda", camera_heights=SIDE, camera_widths=SIDE, reward_shaping=True
    )
    environment.reset()
    return lambda: environment.step(np.zeros(7))


def dm_control():
    from dm_control import suite

    environment = suite.load("cartpole", "swingup")
    environment.reset()
    return lambda: (environment.step(np.zeros(1)), environment.physics.render(SIDE, SIDE, camera_id=0))


def ours(task, quality):
    import robotstack as rs

    # Hu's Meta-World camera takes in a third more of the scene than the package's. Burns's leaves it alone.
    protocol, cameras = ("burns", ["corner"]) if task.startswith("metaworld/") else (None, None)
    robot = rs.make_robot(task, protocol=protocol, image_size=(SIDE, SIDE), quality=quality)
    robot.reset(0)
    action = np.zeros(len(robot.spec.action_names))
    return lambda: (robot.act(action), robot.observe(cameras or robot.spec.default_cameras))


def serve(connection, make, *arguments):
    """Steps for as many seconds as it is asked to, and answers with the count and the time."""
    step = make(*arguments)
    step()
    while True:
        seconds, count, started = connection.recv(), 0, time.perf_counter()
        while count == 0 or (time.perf_counter() - started < seconds and count < 400 // ROUNDS):
            step()
            count += 1
        connection.send((count, time.perf_counter() - started))


def main(seconds: float = 10.0, suites: str = "*"):
    """In robosuite and dm-control our step does twice the package's physics, and counts as one."""
    import suite_speed as module  # by its name, so that the children can find these functions

    def turn(child, seconds):
        child.send(seconds)
        return child.receive()

    print("| Task | The package | Ours, full | Ours, fast |\n|---|---|---|---|")
    packages = {
        "metaworld/drawer-close": module.metaworld,
        "kitchen/sdoor_open": module.kitchen,
        "robosuite/panda_lift": module.robosuite,
        "dmc/cartpole_swingup": module.dm_control,
    }
    for task in fnmatch.filter(packages, f"{suites}/*"):
        makers = [(packages[task],), (module.ours, task, "full"), (module.ours, task, "fast")]
        with ExitStack() as stack:
            children = [
                stack.enter_context(Child("simulator", module.serve, *maker, env={"MUJOCO_GL": "egl"}))
                for maker in makers
            ]
            for child in children:
                turn(child, 0)  # until all have started
            # They take turns, so that a machine whose speed drifts treats them alike.
            counts, times = np.sum(
                [[turn(child, seconds / ROUNDS) for child in children] for _ in range(ROUNDS)], 0
            ).T
        theirs, *rates = counts / times
        print(
            f"| {task} | {theirs:.2f} |",
            *(f"{rate:.2f} ({rate / theirs:.2f}x) |" for rate in rates),
            flush=True,
        )


if __name__ == "__main__":
    tyro.cli(main)
