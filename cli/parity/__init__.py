"""`manibench parity`"""

import dataclasses
import sys
import warnings
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path

import tyro

from manibench.baselines import Policy, configure, load_policy, train
from manibench.baselines.policies.checkpoints import check_no_wrappers, read_checkpoint
from manibench.cli.doctor import run_probe
from manibench.cli.options import TaskId
from manibench.cli.parity.check import Check
from manibench.cli.parity.planner import over_all_tasks
from manibench.cli.parity.suite import FULL, QUICK, Suite
from manibench.cli.table import print_table
from manibench.envs import UsageError, import_tasks
from manibench.envs.maniskill.driver import VULKAN_FIX
from manibench.envs.tasks.registry import TASKS, check_task_id
from manibench.envs.utils.files import write_json


@dataclass(frozen=True)
class Options:
    """Compare our tasks with ManiSkill's own, on physx_cpu. The exit status is 1 if a check fails."""

    task: TaskId = None
    """By default, the checkpoint's task, or else every task."""
    checkpoint: Path | None = None
    """A policy, to measure how well it transfers to ManiSkill."""
    import_module: str | None = None
    """A module, or a .py file, that has the checkpoint's agent or method, if it is your own."""
    train: bool = False
    """Train a state policy first, and measure that."""
    run_dir: str = "runs/parity"
    """Where it is trained."""
    quick: bool = False
    """Use a few episodes and resets: seconds for a task, in place of about a minute."""
    control_modes: bool = True
    """Also compare every control mode, on the first task that has each robot."""
    planner: bool = True
    """Also replay the episodes of ManiSkill's motion planner. The first time, pip puts NumPy 1 in the cache for it."""
    video: Path | None = None
    """A folder for TASK.mp4: the same actions here (left) and in ManiSkill (right)."""
    json: Path | None = None
    """Also write the results to this file."""


def main(argv: Sequence[str], prog: str) -> None:
    options = tyro.cli(Options, args=argv, prog=prog, use_underscores=True)
    if options.train and options.checkpoint is not None:
        raise UsageError("--train makes a policy in place of --checkpoint. Give one of them.")
    if options.run_dir != Options.run_dir and not options.train:
        raise UsageError("--run_dir needs --train.")
    tasks = sorted(TASKS) if options.task is None else [check_task_id(options.task)]
    if options.import_module is not None:
        import_tasks(options.import_module)
    policy = None if options.checkpoint is None else _checked_policy(options.checkpoint, tasks)
    if options.video is not None:
        options.video.mkdir(parents=True, exist_ok=True)
    if options.json is not None:
        options.json.touch()  # Fail now, not after the measurements.
    status, detail = run_probe("vulkan")  # ManiSkill will run in this process, and without Vulkan it may crash.
    if status != "ok":
        raise UsageError(f"ManiSkill cannot start ({detail}). {VULKAN_FIX}")

    results, robots_seen = {}, set()
    for task in tasks if policy is None else [policy.env_kwargs["env_id"]]:
        if options.train:
            flags = {"sim_backend": "mujoco_cpu", "capture_video": False, "run_dir": options.run_dir}
            policy = train(configure(env_id=task, **flags)).policy if TASKS[task].has_dense_reward() else None
        suite = Suite(task, QUICK if options.quick else FULL, policy)
        with warnings.catch_warnings(action="ignore"):  # ManiSkill's.
            results[task] = suite.run(options.video and options.video / f"{task}.mp4")
            results[task] += suite.planner() if options.planner else []
            robots = TASKS[task]().robots()
            if options.control_modes and len(robots) == 1 and robots[0].uid not in robots_seen:
                robots_seen.add(robots[0].uid)
                results[task] += suite.control_modes()
        print_table(f"{task}: mujoco_cpu against ManiSkill on physx_cpu", [check.row() for check in results[task]])
    checks = [check for each in results.values() for check in each]
    if overall := over_all_tasks(checks):
        print_table("All tasks", [check.row() for check in overall])
    if options.json is not None:
        content = {"tasks": {task: _as_json(each) for task, each in results.items()}, "overall": _as_json(overall)}
        write_json(options.json, {"format_version": 1, **content})
    if not all(check.passed for check in checks + overall):
        sys.exit(1)


def _as_json(checks: list[Check]) -> list[dict[str, object]]:
    return [dataclasses.asdict(check) | {"passed": check.passed} for check in checks]


def _checked_policy(path: Path, tasks: list[str]) -> Policy:
    check_no_wrappers(read_checkpoint(path), path, "the parity checks")
    policy = load_policy(path)
    if (env_id := policy.env_kwargs["env_id"]) not in tasks:
        raise UsageError(f"{path} is a policy for {env_id}, and not for {' or '.join(tasks)}.")
    return policy
