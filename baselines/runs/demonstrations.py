"""`--demos`: a trajectory file's steps, observed again in the run's own env."""

import hashlib
import sys
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor

from manibench.baselines.networks.agent import Agent, Inputs
from manibench.baselines.policies.inputs import AgentInputs, action_bounds
from manibench.baselines.runs.config import DemoSettings
from manibench.data.trajectories.batch import Batch, load_batch
from manibench.data.trajectories.reader import TrajectoryFile
from manibench.envs import UsageError
from manibench.envs.native.env import TaskEnv
from manibench.envs.utils.memory import check_fits
from manibench.envs.utils.tensors import leaves, tree_map

_ROWS_AT_ONCE = 1024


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

    def __len__(self) -> int:
        return len(self.actions)

    def sample(self, count: int, generator: torch.Generator | None) -> Tensor:
        """Random rows, int64 [count]."""
        return torch.randint(len(self), (count,), generator=generator, device=self.actions.device)

    def prepared(self, agent: Agent, rows: Tensor) -> Inputs:
        with torch.no_grad():
            return agent.prepare({key: value.index_select(0, rows) for key, value in self.inputs.items()}, False)

    @torch.no_grad()
    def fit_normalisers(self, agent: Agent) -> None:
        for start in range(0, len(self), _ROWS_AT_ONCE):
            agent.prepare({key: value[start : start + _ROWS_AT_ONCE] for key, value in self.inputs.items()}, True)

    def digest(self) -> str:
        """A resumed run compares it, as the file may have been replaced."""
        return hashlib.sha256(self.actions.cpu().numpy().tobytes()).hexdigest()[:16]


def load_demonstrations(settings: DemoSettings, env: AgentInputs, device: torch.device) -> Demonstrations:
    """Only the file's states and actions are read, so it may have any observations, or none. `env` is left anywhere."""
    task = env.base_env
    if not isinstance(task, TaskEnv):
        raise UsageError(f"--demos needs a MuJoCo backend, and this run is on {task.sim_backend}.")
    with TrajectoryFile(str(settings.demos)) as file:
        chosen = _chosen_episodes(file, settings.num_demos)
        lengths = [file.episodes[index]["elapsed_steps"] for index in chosen]
        row_bytes = sum(leaf[0].nbytes for leaf in leaves({"inputs": env.get_obs(), "state": task.get_state_dict()}))
        needs = {f"{sum(lengths):,} steps of demonstrations": 2 * sum(lengths) * row_bytes}
        check_fits(needs, device, "Lower --num_demos or --image_size.")
        try:
            batches = (
                load_batch(file, chosen[first : first + task.num_envs], task.num_envs)
                for first in range(0, len(chosen), task.num_envs)
            )
            parts = [_observe(batch, env, task, file.by_maniskill) for batch in batches]
        except UsageError as error:
            raise UsageError(f"Cannot learn from {file.path}: {error}") from error
    rows = tree_map(lambda *each: torch.cat(each).to(device), *parts)
    counts = torch.tensor(lengths, device=device)
    last_rows = (counts.cumsum(0) - 1).repeat_interleave(counts)
    actions = rows["actions"].clamp(*action_bounds(env).to(device))
    return Demonstrations(rows["inputs"], actions, last_rows, rows["states"], lengths)


def check_same_demos(training: dict[str, Any], digest: str | None) -> None:
    """`training` is a checkpoint's."""
    if training.get("demos") != digest:
        raise UsageError("the file that --demos names has other episodes than when the run began")


def _chosen_episodes(file: TrajectoryFile, count: int | None) -> list[int]:
    good = [i for i, episode in enumerate(file.episodes) if episode["elapsed_steps"] and episode.get("success", True)]
    if len(good) < (count or 1):
        raise UsageError(f"{file.path} has {len(good)} episodes that end in success, and this needs {count or 1}.")
    if count is None and len(good) < len(file.episodes):
        print(f"{len(file.episodes) - len(good)} episodes of {file.path} failed, and are left out.", file=sys.stderr)
    return good[:count]


def _observe(batch: Batch, env: AgentInputs, task: TaskEnv, by_maniskill: bool) -> dict[str, Any]:
    """The `inputs`, `actions` and `states` of the batch's steps, one episode after another."""
    if batch.labels.shape[2] != action_bounds(env).shape[1] or not batch.labels.isfinite().all():
        raise UsageError(f"its actions must be {action_bounds(env).shape[1]} finite numbers.")
    task.reset(seed=batch.seeds)  # It draws any randomisation that the file does not have.
    known, steps = task.get_state_dict(), []
    for step, labels in enumerate(batch.labels):
        state = {key: value for key, value in batch.state(step).items() if key in known}
        if "randomization" in state and state["randomization"].keys() != known["randomization"].keys():
            del state["randomization"]
        if by_maniskill and task.task.variables and step == 0:
            state["task"] = task.task.variables_in_maniskill(state, batch.seeds)
        if "contacts" in known and "contacts" not in state and step > 0:
            # ManiSkill records no contact forces, and `is_grasped` needs them. They come from taking the step here.
            task.simulation.step(batch.actions[step - 1].to(task.device), undo_failures=True)
            task.faults.zero_()
            state["contacts"] = task.get_state_dict()["contacts"]
        task.set_state_dict(state)
        steps.append({"inputs": env.get_obs(), "actions": labels, "states": task.get_state_dict()})
    is_real = torch.arange(len(steps)) < batch.lengths[:, None]
    return tree_map(lambda *each: torch.stack(each, dim=1).cpu()[is_real], *steps)
