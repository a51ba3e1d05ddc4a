"""From flags to a config: the given ones, then a resumed run's, a checkpoint's or the demos', then a preset's."""

import inspect
from collections.abc import Sequence
from pathlib import Path
from typing import Any, TypeVar

from manibench.baselines.policies.checkpoints import read_checkpoint
from manibench.baselines.policies.method import Method
from manibench.baselines.runs.config import RunConfig
from manibench.baselines.runs.demonstrations import with_recorded_conditions
from manibench.baselines.runs.devices import choose_devices
from manibench.baselines.runs.flags import parse_flags
from manibench.baselines.runs.resuming import resumed_flags
from manibench.baselines.settings import check_field
from manibench.data.trajectories.reader import TrajectoryFile
from manibench.envs import UsageError, import_tasks
from manibench.envs.backends import backend_for_stored
from manibench.envs.native.settings import shared_control_modes
from manibench.envs.tasks import TASKS
from manibench.envs.tasks.fields import build_task, field_defaults, is_built_in
from manibench.envs.tasks.registry import ancestors
from manibench.envs.utils.plain import plain
from manibench.envs.utils.tensors import merged

Kind = TypeVar("Kind", bound=RunConfig)


def make_config(kind: type[Kind], /, **flags: Any) -> Kind:
    """A run's settings: the given flags, by the names of the fields of `kind`, then a checkpoint's, then the preset's.

    With `resume`, they are the run's own. It builds no env and does not test the GPU, but assumes that one works.
    """
    return _resolve(kind, flags, test_gpu=False)


def parse_config(
    kind: type[Kind],
    argv: Sequence[str] | None = None,
    prog: str | None = None,
    *,
    obs_mode: str | None = None,
    method: type[Method] | None = None,
) -> Kind:
    """The settings that the command line asks for. `method`'s fields are flags too. `obs_mode` is the script's own.

    The first time that it meets a GPU, it tests the simulator there, as the verdict decides the preset's sizes.
    """
    fixed = {} if obs_mode is None else {"obs_mode": obs_mode}
    shown = vars(make_config(kind, **fixed, cuda=False)) | {"cuda": True}
    return _resolve(kind, fixed | parse_flags(kind, shown, argv, prog, method), test_gpu=True)


def _resolve(kind: type[Kind], given: dict[str, Any], test_gpu: bool) -> Kind:
    flags = _with_own_control_mode(_with_stored_flags(kind, given))
    machine = flags.get("sim_backend", "auto"), flags.get("cuda", True), flags.get("device")
    backend, device = choose_devices(flags["env_id"], *machine, flags.get("env_kwargs", {}).get("robot_uids"), test_gpu)
    return kind(**kind.with_preset(flags, backend.name, device))


def _with_stored_flags(kind: type[RunConfig], given: dict[str, Any]) -> dict[str, Any]:
    """The given flags, checked, with those of `resume`, `checkpoint` or `demos`. The result always has an `env_id`."""
    for name, value in given.items():
        check_field(kind, name, value)
    flags = dict(given)
    if "env_id" in flags:
        flags["env_id"] = str(flags["env_id"]).removeprefix("manibench/")
    if (module := flags.get("import_module")) is not None:
        import_tasks(module)  # Its tasks decide the backend and the preset.
        if str(module).endswith(".py"):
            flags["import_module"] = str(Path(module).absolute())
    if flags.get("resume") is not None:
        flags = resumed_flags(kind, flags | {"resume": str(flags["resume"])})
    if flags.get("checkpoint") is not None and flags.get("resume") in (None, "auto"):
        flags = _with_checkpoint(flags | {"checkpoint": str(flags["checkpoint"])})
    if flags.get("demos") is not None and flags.get("resume") in (None, "auto"):
        flags = _with_demos(flags)
    return {"env_id": kind.env_id, "given_flags": sorted(given.keys() - {"own_flags"})} | flags


def _with_own_control_mode(flags: dict[str, Any]) -> dict[str, Any]:
    """A user's task trains under its robot's first control mode, as `make` would have it."""
    task = TASKS.get(flags["env_id"])
    if "control_mode" in flags or task is None or is_built_in(task) or inspect.isabstract(task):
        return flags
    return flags | {"control_mode": shared_control_modes(build_task(task, flags.get("env_kwargs", {})))[0]}


def _is_variant(env_id: str | None, original: str | None) -> bool:
    if env_id is None or original is None or env_id == original or original not in TASKS:
        return False
    return not {env_id, *ancestors(env_id)}.isdisjoint({original, *ancestors(original)})


def _with_demos(flags: dict[str, Any]) -> dict[str, Any]:
    """The file's actions fit only its own task, fields, control mode and conditions. Its time limit is not taken."""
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
    flags = flags | fixed | {"demos": str(path.absolute()), "env_kwargs": fields | flags.get("env_kwargs", {})}
    try:
        return with_recorded_conditions(flags, recorded)
    except UsageError as error:
        raise UsageError(f"Cannot learn from {path}: {error}") from error


def _with_checkpoint(flags: dict[str, Any]) -> dict[str, Any]:
    """A checkpoint's weights fit only its own task, inputs and network, so it supplies those, and flags must agree.

    The task may be a variant: a subclass of the checkpoint's, or the reverse, or another with the same base.
    """
    checkpoint = read_checkpoint(flags["checkpoint"])
    env_kwargs = dict(checkpoint.env_kwargs)
    fixed: dict[str, Any] = {
        name: env_kwargs.pop(name) for name in ("env_id", "obs_mode", "control_mode") if name in env_kwargs
    }
    if _is_variant(flags.get("env_id"), fixed.get("env_id")):
        defaults = plain(field_defaults(TASKS[fixed.pop("env_id")]))
        env_kwargs = {name: value for name, value in env_kwargs.items() if (name, value) not in defaults.items()}
    fixed |= {"preset": checkpoint.spec.preset, "relative_poses": bool(checkpoint.spec.pose_columns)}
    fixed["two_way_gripper"] = bool(checkpoint.spec.two_way_actions)
    if fixed["obs_mode"] == "rgb+depth":
        fixed |= {"obs_mode": "rgb", "include_depth": True}
    elif fixed["obs_mode"] == "rgb" and checkpoint.describes_env:
        fixed["include_depth"] = False
    if fixed["obs_mode"] == "rgb":
        fixed |= {"include_state": checkpoint.spec.include_state, "privileged": checkpoint.spec.privileged_size > 0}
        is_chosen = fixed["preset"] == "tuned" and not fixed["privileged"] and checkpoint.spec.encoder != "patches"
        fixed["encoder"] = checkpoint.spec.encoder if is_chosen else None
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
