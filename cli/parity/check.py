"""One row of the table, and the arithmetic that the comparisons share. docs/parity.md explains each comparison."""

import math
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import torch

from manibench.envs.utils.tensors import flatten


@dataclass(frozen=True)
class Check:
    name: str
    measured: float
    at_most: float | None = None
    at_least: float | None = None

    @property
    def passed(self) -> bool:
        """NaN, from a check that found nothing to measure, fails."""
        low, high = self.at_least, self.at_most
        return (-math.inf if low is None else low) <= self.measured <= (math.inf if high is None else high)

    def row(self) -> dict[str, Any]:
        limits = [
            f"{sign} {limit:g}" for sign, limit in (("≥", self.at_least), ("≤", self.at_most)) if limit is not None
        ]
        verdict = ("pass" if limits else "not a check") if self.passed else "FAIL"
        return {"check": self.name, "measured": self.measured, "limit": ", ".join(limits), "result": verdict}


def largest(values: Sequence[float]) -> float:
    """NaN if there are none, or if one of them is."""
    return torch.tensor(values).max().item() if values else math.nan


def largest_difference(first: Any, second: Any) -> float:
    a, b = flatten(first), flatten(second)
    return (a - b).abs().max().item() if a.shape == b.shape else math.inf
