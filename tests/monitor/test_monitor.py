"""A monitor's alarms and its "done", and the way back, judged by what the blocks went through."""

import dataclasses
import json
from functools import cache, partial

import numpy as np
import pytest

import robotstack as rs
from robotstack.core.chunks import Chunk, Execution
from robotstack.core.config import to_plain
from robotstack.core.loop import Monitored
from robotstack.core.takeover import Operator, TakeOver
from robotstack.data.episode import EpisodeInfo
from robotstack.monitor.calibration import calibrate
from robotstack.monitor.executor import MonitoredExecutor
from robotstack.monitor.model import Monitor
from robotstack.monitor.watch import review
from robotstack.policies.info import PolicyInfo
from robotstack.robots.guarded import GuardedRobot
from robotstack.runtime import commands, predictor
from robotstack.serving.protocol import FORMAT, PolicyCard
from tests.clocks import ManualClock
from tests.commands import call, refusal
from tests.monitor.pickers import LEFT, NAMES, SIZE, Picker, demonstration, play, policy
from tests.runtime.test_supervision import arm  # noqa: F401
from tests.serving.servers import scripted_server
from tests.shared_files import shared
from tests.training.runs import train_act

INFO = PolicyInfo({"top": SIZE}, NAMES, NAMES)
NUMBERED = tuple(f"joint_{number}" for number in range(6))
SECOND_IS_CARRIED = 98  # the step, in `stack`


@cache
def monitor_of(job, names=NAMES):
    cameras = ["top"] if names == NAMES and job != "hand over" else []
    return calibrate([demonstration(Picker(job, names), seed) for seed in range(6)], cameras)


def snatching(block, to):
    return partial(Picker.snatch, block=block, to=to)


def kinds(controller):
    return [alarm.kind for alarm in controller.monitored.alarms]


@pytest.mark.parametrize(("job", "last_move"), [("stack", 128), ("both", 40), ("hand over", 88)])
def test_a_success_raises_no_alarm_and_ends_soon_after_its_last_move(job, last_move):
    for seed in (100, 101):
        played = play(robot := Picker(job), controller := policy(robot, monitor_of(job), retries=2), seed)
        assert played[-1].step.success and not kinds(controller)
        assert last_move <= controller.monitored.done_step == played[-1].index <= last_move + 12


@pytest.mark.parametrize("names", [NAMES, NUMBERED])
def test_without_retries_a_drop_is_noted_within_half_a_second_and_changes_no_action(names):
    robot = Picker(names=names, mishaps={SECOND_IS_CARRIED: snatching(0, -0.4)})
    watched, plain = policy(robot, monitor_of("stack", names)), policy(robot, None)
    actions = [[each.action for each in rs.run_episode(robot, one, seed=100)] for one in (watched, plain)]
    (alarm,) = watched.monitored.alarms
    assert np.array_equal(*actions) and watched.monitored.done_step is None and plain.monitored is None
    assert alarm.kind == "grip" and names[5] in alarm.reason and 0 < alarm.step - SECOND_IS_CARRIED <= 5


def test_a_long_task_resumes_after_its_last_finished_stage():
    robot = Picker(mishaps={SECOND_IS_CARRIED: snatching(0, -0.4)})
    played = play(robot, controller := policy(robot, monitor_of("stack"), retries=2))
    assert played[-1].step.success and controller.monitored.retries == 1 and robot.picks == [1, 0, 0]
    way = np.array([each.action for each in played[controller.monitored.alarms[0].step :]])
    assert not np.isclose(way[:, 3:5], (1, 1)).all(1).any()  # it never went home


@pytest.mark.parametrize("names", [NAMES, NUMBERED])
def test_what_the_other_hand_holds_is_put_down_before_it_opens(names):
    robot = Picker("both", names, mishaps={34: snatching(1, 0.4)})
    played = play(robot, controller := policy(robot, monitor_of("both", names), retries=1))
    assert played[-1].step.success and controller.monitored.done_step and sorted(robot.picks) == [0, 0, 1, 1]
    assert robot.falls == [0]


def test_a_hand_that_barely_squeezes_its_object_puts_it_down_too():
    robot = Picker("both")
    plan = robot.plan
    robot.plan = lambda: np.maximum(plan(), [-2, 0, 0.55, -2, 0, 0.55])
    play(robot, controller := policy(robot, monitor_of("both"), retries=2))
    assert kinds(controller)[0] == "astray" and robot.falls == pytest.approx([0, 0], abs=0.05)


def test_a_hand_does_not_open_while_its_arm_is_kept_from_the_table():
    robot = Picker("both", mishaps={34: snatching(1, 0.4), 42: lambda robot: setattr(robot, "jammed", True)})
    play(robot, controller := policy(robot, monitor_of("both"), retries=2))
    assert controller.needs_help and controller.monitored.retries == 1
    assert robot.falls == [] and list(robot.held) == [LEFT]


def test_a_hand_that_was_given_its_object_in_the_air_never_opens():
    robot = Picker("hand over")
    plan = robot.plan
    robot.plan = lambda: plan()[np.minimum(np.arange(150), 0 if robot.held else 66)]  # it stops, twice over
    play(robot, controller := policy(robot, monitor_of("hand over"), retries=3))
    assert kinds(controller) == ["stalled"] * 4 and robot.falls == [] and LEFT in robot.held


def test_a_motion_that_achieved_nothing_is_not_done():
    robot = Picker(mishaps={128: snatching(0, -1.0)})
    played = play(robot, controller := policy(robot, monitor_of("stack"), retries=0))
    assert kinds(controller) == ["unfinished"] and not played[-1].step.success and len(played) == 151


def test_a_wait_for_a_slow_policy_is_no_reason_to_move():
    class Slow:
        reset = submit = lambda *_: None
        answers = iter([Chunk(0, Picker().plan()[:20])])

        def poll(self):
            return next(self.answers, None)

    robot = Picker()
    controller = MonitoredExecutor(Slow(), (), robot.spec, Execution(retries=2), None, monitor_of("stack"))
    assert not np.ptp([each.action for each in play(robot, controller)[19:]], axis=0).any()


def test_with_no_retry_left_the_operator_is_called():
    class Rescuer(Operator):
        def act(self, observation, step):
            return observation.qpos if step < 200 else None

    robot = Picker(simulated=False, mishaps={SECOND_IS_CARRIED: snatching(0, -0.4)})
    played = play(robot, TakeOver(controller := policy(robot, monitor_of("stack"), retries=0), Rescuer()))
    called = controller.monitored.alarms[0].step + 1
    assert [each.intervention for each in played] == [False] * called + [True] * (200 - called)
    assert not controller.needs_help  # so a rollout that the operator ends is no fault


@pytest.mark.parametrize(
    ("frames", "kind"),
    [
        (lambda images: images[:70] + images[70:71] * 80, "frozen"),
        (lambda images: images[:70] + [image[:, ::-1] for image in images[70:]], "view"),
        (lambda images: [255 - image for image in images], None),  # another scene throughout is no fault
    ],
)
def test_a_recording_whose_camera_freezes_or_is_swapped_raises_an_alarm(frames, kind):
    found = review(monitor_of("stack"), demonstration(Picker(), 100, frames))
    assert [(alarm.kind, 70 <= alarm.step < 85) for alarm in found.alarms] == [(kind, True)] * bool(kind)


def test_a_demonstrator_who_fumbles_does_not_blind_the_monitor_and_raises_its_stated_rate():
    clumsy = Picker(mishaps={SECOND_IS_CARRIED: snatching(0, 1.4)})
    episodes = [demonstration(Picker() if seed else clumsy, seed) for seed in range(10)]
    monitor = calibrate(episodes, [])
    assert [alarm.kind for alarm in review(monitor, demonstration(clumsy, 100)).alarms] == ["grip"]
    assert (monitor_of("stack").settings.false_alarms, monitor.settings.false_alarms) == (1 / 7, 2 / 11)


def test_a_rollout_that_was_saved_by_a_retry_is_no_demonstration():
    episode = demonstration(Picker("both"), 0)
    for retries, flaw in (0, None), (1, "failed"):
        episode.info = EpisodeInfo(success=True, notes={"monitor": to_plain(Monitored(retries=retries))})
        assert episode.flaw == flaw


def test_a_damaged_monitor_or_another_policys_is_refused():
    content = monitor_of("both").to_bytes()
    assert Monitor.from_bytes(content, INFO, "a run").settings == monitor_of("both").settings
    for given, info in (content[:-9], INFO), ("text", INFO), (content, dataclasses.replace(INFO, cameras={})):
        with pytest.raises(rs.RobotstackError, match=r"monitor of a run is damaged.*robotstack monitor"):
            Monitor.from_bytes(given, info, "a run")


@pytest.fixture
def served(arm, monkeypatch):  # noqa: F811
    """A real robot under a server's policy. The bench lends its keyboard, and each answer is waited for."""
    robot = Picker("both", simulated=False)
    rs.register_robot("picker", lambda: GuardedRobot(robot, ManualClock()))
    receive = predictor._Lane._receive
    monkeypatch.setattr(predictor._Lane, "_receive", lambda self, wait: receive(self, True))
    card = to_plain(PolicyCard("act", None, False, "final", 1, "0", 150))
    metadata = {"format": FORMAT, "format_version": 1, "policy": card, **to_plain(INFO)}
    metadata["monitor"] = monitor_of("both").to_bytes()
    with scripted_server(lambda request: {"actions": robot.plan()}, metadata) as address:
        yield robot, address


def test_a_real_robot_retries_under_the_guard_and_the_stop_key_and_then_holds(arm, served):  # noqa: F811
    robot, address = served
    robot.mishaps, arm.answers = {34: snatching(1, 0.4)}, ["\n"]
    (saved,) = commands.deploy(address, "picker", execution=Execution(retries=1))
    assert saved.outcome.success and (saved.outcome.monitor.retries, saved.clamps, robot.falls) == (1, 0, [0])

    robot.mishaps, arm.answers = {34: snatching(1, 0.4), 50: lambda _: arm.type("q")}, ["\n"]
    (stopped,) = commands.deploy(address, "picker", execution=Execution(retries=1))
    assert stopped.outcome.monitor.retries == 1 and robot.steps == 51

    robot.mishaps, arm.answers = {34: snatching(1, 0.4)}, ["\n", "q"]
    (held,) = commands.deploy(address, "picker", execution=Execution(retries=0), episodes=2)
    assert "right_gripper holds nothing" in held.fault and robot.steps < 40 and list(robot.held) == [LEFT]
    assert "An alarm stopped the robot" in arm.questions[-1][1]


def test_a_training_makes_a_monitor_and_an_older_run_can_be_given_one(use_plugins, tmp_path, capsys):
    (plugin := tmp_path / "plugin.py").write_text(
        "import robotstack as rs\nfrom tests.monitor.pickers import Picker\n"
        "rs.register_robot('test/picker', lambda: Picker('both'))"
    )
    use_plugins(plugin)
    data, flags = tmp_path / "data", ["--episodes", 1, "--videos", 0, "--workers", 1, "--retries", 1]
    assert (
        call(
            "record",
            "--robot",
            "test/picker",
            "--episodes",
            3,
            "--frame-every",
            10,
            "--out",
            data,
            "--workers",
            1,
        )
        == 0
    )
    run = train_act(data, tmp_path / "run", replay_demos=0)
    assert "false alarm in at most 25%" in capsys.readouterr().err
    (file,) = run.glob("checkpoints/*/failure-monitor.safetensors")
    made = file.read_bytes()
    file.unlink()
    assert "`robotstack monitor RUN`" in refusal(capsys, "eval", run, *flags, "--out", tmp_path / "eval")
    assert call("monitor", run) == 0 and file.read_bytes() == made
    assert call("eval", run, *flags, "--out", tmp_path / "eval") == 0
    row = json.loads((tmp_path / "eval/episodes.jsonl").read_text())
    assert not row["success"] and (len(row["monitor"]["alarms"]), row["monitor"]["retries"]) == (2, 1)
    assert "alarms in 1 of 1" in capsys.readouterr().out
    assert call("eval", run, "--data", data, "--samples", 6, "--out", tmp_path / "offline") == 0
    assert "monitor raises an alarm in 0 of" in capsys.readouterr().out


@pytest.mark.slow
def test_real_teleoperation_passes_unless_its_frames_are_frozen_or_swapped(tmp_path):
    from benchmarks.monitor_recordings import alarms

    for name in "early", "next":
        source = shared(f"data/real/g1/{name}")
        assert call("data", "convert", source, tmp_path / name, "--colours", "rgb", "--units", "radians") == 0
    found = alarms(calibrate(rs.open_dataset(tmp_path / "early"), ["cam_high"]), tmp_path / "next", 0.5)
    assert found["as recorded"] <= 1 and found["frozen"] >= 7 and found["swapped"] >= 7
