"""The envs that an algorithm collects experience from."""

from collections import defaultdict
from pathlib import Path
from typing import Any

import gymnasium
import torch
from torch import Tensor

from manibench.baselines import ranks
from manibench.baselines.evaluation.totals import EpisodeTotals
from manibench.baselines.networks.agent import Inputs
from manibench.baselines.policies.inputs import AgentInputs, action_bounds
from manibench.baselines.runs.config import EpisodeSettings
from manibench.baselines.runs.demonstrations import DemonstrationStarts
from manibench.baselines.runs.tracking import tagged
from manibench.envs.core.seeding import SEED_STRIDE
from manibench.wrappers import ManiSkillVectorEnv
from manibench.wrappers.base import find_wrapper
from manibench.wrappers.task_meter import TaskMeter

_FEW_GROUPS = 5
"""Where any reset draws every env again, staggered envs reach their time limit in only this many groups."""


class TrainingEnv(ManiSkillVectorEnv):
    """A `ManiSkillVectorEnv` from `Run.make_env`, already reset. It counts its episodes for the run's log.

    Its observations are an agent's inputs: a dict of `state` and, for pixels, `rgb`. An env that diverges is truncated,
    and marked in `info["final_info"]["diverged"]`.
    """

    def __init__(self, env: gymnasium.Env, settings: EpisodeSettings, seed: int, dump_dir: Path | None = None) -> None:
        super().__init__(
            env, ignore_terminations=not settings.partial_reset, record_metrics=True, recover=True, dump_dir=dump_dir
        )
        self._settings = settings
        self._demo_starts: DemonstrationStarts | None = find_wrapper(env, DemonstrationStarts)
        self.action_bounds = action_bounds(env)
        """[2, action_size]: the lowest and the highest action."""
        self.valid_endings = self.ended
        """Those of `ended` that did not diverge."""
        self.follow_schedule(step=0)
        self._start_counting()

        # Each rank takes its slice of the envs that one process would have.
        first, task, total = ranks.index() * self.num_envs, self.base_env, settings.num_envs
        self.observation: Inputs = self.reset(seed=seed + first * SEED_STRIDE)[0]
        """The latest."""
        if settings.stagger_episodes:
            groups = total if task.draws_envs_singly else min(total, _FEW_GROUPS)
            group = (first + torch.arange(self.num_envs)) * groups // total
            task.elapsed_steps.copy_(group * task.max_episode_steps // groups)

    def step(self, actions: Any) -> tuple[Any, Any, Any, Any, dict[str, Any]]:
        """Also sets `observation`."""
        from_demos = None if self._demo_starts is None else self._demo_starts.from_demos
        self.observation, _, _, _, info = result = super().step(actions)
        self.valid_endings = ended = self.ended
        if "final_info" in info:
            if len(diverged := self.base_env.diverged):
                self.num_diverged += len(diverged)
                self.valid_endings = ended = ended[~torch.isin(ended, diverged)]
            if from_demos is not None:
                self._demo_episodes.add(info["final_info"]["episode"], self.base_env.indices(ended[from_demos[ended]]))
                ended = ended[~from_demos[ended]]
            self.episodes.add(info["final_info"]["episode"], self.base_env.indices(ended))
        for name, term in info.get("final_info", info).get("reward_terms", {}).items():
            self._reward_terms[f"reward_{name}"].append(term)
        return result

    def follow_schedule(self, step: int) -> None:
        """The run calls this before each iteration."""
        until = self._settings.partial_reset_until
        if not self._settings.partial_reset or (until is not None and step >= until):
            self.ignore_terminations = find_wrapper(self.env, TaskMeter).ignore_terminations = True

    def reward_terms(self) -> dict[str, Tensor]:
        """The mean of each named term in this iteration."""
        return {name: torch.stack(each).nan_to_num(0, 0, 0).mean() for name, each in self._reward_terms.items()}

    def take_metrics(self) -> dict[str, float]:
        """The iteration's `train/` and `demo_starts/` tags, over all ranks. The run calls this, and logs them."""
        metrics = tagged("train", ranks.mean_numbers(self.reward_terms()) | self.episodes.means(over_ranks=True))
        metrics["train/diverged"] = sum(ranks.gather(self.num_diverged))
        if self._demo_starts is not None:
            metrics |= tagged("demo_starts", self._demo_episodes.means(over_ranks=True))
        self._start_counting()
        return metrics

    def state_dict(self) -> dict[str, Any]:
        """The run saves it. A user's wrapper may not be able to give the observation again, so it is included."""
        wrapped = find_wrapper(self.env, AgentInputs).may_change_observations
        return {"snapshot": self.snapshot()} | ({"observation": self.observation} if wrapped else {})

    def load_state_dict(self, state: dict[str, Any]) -> None:
        restored = self.restore(state["snapshot"])
        self.observation = {key: value.to(self.device) for key, value in state.get("observation", restored).items()}

    def _start_counting(self) -> None:
        self.episodes, self._demo_episodes = EpisodeTotals(), EpisodeTotals()
        self.num_diverged = 0
        self._reward_terms: dict[str, list[Tensor]] = defaultdict(list)
