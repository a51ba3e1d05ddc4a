"""Every task against ManiSkill's, and a wrist camera against a fixed one."""

import contextlib
from typing import Any

from manibench.cli.bench.peer import start_peer
from manibench.cli.bench.timing import Stopwatch, random_actions, warmed_up
from manibench.envs import make
from manibench.envs.core.backend import Backend
from manibench.envs.tasks import TASKS

_PEER_STEPS_PER_TURN = 25
_WRIST_TASK, _CAMERAS = "StackCube-v1", ("base_camera", "hand_camera")


def measure_tasks(backend: Backend, num_envs: int, steps: int, with_maniskill: bool) -> list[dict[str, Any]]:
    """From state, under random actions, taking turns with ManiSkill."""
    rows = []
    for env_id in sorted(TASKS):
        with contextlib.ExitStack() as stack:
            env = stack.enter_context(make(env_id, num_envs=num_envs, sim_backend=backend.name, device=backend.device))
            peer = start_peer(stack, env_id, _PEER_STEPS_PER_TURN) if with_maniskill else None
            watch = Stopwatch(backend.device)
            for step, action in enumerate(random_actions(warmed_up(env), steps)):
                if step % env.max_episode_steps == 0:
                    env.reset(seed=step)
                with watch.timing("ours", num_envs):
                    env.step(action)
                if peer is not None:
                    peer.take_turn(watch, "theirs")
        ours, theirs = watch.rate("ours"), watch.rate("theirs") if peer else None
        rows.append(
            {"task": env_id, "steps_per_second": ours, "ManiSkill": theirs, "times_ManiSkill": theirs and ours / theirs}
        )
    return rows


def measure_cameras(backend: Backend, num_envs: int, steps: int) -> list[dict[str, Any]]:
    """The drawing alone, of the same states."""
    watch = Stopwatch(backend.device)
    with make(_WRIST_TASK, num_envs=num_envs, obs_mode="rgb", sim_backend=backend.name, device=backend.device) as env:
        for action in random_actions(env, steps):
            env.step(action)
            for name in _CAMERAS:
                with watch.timing(name, num_envs):
                    env.render_envs(cameras=[name])
    fixed = watch.rate(_CAMERAS[0])
    return [
        {"camera": name, "frames_per_second": watch.rate(name), "cost": fixed / watch.rate(name)} for name in _CAMERAS
    ]
