"""How often the scripted experts succeed."""

from typing import Any

import torch

from manibench.envs import Expert, make
from manibench.envs.core.backend import Backend
from manibench.envs.tasks import TASKS


def measure_experts(backend: Backend, episodes: int) -> list[dict[str, Any]]:
    """Under each task's default control mode, within the expert's own time limit and within the task's."""
    rows = []
    for env_id in sorted(TASKS):
        with make(env_id, num_envs=episodes, sim_backend=backend.name, device=backend.device) as env:
            env.reset(seed=0)
            expert, limit = Expert(env), TASKS[env_id].expert_steps or env.max_episode_steps
            solved_at = torch.full((episodes,), limit + 1, device=env.device)
            for step in range(1, limit + 1):
                solved_at = torch.where(env.step(expert())[4]["success"], solved_at.clamp(max=step), solved_at)
                if (solved_at <= limit).all():
                    break
        rows.append(
            {
                "task": env_id,
                "expert's_limit": limit,
                "success_once": (solved_at <= limit).float().mean().item(),
                "task's_limit": env.max_episode_steps,
                "success_once_within_it": (solved_at <= env.max_episode_steps).float().mean().item(),
            }
        )
    return rows
