"""Which columns of a task's observation and action hold what."""

from collections.abc import Iterator, Mapping
from typing import Any

import numpy as np

from manibench.envs.native.env import TaskEnv


def observation_layout(env: TaskEnv) -> list[dict[str, str]]:
    """The columns under `obs_mode="state"`, and whether an image mode has them too. `env` must have `state_dict`."""
    rows, start = [], 0
    always = set(env.task.observe(env.world, env.get_info()))
    for name, size in _sizes(env.get_obs()):
        group, key, *_ = name.split("/")
        with_images = group == "agent" or key in always
        rows.append({"columns": f"{start}:{start + size}", "name": name, "with_images": "yes" if with_images else "no"})
        start += size
    return rows


def action_layout(env: TaskEnv) -> list[dict[str, str]]:
    rows, start = [], 0
    for uid, controller in env.simulation.controllers.items():
        low, high, first = controller.action_space.low, controller.action_space.high, 0
        for meaning, size in controller.layout:
            bounds = (_numbers(each[first : first + size]) for each in (low, high))
            columns = f"{start + first}:{start + first + size}"
            rows.append({"columns": columns, "robot": uid, "meaning": meaning, "range": " to ".join(bounds)})
            first += size
        start += controller.size
    return rows


def _sizes(tree: Any, path: str = "") -> Iterator[tuple[str, int]]:
    if isinstance(tree, Mapping):
        for key, value in tree.items():
            yield from _sizes(value, f"{path}/{key}" if path else key)
    else:
        yield path, tree[0].numel()


def _numbers(values: np.ndarray) -> str:
    texts = [f"{value:.3g}" for value in values]
    return texts[0] if len(set(texts)) == 1 else f"({', '.join(texts)})"
