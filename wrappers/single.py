"""One env with Gymnasium's plain NumPy interface."""

from typing import Any

import gymnasium
from torch import Tensor

from manibench.envs.utils.errors import UsageError
from manibench.envs.utils.tensors import tree_map
from manibench.wrappers.base import BatchedWrapper
from manibench.wrappers.conventions import with_usual_names
from manibench.wrappers.metrics import EpisodeMetrics


class CPUGymWrapper(BatchedWrapper, gymnasium.utils.RecordConstructorArgs):
    """For libraries such as Stable-Baselines3: no batch axis, NumPy arrays, and Python numbers for scalars.

    Apply it after the batched wrappers. `info` has `success` as `is_success` too. The options are those of
    `ManiSkillVectorEnv`, but `info["episode"]` comes only at an episode's last step, and also has `r` and `l`.
    """

    def __init__(self, env: gymnasium.Env, ignore_terminations: bool = False, record_metrics: bool = False) -> None:
        options = {"ignore_terminations": ignore_terminations, "record_metrics": record_metrics}
        gymnasium.utils.RecordConstructorArgs.__init__(self, **options)
        super().__init__(env)
        if self.num_envs != 1:
            raise UsageError(f"CPUGymWrapper takes one env, got num_envs={self.num_envs}. Use ManiSkillVectorEnv.")
        self.observation_space, self.action_space = self.single_observation_space, self.single_action_space
        self.ignore_terminations, self.record_metrics = ignore_terminations, record_metrics
        self._metrics = EpisodeMetrics(1, self.device, ignore_terminations)

    def reset(self, *, seed: Any = None, options: dict[str, Any] | None = None) -> tuple[Any, dict[str, Any]]:  # type: ignore[override]
        observation, info = super().reset(seed, options)
        self._metrics.reset(self.base_env.mask_of(None))
        return _unbatched(observation), _plain_info(info)

    def step(self, action: Any) -> tuple[Any, float, bool, bool, dict[str, Any]]:
        observation, reward, terminated, truncated, info = super().step(action)
        ended = bool(terminated) and not self.ignore_terminations
        if self.record_metrics:
            episode = self._metrics.record(reward, info)
            if ended or truncated:
                info["episode"] = episode
        return _unbatched(observation), float(reward), ended, bool(truncated), _plain_info(info)

    def get_obs(self) -> Any:
        return _unbatched(super().get_obs())

    def render(self) -> Any:
        frame: Any = self.env.render()
        return frame.reshape(frame.shape[-3:]).cpu().numpy()


def _unbatched(observation: Any) -> Any:
    return tree_map(lambda tensor: tensor[0].cpu().numpy(), observation)


def _plain_info(info: dict[str, Any]) -> dict[str, Any]:
    return tree_map(_scalar_or_array, with_usual_names(info))


def _scalar_or_array(value: Any) -> Any:
    if not isinstance(value, Tensor):
        return value
    return value.item() if value.ndim == 1 else _unbatched(value)
