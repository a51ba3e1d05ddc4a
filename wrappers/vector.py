"""Auto-reset and episode metrics."""

import copy
import os
import sys
from pathlib import Path
from typing import Any, cast

import gymnasium
import torch
from gymnasium.vector import AutoresetMode, VectorEnv

from manibench.envs import BatchedEnv, UsageError, make
from manibench.envs.core.absent import AbsentAttributes
from manibench.envs.factory import ARGUMENTS_OF_MAKE
from manibench.envs.native.settings import MEANINGLESS_ARGUMENTS
from manibench.envs.utils.errors import check_choice
from manibench.envs.utils.plain import plain
from manibench.envs.utils.tensors import owned, tree_map
from manibench.wrappers.base import current_observation, wrappers_of
from manibench.wrappers.divergence import flag_divergence, save_dumps
from manibench.wrappers.metrics import EpisodeMetrics

_ATTRIBUTES = ("num_envs", "render_mode", "max_episode_steps", "reconfiguration_freq", "sim_backend")


class ManiSkillVectorEnv(VectorEnv, AbsentAttributes):
    """A Gymnasium vector env that resets each env in the step in which its episode ends.

    That step returns the new episode's first observation. Its `info` holds `final_observation` and `final_info`, from
    before the reset and for all envs, and the mask `_final_info` of the envs that ended. `final_obs` and `_final_obs`
    are Gymnasium's names for the same.

    Args:
        env: an env, or an id to pass to `make` with `num_envs` and `kwargs`. Beside an env, `kwargs` may still name
            arguments of `make`, as ManiSkill's older scripts do; one that the env was not made with gets a warning.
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
        if not isinstance(env, str):
            _check_arguments_of_make(
                cast(BatchedEnv, env.unwrapped), kwargs | {"num_envs": num_envs} if num_envs != 1 else kwargs
            )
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
        """As the env's own. Gymnasium's option `reset_mask` is another name for `env_idx`."""
        if options is not None and "reset_mask" in options:
            options = {"env_idx" if name == "reset_mask" else name: value for name, value in options.items()}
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
            final = {"final_observation": observation, "final_obs": observation, "final_info": info}
            observation, info = self.reset(options={"env_idx": self.ended, "reuse_images": True})
            info |= final | dict.fromkeys(("_final_observation", "_final_obs", "_final_info", "_elapsed_steps"), done)
        for tensor in (reward, terminated, truncated):
            _let_numpy_treat_as_array(tensor)
        return observation, reward, terminated, truncated, info

    def snapshot(self) -> dict[str, Any]:
        """The env's `snapshot`, the metrics of the episodes under way, and each wrapper's `state_dict()`, if any."""
        snapshot = {"env": self.base_env.snapshot(), "metrics": owned(self._metrics.totals)}
        if wrappers := self._wrappers_with_state():
            snapshot["wrappers"] = {i: copy.deepcopy(wrapper.state_dict()) for i, wrapper in enumerate(wrappers)}
        return snapshot

    def restore(self, snapshot: dict[str, Any]) -> Any:
        """Returns the observation."""
        if "env" not in snapshot:
            raise UsageError(f"The vector env's snapshot has the keys env and metrics, got {list(snapshot)}.")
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


def _check_arguments_of_make(env: BatchedEnv, arguments: dict[str, Any]) -> None:
    own = ("auto_reset", "ignore_terminations", "record_metrics", "recover", "dump_dir")
    for name, value in arguments.items():
        check_choice("argument", name, dict.fromkeys([*own, *ARGUMENTS_OF_MAKE, *env.env_kwargs]))
        actual = getattr(env, name) if name in _ATTRIBUTES else env.env_kwargs.get(name)
        if name not in MEANINGLESS_ARGUMENTS and value is not None and plain(value) != actual:
            print(f"Warning: {name}={value!r} changes nothing in an env that is made already.", file=sys.stderr)


def _let_numpy_treat_as_array(tensor: torch.Tensor) -> None:
    """Gymnasium's vector wrappers do `array += rewards` and `np.sum(np.logical_or(terminated, truncated))`.

    Both raise on a tensor, as NumPy leaves the first to torch, and makes a tensor of the second's inner result.
    """
    vars(tensor).update(__array_priority__=-1.0, __array_wrap__=None)
