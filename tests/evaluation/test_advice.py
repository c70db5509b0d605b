"""What a report concludes, from episodes that are made up."""

import dataclasses
import shlex
from pathlib import Path

import pytest
from scipy.stats import binomtest

from robotstack.core.robot import RobotSpec, SuccessRule
from robotstack.evaluation.comparison import paired_test
from robotstack.evaluation.episodes import EpisodeResult
from robotstack.evaluation.evaluate import shift_kinds
from robotstack.evaluation.results import PolicyRecord, Video
from robotstack.evaluation.summary import advise, choose_videos, summarise
from robotstack.policies.info import PolicyInfo
from robotstack.runtime.environments import EnvConfig
from robotstack.runtime.policy_runner import PolicyRunner

TASK = "aloha/screwdriver"
SPEC = RobotSpec(TASK, 50, (), (), (), (), True, {}, (), 10, SuccessRule())
INFO = PolicyInfo({"top": (48, 64)}, (), ("a",), training_seeds=(0, 1))


def played(**wins):
    """Ten episodes in each condition, of which the first so many succeed."""
    return {
        (name, seed): EpisodeResult(10, seed < count, failed_stage=None if seed < count else "grasp")
        for name, count in wins.items()
        for seed in range(10)
    }


def summary_of(outcomes):
    kinds = shift_kinds(TASK, [name for name, _ in outcomes])
    summary = summarise(PolicyRunner(), EnvConfig.of(TASK), SPEC, kinds, outcomes)
    return dataclasses.replace(summary, policy=PolicyRecord("/my runs/a;b", "act", None, False, "final", 1))


@pytest.mark.parametrize(
    ("wins", "words"),
    [
        ({"none": 10, "darker": 9, "camera_moved": 3}, ["robotstack", "harden", "/my runs/a;b", "--data"]),
        ({"none": 4, "camera_moved": 0}, ["robotstack", "record", "--robot", TASK]),
        ({"none": 10, "darker": 9}, ["robotstack", "eval", "/my runs/a;b", "--robot"]),
        ({"none": 10, "burns_test": 2}, []),
        ({"none": 10, "everything": 9}, []),
    ],
)
def test_the_command_fits_what_went_wrong(wins, words):
    advice = advise(summary_of(played(**wins)), INFO, EnvConfig.of(TASK), Path("out"))
    assert shlex.split(advice.command or "")[:4] == words


def test_a_hardened_run_is_not_sent_to_be_hardened_again():
    advice = advise(
        summary_of(played(none=10, camera_moved=3)), INFO, EnvConfig.of(TASK), Path("out"), hardened=True
    )
    assert advice.command is None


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


def test_the_paired_test_is_mcnemar_s_and_counts_a_shared_start_once():
    ours, theirs = played(none=9, darker=9, brighter=9), played(none=1, darker=1, brighter=1)
    theirs["none", 9] = EpisodeResult(10, True)
    found = paired_test(ours, theirs, {"none"})
    assert (found.difference, found.p_value) == pytest.approx((0.7, binomtest(8, 9).pvalue))
    assert paired_test(ours, theirs, {"darker", "brighter"}).p_value == pytest.approx(binomtest(8, 8).pvalue)
    theirs["none", 9] = EpisodeResult(10, True, unstable=True)
    assert paired_test(ours, theirs, {"none"}).starts == 9
