"""What a run reports as it goes: evaluations, checkpoints, metrics and the progress bar."""

import contextlib
import os
import shlex
import sys
import time
import uuid
from pathlib import Path
from typing import Any

from tqdm import tqdm

from manibench.baselines.evaluation.during_training import Evaluator
from manibench.baselines.evaluation.protocol import evaluate
from manibench.baselines.policies.inputs import AgentInputs
from manibench.baselines.runs import description, devices, ending, run_files
from manibench.baselines.runs.config import RunConfig
from manibench.baselines.runs.description import summary
from manibench.baselines.runs.environments import make_env
from manibench.baselines.runs.run import Run
from manibench.baselines.runs.saving import Saver
from manibench.baselines.runs.schedule import EvaluationSchedule, is_good_enough
from manibench.baselines.runs.tracking import Tracker, tagged


class Reporter(contextlib.ExitStack):
    """Opens the run's logs, from `first_iteration` on. Leaving the context closes them, and saves on an interrupt.

    An algorithm calls `hold`, `between_iterations` and `log_iteration` in turn, and `finish` at the end. It may leave
    out `hold` until it `is_time_to_save`.
    """

    def __init__(self, config: RunConfig, run: Run, folder: Path, first_iteration: int, preset_version: int) -> None:
        super().__init__()
        task, step = run.eval_env.base_env, first_iteration * config.batch_size
        earlier = run_files.read_description(folder) if config.is_resumed else {}
        kept = run_files.rewind(folder, config, step) if config.is_resumed else []
        # A resumed run still has the settings of the preset that it began with.
        provenance = description.provenance(task, config.preset, earlier.get("preset_version", preset_version))
        provenance["demos"] = config.demos and Path(config.demos).name
        described = description.describe(config, run.record, task, run.device) | provenance
        began_on = earlier.get("began_on_task_version") or earlier.get("task_version", task.task_version)
        described["began_on_task_version"] = None if began_on == task.task_version else began_on
        # `wandb agent` chooses its runs' ids.
        new_id = os.environ.get("WANDB_RUN_ID") if "WANDB_SWEEP_ID" in os.environ else None
        described["run_id"] = earlier.get("run_id") or new_id or uuid.uuid4().hex[:12]
        run_files.write_json(folder / "config.json", described)
        if config.is_resumed:
            print(f"Resuming at step {step:,}.", flush=True)
        if provenance["preset_version"] != preset_version:
            print(f"The {config.preset} preset has changed since this run began. It keeps its own settings.")
        self._config = config
        self._run = run
        self._folder = folder
        self._first_iteration = first_iteration
        self._last_row = kept[-1] if kept else {}
        self._saver = Saver(config, folder, run.policy, run.record, provenance)
        self._evaluator = Evaluator(run.eval_env, config, config.seed, folder / "videos", film_in=self._video_env())
        self.callback(self._evaluator.close)
        # Training videos would start Warp on this thread at the same time.
        if task.sim_backend == "mujoco_cpu" and devices.cpu_threads(config) > 1 and not config.save_train_video_freq:
            self._evaluator.warm_up(self.enter_context(devices.helper_thread()))
        self._tracker = self.enter_context(Tracker(config, folder, described, kept))
        evaluation_steps = config.num_eval_envs * self._evaluator.num_steps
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

    def is_time_to_save(self, done: int) -> bool:
        return self._schedule.is_due(done) or done == self._first_iteration or self._saver.due

    def hold(self, done: int, training: dict[str, Any]) -> None:
        """Keep the run as it is now, which is what an interrupt will save."""
        self._saver.hold(done, training)

    def between_iterations(self, done: int, save: bool) -> dict[str, float]:
        """Save if told to, and evaluate if it is time. Returns the evaluation's metrics, if there was one."""
        step = done * self._config.batch_size
        evaluates = self._schedule.is_due(done)
        if save:
            self._tracker.sync()
            self._saver.save()
        if self._last_row.get("step") == step and "eval/episodes" in self._last_row:  # Before the run was resumed.
            metrics = {tag[5:]: value for tag, value in self._last_row.items() if tag.startswith("eval/")}
            self._save_if_final(done, metrics)
            return metrics
        if not evaluates:
            return {}
        started = time.perf_counter()
        metrics, video = self._evaluator(self._run.policy, title=f"after {step:,} training steps")
        self.progress.write(f"step {step:,}: {summary(metrics)}")
        self._saver.save_if_best(metrics)
        self._save_if_final(done, metrics)
        self._log(step, tagged("eval", metrics) | {"time/eval_time": time.perf_counter() - started}, video)
        self._show_success("eval", metrics.get("success_once"))
        return metrics

    def log_iteration(self, iteration: int, metrics: dict[str, float]) -> None:
        samples = self._config.batch_size
        speed = (iteration - self._first_iteration) * samples / (time.perf_counter() - self._started)
        self._log(iteration * samples, metrics | {"charts/SPS": speed})
        self._show_success("train", metrics.get("train/success_once"))
        self.progress.update(samples)

    def finish(self) -> None:
        """Score the final policy by the protocol, send it to W&B, and say where everything is."""
        config, backend, held = self._config, self._run.backend, self._saver.held
        assert held is not None
        self.progress.close()
        path, scores = self._folder / "final_ckpt.pt", {}
        if config.protocol_episodes:
            where: dict[str, Any] = {"sim_backend": backend.name, "device": backend.device}
            result = evaluate(
                self._run.policy, episodes=config.protocol_episodes, num_threads=devices.cpu_threads(config), **where
            )
            run_files.write_json(self._folder / "protocol.json", description.describe_score(result, held, path))
            scores = result.means
            print(f"By the protocol: {summary(scores | {'episodes': len(result.episodes)})}")
        self._tracker.log_results(tagged("protocol", scores), path if config.save_model else None)
        ending.draw_learning_curve(config, self._folder)
        print(ending.farewell(config, self._folder), flush=True)

    def _video_env(self) -> AgentInputs | None:
        """A small env for the videos, if the simulator would draw every evaluation env to show a few."""
        config, run = self._config, self._run
        shows_few = config.capture_video and config.num_video_envs < config.num_eval_envs
        if not shows_few or run.eval_env.base_env.draws_envs_singly:
            return None
        frequency = run.eval_env.base_env.reconfiguration_freq
        return self.enter_context(make_env(config, run.backend, config.num_video_envs, frequency, run.parts.wrap))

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
