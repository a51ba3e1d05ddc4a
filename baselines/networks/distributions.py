"""What a policy draws its actions from."""

import math

import torch
from torch import Tensor, nn

_LOGIT_GAIN = 4.0
_GRIPPER_ENTROPY_WEIGHT = 5.0
"""Opening is nearly always a mistake until the rest of a task is learned. With less, it is never tried again."""


class Gaussian:
    """The distribution of n actions. Your own needs the same four methods.

    `mean` is [n, action_size], and `logstd` has that shape or [1, action_size].
    """

    def __init__(self, mean: Tensor, logstd: Tensor) -> None:
        self.mean = mean
        self.logstd = logstd

    def sample(self, noise: Tensor) -> Tensor:
        """Actions, from standard normal noise of their shape. The run draws that, so that it resumes exactly."""
        return self.mean + noise * self.logstd.exp()

    def log_probability(self, actions: Tensor) -> Tensor:
        """[n]"""
        return self._log_probabilities(actions).sum(dim=1)

    def entropy(self) -> Tensor:
        """A scalar: the mean over n."""
        entropies = self._entropies()
        return entropies.sum() if len(entropies) == 1 else entropies.sum() / len(entropies)

    def mode(self) -> Tensor:
        """The actions that evaluation takes."""
        return self.mean

    def _log_probabilities(self, actions: Tensor) -> Tensor:
        standardised = (actions - self.mean) * torch.exp(-self.logstd)
        return -0.5 * standardised.square() - self.logstd - 0.5 * math.log(2 * math.pi)

    def _entropies(self) -> Tensor:
        return self.logstd + 0.5 * math.log(2 * math.pi * math.e)


class TwoWayGrippers(Gaussian):
    """Gaussian, but where `is_gripper` [action_size] is True: there an action is 1 or -1, and `mean` sets the odds.

    A Gaussian has one spread for all states. This can be sure while it carries a cube, and still try letting go.
    """

    def __init__(self, mean: Tensor, logstd: Tensor, is_gripper: Tensor) -> None:
        super().__init__(mean, logstd)
        self._is_gripper = is_gripper
        self._logits = _LOGIT_GAIN * mean

    def sample(self, noise: Tensor) -> Tensor:
        opens = torch.special.ndtr(noise) < self._logits.sigmoid()
        return torch.where(self._is_gripper, 2.0 * opens - 1, super().sample(noise))

    def mode(self) -> Tensor:
        """A gripper's action has the gradient of its mean, so that it can imitate."""
        likelier = 2.0 * (self.mean > 0) - 1
        return torch.where(self._is_gripper, likelier + (self.mean - self.mean.detach()), self.mean)

    def _log_probabilities(self, actions: Tensor) -> Tensor:
        of_grippers = nn.functional.logsigmoid(actions * self._logits)
        return torch.where(self._is_gripper, of_grippers, super()._log_probabilities(actions))

    def _entropies(self) -> Tensor:
        of_grippers = nn.functional.softplus(self._logits) - self._logits * self._logits.sigmoid()
        return torch.where(self._is_gripper, _GRIPPER_ENTROPY_WEIGHT * of_grippers, super()._entropies())
