"""Collects experience."""

from collections import defaultdict
from dataclasses import dataclass, replace

import torch
from torch import Tensor

from manibench.baselines.algorithms.ppo.objective import log_probability
from manibench.baselines.evaluation.totals import EpisodeTotals
from manibench.baselines.networks.agent import Agent, Inputs, with_memory
from manibench.baselines.policies.inputs import action_bounds
from manibench.baselines.runs.graphs import Capture, Graphed, Tensors
from manibench.envs.utils.errors import UsageError
from manibench.envs.utils.tensors import tree_map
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
        capture: Capture | None = None,
        update_statistics: bool = True,
    ) -> None:
        """Without `keep_images`, rollouts leave out `rgb`, for an update that reads only what `prepare` made of it.

        Given `capture`, the agent's part of each step is replayed as a graph.
        """
        self._keep_images = keep_images
        self._update_statistics = update_statistics
        self.env = env
        self.observation = observation
        self.memory = agent.actor_logstd.new_zeros(env.num_envs, agent.memory_size)
        self._agent = agent
        self._generator = generator
        self._device = agent.actor_logstd.device
        self._low, self._high = action_bounds(env).to(self._device)
        self._inputs: Inputs = {}
        self._act = Graphed("Acting", self._sample_actions, lambda: [*agent.parameters(), *agent.buffers()], capture)
        self._value = Graphed("Valuing", self._estimate_value, lambda: [*agent.parameters(), *agent.buffers()], capture)
        self.values_endings_together = self._device.type != "cpu"
        """Whether the last observations of all a rollout's episodes are valued in one batch, after it. That spares a
        GPU a pass through the network at every step. The normalisers are then a few steps newer."""

    @torch.no_grad()
    def collect(self, num_steps: int) -> Rollout:
        agent, first_memory = self._agent.eval(), self.memory
        steps, episodes, terms = [], EpisodeTotals(), defaultdict(list)
        failures: list[tuple[int, Tensor]] = []
        endings: list[Tensors] = []
        final_values = torch.zeros(num_steps, self.env.num_envs, dtype=torch.float32, device=self._device)
        for t in range(num_steps):
            noise = torch.randn(self.env.num_envs, len(self._low), generator=self._generator, device=self._device)
            acted = self._act(self._situation(self.observation, self.memory) | {"noise": noise})
            self._store(acted["inputs"], t, num_steps)
            self.memory = acted["memory"]
            self.observation, reward, terminated, truncated, info = self.env.step(acted["clipped"])
            done = (terminated | truncated).to(self._device)

            if "final_info" in info:
                ended, diverged = self.env.ended, self.env.base_env.diverged
                if len(diverged):
                    failures.append((t, diverged))
                    ended = ended[~torch.isin(ended, diverged)]
                ended = self.env.base_env.indices(ended)
                episodes.add(info["final_info"]["episode"], ended)
                endings.append(self._ending(info["final_observation"], t, ended))
                if agent.memory_size:
                    self.memory = self.memory.masked_fill(done[:, None], 0)
            if endings and (t == num_steps - 1 or not self.values_endings_together):
                joined = tree_map(lambda *parts: torch.cat(parts), *endings)
                final_values.view(-1).index_copy_(0, joined["places"], self._estimate_value(joined)["value"])
                endings.clear()
            for name, term in info.get("final_info", info).get("reward_terms", {}).items():
                terms[f"reward_{name}"].append(term)
            steps.append((acted["action"], acted["log_probability"], acted["value"], reward.to(self._device), done))

        actions, log_ps, values, rewards, dones = map(torch.stack, zip(*steps, strict=True))
        last_value = self._value(self._situation(self.observation, self.memory))["value"]
        next_values = torch.where(dones, final_values, torch.cat([values[1:], last_value[None]]))
        term_means = {name: torch.stack(each).nan_to_num(0, 0, 0).mean() for name, each in terms.items()}
        rollout = Rollout(self._inputs, actions, log_ps, values, next_values, rewards, dones, episodes, term_means)
        if agent.memory_size:
            rollout = replace(rollout, first_memory=first_memory, resets=dones.clone())
        return _without(rollout, failures) if failures else rollout

    def _situation(self, observation: Inputs, memory: Tensor) -> Tensors:
        return {"observation": {key: value.to(self._device) for key, value in observation.items()}, "memory": memory}

    def _ending(self, observation: Inputs, t: int, envs: Tensor) -> Tensors:
        """The last situation of these envs, and its `places` among all the rollout's steps."""
        rows = envs.to(self._device)
        situation = self._situation({key: value[envs] for key, value in observation.items()}, self.memory[rows])
        return situation | {"places": t * self.env.num_envs + rows}

    def _sample_actions(self, given: Tensors) -> Tensors:
        agent = self._agent
        prepared = agent.prepare(given["observation"], self._update_statistics)
        inputs, memory = with_memory(agent, prepared, given["memory"])
        prediction = agent(inputs)
        _check_prediction(prediction.mean, prediction.value, self.env.num_envs, len(self._low))
        action = prediction.mean + given["noise"] * agent.actor_logstd.exp()
        return {
            "inputs": {key: value for key, value in prepared.items() if key != "rgb" or self._keep_images},
            "memory": memory,
            "action": action,
            "clipped": action.clamp(self._low, self._high),
            "log_probability": log_probability(action, prediction.mean, agent.actor_logstd),
            "value": prediction.value,
        }

    def _estimate_value(self, given: Tensors) -> Tensors:
        """The agent's memory and its statistics do not move on."""
        inputs, _ = with_memory(self._agent, self._agent.prepare(given["observation"], False), given["memory"])
        return {"value": self._agent.value(inputs)}

    def _store(self, inputs: Inputs, t: int, num_steps: int) -> None:
        for key, value in inputs.items():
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
