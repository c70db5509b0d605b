"""Why rollouts failed: where they began, their videos, and a trial's report."""

import csv
import io

import av
import numpy as np
import pytest
from scipy.stats import mannwhitneyu

import robotstack as rs
from robotstack.core.loop import Alarm, Monitored, Outcome
from robotstack.evaluation.failures import Case, diagnose
from robotstack.evaluation.starts import Coverage, SeenStarts
from robotstack.evaluation.trial_report import McNemarTest
from robotstack.evaluation.videos import first_step, recorded_video
from robotstack.training.recipes import make_config, train
from tests.commands import call, printed_commands, refusal
from tests.shared_files import shared
from tests.training.test_improve import SMALL, demos  # noqa: F401


def decoded(video):
    with av.open(io.BytesIO(video)) as file:
        return [frame.to_ndarray(format="rgb24") for frame in file.decode()]


def test_each_choice_fills_the_widest_gap_that_is_left():
    failed = {"near": (1, 0), "far": (10, 0), "beside far": (9, 0), "half way": (5, 0), "unknown": None}
    assert Coverage({"only": (0, 0)}).widest_gaps(failed, 2) == ["far", "half way"]
    assert Coverage({}).widest_gaps(failed, 9)[-1] == "unknown"


def test_the_nearest_demonstration_is_of_the_same_task():
    coverage = Coverage({"near": (0, 1), "far": (3, 4)}, tasks={"near": "open it", "far": "close it"})
    assert coverage.nearest((0, 0), "close it") == ("far", 5) and coverage.nearest((0, 0)) == ("near", 1)


@pytest.mark.parametrize("farther", [0.0, 0.01, 0.03, 0.1])
def test_too_few_demonstrations_are_blamed_only_where_mann_and_whitney_would(farther):
    random = np.random.default_rng(0)
    failed, passed = random.uniform(0, 0.1, 12) + farther, random.uniform(0, 0.1, 20)
    cases = [Case("", "grasp", (x, 0)) for x in failed] + [Case("", None, (0, y)) for y in passed]
    text, blamed = diagnose(cases, Coverage({"only": (0, 0)}))
    assert blamed == (mannwhitneyu(failed, passed, alternative="greater").pvalue < 0.05)
    assert text.startswith(
        f'12 of 32 failed, at "grasp". Failures began a median of {100 * np.median(failed):.1f} cm'
    )


def test_an_object_is_found_in_photos_whose_light_drifts_and_whose_camera_creeps():
    random = np.random.default_rng(0)
    table = np.kron(random.integers(60, 160, (16, 21, 3)), np.ones((16, 16, 1)))
    places, photos = random.integers(30, 200, (6, 2)), {}
    for number, (column, row) in enumerate(places):
        down, right = random.integers(0, 3, 2)
        photo = table[down : down + 240, right : right + 320].copy()
        if number:
            photo[row - 6 : row + 7, column - 6 : column + 7] = 200, 20, 20
        photos[number] = (photo * random.uniform(0.7, 1.2) + random.normal(0, 3, photo.shape)).astype(
            np.uint8
        )
    found = SeenStarts(photos, {}, "top").places
    assert list(found) == [1, 2, 3, 4, 5] and np.abs(list(found.values()) - places[1:]).max() < 3


def test_a_real_robot_s_restless_hands_are_not_mapped_as_its_object():
    episodes = dict(
        enumerate(
            rs.open_dataset(shared("data/real/g1/early"), mapping={"units": "radians", "colours": "rgb"})
        )
    )
    camera = episodes[0].cameras[0]
    seen = SeenStarts({at: each.image(camera, 0) for at, each in episodes.items()}, episodes, camera)
    assert not seen.places and not seen.coverage.starts and seen.nearest(7) == 7


def test_a_video_begins_before_the_first_alarm_beside_the_same_pose_of_a_demonstration(demos):  # noqa: F811
    monitor = Monitored((Alarm("grip", 200, ""), Alarm("grip", 500, "")))
    assert first_step(Outcome(800, monitor=monitor), 50) == 125
    assert first_step(Outcome(800, alarms=("A hand",), alarm_step=20, monitor=monitor), 50) == 0
    rollout, other = rs.open_dataset(demos)[:2]
    frames = decoded(recorded_video(rollout, "top", 2, other))
    assert len(frames) == len(rollout) - 2
    for half, episode in (frames[0][:, :320], rollout), (frames[0][:, -320:], other):
        errors = [np.abs(half[2::5, 2::5].astype(int) - episode.image("top", row)).mean() for row in range(4)]
        assert np.argmin(errors) == 2


def test_a_trial_keeps_its_episodes_and_explains_its_failures(demos, tmp_path, capsys):  # noqa: F811
    run = train(make_config("bc", preset="hu", data=demos, out=tmp_path / "run", steps=150, **SMALL))
    out = tmp_path / "trial"
    assert call("trial", run, "--robot", "test/slider", "--placements", 4, "--seed", 4, "--out", out) == 0
    printed, page = capsys.readouterr().out, (out / "report.html").read_text()
    assert printed_commands(printed)[0][:4] == ["improve", str(run), "--robot", "test/slider"]
    episodes = rs.open_dataset(out / "episodes")
    assert [(each.info.seed, each.flaw) for each in episodes] == [
        (4, "failed"),
        (5, None),
        (6, "failed"),
        (7, None),
    ]
    table = list(csv.DictReader((out / "rollouts.csv").read_text().splitlines()))
    assert [row["failed_stage"] for row in table] == ["the task", "", "the task", ""]
    assert table[2]["episode"] == "episodes/episode_2.hdf5" and "A map of the placements" in page
    assert page.count("On the right is the nearest demonstration, demos/episode_") == 2

    (out / "report.html").unlink()
    assert call("report", out, "--names", "BC") == 0 and (out / "report.html").read_text() == page
    assert (out / "results.csv").read_text().splitlines()[1].startswith("BC,success,0.5,0.15")
    rows = (out / "rollouts.jsonl").read_text().splitlines(keepends=True)
    (out / "rollouts.jsonl").write_text("".join(rows[:-1]))
    assert "rollouts left" in refusal(capsys, "report", out)


def test_a_trial_s_headline_names_a_winner_only_if_it_has_one():
    assert str(McNemarTest("A", "B", 0, 8, 0.0078)).startswith("B is better than A (p = 0.0078).")
    unclear = str(McNemarTest("A", "B", 1, 0, 1.0))
    assert unclear.startswith("A succeeded on 1 placement where B failed") and "cannot tell" in unclear
