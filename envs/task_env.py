"""Runs one of our tasks: action, controller, physics, then the task's terms and the cameras."""

from collections.abc import Collection, Mapping
from typing import Any

import mujoco
import torch
from torch import Tensor

from manibench.envs.base import DEFAULT_SEED, BatchedEnv
from manibench.envs.errors import UsageError, check_choice
from manibench.envs.machine import one_torch_thread
from manibench.envs.modes import ObsMode
from manibench.envs.physics.base import Physics
from manibench.envs.physics.model import build_spec
from manibench.envs.physics.mujoco_cpu import MujocoCpu
from manibench.envs.rendering.rig import CameraImages, CameraRig
from manibench.envs.robots.controllers import Controller
from manibench.envs.scene import Scene
from manibench.envs.seeding import EpisodeRandom, Seed
from manibench.envs.settings import EnvSettings
from manibench.envs.tasks.task import Task, Terms
from manibench.envs.tensors import flatten, leaves, tree_map
from manibench.envs.world import StateDict, World

_RESET_OPTIONS = ("env_idx", "reconfigure", "reset_to_env_states", "reuse_images")


class TaskEnv(BatchedEnv):
    def __init__(self, task: Task, settings: EnvSettings) -> None:
        super().__init__(settings.num_envs, settings.backend.device, settings.render_mode)
        self._world: World | None = None
        self.task, self.task_version = task, task.version
        self.sim_backend, self.reward_mode = settings.backend.name, settings.reward_mode
        self.obs_mode, self._obs_mode = settings.obs_mode, ObsMode.parse(settings.obs_mode)
        self.sim_freq, self.control_freq = settings.sim_freq, settings.control_freq
        self.max_episode_steps, self.reconfiguration_freq = settings.max_episode_steps, settings.reconfiguration_freq
        self.metadata = {**self.metadata, "render_fps": self.control_freq}

        robot = task.robot()
        self.control_mode = settings.control_mode
        self._controller = Controller(robot.control_modes[self.control_mode], robot.articulation.joints, self.device)
        self.single_action_space = self._controller.action_space
        scene = Scene((robot.articulation,), task.actors())
        self.segmentation_id_map = {index + 1: body for index, body in enumerate(scene.bodies)}
        threads = settings.num_threads if self.sim_backend == "mujoco_cpu" else None
        self._sensors = CameraRig(scene, settings.sensors, self.device, antialias=False, num_threads=threads)
        self._viewers = CameraRig(scene, settings.render_cameras, self.device, antialias=True, num_threads=threads)
        spec = build_spec(scene, 1 / self.sim_freq)
        self._world = World(scene, robot, spec.compile(), _physics(spec, settings))
        self.faults = self._world.physics.faults

        self._resets = 0
        self._last_images: tuple[CameraImages, list[int]] | None = None
        self.update_obs_space(self.reset(seed=DEFAULT_SEED)[0])

    @property
    def world(self) -> World:
        if self._world is None:
            raise UsageError("This env is closed.")
        return self._world

    @one_torch_thread()
    def reset(self, seed: Seed | None = None, options: Mapping[str, Any] | None = None) -> tuple[Any, dict[str, Any]]:
        """Start new episodes, and observe every env.

        A seed starts an env's sequence of episodes; without one, the env goes on to the next episode of its sequence.

        Options:
            env_idx: reset only these envs.
            reset_to_env_states: `{"env_states": state}` starts from a state, with a row for each env that is reset.
            reconfigure: reported in `info`. No task has anything to rebuild.
            reuse_images: copy the other envs' images from the last observation, which the caller has not changed.
        """
        options = {check_choice("reset option", key, _RESET_OPTIONS): value for key, value in (options or {}).items()}
        world, index = self.world, self.indices(options.get("env_idx"))
        if "reset_to_env_states" in options:
            state = world.checked_state(self._unflatten_state(options["reset_to_env_states"]["env_states"]), index)
            world.set_state(state, mask := self._start_episodes(index, seed))
        else:
            with world.editing(mask := self._start_episodes(index, seed)):
                self.task.reset(world, EpisodeRandom(self._seeds, self._episodes))

        info = self.get_info()
        observation = self._observe(info, mask if options.get("reuse_images") else None)
        due = self.reconfiguration_freq > 0 and self._resets % self.reconfiguration_freq == 0
        self._resets += 1
        return observation, info | {"reconfigure": bool(options.get("reconfigure")) or due}

    @one_torch_thread()
    def step(self, action: Any) -> tuple[Any, Tensor, Tensor, Tensor, dict[str, Any]]:  # type: ignore[override]
        """Apply actions [num_envs, action size] for one control step. With None the drives keep their targets."""
        world = self.world
        if action is not None:
            action = self._checked_action(action, self._controller.action_space)
            world.robot.set_drive_targets(self._controller.targets(action, world.robot.qpos))
        world.physics.step()
        if self.device.type == "cpu":
            self.check_faults()
        self.elapsed_steps += 1

        info = self.get_info()
        reward, terms = self._reward(action, info)
        truncated = self.elapsed_steps >= self.max_episode_steps
        return self._observe(info), reward, info["success"].clone(), truncated, info | {"reward_terms": terms}

    def evaluate(self) -> Terms:
        return self.task.evaluate(self.world)

    def get_info(self) -> dict[str, Any]:
        return {"elapsed_steps": self.elapsed_steps.clone(), **self.evaluate()}

    def get_obs(self, info: Terms | None = None) -> Any:
        return self._observe(info or self.get_info())

    def get_reward(self, obs: Any, action: Tensor | None, info: Terms) -> Tensor:
        return self._reward(action, info)[0]

    def get_state_obs(self) -> Tensor:
        return flatten(self._measure(self.get_info(), ground_truth=True))

    def get_state_dict(self) -> StateDict:
        return self.world.get_state_dict()

    def set_state_dict(self, state: Mapping[str, Any], env_idx: Any = None) -> None:
        index = self.indices(env_idx)
        self.world.set_state(self.world.checked_state(state, index), self._mask(index))
        self._last_images = None

    def close(self) -> None:
        if self._world is not None:
            self._sensors.close()
            self._viewers.close()
            self._world.physics.close()
        self._world = self._last_images = None

    def _camera_names(self) -> tuple[list[str], list[str]]:
        return list(self._viewers.cameras), list(self._sensors.cameras)

    def _capture(self, env_idx: Tensor, names: Collection[str]) -> CameraImages:
        poses, kinds = self.world.physics.body_poses[env_idx], self._obs_mode.images or ("rgb", "depth")
        return self._viewers.draw(poses, ("rgb",), names) | self._sensors.draw(poses, kinds, names)

    def _reward(self, action: Tensor | None, info: Terms) -> tuple[Tensor, Terms]:
        if self.reward_mode == "none":
            return torch.zeros(self.num_envs, dtype=torch.float32, device=self.device), {}
        if self.reward_mode == "sparse":
            return info["success"].float(), {}
        terms = self.task.reward_terms(self.world, action, info)
        if self.reward_mode == "normalized_dense":
            terms = {name: term / self.task.max_reward for name, term in terms.items()}
        first, *others = terms.values()
        return sum(others, first.clone()), terms

    def _measure(self, info: Terms, *, ground_truth: bool) -> dict[str, Terms]:
        """Everything in an observation but the images, as views."""
        robot, extra = self.world.robot, self.task.observe(self.world, info)
        if ground_truth:
            extra |= self.task.observe_state(self.world, info)
        return {"agent": {"qpos": robot.qpos, "qvel": robot.qvel}, "extra": extra}

    def _observe(self, info: Terms, changed: Tensor | None = None) -> Any:
        mode = self._obs_mode
        if not mode.state and not mode.images:
            return {}
        measured = self._measure(info, ground_truth=mode.state)
        values: Any = flatten(measured) if mode.flat else tree_map(lambda view: view.contiguous().clone(), measured)
        if not mode.images:
            return values
        cameras = {"sensor_param": self._sensors.parameters(self.num_envs), "sensor_data": self._sense(changed)}
        return cameras | {"state": values} if mode.flat else values | cameras

    def _sense(self, changed: Tensor | None) -> CameraImages:
        """The sensors' images. Given a mask of changed envs, the rest are copied from the last images if possible."""
        previous = None
        if changed is not None and self._last_images is not None:
            images, versions = self._last_images
            previous = images if versions == _versions(images) else None
        poses = self.world.physics.body_poses
        images = self._sensors.draw(poses, self._obs_mode.images, changed=changed, previous=previous)
        self._last_images = None if torch.is_inference_mode_enabled() else (images, _versions(images))
        return tree_map(lambda image: image, images)  # In dicts of its own, which the caller may edit.


def _physics(spec: mujoco.MjSpec, settings: EnvSettings) -> Physics:
    substeps = settings.sim_freq // settings.control_freq
    if settings.backend.name == "mujoco_cpu":
        return MujocoCpu(spec, settings.num_envs, substeps, settings.num_threads)
    from manibench.envs.physics.mujoco_warp import MujocoWarp

    return MujocoWarp(spec, settings.num_envs, substeps, settings.backend.device, settings.nconmax, settings.njmax)


def _versions(images: CameraImages) -> list[int]:
    """Torch counts in-place changes, such as those of a wrapper that augments the images."""
    return [image._version for image in leaves(images)]
