"""The checkpoint file. docs/formats.md describes it."""

import dataclasses
import io
import os
import warnings
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import torch
from torch import Tensor

from manibench.baselines.agent import Agent, AgentSpec
from manibench.envs.errors import UsageError
from manibench.envs.files import atomic_path

FORMAT, FORMAT_VERSION = "manibench-checkpoint", 1


@dataclass(frozen=True)
class Checkpoint:
    weights: dict[str, Tensor]
    """The agent's state dict, normalisers included."""
    spec: AgentSpec
    agent_class: str
    env_kwargs: dict[str, Any]
    action_bounds: Tensor
    """[2, action_size]: the lowest and the highest action."""
    step: int
    provenance: dict[str, Any]
    """The backend, and the versions of the package, the task and the preset."""


def write_checkpoint(path: Path, checkpoint: Checkpoint) -> None:
    """The file appears whole or not at all."""
    weights = {name: tensor.detach().cpu() for name, tensor in checkpoint.weights.items()}
    fields = vars(checkpoint) | {"weights": weights, "spec": dataclasses.asdict(checkpoint.spec)}
    content = io.BytesIO()
    torch.save({"format": FORMAT, "format_version": FORMAT_VERSION, **fields}, content)
    with atomic_path(path) as scratch:
        scratch.write_bytes(content.getbuffer())


def read_checkpoint(path: str | os.PathLike[str]) -> Checkpoint:
    """Load onto the CPU, whatever device wrote it. No code in the file is run."""
    if not Path(path).is_file():
        cause = "is a folder; name a .pt file in it" if Path(path).is_dir() else "does not exist"
        raise UsageError(f"The checkpoint {path} {cause}.")
    try:
        with Path(path).open("rb") as file, warnings.catch_warnings(action="ignore"):
            content = torch.load(file, map_location="cpu", weights_only=True)
    except PermissionError:
        raise
    except Exception as error:  # A damaged file can make the unpickler raise nearly anything.
        raise UsageError(f"The checkpoint {path} is truncated, damaged or not a checkpoint.") from error
    if not isinstance(content, dict) or content.get("format") != FORMAT:
        raise UsageError(f"{path} is not a manibench checkpoint.")
    if content.get("format_version") != FORMAT_VERSION:
        raise UsageError(
            f"The checkpoint {path} has format version {content.get('format_version')!r}, and this manibench reads "
            f"version {FORMAT_VERSION}. Upgrade manibench."
        )
    try:
        fields = {field.name: content[field.name] for field in dataclasses.fields(Checkpoint)}
        return Checkpoint(**fields | {"spec": AgentSpec(**fields["spec"])})
    except (KeyError, TypeError) as error:
        raise UsageError(f"The checkpoint {path} is damaged: {error!r}.") from error


def load_weights(agent: Agent, checkpoint: Checkpoint, path: str | os.PathLike[str]) -> None:
    """Raise unless the checkpoint was made by this kind of agent, for these inputs."""
    if agent.spec != checkpoint.spec:
        raise UsageError(f"The checkpoint {path} was trained for {checkpoint.spec}, but this run has {agent.spec}.")
    try:
        agent.load_state_dict(checkpoint.weights)
    except RuntimeError as error:
        raise UsageError(
            f"The checkpoint {path} holds a {checkpoint.agent_class}, whose weights do not fit this "
            f"{type(agent).__name__}. Pass the make_agent that it was trained with."
        ) from error
