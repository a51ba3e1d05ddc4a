"""The part of `mani_skill.utils.gym_utils` that training scripts use."""

from typing import Any

__all__ = ["find_max_episode_steps_value"]


def find_max_episode_steps_value(env: Any) -> int:
    """The time limit of an env under any wrappers."""
    return env.unwrapped.max_episode_steps
