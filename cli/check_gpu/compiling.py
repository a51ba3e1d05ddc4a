"""Fills the kernel cache before the deadlines of `manibench check-gpu` begin."""

from collections import defaultdict
from collections.abc import Iterable, Sequence
from typing import Any

from manibench.envs import make, self_test
from manibench.envs.native.settings import shared_control_modes
from manibench.envs.physics.model import build_spec
from manibench.envs.tasks import TASKS
from manibench.envs.tasks.task import assemble

TIMED_TASK = "PushCube-v1"
_FEW_ENVS = 5


def compile_groups(tasks: Iterable[str]) -> list[list[str]]:
    """The tasks, with the self-test's and the timed one, in groups to compile side by side, the largest first.

    Most of the time goes to MuJoCo Warp's convex collider, which is compiled for the types of geom that a scene has.
    Tasks with the same types form a group, so that one process compiles their collider and no other repeats it.
    """
    groups = defaultdict(list)
    for env_id in dict.fromkeys([TIMED_TASK, self_test.ARGUMENTS["env_id"], *tasks]):
        groups[_geom_types(env_id)].append(env_id)
    return sorted(groups.values(), key=len, reverse=True)


def _geom_types(env_id: str) -> frozenset[int]:
    task = TASKS[env_id]()
    scene, _ = assemble(task, shared_control_modes(task)[0])
    return frozenset(int(geom.type) for geom in build_spec(scene, timestep=0.01).geoms)


def compile_kernels(env_id: str, device: str, timed_sizes: Sequence[int]) -> None:
    """Step and draw the task in each form that a later part builds. Some kernels depend on the number of envs."""
    forms: list[dict[str, Any]] = [{"env_id": env_id, "num_envs": _FEW_ENVS}]
    if env_id == self_test.ARGUMENTS["env_id"]:
        forms.append(self_test.ARGUMENTS)
    if env_id == TIMED_TASK:
        forms += [{"env_id": env_id, "num_envs": size} for size in timed_sizes]
    for arguments in forms:
        with make(**arguments, sim_backend="mujoco_warp", device=device) as env:
            env.step(env.action_space.sample())
            env.render_envs([0], env.camera_names("all")[:1])
