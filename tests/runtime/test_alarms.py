"""Alarms between predictions: from the policy's process or a server to a robot, and into reports."""

import dataclasses
import json
import threading
from contextlib import closing
from functools import partial
from pathlib import Path

import numpy as np
import pytest
import torch

import robotstack as rs
from robotstack.core.chunks import Execution, Prediction
from robotstack.core.config import to_plain
from robotstack.core.loop import Outcome, Replay
from robotstack.core.plugins import load_plugins
from robotstack.evaluation.evaluate import evaluate
from robotstack.evaluation.statistics import AlarmCounts, score
from robotstack.evaluation.trial import run_trial
from robotstack.evaluation.trial_plan import Design
from robotstack.policies.checkpoint import load_policy, save_checkpoint
from robotstack.policies.info import PolicyInfo
from robotstack.policies.runs import Progress
from robotstack.policies.transform_catalogue import StoredTransform
from robotstack.policies.transforms import build_transform
from robotstack.runtime import commands, predictor, session
from robotstack.runtime.environments import EnvCache, EnvConfig
from robotstack.runtime.pool import PolicyInterface, Rollout
from robotstack.runtime.predictor import ProcessPredictor, load_predict
from robotstack.serving.client import RemotePolicy, ServerError, find_server
from robotstack.serving.protocol import FORMAT, PolicyCard
from robotstack.serving.server import serving
from robotstack.testing.policy import INFO
from tests.commands import call
from tests.hardware.rigs import quick_rig
from tests.policies.tiny import make_policy
from tests.runtime.test_supervision import arm  # noqa: F401
from tests.serving.servers import scripted_server

CUBE, HAND = "aloha/transfer_cube", "A hand is in the way."
BLACK, GREY = (rs.Observation(np.zeros(14), {"top": np.full((48, 64, 3), v, np.uint8)}) for v in (0, 99))


def metadata(chunk=40, **more):
    card = to_plain(PolicyCard("act", None, False, "final", 1, "0", chunk))
    info = to_plain(PolicyInfo({}, ("x",), ("x",)))
    return {"format": FORMAT, "format_version": 1, "policy": card, **info, **more}


@pytest.fixture
def run(use_plugins, tmp_path):
    use_plugins(Path(__file__).with_name("darkness.py"))
    load_plugins()
    policy = make_policy("act", info=dataclasses.replace(INFO, cameras={"top": (48, 64)}), chunk=400)
    policy.set_scale("action", np.tile([0, -0.96, 1.16, 0, -0.3, 0, 0], 2), np.full(14, 0.01))
    policy.set_transforms([build_transform(StoredTransform("darkness"), policy, "the test")])
    save_checkpoint(tmp_path / "run", policy, Progress(5))
    return tmp_path / "run"


@pytest.fixture
def watched(arm, monkeypatch):  # noqa: F811
    """A server whose one chunk lasts the episode, and which sees a hand once the arm has passed 0.235.

    The arm's clock takes no time, so each answer is waited for.
    """

    def answer(request):
        if request.get("watch"):
            return {"alarms": [HAND] * bool(request["state"][0] > 0.235)}
        return {"actions": request["state"] + 0.01 * np.arange(40)[:, None]}

    receive = predictor._Lane._receive
    monkeypatch.setattr(predictor._Lane, "_receive", lambda self, wait: receive(self, True))
    with scripted_server(answer, metadata(watch=True)) as address:
        yield address


def test_a_robot_holds_in_mid_chunk_and_moves_again_only_on_request(arm, watched, monkeypatch, capsys):  # noqa: F811
    arm.answers = ["\n", "q"]
    (report,) = commands.deploy(watched, "bench", steps=30, episodes=2)
    # From 0.19 it is seen at 0.24 before step 6, and at 10 Hz every second step is watched.
    assert (report.alarms, report.outcome.steps) == ((HAND,), 6) and arm.commands[-1] == pytest.approx(0.24)
    sent, question = arm.questions[1]
    assert sent == len(arm.commands) and "An alarm stopped the robot" in question
    assert f"The robot holds. {HAND}" in capsys.readouterr().err

    monkeypatch.setattr("os.isatty", lambda descriptor: False)
    with pytest.raises(rs.RobotstackError, match=f"The robot holds.*{HAND}"):
        commands.deploy(watched, "bench", steps=30, episodes=2, yes=True)
    assert arm.commands[sent:] == pytest.approx([0.19, 0.19, 0.2, 0.21, 0.22, 0.23, 0.24])


def test_a_trial_counts_alarms_and_asks_before_a_driver_may_drop_the_arm(arm, watched, tmp_path, monkeypatch):  # noqa: F811
    monkeypatch.setattr(session, "opening_may_move", lambda *_: True)
    arm.close = lambda: arm.questions.append("closed")
    arm.answers = ["\n", "\n", "\n", "n", "\n"]
    summary = run_trial([watched], "bench", tmp_path, Design(placements=1, steps=30), videos=False)
    assert summary.runs[watched]["success"].alarms == AlarmCounts(1, 1, {HAND[:-1]: 1}, 0, None)
    assert json.loads((tmp_path / "rollouts.jsonl").read_text())["alarm_step"] == 6
    assert f"{HAND[:-1]}: 1" in (tmp_path / "report.html").read_text()
    assert "disconnect" in arm.questions[-2][1] and arm.questions[-1] == "closed"


def test_frames_are_checked_while_a_prediction_is_still_under_way():
    released = threading.Event()

    def answer(request):
        if request.get("watch"):
            return {"alarms": [HAND]}
        assert request.get("warm_up") or released.wait(60)
        return {"actions": np.ones((2, 1))}

    seen = rs.Observation(np.zeros(1))
    with (
        scripted_server(answer, metadata(watch=True)) as address,
        closing(ProcessPredictor(partial(load_predict, find_server(address)), 1, None)) as process,
    ):
        process.warm_up(seen)
        process.submit(3, seen)
        process.watcher.submit(4, seen)
        look = process.watcher.poll()
        released.set()
        chunk = process.poll()
    assert (look.step, look.alarms, chunk.step, chunk.alarms) == (4, (HAND,), 3, ())


@pytest.mark.parametrize("said", [metadata(), metadata(watch=False), {"watch": True}])
def test_an_older_server_and_openpis_are_never_asked_to_watch(said):
    with scripted_server(None, said) as address:
        assert RemotePolicy(find_server(address)).watcher() is None


def test_a_look_without_alarms_is_an_error_after_which_both_lines_connect_again():
    threads = []

    def answer(request):
        threads.append(threading.current_thread())  # the server has one for each connection
        return {"actions": np.ones((2, 1))}

    seen = rs.Observation(np.zeros(1))
    with (
        scripted_server(answer, metadata(watch=True)) as address,
        closing(RemotePolicy(find_server(address))) as remote,
    ):
        remote.predict(seen), remote.predict(seen)
        with pytest.raises(ServerError, match="no list of sentences"):
            remote.watcher()(seen)
        remote.predict(seen)
    assert threads[0] is threads[1] and len(set(threads)) == 3


def test_a_look_leaves_the_policy_as_it_was_and_a_batch_has_alarms_by_observation(run, monkeypatch):
    policy = load_policy(run, device="cpu")
    watch = policy.watcher()
    policy.predict(GREY)
    (dark,) = watch(BLACK)
    assert policy.alarms == () == watch(GREY) and make_policy("act").watcher() is None
    policy.predict_batch([BLACK, GREY])
    assert policy.batch_alarms == [(dark,), ()]
    with serving(run, port=0) as address, closing(RemotePolicy(find_server(address))) as remote:
        assert [remote.watcher()(seen) for seen in (BLACK, GREY)] == [(dark,), ()]
        with pytest.raises(ServerError, match="no image from top"):
            remote.watcher()(rs.Observation(np.zeros(14)))
    # A GPU's path, on which the observations are collated together.
    monkeypatch.setattr(policy, "_predict", lambda seen, rows: policy.collate(seen)["qpos"].numpy())
    monkeypatch.setattr(policy, "accelerator", type("Gpu", (), {"on_gpu": True})())
    monkeypatch.setattr("torch.empty", lambda *shape, dtype, pin_memory: torch.zeros(shape, dtype=dtype))
    policy.predict_batch([GREY] * 8 + [BLACK, GREY])
    assert policy.batch_alarms == [()] * 8 + [(dark,), ()]


def test_alarms_are_counted_by_cause_among_the_episodes_that_know_theirs():
    far = [f"The camera cam2 has moved by {pixels} pixels. Put it back." for pixels in (31, 40.5)]
    outcomes = [
        Outcome(9, True, alarms=(*far, HAND), alarm_before_contact=True),
        Outcome(9, False, alarms=(far[0],), alarm_before_contact=False),
        Outcome(9, False, alarms=(), alarm_before_contact=False),
        Outcome(9, False),
        Outcome(9, False, unstable=True, alarms=()),
    ]
    reasons = {"The camera cam2 has moved by N pixels": 2, HAND[:-1]: 1}
    assert score(outcomes).alarms == AlarmCounts(3, 2, reasons, 1, 1)
    assert score(outcomes[3:4]).alarms is None and "alarm" not in str(score(outcomes[3:4]))


def test_a_rollout_is_watched_under_a_forearm_and_notes_whether_the_alarm_came_before_contact():
    scene = EnvConfig.of(CUBE, image_size=(16, 16), quality="draft", shifts=("forearm",))
    with closing(EnvCache()) as robots:
        expert = Rollout(scene, 0, None)(robots, None)
        robot = robots[scene]
        plan = np.array([step.action for step in rs.run_episode(robot, robot.expert(), seed=0)])

        def played(alarm_from):
            def request(question):
                seen, seed = question
                if seed is None:
                    return Prediction.of_watcher((HAND,) * (round(seen.time * 50) >= alarm_from))
                return Prediction(plan)

            return Rollout(scene, 0, PolicyInterface((), raises_alarms=True), end_early=True)(robots, request)

        early, late = played(75), played(125)
    assert 80 < expert.contact_step == early.contact_step < 125 and early.success and expert.alarms is None
    assert [(one.alarm_step, one.alarm_before_contact) for one in (early, late)] == [(80, True), (130, False)]


@pytest.mark.slow
def test_an_evaluation_watches_a_forearm_and_reports_its_alarms(run, tmp_path, capsys):
    flags = ["--robot", CUBE, "--image-size", 48, 64, "--episodes", 1, "--videos", 0, "--workers", 1]
    flags += ["--quality", "draft", "--seed", 4, "--shifts", "none", "forearm"]
    assert call("eval", run, *flags, "--out", tmp_path / "eval") == 0
    still, reached = map(json.loads, (tmp_path / "eval/episodes.jsonl").read_text().splitlines())
    assert (still["alarms"], still["alarm_step"]) == ([], None) and "contact_step" not in still
    # Its one prediction was at step 0, when the arm was still out of sight.
    assert reached["alarm_step"] in range(10, 150, 10) and reached["alarm_before_contact"] is True
    shown = capsys.readouterr().out
    assert "alarms in 0 of 1, 1 failed with none" in shown and "1 before contact, 0 failed" in shown
    assert "N pixels are foreign: 1" in (tmp_path / "eval/report.html").read_text()


@pytest.mark.slow
def test_a_served_evaluation_and_a_watched_one_have_the_same_episodes(run, tmp_path):
    settings = {"robot": CUBE, "image_size": (48, 64), "episodes": 1, "videos": 0, "workers": 1, "seed": 4}
    settings |= {"quality": "draft", "shifts": ["none", "forearm"]}
    evaluate(run, tmp_path / "local", **settings)
    with serving(run, port=0) as address:
        evaluate(address, tmp_path / "served", execution=Execution(watch=True), **settings)
    local, served = ((tmp_path / name / "episodes.jsonl").read_text() for name in ("local", "served"))
    assert local == served and "foreign" in local


@pytest.mark.slow
def test_the_virtual_rig_shows_the_forearm_and_a_deployed_policy_holds_at_it(run, tmp_path):
    with quick_rig(tmp_path, rendered=True, task=CUBE, shifts=("forearm",), leaders=False, fps=10) as rig:
        reports = []
        with pytest.raises(rs.RobotstackError, match=r"The robot holds.*foreign"):
            commands.deploy(run, rig.path, seed=4, steps=200, episodes=2, yes=True, report=reports.append)
        # With this seed the hand sets out after 1.5 s, and arrives after 2.5 s.
        assert len(reports) == 1 and 60 < reports[0].alarm_step < 150
        assert rig.ask("contact") == {"seconds": None}
        with rs.make_robot(rig.path) as robot, rs.make_robot(CUBE) as twin:
            plan = np.array([step.action for step in rs.run_episode(twin, twin.expert(), seed=0, steps=130)])
            list(rs.run_episode(robot, Replay(plan), seed=0, steps=130))
        assert 1.6 < rig.ask("contact")["seconds"] < 3
