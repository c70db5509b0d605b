"""This module lists the control suite's tasks and protocols."""

from robotstack.sim.task import Task

# The two lqr tasks are left out: they have no time limit, no action bounds, and a model drawn at random.
DOMAINS = {
    "acrobot": ("swingup", "swingup_sparse"),
    "ball_in_cup": ("catch",),
    "cartpole": ("balance", "balance_sparse", "swingup", "swingup_sparse", "two_poles", "three_poles"),
    "cheetah": ("run",),
    "dog": ("stand", "walk", "trot", "run", "fetch"),
    "finger": ("spin", "turn_easy", "turn_hard"),
    "fish": ("upright", "swim"),
    "hopper": ("stand", "hop"),
    "humanoid": ("stand", "walk", "run", "run_pure_state"),
    "humanoid_CMU": ("stand", "walk", "run"),
    "manipulator": ("bring_ball", "bring_peg", "insert_ball", "insert_peg"),
    "pendulum": ("swingup",),
    "point_mass": ("easy", "hard"),
    "quadruped": ("walk", "run", "escape", "fetch"),
    "reacher": ("easy", "hard"),
    "stacker": ("stack_2", "stack_4"),
    "swimmer": ("swimmer6", "swimmer15"),
    "walker": ("stand", "walk", "run"),
}

PACKAGE_NAMES = {f"dmc/{domain}_{task}": (domain, task) for domain in DOMAINS for task in DOMAINS[domain]}

ACTION_REPEATS = {"drqv2": 2, "dmc": 1}

_ROBOT = "robotstack.sim.dmc.robot:ControlSuiteRobot"
TASKS = [
    Task(name, _ROBOT, "dm_control", tuple(ACTION_REPEATS), has_expert=False, editable_scene=False)
    for name in PACKAGE_NAMES
]
