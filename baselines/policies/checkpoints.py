"""The checkpoint file. docs/formats.md describes it."""

import dataclasses
import io
import os
import warnings
import zipfile
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import torch
from torch import Tensor

from manibench.baselines.networks.agent import Agent, AgentSpec
from manibench.envs.utils.errors import UsageError
from manibench.envs.utils.files import atomic_path
from manibench.envs.utils.tensors import leaves, tree_map

FORMAT, FORMAT_VERSION = "manibench-checkpoint", 3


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
    training: dict[str, Any] | None = None
    """What `--resume` needs: the `optimizer`, and each of the `ranks`' generators and envs."""

    @property
    def describes_env(self) -> bool:
        """False for ManiSkill's own checkpoints, whose sizes in `spec` are unknown."""
        return "env_id" in self.env_kwargs


def write_checkpoint(path: Path, checkpoint: Checkpoint) -> None:
    """The file appears whole or not at all."""
    fields = on_cpu(vars(checkpoint)) | {"spec": dataclasses.asdict(checkpoint.spec)}
    _save({"format": FORMAT, "format_version": FORMAT_VERSION, **fields}, path)


def on_cpu(tree: Any) -> Any:
    return tree_map(lambda leaf: leaf.detach().cpu() if isinstance(leaf, Tensor) else leaf, tree)


def numbered_checkpoints(folder: Path) -> list[Path]:
    """A run's ckpt_N.pt, oldest first."""
    numbered = (path for path in folder.glob("ckpt_*.pt") if path.stem[5:].isdecimal())
    return sorted(numbered, key=lambda path: int(path.stem[5:]))


def _save(content: dict[str, Any], path: Path) -> None:
    """Through memory, so that a full disk is an OSError and not an error inside torch's zip writer."""
    buffer = io.BytesIO()
    torch.save(content, buffer)
    with atomic_path(path) as scratch:
        scratch.write_bytes(buffer.getbuffer())


def read_checkpoint(path: str | os.PathLike[str]) -> Checkpoint:
    """Load onto the CPU, whatever device wrote it. No code in the file is run."""
    if not Path(path).is_file():
        cause = "is a folder; name a .pt file in it" if Path(path).is_dir() else "does not exist"
        raise UsageError(f"The checkpoint {path} {cause}.")
    try:
        with Path(path).open("rb") as file, warnings.catch_warnings(action="ignore"):
            if zipfile.is_zipfile(file) and zipfile.ZipFile(file).testzip():  # torch does not check the sums.
                raise ValueError("wrong checksum")
            file.seek(0)
            content = torch.load(file, map_location="cpu", weights_only=True)
    except PermissionError:
        raise
    except Exception as error:  # A damaged file can make the unpickler raise nearly anything.
        raise UsageError(f"The checkpoint {path} is truncated, damaged or not a checkpoint.") from error
    if isinstance(content, dict) and "actor_logstd" in content and all(isinstance(v, Tensor) for v in content.values()):
        return _from_maniskill(content)
    if not isinstance(content, dict) or content.get("format") != FORMAT:
        raise UsageError(f"{path} is not a manibench checkpoint.")
    if content.get("format_version") not in range(1, FORMAT_VERSION + 1):
        raise UsageError(
            f"The checkpoint {path} has format version {content.get('format_version')!r}, and this manibench reads "
            f"up to version {FORMAT_VERSION}. Upgrade manibench."
        )
    try:
        content.setdefault("training", None)  # Version 1 has none.
        fields = {field.name: content[field.name] for field in dataclasses.fields(Checkpoint)}
        fields["spec"] = AgentSpec(**fields["spec"])
        if "control_mode" in fields["env_kwargs"]:  # For several robots it may be a dict of one mode for each.
            fields["env_kwargs"]["control_mode"] = next(leaves(fields["env_kwargs"]["control_mode"]))
        return Checkpoint(**fields)
    except (KeyError, TypeError, StopIteration) as error:
        raise UsageError(f"The checkpoint {path} is damaged: {error!r}.") from error


def _from_maniskill(weights: dict[str, Tensor]) -> Checkpoint:
    """ManiSkill's PPO saves a bare state dict. Its keys tell the kind of network; the flags must supply the task."""
    visual = any(key.startswith("feature_net.") for key in weights)
    with_state = not visual or "feature_net.extractors.state.weight" in weights
    spec = AgentSpec("maniskill", action_size=0, state_size=0, include_state=with_state)
    env_kwargs = {"obs_mode": "rgb" if visual else "state"}
    return Checkpoint(weights, spec, "ManiSkill agent", env_kwargs, torch.empty(2, 0), 0, {})


def export_for_maniskill(source: Path, target: Path) -> None:
    """Write the bare state dict that ManiSkill's `ppo.py` or `ppo_rgb.py` takes as `--checkpoint`."""
    checkpoint = read_checkpoint(source)
    if checkpoint.spec.preset != "maniskill" or not checkpoint.agent_class.startswith("ManiSkill"):
        raise UsageError(
            f"{source} holds a {checkpoint.agent_class}, which ManiSkill's scripts cannot load. "
            "Train with --preset maniskill and its own network."
        )
    if target.exists():
        raise UsageError(f"{target} already exists. Choose another --output.")
    _save(checkpoint.weights, target)


def load_weights(agent: Agent, checkpoint: Checkpoint, path: str | os.PathLike[str]) -> None:
    """Raise unless the checkpoint was made by this kind of agent, for these inputs."""
    if checkpoint.describes_env and agent.spec != checkpoint.spec:
        raise UsageError(f"The checkpoint {path} was trained for {checkpoint.spec}, but this run has {agent.spec}.")
    try:
        agent.load_state_dict(checkpoint.weights)
    except RuntimeError as error:
        advice = "Pass the make_agent" if checkpoint.describes_env else "Give the --env_id and --control_mode"
        raise UsageError(
            f"The checkpoint {path} holds a {checkpoint.agent_class}, whose weights do not fit this "
            f"{type(agent).__name__}. {advice} that it was trained with."
        ) from error
