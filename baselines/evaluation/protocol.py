"""The benchmark's protocol: whole episodes from fixed seeds. Every success rate that we publish comes from here."""

import contextlib
import sys
from collections.abc import Iterator
from dataclasses import replace
from pathlib import Path
from typing import Any

import torch
from torch import Tensor
from tqdm import tqdm

from manibench.baselines.evaluation.any_policy import OneActionAtATime, in_eval_mode, policy_name
from manibench.baselines.evaluation.departures import (
    PROTOCOL_EPISODES,
    episode_departures,
    reconfiguration_freq,
    task_departures,
)
from manibench.baselines.evaluation.episodes import Act, Player
from manibench.baselines.evaluation.lerobot_policy import LeRobotPolicy
from manibench.baselines.evaluation.scores import Evaluation, Outcome
from manibench.baselines.policies.loading import FilePath
from manibench.baselines.policies.policy import Policy
from manibench.data.lerobot_record import DatasetRecord
from manibench.data.video import write_states
from manibench.envs import BatchedEnv, UsageError, make
from manibench.envs.backends import choose_backend
from manibench.envs.core.seeding import SEED_STRIDE
from manibench.envs.maniskill.arguments import for_maniskill
from manibench.envs.tasks.parity import failed_parity_checks
from manibench.envs.utils.errors import check_int, check_name, say_once
from manibench.envs.utils.files import check_writable
from manibench.envs.utils.machine import one_torch_thread
from manibench.envs.utils.tensors import leaves, merged, tree_map
from manibench.wrappers.divergence import flag_divergence
from manibench.wrappers.metrics import EpisodeMetrics
from manibench.wrappers.task_meter import TaskMeter

FIRST_PROTOCOL_ENV = 2**30 + 2**29
"""Episode i has the seed that env number FIRST_PROTOCOL_ENV + i would get, which no run trains or selects on."""
_CHUNK = 32
_USUAL_VIDEOS = 8


def evaluate(
    policy: Act,
    env_id: str | None = None,
    *,
    episodes: int = PROTOCOL_EPISODES,
    num_envs: int | None = None,
    seed: int = 0,
    name: str | None = None,
    chunk_steps: int | None = None,
    videos: FilePath | None = None,
    failure_videos: FilePath | None = None,
    max_videos: int | None = None,
    keep_failures: int = 0,
    **arguments_of_make: Any,
) -> Evaluation:
    """Score any policy by the benchmark's protocol.

    Args:
        policy: any callable from a batch of the env's observations to actions, as a tensor or an array. Its networks
            act in eval mode. If it has `reset()` or `reset(env_idx)`, that is called as episodes start. If it has a
            parameter `instruction`, that gets the task's. One from `load_policy` brings its task, its arguments and
            its wrappers, and a `LeRobotPolicy` those of its data.
        env_id: the task.
        episodes: how many. Episode i is the same for any number.
        num_envs: episodes at once: by default 256, or 8 on `physx_cpu`.
        seed: another seed gives other episodes.
        name: the method's, for errors and for `manibench report`, which takes scores of one name for its seeds.
        chunk_steps: for a policy that returns chunks [num_envs, steps, action size], how many steps are played before
            it is asked again. By default, all.
        videos: a folder for videos of the first episodes.
        failure_videos: a folder for videos of the first episodes that never succeeded.
        max_videos: the most videos of each of those kinds. By default, 8.
        keep_failures: keep the states of this many episodes that never succeeded.
        **arguments_of_make: such as `obs_mode`, `control_mode` or `sim_backend`. Those that change the task are
            printed, and listed in the result's `departures`.

    Example:
        result = evaluate(lambda observation: torch.zeros(len(observation), 8), env_id="PickCube-v1")
        result.success_once, result.intervals["success_once"]
    """
    arguments, num_envs = planned(policy, arguments_of_make, episodes, env_id, num_envs, seed, name, chunk_steps)
    if max_videos is not None and videos is None and failure_videos is None:
        raise UsageError("max_videos needs a folder for them: videos or failure_videos.")
    most = _USUAL_VIDEOS if max_videos is None else check_int("max_videos", max_videos, 0)
    for folder in (videos, failure_videos):
        if folder is not None:
            check_writable(Path(folder, "episode_0.mp4"))
    keep_failures = max(check_int("keep_failures", keep_failures, 0), 0 if failure_videos is None else most)
    keep_first = 0 if videos is None else most
    with contextlib.closing(make(**arguments, num_envs=num_envs)) as env:
        result = score(env, policy, episodes, seed, name, chunk_steps, keep_first, keep_failures)
    for caveat in result.caveats:
        print(caveat, file=sys.stderr)
    numbered = list(enumerate(result.episodes))
    if videos is not None:
        _film(numbered[:most], arguments, Path(videos))
    if failure_videos is not None:
        _film([each for each in numbered if not each[1].success_once][:most], arguments, Path(failure_videos))
    return result


def planned(
    policy: Act,
    arguments_of_make: dict[str, Any],
    episodes: int,
    env_id: str | None = None,
    num_envs: int | None = None,
    seed: int = 0,
    name: str | None = None,
    chunk_steps: int | None = None,
) -> tuple[dict[str, Any], int]:
    """Check these arguments of `evaluate`. Returns those of `make`, and the number of envs."""
    if not callable(policy):
        raise UsageError(f"policy must be callable, got {policy!r}. To score a checkpoint, pass load_policy(path).")
    check_int("episodes", episodes, 1, 10**6)
    check_int("seed", seed, 0, 2**32 - 1)
    if name is not None:
        check_name("name", name)
    if chunk_steps is not None:
        check_int("chunk_steps", chunk_steps)
    if "render_mode" in arguments_of_make:
        say_once("render_mode changes nothing in a score. To film the policy, give a folder as `videos`.")
    arguments = protocol_arguments(policy, env_id, arguments_of_make)
    if num_envs is None:
        num_envs = 8 if arguments["sim_backend"] == "physx_cpu" else 256
    return arguments, min(episodes, check_int("num_envs", num_envs))


def protocol_arguments(policy: Act | DatasetRecord, env_id: str | None, given: dict[str, Any]) -> dict[str, Any]:
    """The arguments of `make`: the given ones, then those of the policy or its data, with the backend chosen."""
    env_id = env_id and str(env_id).removeprefix("manibench/")
    origin = policy.data.record if isinstance(policy, LeRobotPolicy) else policy
    if isinstance(origin, DatasetRecord):
        own = origin.evaluation_kwargs(given | {"env_id": env_id})
    else:
        own = dict(origin.env_kwargs) if isinstance(origin, Policy) else {}
    if env_id is None and "env_id" not in own:
        raise UsageError("This policy does not name its task, so give an env_id.")
    env_id = env_id or own["env_id"]
    robots = given.get("robot_uids", own.get("robot_uids"))
    asked = given.get("sim_backend", "auto")
    asked = origin.backend(asked) if isinstance(origin, Policy | DatasetRecord) else asked
    backend = choose_backend(env_id, asked, given.get("device"), robots)
    own["env_id"] = env_id
    if backend.name.startswith("physx"):
        own = for_maniskill(own) | {"reconfiguration_freq": reconfiguration_freq(env_id)}
    return merged(own, given) | {"sim_backend": backend.name, "device": backend.device}


def score(
    env: BatchedEnv,
    policy: Act,
    episodes: int,
    seed: int = 0,
    name: str | None = None,
    chunk_steps: int | None = None,
    keep_first: int = 0,
    keep_failures: int = 0,
) -> Evaluation:
    """As `evaluate`, in an env that the caller has made. The `keep_first` episodes keep their states too."""
    if isinstance(policy, LeRobotPolicy):
        policy.data.record.check_env(env)
    scorer = _Scorer(env, name or policy_name(policy), keep_states=keep_first + keep_failures > 0)
    outcomes: list[Outcome] = []
    failures = 0
    with in_eval_mode(policy):
        played = _play(scorer, policy, episodes, seed, chunk_steps)
        for row, outcome in tqdm(played, total=episodes, unit=" episodes", disable=None, leave=False):
            failures += not outcome.success_once
            is_kept = len(outcomes) < keep_first or (not outcome.success_once and failures <= keep_failures)
            outcomes.append(replace(outcome, states=scorer.states(row)) if is_kept else outcome)
    return Evaluation(
        outcomes,
        task_departures(env.env_kwargs, env.task_time_limit) + episode_departures(episodes, seed),
        env.env_kwargs,
        env.sim_backend,
        env.task_version,
        seed,
        failed_parity_checks(env.env_kwargs["env_id"], env.sim_backend),
        name,
        chunk_steps,
    )


def episode_seeds(seed: int, first: int, count: int) -> list[int]:
    return [seed + (FIRST_PROTOCOL_ENV + first + i) * SEED_STRIDE for i in range(count)]


def _play(
    scorer: "_Scorer", policy: Act, count: int, seed: int, chunk_steps: int | None
) -> Iterator[tuple[int, Outcome]]:
    """Each outcome comes with its env's row."""
    env = scorer.base_env
    wrapped = policy.wrap(scorer) if isinstance(policy, Policy) else scorer
    for first in range(0, count, env.num_envs):
        seeds = episode_seeds(seed, first, env.num_envs)
        act = _InFixedChunks(policy, first) if _is_ours(policy) else policy
        player = Player(wrapped, OneActionAtATime(act, scorer.policy_name, env, chunk_steps))
        player.reset(seed=seeds)
        for _ in player.steps():
            if scorer.steps >= env.max_episode_steps:
                break
        yield from enumerate(scorer.outcomes(seeds[: count - first]))


def _film(numbered: list[tuple[int, Outcome]], arguments: dict[str, Any], folder: Path) -> None:
    with make(**merged(arguments, {"render_mode": "all"})) as env:
        for number, outcome in numbered:
            env.reset(seed=outcome.seed)  # On PhysX, this is what brings back the episode's geometry.
            write_states(path := folder / f"episode_{number}.mp4", env, outcome.states)
            print(f"Wrote {path}")


class _Scorer(TaskMeter):
    """Keeps the score beneath the policy's wrappers, which therefore cannot change it."""

    def __init__(self, env: BatchedEnv, policy_name: str, keep_states: bool) -> None:
        super().__init__(env, ignore_terminations=True)
        env.recovers = True
        self.policy_name = policy_name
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
        env = self.base_env
        action, is_bad = self._finite(action)
        observation, reward, _, _, info = result = super().step(action)
        diverged = flag_divergence(env, observation, reward)
        if len(bad := env.check_faults(is_bad & ~self._diverged)):  # A diverged env's observation may be to blame.
            raise UsageError(
                f"The policy {self.policy_name} returned actions that are not finite (NaN or infinity) for {len(bad)} "
                f"of {self.num_envs} envs, at step {self.steps}. Check its weights, and its inputs' normalisation."
            )
        if self.steps <= env.max_episode_steps:
            self._diverged |= diverged
            self._episode = self._metrics.record(reward.masked_fill(diverged, 0), info)
            self._unsolved_steps += ~self._metrics.totals["success_once"]
            if self._keep_states:
                self._states.append(env.get_state_dict())
        return result

    def _finite(self, action: Any) -> tuple[Any, Tensor]:
        """The actions, with zeros for what is not finite; and bool [num_envs], the envs that had any such."""
        action = tree_map(lambda part: torch.as_tensor(part, device=self.device), action)
        is_bad = torch.zeros_like(self._diverged)
        for part in map(torch.atleast_2d, leaves(action)):
            if len(part) == self.num_envs:  # The env explains any other shape.
                is_bad |= ~part.isfinite().flatten(1).all(dim=1)
        return tree_map(lambda part: part.nan_to_num(0.0, 0.0, 0.0), action), is_bad

    def states(self, row: int) -> list[dict[str, Any]]:
        return [tree_map(lambda rows: rows[[row]], state) for state in self._states]

    def outcomes(self, seeds: list[int]) -> Iterator[Outcome]:
        never, sound = torch.zeros_like(self._diverged), ~self._diverged
        once = (self._episode.get("success_once", never) & sound).tolist()
        at_end = (self._episode.get("success_at_end", never) & sound).tolist()
        returns, diverged = self._episode["return"].tolist(), self._diverged.tolist()
        unsolved_steps = self._unsolved_steps.tolist()
        for i, seed in enumerate(seeds):
            steps_to_success = unsolved_steps[i] + 1 if once[i] else None
            yield Outcome(seed, once[i], at_end[i], returns[i], diverged[i], steps_to_success)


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
        return torch.cat(actions)[self._before : self._before + count]
