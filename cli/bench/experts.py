"""How often the scripted experts succeed."""

from typing import Any

from manibench.baselines.evaluation.protocol import score
from manibench.envs import Expert, make
from manibench.envs.core.backend import Backend
from manibench.envs.tasks import TASKS


def measure_experts(backend: Backend, episodes: int) -> list[dict[str, Any]]:
    """On the protocol's episodes, under each task's default control mode, within the expert's limit and the task's."""
    rows = []
    for env_id, task in sorted(TASKS.items()):
        if not task.has_expert():
            continue
        limit = task.expert_steps or task.max_episode_steps
        where: dict[str, Any] = {"sim_backend": backend.name, "device": backend.device}
        with make(env_id, num_envs=episodes, max_episode_steps=limit, **where) as env:
            result = score(env, Expert(env), episodes)
        steps = [outcome.steps_to_success for outcome in result.episodes if outcome.steps_to_success is not None]
        rows.append(
            {
                "task": env_id,
                "expert's_limit": limit,
                "success_once": result.success_once,
                "task's_limit": task.max_episode_steps,
                "success_once_within_it": sum(count <= task.max_episode_steps for count in steps) / episodes,
            }
        )
    return rows
