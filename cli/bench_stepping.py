"""Steps a second, against bare `mujoco.batch`."""

import contextlib
import time
from collections import defaultdict
from collections.abc import Iterator
from typing import Any

import mujoco.batch
import torch

from manibench.envs import make
from manibench.envs.machine import usable_cores
from manibench.envs.physics.mujoco_cpu import MujocoCpu
from manibench.envs.task_env import TaskEnv

_BARE, _STATE, _ONE_THREAD = "bare mujoco.batch", "state", "state, one thread"


def measure_stepping(env_id: str, num_envs: int, steps: int) -> list[dict[str, Any]]:
    """Every contender takes the same actions from the same states. They take turns, so that drift in the machine's
    speed hits them alike. Resets are not timed."""
    variants: dict[str, dict[str, Any]] = {_STATE: {}, _ONE_THREAD: {"num_threads": 1}}
    for size in (128, 64):
        variants[f"rgb {size}x{size}"] = {"obs_mode": "rgb", "sensor_configs": {"width": size, "height": size}}
    seconds: dict[str, float] = defaultdict(float)

    @contextlib.contextmanager
    def timed(name: str) -> Iterator[None]:
        started = time.perf_counter()
        yield
        seconds[name] += time.perf_counter() - started

    with contextlib.ExitStack() as stack:
        envs = {
            name: stack.enter_context(make(env_id, num_envs=num_envs, sim_backend="mujoco_cpu", **arguments))
            for name, arguments in variants.items()
        }
        reference = envs[_STATE]
        assert isinstance(reference, TaskEnv)
        physics = reference.world.physics
        assert isinstance(physics, MujocoCpu)
        bare = mujoco.batch.Batch(physics.batch.model, num_envs, physics.batch.nthread)
        generator = torch.Generator().manual_seed(0)
        for step in range(steps):
            if step % reference.max_episode_steps == 0:
                for env in envs.values():
                    env.reset(seed=step)
                bare.state[:] = physics.batch.state
            action = torch.rand(num_envs, *(reference.single_action_space.shape or ()), generator=generator) * 2 - 1
            for name, env in envs.items():
                with timed(name):
                    env.step(action)
            bare.ctrl = physics.batch.ctrl
            with timed(_BARE):
                bare.step(nstep=reference.sim_freq // reference.control_freq)

    baselines = dict.fromkeys(seconds, _STATE) | {_STATE: _BARE, _BARE: _BARE}
    return [
        {
            "what": name,
            "threads": 1 if name == _ONE_THREAD else min(usable_cores(), num_envs),
            "steps_per_second": steps * num_envs / seconds[name],
            "baseline": baselines[name],
            "ratio": seconds[baselines[name]] / seconds[name],
        }
        for name in (_BARE, *variants)
    ]
