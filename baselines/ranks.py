"""Training on several processes under `torchrun`. With one process, every function here does nothing."""

import contextlib
import os
from collections.abc import Iterable, Iterator
from typing import TypeVar

import torch
import torch.distributed as dist
from torch import Tensor, nn

T = TypeVar("T")


def count() -> int:
    return int(os.environ.get("WORLD_SIZE", 1)) if "LOCAL_RANK" in os.environ else 1


def index() -> int:
    return int(os.environ["RANK"]) if count() > 1 else 0


def index_on_machine() -> int:
    return int(os.environ["LOCAL_RANK"]) if count() > 1 else 0


def count_on_machine() -> int:
    return int(os.environ.get("LOCAL_WORLD_SIZE", 1)) if count() > 1 else 1


@contextlib.contextmanager
def joined(device: torch.device) -> Iterator[None]:
    """Connect the ranks, unless the caller has."""
    if count() == 1 or dist.is_initialized():
        yield
        return
    dist.init_process_group("nccl" if device.type == "cuda" else "gloo")
    try:
        yield
    finally:
        dist.destroy_process_group()


def average(tensor: Tensor) -> Tensor:
    """The mean over the ranks."""
    if count() == 1:
        return tensor
    total = tensor.detach().clone()
    dist.all_reduce(total)
    return total / count()


def variance_and_mean(values: Tensor) -> tuple[Tensor, Tensor]:
    """Over the rows of all ranks, which have equally many, without Bessel's correction."""
    variance, mean = torch.var_mean(values, dim=0, correction=0)
    if count() == 1:
        return variance, mean
    overall = average(mean)
    return average(variance + (mean - overall).square()), overall


def average_gradients(parameters: Iterable[Tensor]) -> None:
    if count() > 1:
        gradients = [parameter.grad for parameter in parameters if parameter.grad is not None]
        means = average(torch.cat([gradient.flatten() for gradient in gradients]))
        for gradient, mean in zip(gradients, means.split([g.numel() for g in gradients]), strict=True):
            gradient.copy_(mean.view(gradient.shape))


def copy_from_first(module: nn.Module) -> None:
    if count() > 1:
        for tensor in module.state_dict().values():
            dist.broadcast(tensor, 0)


def gather(value: T) -> list[T]:
    """Every rank's value, on every rank."""
    values = [value] * count()
    if count() > 1:
        dist.all_gather_object(values, value)
    return values
