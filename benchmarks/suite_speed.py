"""Simulator steps a second, with an image for each, beside each suite's package used directly.

python benchmarks/suite_speed.py
"""

import time

import numpy as np
import tyro

from robotstack.core.process import Child

SIDE = 224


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


def rate(connection, seconds, make, *arguments):
    step, count = make(*arguments), 0
    step()
    started = time.perf_counter()
    while time.perf_counter() - started < seconds and count < 400:
        step()
        count += 1
    connection.send(count / (time.perf_counter() - started))


def main(seconds: float = 5.0):
    """In robosuite and dm-control our step does twice the package's physics, and counts as one."""
    import suite_speed as module  # by its name, so that the children can find these functions

    def measured(*arguments):
        with Child("simulator", module.rate, seconds, *arguments, env={"MUJOCO_GL": "egl"}) as child:
            return child.receive()

    print("| Task | The package | Ours, full | Ours, fast |\n|---|---|---|---|")
    for task, package in {
        "metaworld/drawer-close": module.metaworld,
        "kitchen/sdoor_open": module.kitchen,
        "robosuite/panda_lift": module.robosuite,
        "dmc/cartpole_swingup": module.dm_control,
    }.items():
        theirs, rates = (
            measured(package),
            [measured(module.ours, task, quality) for quality in ("full", "fast")],
        )
        print(
            f"| {task} | {theirs:.1f} |",
            *(f"{rate:.1f} ({rate / theirs:.1f}x) |" for rate in rates),
            flush=True,
        )


if __name__ == "__main__":
    tyro.cli(main)
