"""Lets the protocol play policies as people write them."""

import collections
import contextlib
import functools
import inspect
from collections.abc import Iterator
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn

from manibench.baselines.evaluation.episodes import Act
from manibench.baselines.evaluation.lerobot_policy import LeRobotPolicy
from manibench.baselines.policies.policy import Policy
from manibench.envs import BatchedEnv, UsageError
from manibench.envs.tasks.registry import instruction_of
from manibench.envs.utils.tensors import leaves, tree_map


def policy_name(policy: Act) -> str:
    """Its checkpoint, or else the name of its function or class."""
    if isinstance(policy, Policy) and policy.source is not None:
        return policy.source
    if isinstance(policy, LeRobotPolicy):
        return str(policy.folder)
    return getattr(policy, "__qualname__", type(policy).__name__)


@contextlib.contextmanager
def in_eval_mode(policy: Act) -> Iterator[None]:
    """Put the networks that the policy is, holds or names in eval mode, and then each layer back in its own."""
    networks = [each for each in _parts(policy) if isinstance(each, nn.Module)]
    modes = {layer: layer.training for network in networks for layer in network.modules()}
    try:
        for network in networks:
            _set_mode(network, training=False)
        yield
    finally:
        for network in networks:
            _set_mode(network, modes[network])
        for layer, mode in modes.items():
            layer.training = mode


def _set_mode(network: nn.Module, training: bool) -> None:
    with contextlib.suppress(NotImplementedError):  # One from torch.export has the mode that it was exported in.
        network.train(training)


def _parts(policy: Any) -> list[Any]:
    policy = inspect.unwrap(policy)
    if isinstance(policy, functools.partial):
        return [*_parts(policy.func), *policy.args, *policy.keywords.values()]
    if inspect.isfunction(policy):
        named = inspect.getclosurevars(policy)
        return [*named.nonlocals.values(), *named.globals.values()]
    owner = getattr(policy, "__self__", policy)
    return [owner, *getattr(owner, "__dict__", {}).values()]


def _takes_instruction(policy: Act) -> bool:
    """Whether it has a parameter of that name, without a text of its own."""
    try:
        parameters = inspect.signature(policy.forward if isinstance(policy, nn.Module) else policy).parameters
    except ValueError:  # Compiled code may have no signature.
        return False
    return "instruction" in parameters and parameters["instruction"].default in (inspect.Parameter.empty, None, "")


class OneActionAtATime:
    """A user's policy, for envs whose episodes all start together. It gives tensors [num_envs, action size].

    Of a chunk of actions [num_envs, steps, action size] it plays `chunk_steps`, by default all, before it asks again.
    """

    def __init__(self, policy: Act, name: str, env: BatchedEnv, chunk_steps: int | None) -> None:
        self._policy, self._name, self._device, self._chunk_steps = policy, name, env.device, chunk_steps
        self._language = {}
        if _takes_instruction(policy):
            advice = f"The policy {name} takes one, so set `instruction` in the task's class."
            self._language["instruction"] = instruction_of(env.env_kwargs["env_id"], advice)
        self._planned: collections.deque[Any] = collections.deque()

    def reset(self, env_idx: Tensor) -> None:
        self._planned.clear()
        owner = self._policy if hasattr(self._policy, "reset") else getattr(self._policy, "__self__", None)
        if (reset := getattr(owner, "reset", None)) is None:
            return
        parameters = inspect.signature(reset).parameters.values()
        if any(each.kind not in (each.KEYWORD_ONLY, each.VAR_KEYWORD) for each in parameters):
            reset(env_idx)
        else:
            reset()

    def __call__(self, observation: Any) -> Any:
        if not self._planned:
            self._planned.extend(self._steps(tree_map(self._as_tensor, self._policy(observation, **self._language))))
        return self._planned.popleft()

    def _steps(self, actions: Any) -> list[Any]:
        is_chunk = all(leaf.ndim == 3 for leaf in leaves(actions))
        if not is_chunk and self._chunk_steps is None:
            return [actions]
        length = min((leaf.shape[1] for leaf in leaves(actions)), default=0) if is_chunk else 0
        if length < (fewest := self._chunk_steps or 1):
            raise UsageError(
                f"The policy {self._name} must return chunks [num_envs, {fewest} steps or more, action size], got "
                f"{[list(leaf.shape) for leaf in leaves(actions)]}."
            )
        return [tree_map(lambda leaf, i=i: leaf[:, i], actions) for i in range(self._chunk_steps or length)]

    def _as_tensor(self, actions: Any) -> Tensor:
        if isinstance(actions, Tensor):
            return actions.to(self._device)
        with contextlib.suppress(TypeError, ValueError):
            if actions is not None:
                return torch.from_numpy(np.array(actions, np.float32)).to(self._device)
        what = "None" if actions is None else f"a {type(actions).__name__}"
        raise UsageError(f"The policy {self._name} returned {what} in place of a batch of actions.")
