"""Collects experience."""

import math
from dataclasses import dataclass, replace

import torch
from torch import Tensor

from manibench.baselines import ranks
from manibench.baselines.evaluation.totals import EpisodeTotals
from manibench.baselines.learning.graphs import Graphed, Tensors
from manibench.baselines.networks.agent import Agent, Inputs, with_memory
from manibench.baselines.networks.keypoints import Keypoints
from manibench.baselines.runs.run import Run
from manibench.baselines.runs.training_env import TrainingEnv
from manibench.envs.utils.errors import UsageError
from manibench.envs.utils.memory import check_fits
from manibench.envs.utils.tensors import tree_map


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
    """Of the state that each step really led to, before any reset. After a failure it is 0, unless bootstrapped."""
    rewards: Tensor
    dones: Tensor
    episodes: EpisodeTotals
    """Of the episodes that ended, and that had begun at one of the task's own resets."""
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
    """Steps the training envs with sampled actions. Episodes carry on from one rollout to the next.

    Args:
        update_normalizers: let the agent's running statistics follow the observations.
        bootstrap_failures: value the last state of an episode that terminates without success, as any other is.
        success_worth: value the last state of an episode that terminates in success at this many times its reward.
        keep_images: without it, rollouts leave out `rgb`, for an update that reads only what `prepare` made of it.
        graphs: replay the agent's part of each step as a CUDA graph.
    """

    def __init__(
        self,
        env: TrainingEnv,
        agent: Agent,
        generator: torch.Generator | None,
        *,
        update_normalizers: bool = True,
        bootstrap_failures: bool = False,
        success_worth: float | None = None,
        keep_images: bool = True,
        graphs: bool = False,
    ) -> None:
        self.env = env
        self._agent = agent
        self._generator = generator
        self._update_normalizers = update_normalizers
        self._bootstrap_failures = bootstrap_failures
        self._success_worth = success_worth
        self._keep_images = keep_images
        self._device = agent.actor_logstd.device
        self._low, self._high = env.action_bounds.to(self._device)
        self.memory = agent.actor_logstd.new_zeros(env.num_envs, agent.memory_size)
        self._noise: Tensor | None = None
        self._inputs: Inputs = {}
        graphs = graphs and ranks.count() == 1  # Ranks share their normalisers' statistics in the middle of acting.
        self._act, self._value = (
            Graphed(what, function, lambda: [*agent.parameters(), *agent.buffers()], enabled=graphs)
            for what, function in (("Acting", self._sample_actions), ("Valuing", self._estimate_value))
        )
        self.values_endings_together = self._device.type != "cpu"
        """Whether the last observations of all a rollout's episodes are valued in one batch, after it. That spares a
        GPU a pass through the network at every step. The normalisers are then a few steps newer."""

    @torch.no_grad()
    def collect(self, num_steps: int, noise_correlation: float = 0.0) -> Rollout:
        """That many steps of every env. The noise in a step's action has that correlation with the step before's."""
        env, agent, first_memory = self.env, self._agent.eval(), self.memory
        steps = []
        divergences: list[tuple[int, Tensor]] = []
        endings: list[Tensors] = []
        final_values = torch.zeros(num_steps, env.num_envs, dtype=torch.float32, device=self._device)
        for t in range(num_steps):
            noise = self._next_noise(noise_correlation)
            acted = self._act(self._policy_inputs(env.observation, self.memory) | {"noise": noise})
            self._store(acted["inputs"], t, num_steps)
            self.memory = acted["memory"]
            _, reward, terminated, truncated, info = env.step(acted["clipped"])
            done = (terminated | truncated).to(self._device)

            if "final_info" in info:
                if len(env.base_env.diverged):
                    divergences.append((t, env.base_env.diverged))
                success = info["final_info"].get("success", torch.zeros_like(terminated))
                outcome = {"failed": terminated & ~success, "succeeded": terminated & success, "reward": reward}
                endings.append(self._ending(info["final_observation"], outcome, t))
                if agent.memory_size:
                    self.memory = self.memory.masked_fill(done[:, None], 0)
            if endings and (t == num_steps - 1 or not self.values_endings_together):
                final_values.view(-1).index_copy_(0, *self._value_endings(endings))
                endings.clear()
            steps.append((acted["action"], acted["log_probability"], acted["value"], reward.to(self._device), done))

        actions, log_probabilities, values, rewards, dones = map(torch.stack, zip(*steps, strict=True))
        last_value = self._value(self._policy_inputs(env.observation, self.memory))["value"]
        rollout = Rollout(
            inputs=self._inputs,
            actions=actions,
            log_probabilities=log_probabilities,
            values=values,
            next_values=torch.where(dones, final_values, torch.cat([values[1:], last_value[None]])),
            rewards=rewards,
            dones=dones,
            episodes=env.episodes,
            reward_terms=env.reward_terms(),
        )
        if agent.memory_size:
            rollout = replace(rollout, first_memory=first_memory, resets=dones.clone())
        return _without(rollout, divergences) if divergences else rollout

    def state_dict(self) -> dict[str, Tensor]:
        """The agent's memory of the episodes under way, and any correlated noise, for `Run.keep`."""
        state = {"memory": self.memory} if self._agent.memory_size else {}
        return state if self._noise is None else state | {"noise": self._noise}

    def load_state_dict(self, state: dict[str, Tensor]) -> None:
        self.memory = state.get("memory", self.memory).to(self._device)
        self._noise = state["noise"].to(self._device) if "noise" in state else None

    def _next_noise(self, correlation: float) -> Tensor:
        """Standard normal, whatever the correlation."""
        noise = torch.randn(self.env.num_envs, len(self._low), generator=self._generator, device=self._device)
        if correlation and self._noise is not None:
            noise = correlation * self._noise + math.sqrt(1 - correlation**2) * noise
        self._noise = noise if correlation else None
        return noise

    def _policy_inputs(self, observation: Inputs, memory: Tensor) -> Tensors:
        return {"observation": {key: value.to(self._device) for key, value in observation.items()}, "memory": memory}

    def _ending(self, observation: Inputs, outcome: dict[str, Tensor], t: int) -> Tensors:
        """The last inputs of the episodes that have just ended, and their `places` among all the rollout's steps."""
        envs = self.env.base_env.indices(self.env.valid_endings)
        rows = envs.to(self._device)
        inputs = self._policy_inputs({key: value[envs] for key, value in observation.items()}, self.memory[rows])
        outcome = {key: value[envs].to(self._device) for key, value in outcome.items()}
        return inputs | outcome | {"places": t * self.env.num_envs + rows}

    def _value_endings(self, endings: list[Tensors]) -> tuple[Tensor, Tensor]:
        """Their places and their values."""
        joined = tree_map(lambda *parts: torch.cat(parts), *endings)
        values = self._estimate_value(joined)["value"]
        if self._success_worth is not None:
            values = torch.where(joined["succeeded"], self._success_worth * joined["reward"], values)
        return joined["places"], values if self._bootstrap_failures else values.masked_fill(joined["failed"], 0)

    def _sample_actions(self, given: Tensors) -> Tensors:
        agent, num_envs = self._agent, self.env.num_envs
        prepared = agent.prepare(given["observation"], self._update_normalizers)
        inputs, memory = with_memory(agent, prepared, given["memory"])
        prediction = agent(inputs)
        _check_shape("action means", prediction.mean, [num_envs, len(self._low)])
        _check_shape("values", prediction.value, [num_envs])
        distribution = agent.distribution(prediction.mean, inputs)
        action = distribution.sample(given["noise"])
        log_probability = distribution.log_probability(action)
        _check_shape("log probabilities", log_probability, [num_envs])
        return {
            "inputs": {key: value for key, value in prepared.items() if key != "rgb" or self._keep_images},
            "memory": memory,
            "action": action,
            "clipped": action.clamp(self._low, self._high),
            "log_probability": log_probability,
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


def _without(rollout: Rollout, divergences: list[tuple[int, Tensor]]) -> Rollout:
    """Mark these steps' envs, and end their episodes a step sooner, so that no advantage looks into the divergence."""
    diverged = torch.zeros_like(rollout.dones)
    for t, envs in divergences:
        diverged[t, envs] = True
    rollout.dones[:-1] |= diverged[1:]
    return replace(rollout, diverged=diverged, num_diverged=sum(len(envs) for _, envs in divergences))


def _check_shape(what: str, tensor: Tensor, shape: list[int]) -> None:
    """[n, 1] against [n] would broadcast to [n, n] in a loss, and train on nonsense without an error."""
    if list(tensor.shape) != shape:
        raise UsageError(f"The agent must give {what} of shape {shape}, got {list(tensor.shape)}.")


def check_rollout_fits(run: Run, num_envs: int, num_steps: int, num_minibatches: int) -> None:
    """Refuse sizes that cannot fit in memory or be cut into minibatches, before the training envs are built."""
    agent, spec, own_envs = run.agent, run.agent.spec, num_envs // ranks.count()
    if agent.memory_size and num_minibatches > own_envs:
        raise UsageError(
            f"An agent with memory learns from whole envs, so --num_minibatches ({num_minibatches}) must be at most "
            f"the {own_envs} envs."
        )
    if num_minibatches > own_envs * num_steps > 0:
        raise UsageError(f"--num_minibatches is {num_minibatches}, but a rank has {own_envs * num_steps:,} samples.")
    image = math.prod(spec.image_shape or (0,))
    sample = image + 4 * (spec.state_size + spec.privileged_size + 2 * spec.action_size + 12)
    # The env holds up to four batches of observations. A minibatch's images are also held as floats, with activations.
    needed = sample * own_envs * (num_steps + 4) + own_envs * num_steps // num_minibatches * (16 * image + 20_000)
    for module in agent.modules():
        if isinstance(module, Keypoints) and spec.image_shape is not None:
            needed += own_envs * module.scratch_bytes(spec.image_shape)
    check_fits({f"a rollout of {num_envs * num_steps:,} samples": needed}, run.device, run.config.memory_advice)
