"""The adapter."""

import importlib.metadata
import os
from collections.abc import Collection, Mapping
from types import SimpleNamespace
from typing import Any

from gymnasium import spaces
from torch import Tensor

from manibench.envs.core.backend import Backend
from manibench.envs.core.base import DEFAULT_SEED, BatchedEnv
from manibench.envs.core.seeding import Seed
from manibench.envs.core.states import merged_state
from manibench.envs.maniskill.hosts import Host, LocalHost
from manibench.envs.rendering.rig import CameraImages
from manibench.envs.utils.errors import UsageError, check_int, check_mapping
from manibench.envs.utils.machine import check_not_forked
from manibench.envs.utils.tensors import tree_map


class ManiSkillEnv(BatchedEnv):
    """ManiSkill simulates and renders. The episode clocks and the seeds are kept here, one for each env."""

    def __init__(self, host: Host, backend: Backend, num_envs: int, render_mode: str | None, limit: int | None) -> None:
        super().__init__(num_envs, backend.device, render_mode)
        self._host: Host | None = host
        self._owner = os.getpid()
        self.draws_envs_singly = not isinstance(host, LocalHost)
        self._description = described = host.description
        self.sim_backend, self.task_version = backend.name, f"mani-skill {importlib.metadata.version('mani-skill')}"
        self.obs_mode, self.reward_mode = described["obs_mode"], described["reward_mode"]
        self.control_mode, self.single_action_space = described["control_mode"], described["single_action_space"]
        self.sim_freq, self.control_freq = described["sim_freq"], described["control_freq"]
        self.reconfiguration_freq = described["reconfiguration_freq"]
        self.segmentation_id_map = {
            index: SimpleNamespace(name=name) for index, name in described["body_names"].items()
        }
        self.metadata = {**self.metadata, "render_fps": self.control_freq}
        self.max_episode_steps = check_int("max_episode_steps", limit or described["max_episode_steps"])
        self.task_time_limit = described["max_episode_steps"]
        # ManiSkill has reset itself already. Doing it again may rebuild the scene, but gives each env its own seed.
        self.update_obs_space(self.reset(seed=DEFAULT_SEED)[0])

    def reset(self, seed: Seed | None = None, options: Mapping[str, Any] | None = None) -> tuple[Any, dict[str, Any]]:
        """As on the MuJoCo backends. Options other than ours go to the task."""
        options = {
            key: value for key, value in check_mapping("options", options or {}).items() if key != "reuse_images"
        }
        env_idx = options.pop("env_idx", None)
        index = self.indices(env_idx)
        reconfigures = options.get("reconfigure") or self.reconfiguration_freq
        if reconfigures and isinstance(self._host, LocalHost) and 0 < len(index) < self.num_envs:
            raise UsageError(
                "physx_cuda rebuilds all its scenes together or not at all. To reset only some envs, make the env with "
                "reconfiguration_freq=0."
            )
        rows: dict[str, Any] = {}
        if "reset_to_env_states" in options:
            start = self._start_state(options.pop("reset_to_env_states"))
            rows["states"] = self._all_rows(start, self.distinct_indices(env_idx))
        rows["mask"] = self._start_episodes(index, seed)
        # A batched ManiSkill env has one generator for all its scenes, so it is seeded only when the user asks.
        if seed is not None or not isinstance(self._host, LocalHost):
            rows["seeds"] = self.episode_seeds()[:, 2]
        result = self._call("reset", rows, options)
        reconfigured = bool(result["reconfigured"].any())
        return result["observation"], self._info(result) | {"reconfigure": reconfigured}

    def step(self, action: Any) -> tuple[Any, Tensor, Tensor, Tensor, dict[str, Any]]:  # type: ignore[override]
        result = self._call("step", self._action_rows(action))
        self.elapsed_steps += 1
        truncated = self.elapsed_steps >= self.max_episode_steps
        return result["observation"], result["reward"], result["terminated"], truncated, self._info(result)

    def get_obs(self) -> Any:
        return self._call("observe")["observation"]

    def get_state_obs(self) -> Tensor:
        return self._call("get_state_obs")

    def get_reward(self, obs: Any, action: Any, info: Any) -> Tensor:
        return self._call("get_reward", self._action_rows(action))

    def evaluate(self) -> dict[str, Tensor]:
        return self._call("evaluate")

    def get_state_dict(self) -> dict[str, Any]:
        return self._call("get_state_dict")

    def set_state_dict(self, state: Mapping[str, Any], env_idx: Any = None) -> None:
        index = self.distinct_indices(env_idx)
        self._call("set_state_dict", {"mask": self.mask_of(index), "states": self._all_rows(state, index)})
        self._note_edit(self.mask_of(index))

    def close(self) -> None:
        host, self._host = self._host, None
        if host is not None and os.getpid() == self._owner:  # A fork must not end its parent's workers.
            host.close()

    def _camera_names(self) -> tuple[list[str], list[str]]:
        return self._description["render_cameras"], self._description["sensors"]

    def _capture(self, env_idx: Tensor, names: Collection[str]) -> CameraImages:
        drawn, order = env_idx.unique(return_inverse=True)
        return tree_map(lambda image: image[order], self._call("capture", {"mask": self.mask_of(drawn)}, list(names)))

    def _call(self, method: str, rows: dict[str, Any] | None = None, *arguments: Any) -> Any:
        if self._host is None:
            raise UsageError("This env is closed.")
        check_not_forked(self._owner)
        return self._host.call(method, rows, *arguments)

    def _info(self, result: dict[str, Any]) -> dict[str, Any]:
        return result["info"] | {"elapsed_steps": self.elapsed_steps.clone()}

    def _action_rows(self, action: Any) -> dict[str, Any]:
        if action is None:
            return {}
        space = self.single_action_space
        flat = self._checked_action(action, space)
        if not isinstance(space, spaces.Dict):
            return {"action": flat}
        parts = flat.split([spaces.flatdim(part) for part in space.values()], dim=1)
        return {"action": dict(zip(space, parts, strict=True))}

    def _all_rows(self, state: Mapping[str, Any], index: Tensor) -> dict[str, Any]:
        """The current state of every env, with the given rows in place of the envs `index`."""
        return merged_state(self.get_state_dict(), state, index)
