"""The shifts that labs meet, measured on the frames and in the drawn scene."""

import numpy as np
import pytest
from PIL import Image

from robotstack.core.loop import run_episode
from robotstack.core.messages import RobotstackError
from robotstack.evaluation.evaluate import conditions, evaluate
from robotstack.robots import make_robot

CUBE = "aloha/transfer_cube"
ADDED = ["camera_moved", "sensor_noise", "object_colour", "near_clutter", "everything"]


def opened(shifts=()):
    return make_robot(CUBE, image_size=(120, 160), shifts=shifts)


def top(robot, seed):
    robot.reset(seed)
    return robot.observe(["top"]).images["top"]


def eye(robot, seed):
    """The place and axes of the camera with which OpenGL drew."""
    top(robot, seed)
    left, right = robot.renderer._scene.camera
    return (left.pos + right.pos) / 2, np.stack([left.forward, left.up, np.cross(left.forward, left.up)])


@pytest.fixture(scope="module")
def plain():
    with opened() as robot:
        yield robot


def test_field_adds_to_all_and_leaves_it_as_it_was():
    assert len(conditions(CUBE, ["all"])) == 11
    assert conditions(CUBE, ["field"]) == conditions(CUBE, ["all"]) + ADDED
    assert conditions("dmc/walker_walk", ["field"]) == ["none", "camera_moved", "sensor_noise", "everything"]


@pytest.mark.parametrize(("shift", "metres"), [("camera_moved", 0.02), ("camera_far", 0.1)])
def test_the_camera_moves_and_turns_3_degrees_in_a_direction_that_the_seed_picks(plain, shift, metres):
    place, axes = eye(plain, 0)
    with opened(shift) as robot:
        moved = [eye(robot, seed) for seed in (0, 1, 0)]
    for new_place, new_axes in moved:
        assert np.linalg.norm(new_place - place) == pytest.approx(metres, abs=1e-4)
        assert np.degrees(np.arccos((np.trace(new_axes @ axes.T) - 1) / 2)) == pytest.approx(3, abs=0.01)
    assert np.array_equal(moved[0][0], moved[2][0]) and not np.allclose(moved[0][0], moved[1][0])


def test_noise_has_its_strength_and_the_exposure_drifts(plain):
    clean = top(plain, 0).astype(float)
    table, gains = (clean > 50) & (clean < 120), []
    with opened("sensor_noise") as robot:
        for seed in range(6):
            robot.reset(seed)
            noisy = robot.observe(["top"]).images["top"]
            gains.append(noisy[table].mean() / clean[table].mean())
        first = top(robot, 0)
        assert np.std(first[table] - gains[0] * clean[table]) == pytest.approx(6, abs=0.3)
        start, later = robot.observe().qpos, []
        for step in range(100):
            robot.act(start)
            if step % 50 == 49:
                later.append(robot.observe(["top"]).images["top"][table].mean() / clean[table].mean())
    assert 0.72 < min(gains) < max(gains) - 0.1 < 1.22 and np.ptp([gains[0], *later]) > 0.03


def test_only_the_object_changes_colour(plain):
    before = top(plain, 2)
    with opened("object_colour") as robot:
        changed = (top(robot, 2) != before).any(axis=2)
    assert changed.any() and np.array_equal(changed, plain.segment("top") == 2)


def test_clutter_stands_on_the_table_beside_the_object_wherever_that_starts():
    with opened("near_clutter") as robot:
        for seed in range(5):
            top(robot, seed)
            drawn = robot.renderer._scene.geoms[: robot.renderer._scene.ngeom]
            cube = robot.data.joint("red_box_joint").qpos[:2]
            clutter = [geom for geom in drawn if geom.objtype == 5 and geom.objid >= robot.model.ngeom - 3]
            assert len(clutter) == 3
            for geom in clutter:
                assert 0.08 < np.linalg.norm(geom.pos[:2] - cube) < 0.16
                assert geom.pos[2] == pytest.approx(geom.size[2], abs=0.002)


def test_a_covered_camera_shows_nothing_of_the_scene():
    with opened("camera_covered") as robot:
        first = top(robot, 0)
        robot.act(np.zeros(14))
        assert np.array_equal(robot.observe(["top"]).images["top"], first)
        assert np.abs(np.diff(first.astype(int), axis=1)).max() <= 1 and (top(robot, 1) != first).any()


def test_a_forearm_reaches_the_cube_from_beyond_the_table_and_only_a_robot_that_comes_touches_it(plain):
    def drawn_arm():
        robot.observe(["top"])
        drawn = robot.renderer._scene.geoms[: robot.renderer._scene.ngeom]
        return np.array([geom.pos for geom in drawn if geom.objtype == 5 and geom.objid >= plain.model.ngeom])

    with opened("forearm") as robot:
        began_outside = []
        for seed in range(3, 8):
            robot.reset(seed)
            began_outside.append(np.abs(drawn_arm()[:, 1] - 0.6).min() > 0.381)  # half the table's depth
            start = robot.observe().qpos
            for _ in range(150):
                robot.act(start)
            distances = np.linalg.norm(drawn_arm()[:, :2] - robot.object_start()[:2], axis=1)
            assert distances.min() < 0.08 and distances.max() > 0.5 and robot.contact_step is None
        assert any(began_outside) and not all(began_outside)
        # The expert's open gripper is 11 cm above the table at step 80, and around the cube at step 125.
        reached = [list(run_episode(one, one.expert(), seed=0, steps=130))[-1] for one in (robot, plain)]
        assert 80 < robot.contact_step < 125 and plain.contact_step is None
        assert np.array_equal(*(last.next_observation.qpos for last in reached))


def test_a_photograph_covers_the_table_and_must_not_change_under_an_evaluation(tmp_path, monkeypatch):
    monkeypatch.setenv("HOME", str(tmp_path))
    picture = Image.new("RGB", (30, 40), "blue")
    picture.paste("lime", (0, 0, 15, 40))
    exif = Image.Exif()
    exif[0x0112] = 6  # as a phone stores it: a viewer turns it clockwise, which puts the green on top
    picture.save(tmp_path / "my table.jpg", exif=exif)
    with opened("photo:~/my table.jpg") as robot:
        image = top(robot, 0)
    assert image[30, 80].argmax() == 1 and image[90, 80].argmax() == 2
    settings = {"robot": CUBE, "image_size": (16, 16), "episodes": 1, "videos": 0, "workers": 1}
    settings["shifts"] = ["photo:~/my table.jpg"]
    summary = evaluate("expert", tmp_path / "eval", **settings)
    assert summary.kinds == {f"photo:{tmp_path}/my table.jpg": "photo"}
    Image.new("RGB", (30, 40), "red").save(tmp_path / "my table.jpg")
    with pytest.raises(RobotstackError, match="has changed since"):
        evaluate("expert", tmp_path / "eval", **settings)
    (tmp_path / "my table.jpg").write_text("no picture")
    with pytest.raises(RobotstackError, match="Cannot read the photograph"):
        opened("photo:~/my table.jpg")
