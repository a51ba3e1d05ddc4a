"""Steps a second, against the bare physics library and against ManiSkill."""

import contextlib
import functools
import sys
import time
from collections import Counter
from collections.abc import Iterator
from typing import Any

import torch

from manibench.cli.bench.peer import Peer
from manibench.envs import BatchedEnv, SimulationError, UsageError, make
from manibench.envs.backends import Backend
from manibench.envs.task_env import TaskEnv

_BARE, _STATE, _ONE_THREAD, _RGB = "bare physics", "state", "state, one thread", "rgb 128x128"
_PEERS = {_STATE: "ManiSkill, state", _RGB: "ManiSkill, rgb 128x128"}


def measure_stepping(
    env_id: str, backend: Backend, num_envs: int, steps: int, with_maniskill: bool
) -> list[dict[str, Any]]:
    """Contenders take turns, so that drift in the machine's speed hits them alike. Resets are not timed.

    Ours all take the same actions from the same states.
    """
    nanoseconds, env_steps = Counter[str](), Counter[str]()

    def wait() -> None:
        if backend.device.type == "cuda":
            torch.cuda.synchronize(backend.device)

    @contextlib.contextmanager
    def timed(name: str, count: int) -> Iterator[None]:
        wait()
        started = time.perf_counter_ns()
        yield
        wait()
        nanoseconds[name] += time.perf_counter_ns() - started
        env_steps[name] += count

    with contextlib.ExitStack() as stack:
        envs = _our_envs(stack, env_id, backend, num_envs)
        peers = _peers(stack, env_id) if with_maniskill else {}
        # The bare library steps one more env's model, with the targets that the controller gave the reference.
        reference, bare = envs[_STATE], envs.pop(_BARE)
        assert isinstance(reference, TaskEnv)
        assert isinstance(bare, TaskEnv)
        generator = torch.Generator().manual_seed(0)
        shape = (num_envs, *(reference.single_action_space.shape or ()))
        for step in range(steps):
            if step % reference.max_episode_steps == 0:
                for env in (*envs.values(), bare):
                    env.reset(seed=step)
            action = (torch.rand(shape, generator=generator) * 2 - 1).to(backend.device)
            for name, env in envs.items():
                with timed(name, num_envs):
                    env.step(action)
            for name, peer in peers.items():
                peer.reset_if_due()
                with timed(name, peer.env_steps_per_turn):
                    peer.take_turn()
            bare.world.physics.ctrl.copy_(reference.world.physics.ctrl)
            with timed(_BARE, num_envs):
                bare.world.physics.advance()

    rates = {name: 1e9 * env_steps[name] / nanoseconds[name] for name in (_BARE, *envs, *peers)}
    rows = []
    for name, rate in rates.items():
        baseline = None if name == _BARE or name in peers else _BARE if name == _STATE else _STATE
        rival = _PEERS.get(name, "")
        rows.append(
            {
                "what": name,
                "envs": peers[name].num_envs if name in peers else num_envs,
                "steps_per_second": rate,
                "baseline": baseline,
                "ratio": rate / rates[baseline] if baseline else None,
                "times_ManiSkill": rate / rates[rival] if rival in rates else None,
            }
        )
    return rows


def _camera(size: int) -> dict[str, Any]:
    return {"obs_mode": "rgb", "sensor_configs": {"width": size, "height": size}}


def _our_envs(stack: contextlib.ExitStack, env_id: str, backend: Backend, num_envs: int) -> dict[str, BatchedEnv]:
    threaded = {_ONE_THREAD: {"num_threads": 1}} if backend.name == "mujoco_cpu" else {}
    variants: dict[str, Any] = {_BARE: {}, _STATE: {}, **threaded, _RGB: _camera(128), "rgb 64x64": _camera(64)}
    build = functools.partial(make, env_id, num_envs=num_envs, sim_backend=backend.name, device=backend.device)
    return {name: stack.enter_context(build(**arguments)) for name, arguments in variants.items()}


def _peers(stack: contextlib.ExitStack, env_id: str) -> dict[str, Peer]:
    """Their turns are long enough that the message to each process costs little beside them."""
    try:
        return {
            _PEERS[name]: stack.enter_context(contextlib.closing(Peer(env_id, steps_per_turn, **arguments)))
            for name, steps_per_turn, arguments in ((_STATE, 50, {}), (_RGB, 2, _camera(128)))
        }
    except (UsageError, SimulationError) as error:
        print(f"ManiSkill is left out: {error}", file=sys.stderr)
        return {}
