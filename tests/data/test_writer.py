import dataclasses
import signal
import subprocess
import sys
import tracemalloc

import numpy as np
import pytest

from robotstack.core.files import publish
from robotstack.core.messages import RobotstackError
from robotstack.core.robot import Calibration, GripperRange
from robotstack.data.dataset import episode_files, open_dataset, open_episode
from robotstack.data.episode import EpisodeInfo
from robotstack.data.writer import EpisodeWriter
from tests.data.aloha_files import SIZE, picture
from tests.data.recordings import SPEC, observing, save, transitions, write_dataset
from tests.shared_files import CHECKOUT


@pytest.fixture
def path(tmp_path):
    return tmp_path / "episode_0.hdf5"


def noise(row, size=SIZE):
    return np.random.default_rng(row).integers(0, 256, (*size, 3), np.uint8)


def test_everything_comes_back_exactly(path):
    spec = dataclasses.replace(
        SPEC, calibration=Calibration({"left": GripperRange(-0.6, 1.5)}), action_high=(np.inf,) * 14
    )
    info = EpisodeInfo(
        spec, 2**40, {"shifts": ["é"]}, "expert", np.True_, False, {"a": "1"}, {"n": np.int64(3)}
    )
    steps = transitions(cameras=("top", "side"), draw=noise)
    episode = open_episode(save(path, steps, spec=spec, info=info, lossless=True))
    assert episode.info == info
    assert episode.cameras == ("top", "side")
    for row, step in enumerate(steps):
        seen = step.observation
        stored = episode.qpos, episode.qvel, episode.snapshots, episode.times, episode.frame_times("side")
        given = seen.qpos, seen.qvel, seen.snapshot, seen.time, seen.image_times["side"]
        stored += episode.action, episode.applied_action, episode.reward, episode.step_success
        given += step.action, step.step.action, step.step.reward, step.step.success
        np.testing.assert_equal([values[row] for values in stored], given)
        assert (episode.image("side", row) == seen.images["side"]).all()
    assert episode.effort is episode.state is episode.base_action is None
    np.testing.assert_equal(vars(episode.final), vars(steps[-1].next_observation))


def test_a_slow_rig_reports_its_true_rate_and_worst_gap(path):
    times = 100 + np.arange(13) / 35
    episode = open_episode(save(path, transitions(times=times)))
    assert (episode.rate_hz, episode.measured_rate_hz, episode.worst_gap) == pytest.approx((50, 35, 1 / 35))


def test_frames_on_some_rows_only(path):
    episode = open_episode(save(path, transitions(every=5)))
    assert (
        episode.frame_rows.tolist()
        == np.flatnonzero(~np.isnan(episode.frame_times("top"))).tolist()
        == [0, 5, 10]
    )
    assert episode.final.images == {}
    with pytest.raises(RobotstackError, match="no frame from top at row 3"):
        episode.image("top", 3)


def test_no_cameras_and_no_joints(path):
    spec = dataclasses.replace(SPEC, joint_names=())
    episode = open_episode(save(path, transitions(1, spec=spec, cameras=()), spec=spec))
    assert (episode.qpos.shape, episode.cameras, episode.frame_rows.tolist()) == ((1, 0), (), [0])
    assert episode.measured_rate_hz is episode.worst_gap is None


def test_a_frame_seen_twice_is_stored_once(path):
    steps = [observing(step, image_times={"top": step.index // 2}) for step in transitions(6)]
    assert open_episode(save(path, steps)).frame_index("top").tolist() == [0, 0, 1, 1, 2, 2]


def test_frames_without_times_are_all_kept(path):
    steps = [observing(step, image_times={}, time=0.0) for step in transitions(4)]
    episode = open_episode(save(path, steps, lossless=True))
    assert all((episode.image("top", row) == picture(row)).all() for row in range(4))


def test_a_robot_may_reuse_its_arrays(path):
    (step,) = transitions(1)
    qpos, last = step.observation.qpos.copy(), step.next_observation.qpos.copy()
    with EpisodeWriter(path, SPEC) as writer:
        writer.add(step)
        step.observation.qpos[:] = 0
        episode = open_episode(writer.save(EpisodeInfo()))
    np.testing.assert_equal([episode.qpos[0], episode.final.qpos], [qpos, last])


def write_apart(path, arriving):
    steps = transitions(4)
    with EpisodeWriter(path, SPEC, lossless=True) as writer:
        for step in steps:
            writer.add(observing(step, images={}))
        for row in arriving:
            writer.add_frame("top", picture(row), steps[row].observation.image_times["top"])
        return open_episode(writer.save(EpisodeInfo()))


def test_frames_may_arrive_apart_from_rows_in_any_order(path):
    episode = write_apart(path, [3, 0, 0, 2, 1])
    assert all((episode.image("top", row) == picture(row)).all() for row in range(4))


@pytest.mark.parametrize("arriving", [[0, 1, 3], []])
def test_a_frame_that_never_arrives_fails_the_episode(path, arriving):
    with pytest.raises(RobotstackError, match=f"{4 - len(arriving)} rows.*never arrived"):
        write_apart(path, arriving)
    assert not list(path.parent.iterdir())


def test_finishing_does_not_publish(path):
    with EpisodeWriter(path, SPEC) as writer:
        writer.add(transitions(1)[0])
        partial = writer.finish(EpisodeInfo())
        with pytest.raises(RobotstackError, match="closed"):
            writer.add(transitions(1, cameras=())[0])
    assert not episode_files(path.parent)
    publish(partial, path)
    assert len(open_episode(path)) == 1


def test_an_existing_episode_is_never_overwritten(path):
    with EpisodeWriter(path, SPEC) as writer:
        writer.add(transitions(1)[0])
        path.write_text("precious")
        with pytest.raises(RobotstackError, match="exists already"):
            writer.save(EpisodeInfo())
    with pytest.raises(RobotstackError, match="exists already"):
        EpisodeWriter(path, SPEC)
    assert [file.read_text() for file in path.parent.iterdir()] == ["precious"]


@pytest.mark.parametrize(
    ("change", "words"),
    [
        ({"qpos": np.full(14, np.nan)}, "qpos holds NaN"),
        ({"qpos": np.zeros(7)}, "qpos has shape"),
        ({"qvel": None}, "qvel is missing"),
        ({"images": {"top": picture(0, (8, 8))}}, "top's frame is"),
        ({"images": {"top": picture(0) / 255}}, "top's frame is float64"),
        ({"images": {"tip": picture(0)}}, "Did you mean 'top'"),
    ],
)
def test_a_bad_row_is_refused_and_nothing_is_left(path, change, words):
    first, second = transitions(2)
    with pytest.raises(RobotstackError, match=words):
        save(path, [first, observing(second, **change)])
    assert not list(path.parent.iterdir())


def test_an_episode_with_no_steps_is_refused(path):
    with pytest.raises(RobotstackError, match="no steps"):
        save(path, [])


def test_memory_does_not_grow_with_frames(path):
    spec = dataclasses.replace(SPEC, cameras={"top": (240, 320)})
    frame = noise(0, (240, 320))
    steps = transitions(150, spec=spec, draw=lambda row, size: frame)
    tracemalloc.start()
    try:
        save(path, steps, spec=spec)
        peak = tracemalloc.get_traced_memory()[1]
    finally:
        tracemalloc.stop()
    assert peak < path.stat().st_size / 4


def test_rows_find_their_frames_however_long_before_or_after_those_came(path):
    spec, rows = dataclasses.replace(SPEC, cameras={"top": (8, 8)}), 700  # more than are remembered
    shade, (step,) = np.random.default_rng(0).permutation(rows), transitions(1)
    with EpisodeWriter(path, spec, lossless=True) as writer:
        for row in range(rows):
            writer.add(observing(step, images={}, image_times={"top": float(shade[row])} if row % 9 else {}))
            for time in (row, row // 3):
                writer.add_frame("top", np.full((8, 8, 3), time % 256, np.uint8), time)
        writer.add(observing(dataclasses.replace(step, next_observation=None), images={}, image_times={}))
        writer.save(EpisodeInfo())
    (episode,) = open_dataset(path.parent)
    assert episode.frame_index("top").tolist() == [*np.where(np.arange(rows) % 9, shade, -1), -1]
    assert episode.image("top", 698)[0, 0, 0] == shade[698] % 256


def run_script(script, *arguments):
    command = [sys.executable, "-c", "from tests.data.recordings import *\n" + script, *map(str, arguments)]
    return subprocess.run(command, cwd=CHECKOUT, capture_output=True, text=True)


FULL_DISK = """
import resource, sys
from pathlib import Path
from robotstack.core.messages import RobotstackError

folder = Path(sys.argv[1])
for limit in range(0, (folder / "episode_0.hdf5").stat().st_size, 997):
    resource.setrlimit(resource.RLIMIT_FSIZE, (limit, resource.RLIM_INFINITY))
    try:
        save(folder / "episode_1.hdf5", transitions())
    except RobotstackError as error:
        print(error)
"""


def test_running_out_of_space_at_any_point_is_one_message(tmp_path):
    result = run_script(FULL_DISK, write_dataset(tmp_path, 1))
    assert (result.returncode, result.stderr) == (0, "")
    messages = result.stdout.splitlines()
    assert len(messages) > 20
    assert all("Free some disk space" in message for message in messages)
    assert [file.name for file in tmp_path.iterdir()] == ["episode_0.hdf5"]


KILLED = """
import os, sys
from robotstack.data import writer

write_dataset(sys.argv[1], 2)
exec(f"writer.{sys.argv[2]} = lambda *arguments: os.kill(os.getpid(), 9)")
save(episode_path(sys.argv[1], 2), transitions())
"""


@pytest.mark.parametrize("moment", ["FrameSpool.append", "FrameSpool.store", "files.publish"])
def test_a_kill_loses_no_saved_episode(tmp_path, moment):
    assert run_script(KILLED, tmp_path, moment).returncode == -signal.SIGKILL
    assert len(open_dataset(tmp_path)) == 2
    save(tmp_path / "episode_2.hdf5", transitions())
    for episode in open_dataset(tmp_path):
        episode.verify()
