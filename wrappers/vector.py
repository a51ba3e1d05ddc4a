"""Auto-reset and episode metrics."""

import copy
import os
from pathlib import Path
from typing import Any, cast

import gymnasium
import torch
from gymnasium.vector import AutoresetMode, VectorEnv

from manibench.envs import BatchedEnv, make
from manibench.envs.utils.tensors import owned, tree_map
from manibench.wrappers.base import current_observation, wrappers_of
from manibench.wrappers.divergence import flag_divergence, save_dumps
from manibench.wrappers.metrics import EpisodeMetrics


class ManiSkillVectorEnv(VectorEnv):
    """A Gymnasium vector env that resets each env in the step in which its episode ends.

    That step returns the new episode's first observation. Its `info` holds `final_observation` and `final_info`, from
    before the reset and for all envs, and the mask `_final_info` of the envs that ended.

    Args:
        env: an env, or an id to pass to `make` with `num_envs` and `kwargs`.
        auto_reset: whether to reset at all.
        ignore_terminations: let episodes run to the time limit even after success.
        record_metrics: put `success_once`, `return`, `episode_len` and `reward` (the mean) in `info["episode"]`, and
            with `ignore_terminations` also `success_at_end`. A task that can fail has `fail_*` as well.
        recover: let an env whose simulation diverges, or whose reward or observation is not finite, be truncated with
            a reward of 0, in place of a `SimulationError`. `info["diverged"]` marks it. On `mujoco_warp`, so is the
            rare env that has more constraint rows than `njmax`.
        dump_dir: with `recover`, where the first few such steps are saved, as trajectories that can be replayed.
    """

    def __init__(
        self,
        env: gymnasium.Env | str,
        num_envs: int = 1,
        auto_reset: bool = True,
        ignore_terminations: bool = False,
        record_metrics: bool = False,
        *,
        recover: bool = False,
        dump_dir: str | os.PathLike[str] | None = None,
        **kwargs: Any,
    ) -> None:
        self._env = make(env, num_envs=num_envs, **kwargs) if isinstance(env, str) else env
        self.num_envs, self.device = self.base_env.num_envs, self.base_env.device
        self.auto_reset, self.ignore_terminations, self.record_metrics = auto_reset, ignore_terminations, record_metrics
        self.spec, self.render_mode = self._env.spec, self._env.render_mode
        mode = AutoresetMode.SAME_STEP if auto_reset else AutoresetMode.DISABLED
        self.metadata = {**self._env.metadata, "autoreset_mode": mode}
        self.single_observation_space = self._env.get_wrapper_attr("single_observation_space")
        self.single_action_space = self._env.get_wrapper_attr("single_action_space")
        self.ended = torch.empty(0, dtype=torch.int64, device="cpu")
        """The indices, on the CPU, of the envs whose episodes ended in the last step."""
        self.base_env.recovers, self._dump_dir = recover, dump_dir
        self._metrics = EpisodeMetrics(self.num_envs, self.device, ignore_terminations)

    @property
    def env(self) -> gymnasium.Env:
        """The batched env inside, with its wrappers."""
        return self._env

    @property
    def base_env(self) -> BatchedEnv:
        return cast(BatchedEnv, self._env.unwrapped)

    @property
    def unwrapped(self) -> Any:
        return self.base_env

    @property
    def observation_space(self) -> gymnasium.Space:  # type: ignore[override]
        return self._env.observation_space

    @property
    def action_space(self) -> gymnasium.Space:  # type: ignore[override]
        return self._env.action_space

    def reset(self, *, seed: Any = None, options: dict[str, Any] | None = None) -> tuple[Any, dict[str, Any]]:
        result = self._env.reset(seed=seed, options=options)
        self._metrics.reset(self.base_env.mask_of((options or {}).get("env_idx")))
        return result

    def step(self, actions: Any) -> tuple[Any, Any, Any, Any, dict[str, Any]]:
        observation, reward, terminated, truncated, info = cast(Any, self._env.step(actions))
        if self.base_env.recovers:
            info["diverged"] = diverged = flag_divergence(self.base_env, observation, reward)
            reward, terminated, truncated = (
                reward.masked_fill(diverged, 0),
                terminated & ~diverged,
                truncated | diverged,
            )
        if self.record_metrics:
            info["episode"] = self._metrics.record(reward, info)
        if self.ignore_terminations:
            terminated = torch.zeros_like(terminated)
        done = terminated | truncated
        self.ended = self.base_env.check_faults(done)  # The one place in a step that waits for a GPU.
        if self._dump_dir is not None and len(self.base_env.diverged):
            save_dumps(self.base_env, actions, Path(self._dump_dir))
        if self.auto_reset and len(self.ended):
            final = {"final_observation": observation, "final_info": info}
            observation, info = self.reset(options={"env_idx": self.ended, "reuse_images": True})
            info |= final | dict.fromkeys(("_final_observation", "_final_info", "_elapsed_steps"), done)
        return observation, reward, terminated, truncated, info

    def snapshot(self) -> dict[str, Any]:
        """The env's `snapshot`, the metrics of the episodes under way, and each wrapper's `state_dict()`, if any."""
        snapshot = {"env": self.base_env.snapshot(), "metrics": owned(self._metrics.totals)}
        if wrappers := self._wrappers_with_state():
            snapshot["wrappers"] = {i: copy.deepcopy(wrapper.state_dict()) for i, wrapper in enumerate(wrappers)}
        return snapshot

    def restore(self, snapshot: dict[str, Any]) -> Any:
        """Returns the observation."""
        self.base_env.restore(snapshot["env"])
        tree_map(torch.Tensor.copy_, self._metrics.totals, snapshot["metrics"])
        wrappers = self._wrappers_with_state()
        for i, state in snapshot.get("wrappers", {}).items():
            wrappers[i].load_state_dict(state)
        return current_observation(self._env)

    def _wrappers_with_state(self) -> list[Any]:
        return [wrapper for wrapper in wrappers_of(self._env) if hasattr(wrapper, "state_dict")]

    def render(self) -> Any:
        return self._env.render()

    def call(self, name: str, *args: Any, **kwargs: Any) -> Any:
        return self._env.get_wrapper_attr(name)(*args, **kwargs)

    def close_extras(self, **kwargs: Any) -> None:
        self._env.close()
