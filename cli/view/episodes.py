"""Where the episodes that `manibench view` shows come from: a policy, a run in training, or a trajectory file."""

import sys
import time
from abc import ABC, abstractmethod
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any

import gymnasium
import torch

from manibench.baselines import Policy, load_policy
from manibench.baselines.evaluation.episodes import Act, Player
from manibench.baselines.policies.checkpoints import numbered_checkpoints, read_checkpoint
from manibench.baselines.policies.method import Wrap
from manibench.baselines.runs.run_files import is_finished, read_description
from manibench.data.trajectories.batch import load_batch
from manibench.data.trajectories.reader import TrajectoryFile
from manibench.data.trajectories.starts import first_state
from manibench.envs import UsageError
from manibench.envs.native.env import TaskEnv
from manibench.wrappers.replaying import FollowStates
from manibench.wrappers.task_meter import TaskMeter

Capture = Callable[[], Any]
"""Takes what is shown of the env as it is now: a video's frame, or the viewer's `Moment`."""

_STEPS_AFTER_SUCCESS = 15


class Episodes(ABC):
    """Numbered episodes, each of which is the same whenever it is played."""

    caption: str
    """Says who acts."""
    numbered_by = "Seed"
    count = 2**53
    """The numbers are below this. A browser would round larger ones."""
    stride = 1
    """From one episode's number to the next one's."""
    most_steps: int | None
    """Of the current episode. None if there is no going back and forth in it."""

    @property
    def is_waiting(self) -> bool:
        """Whether there is no reason to take the next step yet."""
        return False

    @abstractmethod
    def play(self, number: int) -> Iterator[Any]:
        """What is captured after the reset, and after each of the task's steps."""

    def after(self, number: int) -> int:
        return number + self.stride if number + self.stride < self.count else 0


class PolicyEpisodes(Episodes):
    """Each ends at the time limit, or soon after every env has succeeded."""

    def __init__(self, env: gymnasium.Env, capture: Capture, act: Act, wrap: Wrap, caption: str) -> None:
        self._tap = _Tap(env, capture)
        self._env, self._act = wrap(self._tap), act
        self.caption, self.most_steps = caption, self._tap.base_env.max_episode_steps
        self._finished = 0

    def play(self, number: int) -> Iterator[Any]:
        tap, player = self._tap, Player(self._env, self._act)
        player.reset(seed=number)
        yield from tap.take()
        for step in player.steps():
            yield from tap.take()
            if step.truncated.any() or tap.steps_since_all_solved >= _STEPS_AFTER_SUCCESS:
                break
        self._finished += 1
        solved = int(tap.solved.sum())
        outcome = (
            f"{solved} of {tap.num_envs} envs succeed" if tap.num_envs > 1 else "success" if solved else "no success"
        )
        print(f"Episode {self._finished}: {outcome}", flush=True)


class RunEpisodes(PolicyEpisodes):
    """Each episode is played by the newest checkpoint of a run."""

    def __init__(self, env: gymnasium.Env, capture: Capture, policy: Policy, folder: Path) -> None:
        super().__init__(env, capture, policy, policy.wrap, caption="")
        self._folder, self._env_kwargs = folder, policy.env_kwargs
        self._tried: tuple[Path, int] | None = None

    def play(self, number: int) -> Iterator[Any]:
        try:
            self._load_newest()
        except (UsageError, FileNotFoundError) as error:  # The run deletes its older checkpoints at any time.
            print(f"Warning: the viewer keeps the policy that it has. {error}", file=sys.stderr)
        return super().play(number)

    def _load_newest(self) -> None:
        path = _newest_checkpoint(self._folder)
        if path is None or (version := (path, path.stat().st_mtime_ns)) == self._tried:
            return
        self._tried = version
        policy, step = load_policy(path, self._tap.device), read_checkpoint(path).step
        if policy.env_kwargs != self._env_kwargs:
            raise UsageError(f"{path} is of another task, or of other settings. Start the viewer again to see it.")
        policy.set_up_wrappers(self._env)
        self._act, self.caption = policy, f"{path.name}, after {step:,} steps of training"
        print(f"Playing {self.caption}", flush=True)


def wait_for_checkpoint(folder: Path) -> Path:
    """The newest checkpoint of a run, which may not have written one yet."""
    saves = read_description(folder)["config"].get("save_model", True)
    if _newest_checkpoint(folder) is None:
        if not saves or is_finished(folder):
            raise UsageError(f"{folder} has no checkpoint, and will not write one.")
        print(f"Waiting for the first checkpoint in {folder}", flush=True)
    while (path := _newest_checkpoint(folder)) is None:
        time.sleep(1)
    return path


def _newest_checkpoint(folder: Path) -> Path | None:
    paths = numbered_checkpoints(folder) or list(folder.glob("final_ckpt.pt"))
    return paths[-1] if paths else None


class RecordedEpisodes(Episodes):
    """It sets each recorded state. Envs side by side show the episodes that follow one another in the file."""

    numbered_by = "Index"

    def __init__(self, env: TaskEnv, capture: Capture, file: TrajectoryFile) -> None:
        self._env, self._capture, self._file = env, capture, file
        self._places = [place for place, episode in enumerate(file.episodes) if episode["elapsed_steps"]]
        self.count, self.stride = len(self._places), env.num_envs
        if self.count < self.stride:
            raise UsageError(f"{file.path} holds {self.count} episodes, which is too few to show {self.stride}.")
        self.caption = f"{file.path.name}, {self.count:,} episodes"

    def play(self, number: int) -> Iterator[Any]:
        try:
            yield from self._set_states(self._places[number : number + self.stride])
        except UsageError as error:
            raise UsageError(f"Cannot show {self._file.path}: {error}") from error

    def _set_states(self, places: list[int]) -> Iterator[Any]:
        env, follower = self._env, FollowStates(self._env)
        batch = load_batch(self._file, places, env.num_envs)
        self.most_steps, start = len(batch.actions), first_state(self._file, batch, env)
        if batch.actions.shape[2] != gymnasium.spaces.flatdim(env.single_action_space):
            raise UsageError(f"its actions are not of {env.env_kwargs['env_id']} under {env.control_mode}.")
        env.reset(seed=batch.seeds)  # It draws any randomisation that the file does not have.
        env.set_state_dict(start)
        yield self._capture()
        for step, action in enumerate(batch.actions):
            follower.next_state = batch.state(step + 1)
            follower.step(action)
            yield self._capture()


class _Tap(TaskMeter):
    """Lies beneath a policy's wrappers, which may take several of the task's steps in one, and captures each."""

    def __init__(self, env: gymnasium.Env, capture: Capture) -> None:
        super().__init__(env, ignore_terminations=True)
        self._capture = capture
        self._captured: list[Any] = []
        self.solved = torch.zeros(self.num_envs, dtype=torch.bool, device="cpu")
        self.steps_since_all_solved = 0

    def reset(self, seed: Any = None, options: dict[str, Any] | None = None) -> tuple[Any, dict[str, Any]]:
        result = super().reset(seed, options)
        self.solved.zero_()
        self._captured, self.steps_since_all_solved = [self._capture()], 0
        return result

    def step(self, action: Any) -> tuple[Any, Any, Any, Any, dict[str, Any]]:
        *_, info = result = super().step(action)
        self._captured.append(self._capture())
        self.steps_since_all_solved += bool(self.solved.all())
        self.solved |= torch.as_tensor(info.get("success", False)).cpu()
        return result

    def take(self) -> list[Any]:
        """What has been captured since the last call."""
        captured, self._captured = self._captured, []
        return captured
