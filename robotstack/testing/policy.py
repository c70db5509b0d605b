"""This suite checks what every policy, and its checkpoint, promises. In a pytest file of your own:

class TestMyPolicy(PolicyContract):
    @pytest.fixture
    def policy(self):
        return untrained_policy("my_method")
"""

import copy
import dataclasses
from pathlib import Path
from typing import Any

import numpy as np
import pytest
import torch

from robotstack.core.aloha import joint_names
from robotstack.core.messages import RobotstackError
from robotstack.core.robot import Observation
from robotstack.encoders.factory import make_encoder
from robotstack.policies.acceleration import Accelerator, Batch
from robotstack.policies.base import ImitationPolicy, Policy
from robotstack.policies.checkpoint import load_policy, policy_class, save_checkpoint
from robotstack.policies.info import PolicyInfo
from robotstack.policies.runs import Progress
from robotstack.training.recipes import make_config

INFO = PolicyInfo({"top": (48, 64), "wrist": (32, 32)}, joint_names(), joint_names(), 50.0)


def untrained_policy(
    method: str, encoder: str = "scratch:test_resnet", info: PolicyInfo = INFO, **model: Any
) -> Policy:
    """Build a method's policy, with random weights and statistics. `model` overrides its config."""
    config: Any = make_config(method, model=model)
    torch.manual_seed(0)
    policy = policy_class(config.method)(config.model, info, make_encoder(encoder) if info.cameras else None)
    random = np.random.default_rng(0)
    joints, actions = len(info.joint_names), len(info.action_names)
    policy.set_scale("qpos", random.normal(size=joints), random.uniform(0.1, 1, joints))
    policy.set_scale("action", random.normal(size=actions), random.uniform(0.1, 1, actions))
    return policy


def random_observation(seed: int = 0, info: PolicyInfo = INFO) -> Observation:
    random = np.random.default_rng(seed)
    images = {name: random.integers(0, 256, (*size, 3), np.uint8) for name, size in info.cameras.items()}
    qpos, state = random.normal(size=len(info.joint_names)), random.normal(size=info.state_size)
    task = info.tasks[seed % len(info.tasks)].sentence if info.tasks else None
    return Observation(qpos=qpos, images=images, state=state, task=task)


def random_batch(policy: Policy, size: int = 4, seed: int = 0) -> Batch:
    """Return training samples, as `losses` takes them."""
    observations = [random_observation(seed + index, policy.info) for index in range(size)]
    actions = np.random.default_rng(seed).normal(size=(size, policy.chunk, len(policy.info.action_names)))
    padded = torch.zeros(size, policy.chunk, dtype=torch.bool)
    return policy.collate(observations) | {"actions": torch.tensor(actions).float(), "padded": padded}


def _predict(policy: Policy, observation: Observation, seed: int = 0) -> np.ndarray:
    """Ask for a chunk as evaluation and deployment do."""
    return policy.predict_batch([observation], seeds=[seed])[0]


def _copy(policy: Policy) -> Policy:
    return copy.deepcopy(policy).run_on(Accelerator("cpu"))


class PolicyContract:
    """A subclass gives the fixture `policy`, on the CPU. No test changes it, so it may have any scope."""

    @pytest.fixture
    def observation(self, policy: Policy) -> Observation:
        return random_observation(0, policy.info)

    def test_predicts_a_finite_chunk(self, policy: Policy, observation: Observation) -> None:
        chunk = policy.predict(observation)
        assert chunk.shape == (policy.chunk, len(policy.info.action_names)) and np.isfinite(chunk).all()

    def test_a_chunk_depends_on_every_input(self, policy: Policy, observation: Observation) -> None:
        other = random_observation(1, policy.info)
        changes: dict[str, dict[str, Any]] = {
            name: {"images": {**observation.images, name: other.images[name]}} for name in policy.info.cameras
        }
        if policy.info.joint_names:
            changes["qpos"] = {"qpos": other.qpos}
        if policy.info.state_size:
            changes["state"] = {"state": other.state}
        chunk = _predict(policy, observation)
        for name, change in changes.items():
            changed = _predict(policy, dataclasses.replace(observation, **change))
            assert not np.array_equal(changed, chunk), f"The policy ignores {name}."

    def test_a_chunk_depends_only_on_its_observation_and_seed(self, policy: Policy) -> None:
        observations = [random_observation(seed, policy.info) for seed in range(3)]
        generator = torch.get_rng_state()
        forwards = policy.predict_batch(observations, seeds=[5, 6, 7])
        backwards = policy.predict_batch(observations[:0:-1], seeds=[7, 6])
        advice = "Keep no state between predictions, and draw random numbers with torch."
        np.testing.assert_array_equal(forwards[1:], backwards[::-1], advice)
        assert torch.equal(torch.get_rng_state(), generator)

    def test_is_deterministic_if_it_says_so(self, policy: Policy, observation: Observation) -> None:
        if policy.deterministic:
            np.testing.assert_array_equal(_predict(policy, observation, 1), _predict(policy, observation, 2))

    def test_actions_are_in_robot_units(self, policy: Policy, observation: Observation) -> None:
        unscaled, size = _copy(policy), len(policy.info.action_names)
        unscaled.set_scale("action", np.zeros(size), np.ones(size))
        expected = _predict(unscaled, observation) * policy.action_std.numpy() + policy.action_mean.numpy()
        np.testing.assert_allclose(_predict(policy, observation), expected, atol=1e-5)

    def test_refuses_a_malformed_observation(self, policy: Policy, observation: Observation) -> None:
        malformed: list[tuple[dict[str, Any], str]] = []
        if joints := len(policy.info.joint_names):
            malformed.append(({"qpos": np.zeros(joints + 1)}, f"{joints} numbers"))
            malformed.append(({"qpos": np.full(joints, np.nan)}, "NaN"))
        for name, image in observation.images.items():
            others = {key: value for key, value in observation.images.items() if key != name}
            malformed.append(({"images": others}, f"no image from {name}"))
            malformed.append(({"images": others | {name: image / 255}}, "uint8"))
            malformed.append(({"images": others | {name: image[1:]}}, "of shape"))
        for change, message in malformed:
            with pytest.raises(RobotstackError, match=message):
                policy.predict(dataclasses.replace(observation, **change))

    def test_a_checkpoint_is_the_same_policy_and_holds_no_pickle(
        self, policy: Policy, observation: Observation, tmp_path: Path
    ) -> None:
        original, folder = _copy(policy), tmp_path / "checkpoint"
        original.reference_frames = dict(observation.images)
        save_checkpoint(folder, original, Progress())
        generator = torch.get_rng_state()
        loaded = load_policy(str(folder), device="cpu")
        assert torch.equal(torch.get_rng_state(), generator)
        assert loaded.info == policy.info and loaded.config == policy.config
        np.testing.assert_equal(loaded.reference_frames, original.reference_frames)
        np.testing.assert_allclose(_predict(loaded, observation), _predict(policy, observation), atol=1e-5)
        assert {path.suffix for path in folder.iterdir()} <= {".json", ".safetensors", ".png"}

    def test_a_gradient_step_lowers_the_loss(self, policy: Policy) -> None:
        student = _copy(policy).train()
        if not isinstance(student, ImitationPolicy):
            pytest.skip("Its loss belongs to a reinforcement-learning update rule.")
        batch, losses = random_batch(student), []
        optimiser = torch.optim.Adam([p for p in student.parameters() if p.requires_grad], lr=1e-5)
        for _ in range(2):
            with student.accelerator.seeded(0):
                losses.append(student.losses(batch)["loss"])
            losses[-1].backward()
            optimiser.step()
        assert losses[1] < losses[0]
