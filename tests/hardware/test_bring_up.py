"""rig init, check, calibrate and park, and the rig files that they refuse."""

import fcntl
import os
import shutil
import subprocess
import sys
import time
from contextlib import closing
from pathlib import Path

import numpy as np
import pytest
import tomlkit

import robotstack as rs
from robotstack.calibration.motors import set_up
from robotstack.calibration.views import view_warnings
from robotstack.hardware import checkup
from robotstack.hardware.clock import rig_clock
from robotstack.hardware.config import read_calibration, read_rig
from robotstack.hardware.dynamixel.bus import Bus
from robotstack.hardware.dynamixel.settings import shadow_gaps
from robotstack.hardware.kits import KIT_GRIPPERS, KITS
from tests.commands import call, command_line, refusal, run
from tests.hardware.rigs import assert_at_rest_and_untouched, quick_rig
from tests.marks import cases

ROOT = Path(__file__).parents[2]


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


def test_init_tells_leaders_from_followers_by_their_motors(rig, tmp_path, capsys):
    for number, arm in enumerate(reversed(rig.config.arms.values())):
        (tmp_path / f"ttyUSB{number}").symlink_to(arm.port)
    flags = ["--ports", *sorted(tmp_path.iterdir()), "--no-cameras", "--out", tmp_path / "found.toml"]
    assert call("rig", "init", *flags) == 0
    found = read_rig(tmp_path / "found.toml")
    assert {Path(arm.port).name: arm.role for arm in found.arms.values()} == {
        "ttyUSB0": "leader",
        "ttyUSB1": "follower",
    }
    assert "exists already" in refusal(capsys, "rig", "init", *flags)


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
    for command in (["rig", "check"], ["teleop"]):
        assert message in refusal(capsys, *command, "--robot", file)
    assert_at_rest_and_untouched(rig)


def test_swapped_arms_and_a_port_in_use_are_refused(rig, tmp_path, capsys):
    text = rig.path.read_text().replace("DXL_leader", "@").replace("DXL_follower", "DXL_leader")
    (tmp_path / "rig.toml").write_text(text.replace("@", "DXL_follower"))
    assert "swapped" in refusal(capsys, "teleop", "--robot", tmp_path / "rig.toml")
    with rs.make_robot(rig.path):
        assert "is in use" in refusal(capsys, "teleop", "--robot", rig.path)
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
    assert call("rig", "init", "--ports=~/follower", "--no-cameras", "--out=~/new.toml") == 0
    assert read_rig("~/new.toml").sides == ("left",)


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
        assert "rig calibrate" in refusal(capsys, "teleop", "--robot", rig.path)
        assert call("rig", "calibrate", "--robot", rig.path) == call("rig", "check", "--robot", rig.path) == 0
        grippers = read_rig(rig.path).calibration.grippers
        assert grippers["leader_left"].open == pytest.approx(0.3083, abs=0.002)
        assert grippers["follower_left"].closed == pytest.approx(-0.6213, abs=0.002)
        assert rig.path.read_text().startswith("# Bench 2") and (tmp_path / "rig.views/top.png").exists()
        assert_at_rest_and_untouched(rig)

        rig.ask("set", arm="leader_left", motor=6, register="model_number", value=1060)
        assert "wrong motor: XL430" in refusal(capsys, "teleop", "--robot", rig.path)
        rig.ask("silence", arm="follower_left", motor=7)
        assert "wrist_angle (motor 7" in refusal(capsys, "teleop", "--robot", rig.path)


def test_park_releases_the_arms_only_at_rest(tmp_path, capsys):
    with quick_rig(tmp_path, sides=("left",)) as rig:
        assert call("teleop", "--robot", rig.path, "--steps", 30, "--view", tmp_path / "view.rrd") == 0
        assert (tmp_path / "view.rrd").stat().st_size > 3 * 48 * 64
        assert "rig park" in refusal(capsys, "rig", "calibrate", "--robot", rig.path)
        assert call("rig", "park", "--robot", rig.path) == 0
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
    assert rig.sides == ("left", "right")


@pytest.mark.parametrize("kit", KIT_GRIPPERS)
def test_the_starting_calibrations_are_those_of_rig_init(kit):
    grippers = read_calibration(ROOT / f"calibration/{kit}.toml").grippers
    assert grippers == {
        f"{role}_{side}": travel for role, travel in KIT_GRIPPERS[kit].items() for side in ("left", "right")
    }
