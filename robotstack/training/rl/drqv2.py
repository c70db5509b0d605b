"""The update of DrQ-v2 (Yarats et al. 2021), as Hu et al. 2023 run it."""

import copy

import torch
from torch import Tensor, nn

from robotstack.policies.acceleration import Batch, LossMeter
from robotstack.policies.agent import Agent, Critic
from robotstack.policies.augmentation import random_shift
from robotstack.policies.tensors import require_same_layout
from robotstack.training.optimiser_state import load_optimiser, optimiser_tensors
from robotstack.training.rl.config import DrqTraining, RlConfig
from robotstack.training.rl.replay import ReplayBuffer

ACTION_LIMIT = 1 - 1e-6


class DrqLearner:
    def __init__(self, agent: Agent, config: RlConfig, buffer: ReplayBuffer) -> None:
        accelerator = agent.accelerator
        accelerator.tune_for_training()
        self.agent, self.config, self.losses = agent, config, LossMeter()
        self.critic = accelerator.place(Critic(agent))
        self.target = copy.deepcopy(self.critic).requires_grad_(False)
        self.noise = torch.zeros((), device=accelerator.device)
        self._buffer = buffer
        self._kept = nn.ModuleDict({"critic": self.critic, "target": self.target})  # in checkpoints
        self._actor_weights = dict(agent.actor.named_parameters("actor"))
        self._critic_weights = dict(self.critic.named_parameters("critic"))
        groups, self._shift = [(list(self.critic.parameters()), config.lr)], 0
        if isinstance(config, DrqTraining) and config.finetune and agent.encoder:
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
        config, actor = self.config, self.agent.actor
        sample = self._buffer.sample(config.batch_size, config.n_step, config.discount)
        features = self.agent.embed(self._shifted(sample.seen))

        with torch.no_grad():
            later = self.agent.embed(self._shifted(sample.seen_later))
            bootstrap = self.target(later, self._noisy(actor(later))).amin(1)
            wanted = sample.returns + config.discount**config.n_step * bootstrap
        critic_loss = (self.critic(features, sample.actions) - wanted[:, None]).square().mean(0).sum()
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
        self.losses.add({"critic_loss": critic_loss, "q": wanted.mean(), **actor_losses})
        return {}

    def actor_losses(self, features: Tensor, values: Tensor) -> Batch:
        """`values` are the critic's, of the actor's noisy actions."""
        return {"actor_loss": -values.mean()}

    def _noisy(self, means: Tensor) -> Tensor:
        clip = self.config.noise_clip
        actions = means + (torch.randn_like(means) * self.noise).clamp(-clip, clip)
        # The gradient passes through the limit as if it were not there.
        return actions + (actions.clamp(-ACTION_LIMIT, ACTION_LIMIT) - actions).detach()

    def _shifted(self, seen: Batch) -> Batch:
        frames = [name for name in seen if name.startswith("frames.") and self._shift]
        return seen | {name: random_shift(seen[name], self._shift) for name in frames}

    def state(self) -> dict[str, Tensor]:
        return (
            self._kept.state_dict()
            | optimiser_tensors(self._actor_optimiser, self._actor_weights)
            | optimiser_tensors(self._critic_optimiser, self._critic_weights)
        )

    def load_state(self, tensors: dict[str, Tensor], updated: bool) -> None:
        """The optimisers have a state only once there has been an update."""
        wanted = self._kept.state_dict()
        found = {name: tensor for name, tensor in tensors.items() if name in wanted}
        require_same_layout(found, wanted, "The last checkpoint")
        self._kept.load_state_dict(found)
        if updated:
            load_optimiser(self._actor_optimiser, self._actor_weights, tensors)
            load_optimiser(self._critic_optimiser, self._critic_weights, tensors)

    def rewards(self, episodes: Batch, earned: Tensor) -> Tensor:
        """What to learn from, episodes x decisions. `earned` is what the task gave."""
        assert isinstance(self.config, DrqTraining) and self.agent.info.spec
        return earned + self.config.reward_bonus * self.agent.info.spec.action_repeat
