"""Adam, and Muon (Jordan and others, 2024) for the hidden layers.

torch's own classes import its compiler, which takes longer than a tenth of a short run, and its Muon computes in
bfloat16, which most CPUs emulate. This calls torch's fused Adam directly.
"""

from collections.abc import Iterable

import torch
from torch import Tensor, nn

_BETAS, _EPSILON = (0.9, 0.999), 1e-5
_MUON_MOMENTUM = 0.9
_MUON_RATE = 4.0
"""Times the learning rate. Muon's step has singular values near 1, where Adam's has entries near 1."""
_NEWTON_SCHULZ, _NEWTON_SCHULZ_STEPS = (3.4445, -4.775, 2.0315), 4
_FEWEST_OUTPUTS, _MOST_INPUTS = 64, 1024
"""Of a layer that counts as hidden. With more inputs, it reads an image's features."""


class Optimizer:
    def __init__(self, module: nn.Module, learning_rate: float, muon: bool) -> None:
        self.learning_rate = learning_rate
        layers = (layer for layer in module.modules() if muon and isinstance(layer, nn.Linear))
        hidden = {x.weight for x in layers if x.out_features >= _FEWEST_OUTPUTS and x.in_features <= _MOST_INPUTS}
        self.state: dict[str, dict[str, Tensor]] = {}
        """For each parameter's name, live tensors."""
        for name, parameter in module.named_parameters():
            self.state[name] = {"momentum": torch.zeros_like(parameter)}
            if parameter not in hidden:
                self.state[name] |= {"variance": torch.zeros_like(parameter), "step": parameter.new_zeros(()).float()}
        self._states = {parameter: self.state[name] for name, parameter in module.named_parameters()}

    @torch.no_grad()
    def step(self, skip: Tensor, parameters: Iterable[nn.Parameter] | None = None) -> None:
        """Move these parameters, by default all. Nothing changes if the scalar `skip` is 1. It stays on the device."""
        chosen = self._states if parameters is None else parameters
        rows = [(p, p.grad, self._states[p]) for p in chosen if p.grad is not None]
        if adam := [(p, grad, s["momentum"], s["variance"], s["step"]) for p, grad, s in rows if "step" in s]:
            weights, gradients, momenta, variances, steps = map(list, zip(*adam, strict=True))
            torch._foreach_add_(steps, [1 - skip] * len(adam))
            torch._fused_adam_(
                weights, gradients, momenta, variances, [], steps, lr=self.learning_rate, beta1=_BETAS[0],
                beta2=_BETAS[1], weight_decay=0.0, eps=_EPSILON, amsgrad=False, maximize=False, found_inf=skip,
            )  # fmt: skip
        taken = 1 - skip
        for parameter, gradient, state in rows:
            if "step" not in state:
                state["momentum"].lerp_(gradient, (1 - _MUON_MOMENTUM) * taken)
                # A dead unit's momentum would decay into denormal numbers, which are many times slower.
                state["momentum"].copy_(nn.functional.hardshrink(state["momentum"], 1e-12))
                update = orthogonalised(gradient.lerp(state["momentum"], _MUON_MOMENTUM))
                rate = _MUON_RATE * self.learning_rate * max(1.0, len(parameter) / parameter.shape[1]) ** 0.5
                parameter.addcmul_(update, taken, value=-rate)


def orthogonalised(matrix: Tensor) -> Tensor:
    """The same singular vectors, with all but the smallest singular values brought near 1."""
    if len(matrix) > matrix.shape[1]:
        return orthogonalised(matrix.T).T
    (a, b, c), x = _NEWTON_SCHULZ, matrix / (matrix.norm() + 1e-7)
    for _ in range(_NEWTON_SCHULZ_STEPS):
        gram = x @ x.T
        x = torch.addmm(x, torch.addmm(gram, gram, gram, beta=b, alpha=c), x, beta=a)
    return x
