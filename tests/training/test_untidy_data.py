"""What the recommended presets do for a person's data: offsets, pace, keypoints and fewer frames."""

from dataclasses import replace

import numpy as np
import pytest
import torch

import robotstack as rs
from robotstack.core.chunks import CommittedObservation
from robotstack.core.messages import RobotstackError
from robotstack.data.array_episode import ArrayEpisode, FrameReader
from robotstack.data.episode import EpisodeInfo
from robotstack.methods.act.keypoints import Keypoints
from robotstack.policies.acceleration import Accelerator
from robotstack.policies.info import PolicyInfo
from robotstack.policies.relative import RelativeActions, measured_joints
from robotstack.runtime.policy_runner import load_runner
from robotstack.testing.policy import untrained_policy
from robotstack.training.joint_noise import JointNoise
from robotstack.training.pacing import row_durations
from robotstack.training.recipes import make_config, train
from robotstack.training.samples import Samples, Sampling
from robotstack.training.start import share_joint_scales
from robotstack.training.thinning import thinned
from tests.commands import call
from tests.data.recordings import SPEC, write_dataset
from tests.policies.tiny import RESNET
from tests.training.runs import weights

HUMANOID = ("kLeftElbow", "kRightElbow", "kRightWristRoll", "kLeftHandPinky", "kRightHandThumbBend")
TINY = {"encoder": RESNET, "steps": 2, "batch_size": 4, "device": "cpu"}


def episode_of(actions, views=None):
    spec = replace(SPEC, joint_names=("waist",), action_names=("waist",), action_low=(-9,), action_high=(9,))
    columns = {"action": actions[:, None], "qpos": actions[:, None]}
    return ArrayEpisode(SPEC.name, EpisodeInfo(spec=spec), columns, views or {})


def test_only_an_arms_joints_are_relative():
    assert measured_joints(PolicyInfo({}, HUMANOID[::-1], HUMANOID)) == {0: 4, 1: 3, 2: 2}
    assert set(range(14)) - set(measured_joints(PolicyInfo({}, SPEC.joint_names, SPEC.action_names))) == {
        6,
        13,
    }


@pytest.mark.parametrize("method", ["act", "flow"])
def test_the_default_at_ten_hertz_is_two_relative_seconds(method, tmp_path):
    names = {"joint_names": HUMANOID, "action_names": HUMANOID}
    spec = replace(SPEC, rate_hz=10.0, action_low=(-3.0,) * 5, action_high=(3.0,) * 5, **names)
    data = write_dataset(tmp_path / "data", 2, spec=spec)
    policy = rs.load_policy(run := train(make_config(method, data=data, out=tmp_path / "run", **TINY)))
    assert policy.chunk == 20
    assert load_runner(run).interface.execution.horizon == (10 if method == "act" else None)
    normalised, poses = torch.zeros(1, 20, 5), [torch.full((1, 5), value) for value in (0.0, 1.0)]
    near, far = (policy.relative_actions.outputs(normalised, {"qpos": pose})[0] for pose in poses)
    np.testing.assert_allclose(far - near, np.tile([1, 1, 1, 0, 0], (20, 1)), atol=1e-5)

    more = {"init_from": run, "data": data, "steps": 1, "lr": 0}
    seen = rs.Observation(np.ones(5), {"top": rs.open_dataset(data)[0].image("top", 0)})
    again = rs.load_policy(train(make_config(method, out=tmp_path / "again", **more)))
    np.testing.assert_allclose(again.predict(seen, seed=0), policy.predict(seen, seed=0), atol=1e-5)
    with pytest.raises(RobotstackError, match="leave out --relative-actions"):
        train(make_config(method, out=tmp_path / "other", relative_actions=False, **more))


@pytest.mark.parametrize(
    ("changes", "cause", "chunk"),
    [
        ({"absolute_actions": False}, "displacements", 5),
        ({"joint_names": ()}, "no joints", 100),
        (
            dict.fromkeys(("joint_names", "action_names"), tuple(f"joint_{n}" for n in range(14))),
            "numbered",
            100,
        ),
    ],
)
def test_other_actions_stay_as_they_are_unless_that_was_not_asked(changes, cause, chunk, tmp_path):
    settings = TINY | {"data": write_dataset(tmp_path / "data", 2, spec=replace(SPEC, **changes))}
    policy = rs.load_policy(train(make_config("act", out=tmp_path / "run", **settings)))
    assert policy.chunk == chunk and not hasattr(policy, "relative_actions")
    with pytest.raises(RobotstackError, match=cause):
        train(make_config("act", out=tmp_path / "asked", relative_actions=True, **settings))


@pytest.mark.parametrize(
    ("flags", "mlp"), [([], True), (["--model.heads", 2], False), (["--finetune"], False)]
)
def test_shaping_the_transformer_or_fine_tuning_chooses_it(flags, mlp, data, tmp_path):
    tiny = ["--encoder", RESNET, "--steps", 1, "--batch-size", 2, "--model.width", 8]
    assert call("train", "act", "--data", data, "--out", tmp_path, *tiny, *flags) == 0
    assert rs.load_policy(tmp_path).config.mlp == mlp


def test_relative_flow_continues_its_committed_actions(data):
    episodes = rs.open_dataset(data)
    info = PolicyInfo({}, SPEC.joint_names, SPEC.action_names, 50.0)
    policy = untrained_policy("flow", info=info, chunk=8, width=8, heads=2)
    (transform := RelativeActions(RelativeActions.config_type(), policy)).fit(episodes)
    policy.set_transforms([transform])
    committed = episodes[0].action[:3]
    chunk = policy.predict(CommittedObservation(np.ones(14), {}, committed=committed))
    np.testing.assert_allclose(chunk[:3], committed, atol=1e-5)


def test_a_disturbed_sample_starts_at_its_pose_and_returns_to_the_demonstration():
    policy = untrained_policy(
        "act", info=PolicyInfo({}, HUMANOID, HUMANOID, 10.0), chunk=20, width=8, heads=2
    )
    torch.manual_seed(0)
    batch = JointNoise(0.1, policy)({"qpos": torch.zeros(4000, 5), "actions": torch.zeros(4000, 20, 5)})
    assert (batch["qpos"] / policy.qpos_std).std() == pytest.approx(0.2 / 3**0.5, rel=0.05)
    left = np.outer(np.exp(-np.arange(20) / 3), [1, 1, 1, 0, 0])
    np.testing.assert_allclose(batch["actions"], batch["qpos"].numpy()[:, None] * left, atol=1e-6)


def test_a_parked_hand_shares_the_scale_of_the_joints_that_move():
    policy = untrained_policy("act", info=PolicyInfo({}, HUMANOID, HUMANOID, 10.0), width=8, heads=2)
    for given, wanted in (
        ([0.01, 0.3, 0.1, 0.02, 0.2], [0.3] * 5),
        ([0.3] * 3 + [0.01] * 2, [0.3] * 3 + [0.02] * 2),
    ):
        policy.qpos_std.copy_(torch.tensor(given))
        share_joint_scales(policy)
        np.testing.assert_allclose(policy.qpos_std, wanted, rtol=1e-6)


def test_a_wait_of_one_episode_goes_and_a_shared_one_stays():
    def there_and_back(wait_at):
        steps = np.concatenate([np.full(100, 0.01), np.zeros(50), np.full(100, -0.01), np.zeros(20)])
        return np.insert(steps, wait_at, np.zeros(40)).cumsum()[:, None]

    waits = [20, 40, 60, 80, 170, 190, 210, 230]
    durations = row_durations([there_and_back(at) for at in waits], 50.0)
    assert durations[2][68:92].sum() < 8
    assert 45 < durations[2][140:190].sum() < 70
    np.testing.assert_allclose([each.sum() for each in durations], 310, rtol=0.06)


def test_chunks_take_the_mean_pace_and_start_at_once():
    episodes = [episode_of(np.clip((np.arange(400) - 60) / rows, 0, 1)) for rows in (120, 160, 200)]
    info, sampling = PolicyInfo({}, ("waist",), ("waist",)), Sampling(even_pace=True)
    samples = Samples(episodes, info, 100, None, Accelerator("cpu"), sampling)
    (batch,) = samples.batches([np.array([0, 800 + 100])], 1)
    assert batch["actions"][0, 20, 0] > 0.05
    assert batch["actions"][1, 80, 0] - batch["actions"][1, 0, 0] > 0.44  # at its own pace, 0.4


def test_a_partner_is_at_the_same_moment_of_its_motion():
    episodes = [episode_of(np.sin(np.clip(np.arange(300) - wait, 0, 200) / 40)) for wait in (0, 30, 60)]
    samples = Samples(episodes, PolicyInfo({}, ("waist",), ("waist",)), 5, None, Accelerator("cpu"))
    which, rows = samples.locate(samples.paired(np.random.default_rng(0), np.full(40, 100)))
    assert set(rows - 30 * which) == {100} and len(set(which)) == 3


@pytest.mark.parametrize(("most", "stride"), [(600, 1), (200, 3), (10, 10)])
def test_frames_are_thinned_to_the_limit_but_not_below_five_a_second(most, stride):
    views = {"top": FrameReader((1, 1), lambda row: np.full((1, 1, 3), row, np.uint8))}
    first, _, _ = thinned([episode_of(np.zeros(200), views)] * 3, ["top"], most)
    assert [first.image("top", row).max() for row in first.frame_rows] == list(range(0, 200, stride))


def test_keypoints_track_what_the_motion_depends_on_and_nothing_else():
    random = torch.Generator().manual_seed(0)
    task, loose = 1 + 9 * torch.rand(2, 30, 2, generator=random)
    cells = torch.cartesian_prod(torch.arange(12.0), torch.arange(12.0))
    tokens = 0.1 * torch.randn(30, 2, 144, 16, generator=random)
    for channel, places in enumerate((task, loose)):
        tokens[..., channel] += 3 * (-(cells - places[:, None]).square().sum(2)).exp()[:, None]
    keypoints, unrelated = Keypoints(2, (12, 12), 16), Keypoints(2, (12, 12), 16)
    keypoints.fit(tokens[:20], torch.zeros(144, 16), task[:20] @ torch.tensor([[0.1, 0.05], [0.0, 0.1]]))
    unrelated.fit(tokens[:20], torch.zeros(144, 16), torch.randn(20, 40, generator=random))
    assert (keypoints.gain.count_nonzero(), unrelated.gain.count_nonzero()) == (1, 0)
    jumpy = Keypoints(2, (12, 12), 16)
    jumpy.fit(
        torch.cat([tokens[:20], tokens[:20].roll(1, 0).repeat(1, 3, 1, 1)], 1),
        torch.zeros(144, 16),
        task[:20],
    )
    assert not jumpy.gain.any()
    places = keypoints(tokens[20:, 0], torch.zeros(144, 16))[:, :2] / keypoints.gain[0] + keypoints.centre[0]
    torch.testing.assert_close(places, task[20:], atol=0.25, rtol=0)


def test_a_keypoint_allows_for_a_camera_that_has_crept():
    random = torch.Generator().manual_seed(0)
    task, creep = 2 + 7 * torch.rand(40, 2, generator=random), 0.3 * torch.randn(40, 2, generator=random)
    cells = torch.cartesian_prod(torch.arange(12.0), torch.arange(12.0)) - creep[:, None]
    tokens = 0.05 * torch.randn(40, 2, 144, 16, generator=random)
    tokens[..., 0] += 3 * (-(cells - task[:, None]).square().sum(2)).exp()[:, None]
    tokens[..., 1:3] += (1.2 * cells).sin()[:, None]  # the background
    keypoints, mean = Keypoints(1, (12, 12), 16), tokens.mean((0, 1))
    keypoints.fit(tokens - mean, mean, task)
    errors = keypoints(tokens[:, 0], mean) / keypoints.gain + keypoints.centre - task
    assert errors.std() < creep.std() / 2


@pytest.mark.parametrize("tracked", [1, pytest.param(2, marks=pytest.mark.slow)])
def test_a_run_with_keypoints_continues_exactly_and_exports(tracked, tmp_path, monkeypatch):
    left = []

    def fit(self, *_):
        if left and left.pop():
            self.detectors[0, 0] = self.gain[0] = 1

    monkeypatch.setattr(Keypoints, "fit", fit)
    data = write_dataset(tmp_path / "data", 2, cameras=("top", "side"))
    for name, stops in ("whole", [4]), ("halves", [2, 4]):
        left[:] = [True] * tracked
        for steps in stops:
            settings = TINY | {"steps": steps, "schedule": "constant", "model": {"width": 8}}
            run = train(make_config("act", data=data, out=tmp_path / name, **settings))
    torch.testing.assert_close(weights(run), weights(tmp_path / "whole"), atol=0, rtol=0)
    assert [int(view.keypoints.gain[0]) for view in rs.load_policy(run).mlp.views] == [1, tracked - 1]
    if tracked == 2:
        assert call("export", run, "--out", tmp_path / "policy.onnx") == 0
