"""The checkpoint file. docs/formats.md describes it."""

import collections
import dataclasses
import io
import os
import warnings
import zipfile
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

import torch
from torch import Tensor

from manibench.baselines.migrations import upgrade_checkpoint
from manibench.baselines.networks.agent import AgentSpec
from manibench.baselines.policies.pretrained import checkpoint_file
from manibench.baselines.policies.record import MethodRecord
from manibench.baselines.policies.wrapper_state import WrapperStates
from manibench.envs.utils.errors import DamagedFileError, UsageError
from manibench.envs.utils.files import atomic_path
from manibench.envs.utils.tensors import tree_map

FORMAT, FORMAT_VERSION = "manibench-checkpoint", 4
_PLAIN_TYPES = (bool, int, float, str, bytes, type(None))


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
    """What `--resume` needs: each of the `ranks`' generators, envs and kept objects."""
    method: MethodRecord = field(default_factory=MethodRecord)
    wrapper_states: WrapperStates = field(default_factory=dict)
    format_version: int = FORMAT_VERSION
    """That of the file that it was read from, or 0 for ManiSkill's."""

    @property
    def is_from_physx(self) -> bool:
        """ManiSkill's bare checkpoints, which do not say, are."""
        return not str(self.provenance.get("sim_backend")).startswith("mujoco")

    @property
    def describes_env(self) -> bool:
        """False for ManiSkill's own checkpoints, whose sizes in `spec` are unknown."""
        return "env_id" in self.env_kwargs


def write_checkpoint(path: Path, checkpoint: Checkpoint) -> None:
    """The file appears whole or not at all."""
    content = on_cpu(vars(checkpoint)) | {"format": FORMAT, "format_version": FORMAT_VERSION}
    content["spec"] = dataclasses.asdict(checkpoint.spec)
    content["method"] = dataclasses.asdict(checkpoint.method)
    _save(content, path)


def on_cpu(tree: Any) -> Any:
    return tree_map(lambda leaf: leaf.detach().cpu() if isinstance(leaf, Tensor) else leaf, tree)


def check_storable(state: Any, what: str) -> None:
    """Raise for anything that `read_checkpoint` would refuse to load, as loading it could run code."""
    if type(state) in (dict, collections.OrderedDict, collections.Counter):
        state = [*state.keys(), *state.values()]
    if type(state) in (list, tuple, set, torch.Size):
        for each in state:
            check_storable(each, what)
    elif not isinstance(state, Tensor | torch.dtype | torch.device) and type(state) not in _PLAIN_TYPES:
        raise UsageError(
            f"{what} holds a {type(state).__module__}.{type(state).__name__}, which a checkpoint cannot. Give only "
            "tensors, numbers, strings, lists and dicts."
        )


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
    """Load a file or a `pretrained:` policy onto the CPU, whatever device wrote it. No code in the file is run."""
    source = checkpoint_file(path)
    if not source.is_file():
        cause = "is a folder; name a .pt file in it" if source.is_dir() else "does not exist"
        raise UsageError(f"The checkpoint {path} {cause}.")
    try:
        with source.open("rb") as file, warnings.catch_warnings(action="ignore"):
            if zipfile.is_zipfile(file) and zipfile.ZipFile(file).testzip():  # torch does not check the sums.
                raise ValueError("wrong checksum")
            file.seek(0)
            content = torch.load(file, map_location="cpu", weights_only=True)
    except PermissionError:
        raise
    except Exception as error:  # A damaged file can make the unpickler raise nearly anything.
        raise DamagedFileError(f"The checkpoint {path} is truncated, damaged or not a checkpoint.") from error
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
        content = upgrade_checkpoint(content)
        content |= {"spec": AgentSpec(**content["spec"]), "method": MethodRecord(**content["method"])}
        return Checkpoint(**{each.name: content[each.name] for each in dataclasses.fields(Checkpoint)})
    except (KeyError, TypeError, StopIteration) as error:
        raise UsageError(f"The checkpoint {path} is damaged: {error!r}.") from error


def _from_maniskill(weights: dict[str, Tensor]) -> Checkpoint:
    """ManiSkill's PPO saves a bare state dict. Its keys tell the kind of network; the flags must supply the task."""
    visual = any(key.startswith("feature_net.") for key in weights)
    with_state = not visual or "feature_net.extractors.state.weight" in weights
    spec = AgentSpec("maniskill", action_size=0, state_size=0, include_state=with_state)
    env_kwargs = {"obs_mode": "rgb" if visual else "state"}
    return Checkpoint(
        weights, spec, "ManiSkill agent", env_kwargs, torch.empty(2, 0), step=0, provenance={}, format_version=0
    )


def export_for_maniskill(source: Path, target: Path) -> None:
    """Write the bare state dict that ManiSkill's `ppo.py` or `ppo_rgb.py` takes as `--checkpoint`."""
    checkpoint = read_checkpoint(source)
    check_no_wrappers(checkpoint, source, "ManiSkill's scripts")
    if checkpoint.spec.preset != "maniskill" or checkpoint.method.network or checkpoint.method.distribution:
        raise UsageError(
            f"{source} holds a {checkpoint.agent_class}, which ManiSkill's scripts cannot load. "
            "Train with --preset maniskill and its own network."
        )
    if target.exists():
        raise UsageError(f"{target} already exists. Choose another --output.")
    _save(checkpoint.weights, target)


def check_no_wrappers(checkpoint: Checkpoint, path: Path, user: str) -> None:
    if names := [wrapper["name"] for wrapper in checkpoint.method.wrappers]:
        raise UsageError(
            f"{path} was trained in {', '.join(names)}, which {user} would not apply. "
            "load_policy and `manibench evaluate` do apply them."
        )
