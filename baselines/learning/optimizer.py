"""Adam, and Muon (Jordan and others, 2024) for the hidden layers.

torch's own classes import its compiler, which takes longer than a tenth of a short run, and its Muon computes in
bfloat16, which most CPUs emulate. This calls torch's functional Adam.
"""

from collections.abc import Iterable

import torch
from torch import Tensor, nn
from torch.optim.adam import adam

from manibench.baselines import ranks
from manibench.baselines.networks.agent import Agent
from manibench.envs.utils.tensors import tree_map

_BETAS, _EPSILON = (0.9, 0.999), 1e-5
_MUON_MOMENTUM = 0.9
_MUON_RATE = 4.0
"""Times the learning rate. Muon's step has singular values near 1, where Adam's has entries near 1."""
_NEWTON_SCHULZ, _NEWTON_SCHULZ_STEPS = (3.4445, -4.775, 2.0315), 4
_FEWEST_OUTPUTS, _MOST_INPUTS = 64, 1024

State = dict[str, dict[str, Tensor]]


def muon_layers(module: nn.Module) -> list[nn.Linear]:
    """Those that an agent names, or else a guess, which is printed.

    Few outputs suggest a last layer, and many inputs an image's features.
    """
    if isinstance(module, Agent) and (named := module.hidden_layers()) is not None:
        return named
    guessed = {
        name: layer
        for name, layer in module.named_modules()
        if isinstance(layer, nn.Linear) and layer.out_features >= _FEWEST_OUTPUTS and layer.in_features <= _MOST_INPUTS
    }
    if ranks.index() == 0:
        names = ", ".join(guessed) or "no layer"
        print(f"Muon trains {names}, by a guess from the sizes. Define the agent's hidden_layers to choose.")
    return list(guessed.values())


class Optimizer:
    """Muon trains the weights of `muon_layers`, and Adam all the module's other parameters."""

    def __init__(
        self, module: nn.Module, learning_rate: float, muon_layers: Iterable[nn.Linear] = (), for_graphs: bool = False
    ) -> None:
        """`for_graphs` keeps the learning rate in a tensor, as a graph would go on using the first float."""
        self._parameters = dict(module.named_parameters())
        device = next(module.parameters()).device
        self._rate_on_device = torch.zeros((), dtype=torch.float32, device=device) if for_graphs else None
        self.learning_rate = learning_rate
        self.state: State = {}
        """For each parameter's name, live tensors."""
        self._states: dict[nn.Parameter, dict[str, Tensor]] = {}
        on_muon = {layer.weight for layer in muon_layers}
        for name, parameter in self._parameters.items():
            self._start(name, with_adam=parameter not in on_muon)

    @property
    def learning_rate(self) -> float:
        return self._rate

    @learning_rate.setter
    def learning_rate(self, rate: float) -> None:
        self._rate = rate
        if self._rate_on_device is not None:
            self._rate_on_device.fill_(rate)

    def restore(self, state: State) -> None:
        """Each parameter goes on under the rule that it had, whatever this release would choose for it."""
        for name in self._parameters:
            self._start(name, with_adam="step" in state[name])
        tree_map(Tensor.copy_, self.state, state)

    def _start(self, name: str, with_adam: bool) -> None:
        parameter = self._parameters[name]
        state = {"momentum": torch.zeros_like(parameter)}
        if with_adam:
            state |= {"variance": torch.zeros_like(parameter), "step": parameter.new_zeros(()).float()}
        self.state[name] = self._states[parameter] = state

    @torch.no_grad()
    def step(self, skip: Tensor, parameters: Iterable[nn.Parameter] | None = None) -> None:
        """Move these parameters, by default all. Nothing changes if the scalar `skip` is 1. It stays on the device."""
        chosen = self._states if parameters is None else parameters
        rows = [(p, p.grad, self._states[p]) for p in chosen if p.grad is not None]
        adam_rate = self._rate if self._rate_on_device is None else self._rate_on_device
        if on_adam := [(p, grad, s["momentum"], s["variance"], s["step"]) for p, grad, s in rows if "step" in s]:
            weights, gradients, momenta, variances, steps = map(list, zip(*on_adam, strict=True))
            adam(
                weights, gradients, momenta, variances, [], steps, fused=True, found_inf=skip, lr=adam_rate,
                beta1=_BETAS[0], beta2=_BETAS[1], weight_decay=0.0, eps=_EPSILON, amsgrad=False, maximize=False,
            )  # fmt: skip
        taken = 1 - skip
        # Muon's step is the product of a number and a tensor.
        number, tensor = (self._rate, taken) if self._rate_on_device is None else (1.0, taken * self._rate_on_device)
        for parameter, gradient, state in rows:
            if "step" not in state:
                state["momentum"].lerp_(gradient, (1 - _MUON_MOMENTUM) * taken)
                # A dead unit's momentum would decay into denormal numbers, which are many times slower.
                state["momentum"].copy_(nn.functional.hardshrink(state["momentum"], 1e-12))
                update = orthogonalised(gradient.lerp(state["momentum"], _MUON_MOMENTUM))
                rate = _MUON_RATE * number * max(1.0, len(parameter) / parameter.shape[1]) ** 0.5
                parameter.addcmul_(update, tensor, value=-rate)


def orthogonalised(matrix: Tensor) -> Tensor:
    """The same singular vectors, with all but the smallest singular values brought near 1."""
    if len(matrix) > matrix.shape[1]:
        return orthogonalised(matrix.T).T
    (a, b, c), x = _NEWTON_SCHULZ, matrix / (matrix.norm() + 1e-7)
    for _ in range(_NEWTON_SCHULZ_STEPS):
        gram = x @ x.T
        x = torch.addmm(x, torch.addmm(gram, gram, gram, beta=b, alpha=c), x, beta=a)
    return x
