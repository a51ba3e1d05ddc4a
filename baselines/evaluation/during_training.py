"""Measures a policy on episodes that training never sees."""

import dataclasses
from concurrent.futures import Executor, Future
from pathlib import Path
from typing import Any

import gymnasium
import torch

from manibench.baselines.evaluation.episodes import Player
from manibench.baselines.evaluation.settings import EvaluationSettings, VideoSettings
from manibench.baselines.evaluation.totals import EpisodeTotals
from manibench.baselines.evaluation.video_grid import VideoGrid
from manibench.baselines.policies.inputs import AgentInputs
from manibench.baselines.policies.policy import Policy
from manibench.envs.core.seeding import SEED_STRIDE
from manibench.wrappers import ManiSkillVectorEnv, RecordEpisode
from manibench.wrappers.base import find_wrapper
from manibench.wrappers.task_meter import TaskMeter

FIRST_EVALUATION_ENV = 2**30
"""Evaluation uses the seeds that envs from this index on would get, far beyond any batch of training envs."""


class Evaluator:
    """Every call starts from the same seeds and takes the mean action, so that checkpoints can be compared."""

    def __init__(
        self,
        env: AgentInputs,
        settings: EvaluationSettings,
        seed: int,
        folder: Path,
        save_trajectory: bool = False,
        film_in: AgentInputs | None = None,
    ) -> None:
        """`env` has a `TaskMeter` beneath its other wrappers. Videos and the trajectory go to `folder`.

        Given `film_in`, the videos show episodes of that env, which are not counted.
        """
        self._filming = None
        if film_in is not None:
            self._filming = Evaluator(film_in, settings, seed, folder)
            settings = dataclasses.replace(settings, capture_video=False)
        self._meter: TaskMeter = find_wrapper(env, TaskMeter)
        self._meter.ignore_terminations = not settings.eval_partial_reset
        if save_trajectory and settings.capture_video:  # Of the task's own observations and steps, so that it replays.
            self._meter.env = RecordEpisode(
                self._meter.env, folder, save_trajectory=True, trajectory_name="trajectory", save_video=False
            )
        self._recorder = record_videos(env, settings, folder, save_on_reset=False) if settings.capture_video else None
        self._env = ManiSkillVectorEnv(
            self._recorder or env,
            ignore_terminations=not settings.eval_partial_reset,
            record_metrics=True,
            recover=True,
        )
        self._warming_up: Future | None = None
        self._seed = seed + FIRST_EVALUATION_ENV * SEED_STRIDE
        self.num_steps = settings.num_eval_steps or env.base_env.max_episode_steps
        """Of the task, however many of them a wrapper takes in one."""

    def warm_up(self, thread: Executor) -> None:
        """Load the video's meshes and draw its backdrop on `thread`, so that the first evaluation need not."""
        if self._recorder is not None:
            self._warming_up = thread.submit(self._env.base_env.render_envs, [0])

    def __call__(self, policy: Policy, title: str = "") -> tuple[dict[str, float], Path | None]:
        """The means over the episodes that ended, and the video. An env that ended none counts as it stands."""
        if self._recorder is not None:
            find_wrapper(self._recorder, VideoGrid).title = title
        env, episodes = self._env, EpisodeTotals()
        if self._warming_up is not None:
            self._warming_up.result()
        policy.set_up_wrappers(env.env)
        player = Player(env, policy.eval())
        player.reset(seed=self._seed)
        unfinished = torch.ones(env.num_envs, dtype=torch.bool, device="cpu")
        last_step = self._meter.steps + self.num_steps
        env.auto_reset = self.num_steps > 1
        for step in player.steps():
            info = step.info
            if "final_info" in info:
                episodes.add(info["final_info"]["episode"], env.base_env.indices(env.ended))
                unfinished[env.ended] = False
            if self._meter.steps >= last_step:
                break
            # A reset after the last step would be wasted, and ManiSkill's may rebuild every scene.
            env.auto_reset = self._meter.steps + 1 < last_step
        if not env.auto_reset:
            unfinished[env.ended] = True
        episodes.add(info.get("final_info", info)["episode"], env.base_env.indices(unfinished))
        policy.reset()
        return episodes.means(), self._video(policy, title)

    def _video(self, policy: Policy, title: str) -> Path | None:
        if self._filming is not None:
            return self._filming(policy, title)[1]
        return self._recorder.flush_video() if self._recorder else None

    def close(self) -> None:
        self._env.close()
        if self._filming is not None:
            self._filming.close()


def record_videos(env: gymnasium.Env, settings: VideoSettings, folder: Path, **options: Any) -> RecordEpisode:
    task: Any = env.unwrapped
    grid = VideoGrid(env, range(min(task.num_envs, settings.num_video_envs)))
    fps = env.metadata["render_fps"]
    return RecordEpisode(grid, folder, save_trajectory=False, video_fps=fps, avoid_overwriting_video=True, **options)
