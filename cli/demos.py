"""`manibench demos`"""

import hashlib
import sys
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import gymnasium
import numpy as np
import torch
import tyro
from tqdm import tqdm

from manibench.baselines.evaluation.episodes import Player
from manibench.baselines.policies.checkpoints import read_checkpoint
from manibench.baselines.policies.inputs import action_bounds
from manibench.cli.actors import choose_actor
from manibench.cli.options import NewEpisodeOptions, TaskId
from manibench.cli.recording import envs_that_fit, observation_arguments, say_how_maniskill_replays
from manibench.data.trajectories.writer import TrajectoryWriter, describe_recording
from manibench.envs import BatchedEnv, UsageError, import_tasks, make
from manibench.envs.core.seeding import SEED_STRIDE, EpisodeRandom
from manibench.envs.utils.errors import check_float, check_int
from manibench.envs.utils.tensors import merged
from manibench.wrappers.base import BatchedWrapper
from manibench.wrappers.episode_buffer import EpisodeBuffer
from manibench.wrappers.replaying import ActionLabels

_MOST_TRIES_PER_SUCCESS, _FEWEST_TRIES = 50, 200
_NOISE_STREAM = 100


@dataclass(frozen=True)
class Options(NewEpisodeOptions):
    """Record successful episodes of the scripted expert, or of a checkpoint, in ManiSkill's trajectory format.

    If it is stopped, the same command carries on.
    """

    task: TaskId = None
    """By default, the checkpoint's."""
    count: int = 100
    """How many: the first seeds that succeed, in their order. Each ends at its first success."""
    checkpoint: Path | None = None
    """A policy to act in place of the expert. It decides the observations and the control mode."""
    output: Path | None = None
    """By default, demos/TASK/trajectory.OBS_MODE.CONTROL_MODE.h5."""
    obs_mode: str | None = None
    """By default, state."""
    control_mode: str | None = None
    """By default, the robot's first, such as pd_joint_delta_pos."""
    image_size: int | None = None
    """Width and height of the cameras."""
    noise: float = 0.0
    """Standard deviation of noise on each executed action, such as 0.1. The file's `actions` are without it, so they
    show how to recover from small errors."""
    seed: int = 0
    """Another seed gives other episodes."""
    num_envs: int | None = None
    """Episodes at once. By default 256, or as many as memory allows."""
    sim_backend: str = "auto"
    """The expert needs mujoco_cpu or mujoco_warp."""


def main(argv: Sequence[str], prog: str) -> None:
    options = tyro.cli(Options, args=argv, prog=prog, use_underscores=True)
    check_int("--count", options.count, 1, 10**6)
    check_float("--noise", options.noise, 0.0)
    check_int("--seed", options.seed, 0, 2**32 - 1)
    if options.import_module is not None:
        import_tasks(options.import_module)
    actor = choose_actor(options.task, options.checkpoint)
    if options.checkpoint is not None and (options.obs_mode or options.control_mode or options.image_size):
        raise UsageError(
            "A checkpoint has its own observations and control mode. Convert them with `manibench replay`."
        )
    if options.image_size is not None and options.obs_mode in (None, "state", "state_dict", "none"):
        print("Warning: --image_size has no effect without an --obs_mode that has images.", file=sys.stderr)
    arguments = merged(actor.env_kwargs, options.task_changes())
    arguments = observation_arguments(arguments, options.obs_mode, options.control_mode, options.image_size)
    arguments |= {"sim_backend": actor.backend(options.sim_backend)} | options.machine()
    with make(**arguments, num_envs=envs_that_fit(arguments, options.num_envs, options.count)) as env:
        act, name = actor.build(env), f"trajectory.{env.obs_mode}.{env.control_mode}.h5"
        output = options.output or Path("demos", arguments["env_id"], name)
        with TrajectoryWriter(output, _header(env, options)) as writer:
            labels = ActionLabels(env) if options.noise else None
            buffer = EpisodeBuffer(labels or env, writer)
            outcomes = _FirstOutcomes(buffer if labels is None else _Noise(buffer, options.noise, labels))
            failures = _collect(buffer, outcomes, Player(actor.wrap(outcomes), act), options.count, options.seed)
        print(f"Wrote {options.count:,} episodes to {output}. {failures:,} more failed, and were left out.")
        say_how_maniskill_replays(env)


def _header(env: BatchedEnv, options: Options) -> dict[str, Any]:
    command: dict[str, Any] = {"name": "demos", "--seed": options.seed, "--noise": options.noise}
    if options.checkpoint is None:
        return describe_recording(env, command, source_type="motionplanning", source_desc="manibench's scripted expert")
    digest = hashlib.sha256()
    for weights in read_checkpoint(options.checkpoint).weights.values():
        digest.update(weights.numpy().tobytes())
    command["weights"] = digest.hexdigest()[:16]
    return describe_recording(env, command, source_type="rl", source_desc=f"The policy {options.checkpoint}")


class _Noise(BatchedWrapper):
    """Adds noise to each action, which depends only on the episode's seed. `labels` gets the action without it."""

    def __init__(self, env: gymnasium.Env, deviation: float, labels: ActionLabels) -> None:
        super().__init__(env)
        self._deviation = deviation
        self._labels = labels
        self._bounds = action_bounds(env).to(self.device)

    def reset(self, seed: Any = None, options: dict[str, Any] | None = None) -> tuple[Any, dict[str, Any]]:
        result = super().reset(seed, options)
        seeds, episodes, _ = self.base_env.episode_seeds().T
        self._random = EpisodeRandom(seeds, episodes, _NOISE_STREAM)
        return result

    def step(self, action: Any) -> tuple[Any, Any, Any, Any, dict[str, Any]]:
        self._labels.label = action
        return super().step((action + self._random.normal(action.shape[1], self._deviation)).clamp(*self._bounds))


class _FirstOutcomes(BatchedWrapper):
    """Notes how each env's episode ends. It lies beneath the policy's wrappers, and sees every step."""

    def reset(self, seed: Any = None, options: dict[str, Any] | None = None) -> tuple[Any, dict[str, Any]]:
        self.running = torch.ones(self.num_envs, dtype=torch.bool)
        self.solved = torch.zeros_like(self.running)
        self.lengths = torch.zeros(self.num_envs, dtype=torch.int64)
        return super().reset(seed, options)

    def step(self, action: Any) -> tuple[Any, Any, Any, Any, dict[str, Any]]:
        _, _, terminated, truncated, info = result = super().step(action)
        self.lengths += self.running
        self.solved |= self.running & info["success"].cpu()
        self.running &= ~(terminated | truncated).cpu()
        return result


def _collect(buffer: EpisodeBuffer, outcomes: _FirstOutcomes, player: Player, count: int, seed: int) -> int:
    """Write the first `count` seeds that succeed, in their order, however long each takes. Returns how many failed."""
    saved, last = buffer.writer.count, buffer.writer.last_entry()
    tried = 0 if last is None else last["manibench"]["seed"] // SEED_STRIDE + 1
    if saved > count:
        raise UsageError(f"--count is {count:,}, and the unfinished {buffer.writer.path} has {saved:,} already.")
    with tqdm(total=count, initial=saved, unit=" episodes") as progress:
        while saved < count:
            if tried - saved >= _FEWEST_TRIES + _MOST_TRIES_PER_SUCCESS * saved:
                raise UsageError(f"Only {saved} of {tried} episodes succeeded.")
            player.reset(seed=[seed + (tried + i) * SEED_STRIDE for i in range(buffer.num_envs)])
            for _ in player.steps():
                solved_before = outcomes.solved.cumsum(0) - outcomes.solved.long()
                needed = solved_before < count - saved
                if not (outcomes.running & needed).any():
                    break
            kept = outcomes.solved & needed
            buffer.finish(np.arange(buffer.num_envs), lengths=(outcomes.lengths * kept).numpy())
            saved += int(kept.sum())
            tried += int(needed.sum())
            progress.update(saved - progress.n)
    return tried - saved
