"""What a run reports as it goes: evaluations, checkpoints, metrics and the progress bar."""

import sys
import time
from pathlib import Path

from tqdm import tqdm

from manibench.baselines.checkpoints import Checkpoint, write_checkpoint
from manibench.baselines.config import Config
from manibench.baselines.evaluation import Evaluator
from manibench.baselines.policy import Policy
from manibench.baselines.tracking import Tracker


class Reporter:
    def __init__(
        self, config: Config, folder: Path, policy: Policy, provenance: dict, evaluator: Evaluator, tracker: Tracker
    ) -> None:
        self._config, self._folder, self._policy, self._provenance = config, folder, policy, provenance
        self._evaluator, self._tracker, self._started = evaluator, tracker, time.perf_counter()
        self._success: dict[str, str] = {}
        self.progress = tqdm(
            total=config.num_iterations * config.batch_size,
            unit=" steps",
            unit_scale=True,
            smoothing=0,
            dynamic_ncols=True,
            mininterval=0.5 if sys.stderr.isatty() else 10,
        )

    def evaluate(self, iterations_done: int) -> dict[str, float]:
        """Checkpoints are numbered as in ManiSkill, by the iteration that they come before."""
        config, policy, step = self._config, self._policy, iterations_done * self._config.batch_size
        if config.save_model:
            agent, kind = policy.agent, type(policy.agent).__name__
            bounds = policy.action_bounds.cpu()
            checkpoint = Checkpoint(
                agent.state_dict(), agent.spec, kind, policy.env_kwargs, bounds, step, self._provenance
            )
            write_checkpoint(self._folder / f"ckpt_{iterations_done + 1}.pt", checkpoint)
            if iterations_done == config.num_iterations:
                write_checkpoint(self._folder / "final_ckpt.pt", checkpoint)
        started = time.perf_counter()
        metrics, video = self._evaluator(policy)
        self._tracker.log(step, _tagged("eval", metrics) | {"time/eval_time": time.perf_counter() - started}, video)
        self._show_success("eval", metrics)
        self.progress.write(f"step {step:,}: {summary(metrics)}")
        return metrics

    def log_iteration(
        self, iteration: int, episodes: dict, losses: dict, rate: float, rollout_time: float, update_time: float
    ) -> None:
        step = iteration * self._config.batch_size
        charts = {"learning_rate": rate, "SPS": step / (time.perf_counter() - self._started)}
        times = {
            "rollout_time": rollout_time,
            "update_time": update_time,
            "rollout_fps": self._config.batch_size / rollout_time,
        }
        tagged = (
            _tagged("train", episodes) | _tagged("losses", losses) | _tagged("charts", charts) | _tagged("time", times)
        )
        self._tracker.log(step, tagged)
        self._show_success("train", episodes)
        self.progress.update(self._config.batch_size)

    def _show_success(self, source: str, metrics: dict[str, float]) -> None:
        if "success_once" in metrics:
            self._success[f"{source} success"] = f"{metrics['success_once']:.0%}"
            self.progress.set_postfix(self._success, refresh=False)


def _tagged(prefix: str, metrics: dict[str, float]) -> dict[str, float]:
    return {f"{prefix}/{name}": value for name, value in metrics.items()}


def summary(metrics: dict[str, float]) -> str:
    names = [name for name in ("success_once", "success_at_end", "return") if name in metrics]
    return " ".join(f"{name}={metrics[name]:.3f}" for name in names) + f" over {metrics['episodes']} episodes"
