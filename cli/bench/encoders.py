"""Each encoder's update beside that of ManiSkill's `ppo_rgb.py` network."""

import contextlib
from typing import Any

import torch

from manibench.baselines import configure
from manibench.cli.bench.launches import collector_and_learner
from manibench.cli.bench.timing import Stopwatch
from manibench.envs.core.backend import Backend

_PEER = "ManiSkill's network"
_NETWORKS: dict[str, dict[str, Any]] = {
    _PEER: {"preset": "maniskill"},
    **{name: {"encoder": name} for name in ("nature", "cnn", "keypoints")},
}


def measure_encoders(env_id: str, backend: Backend, num_envs: int = 256, turns: int = 3) -> list[dict[str, Any]]:
    """PPO's updates take turns, each of 4 epochs over 4 steps of 128 x 128 images, in 2 minibatches, on all threads.

    Two encoders do a part of their work as the policy acts, once for each image. The last column counts that too.
    """
    flags: dict[str, Any] = {"env_id": env_id, "sim_backend": backend.name, "device": str(backend.device)}
    flags |= {"obs_mode": "rgb", "image_size": 128, "control_mode": "pd_joint_delta_pos", "target_kl": None}
    flags |= {"num_envs": num_envs, "num_steps": 4, "num_minibatches": 2, "update_epochs": 4}
    samples, watch = num_envs * flags["num_steps"] * flags["update_epochs"], Stopwatch(backend.device)
    with contextlib.ExitStack() as stack:
        contenders = {}
        for name, network in _NETWORKS.items():
            collector, learner = stack.enter_context(collector_and_learner(configure(**flags, **network), backend))
            rollout = collector.collect(flags["num_steps"])
            learner.update(rollout, progress=0)  # The first may capture a graph.
            contenders[name] = learner, rollout, collector.env.observation
        for _ in range(turns):
            for name, (learner, rollout, observation) in contenders.items():
                with watch.timing(f"{name} in all", samples):
                    with torch.no_grad():
                        for _ in range(flags["num_steps"]):
                            learner.agent.prepare(observation, update_statistics=True)
                    with watch.timing(name, samples):
                        learner.update(rollout, progress=0)
    return [
        {
            "network": name,
            "samples_per_second": watch.rate(name),
            "times_ManiSkill": watch.rate(name) / watch.rate(_PEER),
            "with_preparing": watch.rate(f"{name} in all") / watch.rate(f"{_PEER} in all"),
        }
        for name in _NETWORKS
    ]
