"""`data trim`, and the ranking of `data check` and `data show`."""

import dataclasses
import json
import re
from functools import partial
from pathlib import Path

import h5py
import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

import robotstack as rs
from robotstack.data.array_episode import ArrayEpisode, FrameReader
from robotstack.data.dataset import episode_path
from robotstack.data.episode import EpisodeInfo
from robotstack.data.motion import Motion
from robotstack.datatools import show
from robotstack.datatools.audit import audit
from robotstack.datatools.camera_moves import UsualView
from robotstack.datatools.episode_checks import check_rows
from robotstack.datatools.ranking import motion_measures, rank_episodes, unusual
from robotstack.datatools.trimming import trim_dataset
from tests.commands import call, contents, refusal
from tests.data.aloha_files import write_folder
from tests.data.recordings import SPEC, save, transitions
from tests.hardening import scenes


def ramp(before, moving, after):
    """Still, then 0.03 rad a row, then still."""
    return np.clip(np.arange(before + moving + after) - before, 0, moving)[:, None] * np.full(14, 0.03)


def record(path, motion, *, every=1, succeeds_at=0, cameras=("top",), **options):
    steps = transitions(len(motion), every=every, cameras=cameras)
    for row, step in enumerate(steps):
        step.observation.qpos[:] = motion[row]
        outcome = dataclasses.replace(step.step, action=motion[row], success=row >= succeeds_at)
        steps[row] = dataclasses.replace(step, action=motion[row], step=outcome, intervention=row % 3 == 0)
    return save(path, steps, info=EpisodeInfo(seed=4, success=True, task="Reach"), **options)


@pytest.mark.parametrize(("every", "lossless", "first"), [(1, False, 33), (1, True, 33), (10, False, 30)])
def test_trim_keeps_every_field_of_the_rows_that_it_keeps(tmp_path, every, lossless, first):
    record(episode_path(tmp_path / "data", 7), ramp(43, 11, 50), every=every, lossless=lossless)
    before = contents(tmp_path / "data")
    assert call("data", "trim", tmp_path / "data", "--out", tmp_path / "out") == 0
    (old,), (new,), stop = rs.open_dataset(tmp_path / "data"), rs.open_dataset(tmp_path / "out"), 55 + 25
    assert contents(tmp_path / "data") == before and new.name == "episode_7.hdf5"
    assert new.all_columns().keys() == old.all_columns().keys() >= {"intervention", "snapshot", "reward"}
    for name, values in old.all_columns().items():
        np.testing.assert_array_equal(new.column(name), values[first:stop])
    assert new.frame_rows.tolist() == list(range(0, stop - first, every))
    for row in new.frame_rows:
        numbers = new.frame_index("top")[row], old.frame_index("top")[first + row]
        assert new.stored_frame("top", numbers[0]) == old.stored_frame("top", numbers[1])
    np.testing.assert_array_equal(new.frame_times("top"), old.frame_times("top")[first:stop])
    np.testing.assert_array_equal(new.final.images["top"], old.image("top", stop))
    assert new.final.snapshot[0] == stop
    assert new.info == dataclasses.replace(old.info, notes=old.info.notes | {"trimmed_from_row": first})
    new.verify()


def test_trim_leaves_alone_what_is_not_idle(tmp_path, capsys):
    folder = tmp_path / "data"
    record(episode_path(folder, 0), ramp(2, 20, 2))
    record(episode_path(folder, 1), ramp(40, 0, 0))
    record(episode_path(folder, 2), ramp(0, 10, 70), succeeds_at=40)
    cuts = trim_dataset(folder, tmp_path / "out")
    assert [cut.rows for cut in cuts] == [range(24), range(40), range(41 + 25)]
    assert "episode_1.hdf5 never moves" in capsys.readouterr().err
    old, new = rs.open_dataset(folder)[0], rs.open_dataset(tmp_path / "out")[0]
    assert new.fingerprint() == old.fingerprint() and new.final.snapshot[0] == 24
    again = trim_dataset(tmp_path / "out", None)
    assert [len(cut.rows) for cut in again] == [len(cut.rows) for cut in cuts]


def test_trim_reads_aloha_s_files_and_takes_a_driving_base_for_motion(tmp_path):
    folder = write_folder(tmp_path / "data", "mobile", 2, rows=40)
    for number in (0, 1):
        with h5py.File(episode_path(folder, number), "r+") as file:
            file["action"][:] = file["observations/qpos"][:] = ramp(25, 15, 0)
            file["base_action"][:] = 0.3 * number
    assert call("data", "trim", folder, "--out", tmp_path / "out", "--lossless") == 0
    old, new = rs.open_dataset(folder), rs.open_dataset(tmp_path / "out")
    assert [len(episode) for episode in new] == [25, 40]
    np.testing.assert_array_equal(new[0].effort, old[0].effort[15:])
    np.testing.assert_array_equal(new[0].image("cam_high", 0), old[0].image("cam_high", 15))


def test_trim_stores_its_mapping_as_released_so_that_an_old_trim_can_be_rerun(tmp_path, capsys):
    released = (
        "DatasetMapping(preset='agilex', files=None, episode_groups=None, episode_ends=None, action=None, "
        "qpos=None, cameras=(), applied_action=None, qvel=None, effort=None, base_action=None, state=None, "
        "reward=None, success=None, time=None, rate=25.0, units=None, keep_units=None, colours='rgb', "
        "orientation=None, actions=None, action_offset=None, trim=None, joint_names=None, "
        "action_names=None, gripper_action=None, task=None, task_key=None, intervention=None)"
    )
    command = ["data", "trim", write_folder(tmp_path / "data", "act_sim", 1), "--out", tmp_path / "out"]
    command += ["--mapping", "agilex", "--cameras", "none", "--colours", "rgb", "--rate", "25"]
    assert call(*command) == 0
    origin = json.loads((tmp_path / "out/origin.json").read_text())
    assert origin.keys() == {"format", "format_version", "source", "trimmed_to", "lossless", "mapping"}
    assert origin["mapping"] == released
    assert call(*command) == 0
    assert "holds another dataset" in refusal(capsys, *command, "--orientation", "mirrored")


def test_trim_refuses_bad_input_and_writes_nothing(tmp_path, capsys):
    path = record(episode_path(tmp_path / "data", 0), ramp(20, 10, 0))
    command = ["data", "trim", path.parent, "--out"]
    assert "would change its source" in refusal(capsys, *command, path.parent)
    assert "tolerance is nan" in refusal(capsys, *command, tmp_path / "out", "--tolerance", "nan")
    assert call(*command[:-1]) == 0 and "0.2 idle seconds in 1 of 1" in capsys.readouterr().out
    with h5py.File(path, "r+") as file:
        file["reward"][3] = 9
    assert "has changed since it was recorded" in refusal(capsys, *command, tmp_path / "out")
    assert not (tmp_path / "out").exists()


@given(st.lists(st.floats(-0.1, 0.1), min_size=1, max_size=30))
def test_only_rows_near_the_first_or_the_last_pose_are_idle(values):
    pose = np.array(values)[:, None]
    if rows := Motion(pose, ["joint"], np.ones(1), 100).moving_rows(0.02):
        assert 0 <= rows.start < rows.stop <= len(pose)
        assert np.abs(pose[: rows.start + 1] - pose[0]).max() <= 0.02
        assert np.abs(pose[rows.stop - 1 :] - pose[-1]).max() <= 0.02


def episode_of(action, views=None, spec=SPEC, **columns):
    readers = {name: FrameReader(scenes.SIZE, read) for name, read in (views or {}).items()}
    return ArrayEpisode(Path(), EpisodeInfo(spec), {"qpos": action, "action": action} | columns, readers)


@pytest.mark.parametrize("unit", [1, 180 / np.pi, 4096 / (2 * np.pi)], ids=["radians", "degrees", "ticks"])
def test_a_wait_is_found_in_any_unit_despite_a_catch_up_a_tremor_and_a_flicker(unit):
    action = ramp(100, 40, 0) + np.pi / 2
    action[:, 6::7] = 0.4
    action[20:24, 6] -= 0.0008
    action[:, 1] += np.random.default_rng(0).normal(0, 0.008, len(action))
    qpos = action.copy()
    qpos[:10, 0] -= np.linspace(0.05, 0.01, 10)
    scale = np.where(np.arange(14) % 7 == 6, 1, unit)
    assert Motion.of(episode_of(action * scale, qpos=qpos * scale)).moving_rows().start in (100, 101)


def test_a_first_motion_that_is_quick_is_no_catch_up():
    motion = np.r_[ramp(0, 15, 60), ramp(0, 15, 0) + 0.45]
    assert Motion.of(episode_of(motion)).moving_rows().start == 0


def test_a_steady_displacement_is_motion_and_a_steady_gripper_is_not():
    action = np.zeros((30, 14))
    action[:, 6], action[10:, 0] = -1, 1.5
    spec = dataclasses.replace(SPEC, absolute_actions=False)
    assert Motion.of(episode_of(action, spec=spec, qpos=0 * action)).moving_rows() == range(9, 30)


def sweep(seed, rows=200, clock=None):
    random = np.random.default_rng(seed)
    clock = np.linspace(0, 1, rows + seed) if clock is None else clock
    path = 0.5 * np.sin(2 * np.pi * clock[:, None] + np.arange(14) + random.normal(0, 0.1, 14))
    return path + random.normal(0, 2e-4, path.shape)


def ranked(motions):
    return rank_episodes({name: list(motion_measures(episode_of(own))) for name, own in motions.items()})


def watched(camera, episodes):
    view = UsualView(camera, episodes)
    return view, {str(number): view.look(episode) for number, episode in enumerate(episodes)}


def test_each_planted_fault_is_ranked_first_and_named():
    def held(row, rows):
        speed = np.ones(200 + rows)
        speed[row : row + rows] = 0
        clock = np.convolve(np.pad(speed, 5, "edge"), np.ones(11) / 11, "valid").cumsum()
        return sweep(0, clock=clock / clock[-1])

    jerked, shaken = sweep(1), sweep(2)
    jerked[150:153, 9] += 0.1
    shaken[:, 0] += 0.003 * (-1) ** np.arange(len(shaken))
    faults = {"pause": held(100, 80), "idle": held(0, 100), "jerk": jerked, "length": sweep(3, 450)}
    motions = {str(seed): sweep(seed) for seed in range(12)} | faults | {"shaking": shaken}
    odd = {each.file: each for each in unusual(ranked(motions))}
    assert {name: each.kind for name, each in odd.items()} == {name: name for name in [*faults, "shaking"]}
    assert 100 <= odd["pause"].row <= 120 and "right_elbow jerks at 3.0 s" in odd["jerk"].reason
    assert not ranked({str(seed): sweep(seed) for seed in range(7)})


def test_a_bumped_or_covered_camera_is_found_and_a_wrist_camera_is_not_blamed():
    def top(seed, row):
        moved = seed >= 12 or (seed == 5 and row > 5)  # for the rest of the day, and within one episode
        frame = scenes.slid(scenes.frame(seed, row), 0, 3 * moved)
        return np.full_like(frame, 60) if seed == 2 else frame

    episodes = [
        episode_of(sweep(0, 10), {"top": partial(top, seed), "{wrist}": partial(scenes.wrist_frame, seed)})
        for seed in range(15)
    ]
    (view, looks), (wrist, wrist_looks) = watched("top", episodes), watched("{wrist}", episodes)
    ranking = rank_episodes({name: [move] for name, move in view.moves(looks).items()})
    odd = {each.file: each.reason for each in unusual(ranking)}
    assert "covered" in odd.pop("2") and set(odd) == {"5", "12", "13", "14"}
    assert set(odd.values()) == {"its camera top is 3 pixels from where it is in most episodes"}
    assert not wrist.moves(wrist_looks) and not wrist.fault(wrist_looks)


@pytest.mark.parametrize(
    ("change", "words"),
    [
        (lambda frame: scenes.slid(frame, 0, 3), "has moved by 3 pixels"),
        (lambda frame: frame[..., ::-1], "has red and blue swapped"),
        (lambda frame: scenes.wrist_frame(0, 0), "shows another picture"),
    ],
)
def test_a_camera_that_differs_in_half_of_the_episodes_or_between_folders(change, words):
    def top(seed, row):
        frame = scenes.frame(seed, row, table=(140, 100, 70))
        return change(frame) if seed >= 5 else frame

    episodes = [episode_of(sweep(0, 4), {"top": partial(top, seed)}) for seed in range(10)]
    view, looks = watched("top", episodes)
    fault = view.fault(looks)
    assert (fault.episodes, fault.others) == (tuple("01234"), tuple("56789")) and words in fault.text
    (one, first), (other, second) = watched("top", episodes[:5]), watched("top", episodes[5:])
    assert words in one.difference([*first.values()], other, [*second.values()])
    assert not one.difference([*first.values()], one, [*first.values()])


def test_a_scene_that_stands_elsewhere_in_each_episode_has_no_usual_view():
    def moves(places):
        frames = [scenes.slid(scenes.wrist_frame(0, 0), *place) for place in places]
        view, looks = watched("top", [episode_of(sweep(0, 4), {"top": lambda _, f=one: f}) for one in frames])
        return view.moves(looks)

    around = [(1.5, 0), (-1.5, 0), (0, 1.5), (0, -1.5)]
    assert moves([(0, 0)] * 5 + around) and not moves([(0, 0)] * 3 + around * 2)


def test_check_lists_the_odd_episode_and_show_puts_it_first(tmp_path, capsys):
    for number in range(8):
        motion = sweep(0, 19) + number / 100
        motion[10, 2] += 0.19 * (number == 6)
        record(episode_path(tmp_path / "data", number), motion / 2, cameras=())
    assert call("data", "check", tmp_path / "data") == 0
    assert re.search(r"episode_6.hdf5, with a z-score of \d+: its left_elbow jerks", capsys.readouterr().out)
    assert call("data", "check", tmp_path / "data", "--json") == 0
    assert (
        json.loads(capsys.readouterr().out)["ranking"][0]["file"] == audit(tmp_path / "data").ranking[0].file
    )
    page = show.show_page(tmp_path / "data", tmp_path / "page.html").read_text()
    assert re.findall(r'class="card".*data-number="(\d)', page) == list("60123457")
    plots = json.loads(re.search(r'application/json">(.*)</script>', page)[1])
    assert plots["markedRow"] == 10 and plots["operator"] == [[row, row + 1] for row in range(0, 19, 3)]
    assert [panel["name"] for panel in plots["panels"]] == [*SPEC.joint_names, "ms between rows"]


def test_the_wait_for_an_operator_s_hand_is_no_late_tick():
    times, flags = np.arange(20) / 50 + 2.0 * (np.arange(20) >= 10), np.arange(20) >= 10
    assert not list(check_rows(episode_of(ramp(0, 20, 0), time=times, intervention=flags)))
    found = dict(check_rows(episode_of(ramp(0, 20, 0), time=times, intervention=~flags)))
    assert set(found) == {"rate", "late_ticks"}
