"""Works out the whole first state of recorded episodes, or says why it cannot be had."""

from typing import Any

from manibench.data.trajectories.batch import Batch
from manibench.data.trajectories.conditions import amounts_of_randomization
from manibench.data.trajectories.reader import TrajectoryFile
from manibench.envs import BatchedEnv, UsageError
from manibench.envs.native.env import TaskEnv


def first_state(file: TrajectoryFile, batch: Batch, env: BatchedEnv) -> dict[str, Any]:
    """The batch's first states, with the task's variables where ManiSkill left them out.

    It raises if they lack anything else that `env` needs to be as the recording was.
    """
    state, current = batch.state(0), env.get_state_dict()
    _check_has(state, current, ["actors", "articulations"], f"so it is not of {env.env_kwargs['env_id']}")
    if not isinstance(env, TaskEnv):
        return state
    if file.by_maniskill and env.task.variables and "task" not in state:
        state["task"] = env.task.variables_in_maniskill(state, batch.seeds)
    needed = ["task"] if file.by_maniskill else ["task", "controller"]
    recorded = amounts_of_randomization(file.env_kwargs)
    adds_kinds = amounts_of_randomization(env.env_kwargs).keys() - recorded.keys()
    if recorded and not (adds_kinds and "randomization" in state):
        needed.append("randomization")
    _check_has(state, current, needed, "so its episodes' starts cannot be restored")
    return state


def _check_has(state: dict[str, Any], current: dict[str, Any], groups: list[str], consequence: str) -> None:
    missing = [
        f"{group}/{name}" for group in groups for name in current.get(group, {}) if name not in state.get(group, {})
    ]
    if missing:
        raise UsageError(f"its states lack {', '.join(missing)}, {consequence}.")
