"""rig init, check, calibrate and park, and the rig files that they refuse."""

import dataclasses
import fcntl
import os
import shutil
import subprocess
import sys
import time
from contextlib import closing
from pathlib import Path
from types import SimpleNamespace

import numpy as np
import pytest
import tomlkit

import robotstack as rs
from robotstack.calibration import checkup
from robotstack.calibration.discovery import KITS, describe_rig
from robotstack.calibration.procedure import set_up
from robotstack.calibration.views import compare_views, store_views, view_warnings
from robotstack.hardware.clock import rig_clock
from robotstack.hardware.config import Limits, read_calibration, read_rig
from robotstack.hardware.dynamixel.bus import Bus
from robotstack.hardware.dynamixel.settings import shadow_gaps
from robotstack.hardware.frame_ring import Frame, FrameRing
from robotstack.hardware.virtual.camera import VIEWS
from robotstack.hardware.virtual.rig import EmulatedRig
from tests.commands import call, command_line, refusal, run
from tests.hardware.rigs import assert_at_rest_and_untouched, quick_rig
from tests.marks import cases

ROOT = Path(__file__).parents[2]
FIRST_RUN = Limits(speed=0.5, slow_speed=0.3, table_clearance=0.05)  # as docs/safety.md asks


@pytest.fixture(scope="module")
def rig(tmp_path_factory):
    with quick_rig(tmp_path_factory.mktemp("rig"), sides=("right",)) as rig:
        yield rig


def edited(rig, folder, old, new, encoding="utf-8"):
    text = rig.path.read_text()
    assert old in text
    (folder / "rig.toml").write_text(text.replace(old, new), encoding=encoding)
    return folder / "rig.toml"


def test_the_virtual_rig_as_it_comes_passes_the_check_and_cleans_up(tmp_path):
    file = tmp_path / "rig.toml"
    with subprocess.Popen(
        command_line("rig", "virtual", "--out", file, "--cameras", "top", "--speed", 0.25, "--lockstep")
    ) as rig:
        try:
            while not file.exists():
                assert rig.poll() is None
                time.sleep(0.05)
            assert "The rig is ready" in run("rig", "check", "--robot", file).stdout
        finally:
            rig.terminate()
    assert rig.returncode == 0 and not file.exists()


@pytest.fixture(scope="module")
def both_sides(tmp_path_factory):
    with quick_rig(tmp_path_factory.mktemp("rig"), cameras=()) as rig:
        yield rig


def unnamed_ports(rig, folder):
    """Links whose names say nothing, by arm. The right arms come first."""
    links = {name: folder / f"ttyUSB{number}" for number, name in enumerate(reversed(rig.config.arms))}
    for name, link in links.items():
        link.symlink_to(rig.config.arms[name].port)
    return links


def ports_in(file):
    return {name: Path(arm.port) for name, arm in read_rig(file).arms.items()}


def test_init_tells_roles_by_the_motors_and_guesses_neither_kit_nor_side(both_sides, tmp_path, capsys):
    links, file = unnamed_ports(both_sides, tmp_path), tmp_path / "found.toml"
    init = ["rig", "init", "--ports", *links.values(), "--no-cameras", "--out", file]
    with pytest.raises(SystemExit, match="2"):
        call(*init)
    assert "--kit" in capsys.readouterr().err
    init += ["--kit", "aloha1"]
    assert "--left and --right" in refusal(capsys, *init)
    assert "which side the leader" in refusal(capsys, *init, "--left", links["follower_left"])
    assert "both said to be the left follower" in refusal(capsys, *init, "--left", *links.values())
    assert "under both" in refusal(capsys, *init, "--left", *links.values(), "--right", links["leader_left"])
    assert call(*init, "--left", links["follower_left"], "--right", links["leader_right"]) == 0
    assert ports_in(file) == links and read_rig(file).limits == FIRST_RUN
    assert "exists already" in refusal(capsys, *init)
    assert call("rig", "init", "--kit", "aloha1", "--like", file, "--out", tmp_path / "like.toml") == 0
    assert ports_in(tmp_path / "like.toml") == links


def test_init_learns_a_side_from_the_arm_that_is_moved_by_hand(both_sides, tmp_path):
    def person(*pushed):
        def wait(instruction):
            for arm in pushed:
                if arm.split("_")[0] in instruction:
                    both_sides.ask("push_gripper", arm=arm, to="closed")

        for arm in links:
            both_sides.ask("push_gripper", arm=arm, to="open")
        return SimpleNamespace(interactive=True, wait=wait, choose=lambda question, meanings: meanings["r"])

    links = unnamed_ports(both_sides, tmp_path)
    found = describe_rig("aloha1", [*links.values()], {}, terminal=person("follower_left", "leader_left"))
    assert {name: Path(arm.port) for name, arm in found.arms.items()} == links
    assert describe_rig("aloha1", [links["follower_right"]], {}, terminal=person()).sides == ("right",)
    for pushed, message in (((), "Neither arm moved"), (links, "Both arms moved")):
        with pytest.raises(rs.RobotstackError, match=message):
            describe_rig("aloha1", [*links.values()], {}, terminal=person(*pushed))


def test_calibrate_notices_that_the_sides_are_exchanged(both_sides, tmp_path, capsys):
    text = both_sides.path.read_text().replace("DXL_follower_left", "@")
    text = text.replace("DXL_follower_right", "DXL_follower_left").replace("@", "DXL_follower_right")
    (tmp_path / "rig.toml").write_text(text)
    assert "exchange the two ports" in refusal(capsys, "rig", "calibrate", "--robot", tmp_path / "rig.toml")


def test_the_check_fails_on_a_camera_that_is_swapped_or_moved_but_not_on_one_that_an_arm_moved(
    tmp_path, capsys, monkeypatch
):
    def check(joints, horn, **changed):
        frames = {name: Frame(image, 0.0) for name, image in (views | changed).items()}
        cameras = SimpleNamespace(latest=lambda names: frames, close=lambda: None)
        monkeypatch.setattr("robotstack.calibration.views.Cameras", lambda *_: cameras)
        monkeypatch.setattr(
            "robotstack.calibration.views.follower_angles", lambda _: np.tile([*joints, horn], (2, 1))
        )
        status, said = call("rig", "check", "--robot", file), capsys.readouterr().out
        assert ("ready" in said) == (not changed)
        return status, said

    monkeypatch.setattr(checkup, "check_rig", lambda rig: ())  # which other tests cover
    file = Path(shutil.copy(ROOT / "hardware/aloha1.toml", tmp_path))
    config, random = read_rig(file), np.random.default_rng(0)
    rest, start = config.arms["follower_left"].rest_pose, config.start
    views = {
        name: random.integers(0, 256, (12, 16, 3), np.uint8).repeat(40, 0).repeat(40, 1)
        for name in config.cameras
    }
    store_views(file, views, np.tile([*rest, 1.4], (2, 1)))
    wrist, fixed = ({name: np.roll(views[name], 20, 1)} for name in ("cam_left_wrist", "cam_high"))
    assert check(rest, 1.4)[0] == check(start, 0)[0] == 0
    for pose, changed, expected in [
        ((rest, 1.4), wrist, (2, "cam_left_wrist has moved")),
        ((rest, 0), wrist, (0, "cam_left_wrist could not be compared")),  # its fingers have closed since
        ((rest, 0), fixed, (2, "cam_high has moved")),
        ((start, 0), fixed, (0, "rig park")),
        ((start, 0), {"cam_high": views["cam_low"], "cam_low": views["cam_high"]}, (2, "are swapped")),
    ]:
        status, said = check(*pose, **changed)
        assert status == expected[0] and expected[1] in said
    file.write_text(file.read_text().replace("[cameras.cam_high]", "[cameras.cam_high]\non_arm = true"))
    assert check(rest, 0, **fixed)[0] == 0


def test_two_views_of_nothing_but_noise_agree_and_a_covered_camera_does_not():
    noise, other = np.random.default_rng(0).integers(85, 96, (2, 48, 64, 3), np.uint8)
    assert not list(view_warnings({"top": noise}, {"top": other}, "then"))
    other[:24] = 200
    assert "covered" in next(view_warnings({"top": noise}, {"top": other}, "then"))


@pytest.mark.slow
@pytest.mark.parametrize("kit", ["aloha1", "aloha2"])
def test_rendered_cameras_raise_no_false_alarm_wherever_the_arms_stand(tmp_path, capsys, kit):
    options = {"rendered": True, "cameras": VIEWS, "image_size": (120, 160), "fps": 10}
    with quick_rig(tmp_path, kit=kit, **options) as rig:
        config = read_rig(rig.path)
        top, front = config.cameras["top"], config.cameras["front"]
        swapped = dataclasses.replace(config, cameras=config.cameras | {"top": front, "front": top})
        assert call("rig", "calibrate", "--robot", rig.path) == 0
        for move in (None, "reset", "park"):
            if move:
                with EmulatedRig(dataclasses.replace(config, cameras={})) as robot:
                    getattr(robot, move)()
            views = compare_views(rig.path, config)
            assert not views.faults and views.parked == (move != "reset") and (move or not views.undecided)
            assert "top and front are swapped" in compare_views(rig.path, swapped).faults[0]


def test_the_check_fails_on_a_bad_bus_a_false_angle_a_barred_pose_and_a_covered_camera(rig, monkeypatch):
    def failures(config):
        return " ".join(found.message for found in checkup.check_rig(config) if not found.ok)

    blind = dataclasses.replace(rig.config, cameras={})
    assert not failures(dataclasses.replace(blind, limits=FIRST_RUN))
    assert "bars the rest pose" in failures(dataclasses.replace(blind, table_height=0.04))
    assert "bars the start pose" in failures(dataclasses.replace(blind, limits=Limits(table_clearance=0.15)))
    rig.ask("lie", arm="follower_right", motor=7, offset=2.0)
    assert "wrist_angle reads" in failures(blind)
    rig.ask("lie", arm="follower_right", motor=7, offset=0)
    rig.ask("corrupt", share=0.02)
    assert "check its cables" in failures(blind)
    rig.ask("corrupt", share=0)
    monkeypatch.setattr(checkup, "_STREAM_SECONDS", 0.1)
    covered = Frame(np.random.default_rng(0).integers(0, 8, (48, 64, 3), np.uint8), 0.0)
    monkeypatch.setattr(FrameRing, "latest", lambda ring: covered)
    assert "top shows nothing" in failures(rig.config)


def test_a_file_of_a_virtual_rig_that_has_since_been_restarted_says_how_to_make_it_again(
    rig, tmp_path, capsys
):
    file = edited(rig, tmp_path, str(Path(rig.config.scene).parent), str(tmp_path / "gone"))
    for command in (["rig", "check"], ["rig", "calibrate"], ["teleop", "--yes"]):
        assert f"--like virtual.toml --out {file}" in refusal(capsys, *command, "--robot", file)


@pytest.mark.parametrize(
    ("old", "new", "message"),
    [
        ("ttyDXL_follower_right", "ttyUSB7", "ttyUSB7 does not exist"),
        ('serial = "top"', "serial = 130322270000", "Present: top, front"),
        ('serial = "top"', "serial = 0130322", 'Write serial = "0130322"'),
        ("closed = -0.6213", "closed = -36", "out of range"),
        ("open = 1.491", "open = 0.5", "out of its calibrated range"),
        ("rate_hz", "rate_hs", "Did you mean 'rate_hz'"),
    ],
)
def test_a_wrong_rig_file_is_refused_before_anything_moves(rig, tmp_path, capsys, old, new, message):
    file = edited(rig, tmp_path, old, new)
    for command in (["rig", "check"], ["teleop", "--yes"]):
        assert message in refusal(capsys, *command, "--robot", file)
    assert_at_rest_and_untouched(rig)


def test_swapped_arms_and_a_port_in_use_are_refused(rig, tmp_path, capsys):
    text = rig.path.read_text().replace("DXL_leader", "@").replace("DXL_follower", "DXL_leader")
    (tmp_path / "rig.toml").write_text(text.replace("@", "DXL_follower"))
    assert "swapped" in refusal(capsys, "teleop", "--yes", "--robot", tmp_path / "rig.toml")
    with rs.make_robot(rig.path):
        assert "is in use" in refusal(capsys, "teleop", "--yes", "--robot", rig.path)
    assert_at_rest_and_untouched(rig)


def test_a_port_is_neither_taken_from_nor_left_open_to_a_program_that_takes_no_lock(rig):
    def exclusive():
        return any(fcntl.ioctl(descriptor, 0x80045440, bytes(4)))  # TIOCGEXCL, since root may open it anyway

    descriptor = os.open(rig.config.arms["follower_right"].port, os.O_RDWR | os.O_NOCTTY)
    with rs.make_robot(rig.path):
        assert exclusive()
    assert not exclusive()
    waiting = [sys.executable, "-c", "import sys; sys.stdin.read()"]
    with (
        subprocess.Popen(waiting, stdin=subprocess.PIPE, pass_fds=[descriptor]) as other,
        pytest.raises(rs.RobotstackError, match=f"in use by .*process {other.pid}"),
    ):
        rs.make_robot(rig.path)
    os.close(descriptor)


@pytest.mark.parametrize(
    ("number", "baud_rate", "found"),
    [
        (1, 1, "has the factory's settings, ID 1 at 57,600 baud"),
        (44, 3, "answers as ID 44 at 1,000,000 baud"),
    ],
)
def test_the_check_finds_a_motor_at_another_id_or_baud_rate(rig, number, baud_rate, found):
    def set_elbow(**registers):
        for register, value in registers.items():
            rig.ask("set", arm="follower_right", motor=4, register=register, value=value)

    set_elbow(id=number, baud_rate=baud_rate)
    finding = next(checkup.check_rig(rig.config))
    set_elbow(id=4, baud_rate=3)
    assert not finding.ok and f"an XM540-W270 {found}" in finding.message
    assert "ID 4 for the elbow, and 1,000,000 baud" in finding.message
    assert_at_rest_and_untouched(rig)


def test_backlash_does_not_fail_the_shadows_alignment(rig):
    arm = rig.config.arms["leader_right"]
    rig.ask("backlash", arm="leader_right", motor=3, ticks=3)
    with closing(Bus("leader_right", arm.port, arm.hardware.motors, rig_clock(rig.config))) as bus:
        assert not list(set_up(bus, arm, rig.config.limits))
        for ticks in (5, -8, 12, 0):
            rig.ask("misalign", arm="leader_right", motor=3, ticks=ticks)
            list(set_up(bus, arm, rig.config.limits))
            assert abs(shadow_gaps(bus, bus.tables())[3]) <= 12
    rig.ask("backlash", arm="leader_right", motor=3, ticks=0)


def test_the_home_folder_works_in_every_path(rig, tmp_path, monkeypatch):
    monkeypatch.setenv("HOME", str(tmp_path))
    shutil.copy(ROOT / "calibration/aloha1.toml", tmp_path)
    (tmp_path / "follower").symlink_to(rig.config.arms["follower_right"].port)
    settings = tomlkit.parse(rig.path.read_text()).unwrap() | {"calibration": "~/aloha1.toml", "cameras": {}}
    settings["arms"]["follower_right"]["port"] = "~/follower"
    (tmp_path / "rig.toml").write_text(tomlkit.dumps(settings))
    assert call("rig", "check", "--robot=~/rig.toml") == call("rig", "calibrate", "--robot=~/rig.toml") == 0
    flags = ["--right=~/follower", "--no-cameras", "--out=~/new.toml"]
    assert call("rig", "init", "--kit=aloha1", "--ports=~/follower", *flags) == 0
    assert read_rig("~/new.toml").sides == ("right",)


def test_a_file_as_windows_saves_it_opens_or_says_why(rig, tmp_path):
    assert read_rig(edited(rig, tmp_path, "\n", "\r\n", "utf-8-sig")) == read_rig(rig.path)
    with pytest.raises(rs.RobotstackError, match="UTF-8"):
        read_rig(edited(rig, tmp_path, "\n", "\r\n", "utf-16"))


def test_the_check_gives_the_fix_for_a_slow_adapter(rig, tmp_path, monkeypatch):
    monkeypatch.setattr(checkup, "USB_SERIAL", tmp_path)
    timer = tmp_path / Path(rig.config.arms["leader_right"].port).resolve().name / "latency_timer"
    timer.parent.mkdir()
    timer.write_text("16\n")
    assert any(not found.ok and f"tee {timer}" in found.message for found in checkup.check_rig(rig.config))


@pytest.mark.parametrize("quirks", cases(["harsh", "lenient"], {"harsh"}))
def test_calibrate_puts_right_what_the_check_finds(tmp_path, capsys, quirks):
    with quick_rig(tmp_path, sides=("left",), quirks=quirks) as rig:
        rig.path.write_text("# Bench 2\n" + rig.path.read_text().replace("open = 0.3083", "open = 0.5"))
        for arm in rig.config.arms:
            rig.ask("misalign", arm=arm, motor=3, ticks=60)
        rig.ask("set", arm="follower_left", motor=5, register="secondary_id", value=255)
        rig.ask("set", arm="leader_left", motor=1, register="return_delay_time", value=250)
        assert call("rig", "check", "--robot", rig.path) == 2
        assert capsys.readouterr().out.count("rig calibrate") == 4
        assert "rig calibrate" in refusal(capsys, "teleop", "--yes", "--robot", rig.path)
        assert call("rig", "calibrate", "--robot", rig.path) == call("rig", "check", "--robot", rig.path) == 0
        grippers = read_rig(rig.path).calibration.grippers
        assert grippers["leader_left"].open == pytest.approx(0.3083, abs=0.002)
        assert grippers["follower_left"].closed == pytest.approx(-0.6213, abs=0.002)
        assert rig.path.read_text().startswith("# Bench 2") and (tmp_path / "rig.views/top.png").exists()
        assert_at_rest_and_untouched(rig)

        rig.ask("set", arm="leader_left", motor=6, register="model_number", value=1060)
        assert "wrong motor: XL430" in refusal(capsys, "teleop", "--yes", "--robot", rig.path)
        rig.ask("silence", arm="follower_left", motor=7)
        assert "wrist_angle (motor 7" in refusal(capsys, "teleop", "--yes", "--robot", rig.path)


def test_park_releases_the_arms_only_at_rest(tmp_path, capsys):
    with quick_rig(tmp_path, sides=("left",)) as rig:
        assert (
            call("teleop", "--yes", "--robot", rig.path, "--steps", 30, "--view", tmp_path / "view.rrd") == 0
        )
        assert (tmp_path / "view.rrd").stat().st_size > 3 * 48 * 64
        assert "rig park" in refusal(capsys, "rig", "calibrate", "--robot", rig.path)
        assert call("rig", "park", "--yes", "--robot", rig.path) == 0
        rig_clock(rig.config).sleep(0.5)
        for arm in rig.ask("report").values():
            assert not any(arm["torque"]) and max(arm["fall"][:6]) < 0.1 and arm["angles"][1] < -1.7


def test_a_moved_or_swapped_camera_is_noticed_and_a_new_placement_or_light_is_not():
    def views(seed, **options):
        with rs.make_robot("aloha/screwdriver", image_size=(240, 320), **options) as robot:
            robot.reset(seed)
            return robot.observe(robot.spec.default_cameras).images

    before, now = views(0), views(1)
    assert not list(view_warnings(now, before, "then")) + list(
        view_warnings(views(2, shifts="cast_left"), before, "")
    )
    (moved,) = view_warnings(now | {"top": np.roll(now["top"], 10, axis=1)}, before, "then")
    assert "top has moved: its image is 10 pixels" in moved
    swapped = list(view_warnings(now | {"top": now["front"], "front": now["top"]}, before, "then"))
    assert len(swapped) == 2 and all("swapped" in warning for warning in swapped)


@pytest.mark.parametrize("file", sorted(ROOT.glob("hardware/*.toml")), ids=lambda file: file.name)
def test_the_example_rigs_load_wherever_they_are_copied(file, tmp_path):
    rig = read_rig(shutil.copy(file, tmp_path))
    kit = KITS["aloha1" if file.stem == "aloha1" else "aloha2"]
    for name, arm in rig.arms.items():
        assert arm == kit.arm(arm.role, arm.side, arm.port)
        assert rig.calibration.grippers[name] == kit.grippers[arm.role]
    assert all(camera == kit.camera(camera) for camera in rig.cameras.values())
    assert rig.sides == ("left", "right") and rig.limits == FIRST_RUN


@pytest.mark.parametrize("kit", KITS)
def test_the_starting_calibrations_are_those_of_rig_init(kit):
    grippers = read_calibration(ROOT / f"calibration/{kit}.toml").grippers
    assert grippers == {
        f"{role}_{side}": travel for role, travel in KITS[kit].grippers.items() for side in ("left", "right")
    }
