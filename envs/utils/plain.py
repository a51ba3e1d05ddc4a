"""Arguments as plain data."""

import dataclasses
import os
from collections.abc import Mapping
from typing import Any

import numpy as np
import torch


def plain(value: Any) -> Any:
    """A copy made of dicts, lists and scalars, which a checkpoint or a JSON file can hold."""
    if hasattr(value, "p") and hasattr(value, "q"):
        return np.concatenate([np.ravel(plain(value.p)), np.ravel(plain(value.q))]).tolist()
    if dataclasses.is_dataclass(value):
        value = {each.name: getattr(value, each.name) for each in dataclasses.fields(value)}
    if isinstance(value, Mapping):
        return {key: plain(item) for key, item in value.items()}
    if isinstance(value, os.PathLike):
        return os.fspath(value)
    if isinstance(value, list | tuple):
        return [plain(item) for item in value]
    return value.tolist() if isinstance(value, np.ndarray | np.generic | torch.Tensor) else value
