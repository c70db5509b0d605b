"""`eval --data`, on ramps whose errors have closed forms, and on trained runs."""

import json
import shutil
import subprocess
import sys
from contextlib import contextmanager
from dataclasses import replace
from pathlib import Path

import numpy as np
import pytest
from scipy import stats

import robotstack as rs
from robotstack.core.config import to_plain
from robotstack.core.loop import Transition
from robotstack.data.array_episode import ArrayEpisode
from robotstack.data.dataset import episode_path
from robotstack.evaluation.action_error import Group, Targets, action_groups, holding_still
from robotstack.offline.evaluate import evaluate_offline
from robotstack.offline.rows import choose_rows
from robotstack.policies.info import PolicyInfo
from robotstack.serving import protocol
from tests.browser import look_at
from tests.commands import call, refusal
from tests.data.recordings import SPEC, save, transitions, write_dataset
from tests.evaluation.test_tables import table
from tests.policies.tiny import ACT_SETTINGS
from tests.serving.servers import scripted_server
from tests.training.runs import metrics, train_act

NAMES, ROWS, SIZE = ("elbow", "idle", "gripper"), 8, (16, 16)
RAMP = replace(
    SPEC,
    rate_hz=10.0,
    joint_names=NAMES,
    action_names=NAMES,
    action_low=(-9.0,) * 3,
    action_high=(9.0,) * 3,
    cameras={"top": SIZE, "side": SIZE},
)
SPEEDS = np.array([0.1, 0.11, 0.12])  # of each episode's elbow, in radians a step
SAG, GRIP = 0.5, 0.05
"""The idle joint reads this far below its command, and the gripper opens by this much a step."""


def ramp(speed, every=1):
    """Only the top camera tells the speed."""
    frames = {
        "top": np.full((*SIZE, 3), round(1000 * speed), np.uint8),
        "side": np.zeros((*SIZE, 3), np.uint8),
    }
    for row in range(ROWS):
        seen = rs.Observation(np.array([speed * row, 0, GRIP * row]), {} if row % every else frames, row / 10)
        action = seen.qpos + np.array([speed, SAG, GRIP])
        yield Transition(row, seen, action, rs.Step(action), seen)


def write_ramps(folder, every=1):
    for number, speed in enumerate(SPEEDS):
        save(episode_path(folder, number), ramp(speed, every), spec=RAMP)
    return folder


def replays(request, steps=4):
    ahead = np.arange(1, steps + 1)[:, None] * [request["images"]["top"].mean() / 1000, 0, GRIP]
    return request["state"] + ahead + [0, SAG, 0]


def holds(request, steps=4):
    return np.tile(request["state"], (steps, 1))


@contextmanager
def served(policy, alarms=lambda request: [], spec=RAMP):
    card = protocol.PolicyCard("act", None, False, "final", 1, "0", 4)
    metadata = {"format": protocol.FORMAT, "format_version": 1, "policy": to_plain(card)}
    metadata |= to_plain(PolicyInfo(spec.cameras, NAMES, NAMES, spec.rate_hz, spec=spec))
    with scripted_server(
        lambda asked: {"actions": policy(asked), "alarms": alarms(asked)}, metadata
    ) as address:
        yield address


def stored(folder):
    return json.loads((folder / "summary.json").read_text())


@pytest.fixture(scope="module")
def ramps(tmp_path_factory):
    return write_ramps(tmp_path_factory.mktemp("ramps"))


@pytest.fixture(scope="module")
def data(tmp_path_factory):
    return write_dataset(tmp_path_factory.mktemp("data"), 4)


@pytest.fixture(scope="module")
def run(data, tmp_path_factory):
    return train_act(data, tmp_path_factory.mktemp("runs") / "<script>one", steps=1, validation=0.25)


def test_runs_with_unlike_chunks_are_scored_on_the_same_steps_beside_holding_still(ramps, tmp_path, capsys):
    with served(holds) as still, served(lambda request: replays(request, 6)) as perfect:
        assert call("eval", still, perfect, "--data", ramps, "--out", tmp_path) == 0
    summary, said = stored(tmp_path), capsys.readouterr().out
    assert (summary["format"], summary["format_version"]) == ("robotstack.offline_evaluation", 1)
    lag = np.mean([ahead + 1 for row in range(ROWS) for ahead in range(4) if row + ahead < ROWS])
    for errors in summary["holding_still"], summary["runs"][0]["errors"]:
        assert list(errors["by_joint"].values()) == pytest.approx([0.11 * lag, SAG, GRIP * lag])
        joints = errors["by_group"]["joints"]
        assert joints["by_time"] == pytest.approx([0.11, 0.22, 0.33, 0.44])
        assert (joints["jump"]["mean"], joints["worst_jump"]) == pytest.approx((0.11, 0.12))
        interval = stats.ttest_1samp(SPEEDS * lag, 0).confidence_interval()
        assert joints["error"]["ci95"] == pytest.approx(list(interval))
    second = summary["runs"][1]
    assert list(second["errors"]["by_joint"].values()) == pytest.approx([0, 0, 0], abs=1e-9)
    assert second["against_first"]["joints"]["ci95"] == pytest.approx([-interval.high, -interval.low])

    page = (tmp_path / "report.html").read_text()
    for words in f"{still} is no better than holding still", f"{perfect} is better than", "only a stand-in":
        assert words in said and words in page
    assert f"{still} does as well with another" in said and f"{perfect} does as well" not in said
    assert "does not say which episodes it was trained on" in said
    (tmp_path / "report.html").unlink()
    assert call("report", tmp_path, "--names", "Still", "Perfect") == 0
    row, difference = table(tmp_path)[0], table(tmp_path, "differences")[0]
    assert row["name"] == "holding still" and (difference["name"], difference["against"]) == (
        "Perfect",
        "Still",
    )
    assert [float(row["low"]), float(difference["low"])] == pytest.approx([interval.low, -interval.high])
    assert (tmp_path / "report.html").read_text() == page and capsys.readouterr().out == said


def test_an_idle_joint_neither_hides_a_failure_nor_moves_unnoticed(ramps, tmp_path, capsys):
    with (
        served(lambda request: holds(request) + np.array([0, SAG, 0])) as flattered,
        served(lambda request: replays(request) + np.array([0, 2, 0])) as wild,
    ):
        assert call("eval", flattered, wild, "--data", ramps, "--out", tmp_path) == 0
    said = capsys.readouterr().out
    assert f"{flattered} is no better" in said and f"{wild} moves the idle joints, by 2 rad" in said


@pytest.mark.parametrize(
    ("shares", "verdict"),
    [
        ([0.96, 0.97, 0.96], "no better"),
        ([0.8, 0.81, 0.8], "better"),
        ([0.4, 1.2, 0.8], "not clearly better"),
        ([0.8], "not clearly better"),
        ([0.4], "better"),
    ],
)
def test_a_gain_counts_where_the_episodes_agree_on_it(shares, verdict):
    count, group = len(shares), Group("joints", "rad", (0,), True)
    shown = np.zeros((count, 1, 1))
    targets = Targets(shown, np.ones((count, 1), bool), np.arange(count), shown + 1, (group,))
    assert targets.verdict(np.reshape(shares, shown.shape), group) == verdict


def test_only_the_camera_that_is_read_contributes_and_alarms_are_counted(tmp_path, capsys):
    sparse = write_ramps(tmp_path / "sparse", every=4)

    def alarms(request):
        return ["The <b>camera</b> is covered."] * int(request["state"][0] > 0)

    with served(replays, alarms) as address:
        summary = evaluate_offline(address, sparse, tmp_path / "out", horizon=1)
    (run,) = summary.runs
    added = {swap.cameras: swap.added_error["joints"].mean for swap in run.swaps}
    assert added["side",] == 0 and 0.0099 < added["top",] == added["top", "side"] < 0.02
    assert (summary.samples, run.alarmed_samples) == (6, 3)
    assert "On 3: The &lt;b&gt;camera" in (tmp_path / "out/report.html").read_text()


def in_memory(names, actions, qpos, **spec):
    spec = replace(RAMP, action_names=names, joint_names=names[: qpos.shape[1]], **spec)
    return ArrayEpisode(Path("episode"), rs.EpisodeInfo(spec), {"action": actions, "qpos": qpos})


@pytest.mark.parametrize(
    ("names", "spec", "groups"),
    [
        (("kElbow", "kLeftHandPinky"), {}, [("joints", "rad"), ("grippers", None)]),
        (("elbow", "rail"), {}, [("joints", "rad"), ("other actions", None)]),
        (("joint_0", "joint_1"), {}, [("actions", None)]),
        (("elbow", "gripper"), {"absolute_actions": False}, [("actions", None), ("grippers", None)]),
        (("pan", "lift"), {"device_units": ((-100, 100),) * 2}, [("actions", None)]),
    ],
)
def test_only_angles_are_given_in_radians(names, spec, groups):
    actions = np.arange(6.0).reshape(3, 2)
    assert [
        (each.name, each.unit) for each in action_groups([in_memory(names, actions, actions, **spec)])
    ] == groups


def test_holding_still_is_zero_for_displacements_and_the_last_command_without_readings():
    actions = np.arange(1.0, 10).reshape(3, 3)
    assert not holding_still(in_memory(NAMES, actions, actions, absolute_actions=False)).any()
    assert (holding_still(in_memory(NAMES, actions, actions[:, :0])) == actions[[0, 0, 1]]).all()


def test_the_rows_are_bounded_and_none_is_a_policy_s_own():
    actions = np.zeros((100, 3))
    episode = in_memory(NAMES, actions, actions)
    rows = choose_rows([episode] * 1000, range(1000), (), 40)
    assert len(rows) == 40 and len(set(rows.which)) == 10 and rows.which.max() >= 900
    assert np.histogram(rows.rows, 10, (0, 100))[0].min() >= 3
    episode.columns["intervention"] = np.isin(np.arange(100), [5, 6, 7])
    rows = choose_rows([episode], [0], (), 40)
    assert rows.rows.tolist() == [5, 6, 7] and rows.targets(5).valid.sum(1).tolist() == [3, 2, 1]


def test_a_run_is_scored_on_what_it_held_out_and_training_shows_the_same(run, data, tmp_path):
    summary = evaluate_offline(run, data, tmp_path)
    (held_out,) = json.loads((run / "run.json").read_text())["split"]["held_out"]
    assert [episode.name for episode in summary.scored] == [held_out["name"]]
    assert sorted(episode.exposure for episode in summary.episodes) == [("held out",)] + [("trained",)] * 3
    episode, policy, logged = (
        rs.open_dataset(data)[held_out["position"]],
        rs.load_policy(run),
        metrics(run)[-1],
    )
    own, still = [], []
    for row, seen in enumerate(episode.observations()):
        shown = episode.applied_action[row : row + policy.chunk]
        own.extend(np.abs(policy.predict(seen)[: len(shown)] - shown))
        still.extend(np.abs(seen.qpos - shown))
    assert list(summary.runs[0].errors.by_joint.values()) == pytest.approx(np.mean(own, 0))
    for by_joint in summary.holding_still.by_joint, logged["holding_still_by_joint"]:
        assert list(by_joint.values()) == pytest.approx(np.mean(still, 0))
    for page in run / "report.html", tmp_path / "report.html":
        assert (
            f"&lt;script&gt;one is {logged['holding_still_verdict']} than holding still" in page.read_text()
        )


def test_training_warns_of_a_run_that_is_no_better(tmp_path, capsys):
    for number in range(3):  # each command is where the robot already is
        seen = [each.observation for each in transitions(seed=number)]
        steps = [Transition(row, own, own.qpos, rs.Step(own.qpos), own) for row, own in enumerate(seen)]
        save(episode_path(tmp_path / "data", number), steps)
    run = train_act(tmp_path / "data", tmp_path / "run", steps=1, model=ACT_SETTINGS["model"] | {"chunk": 1})
    assert "warning: On held-out episodes, the run is no better than holding still" in capsys.readouterr().err
    assert 'class="warning">On held-out episodes, run is no better' in (run / "report.html").read_text()


def test_a_trimmed_copy_of_a_training_episode_does_not_flatter_in_silence(run, tmp_path, capsys):
    (held_out,) = json.loads((run / "run.json").read_text())["split"]["held_out"]
    save(episode_path(tmp_path / "cut", 0), transitions(6, seed=(held_out["position"] + 1) % 4))
    assert call("eval", run, "--data", tmp_path / "cut", "--out", tmp_path / "one") == 0
    assert "was trained on 1 of the 1 scored episodes" in capsys.readouterr().out
    save(episode_path(tmp_path / "new", 0), transitions(6, seed=9))
    summary = evaluate_offline(run, [tmp_path / "cut", tmp_path / "new"], tmp_path / "both")
    assert [(each.exposure, each.samples) for each in summary.episodes] == [(("trained",), 0), (("new",), 6)]


@pytest.mark.parametrize(
    ("changes", "cause"),
    [
        ({"rate_hz": 100.0}, "--resample 50"),
        ({"cameras": {"top": (96, 128)}}, "--image-size 48 64"),
        ({"cameras": {"side": (48, 64)}}, "has the camera top"),
        ({"joint_names": NAMES, "action_names": NAMES}, "has 14 joints, and the data has 3"),
    ],
)
def test_data_that_does_not_fit_is_refused(run, tmp_path, capsys, changes, cause):
    spec = replace(SPEC, **changes)
    other = write_dataset(tmp_path / "other", 1, spec=spec, cameras=tuple(spec.cameras))
    assert cause in refusal(capsys, "eval", run, "--data", other, "--out", tmp_path / "out")
    assert not (tmp_path / "out").exists()


def test_flags_that_cannot_apply_are_refused(run, data, tmp_path, capsys):
    for words, cause in [
        ([run, "--data", data, "--shifts", "all"], "--shifts is for rollouts in a simulator"),
        ([run, "--data", data, "--episodes=50"], "--samples limits"),
        ([run, "--data", data, "--horizon", 6], "predicts 5 steps at a time"),
        ([run, "--data", data, "--samples", 0], "samples is 0"),
        ([run, "--samples", 5], "only with --data"),
        ([run, run, "--data", data], "listed twice"),
        (["expert", "--data", data], "cannot be scored"),
    ]:
        assert cause in refusal(capsys, "eval", *words, "--out", tmp_path / "out")
    assert "already holds other files" in refusal(capsys, "eval", run, "--data", data, "--out", data)


def test_a_server_of_openpi_s_gets_the_data_s_cameras(data, tmp_path):
    def answer(request):
        assert list(request["images"]) == ["cam_high"]
        return {"actions": holds(request)}

    with scripted_server(answer, {"reset_pose": [0.0] * 6}) as address:
        summary = evaluate_offline(address, data, tmp_path, samples=4)
    assert summary.runs[0].errors == summary.holding_still


@pytest.mark.slow
def test_it_needs_no_simulator_and_its_page_keeps_text_as_text(run, data, tmp_path):
    other = shutil.copytree(run, run.with_name("other"))
    program = (
        "import sys; from robotstack.core.messages import EXTRAS; "
        "sys.modules.update(dict.fromkeys(EXTRAS['sim'])); "
        "from robotstack.cli.main import main; sys.exit(main(sys.argv[1:]))"
    )
    arguments = ["eval", run, other, "--data", data, "--out", tmp_path / "out"]
    subprocess.run([sys.executable, "-c", program, *map(str, arguments)], check=True)
    seen = look_at(tmp_path / "out/report.html", tmp_path)
    assert not (seen["scripts"] or seen["outside"] or seen["overflows"])
    assert "<script>one" in seen["text"] and "What each camera contributes" in seen["text"]
