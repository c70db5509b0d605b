"""A lab's own task and shift, as one file."""

import json
from pathlib import Path

import pytest

from robotstack.core.messages import RobotstackError
from robotstack.core.registry import ROBOTS, SHIFTS, TASKS
from robotstack.robots import make_robot
from robotstack.sim.aloha.robot import AlohaRobot
from robotstack.sim.aloha.transfer_cube import TransferCube
from robotstack.sim.catalogue import available_shifts, find_task, register_shift, register_task
from robotstack.sim.robot import SimRobot
from robotstack.sim.shifts import Lighting, Shift
from robotstack.sim.task import Task
from tests.commands import run

EXAMPLE = {"ROBOTSTACK_PLUGINS": str(Path("docs/examples/new_task.py").resolve())}
DIM = Lighting({}, gain=0.1)
STUDY = """
encoders = ["state"]
seeds = [0]
resources = { gpus = 0 }
[[grid]]
tasks = ["lab/lift_cube"]
demos = [1]
image_size = [16, 16]
frame_every = 100
shifts = ["sunset"]
episodes = 1
train = { steps = 2, model = { hidden = [4] } }
"""


class NoExpert(TransferCube):
    expert = SimRobot.expert


class NoKind(Shift):
    def apply(self, scene, options):
        pass


class Ball(Shift):
    kind = "distractor"

    def apply(self, scene, options):
        body = scene.worldbody.add_body()
        body.add_freejoint()
        body.add_geom(size=(0.01, 0, 0))


@pytest.fixture(autouse=True)
def registries_as_they_were(monkeypatch):
    for registry in ROBOTS, TASKS, SHIFTS:
        monkeypatch.setattr(registry, "_entries", dict(registry))


def test_the_example_is_listed_and_evaluated_by_workers(tmp_path):
    shifts = {row["name"]: row for row in json.loads(run("list", "shifts", "--json", env=EXAMPLE).stdout)}
    assert shifts["sunset"]["suites"] == ["aloha", "metaworld", "kitchen", "robosuite", "lab"]
    flags = ["--robot", "lab/lift_cube", "--image-size", 32, 32, "--episodes", 1, "--videos", 0]
    run(
        "eval", "expert", *flags, "--shifts", "none", "sunset", "--workers", 1, "--out", tmp_path, env=EXAMPLE
    )
    summary = json.loads((tmp_path / "summary.json").read_text())
    assert summary["kinds"] == {"sunset": "lighting"}
    assert [score["strict_successes"] for score in summary["conditions"].values()] == [1, 1]
    assert len({path.read_bytes() for path in tmp_path.glob("frames/*")}) == 2


@pytest.mark.slow
def test_a_study_records_trains_and_evaluates_on_the_example(tmp_path):
    (tmp_path / "study.toml").write_text(STUDY)
    run("study", tmp_path / "study.toml", "--out", tmp_path / "out", "--workers", 1, env=EXAMPLE)
    numbers = json.loads((tmp_path / "out/numbers.json").read_text())["numbers"]
    cells = {row["measure"]: row["count"] for row in numbers if row["table"] == "cells"}
    assert cells == {"none": 1, "sunset": 1}


def test_a_shift_reaches_the_tasks_that_it_names_and_never_joins_all():
    before = list(find_task("kitchen/light_on").shifts)
    other = Lighting({}, gain=2)
    register_shift("dim", {"kitchen": DIM, "kitchen/light_on": other})
    assert available_shifts("kitchen/micro_open")["dim"] is DIM
    assert available_shifts("kitchen/light_on")["dim"] is other
    assert "dim" not in available_shifts("aloha/insertion")
    assert list(find_task("kitchen/light_on").shifts) == before


@pytest.mark.parametrize(
    ("task", "message"),
    [
        ("lab/name", "takes a robotstack.sim.task.Task"),
        (Task("aloha/insertion", TransferCube), "is taken"),
        (Task("my_arm", TransferCube), "taken by a robot"),
        (Task("lab/a", dict), "subclass of robotstack.sim.robot.SimRobot"),
        (Task("lab/a", AlohaRobot), "lacks _place_objects, _scene, _score"),
        (Task("lab/a", NoExpert), "has_expert=False"),
        (Task("lab/a", TransferCube, protocols="act"), "tuple of protocols"),
        (Task("lab/a", TransferCube, shifts={"dim": Lighting}), "must be an instance"),
    ],
)
def test_a_wrong_task_is_refused(task, message):
    ROBOTS.add("my_arm", object)
    with pytest.raises(RobotstackError, match=message):
        register_task(task)
    assert "lab/a" not in TASKS


@pytest.mark.parametrize(
    ("name", "shift", "message"),
    [
        *((name, DIM, "is taken") for name in ("darker", "none", "all", "field", "varied_3")),
        ("../up", DIM, "cannot name a shift"),
        ("dim", print, "must be an instance"),
        ("dim", NoKind(), "has no kind"),
    ],
)
def test_a_wrong_shift_is_refused(name, shift, message):
    with pytest.raises(RobotstackError, match=message):
        register_shift(name, shift)


def test_what_shows_only_when_the_scene_is_made_gets_one_message():
    register_shift("ball", Ball())
    register_shift("tenth_light", Lighting({9: (0, 0, -1)}))
    register_task(Task("lab/absent", "no_such_module:Robot"))
    for task, shifts, message in [
        ("aloha/screwdriver", "ball", "changes the scene's joints"),
        ("aloha/insertion", "tenth_light", "fails on this scene: IndexError"),
        ("dmc/cartpole_swingup", "ball", "Unknown dmc/cartpole_swingup shift"),
        ("lab/absent", (), "cannot be imported"),
    ]:
        with pytest.raises(RobotstackError, match=message):
            make_robot(task, shifts=shifts)
