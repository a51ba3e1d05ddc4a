"""What `gymnasium.make_vec` builds."""

from typing import Any

import numpy as np
from gymnasium.vector.utils import batch_space
from torch import Tensor

from manibench.envs.utils.tensors import tree_map
from manibench.wrappers.vector import ManiSkillVectorEnv


class NumpyVectorEnv(ManiSkillVectorEnv):
    """A `ManiSkillVectorEnv` that returns NumPy arrays, as Gymnasium's own vector envs do.

    `info["final_obs"]` is an object array, with an observation for each env that ended and None for the others.
    """

    @property
    def action_space(self) -> Any:  # type: ignore[override]
        """Batched, even with one env."""
        return super().action_space if self.num_envs > 1 else self._batch_of_one

    def __init__(self, env_id: str, num_envs: int = 1, **kwargs: Any) -> None:
        super().__init__(env_id, num_envs, **kwargs)
        self._batch_of_one = batch_space(self.single_action_space, 1)

    def reset(self, *, seed: Any = None, options: dict[str, Any] | None = None) -> tuple[Any, dict[str, Any]]:
        observation, info = super().reset(seed=seed, options=options)
        return _as_numpy(observation), _as_numpy(info)

    def step(self, actions: Any) -> tuple[Any, Any, Any, Any, dict[str, Any]]:
        observation, reward, terminated, truncated, info = map(_as_numpy, super().step(actions))
        if "final_obs" in info:
            info["final_obs"] = np.full(self.num_envs, None, dtype=object)
            for env in self.ended.tolist():
                info["final_obs"][env] = tree_map(lambda rows, env=env: rows[env].copy(), info["final_observation"])
        return observation, reward, terminated, truncated, info

    def render(self) -> Any:
        """A tuple with a frame for each env."""
        return tuple(_as_numpy(super().render()))


def _as_numpy(tree: Any) -> Any:
    return tree_map(lambda leaf: leaf.cpu().numpy() if isinstance(leaf, Tensor) else leaf, tree)
