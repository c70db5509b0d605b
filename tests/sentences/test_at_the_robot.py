"""Sentences at a real-time arm, whose clock and keyboard the test controls."""

import dataclasses

import pytest

import robotstack as rs
from robotstack.core.config import to_plain
from robotstack.core.files import read_jsonl, write_jsonl
from robotstack.evaluation.trial import run_trial
from robotstack.evaluation.trial_plan import DesignOptions
from robotstack.evaluation.trial_report import write_trial_report
from robotstack.policies.info import UNSURE, LearnedTask, PolicyInfo
from robotstack.runtime.commands import deploy
from robotstack.runtime.record import record
from robotstack.serving.protocol import FORMAT, PolicyCard
from tests.runtime.test_supervision import arm  # noqa: F401
from tests.serving.servers import scripted_server

UP, DOWN, FAR = "raise it", "lower it", "烤面包 <b>"


@pytest.fixture
def served(arm):  # noqa: F811
    """The address of a policy of two tasks, and the prompts on which it has been asked to act."""
    spec, prompts = arm.spec, []
    info = PolicyInfo({}, spec.joint_names, spec.action_names, spec=spec)
    info = dataclasses.replace(info, tasks=(LearnedTask((UP,)), LearnedTask((DOWN,))), text_encoder="hf:any")
    card = to_plain(PolicyCard("act", None, False, "final", 1, "0", 50))

    def answer(request):
        prompts.extend([] if request.get("warm_up") else [request["prompt"]])
        alarms = [f"{UNSURE}: {FAR}."] if request["prompt"] == FAR else []
        return {"actions": request["state"][None].repeat(50, 0), "alarms": alarms}

    with scripted_server(
        answer, {"format": FORMAT, "format_version": 1, "policy": card, **to_plain(info)}
    ) as address:
        yield address, prompts


def test_recording_takes_the_tasks_in_turn_and_says_each(arm, tmp_path, capsys):  # noqa: F811
    arm.answers = ["\n"] * 6
    record("bench", tmp_path, 1, cameras=[], tasks=[UP, DOWN])
    record("bench", tmp_path, 3, cameras=[], tasks=[UP, DOWN])
    assert [episode.info.task for episode in rs.open_dataset(tmp_path)] == [UP, DOWN, UP]
    assert f"Episode 2 of 3: {DOWN!r}" in capsys.readouterr().err


def test_with_no_sentence_nothing_moves_and_the_tasks_are_listed(arm, served):  # noqa: F811
    arm.answers = ["\n"]  # to connect
    with pytest.raises(rs.RobotstackError, match=f"told none.*'{UP}', '{DOWN}'"):
        deploy(served[0], "bench")
    assert arm.commands == []


def test_a_typed_sentence_that_is_far_from_all_needs_a_yes(arm, served):  # noqa: F811
    address, prompts = served
    arm.answers = ["\n", "n"]
    assert deploy(address, "bench", task=FAR, steps=4) == [] and arm.commands == prompts == []
    arm.answers = ["\n", "\n", f"{FAR}\n", "y", "\n", "\n", "\n"]
    reports = deploy(address, "bench", task=DOWN, steps=4, episodes=3)
    assert [report.task for report in reports] == [DOWN, FAR, FAR] and not arm.answers
    assert list(dict.fromkeys(prompts)) == [DOWN, FAR] and not any(report.halted for report in reports)


@pytest.mark.slow
def test_a_trial_scores_each_task(arm, served, tmp_path):  # noqa: F811
    arm.answers = ["\n", *(key for verdict in "ynyn" for key in ("\n", "\n", verdict))]
    design = DesignOptions(placements=4, steps=4, tasks=(UP, "<b>lower</b>")).design()
    run_trial([served[0]], "bench", tmp_path, design, videos=False)
    rows = read_jsonl(tmp_path / "rollouts.jsonl")
    assert [row["task"] for row in rows] == [UP, "<b>lower</b>"] * 2
    write_jsonl(tmp_path / "rollouts.jsonl", [row | {"scored": True} for row in rows])  # however long it held
    summary = write_trial_report(tmp_path)
    assert summary.task_table()[1:] == [[UP, "2 of 2"], ["<b>lower</b>", "0 of 2"]]
    page = (tmp_path / "report.html").read_text()
    assert "&lt;b&gt;lower" in page and "<b>lower" not in page
