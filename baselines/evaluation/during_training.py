"""Measures a policy on episodes that training never sees."""

from concurrent.futures import Executor, Future
from pathlib import Path

import torch

from manibench.baselines.algorithms.ppo.config import Config
from manibench.baselines.algorithms.ppo.rollout import EpisodeTotals, to_numbers
from manibench.baselines.policies.policy import Policy
from manibench.baselines.runs.environments import AgentInputs, record
from manibench.data.trajectories.writer import free_trajectory_path
from manibench.envs.core.seeding import SEED_STRIDE
from manibench.wrappers import ManiSkillVectorEnv, RecordEpisode

FIRST_EVALUATION_ENV = 2**30
"""Evaluation uses the seeds that envs from this index on would get, far beyond any batch of training envs."""


class Evaluator:
    """Every call starts from the same seeds and takes the mean action, so that checkpoints can be compared."""

    def __init__(self, env: AgentInputs, config: Config, video_folder: Path) -> None:
        """With `config.evaluate`, it also records a trajectory, as ManiSkill's scripts do."""
        if config.evaluate and config.capture_video:
            name = free_trajectory_path(video_folder, "trajectory").stem
            env.env = RecordEpisode(env.env, video_folder, save_trajectory=True, trajectory_name=name, save_video=False)
        self._recorder = record(env, config, video_folder, save_on_reset=False) if config.capture_video else None
        whole = not config.eval_partial_reset
        self._env = ManiSkillVectorEnv(
            self._recorder or env, ignore_terminations=whole, record_metrics=True, recover=True
        )
        self._warming_up: Future | None = None
        self._seed = config.seed + FIRST_EVALUATION_ENV * SEED_STRIDE
        self._num_steps = config.num_eval_steps or env.base_env.max_episode_steps

    def warm_up(self, thread: Executor) -> None:
        """Load the video's meshes and draw its backdrop on `thread`, so that the first evaluation need not."""
        if self._recorder is not None:
            self._warming_up = thread.submit(self._env.base_env.render_envs, [0])

    def __call__(self, policy: Policy) -> tuple[dict[str, float], Path | None]:
        """The means over the episodes that ended, and the video. An env that ended none counts as it stands."""
        env, episodes = self._env, EpisodeTotals()
        if self._warming_up is not None:
            self._warming_up.result()
        policy.eval()
        observation, info = env.reset(seed=self._seed)
        unfinished = torch.ones(env.num_envs, dtype=torch.bool, device="cpu")
        for _ in range(self._num_steps):
            observation, _, _, _, info = env.step(policy(observation))
            if "final_info" in info:
                episodes.add(info["final_info"]["episode"], env.base_env.indices(env.ended))
                unfinished[env.ended] = False
        episodes.add(info.get("final_info", info)["episode"], env.base_env.indices(unfinished))
        means = {name: total / episodes.count for name, total in to_numbers(episodes.totals()).items()}
        return means | {"episodes": episodes.count}, self._recorder.flush_video() if self._recorder else None

    def close(self) -> None:
        self._env.close()
