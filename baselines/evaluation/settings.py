"""The flags of evaluation during training, and of videos."""

from dataclasses import dataclass
from typing import Annotated

from manibench.baselines.settings import Between, Count, Share


@dataclass(frozen=True, kw_only=True)
class VideoSettings:
    """Videos."""

    capture_video: bool = True
    """Record each evaluation."""
    render_mode: str = "all"
    """What videos show: rgb_array, sensors or all."""
    num_video_envs: Annotated[int, Between(1, 64)] = 16
    """The most envs that a video shows."""
    save_train_video_freq: Count | None = None
    """Also record every n-th training rollout."""


@dataclass(frozen=True, kw_only=True)
class EvaluationSettings(VideoSettings):
    """Evaluation."""

    num_eval_envs: Count = 8
    """Parallel evaluation envs."""
    num_eval_steps: Count | None = None
    """Steps in an evaluation. By default, one whole episode."""
    eval_freq: Count = 25
    """Iterations between evaluations. The final policy is always evaluated."""
    eval_untrained: bool = True
    """Evaluate before the first iteration too."""
    eval_at_train_success: Share | None = None
    """Also evaluate when this share of training episodes succeed, until an evaluation reaches 90 %, or
    --stop_at_success. Sampled actions succeed less often than the mean action does."""
    stop_at_success: Share | None = None
    """End the run at the first evaluation whose success_once is at least this, such as 0.95."""
    eval_partial_reset: bool = False
    """End an evaluation episode at success."""
    eval_reconfiguration_freq: Annotated[int, Between(0)] | None = 1
    """As --reconfiguration_freq, for evaluation."""
    protocol_episodes: Annotated[int, Between(0, 10**6)] = 256
    """Score the final policy by the benchmark's protocol on this many episodes, for `manibench report`."""
