"""A trained policy, ready to act."""

from typing import Any

import gymnasium
import torch
from torch import Tensor, nn

from manibench.baselines.networks.agent import Agent, with_memory
from manibench.baselines.policies.inputs import policy_inputs
from manibench.baselines.policies.method import Wrap, unwrapped
from manibench.baselines.policies.wrapper_state import WrapperStates, load_wrapper_states, users_wrappers
from manibench.envs import make
from manibench.envs.backends import backend_for_stored
from manibench.envs.utils.errors import UsageError
from manibench.envs.utils.tensors import merged, tree_map
from manibench.wrappers.base import BatchedWrapper


class Policy(nn.Module):
    """`policy(observation)` is the mean action [num_envs, action size], in bounds, on the policy's device.

    Example:
        policy = load_policy("runs/NAME/final_ckpt.pt")
        env = policy.make_env(num_envs=8)
        observation, _ = env.reset(seed=0)
        env.step(policy(observation))
    """

    action_bounds: Tensor

    def __init__(self, agent: Agent, action_bounds: Tensor, env_kwargs: dict[str, Any], wrap: Wrap = unwrapped) -> None:
        super().__init__()
        self.agent = agent
        self.env_kwargs = env_kwargs
        """`make(**policy.env_kwargs)` builds the task that the policy was trained on, without its wrappers."""
        self._wrap = wrap
        self.wrapper_states: WrapperStates = {}
        """What the wrappers' `state_dict()` gave in training."""
        self.is_from_physx = False
        """Whether it was trained in ManiSkill's own engine."""
        self.source: str | None = None
        """The checkpoint that it was loaded from."""
        self.register_buffer("action_bounds", action_bounds.to(agent.actor_logstd.device))
        self._memory: Tensor | None = None

    @property
    def sees_depth(self) -> bool:
        return "depth" in self.env_kwargs.get("obs_mode", "")

    def make_env(self, **arguments_of_make: Any) -> gymnasium.Env:
        """The task that the policy was trained on, in its wrappers. Its resets clear the policy's memory."""
        arguments_of_make["sim_backend"] = self.backend(arguments_of_make.get("sim_backend", "auto"))
        env = self.wrap(make(**merged(self.env_kwargs, arguments_of_make)))
        return _ResetsPolicy(env, self) if self.agent.memory_size else env

    def wrap(self, env: gymnasium.Env) -> gymnasium.Env:
        """Put an env in the wrappers that the policy was trained with."""
        wrapped = self._wrap(env)
        self.set_up_wrappers(wrapped)
        return wrapped

    def set_up_wrappers(self, env: gymnasium.Env) -> None:
        """Give the wrappers their state from training, and call `eval()` on those that have it."""
        load_wrapper_states(env, self.wrapper_states)
        for wrapper in users_wrappers(env):
            if hasattr(wrapper, "eval"):
                wrapper.eval()

    def backend(self, asked: str = "auto") -> str:
        """The `sim_backend` to run it on."""
        return backend_for_stored(self.env_kwargs.get("env_id", ""), asked, self.is_from_physx)

    def reset(self, env_idx: Any = None) -> None:
        """Forget the episodes of these envs, by default all. It matters only for an agent with memory."""
        if env_idx is None or self._memory is None:
            self._memory = None
            return
        index = torch.as_tensor(env_idx, device=self._memory.device)
        if index.dtype == torch.bool:
            index = index.nonzero()[:, 0]
        envs = torch.arange(len(self._memory), device=index.device)
        self._memory = self._memory.masked_fill(torch.isin(envs, index)[:, None], 0)

    def forward(self, observation: Any) -> Tensor:
        action, memory = self.act(observation, self._memory)
        if self.agent.memory_size:
            self._memory = memory
        return action

    @torch.no_grad()
    def act(self, observation: Any, memory: Tensor | None) -> tuple[Tensor, Tensor]:
        """The action and the next memory [num_envs, memory_size]. Without a memory of that size, episodes start."""
        spec, device = self.agent.spec, self.action_bounds.device
        inputs = policy_inputs(tree_map(torch.as_tensor, observation), self.sees_depth)
        wanted: dict[str, tuple[int, ...]] = {"state": (spec.state_size,)} if spec.include_state else {}
        if spec.image_shape is not None:
            wanted["rgb"] = spec.image_shape
        if any(key not in inputs or inputs[key].shape[1:] != shape for key, shape in wanted.items()):
            expected = {key: ["num_envs", *shape] for key, shape in wanted.items()}
            got = {key: list(value.shape) for key, value in inputs.items()}
            raise UsageError(f"This policy takes {expected}, got {got}. Build the env with policy.make_env().")
        moved = {key: inputs[key].to(device, torch.float32 if key == "state" else None) for key in wanted}
        count = next(iter(moved.values())).shape[0]
        if memory is None or memory.shape[0] != count:
            memory = self.action_bounds.new_zeros(count, self.agent.memory_size)
        prepared, memory = with_memory(self.agent, self.agent.prepare(moved), memory)
        return self.agent.best_action(prepared).clamp(*self.action_bounds), memory


class _ResetsPolicy(BatchedWrapper):
    def __init__(self, env: gymnasium.Env, policy: Policy) -> None:
        super().__init__(env)
        self._policy = policy

    def reset(self, seed: Any = None, options: dict[str, Any] | None = None) -> tuple[Any, dict[str, Any]]:
        result = super().reset(seed, options)
        self._policy.reset((options or {}).get("env_idx"))
        return result
