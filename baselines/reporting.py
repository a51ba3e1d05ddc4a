"""What a run reports as it goes: evaluations, checkpoints, metrics and the progress bar."""

import contextlib
import statistics
import sys
import time
from typing import Any

from torch import Tensor
from tqdm import tqdm

from manibench.baselines import ranks, runs
from manibench.baselines.checkpoints import Checkpoint, write_checkpoint
from manibench.baselines.config import Config
from manibench.baselines.environments import AgentInputs
from manibench.baselines.evaluation import Evaluator
from manibench.baselines.policy import Policy
from manibench.baselines.rollout import Rollout, to_numbers
from manibench.baselines.tracking import Tracker


class Reporter(contextlib.ExitStack):
    """Claims the run's folder and opens its logs. Leaving the context closes them."""

    def __init__(self, config: Config, eval_env: AgentInputs, policy: Policy) -> None:
        super().__init__()
        task, device = eval_env.base_env, policy.action_bounds.device
        description = runs.describe(config, task, device)
        self.folder = runs.claim_folder(config, description)
        print(runs.introduction(config, task, policy.agent.spec, device, self.folder), flush=True)
        self._config, self._policy, self._provenance = config, policy, runs.provenance(config, task)
        self._evaluator = self.enter_context(contextlib.closing(Evaluator(eval_env, config, self.folder / "videos")))
        self._tracker, self._started = (
            self.enter_context(Tracker(config, self.folder, description)),
            time.perf_counter(),
        )
        self._success: dict[str, str] = {}
        self.progress = tqdm(
            total=config.num_iterations * config.batch_size,
            unit=" steps",
            unit_scale=True,
            smoothing=0,
            dynamic_ncols=True,
            mininterval=0.5 if sys.stderr.isatty() else 10,
        )
        self.callback(self.progress.close)

    def evaluate(self, iterations_done: int) -> dict[str, float]:
        """Checkpoints are numbered as in ManiSkill, by the iteration that they come before."""
        config, policy, step = self._config, self._policy, iterations_done * self._config.batch_size
        if config.save_model:
            agent, kind = policy.agent, type(policy.agent).__name__
            bounds = policy.action_bounds.cpu()
            checkpoint = Checkpoint(
                agent.state_dict(), agent.spec, kind, policy.env_kwargs, bounds, step, self._provenance
            )
            write_checkpoint(self.folder / f"ckpt_{iterations_done + 1}.pt", checkpoint)
            if iterations_done == config.num_iterations:
                write_checkpoint(self.folder / "final_ckpt.pt", checkpoint)
        started = time.perf_counter()
        metrics, video = self._evaluator(policy)
        self._tracker.log(step, _tagged("eval", metrics) | {"time/eval_time": time.perf_counter() - started}, video)
        self._show_success("eval", metrics.get("success_once"))
        self.progress.write(f"step {step:,}: {summary(metrics)}")
        return metrics

    def log_iteration(
        self, iteration: int, metrics: dict[str, float], rate: float, rollout_time: float, update_time: float
    ) -> None:
        samples = self._config.batch_size
        charts = {"learning_rate": rate, "SPS": iteration * samples / (time.perf_counter() - self._started)}
        times = {"rollout_time": rollout_time, "update_time": update_time, "rollout_fps": samples / rollout_time}
        self._tracker.log(iteration * samples, metrics | _tagged("charts", charts) | _tagged("time", times))
        self._show_success("train", metrics.get("train/success_once"))
        self.progress.update(samples)

    def _show_success(self, source: str, rate: float | None) -> None:
        if rate is not None:
            self._success[f"{source} success"] = f"{rate:.0%}"
            self.progress.set_postfix(self._success, refresh=False)


def iteration_metrics(rollout: Rollout, losses: dict[str, Tensor]) -> dict[str, float]:
    """The `train/` and `losses/` tags, over all ranks. Only here do an iteration's metrics leave the device."""
    totals = _tagged("totals", rollout.episodes.totals())
    means = _tagged("train", rollout.reward_terms) | _tagged("losses", losses)
    gathered = ranks.gather((rollout.episodes.count, to_numbers(totals | means)))
    metrics = {tag: statistics.fmean(numbers[tag] for _, numbers in gathered) for tag in means}
    if episodes := sum(count for count, _ in gathered):
        for tag in next(numbers for count, numbers in gathered if count).keys() - means.keys():
            metrics[tag.replace("totals", "train", 1)] = sum(numbers.get(tag, 0) for _, numbers in gathered) / episodes
        metrics["train/episodes"] = episodes
    return dict(sorted(metrics.items()))


def _tagged(prefix: str, metrics: dict[str, Any]) -> dict[str, Any]:
    return {f"{prefix}/{name}": value for name, value in metrics.items()}


def summary(metrics: dict[str, float]) -> str:
    names = [name for name in ("success_once", "success_at_end", "return") if name in metrics]
    return " ".join(f"{name}={metrics[name]:.3f}" for name in names) + f" over {metrics['episodes']} episodes"
