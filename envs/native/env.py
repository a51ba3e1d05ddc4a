"""Runs one of our tasks: action, controller, physics, then the task's terms and the cameras."""

import functools
import os
import sys
from collections.abc import Collection, Mapping
from dataclasses import replace
from typing import TYPE_CHECKING, Any

import torch
from torch import Tensor

from manibench.envs.core.base import DEFAULT_SEED, BatchedEnv
from manibench.envs.core.modes import ObsMode
from manibench.envs.core.seeding import Seed
from manibench.envs.native.settings import EnvSettings
from manibench.envs.native.simulation import Simulation, StateDict
from manibench.envs.rendering.distractors import with_distractors
from manibench.envs.rendering.points import as_point_cloud, as_raw_textures
from manibench.envs.rendering.rig import OF_EACH_CAMERA, CameraImages, CameraRig
from manibench.envs.tasks.task import Task, Terms
from manibench.envs.utils.errors import UsageError, check_choice, check_int, check_mapping
from manibench.envs.utils.machine import check_not_forked, one_torch_thread
from manibench.envs.utils.tensors import flatten, leaves, owned, tree_map
from manibench.envs.viewer.moment import Moment
from manibench.envs.world.world import World

if TYPE_CHECKING:
    from manibench.envs.viewer.viewer import Viewer

_RESET_OPTIONS = ("env_idx", "reconfigure", "reset_to_env_states", "reuse_images")


class TaskEnv(BatchedEnv):
    """One of our tasks on a MuJoCo backend, which is what `make` usually returns. `world` is its live scene."""

    def __init__(self, task: Task, settings: EnvSettings) -> None:
        super().__init__(settings.num_envs, settings.backend.device, settings.render_mode)
        self._simulation: Simulation | None = None
        self.task, self.task_version = task, task.version
        self.sim_backend, self.reward_mode = settings.backend.name, settings.reward_mode
        self.obs_mode, self._obs_mode = settings.obs_mode, ObsMode.parse(settings.obs_mode)
        self.sim_freq, self.control_freq = settings.sim_freq, settings.control_freq
        self.max_episode_steps, self.reconfiguration_freq = settings.max_episode_steps, settings.reconfiguration_freq
        self.task_time_limit = task.max_episode_steps
        self.metadata = {**self.metadata, "render_fps": self.control_freq}

        simulation = Simulation(task, settings)
        scene = with_distractors(simulation.world.scene, simulation.randomizer.num_distractors)
        self.control_mode, self.single_action_space = settings.control_mode, simulation.action_space
        self.segmentation_id_map = {index + 1: body for index, body in enumerate(scene.bodies)}
        threads = settings.num_threads if self.sim_backend == "mujoco_cpu" else None
        sensed = replace(scene, actors=tuple(a.invisible() if a.hidden else a for a in scene.actors))
        rig, scenic = functools.partial(CameraRig, device=self.device, num_threads=threads), not settings.plain_views
        self._sensors = rig(sensed, settings.sensors, antialias=False, shadows=settings.enable_shadow)
        self._viewers = rig(scene, settings.render_cameras, antialias=True, shadows=scenic, sky=scenic)
        self._simulation, self.faults = simulation, simulation.physics.faults

        survives_a_fork = self.sim_backend == "mujoco_cpu" and settings.num_threads == 1
        self._owner = None if survives_a_fork else os.getpid()
        self.viewer: Viewer | None = None
        """The page of `render_mode="human"`, once it is served."""
        self._last_reward: tuple[Tensor, Terms] | None = None
        self._last_images: tuple[CameraImages, list[int]] | None = None
        self.update_obs_space(self.reset(seed=DEFAULT_SEED)[0])

    @property
    def simulation(self) -> Simulation:
        if self._simulation is None:
            raise UsageError("This env is closed.")
        if self._owner is not None:
            check_not_forked(self._owner)
        return self._simulation

    @property
    def world(self) -> World:
        return self.simulation.world

    @one_torch_thread()
    def reset(self, seed: Seed | None = None, options: Mapping[str, Any] | None = None) -> tuple[Any, dict[str, Any]]:
        """Start new episodes, and observe every env.

        A seed starts an env's sequence of episodes; without one, the env goes on to the next episode of its sequence.

        Options:
            env_idx: reset only these envs.
            reset_to_env_states: `{"env_states": state}` starts from a state, with a row for each env that is reset.
            reconfigure: draw the task's geometry again. A seed does so too.
            reuse_images: copy the other envs' images from the last observation, which the caller has not changed.
        """
        options = check_mapping("options", options or {})
        for key in options:
            check_choice("reset option", key, _RESET_OPTIONS)
        simulation, env_idx = self.simulation, options.get("env_idx")
        if env_idx is None:
            self._raise_unread_faults()
        if "reset_to_env_states" in options:
            given = self._start_state(options["reset_to_env_states"])
            state = simulation.checked_state(given, self.distinct_indices(env_idx))
            mask = self._start_episodes(env_idx, seed)
            simulation.set_state(state, mask)
            reconfigured = False
        else:
            mask = self._start_episodes(env_idx, seed)
            every = 1 if options.get("reconfigure") else self.reconfiguration_freq
            simulation.reset(mask, self._seeds, self._episodes, reconfigure_every=every)
            reconfigured = self._has_reconfigured(mask, every, is_seeded=seed is not None)

        info = self.get_info()
        observation = self._observe(info, mask if options.get("reuse_images") else None)
        return observation, info | {"reconfigure": reconfigured}

    @one_torch_thread()
    def step(self, action: Any) -> tuple[Any, Tensor, Tensor, Tensor, dict[str, Any]]:  # type: ignore[override]
        """Apply actions [num_envs, action size] for one control step. With None the drives keep their targets."""
        simulation = self.simulation
        if action is not None:
            action = self._checked_action(action, self.single_action_space)
        simulation.step(action, undo_failures=self.recovers)
        self.has_unread_faults = not self.recovers
        if self.device.type == "cpu":
            self._raise_unread_faults()
        self.elapsed_steps += 1
        simulation.finish_step(self._seeds, self._episodes, self.elapsed_steps)

        info = self.get_info()
        reward, terms = self._last_reward = self._reward(action, info)
        truncated = self.elapsed_steps >= self.max_episode_steps
        terminated = info["success"] | info.get("fail", False)
        return self._observe(info), reward, terminated, truncated, info | {"reward_terms": terms}

    def evaluate(self) -> Terms:
        return owned(self.task.evaluate(self.world))

    def get_info(self) -> dict[str, Any]:
        return {"elapsed_steps": self.elapsed_steps.clone(), **self.evaluate()}

    def get_obs(self, info: Terms | None = None) -> Any:
        return self._observe(info or self.get_info())

    def get_reward(self, obs: Any, action: Tensor | None, info: Terms) -> Tensor:
        self._last_reward = self._reward(action, info)
        return self._last_reward[0]

    def get_state_obs(self) -> Tensor:
        return flatten(self._measure(self.get_info(), ground_truth=True))

    def get_state_dict(self) -> StateDict:
        return self.simulation.get_state_dict()

    def set_state_dict(self, state: Mapping[str, Any], env_idx: Any = None) -> None:
        index = self.distinct_indices(env_idx)
        self.simulation.set_state(self.simulation.checked_state(state, index), self.mask_of(index))
        self._note_edit(self.mask_of(index))
        self._last_images = None

    def render(self) -> Any:
        """With `render_mode="human"`, show the env in a browser, and return that `Viewer`.

        Unless `open_viewer` came first, the first call opens one. Outside a notebook, it waits for the page too.
        """
        if self.render_mode != "human":
            return super().render()
        viewer = self.viewer
        if viewer is None:
            viewer = self.open_viewer()
            if "ipykernel" not in sys.modules:
                viewer.wait_for_page()
        viewer.follow()
        return viewer

    def open_viewer(self, port: int | None = None, host: str = "127.0.0.1", num_envs: int = 1) -> "Viewer":
        """Serve the page of `render_mode="human"` until the env is closed, and print its address.

        Args:
            port: by default, the first free one from 8080.
            host: the address to listen on.
            num_envs: how many of the first envs to show side by side.
        """
        from manibench.envs.viewer.server import Server
        from manibench.envs.viewer.viewer import Viewer

        if self.render_mode != "human":
            raise UsageError('The viewer shows what `render()` sends it, so pass render_mode="human" to make().')
        if self.viewer is not None:
            raise UsageError(f"This env already has a viewer, at {self.viewer.url}.")
        capture = functools.partial(self._moment, check_int("num_envs", num_envs, 1, self.num_envs))
        scene = with_distractors(self.world.scene, self.simulation.randomizer.num_distractors)
        server = Server(host, port, title=self.env_kwargs["env_id"])
        self.viewer = Viewer(
            server,
            capture,
            scene=scene,
            camera=next(iter(self._viewers.cameras.values()), None),
            sensors=self._sensors,
            kinds=self._obs_mode.images,
            control_freq=self.control_freq,
        )
        server.announce()
        return self.viewer

    def close(self) -> None:
        if self._owner not in (None, os.getpid()):  # A fork would wait for ever for the parent's threads to end.
            return
        if self._simulation is not None:
            for part in (self.viewer, self._sensors, self._viewers, self._simulation.physics):
                if part is not None:
                    part.close()
        self._simulation = self._last_images = self.viewer = None
        self._raise_unread_faults()

    def _raise_unread_faults(self) -> None:
        """A step on a GPU does not wait to learn of its faults, so they come out here if nothing has read them."""
        if self.has_unread_faults:
            self.check_faults()

    def _has_reconfigured(self, mask: Tensor, every: int, is_seeded: bool) -> bool:
        """Whether the reset of the envs in `mask` drew any of their geometry again."""
        if every == 0:
            return is_seeded and self.task.reconfigures()
        return every == 1 or bool((mask & (self._episodes % every == 0)).any())

    def _simulator_snapshot(self) -> dict[str, Any]:
        return self.simulation.tensors()

    def _restore_simulator(self, snapshot: Mapping[str, Any]) -> None:
        tree_map(Tensor.copy_, self.simulation.tensors(), snapshot)
        self.simulation.refresh(self.mask_of(None))
        self._last_images = None

    def _camera_names(self) -> tuple[list[str], list[str]]:
        return list(self._viewers.cameras), list(self._sensors.cameras)

    def _capture(self, env_idx: Tensor, names: Collection[str]) -> CameraImages:
        poses, kinds = self.world.physics.body_poses[env_idx], self._obs_mode.images or ("rgb", "depth")
        looks = {name: rows[env_idx] for name, rows in self.simulation.looks.items()}
        unshifted = {name: rows for name, rows in looks.items() if name not in OF_EACH_CAMERA}
        return self._viewers.draw(poses, unshifted, ("rgb",), names) | self._sensors.draw(poses, looks, kinds, names)

    def _moment(self, count: int) -> Moment:
        """Of the first `count` envs."""
        rewards = {} if self._last_reward is None else {"total reward": self._last_reward[0], **self._last_reward[1]}
        return Moment(
            poses=self.world.physics.body_poses[:count].clone(),
            looks={name: rows[:count].clone() for name, rows in self.simulation.looks.items()},
            steps=self.elapsed_steps[:count].tolist(),
            success=self.evaluate()["success"][:count].tolist(),
            rewards={name: values[:count].tolist() for name, values in rewards.items()},
        )

    def _reward(self, action: Tensor | None, info: Terms) -> tuple[Tensor, Terms]:
        if self.reward_mode == "none":
            return torch.zeros(self.num_envs, dtype=torch.float32, device=self.device), {}
        if self.reward_mode == "sparse":
            return info["success"].float() - (info["fail"].float() if "fail" in info else 0), {}
        terms = self.task.reward_terms(self.world, action, info)
        if self.reward_mode == "normalized_dense":
            lowest, span = self.task.min_reward, self.task.max_reward - self.task.min_reward
            terms = {name: term / span for name, term in terms.items()}
            if lowest:
                terms["offset"] = torch.full((self.num_envs,), -lowest / span, dtype=torch.float32, device=self.device)
        first, *others = terms.values()
        return sum(others, first) if others else first.clone(), terms

    def _measure(self, info: Terms, *, ground_truth: bool) -> dict[str, Any]:
        """Everything in an observation but the images, as views."""
        extra = self.task.observe(self.world, info)
        if ground_truth:
            extra = extra | self.task.observe_state(self.world, info)
        return {"agent": self.simulation.by_robot(self.simulation.observe_robots()), "extra": extra}

    def _observe(self, info: Terms, changed: Tensor | None = None) -> Any:
        mode = self._obs_mode
        if not mode.state and not mode.images:
            return {}
        measured = self._measure(info, ground_truth=mode.state)
        values: Any = flatten(measured) if mode.flat else owned(measured)
        if not mode.images:
            return values
        parameters = self._sensors.parameters(self.world.physics.body_poses, self.simulation.looks)
        cameras: dict[str, Any] = {"sensor_param": parameters, "sensor_data": self._sense(changed)}
        if self.obs_mode == "sensor_data":
            cameras["sensor_data"] = as_raw_textures(cameras["sensor_data"], parameters)
        elif self.obs_mode == "pointcloud":
            cameras |= {"sensor_data": {}, "pointcloud": as_point_cloud(cameras["sensor_data"], parameters)}
        return cameras | {"state": values} if mode.flat else values | cameras

    def _sense(self, changed: Tensor | None) -> CameraImages:
        """The sensors' images. Given a mask of changed envs, the rest are copied from the last images if possible."""
        previous = None
        if changed is not None and self._last_images is not None:
            images, versions = self._last_images
            previous = images if versions == _versions(images) else None
        poses, looks = self.world.physics.body_poses, self.simulation.looks
        images = self._sensors.draw(poses, looks, self._obs_mode.images, changed=changed, previous=previous)
        self._last_images = None if torch.is_inference_mode_enabled() else (images, _versions(images))
        return tree_map(lambda image: image, images)  # In dicts of its own, which the caller may edit.


def _versions(images: CameraImages) -> list[int]:
    """Torch counts in-place changes, such as those of a wrapper that augments the images."""
    return [image._version for image in leaves(images)]
