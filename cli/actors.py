"""Who acts in an env that a command builds: a checkpoint's policy, or the task's scripted expert."""

from collections.abc import Callable
from pathlib import Path
from typing import Any

from torch import Tensor

from manibench.baselines import load_policy
from manibench.envs import BatchedEnv, Expert, UsageError
from manibench.envs.tasks import TASKS
from manibench.envs.utils.errors import check_choice

Act = Callable[[Any], Tensor]


def choose_actor(task: str | None, checkpoint: Path | None) -> tuple[dict[str, Any], Callable[[BatchedEnv], Act]]:
    """The arguments of `make` that the actor needs, and what builds the actor for that env."""
    if checkpoint is not None:
        policy = load_policy(checkpoint)
        if task not in (None, policy.env_kwargs["env_id"]):
            raise UsageError(f"{checkpoint} was trained on {policy.env_kwargs['env_id']}, not on {task}.")
        return dict(policy.env_kwargs), lambda env: policy.to(env.device)
    if task is None:
        raise UsageError("Name a task, or give --checkpoint. `manibench list` shows the tasks.")
    return {"env_id": check_choice("task", task, TASKS), "max_episode_steps": TASKS[task].expert_steps}, Expert
