"""Short episodes as plain data, to compare between robots and between processes."""

import logging
import os
import pickle
import random
from multiprocessing.connection import Connection
from typing import Any, cast

import numpy as np

from robotstack.robots import make_robot
from robotstack.sim.robot import SimRobot

SMALL = (48, 64)
Trace = dict[str, Any]


def open_small(name: str, **options: Any) -> SimRobot:
    return cast(SimRobot, make_robot(name, image_size=SMALL, state=True, **options))


def random_actions(robot: SimRobot, count: int, seed: int = 0) -> np.ndarray:
    """Within bounds, and near the present pose where an action is a target."""
    spec, generator = robot.spec, np.random.default_rng(seed)
    if spec.absolute_actions:
        return robot.observe().qpos + generator.uniform(-0.2, 0.2, (count, len(spec.action_names)))
    return generator.uniform(spec.action_low, spec.action_high, (count, len(spec.action_names)))


def frame(robot: SimRobot, camera: str | None = None) -> np.ndarray:
    camera = camera or robot.spec.default_cameras[0]
    return robot.observe([camera]).images[camera]


def trace(robot: SimRobot, actions: np.ndarray) -> Trace:
    """All that can be seen of the robot now and after each action, with the last frame."""
    seen, steps = [robot.observe()], []
    for action in actions:
        steps.append(robot.act(action))
        seen.append(robot.observe())
    return {
        "qpos": [observation.qpos for observation in seen],
        "state": [observation.state for observation in seen],
        "snapshot": [observation.snapshot for observation in seen],
        "time": [observation.time for observation in seen],
        "scores": [(step.reward, step.success, step.strict_success) for step in steps],
        "frame": frame(robot),
    }


def global_state() -> dict[str, Any]:
    """What a library has no business changing."""
    return {
        "numpy": pickle.dumps(np.random.get_state()),  # noqa: NPY002
        "random": random.getstate(),
        "MUJOCO_GL": os.environ.get("MUJOCO_GL"),
        "logging": (logging.root.level, repr(logging.root.handlers)),
    }


def serve_traces(connection: Connection) -> None:
    """In a process of its own: for each request, a new robot restores a snapshot, then plays a seed."""
    while True:
        name, snapshot, seed, actions = connection.recv()
        before = global_state()
        with open_small(name) as robot:
            robot.restore(snapshot)
            restored = {"first_frame": frame(robot), **trace(robot, actions)}
            robot.reset(seed)
            seeded = trace(robot, actions)
        changed = [key for key, value in global_state().items() if value != before[key]]
        connection.send({"restored": restored, "seeded": seeded, "changed": changed})
