"""This is the update of DrQ-v2 (Yarats et al. 2021), as Hu et al. 2023 run it."""

import copy
from collections.abc import Sequence
from contextlib import nullcontext

import torch
from torch import Tensor, nn

from robotstack.core.features import IMAGES
from robotstack.data.episode import Episode
from robotstack.encoders.cpu_kernels import large_products, update_threads
from robotstack.methods.drqv2.config import DrqTrainConfig
from robotstack.methods.drqv2.policy import Agent, Critic
from robotstack.policies.acceleration import Batch
from robotstack.policies.tensors import require_same_layout
from robotstack.training.learner import load_optimiser, optimiser_tensors
from robotstack.training.rl.config import ACTION_LIMIT, RlConfig
from robotstack.training.rl.learner import RlLearner
from robotstack.training.rl.replay import ReplayBuffer
from robotstack.vision.augmentation import random_shift

_LARGE_PRODUCT = 256  # rows and columns


class DrqLearner(RlLearner):
    agent: Agent

    def __init__(
        self, agent: Agent, config: RlConfig, buffer: ReplayBuffer, demonstrations: Sequence[Episode] = ()
    ) -> None:
        super().__init__(agent, config, buffer, demonstrations)
        accelerator = agent.accelerator
        accelerator.tune_for_training()
        self.critic = accelerator.place(Critic(agent))
        self.target = copy.deepcopy(self.critic).requires_grad_(False)
        self.noise = torch.zeros((), device=accelerator.device)
        self._checkpointed = nn.ModuleDict({"critic": self.critic, "target": self.target})
        self._actor_weights = dict(agent.actor.named_parameters("actor"))
        self._critic_weights = dict(self.critic.named_parameters("critic"))
        groups, self._shift = [(list(self.critic.parameters()), config.lr)], 0
        if isinstance(config, DrqTrainConfig) and config.finetune and agent.encoder:
            encoder = {name: p for name, p in agent.encoder.named_parameters("encoder") if p.requires_grad}
            groups.append((list(encoder.values()), config.encoder_lr))
            self._critic_weights |= encoder  # only the critic's loss trains it
            self._shift = config.shift_pixels
        self._critic_optimiser = accelerator.adam(groups)
        self._actor_optimiser = accelerator.adam([(self._actor_weights.values(), config.lr)])
        self._step = accelerator.graphed(self._learn)

    def update(self, noise: float) -> None:
        self.noise.fill_(noise)
        self._step({})
        self.losses.count()

    def _learn(self, _: Batch) -> Batch:
        large = min(self.config.batch_size, self.agent.config.hidden) >= _LARGE_PRODUCT
        products = large_products() if large else nullcontext()  # here, as `graphed` resets torch's switches
        with products, update_threads(self._critic_weights.values(), ()):
            self._update_networks()
        return {}

    def _update_networks(self) -> None:
        config, actor = self.config, self.agent.actor
        sample = self.buffer.sample(config.batch_size, config.n_step, config.discount)
        features = self.agent.embed(self._shifted(sample.observations))

        with torch.no_grad():
            next_features = self.agent.embed(self._shifted(sample.next_observations))
            bootstrap = self.target(next_features, self._noisy(actor(next_features))).amin(1)
            target_q = sample.returns + config.discount**config.n_step * bootstrap
        critic_loss = (self.critic(features, sample.actions) - target_q[:, None]).square().mean(0).sum()
        self._critic_optimiser.zero_grad()
        critic_loss.backward()
        self._critic_optimiser.step()

        features = features.detach()
        values = self.critic(features, self._noisy(actor(features))).amin(1)
        actor_losses = self.actor_losses(features, values)
        self._actor_optimiser.zero_grad()
        actor_losses["actor_loss"].backward(inputs=list(self._actor_weights.values()))
        self._actor_optimiser.step()

        with torch.no_grad():
            torch._foreach_lerp_(list(self.target.parameters()), list(self.critic.parameters()), config.tau)
        self.losses.add({"critic_loss": critic_loss, "q": target_q.mean(), **actor_losses})

    def actor_losses(self, features: Tensor, values: Tensor) -> Batch:
        """`values` are the critic's, of the actor's noisy actions."""
        return {"actor_loss": -values.mean()}

    def _noisy(self, means: Tensor) -> Tensor:
        clip = self.config.noise_clip
        actions = means + (torch.randn_like(means) * self.noise).clamp(-clip, clip)
        # The gradient passes through the limit as if it were not there.
        return actions + (actions.clamp(-ACTION_LIMIT, ACTION_LIMIT) - actions).detach()

    def _shifted(self, observations: Batch) -> Batch:
        frames = [name for name in observations if name.startswith(IMAGES) and self._shift]
        return observations | {name: random_shift(observations[name], self._shift) for name in frames}

    def state(self) -> dict[str, Tensor]:
        actor = optimiser_tensors(self._actor_optimiser, self._actor_weights)
        critic = optimiser_tensors(self._critic_optimiser, self._critic_weights)
        return self._checkpointed.state_dict() | actor | critic

    def load_state(self, tensors: dict[str, Tensor], updated: bool) -> None:
        wanted = self._checkpointed.state_dict()
        found = {name: tensor for name, tensor in tensors.items() if name in wanted}
        require_same_layout(found, wanted, "The last checkpoint")
        self._checkpointed.load_state_dict(found)
        if updated:
            load_optimiser(self._actor_optimiser, self._actor_weights, tensors)
        if updated and not self.critic_waits:
            load_optimiser(self._critic_optimiser, self._critic_weights, tensors)

    @property
    def critic_waits(self) -> bool:
        """Whether the updates so far have left the critic out."""
        return False

    def observe(self, episodes: Batch) -> None:
        if self.agent.standardiser:
            rows = {name: column.flatten(0, 1) for name, column in episodes.items()}
            self.agent.standardiser.include(self.agent.joined(rows))

    def rewards(self, episodes: Batch, earned: Tensor) -> Tensor:
        """Return the task's reward, with Hu's bonus for each simulator step."""
        assert isinstance(self.config, DrqTrainConfig) and self.agent.info.spec
        return earned + self.config.reward_bonus * self.agent.info.spec.action_repeat
