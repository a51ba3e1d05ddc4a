"""Names the mistakes in a user's task before anything is built on it."""

import dataclasses
import math
from collections import Counter
from pathlib import Path
from typing import Any, get_args

import numpy as np
import torch
from torch import Tensor

from manibench.envs.core.backend import Backend
from manibench.envs.native.settings import EnvSettings
from manibench.envs.native.simulation import Simulation
from manibench.envs.physics.model import static_links
from manibench.envs.physics.mujoco_cpu import MujocoCpu
from manibench.envs.scene.description import (
    Actor,
    Articulation,
    Box,
    Capsule,
    Cylinder,
    Mesh,
    MeshCollision,
    Pose,
    Shape,
    Sphere,
)
from manibench.envs.tasks.task import Task, assemble
from manibench.envs.utils.errors import UsageError, check_choice, check_float, say_once

_ENVS = 17
"""A size that nothing else has, so that a wrong axis cannot pass for the batch's."""
_DEEPEST_OVERLAP = 0.003


def check_task(task: Task, settings: EnvSettings) -> None:
    """Build a few envs on the CPU, reset them, and look at what the task returns."""
    try:
        _check_scene(task, settings.control_mode)
        cpu = Backend("mujoco_cpu", torch.device("cpu"))
        simulation = Simulation(task, dataclasses.replace(settings, backend=cpu, num_envs=_ENVS, num_threads=1))
        everyone, seeds = torch.ones(_ENVS, dtype=torch.bool, device="cpu"), torch.arange(_ENVS, device="cpu")
        simulation.reset(everyone, seeds, torch.zeros_like(seeds), reconfigure_every=1)
        _check_overlaps(simulation)
        _check_terms(task, simulation)
    except UsageError as error:
        raise UsageError(f"In the task {type(task).__name__}: {error}") from error


def _check_scene(task: Task, control_mode: str) -> None:
    scene, robots = assemble(task, control_mode)
    if repeated := [name for name, count in Counter(scene.body_names).items() if count > 1]:
        raise UsageError(f"two bodies are named {repeated[0]!r}.")
    for index, articulation in enumerate(scene.articulations):
        _check_articulation(articulation, is_robot=index < len(robots))
    for name, body in zip(scene.body_names, scene.bodies, strict=True):
        if not isinstance(body.shapes, tuple | list) or not all(isinstance(shape, Shape) for shape in body.shapes):
            raise UsageError(f"the shapes of {name} must be a tuple, such as (Box(...),).")
        for shape in body.shapes:
            _check_shape(name, shape)
        if body.resizable and not all(isinstance(shape, Box | Capsule) for shape in body.shapes):
            raise UsageError(f"{name} is resizable, so its shapes must be boxes or capsules.")
    for actor in scene.actors:
        _check_actor(actor)
    for articulation in scene.articulations:
        _check_static_links(articulation)


def _check_articulation(articulation: Articulation, is_robot: bool) -> None:
    names = [link.name for link in articulation.links]
    if not names or articulation.links[0].parent or articulation.links[0].joint:
        raise UsageError(f"{articulation.name} needs a first link with no parent and no joint.")
    if is_robot and not articulation.driven:
        raise UsageError(f"no joint of the robot {articulation.name} has a drive. Use `with_drives`.")
    path = names[:1]
    for link in articulation.links[1:]:
        if check_choice(f"parent of {link.name}", link.parent, names) not in path:
            raise UsageError(f"list the links of {articulation.name} branch by branch: {link.name} is out of place.")
        path = [*path[: path.index(str(link.parent)) + 1], link.name]
    for joint in articulation.joints:
        check_choice(f"kind of {joint.name}", joint.kind, ("revolute", "prismatic"))
        if joint.mimics is not None:
            check_choice(f"joint for {joint.name} to mimic", joint.mimics, (each.name for each in articulation.joints))


def _check_static_links(articulation: Articulation) -> None:
    """MuJoCo Warp places a static body's geoms only once, so it would not move them as their sizes change."""
    for link in static_links(articulation):
        if link.resizable and any(shape.collides for shape in link.shapes):
            raise UsageError(
                f"{articulation.name}/{link.name} is resizable, so it must not be welded to a fixed root. Give "
                f"{articulation.name} kind='kinematic'."
            )


def _check_shape(body: str, shape: Shape) -> None:
    if isinstance(shape, Mesh):
        check_choice(f"collision of {body}'s mesh", shape.collision, get_args(MeshCollision))
        if not Path(shape.path).is_file():
            raise UsageError(f"the mesh file of {body}, {shape.path}, does not exist.")
    sizes: dict[type, tuple[str, ...]] = {
        Box: ("half_size",), Mesh: ("scale",), Sphere: ("radius",), Cylinder: ("radius", "half_length"),
        Capsule: ("radius", "half_length"),
    }  # fmt: skip
    for name in sizes.get(type(shape), ()):
        value, count = getattr(shape, name), 3 if name in ("half_size", "scale") else 1
        if np.size(value) != count:
            raise UsageError(f"the {name} of {body} must have {count} numbers, got {value!r}.")
        for number in np.ravel(np.abs(value) if name == "scale" else value).tolist():  # A negative scale mirrors.
            check_float(f"the {name} of {body}", number, 0, math.inf, open_=True)


def _check_actor(actor: Actor) -> None:
    check_choice(f"kind of {actor.name}", actor.kind, ("dynamic", "kinematic", "fixed"))
    solid = [shape for shape in actor.shapes if shape.collides]
    if actor.kind == "dynamic" and not solid:
        raise UsageError(f"{actor.name} is dynamic, so it needs a shape that collides. A marker is kind='kinematic'.")
    if actor.clearance is not None:
        check_float(f"The clearance of {actor.name}", actor.clearance, 0.0)
        if actor.kind == "dynamic" or not all(isinstance(shape, Box) for shape in solid):
            raise UsageError(f"{actor.name} has a clearance, so it must be fixed or kinematic, and made of boxes.")
    if actor.resizable and actor.kind == "fixed":
        raise UsageError(f"{actor.name} is resizable, so it must not be fixed.")
    is_one_box = len(solid) == 1 and isinstance(solid[0], Box) and solid[0].pose == Pose()
    if actor.resizable and actor.kind == "dynamic" and not is_one_box:
        raise UsageError(f"{actor.name} is resizable and dynamic, so one box collides, centred on its origin.")


def _check_overlaps(simulation: Simulation) -> None:
    """A rare overlap is no mistake: some of ManiSkill's own resets have them."""
    physics, overlaps = simulation.physics, Counter[tuple[str, ...]]()
    assert isinstance(physics, MujocoCpu)
    for env in range(_ENVS):
        overlaps.update({pair for pair, depth in physics.overlaps(env) if depth > _DEEPEST_OVERLAP})
    from_mjcf = {each.name for each in simulation.world.scene.articulations if each.mjcf}
    for (first, second), count in overlaps.most_common():
        if count <= _ENVS // 3:
            break
        finding = (
            f"{first} and {second} overlap by more than {1000 * _DEEPEST_OVERLAP:g} mm in {count} of {_ENVS} resets."
        )
        owner = first.rpartition("/")[0]
        if not owner or owner != second.rpartition("/")[0]:
            raise UsageError(f"{finding} A body's position is its centre, and the table's top is at z = 0.")
        advice = "Start from other joint positions, or add the two links to its `ignored_collisions`."
        if owner not in from_mjcf:
            raise UsageError(f"{finding} {advice}")
        say_once(f"{finding} They collide as they do in MuJoCo. If that is not meant: {advice}")


def _check_terms(task: Task, simulation: Simulation) -> None:
    world = simulation.world
    info = _checked("evaluate", task.evaluate(world))
    for name in {"success"} | (info.keys() & {"fail"}):
        if name not in info or info[name].shape != (_ENVS,) or info[name].dtype != torch.bool:
            got = f"{info[name].dtype} {_shape(info[name])}" if name in info else f"only {list(info)}"
            raise UsageError(f"evaluate must return {name!r} as a bool tensor [num_envs], got {got}.")
    _checked("observe", task.observe(world, info))
    _checked("observe_state", task.observe_state(world, info))
    if task.has_dense_reward():
        action = torch.zeros(_ENVS, sum(each.size for each in simulation.controllers.values()), device="cpu")
        if not (terms := _checked("reward_terms", task.reward_terms(world, action, info))):
            raise UsageError("reward_terms returns no terms.")
        for name, term in terms.items():
            if term.shape != (_ENVS,) or not term.is_floating_point():
                raise UsageError(f"the reward term {name!r} must be float [num_envs], got {term.dtype} {_shape(term)}.")


def _checked(method: str, terms: Any) -> dict[str, Tensor]:
    if not isinstance(terms, dict):
        raise UsageError(f"{method} must return a dict of named tensors, got a {type(terms).__name__}.")
    for name, value in terms.items():
        if not isinstance(value, Tensor) or value.shape[:1] != (_ENVS,):
            got = _shape(value) if isinstance(value, Tensor) else f"a {type(value).__name__}"
            raise UsageError(f"{name!r} from {method} must be a tensor [num_envs, ...], got {got}.")
        if not value.isfinite().all():
            raise UsageError(f"{name!r} from {method} holds NaN or infinity after a reset.")
    return terms


def _shape(tensor: Tensor) -> str:
    return f"[{', '.join('num_envs' if size == _ENVS else str(size) for size in tensor.shape)}]"
