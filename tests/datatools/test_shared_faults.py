"""The faults that all episodes share, or half of them, and the sound data that must raise no alarm."""

import shutil

import numpy as np
import pytest
from pyarrow import parquet

import robotstack as rs
from robotstack.core.messages import RobotstackError
from robotstack.data.consistency import number_spans, require_consistent, survey_of
from robotstack.data.groups import split
from robotstack.data.shared_faults import shared_faults
from robotstack.data.source import open_source
from robotstack.datatools.episode_checks import check_rows
from robotstack.datatools.ranking import motion_measures, rank_episodes
from tests.commands import call, follow, refusal
from tests.datatools.people import NAMES, as_episodes, changed, later, teleoperated, waiting, write_takes
from tests.shared_files import shared

PEOPLE = [teleoperated(seed) for seed in range(10)]
TICKS = 4096 / (2 * np.pi)


def faults(episodes):
    return shared_faults(survey_of((str(number), episode) for number, episode in enumerate(episodes)))


def plants(rate, column):
    """Each plant's change to an action and its joints, its kind, and whether it stops in all and in half."""
    rows, swap = round(0.4 * rate), [column + 1, column]

    def crossed(action):
        action = action.copy()
        action[:, swap[::-1]] = action[:, swap]
        return action

    return {
        "copy": (lambda action, qpos: (qpos, qpos), "copy", True, True),
        "trailing": (lambda action, qpos: (later(action, -rows), qpos), "lag", True, True),
        "long lag": (lambda action, qpos: (later(action, rows), qpos), "lag", False, False),
        "offset": (lambda action, qpos: (changed(action, column, offset=0.3), qpos), "offset", False, True),
        "sign": (lambda action, qpos: (changed(action, column, gain=-1), qpos), "sign", True, True),
        "degrees": (lambda action, qpos: (np.degrees(action), qpos), "scale", True, True),
        "crossed": (lambda action, qpos: (crossed(action), qpos), "order", True, True),
        "dead": (lambda action, qpos: (action, changed(qpos, column, gain=0)), "unrelated", False, False),
        "wait": (lambda *pair: [waiting(each, 2 * rate) for each in pair], "wait", False, False),
    }


def assert_found(pairs, names, rate, column, plant):
    change, kind, *stops = plants(rate, column)[plant]
    for every, stop in zip((1, 2), stops, strict=True):
        planted = [change(*pair) if number % every == 0 else pair for number, pair in enumerate(pairs)]
        found = [(each.kind, each.stops, each.episodes) for each in faults(as_episodes(planted, names, rate))]
        assert found == [(kind, stop, tuple(map(str, range(0, len(pairs), every))))], plant


@pytest.mark.parametrize("plant", plants(30, 0))
def test_a_fault_of_all_episodes_or_of_half(plant):
    assert_found(PEOPLE, NAMES, 30, 2, plant)


def test_a_person_s_real_episodes_raise_no_alarm_and_each_planted_fault_is_found():
    for name in ("early", "next", "late"):
        episodes = list(open_source(shared(f"data/real/g1/{name}")).open_all()[0].values())
        assert not faults(episodes) and not [found for each in episodes for found in check_rows(each)]
    for plant in plants(10, 0):
        assert_found([(each.action, each.qpos) for each in episodes], episodes[0].joint_names, 10, 10, plant)


@pytest.mark.parametrize(
    ("change", "kind", "stops", "words"),
    [
        (lambda action, qpos: (later(action, 3), qpos), "lag", False, "lead the joints by 0.2"),
        (lambda *pair: [changed(each, 3, offset=1) for each in pair], "pose", False, "flex lies around 1.8"),
        (lambda *pair: [np.degrees(each) for each in pair], "units", True, "57.3 against 1 "),
        (lambda action, qpos: (changed(action, 5, -1, 1), qpos), "sign", True, "gripper rises as its joint"),
    ],
)
def test_groups_that_are_each_plausible_alone(change, kind, stops, words):
    pairs = [change(*pair) for pair in PEOPLE]
    assert not any(fault.stops for fault in faults(as_episodes(pairs)))
    (fault,) = faults(as_episodes(pairs[:5] + PEOPLE[5:]))
    assert (fault.kind, fault.stops) == (kind, stops) and words in fault.text


@pytest.mark.parametrize(("rate", "lag"), [(5, 0.05), (30, 0.15), (200, 0.05)])
@pytest.mark.parametrize(("unit", "zero"), [(1, 0), (180 / np.pi, 0), (TICKS, 2048)])
def test_no_alarm_at_any_rate_or_in_any_unit_with_an_unnamed_gripper(rate, lag, unit, zero):
    pairs = [
        [each[:, [0, 1, 5, 2, 3, 4]] * unit + zero for each in teleoperated(n, rate, lag)] for n in range(8)
    ]
    episodes = as_episodes(pairs, tuple(f"motor_{number}" for number in range(6)), rate)
    assert not faults(episodes) and not [found for each in episodes for found in check_rows(each)]
    action, qpos = pairs[0]
    qpos[len(qpos) // 2 :, 0] += 1.2 * unit
    (episode,) = as_episodes([(action, qpos)], episodes[0].joint_names, rate)
    assert "qpos of motor_0 jumps" in dict(check_rows(episode))["jump"]


def test_a_piece_of_a_motion_is_too_short_to_tell_a_lag_from_an_offset():
    action, qpos = teleoperated(0, 50, 0.15)
    for start in range(0, len(action) - 50, 5):
        piece = slice(start, start + 50)
        assert not faults(as_episodes([(action[piece], qpos[piece])], rate=50))


def test_scripted_data_raises_no_alarm():
    clock = np.arange(200)[:, None] / 30
    wiping = 0.4 * np.sin(2 * np.pi * clock + np.arange(6))  # which fits again half a period later, negated
    ramp = clock * np.linspace(0.1, 0.3, 6)
    goals = np.repeat(np.random.default_rng(0).uniform(-1, 1, (4, 6)), 50, 0)
    approaching = np.zeros_like(goals)
    for row in range(1, len(goals)):
        approaching[row] = approaching[row - 1] + 0.1 * (goals[row - 1] - approaching[row - 1])
    hand = np.sin(PEOPLE[0][0] @ np.random.default_rng(0).normal(size=(6, 6)))  # an action of another kind
    assert not faults(as_episodes([(hand, PEOPLE[0][1])] * 4, action_names=tuple("xyzabc")))
    pairs = [(wiping[1:], wiping[:-1]), (ramp + 0.01, ramp), (goals, approaching)]
    for pair in [*pairs, (0 * ramp, 0 * ramp), (ramp[:1], ramp[:1])]:
        assert not faults(as_episodes([pair] * 4))
    assert not faults(as_episodes([(goals - approaching, approaching)] * 4, absolute_actions=False))


def test_targets_that_pass_for_displacements_are_refused_until_the_user_says_what_they_are(tmp_path, capsys):
    write_takes(tmp_path / "data", [(-action, qpos) for action, qpos in PEOPLE[:2]], mapped=False)
    flags = ["--action", "command", "--qpos", "joints", "--rate", 30, "--joint-names", *NAMES]
    flags += ["--action-names", *NAMES]
    output = checked(capsys, tmp_path / "data", *flags, status=2)
    assert "opposite sign" in output and "pass for displacements (--actions)" in output
    checked(capsys, tmp_path / "data", *flags, "--actions", "relative", status=0)


def test_one_group_is_seldom_taken_for_two():
    random = np.random.default_rng(0)
    samples = (
        draw(size=count) for draw in (random.normal, random.random) for count in [8, 12, 30, 200] * 125
    )
    assert sum(split(values, 0) is not None for values in samples) <= 1
    values = np.r_[random.normal(0, 1, 20), np.nan, random.normal(9, 1, 10), 1000]
    groups = split(values, 1)
    assert np.flatnonzero(groups.second).tolist() == list(range(21, 32)) and not split(values, 11)


@pytest.mark.filterwarnings("error")
def test_no_shape_or_size_of_numbers_upsets_the_checks():
    random = np.random.default_rng(0)

    def numbers(rows, width, size):
        return size * random.choice([np.round, np.sin, np.sign])(random.uniform(-1, 1, (rows, width)))

    for _ in range(40):
        joints, actions = random.choice([(0, 2), (1, 1), (3, 3), (3, 2)])
        sizes = random.choice([0, 1e-30, 1, 1e4, 3e38], 2)

        lengths = random.choice([1, 2, 3, 20, 45], 8)
        pairs = [(numbers(rows, actions, sizes[0]), numbers(rows, joints, sizes[1])) for rows in lengths]
        episodes = as_episodes(
            pairs, NAMES[:actions], random.choice([0.01, 30, 1e4]), joint_names=NAMES[:joints]
        )
        assert not any(fault.stops for fault in faults(episodes))
        assert len(rank_episodes({each.name: list(motion_measures(each)) for each in episodes})) == 8
        assert {kind for each in episodes for kind, _ in check_rows(each)} <= {"jump", "idle"}


def test_number_spans():
    assert number_spans([9, 0, 4, 7, 8]) == ["0", "4", "7-9"]


def test_folders_are_compared_but_a_simulator_may_differ_from_its_robot(capsys):
    quick = [teleoperated(seed, lag=0.01) for seed in range(10, 14)]
    require_consistent(as_episodes(PEOPLE) + as_episodes(quick, folder="sim", simulated=True))
    assert not capsys.readouterr().err
    require_consistent(as_episodes(PEOPLE) + as_episodes(quick, folder="new"))
    assert "data differs from new: the actions lead the joints by 0.1" in capsys.readouterr().err
    episodes = as_episodes(PEOPLE) + as_episodes([map(np.degrees, pair) for pair in quick], folder="new")
    with pytest.raises(RobotstackError, match=r"other units.*--trust-data True"):
        require_consistent(episodes)
    require_consistent(episodes, trusted=True)
    assert "other units" in capsys.readouterr().err


def checked(capsys, *arguments, status):
    capsys.readouterr()
    assert call("data", "check", *arguments, "--no-frames") == status
    return capsys.readouterr().out


def test_check_compares_the_folders_that_it_is_given(tmp_path, capsys):
    write_takes(tmp_path / "a", PEOPLE[:5])
    write_takes(tmp_path / "b", [[changed(each, 3, offset=1) for each in pair] for pair in PEOPLE[5:]])
    output = checked(capsys, tmp_path / "a", tmp_path / "b", status=0)
    assert f"a differs from {tmp_path / 'b'}: flex lies around 0.8" in output and "Warnings: 1." in output


@pytest.mark.parametrize(("behind", "shift"), [(0, 1), (3, 4)])
def test_the_advice_on_early_actions_makes_each_the_next_row_s_joints(tmp_path, capsys, behind, shift):
    flags = write_takes(tmp_path / "my data", [(later(qpos, -behind), qpos) for _, qpos in PEOPLE[:2]], False)
    follow(checked(capsys, tmp_path / "my data", *flags, status=2))
    for episode, (_, qpos) in zip(rs.open_dataset(tmp_path / "my data_shifted"), PEOPLE, strict=False):
        np.testing.assert_allclose(
            [episode.qpos, episode.action], [qpos[:-shift], qpos[1:][: len(episode)]], 1e-6
        )
    assert "Errors: 0. Warnings: 0." in checked(capsys, tmp_path / "my data_shifted", status=0)


def test_the_advice_on_waits_cuts_them(tmp_path, capsys):
    write_takes(tmp_path / "data", [[waiting(each, 75) for each in pair] for pair in PEOPLE[:2]])
    output = checked(capsys, tmp_path / "data", status=0)
    assert "waits for about 2.5 s" in output
    follow(output)
    trimmed = rs.open_dataset(tmp_path / "data_trimmed")
    assert [len(each) - len(qpos) for each, (_, qpos) in zip(trimmed, PEOPLE, strict=False)] == [6, 6]


def test_the_advice_on_real_episodes_runs_as_it_stands(tmp_path, capsys):
    folder = shutil.copytree(shared("data/real/g1/next"), tmp_path / "g1", copy_function=shutil.copyfile)
    for file in sorted(folder.glob("data/*/*.parquet"))[1:]:
        table = parquet.read_table(file)
        parquet.write_table(
            table.drop_columns("action").append_column("action", table["observation.state"]), file
        )
    follow(checked(capsys, folder, status=2))
    (kept,) = rs.open_dataset(tmp_path / "g1_kept")
    np.testing.assert_array_equal(kept.action, open_source(folder).first().action)


def test_train_stops_on_half_of_a_folder_and_its_advice_leaves_the_sound_half(tmp_path, capsys):
    write_takes(
        tmp_path / "data", [(qpos if n in (0, 1) else a, qpos) for n, (a, qpos) in enumerate(PEOPLE[:4])]
    )
    train = ["train", "bc", "--encoder", "scratch:test_resnet", "--steps", 1, "--out", tmp_path / "run"]
    message = refusal(capsys, *train, "--data", tmp_path / "data", "--demos", 1)
    assert "in 2 of 4 episodes (0-1), the action is a copy" in message and not (tmp_path / "run").exists()
    follow(message)
    for episode, (action, _) in zip(rs.open_dataset(tmp_path / "data_kept"), PEOPLE[2:4], strict=True):
        np.testing.assert_allclose(episode.action, action, 1e-6)
