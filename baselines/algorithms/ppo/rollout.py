"""Collects experience."""

from collections import defaultdict
from dataclasses import dataclass, replace
from typing import Any

import torch
from torch import Tensor

from manibench.baselines.algorithms.ppo.objective import log_probability
from manibench.baselines.networks.agent import Agent, Inputs
from manibench.baselines.runs.environments import action_bounds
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
    episodes: "EpisodeTotals"
    """Of the episodes that ended."""
    reward_terms: dict[str, Tensor]
    """The mean of each named term."""
    diverged: Tensor | None = None
    """bool: the steps in which an env diverged, if there were any. They are not learned from."""
    num_diverged: int = 0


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
        self.env, self._agent, self._observation, self._generator = env, agent, observation, generator
        self._device = agent.actor_logstd.device
        self._low, self._high = action_bounds(env.base_env).to(self._device)
        self._inputs: Inputs = {}

    def restore(self, snapshot: dict[str, Any]) -> None:
        """From `env.snapshot()`."""
        self._observation = self.env.restore(snapshot)

    @torch.no_grad()
    def collect(self, num_steps: int) -> Rollout:
        agent, steps, episodes, terms = self._agent.eval(), [], EpisodeTotals(), defaultdict(list)
        failures: list[tuple[int, Tensor]] = []
        for t in range(num_steps):
            inputs = self._prepare(self._observation, update_statistics=True)
            self._store(inputs, t, num_steps)
            prediction = agent(inputs)
            _check_prediction(prediction.mean, prediction.value, self.env.num_envs, len(self._low))
            noise = torch.randn(prediction.mean.shape, generator=self._generator, device=self._device)
            action = prediction.mean + noise * agent.actor_logstd.exp()
            self._observation, reward, terminated, truncated, info = self.env.step(action.clamp(self._low, self._high))

            final_value = torch.zeros_like(prediction.value)
            if "final_info" in info:
                ended, diverged = self.env.ended, self.env.base_env.diverged
                if len(diverged):
                    failures.append((t, diverged))
                    ended = ended[~torch.isin(ended, diverged)]
                ended = self.env.base_env.indices(ended)
                final = self._prepare({key: value[ended] for key, value in info["final_observation"].items()})
                final_value.index_copy_(0, ended.to(self._device), agent.value(final))
                episodes.add(info["final_info"]["episode"], ended)
            for name, term in info.get("final_info", info).get("reward_terms", {}).items():
                terms[f"reward_{name}"].append(term.nan_to_num(0, 0, 0).mean())
            log_p = log_probability(action, prediction.mean, agent.actor_logstd)
            step = (action, log_p, prediction.value, final_value, reward, terminated | truncated)
            steps.append([value.to(self._device) for value in step])

        actions, log_ps, values, final_values, rewards, dones = map(torch.stack, zip(*steps, strict=True))
        following = torch.cat([values[1:], agent.value(self._prepare(self._observation))[None]])
        term_means = {name: torch.stack(means).mean() for name, means in terms.items()}
        next_values = torch.where(dones, final_values, following)
        rollout = Rollout(self._inputs, actions, log_ps, values, next_values, rewards, dones, episodes, term_means)
        return _without(rollout, failures) if failures else rollout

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


class EpisodeTotals:
    """Adds up the vector env's `episode` metrics, without waiting for the device."""

    def __init__(self) -> None:
        self.count = 0
        self._values: dict[str, list[Tensor]] = defaultdict(list)

    def add(self, episode: dict[str, Tensor], env_idx: Tensor) -> None:
        self.count += len(env_idx)
        for name, values in episode.items():
            self._values[name].append(values[env_idx].float())

    def totals(self) -> dict[str, Tensor]:
        return {name: torch.cat(values).sum() for name, values in self._values.items()}


def to_numbers(scalars: dict[str, Tensor]) -> dict[str, float]:
    """Fetch tensors with one transfer from each device."""
    numbers: dict[str, float] = {}
    for device in {scalar.device for scalar in scalars.values()}:
        there = {name: scalar for name, scalar in scalars.items() if scalar.device == device}
        numbers |= zip(there, torch.stack(list(there.values())).tolist(), strict=True)
    return numbers


def _check_prediction(mean: Tensor, value: Tensor, num_envs: int, action_size: int) -> None:
    if mean.shape != (num_envs, action_size) or value.shape != (num_envs,):
        raise UsageError(
            f"The agent must give action means of shape {[num_envs, action_size]} and values of shape {[num_envs]}, "
            f"got {list(mean.shape)} and {list(value.shape)}."
        )
