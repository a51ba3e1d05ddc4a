"""Plays a batch of recorded episodes."""

import contextlib
import sys
from collections import Counter
from pathlib import Path
from typing import Any

import gymnasium
import torch
from torch import Tensor

from manibench.data.trajectories.batch import Batch
from manibench.data.video import write_states
from manibench.envs import BatchedEnv, UsageError
from manibench.envs.backends import is_ported_later
from manibench.envs.core.states import merged_state
from manibench.envs.native.env import TaskEnv
from manibench.envs.tasks import TASKS
from manibench.envs.utils.tensors import flatten, leaves, tree_map
from manibench.wrappers import ManiSkillVectorEnv, RecordEpisode
from manibench.wrappers.replaying import ActionLabels, FollowStates

_SEEDS_DO_NOT_FIT = (
    "The episodes' seeds do not give their first states here. Whatever the task keeps outside its state, such as a "
    "goal or an object's model, cannot be restored."
)


class Replayer:
    def __init__(self, env: BatchedEnv, source: BatchedEnv | None, by_states: bool, from_maniskill: bool) -> None:
        """`source` is an env in the recording's control mode, if `env` has another."""
        self._base, self._source, self._from_maniskill, self.num_envs = env, source, from_maniskill, env.num_envs
        self._follower = FollowStates(env) if by_states else None
        self._env: gymnasium.Env = self._follower or env
        self._recorder: RecordEpisode | None = None
        self._labels: ActionLabels | None = None

    def record(
        self, stack: contextlib.ExitStack, path: Path, successes_only: bool, description: str, noisy: bool
    ) -> None:
        """With `noisy`, the recording's labels differ from the actions that it executed."""
        if noisy:
            self._env = self._labels = ActionLabels(self._env)
        options: dict[str, Any] = {"save_video": False, "save_on_reset": False, "successes_only": successes_only}
        recorder = RecordEpisode(self._env, path.parent, True, path.stem, source_desc=description, **options)
        self._env = self._recorder = stack.enter_context(recorder)

    def check(self, batch: Batch) -> None:
        """Raise unless the episodes fit the task."""
        env = self._source or self._base
        size, current = gymnasium.spaces.flatdim(env.single_action_space), env.get_state_dict()
        if batch.actions.shape[2] != size or not batch.actions.isfinite().all():
            raise UsageError(f"its actions must be {size} finite numbers under {env.control_mode}.")
        if not all(rows.isfinite().all() for rows in leaves(batch.states)):
            raise UsageError("its states hold NaN or infinity.")
        start = self._start(batch, env)
        merged_state(current, start, env.indices(None))
        if not isinstance(env, TaskEnv):
            self._check_seeds(batch)
        if missing := [
            name
            for group in ("actors", "articulations")
            for name in current.get(group, {})
            if name not in start.get(group, {})
        ]:
            raise UsageError(f"its states lack {', '.join(missing)}, so it is not of {env.env_kwargs['env_id']}.")

    def play(self, batch: Batch, videos: Path | None) -> Counter[str]:
        """Counts the episodes' outcomes."""
        base, counts = self._base, Counter[str]()
        env = ManiSkillVectorEnv(self._env, auto_reset=False, recover=True)
        env.reset(seed=batch.seeds, options={"reset_to_env_states": {"env_states": self._start(batch, base)}})
        so_far = {
            name: torch.zeros(self.num_envs, dtype=torch.bool) for name in ("success_once", "diverged", "inexact")
        }
        seen = [base.get_state_dict()] if videos else []
        for step, action in enumerate(batch.actions):
            recorded = self._fitted(batch.state(step + 1), base)
            if self._follower is not None:
                self._follower.next_state = recorded
            if self._labels is not None:
                self._labels.label = batch.labels[step] if self._source is None else self._converted(batch, step, True)
            info = env.step(action if self._source is None else self._converted(batch, step))[4]
            state, success = base.get_state_dict(), info.get("success", torch.zeros_like(info["diverged"])).cpu()
            seen += [state] if videos else []
            so_far["success_once"] |= success
            so_far["diverged"] |= info["diverged"].cpu()
            so_far["inexact"] |= flatten(tree_map(lambda then, now: then != now.cpu(), recorded, state)).any(dim=1)
            ending = batch.lengths == step + 1
            outcomes = so_far | {"success": success, "exact": ~so_far["inexact"]}
            counts.update({name: int(flags[ending].sum()) for name, flags in outcomes.items()})
        if self._recorder is not None:
            self._recorder.flush_trajectory(lengths=batch.lengths)
        for index, number in enumerate(batch.ids if videos else ()):
            states = [tree_map(lambda rows, i=index: rows[[i]], each) for each in seen[: batch.lengths[index] + 1]]
            write_states(Path(videos or "", f"traj_{number}.mp4"), base, states, index)
        return counts

    def _check_seeds(self, batch: Batch) -> None:
        """PhysX gets from an episode's seed all that its states leave out, such as the sizes of its objects."""
        env, start = self._base, batch.state(0)
        if "randomization" in start:
            raise UsageError("it was recorded with randomization, which only the MuJoCo backends can restore.")
        task = TASKS.get(env.env_kwargs["env_id"])
        if task is None or (self._from_maniskill and is_ported_later(env.env_kwargs["env_id"])):
            ManiSkillVectorEnv(env).reset(seed=batch.seeds)
            pairs = [
                (rows.cpu(), start["actors"].get(name)) for name, rows in env.get_state_dict().get("actors", {}).items()
            ]
            if not all(then is not None and torch.allclose(now, then, atol=1e-4) for now, then in pairs):
                print(_SEEDS_DO_NOT_FIT, file=sys.stderr)
        elif task.reconfigures():
            if not self._from_maniskill:
                raise UsageError("PhysX cannot build the sizes that its objects had. Replay it on a MuJoCo backend.")
            task().variables_in_maniskill(start, batch.seeds)

    def _start(self, batch: Batch, env: BatchedEnv) -> dict[str, Any]:
        state = self._fitted(batch.state(0), env)
        if self._from_maniskill and isinstance(env, TaskEnv) and env.task.variables:
            state["task"] = env.task.variables_in_maniskill(state, batch.seeds)
        return state

    def _fitted(self, state: dict[str, Any], env: BatchedEnv) -> dict[str, Any]:
        """Without what this env has no place for."""
        dropped = ["controller"] * (self._source not in (None, env))
        dropped += [] if isinstance(env, TaskEnv) else ["task", "contacts", "randomization"]
        return {key: value for key, value in state.items() if key not in dropped}

    def _converted(self, batch: Batch, step: int, of_label: bool = False) -> Tensor:
        """The action that gives the drives the targets that they had in the recording."""
        source, env = self._source, self._base
        assert isinstance(source, TaskEnv)
        assert isinstance(env, TaskEnv)
        source.set_state_dict(self._fitted(batch.state(step), source))
        source.simulation.act((batch.labels if of_label else batch.actions)[step].to(source.device))
        pairs = zip(source.simulation.controllers.values(), env.simulation.controllers.values(), strict=True)
        return torch.cat([new.action_for(old.position_targets()) for old, new in pairs], dim=1)
