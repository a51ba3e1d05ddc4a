"""Steps a second, against the bare physics library and against ManiSkill."""

import contextlib
import functools
from collections.abc import Collection
from typing import Any

from manibench.cli.bench.peer import Peer, start_peer
from manibench.cli.bench.timing import Stopwatch, random_actions, warmed_up
from manibench.envs import BatchedEnv, make
from manibench.envs.core.backend import Backend
from manibench.envs.native.env import TaskEnv
from manibench.envs.tasks import TASKS

_BARE, _STATE, _ONE_THREAD, _RGB = "bare physics", "state", "state, one thread", "rgb 128x128"
_TOOL_MODES = ("pd_ee_delta_pos", "pd_ee_delta_pose", "pd_ee_target_delta_pose")
_PEERS = {_STATE: "ManiSkill, state", _RGB: "ManiSkill, rgb 128x128"}


def measure_stepping(
    env_id: str, backend: Backend, num_envs: int, steps: int, with_maniskill: bool, only: Collection[str] | None = None
) -> list[dict[str, Any]]:
    """Ours all start from the same states, and under joint control take the same actions. Resets are not timed.

    `only` names the variants to time beside the bare library and the env from state. By default, all.
    """
    watch = Stopwatch(backend.device)
    with contextlib.ExitStack() as stack:
        envs = _our_envs(stack, env_id, backend, num_envs, only)
        peers = _peers(stack, env_id) if with_maniskill else {}
        # The bare library steps one more env's model, with the targets that the controller gave the reference.
        reference, bare = envs[_STATE], envs.pop(_BARE)
        assert isinstance(reference, TaskEnv)
        assert isinstance(bare, TaskEnv)
        actions = {name: random_actions(env, steps) for name, env in envs.items()}
        for step in range(steps):
            if step % reference.max_episode_steps == 0:
                for env in (*envs.values(), bare):
                    env.reset(seed=step)
            for name, env in envs.items():
                action = next(actions[name])
                with watch.timing(name, num_envs):
                    env.step(action)
            for name, peer in peers.items():
                peer.take_turn(watch, name)
            bare.world.physics.ctrl.copy_(reference.world.physics.ctrl)
            with watch.timing(_BARE, num_envs):
                bare.world.physics.advance()

    rates = {name: watch.rate(name) for name in (_BARE, *envs, *peers)}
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


def _our_envs(
    stack: contextlib.ExitStack, env_id: str, backend: Backend, num_envs: int, only: Collection[str] | None
) -> dict[str, BatchedEnv]:
    threaded = {_ONE_THREAD: {"num_threads": 1}} if backend.name == "mujoco_cpu" else {}
    variants: dict[str, Any] = {_BARE: {}, _STATE: {}, **threaded, _RGB: _camera(128), "rgb 64x64": _camera(64)}
    modes = TASKS[env_id]().robots()[0].control_modes
    variants |= {mode: {"control_mode": mode} for mode in _TOOL_MODES if mode in modes}
    if only is not None:
        variants = {name: variants[name] for name in (_BARE, _STATE, *only)}
    build = functools.partial(make, env_id, num_envs=num_envs, sim_backend=backend.name, device=backend.device)
    return {name: warmed_up(stack.enter_context(build(**arguments))) for name, arguments in variants.items()}


def _peers(stack: contextlib.ExitStack, env_id: str) -> dict[str, Peer]:
    state = start_peer(stack, env_id, 50)
    rgb = state and start_peer(stack, env_id, 2, **_camera(128))
    return {_PEERS[name]: peer for name, peer in ((_STATE, state), (_RGB, rgb)) if peer is not None}
