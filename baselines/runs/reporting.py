"""What a run reports as it goes: evaluations, checkpoints, metrics and the progress bar."""

import contextlib
import shlex
import statistics
import sys
import time
import uuid
from pathlib import Path
from typing import Any

from torch import Tensor
from tqdm import tqdm

from manibench.baselines import ranks
from manibench.baselines.algorithms.ppo.config import Config
from manibench.baselines.algorithms.ppo.rollout import Rollout, to_numbers
from manibench.baselines.evaluation.during_training import Evaluator
from manibench.baselines.policies.policy import Policy
from manibench.baselines.runs import description, devices, run_files
from manibench.baselines.runs.environments import AgentInputs
from manibench.baselines.runs.saving import Saver
from manibench.baselines.runs.schedule import EvaluationSchedule, is_good_enough
from manibench.baselines.runs.tracking import Tracker


class Reporter(contextlib.ExitStack):
    """Opens the run's logs, from `first_iteration` on. Leaving the context closes them, and saves on an interrupt."""

    def __init__(
        self, config: Config, folder: Path, eval_env: AgentInputs, policy: Policy, first_iteration: int
    ) -> None:
        super().__init__()
        task, device, step = eval_env.base_env, policy.action_bounds.device, first_iteration * config.batch_size
        resumed = config.resume not in (None, "auto")
        earlier = run_files.read_description(folder) if resumed else {}
        kept = run_files.rewind(folder, config, step) if resumed else []
        began = {"preset_version": earlier["preset_version"]} if resumed else {}  # Its settings are still those.
        run_id = earlier.get("run_id", uuid.uuid4().hex[:12])
        described = description.describe(config, task, device) | began | {"run_id": run_id}
        run_files.write_description(folder, described)
        print(description.introduction(config, task, policy.agent.spec, device, folder), flush=True)
        if resumed:
            print(f"Resuming at step {step:,}.", flush=True)
        self._config, self._policy, self._first_iteration = config, policy, first_iteration
        self._last_row = kept[-1] if kept else {}
        self._saver = Saver(config, folder, policy, description.provenance(config, task) | began)
        self._evaluator = self.enter_context(contextlib.closing(Evaluator(eval_env, config, folder / "videos")))
        # Training videos would start Warp on this thread at the same time.
        if task.sim_backend == "mujoco_cpu" and devices.cpu_threads(config) > 1 and not config.save_train_video_freq:
            self._evaluator.warm_up(self.enter_context(devices.helper_thread()))
        self._tracker = self.enter_context(Tracker(config, folder, described, kept))
        evaluation_steps = config.num_eval_envs * (config.num_eval_steps or task.max_episode_steps)
        self._schedule = EvaluationSchedule(config, evaluation_steps)
        for row in kept:
            self._schedule.note(row)
        self._started = time.perf_counter()
        self._success: dict[str, str] = {}
        self.push(self._save_if_interrupted)
        self.progress = tqdm(
            initial=step,
            total=config.num_iterations * config.batch_size,
            unit=" steps",
            unit_scale=True,
            smoothing=0,
            dynamic_ncols=True,
            mininterval=0.5 if sys.stderr.isatty() else 10,
        )
        self.callback(self.progress.close)

    def between_iterations(self, done: int, training: dict[str, Any]) -> dict[str, float]:
        """Save and evaluate, if it is time to. Returns the evaluation's metrics, if there was one."""
        step = done * self._config.batch_size
        evaluates = self._schedule.is_due(done)
        self._saver.hold(done, training)
        if evaluates or not done or self._saver.due:
            self._tracker.sync()
            self._saver.save()
        if self._last_row.get("step") == step and "eval/episodes" in self._last_row:  # Before the run was resumed.
            metrics = {tag[5:]: value for tag, value in self._last_row.items() if tag.startswith("eval/")}
            self._save_if_final(done, metrics)
            return metrics
        if not evaluates:
            return {}
        started = time.perf_counter()
        metrics, video = self._evaluator(self._policy)
        self.progress.write(f"step {step:,}: {summary(metrics)}")
        self._saver.save_if_best(metrics)
        self._save_if_final(done, metrics)
        self._log(step, _tagged("eval", metrics) | {"time/eval_time": time.perf_counter() - started}, video)
        self._show_success("eval", metrics.get("success_once"))
        return metrics

    def log_iteration(
        self, iteration: int, metrics: dict[str, float], rate: float, rollout_time: float, update_time: float
    ) -> None:
        samples = self._config.batch_size
        charts = {
            "learning_rate": rate,
            "SPS": (iteration - self._first_iteration) * samples / (time.perf_counter() - self._started),
        }
        times = {"rollout_time": rollout_time, "update_time": update_time, "rollout_fps": samples / rollout_time}
        self._log(iteration * samples, metrics | _tagged("charts", charts) | _tagged("time", times))
        self._show_success("train", metrics.get("train/success_once"))
        self.progress.update(samples)

    def _log(self, step: int, metrics: dict[str, float], video: Path | None = None) -> None:
        self._tracker.log(step, metrics, video)
        self._schedule.note({"step": step, **metrics})

    def _save_if_final(self, done: int, evaluation: dict[str, float]) -> None:
        """`Saver.save` has already done so for a run that went its whole length."""
        config = self._config
        if done < config.num_iterations and is_good_enough(evaluation, config.stop_at_success):
            self._saver.save_final()
            self.progress.write(f"Stopping, as success_once has reached --stop_at_success {config.stop_at_success}.")

    def _save_if_interrupted(self, error_type: type[BaseException] | None, *_: object) -> None:
        if error_type is not None and issubclass(error_type, KeyboardInterrupt):
            self._tracker.sync()
            if path := self._saver.save():
                print(f"Saved {path}. Carry on with: --resume {shlex.quote(str(path.parent))}", file=sys.stderr)

    def _show_success(self, source: str, rate: float | None) -> None:
        if rate is not None:
            self._success[f"{source} success"] = f"{rate:.0%}"
            self.progress.set_postfix(self._success, refresh=False)


def iteration_metrics(rollout: Rollout, losses: dict[str, Tensor]) -> dict[str, float]:
    """The `train/` and `losses/` tags, over all ranks. Only here do an iteration's metrics leave the device."""
    totals = _tagged("totals", rollout.episodes.totals())
    means = _tagged("train", rollout.reward_terms) | _tagged("losses", losses)
    diverged = {"train/diverged": rollout.num_diverged}
    gathered = ranks.gather((rollout.episodes.count, to_numbers(totals | means) | diverged))
    metrics = {tag: statistics.fmean(numbers[tag] for _, numbers in gathered) for tag in means}
    metrics |= {tag: sum(numbers[tag] for _, numbers in gathered) for tag in diverged}
    if episodes := sum(count for count, _ in gathered):
        for tag in next(numbers for count, numbers in gathered if count).keys() - metrics.keys():
            metrics[tag.replace("totals", "train", 1)] = sum(numbers.get(tag, 0) for _, numbers in gathered) / episodes
        metrics["train/episodes"] = episodes
    return dict(sorted(metrics.items()))


def _tagged(prefix: str, metrics: dict[str, Any]) -> dict[str, Any]:
    return {f"{prefix}/{name}": value for name, value in metrics.items()}


def summary(metrics: dict[str, float]) -> str:
    names = [name for name in ("success_once", "success_at_end", "return") if name in metrics]
    return " ".join(f"{name}={metrics[name]:.3f}" for name in names) + f" over {metrics['episodes']} episodes"
