"""Checks a state dict that a user hands in."""

from collections.abc import Mapping
from typing import Any

import torch
from torch import Tensor

from manibench.envs.utils.errors import UsageError, check_choice


def merged_state(current: Any, given: Any, env_idx: Tensor, name: str = "state") -> Any:
    """`current`, with the rows `env_idx` taken from `given`: one row for each of them, or one for all.

    Entries that `given` leaves out keep their values.
    """
    if isinstance(current, Mapping):
        if not isinstance(given, Mapping):
            raise UsageError(f"{name} must be a dict with the keys {list(current)}, got a {type(given).__name__}.")
        for key in given:
            check_choice(f"key of {name}", key, current)
        return {k: merged_state(v, given[k], env_idx, f"{name}/{k}") if k in given else v for k, v in current.items()}
    one_row = current.shape[1:]
    try:
        rows = torch.as_tensor(given, dtype=current.dtype, device=current.device)
    except (TypeError, ValueError, RuntimeError, OverflowError) as error:
        raise UsageError(f"{name} must be an array of shape {[len(env_idx), *one_row]}: {error}.") from error
    if rows.shape not in (one_row, (1, *one_row), (len(env_idx), *one_row)):
        raise UsageError(f"{name} must have shape {[len(env_idx), *one_row]}, got {list(rows.shape)}.")
    has_pose = name.startswith(("state/actors/", "state/articulations/"))
    if not rows.isfinite().all() or (has_pose and not rows[..., 3:7].any(dim=-1).all()):
        raise UsageError(f"{name} holds NaN, infinity or an all-zero quaternion.")
    return current.index_put((env_idx,), rows)
