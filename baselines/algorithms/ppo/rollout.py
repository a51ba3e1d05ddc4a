"""Collects experience."""

from collections import defaultdict
from dataclasses import dataclass, replace

import torch
from torch import Tensor

from manibench.baselines.algorithms.ppo.objective import log_probability
from manibench.baselines.evaluation.totals import EpisodeTotals
from manibench.baselines.networks.agent import Agent, Inputs, with_memory
from manibench.baselines.policies.inputs import action_bounds
from manibench.envs.utils.errors import UsageError
from manibench.wrappers import ManiSkillVectorEnv


@dataclass(frozen=True)
class Rollout:
    """Each tensor is [steps, envs, ...], on the learner's device. `inputs` is overwritten by the next rollout."""

    inputs: Inputs
    """From `Agent.prepare`. Images stay uint8."""
    actions: Tensor
    """As sampled, before clipping."""
    log_probabilities: Tensor
    values: Tensor
    next_values: Tensor
    rewards: Tensor
    dones: Tensor
    episodes: EpisodeTotals
    """Of the episodes that ended."""
    reward_terms: dict[str, Tensor]
    """The mean of each named term."""
    diverged: Tensor | None = None
    """bool: the steps in which an env diverged, if there were any. They are not learned from."""
    num_diverged: int = 0
    first_memory: Tensor | None = None
    """[envs, memory_size]: an agent's memory before the first step, if it has one."""
    resets: Tensor | None = None
    """bool: the steps after which that memory was cleared."""


class Collector:
    """Steps the training envs with sampled actions. Episodes carry on from one rollout to the next."""

    def __init__(
        self,
        env: ManiSkillVectorEnv,
        agent: Agent,
        observation: Inputs,
        generator: torch.Generator | None,
        keep_images: bool = True,
    ) -> None:
        """Without `keep_images`, rollouts leave out `rgb`, for an update that reads only what `prepare` made of it."""
        self._keep_images = keep_images
        self.env = env
        self.observation = observation
        self.memory = agent.actor_logstd.new_zeros(env.num_envs, agent.memory_size)
        self._agent = agent
        self._generator = generator
        self._device = agent.actor_logstd.device
        self._low, self._high = action_bounds(env).to(self._device)
        self._inputs: Inputs = {}

    @torch.no_grad()
    def collect(self, num_steps: int) -> Rollout:
        agent, first_memory = self._agent.eval(), self.memory
        steps, episodes, terms = [], EpisodeTotals(), defaultdict(list)
        failures: list[tuple[int, Tensor]] = []
        for t in range(num_steps):
            inputs = self._prepare(self.observation, update_statistics=True)
            self._store(inputs, t, num_steps)
            inputs, self.memory = with_memory(agent, inputs, self.memory)
            prediction = agent(inputs)
            _check_prediction(prediction.mean, prediction.value, self.env.num_envs, len(self._low))
            noise = torch.randn(prediction.mean.shape, generator=self._generator, device=self._device)
            action = prediction.mean + noise * agent.actor_logstd.exp()
            self.observation, reward, terminated, truncated, info = self.env.step(action.clamp(self._low, self._high))
            done = (terminated | truncated).to(self._device)

            final_value = torch.zeros_like(prediction.value)
            if "final_info" in info:
                ended, diverged = self.env.ended, self.env.base_env.diverged
                if len(diverged):
                    failures.append((t, diverged))
                    ended = ended[~torch.isin(ended, diverged)]
                ended = self.env.base_env.indices(ended)
                final = {key: value[ended] for key, value in info["final_observation"].items()}
                rows = ended.to(self._device)
                final_value.index_copy_(0, rows, self._value(final, rows))
                episodes.add(info["final_info"]["episode"], ended)
                if agent.memory_size:
                    self.memory = self.memory.masked_fill(done[:, None], 0)
            for name, term in info.get("final_info", info).get("reward_terms", {}).items():
                terms[f"reward_{name}"].append(term.nan_to_num(0, 0, 0).mean())
            log_p = log_probability(action, prediction.mean, agent.actor_logstd)
            steps.append((action, log_p, prediction.value, final_value, reward.to(self._device), done))

        actions, log_ps, values, final_values, rewards, dones = map(torch.stack, zip(*steps, strict=True))
        following = torch.cat([values[1:], self._value(self.observation, slice(None))[None]])
        term_means = {name: torch.stack(means).mean() for name, means in terms.items()}
        next_values = torch.where(dones, final_values, following)
        rollout = Rollout(self._inputs, actions, log_ps, values, next_values, rewards, dones, episodes, term_means)
        if agent.memory_size:
            rollout = replace(rollout, first_memory=first_memory, resets=dones.clone())
        return _without(rollout, failures) if failures else rollout

    def _value(self, observation: Inputs, envs: Tensor | slice) -> Tensor:
        """Of the next observation of these envs. The agent's memory does not move on."""
        inputs = self._prepare(observation)
        if self._agent.memory_size:
            inputs, _ = with_memory(self._agent, inputs, self.memory[envs])
        return self._agent.value(inputs)

    def _prepare(self, observation: Inputs, update_statistics: bool = False) -> Inputs:
        return self._agent.prepare(
            {key: value.to(self._device) for key, value in observation.items()}, update_statistics
        )

    def _store(self, inputs: Inputs, t: int, num_steps: int) -> None:
        for key, value in inputs.items():
            if key == "rgb" and not self._keep_images:
                continue
            if key not in self._inputs or len(self._inputs[key]) != num_steps:
                self._inputs[key] = value.new_empty(num_steps, *value.shape)
            self._inputs[key][t] = value


def _without(rollout: Rollout, failures: list[tuple[int, Tensor]]) -> Rollout:
    """Mark these steps' envs, and end their episodes a step sooner, so that no advantage looks into the failure."""
    diverged = torch.zeros_like(rollout.dones)
    for t, envs in failures:
        diverged[t, envs] = True
    rollout.dones[:-1] |= diverged[1:]
    return replace(rollout, diverged=diverged, num_diverged=sum(len(envs) for _, envs in failures))


def _check_prediction(mean: Tensor, value: Tensor, num_envs: int, action_size: int) -> None:
    if mean.shape != (num_envs, action_size) or value.shape != (num_envs,):
        raise UsageError(
            f"The agent must give action means of shape {[num_envs, action_size]} and values of shape {[num_envs]}, "
            f"got {list(mean.shape)} and {list(value.shape)}."
        )
