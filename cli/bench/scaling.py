"""Steps a second by the number of envs, the number of threads and the camera's size."""

import contextlib
from collections.abc import Sequence
from typing import Any

from manibench.cli.bench.timing import Stopwatch, random_actions, warmed_up
from manibench.envs import make
from manibench.envs.core.backend import Backend
from manibench.envs.utils.machine import usable_cores

_SHARES_OF_ENVS, _IMAGE_SIZES = (1 / 1024, 1 / 64, 1 / 16, 1 / 4, 1, 4), (32, 64, 128, 256)


def measure_scaling(
    env_id: str,
    backend: Backend,
    num_envs: int,
    steps: int,
    varied: Sequence[str] = ("num_envs", "num_threads", "image_size"),
) -> list[dict[str, Any]]:
    """One thing varies at a time, and its values take turns. Each ratio is to the first of them."""
    threads = {2**power for power in range(usable_cores().bit_length())} | {usable_cores()}
    series = {
        "num_envs": sorted({max(1, round(share * num_envs)) for share in _SHARES_OF_ENVS}),
        "num_threads": sorted(threads) if backend.name == "mujoco_cpu" else [],
        "image_size": list(_IMAGE_SIZES),
    }
    common: dict[str, Any] = {"num_envs": num_envs, "sim_backend": backend.name, "device": backend.device}
    rows = []
    for name in varied:
        values, watch = series[name], Stopwatch(backend.device)
        with contextlib.ExitStack() as stack:
            envs = [stack.enter_context(make(env_id, **common | _arguments(name, value))) for value in values]
            for actions in zip(*(random_actions(warmed_up(env), steps) for env in envs), strict=True):
                for value, env, action in zip(values, envs, actions, strict=True):
                    with watch.timing(str(value), env.num_envs):
                        env.step(action)
        rates = [watch.rate(str(value)) for value in values]
        rows += [
            {"varied": name, "value": value, "steps_per_second": rate, "ratio": rate / rates[0]}
            for value, rate in zip(values, rates, strict=True)
        ]
    return rows


def _arguments(name: str, value: int) -> dict[str, Any]:
    if name == "image_size":
        return {"obs_mode": "rgb", "sensor_configs": {"width": value, "height": value}}
    return {name: value}
