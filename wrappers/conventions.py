"""What Gymnasium's and Stable-Baselines3's tools expect of an env's results."""

from typing import Any

from torch import Tensor

from manibench.envs.utils.tensors import tree_map


def as_numpy(tree: Any) -> Any:
    return tree_map(lambda leaf: leaf.cpu().numpy() if isinstance(leaf, Tensor) else leaf, tree)


def with_usual_names(info: dict[str, Any]) -> dict[str, Any]:
    """Success is also `is_success`, and an episode's return and length are also its `r` and `l`."""
    info = dict(info)
    if "success" in info:
        info["is_success"] = info["success"]
    if "episode" in info:
        episode = info["episode"]
        info["episode"] = episode | {"r": episode["return"], "l": episode["episode_len"]}
    return info
