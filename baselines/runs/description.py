"""What a run says about itself."""

import dataclasses
import functools
import importlib.metadata
import os
import sys
import uuid
from pathlib import Path
from typing import Any

from manibench.baselines import ranks
from manibench.baselines.evaluation.departures import task_departures
from manibench.baselines.evaluation.robustness import Robustness
from manibench.baselines.evaluation.scores import Evaluation, caveats
from manibench.baselines.migrations import UNRECORDED
from manibench.baselines.policies.checkpoints import Checkpoint
from manibench.baselines.runs.run_files import RUN_FORMAT_VERSION
from manibench.baselines.runs.setup import Setup
from manibench.envs import BatchedEnv
from manibench.envs.rendering.rig import LIGHTING_VERSION
from manibench.envs.tasks.parity import failed_parity_checks
from manibench.envs.utils.assets import MANISKILL_VERSION, installed_maniskill
from manibench.envs.utils.files import write_json, write_text

_version = functools.cache(importlib.metadata.version)  # Each call parses a package's whole README.


def package_versions() -> dict[str, str]:
    packages = ("manibench", "torch", "mujoco-core", "mujoco-warp", "warp-lang")
    maniskill = _version("mani-skill") if installed_maniskill() else MANISKILL_VERSION  # That of the robots' files.
    return {name: _version(name) for name in packages} | {"mani-skill": maniskill}


def write_description(setup: Setup, folder: Path, earlier: dict[str, Any] | None) -> tuple[dict, dict]:
    """Write config.json, which was `earlier` if the run is resumed. Returns it, and the checkpoints' provenance."""
    config, task = setup.config, setup.eval_env.base_env
    code = _describe_code(setup, folder, earlier)
    provenance = _provenance(setup, earlier) | {"code": code and code["digest"]}
    flags = dataclasses.asdict(config)
    del flags["own_flags"], flags["given_flags"]
    began_on = earlier["began_on_task_version"] or earlier["task_version"] if earlier else task.task_version
    # `wandb agent` chooses its runs' ids.
    new_id = os.environ.get("WANDB_RUN_ID") if "WANDB_SWEEP_ID" in os.environ else None
    described = {
        "format_version": RUN_FORMAT_VERSION,
        "config": flags | setup.record.flags | {name: getattr(config, name) for name in config.derived},
        "given_flags": config.given_flags,
        "method_record": dataclasses.asdict(setup.record),
        "env_kwargs": task.env_kwargs,
        "device": str(setup.device),
        "sim_device": str(task.device),
        "ranks": ranks.count(),
        **provenance,
        "code": code,
        "began_on_task_version": None if began_on == task.task_version else began_on,
        "run_id": (earlier and earlier["run_id"]) or new_id or uuid.uuid4().hex[:12],
    }
    write_json(folder / "config.json", described)
    return described, provenance


def _provenance(setup: Setup, earlier: dict[str, Any] | None) -> dict[str, Any]:
    """What decides whether two results can be compared."""
    config, task = setup.config, setup.eval_env.base_env
    version = config.preset_versions[config.preset]
    if earlier and earlier["preset_version"] != version:
        print(f"The {config.preset} preset has changed since this run began. It keeps its own settings.")
    inherited = setup.start.provenance.get("demos") if setup.start else None
    return {
        "sim_backend": task.sim_backend,
        "task_version": task.task_version,
        "lighting_version": LIGHTING_VERSION,
        "preset": config.preset,
        "preset_version": earlier["preset_version"] if earlier else version,
        "versions": package_versions(),
        "demos": Path(config.demos).name if config.demos else inherited,
    }


def _describe_code(setup: Setup, folder: Path, earlier: dict[str, Any] | None) -> dict[str, Any] | None:
    """With any other code that has trained this run. A run that has nothing left to train keeps its record."""
    config, before = setup.config, earlier["code"] if earlier else None
    is_complete = setup.start is not None and setup.start.step == config.num_iterations * config.batch_size
    if (earlier and is_complete) or (before and before["digest"] == setup.code.digest):
        return before
    described, patch = setup.code.describe()
    if patch:
        write_text(folder / f"code_{setup.code.digest}.diff", patch)
    if not earlier:
        return described | {"earlier": []}
    if not before:
        print("This run began in a release that did not record its code. It goes on with today's.", file=sys.stderr)
        return described | {"earlier": [{"digest": UNRECORDED}]}
    names = before["files"].keys() | described["files"].keys()
    edited = sorted(name for name in names if before["files"].get(name) != described["files"].get(name))
    edited += ["manibench"] if before["package"] != described["package"] else []
    print(
        f"Warning: the code has changed since this run was last trained: {', '.join(edited)}. It goes on with the new "
        "code, and reports will list it apart from runs that had only one version.",
        file=sys.stderr,
    )
    return described | {"earlier": [*before.pop("earlier"), before]}


def describe_score(evaluation: Evaluation | Robustness, checkpoint: Checkpoint, path: Path) -> dict[str, Any]:
    """The content of protocol.json, and of `manibench evaluate --json`."""
    return {
        "checkpoint": str(path),
        "step": checkpoint.step,
        "trained_with": checkpoint.provenance,
        "method_record": dataclasses.asdict(checkpoint.method),
        "simulator_state_in_training": checkpoint.spec.reads_simulator_state,
        "versions": package_versions(),
        **evaluation.as_json(),
    }


def own_departures(env_kwargs: dict[str, Any], time_limit: int | None = None) -> list[str]:
    """Those of a run's evaluation env, whose `reconfiguration_freq` is the run's choice and not the user's task."""
    return task_departures(
        {name: each for name, each in env_kwargs.items() if name != "reconfiguration_freq"}, time_limit
    )


def task_caveats(task: BatchedEnv) -> list[str]:
    """What goes beside the scores of a run's own evaluations."""
    failed = failed_parity_checks(task.env_kwargs["env_id"], task.sim_backend)
    return caveats(own_departures(task.env_kwargs, task.task_time_limit), failed)


def summary(metrics: dict[str, float]) -> str:
    """An evaluation on one line."""
    names = [name for name in ("success_once", "success_at_end", "return") if name in metrics]
    return " ".join(f"{name}={metrics[name]:.3f}" for name in names) + f" over {metrics['episodes']} episodes"
