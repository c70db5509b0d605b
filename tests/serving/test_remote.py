"""ws://HOST:PORT in the place of a run: openpi's conventions, and servers that fail."""

import dataclasses
import json
import socket
import threading
from contextlib import closing

import numpy as np
import pytest

import robotstack as rs
from robotstack.core.config import to_plain
from robotstack.data.dataset import open_episode
from robotstack.evaluation.trial import run_trial
from robotstack.evaluation.trial_plan import Design
from robotstack.policies.info import PolicyInfo
from robotstack.runtime import commands, predictor
from robotstack.runtime.predictor import ProcessPredictor
from robotstack.serving.client import RemotePolicy, ServerError, find_server
from robotstack.serving.protocol import FORMAT, PolicyCard
from robotstack.serving.server import serving
from tests.commands import call, refusal
from tests.data.recordings import SPEC
from tests.runtime.test_supervision import arm  # noqa: F401
from tests.serving.servers import scripted_server
from tests.training.runs import train_act

CAMERAS = {"top": (48, 64), "front": (48, 64), "left_wrist": (50, 31)}
ALOHA = dataclasses.replace(SPEC, cameras=CAMERAS, default_cameras=tuple(CAMERAS), gripper_action="horn")
RANDOM = np.random.default_rng(0)
SEEN = rs.Observation(
    RANDOM.normal(size=14),
    {name: RANDOM.integers(0, 256, (*size, 3), np.uint8) for name, size in CAMERAS.items()},
)
CHUNK = RANDOM.normal(size=(50, 14))


def test_openpi_gets_its_own_cameras_layout_and_prompt_and_no_converted_joints():
    tools, codec = (pytest.importorskip(f"openpi_client.{name}") for name in ("image_tools", "msgpack_numpy"))
    requests = []

    def answer(request):
        requests.append(request)
        return {"actions": CHUNK, "policy_timing": {"infer_ms": np.float32(3)}}

    with scripted_server(answer, codec=(codec.packb, codec.unpackb)) as address:
        for options in ("?prompt=Fold the towel", "/?cam_high=front"):
            with closing(RemotePolicy(find_server(address + options).on(ALOHA))) as remote:
                np.testing.assert_array_equal(remote.predict(SEEN, seed=1), CHUNK)
    shown = {name: tools.resize_with_pad(SEEN.images[name], 224, 224).transpose(2, 0, 1) for name in CAMERAS}
    images = {"cam_high": shown["top"], "cam_left_wrist": shown["left_wrist"]}
    np.testing.assert_equal(requests[0], {"state": SEEN.qpos, "images": images, "prompt": "Fold the towel"})
    np.testing.assert_equal(
        requests[1], {"state": SEEN.qpos, "images": images | {"cam_high": shown["front"]}}
    )


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({"gripper_action": "opening"}, "add grippers=raw"),
        ({"default_cameras": ("front",)}, "cam_high=NAME"),
        ({"rate_hz": 30.0}, "50 Hz"),
        ({"joint_names": ("x",)}, "14 joints"),
        ({"absolute_actions": False}, "absolute for the policy, and relative for the robot"),
    ],
)
def test_a_robot_that_would_misread_openpis_actions_is_refused(change, message):
    with scripted_server(None) as address, pytest.raises(rs.RobotstackError, match=message):
        find_server(address).on(dataclasses.replace(ALOHA, **change))


@pytest.mark.parametrize(
    ("reply", "message"),
    [
        ({"actions": CHUNK * np.nan}, "NaN"),
        ({"actions": CHUNK[:, :8]}, r"\(50, 8\), not steps x 14"),
        ({"actions": CHUNK[0]}, r"\(14,\), not steps x 14"),
        ({"action": CHUNK}, "no array called actions"),
        (
            "Traceback:\n  File x\nValueError: Prompt is required\x1b\n",
            "error: ValueError: Prompt is required$",
        ),
        ({"actions": CHUNK, "alarms": "Covered."}, "alarms that are no list of sentences"),
        ({"actions": CHUNK, "alarms": ["\x1b"]}, "alarms that are no list of sentences"),
        (b"\xc1", "not in openpi's protocol"),
        (None, "was lost"),
    ],
)
def test_a_bad_answer_is_named_and_the_next_prediction_connects_again(reply, message):
    replies = iter([reply, {"actions": CHUNK}])
    with scripted_server(lambda request: next(replies)) as address:
        remote = RemotePolicy(find_server(address).on(ALOHA))
        with pytest.raises(ServerError, match=message):
            remote.predict(SEEN)
        np.testing.assert_array_equal(remote.predict(SEEN), CHUNK)


def test_a_servers_alarms_are_few_short_and_harmless_to_a_terminal(capsys):
    reply = {"actions": CHUNK, "alarms": ["Too\x1b[2J dark.\x07", *["a" * 5000] * 100]}
    with scripted_server(lambda request: reply) as address:
        remote = RemotePolicy(find_server(address).on(ALOHA))
        remote.predict(SEEN)
    assert remote.alarms == ("Too[2J dark.", *["a" * 300] * 15)
    assert capsys.readouterr().err.endswith(f"warning: Too[2J dark.\nwarning: {'a' * 300}\n")


def test_a_silent_server_is_given_up_and_one_that_comes_back_changed_is_refused():
    released, metadata, answers = threading.Event(), {"model": 1}, [{"actions": CHUNK}]
    with scripted_server(
        lambda _: answers.pop() if answers else released.wait() and None, metadata
    ) as address:
        remote = RemotePolicy(find_server(address).on(ALOHA), timeout=0.05)
        remote.predict(SEEN)
        try:
            with pytest.raises(ServerError, match=r"has not answered for 0.05 s"):
                remote.predict(SEEN)
        finally:
            released.set()
        metadata["model"] = 2
        with pytest.raises(ServerError, match="now serves another policy"):
            remote.predict(SEEN)


def test_an_absent_server_a_wrong_address_and_an_unused_flag_are_named(capsys):
    with socket.socket() as unused:
        unused.bind(("127.0.0.1", 0))
        address = f"ws://127.0.0.1:{unused.getsockname()[1]}"
        for arguments, message in [
            ([address], f"No policy server answers at {address}"),
            ([address.replace("ws", "http")], "Give ws://HOST:PORT"),
            (["ws://127.0.0.1:port"], "Give ws://HOST:PORT"),
            ([f"{address}?promt=Reach"], "Did you mean 'prompt'"),
            ([address, "--device", "cpu"], "The server loads the policy"),
        ]:
            assert message in refusal(capsys, "deploy", *arguments, "--robot", "aloha/transfer_cube")


@pytest.fixture
def flaky(arm, monkeypatch):  # noqa: F811
    """A server for the arm on the bench, which hangs up at each request whose number is in `arm.outages`.

    Its answers to those in `arm.alarms` come with an alarm.

    The arm's clock takes no time, so each answer is waited for, and then handed over two ticks late.
    """
    info = PolicyInfo({}, arm.spec.joint_names, arm.spec.action_names)
    card = PolicyCard("act", None, False, "final", 1, "0", 8)
    metadata = {"format": FORMAT, "format_version": 1, "policy": to_plain(card), **to_plain(info)}
    requests, poll, arm.outages = [], ProcessPredictor.poll, set()
    arm.alarms = set()

    def answer(request):
        requests.append(request)
        if len(requests) in arm.alarms:
            return {"actions": np.full((8, 1), -2.0), "alarms": ["The camera top is covered."]}
        if len(requests) not in arm.outages:
            return {"actions": request["state"] + 0.01 * np.arange(8)[:, None]}
        return None

    def poll_late(self):
        if not self._asked or arm.clock.now() - self._asked[1] < 0.15:
            return None
        assert self._child.ready(60)
        return poll(self)

    monkeypatch.setattr(ProcessPredictor, "poll", poll_late)
    monkeypatch.setattr(predictor, "WARM_UP_CALLS", 1)
    with scripted_server(answer, metadata) as address:
        yield address


def test_after_an_outage_the_arm_holds_and_goes_on_without_a_jump_only_on_request(arm, flaky, capsys):  # noqa: F811
    arm.outages, arm.answers = {3, 4}, ["\n"] * 3
    (report,) = commands.deploy(flaky, "bench", steps=16)
    (_, (sent, question), (sent_later, _)) = arm.questions
    assert sent == sent_later and "holds" in question and f"{flaky} was lost" in capsys.readouterr().err
    # It holds until the answer comes, and then plays that from its first row.
    np.testing.assert_allclose(
        np.diff(arm.commands[sent - 1 : sent + 6]), [0, 0, 0, 0, 0.01, 0.01], atol=1e-9
    )
    assert (report.outcome.steps, report.outages) == (16, 1) and "latency 200 ms" in str(report)


def test_after_an_outage_nothing_moves_if_the_operator_quits_or_is_absent(arm, flaky, monkeypatch):  # noqa: F811
    arm.outages, arm.answers = {3, 6}, ["\n", "q"]
    assert commands.deploy(flaky, "bench", steps=16) == [] and len(arm.commands) == arm.questions[1][0]
    monkeypatch.setattr("os.isatty", lambda descriptor: False)
    with pytest.raises(rs.RobotstackError, match=r"was lost.*The robot holds"):
        commands.deploy(flaky, "bench", steps=16, yes=True)


@pytest.mark.parametrize(("answers", "whole"), [("\nq", []), ("\n\n\n", [16])])
def test_the_rows_before_an_outage_are_kept_apart(arm, flaky, tmp_path, answers, whole):  # noqa: F811
    arm.outages, arm.answers = {3}, list(answers)
    commands.deploy(flaky, "bench", steps=16, out=tmp_path)
    (cut,) = rs.open_dataset(tmp_path / "incomplete")
    assert cut.applied_action[:, 0].tolist() == arm.commands[4 : arm.questions[1][0]]
    assert [len(open_episode(path)) for path in tmp_path.glob("*.hdf5")] == whole


def test_an_alarm_ends_the_rollout_and_nothing_of_its_chunk_is_played(arm, flaky, tmp_path):  # noqa: F811
    arm.alarms, arm.answers = {3}, ["\n"]
    (report,) = commands.deploy(flaky, "bench", steps=16, out=tmp_path)
    assert "ALARM: The camera top is covered." in str(report) and min(np.diff(arm.commands)) >= 0
    (cut,) = rs.open_dataset(tmp_path / "incomplete")
    assert len(cut) == report.outcome.steps < 16 and cut.info.notes["alarms"] == list(report.alarms)


def test_a_trial_scores_a_rollout_that_an_alarm_ends(arm, flaky, tmp_path):  # noqa: F811
    arm.alarms, arm.answers = {2}, ["\n", "\n", "n"]
    score = run_trial([flaky], "bench", tmp_path, Design(placements=1, steps=16)).runs[flaky]["success"]
    assert (score.successes, score.episodes) == (0, 1)


def test_a_trial_plays_an_interrupted_rollout_again_and_reports_the_latency(arm, flaky, tmp_path):  # noqa: F811
    arm.outages, arm.answers = {3}, [*"\n" * 5, "y"]
    summary = run_trial([flaky], "bench", tmp_path, Design(placements=1, steps=16))
    assert "connect again" in arm.questions[2][1] and summary.held[flaky].steps == 16
    assert "latency 200 ms at the median" in (tmp_path / "report.html").read_text()


@pytest.mark.slow
def test_evaluating_and_recording_through_the_server_equal_the_local_ones(tmp_path):
    scene = ["--robot", "aloha/transfer_cube", "--workers", 1]
    frames = ["--image-size", 48, 64, "--frame-every", 100, "--episodes", 1]
    assert call("record", *scene, *frames, "--out", tmp_path / "data") == 0
    run = train_act(tmp_path / "data", tmp_path / "run")
    with serving(run, port=0) as address:
        for name, policy in [("local", run), ("remote", address)]:
            flags = ["--episodes", 1, "--videos", 0, "--latency", 1]
            assert call("eval", policy, *scene, *flags, "--out", tmp_path / name) == 0
            flags = ["--operator", policy, "--steps", 20, "--keep-failed"]
            assert call("record", *scene, *frames, *flags, "--out", tmp_path / f"{name}_data") == 0
    for file in ("episodes.jsonl", "evaluation.json"):
        assert (tmp_path / "local" / file).read_text() == (tmp_path / "remote" / file).read_text()
    local, remote = (rs.open_dataset(tmp_path / f"{name}_data")[0].action for name in ("local", "remote"))
    np.testing.assert_array_equal(local, remote)
    assert json.loads((tmp_path / "remote/summary.json").read_text())["policy"]["run"] == address
    assert "ms at the median" in (tmp_path / "remote/report.html").read_text()


@pytest.mark.slow
def test_one_of_openpis_servers_is_evaluated_in_simulation(tmp_path, capsys):
    def hold(request):
        assert request["images"]["cam_high"].shape == (3, 224, 224) and request["prompt"] == "Transfer cube"
        return {"actions": np.tile(request["state"], (200, 1))}

    with scripted_server(hold) as address:
        flags = ["--episodes", 1, "--videos", 0, "--workers", 1, "--out", tmp_path]
        assert "Give one, such as --robot" in refusal(capsys, "eval", address, *flags)
        assert call("eval", f"{address}?prompt=Transfer cube", "--robot", "aloha/transfer_cube", *flags) == 0
    assert json.loads((tmp_path / "summary.json").read_text())["conditions"]["none"]["episodes"] == 1
