"""PPO's mathematics: advantages, the Gaussian policy and the losses."""

import math

import torch
from torch import Tensor


def advantages(
    rewards: Tensor,
    values: Tensor,
    next_values: Tensor,
    dones: Tensor,
    gamma: float,
    gae_lambda: float,
    finite_horizon: bool = False,
) -> Tensor:
    """Generalised advantage estimates. Every tensor is [steps, envs].

    `next_values[t]` is the value of the state that step t really led to, before any reset, and `dones[t]` says that
    the episode ended there. As in ManiSkill, that value is used after a success as well as after a time-out.

    GAE averages the n-step estimates with weights lambda^(n-1). Where the episode or the rollout ends, the usual form
    gives all the remaining weight to the longest estimate, and the finite-horizon form divides by the weight used.
    """
    errors = rewards + gamma * next_values - values
    result = torch.empty_like(errors)
    total, weight = torch.zeros_like(errors[0]), torch.zeros_like(errors[0])
    for t in reversed(range(len(errors))):
        carried = gae_lambda * ~dones[t]
        weight = 1 + carried * weight if finite_horizon else torch.ones_like(weight)
        total = weight * errors[t] + gamma * carried * total
        result[t] = total / weight
    return result


def log_probability(actions: Tensor, mean: Tensor, logstd: Tensor) -> Tensor:
    """Of actions [n, size] under a diagonal Gaussian: [n]."""
    standardised = (actions - mean) * torch.exp(-logstd)
    return (-0.5 * standardised.square() - logstd - 0.5 * math.log(2 * math.pi)).sum(dim=1)


def entropy(logstd: Tensor) -> Tensor:
    return (logstd + 0.5 * math.log(2 * math.pi * math.e)).sum()


def policy_loss(ratio: Tensor, advantage: Tensor, clip_coef: float) -> Tensor:
    """The clipped surrogate, from two tensors [n]."""
    _check_vectors(ratio=ratio, advantage=advantage)
    return -torch.minimum(advantage * ratio, advantage * ratio.clamp(1 - clip_coef, 1 + clip_coef)).mean()


def value_loss(value: Tensor, old_value: Tensor, target: Tensor, clip_coef: float | None = None) -> Tensor:
    """Half the mean squared error, from three tensors [n]. With `clip_coef`, the worse of clipped and unclipped."""
    _check_vectors(value=value, old_value=old_value, target=target)
    error = (value - target).square()
    if clip_coef is not None:
        clipped = old_value + (value - old_value).clamp(-clip_coef, clip_coef)
        error = torch.maximum(error, (clipped - target).square())
    return 0.5 * error.mean()


def _check_vectors(**tensors: Tensor) -> None:
    """[n, 1] against [n] would broadcast to [n, n] and train on nonsense without an error."""
    shapes = {name: list(tensor.shape) for name, tensor in tensors.items()}
    first, *others = shapes.values()
    if len(first) != 1 or any(shape != first for shape in others):
        raise ValueError(f"Expected tensors of one shape [n], got {shapes}.")
