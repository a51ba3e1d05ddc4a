"""An iteration's metrics."""

import statistics

import torch
from torch import Tensor

from manibench.baselines import ranks
from manibench.baselines.algorithms.ppo.rollout import Rollout
from manibench.baselines.evaluation.totals import to_numbers
from manibench.baselines.networks.agent import Agent
from manibench.baselines.policies.method import Parts
from manibench.baselines.runs.tracking import tagged
from manibench.envs import UsageError


def iteration_metrics(rollout: Rollout, losses: dict[str, Tensor], own: dict[str, Tensor]) -> dict[str, float]:
    """The `train/`, `losses/` and `method/` tags, over all ranks. Only here do they leave the device."""
    totals = tagged("totals", rollout.episodes.totals())
    means = tagged("train", rollout.reward_terms) | tagged("losses", losses) | tagged("method", own)
    diverged = {"train/diverged": rollout.num_diverged}
    gathered = ranks.gather((rollout.episodes.count, to_numbers(totals | means) | diverged))
    metrics = {tag: statistics.fmean(numbers[tag] for _, numbers in gathered if tag in numbers) for tag in means}
    metrics |= {tag: sum(numbers[tag] for _, numbers in gathered) for tag in diverged}
    if episodes := sum(count for count, _ in gathered):
        for tag in next(numbers for count, numbers in gathered if count):
            if tag.startswith("totals/"):
                total = sum(numbers.get(tag, 0) for _, numbers in gathered)
                metrics[tag.replace("totals", "train", 1)] = total / episodes
        metrics["train/episodes"] = episodes
    return dict(sorted(metrics.items()))


@torch.no_grad()
def method_metrics(parts: Parts, agent: Agent, rollout: Rollout) -> dict[str, Tensor]:
    """What the user's method asks to log."""
    if parts.metrics is None:
        return {}
    scalars = {name: torch.as_tensor(value).float() for name, value in parts.metrics(agent, rollout).items()}
    for name, scalar in scalars.items():
        if scalar.numel() != 1:
            raise UsageError(f"The metric {name} must be one number, got shape {list(scalar.shape)}. Take its mean.")
    return {name: scalar.reshape(()) for name, scalar in scalars.items()}
