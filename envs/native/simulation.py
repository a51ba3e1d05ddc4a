"""A task in motion: its physics, controllers and per-env parameters, and the state that restores them all."""

import functools
from collections.abc import Callable, Mapping
from typing import Any

import mujoco
import torch
from gymnasium import spaces
from torch import Tensor

from manibench.envs.core.seeding import EpisodeRandom
from manibench.envs.core.states import merged_state
from manibench.envs.native.appearance import with_appearance
from manibench.envs.native.settings import EnvSettings
from manibench.envs.physics.base import RECOVERABLE, Physics
from manibench.envs.physics.model import build_spec
from manibench.envs.physics.mujoco_cpu import MujocoCpu
from manibench.envs.physics.parameters import Parameters, per_env_fields
from manibench.envs.tasks.task import Task, assemble
from manibench.envs.utils.errors import UsageError
from manibench.envs.utils.tensors import leaves, owned, tree_map
from manibench.envs.world import delay
from manibench.envs.world.bodies import ActorView, ArticulationView
from manibench.envs.world.controllers import Controller
from manibench.envs.world.randomization import Randomizer
from manibench.envs.world.world import World

StateDict = dict[str, Any]

_RESET_STREAM, _GEOMETRY_STREAM = 0, 1
_EPISODES_BETWEEN_STEPS = 2**32
"""Each step draws as if it were an episode of its own, this many further on."""
_PHYSICS_STATE = ("qpos", "qvel", "ctrl", "warmstart", "mocap_pos", "mocap_quat", "contact_forces")
_SET_BY_HOLDING = ("controller", "actuators")
"""The parts of a state that `Controller.hold` overwrites."""


class Simulation:
    """All of an env that changes as it steps, without its cameras, clocks and rewards."""

    def __init__(self, task: Task, settings: EnvSettings) -> None:
        self._task, self._amounts, self._sensors = task, settings.randomization, settings.sensors
        scene, robots = assemble(task, settings.control_mode)
        try:
            spec = build_spec(scene, 1 / settings.physics_freq, settings.arena_mb)
        except UsageError:
            raise
        except ValueError as error:
            cause = " ".join(str(error).removeprefix("Error: ").split())
            raise UsageError(f"MuJoCo cannot build the scene of {type(task).__name__}: {cause}") from error
        self.physics = _physics(spec, settings, per_env_fields(scene, self._amounts))
        self.world = world = World(scene, robots, spec.compile(), self.physics, task.variables)
        self.controllers = {
            view.description.uid: Controller(world, view, view.description.control_modes[settings.control_mode])
            for view in world.robots
        }
        boxes: dict[str, spaces.Space] = {uid: controller.action_space for uid, controller in self.controllers.items()}
        self.action_space: spaces.Space = spaces.Dict(boxes) if len(boxes) > 1 else next(iter(boxes.values()))
        self._parameters = Parameters(scene, self.physics)
        zeros = torch.zeros(world.num_envs, dtype=torch.int64, device=world.device)
        self._everyone = torch.ones_like(zeros, dtype=torch.bool)
        self._resizable = scene.resizable
        self._box_size = 10 if scene.turns_shapes else 6
        self._random = _random_type(settings)
        self._action_size = sum(controller.size for controller in self.controllers.values())
        self.randomizer = Randomizer(self._amounts, world, len(self._sensors))
        self._randomized = self._draw_randomized(functools.partial(self._random, zeros, zeros))
        self.looks: dict[str, Tensor] = {}
        """What cameras need beside the poses. See `CameraRig.draw`."""

    def reset(self, mask: Tensor, seeds: Tensor, episodes: Tensor, reconfigure_every: int) -> None:
        """Start the envs in `mask` on an episode. Geometry is drawn in the first, and then at this interval, if any."""
        world, streams = self.world, functools.partial(self._random, seeds, episodes)
        self.physics.clear(mask)
        world.poses_are_stale = True
        if self._task.reconfigures():
            due = (episodes % reconfigure_every if reconfigure_every else episodes) == 0
            with world.editing(mask & due):
                self._task.reconfigure(world, streams(_GEOMETRY_STREAM))
        with world.editing(mask):
            world.poses_are_stale = True
            self._task.reset(world, streams(_RESET_STREAM))
            tree_map(world.write, self._randomized, self._draw_randomized(streams))
            self._settle(mask)

    def step(self, action: Tensor | None, undo_failures: bool) -> None:
        """With `undo_failures`, an env that gets a `RECOVERABLE` fault is put back as it was. Its fault stays."""
        physics, remembered_targets = self.physics, []
        if undo_failures:
            physics.remember()
            remembered_targets = [(target, target.clone()) for target in self._targets()]
        physics.limit_drives()
        if "action_delay" in self._randomized:
            self._act_late(action)
        elif action is not None:
            self.act(action)
        for controller in self.controllers.values():
            controller.drive_servos()
        physics.step()
        if undo_failures:
            physics.undo_failures()
        for target, before in remembered_targets:
            torch.where((physics.faults & RECOVERABLE)[:, None] != 0, before, target, out=target)

    def finish_step(self, seeds: Tensor, episodes: Tensor, steps: Tensor) -> None:
        """Run the task's `after_step`. `steps` counts each episode's steps, with this one."""
        if type(self._task).after_step is Task.after_step:
            return
        with self.world.editing(self._everyone):
            self._task.after_step(self.world, self._random(seeds, episodes + steps.long() * _EPISODES_BETWEEN_STEPS))
            self.world.catch_up()

    def act(self, action: Tensor) -> None:
        """`action` is [num_envs, size], with the robots' parts side by side."""
        start = 0
        for controller in self.controllers.values():
            controller.apply(action[:, start : start + controller.size])
            start += controller.size

    def observe_robots(self) -> list[dict[str, Any]]:
        """Each robot's `obs["agent"]`, as views."""
        agents = []
        for robot, controller in zip(self.world.robots, self.controllers.values(), strict=True):
            remembered = {"controller": controller.state} if controller.state else {}
            agents.append(self._task.observe_robot(robot, {"qpos": robot.qpos, "qvel": robot.qvel, **remembered}))
        return agents

    def by_robot(self, values: list[Any]) -> Any:
        """As ManiSkill has them: the value of the only robot, or a dict of several robots' values."""
        return values[0] if len(values) == 1 else dict(zip(self.controllers, values, strict=True))

    def get_state_dict(self) -> StateDict:
        bodies = {group: {name: v.get_state() for name, v in views.items()} for group, views in self._bodies().items()}
        return bodies | owned(tree_map(Tensor.float, self._extras()))

    def checked_state(self, given: Mapping[str, Any], env_idx: Tensor) -> StateDict:
        """The state of every env, with the user's rows in place of the envs `env_idx`.

        Targets, activations and contact forces belong with the poses, so if the user left them out, they stay out.
        """
        current = self.get_state_dict()
        merged = merged_state(current, given, env_idx)
        for group, views in self._bodies().items():
            for name, view in views.items():
                if view.fixed and not _same_pose(merged[group][name][:, :7], pose := current[group][name][:, :7]):
                    raise UsageError(f"state/{group}/{name} moves a body that is fixed at {pose[0].tolist()}.")
        return {
            key: value for key, value in merged.items() if key in given or key not in (*_SET_BY_HOLDING, "contacts")
        }

    def set_state(self, state: StateDict, mask: Tensor) -> None:
        extras = {key: value for key, value in self._extras().items() if key in state}
        self.physics.clear(mask)
        with self.world.editing(mask):
            for group, views in self._bodies().items():
                for name, view in views.items():
                    view.set_state(state[group][name])
            tree_map(self.world.write, {key: extras[key] for key in extras if key not in _SET_BY_HOLDING}, state)
            self._settle(mask)
            tree_map(self.world.write, {key: extras[key] for key in extras if key in _SET_BY_HOLDING}, state)

    def tensors(self) -> dict[str, Any]:
        """Live views of everything that decides the next step, at full precision. After writing, call `refresh`."""
        extras = {key: value for key, value in self._extras().items() if key != "contacts"}
        return {"physics": {name: getattr(self.physics, name) for name in _PHYSICS_STATE}, **extras}

    def refresh(self, mask: Tensor) -> None:
        """Bring the model, the looks and the poses in line with the state of the envs in `mask`."""
        world, task = self.world, self._task
        boxes = task.boxes(world) if self._resizable else {}
        frictions = task.frictions(world)
        self.looks = with_appearance(
            self.randomizer.looks(self._randomized), task.appearance(world), world, self._sensors
        )
        for name, body in self._resizable.items():
            _check_given("boxes", boxes, name, (len(body.shapes), self._box_size))
        for name in (actor.name for actor in world.scene.actors if actor.friction_varies):
            _check_given("frictions", frictions, name, ())
        if self._resizable:
            self.looks["boxes"] = torch.cat([boxes[name] for name in self._resizable], dim=1)
        self._parameters.apply(mask, boxes, frictions, self._randomized)
        self.physics.update_poses(mask)
        world.poses_are_stale = False

    def _draw_randomized(self, streams: Callable[[int], EpisodeRandom]) -> dict[str, Tensor]:
        drawn = self.randomizer.draw(streams)
        if longest := int(self._amounts.get("action_delay", 0)):
            drawn["pending_actions"] = delay.empty_queue(drawn["action_delay"], longest, self._action_size)
        return drawn

    def _targets(self) -> list[Tensor]:
        """Live views of what the controllers remember."""
        return [target for controller in self.controllers.values() for target in leaves(controller.state)]

    def _act_late(self, action: Tensor | None) -> None:
        """An env to which no action has come yet keeps its targets."""
        queue, delays = self._randomized["pending_actions"], self._randomized["action_delay"]
        due, has_come = delay.delayed(queue, delays, action, self._action_size)
        kept = [(target, target.clone()) for target in (self.physics.ctrl, *self._targets())]
        self.act(due)
        for target, before in kept:
            torch.where(has_come, target, before, out=target)

    def _settle(self, mask: Tensor) -> None:
        self.refresh(mask)
        for controller in self.controllers.values():
            controller.hold()

    def _bodies(self) -> dict[str, Mapping[str, ActorView | ArticulationView]]:
        actors = {actor.name: self.world.actors[actor.name] for actor in self.world.scene.actors if actor.in_state_dict}
        return {"actors": actors, "articulations": self.world.articulations}

    def _extras(self) -> dict[str, Any]:
        """Live views of the state beyond the bodies. ManiSkill's has only `controller`."""
        world, targets = self.world, [controller.state for controller in self.controllers.values()]
        pairs = world.scene.contact_sensors
        extras = {
            "controller": self.by_robot(targets) if any(targets) else {},
            "actuators": {"act": self.physics.act} if self.physics.model.na else {},
            "task": world.variables,
            "randomization": self._randomized,
            "contacts": {"forces": self.physics.contact_forces.view(world.num_envs, -1)} if pairs else {},
        }
        return {key: value for key, value in extras.items() if value}


def _physics(spec: mujoco.MjSpec, settings: EnvSettings, per_env: tuple[str, ...]) -> Physics:
    substeps, num_envs = settings.physics_freq // settings.control_freq, settings.num_envs
    if settings.backend.name == "mujoco_cpu":
        return MujocoCpu(spec, num_envs, substeps, settings.num_threads, per_env)
    from manibench.envs.physics.mujoco_warp import MujocoWarp

    device = settings.backend.device
    return MujocoWarp(
        spec, num_envs, substeps, device, settings.nconmax, settings.njmax, per_env, settings.deterministic
    )


def _random_type(settings: EnvSettings) -> type[EpisodeRandom]:
    if settings.backend.name == "mujoco_cpu":
        return EpisodeRandom
    from manibench.envs.core.fused_seeding import FusedEpisodeRandom

    return FusedEpisodeRandom


def _check_given(method: str, given: Mapping[str, Tensor], name: str, shape: tuple[int, ...]) -> None:
    if name not in given or given[name].shape[1:] != shape:
        sizes = ", ".join(["num_envs", *map(str, shape)])
        raise UsageError(f"The task's `{method}` must give {name!r} a tensor of shape [{sizes}].")


def _same_pose(first: Tensor, second: Tensor) -> bool:
    same_sign = torch.where((first[:, 3:] * second[:, 3:]).sum(1, keepdim=True) < 0, -second[:, 3:], second[:, 3:])
    return torch.allclose(first, torch.cat([second[:, :3], same_sign], dim=1), rtol=0, atol=1e-4)
