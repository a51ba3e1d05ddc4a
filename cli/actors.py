"""Who acts in an env that a command builds: a checkpoint's policy, or the task's scripted expert."""

from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from manibench.baselines import load_policy
from manibench.baselines.evaluation.episodes import Act
from manibench.baselines.policies.method import Wrap, unwrapped
from manibench.baselines.policies.pretrained import PREFIX, pretrained_policies
from manibench.envs import BatchedEnv, Expert, UsageError
from manibench.envs.native.env import TaskEnv
from manibench.envs.tasks.registry import TASKS, ancestors, check_task_id


@dataclass(frozen=True)
class Actor:
    env_kwargs: dict[str, Any]
    """The arguments of `make` that it needs."""
    build: Callable[[BatchedEnv], Act]
    wrap: Wrap = unwrapped
    backend: Callable[[str], str] = str
    """From the `sim_backend` that was asked for to the one to use."""


def choose_actor(task: str | None, checkpoint: Path | None) -> Actor:
    task = task and task.removeprefix("manibench/")
    if checkpoint is not None:
        policy = load_policy(checkpoint)
        if task not in (None, policy.env_kwargs["env_id"]):
            raise UsageError(f"{checkpoint} was trained on {policy.env_kwargs['env_id']}, not on {task}.")
        return Actor(dict(policy.env_kwargs), lambda env: policy.to(env.device), policy.wrap, policy.backend)
    if task is None:
        raise UsageError("Name a task, or give --checkpoint. `manibench list` shows the tasks.")
    return Actor({"env_id": check_task_id(task), "max_episode_steps": TASKS[task].expert_steps}, Expert)


def stand_in_for_expert(env_id: str) -> str | None:
    """The pretrained state policy of the task, or else of the nearest task that it is a subclass of."""
    names = (PREFIX + name for name in (env_id, *ancestors(env_id)))
    return next((name for name in names if name in pretrained_policies()), None)


def solver(env: TaskEnv) -> Act:
    """What shows a task at work: its expert, or a policy that stands in for one. Both read `env`'s own state."""
    if env.task.has_expert() or (name := stand_in_for_expert(env.env_kwargs["env_id"])) is None:
        return Expert(env)
    policy = load_policy(name, env.device)
    return lambda _: policy(env.get_state_obs())
