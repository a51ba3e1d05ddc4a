"""How many operations Python starts in a step and in an update. On a GPU each costs microseconds, whatever its size."""

import contextlib
import sys
from collections import Counter
from collections.abc import Iterator
from types import FrameType
from typing import Any

import torch
from torch.utils._python_dispatch import TorchDispatchMode  # The import that torch's manual gives for it.

from manibench.baselines import Collector, Config, Method, TrainingEnv, configure, default_agent
from manibench.baselines.ppo import Learner
from manibench.baselines.runs.environments import make_env
from manibench.baselines.runs.setup import new_spec
from manibench.cli.bench.timing import random_actions
from manibench.envs import make
from manibench.envs.core.backend import Backend
from manibench.envs.utils import warp_runtime
from manibench.wrappers import ManiSkillVectorEnv

_ENVS = 8
_WARM_UPDATES = 3
"""After these, no graph is due for a check in the next update."""


def measure_launches(env_id: str, backend: Backend) -> list[dict[str, Any]]:
    """The counts do not depend on the number of envs. Views are left out, as they launch nothing."""
    counts = {"a step with a camera and an auto-reset": count_step(env_id, backend)}
    place = {"env_id": env_id, "sim_backend": backend.name, "device": str(backend.device)}
    sizes = {"num_envs": _ENVS, "num_steps": 4, "num_minibatches": 8, "update_epochs": 3}
    config = configure(**place, **sizes, obs_mode="rgb", target_kl=1e9)  # It is checked, and never passed.
    with collector_and_learner(config, backend) as (collector, learner):
        rollout = collector.collect(config.num_steps)
        for _ in range(_WARM_UPDATES if config.cudagraphs else 1):
            learner.update(rollout, progress=0)
        with counted() as counts["an update of 24 minibatches, from pixels"]:
            learner.update(rollout, progress=0)
    return [
        {"what": what, "torch_operations": each.total() - each["warp"], "Warp_launches": each["warp"]}
        for what, each in counts.items()
    ]


def count_step(env_id: str, backend: Backend) -> Counter[str]:
    """Of the vector env as training sets it up, with metrics and recovery."""
    env = make(env_id, num_envs=_ENVS, obs_mode="rgb", sim_backend=backend.name, device=backend.device)
    with contextlib.closing(ManiSkillVectorEnv(env, record_metrics=True, recover=True)) as vector:
        (action,) = random_actions(env, 1)
        vector.step(action)
        env.elapsed_steps[0] = env.max_episode_steps
        with counted() as counts:
            vector.step(action)
    return counts


@contextlib.contextmanager
def collector_and_learner(config: Config, backend: Backend) -> Iterator[tuple[Collector, Learner]]:
    """The two halves of an iteration, with a new agent and no run around them."""
    with (
        warp_runtime.using(backend.device),  # Graphs are captured on the current GPU.
        make_env(config, backend, config.num_envs, None) as env,
        torch.random.fork_rng(devices=[]),
    ):
        agent = default_agent(new_spec(config, env)).to(backend.device)
        generator, graphs = torch.Generator(backend.device).manual_seed(0), config.cudagraphs
        envs = TrainingEnv(env, config, config.seed)
        collector = Collector(envs, agent, generator, keep_images=agent.learns_from_images, graphs=graphs)
        yield collector, Learner(config, agent, Method(), generator, graphs=graphs)


@contextlib.contextmanager
def counted() -> Iterator[Counter[str]]:
    """Yields each torch operation's count, and under `warp` that of our launches of Warp's kernels and graphs."""
    counts = Counter[str]()
    launchers = (warp_runtime.launch.__code__, warp_runtime.launch_graph.__code__)

    class Operations(TorchDispatchMode):
        def __torch_dispatch__(self, operation: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
            if not operation.is_view:
                counts[operation.name()] += 1
            return operation(*args, **(kwargs or {}))

    def note_launch(frame: FrameType, event: str, _: Any) -> None:
        if event == "call" and frame.f_code in launchers:
            counts["warp"] += 1

    sys.setprofile(note_launch)
    try:
        with Operations():
            yield counts
    finally:
        sys.setprofile(None)
