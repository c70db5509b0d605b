import dataclasses

import pytest

import robotstack as rs
from robotstack.data.array_episode import ArrayEpisode
from robotstack.runtime.pool import Pool
from robotstack.runtime.record import record
from robotstack.training.rollouts import warn_if_replay_fails
from tests.commands import call, printed_commands


@pytest.fixture(scope="module")
def pool():
    with Pool(1) as pool:
        yield pool


@pytest.fixture(scope="module")
def episode(tmp_path_factory):
    folder = tmp_path_factory.mktemp("drawer")
    record("metaworld/drawer-close", folder, 1, cameras=[], workers=1)
    return rs.open_dataset(folder)[0]


def standing_still(episode, **changes):
    columns = {"qpos": episode.qpos, "action": 0 * episode.action}
    return ArrayEpisode(episode.path, dataclasses.replace(episode.info, **changes), columns)


def test_sound_demonstrations_and_known_failures_pass_in_silence(episode, pool, capsys):
    warn_if_replay_fails([episode, standing_still(episode, success=False)], 3, pool)
    assert not capsys.readouterr().err


@pytest.mark.parametrize(
    ("changes", "cause"), [({}, "actions were edited"), ({"versions": {"mujoco": "2.1"}}, "with mujoco 2.1")]
)
def test_a_success_whose_replay_fails_is_reported_with_its_cause(episode, pool, capsys, changes, cause):
    warn_if_replay_fails([episode, standing_still(episode, **changes)], 3, pool)
    said = capsys.readouterr().err
    assert "1 of the 2 demonstrations" in said and cause in said


@pytest.mark.slow
def test_the_command_in_the_warning_shows_that_episode(episode, pool, tmp_path, capsys):
    warn_if_replay_fails([standing_still(episode)], 1, pool)
    ((*command, view),) = printed_commands(capsys.readouterr().err)
    assert view == "window" and call(*command, tmp_path / "seen.rrd") == 0  # a file needs no screen
    assert f"{len(episode)} steps" in capsys.readouterr().out and (tmp_path / "seen.rrd").stat().st_size
