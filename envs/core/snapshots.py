"""Checks that a snapshot is of the env that it is to be restored in."""

from collections.abc import Mapping
from typing import Any

import torch

from manibench.envs.utils.errors import UsageError, check_mapping
from manibench.envs.utils.tensors import tree_map


def label(env_id: str, control_mode: str) -> torch.Tensor:
    """Text as uint8, so that a snapshot holds only tensors. Two tasks may have states of the same shapes."""
    return torch.frombuffer(bytearray(f"{env_id} under {control_mode}".encode()), dtype=torch.uint8)


def check_snapshot(given: Any, own: Mapping[str, Any]) -> None:
    """`own` is the env's present snapshot. One from a release that wrote no `label` is judged by its shapes."""
    given = {"label": own["label"]} | check_mapping("A snapshot", given)
    if given.keys() != own.keys():
        raise UsageError(f"A snapshot from `snapshot()` has the keys {list(own)}, got {list(given)}.")
    if (described := _describe(given)) != _describe(own):
        raise UsageError(f"The snapshot is of {described}, and this is {_describe(own)}.")
    if _shapes(given) != _shapes(own):
        raise UsageError("The snapshot's env was made with other arguments, such as its robot or its randomization.")


def _describe(snapshot: Mapping[str, Any]) -> str:
    return f"{bytes(snapshot['label'].tolist()).decode()} with num_envs={len(snapshot['counters']['seeds'])}"


def _shapes(snapshot: Mapping[str, Any]) -> Any:
    return tree_map(lambda leaf: getattr(leaf, "shape", None), snapshot)
