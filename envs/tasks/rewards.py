"""What rewards are written with."""

import torch
from torch import Tensor

from manibench.envs.tasks.task import Terms


def nearness(distance: Tensor, sharpness: float = 5.0) -> Tensor:
    """ManiSkill's usual shaping: 1 at no distance, and towards 0 far away."""
    return 1 - torch.tanh(sharpness * distance)


def distance(first: Tensor, second: Tensor) -> Tensor:
    """[num_envs], between points [num_envs, n]."""
    return (first - second).norm(dim=1)


def replace_where(terms: Terms, reached: Tensor, **later: Tensor | float) -> Terms:
    """A reward in stages: where `reached`, the `later` terms take the place of all the earlier ones."""
    earlier = {name: torch.where(reached, 0.0, term) for name, term in terms.items()}
    return earlier | {name: torch.where(reached, term, 0.0).float() for name, term in later.items()}


def replace_on_success(terms: Terms, success: Tensor, reward: float) -> Terms:
    """Terms that add up to exactly `reward` wherever the task is solved."""
    return replace_where(terms, success, success=reward)
