"""`--demos`: a trajectory file's steps, observed again in the run's own env."""

import contextlib
import hashlib
import sys
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import gymnasium
import torch
from torch import Tensor

from manibench.baselines.networks.agent import Agent, Inputs
from manibench.baselines.policies.inputs import AgentInputs, action_bounds
from manibench.baselines.runs.config import DemoSettings
from manibench.data.trajectories.batch import Batch, load_batch
from manibench.data.trajectories.conditions import amounts_of_randomization, check_conditions
from manibench.data.trajectories.reader import TrajectoryFile
from manibench.data.trajectories.starts import first_state
from manibench.envs import UsageError
from manibench.envs.core.seeding import EpisodeRandom
from manibench.envs.native.env import TaskEnv
from manibench.envs.utils.errors import check_mapping
from manibench.envs.utils.memory import check_fits
from manibench.envs.utils.tensors import leaves, merged, tree_map
from manibench.envs.world.euler_actions import ContinuousAngles
from manibench.wrappers.base import BatchedWrapper

_ROWS_AT_ONCE, _EPISODES_AT_ONCE = 1024, 128
_START_STREAM = 101


@dataclass(frozen=True)
class Demonstrations:
    """Each tensor has a row for each step of each episode, in order."""

    inputs: Inputs
    """What the agent would have observed, before `prepare`."""
    actions: Tensor
    """The labels, within the action's bounds."""
    last_rows: Tensor
    """int64: the last row of each row's episode."""
    states: dict[str, Any]
    """The simulator's, before each action."""
    lengths: list[int]
    """Of the episodes."""
    are_absolute: bool = False
    """Whether any of an action's numbers is in metres or radians, and not from -1 to 1."""

    def __len__(self) -> int:
        return len(self.actions)

    def sample(self, count: int, generator: torch.Generator | None) -> Tensor:
        """Random rows, int64 [count]."""
        return torch.randint(len(self), (count,), generator=generator, device=self.actions.device)

    def actions_from(self, rows: Tensor, steps: int) -> Tensor:
        """[rows, steps, action_size]: the actions from each row on. Past an episode's end its last one repeats."""
        ahead = torch.arange(steps, device=rows.device)
        return self.actions[torch.minimum(rows[:, None] + ahead, self.last_rows[rows, None])]

    def prepared(self, agent: Agent, rows: Tensor) -> Inputs:
        """These rows' inputs, after the agent's `prepare`."""
        with torch.no_grad():
            return agent.prepare({key: value.index_select(0, rows) for key, value in self.inputs.items()}, False)

    @torch.no_grad()
    def fit_normalizers(self, agent: Agent) -> None:
        """Show every step to the agent's running statistics."""
        for start in range(0, len(self), _ROWS_AT_ONCE):
            agent.prepare({key: value[start : start + _ROWS_AT_ONCE] for key, value in self.inputs.items()}, True)

    def digest(self) -> str:
        """A resumed run compares it, as the file may have been replaced."""
        return hashlib.sha256(self.actions.cpu().numpy().tobytes()).hexdigest()[:16]


def with_recorded_conditions(flags: dict[str, Any], recorded: dict[str, Any]) -> dict[str, Any]:
    """A run's flags, with the rates, the randomisation and the cameras of a file whose `env_kwargs` are `recorded`.

    Flags may change the cameras and add randomisation. A checkpoint keeps its own rate and cameras.
    """
    given, taken = flags["env_kwargs"], {}
    if amounts := amounts_of_randomization(recorded):
        is_added_to = "randomization" in given or flags.get("randomize")
        taken["randomization"] = amounts if is_added_to else recorded["randomization"]
    if flags.get("checkpoint") is None:
        config = check_mapping("sim_config", recorded.get("sim_config", {}))
        taken["sim_config"] = {name: config[name] for name in ("sim_freq", "control_freq") if name in config}
        if flags.get("obs_mode") == "rgb":
            cameras = check_mapping("sensor_configs", recorded.get("sensor_configs", {}))
            taken["sensor_configs"] = cameras if flags.get("image_size") is None else _without_sizes(cameras)
            taken["enable_shadow"] = recorded.get("enable_shadow")
    env_kwargs = merged({name: value for name, value in taken.items() if value}, given)
    check_conditions(recorded, env_kwargs)
    if {"width", "height"} <= taken.get("sensor_configs", {}).keys():
        flags = flags | {"image_size": None}  # In place of the preset's, which would have no effect.
    return flags | {"env_kwargs": env_kwargs}


def _without_sizes(cameras: dict[str, Any]) -> dict[str, Any]:
    kept = {name: value for name, value in cameras.items() if name not in ("width", "height")}
    return {name: _without_sizes(value) if isinstance(value, dict) else value for name, value in kept.items()}


def load_demonstrations(
    settings: DemoSettings, make_env: Callable[[int], AgentInputs], device: torch.device
) -> Demonstrations:
    """Only the file's states and actions are read, so it may have any observations, or none.

    `make_env` is given a number of envs.
    """
    with contextlib.ExitStack() as stack:
        file = stack.enter_context(TrajectoryFile(str(settings.demos)))
        chosen = _chosen_episodes(file, settings.num_demos)
        env = stack.enter_context(make_env(min(len(chosen), _EPISODES_AT_ONCE)))
        if not isinstance(task := env.base_env, TaskEnv):
            raise UsageError(f"--demos needs a MuJoCo backend, and this run is on {task.sim_backend}.")
        lengths = [file.episodes[index]["elapsed_steps"] for index in chosen]
        row_bytes = sum(leaf[0].nbytes for leaf in leaves({"inputs": env.get_obs(), "state": task.get_state_dict()}))
        needs = {f"{sum(lengths):,} steps of demonstrations": 2 * sum(lengths) * row_bytes}
        check_fits(needs, device, "Lower --num_demos or --image_size.")
        try:
            batches = (
                load_batch(file, chosen[first : first + task.num_envs], task.num_envs)
                for first in range(0, len(chosen), task.num_envs)
            )
            parts = [_observe(file, batch, env, task) for batch in batches]
        except UsageError as error:
            raise UsageError(f"Cannot learn from {file.path}: {error}") from error
    rows = tree_map(lambda *each: torch.cat(each).to(device), *parts)
    counts = torch.tensor(lengths, device=device)
    last_rows = (counts.cumsum(0) - 1).repeat_interleave(counts)
    bounds = action_bounds(env).to(device)
    actions, are_absolute = rows["actions"].clamp(*bounds), bool((bounds.abs() != 1).any())
    return Demonstrations(rows["inputs"], actions, last_rows, rows["states"], lengths, are_absolute)


class DemonstrationStarts(BatchedWrapper):
    """When envs are reset without a seed, a share of them start from a random state of the demonstrations.

    The choice depends only on each env's seed and episode.
    """

    def __init__(self, env: gymnasium.Env, demos: Demonstrations, share: float) -> None:
        super().__init__(env)
        self._states = tree_map(lambda rows: rows.to(self.device), demos.states)
        self._count, self._share = len(demos), share
        self.from_demos = torch.zeros(self.num_envs, dtype=torch.bool, device="cpu")
        """Which envs' present episodes began so."""

    def reset(self, seed: Any = None, options: dict[str, Any] | None = None) -> tuple[Any, dict[str, Any]]:
        options = options or {}
        seeds, episodes, _ = self.base_env.episode_seeds().T
        random, due = EpisodeRandom(seeds, episodes, _START_STREAM), self.base_env.mask_of(options.get("env_idx"))
        chosen = due & (random.uniform(1)[:, 0] < self._share) & (seed is None)
        self.from_demos = torch.where(due.cpu(), chosen.cpu(), self.from_demos)
        if not chosen.any():
            return super().reset(seed, options)
        rows = random.integers(self._count)[chosen]
        start = {"env_states": tree_map(lambda states: states[rows], self._states)}
        result = super().reset(None, options | {"env_idx": chosen, "reset_to_env_states": start})
        return super().reset(None, options | {"env_idx": others}) if (others := due & ~chosen).any() else result

    def state_dict(self) -> dict[str, Tensor]:
        return {"from_demos": self.from_demos}

    def load_state_dict(self, state: dict[str, Tensor]) -> None:
        self.from_demos = state["from_demos"]


def _chosen_episodes(file: TrajectoryFile, count: int | None) -> list[int]:
    good = [i for i, episode in enumerate(file.episodes) if episode["elapsed_steps"] and episode.get("success", True)]
    if len(good) < (count or 1):
        raise UsageError(f"{file.path} has {len(good)} episodes that end in success, and this needs {count or 1}.")
    if count is None and len(good) < len(file.episodes):
        print(f"{len(file.episodes) - len(good)} episodes of {file.path} failed, and are left out.", file=sys.stderr)
    return good[:count]


def _observe(file: TrajectoryFile, batch: Batch, env: AgentInputs, task: TaskEnv) -> dict[str, Any]:
    """The `inputs`, `actions` and `states` of the batch's steps, one episode after another."""
    if batch.labels.shape[2] != action_bounds(env).shape[1] or not batch.labels.isfinite().all():
        raise UsageError(f"its actions must be {action_bounds(env).shape[1]} finite numbers.")
    task.reset(seed=batch.seeds)  # It draws any randomisation that the file does not have.
    known, steps = task.get_state_dict(), []
    continuous = ContinuousAngles(task.simulation.controllers.values())  # Other programs' angles may jump.
    for step, labels in enumerate(batch.labels):
        recorded = batch.state(step) if step else first_state(file, batch, task)
        state = {key: value for key, value in recorded.items() if key in known}
        if "randomization" in state and not state["randomization"].keys() <= known["randomization"].keys():
            del state["randomization"]  # A resumed run may have begun without the file's.
        if "contacts" in known and "contacts" not in state and step > 0:
            # ManiSkill records no contact forces, and `is_grasped` needs them. They come from taking the step here.
            task.simulation.step(batch.actions[step - 1].to(task.device), undo_failures=True)
            task.faults.zero_()
            state["contacts"] = task.get_state_dict()["contacts"]
        task.set_state_dict(state)
        actions = continuous(labels, is_first=step == 0)
        steps.append({"inputs": env.get_obs(), "actions": actions, "states": task.get_state_dict()})
    is_real = torch.arange(len(steps)) < batch.lengths[:, None]
    return tree_map(lambda *each: torch.stack(each, dim=1).cpu()[is_real], *steps)
