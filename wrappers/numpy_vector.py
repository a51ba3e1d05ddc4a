"""What `gymnasium.make_vec` builds."""

from typing import Any

import numpy as np
from gymnasium.vector import AutoresetMode
from gymnasium.vector.utils import batch_space

from manibench.envs import UsageError
from manibench.envs.utils.errors import check_choice
from manibench.envs.utils.tensors import tree_map
from manibench.wrappers.conventions import as_numpy, with_usual_names
from manibench.wrappers.vector import ManiSkillVectorEnv


class NumpyVectorEnv(ManiSkillVectorEnv):
    """A `ManiSkillVectorEnv` that returns NumPy arrays, as Gymnasium's own vector envs do, in any `autoreset_mode`.

    Each entry of `info` has a row for each env, and a mask under `_KEY` of the envs that it is about.
    `info["final_obs"]` is an object array, with an observation for each env that ended and None for the others.
    """

    @property
    def action_space(self) -> Any:  # type: ignore[override]
        """Batched, even with one env."""
        return super().action_space if self.num_envs > 1 else self._batch_of_one

    def __init__(
        self, env_id: str, num_envs: int = 1, *, autoreset_mode: AutoresetMode | str | None = None, **kwargs: Any
    ) -> None:
        self.autoreset_mode = _choose_mode(autoreset_mode, kwargs.pop("auto_reset", None))
        super().__init__(env_id, num_envs, auto_reset=False, **kwargs)
        self.metadata["autoreset_mode"] = self.autoreset_mode
        self._batch_of_one = batch_space(self.single_action_space, 1)
        self._is_over = np.zeros(self.num_envs, bool)
        """The envs whose episodes have ended, and that have not been reset since."""

    def reset(self, *, seed: Any = None, options: dict[str, Any] | None = None) -> tuple[Any, dict[str, Any]]:
        if isinstance(seed, list) and all(each is None for each in seed):
            seed = None
        observation, info = super().reset(seed=seed, options=options)
        chosen = (options or {}).get("reset_mask", (options or {}).get("env_idx"))
        mask = self.base_env.mask_of(chosen).cpu().numpy()
        self._is_over &= ~mask
        return as_numpy(observation), _masked(with_usual_names(as_numpy(info)), mask)

    def step(self, actions: Any) -> tuple[Any, Any, Any, Any, dict[str, Any]]:
        observation, reward, terminated, truncated, info = map(as_numpy, super().step(actions))
        # The envs step together, so those that wait for their reset take a step too, which is thrown away.
        waiting = self._is_over & (self.autoreset_mode == AutoresetMode.NEXT_STEP)
        reward[waiting], terminated[waiting], truncated[waiting] = 0, False, False
        done = terminated | truncated
        self._is_over = done.copy()
        info = _masked(with_usual_names(info), ~waiting)
        if "episode" in info:
            info["_episode"] = done.copy()
        if waiting.any():
            observation, info = self._restart(waiting, info)
        elif self.autoreset_mode == AutoresetMode.SAME_STEP and done.any():
            final = {"final_obs": _each_envs(observation, done), "final_observation": observation, "final_info": info}
            # Gymnasium's `RecordEpisodeStatistics` wants the key "episode" for itself.
            going_on = {key: value for key, value in info.items() if key not in ("episode", "_episode")}
            observation, info = self._restart(done, going_on)
            info |= final | {f"_{key}": done.copy() for key in final}
        return observation, reward, terminated, truncated, info

    def render(self) -> Any:
        """A tuple with a frame for each env."""
        return tuple(as_numpy(super().render()))

    def _restart(self, mask: np.ndarray, info: dict[str, Any]) -> tuple[Any, dict[str, Any]]:
        """Reset these envs. The others keep their rows of the step's `info`."""
        observation, fresh = self.reset(options={"env_idx": mask, "reuse_images": True})
        masks = {key: (info.get(key, False) & ~mask) | fresh.get(key, False) for key in info | fresh if key[0] == "_"}
        return observation, info | fresh | masks


def with_next_step_resets(env_id: str, num_envs: int = 1, **kwargs: Any) -> NumpyVectorEnv:
    """By default it resets as Gymnasium's own vector envs do."""
    default: dict[str, Any] = {} if "auto_reset" in kwargs else {"autoreset_mode": AutoresetMode.NEXT_STEP}
    return NumpyVectorEnv(env_id, num_envs, **default | kwargs)


def _choose_mode(given: AutoresetMode | str | None, auto_reset: bool | None) -> AutoresetMode:
    if given is None:
        return AutoresetMode.DISABLED if auto_reset is False else AutoresetMode.SAME_STEP
    name = given.value if isinstance(given, AutoresetMode) else given
    mode = AutoresetMode(check_choice("autoreset_mode", name, [each.value for each in AutoresetMode]))
    if auto_reset not in (None, mode != AutoresetMode.DISABLED):
        raise UsageError(f"auto_reset={auto_reset} contradicts autoreset_mode={mode.value!r}. Leave it out.")
    return mode


def _masked(info: dict[str, Any], mask: np.ndarray) -> dict[str, Any]:
    """With a row for each env in every entry, and `mask` beside each."""
    result = {}
    for key, value in info.items():
        if isinstance(value, dict):
            value = _masked(value, mask)
        elif np.ndim(value) == 0:
            value = np.full(len(mask), value)
        result[key], result[f"_{key}"] = value, mask.copy()
    return result


def _each_envs(observation: Any, mask: np.ndarray) -> np.ndarray:
    objects = np.full(len(mask), None, dtype=object)
    for env in np.flatnonzero(mask):
        objects[env] = tree_map(lambda rows, env=env: rows[env].copy(), observation)
    return objects
