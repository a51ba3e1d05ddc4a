"""Helpers for nested dicts of batched tensors."""

from collections.abc import Callable, Iterator, Mapping
from typing import Any

import numpy as np
import torch
from gymnasium import spaces
from torch import Tensor


def tree_map(function: Callable[..., Any], tree: Any, *others: Any) -> Any:
    """Apply `function` to the matching leaves of nested dicts."""
    if isinstance(tree, Mapping):
        return {key: tree_map(function, value, *(other[key] for other in others)) for key, value in tree.items()}
    return function(tree, *others)


def leaves(tree: Any) -> Iterator[Any]:
    if isinstance(tree, Mapping):
        for value in tree.values():
            yield from leaves(value)
    else:
        yield tree


def flatten(tree: Any) -> Tensor:
    """All the leaves ([num_envs] or [num_envs, ...]) side by side, in the dict's order: float32 [num_envs, n]."""
    return torch.cat([leaf.reshape(len(leaf), -1).float() for leaf in leaves(tree)], dim=1)


def space_of(observation: Any) -> spaces.Space:
    """The space of one env's part of a batched observation."""
    if isinstance(observation, Mapping):
        return spaces.Dict([(key, space_of(value)) for key, value in observation.items()])
    dtype = torch.empty(0, dtype=observation.dtype, device="cpu").numpy().dtype
    if dtype.kind == "f":
        low, high = -np.inf, np.inf
    else:
        low, high = (0, 1) if dtype.kind == "b" else (np.iinfo(dtype).min, np.iinfo(dtype).max)
    return spaces.Box(low, high, tuple(observation.shape[1:]), dtype.type)


def owned(tree: Any) -> Any:
    """Contiguous copies, which no later step overwrites."""
    return tree_map(lambda view: view.clone(memory_format=torch.contiguous_format), tree)


def merged(base: Mapping[str, Any], changes: Mapping[str, Any]) -> dict[str, Any]:
    """Nested dicts, in which `changes` wins entry by entry."""
    nested = (key for key in changes if isinstance(changes[key], Mapping) and isinstance(base.get(key), Mapping))
    return {**base, **changes} | {key: merged(base[key], changes[key]) for key in nested}
