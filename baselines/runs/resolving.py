"""The flags that come from a resumed run or from a checkpoint. An algorithm's preset supplies the rest."""

import sys
from pathlib import Path
from typing import Any

from manibench.baselines.policies.checkpoints import read_checkpoint
from manibench.baselines.runs.config import RunConfig
from manibench.baselines.runs.resuming import resumed_flags
from manibench.baselines.settings import check_field
from manibench.data.trajectories.reader import TrajectoryFile
from manibench.envs import UsageError, import_tasks
from manibench.envs.backends import backend_for_stored
from manibench.envs.tasks import TASKS
from manibench.envs.tasks.fields import field_defaults
from manibench.envs.utils.tensors import merged


def with_stored_flags(kind: type[RunConfig], given: dict[str, Any]) -> dict[str, Any]:
    """The given flags, checked, with those of `resume` or `checkpoint`. The result always has an `env_id`."""
    for name, value in given.items():
        check_field(kind, name, value)
    flags = dict(given)
    if "env_id" in flags:
        flags["env_id"] = str(flags["env_id"]).removeprefix("manibench/")
    if flags.get("resume") is not None:
        flags = resumed_flags(kind, flags | {"resume": str(flags["resume"])})
    if flags.get("checkpoint") is not None and flags.get("resume") in (None, "auto"):
        flags = _with_checkpoint(flags | {"checkpoint": str(flags["checkpoint"])})
    if flags.get("demos") is not None and flags.get("resume") in (None, "auto"):
        flags = _with_demos(flags)
    if (module := flags.get("import_module")) is not None:
        if "import_module" not in given:
            print(f"Importing {module}, the --import_module that this run began with.", file=sys.stderr)
        import_tasks(module)  # Its tasks decide the backend and the preset.
        if str(module).endswith(".py"):  # So that --resume finds it from any folder.
            flags["import_module"] = str(Path(module).absolute())
    return {"env_id": kind.env_id, "given_flags": sorted(given.keys() - {"own_flags"})} | flags


def _with_demos(flags: dict[str, Any]) -> dict[str, Any]:
    """The file's actions fit only its own task, fields and control mode. Its time limit is not taken."""
    with TrajectoryFile(flags["demos"]) as file:
        recorded, path = file.env_kwargs, file.path
    fixed = {name: recorded[name] for name in ("env_id", "control_mode") if name in recorded}
    for name, value in fixed.items():
        if flags.get(name, value) != value:
            convert = f", or convert it with `manibench replay --control_mode {flags[name]} --output`"
            advice = f"Leave out --{name}{convert if name == 'control_mode' else ''}."
            raise UsageError(f"{path} was recorded with {name} {value!r}, not {flags[name]!r}. {advice}")
    task = TASKS.get(recorded.get("env_id", ""))
    names = ("robot_uids", *(field_defaults(task) if task else ()))
    fields = {name: recorded[name] for name in names if name in recorded and name != "robot_init_qpos_noise"}
    return flags | fixed | {"demos": str(path.absolute()), "env_kwargs": fields | flags.get("env_kwargs", {})}


def _with_checkpoint(flags: dict[str, Any]) -> dict[str, Any]:
    """A checkpoint's weights fit only its own task, inputs and network, so it supplies those, and flags must agree."""
    checkpoint = read_checkpoint(flags["checkpoint"])
    env_kwargs = dict(checkpoint.env_kwargs)
    fixed: dict[str, Any] = {
        name: env_kwargs.pop(name) for name in ("env_id", "obs_mode", "control_mode") if name in env_kwargs
    }
    fixed |= {"preset": checkpoint.spec.preset, "relative_poses": bool(checkpoint.spec.pose_columns)}
    if fixed["obs_mode"] == "rgb+depth":
        fixed |= {"obs_mode": "rgb", "include_depth": True}
    elif fixed["obs_mode"] == "rgb" and checkpoint.describes_env:
        fixed["include_depth"] = False
    if fixed["obs_mode"] == "rgb":
        fixed |= {"include_state": checkpoint.spec.include_state, "privileged": checkpoint.spec.privileged_size > 0}
    if checkpoint.spec.image_shape is not None and flags.get("image_size") is not None:
        fixed["image_size"] = checkpoint.spec.image_shape[0]
    for name, value in fixed.items():
        if flags.get(name, value) != value:
            advice = (
                "Use the other PPO script."
                if name == "obs_mode" and checkpoint.method.algorithm == "ppo"
                else f"Leave out --{name}."
            )
            raise UsageError(f"{flags['checkpoint']} was trained with {name} {value!r}, not {flags[name]!r}. {advice}")
    env_kwargs.pop("reconfiguration_freq", None)
    env_id, asked = (flags | fixed).get("env_id", ""), flags.get("sim_backend", "auto")
    flags = flags | {"sim_backend": backend_for_stored(env_id, asked, checkpoint.is_from_physx)}
    return {"image_size": None} | fixed | flags | {"env_kwargs": merged(env_kwargs, flags.get("env_kwargs", {}))}
