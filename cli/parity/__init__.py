"""`manibench parity`"""

import dataclasses
import functools
import json
import sys
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import tyro

from manibench.baselines import Policy, configure, load_policy, train
from manibench.cli.parity import checks
from manibench.cli.parity.checks import Check
from manibench.cli.parity.episodes import play
from manibench.cli.parity.video import write_side_by_side
from manibench.cli.table import print_table
from manibench.envs import UsageError, make
from manibench.envs.errors import check_choice
from manibench.envs.tasks import TASKS

_ENVS, _TRANSFER_EPISODES, _RESETS = 20, 100, 2000


@dataclass(frozen=True)
class Options:
    """Compare our tasks with ManiSkill's own, on physx_cpu. The exit status is 1 if a check fails."""

    task: tyro.conf.Positional[str | None] = None
    """By default, the checkpoint's task, or else every task."""
    checkpoint: Path | None = None
    """A state policy, which drives both simulators into contact and success. By default one is trained."""
    run_dir: str = "runs/parity"
    """Where a policy is trained."""
    video: Path | None = None
    """A folder for TASK.mp4: the same actions here (left) and in ManiSkill (right)."""
    json: Path | None = None
    """Also write the results to this file."""


def main(argv: Sequence[str], prog: str) -> None:
    options = tyro.cli(Options, args=argv, prog=prog, use_underscores=True)
    tasks = list(TASKS) if options.task is None else [check_choice("task", options.task, TASKS)]
    given = None if options.checkpoint is None else load_policy(options.checkpoint)
    if given is not None:
        env_id, *modes = (given.env_kwargs[name] for name in ("env_id", "obs_mode", "control_mode"))
        if modes != ["state", "pd_joint_delta_pos"] or env_id not in tasks:
            wanted = f"parity needs state and pd_joint_delta_pos, on {' or '.join(tasks)}"
            raise UsageError(f"{options.checkpoint} has {' and '.join(modes)}, on {env_id}; {wanted}.")
        tasks = [env_id]
    if options.video is not None:
        options.video.mkdir(parents=True, exist_ok=True)
    if options.json is not None:
        options.json.touch()  # Fail now, not after the measurements.

    results = {}
    for task in tasks:
        if given is None:
            make(task, sim_backend="physx_cpu").close()  # Without Vulkan, stop before the training.
        policy = (
            given
            or train(
                configure(env_id=task, sim_backend="mujoco_cpu", capture_video=False, run_dir=options.run_dir)
            ).policy
        )
        results[task] = compare(policy, None if options.video is None else options.video / f"{task}.mp4")
        print_table(f"{task}: mujoco_cpu against ManiSkill on physx_cpu", [check.row() for check in results[task]])
    if options.json is not None:
        rows = {task: [dataclasses.asdict(c) | {"passed": c.passed} for c in each] for task, each in results.items()}
        options.json.write_text(json.dumps({"format_version": 1, "tasks": rows}, indent=2) + "\n")
    if not all(check.passed for each in results.values() for check in each):
        sys.exit(1)


def compare(policy: Policy, video: Path | None = None) -> list[Check]:
    """Every check, on the task that the state policy was trained for."""

    def build(backend: str, **overrides: Any) -> Any:
        defaults: dict[str, Any] = {"num_envs": _ENVS, "obs_mode": "state_dict", "reconfiguration_freq": 0}
        return make(**policy.env_kwargs | defaults | overrides, sim_backend=backend)

    make_ours, make_theirs = functools.partial(build, "mujoco_cpu"), functools.partial(build, "physx_cpu")
    with make_theirs() as theirs, make_ours() as ours:
        there = [play(theirs, policy, seed=seed) for seed in range(_TRANSFER_EPISODES // _ENVS)]
        here = [play(ours, policy, start=episodes.states[0]) for episodes in there]
        results = [
            *checks.same_state([(there[0], ours), (there[1], ours), (here[2], theirs)]),
            *checks.reset_distribution(ours, theirs, _RESETS),
            *checks.free_space(ours, theirs),
            *checks.pushes(ours, theirs, ours.task),
            *checks.policy_drift(ours, theirs, there[:2]),
        ]
    cameras = {"num_envs": 4, "obs_mode": "rgb+depth+segmentation", "render_mode": "rgb_array"}
    with make_theirs(**cameras) as theirs, make_ours(**cameras) as ours:
        results += checks.same_camera(ours, theirs, there[0])
        if video is not None:
            write_side_by_side(video, ours, theirs, there[0])
    return [*results, *checks.transfer(here, there)]
