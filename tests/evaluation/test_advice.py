"""What a report concludes, from episodes that are made up."""

import dataclasses
from pathlib import Path

import pytest
from scipy.stats import binomtest

from robotstack.core.chunks import Execution
from robotstack.core.robot import RobotSpec, SuccessRule
from robotstack.evaluation.advice import advise
from robotstack.evaluation.comparison import paired_test
from robotstack.evaluation.episodes import EpisodeResult
from robotstack.evaluation.evaluate import shift_kinds
from robotstack.evaluation.results import Video, read_summary
from robotstack.evaluation.summary import choose_videos, summarise
from robotstack.policies.runs import find_checkpoint
from robotstack.runtime.environments import EnvConfig, env_for
from robotstack.runtime.policy_runner import PolicyRunner
from robotstack.runtime.record import record
from tests.commands import call, follow, printed_commands
from tests.hardening.test_command import quick  # noqa: F401
from tests.training.runs import train_act
from tests.training.test_improve import demos  # noqa: F401

TASK = "aloha/screwdriver"
SPEC = RobotSpec(TASK, 50, (), (), (), (), True, {}, (), 10, SuccessRule())


def played(**wins):
    """Ten episodes in each condition, of which the first so many succeed."""
    return {
        (name, seed): EpisodeResult(10, seed < count, failed_stage=None if seed < count else "grasp")
        for name, count in wins.items()
        for seed in range(10)
    }


def summary_of(outcomes):
    kinds = shift_kinds(TASK, [name for name, _ in outcomes])
    return summarise(PolicyRunner(), EnvConfig.of(TASK), SPEC, kinds, outcomes)


@pytest.fixture
def checkpoint(demos, tmp_path, monkeypatch):  # noqa: F811
    """Its data was named by a relative path, from another folder than the one that advice is taken in."""
    monkeypatch.chdir(tmp_path)
    run = train_act(Path(demos.name), Path("my runs/a;b"), steps=2, keep_every=1)
    monkeypatch.chdir(demos)
    return find_checkpoint(tmp_path / run)


def advised(checkpoint, outcomes, task="test/slider"):
    advice = advise(
        summary_of(outcomes), outcomes, checkpoint, EnvConfig.of(task), checkpoint.run / "../eval"
    )
    return advice.command


@pytest.mark.slow
def test_a_run_that_loses_under_a_shift_is_hardened_by_the_command_that_it_is_given(checkpoint, quick):  # noqa: F811
    earlier, outcomes = find_checkpoint(f"{checkpoint.run}@1"), played(none=10, darker=9, camera_moved=3)
    checkpoint.run.with_name("a;b_hardened").mkdir()
    (command,) = printed_commands(advised(earlier, outcomes))
    assert call(*command, *quick, "--fixed", "top") == 0
    hardened = find_checkpoint(checkpoint.run.with_name("a;b_hardened_2"))
    assert hardened.description.derivation.source == str(checkpoint.run)
    assert hardened.description.progress.step == 1 and advised(hardened, outcomes) is None


@pytest.mark.slow
def test_a_weak_run_is_improved_by_the_command_that_it_is_given(checkpoint):
    command = advised(checkpoint, played(none=4, camera_moved=0))
    follow(command + " --workers 1 --episodes 1 --eval-episodes 2 --videos 0")
    assert (checkpoint.run.with_name("a;b_improved") / "round_1/run/run.json").exists()


def test_strict_failures_have_a_stage_and_a_video_and_trouble_the_advice(checkpoint):
    outcomes = {
        ("none", seed): EpisodeResult(
            10, seed < 18, seed < 13, failed_stage="hand over" if seed > 12 else None
        )
        for seed in range(20)
    }
    summary = summary_of(outcomes)
    assert summary.failed_stages == {"none": {"hand over (strict rule)": 5, "hand over": 2}}
    videos = choose_videos(summary, outcomes)
    assert [video.seed for video in videos[:5]] == [13, 18, 0, 14, 19] and len(videos) == 20
    advice = advise(summary, outcomes, checkpoint, EnvConfig.of("test/slider"), checkpoint.run)
    assert advice.reason.startswith('7 of 20 failed, 5 of them at "hand over (strict rule)".')
    assert advice.command.startswith("robotstack improve")


def test_an_unstable_run_has_its_own_data_checked_if_that_is_there(checkpoint, demos):  # noqa: F811
    outcomes = {("none", seed): EpisodeResult(10, False, unstable=seed > 0) for seed in range(3)}
    assert follow(advised(checkpoint, outcomes)) == [["data", "check", str(demos)]]
    demos.rename(demos.with_name("elsewhere"))
    assert advised(checkpoint, outcomes) is None
    assert advised(checkpoint, played(none=10, camera_moved=3)) is None


@pytest.mark.parametrize("wins", [{"burns_test": 2}, {"everything": 9}])
def test_no_command_is_given_where_none_helps(wins, checkpoint):
    assert advised(checkpoint, played(none=10, **wins), TASK) is None


@pytest.mark.slow
def test_a_sound_run_meets_the_field_s_shifts_as_it_met_the_others(tmp_path):
    record("metaworld/drawer-close", tmp_path / "data", 1, image_size=(32, 32), frame_every=20)
    found = find_checkpoint(train_act(tmp_path / "data", tmp_path / "run"))
    env, execution = env_for(found.info), Execution(horizon=5, latency=1)
    summary = dataclasses.replace(summary_of(played(none=10)), execution=execution)
    follow(
        advise(summary, played(none=10), found, env, tmp_path / "eval").command
        + " --episodes 1 --videos 0 --end-early"
    )
    again = read_summary(tmp_path / "eval_field")
    assert (again.quality, again.execution) == ("fast", execution) and "camera_moved" in again.conditions


def test_kinds_pool_their_conditions_and_the_first_video_is_a_failure_in_the_worst():
    outcomes = played(none=10, darker=8, brighter=3, camera_moved=5)
    summary = summary_of(outcomes)
    assert {kind: score.rate for kind, score in summary.by_kind.items()} == {
        "none": 1,
        "lighting": 0.55,
        "camera": 0.5,
    }
    assert summary.failed_stages == {"lighting": {"grasp": 9}, "camera": {"grasp": 5}}
    assert choose_videos(summary, outcomes)[0] == Video("brighter", 3, False)
    rival = [Video("none", 1, True), Video("brighter", 9, False), Video("darker", 2, False)]
    assert choose_videos(summary, outcomes, rival)[0] == Video("darker", 2, True)
    outcomes = played(none=9, brighter=3)
    assert choose_videos(summary_of(outcomes), outcomes)[:2] == [
        Video("none", 9, False),
        Video("brighter", 3, False),
    ]


def test_the_paired_test_is_mcnemar_s_and_counts_a_shared_start_once():
    ours, theirs = played(none=9, darker=9, brighter=9), played(none=1, darker=1, brighter=1)
    theirs["none", 9] = EpisodeResult(10, True)
    found = paired_test(ours, theirs, {"none"})
    assert (found.difference, found.p_value) == pytest.approx((0.7, binomtest(8, 9).pvalue))
    assert paired_test(ours, theirs, {"darker", "brighter"}).p_value == pytest.approx(binomtest(8, 8).pvalue)
    theirs["none", 9] = EpisodeResult(10, True, unstable=True)
    assert paired_test(ours, theirs, {"none"}).starts == 9
