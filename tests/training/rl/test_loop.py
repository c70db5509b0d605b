import dataclasses
import itertools
import json

import numpy as np
import pytest
import torch

import robotstack as rs
from robotstack.core.loop import Replay, every
from robotstack.core.seeds import SELECTION_SEED
from robotstack.evaluation.statistics import Score
from robotstack.methods.drqv2.learner import DrqLearner
from robotstack.policies.rewards import TransportReward
from robotstack.policies.runs import find_checkpoint
from robotstack.policies.tensors import read_tensors
from robotstack.runtime.record import record
from robotstack.training.recipes import make_config
from robotstack.training.rl.collector import Collector
from robotstack.training.rollouts import Selection
from robotstack.training.run_folder import RunFolder
from tests.commands import call, contents, kill_when, refusal, run
from tests.policies.tiny import RESNET
from tests.training.runs import checkpoint_steps, metrics, weights, without_optimiser

TASK = "metaworld/drawer-close"  # 63 decisions of 2 steps
QUICK = (
    "--seed-steps",
    100,
    "--batch-size",
    8,
    "--model.hidden",
    16,
    "--eval-episodes",
    0,
    "--device",
    "cpu",
)
FROM_STATE = ("train", "drqv2", "--preset", "state", "--robot", TASK, "--encoder", "state", *QUICK)


@pytest.fixture(scope="module")
def demonstration(tmp_path_factory):
    return record(TASK, tmp_path_factory.mktemp("data"), 1, image_size=(32, 32)).folder


def test_the_number_of_updates_does_not_depend_on_the_workers(tmp_path):
    for workers in (1, 3):
        assert call(*FROM_STATE, "--steps", 500, "--workers", workers, "--out", tmp_path / str(workers)) == 0
        assert metrics(tmp_path / str(workers))[-1]["updates"] == (4 * 63 - 50) // 2


@pytest.mark.slow
def test_kill_9_ends_with_the_weights_of_an_unbroken_run(tmp_path):
    arguments = [*FROM_STATE, "--steps", 2000, "--buffer", 200, "--checkpoint-every", 500, "--workers", 2]
    broken = tmp_path / "broken"
    kill_when(lambda: (broken / "replay/10.safetensors").exists(), *arguments, "--out", broken)
    assert 0 < checkpoint_steps(broken)[-1] < 2000
    assert "Continuing" in run(*arguments, "--out", broken).stderr
    run(*arguments, "--out", tmp_path / "whole")
    torch.testing.assert_close(weights(broken), weights(tmp_path / "whole"), rtol=0, atol=0)


def test_an_agent_is_an_ordinary_checkpoint_and_its_returns_have_no_bonus(tmp_path):
    flags = ["--steps", 200, "--reward-bonus", 1000, "--eval-episodes", 1]
    assert call(*FROM_STATE, *flags, "--out", tmp_path / "run") == 0
    assert all(
        metrics(tmp_path / "run")[-1][name] < 1260 for name in ("selection_return", "exploring_return")
    )
    assert call("eval", tmp_path / "run", "--episodes", 1, "--videos", 0, "--out", tmp_path / "eval") == 0
    assert json.loads((tmp_path / "eval/summary.json").read_text())["policy"]["checkpoint"] == "final"
    assert "DrQ-v2 on privileged state" in (tmp_path / "eval/report.html").read_text()
    flags = ["--robot", TASK, "--episodes", 1, "--keep-failed", "--cameras"]
    assert call("record", "--operator", tmp_path / "run", "--out", tmp_path / "data", *flags) == 0
    assert len(rs.open_dataset(tmp_path / "data")[0]) == 63


@pytest.mark.parametrize("flags", [("--encoder", "convnet"), ("--encoder", RESNET, "--finetune")])
def test_the_original_form_trains_its_encoder(tmp_path, flags):
    arguments = ["train", "drqv2", "--robot", "kitchen/light_on", "--image-size", 32, 32, *flags, *QUICK]
    assert call(*arguments, "--steps", 50, "--seed-steps", 40, "--out", tmp_path) == 0
    trained = rs.load_policy(tmp_path, device="cpu").encoder.state_dict()
    torch.manual_seed(0)
    first, weight = next(iter(rs.make_encoder(flags[1]).state_dict().items()))
    assert 0 < (trained[first] - weight).abs().max() < 0.01


def test_rot_keeps_its_cloned_start_for_comparison(demonstration, tmp_path):
    flags = ["--encoder", RESNET, "--steps", 250, "--bc-updates", 300, "--lr", 3e-3, *QUICK]
    assert call("train", "rot", "--preset", "hu", "--data", demonstration, "--out", tmp_path, *flags) == 0
    assert 0 <= metrics(tmp_path)[-1]["q_filter"] <= 1
    episode = rs.open_dataset(demonstration)[0]
    start, end = (rs.load_policy(path, device="cpu") for path in (tmp_path / "bc_start", tmp_path))
    seen = rs.Observation(episode.qpos[30], {"corner": episode.image("corner", 30)})
    assert abs(start.predict(seen)[0] - episode.action[30]).mean() < 0.25
    assert (start.predict(seen) != end.predict(seen)).any()


@pytest.mark.slow
def test_recommended_rot_repeats_each_start_keeps_no_frames_and_resumes_exactly(demonstration, tmp_path):
    flags = ["--preset", "recommended", "--data", demonstration, "--encoder", RESNET, "--attempts", 2]
    flags += ["--bc-updates", 20, "--select-episodes", 0, "--workers", 1, "--warped-starts", 2, *QUICK]
    # The second break comes at the end of the warped episodes, before the critic's first update.
    for name, steps in [("whole", 882), *(("parts", steps) for steps in (126, 504, 756, 882))]:
        assert call("train", "rot", *flags, "--steps", steps, "--out", tmp_path / name) == 0
    assert "q_filter" in metrics(tmp_path / "parts")[-1] and "q" not in metrics(tmp_path / "parts")[0]
    torch.testing.assert_close(weights(tmp_path / "parts"), weights(tmp_path / "whole"), rtol=0, atol=0)
    episodes = [read_tensors(tmp_path / f"whole/replay/{number}.safetensors") for number in range(4)]
    assert not any(name.startswith("images.") for name in episodes[0]) and not torch.equal(
        *(e["actions"] for e in episodes[:2])
    )
    starts = [episode["encoded.corner"][0, 0] for episode in episodes]
    assert [torch.equal(*pair) for pair in itertools.pairwise(starts)] == [True, False, True]


def test_rot_replays_and_learns_the_same_whatever_the_task_rewards(demonstration, tmp_path, monkeypatch):
    flags = ["--data", demonstration, "--encoder", RESNET, "--bc-updates", 2, "--select-episodes", 0]
    flags += ["--steps", 378, "--workers", 1, *QUICK]
    assert call("train", "rot", *flags, "--out", tmp_path / "true") == 0
    collect = Collector.collect

    def misreported(*arguments):
        episodes, outcomes = collect(*arguments)
        lies = [dataclasses.replace(each, success=not each.success) for each in outcomes]
        return episodes | {"rewards": 5 - episodes["rewards"]}, lies

    monkeypatch.setattr(Collector, "collect", misreported)
    assert call("train", "rot", *flags, "--out", tmp_path / "false") == 0
    torch.testing.assert_close(weights(tmp_path / "false"), weights(tmp_path / "true"), rtol=0, atol=0)
    shown = rs.open_dataset(demonstration)[0].action
    taken = read_tensors(tmp_path / "true/replay/0.safetensors")["actions"][0].numpy()
    assert np.allclose(taken[:, 3], shown[:, 3]) and np.abs(taken - shown)[:, :2].max() > 0.3


def test_rot_needs_its_critic_s_optimiser_only_once_the_warped_episodes_are_over(
    demonstration, tmp_path, monkeypatch, capsys
):
    flags = ["train", "rot", "--data", demonstration, "--encoder", RESNET, "--bc-updates", 2, "--workers", 1]
    flags += ["--select-episodes", 0, "--warped-starts", 1, "--replay-demos", 0, "--out", tmp_path, *QUICK]
    read = RunFolder.training_state
    monkeypatch.setattr(RunFolder, "training_state", lambda run: without_optimiser(read(run), "critic"))
    assert [call(*flags, "--steps", steps) for steps in (126, 252, 504)] == [0, 0, 0]
    assert "lacks the optimiser's state for critic" in refusal(capsys, *flags, "--steps", 630)


def test_rots_default_suits_the_robot_and_the_length_of_its_episodes(demonstration, tmp_path):
    def recorded(task):
        return [record(task, tmp_path / task, 1, image_size=(16, 16), frame_every=500).folder]

    for settings, preset in [
        ({"data": [demonstration]}, "recommended"),
        ({"data": [demonstration], "encoder": "state"}, "unwarped"),
        ({"data": recorded("metaworld/door-close")}, "long_episodes"),
        ({"data": recorded("kitchen/light_on")}, "unwarped"),
        ({"robot": TASK}, "recommended"),
        ({"robot": TASK, "protocol": "burns"}, "long_episodes"),
        ({"robot": "metaworld/door-close"}, "long_episodes"),
        ({"robot": "kitchen/light_on"}, "unwarped"),
    ]:
        assert make_config("rot", **settings) == make_config("rot", preset=preset, **settings)


def test_what_cannot_work_is_refused_before_any_work(demonstration, tmp_path, capsys):
    (tmp_path / "rig.toml").touch()
    sparse = record(TASK, tmp_path / "sparse", 1, image_size=(32, 32), frame_every=60).folder
    before, rot = (
        contents(tmp_path),
        ["train", "rot", "--preset", "hu", "--encoder", RESNET, "--data", demonstration],
    )
    huge = ["--finetune", "--encoder", RESNET, "--image-size", 2048, 2048]
    for arguments, message in [
        (["train", "rot"], "--data"),
        ([*rot, "--robot", "metaworld/door-open"], f"recorded with the task {TASK}"),
        ([*rot, "--protocol", "burns"], "recorded with the protocol hu"),
        ([*rot, "--cameras", "corner3"], "Unknown camera 'corner3'"),
        ([*rot, "--robot", tmp_path / "rig.toml"], "unsafe"),
        (["train", "rot", "--preset", "hu", "--data", sparse], "--frame-every 1"),
        ([*rot, "--reward", "goal", "--epsilon", 0.5], "only with --reward transport"),
        ([*rot, "--imitate-best", 8], "--attempts 2 or more"),
        ([*rot, "--warped-starts", 8, "--close-up", True], "--imitate-best 1 or more"),
        ([*rot, "--compile", "always"], "only in imitation learning"),
        (["train", "drqv2", "--robot", TASK, "--shift-pixels", 2], "only with --finetune"),
        (["train", "drqv2"], "--robot"),
        (["train", "drqv2", "--robot", tmp_path / "rig.toml"], "unsafe"),
        (["train", "drqv2", "--robot", TASK, *huge], "Lower --buffer"),
    ]:
        assert message in refusal(capsys, *arguments, "--out", tmp_path / "run")
    assert contents(tmp_path) == before


def test_a_non_finite_loss_stops_the_run_and_keeps_the_last_good_checkpoint(tmp_path, capsys, monkeypatch):
    factors = iter([1, 1, torch.nan, 1, 1])
    monkeypatch.setattr(DrqLearner, "rewards", lambda self, episodes, earned: earned * next(factors))
    flags = ["--steps", 630, "--workers", 1, "--checkpoint-every", 1, "--out", tmp_path]
    assert "is kept" in refusal(capsys, *FROM_STATE, *flags)
    assert checkpoint_steps(tmp_path)[0] >= 252
    assert all(tensor.isfinite().all() for tensor in weights(tmp_path).values())


@pytest.mark.slow
@pytest.mark.parametrize("task", ["metaworld/door-open", "metaworld/hammer", "kitchen/sdoor_open"])
def test_an_expert_earns_more_transport_reward_than_an_idle_or_a_random_robot(task):
    encoder = rs.make_encoder("resnet18", protocol="hu")
    with rs.make_robot(task) as robot:
        camera, shape = (
            robot.spec.default_cameras[0],
            (robot.spec.episode_steps, len(robot.spec.action_names)),
        )

        def features(controller, seed):
            steps = rs.run_episode(robot, controller, seed=seed, cameras=[every(1, [camera])])
            return encoder.pooled(
                torch.tensor(np.stack([s.observation.images[camera] for s in steps]))
            ).numpy()

        reward = TransportReward([features(robot.expert(), 0)])
        others = [
            robot.expert(),
            Replay(np.zeros(shape)),
            Replay(np.random.default_rng(0).uniform(-1, 1, shape)),
        ]
        expert, idle, random = (reward(features(controller, 1)).sum() for controller in others)
    print(f"{task}: expert {expert:.4f}, idle {idle:.4f}, random {random:.4f}")
    assert expert > max(idle, random)


@pytest.mark.parametrize(
    ("rates", "best"),
    [([0.6, 0.2, 0.4], 0), ([0.2, 0.6, 0.4], 126), ([0.1, 0.1, 0.1], 0), ([0.0, 0.0, 0.0], 252)],
)
def test_rot_keeps_its_best_policy_which_may_be_the_clone(demonstration, tmp_path, monkeypatch, rates, best):
    scripted, seeds = iter(rates), set()

    def score(self):
        seeds.update(rollout.seed for rollout in self._rollouts)
        return Score(5, 0, next(scripted), None, None, None, 0.0, None)

    monkeypatch.setattr(Selection, "score", score)
    flags = ["--encoder", "state", "--steps", 252, "--eval-every", 126, "--bc-updates", 2, "--workers", 1]
    flags += ["--preset", "recommended", "--data", demonstration, "--out", tmp_path]
    assert call("train", "rot", *flags, *QUICK) == 0
    assert find_checkpoint(tmp_path).description.progress.step == best
    assert checkpoint_steps(tmp_path) == sorted({best, 252})
    assert seeds == set(range(SELECTION_SEED, SELECTION_SEED + 20))
