import dataclasses
import json
import os
import shutil

import h5py
import numpy as np
import pytest

from robotstack.data.episode import EpisodeInfo
from robotstack.datatools.audit import audit
from tests import commands
from tests.data.aloha_files import VARIANTS, picture, write_episode, write_folder
from tests.data.recordings import SPEC, observing, save, transitions, write_dataset


def findings(folder, **options):
    return {(finding.kind, finding.file): finding.message for finding in audit(folder, **options).findings}


def problems(folder, steps, **options):
    save(folder / "episode_0.hdf5", steps, **options)
    return {finding.kind: finding.message for finding in audit(folder).findings}


@pytest.mark.parametrize("variant", VARIANTS)
def test_good_aloha_data_raises_no_alarm(tmp_path, variant):
    kinds = [kind for kind, _ in findings(write_folder(tmp_path, variant, 2))]
    assert kinds == (["base_action"] if variant == "mobile" else [])


def test_a_parked_joint_sparse_frames_and_a_slower_camera_are_fine(tmp_path):
    steps = transitions(60, every=2, draw=lambda row, size: picture(row // 4, size))
    for step in steps:
        step.observation.qpos[7:] = step.action[7:] = step.step.action[7:] = 0
    assert problems(tmp_path, steps) == {}


def test_a_slow_rig(tmp_path):
    assert "35.0 Hz, not 50 Hz" in problems(tmp_path, transitions(times=np.arange(13) / 35))["rate"]


def test_a_late_tick(tmp_path):
    times = np.arange(101) / 50 + 0.06 * (np.arange(101) >= 30)
    found = problems(tmp_path, transitions(100, times=times))
    assert list(found) == ["late_ticks"]
    assert "1 of 100 ticks were late; the worst gap is 80 ms, before row 30" in found["late_ticks"]


def test_time_that_goes_back(tmp_path):
    steps = transitions()
    steps[5] = observing(steps[5], time=0.07)
    assert "row 5" in problems(tmp_path, steps)["time_order"]


@pytest.mark.parametrize(
    ("simulated", "stop", "flagged"), [(False, 40, True), (True, 40, False), (True, 60, True)]
)
def test_a_frozen_camera(tmp_path, simulated, stop, flagged):
    steps = transitions(60, draw=lambda row, size: picture(0 if row < stop else row + 1, size))
    found = problems(tmp_path, steps, spec=dataclasses.replace(SPEC, simulated=simulated))
    assert list(found) == (["frozen_camera"] if flagged else [])


def test_a_camera_that_stops_delivering(tmp_path):
    steps = [observing(step, image_times={"top": 0.0}) for step in transitions(16)]
    assert "row 15 is 300 ms old" in problems(tmp_path, steps)["stale_frames"]


def test_a_black_camera(tmp_path):
    steps = transitions(draw=lambda row, size: picture(row, size) // (60 if row >= 9 else 1))
    assert "top is black on 3 of 12 rows, from row 9" in problems(tmp_path, steps)["black_camera"]


def test_a_jump_but_not_a_gripper_or_steady_speed(tmp_path):
    path = write_folder(tmp_path, "act_sim", 1) / "episode_0.hdf5"
    with h5py.File(path, "r+") as file:
        file["action"][6:, 6] += 1
        file["action"][:, 0] = 0.3 * np.arange(12)
        file["observations/qpos"][7:, 9] += 0.5
    (finding,) = audit(tmp_path).findings
    assert "qpos of right_elbow jumps" in finding.message
    assert "row 7" in finding.message


def test_an_idle_and_failed_episode(tmp_path):
    steps = [observing(step, qpos=np.zeros(14)) for step in transitions()]
    assert set(problems(tmp_path, steps, info=EpisodeInfo(success=False))) == {"idle", "failed"}


def test_episodes_that_are_no_demonstrations_are_named(tmp_path):
    (tmp_path / "incomplete").mkdir()
    marks = {"episode_0": {"incomplete": True}, "episode_1": {"rollout": True}, "incomplete/episode_0": {}}
    for seed, (name, notes) in enumerate(marks.items()):
        save(tmp_path / f"{name}.hdf5", transitions(seed=seed), info=EpisodeInfo(notes=notes))
    kinds = ["incomplete", "unjudged", "incomplete"]
    assert list(findings(tmp_path)) == [
        (kind, f"{name}.hdf5") for kind, name in zip(kinds, marks, strict=True)
    ]


def test_duplicates_outliers_and_misnamed_files(tmp_path):
    write_folder(tmp_path, "act_sim", 9)
    shutil.copy(tmp_path / "episode_1.hdf5", tmp_path / "episode_20.hdf5")
    shutil.copy(tmp_path / "episode_1.hdf5", tmp_path / "episode_1 (2).hdf5")
    write_episode(tmp_path / "episode_21.hdf5", "act_sim", rows=40, seed=21)
    with h5py.File(tmp_path / "episode_4.hdf5", "r+") as file:
        file["observations/qpos"][:, 3] += 2 * np.pi
    found = findings(tmp_path)
    assert len(found) == 4
    assert "episode_1.hdf5" in found["duplicate", "episode_20.hdf5"]
    assert "length in rows is 40" in found["outlier", "episode_21.hdf5"]
    assert "left_forearm_roll" in found["outlier", "episode_4.hdf5"]
    assert "left out" in found["ignored", "episode_1 (2).hdf5"]


def test_the_odd_one_out_is_blamed_even_if_it_comes_first(tmp_path):
    write_episode(write_folder(tmp_path, "act_sim") / "episode_0.hdf5", "act_sim", arms=1)
    assert list(findings(tmp_path)) == [("mismatch", "episode_0.hdf5")]


def test_damage_inside_a_file_is_found_by_reading_it_all(tmp_path):
    write_dataset(tmp_path)
    with h5py.File(tmp_path / "episode_0.hdf5", "r+") as file:
        file["frames/top/data"][-300:] = 0
    with h5py.File(tmp_path / "episode_1.hdf5", "r+") as file:
        file["action"][3, 3] += 1e-9
    found = findings(tmp_path)
    assert "frame 12 of top" in found["unreadable", "episode_0.hdf5"]
    assert "changed since it was recorded" in found["unreadable", "episode_1.hdf5"]
    assert findings(tmp_path, frames=False) == {}


def test_warnings_alone_give_status_0(tmp_path):
    write_dataset(tmp_path, 2, times=np.arange(13) / 35)
    output = commands.run("data", "check", tmp_path).stdout
    assert "50 Hz, measured 35.0 to 35.0, worst gap 29 ms" in output
    assert "Errors: 0. Warnings: 2." in output


def test_every_unreadable_file_is_named_and_the_status_is_2(tmp_path, capsys):
    write_dataset(tmp_path, 3)
    os.truncate(tmp_path / "episode_0.hdf5", 100)
    (tmp_path / "episode_7.hdf5").mkdir()
    message = commands.refusal(capsys, "data", "check", tmp_path)
    assert "episode_0.hdf5" in message
    assert "episode_7.hdf5" in message
    assert commands.call("data", "check", tmp_path, "--json") == 2
    report = json.loads(capsys.readouterr().out)
    assert [finding["file"] for finding in report["findings"]] == ["episode_0.hdf5", "episode_7.hdf5"]
    assert [episode["rows"] for episode in report["episodes"]] == [12, 12]


def test_a_folder_with_nothing_to_read(tmp_path, capsys):
    assert "holds no episode" in commands.refusal(capsys, "data", "check", tmp_path)
    (tmp_path / "episode_0.hdf5").touch()
    assert "episode_0.hdf5" in commands.refusal(capsys, "data", "check", tmp_path)
