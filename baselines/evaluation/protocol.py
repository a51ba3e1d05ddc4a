"""The benchmark's protocol: whole episodes from fixed seeds, with the mean action."""

from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor

from manibench.baselines.policies.policy import Policy
from manibench.envs import BatchedEnv
from manibench.envs.core.seeding import SEED_STRIDE
from manibench.envs.utils.machine import one_torch_thread
from manibench.envs.utils.tensors import leaves, tree_map
from manibench.wrappers import ManiSkillVectorEnv

FIRST_PROTOCOL_ENV = 2**30 + 2**29
"""Episode i has the seed that env number FIRST_PROTOCOL_ENV + i would get, which no run trains or selects on."""
_CHUNK = 32


@dataclass(frozen=True)
class Outcome:
    seed: int
    success_once: bool
    success_at_end: bool
    episode_return: float
    diverged: bool
    """Such an episode counts as a failure."""
    states: list[dict[str, Any]]
    """Each with one row. They are kept only for an episode that never succeeded, and only if asked for."""


def play_episodes(env: BatchedEnv, policy: Policy, count: int, seed: int, keep_failures: bool) -> Iterator[Outcome]:
    """In the order of their seeds. On the CPU backends, `env.num_envs` does not change them."""
    vector = ManiSkillVectorEnv(env, auto_reset=False, ignore_terminations=True, record_metrics=True, recover=True)
    for first in range(0, count, env.num_envs):
        seeds = [seed + (FIRST_PROTOCOL_ENV + first + i) * SEED_STRIDE for i in range(env.num_envs)]
        observation, info = vector.reset(seed=seeds)
        states, diverged = [env.get_state_dict()], torch.zeros_like(env.elapsed_steps, dtype=torch.bool)
        for _ in range(env.max_episode_steps):
            observation, _, _, _, info = vector.step(_act(policy, observation, first).nan_to_num())
            diverged |= info["diverged"]
            states += [env.get_state_dict()] if keep_failures else []
        episode = info["episode"]
        once, at_end = (episode.get(f"success_{when}", diverged) & ~diverged for when in ("once", "at_end"))
        columns = zip(seeds, once.tolist(), at_end.tolist(), episode["return"].tolist(), diverged.tolist(), strict=True)
        for i, row in zip(range(count - first), columns, strict=False):
            kept = [tree_map(lambda rows, i=i: rows[[i]], state) for state in states if keep_failures and not row[1]]
            yield Outcome(*row, kept)


@one_torch_thread()
def _act(policy: Policy, observation: Any, first: int) -> Tensor:
    """A matrix product's last bits depend on its size, so episode i is always row i % 32 of a batch of 32."""
    count, before = len(next(leaves(observation))), first % _CHUNK
    chunks = (torch.arange(start, start + _CHUNK).clamp(0, count - 1) for start in range(-before, count, _CHUNK))
    actions = [policy(tree_map(lambda leaf, rows=rows: leaf[rows], observation)) for rows in chunks]
    return torch.cat(actions)[before : before + count]
