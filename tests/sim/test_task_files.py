"""A task is a TOML file."""

import json
import shutil
from pathlib import Path

import numpy as np
import pytest
from PIL import Image

import robotstack as rs
from robotstack.core.messages import RobotstackError
from robotstack.core.registry import DEFINITIONS
from robotstack.hardware.virtual.options import VirtualOptions
from robotstack.robots import is_rig_file
from robotstack.sim.catalogue import find_task, register_task
from robotstack.sim.opengl import load_mujoco
from robotstack.sim.task import Task
from tests.commands import call, refusal

load_mujoco()
from robotstack.hardware.virtual.scene import open_scene  # noqa: E402
from robotstack.sim.aloha.expert import CLOSED, OPEN, ScriptedExpert, Waypoint  # noqa: E402
from robotstack.sim.aloha.transfer_cube import TransferCube  # noqa: E402

EXAMPLES, YCB = Path("sim/tasks"), Path("../shared/data/ycb").resolve()
LIFT = 'success = "cube lifted"\n'
CUBE = '[objects.cube]\nshape = "box"\nsize = 0.04\nx = [0.0, 0.2]\ny = [0.4, 0.6]\n'
TRAY = '[objects.tray]\nshape = "box"\nhollow = true\nsize = [0.12, 0.12, 0.012]\nx = -0.15\ny = 0.5\n'
THING = "[objects.thing]\nx = -0.15\ny = 0.75\n"
CHEST = """<mujoco><option gravity="0 0 0"/><include file="parts/wood.xml"/><worldbody><body pos="1 1 1">
<freejoint/><geom type="box" size=".06 .06 .005" material="wood" mass="1"/><body pos="0 0 .04">
<joint type="slide" axis="1 0 0" range="0 .1"/><geom type="box" size=".05 .05 .03" mass=".2"/>
</body></body></worldbody></mujoco>"""
WEDGE = "v 0 0 0\nv 50 0 0\nv 0 50 0\nv 0 0 50\nf 1 3 2\nf 1 2 4\nf 1 4 3\nf 2 3 4\n"  # in millimetres


@pytest.fixture
def write(tmp_path):
    def write(text, name="task.toml"):
        (path := tmp_path / name).parent.mkdir(exist_ok=True)
        path.write_text(text)
        return path

    return write


def yaw(pose):
    return np.degrees(2 * np.arctan2(pose[6], pose[3]))


def settle(robot, steps=15, **places):
    for name, place in places.items():
        robot.object_joints()[name].qpos[:3] = place
    still = robot.observe().qpos
    return [robot.act(still) for _ in range(steps)][-1]


def carry(start, pose, place, height):
    """One arm's waypoints that put an object down with its middle at this height."""
    (x, y, z), down = pose[:3], {"pitch": 80, "yaw": yaw(pose)}
    steps = [
        (55, (x, y, 0.13), OPEN),
        (90, (x, y, z - 0.005), OPEN),
        (120, (x, y, z - 0.005), CLOSED),
        (150, (x, y, 0.14), CLOSED),
        (200, (*place[:2], 0.14), CLOSED),
        (230, (*place[:2], height), CLOSED),
        (255, (*place[:2], height), OPEN),
        (280, (*place[:2], 0.17), OPEN),
    ]
    return [Waypoint(start + step, at, grip, **down) for step, at, grip in steps]


def block_in_bowl(poses):
    return {"left": [], "right": carry(0, poses["block"], poses["bowl"], 0.04)}


def tower(poses):
    first = carry(0, poses["red"], poses["plate"], 0.028)
    return {"left": [], "right": first + carry(280, poses["blue"], poses["plate"], 0.068)}


def lift_bar(poses):
    turn, script = yaw(poses["bar"]), {}
    for side, along in ("left", -0.11), ("right", 0.11):
        x, y = poses["bar"][:2] + along * np.array([np.cos(np.radians(turn)), np.sin(np.radians(turn))])
        steps = (60, 0.1, OPEN), (95, 0.012, OPEN), (130, 0.012, CLOSED), (190, 0.17, CLOSED)
        script[side] = [Waypoint(step, (x, y, z), grip, pitch=75, yaw=turn) for step, z, grip in steps]
    return script


@pytest.mark.parametrize("seeds", [[0], pytest.param(range(1, 21), marks=pytest.mark.slow)], ids=["1", "20"])
@pytest.mark.parametrize("script", [block_in_bowl, lift_bar, tower])
def test_each_example_is_solved_stage_by_stage(script, seeds):
    assert len(list(EXAMPLES.glob("*.toml"))) == 3
    with rs.make_robot(EXAMPLES / f"{script.__name__}.toml") as robot:
        for seed in seeds:
            robot.reset(seed)
            plan, stages = script(robot.object_poses()), []
            steps = plan["right"][-1].step + 5
            for each in rs.run_episode(
                robot, ScriptedExpert(robot.model, plan.copy, steps), seed=seed, steps=steps
            ):
                stages.append(robot.pending_stage())
                assert not each.step.success or stages[-1] == "finish"
            assert each.step.strict_success, seed
            assert tuple(dict.fromkeys(stages)) == robot.stages
            assert each.observation.task


def test_starts_fill_their_area_and_never_overlap(write):
    other = CUBE.replace("cube", "other") + "turn = [-30, 10]\nmass = 0.2\n"
    with rs.make_robot(write(LIFT + CUBE + other)) as robot:
        starts = np.array([robot.reset(seed) or [*robot.object_poses().values()] for seed in range(100)])
        assert robot.model.body("other").mass == pytest.approx(0.2)
    assert np.allclose(starts[..., :3].min((0, 1)), (0, 0.4, 0.02), atol=0.005)
    assert np.allclose(starts[..., :3].max((0, 1)), (0.2, 0.6, 0.02), atol=0.005)
    assert np.allclose(np.percentile(yaw(starts[:, 1].T), [0, 100]), (-30, 10), atol=2)
    assert np.linalg.norm(starts[:, 0, :2] - starts[:, 1, :2], axis=1).min() > 0.0398


@pytest.mark.parametrize(
    ("condition", "there", "not_there"),
    [
        ("cube inside tray", (-0.15, 0.5, 0.025), (-0.06, 0.5, 0.02)),
        ("cube on tray", (-0.15, 0.5, 0.025), (-0.0701, 0.5, 0.02)),
        ("cube near tray 0.1", (-0.06, 0.5, 0.02), (-0.04, 0.5, 0.02)),
        ("not cube on table", (-0.15, 0.5, 0.025), (0.1, 0.5, 0.02)),
    ],
)
def test_conditions(write, condition, there, not_there):
    with rs.make_robot(write(f'success = ["{condition}", "cube near tray 0.12"]\n{CUBE}{TRAY}')) as robot:
        robot.reset(0)
        assert not settle(robot, cube=not_there).success
        assert settle(robot, cube=there).success


def test_what_only_moves_in_its_container_has_not_left_it(write):
    inside = '[objects.cube]\nshape = "box"\nsize = 0.04\non = "tray"'
    with rs.make_robot(write(f'success = "not cube inside tray"\n{TRAY}{inside}')) as robot:
        robot.reset(0)
        robot.object_joints()["cube"].qvel[0] = 0.5
        assert not settle(robot, 1).success and settle(robot, 1, cube=(0.1, 0.5, 0.02)).success


def test_a_disturbance_strikes_what_is_carried():
    with rs.make_robot(EXAMPLES / "tower.toml", shifts="object_dropped") as robot:
        robot.reset(0)
        expert = ScriptedExpert(robot.model, tower(robot.object_poses()).copy, 200)
        list(rs.run_episode(robot, expert, seed=0, steps=200))
        assert 120 < robot.disturbed_step < 200
        assert robot.object_poses()["red"][2] == pytest.approx(0.0225, abs=0.002)


def test_stages_go_in_order_and_are_restored(write):
    stages = '[stages]\nvisit = "cube inside tray"\n'
    with rs.make_robot(write(f'success = "cube on table"\n{stages}{CUBE}{TRAY}')) as robot:
        robot.reset(0)
        assert not settle(robot).success and robot.pending_stage() == "visit"
        before = robot.save()
        assert settle(robot, cube=(-0.15, 0.5, 0.025)).reward == 1 and robot.pending_stage() == "finish"
        assert settle(robot, cube=(0.1, 0.5, 0.02)).success
        robot.restore(before)
        assert not settle(robot).success


def test_an_mjcf_object_keeps_its_joint_and_mass_and_leaves_the_physics_alone(write):
    write('<mujoco><asset><material name="wood" rgba=".6 .4 .2 1"/></asset></mujoco>', "parts/wood.xml")
    write(CHEST, "chest.xml")
    text = f'success = "thing opened"\n{THING}mjcf = "chest.xml"\nfixed = true\n'
    text += '[objects.cube]\nshape = "box"\nsize = 0.04\non = "thing"'
    with rs.make_robot(write(text)) as robot:
        robot.reset(0)
        assert robot.model.body("thing").subtreemass == pytest.approx(1.2)
        assert np.allclose(robot.model.geom("thing/0").rgba, (0.6, 0.4, 0.2, 1))
        robot.data.body("thing").xfrc_applied[0] = 50
        assert not settle(robot).success
        assert np.allclose(robot.object_poses()["cube"][:3], (-0.15, 0.75, 0.095), atol=0.001)
        robot.data.qpos[16 + 7] = 0.08
        assert settle(robot, 1).success and robot.model.opt.gravity[2] < -9


@pytest.mark.slow
def test_a_concave_mesh_holds_what_is_dropped_in(write):
    profile = (0.1, 0), (30, 0), (70, 45), (66, 45), (29, 4), (0.1, 4)
    angles = np.linspace(0, 2 * np.pi, 24, endpoint=False)
    lines = [f"v {r * np.cos(a)} {r * np.sin(a)} {z}" for r, z in profile for a in angles]
    for a, b in (
        (24 * ring + at + 1, 24 * ring + (at + 1) % 24 + 1) for ring in range(5) for at in range(24)
    ):
        lines += f"f {a} {b} {b + 24}", f"f {a} {b + 24} {a + 24}"
    write("\n".join(lines), "bowl.obj")
    with rs.make_robot(
        write(f'success = "cube inside thing"\n{CUBE}{THING}mesh = "bowl.obj"\nsize = 0.14')
    ) as robot:
        robot.reset(0)
        assert settle(robot, 40, cube=(-0.15, 0.75, 0.1)).success
        assert robot.object_poses()["cube"][2] == pytest.approx(0.024, abs=0.005)


@pytest.mark.skipif(not YCB.exists(), reason="needs the YCB scans in ../shared")
def test_a_scan_stands_still_at_its_true_size(write):
    files = f'mesh = "{YCB}/meshes/005_tomato_soup_can.msh"\n'
    with rs.make_robot(write(f'success = "not thing upright"\n{THING}{files}')) as robot:
        robot.reset(0)
        assert not settle(robot, 50).success
        assert np.allclose(robot.object_poses()["thing"][:3], (-0.15, 0.75, 0.101 / 2), atol=0.002)


@pytest.mark.parametrize(
    ("text", "cause"),
    [
        (LIFT + CUBE + "color = 'red'", "Did you mean 'objects.cube.colour'"),
        (LIFT + CUBE + "colour = 'reed'", "unknown color"),
        (LIFT + CUBE + "x = 1", "not valid TOML"),
        (CUBE, "no goal"),
        (CUBE + LIFT, "objects.cube.success"),
        (LIFT.replace("lifted", "lifetd") + CUBE, "Did you mean 'lifted'"),
        (LIFT.replace("lifted", "inside") + CUBE, "OBJECT inside OTHER"),
        (LIFT.replace("cube", "cub") + CUBE, "Did you mean 'cube'"),
        (LIFT + CUBE.replace("0.04", "40"), "size is 40.0"),
        (LIFT + CUBE.replace("0.6]", "1.2]"), "cube may start at .* off the table|out of reach"),
        (LIFT + CUBE.replace("0.2]", "0.45]"), "out of reach, under"),
        (LIFT + CUBE + TRAY + TRAY.replace("tray", "twin"), "tray and twin overlap"),
        ('success = "cube near tray 0.5"\n' + CUBE + TRAY, "goal is already met"),
        (LIFT + CUBE + THING + 'mesh = "gone.stl"', "gone.stl is missing"),
        (LIFT + CUBE + THING + 'mesh = "huge.stl"', "has 60 MB"),
        (LIFT + CUBE + THING + 'mesh = "wedge.obj"', "50 m long"),
        (LIFT + CUBE + THING + 'mesh = "broken.stl"', "cannot be read"),
        (LIFT + CUBE + THING + 'mjcf = "includes.xml"', "plugin.xml has <extension>"),
        (LIFT + CUBE + THING + 'mjcf = "loop.xml"', "twice"),
        (LIFT + CUBE + "[cameras.tpo]", "Did you mean 'top'"),
        ('base = "task.toml"', "builds on itself"),
        ('base = "metaworld/hammer"', "Unknown base"),
        ('base = "aloha/transfer_cube"\n[objects.cube]\nmass = 1', "Choose from: box"),
    ],
)
def test_a_mistake_is_named(write, text, cause):
    with write("", "huge.stl").open("wb") as huge:
        huge.truncate(60_000_000)
    write(WEDGE, "wedge.obj"), write("no mesh", "broken.stl")
    write('<mujoco><extension><plugin plugin="mujoco.sdf.bolt"/></extension></mujoco>', "plugin.xml")
    write('<mujoco><include file="plugin.xml"/></mujoco>', "includes.xml")
    write('<mujoco><include file="loop.xml"/></mujoco>', "loop.xml")
    with pytest.raises(RobotstackError, match=cause):
        rs.make_robot(write(text))


def test_a_task_is_named_by_its_content(write):
    name = find_task(path := write(LIFT + CUBE)).name
    assert not is_rig_file(path) and all(map(is_rig_file, Path("hardware").rglob("*.toml")))
    assert find_task(write(f"# a comment\n{LIFT}{CUBE}fixed = false", "moved/task.toml")).name == name
    assert find_task(write(LIFT + CUBE + "mass = 1")).name != name


def test_a_file_changes_its_base_on_the_virtual_rig_too(write):
    write('base = "aloha/transfer_cube"\n[objects.box]\nmass = 0.2\nfriction = 0.5', "heavy.toml")
    path = write('base = "heavy.toml"\n[cameras.side]\nposition = [0, 0, 0.6]\nlook_at = [0, 0.6, 0]')
    options = VirtualOptions(task=str(path))
    with open_scene((), task=options.task) as scene, rs.make_robot("aloha/transfer_cube") as base:
        base.reset(0)
        assert np.array_equal(scene.save()[2:25], base.save()[2:25]) and "side" in options.cameras
        assert (scene.model.body("box").mass, scene.model.geom("red_box").friction[0]) == (0.2, 0.5)
        assert np.allclose(scene.start_pose.camera("side").xmat, base.start_pose.camera("angle").xmat)


def test_episodes_outlive_their_file_and_the_cache(write, tmp_path, monkeypatch, capsys):
    mesh, data = write(WEDGE, "wedge.obj"), tmp_path / "data"
    text = f'base = "aloha/transfer_cube"\nseconds = 0.1\n{THING}mesh = "wedge.obj"\nsize = 0.05\n'
    record = "record", "--episodes", 1, "--keep-failed", "--cameras", "--workers", 1, "--out", data, "--robot"
    monkeypatch.setenv("ROBOTSTACK_CACHE_TASKS", str(tmp_path / "cache"))
    path = write(text)
    assert call(*record, path) == 0
    assert "objects.thing.mass is None in the first and 1.0 in the second" in refusal(
        capsys, *record, write(text + "mass = 1")
    )

    path.unlink(), shutil.rmtree(tmp_path / "cache"), DEFINITIONS.clear()
    (episode,) = rs.open_dataset(data)
    assert str(tmp_path) not in episode.info.spec.definition
    mesh.write_text(WEDGE.replace("50", "60"))
    find_task(write(text))
    with pytest.raises(RobotstackError, match=r"needs wedge.obj as it once was"):
        rs.make_robot(episode.info.spec.name)
    write(WEDGE, "elsewhere/wedge.obj")
    find_task(write(text + "mass = 2", "elsewhere/edited.toml"))
    with rs.make_robot(episode.info.spec.name) as robot:
        robot.restore(episode.snapshots[0])
        assert robot.model.body("thing").mass == pytest.approx(0.05)
    stored = json.loads(DEFINITIONS[robot.spec.name])
    stored["task"]["seconds"] = 9
    DEFINITIONS[robot.spec.name] = json.dumps(stored)
    with pytest.raises(RobotstackError, match="damaged"):
        rs.make_robot(robot.spec.name)


def test_distractors_keep_clear_of_the_starts(write):
    path = write(LIFT + CUBE.replace("0.4, 0.6", "0.25, 0.9"))
    with rs.make_robot(path, shifts="distractor_hard") as robot:
        for seed in range(40):
            robot.reset(seed)
            assert robot.data.contact.dist.min(initial=0) > -0.001


def test_starts_are_drawn(write, tmp_path):
    path, out = write(f"image_size = [60, 80]\n{LIFT}{CUBE}"), tmp_path / "starts.png"
    assert call("list", "starts", "--robot", path, "--episodes", 2, "--out", out) == 0
    sheet = np.asarray(Image.open(out), int)
    columns = np.nonzero(sheet[..., 0] > 2 * sheet[..., 1] + 50)[1]
    assert sheet.shape == (60, 160, 3) and set(columns // 40) == {1, 3}  # red, right of each frame's middle


def test_a_python_task_adds_a_body(use_plugins):
    class WithBall(TransferCube):
        def _scene(self):
            scene = super()._scene()
            ball = scene.worldbody.add_body(name="ball", pos=(-0.1, 0.7, 0.05))
            ball.add_freejoint()
            ball.add_geom(size=(0.05, 0, 0), rgba=(0, 1, 0, 1))
            return scene

    register_task(Task("lab/ball", WithBall, package="gym_aloha"))
    with rs.make_robot("lab/ball", image_size=(60, 80)) as robot:
        robot.reset(0)
        image = robot.observe(["top"]).images["top"].astype(int)
        assert (image[..., 1] > 2 * image[..., 0] + 50).sum() > 8
        assert robot.model.body("ball").mass == pytest.approx(1000 * 4 / 3 * np.pi * 0.05**3)


@pytest.mark.parametrize(("page", "block"), [("own-task", 0), ("task-files", 1)])
def test_the_manuals_tasks_load(write, page, block):
    text = Path(f"docs/{page}.md").read_text().split("```toml\n")[1 + block].split("```")[0]
    with rs.make_robot(write(text)) as robot:
        robot.reset(0)
        assert text.count("\n") < 40 and not settle(robot, 1).success
