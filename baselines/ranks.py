"""Training on several processes under `torchrun`. With one process, every function here does nothing."""

import contextlib
import functools
import itertools
import os
import statistics
from collections.abc import Iterator, Mapping
from typing import TypeVar

import torch
import torch.distributed as dist
from torch import Tensor, nn

T = TypeVar("T")
_votes = itertools.count()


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
    return pool_moments(*torch.var_mean(values, dim=0, correction=0))


def pool_moments(variance: Tensor, mean: Tensor) -> tuple[Tensor, Tensor]:
    """From those of each rank's equal share to those of the whole, in one all-reduce."""
    if count() == 1:
        return variance, mean
    # In float64, the difference of the two squares keeps all of float32's digits.
    squares, overall = average(torch.stack([variance.double() + mean.double().square(), mean.double()]))
    return (squares - overall.square()).clamp(min=0).to(variance.dtype), overall.to(mean.dtype)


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


def broadcast(value: T) -> T:
    """The first rank's value, on every rank."""
    return gather(value)[0]


def to_numbers(scalars: Mapping[str, Tensor | float]) -> dict[str, float]:
    """Fetch this rank's tensors, with one transfer from each device."""
    numbers = {name: float(scalar) for name, scalar in scalars.items() if not isinstance(scalar, Tensor)}
    tensors = {name: scalar for name, scalar in scalars.items() if isinstance(scalar, Tensor)}
    for device in {tensor.device for tensor in tensors.values()}:
        there = {name: tensor.reshape(()) for name, tensor in tensors.items() if tensor.device == device}
        numbers |= zip(there, map(float, torch.stack(list(there.values())).tolist()), strict=True)
    return numbers


def mean_numbers(scalars: Mapping[str, Tensor | float]) -> dict[str, float]:
    """Each one's mean over the ranks that have it."""
    gathered = gather(to_numbers(scalars))
    return {name: statistics.fmean(each[name] for each in gathered if name in each) for name in scalars}


def all_agree(verdict: bool) -> bool:
    """Whether every rank gives True. It goes through torchrun's store, so it works before the ranks are `joined`."""
    if count() == 1:
        return verdict
    prefix = f"manibench/{os.environ.get('TORCHELASTIC_RESTART_COUNT', 0)}/{next(_votes)}"
    _store().set(f"{prefix}/{index()}", str(verdict))
    verdicts = {_store().get(f"{prefix}/{rank}") for rank in range(count())}
    return verdicts == {b"True"}


@functools.cache
def _store() -> dist.Store:
    store, _, _ = next(dist.rendezvous("env://"))
    return store
