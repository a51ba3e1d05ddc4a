"""Who acts in an env that a command builds: a checkpoint's policy, or the task's scripted expert."""

from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from manibench.baselines import load_policy
from manibench.baselines.evaluation.episodes import Act
from manibench.baselines.policies.method import Wrap, unwrapped
from manibench.envs import BatchedEnv, Expert, UsageError
from manibench.envs.tasks.registry import TASKS, check_task_id


@dataclass(frozen=True)
class Actor:
    env_kwargs: dict[str, Any]
    """The arguments of `make` that it needs."""
    build: Callable[[BatchedEnv], Act]
    wrap: Wrap = unwrapped


def choose_actor(task: str | None, checkpoint: Path | None) -> Actor:
    task = task and task.removeprefix("manibench/")
    if checkpoint is not None:
        policy = load_policy(checkpoint)
        if task not in (None, policy.env_kwargs["env_id"]):
            raise UsageError(f"{checkpoint} was trained on {policy.env_kwargs['env_id']}, not on {task}.")
        return Actor(dict(policy.env_kwargs), lambda env: policy.to(env.device), policy.wrap)
    if task is None:
        raise UsageError("Name a task, or give --checkpoint. `manibench list` shows the tasks.")
    return Actor({"env_id": check_task_id(task), "max_episode_steps": TASKS[task].expert_steps}, Expert)
