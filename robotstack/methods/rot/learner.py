"""This is what Regularised Optimal Transport (Haldar et al. 2022) adds to DrQ-v2, as Hu et al. run it."""

import copy
import shutil
from collections.abc import Callable, Sequence
from pathlib import Path

import numpy as np
import torch
from torch import Tensor
from torch.nn import functional

from robotstack.core.messages import progress, warn
from robotstack.core.robot import Observation
from robotstack.data.episode import Episode
from robotstack.encoders.cpu_kernels import update_threads
from robotstack.methods.drqv2.learner import DrqLearner
from robotstack.methods.drqv2.policy import Agent
from robotstack.methods.rot.close_up import CloseUp
from robotstack.methods.rot.config import RotTrainConfig
from robotstack.methods.rot.guide import Guide
from robotstack.methods.rot.warp import WarpedDemonstration, hand_moves
from robotstack.policies.acceleration import Batch
from robotstack.policies.base import ENCODED
from robotstack.policies.checkpoint import save_checkpoint
from robotstack.policies.rewards import GoalReward, TransportReward, VisualReward
from robotstack.policies.runs import Progress
from robotstack.training.rl.collector import ObservationEncoder
from robotstack.training.rl.replay import ReplayBuffer

CLONED_FOLDER = "bc_start"
_BATCH = 16  # frames
_FAINT_CHANGE = 5.0  # grey levels
_GUIDED_RATES = (3.0, 0.2)  # times lr: until half-way through the warped episodes, and at their end
_STARTS = 16  # scenes, whose differences show where the objects are


class RotLearner(DrqLearner):
    config: RotTrainConfig

    def __init__(
        self, agent: Agent, config: RotTrainConfig, buffer: ReplayBuffer, demonstrations: Sequence[Episode]
    ) -> None:
        super().__init__(agent, config, buffer, demonstrations)
        device = agent.accelerator.device
        self.needs_frames = bool(config.close_up and agent.encoder)
        self._close_ups: dict[str, CloseUp] = {}
        self._guide: Guide | None = None
        self._imitate = agent.accelerator.graphed(self._only_imitate)
        encoded = [_encode_episode(agent, episode, self.needs_frames) for episode in demonstrations]
        self._demo_rows = encoded
        if agent.standardiser and not agent.standardiser.count:
            agent.standardiser.include(torch.cat([agent.joined(rows) for rows in encoded]))
            # An input that stays still in a demonstration varies in other scenes, so do not magnify it.
            agent.standardiser.variance.clamp_(min=agent.standardiser.variance.mean())
        pairs = zip(encoded, demonstrations, strict=True)
        self._demo_features = torch.cat([agent.embed(rows)[: len(episode)] for rows, episode in pairs])
        actions = np.concatenate([episode.applied_action for episode in demonstrations], dtype=np.float32)
        self._demo_actions = agent.targets({"actions": torch.from_numpy(actions).to(device)})
        self._reward = self._new_reward()
        self.cloned = self._checkpointed["cloned"] = copy.deepcopy(agent.actor).requires_grad_(False)
        """The actor as imitation alone left it."""
        # 0 until the first episode sets it.
        self._checkpointed.register_buffer("reward_scale", torch.zeros((), dtype=torch.float64))
        if config.critic_warm_up:  # a tensor, so that a CUDA graph counts it down
            self._checkpointed.register_buffer("warm_up", torch.tensor(config.critic_warm_up, device=device))

    def prepare(self, starts: Callable[[int], Batch]) -> None:
        if not self.needs_frames:
            return
        scenes, spec = starts(_STARTS), self.agent.info.spec
        self._close_ups = {
            name: CloseUp(self._demo_rows[0][name][0].numpy(), frames.numpy())
            for name, frames in scenes.items()
        }
        self._reward = self._new_reward()
        if self.config.warped_starts and spec and (moves := hand_moves(spec)):
            shown = self._demo_actions[: len(self.demonstrations[0])].cpu().numpy()
            demonstration = WarpedDemonstration(shown, moves, spec.episode_steps)
            self._guide = Guide(demonstration, self._close_ups, scenes, self.config, self.noise.device)
            self._checkpointed["search"] = self._guide.search
            self._checkpointed.register_buffer("critic_waits", torch.tensor(True))
        elif self.config.warped_starts:
            warn("This robot has no actions move_x, move_y and move_z to warp. Prefer --preset unwarped.")

    def script(self, number: int, start: Batch) -> np.ndarray | None:
        return self._guide.script(number, start) if self._guide else None

    def load_state(self, tensors: dict[str, Tensor], updated: bool) -> None:
        super().load_state(tensors, updated)
        if self._guide:
            self._guide.refit()

    @property
    def critic_waits(self) -> bool:
        return bool(self._guide and self._checkpointed.get_buffer("critic_waits"))

    def update(self, noise: float) -> None:
        """The critic waits until the actor explores, since warped episodes alone taught it to mislead."""
        config, spec, played = self.config, self.agent.info.spec, self.buffer.episodes
        rate = self._actor_optimiser.param_groups[0]["lr"]
        if not (self._guide and spec and played <= (guided := self._guide.search.episodes)):
            if self._guide:
                self._checkpointed.get_buffer("critic_waits").fill_(False)
            rate.fill_(config.lr)
            super().update(noise)
            return
        last = min(guided, config.steps / spec.episode_steps / spec.action_repeat)
        rate.fill_(config.lr * np.interp(played / last, [0.5, 1], _GUIDED_RATES))
        self.noise.fill_(noise)
        self._imitate({})
        self.losses.count()

    def _only_imitate(self, _: Batch) -> Batch:
        with update_threads(self._actor_weights.values(), ()):
            loss = self.config.bc_weight * self._imitation_loss()
            self._actor_optimiser.zero_grad()
            loss.backward()
            self._actor_optimiser.step()
        self.losses.add({"actor_loss": loss})
        return {}

    def pretrain(self, run: Path) -> None:
        """Clone the demonstrations. That actor is saved too, to be evaluated against the final one."""
        accelerator, actor = self.agent.accelerator, self.agent.actor
        optimiser = accelerator.adam([(actor.parameters(), self.config.lr)])
        self.noise.fill_(self.config.noise[0])

        def learn(_: Batch) -> Batch:
            optimiser.zero_grad()
            self._negative_log_likelihood(*self._demonstrated()).backward()
            optimiser.step()
            return {}

        step = accelerator.graphed(learn)
        with progress("Cloning the demonstrations", self.config.bc_updates) as advance:
            for _ in range(self.config.bc_updates):
                step({})
                advance()
        self.cloned.load_state_dict(actor.state_dict())
        shutil.rmtree(run / CLONED_FOLDER, ignore_errors=True)
        save_checkpoint(run / CLONED_FOLDER, self.agent, Progress(0, finished=False))

    def actor_losses(self, features: Tensor, values: Tensor) -> Batch:
        with torch.no_grad():
            # The soft Q-filter: the share of the batch on which the cloned actor would do better.
            share = (self.critic(features, self.cloned(features)).amin(1) > values).float().mean()
            if self.config.critic_warm_up:
                left = self._checkpointed.get_buffer("warm_up")
                share = share.masked_fill(left > 0, 1.0)
                left -= 1
        loss = -(1 - share) * values.mean() + self.config.bc_weight * share * self._imitation_loss()
        return {"actor_loss": loss, "q_filter": share}

    def observe(self, episodes: Batch) -> None:
        """The inputs' statistics stay the demonstrations', on which the cloned actor depends."""

    def rewards(self, episodes: Batch, earned: Tensor) -> Tensor:
        """An action earns the reward of the observation that it led to. `earned` is never read."""
        each = ({name: rows[index] for name, rows in episodes.items()} for index in range(len(earned)))
        rewards = torch.from_numpy(np.stack([self._reward(self._compared(episode)) for episode in each]))
        scale = self._checkpointed.get_buffer("reward_scale")
        returns = rewards.sum(1).abs()
        if not scale and returns.any():
            scale.copy_(self.config.first_return / returns[returns > 0][0])
        if self._guide:
            self._guide.record(self.buffer.episodes, rewards.sum(1))
            if self.buffer.episodes <= self._guide.search.episodes:  # the Q-filter's rival is what was taught
                self.cloned.load_state_dict(self.agent.actor.state_dict())
        return (rewards[:, 1:] * scale).float()

    def _new_reward(self) -> VisualReward:
        features = [self._compared(rows) for rows in self._demo_rows]
        if self.config.reward == "transport":
            return TransportReward(features, self.config.epsilon)
        return GoalReward(features)

    def _compared(self, episode: Batch) -> np.ndarray:
        """Return what rewards compare: the features of the frames and of any close-ups, or else the state."""
        features = [values for name, values in episode.items() if name.startswith(ENCODED)]
        whole = torch.cat(features or [episode["state"]], -1).float().cpu()
        if not self._close_ups:
            return whole.numpy()
        frames = [(close_up, episode[name].numpy()) for name, close_up in self._close_ups.items()]
        if self.config.close_up_cost == "features":
            parts = [self.agent.encode(close_up(own)) for close_up, own in frames]
        else:  # the constant makes two close-ups alike while neither has changed
            parts = [close_up.changes(own) for close_up, own in frames]
            parts.append(np.full((len(whole), 1), _FAINT_CHANGE * np.sqrt(parts[0].shape[1]), np.float32))
        near = torch.from_numpy(np.concatenate(parts, -1))
        # Each has unit length, so the cosine of two such rows is the mean of their two cosines.
        return torch.cat([functional.normalize(whole), functional.normalize(near)], -1).numpy()

    def _imitation_loss(self) -> Tensor:
        config, (features, actions) = self.config, self._demonstrated()
        if config.imitate_best:
            seen, taken = self.buffer.sample_best(config.batch_size, config.attempts, config.imitate_best)
            if self._guide:
                seen, taken = self._guide.mixed(self.buffer, seen, taken)
            features, actions = torch.cat([features, self.agent.embed(seen)]), torch.cat([actions, taken])
        return self._negative_log_likelihood(features, actions)

    def _demonstrated(self) -> tuple[Tensor, Tensor]:
        features = self._demo_features
        rows = torch.randint(len(features), (self.config.demo_batch_size,), device=features.device)
        return features[rows], self._demo_actions[rows]

    def _negative_log_likelihood(self, features: Tensor, actions: Tensor) -> Tensor:
        """Return that of these actions under the noisy actor, less its constant."""
        if spread := self.config.imitation_noise:
            features = features + spread * torch.randn_like(features)
        return ((self.agent.actor(features) - actions) / self.noise).square().sum(1).mean() / 2


def _encode_episode(agent: Agent, episode: Episode, with_frames: bool) -> Batch:
    """Return a demonstration as the replay buffer would hold it, with any final observation."""
    qpos, state, cameras = episode.qpos, episode.state, agent.info.cameras
    encode, parts = ObservationEncoder(agent, with_frames), []
    for start in range(0, len(episode), _BATCH):
        observations = [
            Observation(
                qpos[row],
                {camera: episode.image(camera, row) for camera in cameras},
                state=None if state is None else state[row],
            )
            for row in range(start, min(start + _BATCH, len(episode)))
        ]
        parts.append(encode(observations, live=False)[0])
    if (final := episode.final) and cameras.keys() <= final.images.keys():
        parts.append(encode([final], live=False)[0])
    return {name: torch.cat([part[name] for part in parts]) for name in parts[0]}
