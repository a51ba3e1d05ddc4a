"""`--resume`: finds the run, its settings, and the checkpoint to carry on from."""

import dataclasses
import hashlib
import json
import sys
from pathlib import Path
from typing import Any

from manibench.baselines.migrations import UNRECORDED
from manibench.baselines.policies.checkpoints import Checkpoint, numbered_checkpoints, read_checkpoint
from manibench.baselines.policies.method import Method
from manibench.baselines.policies.record import HOW_TO_SUPPLY, MethodRecord, class_name, find_method
from manibench.baselines.runs.config import RunConfig
from manibench.baselines.runs.run_files import damage, has_trained, read_description, read_method
from manibench.envs import BatchedEnv, UsageError
from manibench.envs.utils.tensors import merged
from manibench.envs.utils.user_modules import imported_modules

_ADJUSTABLE = (
    "total_timesteps", "num_threads", "torch_threads", "device", "checkpoint_minutes", "keep_checkpoints", "track",
    "import_module", "stop_at_success", "protocol_episodes",
)  # fmt: skip
"""The flags that may differ from those that the run began with."""
_LOCATION = ("resume", "run_dir", "exp_name")


def resumed_flags(kind: type[RunConfig], flags: dict[str, Any]) -> dict[str, Any]:
    """All the run's own flags; or under `auto`, if it must begin, the given ones with a name that will find it."""
    if flags.get("evaluate"):
        raise UsageError("--resume continues training, so it cannot go with --evaluate. Use --checkpoint.")
    folder = Path(flags["resume"])
    if automatic := flags["resume"] == "auto":
        flags = flags | {"exp_name": flags.get("exp_name") or _stable_name(kind, flags)}
        folder = Path(flags.get("run_dir", kind.run_dir)) / flags["exp_name"]
        if damage(folder) is not None:
            return flags
    description = read_description(folder)
    record = read_method(folder)
    if record.algorithm != kind.algorithm:
        script = record.script or f"`manibench {record.algorithm} --resume`"
        raise UsageError(f"{folder} is a run of {record.algorithm}. Resume it with {script}.")
    names = [field.name for field in dataclasses.fields(kind)]
    stored = {name: description["config"][name] for name in names if name in description["config"]}
    stored |= {"own_flags": record.flags, "given_flags": description["given_flags"]}
    if (module := stored["import_module"]) not in (None, *imported_modules) and flags.get("import_module") is None:
        raise UsageError(
            f"{folder} began with --import_module {module!r}. A run's folder is never taken as leave to run code, so "
            "give that flag again."
        )
    flags = {name: value for name, value in flags.items() if name != "own_flags"} | flags.get("own_flags", {})
    began_with = stored | stored["own_flags"]
    backend = {"sim_backend": description["sim_backend"]}
    for name in flags.keys() - {*_ADJUSTABLE, *_LOCATION, *([] if automatic else ["obs_mode"])}:
        if not _agrees(name, flags[name], began_with, description):
            raise UsageError(
                f"{folder} began with --{name} {began_with.get(name)!r}, so it cannot resume with {flags[name]!r}. "
                "Leave the flag out, or start a new run from its weights with --checkpoint."
            )
    location = {"resume": str(folder), "run_dir": str(folder.resolve().parent), "exp_name": folder.resolve().name}
    return stored | backend | {name: flags[name] for name in _ADJUSTABLE if name in flags} | location


def checkpoint_to_resume(config: RunConfig) -> tuple[Path, Checkpoint] | None:
    """The newest that is whole. None if this run is new, or was stopped before its first."""
    if not config.is_resumed:
        return None
    folder, problems = Path(str(config.resume)), []
    if not config.save_model:
        raise UsageError(f"{folder} began with --no_save_model, so it has nothing to resume from.")
    for path in reversed(numbered_checkpoints(folder)):
        try:
            checkpoint = read_checkpoint(path)
            if checkpoint.training is None:
                raise UsageError(f"{path} holds only weights. Start a new run from them with --checkpoint.")
        except UsageError as error:
            problems.append(error)
            continue
        if checkpoint.step > config.num_iterations * config.batch_size:
            raise UsageError(f"--total_timesteps is {config.total_timesteps:,}, but {path} is at {checkpoint.step:,}.")
        for problem in problems:
            print(f"{problem} Resuming from {path.name}.", file=sys.stderr)
        return path, checkpoint
    if problems:
        raise problems[0]
    if (folder / "final_ckpt.pt").exists() or has_trained(folder):
        raise UsageError(f"{folder} has no ckpt_N.pt to resume from. Start a new run with --checkpoint.")
    return None


def method_to_resume(config: RunConfig, given: Method) -> Method:
    """Where the user gave no method, as much of the run's own as can be found. Raise if its class is missing."""
    if not config.is_resumed:
        return given
    record = read_method(Path(str(config.resume)))
    method = find_method(record) if given.is_plain else given
    _check_same(config, "method", record.method_class, class_name(method))
    return method


def check_same_method(config: RunConfig, now: MethodRecord) -> None:
    """Raise if a resumed run would go on with another algorithm, network, loss or wrappers."""
    if not config.is_resumed:
        return
    folder = Path(str(config.resume))
    began = read_method(folder)
    if (began.script is None) != (now.script is None):
        _check_same(config, "script", began.script or "of manibench", now.script or "that of manibench")
    if read_description(folder)["method_is_inferred"]:  # Its metrics tell only whether it had a loss.
        if has_trained(folder):
            _check_same(config, "extra_loss", began.loss, now.loss and UNRECORDED)
        return
    _check_same(config, "extra_loss", began.loss, now.loss)
    _check_same(config, "wrappers", began.wrappers, now.wrappers)
    _check_same(config, "agent", began.agent, now.agent)
    _check_same(config, "layers", began.network or "of the preset", now.network or "of the preset")
    _check_same(config, "distribution", began.distribution or "of the agent", now.distribution or "of the agent")


def check_same_backend(path: Path, provenance: dict[str, Any], env: BatchedEnv) -> None:
    if provenance.get("sim_backend") != env.sim_backend:
        raise UsageError(
            f"{path} has sim_backend {provenance.get('sim_backend')!r}, and this run has {env.sim_backend!r}, so its "
            "envs cannot be restored. Start a new run from its weights with --checkpoint."
        )


def _check_same(config: RunConfig, part: str, began: object, now: object) -> None:
    if began != now:
        raise UsageError(
            f"{config.resume} began with the {part} {began}, and would go on with {now}. Resume it with the script "
            f"that began it. {HOW_TO_SUPPLY} To change the method, start a new run with --checkpoint."
        )


def _agrees(name: str, value: Any, stored: dict[str, Any], description: dict[str, Any]) -> bool:
    value = json.loads(json.dumps(value, default=str))
    if name == "env_kwargs":  # A checkpoint may have added to them.
        return merged(stored[name], value) == stored[name]
    if name == "demos":
        return str(Path(value).absolute().with_suffix(".h5")) == stored[name]
    if name == "sim_backend":
        return value in ("auto", stored[name], description[name])
    return stored.get(name) == value


def _stable_name(kind: type[RunConfig], flags: dict[str, Any]) -> str:
    """The same for the same command."""
    defining = {name: value for name, value in flags.items() if name not in (*_ADJUSTABLE, *_LOCATION)}
    digest = hashlib.sha256(json.dumps(defining, sort_keys=True, default=str).encode()).hexdigest()[:8]
    task = str(flags.get("env_id", kind.env_id)).replace("/", "-")
    return f"{task}__{kind.algorithm}_{flags.get('obs_mode', kind.obs_mode)}__{flags.get('seed', kind.seed)}__{digest}"
