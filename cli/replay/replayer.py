"""Plays a batch of recorded episodes."""

from collections import Counter
from pathlib import Path
from typing import Any, Literal

import gymnasium
import numpy as np
import torch
from torch import Tensor

from manibench.data.trajectories.batch import Batch
from manibench.data.trajectories.reader import TrajectoryFile
from manibench.data.trajectories.starts import first_state
from manibench.data.trajectories.writer import TrajectoryWriter
from manibench.data.video import write_states
from manibench.envs import BatchedEnv, UsageError
from manibench.envs.backends import is_ported_later
from manibench.envs.core.states import merged_state
from manibench.envs.native.env import TaskEnv
from manibench.envs.tasks import TASKS
from manibench.envs.utils.errors import say_once
from manibench.envs.utils.tensors import flatten, leaves, tree_map
from manibench.envs.world.euler_actions import ContinuousAngles
from manibench.wrappers import ManiSkillVectorEnv
from manibench.wrappers.episode_buffer import EpisodeBuffer
from manibench.wrappers.replaying import ActionLabels, FollowStates

_SEEDS_DO_NOT_FIT = (
    "the episodes' seeds do not give their first states here, so whatever the task keeps outside its state, such as a "
    "goal or an object's model, cannot be restored."
)


class Replayer:
    def __init__(self, file: TrajectoryFile, env: BatchedEnv, source: BatchedEnv | None, by_states: bool) -> None:
        """`source` is an env in the recording's control mode, if `env` has another."""
        self._file, self.base_env, self._source, self.num_envs = file, env, source, env.num_envs
        self._follower = FollowStates(env) if by_states else None
        self._env: gymnasium.Env = self._follower or env
        self._buffer: EpisodeBuffer | None = None
        self._labels: ActionLabels | None = None
        controllers = env.simulation.controllers.values() if isinstance(env, TaskEnv) else ()
        self._continuous = {kind: ContinuousAngles(controllers) for kind in ("actions", "labels")}

    def record(self, writer: TrajectoryWriter, successes_only: bool, noisy: bool) -> None:
        """With `noisy`, the recording's labels differ from the actions that it executed."""
        if noisy:
            self._env = self._labels = ActionLabels(self._env)
        self._env = self._buffer = EpisodeBuffer(self._env, writer, successes_only)

    def check(self, batch: Batch, strict: bool) -> None:
        """Raise unless the episodes fit the task. With `strict`, also where their starts only may not be restored."""
        env = self._source or self.base_env
        size = gymnasium.spaces.flatdim(env.single_action_space)
        if batch.actions.shape[2] != size or not batch.actions.isfinite().all():
            raise UsageError(f"its actions must be {size} finite numbers under {env.control_mode}.")
        if not all(rows.isfinite().all() for rows in leaves(batch.states)):
            raise UsageError("its states hold NaN or infinity.")
        start = self._start(batch, env)
        if isinstance(env, TaskEnv):
            env.simulation.checked_state(start, env.indices(None))
            return
        merged_state(env.get_state_dict(), start, env.indices(None))
        if not self._seeds_fit(batch):
            if strict:
                raise UsageError(f"{_SEEDS_DO_NOT_FIT} If its states hold everything, add --trust_states.")
            say_once(f"Warning: {_SEEDS_DO_NOT_FIT}")

    def play(self, batch: Batch, videos: Path | None) -> Counter[str]:
        """Counts the episodes' outcomes."""
        base, counts = self.base_env, Counter[str]()
        env = ManiSkillVectorEnv(self._env, auto_reset=False, recover=True)
        self._reset(env, batch)
        so_far = {
            name: torch.zeros(self.num_envs, dtype=torch.bool) for name in ("success_once", "diverged", "inexact")
        }
        seen = [base.get_state_dict()] if videos else []
        for step, action in enumerate(batch.actions):
            recorded = self._fitted(batch.state(step + 1), base)
            if self._follower is not None:
                self._follower.next_state = recorded
            if self._labels is not None:
                self._labels.label = (
                    batch.labels[step] if self._source is None else self._converted(batch, step, "labels")
                )
            info = env.step(action if self._source is None else self._converted(batch, step, "actions"))[4]
            state, success = base.get_state_dict(), info.get("success", torch.zeros_like(info["diverged"])).cpu()
            seen += [state] if videos else []
            so_far["success_once"] |= success
            so_far["diverged"] |= info["diverged"].cpu()
            so_far["inexact"] |= flatten(tree_map(lambda then, now: then != now.cpu(), recorded, state)).any(dim=1)
            ending = batch.lengths == step + 1
            outcomes = so_far | {"success": success, "exact": ~so_far["inexact"]}
            counts.update({name: int(flags[ending].sum()) for name, flags in outcomes.items()})
        for index, number in enumerate(batch.ids if videos else ()):
            states = [tree_map(lambda rows, i=index: rows[[i]], each) for each in seen[: batch.lengths[index] + 1]]
            write_states(Path(videos or "", f"traj_{number}.mp4"), base, states, index)
        if self._buffer is not None:  # After the videos, as a replay that carries on skips what is written.
            self._buffer.notes = [{"replay_of": number} for number in batch.ids]
            self._buffer.finish(np.arange(self.num_envs), lengths=batch.lengths.numpy())
        return counts

    def _reset(self, env: ManiSkillVectorEnv, batch: Batch) -> None:
        base = self.base_env
        if isinstance(base, TaskEnv):
            base.reset(seed=batch.seeds)  # It draws any randomisation that the file does not have.
        env.reset(seed=batch.seeds, options={"reset_to_env_states": {"env_states": self._start(batch, base)}})
        seeds, episodes, first_steps = batch.origins.T
        base.set_episode_seeds(seeds, episodes)  # A task may draw at each step.
        base.elapsed_steps.copy_(first_steps)

    def _seeds_fit(self, batch: Batch) -> bool:
        """PhysX gets from an episode's seed all that its states leave out, such as the sizes of its objects."""
        env, start = self.base_env, batch.state(0)
        if "randomization" in start:
            raise UsageError("it was recorded with randomization, which only the MuJoCo backends can restore.")
        task = TASKS.get(env.env_kwargs["env_id"])
        if task is None or (self._file.by_maniskill and is_ported_later(env.env_kwargs["env_id"])):
            ManiSkillVectorEnv(env).reset(seed=batch.seeds)
            actors = env.get_state_dict().get("actors", {})
            return all(torch.allclose(rows.cpu(), start["actors"][name], atol=1e-4) for name, rows in actors.items())
        if task.reconfigures():
            if not self._file.by_maniskill:
                raise UsageError("PhysX cannot build the sizes that its objects had. Replay it on a MuJoCo backend.")
            task().variables_in_maniskill(start, batch.seeds)
        return True

    def _start(self, batch: Batch, env: BatchedEnv) -> dict[str, Any]:
        return self._fitted(first_state(self._file, batch, self._source or env), env)

    def _fitted(self, state: dict[str, Any], env: BatchedEnv) -> dict[str, Any]:
        """Without what this env has no place for."""
        dropped = ["controller"] * (self._source not in (None, env))
        dropped += [] if isinstance(env, TaskEnv) else ["task", "contacts", "randomization"]
        return {key: value for key, value in state.items() if key not in dropped}

    def _converted(self, batch: Batch, step: int, kind: Literal["actions", "labels"]) -> Tensor:
        """The action that gives the drives the targets that they had in the recording."""
        source, env = self._source, self.base_env
        assert isinstance(source, TaskEnv)
        assert isinstance(env, TaskEnv)
        source.set_state_dict(self._fitted(batch.state(step), source))
        source.simulation.act((batch.labels if kind == "labels" else batch.actions)[step].to(source.device))
        pairs = zip(source.simulation.controllers.values(), env.simulation.controllers.values(), strict=True)
        action = torch.cat([new.action_for(old.position_targets()) for old, new in pairs], dim=1)
        return self._continuous[kind](action, is_first=step == 0)
