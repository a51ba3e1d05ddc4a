"""Carries what users' wrappers have learned, such as running statistics, from the training envs to any others."""

import copy
from collections.abc import Mapping
from typing import Any

import gymnasium
import numpy as np
from torch import Tensor

from manibench.wrappers.base import wrappers_of

WrapperStates = dict[int, dict[str, Any]]
"""For each such wrapper, innermost first: its `state`, and the `num_envs` that it had."""


def read_wrapper_states(env: gymnasium.Env) -> WrapperStates:
    num_envs = env.get_wrapper_attr("num_envs")
    return {
        index: {"state": copy.deepcopy(wrapper.state_dict()), "num_envs": num_envs}
        for index, wrapper in enumerate(_with_state(env))
    }


def load_wrapper_states(env: gymnasium.Env, states: WrapperStates) -> None:
    """A tensor with a row for each env belongs to the episodes under way, so an env of another size keeps its own."""
    if not states:
        return
    env.reset()  # A wrapper may not make its tensors until then.
    task: Any = env.unwrapped
    for wrapper, stored in zip(_with_state(env)[-len(states) :], states.values(), strict=False):
        sizes = stored["num_envs"], task.num_envs
        wrapper.load_state_dict(_shared(stored["state"], wrapper.state_dict(), sizes, task.device))


def users_wrappers(env: gymnasium.Env) -> list[Any]:
    """Innermost first."""
    return [wrapper for wrapper in wrappers_of(env) if not type(wrapper).__module__.startswith("manibench.")][::-1]


def wrappers_with_unsaved_state(env: gymnasium.Env) -> list[str]:
    """The names of users' wrappers that have no `state_dict`, but hold tensors or arrays."""
    return [
        type(wrapper).__name__
        for wrapper in users_wrappers(env)
        if not hasattr(wrapper, "state_dict")
        and any(isinstance(v, Tensor | np.ndarray) for v in vars(wrapper).values())
    ]


def _with_state(env: gymnasium.Env) -> list[Any]:
    return [wrapper for wrapper in users_wrappers(env) if hasattr(wrapper, "state_dict")]


def _shared(stored: Any, own: Any, sizes: tuple[int, int], device: Any) -> Any:
    """`stored`, but for the parts whose shapes differ from their `own` as the two numbers of envs do."""
    if isinstance(stored, Mapping):
        own = own if isinstance(own, Mapping) else {}
        return {key: _shared(value, own.get(key), sizes, device) for key, value in stored.items()}
    if isinstance(stored, list | tuple):
        own = own if isinstance(own, list | tuple) else []
        if sizes[0] != sizes[1] and (len(stored), len(own)) == sizes:
            return own
        twins = [own[min(index, len(own) - 1)] if own else None for index in range(len(stored))]
        return type(stored)(_shared(value, twin, sizes, device) for value, twin in zip(stored, twins, strict=True))
    if not isinstance(stored, Tensor):
        return stored
    if not isinstance(own, Tensor):
        return stored.to(device, copy=True)
    is_per_env = sizes[0] != sizes[1] and sizes in zip(stored.shape, own.shape, strict=False)
    return own if is_per_env else stored.to(own.device, copy=True)
