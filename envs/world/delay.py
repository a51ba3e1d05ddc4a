"""Holds actions back, by a number of steps that each env has drawn for its episode."""

import torch
from torch import Tensor


def empty_queue(delays: Tensor, longest: int, action_size: int) -> Tensor:
    """[num_envs, longest * (1 + action_size)]: the latest actions, newest first, each after a 1 if it is real."""
    return delays.new_zeros(len(delays), longest * (1 + action_size))


def delayed(queue: Tensor, delays: Tensor, action: Tensor | None, action_size: int) -> tuple[Tensor, Tensor]:
    """Add `action` to the `queue`, and take the one from `delays` [num_envs, 1] steps ago.

    Also returns bool [num_envs, 1]: whether there was one. There is none as an episode starts.
    """
    if action is None:
        newest = queue.new_zeros(len(queue), 1 + action_size)
    else:
        newest = torch.nn.functional.pad(action, (1, 0), value=1)
    entries = torch.cat([newest, queue], dim=1)
    queue.copy_(entries[:, : queue.shape[1]])
    entries = entries.unflatten(1, (-1, 1 + action_size))
    due = entries.take_along_dim(delays.long().clamp(0, entries.shape[1] - 1)[:, :, None], dim=1)[:, 0]
    return due[:, 1:], due[:, :1] > 0
