"""The benchmark's protocol: whole episodes from fixed seeds. Every success rate that we publish comes from here."""

import contextlib
import dataclasses
import sys
from collections.abc import Iterator
from dataclasses import replace
from typing import Any

import torch
from torch import Tensor
from tqdm import tqdm

from manibench.baselines.evaluation.episodes import Act, Player
from manibench.baselines.evaluation.scores import Evaluation, Outcome
from manibench.baselines.policies.method import Wrap, unwrapped
from manibench.baselines.policies.policy import Policy
from manibench.envs import BatchedEnv, UsageError, make
from manibench.envs.backends import choose_backend
from manibench.envs.core.seeding import SEED_STRIDE
from manibench.envs.maniskill.arguments import for_maniskill
from manibench.envs.tasks import TASKS
from manibench.envs.utils.errors import check_int
from manibench.envs.utils.machine import one_torch_thread
from manibench.envs.utils.tensors import leaves, merged, tree_map
from manibench.envs.world.randomization import check_randomization
from manibench.wrappers.divergence import flag_divergence
from manibench.wrappers.metrics import EpisodeMetrics
from manibench.wrappers.task_meter import TaskMeter

FIRST_PROTOCOL_ENV = 2**30 + 2**29
"""Episode i has the seed that env number FIRST_PROTOCOL_ENV + i would get, which no run trains or selects on."""
_CHUNK = 32


def evaluate(
    policy: Act,
    env_id: str | None = None,
    *,
    episodes: int = 256,
    num_envs: int | None = None,
    seed: int = 0,
    keep_failures: int = 0,
    **arguments_of_make: Any,
) -> Evaluation:
    """Score any policy by the benchmark's protocol.

    Args:
        policy: any callable from a batch of the env's observations to actions. If it has `reset(env_idx)`, that is
            called as episodes start. One from `load_policy` brings its task, its arguments and its wrappers.
        env_id: the task.
        episodes: how many. Episode i is the same for any number.
        num_envs: episodes at once: by default 256, or 8 on `physx_cpu`.
        seed: another seed gives other episodes.
        keep_failures: keep the states of this many episodes that never succeeded.
        **arguments_of_make: such as `obs_mode`, `control_mode` or `sim_backend`. Those that change the task are
            printed, and listed in the result's `departures`.

    Example:
        result = evaluate(lambda observation: torch.zeros(len(observation), 8), env_id="PickCube-v1")
        result.success_once, result.intervals["success_once"]
    """
    if not callable(policy):
        raise UsageError(f"policy must be callable, got {policy!r}. To score a checkpoint, pass load_policy(path).")
    check_int("episodes", episodes, 1, 10**6)
    check_int("seed", seed, 0, 2**32 - 1)
    arguments = protocol_arguments(policy, env_id, arguments_of_make)
    if num_envs is None:
        num_envs = 8 if arguments["sim_backend"] == "physx_cpu" else 256
    wrap = policy.wrap if isinstance(policy, Policy) else unwrapped
    with contextlib.closing(make(**arguments, num_envs=min(episodes, check_int("num_envs", num_envs)))) as env:
        if changes := departures(env):
            print(f"This departs from the protocol: {'; '.join(changes)}.", file=sys.stderr)
        return score(env, policy, episodes, seed, wrap, keep_failures)


def protocol_arguments(policy: Act, env_id: str | None, given: dict[str, Any]) -> dict[str, Any]:
    """The arguments of `make`: the given ones, then the policy's own, with the backend chosen."""
    own = dict(policy.env_kwargs) if isinstance(policy, Policy) else {}
    if env_id is None and "env_id" not in own:
        raise UsageError("This policy does not name its task, so give an env_id.")
    env_id = str(env_id or own["env_id"]).removeprefix("manibench/")
    robots = given.get("robot_uids", own.get("robot_uids"))
    asked = given.get("sim_backend", "auto")
    asked = policy.backend(asked) if isinstance(policy, Policy) else asked
    backend = choose_backend(env_id, asked, given.get("device"), robots)
    own["env_id"] = env_id
    if backend.name.startswith("physx"):
        varies = env_id not in TASKS or TASKS[env_id].reconfigures()
        own = for_maniskill(own) | {"reconfiguration_freq": int(varies)}  # A seed must decide the geometry too.
    return merged(own, given) | {"sim_backend": backend.name, "device": backend.device}


def score(
    env: BatchedEnv, policy: Act, episodes: int, seed: int = 0, wrap: Wrap = unwrapped, keep_failures: int = 0
) -> Evaluation:
    """As `evaluate`, in an env that the caller has made."""
    outcomes, kept = [], 0
    played = _play(env, policy, episodes, seed, wrap, keep_states=keep_failures > 0)
    for outcome in tqdm(played, total=episodes, unit=" episodes", disable=None, leave=False):
        kept += bool(outcome.states)
        outcomes.append(outcome if kept <= keep_failures else replace(outcome, states=[]))
    return Evaluation(outcomes, departures(env), env.env_kwargs, env.sim_backend, env.task_version, seed)


def departures(env: BatchedEnv) -> list[str]:
    """What makes this env another task than its id says. Observations, control modes and robots are a free choice."""
    arguments, found = env.env_kwargs, []
    if env.max_episode_steps != env.task_time_limit:
        found.append(f"a time limit of {env.max_episode_steps} steps, not {env.task_time_limit}")
    if amounts := check_randomization(arguments.get("randomization", False)):
        found.append(f"randomisation of {', '.join(f'{name} {amount}' for name, amount in amounts.items())}")
    task = TASKS.get(arguments["env_id"])
    own_names = {each.name for each in dataclasses.fields(task)} - {"robot_uids"} if task else set()
    for name, value in for_maniskill(arguments).items():  # It leaves out the values that are the task's defaults.
        if name in own_names or (name == "sim_config" and value):
            found.append(f"{name}={value}")
    return found


def _play(env: BatchedEnv, policy: Act, count: int, seed: int, wrap: Wrap, keep_states: bool) -> Iterator[Outcome]:
    scorer = _Scorer(env, keep_states)
    wrapped = wrap(scorer)
    for first in range(0, count, env.num_envs):
        seeds = [seed + (FIRST_PROTOCOL_ENV + first + i) * SEED_STRIDE for i in range(env.num_envs)]
        player = Player(wrapped, _InFixedChunks(policy, first) if _is_ours(policy) else policy)
        player.reset(seed=seeds)
        for _ in player.steps():
            if scorer.steps >= env.max_episode_steps:
                break
        yield from scorer.outcomes(seeds[: count - first])


class _Scorer(TaskMeter):
    """Keeps the score beneath the policy's wrappers, which therefore cannot change it."""

    def __init__(self, env: BatchedEnv, keep_states: bool) -> None:
        super().__init__(env, ignore_terminations=True)
        env.recovers = True
        self._keep_states = keep_states

    def reset(self, seed: Any = None, options: dict[str, Any] | None = None) -> tuple[Any, dict[str, Any]]:
        result = super().reset(seed, options)
        self.steps = 0
        self._metrics = EpisodeMetrics(self.num_envs, self.device, whole_episodes=True)
        self._diverged = torch.zeros(self.num_envs, dtype=torch.bool, device=self.device)
        self._unsolved_steps = torch.zeros(self.num_envs, dtype=torch.int64, device=self.device)
        self._states = [self.base_env.get_state_dict()] if self._keep_states else []
        return result

    def step(self, action: Any) -> tuple[Any, Any, Any, Any, dict[str, Any]]:
        if action is None:  # The env would take it for "keep the targets".
            raise UsageError("The policy returned None in place of a batch of actions.")
        env = self.base_env
        observation, reward, _, _, info = result = super().step(action)
        diverged = flag_divergence(env, observation, reward)
        env.check_faults()
        if self.steps <= env.max_episode_steps:
            self._diverged |= diverged
            self._episode = self._metrics.record(reward.masked_fill(diverged, 0), info)
            self._unsolved_steps += ~self._metrics.totals["success_once"]
            if self._keep_states:
                self._states.append(env.get_state_dict())
        return result

    def outcomes(self, seeds: list[int]) -> Iterator[Outcome]:
        never, sound = torch.zeros_like(self._diverged), ~self._diverged
        once = (self._episode.get("success_once", never) & sound).tolist()
        at_end = (self._episode.get("success_at_end", never) & sound).tolist()
        returns, diverged = self._episode["return"].tolist(), self._diverged.tolist()
        unsolved_steps = self._unsolved_steps.tolist()
        for i, seed in enumerate(seeds):
            states = [] if once[i] else [tree_map(lambda rows, i=i: rows[[i]], state) for state in self._states]
            steps_to_success = unsolved_steps[i] + 1 if once[i] else None
            yield Outcome(seed, once[i], at_end[i], returns[i], diverged[i], steps_to_success, states)


def _is_ours(policy: Act) -> bool:
    return type(policy) is Policy and type(policy.agent).__module__.startswith("manibench.")


class _InFixedChunks:
    """One of our own policies, for one round of episodes, with results that do not depend on the number of envs.

    A matrix product's last bits depend on its size, so episode i is always row i % 32 of a batch of 32.
    """

    def __init__(self, policy: Any, first_episode: int) -> None:
        self._policy: Policy = policy
        self._before = first_episode % _CHUNK
        self._memories: dict[int, Tensor] = {}

    @one_torch_thread()
    def __call__(self, observation: Any) -> Tensor:
        count, actions = len(next(leaves(observation))), []
        for start in range(-self._before, count, _CHUNK):
            rows = torch.arange(start, start + _CHUNK).clamp(0, count - 1)
            chunk = tree_map(lambda leaf, rows=rows: leaf[rows], observation)
            action, self._memories[start] = self._policy.act(chunk, self._memories.get(start))
            actions.append(action)
        return torch.cat(actions)[self._before : self._before + count].nan_to_num()
